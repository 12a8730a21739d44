"""Tango: the verifier's step judgements reward the generator, and the grades reward the verifier."""

import random

from tango_fast.algorithm.rewards import ClassAverages, generator_group, with_failures_lowest
from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.schema import Config
from tango_fast.records import Episode, FinishedEpisodes, Group, Response, StepPlan, Verdict
from tango_fast.scorers.base import Scorer


def verifier_reward(verdict: Verdict, label: bool, format_weight: float) -> float:
    if verdict.final is None:
        return 0.0
    return (verdict.final == label) + format_weight * verdict.format_score


def verifier_group(episode: Episode, label: bool, format_weight: float, class_weight: float) -> Group:
    (attempt,) = episode.attempts
    assert attempt.verifier_prompt is not None
    responses = []
    for sample in attempt.verifications:
        reward = verifier_reward(sample.verdict, label, format_weight)
        responses.append(Response(sample.completion, reward, class_weight, failed=sample.verdict.failed))
    return Group(episode.index, attempt.verifier_prompt, with_failures_lowest(responses))


class VerifierScorer(Scorer):
    def __init__(self, config: Config, averages: ClassAverages) -> None:
        super().__init__(config, averages)
        self._waiting: list[Episode] = []  # a verifier step's, until every grade is known for the class weights
        self._labels: dict[int, bool] = {}  # whether each of that step's solutions is right

    def score(self, plan: StepPlan, arrived: FinishedEpisodes) -> list[Group]:
        if plan.role == "verifier":
            return self._verifier_groups(plan, arrived)
        step_weight = 1 / self.config.algorithm.verify_share / plan.verify_chance
        return [generator_group(episode, self.config, plan.verifications, step_weight) for episode in arrived.episodes]

    def finish(self, plan: StepPlan) -> list[Group]:
        if plan.role == "verifier":
            right, wrong = self._class_counts(plan)
            self.averages = self.averages.after(right, wrong, self.config.algorithm.class_decay)
        return []

    def _verifier_groups(self, plan: StepPlan, arrived: FinishedEpisodes) -> list[Group]:
        algorithm = self.config.algorithm
        self._waiting += arrived.episodes
        if arrived.labels is None:
            return []
        self._labels = self._shuffled(plan, arrived.labels) if algorithm.shuffle_labels else arrived.labels
        right, wrong = self._class_counts(plan)
        averages = self.averages.after(right, wrong, algorithm.class_decay)
        weights = averages.weights(right, wrong, algorithm.class_weights)
        groups = []
        for episode in self._waiting:
            if episode.index in self._labels:
                label = self._labels[episode.index]
                groups.append(verifier_group(episode, label, self.config.verifier.format_weight, weights[label]))
        self._waiting = []
        return groups

    def _class_counts(self, plan: StepPlan) -> tuple[int, int]:
        """Of the verifications whose solution is right, and wrong."""
        right = sum(self._labels.values())
        wrong = len(self._labels) - right
        return right * plan.verifications, wrong * plan.verifications

    def _shuffled(self, plan: StepPlan, labels: dict[int, bool]) -> dict[int, bool]:
        rng = random.Random(derive_seed(self.config.run.seed, "labels", plan.step))
        return dict(zip(labels, rng.sample(list(labels.values()), len(labels)), strict=True))
