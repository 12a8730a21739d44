"""Backend selection, kernel launches, operator registration and the argument checks that all kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

Backend = Literal["torch", "triton"]

_INTERPRETED = triton.knobs.runtime.interpret


def uses_triton(backend: Backend | None, tensor: Tensor) -> bool:
    """Return whether to run the Triton kernel. A `backend` of None chooses Triton for a CUDA tensor."""
    if backend not in (None, "torch", "triton"):
        raise ValueError(f"backend is {backend!r}: use 'torch', 'triton' or None")
    if backend == "triton" and not tensor.is_cuda and not _INTERPRETED:
        raise ValueError("backend 'triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before import")
    return tensor.is_cuda if backend is None else backend == "triton"


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Launch a Triton kernel on the device of its first argument. Triton itself would use the current device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **constants)


def assert_starts(name: str, starts: Tensor, total: int) -> None:
    """Raise an error unless `starts` is a running sum from 0 to `total`. On a GPU the host does not wait for it."""
    is_valid = (starts[0] == 0) & (starts[-1] == total) & (starts.diff() >= 0).all()
    torch._assert_async(is_valid, f"{name} must be a running sum of lengths, from 0 to {total}")


@triton.jit
def load_range(starts: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return where this program's sequence starts and ends, and whether it lies in a running sum from 0 to `total`."""
    s = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + s)
    end = tl.load(starts + s + 1)
    has_right_ends = (tl.load(starts) == 0) & (tl.load(starts + tl.num_programs(0)) == total)
    return start, end, has_right_ends & (start >= 0) & (start <= end) & (end <= total)


def check_vectors(shape: Sequence[int], like: Tensor, **vectors: Tensor | None) -> None:
    """Raise a ValueError unless each vector is None, or has this shape and is on the device of `like`.

    A Triton kernel would silently read past the end of a short vector.
    """
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != shape or vector.device != like.device):
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)} on {vector.device}: expected {tuple(shape)} on {like.device}"
            )


def register(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register `function` as `torch.ops.tango.<name>`, and return a callable that runs it, compiled or eagerly.

    `fake` gives the output shapes for tracing. `save` and `backward` make the operator differentiable. Only a compiled
    graph calls the registered operator. Eager calls bypass it, since it would hide its matmuls and buffers from FLOP
    and memory counters.
    """
    registered = torch.library.custom_op(f"tango::{name}", function, mutates_args=())
    registered.register_fake(fake)
    eager = function
    if save and backward:

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            save(ctx, inputs, output)
            ctx.eager = True
            return output

        registered.register_autograd(backward, setup_context=save)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(once_differentiable(backward))}
        differentiable: Any = type(name, (torch.autograd.Function,), methods)
        eager = differentiable.apply
    return lambda *inputs: registered(*inputs) if torch.compiler.is_compiling() else eager(*inputs)
