"""What the reward models share: they score in one forward pass, and may learn from the grades in that same pass.

Every rank is given the same solutions, computes its share of them, and ends with all the rewards.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.config.schema import Config
from tango_fast.model.packing import PackedBatch
from tango_fast.records import (
    Completion,
    Episode,
    FinishedEpisodes,
    Group,
    ParsedSolution,
    Problem,
    Rating,
    Response,
    StepPlan,
    Tokens,
)
from tango_fast.runtime.devices import upload
from tango_fast.scorers.base import Metrics, Scorer
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.micro_batches import balance_micro_batches, forward_flops, micro_batches_for_rank
from tango_fast.trainer.policy import DeviceBatch, Head, Policy


class HeadOutput(NamedTuple):
    """What a reward model's head returns for one micro-batch."""

    loss: Tensor  # This is summed over the responses.
    values: Tensor  # The shape is [..., N], with one column for each response token.


def labelled_response(tokens: Tokens, label: bool = False, weight: float = 1.0) -> Response:
    """Wrap tokens that no engine sampled as a response to train on or to score, with the label as its reward."""
    return Response(Completion(tokens, np.zeros(len(tokens), np.float32)), float(label), weight)


def sigmoid(logit: float) -> float:
    return float(1 + np.tanh(np.float64(logit) / 2)) / 2


class RewardModel(Scorer, ABC):
    """A scorer whose model needs no engine. A subclass implements `score_batch`, `rate` and `_make_head`."""

    def __init__(self, config: Config, averages: ClassAverages, policy: Policy, prompter: Prompter) -> None:
        super().__init__(config, averages)
        self.policy = policy
        self._prompter = prompter

    def score(self, plan: StepPlan, finished: FinishedEpisodes) -> list[Group]:
        """Return no groups, since the model runs once on the whole batch, in `score_batch`."""
        return []

    @abstractmethod
    def rate(self, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> list[Rating]:
        """Return the probability that each (problem, solution) is right. Every rank must be given the same pairs."""

    @abstractmethod
    def _make_head(self, packed: PackedBatch, batch: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[HeadOutput]:
        """Return the head for one micro-batch. `labels` and `weights` have one entry for each response."""

    def _run_model(self, groups: Sequence[Group], train: bool) -> tuple[dict[Response, np.ndarray], Metrics]:
        """Return the head's values for every response, and the model's metrics.

        With `train`, the model then takes one optimizer step, with the responses' rewards as its labels.
        """
        policy = self.policy
        responses = [response for group in groups for response in group.responses]
        outputs, flops = self._run_micro_batches(groups, train)

        indices = {response: index for index, response in enumerate(responses)}
        values: dict[int, np.ndarray] = {}
        for packed, output in outputs:  # Only now does the host wait for the device.
            parts = output.values.cpu().split([len(response) for response in packed.responses], dim=-1)
            for response, part in zip(packed.responses, parts, strict=True):
                values[indices[response]] = part.numpy().copy()
        loss = sum(output.loss.item() for _, output in outputs)
        passes = (policy.settings.passes_to_train if train else 1) + policy.has_reference

        all_values, losses, all_flops = zip(*policy.world.gather((values, loss, passes * flops)), strict=True)
        metrics = {
            "reward_model_loss": sum(losses) / len(responses) if responses else None,
            "reward_model_grad_norm": policy.step(len(responses)) if train and responses else None,
            "reward_model_flops": sum(all_flops),
        }
        return {responses[index]: value for of_rank in all_values for index, value in of_rank.items()}, metrics

    def _run_micro_batches(
        self, groups: Sequence[Group], train: bool
    ) -> tuple[list[tuple[PackedBatch, HeadOutput]], float]:
        """Run this rank's micro-batches. Return each with its output, and the FLOPs of one forward pass over them."""
        policy = self.policy
        world = policy.world
        run = policy.backward if train else policy.forward
        outputs = []
        flops = 0.0
        rounds = balance_micro_batches(groups, world.size, policy.plan.micro_batch_tokens, policy.model_info.pair_cost)
        for local_groups, packed in micro_batches_for_rank(rounds, world.rank, range(world.size)):
            batch = policy.to_device(packed)
            targets = [(response.reward, response.weight if local_groups else 0) for response in packed.responses]
            labels, weights = upload(np.array(targets, np.float32), world.compute.device).T
            output = run(batch, self._make_head(packed, batch, labels, weights))
            if local_groups:  # Otherwise the micro-batch is a filler.
                outputs.append((packed, output))
            flops += forward_flops(local_groups, policy.model_info)
        return outputs, flops


def ranking_metrics(episodes: Sequence[Episode], groups: Sequence[Group]) -> dict[str, float | None]:
    """Return how often a right solution scores above a wrong one of the same problem. A tie counts as a half."""
    wins = []
    for episode, group in zip(episodes, groups, strict=True):
        scores = np.array([np.asarray(response.token_rewards).sum() for response in group.responses])
        right = np.array([attempt.grade.correct for attempt in episode.attempts])
        known = np.array([attempt.grade.known for attempt in episode.attempts])
        margins = scores[right, None] - scores[known & ~right]
        wins += ((np.sign(margins) + 1) / 2).ravel().tolist()
    return {"reward_model_accuracy": fmean(wins) if wins else None}
