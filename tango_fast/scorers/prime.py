"""PRIME (Cui et al., arXiv 2502.01456) as its released code computes it.

A response's token rewards are q = log p_reward - log p_reference. For a group of n responses with outcomes y:

    r  = q / (M + 1e-6), where M is the batch's largest |Σ_{s ≥ t} q_s|
    r' = (n r - Σ_j mean(r_j)) / (n - 1)        y' = (n y - Σ_j y_j) / (n - 1)
    A  = y' + Σ_{s ≥ t} r'_s, whitened over the batch's tokens
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tango_fast.algorithm.rewards import generator_group
from tango_fast.model.packing import PackedBatch
from tango_fast.records import Episode, Group, ParsedSolution, Problem, Rating, Response, StepPlan
from tango_fast.runtime.devices import upload
from tango_fast.scorers.base import BatchScores
from tango_fast.scorers.reward_model import HeadOutput, RewardModel, labelled_response, ranking_metrics, sigmoid
from tango_fast.trainer.policy import DeviceBatch, Head
from tango_kernels import Backend, token_logprobs, token_returns


def reward_model_losses(q: Tensor, lengths: Sequence[int], outcomes: Tensor, beta: float) -> Tensor:
    """Return the reward model's cross-entropy loss for each response. Their tokens lie end to end in `q`."""
    sums = torch.stack([part.sum() for part in q.split(list(lengths))])
    return binary_cross_entropy_with_logits(beta * sums, outcomes, reduction="none")


def prime_advantages(groups: Sequence[Group], device: torch.device, backend: Backend) -> list[np.ndarray]:
    """Return the token advantages A of every response of the batch, in order, by the equations above."""
    rewards: list[Any] = [response.token_rewards for group in groups for response in group.responses]
    bounds = np.cumsum([0, *map(len, rewards)])
    starts = upload(bounds, device)
    q = upload(np.concatenate(rewards), device)
    largest = token_returns(starts, q, backend=backend).abs().max().item()
    terms = []  # This has each response's (y', centre, scale), such that r' = scale · (q - centre).
    for group in groups:
        leave_one_out = len(group.responses) / (len(group.responses) - 1)
        outcomes = np.array([response.reward for response in group.responses])
        centre = np.mean([np.asarray(response.token_rewards).mean(dtype=np.float64) for response in group.responses])
        terms += [(leave_one_out * (y - outcomes.mean()), centre, leave_one_out / (largest + 1e-6)) for y in outcomes]
    offset, centres, scale = upload(np.array(terms, np.float64), device).T
    returns = token_returns(starts, q, offset=offset, centre=centres, scale=scale, backend=backend).double()
    whitened = (returns - returns.mean()) / (returns.var() + 1e-8).sqrt()
    return np.split(whitened.cpu().numpy(), bounds[1:-1])


class Prime(RewardModel):
    """Gives the generator PRIME's advantages, from the reward model as it was before this step's update of it.

    Its head's values for a response are two rows: q, and the reference's log-probs for the generator's KL term.
    """

    def score_batch(self, plan: StepPlan, episodes: Sequence[Episode]) -> BatchScores:
        """Give every token its implicit reward, train the model on the grades, and return the groups."""
        labelled = [_labelled_by_grade(episode) for episode in episodes]
        values, metrics = self._run_model(labelled, train=True)
        groups = []
        for episode, examples in zip(episodes, labelled, strict=True):
            group = generator_group(episode, self.config)
            responses = []
            for response, example in zip(group.responses, examples.responses, strict=True):
                q, ref_logprobs = values[example]
                responses.append(replace(response, token_rewards=q, ref_logprobs=ref_logprobs))
            groups.append(replace(group, responses=tuple(responses)))
        return BatchScores(self._with_advantages(groups), episodes, {**metrics, **ranking_metrics(episodes, groups)})

    def rate(self, pairs: Sequence[tuple[Problem, ParsedSolution]]) -> list[Rating]:
        end_id = self.policy.source.end_id
        ending = np.array([] if end_id is None else [end_id], np.int32)
        texts = (solution.text for _, solution in pairs)
        responses = [labelled_response(np.append(self._prompter.encode_response(text), ending)) for text in texts]
        groups = []
        for (problem, _), response in zip(pairs, responses, strict=True):
            prompt = self._prompter.build_solve_prompt(problem)
            if len(prompt) + len(response) <= self.policy.settings.max_length + 1:
                groups.append(Group(0, prompt, (response,)))
        values, _ = self._run_model(groups, train=False)
        beta = self.config.verifier.beta
        return [sigmoid(beta * values[response][0].sum()) if response in values else None for response in responses]

    def _with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with PRIME's advantage for each token filled in."""
        compute = self.policy.world.compute
        advantages = iter(prime_advantages(groups, compute.device, compute.kernels))
        finished = []
        for group in groups:
            responses = tuple(replace(response, advantages=next(advantages)) for response in group.responses)
            finished.append(replace(group, responses=responses))
        return finished

    def _make_head(self, packed: PackedBatch, batch: DeviceBatch, labels: Tensor, weights: Tensor) -> Head[HeadOutput]:
        lengths = [len(response) for response in packed.responses]
        reference, kl_reference = self.policy.forward(batch, self._reference_head, of_reference=True)

        def head(hidden: Tensor, weight: Tensor, tokens: Tensor) -> HeadOutput:
            logprobs, _ = self.policy.kernel(token_logprobs)(hidden, weight, tokens)
            q = logprobs - reference
            losses = reward_model_losses(q, lengths, labels, self.config.verifier.beta)
            return HeadOutput((weights * losses).sum(), torch.stack([q.detach(), kl_reference]))

        return head

    def _reference_head(self, hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probs at this model's temperature, and at the generator's."""
        logprobs, _ = self.policy.kernel(token_logprobs)(hidden, weight, tokens)
        temperature = self.config.generator.temperature
        if temperature == self.policy.settings.temperature or not self.config.algorithm.kl_coef:
            return logprobs, logprobs
        kl_logprobs, _ = self.policy.kernel(token_logprobs, temperature=temperature)(hidden, weight, tokens)
        return logprobs, kl_logprobs


def _labelled_by_grade(episode: Episode) -> Group:
    """Return the episode's solutions as training examples, in which an unknown grade has no weight."""
    responses = tuple(
        Response(attempt.solution.completion, reward=attempt.grade.correct, weight=attempt.grade.known)
        for attempt in episode.attempts
    )
    return Group(episode.index, episode.prompt, responses)
