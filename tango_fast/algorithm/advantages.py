"""The three estimators. Each turns rewards into a AdvantageParams; a kernel spreads that over the tokens."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tango_fast.config.hooks import Hook
from tango_fast.config.schema import Estimator
from tango_fast.records import LARGEST_REWARD, AdvantageParams, Group, Response
from tango_fast.runtime.devices import upload
from tango_fast.runtime.functions import call_hook
from tango_kernels import Backend, step_advantages

RLOO_STEP_GAIN = 10


def needs_whole_batch(estimator: Estimator) -> bool:
    return estimator == "reinforce_pp"


def advantage_params(
    groups: Sequence[Group], estimator: Estimator, by_std: bool = True
) -> dict[Response, AdvantageParams]:
    """A reward model's token rewards are summed into a second outcome, which is normalised apart and is A_step."""
    nothing = {response: AdvantageParams(0.0, 0.0, 0.0) for group in groups for response in group.responses}
    # A group in which every call failed has no reward, so it must not move the batch's baseline.
    groups = [group for group in groups if not all(response.failed for response in group.responses)]
    credit = _of_outcomes_and_steps(groups, estimator, by_std)
    if not groups or groups[0].responses[0].token_rewards is None:
        return nothing | credit
    scored = {
        response: replace(response, reward=float(np.asarray(response.token_rewards).sum())) for response in credit
    }
    scored_groups = [replace(group, responses=tuple(scored[each] for each in group.responses)) for group in groups]
    second = _of_outcomes_and_steps(scored_groups, estimator, by_std)
    return nothing | {
        response: AdvantageParams(first.outcome, centre=0.0, scale=0.0, offset=second[scored[response]].outcome)
        for response, first in credit.items()
    }


def _of_outcomes_and_steps(
    groups: Sequence[Group], estimator: Estimator, by_std: bool = True
) -> dict[Response, AdvantageParams]:
    if estimator == "reinforce_pp":
        return _whitened(groups)
    credit = {}
    for group in groups:
        mean, scale = _group_normaliser([response.reward for response in group.responses], estimator, by_std)
        step_rewards = [r for response in group.responses for r in _step_rewards(response).flat if not math.isnan(r)]
        centre, step_scale = _group_normaliser(step_rewards, estimator, by_std)
        step_scale *= group.step_weight * (RLOO_STEP_GAIN if estimator == "rloo" else 1)
        for response in group.responses:
            credit[response] = AdvantageParams((response.reward - mean) * scale, centre, step_scale)
    return credit


def token_advantages(
    responses: Sequence[Response],
    credit: Mapping[Response, AdvantageParams],
    alpha: float,
    device: torch.device,
    backend: Backend,
) -> Tensor:
    """A = (1 - α) A_out + α A_step for the responses' tokens, laid end to end."""
    if responses[0].advantages is not None:
        advantages = upload(np.concatenate([np.asarray(r.advantages, np.float32) for r in responses]), device)
    else:
        advantages = step_advantages(**scatter_arguments(responses, credit, device), alpha=alpha, backend=backend)
    failed = [response.failed for response in responses]
    if not any(failed):
        return advantages
    # The lowest reward is not enough: step rewards, a batch-wide baseline or a user's estimator may still lift it.
    on_tokens = upload(np.repeat(failed, [len(response) for response in responses]), device)
    return torch.where(on_tokens, advantages.clamp(max=0), advantages)


def with_custom_advantages(group: Group, hook: Hook, alpha: float) -> Group:
    """A user's estimator, on one group of M responses padded to T tokens."""
    lengths = torch.tensor([len(response) for response in group.responses])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    on_tokens = torch.zeros(mask.shape, dtype=torch.float64)
    for row, response in zip(on_tokens, group.responses, strict=True):
        if response.token_rewards is not None:
            row[: len(response)] = torch.from_numpy(response.token_rewards)
        else:
            ends = torch.tensor(response.step_ends, dtype=torch.int64)
            row.index_add_(0, ends, torch.from_numpy(_mean_step_rewards(response) * group.step_weight))
    rewards = torch.tensor([response.reward for response in group.responses], dtype=torch.float64)
    found = torch.as_tensor(call_hook(hook, rewards=rewards, token_rewards=on_tokens, mask=mask, alpha=alpha))
    if found.shape not in (mask.shape, rewards.shape):
        raise ValueError(
            f"it returned the shape {list(found.shape)}, where {list(rewards.shape)} or {list(mask.shape)} is needed"
        )
    rows = found.reshape(len(rewards), -1).expand(mask.shape).float().numpy()
    if not (np.abs(rows[mask.numpy()]) <= LARGEST_REWARD).all():
        raise ValueError(f"it returned NaN or a huge number for a group with the rewards {rewards.tolist()}")
    responses = tuple(replace(r, advantages=row[: len(r)]) for r, row in zip(group.responses, rows, strict=True))
    return replace(group, responses=responses)


