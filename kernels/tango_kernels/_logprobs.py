"""Per-token log-probs and entropy from hidden states and the head. The formulas are in _head.py."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import Backend, register, uses_triton
from tango_kernels._head import (
    IGNORED,
    HeadGradients,
    Scaling,
    clear_row,
    flatten_inputs,
    iter_logit_chunks,
    per_row,
    row_gradient,
    row_statistics,
    torch_gradient,
    torch_statistics,
)
from tango_kernels._tuning import row_launch


@triton.jit
def logprobs_forward_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    logp_out: tl.tensor,
    entropy_out: tl.tensor,
    lse_out: tl.tensor,
    inv_temperature: tl.tensor,
    bound: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store the log-prob, entropy and log-sum-exp of the logits. Each program handles one row."""
    i = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + i)
    logp = tl.zeros([], tl.float32)
    entropy = tl.zeros([], tl.float32)
    lse = tl.zeros([], tl.float32)
    if token != IGNORED:
        logp, entropy, lse = row_statistics(logits + i * V, token, inv_temperature, bound, V, BLOCK)
    tl.store(logp_out + i, logp)
    tl.store(entropy_out + i, entropy)
    tl.store(lse_out + i, lse)


@triton.jit
def logprobs_backward_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    lse: tl.tensor,
    entropy: tl.tensor,
    d_logp: tl.tensor,
    d_entropy: tl.tensor,
    inv_temperature: tl.tensor,
    bound: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite the logits with their gradient. Each program handles one row."""
    i = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + i)
    if token == IGNORED:
        clear_row(logits + i * V, V, BLOCK)
        return
    row_gradient(
        logits + i * V, token, inv_temperature, bound, tl.load(lse + i), tl.load(entropy + i),
        tl.load(d_logp + i), tl.load(d_entropy + i), V, BLOCK,
    )  # fmt: skip


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    divisor: float,
    bound: float | None,
    chunk_rows: int | None,
    fused: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's log-prob, entropy and log-sum-exp. Only the Triton (`fused`) backend fills in the last."""
    scaling = Scaling(divisor, bound)
    logp, entropy, lse = per_row(hidden, 3)
    for rows, logits in iter_logit_chunks(hidden, weight.to(hidden.dtype), bias, chunk_rows):
        if fused:
            vectors = (vector[rows] for vector in (tokens, logp, entropy, lse))
            launch = row_launch(len(weight))
            logprobs_forward_kernel[(len(logits),)](logits, *vectors, *scaling.kernel_arguments, **launch)
        else:
            logp[rows], entropy[rows] = torch_statistics(logits, tokens[rows], scaling)
    return logp, entropy, lse if fused else lse.zero_()


def _compute_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    lse: Tensor,
    entropy: Tensor,
    d_logp: Tensor,
    d_entropy: Tensor,
    divisor: float,
    bound: float | None,
    chunk_rows: int | None,
    fused: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Recompute the logits a chunk at a time, and return the gradients of hidden, weight and bias."""
    scaling = Scaling(divisor, bound)
    weight = weight.to(hidden.dtype)
    gradients = HeadGradients(hidden, weight, wanted)
    for rows, logits in iter_logit_chunks(hidden, weight, bias, chunk_rows):
        vectors = [vector[rows].contiguous() for vector in (entropy, d_logp, d_entropy)]
        if fused:
            logprobs_backward_kernel[(len(logits),)](
                logits, tokens[rows], lse[rows], *vectors, *scaling.kernel_arguments, **row_launch(len(weight))
            )
        else:
            torch_gradient(logits, tokens[rows], scaling, *vectors)
        gradients.add(rows, logits)
    return gradients.totals()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, entropy, lse = output
    ctx.save_for_backward(*inputs[:4], lse, entropy)
    ctx.settings = inputs[4:]
    ctx.mark_non_differentiable(lse)


def _backward(ctx: Any, d_logp: Tensor, d_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    compute: Any = _compute_gradients if hasattr(ctx, "eager") else torch.ops.tango.token_logprobs_backward
    gradients = compute(*ctx.saved_tensors, d_logp, d_entropy, *ctx.settings, wanted)
    return *(grad if is_wanted else None for grad, is_wanted in zip(gradients, wanted, strict=True)), *[None] * 5


_operator = register("token_logprobs", _forward, lambda hidden, *_: tuple(per_row(hidden, 3)), _save, _backward)
register(
    "token_logprobs_backward",
    _compute_gradients,
    lambda hidden, weight, *rest: HeadGradients(hidden, weight, rest[-1]).totals(),
)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_rows: int | None = None,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Return (log-probs, entropy) in fp32, each shaped as tokens [...], for hidden [..., H] and weight [V, H].

    Both are differentiable, and 0 at a token of -100. At most `chunk_rows` rows of logits exist at once; backward
    recomputes them.
    """
    rows, targets = flatten_inputs(hidden, weight, bias, tokens)
    scaling = Scaling.from_settings(temperature, logit_scale, softcap)
    logp, entropy, _ = _operator(rows, weight, bias, targets, *scaling, chunk_rows, uses_triton(backend, hidden))
    return logp.view(tokens.shape), entropy.view(tokens.shape)
