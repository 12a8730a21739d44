"""What runs when on a rank's device. Both roles and both modes go through `Scheduler.step`.

    serial    | generator decodes | verifier decodes | forward, backward | optimizer
    overlap   | generator decodes | forward, backward on finished groups | optimizer
              |      verifier decodes what has finished        |

Ranks pool their finished episodes over the CPU, so all hold the same groups, and one that has none
of its own ready still trains on the others'. Only this thread issues collectives.
"""

import random
from collections.abc import Callable, Mapping, Sequence

import torch

from tango_fast.config import Config, Role
from tango_fast.devices import synchronize
from tango_fast.grading.pool import Graders
from tango_fast.policy import Policy
from tango_fast.ranks import World
from tango_fast.records import Episode, Group, Problem, StepPlan, UpdateStats
from tango_fast.rewards import ClassAverages, generator_group, verifier_group
from tango_fast.rollout import Rollout, Voice
from tango_fast.schedule import derive_seed
from tango_fast.trace import Trace
from tango_fast.update import Update

_POLL_SECONDS = 0.02  # the longest that a rank with nothing new keeps the others waiting


class Scheduler:
    def __init__(
        self,
        config: Config,
        world: World,
        policies: Mapping[Role, Policy],
        voices: Mapping[Role, Voice],
        graders: Graders,
        trace: Trace,
    ) -> None:
        self._config, self._world, self._graders, self._trace = config, world, graders, trace
        self._policies, self.voices = policies, dict(voices)
        self._averages = ClassAverages()

    def step(self, plan: StepPlan, problems: Sequence[Problem]) -> tuple[list[Episode], UpdateStats]:
        config, world = self._config, self._world
        overlap = config.schedule.mode == "overlap" and plan.verifications > 0
        mine = dict(list(enumerate(problems))[world.rank :: world.size])
        rollout = Rollout(plan, mine, self.voices, self._graders, config.run.seed)

        first: tuple[Role, ...] = ("generator", "verifier") if overlap else ("generator",)
        self._wake(*first)
        with self._trace.span("wait for solutions"):
            rollout.solve()
        self._sleep("generator", beside="verifier" if overlap else None)
        if plan.verifications and not overlap:
            self._wake("verifier")

        to_groups = self._grouping(plan, rollout)
        update = Update(self._policies[plan.role], config.algorithm, plan.alpha, self._trace)
        episodes: list[Episode] = []
        torch.set_num_threads(max(1, world.cores // 2))  # on a CPU, the verifier has the other half
        while len(episodes) < len(problems):
            update.work_ahead()
            arrived = [e for taken in world.gather(rollout.take(_POLL_SECONDS if overlap else None)) for e in taken]
            episodes += arrived
            update.add(to_groups(arrived))
        torch.set_num_threads(world.cores)
        if plan.verifications:
            self._sleep("verifier")
        return episodes, update.finish()

    def _wake(self, *roles: Role) -> None:
        torch.cuda.empty_cache()  # an engine is another process, and cannot use what we cache
        for role in roles:
            with self._trace.span(f"wake {role}"):
                self.voices[role].engine.wake(self._policies[role].weights(self._world.compute.dtype))
            torch.cuda.empty_cache()
        for role in roles:
            self.voices[role].engine.resume(max(1, self._world.cores // len(roles)))

    def _sleep(self, role: Role, beside: Role | None = None) -> None:
        """vLLM asserts that free memory rose while it fell asleep, so all else on the device stands still."""
        with self._trace.span(f"sleep {role}"):
            if beside:
                self.voices[beside].engine.pause()
            synchronize(self._world.compute.device)
            self.voices[role].engine.sleep()
            if beside:
                self.voices[beside].engine.resume(max(1, self._world.cores // 2))

    def _grouping(self, plan: StepPlan, rollout: Rollout) -> Callable[[list[Episode]], list[Group]]:
        """How this step turns episodes into groups. A verifier step waits here for every rank's grades."""
        algorithm, format_weight = self._config.algorithm, self._config.roles[plan.role].format_weight
        if plan.role == "generator":
            return lambda episodes: [generator_group(e, format_weight, plan.verifications) for e in episodes]

        labels = dict(sorted(item for part in self._world.gather(rollout.labels()) for item in part.items()))
        if algorithm.shuffle_labels:
            rng = random.Random(derive_seed(self._config.run.seed, "labels", plan.step))
            labels = dict(zip(labels, rng.sample(list(labels.values()), len(labels)), strict=True))
        right, wrong = (list(labels.values()).count(label) * plan.verifications for label in (True, False))
        self._averages = self._averages.after(right, wrong, algorithm.class_decay)
        weights = self._averages.weights(right, wrong, algorithm.class_weights)
        return lambda episodes: [
            verifier_group(e, labels[e.index], format_weight, weights[labels[e.index]])
            for e in episodes
            if e.index in labels
        ]
