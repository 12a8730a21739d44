"""The advantage estimators: GRPO, RLOO, REINFORCE++, and a user's own.

A built-in estimator normalises the rewards on the host, which gives a few numbers for each response, its
`AdvantageParams`. The `step_advantages` kernel then expands those to the tokens of each micro-batch:

    A = (1 - α) A_out + α A_step

A_out comes from the response's reward. A_step sums the normalised rewards of the steps that end at or after the token.
"""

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

RLOO_STEP_GAIN = 10  # RLOO's step advantages are multiplied by this.


def needs_whole_batch(estimator: Estimator) -> bool:
    """Return whether the estimator normalises over the whole batch, and so must wait for every group."""
    return estimator == "reinforce_pp"


def advantage_params(
    groups: Sequence[Group], estimator: Estimator, by_std: bool = True
) -> dict[Response, AdvantageParams]:
    """Normalise the groups' rewards, and return the numbers from which each response's advantages are computed.

    A reward model's token rewards are summed into a second outcome, which is normalised separately and serves as
    A_step. With `by_std` false, GRPO subtracts the mean but does not divide by the standard deviation.
    """
    params = {response: AdvantageParams(0.0, 0.0, 0.0) for group in groups for response in group.responses}
    # A group in which every call failed has no reward, so it must not move the batch's baseline.
    groups = [group for group in groups if not all(response.failed for response in group.responses)]
    if not groups:
        return params
    params |= _normalise_rewards(groups, estimator, by_std)
    if groups[0].responses[0].token_rewards is not None:
        summed = [replace(group, responses=tuple(map(_with_summed_reward, group.responses))) for group in groups]
        responses = (response for group in groups for response in group.responses)
        for response, second in zip(responses, _normalise_rewards(summed, estimator, by_std).values(), strict=True):
            params[response] = AdvantageParams(params[response].outcome, centre=0.0, scale=0.0, offset=second.outcome)
    return params


def _with_summed_reward(response: Response) -> Response:
    return replace(response, reward=float(np.asarray(response.token_rewards).sum()))


def _normalise_rewards(groups: Sequence[Group], estimator: Estimator, by_std: bool) -> dict[Response, AdvantageParams]:
    """Normalise the outcome rewards and the step rewards separately. The result is in the order of the responses."""
    if estimator == "reinforce_pp":
        return _whiten_over_batch(groups)
    params = {}
    for group in groups:
        mean, scale = _group_normaliser([response.reward for response in group.responses], estimator, by_std)
        step_rewards = [r for response in group.responses for r in _step_rewards(response).flat if not math.isnan(r)]
        centre, step_scale = _group_normaliser(step_rewards, estimator, by_std)
        step_scale *= group.step_weight * (RLOO_STEP_GAIN if estimator == "rloo" else 1)
        for response in group.responses:
            params[response] = AdvantageParams((response.reward - mean) * scale, centre, step_scale)
    return params


def token_advantages(
    responses: Sequence[Response],
    params: Mapping[Response, AdvantageParams],
    alpha: float,
    device: torch.device,
    backend: Backend,
) -> Tensor:
    """Return A = (1 - α) A_out + α A_step for the responses' tokens, laid end to end.

    If the responses already have advantages, from PRIME or a user's estimator, those are returned instead. A response
    that could not be scored never gets a positive advantage.
    """
    if responses[0].advantages is not None:
        advantages = upload(np.concatenate([np.asarray(r.advantages, np.float32) for r in responses]), device)
    else:
        advantages = step_advantages(
            **step_advantage_arguments(responses, params, device), alpha=alpha, backend=backend
        )
    failed = [response.failed for response in responses]
    if not any(failed):
        return advantages
    # The lowest reward is not enough: step rewards, a batch-wide baseline or a user's estimator may still lift it.
    token_failed = upload(np.repeat(failed, [len(response) for response in responses]), device)
    return torch.where(token_failed, advantages.clamp(max=0), advantages)


def with_custom_advantages(group: Group, hook: Hook, **step_values: object) -> Group:
    """Call the user's estimator on one group, and return the group with each response's token advantages filled in.

    The function sees M responses padded to T tokens. It returns one advantage for each response [M] or token [M, T].
    `step_values` are the arguments that all of a step's groups share: `alpha`, `role` and `step`.
    """
    lengths = torch.tensor([len(response) for response in group.responses])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    token_rewards = torch.zeros(mask.shape, dtype=torch.float64)
    for row, response in zip(token_rewards, group.responses, strict=True):
        if response.token_rewards is not None:
            row[: len(response)] = torch.from_numpy(response.token_rewards)
        else:
            ends = torch.tensor(response.step_ends, dtype=torch.int64)
            row.index_add_(0, ends, torch.from_numpy(_mean_step_rewards(response) * group.step_weight))
    rewards = torch.tensor([response.reward for response in group.responses], dtype=torch.float64)
    values = {"rewards": rewards, "token_rewards": token_rewards, "mask": mask, "row": group.problem.read_row()}
    texts = [response.text for response in group.responses]
    result = torch.as_tensor(call_hook(hook, **values, responses=texts, **step_values))
    if result.shape not in (mask.shape, rewards.shape):
        needed = f"{list(rewards.shape)} or {list(mask.shape)}"
        raise ValueError(f"it returned the shape {list(result.shape)}, where {needed} is needed")
    rows = result.reshape(len(rewards), -1).expand(mask.shape).float().numpy()
    if not (np.abs(rows[mask.numpy()]) <= LARGEST_REWARD).all():
        raise ValueError(f"it returned NaN or a huge number for a group with the rewards {rewards.tolist()}")
    responses = tuple(replace(r, advantages=row[: len(r)]) for r, row in zip(group.responses, rows, strict=True))
    return replace(group, responses=responses)


