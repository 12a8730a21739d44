"""The chunked language-model head, and the softmax statistics and gradient of a row of logits, in torch and Triton.

Shapes: hidden [N, H], weight [V, H], bias [V], tokens [N]. For a row with z = logit_scale · logits / temperature,
or with a soft cap z = softcap · tanh(logit_scale · logits / softcap) / temperature, p = softmax(z) and sampled token y:

    logp = log p[y]        entropy = -sum(p · log p)
    dL/dz = dL/dlogp · (onehot(y) - p) - dL/dentropy · p · (log p + entropy)

The gradient overwrites the chunk's logits, so one [chunk, V] buffer serves the whole call.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tango_kernels._backend import check_vectors
from tango_kernels._tuning import tuning

IGNORED = tl.constexpr(-100)
# A logit of -inf is clamped to this finite value, so that multiplying it by its probability gives 0 and not NaN.
MIN_LOGIT = tl.constexpr(-1e30)
CPU_CHUNK_LOGITS = 1 << 23
# The torch backend's temporaries are as large as its input, so it processes a chunk in slices that stay in cache.
CPU_SLICE_LOGITS = 1 << 18


class Scaling(NamedTuple):
    """The scaling of logits: z = logits / divisor, or with a bound, z = bound · tanh(logits / divisor / bound)."""

    divisor: float
    bound: float | None

    @staticmethod
    def from_settings(temperature: float, logit_scale: float, softcap: float | None) -> "Scaling":
        """Check that the settings are positive, and fold them into one divisor and one bound."""
        for name, value in {"temperature": temperature, "logit_scale": logit_scale, "softcap": softcap}.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value}: it must be above 0")
        return Scaling(temperature / logit_scale, None if softcap is None else softcap / temperature)

    @property
    def kernel_arguments(self) -> tuple[float, float | None]:
        """The kernels' `inv_temperature` and `bound`. With a bound of None, Triton compiles the soft cap away."""
        return 1 / self.divisor, self.bound


def needs_gradients(*tensors: Tensor | None) -> list[bool]:
    """Return, for each tensor, whether autograd will ask for its gradient."""
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]


def flatten_inputs(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Validate a call's tensors, and return hidden [N, H] in the dtype of the matmuls and tokens [N] in int64."""
    if any(hasattr(tensor, "full_tensor") for tensor in (hidden, weight, bias)):
        raise ValueError(
            "a DTensor was given: under FSDP2, call this inside the forward of the module that holds the head; "
            "under tensor parallelism, pass its .full_tensor()"
        )
    if hidden.ndim < 2 or weight.ndim != 2 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden is {tuple(hidden.shape)} and weight {tuple(weight.shape)}: expected [..., H] and [V, H]"
        )
    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    elif hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} and weight {weight.dtype}: cast one, or call under torch.autocast")
    if hidden.dtype == torch.float16 and any(needs_gradients(hidden, weight, bias)):
        raise ValueError("float16 would flush the logits' gradient to zero: use bfloat16 or float32, or torch.no_grad")
    if tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"tokens is {tokens.dtype}: use torch.int64")
    check_vectors(hidden.shape[:-1], hidden, tokens=tokens)
    check_vectors(weight.shape[:1], hidden, bias=bias)
    return hidden.flatten(0, -2), tokens.long().flatten().contiguous()


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def per_row(hidden: Tensor, count: int) -> list[Tensor]:
    """Allocate `count` uninitialised vectors with one element for each row of `hidden`, in at least fp32."""
    return [hidden.new_empty(hidden.shape[0], dtype=at_least_fp32(hidden.dtype)) for _ in range(count)]


