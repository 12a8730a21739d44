"""`tango-fast sft`: supervised fine-tuning of one role, on the same policy, packing and fused head as RL."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tango_fast.algorithm.schedule import lr_factor
from tango_fast.checkpoint.resume import RunStart
from tango_fast.commands.startup.build import load_policy
from tango_fast.commands.startup.earlier_run import compare_with_earlier_run, find_earlier_run
from tango_fast.commands.startup.inputs import drop_long_problems
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.launch import check_ranks, guard_run, open_run, raise_if_unfinished, report_failures
from tango_fast.commands.startup.models import find_models
from tango_fast.commands.startup.preflight import check_disk, check_roles, detect_hardware, find_model_infos
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Command, Config
from tango_fast.config.unused import unused_in_sft
from tango_fast.data.load import load_examples
from tango_fast.errors import InputError, collect_log_messages
from tango_fast.grading.graders import Graders
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.records import START_POSITION, Group, Problem
from tango_fast.reporting.diagnostics import measure_step
from tango_fast.runtime import signals
from tango_fast.runtime.distributed import World, launch
from tango_fast.runtime.files import once_per_node
from tango_fast.runtime.status import activity
from tango_fast.scorers.reward_model import labelled_response
from tango_fast.trainer.micro_batches import balance_micro_batches, micro_batches_for_rank
from tango_fast.trainer.policy import Policy


@activity("fine-tuning")
def sft(config: Config) -> None:
    """Fine-tune `sft.role` on the examples of `data.train`, or resume the run in `run.dir`."""
    with report_failures(config.run):
        job, start = prepare_sft(config)
        with guard_run(config.run):
            raise_if_unfinished(config.run, launch(config.run, _fine_tune_on_rank, job, start))


@activity("checking the config, data and model")
def prepare_sft(config: Config) -> tuple[Job, RunStart]:
    """Validate the config, data and model, without touching the run folder. The cheap checks come first."""
    role = config.sft.role
    if config.roles[role].frozen:
        raise InputError(f"sft.role = {role!r}, but {role}.frozen = true: unfreeze it")
    config = config.with_overrides(
        {f"{role}.temperature": 1.0}
    )  # It is for sampling, but would scale these logits too.
    with collect_log_messages() as messages:
        config, earlier = find_earlier_run(config, unused_in_sft(config))
        hooks = replace(config.hooks.for_inference(), reward=Hooks.reward)  # Nothing is graded.
        with closing(Graders(config, hooks)) as graders:
            examples = once_per_node("examples", partial(load_examples, config, graders.tag_steps))

        check_roles(config, [role])
        engine, hardware = detect_hardware(config)
        infos = find_model_infos(config, {role: config.roles[role].model})
        estimate = require_fitting_plan(config, infos, replace(hardware, engines=False))
        check_disk(config, infos, hardware)
        job = Job(config, examples, find_models(config, [role], engine, estimate), Hooks())

        start = compare_with_earlier_run(Command.SFT, job, [role], earlier, messages)
        setting = f"{role}.max_prompt_tokens + max_response_tokens"
        return drop_long_problems(job, config.roles[role].max_length, partial(_count_tokens, job), setting), start


def _fine_tune_on_rank(world: World, job: Job, start: RunStart) -> int:
    """Resume the run on this rank, train until it ends or is stopped, and return the last step that finished."""
    job = check_ranks(world, job, start.record)
    config = job.config
    role = config.sft.role
    warmup = max(1, round(config.sft.warmup * config.run.steps))
    with open_run(world, job, start, paths=str(world.compute)) as run:
        policy = load_policy(world.sharded_over(job.plan.shard_ranks), job, role, with_reference=False)
        run.checkpointer.restore(role, policy)
        run.save_prompts(job.models.prompters, job.problems[0])
        with suppress(signals.Interrupted):
            for step in run.log.remaining_steps():
                examples = job.batch(step, config.sft.batch, run.checkpointer.state.position or START_POSITION)
                lr = policy.settings.lr * lr_factor("cosine", warmup, step - 1, config.run.steps)
                with measure_step(world, config.run, step) as measured:
                    metrics = sft_step(policy, [encode_example(job, example) for example in examples], lr)
                run.log.add_step({"step": step, "role": role, **metrics, **measured})
                run.finish_step(step)
        return run.end()


def encode_example(job: Job, example: Problem) -> Group:
    """Tokenize an example as a group of one response: its solution for the generator, or else its verification."""
    role = job.config.sft.role
    prompter = job.models.prompters[role]
    end = job.models.sources[role].end_id
    if end is None:
        raise InputError(f"{role}.model has a tokenizer with no eos_token: add one, so that responses can end")
    tokens = prompter.encode_response(example.solution if role == "generator" else example.verification)
    response = labelled_response(tokens if example.truncated else np.append(tokens, np.int32(end)))
    return Group(0, prompter.build_prompt(example), (response,))


def _count_tokens(job: Job, example: Problem) -> int:
    group = encode_example(job, example)
    return len(group.prompt) + len(group.responses[0])


def sft_step(policy: Policy, groups: Sequence[Group], lr: float) -> dict[str, float]:
    """Take one optimizer step on the token-mean cross-entropy, and return its metrics.

    Every rank must be given the same examples. If a rank is asked to stop, this raises `Interrupted`, and no weight has
    changed.
    """
    world = policy.world
    total = torch.zeros((), device=world.compute.device)
    rounds = balance_micro_batches(groups, world.size, policy.plan.micro_batch_tokens, policy.model_info.pair_cost)
    for local_groups, packed in micro_batches_for_rank(rounds, world.rank, range(world.size)):
        _stop_if_asked(world)
        batch = policy.to_device(packed)
        # The policy gradient with every advantage 1 is the cross-entropy's gradient. A filler gets 0.
        advantages = torch.full_like(batch.targets, bool(local_groups), dtype=torch.float32)
        total += (policy.backward(batch, policy.clipped_loss(advantages)).logprobs * advantages).sum()
    _stop_if_asked(world)
    tokens = sum(len(response) for group in groups for response in group.responses)
    policy.lr = lr
    return {"grad_norm": policy.step(tokens), "loss": -world.sum(total).item() / tokens, "tokens": tokens, "lr": lr}


def _stop_if_asked(world: World) -> None:
    if any(world.gather(signals.stop_signal())):
        raise signals.Interrupted
