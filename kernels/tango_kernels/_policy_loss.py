"""The clipped policy loss with KL and entropy, fused with the head in three matmuls.

Per token, with ρ = exp(logp - old) and d = ref - logp:

    loss_weight · (policy_weight · c · max(-A·ρ, -A·clip(ρ, 1-ε, 1+ε')) + β·KL(d) - η·entropy)

With a dual clip D, that max is at most -A·D where A < 0. CISPO replaces the max with -A·min(ρ, 1+ε')·logp, with no
gradient through ρ. c = min(exp(old - sampler), cap) is the truncated importance weight, which has no gradient either.

Every weight is known before the call, so the forward pass turns each chunk of logits into its gradient and computes dX
and dW at once. The backward pass only scales them, and recomputes nothing.
"""

from typing import Any, Literal, NamedTuple, get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import Backend, check_vectors, register, uses_triton
from tango_kernels._head import (
    IGNORED,
    HeadGradients,
    Scaling,
    at_least_fp32,
    clear_row,
    flatten_inputs,
    iter_logit_chunks,
    needs_gradients,
    per_row,
    row_gradient,
    row_statistics,
    torch_gradient,
    torch_statistics,
)
from tango_kernels._tuning import row_launch

KLKind = Literal["low_var_kl", "mse", "kl", "abs"]
_KL_KINDS = get_args(KLKind)

# Exponents are clamped to this, so that an extreme log-ratio gives a finite loss, and 0 under a zero weight.
MAX_EXPONENT = tl.constexpr(20.0)


class PolicyLoss(NamedTuple):
    """The result of `policy_loss`. Every field but `loss` has the shape of the tokens."""

    loss: Tensor  # This scalar is the weighted sum over tokens, and the only differentiable field.
    logprobs: Tensor
    entropy: Tensor
    kl: Tensor
    clipped: Tensor  # This is 1 where a clip changed the token's policy term, and 0 elsewhere.


class _Inputs(NamedTuple):
    """The per-token vectors [N], in the order of `policy_loss_kernel`'s arguments."""

    tokens: Tensor
    advantages: Tensor
    policy_weights: Tensor
    loss_weights: Tensor
    old: Tensor | None
    ref: Tensor | None
    sampler: Tensor | None

    def select(self, rows: slice) -> "_Inputs":
        return _Inputs._make(vector if vector is None else vector[rows] for vector in self)


class _Settings(NamedTuple):
    """The scalar settings. Those after `scaling` are in the order of `policy_loss_kernel`'s arguments."""

    scaling: Scaling
    clip: float
    kl_coef: float
    entropy_coef: float
    cap: float
    clip_high: float
    dual_clip: float
    cispo: bool
    kl_kind: str