def iter_logit_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_rows: int | None
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the slice of rows and the logits of each chunk. Each chunk overwrites the buffer of the one before."""
    if chunk_rows is None:
        chunk_rows = tuning().rows if hidden.is_cuda else max(128, CPU_CHUNK_LOGITS // len(weight))
    if chunk_rows < 1:
        raise ValueError(f"chunk_rows is {chunk_rows}: it must be at least 1")
    buffer = hidden.new_empty(min(chunk_rows, len(hidden)), len(weight))
    for start in range(0, len(hidden), chunk_rows):
        rows = slice(start, min(start + chunk_rows, len(hidden)))
        logits = buffer[: rows.stop - start]
        if bias is None:
            yield rows, torch.mm(hidden[rows], weight.T, out=logits)
        else:
            yield rows, torch.addmm(bias.to(hidden.dtype), hidden[rows], weight.T, out=logits)


class HeadGradients:
    """Accumulates the gradients of hidden, weight and bias from each chunk's logit gradient, the last two in fp32.

    `wanted` has a flag for each of the three. An unwanted gradient is empty, since an operator cannot return None.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self._hidden = hidden
        self._weight = weight
        self._wanted = wanted
        self.hidden = hidden.new_empty(hidden.shape if wanted[0] else 0)
        self.weight = weight.new_empty(weight.shape if wanted[1] else 0, dtype=at_least_fp32(hidden.dtype))
        self.bias = self.weight.new_zeros(weight.shape[0] if wanted[2] else 0)

    def add(self, rows: slice, grad_logits: Tensor) -> None:
        """Add the contribution of one chunk of rows. The chunk that starts at row 0 must come first."""
        if self._wanted[0]:
            torch.mm(grad_logits, self._weight, out=self.hidden[rows])
        if self._wanted[2]:
            self.bias += grad_logits.sum(0, dtype=self.bias.dtype)
        if not self._wanted[1]:
            return
        total = self.weight
        left = grad_logits.T
        right = self._hidden[rows]
        beta = int(rows.start > 0)  # The first chunk overwrites the uninitialised total.
        if not total.is_cpu and left.dtype != total.dtype:
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
        else:  # `out_dtype` has no CPU kernel.
            total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)

    def totals(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of hidden, weight and bias."""
        return self.hidden, self.weight if self._hidden.shape[0] else self.weight.zero_(), self.bias


def _iter_scaled_slices(logits: Tensor, scaling: Scaling) -> Iterator[tuple[slice, Tensor]]:
    """Yield each slice of a chunk's rows with its scaled logits z, in at least fp32."""
    step = max(1, CPU_SLICE_LOGITS // logits.shape[1]) if logits.is_cpu else 512
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        z = logits[rows].to(at_least_fp32(logits.dtype))
        if scaling.divisor != 1:
            z = z / scaling.divisor
        if scaling.bound:
            z = scaling.bound * (z / scaling.bound).tanh()
        yield rows, z


def torch_statistics(logits: Tensor, tokens: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Return each row's log-prob of its token and its entropy. Both are 0 for an ignored token."""
    logp, entropy = per_row(logits, 2)
    ignored = tokens == IGNORED.value
    columns = tokens.masked_fill(ignored, 0)[:, None]
    for rows, z in _iter_scaled_slices(logits, scaling):
        shifted = (z - z.amax(-1, keepdim=True)).clamp_(min=MIN_LOGIT.value)
        e = shifted.exp()
        total = e.sum(-1)
        logp[rows] = shifted.gather(1, columns[rows])[:, 0] - total.log()
        entropy[rows] = total.log() - e.mul_(shifted).sum(-1) / total
    return logp.masked_fill_(ignored, 0), entropy.masked_fill_(ignored, 0)


def torch_gradient(
    logits: Tensor, tokens: Tensor, scaling: Scaling, entropy: Tensor, d_logp: Tensor, d_entropy: Tensor
) -> None:
    """Overwrite the logits with their gradient, given the gradients of each row's log-prob and entropy."""
    ignored = tokens == IGNORED.value
    columns = tokens.masked_fill(ignored, 0)[:, None]
    d_logp = d_logp.masked_fill(ignored, 0)[:, None] / scaling.divisor
    d_entropy = d_entropy.masked_fill(ignored, 0)[:, None] / scaling.divisor
    offset = -d_logp - d_entropy * entropy[:, None]
    for rows, z in _iter_scaled_slices(logits, scaling):
        log_p = z.log_softmax(-1).clamp_(min=MIN_LOGIT.value)
        p = log_p.exp()
        grad = log_p.mul_(-d_entropy[rows]).add_(offset[rows]).mul_(p)
        grad.scatter_add_(1, columns[rows], d_logp[rows])
        if scaling.bound:
            grad *= 1 - (z / scaling.bound) ** 2
        logits[rows] = grad


@triton.jit
def _scale_logits(logits: tl.tensor, inv_temperature: tl.tensor, bound: tl.tensor) -> tl.tensor:
    z = logits.to(tl.float32) * inv_temperature
    if bound is not None:
        z = bound * (2 * tl.sigmoid(z * (2 / bound)) - 1)  # This computes tanh, which only libdevice provides.
    return tl.maximum(z, MIN_LOGIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_statistics(
    row: tl.tensor, token: tl.tensor, inv_temperature: tl.tensor, bound: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a row's log-prob, entropy and log-sum-exp from one online-softmax pass. A token outside V gives NaN."""
    in_vocab = (token >= 0) & (token < V)
    chosen = _scale_logits(tl.load(row + token, mask=in_vocab, other=0.0), inv_temperature, bound)
    row_max = tl.full([], MIN_LOGIT, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)  # This accumulates exp(z - row_max).
    moment = tl.zeros([BLOCK], tl.float32)  # This accumulates exp(z - row_max) · (z - row_max).
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _scale_logits(tl.load(row + columns, mask=columns < V, other=0.0), inv_temperature, bound)
        z = tl.where(columns < V, z, MIN_LOGIT)
        new_max = tl.maximum(row_max, tl.max(z, 0))
        rescale = tl.exp(row_max - new_max)
        e = tl.exp(z - new_max)
        moment = (moment + mass * (row_max - new_max)) * rescale + e * (z - new_max)
        mass = mass * rescale + e
        row_max = new_max
    total = tl.sum(mass, 0)
    log_total = tl.log(total)
    logp = tl.where(in_vocab, chosen - row_max - log_total, float("nan"))
    return logp, log_total - tl.sum(moment, 0) / total, row_max + log_total


@triton.jit
def row_gradient(
    row: tl.tensor,
    token: tl.tensor,
    inv_temperature: tl.tensor,
    bound: tl.tensor,
    lse: tl.tensor,
    entropy: tl.tensor,
    d_logp: tl.tensor,
    d_entropy: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite a row of logits with its gradient, given the gradients of its log-prob and entropy."""
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _scale_logits(tl.load(row + columns, mask=columns < V, other=0.0), inv_temperature, bound)
        log_p = tl.minimum(z - lse, 0.0, propagate_nan=tl.PropagateNan.ALL)  # Masked lanes must not overflow.
        grad = -tl.exp(log_p) * (d_logp + d_entropy * (log_p + entropy))
        grad += tl.where(columns == token.to(tl.int32), d_logp, 0.0)
        if bound is not None:
            grad *= 1 - z * z * (1 / (bound * bound))
        tl.store(row + columns, (grad * inv_temperature).to(row.dtype.element_ty), mask=columns < V)


@triton.jit
def clear_row(row: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Write zeros as the gradient of an ignored token's row, since the matmuls still read it."""
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tl.store(row + columns, tl.zeros([BLOCK], tl.float32).to(row.dtype.element_ty), mask=columns < V)
