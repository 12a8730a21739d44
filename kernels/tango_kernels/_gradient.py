"""Turns a chunk of logits into their gradient, in torch and in Triton.

With p = softmax(z) and the token y:

    dL/dz = dL/dlogp · (onehot(y) - p) - dL/dentropy · p · (log p + entropy)

With s = z - max(z), and three coefficients for each token that also hold the scale of z, the logits' gradient is

    exp(s) · (constant + linear · s) + own · onehot(y),   times 1 - (z / bound)² under a soft cap.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import launch
from tango_kernels._logits import MIN_LOGIT, Chunk, fast_exp, iter_scaled_slices, load_columns, load_scaled_tile
from tango_kernels._tuning import tile_launch


class LogitGradient:
    """The gradient of one chunk's logits, which is computed when it is asked for.

    `statistics` [4, count] comes from `compute_statistics`, and `slopes` [2, count] holds dL/dlogp and dL/dentropy. A
    token whose slopes are both 0 gets a gradient of exactly 0, even if its logits are NaN.
    """

    def __init__(self, chunk: Chunk, statistics: Tensor, slopes: Tensor, use_triton: bool) -> None:
        self._chunk = chunk
        self._triton = use_triton
        padding = 0, len(chunk.tokens) - chunk.count
        _, entropy, top, log_mass = torch.nn.functional.pad(statistics, padding)
        slopes = torch.nn.functional.pad(slopes, padding)
        self.is_unused = (slopes == 0).all(0)
        d_logp, d_entropy = slopes if chunk.scale is None else slopes * chunk.scale
        negated_share = -(-log_mass).exp()
        constant = (d_logp + d_entropy * (entropy - log_mass)) * negated_share
        self._terms = torch.stack([top, constant, d_entropy * negated_share, d_logp]).masked_fill(self.is_unused, 0)

    def write_in_place(self) -> Tensor:
        """Overwrite the chunk's logits with their gradient, and return it."""
        return self._write(self._chunk.logits, None, None)

    def gather(self, kept: Tensor, weights: Tensor) -> Tensor:
        """Return the gradient's rows for the `kept` ids of the vocabulary, each multiplied by its weight."""
        return self._write(self._chunk.logits.new_empty(len(kept), len(self._chunk.tokens)), kept, weights)

    def compute_norms(self) -> Tensor:
        """Return the norm of the gradient's row for each id of the vocabulary, without storing the gradient."""
        if not self._triton:
            return torch.cat([torch.linalg.vector_norm(gradient, dim=1) for _, gradient in self._iter_slices(None)])
        vocabulary, width = self._chunk.logits.shape
        (tiles, _), _ = tile_launch(vocabulary, width)
        squares = self._terms.new_empty(tiles, vocabulary, dtype=torch.float32)
        self._launch(vocabulary, None, None, None, squares)
        return squares.sum(0).sqrt()

    def _write(self, out: Tensor, kept: Tensor | None, weights: Tensor | None) -> Tensor:
        if self._triton:
            self._launch(len(out), kept, weights, out, None)
        else:
            for part, gradient in self._iter_slices(kept):
                out[part] = gradient if weights is None else gradient.mul_(weights[part, None])
        return out

    def _launch(self, count: int, *arguments: Tensor | None) -> None:
        chunk = self._chunk
        width = len(chunk.tokens)
        grid, sizes = tile_launch(count, width)
        vectors = *chunk.kernel_arguments, chunk.tokens, self._terms
        launch(gradient_kernel, grid, *vectors, *arguments, width, COUNT=count, **sizes)

    def _iter_slices(self, kept: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yield each slice of the vocabulary, or of its `kept` ids, with its gradient. This is the torch form."""
        chunk = self._chunk
        top, constant, linear, own = self._terms
        own_rows = chunk.tokens
        if kept is not None:
            own_rows = torch.searchsorted(kept, chunk.tokens).clamp(max=len(kept) - 1)
            own = own.where(kept[own_rows] == chunk.tokens, 0)
        for part, z in iter_scaled_slices(chunk, kept):
            shifted = (z - top).nan_to_num_(0, 0, MIN_LOGIT.value).clamp_(MIN_LOGIT.value, 0)
            gradient = torch.addcmul(constant, shifted, linear).mul_(shifted.exp_())
            rows = own_rows - part.start
            nearest = rows.clamp(0, len(z) - 1)
            gradient.scatter_add_(0, nearest[None], own.where(nearest == rows, 0)[None])
            if chunk.bound is not None:
                gradient *= 1 - (z / chunk.bound).nan_to_num_().square_()
            yield part, gradient


@triton.jit
def gradient_kernel(
    logits: tl.tensor,
    negated_centre: tl.tensor,
    scale: tl.tensor,
    bound: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    terms: tl.tensor,
    kept: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    squares: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute the gradient of SPAN of the COUNT rows, for COLUMNS tokens.

    The rows are the whole vocabulary, or its `kept` ids with their `weights`. The gradient goes to `out`, which may be
    `logits`. If `out` is None, each row's sum of squares goes to `squares` [tiles of columns, COUNT].
    """
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if negated_centre is not None:
        negated_centre = load_columns(negated_centre, columns, width)
    if scale is not None:
        scale = load_columns(scale, columns, width)
    if bound is not None:
        bound = load_columns(bound, columns, width)
    token = tl.load(tokens + columns, mask=columns < width, other=0).to(tl.int32)
    top = load_columns(terms, columns, width)
    constant = load_columns(terms + width, columns, width)
    linear = load_columns(terms + 2 * width, columns, width)
    own = load_columns(terms + 3 * width, columns, width)
    is_used = (columns < width) & ((constant != 0) | (linear != 0) | (own != 0))
    for offset in range(0, SPAN, ROWS):
        rows = tl.program_id(1) * SPAN + offset + tl.arange(0, ROWS)[:, None]
        ids = rows
        if kept is not None:
            ids = tl.load(kept + rows, mask=rows < COUNT, other=0).to(tl.int32)
        z = load_scaled_tile(logits, negated_centre, scale, bound, bias, ids, rows < COUNT, columns, width)
        shifted = tl.minimum(z - top, 0.0)  # Unused lanes must not overflow.
        gradient = fast_exp(shifted) * (constant + linear * shifted) + tl.where(ids == token, own, 0.0)
        if bound is not None:
            ratio = tl.maximum(z * (1 / bound), -1.0)
            gradient *= 1 - ratio * ratio
        if weights is not None:
            gradient *= tl.load(weights + rows, mask=rows < COUNT, other=0.0).to(tl.float32)
        gradient = tl.where(is_used, gradient, 0.0)
        if out is not None:
            target = out + rows.to(tl.int64) * width + columns
            tl.store(target, gradient.to(out.dtype.element_ty), mask=(rows < COUNT) & (columns < width))
        else:
            sums = tl.sum(gradient * gradient, 1, keep_dims=True)
            tl.store(squares + tl.program_id(0) * COUNT + rows, sums, mask=rows < COUNT)
