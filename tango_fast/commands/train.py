"""`tango-fast train`: runs the steps from wherever the run's folder left off, and logs them."""

import logging
import math
import time
from contextlib import closing, suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tango_fast import run_folder, stopping
from tango_fast.assemble import assembled
from tango_fast.config import Config
from tango_fast.devices import matmul_rate
from tango_fast.errors import RunError
from tango_fast.evaluation.figures import flat, save_evaluation
from tango_fast.evaluation.scoring import score
from tango_fast.health import Health
from tango_fast.keeping import Keeper, launch_kept, take_up
from tango_fast.metrics import Row, append_rows, learning_figures, sample_rows, speed_figures
from tango_fast.panel import Panel
from tango_fast.preflight import Job, prepare
from tango_fast.ranks import World
from tango_fast.records import StepResult
from tango_fast.scheduler import Scheduler
from tango_fast.trace import Spent, append_events
from tango_fast.trackers import Track, tracking

log = logging.getLogger(__name__)

_GAP_LIMIT = 0.3  # about ten times what rounding to bf16 gives


def train(config: Config) -> None:
    launch_kept(config, _train, prepare(config))


def _train(world: World, job: Job) -> int:
    config, paths = job.config, f"{job.engine} engine, {world.compute}, {job.config.schedule.mode} schedule"
    start = take_up(world, config, job.sources, job.identity, paths, [*job.notes, str(job.plan)])
    steps = range(start.step + 1, config.run.steps + 1)
    ceiling = matmul_rate(world.compute, repeats=4)
    torch.cuda.empty_cache()
    with (
        assembled(world, job, start) as scheduler,
        closing(Keeper(world, config, scheduler.colocator.policies, start)) as keeper,
        tracking(config, start.step, world.rank) as track,
        logging_redirect_tqdm(),
        tqdm(steps, total=config.run.steps, initial=start.step, unit="step", disable=world.rank > 0) as progress,
    ):
        journal = _Journal(world, job, scheduler, track, ceiling)
        journal.evaluate(start.step)
        for step in progress:
            began = time.perf_counter()
            if (result := scheduler.step(step)) is None:
                break
            if row := journal.add(result, time.perf_counter() - began):
                progress.set_postfix({key: row[key] for key in ("role", "accuracy", "loss")}, refresh=False)
            _stop_if_unsound(config, result)
            keeper.finished(step, astuple(scheduler.averages), scheduler.sampled_ahead())
            journal.evaluate(step)
        return keeper.end()


def _stop_if_unsound(config: Config, result: StepResult) -> None:
    role, gap = result.plan.role, result.stats.logprob_gap
    # Top-p shifts log-probs by at most its log. A stale sample may rightly differ by any amount.
    if gap > _GAP_LIMIT - math.log(config.roles[role].top_p) and not result.staleness[role]:
        raise RunError(
            f"the {role}'s engine and trainer disagree (logprob_gap {gap:.2f}), so they are not "
            "running the same model: run `tango-fast doctor`"
        )


class _Journal:
    """Every rank calls it, and rank 0 writes."""

    def __init__(self, world: World, job: Job, scheduler: Scheduler, track: Track, ceiling: float) -> None:
        self._world, self._job, self._scheduler, self._track, self._ceiling = world, job, scheduler, track, ceiling
        self._config, self._folder, self._health = job.config, Path(job.config.run.dir), Health(job.config)

    def add(self, result: StepResult, seconds: float) -> Row | None:
        step, spent = result.plan.step, self._spent()
        if self._world.rank:
            return None
        shapes = {role: policy.shape for role, policy in self._scheduler.colocator.policies.items()}
        row = learning_figures(result) | speed_figures(result, shapes, seconds, spent, self._ceiling)
        samples = sample_rows(result, self._scheduler.batch_at(step), self._config.log.samples)
        append_rows(self._folder / run_folder.SAMPLES, samples)
        append_rows(self._folder / run_folder.METRICS, [row])
        self._track(step, row)
        for warning in self._health.warnings(row):
            log.warning("%s", warning)
        return row

    def evaluate(self, step: int) -> None:
        """At the start, every `eval.every` steps and at the end, unless the folder has it already."""
        world, config, scheduler = self._world, self._config, self._scheduler
        out = run_folder.evaluation_folder(self._folder, step)
        due = step == config.run.steps or step % (config.eval.every or config.run.steps) == 0
        if not (self._job.cases and due) or world.gather(out.exists())[0]:
            return
        panel = Panel(config, self._job.prompters, scheduler.crew.graders, partial(scheduler.lend, step))
        with suppress(stopping.Interrupted):
            parts = world.gather(score(panel, self._job.cases[world.rank :: world.size]))
            if world.rank == 0:
                figures = flat(save_evaluation(out, config, [row for part in parts for row in part]))
                log.info("step %d: %s", step, ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))
                self._track(step, {f"eval/{name}": value for name, value in figures.items()})
        self._spent()  # this time is no part of the next step's

    def _spent(self) -> list[Spent]:
        spent = self._world.gather(self._scheduler.trace.take())
        if self._world.rank == 0 and (events := [event for rank in spent for event in rank.events]):
            append_events(self._folder / run_folder.TRACE, events)
        return spent
