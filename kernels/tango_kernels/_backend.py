"""Which form of a kernel runs, how torch sees it, and the argument checks that all kernels share."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

Backend = Literal["torch", "triton"]

_INTERPRETED = triton.knobs.runtime.interpret


def uses_triton(backend: Backend | None, like: Tensor) -> bool:
    if backend not in (None, "torch", "triton"):
        raise ValueError(f"backend is {backend!r}: use 'torch', 'triton' or None")
    if backend == "triton" and not like.is_cuda and not _INTERPRETED:
        raise ValueError("backend 'triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before import")
    return like.is_cuda if backend is None else backend == "triton"


def check_vectors(shape: Sequence[int], like: Tensor, **vectors: Tensor | None) -> None:
    """A Triton kernel would read past the end of a short vector without complaint."""
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != shape or vector.device != like.device):
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)} on {vector.device}: expected {tuple(shape)} on {like.device}"
            )


def operator(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `torch.ops.tango.NAME`, which a compiled graph calls.

    Eager calls go round it, since an operator would hide its matmuls and buffers from FLOP and memory counters.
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
