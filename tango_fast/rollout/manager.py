"""Gets each step's episodes sampled: it pools the ranks' reports, and does what decide.py makes of them.

Only this thread issues collectives, and every public method but `sampled_ahead` is one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from tango_fast.algorithm.schedule import plan_step, version_at
from tango_fast.config.schema import Config, Role
from tango_fast.errors import Fault, StepFailed
from tango_fast.plan import Plan
from tango_fast.records import Completion, EngineWork, FinishedEpisodes, Request
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.decide import (
    POLL_LIMIT,
    Filter,
    Finish,
    Progress,
    Report,
    Score,
    Start,
    TrainOrWait,
    busy_engines,
    decide,
    filters,
)
from tango_fast.rollout.episodes import Batches, Rollout, RolloutWorkers
from tango_fast.rollout.failures import CallCounts, count_calls, require_working_functions
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime import signals
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.update import Update

T = TypeVar("T")


class RolloutManager:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        world: World,
        colocator: Colocator,
        workers: RolloutWorkers,
        batch_at: Batches,
        trace: Trace,
        update_offset: int = 0,  # as `plan_step` takes it
    ) -> None:
        self._config = config
        self.update_offset = update_offset
        self._plan = plan
        self._world = world
        self._colocator = colocator
        self._trace = trace
        self.workers = workers
        self.batch_at = batch_at
        self._loop = workers.loop
        self._engines = workers.engines
        for engine in self._engines.values():
            engine.on_failure = self._loop.notify
        in_waves = config.schedule.mode == "serial"
        self._requests = RequestTable(world.rank, self._engines, workers.stored, self._loop.notify, in_waves)
        self._rollouts: dict[int, Rollout] = {}
        self._last_started: Mapping[Role, int] = dict.fromkeys(workers.samplers, 0)
        self._work_counted = {role: engine.work for role, engine in self._engines.items()}

    def sample(
        self, step: int, learn_from: Callable[[FinishedEpisodes], None], update: Update, computes_next: Role
    ) -> FinishedEpisodes:
        """Until the step's episodes have all arrived, and every device is free for the update."""
        self._loop.call(partial(self._open, step))
        progress = Progress(step, self._config.algorithm.problems, self._last_started, self.update_offset)
        arrivals = []
        while True:
            progress, actions = decide(self._config, self._plan, progress, self._pool_reports(step))
            for action in actions:
                match action:
                    case Filter():
                        self._check_and_filter(action)
                    case Start(role, version, steps, busy):
                        self._start(role, version, busy, partial(self._release, role, steps))
                    case Score(arrived):
                        self._colocator.prefetch(computes_next)
                        arrivals.append(arrived)
                        learn_from(arrived)
                    case TrainOrWait(ranks, busy, _) if update.has_round(ranks):
                        self._make_way(ranks, busy)
                        update.work_ahead(ranks)
                    case TrainOrWait(_, busy, seconds):
                        self._wait(busy, seconds)
                    case Finish(busy):
                        self._make_way(range(self._world.size), busy)
                        self._last_started = progress.last_started
                        self._loop.call(partial(self._forget, step))
                        return FinishedEpisodes.pooled(arrivals)

    def generate(self, done: int, role: Role, requests: Sequence[Request]) -> list[Completion]:
        """Between steps, sample something else from the weights after step `done`.

        The steps' own requests finish first, and no cache is kept, so their samples do not change.
        """
        if not any(self._world.gather(bool(requests))):
            return []
        self.drain()
        engine = self._engines[role]
        work_before = engine.work
        futures = {request: Future[Completion]() for request in requests}
        self._colocator.wake(role, version_at(self._config, role, done + 1), ())
        engine.submit_all(futures)
        self._colocator.run([role])
        while not all(self._gather(all(future.done() for future in futures.values()))):
            self._loop.wait(POLL_LIMIT)
        completions = [futures[request].result() for request in requests]
        self._work_counted[role] += engine.work - work_before  # this is no step's
        self._colocator.sleep(role)
        return completions

    def drain(self) -> None:
        """Between steps, wait until no engine has work."""
        while True:
            reports = self._pool_reports(None)
            for action in filters(self._config, reports):
                self._check_and_filter(action)
            if not busy_engines(reports):
                return
            self._colocator.run(self._here(busy_engines(reports)))
            self._loop.wait(POLL_LIMIT)

    def sampled_ahead(self) -> dict[int, Completion]:
        """What this rank has finished for later steps."""
        return self._loop.call(self._requests.completions)

    def work(self) -> dict[Role, EngineWork]:
        """Since the last call: the most passes that any rank's engine has made, and all the ranks' drafts."""
        before = self._work_counted
        self._work_counted = {role: engine.work for role, engine in self._engines.items()}
        work = {}
        for role in self.workers.samplers:
            ranks = self._world.gather(self._work_counted[role] - before[role] if role in before else EngineWork())
            work[role] = replace(sum(ranks, EngineWork()), passes=max(each.passes for each in ranks))
        return work

    def _check_and_filter(self, action: Filter) -> None:
        """Filter the candidates, unless a failing reward is the reason why too few of them would pass."""
        for step in action.accuracies if self._config.functions else ():
            own = count_calls(self._loop.call(self._rollouts[step].graded_candidates))
            require_working_functions(self._config, step, sum(self._world.gather(own), CallCounts()))
        self._loop.call(partial(self._filter, action))

    def _pool_reports(self, step: int | None) -> Sequence[Report]:
        with self._trace.span("wait for ranks"):
            reports = self._gather(self._loop.call(partial(self._report, step)))
        letters = [letter for report in reports for letter in report.letters if letter.receiver == self._world.rank]
        if letters:
            self._loop.call(partial(self._requests.deliver, letters))
        return reports

    def _gather(self, value: T) -> Sequence[T]:
        failures = [str(engine.failure) for engine in self._engines.values() if engine.failure]
        values, stops, failed = zip(*self._world.gather((value, signals.requested(), failures)), strict=True)
        for message in chain(*failed):
            raise StepFailed(Fault(message, transient=True))
        if any(stops):
            raise signals.Interrupted
        return values

    def _here(self, roles: Collection[Role]) -> set[Role]:
        """Those for which this rank samples."""
        return {role for role in roles if self._world.rank in self._plan.samplers(role)}

    def _start(self, role: Role, version: int, busy: frozenset[Role], release: Callable[[], None]) -> None:
        """The weights, then the whole batch, and only then does it run, so that a serial run repeats."""
        if self._here([role]):
            self._colocator.wake(role, version, self._here(busy))
        self._loop.call(release)
        self._colocator.run(self._here([*busy, role]))

    def _make_way(self, ranks: range, busy: frozenset[Role]) -> None:
        trains = self._world.rank in ranks
        if trains:
            self._colocator.reserve_for_update(self._here(busy))
        self._colocator.run(self._here(busy), with_trainer=trains)

    def _wait(self, busy: frozenset[Role], seconds: float) -> None:
        """For news from this rank's own engines or graders. What another rank samples comes only with a gather."""
        self._colocator.run(self._here(busy))
        only_elsewhere = busy == {"verifier"} and not self._here(busy)
        expects_news = self._requests.guests or any(rollout.unfinished for rollout in self._rollouts.values())
        if seconds and expects_news and not only_elsewhere:
            with self._trace.span("wait"):
                self._loop.wait(seconds)

    # These run on the event loop.

    def _open(self, step: int) -> None:
        """Its first requests are made, and held."""
        if step not in self._rollouts:
            config = self._config
            self._rollouts[step] = Rollout(
                config,
                plan_step(config, step, update_offset=self.update_offset),
                self.batch_at,
                self._plan,
                self._world.rank,
                self.workers,
                self._requests,
            )

    def _release(self, role: Role, steps: Sequence[int]) -> None:
        for step in steps:
            self._open(step)
        self._requests.release(role, steps)

    def _report(self, step: int | None) -> Report:
        self._requests.next_wave()
        grading = any(rollout.is_grading_candidates() for rollout in self._rollouts.values())
        return Report(
            self._rollouts[step].take() if step else FinishedEpisodes([], None),
            busy={at: rollout.busy() for at, rollout in self._rollouts.items()},
            accuracies={at: rollout.accuracies() for at, rollout in self._rollouts.items()},
            at_rest=self._config.schedule.mode == "serial" and not grading and not self._requests.decoding(),
            awake=dict(self._colocator.awake),
            training=self._colocator.training,
            letters=self._requests.take_letters(),
        )

    def _filter(self, action: Filter) -> None:
        for step, accuracies in action.accuracies.items():
            self._rollouts[step].filter(accuracies)
        self._requests.next_wave()

    def _forget(self, step: int) -> None:
        del self._rollouts[step]
        self._requests.forget(step)
