"""`tango-fast train`: check everything, start the ranks, and on each of them take the steps of rollout/step.py."""

import math
import signal
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import astuple, replace

import torch

from tango_fast.checkpoint.folder import METRICS, Row, read_log
from tango_fast.checkpoint.resume import RunStart
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.earlier_run import compare_with_earlier_run, find_earlier_run
from tango_fast.commands.startup.inputs import drop_long_problems, read_training_inputs, trial_solutions
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.launch import check_ranks, guard_run, open_run, raise_if_unfinished, report_failures
from tango_fast.commands.startup.models import find_models
from tango_fast.commands.startup.preflight import (
    adjust_defaults_for_models,
    check_disk,
    check_roles,
    detect_hardware,
    find_model_infos,
    log_expert_routing,
)
from tango_fast.commands.startup.training_run import TrainingRun
from tango_fast.commands.train_eval import PeriodicEval
from tango_fast.config.schema import Command, Config, as_tuple
from tango_fast.config.unused import unused_in_training
from tango_fast.errors import InputError, RunError, StepFailed, collect_log_messages, log, warn
from tango_fast.evaluation.client import is_reference_assisted
from tango_fast.grading.graders import StepLabellers
from tango_fast.planning.advice import describe_loss_to_shm, require_fitting_plan
from tango_fast.planning.sft_outputs import require_sft_outputs
from tango_fast.records import REFERENCE_ASSISTED, Problem, StepResult
from tango_fast.reporting import metrics
from tango_fast.reporting.diagnostics import gather_phase_times, measure_step
from tango_fast.reporting.health import HealthMonitor
from tango_fast.runtime import restarts, signals
from tango_fast.runtime.devices import measure_matmul_flops
from tango_fast.runtime.distributed import World, launch
from tango_fast.runtime.redaction import describe_user_error
from tango_fast.runtime.status import activity, silenced
from tango_fast.text.parsing import parse_solution

_MAX_LOGPROB_GAP = 0.3  # This is about ten times what rounding to bf16 gives.


@activity("training")
def train(config: Config, on_step: Callable[[Row], None] | None = None) -> None:
    """Train both roles by RL, or resume the run in `run.dir`. `on_step` receives each step's metrics.

    If `on_step` raises, the run stops as it would on a signal, and the error is raised once the steps are saved.
    """
    errors: list[BaseException] = []

    def call_on_step(row: Row) -> None:
        try:
            if on_step and not errors:
                with silenced():  # It may print.
                    on_step(row)
        except (Exception, SystemExit) as error:
            errors.append(error)
            signals.request_stop(signal.SIGTERM)

    with report_failures(config.run):
        job, start = prepare_training(config)
        with guard_run(config.run):
            last_step = launch(config.run, _train_on_rank, job, start, listener=call_on_step)
            for error in errors:
                error.add_note(f"The run was saved after step {last_step}: train again to go on.")
                restarts.forbid_restart(f"on_step raised {describe_user_error(error)}")
                raise error
            raise_if_unfinished(config.run, last_step)


@activity("checking the config, data and models")
def prepare_training(config: Config) -> tuple[Job, RunStart]:
    """Validate the config, data and models, without touching the run folder. The cheap checks come first."""
    if config.verifier.reference:
        raise InputError("verifier.reference is for using a trained PRIME model: remove it for training")
    roles = list(config.roles)
    with collect_log_messages() as messages:
        config, earlier_run = find_earlier_run(config, unused_in_training(config))
        earlier = earlier_run.record
        trained = earlier.trained if earlier else ()
        if earlier and "verifier" in trained and not config.verifier.enabled:  # Its checkpoints need these settings.
            config = replace(config, verifier=replace(earlier.config.verifier, enabled=False))
        # This comes before the data, which may be a long download.
        require_sft_outputs(config, roles, earlier.config if earlier else None)
        problems, hooks, cases = read_training_inputs(config)
        if earlier and not (config.algorithm.alpha or config.scorer.uses_alpha or hooks.reward.takes("steps")):
            config = config.with_overrides({"algorithm.alpha": earlier.config.algorithm.alpha})  # α has no effect.

        check_roles(config, roles)
        engine, hardware = detect_hardware(config)
        infos = find_model_infos(config, {role: config.roles[role].model for role in roles})
        config = adjust_defaults_for_models(config, infos)
        log_expert_routing(config, infos)
        estimate = require_fitting_plan(config, infos, hardware)
        loss_to_shm = describe_loss_to_shm(config, infos, estimate)
        if loss_to_shm:
            warn("%s", loss_to_shm)
        check_disk(config, infos, hardware)
        job = Job(config, problems, find_models(config, roles, engine, estimate, trained), hooks, cases)
        if _is_reference_assisted(job, [problems[0]]):
            warn("%s", REFERENCE_ASSISTED)

        start = compare_with_earlier_run(Command.TRAIN, job, roles, earlier_run, messages)
        prompt = job.models.prompters["generator"].build_solve_prompt
        limit = config.generator.max_prompt_tokens
        return drop_long_problems(job, limit, lambda p: len(prompt(p)), "generator.max_prompt_tokens"), start


