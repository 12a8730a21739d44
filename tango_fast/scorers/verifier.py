"""Tango's rewards: the verifier's step judgements reward the generator, and the grades reward the verifier."""

import random
from collections.abc import Sequence
from dataclasses import replace

from tango_fast.algorithm.rewards import ClassAverages, generator_group, with_failures_lowest
from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.schema import Config
from tango_fast.records import Episode, FinishedEpisodes, Grade, Group, Response, StepPlan, Verdict
from tango_fast.scorers.base import BatchScores, Scorer


def verifier_reward(verdict: Verdict, label: bool, format_weight: float) -> float:
    """Return the paper's reward of a verification: 1 if its final judgement matches the label, plus a format bonus."""
    if verdict.final is None:
        return 0.0
    return (verdict.final == label) + format_weight * verdict.format_score


def verifier_group(episode: Episode, label: bool, format_weight: float, class_weight: float) -> Group:
    """Return the verifications of an episode's one solution as a rewarded group. `label` says if that is right."""
    (attempt,) = episode.attempts
    assert attempt.verifier_prompt is not None
    responses = []
    for verification in attempt.verifications:
        grade = verification.grade or Grade(verifier_reward(verification.verdict, label, format_weight))
        response = Response(verification.completion, grade.reward, class_weight, text=verification.text)
        responses.append(replace(response, failed=verification.verdict.failed or not grade.known))
    return Group(episode.index, attempt.verifier_prompt, with_failures_lowest(responses), problem=episode.problem)


class VerifierScorer(Scorer):
    """Rewards the solutions when a training step updates the generator, and otherwise the verifications."""

    def __init__(self, config: Config, averages: ClassAverages) -> None:
        super().__init__(config, averages)
        self._waiting: list[Episode] = []  # When the verifier trains, episodes wait until the class weights are known.
        self._next_averages = averages  # These include the current step's labels.

    def score(self, plan: StepPlan, finished: FinishedEpisodes) -> list[Group]:
        if plan.role == "verifier":
            return self._verifier_groups(plan, finished)
        # If only some groups are verified, their step advantages are scaled up, so that the gradient stays unbiased.
        step_weight = 1 / self.config.algorithm.verify_share / plan.verify_chance
        return [generator_group(episode, self.config, plan.verifications, step_weight) for episode in finished.episodes]

    def score_batch(self, plan: StepPlan, episodes: Sequence[Episode]) -> BatchScores:
        self.averages = self._next_averages
        return super().score_batch(plan, episodes)

    def _verifier_groups(self, plan: StepPlan, finished: FinishedEpisodes) -> list[Group]:
        """Return groups of verifications, but none until every grade is known, since the class weights need all."""
        algorithm = self.config.algorithm
        self._waiting += finished.episodes
        if finished.labels is None:
            return []
        labels = self._shuffle_labels(plan, finished.labels) if algorithm.shuffle_labels else finished.labels
        right = sum(labels.values()) * plan.verifications
        wrong = len(labels) * plan.verifications - right
        self._next_averages = self.averages.after(right, wrong, algorithm.class_decay)
        weights = self._next_averages.weights(right, wrong, algorithm.class_weights)
        groups = []
        for episode in self._waiting:
            if episode.index in labels:
                label = labels[episode.index]
                groups.append(verifier_group(episode, label, self.config.verifier.format_weight, weights[label]))
        self._waiting = []
        return groups

    def _shuffle_labels(self, plan: StepPlan, labels: dict[int, bool]) -> dict[int, bool]:
        rng = random.Random(derive_seed(self.config.run.seed, "labels", plan.step))
        return dict(zip(labels, rng.sample(list(labels.values()), len(labels)), strict=True))
