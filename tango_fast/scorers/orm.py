"""An outcome reward model (ORM): a decoder with one scalar head, which is read at a solution's last token.

It learns by class-weighted cross-entropy against the grade.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tango_fast.algorithm.rewards import generator_group
from tango_fast.model.packing import PackedBatch, common_prefix_length
from tango_fast.records import Episode, Group, ParsedSolution, Problem, Rating, Response, StepPlan
from tango_fast.runtime.devices import upload
from tango_fast.scorers.base import BatchScores, Metrics
from tango_fast.scorers.reward_model import HeadOutput, RewardModel, labelled_response, ranking_metrics, sigmoid
from tango_fast.trainer.policy import DeviceBatch, Head


class _Example(NamedTuple):
    solution: ParsedSolution
    label: bool = False
    weight: float = 1.0


class OutcomeRewardModel(RewardModel):
    """Rewards each solution with the ORM's probability that it is right, from before this step's update of the ORM."""

    def score_batch(self, plan: StepPlan, episodes: Sequence[Episode]) -> BatchScores:
        """Score every solution, train the model on the grades unless it is frozen, and return the groups."""
        weights = self._update_class_weights(episodes)
        cases = []
        for episode in episodes:
            examples = []
            for attempt in episode.attempts:
                grade = attempt.grade
                weight = weights[grade.correct] if grade.known else 0
                examples.append(_Example(attempt.solution.parsed, grade.correct, weight))
            cases.append((episode.problem, examples))
        probabilities, metrics = self._predict(cases, train=not self.policy.settings.frozen)
        outcome_groups = (generator_group(episode, self.config) for episode in episodes)
        groups = list(map(_with_token_rewards, outcome_groups, probabilities))
        return BatchScores(groups, episodes, {**metrics, **ranking_metrics(episodes, groups)})

    def rate(self, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> list[Rating]:
        rows, _ = self._predict([(problem, [_Example(solution)]) for problem, solution in pairs], train=False)
        return [probability for (probability,) in rows]

    def _update_class_weights(self, episodes: Sequence[Episode]) -> dict[bool, float]:
        """Add this batch to the moving averages, and return the weights of right and of wrong solutions."""
        algorithm = self.config.algorithm
        grades = [attempt.grade for episode in episodes for attempt in episode.attempts if attempt.grade.known]
        right = sum(grade.correct for grade in grades)
        wrong = len(grades) - right
        self.averages = self.averages.after(right, wrong, algorithm.class_decay)
        return self.averages.weights(right, wrong, algorithm.class_weights)

    def _predict(
        self, cases: Sequence[tuple[Problem, Sequence[_Example]]], train: bool
    ) -> tuple[list[list[float | None]], Metrics]:
        """Return a probability for each solution of each problem, or None if it is too long, and the metrics."""
        groups: list[Group] = []
        rows = []
        for problem, examples in cases:
            texts = [self._prompter.build_score_prompt(problem, example.solution) for example in examples]
            shared = min(common_prefix_length(texts[0], tokens) for tokens in texts)
            row: list[Response | None] = []
            for tokens, example in zip(texts, examples, strict=True):
                # A response's rows end before its last token, so one more is added for the text's own last to be read.
                suffix = np.append(tokens[shared:], np.int32(0))
                fits = len(tokens) <= self.policy.settings.max_length
                row.append(labelled_response(suffix, example.label, example.weight) if fits else None)
            rows.append(row)
            responses = tuple(response for response in row if response is not None)
            if responses:
                groups.append(Group(len(groups), texts[0][:shared], responses))
        logits, metrics = self._run_model(groups, train)
        return [[sigmoid(logits[response][-1]) if response else None for response in row] for row in rows], metrics

    def _make_head(self, packed: PackedBatch, batch: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[HeadOutput]:
        last = upload(np.cumsum([len(response) for response in packed.responses]) - 1, labels.device)

        def head(hidden: Tensor, weight: Tensor, _: Tensor) -> HeadOutput:
            logits = (hidden[last].float() @ weight.float().T)[:, 0]
            loss = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
            return HeadOutput(loss, logits.new_zeros(len(hidden)).index_copy(0, last, logits.detach()))

        return head


def _with_token_rewards(group: Group, probabilities: Sequence[float | None]) -> Group:
    """Put each probability on its response's last token. A response that was too long gets the others' mean."""
    neutral = fmean([probability for probability in probabilities if probability is not None] or [0.5])
    responses = []
    for response, probability in zip(group.responses, probabilities, strict=True):
        rewards = np.zeros(len(response))
        rewards[-1] = neutral if probability is None else probability
        responses.append(replace(response, token_rewards=rewards))
    return replace(group, responses=tuple(responses))
