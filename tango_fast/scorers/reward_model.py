"""What reward models share: a model that scores in one forward pass, and may learn from the grades in it.

Every rank is given the same solutions, computes its share of them, and ends with all the rewards.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tango_fast.algorithm.rewards import ClassAverages, generator_group
from tango_fast.config.schema import Config
from tango_fast.model.packing import PackedBatch
from tango_fast.records import Completion, Episode, FinishedEpisodes, Group, Response, StepPlan, Tokens
from tango_fast.runtime.devices import upload
from tango_fast.scorers.base import Scorer
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.micro_batches import balance_micro_batches, forward_flops, micro_batches_for_rank
from tango_fast.trainer.policy import DeviceBatch, Head, Policy


class Scored(NamedTuple):
    loss: Tensor  # summed over the responses
    values: Tensor  # [..., N], for each token


def labelled_response(tokens: Tokens, label: bool = False, weight: float = 1.0) -> Response:
    """Of tokens that no engine sampled."""
    return Response(Completion(tokens, np.zeros(len(tokens), np.float32)), float(label), weight)


def sigmoid(logit: float) -> float:
    return float(1 + np.tanh(np.float64(logit) / 2)) / 2


def passes(probability: float) -> bool:
    return probability > 0.5


class RewardModel(Scorer):
    computes_as = "verifier"

    def __init__(self, config: Config, averages: ClassAverages, policy: Policy, prompter: Prompter) -> None:
        super().__init__(config, averages)
        self.policy = policy
        self._prompter = prompter
        self._episodes: list[Episode] = []

    def score(self, plan: StepPlan, arrived: FinishedEpisodes) -> list[Group]:
        self._episodes += arrived.episodes
        return []

    def finish(self, plan: StepPlan) -> list[Group]:
        episodes = sorted(self._episodes, key=lambda episode: episode.index)
        self._episodes = []
        groups = self._rewarded(episodes, [generator_group(episode, self.config) for episode in episodes])
        if not self.judged:
            self.figures["reward_model_accuracy"] = _ranking_accuracy(episodes, groups)
        return groups

    def _rewarded(self, episodes: Sequence[Episode], groups: Sequence[Group]) -> list[Group]:
        """The groups with the rewards from before this step's update, which it also makes."""
        raise NotImplementedError

    def _head(self, batch: PackedBatch, staged: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[Scored]:
        """For one micro-batch. It has a label and a weight for each response."""
        raise NotImplementedError

    def _values(self, groups: Sequence[Group], learns: bool) -> dict[Response, np.ndarray]:
        """What the head gives for each response. If it `learns`, their rewards are its labels for one update."""
        policy = self.policy
        responses = [response for group in groups for response in group.responses]
        outputs, flops = self._own_passes(groups, policy.backward if learns else policy.forward)

        places = {response: n for n, response in enumerate(responses)}
        values: dict[int, np.ndarray] = {}
        for batch, scored in outputs:  # only now does the host wait for the device
            parts = scored.values.cpu().split([len(response) for response in batch.responses], dim=-1)
            for response, part in zip(batch.responses, parts, strict=True):
                values[places[response]] = part.numpy().copy()
        loss = sum(scored.loss.item() for _, scored in outputs)
        passes = (policy.settings.passes_to_train if learns else 1) + policy.has_reference

        all_values, losses, all_flops = zip(*policy.world.gather((values, loss, passes * flops)), strict=True)
        grad_norm = policy.step(len(responses)) if learns and responses else None
        self.figures = {
            "reward_model_loss": sum(losses) / len(responses) if responses else None,
            "reward_model_grad_norm": grad_norm,
            "reward_model_flops": sum(all_flops),
        }
        return {responses[place]: value for of_rank in all_values for place, value in of_rank.items()}

    def _own_passes(
        self, groups: Sequence[Group], run: Callable[[DeviceBatch, Head[Scored]], Scored]
    ) -> tuple[list[tuple[PackedBatch, Scored]], float]:
        """This rank's micro-batches with their results, and the FLOPs of one forward pass over them."""
        policy = self.policy
        world = policy.world
        outputs = []
        flops = 0.0
        rounds = balance_micro_batches(groups, world.size, policy.plan.micro_batch_tokens, policy.model_info.pair_cost)
        for mine, batch in micro_batches_for_rank(rounds, world.rank, range(world.size)):
            staged = policy.stage(batch)
            terms = [(response.reward, response.weight if mine else 0) for response in batch.responses]
            labels, weights = upload(np.array(terms, np.float32), world.compute.device).T
            scored = run(staged, self._head(batch, staged, labels, weights))
            if mine:  # otherwise it is a filler
                outputs.append((batch, scored))
            flops += forward_flops(mine, policy.model_info)
        return outputs, flops


def _ranking_accuracy(episodes: Sequence[Episode], groups: Sequence[Group]) -> float | None:
    """How often a right solution scores above a wrong one of the same problem. A tie counts half."""
    wins = []
    for episode, group in zip(episodes, groups, strict=True):
        scores = np.array([np.asarray(response.token_rewards).sum() for response in group.responses])
        right = np.array([attempt.grade.correct for attempt in episode.attempts])
        known = np.array([attempt.grade.known for attempt in episode.attempts])
        margins = scores[right, None] - scores[known & ~right]
        wins += ((np.sign(margins) + 1) / 2).ravel().tolist()
    return fmean(wins) if wins else None
