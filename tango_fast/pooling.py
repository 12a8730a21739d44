"""One step's episodes from all the ranks, turned into groups as they arrive. Every rank holds the same pool."""

import random
from collections.abc import Sequence

from tango_fast.config import Config, Role
from tango_fast.errors import RunError
from tango_fast.records import Episode, Group, StepPlan
from tango_fast.rewards import ClassAverages, generator_group, verifier_group
from tango_fast.schedule import derive_seed, version_at


class Pool:
    def __init__(self, config: Config, plan: StepPlan, averages: ClassAverages) -> None:
        self._config, self._plan, self.averages = config, plan, averages
        self.episodes: list[Episode] = []
        self.staleness: dict[Role, int] = dict.fromkeys(config.roles, 0)
        self._grouped = 0
        self._labels: dict[int, bool] | None = None
        self._class_weights: dict[bool, float] = {}

    @property
    def complete(self) -> bool:
        return self._grouped == self._config.algorithm.problems

    def add(self, episodes: Sequence[Episode], labels: Sequence[dict[int, bool] | None]) -> list[Group]:
        """Returns the groups that are now ready. A verifier step has none until every rank has its labels."""
        self._note_staleness(episodes)
        self.episodes += episodes
        plan, format_weight = self._plan, self._config.roles[self._plan.role].format_weight
        if plan.role == "generator":
            self._grouped, step_weight = (
                len(self.episodes),
                1 / self._config.algorithm.verify_share / plan.verify_chance,
            )
            return [generator_group(episode, format_weight, plan.verifications, step_weight) for episode in episodes]
        if self._labels is None:
            if None in labels:
                return []
            self._labels = self._weigh_classes(dict(sorted(item for part in labels for item in (part or {}).items())))
        ready, self._grouped = self.episodes[self._grouped :], len(self.episodes)
        labelled = ((episode, self._labels[episode.index]) for episode in ready if episode.index in self._labels)
        return [verifier_group(e, label, format_weight, self._class_weights[label]) for e, label in labelled]

    def _weigh_classes(self, labels: dict[int, bool]) -> dict[int, bool]:
        algorithm = self._config.algorithm
        if algorithm.shuffle_labels:
            rng = random.Random(derive_seed(self._config.run.seed, "labels", self._plan.step))
            labels = dict(zip(labels, rng.sample(list(labels.values()), len(labels)), strict=True))
        right, wrong = (list(labels.values()).count(label) * self._plan.verifications for label in (True, False))
        self.averages = self.averages.after(right, wrong, algorithm.class_decay)
        self._class_weights = self.averages.weights(right, wrong, algorithm.class_weights)
        return labels

    def _note_staleness(self, episodes: Sequence[Episode]) -> None:
        attempts = [attempt for episode in episodes for attempt in episode.attempts]
        versions = {
            "generator": [attempt.solution.completion.version for attempt in attempts],
            "verifier": [sample.completion.version for attempt in attempts for sample in attempt.verifications],
        }
        for role, oldest in self.staleness.items():
            now = version_at(self._config, role, self._plan.step)
            self.staleness[role] = max(oldest, now - min(versions[role], default=now))
            if self.staleness[role] > self._config.schedule.staleness:
                raise RunError(f"a {role} sample is {self.staleness[role]} updates old, which is a scheduler bug")
