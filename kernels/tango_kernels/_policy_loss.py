"""The clipped policy loss with KL and entropy, fused with the head in three matmuls.

Per token, with ρ = exp(logp - old) and d = ref - logp:

    loss_weight · (policy_weight · c · max(-A·ρ, -A·clip(ρ, 1-ε, 1+ε')) + β·KL(d) - η·entropy)

With a dual clip D, that max is at most -A·D where A < 0. CISPO replaces the max with -A·min(ρ, 1+ε')·logp, with no
gradient through ρ. c = min(exp(old - sampler), cap) is the truncated importance weight, which has no gradient either.

The forward pass computes the gradients too, and the backward pass only scales them. The slopes are written out, since
autograd does not run inside a custom operator. They have one value for each token, so both backends use torch for them.
"""

from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from tango_kernels._backend import Backend, register
from tango_kernels._head import Head, allocate_gradients, per_token, scale_gradients
from tango_kernels._inputs import (
    IGNORED,
    HeadInputs,
    HeadOptions,
    at_least_fp32,
    flatten_vector,
    needs_gradients,
    prepare_inputs,
    prepare_options,
)

KLKind = Literal["low_var_kl", "mse", "kl", "abs"]
_KL_KINDS = get_args(KLKind)

# Exponents are clamped to this, so that an extreme log-ratio gives a finite loss.
MAX_EXPONENT = 20.0
MAX_KL = 10.0


class PolicyLoss(NamedTuple):
    """The result of `policy_loss`. Every field but `loss` has the shape of the tokens."""

    loss: Tensor  # This scalar is the weighted sum over tokens, and the only differentiable field.
    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    clipped: Tensor  # This is 1 where a clip changed the token's policy term, and 0 elsewhere.


class _Vectors(NamedTuple):
    """The loss's inputs that have a value for each token."""

    advantages: Tensor
    policy_weights: Tensor
    loss_weights: Tensor
    old: Tensor | None
    ref: Tensor | None
    sampler: Tensor | None


class _Settings(NamedTuple):
    clip: float
    clip_high: float
    dual_clip: float
    importance_cap: float
    kl_coef: float
    entropy_coef: float
    cispo: bool
    kl_kind: KLKind


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor, kind: KLKind = "low_var_kl") -> Tensor:
    """Return `policy_loss`'s estimate of the KL divergence for each token, differentiably, for a loss of your own."""
    _check_kl_kind(kind)
    return _kl_and_slope(ref_logprobs - logprobs, kind)[0]


def _check_kl_kind(kind: str) -> None:
    if kind not in _KL_KINDS:
        raise ValueError(f"kl_kind is {kind!r}: use one of {_KL_KINDS}")


def _kl_and_slope(d: Tensor, kind: KLKind) -> tuple[Tensor, Tensor]:
    """Return KL(d) and its derivative with respect to logp, where d = ref - logp."""
    if kind == "low_var_kl":
        capped = d.clamp(max=MAX_EXPONENT)
        growth = capped.expm1()
        raw = growth - capped
        return raw.clamp(max=MAX_KL), (-growth).masked_fill(raw > MAX_KL, 0)
    if kind == "mse":
        return d * d / 2, -d
    return (-d, torch.ones_like(d)) if kind == "kl" else (d.abs(), -d.sign())


def _surrogate(log_ratio: Tensor, logp: Tensor, advantages: Tensor, settings: _Settings) -> tuple[Tensor, Tensor]:
    """Return the clipped term and its derivative with respect to logp as [2, tokens], and where it was clipped."""
    ratio = log_ratio.clamp(max=MAX_EXPONENT).exp()
    if settings.cispo:
        slope = -advantages * ratio.clamp(max=1 + settings.clip_high)
        return torch.stack([slope * logp, slope]), ratio > 1 + settings.clip_high
    unclipped = -advantages * ratio
    term = unclipped.maximum(-advantages * ratio.clamp(1 - settings.clip, 1 + settings.clip_high))
    if settings.dual_clip:
        term = torch.where((advantages < 0) & (ratio > settings.dual_clip), -advantages * settings.dual_clip, term)
    clipped = term != unclipped
    return torch.stack([term, unclipped.masked_fill(clipped | (log_ratio > MAX_EXPONENT), 0)]), clipped


