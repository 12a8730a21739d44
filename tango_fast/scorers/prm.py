"""A frozen process reward model (PRM). A step's score is the probability of label 1 at its separator's last token."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
from torch import Tensor

from tango_fast.algorithm.rewards import generator_group
from tango_fast.model.packing import PackedBatch
from tango_fast.records import Episode, Group, ParsedSolution, Problem, Rating, Response, StepPlan
from tango_fast.scorers.base import BatchScores, Metrics
from tango_fast.scorers.reward_model import HeadOutput, RewardModel, labelled_response
from tango_fast.trainer.policy import DeviceBatch, Head


class ProcessRewardModel(RewardModel):
    """Rewards the generator with a PRM's step scores, which count as a verifier's judgements do."""

    def score_batch(self, plan: StepPlan, episodes: Sequence[Episode]) -> BatchScores:
        """Score every step of every solution, and return the groups with those scores as their step rewards."""
        attempts = [(episode.problem, attempt) for episode in episodes for attempt in episode.attempts]
        scores, metrics = self._score_steps([(problem, attempt.solution.parsed) for problem, attempt in attempts])
        scored = {
            attempt: replace(attempt, step_scores=step_scores if attempt.solution.step_ends else None)
            for (_, attempt), step_scores in zip(attempts, scores, strict=True)
        }
        episodes = [replace(episode, attempts=tuple(map(scored.__getitem__, episode.attempts))) for episode in episodes]
        return BatchScores([generator_group(episode, self.config) for episode in episodes], episodes, metrics)

    def rate(self, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> list[Rating]:
        scores, _ = self._score_steps(pairs)
        return [step_scores or None for step_scores in scores]

    def _score_steps(self, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> tuple[list[tuple[float, ...]], Metrics]:
        """Return each solution's step scores, which are empty if it is too long, and the model's metrics."""
        inputs: list[tuple[bytes, Response | None]] = []
        for problem, solution in pairs:
            prompt, *steps = self._prompter.build_step_score_prompt(problem, solution)
            ends = np.cumsum([len(step) for step in steps])
            # The row that predicts a token has read those before it, so one more follows the last separator.
            response = labelled_response(np.concatenate([*steps, [0]], dtype=np.int32))
            fits = steps and len(prompt) + ends[-1] <= self.policy.settings.max_length
            inputs.append((prompt.tobytes(), replace(response, step_ends=tuple(ends)) if fits else None))
        by_prompt = groupby(((prompt, response) for prompt, response in inputs if response), key=lambda pair: pair[0])
        groups = [
            Group(index, np.frombuffer(prompt, np.int32), tuple(response for _, response in members))
            for index, (prompt, members) in enumerate(by_prompt)
        ]
        values, metrics = self._run_model(groups, train=False)
        scores = [tuple(values[text][list(text.step_ends)].tolist()) if text else () for _, text in inputs]
        return scores, {name: value for name, value in metrics.items() if name != "reward_model_loss"}

    def _make_head(self, packed: PackedBatch, batch: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[HeadOutput]:
        def head(hidden: Tensor, weight: Tensor, _: Tensor) -> HeadOutput:
            return HeadOutput(labels.new_zeros(()), (hidden.float() @ weight.float().T).softmax(-1)[:, 1])

        return head