def has_signal(response: Response, credit: AdvantageParams, alpha: float) -> bool:
    if response.advantages is not None:
        return bool(response.advantages.any())
    return bool((1 - alpha) * credit.outcome or alpha * (credit.scale or credit.offset))


def scatter_arguments(
    responses: Sequence[Response], credit: Mapping[Response, AdvantageParams], device: torch.device
) -> dict[str, Any]:
    def put(values: object, dtype: type) -> Tensor:
        return upload(np.asarray(values, dtype), device)

    token_starts = np.cumsum([0, *map(len, responses)])
    columns = put([credit[response] for response in responses], np.float64).T
    # The kernel skips a judgement of 0, but 0 is a valid step reward. So the rewards are centred here, after which a 0
    # adds nothing whether it is skipped or not.
    centred = [np.nan_to_num(_step_rewards(r) - credit[r].centre) * len(r.step_ends) for r in responses]
    return dict(zip(AdvantageParams._fields, columns, strict=True)) | {
        "centre": torch.zeros_like(columns[0]),
        "token_starts": put(token_starts, np.int64),
        "step_starts": put(np.cumsum([0, *(len(response.step_ends) for response in responses)]), np.int64),
        "step_ends": put([end for response in responses for end in response.step_ends], np.int64),
        "judgements": put(np.concatenate(centred), np.float64),
        "total_tokens": int(token_starts[-1]),
    }


def _step_rewards(response: Response) -> np.ndarray:
    """Return rewards [K steps, R verifications]: ±1 or a user's reward, over K. An unusable verification has NaN."""
    rewards = np.full((len(response.step_ends), len(response.judgements)), np.nan)
    for column, judgements in enumerate(response.judgements):
        if judgements is not None:
            rewards[:, column] = [-1 if judgement is False else judgement for judgement in judgements]
    return rewards / max(1, len(response.step_ends))


def _mean_step_rewards(response: Response) -> np.ndarray:
    """Return each step's mean reward over the verifications, in which an unusable one counts as 0."""
    return np.nan_to_num(_step_rewards(response)).mean(1)


def _group_normaliser(rewards: Sequence[float], estimator: Estimator, by_std: bool) -> tuple[float, float]:
    """(centre, scale). Equal rewards get scale 0, so that rounding in the mean is not blown up."""
    n = len(rewards)
    if n == 1 and estimator == "grpo":
        return 0.0, 1 / (1 + 1e-6)
    if n < 2 or max(rewards) == min(rewards):
        return 0.0, 0.0
    if estimator == "grpo" and not by_std:  # Dr. GRPO
        return float(np.mean(rewards)), 1.0
    scale = 1 / (float(np.std(rewards, ddof=1)) + 1e-6) if estimator == "grpo" else n / (n - 1)
    return float(np.mean(rewards)), scale


def _whitened(groups: Sequence[Group]) -> dict[Response, AdvantageParams]:
    responses = [response for group in groups for response in group.responses]
    if not responses:
        return {}
    mean, scale = _token_normaliser([r.reward for r in responses], [len(r) for r in responses])
    # The return is constant between step ends, and 0 after the last.
    returns: list[float] = []
    run_lengths: list[int] = []
    for response in responses:
        returns += [*_mean_step_rewards(response)[::-1].cumsum()[::-1], 0.0]
        run_lengths += np.diff([-1, *response.step_ends, len(response) - 1]).tolist()
    step_mean, step_scale = _token_normaliser(returns, run_lengths)
    step_scale *= groups[0].step_weight  # this estimator verifies all of a step's groups, or none
    return {r: AdvantageParams((r.reward - mean) * scale, 0.0, step_scale, -step_mean * step_scale) for r in responses}


def _token_normaliser(values: Sequence[float], repeats: Sequence[int]) -> tuple[float, float]:
    tokens = np.repeat(np.asarray(values, np.float64), repeats)
    if tokens.min() == tokens.max():
        return 0.0, 0.0
    return float(tokens.mean()), 1 / math.sqrt(tokens.var(ddof=1) + 1e-8)
