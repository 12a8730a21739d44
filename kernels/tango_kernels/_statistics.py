"""Computes each token's log-prob and entropy from a chunk of logits, in one pass over them.

With m = max(z) and e = exp(z - m), the pass gives mass = sum(e) and moment = sum(e · (z - m)). For the token y:

    logp = z[y] - m - log(mass)        entropy = log(mass) - moment / mass
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import launch
from tango_kernels._inputs import at_least_fp32
from tango_kernels._logits import (
    ALIGNMENT,
    MIN_LOGIT,
    Chunk,
    fast_exp,
    iter_scaled_slices,
    load_columns,
    load_scaled_tile,
    restore_logits,
    scale_logits,
)
from tango_kernels._tuning import VOCABULARY_PARTS, tile_launch

MERGE_LAUNCH = {"PARTS": VOCABULARY_PARTS, "COLUMNS": ALIGNMENT, "num_warps": 8}


def compute_statistics(chunk: Chunk, use_triton: bool) -> Tensor:
    """Return each token's log-prob, entropy, m and log(mass), as [4, count].

    A token outside the vocabulary gives NaN with Triton, and an error with torch.
    """
    top, mass, moment = _triton_sums(chunk) if use_triton else _torch_sums(chunk)
    log_mass = mass.log()
    ids = chunk.tokens.clamp(0, len(chunk.logits) - 1) if use_triton else chunk.tokens
    stored = restore_logits(chunk, chunk.logits.gather(0, ids[None])[0])
    bias = None if chunk.bias is None else chunk.bias[ids]
    z = scale_logits(chunk, stored, bias).clamp(min=MIN_LOGIT.value)
    logp = (z - top - log_mass).clamp(max=0)
    if chunk.exact_logit is not None:  # Undo the rounding of the token's own logit. The slope of logp is 1 - p.
        logp -= (scale_logits(chunk, chunk.exact_logit, bias).clamp(min=MIN_LOGIT.value) - z) * logp.expm1()
    log_mass = log_mass.where(ids == chunk.tokens, torch.nan)
    logp = logp.where(ids == chunk.tokens, torch.nan)
    return torch.stack([logp, log_mass - moment / mass, top, log_mass])[:, : chunk.count]


def _torch_sums(chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """Return m, mass and moment for each column, by an online softmax over slices of the vocabulary."""
    mass, moment = chunk.logits.new_zeros(2, len(chunk.tokens), dtype=at_least_fp32(chunk.logits.dtype))
    top = torch.full_like(mass, MIN_LOGIT.value)
    for _, z in iter_scaled_slices(chunk):
        new_top = top.maximum(z.amax(0))
        shift = top - new_top
        rescale = shift.exp()
        shifted = (z - new_top).clamp_(min=MIN_LOGIT.value)
        e = shifted.exp()
        moment = (moment + mass * shift) * rescale + shifted.mul_(e).sum(0)
        mass = mass * rescale + e.sum(0)
        top = new_top
    return top, mass, moment


@triton.jit
def partial_sums_kernel(
    logits: tl.tensor,
    negated_centre: tl.tensor,
    scale: tl.tensor,
    bound: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    width: tl.tensor,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Store m, mass and moment over SPAN ids of the vocabulary, for COLUMNS tokens, in `partials` [parts, 3, width].

    A thread keeps its own tokens for the whole loop, so the reductions need no exchange between threads.
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part = tl.program_id(1)
    if negated_centre is not None:
        negated_centre = load_columns(negated_centre, columns, width)
    if scale is not None:
        scale = load_columns(scale, columns, width)
    if bound is not None:
        bound = load_columns(bound, columns, width)
    top = tl.full([1, COLUMNS], MIN_LOGIT, tl.float32)
    mass = tl.zeros([1, COLUMNS], tl.float32)
    moment = tl.zeros([1, COLUMNS], tl.float32)
    for offset in range(0, SPAN, ROWS):
        ids = part * SPAN + offset + tl.arange(0, ROWS)[:, None]
        z = load_scaled_tile(logits, negated_centre, scale, bound, bias, ids, ids < V, columns, width)
        new_top = tl.maximum(top, tl.max(z, 0, keep_dims=True))
        rescale = fast_exp(top - new_top)
        e = fast_exp(z - new_top)
        moment = (moment + mass * (top - new_top)) * rescale + tl.sum(e * (z - new_top), 0, keep_dims=True)
        mass = mass * rescale + tl.sum(e, 0, keep_dims=True)
        top = new_top
    out = partials + part * 3 * width + columns
    tl.store(out, top, mask=columns < width)
    tl.store(out + width, mass, mask=columns < width)
    tl.store(out + 2 * width, moment, mask=columns < width)


@triton.jit
def merge_sums_kernel(
    partials: tl.tensor, sums: tl.tensor, width: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Merge `partials` [parts, 3, width] into `sums` [3, width]. COLUMNS must divide the width."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.arange(0, PARTS)[:, None]
    source = partials + part * 3 * width + columns[None, :]
    tops = tl.load(source, mask=part < parts, other=MIN_LOGIT)
    masses = tl.load(source + width, mask=part < parts, other=0.0)
    moments = tl.load(source + 2 * width, mask=part < parts, other=0.0)
    top = tl.max(tops, 0)
    shift = tops - top[None, :]
    tl.store(sums + columns, top)
    tl.store(sums + width + columns, tl.sum(masses * fast_exp(shift), 0))
    tl.store(sums + 2 * width + columns, tl.sum((moments + masses * shift) * fast_exp(shift), 0))


def _triton_sums(chunk: Chunk) -> tuple[Tensor, ...]:
    vocabulary, width = chunk.logits.shape
    grid, sizes = tile_launch(vocabulary, width)
    partials = chunk.logits.new_empty(grid[1], 3, width, dtype=torch.float32)
    sums = partials.new_empty(3, width)
    launch(partial_sums_kernel, grid, *chunk.kernel_arguments, partials, width, V=vocabulary, **sizes)
    launch(merge_sums_kernel, (width // ALIGNMENT,), partials, sums, width, grid[1], **MERGE_LAUNCH)
    return sums.unbind()