def has_signal(response: Response, params: AdvantageParams, alpha: float) -> bool:
    """Return whether any of the response's tokens can have an advantage other than 0."""
    if response.advantages is not None:
        return bool(response.advantages.any())
    return bool((1 - alpha) * params.outcome or alpha * (params.scale or params.offset))


def step_advantage_arguments(
    responses: Sequence[Response], params: Mapping[Response, AdvantageParams], device: torch.device
) -> dict[str, Any]:
    """Return the arguments of the `step_advantages` kernel for these responses, on the device."""

    def to_device(values: object, dtype: type) -> Tensor:
        return upload(np.asarray(values, dtype), device)

    token_starts = np.cumsum([0, *map(len, responses)])
    columns = to_device([params[response] for response in responses], np.float64).T
    # The kernel skips a judgement of 0, but 0 is a valid step reward. So the rewards are centred here, after which a 0
    # adds nothing whether it is skipped or not. The kernel divides by the number of steps itself, so that is undone.
    centred = [np.nan_to_num(_step_rewards(r) - params[r].centre) * len(r.step_ends) for r in responses]
    return dict(zip(AdvantageParams._fields, columns, strict=True)) | {
        "centre": torch.zeros_like(columns[0]),
        "token_starts": to_device(token_starts, np.int64),
        "step_starts": to_device(np.cumsum([0, *(len(response.step_ends) for response in responses)]), np.int64),
        "step_ends": to_device([end for response in responses for end in response.step_ends], np.int64),
        "judgements": to_device(np.concatenate(centred), np.float64),
        "total_tokens": int(token_starts[-1]),
    }


def _step_rewards(response: Response) -> np.ndarray:
    """Return rewards [K steps, R verifications]: ±1 or a user's reward, over K. An unusable verification has NaN."""
    rewards = np.full((len(response.step_ends), len(response.step_rewards)), np.nan)
    for column, of_verification in enumerate(response.step_rewards):
        if of_verification is not None:
            rewards[:, column] = of_verification
    return rewards / max(1, len(response.step_ends))


def _mean_step_rewards(response: Response) -> np.ndarray:
    """Return each step's mean reward over the verifications, in which an unusable one counts as 0."""
    return np.nan_to_num(_step_rewards(response)).mean(1)


def _group_normaliser(rewards: Sequence[float], estimator: Estimator, by_std: bool) -> tuple[float, float]:
    """Return the centre and scale with which GRPO or RLOO turns a group's reward r into (r - centre) · scale.

    Equal rewards get a scale of 0, so that a rounding error in their mean is not magnified.
    """
    n = len(rewards)
    if n == 1 and estimator == "grpo":
        return 0.0, 1 / (1 + 1e-6)
    if n < 2 or max(rewards) == min(rewards):
        return 0.0, 0.0
    if estimator == "grpo" and not by_std:  # This is Dr. GRPO.
        return float(np.mean(rewards)), 1.0
    scale = 1 / (float(np.std(rewards, ddof=1)) + 1e-6) if estimator == "grpo" else n / (n - 1)
    return float(np.mean(rewards)), scale


def _whiten_over_batch(groups: Sequence[Group]) -> dict[Response, AdvantageParams]:
    """Give the outcome rewards and the step returns mean 0 and variance 1 over all tokens, as REINFORCE++ does."""
    responses = [response for group in groups for response in group.responses]
    mean, scale = _token_normaliser([r.reward for r in responses], [len(r) for r in responses])
    # The return is constant between step ends, and 0 after the last.
    returns: list[float] = []
    run_lengths: list[int] = []
    for response in responses:
        returns += [*_mean_step_rewards(response)[::-1].cumsum()[::-1], 0.0]
        run_lengths += np.diff([-1, *response.step_ends, len(response) - 1]).tolist()
    step_mean, step_scale = _token_normaliser(returns, run_lengths)
    step_scale *= groups[0].step_weight  # With this estimator, a step verifies all of its groups or none.
    return {r: AdvantageParams((r.reward - mean) * scale, 0.0, step_scale, -step_mean * step_scale) for r in responses}


def _token_normaliser(values: Sequence[float], repeats: Sequence[int]) -> tuple[float, float]:
    """Return the centre and scale that whiten the values, each of which counts `repeats` times."""
    tokens = np.repeat(np.asarray(values, np.float64), repeats)
    if tokens.min() == tokens.max():
        return 0.0, 0.0
    return float(tokens.mean()), 1 / math.sqrt(tokens.var(ddof=1) + 1e-8)
