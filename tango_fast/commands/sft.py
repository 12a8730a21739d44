"""Supervised fine-tuning of one role, on the same policy, packing and fused head as RL."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tango_fast.commands.startup.build import Job, load_policy
from tango_fast.commands.startup.writer import RunWriter
from tango_fast.errors import InputError
from tango_fast.records import START_POSITION, Group, Problem
from tango_fast.reporting.diagnostics import measure_step
from tango_fast.runtime import signals
from tango_fast.runtime.distributed import World
from tango_fast.scorers.reward_model import labelled_response
from tango_fast.trainer.micro_batches import balance_micro_batches, micro_batches_for_rank
from tango_fast.trainer.policy import Policy


def take_sft_steps(world: World, job: Job, writer: RunWriter) -> int:
    config = job.config
    role = config.sft.role
    policy = writer.restored(
        role, load_policy(world.sharded_over(job.plan.shard_ranks), job, role, with_reference=False)
    )
    for step in writer.steps():
        examples = job.batch(config.run.seed, step, config.sft.batch, writer.state.position or START_POSITION)
        rate = policy.settings.lr * rate_share(step, config.run.steps, config.sft.warmup)
        try:
            with measure_step(world, config.run, step) as measured:
                figures = sft_step(policy, [encoded(job, each) for each in examples], rate)
        except signals.Interrupted:
            break
        log_fault = writer.log({"step": step, "role": role, **figures, **measured})
        save_fault = writer.finished(step)
        writer.stop_if(log_fault or save_fault)
    return writer.end()


def encoded(job: Job, written: Problem) -> Group:
    role = job.config.sft.role
    prompter = job.models.prompters[role]
    end = job.models.sources[role].end_id
    if end is None:
        raise InputError(f"{role}.model has a tokenizer with no eos_token: add one, so that responses can end")
    if role == "generator":
        prompt = prompter.ask_to_solve(written.question)
    else:
        prompt = prompter.ask_to_verify(written.question, written.solution)
    tokens = prompter.as_response(written.solution if role == "generator" else written.verification)
    return Group(0, prompt, (labelled_response(tokens if written.truncated else np.append(tokens, np.int32(end))),))


def example_tokens(job: Job, written: Problem) -> int:
    group = encoded(job, written)
    return len(group.prompt) + len(group.responses[0])


def rate_share(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up, then cosine decay. Steps count from 1."""
    rising = max(1, round(warmup * steps))
    return min(step / rising, (1 + math.cos(math.pi * max(0, step - 1 - rising) / max(1, steps - rising))) / 2)


def sft_step(policy: Policy, groups: Sequence[Group], rate: float) -> dict[str, float]:
    """Lower the token-mean cross-entropy. Every rank must be given the same examples.

    Raises `Interrupted` if a rank is asked to stop. No weight has then changed.
    """
    world = policy.world
    total = torch.zeros((), device=world.compute.device)
    rounds = balance_micro_batches(groups, world.size, policy.plan.micro_batch_tokens, policy.model_info.pair_cost)
    for mine, packed in micro_batches_for_rank(rounds, world.rank, range(world.size)):
        _stop_if_asked(world)
        batch = policy.stage(packed)
        # The policy gradient with every advantage 1 is the cross-entropy's gradient.
        advantages = torch.full_like(batch.targets, bool(mine), dtype=torch.float32)
        total += (policy.backward(batch, policy.clipped_loss(advantages)).logprobs * advantages).sum()
    _stop_if_asked(world)
    tokens = sum(len(response) for group in groups for response in group.responses)
    policy.lr = rate
    return {"grad_norm": policy.step(tokens), "loss": -world.sum(total).item() / tokens, "tokens": tokens, "lr": rate}


def _stop_if_asked(world: World) -> None:
    if any(world.gather(signals.requested())):
        raise signals.Interrupted
