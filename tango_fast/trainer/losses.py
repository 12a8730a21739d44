"""The policy loss that a config asks for, as a head for `Policy.backward`. All of them use the fused kernel.

PPO's and CISPO's terms are in that kernel. A term that couples tokens, as GSPO's or a user's may, cannot be: a first
pass over the head gives the log-probs, autograd gives the term's slope in each, and the kernel takes those slopes as
its advantages. That costs one more matmul, and whole logits still never exist.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from tango_fast.algorithm.advantages import with_custom_advantages
from tango_fast.config.schema import AlgorithmConfig, Config
from tango_fast.errors import InputError
from tango_fast.model.packing import filler_batch
from tango_fast.records import LARGEST_REWARD, Group, Response
from tango_fast.runtime.functions import FunctionSource, call_with_requested_arguments, load_function
from tango_fast.runtime.redaction import describe_user_error
from tango_fast.trainer.policy import Head, Policy
from tango_kernels import PolicyLoss, token_logprobs

Functions = Mapping[str, Callable[..., Tensor]]  # the user's own, by key
_OWN = ("algorithm.advantage", "algorithm.loss")


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], algorithm: AlgorithmConfig
) -> Tensor:
    """PPO's term with the sequence's ratio, exp of its mean log-ratio, in the form that allows advantages by token."""
    log_ratios = (logprobs.detach() - old_logprobs).split(list(lengths))
    of_sequence = torch.cat([part.mean().expand(len(part)) for part in log_ratios]).clamp(max=20)
    ratio = (of_sequence + logprobs - logprobs.detach()).exp()  # the sequence's value, with each token's own slope
    bounded = ratio.clamp(1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip))
    loss = torch.maximum(-advantages * ratio, -advantages * bounded)
    if not algorithm.dual_clip:
        return loss
    return torch.where(advantages < 0, loss.minimum(-advantages * algorithm.dual_clip), loss)


def policy_head(
    policy: Policy,
    algorithm: AlgorithmConfig,
    users_loss: Callable[..., Tensor] | None,
    advantages: Tensor,
    lengths: Sequence[int],
    noting_failure: Callable[[], AbstractContextManager[None]] = nullcontext,
    *,
    policy_weights: Tensor,
    loss_weights: Tensor,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    sampler_logprobs: Tensor | None,
) -> Head[PolicyLoss]:
    """The tensors are `policy_loss`'s, with one value for each token."""
    fused = partial(
        policy.clipped_loss,
        loss_weights=loss_weights,
        ref_logprobs=ref_logprobs,
        kl_kind=algorithm.kl_kind,
        kl_coef=algorithm.kl_coef,
        entropy_coef=algorithm.entropy_coef,
    )
    if not users_loss and algorithm.loss != "gspo":
        return fused(
            advantages,
            policy_weights=policy_weights,
            old_logprobs=old_logprobs,
            sampler_logprobs=sampler_logprobs,
            clip=algorithm.clip,
            clip_high=algorithm.clip_high or None,
            dual_clip=algorithm.dual_clip,
            cispo=algorithm.loss == "cispo",
            importance_cap=algorithm.importance_cap,
        )
    term = users_loss or partial(gspo, algorithm=algorithm)

    def head(hidden: Tensor, weight: Tensor, tokens: Tensor) -> PolicyLoss:
        with torch.no_grad():
            logprobs, entropy = policy.kernel(token_logprobs)(hidden, weight, tokens)
        old = logprobs.clone() if old_logprobs is None else old_logprobs
        weights = policy_weights
        if sampler_logprobs is not None:
            weights = weights * (old - sampler_logprobs).exp().clamp(max=algorithm.importance_cap)
        offered = {
            "logprobs": logprobs.requires_grad_(),
            "old_logprobs": old,
            "ref_logprobs": ref_logprobs,
            "entropy": entropy,
            "advantages": advantages,
            "lengths": lengths,
        }
        total = logprobs.new_zeros(())
        slopes = torch.zeros_like(logprobs)
        with noting_failure() if users_loss else nullcontext():  # the pass goes on, since the other ranks are in it
            total = (loss_weights * weights * call_with_requested_arguments(term, offered)).sum()
            slopes = torch.autograd.grad(total, logprobs)[0] / loss_weights.where(loss_weights > 0, 1)
            if users_loss and logprobs.isfinite().all():  # Otherwise the model is to blame.
                _require_usable(total, slopes)
        result = fused(-slopes)(hidden, weight, tokens)
        loss = result.loss + total.detach() - (loss_weights * slopes).sum()  # the term's value, in place of the slopes'
        clipped = ((slopes == 0) & (advantages != 0)).float()
        return result._replace(loss=loss, clipped=clipped)

    return head


def _require_usable(loss: Tensor, slopes: Tensor) -> None:
    if not (loss.isfinite() & (slopes.abs() <= LARGEST_REWARD).all()):
        raise ValueError("its value or its gradient is NaN, infinite or huge")


def load_functions(config: Config, known: Mapping[str, FunctionSource]) -> Functions:
    return {key: load_function(name, known.get(key))[0] for key, name in config.functions.items() if key in _OWN}


def check_functions(config: Config) -> dict[str, FunctionSource]:
    """Tries the user's on a few made-up tokens, and returns their sources."""
    sources = {}
    for key in sorted(config.functions.keys() & _OWN):
        try:
            function, sources[key] = load_function(config.functions[key])
            if key == "algorithm.advantage":
                _try_advantage(function)
            else:
                _try_loss(function, config.algorithm)
        except (Exception, SystemExit) as error:
            cause = describe_user_error(error)
            raise InputError(f"{key} = {config.functions[key]!r} failed ({cause}): fix it") from None
    return sources


def _try_advantage(function: Callable[..., Tensor]) -> None:
    sample = filler_batch().responses[0].completion
    with_custom_advantages(Group(0, sample.tokens, (Response(sample, 1.0), Response(sample))), function, alpha=0.1)


def _try_loss(function: Callable[..., Tensor], algorithm: AlgorithmConfig) -> None:
    ones = torch.ones(3)
    offered = {
        "logprobs": torch.ones(3, requires_grad=True),
        "old_logprobs": ones,
        "ref_logprobs": ones if algorithm.kl_coef else None,
        "entropy": ones,
        "advantages": ones,
        "lengths": [1, 2],
    }
    losses = call_with_requested_arguments(function, offered)
    if losses.shape != (3,) or not losses.requires_grad:
        raise ValueError("it must return one loss for each token, computed from logprobs")
