"""Per-token log-probs and entropy from hidden states and the head, both differentiable."""

from typing import Any

import torch
from torch import Tensor

from tango_kernels._backend import Backend, register
from tango_kernels._head import Head, allocate_gradients, per_token
from tango_kernels._inputs import HeadInputs, HeadOptions, prepare_inputs, prepare_options


def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scale: Tensor | None,
    bound: Tensor | None,
    chunk_rows: int | None,
    skip_ignored: bool,
    triton: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's log-prob and entropy, and the statistics that the backward pass needs."""
    inputs = HeadInputs(hidden, weight, bias, tokens, scale, bound)
    statistics = Head(inputs, HeadOptions(chunk_rows, skip_ignored, triton)).forward()
    return statistics[0].clone(), statistics[1].clone(), statistics


def _compute_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    scale: Tensor | None,
    bound: Tensor | None,
    statistics: Tensor,
    slopes: Tensor,
    chunk_rows: int | None,
    skip_ignored: bool,
    triton: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Recompute the logits a chunk at a time, and return the gradients of hidden, weight and bias."""
    inputs = HeadInputs(hidden, weight, bias, tokens, scale, bound)
    head = Head(inputs, HeadOptions(chunk_rows, skip_ignored, triton), wanted)
    head.backward(statistics, slopes)
    return head.gradients()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:6], output[2])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, d_logp: Tensor, d_entropy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:3])
    compute: Any = _compute_gradients if hasattr(ctx, "eager") else torch.ops.tango.token_logprobs_backward
    gradients = compute(*ctx.saved_tensors, torch.stack([d_logp, d_entropy]), *ctx.options, wanted)
    return *(grad if is_wanted else None for grad, is_wanted in zip(gradients, wanted, strict=True)), *[None] * 6


def _fake(hidden: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return per_token(hidden), per_token(hidden), per_token(hidden, 4)


_operator = register("token_logprobs", _forward, _fake, _save, _backward)
register(
    "token_logprobs_backward",
    _compute_gradients,
    lambda hidden, weight, *rest: allocate_gradients(hidden, weight, rest[-1]),
)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    chunk_rows: int | None = None,
    skip_ignored: bool = True,
    backend: Backend | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the log-prob of each token and the entropy at its position, in fp32 and shaped as `tokens`.

    Both are differentiable. The backward pass computes the logits again, so it takes three matmuls.

    Args:
        hidden: The hidden states, as [..., H].
        weight: The head's weight, as [V, H].
        tokens: The token ids, as [...]. A token of -100 is ignored, and gives 0.
        bias: The head's bias, as [V].
        temperature: A number, or a tensor with a value for each token or each sequence. A value in it that is not
            positive gives NaN.
        logit_scale: The factor by which the model multiplies its logits.
        softcap: The model's soft cap c, which replaces the scaled logits x with c · tanh(x / c).
        chunk_rows: The most tokens whose logits exist at once.
        skip_ignored: Whether to leave ignored tokens out of the matmuls. The host must then wait for the device, so
            turn this off if there are none.
        backend: "triton", "torch", or None for Triton on a GPU and torch elsewhere.
    """
    inputs = prepare_inputs(hidden, weight, bias, tokens, temperature, logit_scale, softcap)
    logp, entropy, _ = _operator(*inputs, *prepare_options(hidden, chunk_rows, skip_ignored, backend)[:3])
    return logp.view(tokens.shape), entropy.view(tokens.shape)
