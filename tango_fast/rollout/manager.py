"""Runs the engines for each step: it gathers the ranks' reports, and carries out what decide.py makes of them.

Only the main thread issues collectives. `stream`, `generate`, `drain` and `collect_engine_work` are collectives, so
every rank must call them in the same order.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from tango_fast.algorithm.schedule import plan_step, version_at
from tango_fast.config.schema import Config, Role
from tango_fast.errors import Fault, StepFailed
from tango_fast.records import Completion, EngineWork, FinishedEpisodes, Request, StepPlan
from tango_fast.rollout.colocate import Colocator
from tango_fast.rollout.decide import (
    MAX_POLL_SECONDS,
    Accuracies,
    Decision,
    EngineStart,
    Progress,
    Report,
    batches_to_filter,
    busy_engines,
    decide,
)
from tango_fast.rollout.episodes import Rollout, RolloutWorkers
from tango_fast.rollout.failures import CallCounts, count_calls, require_working_hooks
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime import signals
from tango_fast.runtime.status import activity
from tango_fast.runtime.trace import Trace

T = TypeVar("T")


class RolloutManager:
    """Samples each step's episodes on this rank's engines, in step with the other ranks. It never trains."""

    def __init__(
        self, config: Config, colocator: Colocator, workers: RolloutWorkers, trace: Trace, update_offset: int = 0
    ) -> None:
        self.colocator = colocator
        self.workers = workers
        self.update_offset = update_offset  # See `plan_step`.
        self._config = config
        self._placement = colocator.plan
        self._world = colocator.world
        self._trace = trace
        self._loop = workers.loop
        self._engines = workers.engines
        for engine in self._engines.values():
            engine.on_failure = self._loop.notify
        in_waves = config.schedule.mode == "serial"
        self._requests = RequestTable(self._world.rank, self._engines, workers.stored, self._loop.notify, in_waves)
        self._rollouts: dict[int, Rollout] = {}
        self._last_started: Mapping[Role, int] = dict.fromkeys(workers.samplers, 0)
        self._work_counted = {role: engine.work for role, engine in self._engines.items()}

    def stream(self, step_plan: StepPlan) -> Iterator[Decision]:
        """Solve, grade and verify a step's problems, and yield the newly finished episodes of all ranks in each round.

        The engines keep decoding while the caller works. After each round the caller either trains on the free ranks,
        after `make_room_for_update`, or calls `wait`. When the stream ends, every device has room for the update.
        """
        self._loop.call(partial(self._open_rollout, step_plan.step))
        progress = Progress(step_plan.step, self._config.algorithm.problems, self._last_started, self.update_offset)
        with activity("sampling problems", self._config.algorithm.problems) as sampling:
            while True:
                reports = self._gather_reports(step_plan.step)
                progress, decision = decide(self._config, self._placement, progress, reports)
                sampling.done += len(decision.finished.episodes)
                self._filter_batches(decision.to_filter)
                for start in decision.starts:
                    self._wake_and_submit(start)
                # A reward model runs before the update does, so its weights are the ones to bring to the device.
                self.colocator.prefetch("verifier" if self._config.scorer.is_reward_model else step_plan.role)
                yield decision
                if decision.is_last:
                    break
        all_ranks = range(self._world.size)  # Every rank takes part in the rest of the update.
        self.make_room_for_update(decision._replace(free_ranks=all_ranks))
        self._last_started = progress.last_started
        self._loop.call(partial(self._forget_rollout, step_plan.step))

    def make_room_for_update(self, decision: Decision) -> None:
        """Reserve device memory for the update if this rank is free to train, and let its busy engines keep decoding.

        Idle engines are put to sleep if the update needs their memory.
        """
        busy = self._local_roles(decision.busy)
        will_train = self._world.rank in decision.free_ranks
        if will_train:
            self.colocator.reserve_for_update(busy)
        self.colocator.resume_engines(busy, with_trainer=will_train)

    def wait(self, decision: Decision) -> None:
        """Let the engines use all cores, and wait briefly for this rank's engines or graders to finish something.

        Other ranks' results arrive only with the next round.
        """
        busy = self._local_roles(decision.busy)
        self.colocator.resume_engines(busy)
        is_only_elsewhere = decision.busy == {"verifier"} and not busy
        has_work = self._requests.remote_requests or any(rollout.unfinished for rollout in self._rollouts.values())
        if decision.wait_seconds and has_work and not is_only_elsewhere:
            with self._trace.span("wait", phase="wait"):
                self._loop.wait(decision.wait_seconds)

    def generate(self, last_step: int, role: Role, requests: Sequence[Request]) -> list[Completion]:
        """Between steps, sample other requests, such as an evaluation's, from the weights after `last_step`.

        The steps' own requests finish first, and no cache is kept, so their samples do not change.
        """
        futures = {request: Future[Completion]() for request in requests}
        total = sum(self._world.gather(len(futures)))
        if not total:
            return []
        self.drain()
        engine = self._engines[role]
        work_before = engine.work
        self.colocator.wake(role, version_at(self._config, role, last_step + 1), ())
        engine.submit_all(futures)
        self.colocator.resume_engines([role])
        with activity(f"sampling from the {role}", total) as sampling:
            while sampling.done < total:
                self._loop.wait(MAX_POLL_SECONDS)
                sampling.done = sum(self._gather_or_stop(sum(future.done() for future in futures.values())))
        completions = [futures[request].result() for request in requests]
        self._work_counted[role] += engine.work - work_before  # This work belongs to no step.
        self.colocator.sleep(role)
        return completions

    def drain(self) -> None:
        """Between steps, wait until no engine has work."""
        while True:
            reports = self._gather_reports(None)
            self._filter_batches(batches_to_filter(self._config, reports))
            if not busy_engines(reports):
                return
            self.colocator.resume_engines(self._local_roles(busy_engines(reports)))
            self._loop.wait(MAX_POLL_SECONDS)

    def samples_made_ahead(self) -> dict[int, Completion]:
        """Return the samples that this rank has finished for later steps, by request key, for a checkpoint to store."""
        return self._loop.call(self._requests.finished_completions)

    def collect_engine_work(self) -> dict[Role, EngineWork]:
        """Return each role's work since the last call: the most passes of any rank, and all ranks' draft tokens."""
        before = self._work_counted
        self._work_counted = {role: engine.work for role, engine in self._engines.items()}
        work = {}
        for role in self.workers.samplers:
            by_rank = self._world.gather(self._work_counted[role] - before[role] if role in before else EngineWork())
            work[role] = replace(sum(by_rank, EngineWork()), passes=max(of_rank.passes for of_rank in by_rank))
        return work

    def _gather_reports(self, step: int | None) -> Sequence[Report]:
        """Exchange reports with the other ranks, and take over the requests and completions that they send here."""
        with self._trace.span("wait for ranks", phase="wait"):
            reports = self._gather_or_stop(self._loop.call(partial(self._make_report, step)))
        sent = (message for report in reports for message in report.remote_requests)
        received = [message for message in sent if message.receiver == self._world.rank]
        if received:
            self._loop.call(partial(self._requests.deliver, received))
        return reports

    def _gather_or_stop(self, value: T) -> Sequence[T]:
        """Gather a value from every rank, or raise on all ranks if any has a failed engine or was asked to stop."""
        failures = [str(engine.failure) for engine in self._engines.values() if engine.failure]
        values, stops, all_failures = zip(*self._world.gather((value, signals.stop_signal(), failures)), strict=True)
        for message in chain(*all_failures):
            raise StepFailed(Fault(message, transient=True))
        if any(stops):
            raise signals.Interrupted
        return values

    def _filter_batches(self, to_filter: Mapping[int, Accuracies]) -> None:
        """Filter each step's candidates, unless a failing reward is the reason why too few of them would pass."""
        for step in to_filter if any(self._config.hooks) else ():
            counts = count_calls(self._loop.call(self._rollouts[step].graded_candidates))
            require_working_hooks(self._config, step, sum(self._world.gather(counts), CallCounts()))
        if to_filter:
            self._loop.call(partial(self._apply_filters, to_filter))

    def _local_roles(self, roles: Collection[Role]) -> set[Role]:
        """Return those of the roles for which this rank samples."""
        return {role for role in roles if self._world.rank in self._placement.sampling_ranks(role)}

    def _wake_and_submit(self, start: EngineStart) -> None:
        """Send the engine its weights and then the whole batch, and only then let it run, so a serial run repeats."""
        if self._local_roles([start.role]):
            self.colocator.wake(start.role, start.version, self._local_roles(start.busy))
        self._loop.call(partial(self._release_requests, start.role, start.steps))
        self.colocator.resume_engines(self._local_roles([*start.busy, start.role]))

    # The methods below run on the event loop.

    def _open_rollout(self, step: int) -> None:
        """Make the step's requests for solutions, unless that is done. They are held until their engine starts."""
        if step not in self._rollouts:
            step_plan = plan_step(self._config, step, update_offset=self.update_offset)
            self._rollouts[step] = Rollout(self._config, step_plan, self._placement, self.workers, self._requests)
            self._rollouts[step].start()

    def _release_requests(self, role: Role, steps: Sequence[int]) -> None:
        for step in steps:
            self._open_rollout(step)
        self._requests.release(role, steps)

    def _make_report(self, step: int | None) -> Report:
        """Return this rank's report for a round, with the episodes of `step` that have finished since the last."""
        self._requests.release_next_wave()
        is_grading = any(rollout.is_grading_candidates() for rollout in self._rollouts.values())
        return Report(
            self._rollouts[step].take_finished() if step else FinishedEpisodes([], None),
            busy={number: rollout.busy_roles() for number, rollout in self._rollouts.items()},
            accuracies={number: rollout.accuracies() for number, rollout in self._rollouts.items()},
            is_idle=self._config.schedule.mode == "serial" and not is_grading and not self._requests.is_decoding(),
            awake=dict(self.colocator.awake),
            training=self.colocator.training,
            remote_requests=self._requests.take_outbox(),
        )

    def _apply_filters(self, to_filter: Mapping[int, Accuracies]) -> None:
        for step, accuracies in to_filter.items():
            self._rollouts[step].filter_candidates(accuracies)
        self._requests.release_next_wave()

    def _forget_rollout(self, step: int) -> None:
        del self._rollouts[step]
        self._requests.forget(step)