def _is_reference_assisted(job: Job, problems: Iterable[Problem]) -> bool:
    prompters = job.models.prompters
    return "verifier" in prompters and any(is_reference_assisted(prompters, job.hooks, problem) for problem in problems)


def _train_on_rank(world: World, job: Job, start: RunStart) -> int:
    """Resume the run on this rank, train until it ends or is stopped, and return the last step that finished."""
    job = check_ranks(world, job, start.record)
    description = f"{job.models.engine} engine, {world.compute}, {job.config.schedule.mode} schedule"
    with open_run(world, job, start, description) as run:
        return take_rl_steps(world, job, run)


def take_rl_steps(world: World, job: Job, run: TrainingRun) -> int:
    """Take, report and save each remaining step, and evaluate when that is due. Return the last step that finished."""
    config = job.config
    problem, solution = next(trial_solutions(config, job.problems))  # The first step replaces these with real ones.
    run.save_prompts(job.models.prompters, problem, parse_solution(solution, "tags"))
    peak_flops = measure_matmul_flops(world.compute, repeats=4)
    torch.cuda.empty_cache()
    health = HealthMonitor(config, read_log(run.folder / METRICS), job.models.estimate.break_even_acceptance)
    with (
        build_trainer(world, job, run.checkpointer) as trainer,
        closing(StepLabellers(config, job.hooks.step_labels)) as labellers,
    ):
        infos = {role: policy.model_info for role, policy in trainer.policies.items()}
        evaluation = PeriodicEval(world, job, trainer, run)
        first_step = run.last_step + 1
        try:
            evaluation.evaluate_if_due(run.last_step, at_start=True)
            for step in run.log.remaining_steps():
                with measure_step(world, config.run, step) as measured:
                    result = trainer.step(step)

                times = gather_phase_times(world, trainer.trace, run.folder)
                row = metrics.learning_metrics(result)
                row |= metrics.speed_metrics(result, infos, measured["seconds"], times, peak_flops) | measured
                row |= metrics.source_metrics(result) if len(as_tuple(config.data.train)) > 1 else {}
                row["reference_assisted"] = _is_reference_assisted(
                    job, (episode.problem for episode in result.episodes)
                )
                labels = _label_steps(world, labellers, result) if config.eval.step_labels else None
                row |= {} if labels is None else metrics.step_label_metrics(labels)
                for warning in health.warnings(row) if world.rank == 0 else ():
                    log.warning("%s", warning)
                run.log.add_step(row, list(metrics.sample_rows(result, config, labels)))
                _require_matching_logprobs(config, result)

                run.finish_step(step, astuple(trainer.scorer.averages), trainer.rollouts.samples_made_ahead())
                if step == first_step:
                    episode = result.episodes[0]
                    run.save_prompts(job.models.prompters, episode.problem, episode.attempts[0].solution.parsed)
                evaluation.evaluate_if_due(step)
                if world.rank == 0:
                    world.notify_listener(row)
        except signals.Interrupted:
            pass
        except StepFailed as error:
            run.stop_if(error.args[0])
        return run.end()


def _require_matching_logprobs(config: Config, result: StepResult) -> None:
    """Stop the run if the engine's log-probs are so far from the trainer's that they cannot be the same model's."""
    role = result.plan.role
    gap = result.stats.logprob_gap
    # Top-p shifts log-probs by at most its log. A stale sample may rightly differ by any amount.
    if gap > _MAX_LOGPROB_GAP - math.log(config.roles[role].top_p) and not result.staleness[role]:
        raise RunError(
            f"the {role}'s engine and trainer disagree (logprob_gap {gap:.2f}), so they are not "
            "running the same model: run `tango-fast doctor`"
        )


def _label_steps(world: World, labellers: StepLabellers, result: StepResult) -> metrics.LabelsByAttempt:
    """Run `eval.step_labels` on the judged solutions, shared among the ranks.

    The update is over by now, so no label can reach a gradient.
    """
    attempts = ((episode.problem, attempt) for episode in result.episodes for attempt in episode.attempts)
    judged = [(problem, attempt) for problem, attempt in attempts if attempt.verdicts]
    local = [(problem, attempt.solution.parsed) for problem, attempt in judged[world.rank :: world.size]]
    by_rank = world.gather(labellers.label(local))
    return {attempt: by_rank[n % world.size][n // world.size] for n, (_, attempt) in enumerate(judged)}
