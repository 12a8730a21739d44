"""Runs the language-model head a chunk of tokens at a time, forward and backward, with one buffer of logits.

For each chunk, one matmul gives the logits, and one pass over them gives each token's log-prob and entropy. A loss then
says how it changes with those two numbers, which are its slopes. A second pass turns the logits into their gradient,
and two more matmuls give the gradients of the hidden states and the weight.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tango_kernels._gradient import LogitGradient
from tango_kernels._inputs import IGNORED, HeadInputs, HeadOptions, at_least_fp32
from tango_kernels._logits import Chunk, LogitBuffer
from tango_kernels._sampling import sample_vocabulary
from tango_kernels._spans import split_into_spans
from tango_kernels._statistics import compute_statistics

# This takes the log-probs, the entropy and the rows of a span, and returns dL/dlogp and dL/dentropy as [2, tokens].
Differentiate = Callable[[Tensor, Tensor, slice], Tensor]
Gradients = tuple[Tensor, Tensor, Tensor]


def per_token(hidden: Tensor, *count: int) -> Tensor:
    """Return zeros [*count, N] for hidden [N, H], in at least fp32."""
    return hidden.new_zeros(*count, hidden.shape[0], dtype=at_least_fp32(hidden.dtype))


def allocate_gradients(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    """Allocate the gradients of hidden, weight and bias, the last two in fp32. That of the weight is uninitialised.

    `wanted` has a flag for each. An unwanted gradient is empty, since an operator cannot return None.
    """
    d_weight = weight.new_empty(weight.shape if wanted[1] else 0, dtype=at_least_fp32(hidden.dtype))
    d_bias = d_weight.new_zeros(weight.shape[0] if wanted[2] else 0)
    return hidden.new_zeros(hidden.shape if wanted[0] else 0), d_weight, d_bias


def scale_gradients(
    gradients: Sequence[Tensor], dtypes: Sequence[torch.dtype | None], d_loss: Tensor, is_eager: bool
) -> Iterator[Tensor | None]:
    """Yield each saved gradient, multiplied by the loss's and cast. A dtype of None marks an unwanted gradient."""
    factor = d_loss.view(1)  # CUDA would round a factor without dimensions to the gradient's dtype.
    is_last_use = is_eager and not torch._C._autograd._get_current_graph_task_keep_graph()
    for gradient, dtype in zip(gradients, dtypes, strict=True):
        if dtype is None:
            yield None
        elif is_last_use and (dtype == gradient.dtype or gradient.is_cpu):  # This saves a copy of dW in fp32.
            yield gradient.mul_(factor).to(dtype)
        else:  # A GPU multiplies and casts in one pass, with no temporary.
            yield torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=dtype))


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, beta: int) -> Tensor:
    """Set `total` to beta · total + left @ right, without rounding the product to the dtype of its factors."""
    if not total.is_cpu and left.dtype != total.dtype:
        return torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    return total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)  # `out_dtype` has no CPU kernel.


class Head:
    """One call of the head.

    Args:
        inputs: The call's tensors.
        options: The call's settings.
        wanted: Whether to compute the gradient of the hidden states, of the weight and of the bias.
        starts: The running sum of the lengths of the sequences that the loss must see whole.
    """

    def __init__(
        self,
        inputs: HeadInputs,
        options: HeadOptions,
        wanted: Sequence[bool] = (False, False, False),
        starts: Sequence[int] | None = None,
    ) -> None:
        self._inputs = inputs
        self._options = options
        self._wanted = wanted
        self._spans, max_tokens = split_into_spans(inputs, options, starts)
        self._buffer = LogitBuffer(inputs, max_tokens, options.triton)
        self._is_ignored = inputs.tokens == IGNORED
        self._gradients = allocate_gradients(inputs.hidden, inputs.weight, wanted)
        self._has_weight_gradient = False
        self._generator = None if options.seed is None else torch.Generator().manual_seed(int(options.seed))

    def forward(self, differentiate: Differentiate | None = None) -> Tensor:
        """Return `compute_statistics` for all the tokens, which is 0 at an ignored one.

        With `differentiate`, also accumulate the wanted gradients while each chunk's logits are at hand.
        """
        statistics = per_token(self._inputs.hidden, 4)
        slopes = per_token(self._inputs.hidden, 2)
        for span, chunks in self._spans:
            for rows in chunks:
                chunk = self._buffer.compute(rows)
                found = compute_statistics(chunk, self._options.triton)
                statistics[:, rows] = found.masked_fill(self._is_ignored[rows], 0)
            if not differentiate:
                continue
            slopes[:, span] = differentiate(statistics[0, span], statistics[1, span], span)
            for rows in reversed(chunks) if any(self._wanted) else ():
                self._add_gradients(chunk if rows is chunk.rows else self._buffer.compute(rows), statistics, slopes)
        return statistics

    def backward(self, statistics: Tensor, slopes: Tensor) -> None:
        """Compute the logits again, and accumulate the gradients for an earlier forward pass's statistics."""
        for _, chunks in self._spans:
            for rows in chunks:
                self._add_gradients(self._buffer.compute(rows), statistics, slopes)

    def gradients(self) -> Gradients:
        """Return the accumulated gradients of the hidden states, the weight and the bias."""
        if not self._has_weight_gradient:
            self._gradients[1].zero_()
            self._has_weight_gradient = True
        return self._gradients

    def _add_gradients(self, chunk: Chunk, statistics: Tensor, slopes: Tensor) -> None:
        rows = chunk.rows
        slopes = slopes[:, rows].masked_fill(self._is_ignored[rows], 0)
        gradient = LogitGradient(chunk, statistics[:, rows], slopes, self._options.triton)
        weight = self._buffer.weight
        count = math.ceil(self._options.vocab_share * len(weight))
        kept = None
        if count < len(weight):
            kept, weights = sample_vocabulary(gradient.compute_norms(), count, self._generator)
            d_logits = gradient.gather(kept, weights)
        else:
            d_logits = gradient.write_in_place()
        d_hidden, d_weight, d_bias = self._gradients
        if self._wanted[0]:
            part = torch.empty_like(chunk.hidden)  # With `out`, an autocast around the backward pass has no effect.
            torch.mm(d_logits.T, weight if kept is None else weight.index_select(0, kept), out=part)
            if kept is not None and chunk.bound is None:
                # A token's exact gradient sums to 0 over the vocabulary, so what all rows of the weight share cancels
                # out. Cancelling it in the sample too lowers the noise, and leaves the mean as it is.
                part -= d_logits.sum(0, dtype=d_bias.dtype)[:, None] * self._buffer.mean_row
            d_hidden[rows] = part[: chunk.count]
        if self._wanted[1]:
            hidden = chunk.hidden.masked_fill(gradient.is_unused[:, None], 0)  # Otherwise 0 · NaN would spoil it.
            if kept is None:
                _multiply_into(d_weight, d_logits, hidden, beta=int(self._has_weight_gradient))
                self._has_weight_gradient = True
            else:
                part = _multiply_into(d_weight.new_empty(count, weight.shape[1]), d_logits, hidden, beta=0)
                self.gradients()[1].index_add_(0, kept, part)
        if self._wanted[2]:
            d_bias[slice(None) if kept is None else kept] += d_logits.sum(1, dtype=d_bias.dtype)
