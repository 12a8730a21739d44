"""Any loss of the log-probs and the entropy, fused with the head in three matmuls."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from tango_kernels._backend import Backend
from tango_kernels._head import Gradients, Head, per_token, scale_gradients
from tango_kernels._inputs import HeadInputs, HeadOptions, needs_gradients, prepare_inputs, prepare_options

LossFunction = Callable[[Tensor, Tensor, slice], Tensor]


class FusedLoss(NamedTuple):
    """The result of `fused_loss`. Every field but `loss` has the shape of the tokens."""

    loss: Tensor  # This scalar is the total of what `loss_fn` returned, and the only differentiable field.
    logprobs: Tensor
    entropy: Tensor


class _AttachGradients(torch.autograd.Function):
    """Connects a loss to the head's inputs, whose gradients have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Gradients, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        ctx.dtypes = [tensor.dtype if tensor is not None and tensor.requires_grad else None for tensor in inputs]
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return d_loss, None, *scale_gradients(ctx.saved_tensors, ctx.dtypes, d_loss, is_eager=True)


def fused_loss(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    loss_fn: LossFunction,
    *,
    lengths: Sequence[int] | Tensor | None = None,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_share: float = 1.0,
    seed: int | None = None,
    chunk_rows: int | None = None,
    skip_ignored: bool = True,
    backend: Backend | None = None,
) -> FusedLoss:
    """Compute a loss of your own and its gradients, without materialising all the logits.

    This takes three matmuls. Of a sequence that is longer than a chunk, all but one chunk takes a fourth. The
    arguments that are not described here are those of `token_logprobs` and `policy_loss`.

    Args:
        loss_fn: This is called as `loss_fn(logprobs, entropy, rows)` on each chunk, and returns the chunk's summed
            loss. `rows` is a slice of the first dimension that holds whole sequences, and the two tensors have the
            shape of `tokens[rows]`. They have a gradient only during that call. Any other tensor that the function uses
            also gets its gradient.
        lengths: The lengths of the sequences that are packed along the first dimension. By default each element of
            that dimension stands alone, which is a sequence of [B, T] tokens, or a single token of [N] tokens.
    """
    inputs = prepare_inputs(hidden, weight, bias, tokens, temperature, logit_scale, softcap)
    options = prepare_options(hidden, chunk_rows, skip_ignored, backend, vocab_share, seed)
    # A custom operator cannot hold the user's function, so under torch.compile this call runs between two graphs.
    run = torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run
    return run(inputs, options, tokens.shape, loss_fn, lengths)


def _find_starts(lengths: Sequence[int] | Tensor | None, count: int, row_size: int) -> Sequence[int]:
    """Return where each sequence starts among the flattened tokens, and where the last one ends."""
    if lengths is None:
        return range(0, count * row_size + 1, row_size)
    sizes = lengths.tolist() if isinstance(lengths, Tensor) else lengths
    if sum(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(
            f"lengths adds up to {sum(sizes)}, and the first dimension of tokens has size {count}: "
            "pass [N] tokens with lengths that are not negative and add up to N, or [B, T] tokens without lengths"
        )
    return [row_size * start for start in accumulate(sizes, initial=0)]


def _reaches_other_leaves(loss: Tensor, own_leaf: Tensor) -> bool:
    """Return whether the loss depends on a tensor that needs a gradient, other than `own_leaf`."""
    pending = [loss.grad_fn]
    seen: set[object] = {None}
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            if getattr(node, "variable", own_leaf) is not own_leaf:
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return loss.is_leaf and loss.requires_grad


def _run(
    inputs: HeadInputs,
    options: HeadOptions,
    shape: torch.Size,
    loss_fn: LossFunction,
    lengths: Sequence[int] | Tensor | None,
) -> FusedLoss:
    row_size = max(1, math.prod(shape[1:]))
    starts = _find_starts(lengths, shape[0], row_size) if shape.numel() else [0]
    wanted = needs_gradients(*inputs[:3])
    is_grad_enabled = torch.is_grad_enabled()
    losses = [per_token(inputs.hidden).sum()]

    def differentiate(logprobs: Tensor, entropy: Tensor, span: slice) -> Tensor:
        leaves = torch.stack([logprobs, entropy]).requires_grad_(any(wanted))
        # The hooks shield this small graph from activation checkpointing, which would run the caller again for it.
        with torch.set_grad_enabled(is_grad_enabled), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            logprobs, entropy = (leaf.view(-1, *shape[1:]).clone() for leaf in leaves)
            loss = loss_fn(logprobs, entropy, slice(span.start // row_size, span.stop // row_size))
        if not isinstance(loss, Tensor) or loss.ndim:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(f"loss_fn returned {found}: return the sum of the chunk's losses, as a scalar tensor")
        is_retained = _reaches_other_leaves(loss, leaves)
        losses.append((loss if is_retained else loss.detach()).to(leaves.device))
        if not (leaves.requires_grad and loss.requires_grad):
            return torch.zeros_like(leaves)
        return torch.autograd.grad(loss, leaves, retain_graph=is_retained, materialize_grads=True)[0]

    with torch.no_grad():
        head = Head(inputs, options, wanted, starts)
        statistics = head.forward(differentiate)
    loss = _AttachGradients.apply(torch.stack(losses).sum(), head.gradients(), *inputs[:3])
    return FusedLoss(loss, statistics[0].view(shape), statistics[1].view(shape))
