"""What runs when. Both roles and all three modes go through `Scheduler.step`.

    serial    | solve | verify | update |
    overlap   | solve    |
                  | verify    |            as each solution finishes
                        | update  |        as each group finishes
    async     | solve n+1    |
                  | verify n+1    |
              | update n     |

The modes differ only in how far ahead an engine is handed steps, and in whether the update starts early.
Ranks move in rounds. Each round begins by pooling what every rank has finished and which engines are
busy, so all ranks decide alike, and one with nothing of its own still trains on the others' groups.
Only this thread issues collectives.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

from tango_fast import stopping
from tango_fast.colocate import Colocator
from tango_fast.config import Config, Role
from tango_fast.devices import synchronize
from tango_fast.pooling import Pool
from tango_fast.ranks import World
from tango_fast.records import Completion, Problem, Request, StepResult
from tango_fast.rewards import ClassAverages
from tango_fast.rollout import Crew, Rollout
from tango_fast.schedule import block_of, derive_seed, plan_step, steps_served, version_at
from tango_fast.trace import Trace
from tango_fast.update import Update

# A rank with nothing new keeps the others waiting for this long, more in each round of a step.
_POLL_GROWTH, _POLL_LIMIT = 0.0005, 0.1


class Scheduler:
    def __init__(
        self,
        config: Config,
        world: World,
        colocator: Colocator,
        crew: Crew,
        batch_at: Callable[[int], Sequence[Problem]],
        trace: Trace,
        averages: ClassAverages | None = None,
        stored: Mapping[int, Completion] | None = None,
    ) -> None:
        self._config, self._world, self.batch_at = config, world, batch_at
        self.colocator, self.crew, self.trace = colocator, crew, trace
        self.averages = averages or ClassAverages()
        self._rollouts: dict[int, Rollout] = {}
        self._handed = dict.fromkeys(config.roles, 0)  # the last step that each engine was given
        self._streams = config.schedule.mode != "serial"
        self._lead = min(1, config.schedule.async_staleness)  # steps ahead that an engine must be given
        self._stored, self._block_busy = stored or {}, False
        self._counted = {role: voice.engine.passes for role, voice in crew.voices.items()}

    def step(self, number: int) -> StepResult | None:
        """None if a rank was asked to stop. No weight has then changed, so the last step's state can be saved."""
        config, colocator, plan = self._config, self.colocator, plan_step(self._config, number)
        pool, seed = Pool(config, plan, self.averages), derive_seed(config.run.seed, "keep", number)
        update = Update(colocator.policies[plan.role], config.algorithm, plan.alpha, self.trace, seed)
        for round_ in itertools.count(1):
            if (busy := self._exchange(number, pool, update)) is None:
                return None
            handed = [role for role in config.roles if self._hand_out(role, number, busy)]
            colocator.prefetch(plan.role)
            owed = any(self._unhanded(role, number, self._lead) for role in config.roles)
            if pool.complete and not owed and not self._block_busy and colocator.admit_trainer(busy):
                colocator.run(busy, with_trainer=True)
                break
            trains = self._streams and update.has_round() and colocator.admit_trainer(busy)
            colocator.run(busy, with_trainer=trains)
            if trains:
                with self.trace.span("update"):
                    update.work_ahead()
                    synchronize(self._world.compute.device)
            elif not handed and any(rollout.in_flight() for rollout in self._rollouts.values()):
                with self.trace.span("wait"):  # a rank with nothing in flight waits in the exchange instead
                    self.crew.feeder.wait(min(_POLL_LIMIT, round_ * _POLL_GROWTH))
        with self.trace.span("update"):
            stats = update.finish()
        colocator.dismiss_trainer()
        self.averages = pool.averages
        del self._rollouts[number]
        episodes = sorted(pool.episodes, key=lambda episode: episode.index)
        return StepResult(plan, episodes, stats, pool.staleness, self._passes())

    def sampled_ahead(self) -> dict[int, Completion]:
        """What this rank has finished for later steps."""
        requested = (item for rollout in self._rollouts.values() for item in rollout.requested.copy().items())
        return {key: future.result() for key, future in requested if future.done()}

    def drain(self) -> None:
        """Between steps, wait until no rank's engines have work. A collective."""
        self._until_idle(lambda: {each for rollout in self._rollouts.values() for each in rollout.busy()})

    def _passes(self) -> dict[Role, int]:
        """The most that any rank's engine has made since the last call."""
        before, self._counted = self._counted, {role: voice.engine.passes for role, voice in self.crew.voices.items()}
        made = self._world.gather({role: self._counted[role] - before[role] for role in before})
        return {role: max(each[role] for each in made) for role in before}

    def lend(self, done: int, role: Role, requests: Sequence[Request]) -> list[Completion]:
        """Between steps, sample something else from the weights after step `done`. A collective.

        The steps' own requests finish first, and no cache is kept, so their samples do not change.
        """
        if not any(self._world.gather(bool(requests))):
            return []
        self.drain()
        self.colocator.wake(role, version_at(self._config, role, done + 1), busy=())
        engine = self.crew.voices[role].engine
        before, futures = engine.passes, [engine.submit(request) for request in requests]
        self._until_idle(lambda: set() if all(future.done() for future in futures) else {role})
        completions = [future.result() for future in futures]
        self._counted[role] += engine.passes - before  # these are no step's
        self.colocator.rest(role)
        return completions

    def _until_idle(self, mine: Callable[[], set[Role]]) -> None:
        while True:
            self.crew.feeder.check()
            all_busy, stops = zip(*self._world.gather((mine(), stopping.requested())), strict=True)
            if any(stops):
                raise stopping.Interrupted
            if not (busy := set().union(*all_busy)):
                return
            self.colocator.run(busy)
            self.crew.feeder.wait(_POLL_LIMIT)

    def _exchange(self, number: int, pool: Pool, update: Update) -> set[Role] | None:
        """Pool every rank's finished episodes. Returns the roles whose engine is busy on any rank; None to stop."""
        self.crew.feeder.check()
        rollout = self._rollout(number)
        finished = rollout.take()  # first: a rank that has given up its last episode must also report its labels
        labels = rollout.labels() if plan_step(self._config, number).role == "verifier" else None
        busy = {role for each in self._rollouts.values() for role in each.busy()}
        block = any(self._rollouts[step].busy() for step in block_of(self._config, number) if step in self._rollouts)
        with self.trace.span("wait for ranks"):
            reports = self._world.gather((finished, labels, busy, block, stopping.requested()))
        all_finished, all_labels, all_busy, blocks, stops = zip(*reports, strict=True)
        self._block_busy = any(blocks)
        update.add(pool.add([episode for episodes in all_finished for episode in episodes], all_labels))
        return None if any(stops) else set().union(*all_busy)

    def _hand_out(self, role: Role, number: int, busy: set[Role]) -> bool:
        """If the engine is owed a step and can be woken, give it every step that its weights may serve.

        So one generator wake serves a verifier step and the generator step after it.
        """
        config, version = self._config, version_at(self._config, role, number)
        if not (owed := self._unhanded(role, number, self._lead)) or not self.colocator.wake(role, version, busy):
            return False
        for step in self._unhanded(role, number, steps_served(config, role, version, owed[0])[-1] - number):
            self._rollout(step).start(role)
            self._handed[role] = step
        self.crew.feeder.catch_up()  # the engine starts with the whole batch, so a serial run repeats exactly
        busy.add(role)
        self.colocator.run(busy)
        return True

    def _unhanded(self, role: Role, number: int, ahead: int) -> list[int]:
        """The steps, from this one to `ahead` later, that need the role's engine and could be given to it."""
        last = self._handed["generator"] if role == "verifier" else self._config.run.steps
        steps = range(max(number, self._handed[role] + 1), min(number + ahead, last) + 1)
        return [step for step in steps if role == "generator" or plan_step(self._config, step).verifications]

    def _rollout(self, step: int) -> Rollout:
        if step not in self._rollouts:  # a problem's requests all go to one rank, whose prefix cache then hits
            mine = dict(list(enumerate(self.batch_at(step)))[self._world.rank :: self._world.size])
            self._rollouts[step] = Rollout(self._config, plan_step(self._config, step), mine, self.crew, self._stored)
        return self._rollouts[step]
