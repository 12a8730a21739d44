"""A frozen process reward model. A step's score is the probability of label 1 at its separator's last token."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from torch import Tensor

from tango_fast.algorithm.rewards import generator_group
from tango_fast.model.packing import PackedBatch
from tango_fast.records import Attempt, Completion, Episode, Group, Rating, Response, Verdict, Verification
from tango_fast.scorers.reward_model import RewardModel, Scored, labelled_response, passes
from tango_fast.trainer.policy import DeviceBatch, Head

_NOTHING_SAMPLED = Completion(np.empty(0, np.int32), np.empty(0, np.float32))


class ProcessRewardModel(RewardModel):
    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[Rating]:
        separator = self.config.verifier.step_separator
        texts: list[tuple[bytes, Response | None]] = []
        for question, solution in pairs:
            prompt, *steps = self._prompter.ask_to_score_steps(question, solution, separator)
            ends = np.cumsum([len(step) for step in steps])
            # The row that predicts a token has read those before it, so one more follows the last separator.
            text = labelled_response(np.concatenate([*steps, [0]], dtype=np.int32))
            fits = steps and len(prompt) + ends[-1] <= self.policy.settings.max_length
            texts.append((prompt.tobytes(), replace(text, step_ends=tuple(ends)) if fits else None))
        shared = groupby(((prompt, text) for prompt, text in texts if text), key=lambda pair: pair[0])
        groups = [
            Group(index, np.frombuffer(prompt, np.int32), tuple(text for _, text in own))
            for index, (prompt, own) in enumerate(shared)
        ]
        scores = self._values(groups, learns=False)
        del self.figures["reward_model_loss"]
        return [tuple(scores[text][list(text.step_ends)].tolist()) if text else None for _, text in texts]

    def _rewarded(self, episodes: Sequence[Episode], groups: Sequence[Group]) -> list[Group]:
        pairs = [(each.problem.question, attempt.solution.text) for each in episodes for attempt in each.attempts]
        ratings = iter(self.probabilities(pairs))
        self.judged = [
            replace(each, attempts=tuple(_judged(attempt, next(ratings)) for attempt in each.attempts))
            for each in episodes
        ]
        return [generator_group(episode, self.config) for episode in self.judged]

    def _head(self, batch: PackedBatch, staged: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[Scored]:
        def head(hidden: Tensor, weight: Tensor, _: Tensor) -> Scored:
            return Scored(labels.new_zeros(()), (hidden.float() @ weight.float().T).softmax(-1)[:, 1])

        return head


def _judged(attempt: Attempt, scores: Rating) -> Attempt:
    """As if a verifier had written the scores, so that the rewards, figures and warnings are a verifier's."""
    if not isinstance(scores, tuple):
        return replace(attempt, verifier_prompt=_NOTHING_SAMPLED.tokens if attempt.solution.step_ends else None)
    judgements = tuple(map(passes, scores))
    text = " ".join(f"{score:.3f}" for score in scores)
    verification = Verification(_NOTHING_SAMPLED, text, Verdict(judgements, all(judgements), 1.0))
    return replace(attempt, verifier_prompt=_NOTHING_SAMPLED.tokens, verifications=(verification,))