def _torch_kl_and_slope(d: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Return KL(d) and its derivative with respect to logp, where d = ref - logp."""
    if kind == "low_var_kl":
        capped = d.clamp(max=MAX_EXPONENT.value)
        raw = capped.exp() - capped - 1
        return raw.clamp(max=10), torch.where(raw > 10, 0, 1 - capped.exp())
    if kind == "mse":
        return d * d / 2, -d
    return (-d, torch.ones_like(d)) if kind == "kl" else (d.abs(), -d.sign())


def _torch_rows(logits: Tensor, inputs: _Inputs, settings: _Settings, out: list[Tensor], backward: bool) -> None:
    """Write each row's loss, log-prob, entropy, KL and clip flag to `out`.

    If `backward` is set, also overwrite the logits with their gradient.
    """
    logp, entropy = torch_statistics(logits, inputs.tokens, settings.scaling)
    old = logp if inputs.old is None else inputs.old
    weights = inputs.policy_weights
    if inputs.sampler is not None:
        weights = weights * (old - inputs.sampler).clamp(max=MAX_EXPONENT.value).exp().clamp(max=settings.cap)
    ratio = (logp - old).clamp(max=MAX_EXPONENT.value).exp()
    unclipped = -inputs.advantages * ratio
    bounded = -inputs.advantages * ratio.clamp(1 - settings.clip, 1 + settings.clip_high)
    if settings.cispo:
        clipped = ratio > 1 + settings.clip_high
        slope = -inputs.advantages * ratio.clamp(max=1 + settings.clip_high)
        surrogate = slope * logp
    else:
        dual_clipped = (inputs.advantages < 0) & (ratio > (settings.dual_clip or torch.inf))
        surrogate = torch.where(dual_clipped, -inputs.advantages * settings.dual_clip, bounded.maximum(unclipped))
        clipped = (bounded > unclipped) | dual_clipped
        slope = unclipped.masked_fill(clipped | (logp - old > MAX_EXPONENT.value), 0)
    kl = kl_slope = torch.zeros_like(logp)
    if inputs.ref is not None:
        kl, kl_slope = _torch_kl_and_slope(inputs.ref - logp, settings.kl_kind)
    loss = inputs.loss_weights * (weights * surrogate + settings.kl_coef * kl - settings.entropy_coef * entropy)
    d_logp = torch.where(loss.isnan(), loss, inputs.loss_weights * (weights * slope + settings.kl_coef * kl_slope))
    for target, values in zip(out, (loss, logp, entropy, kl, clipped), strict=True):
        target.copy_(values.masked_fill(inputs.tokens == IGNORED.value, 0))
    if backward:
        d_entropy = -settings.entropy_coef * inputs.loss_weights
        torch_gradient(logits, inputs.tokens, settings.scaling, entropy, d_logp, d_entropy)


@triton.jit
def _at_most(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(x, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _kl_and_slope(d: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return KL(d) and its derivative with respect to logp, where d = ref - logp."""
    if KIND == "low_var_kl":
        capped = _at_most(d, MAX_EXPONENT)
        raw = tl.exp(capped) - capped - 1
        kl = tl.where(raw > 10, 10.0, raw)
        slope = tl.where(raw > 10, 0.0, 1 - tl.exp(capped))
    elif KIND == "mse":
        kl = d * d / 2
        slope = -d
    elif KIND == "kl":
        kl = -d
        slope = tl.full([], 1, tl.float32)
    else:
        kl = tl.abs(d)
        slope = (d < 0).to(tl.float32) - (d > 0).to(tl.float32)
    return kl, slope


@triton.jit
def policy_loss_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    advantages: tl.tensor,
    policy_weights: tl.tensor,
    loss_weights: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    sampler_logprobs: tl.tensor,
    loss_out: tl.tensor,
    logp_out: tl.tensor,
    entropy_out: tl.tensor,
    kl_out: tl.tensor,
    clipped_out: tl.tensor,
    inv_temperature: tl.tensor,
    bound: tl.tensor,
    clip: tl.tensor,
    kl_coef: tl.tensor,
    entropy_coef: tl.tensor,
    cap: tl.tensor,
    clip_high: tl.tensor,
    dual_clip: tl.tensor,
    CISPO: tl.constexpr,
    KL_KIND: tl.constexpr,
    BACKWARD: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the loss and metrics, one row per program. With BACKWARD, overwrite the row with its gradient."""
    i = tl.program_id(0).to(tl.int64)
    row = logits + i * V
    token = tl.load(tokens + i)
    if token == IGNORED:
        tl.store(loss_out + i, 0.0)
        tl.store(logp_out + i, 0.0)
        tl.store(entropy_out + i, 0.0)
        tl.store(kl_out + i, 0.0)
        tl.store(clipped_out + i, 0.0)
        if BACKWARD:
            clear_row(row, V, BLOCK)
        return
    logp, entropy, lse = row_statistics(row, token, inv_temperature, bound, V, BLOCK)

    old = logp
    if old_logprobs is not None:
        old = tl.load(old_logprobs + i)
    weight = tl.load(policy_weights + i)
    if sampler_logprobs is not None:
        weight *= _at_most(tl.exp(_at_most(old - tl.load(sampler_logprobs + i), MAX_EXPONENT)), cap)
    advantage = tl.load(advantages + i)
    ratio = tl.exp(_at_most(logp - old, MAX_EXPONENT))
    unclipped = -advantage * ratio
    bounded = -advantage * tl.minimum(tl.maximum(ratio, 1 - clip), 1 + clip_high)
    if CISPO:
        clipped = ratio > 1 + clip_high
        slope = -advantage * _at_most(ratio, 1 + clip_high)
        surrogate = slope * logp
    else:
        dual_clipped = (advantage < 0) & (ratio > dual_clip) & (dual_clip > 0)
        surrogate = tl.where(dual_clipped, -advantage * dual_clip, tl.where(bounded > unclipped, bounded, unclipped))
        clipped = (bounded > unclipped) | dual_clipped
        slope = tl.where(clipped | (logp - old > MAX_EXPONENT), 0.0, unclipped)
    loss = weight * surrogate - entropy_coef * entropy
    d_logp = weight * slope
    kl = tl.zeros([], tl.float32)
    if ref_logprobs is not None:
        kl, slope = _kl_and_slope(tl.load(ref_logprobs + i) - logp, KL_KIND)
        loss += kl_coef * kl
        d_logp += kl_coef * slope

    scale = tl.load(loss_weights + i)
    tl.store(loss_out + i, scale * loss)
    tl.store(logp_out + i, logp)
    tl.store(entropy_out + i, entropy)
    tl.store(kl_out + i, kl)
    tl.store(clipped_out + i, clipped.to(tl.float32))
    if BACKWARD:
        d_logp = tl.where(loss == loss, d_logp, loss)  # A NaN loss must give a NaN gradient.
        tl.debug_barrier()  # Every warp must read the chosen logit before any warp overwrites it.
        row_gradient(row, token, inv_temperature, bound, lse, entropy, scale * d_logp, -scale * entropy_coef, V, BLOCK)


def _triton_rows(logits: Tensor, inputs: _Inputs, settings: _Settings, out: list[Tensor], backward: bool) -> None:
    """Launch `policy_loss_kernel` on a chunk of logits, with the same effect as `_torch_rows`."""
    scalars = *settings.scaling.kernel_arguments, *settings[1:], backward
    policy_loss_kernel[(len(logits),)](logits, *inputs, *out, *scalars, **row_launch(logits.shape[1]))


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    advantages: Tensor,
    policy_weights: Tensor,
    loss_weights: Tensor,
    old: Tensor | None,
    ref: Tensor | None,
    sampler: Tensor | None,
    divisor: float,
    bound: float | None,
    coefficients: list[float],
    cispo: bool,
    kl_kind: str,
    chunk_rows: int | None,
    fused: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of `PolicyLoss`, followed by the gradients of hidden, weight and bias."""
    inputs = _Inputs(tokens, advantages, policy_weights, loss_weights, old, ref, sampler)
    settings = _Settings._make((Scaling(divisor, bound), *coefficients, cispo, kl_kind))
    weight = weight.to(hidden.dtype)
    out = losses, logp, entropy, kl, clipped = per_row(hidden, 5)
    gradients = HeadGradients(hidden, weight, wanted)
    run_rows = _triton_rows if fused else _torch_rows
    for rows, logits in iter_logit_chunks(hidden, weight, bias, chunk_rows):
        run_rows(logits, inputs.select(rows), settings, [vector[rows] for vector in out], any(wanted))
        gradients.add(rows, logits)
    return losses.sum(), logp, entropy, kl, clipped, *gradients.totals()


def _fake(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    losses, *metrics = per_row(hidden, 5)
    return losses.sum(), *metrics, *HeadGradients(hidden, weight, rest[-1]).totals()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[5:])
    ctx.dtypes = [tensor.dtype if is_wanted else None for tensor, is_wanted in zip(inputs[:3], inputs[-1], strict=True)]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # Otherwise autograd would allocate zeros the size of dW for backward.


def _backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Any, ...]:
    scaled = (  # Scale and cast in one pass over dW.
        dtype and torch.mul(grad, d_loss, out=torch.empty_like(grad, dtype=dtype))
        for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    )
    return *scaled, *[None] * 15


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
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    clip: float = 0.2,
    clip_high: float | None = None,
    dual_clip: float = 0.0,
    cispo: bool = False,
    kl_kind: KLKind = "low_var_kl",
    kl_coef: float = 0.0,
    entropy_coef: float = 0.0,
    chunk_rows: int | None = None,
    backend: Backend | None = None,
) -> PolicyLoss:
    """Compute the clipped policy loss, summed over tokens, without materialising all the logits.

    `hidden` is [..., H] and `weight` is [V, H]. `tokens` and the per-token vectors are [...].
    A token of -100 is ignored. With [B, T] tokens, a [B, 1] vector gives each sequence one value.
    Weights default to 1; `loss_weights` of 1/N gives the token mean. Without `old_logprobs`, the ratio is 1 and
    the gradient is the plain policy gradient. Without `sampler_logprobs` there is no importance weight.
    `clip_high` defaults to `clip`, and a `dual_clip` of 0 turns dual clipping off.
    """
    rows, targets = flatten_inputs(hidden, weight, bias, tokens)
    scaling = Scaling.from_settings(temperature, logit_scale, softcap)
    if kl_kind not in _KL_KINDS:
        raise ValueError(f"kl_kind is {kl_kind!r}: use one of {_KL_KINDS}")
    if kl_coef and ref_logprobs is None:
        raise ValueError(f"kl_coef is {kl_coef} without ref_logprobs: pass them, or set kl_coef to 0")
    ones = hidden.new_ones(tokens.shape, dtype=at_least_fp32(rows.dtype))
    vectors = {
        "advantages": advantages,
        "policy_weights": ones if policy_weights is None else policy_weights,
        "loss_weights": ones if loss_weights is None else loss_weights,
        "old_logprobs": old_logprobs,
        "ref_logprobs": ref_logprobs,
        "sampler_logprobs": sampler_logprobs,
    }
    dense = [vector if vector is None else _to_token_vector(name, vector, ones) for name, vector in vectors.items()]
    numbers = clip, kl_coef, entropy_coef, importance_cap, clip if clip_high is None else clip_high, dual_clip
    loss, *metrics = _operator(
        rows, weight, bias, targets, *dense, *scaling, [float(number) for number in numbers], cispo, kl_kind,
        chunk_rows, uses_triton(backend, hidden), needs_gradients(hidden, weight, bias),
    )[:5]  # fmt: skip
    return PolicyLoss(loss, *[metric.view(tokens.shape) for metric in metrics])


def _to_token_vector(name: str, vector: Tensor, like: Tensor) -> Tensor:
    """Broadcast a per-sequence vector over its tokens, check its shape, and flatten it in the dtype of `like`."""
    if like.ndim > 1 and vector.shape == (*like.shape[:-1], 1):
        vector = vector.expand(like.shape)
    check_vectors(like.shape, like, **{name: vector})
    return vector.detach().to(like.dtype).flatten().contiguous()