def _token_losses(logp: Tensor, entropy: Tensor, vectors: _Vectors, settings: _Settings) -> Tensor:
    """Return each token's loss, KL, clip flag, dL/dlogp and dL/dentropy, as [5, tokens].

    A term whose weight or coefficient is 0 contributes 0, even if it is NaN. Any other NaN reaches the gradient.
    """
    old = logp if vectors.old is None else vectors.old
    terms, clipped = _surrogate(logp - old, logp, vectors.advantages, settings)
    if vectors.sampler is not None and settings.importance_cap:
        terms *= (old - vectors.sampler).clamp(max=MAX_EXPONENT).exp().clamp(max=settings.importance_cap)
    loss, d_logp = (vectors.policy_weights * terms).masked_fill(vectors.policy_weights == 0, 0)
    kl = torch.zeros_like(logp)
    if vectors.ref is not None:
        kl, kl_slope = _kl_and_slope(vectors.ref - logp, settings.kl_kind)
        if settings.kl_coef:
            loss = loss.add(kl, alpha=settings.kl_coef)
            d_logp = d_logp.add(kl_slope, alpha=settings.kl_coef)
    if settings.entropy_coef:
        loss = loss.sub(entropy, alpha=settings.entropy_coef)
    weighted = torch.stack([loss, loss.where(loss.isnan(), d_logp), torch.full_like(loss, -settings.entropy_coef)])
    loss, *slopes = (vectors.loss_weights * weighted).masked_fill(vectors.loss_weights == 0, 0)
    return torch.stack([loss, kl, clipped.to(loss.dtype), *slopes])


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scale: Tensor | None,
    bound: Tensor | None,
    advantages: Tensor,
    policy_weights: Tensor,
    loss_weights: Tensor,
    old: Tensor | None,
    ref: Tensor | None,
    sampler: Tensor | None,
    coefficients: list[float],
    cispo: bool,
    kl_kind: str,
    chunk_rows: int | None,
    skip_ignored: bool,
    triton: bool,
    vocab_share: float,
    seed: int | None,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, the other fields of `PolicyLoss` as [4, N], and the gradients of hidden, weight and bias."""
    vectors = advantages, policy_weights, loss_weights, old, ref, sampler
    settings = _Settings._make((*coefficients, cispo, kl_kind))
    results = per_token(hidden, 3)

    def differentiate(logp: Tensor, entropy: Tensor, span: slice) -> Tensor:
        found = _token_losses(logp, entropy, _Vectors._make(x if x is None else x[span] for x in vectors), settings)
        results[:, span] = found[:3]
        return found[3:]

    inputs = HeadInputs(hidden, weight, bias, tokens, scale, bound)
    head = Head(inputs, HeadOptions(chunk_rows, skip_ignored, triton, vocab_share, seed), wanted)
    statistics = head.forward(differentiate)
    results.masked_fill_(tokens == IGNORED, 0)
    return results[0].sum(), torch.cat([statistics[:2], results[1:]]), *head.gradients()


def _fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return per_token(hidden).sum(), per_token(hidden, 4), *allocate_gradients(hidden, weight, rest[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[2:])
    ctx.dtypes = [tensor.dtype if is_wanted else None for tensor, is_wanted in zip(inputs[:3], inputs[-1], strict=True)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Otherwise autograd would allocate zeros the size of dW for backward.


def _backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Any, ...]:
    return *scale_gradients(ctx.saved_tensors, ctx.dtypes, d_loss, hasattr(ctx, "eager")), *[None] * 18


_operator = register("policy_loss", _forward, _fake, _save, _backward)


def policy_loss(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    advantages: Tensor,
    *,
    bias: Tensor | None = None,
    policy_weights: Tensor | None = None,
    loss_weights: Tensor | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    importance_cap: float = 2.0,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float = 0.0,
    cispo: bool = False,
    kl_kind: KLKind = "low_var_kl",
    kl_coef: float = 0.0,
    entropy_coef: float = 0.0,
    vocab_share: float = 1.0,
    seed: int | None = None,
    chunk_rows: int | None = None,
    skip_ignored: bool = True,
    backend: Backend | None = None,
) -> PolicyLoss:
    """Compute the clipped policy loss, summed over tokens, without materialising all the logits.

    The per-token vectors have the shape of `tokens`. With [B, T] tokens, a [B, 1] vector gives each sequence one value.
    The arguments that are not described here are those of `token_logprobs`.

    Args:
        policy_weights: These multiply the policy term alone, and default to 1.
        loss_weights: These multiply all three terms, and default to 1. A weight of 1/N gives the token mean.
        old_logprobs: Without these the ratio is 1, and the gradient is the plain policy gradient.
        ref_logprobs: The reference model's log-probs, for the KL term.
        sampler_logprobs: The sampling engine's log-probs, for the importance weight.
        importance_cap: The largest importance weight. 0 turns the importance weight off.
        clip: The ratio is clipped below at 1 - clip.
        clip_high: The ratio is clipped above at 1 + clip_high. It defaults to `clip`.
        dual_clip: The largest ratio that counts where the advantage is negative. 0 turns dual clipping off.
        vocab_share: Below 1, the two backward matmuls run on a weighted sample of this share of the vocabulary. The
            loss and the metrics stay exact, and the gradient is unbiased.
        seed: The seed of that sample, which should differ from call to call. By default the device's random generator
            draws it. Leave it at that in a CUDA graph, which would repeat a seed's draw at each replay.
    """
    inputs = prepare_inputs(hidden, weight, bias, tokens, temperature, logit_scale, softcap)
    options = prepare_options(hidden, chunk_rows, skip_ignored, backend, vocab_share, seed)
    clip_high = clip if clip_high is None else clip_high
    _check_kl_kind(kl_kind)
    if kl_coef and ref_logprobs is None:
        raise ValueError(f"kl_coef is {kl_coef} without ref_logprobs: pass them, or set kl_coef to 0")
    for name, value in {"clip": clip, "clip_high": clip_high, "importance_cap": importance_cap}.items():
        if not value >= 0:
            raise ValueError(f"{name} is {value}: it must be at least 0")
    if not (dual_clip == 0 or dual_clip > 1):
        raise ValueError(f"dual_clip is {dual_clip}: it must be above 1, or 0 to turn dual clipping off")
    ones = hidden.new_ones(tokens.shape, dtype=at_least_fp32(inputs.hidden.dtype))
    vectors = {
        "advantages": advantages,
        "policy_weights": ones if policy_weights is None else policy_weights,
        "loss_weights": ones if loss_weights is None else loss_weights,
        "old_logprobs": old_logprobs,
        "ref_logprobs": ref_logprobs,
        "sampler_logprobs": sampler_logprobs,
    }
    flat = [x if x is None else flatten_vector(name, x, tokens, ones.dtype) for name, x in vectors.items()]
    coefficients = [float(x) for x in (clip, clip_high, dual_clip, importance_cap, kl_coef, entropy_coef)]
    wanted = needs_gradients(hidden, weight, bias)
    loss, metrics, *_ = _operator(*inputs, *flat, coefficients, cispo, kl_kind, *options, wanted)
    return PolicyLoss(loss, *[metrics[i].view(tokens.shape) for i in range(4)])
