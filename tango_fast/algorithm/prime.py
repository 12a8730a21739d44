"""PRIME (Cui et al., arXiv 2502.01456) as its released code computes it.

A response's token rewards are q = log p_reward - log p_reference. For a group of n responses with outcomes y:

    r  = q / (M + 1e-6), where M is the batch's largest |Σ_{s ≥ t} q_s|
    r' = (n r - Σ_j mean(r_j)) / (n - 1)        y' = (n y - Σ_j y_j) / (n - 1)
    A  = y' + Σ_{s ≥ t} r'_s, whitened over the batch's tokens
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from tango_fast.records import Group
from tango_fast.runtime.devices import upload
from tango_kernels import Backend, token_returns


def reward_model_losses(q: Tensor, lengths: Sequence[int], outcomes: Tensor, beta: float) -> Tensor:
    """Of each response, whose tokens lie end to end in `q`."""
    sums = torch.stack([each.sum() for each in q.split(list(lengths))])
    return binary_cross_entropy_with_logits(beta * sums, outcomes, reduction="none")


def prime_advantages(groups: Sequence[Group], device: torch.device, backend: Backend) -> list[np.ndarray]:
    """Of the whole batch's responses, in order."""
    rewards: list[Any] = [response.token_rewards for group in groups for response in group.responses]
    starts = np.cumsum([0, *map(len, rewards)])
    packed = upload(starts, device), upload(np.concatenate(rewards), device)
    largest = token_returns(*packed, backend=backend).abs().max().item()
    terms: list[Any] = []  # each response's (y', centre, scale), such that r' = scale · (q - centre)
    for group in groups:
        n, outcomes = len(group.responses), np.array([response.reward for response in group.responses])
        centre = np.mean([np.mean(rewards[len(terms) + j], dtype=np.float64) for j in range(n)])
        terms += [(n / (n - 1) * (y - outcomes.mean()), centre, n / (n - 1) / (largest + 1e-6)) for y in outcomes]
    offset, centres, scale = upload(np.array(terms, np.float64), device).T
    returns = token_returns(*packed, offset=offset, centre=centres, scale=scale, backend=backend).double()
    whitened = (returns - returns.mean()) / (returns.var() + 1e-8).sqrt()
    return np.split(whitened.cpu().numpy(), starts[1:-1])
