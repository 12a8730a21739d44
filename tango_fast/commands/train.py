"""The loop of `tango-fast train`: take a step, measure it, save, and score the models when that is due."""

import math
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from tango_fast.checkpoint.folder import BEST, METRICS, TRACE, evaluation_folder, read_log
from tango_fast.commands.startup.build import Job, build_trainer
from tango_fast.commands.startup.writer import RunWriter
from tango_fast.config.schema import Config, as_tuple
from tango_fast.errors import Fault, RunError, StepFailed, log
from tango_fast.evaluation.client import InferenceClient
from tango_fast.evaluation.figures import save_evaluation, summary_of
from tango_fast.evaluation.scoring import score_cases
from tango_fast.grading.graders import StepLabellers
from tango_fast.records import Rating, StepResult
from tango_fast.reporting.diagnostics import measure_step
from tango_fast.reporting.health import Health
from tango_fast.reporting.metrics import (
    Labelled,
    learning_metrics,
    sample_rows,
    source_metrics,
    speed_metrics,
    step_label_metrics,
)
from tango_fast.rollout.step import Trainer
from tango_fast.runtime import signals
from tango_fast.runtime.devices import matmul_rate
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import read_json, write_json
from tango_fast.runtime.trace import PhaseTimes, Trace, append_events

_GAP_LIMIT = 0.3  # about ten times what rounding to bf16 gives


def take_rl_steps(world: World, job: Job, writer: RunWriter) -> int:
    config = job.config
    ceiling = matmul_rate(world.compute, repeats=4)
    torch.cuda.empty_cache()
    health = Health(config, read_log(writer.folder / METRICS), job.models.forecast.draft_cost)
    with (
        build_trainer(world, job, writer) as scheduler,
        closing(StepLabellers(config, job.functions.get("eval.step_labels"))) as labellers,
    ):
        shapes = {role: policy.model_info for role, policy in scheduler.colocator.policies.items()}
        evaluation = PeriodicEval(world, job, scheduler, writer)

        def evaluate_if_due(step: int, at_start: bool = False) -> None:
            if evaluation.is_due(step, at_start):
                writer.stop_if(evaluation.run(step))
                _spent(world, scheduler.trace, writer.folder)  # it is no part of the next step's figures

        try:
            evaluate_if_due(writer.state.step, at_start=True)
            for step in writer.steps():
                with measure_step(world, config.run, step) as measured:
                    result = scheduler.step(step)

                spent = _spent(world, scheduler.trace, writer.folder)
                row = learning_metrics(result) | speed_metrics(result, shapes, measured["seconds"], spent, ceiling)
                row |= measured
                row |= source_metrics(result) if len(as_tuple(config.data.train)) > 1 else {}
                labelled = _labelled(world, labellers, result) if config.eval.step_labels else None
                row |= {} if labelled is None else step_label_metrics(labelled)
                for warning in health.warnings(row) if world.rank == 0 else ():
                    log.warning("%s", warning)
                log_fault = writer.log(row, list(sample_rows(result, config.log.samples, labelled)))
                _stop_if_unsound(config, result)

                averages = astuple(scheduler.scorer.averages)
                save_fault = writer.finished(step, averages, scheduler.rollouts.sampled_ahead())
                writer.stop_if(log_fault or save_fault)
                evaluate_if_due(step)
                if world.rank == 0:
                    world.tell(row)
        except signals.Interrupted:
            pass
        except StepFailed as error:
            writer.stop_if(error.args[0])
        return writer.end()


def _stop_if_unsound(config: Config, result: StepResult) -> None:
    role = result.plan.role
    gap = result.stats.logprob_gap
    # Top-p shifts log-probs by at most its log. A stale sample may rightly differ by any amount.
    if gap > _GAP_LIMIT - math.log(config.roles[role].top_p) and not result.staleness[role]:
        raise RunError(
            f"the {role}'s engine and trainer disagree (logprob_gap {gap:.2f}), so they are not "
            "running the same model: run `tango-fast doctor`"
        )


