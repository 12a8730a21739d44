"""Gets each step's episodes sampled, by waking engines for the steps that their weights may serve.

Ranks move in rounds. Each round begins by pooling what every rank has finished and which engines are busy, so all
ranks decide alike, and one with nothing of its own still trains on the others' groups. Only this thread issues
collectives, and every public method but `sampled_ahead` is one.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from tango_fast.algorithm.schedule import block_of, plan_step, steps_served, version_at
from tango_fast.config import Config, Role
from tango_fast.orchestrator.colocate import Colocator
from tango_fast.orchestrator.rollout import Batches, Rollout, RolloutWorkers
from tango_fast.records import Arrivals, Completion, Request, StepPlan
from tango_fast.runtime import signals
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.update import Update

T = TypeVar("T")

# A rank with nothing new keeps the others waiting for this long, more in each round of a step.
_POLL_GROWTH, _POLL_LIMIT = 0.0005, 0.1


class _Progress(NamedTuple):
    arrived: Arrivals  # of the current step
    busy: set[Role]  # the engines that have requests, of any step
    block_busy: bool  # whether some are for the steps that share this one's weights


class RolloutManager:
    def __init__(
        self,
        config: Config,
        world: World,
        colocator: Colocator,
        workers: RolloutWorkers,
        batch_at: Batches,
        trace: Trace,
    ) -> None:
        self._config, self._world, self._colocator, self._trace = config, world, colocator, trace
        self.workers, self.batch_at = workers, batch_at
        self._rollouts: dict[int, Rollout] = {}
        self._last_started = dict.fromkeys(workers.samplers, 0)  # the last step that each engine has begun
        self._passes_counted = {role: sampler.engine.passes for role, sampler in workers.samplers.items()}

    def collect(self, plan: StepPlan, meanwhile: Update, computes_next: Role) -> Iterator[Arrivals]:
        """Every rank's episodes as they finish. At the end, the update has the device."""
        config, colocator, missing = self._config, self._colocator, self._config.algorithm.problems
        due = plan.step + 1 if config.schedule.async_staleness else plan.step  # engines must have begun up to this
        for round_ in itertools.count(1):
            arrived, busy, block_busy = self._pool_progress(plan.step)
            missing -= len(arrived.episodes)
            yield arrived
            started = [role for role in self.workers.samplers if self._start_engine(role, plan.step, due, busy)]
            colocator.prefetch(computes_next)
            waits_for_engine = any(self._unstarted(role, plan.step, due) for role in self.workers.samplers)
            if not (missing or block_busy or waits_for_engine) and colocator.reserve_for_update(busy):
                colocator.run(busy, with_trainer=True)
                break
            trains = config.schedule.mode != "serial" and meanwhile.has_round() and colocator.reserve_for_update(busy)
            colocator.run(busy, with_trainer=trains)
            if trains:
                meanwhile.work_ahead()
            elif not started and any(rollout.unfinished for rollout in self._rollouts.values()):
                with self._trace.span("wait"):  # a rank with nothing in flight waits for the others instead
                    self.workers.loop.wait(min(_POLL_LIMIT, round_ * _POLL_GROWTH))
        del self._rollouts[plan.step]

    def generate(self, done: int, role: Role, requests: Sequence[Request]) -> list[Completion]:
        """Between steps, sample something else from the weights after step `done`.

        The steps' own requests finish first, and no cache is kept, so their samples do not change.
        """
        if not any(self._world.gather(bool(requests))):
            return []
        self.drain()
        self._colocator.wake(role, version_at(self._config, role, done + 1), busy=())
        engine = self.workers.samplers[role].engine
        before, futures = engine.passes, [engine.submit(request) for request in requests]
        while not all(self._gather(all(future.done() for future in futures))):
            self._colocator.run([role])
            self.workers.loop.wait(_POLL_LIMIT)
        completions = [future.result() for future in futures]
        self._passes_counted[role] += engine.passes - before  # these are no step's
        self._colocator.sleep(role)
        return completions

    def drain(self) -> None:
        """Between steps, wait until no engine has work."""
        while busy := self._pool_progress(None).busy:
            self._colocator.run(busy)
            self.workers.loop.wait(_POLL_LIMIT)

    def sampled_ahead(self) -> dict[int, Completion]:
        """What this rank has finished for later steps."""
        requested = self.workers.loop.call(
            lambda: [r for each in self._rollouts.values() for r in each.requested.items()]
        )
        return {key: future.result() for key, future in requested if future.done()}

    def passes(self) -> dict[Role, int]:
        """The most that any rank's engine has made since the last call."""
        before = self._passes_counted
        self._passes_counted = {role: sampler.engine.passes for role, sampler in self.workers.samplers.items()}
        made = self._world.gather({role: self._passes_counted[role] - before[role] for role in before})
        return {role: max(each[role] for each in made) for role in before}

    def _pool_progress(self, step: int | None) -> _Progress:
        def mine() -> tuple[_Progress, dict[int, dict[int, float] | None]]:
            arrived = self._rollout(step).take() if step else Arrivals([], None)
            busy = {at: rollout.busy() for at, rollout in self._rollouts.items()}
            block = block_of(self._config, step) if step else ()
            accuracies = {at: rollout.accuracies() for at, rollout in self._rollouts.items()}
            return _Progress(arrived, set().union(*busy.values()), any(busy.get(at) for at in block)), accuracies

        with self._trace.span("wait for ranks"):
            progress, accuracies = zip(*self._gather(self.workers.loop.call(mine)), strict=True)
        for at, rollout in self._rollouts.items():  # where every rank has graded a round of candidates
            if all(rank[at] is not None for rank in accuracies):
                self.workers.loop.call(
                    partial(rollout.filter, {c: a for rank in accuracies for c, a in rank[at].items()})
                )
        arrived, busy, block_busy = zip(*progress, strict=True)
        return _Progress(Arrivals.pooled(arrived), set().union(*busy), any(block_busy))

    def _gather(self, value: T) -> Sequence[T]:
        values, stops = zip(*self._world.gather((value, signals.requested())), strict=True)
        if any(stops):
            raise signals.Interrupted
        return values

    def _start_engine(self, role: Role, step: int, due: int, busy: set[Role]) -> bool:
        """If a step is due for the engine and it can be woken, start it on every step that its weights may serve."""
        version, waiting = version_at(self._config, role, step), self._unstarted(role, step, due)
        if not waiting or not self._colocator.wake(role, version, busy):
            return False
        served = self._unstarted(role, step, steps_served(self._config, role, version, waiting[0])[-1])
        for each in served:  # before the engine runs: it then starts with the whole batch, so a serial run repeats
            self.workers.loop.call(partial(self._start, each, role))
        self._last_started[role] = served[-1]
        busy.add(role)
        self._colocator.run(busy)
        return True

    def _start(self, step: int, role: Role) -> None:
        self._rollout(step).start(role)

    def _unstarted(self, role: Role, first: int, last: int) -> list[int]:
        """Those of these steps that need the role's engine, and that it could begin."""
        last = min(last, self._last_started["generator"] if role == "verifier" else self._config.run.steps)
        steps = range(max(first, self._last_started[role] + 1), last + 1)
        return [step for step in steps if role == "generator" or plan_step(self._config, step).verifications]

    def _rollout(self, step: int) -> Rollout:
        if step not in self._rollouts:
            plan = plan_step(self._config, step)
            self._rollouts[step] = Rollout(self._config, plan, self.batch_at, self._world, self.workers)
        return self._rollouts[step]
