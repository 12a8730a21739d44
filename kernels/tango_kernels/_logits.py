"""Computes the logits of one chunk of tokens, and reads them back in fp32, in torch and in Triton.

A trained model's top logits are around 30, where bf16 has steps of 0.25. So in a 16-bit dtype the matmul subtracts a
centre from each token's logits before it rounds them, and every reader adds it back in fp32. The centre is the logit of
the token itself, or an estimate of the mean logit if that is higher. The logits that matter then lie near 0.

The logits are stored as [V, tokens], with a column for each token. In that layout the centre is the bias of a linear
layer, which cuBLASLt adds to its fp32 accumulator at no cost. With a row for each token, torch would first copy it into
the whole buffer. The layout also keeps the rows aligned for any vocabulary, and makes a sample of them cheap to read.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import launch
from tango_kernels._inputs import IGNORED, HeadInputs, at_least_fp32

# These are the positions of a chunk's tokens among those of the call.
Rows = slice | Tensor

# A logit of -inf is clamped to this finite value, so that multiplying it by its probability gives 0 and not NaN.
MIN_LOGIT = tl.constexpr(-1e30)
# For Triton a chunk is padded to a multiple of this many tokens, which gives 128-bit loads and aligned matmuls.
ALIGNMENT = 16
# The mean of the weight's rows is estimated from about this many evenly spaced ones.
MEAN_SAMPLE_ROWS = 128
# The torch backend's temporaries are as large as its input, so it reads a chunk in slices. On a CPU they stay in cache.
CPU_SLICE_LOGITS = 1 << 18
GPU_SLICE_LOGITS = 1 << 26
CENTRE_LAUNCH = {"BLOCK": 1024, "num_warps": 4}


class Chunk(NamedTuple):
    """The logits of `count` tokens. Every tensor is padded to the same width, which is at least `count`."""

    rows: Rows
    count: int  # type: ignore[assignment]
    hidden: Tensor  # This is [width, H].
    tokens: Tensor  # This has 0 in place of an ignored token.
    logits: Tensor  # This is [V, width]. It is centred, and has no bias or scaling yet.
    exact_logit: Tensor | None  # This is the fp32 logit of each column's token. Only 16-bit logits need it.
    negated_centre: Tensor | None
    scale: Tensor | None
    bound: Tensor | None
    bias: Tensor | None

    @property
    def kernel_arguments(self) -> tuple[Tensor | None, ...]:
        """The first arguments of every kernel that reads the logits. Triton compiles away those that are None."""
        return self.logits, self.negated_centre, self.scale, self.bound, self.bias


def pad_to(width: int, tensor: Tensor, value: float = 0) -> Tensor:
    """Return the tensor, contiguous and with its first dimension extended to `width`."""
    if len(tensor) == width:
        return tensor.contiguous()
    return torch.nn.functional.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, width - len(tensor)), value=value)


class LogitBuffer:
    """Computes chunks of up to `max_tokens` tokens in one buffer, so each chunk overwrites the one before."""

    def __init__(self, inputs: HeadInputs, max_tokens: int, use_triton: bool) -> None:
        self.weight = inputs.weight.to(inputs.hidden.dtype).contiguous()
        self._inputs = inputs
        self._triton = use_triton
        self._buffer = self.weight.new_empty(len(self.weight) * self._padded(max_tokens))
        self._bias = None if inputs.bias is None else inputs.bias.to(at_least_fp32(self.weight.dtype)).contiguous()

    @cached_property
    def mean_row(self) -> Tensor:
        """An estimate of the mean of the weight's rows, in fp32."""
        return self.weight[:: max(1, len(self.weight) // MEAN_SAMPLE_ROWS)].mean(0).float()

    def _padded(self, count: int) -> int:
        return triton.cdiv(count, ALIGNMENT) * ALIGNMENT if self._triton else count

    def compute(self, rows: Rows) -> Chunk:
        """Run the matmul for these tokens."""
        inputs = self._inputs
        tokens = inputs.tokens[rows]
        count = len(tokens)
        width = self._padded(count)
        tokens = pad_to(width, tokens.masked_fill(tokens == IGNORED, 0))
        hidden = pad_to(width, inputs.hidden[rows])
        logits = self._buffer[: len(self.weight) * width].view(-1, width)
        exact_logit = negated_centre = None
        if hidden.element_size() >= 4:
            torch.mm(self.weight, hidden.T, out=logits)
        else:
            find_centres = _triton_centres if self._triton else _torch_centres
            exact_logit, negated_centre = find_centres(hidden, self.weight, self.mean_row, tokens)
            torch.addmm(negated_centre, self.weight, hidden.T, out=logits)
        scale, bound = (None if x is None else pad_to(width, x[rows], 1) for x in (inputs.scale, inputs.bound))
        return Chunk(rows, count, hidden, tokens, logits, exact_logit, negated_centre, scale, bound, self._bias)


def _torch_centres(hidden: Tensor, weight: Tensor, mean_row: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's own logit in fp32, and its negated centre in the dtype of the matmul."""
    wide = hidden.float()
    exact_logit = (wide * weight.index_select(0, tokens)).sum(1)
    return exact_logit, -exact_logit.maximum((wide * mean_row).sum(1)).to(hidden.dtype)


@triton.jit
def centre_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    mean_row: tl.tensor,
    tokens: tl.tensor,
    exact_logit: tl.tensor,
    negated_centre: tl.tensor,
    V: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Store what `_torch_centres` returns. Each program handles one token."""
    i = tl.program_id(0).to(tl.int64)
    token = tl.minimum(tl.maximum(tl.load(tokens + i), 0), V - 1)
    own = tl.zeros([BLOCK], tl.float32)
    mean = tl.zeros([BLOCK], tl.float32)
    for start in range(0, H, BLOCK):
        k = start + tl.arange(0, BLOCK)
        state = tl.load(hidden + i * H + k, mask=k < H, other=0.0).to(tl.float32)
        own += state * tl.load(weight + token * H + k, mask=k < H, other=0.0).to(tl.float32)
        mean += state * tl.load(mean_row + k, mask=k < H, other=0.0)
    logit = tl.sum(own, 0)
    tl.store(exact_logit + i, logit)
    tl.store(negated_centre + i, (-tl.maximum(logit, tl.sum(mean, 0))).to(negated_centre.dtype.element_ty))


def _triton_centres(hidden: Tensor, weight: Tensor, mean_row: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    results = mean_row.new_empty(len(tokens)), hidden.new_empty(len(tokens))
    sizes = {"V": len(weight), "H": weight.shape[1]}
    launch(centre_kernel, (len(tokens),), hidden, weight, mean_row, tokens, *results, **sizes, **CENTRE_LAUNCH)
    return results


def restore_logits(chunk: Chunk, stored: Tensor) -> Tensor:
    """Convert values from the chunk's buffer to at least fp32, and add their centres back."""
    return stored if chunk.negated_centre is None else stored.float() - chunk.negated_centre.float()


def scale_logits(chunk: Chunk, logits: Tensor, bias: Tensor | None) -> Tensor:
    """Return z for restored logits [..., width], given the bias of each. This may return `logits` itself."""
    z = logits if bias is None else logits + bias
    if chunk.scale is not None:
        z = z * chunk.scale
    return z if chunk.bound is None else (z / chunk.bound).tanh_().mul_(chunk.bound)


def iter_scaled_slices(chunk: Chunk, kept: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield each slice of the vocabulary, or of its `kept` ids, with its scaled logits z."""
    logits = chunk.logits
    step = max(1, (CPU_SLICE_LOGITS if logits.is_cpu else GPU_SLICE_LOGITS) // logits.shape[1])
    for start in range(0, len(logits if kept is None else kept), step):
        part = slice(start, start + step)
        ids = part if kept is None else kept[part]
        bias = None if chunk.bias is None else chunk.bias[ids, None]
        yield part, scale_logits(chunk, restore_logits(chunk, logits[ids]), bias)


@triton.jit
def fast_exp(x: tl.tensor) -> tl.tensor:
    """Return exp(x). Unlike `tl.exp`, this spends no instructions on results below 1e-38."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def load_columns(vector: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Load one value for each of a tile's columns, as [1, COLUMNS] in fp32."""
    return tl.load(vector + columns, mask=columns < width, other=1.0).to(tl.float32)


@triton.jit
def load_scaled_tile(
    logits: tl.tensor,
    negated_centre: tl.tensor,
    scale: tl.tensor,
    bound: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    has_id: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Return z for the vocabulary ids [ROWS, 1] and the columns [1, COLUMNS]. It is MIN_LOGIT where `has_id` is false.

    `logits` and `bias` are pointers, and the three arguments between them come from `load_columns`.
    """
    z = tl.load(logits + ids.to(tl.int64) * width + columns, mask=has_id & (columns < width), other=0.0).to(tl.float32)
    if negated_centre is not None:
        z -= negated_centre
    if bias is not None:
        z += tl.load(bias + ids, mask=has_id, other=0.0).to(tl.float32)
    if scale is not None:
        z *= scale
    if bound is not None:
        z = bound * (2 * tl.sigmoid(z * (2 / bound)) - 1)  # This computes tanh, which only libdevice provides.
    return tl.where(has_id, tl.maximum(z, MIN_LOGIT, propagate_nan=tl.PropagateNan.ALL), MIN_LOGIT)