def _labelled(world: World, labellers: StepLabellers, result: StepResult) -> Labelled:
    """The ranks share the verified solutions. The update is over by now, so no label can reach a gradient."""
    verified = [
        (each.problem, attempt) for each in result.episodes for attempt in each.attempts if attempt.verifications
    ]
    own = [(problem, attempt.solution.text) for problem, attempt in verified[world.rank :: world.size]]
    found = world.gather(labellers.label(own))
    return {attempt: found[n % world.size][n // world.size] for n, (_, attempt) in enumerate(verified)}


def _spent(world: World, trace: Trace, folder: Path) -> list[PhaseTimes]:
    spent = world.gather(trace.take())
    events = [event for rank in spent for event in rank.events]
    if events and world.rank == 0:
        with suppress(OSError):  # the step's rows, which follow, report a full disk
            append_events(folder / TRACE, events)
    return spent


@dataclass(frozen=True)
class PeriodicEval:
    """Scores the models between steps, on the run's own engines, and keeps the best. Its calls are collectives."""

    world: World
    job: Job
    scheduler: Trainer
    writer: RunWriter

    def is_due(self, step: int, at_start: bool) -> bool:
        """At the start, every `eval.every` steps and at the end, unless the folder has it already.

        A run that is to keep its best, and has none, is scored at once.
        """
        config = self.job.config
        due = step == config.run.steps or step % (config.eval.every or config.run.steps) == 0
        lacks_best = at_start and bool(config.checkpoint.best) and not self._best.exists()
        scored = evaluation_folder(self.writer.folder, step).exists()
        return bool(self.job.cases) and self.world.gather(lacks_best or (due and not scored))[0]

    def run(self, step: int) -> Fault | None:
        """Returns why the run must stop, if it must."""
        config = self.job.config
        rollouts = self.scheduler.rollouts
        rate = self._rate if config.scorer.rates else None
        client = InferenceClient(
            config, self.job.models.prompters, rollouts.workers.graders, partial(rollouts.generate, step), rate
        )
        rows = list(chain(*self.world.gather(score_cases(client, self.job.cases[self.world.rank :: self.world.size]))))
        summary = summary_of(config, rows, step)
        if config.checkpoint.best in summary.flat:
            self.writer.stop_if(self._keep_if_best(step, summary.flat[config.checkpoint.best]))
        if self.world.rank == 0:
            summary.warn_of_missing_scores()
        if self.world.rank == 0 and summary.flat:
            log.info("step %d: %s", step, ", ".join(f"{name} {value:.3f}" for name, value in summary.flat.items()))
        self.writer.track(step, {f"eval/{name}": value for name, value in summary.flat.items()})
        return self.writer.write(partial(save_evaluation, evaluation_folder(self.writer.folder, step), summary, rows))

    @property
    def _best(self) -> Path:
        return self.writer.folder / BEST / "best.json"

    def _keep_if_best(self, step: int, value: float) -> Fault | None:
        figure = self.job.config.checkpoint.best
        best = read_json(self._best)
        if not self.world.gather(not best or value > best["value"])[0]:
            return None
        describe = partial(write_json, self._best, {"step": step, "figure": figure, "value": value})
        return self.writer.export(self._best.parent) or self.writer.write(describe)

    def _rate(self, pairs: Sequence[tuple[str, str]]) -> list[Rating]:
        """A reward model is sharded, so all ranks score all ranks' solutions together."""
        everyones = self.world.gather(pairs)
        colocator = self.scheduler.colocator
        self.scheduler.rollouts.drain()
        colocator.reserve_for_update(busy=())
        colocator.make_resident("verifier")
        found = self.scheduler.scorer.probabilities([pair for each in everyones for pair in each])
        colocator.release_update()
        first = sum(map(len, everyones[: self.world.rank]))
        return found[first : first + len(pairs)]
