"""Which form of a kernel runs, and the argument checks that all kernels share."""

from typing import Literal

import triton
from torch import Tensor

Backend = Literal["torch", "triton"]


def uses_triton(backend: Backend | None, like: Tensor) -> bool:
    if backend not in (None, "torch", "triton"):
        raise ValueError(f"backend is {backend!r}: use 'torch', 'triton' or None")
    if backend == "triton" and not like.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError("backend 'triton' needs CUDA tensors, or TRITON_INTERPRET=1 set before import")
    return like.is_cuda if backend is None else backend == "triton"


def check_vectors(length: int, like: Tensor, **vectors: Tensor | None) -> None:
    """A Triton kernel would read past the end of a short vector without complaint."""
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != (length,) or vector.device != like.device):
            raise ValueError(
                f"{name} has shape {tuple(vector.shape)} on {vector.device}: expected ({length},) on {like.device}"
            )
