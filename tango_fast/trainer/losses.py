"""Builds the policy loss that a config asks for, as a head for `Policy.backward`. Every loss uses the fused kernel.

PPO and CISPO use `policy_loss`. A term that couples tokens, as GSPO's or a user's may, runs inside `fused_loss`. GSPO
sees a chunk of whole responses at a time. A user's loss sees the whole micro-batch, so the head computes the logits of
all but its last chunk twice.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import torch
from torch import Tensor

from tango_fast.config.hooks import Hook
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.records import LARGEST_REWARD
from tango_fast.runtime.functions import call_hook
from tango_fast.trainer.policy import Head, Policy
from tango_kernels import PolicyLoss, fused_loss, kl_penalty


def gspo(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], algorithm: AlgorithmConfig
) -> Tensor:
    """Return GSPO's loss for each token, in the form that allows a different advantage for each.

    It is PPO's clipped term, with the ratio of the token's sequence: the exponential of its mean log-ratio.
    """
    log_ratios = (logprobs.detach() - old_logprobs).split(list(lengths))
    sequence_log_ratio = torch.cat([part.mean().expand(len(part)) for part in log_ratios]).clamp(max=20)
    # The ratio has the sequence's value, but each token's own gradient.
    ratio = (sequence_log_ratio + logprobs - logprobs.detach()).exp()
    clipped = ratio.clamp(1 - algorithm.clip, 1 + (algorithm.clip_high or algorithm.clip))
    loss = torch.maximum(-advantages * ratio, -advantages * clipped)
    if not algorithm.dual_clip:
        return loss
    return torch.where(advantages < 0, loss.minimum(-advantages * algorithm.dual_clip), loss)


def policy_head(
    policy: Policy,
    algorithm: AlgorithmConfig,
    loss_hook: Hook,
    advantages: Tensor,
    lengths: Sequence[int],
    deferring_failure: Callable[[], AbstractContextManager[None]] = nullcontext,
    *,
    policy_weights: Tensor,
    loss_weights: Tensor,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    sampler_logprobs: Tensor | None,
    seed: int = 0,
) -> Head[PolicyLoss]:
    """Return the head that computes one micro-batch's summed loss: the policy term, the KL term and the entropy bonus.

    The tensors have one value for each token, as in `policy_loss`: `policy_weights` multiply the policy term alone,
    and `loss_weights` multiply all three terms. `lengths` has each response's number of tokens. A user's loss runs
    inside `deferring_failure()`, which may swallow its error. `seed` is for `algorithm.vocab_share`.
    """
    sampling = {"vocab_share": algorithm.vocab_share, "seed": seed}
    if not loss_hook and algorithm.loss != "gspo":
        return policy.clipped_loss(
            advantages,
            policy_weights=policy_weights,
            loss_weights=loss_weights,
            old_logprobs=old_logprobs,
            ref_logprobs=ref_logprobs,
            sampler_logprobs=sampler_logprobs,
            importance_cap=algorithm.importance_cap,
            clip=algorithm.clip,
            clip_high=algorithm.clip_high or None,
            dual_clip=algorithm.dual_clip,
            cispo=algorithm.loss == "cispo",
            kl_kind=algorithm.kl_kind,
            kl_coef=algorithm.kl_coef,
            entropy_coef=algorithm.entropy_coef,
            **sampling,
        )
    starts = list(accumulate(lengths, initial=0))
    kl, clipped = advantages.new_zeros(2, len(advantages))

    def policy_term(logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
        """Return the summed policy term of these tokens, and record which of them it leaves without a gradient."""
        old = logprobs.detach().clone() if old_logprobs is None else old_logprobs[rows]
        weights = loss_weights[rows] * policy_weights[rows]
        if sampler_logprobs is not None:
            weights = weights * (old - sampler_logprobs[rows]).exp().clamp(max=algorithm.importance_cap)
        if loss_hook:
            values = {"logprobs": logprobs, "old_logprobs": old, "ref_logprobs": ref_logprobs, "entropy": entropy}
            losses = call_hook(loss_hook, **values, advantages=advantages, lengths=lengths)
        else:
            responses = slice(bisect_left(starts, rows.start), bisect_left(starts, rows.stop))
            losses = gspo(logprobs, old, advantages[rows], lengths[responses], algorithm)
        total = (weights * losses).sum()
        (slopes,) = torch.autograd.grad(total, logprobs, retain_graph=True)
        is_checked = loss_hook and logprobs.isfinite().all()  # Log-probs that are not finite are the model's error.
        if is_checked and not (total.isfinite() & (slopes.abs() <= LARGEST_REWARD * loss_weights[rows]).all()):
            raise ValueError("its value or its gradient is NaN, infinite or huge")
        clipped[rows] = (slopes == 0) & (advantages[rows] != 0)
        return total

    def chunk_loss(logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
        regularisers = -algorithm.entropy_coef * entropy
        if ref_logprobs is not None:
            penalty = kl_penalty(logprobs, ref_logprobs[rows], algorithm.kl_kind)
            kl[rows] = penalty.detach()
            regularisers = regularisers + algorithm.kl_coef * penalty
        total = (loss_weights[rows] * regularisers).sum()
        # After a failure of the user's function the pass goes on, since the other ranks are in its collectives.
        with deferring_failure() if loss_hook else nullcontext():
            total = total + policy_term(logprobs, entropy.detach().clone(), rows)
        return total

    fused = policy.kernel(fused_loss, loss_fn=chunk_loss, lengths=[starts[-1]] if loss_hook else lengths, **sampling)
    return lambda hidden, weight, tokens: PolicyLoss(*fused(hidden, weight, tokens), kl, clipped)
