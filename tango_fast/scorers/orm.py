"""An outcome reward model: a decoder with one scalar head, read at a solution's last token.

It learns by class-weighted cross-entropy against the grade.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tango_fast.model.packing import PackedBatch, common_length
from tango_fast.records import Episode, Group, Rating, Response
from tango_fast.runtime.devices import upload
from tango_fast.scorers.reward_model import RewardModel, Scored, labelled_response, sigmoid
from tango_fast.trainer.policy import DeviceBatch, Head


class _Example(NamedTuple):
    solution: str
    label: bool = False
    weight: float = 1.0


class OutcomeRewardModel(RewardModel):
    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[Rating]:
        cases = [(question, [_Example(solution)]) for question, solution in pairs]
        return [probability for (probability,) in self._rate(cases, learns=False)]

    def _rewarded(self, episodes: Sequence[Episode], groups: Sequence[Group]) -> list[Group]:
        weights = self._class_weights(episodes)
        cases = []
        for episode in episodes:
            examples = []
            for attempt in episode.attempts:
                grade = attempt.grade
                weight = weights[grade.correct] if grade.known else 0
                examples.append(_Example(attempt.solution.text, grade.correct, weight))
            cases.append((episode.problem.question, examples))
        rated = self._rate(cases, learns=not self.policy.settings.frozen)
        return [_with_rewards(group, probabilities) for group, probabilities in zip(groups, rated, strict=True)]

    def _class_weights(self, episodes: Sequence[Episode]) -> dict[bool, float]:
        algorithm = self.config.algorithm
        grades = [attempt.grade for episode in episodes for attempt in episode.attempts if attempt.grade.known]
        right = sum(grade.correct for grade in grades)
        wrong = len(grades) - right
        self.averages = self.averages.after(right, wrong, algorithm.class_decay)
        return self.averages.weights(right, wrong, algorithm.class_weights)

    def _rate(self, cases: Sequence[tuple[str, Sequence[_Example]]], learns: bool) -> list[list[float | None]]:
        """Each case is a question with its solutions. One that is too long to read gets None."""
        groups: list[Group] = []
        rows = []
        for question, examples in cases:
            texts = [self._prompter.ask_to_score(question, example.solution) for example in examples]
            shared = min(common_length(texts[0], tokens) for tokens in texts)
            row: list[Response | None] = []
            for tokens, example in zip(texts, examples, strict=True):
                # A response's rows end before its last token, so one more is added for the text's own last to be read.
                own = np.append(tokens[shared:], np.int32(0))
                fits = len(tokens) <= self.policy.settings.max_length
                row.append(labelled_response(own, example.label, example.weight) if fits else None)
            rows.append(row)
            responses = tuple(response for response in row if response is not None)
            if responses:
                groups.append(Group(len(groups), texts[0][:shared], responses))
        logits = self._values(groups, learns)
        return [[None if response is None else sigmoid(logits[response][-1]) for response in row] for row in rows]

    def _head(self, batch: PackedBatch, staged: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[Scored]:
        last = upload(np.cumsum([len(response) for response in batch.responses]) - 1, labels.device)

        def head(hidden: Tensor, weight: Tensor, _: Tensor) -> Scored:
            logits = (hidden[last].float() @ weight.float().T)[:, 0]
            loss = binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
            return Scored(loss, logits.new_zeros(len(hidden)).index_copy(0, last, logits.detach()))

        return head


def _with_rewards(group: Group, probabilities: Sequence[float | None]) -> Group:
    """On each response's last token. One that was too long to read gets the others' mean."""
    neutral = fmean([probability for probability in probabilities if probability is not None] or [0.5])
    responses = []
    for response, probability in zip(group.responses, probabilities, strict=True):
        rewards = np.zeros(len(response))
        rewards[-1] = neutral if probability is None else probability
        responses.append(replace(response, token_rewards=rewards))
    return replace(group, responses=tuple(responses))
