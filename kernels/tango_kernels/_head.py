"""The language-model head, a chunk of rows at a time, and the softmax maths of one row.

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
# A logit of -inf counts as this. Being finite, it gives 0 when multiplied by its probability.
LOWEST = tl.constexpr(-1e30)
CPU_CHUNK_LOGITS = 1 << 23
# The torch form's temporaries are as large as its input, so it walks a chunk in slices that stay in cache.
CPU_SLICE_LOGITS = 1 << 18


class Scaling(NamedTuple):
    """z = logits / divisor, or with a bound, z = bound · tanh(logits / divisor / bound)."""

    divisor: float
    bound: float | None

    @staticmethod
    def of(temperature: float, logit_scale: float, softcap: float | None) -> "Scaling":
        for name, value in {"temperature": temperature, "logit_scale": logit_scale, "softcap": softcap}.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} is {value}: it must be above 0")
        return Scaling(temperature / logit_scale, None if softcap is None else softcap / temperature)

    @property
    def kernel_arguments(self) -> tuple[float, float | None]:
        """Triton compiles a bound of None away."""
        return 1 / self.divisor, self.bound


def needs_gradients(*tensors: Tensor | None) -> list[bool]:
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]


def as_rows(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Checks a call's tensors. Returns hidden [N, H], in the type that the matmuls take, and tokens [N]."""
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


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def per_row(hidden: Tensor, count: int) -> list[Tensor]:
    return [hidden.new_empty(hidden.shape[0], dtype=wide(hidden.dtype)) for _ in range(count)]


def logit_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_rows: int | None
) -> Iterator[tuple[slice, Tensor]]:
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
    """Collects dX, dW and the bias's from each chunk's logit gradient, the last two in fp32.

    One that is not wanted is empty, since an operator cannot return None.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self._hidden = hidden
        self._weight = weight
        self._wanted = wanted
        self.hidden = hidden.new_empty(hidden.shape if wanted[0] else 0)
        self.weight = weight.new_empty(weight.shape if wanted[1] else 0, dtype=wide(hidden.dtype))
        self.bias = self.weight.new_zeros(weight.shape[0] if wanted[2] else 0)

    def add(self, rows: slice, grad_logits: Tensor) -> None:
        if self._wanted[0]:
            torch.mm(grad_logits, self._weight, out=self.hidden[rows])
        if self._wanted[2]:
            self.bias += grad_logits.sum(0, dtype=self.bias.dtype)
        if not self._wanted[1]:
            return
        total = self.weight
        left = grad_logits.T
        right = self._hidden[rows]
        beta = int(rows.start > 0)  # the first chunk overwrites it
        if not total.is_cpu and left.dtype != total.dtype:
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
        else:  # out_dtype has no CPU kernel
            total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=beta)

    def totals(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden, self.weight if self._hidden.shape[0] else self.weight.zero_(), self.bias


def _scaled_slices(logits: Tensor, scaling: Scaling) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, CPU_SLICE_LOGITS // logits.shape[1]) if logits.is_cpu else 512
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        z = logits[rows].to(wide(logits.dtype))
        if scaling.divisor != 1:
            z = z / scaling.divisor
        if scaling.bound:
            z = scaling.bound * (z / scaling.bound).tanh()
        yield rows, z


def torch_statistics(logits: Tensor, tokens: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    logp, entropy = per_row(logits, 2)
    ignored = tokens == IGNORED.value
    columns = tokens.masked_fill(ignored, 0)[:, None]
    for rows, z in _scaled_slices(logits, scaling):
        shifted = (z - z.amax(-1, keepdim=True)).clamp_(min=LOWEST.value)
        e = shifted.exp()
        total = e.sum(-1)
        logp[rows] = shifted.gather(1, columns[rows])[:, 0] - total.log()
        entropy[rows] = total.log() - e.mul_(shifted).sum(-1) / total
    return logp.masked_fill_(ignored, 0), entropy.masked_fill_(ignored, 0)


def torch_gradient(
    logits: Tensor, tokens: Tensor, scaling: Scaling, entropy: Tensor, d_logp: Tensor, d_entropy: Tensor
) -> None:
    ignored = tokens == IGNORED.value
    columns = tokens.masked_fill(ignored, 0)[:, None]
    d_logp = d_logp.masked_fill(ignored, 0)[:, None] / scaling.divisor
    d_entropy = d_entropy.masked_fill(ignored, 0)[:, None] / scaling.divisor
    offset = -d_logp - d_entropy * entropy[:, None]
    for rows, z in _scaled_slices(logits, scaling):
        log_p = z.log_softmax(-1).clamp_(min=LOWEST.value)
        p = log_p.exp()
        grad = log_p.mul_(-d_entropy[rows]).add_(offset[rows]).mul_(p)
        grad.scatter_add_(1, columns[rows], d_logp[rows])
        if scaling.bound:
            grad *= 1 - (z / scaling.bound) ** 2
        logits[rows] = grad


@triton.jit
def _scaled(logits: tl.tensor, inv_temperature: tl.tensor, bound: tl.tensor) -> tl.tensor:
    z = logits.to(tl.float32) * inv_temperature
    if bound is not None:
        z = bound * (2 * tl.sigmoid(z * (2 / bound)) - 1)  # tanh, which only libdevice has
    return tl.maximum(z, LOWEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_statistics(
    row: tl.tensor, token: tl.tensor, inv_temperature: tl.tensor, bound: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One online-softmax pass: returns logp, entropy and log-sum-exp. A token outside V gives NaN."""
    known = (token >= 0) & (token < V)
    chosen = _scaled(tl.load(row + token, mask=known, other=0.0), inv_temperature, bound)
    top = tl.full([], LOWEST, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)  # sum of exp(z - top)
    moment = tl.zeros([BLOCK], tl.float32)  # sum of exp(z - top) · (z - top)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _scaled(tl.load(row + columns, mask=columns < V, other=0.0), inv_temperature, bound)
        z = tl.where(columns < V, z, LOWEST)
        new_top = tl.maximum(top, tl.max(z, 0))
        shrink = tl.exp(top - new_top)
        e = tl.exp(z - new_top)
        moment = (moment + mass * (top - new_top)) * shrink + e * (z - new_top)
        mass = mass * shrink + e
        top = new_top
    total = tl.sum(mass, 0)
    log_total = tl.log(total)
    logp = tl.where(known, chosen - top - log_total, float("nan"))
    return logp, log_total - tl.sum(moment, 0) / total, top + log_total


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
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _scaled(tl.load(row + columns, mask=columns < V, other=0.0), inv_temperature, bound)
        log_p = tl.minimum(z - lse, 0.0, propagate_nan=tl.PropagateNan.ALL)  # masked lanes must not overflow
        grad = -tl.exp(log_p) * (d_logp + d_entropy * (log_p + entropy))
        grad += tl.where(columns == token.to(tl.int32), d_logp, 0.0)
        if bound is not None:
            grad *= 1 - z * z * (1 / (bound * bound))
        tl.store(row + columns, (grad * inv_temperature).to(row.dtype.element_ty), mask=columns < V)


@triton.jit
def clear_row(row: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """The gradient of an ignored token, which the matmuls still read."""
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tl.store(row + columns, tl.zeros([BLOCK], tl.float32).to(row.dtype.element_ty), mask=columns < V)
