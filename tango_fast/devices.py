"""Where a rank computes, and in what form."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tango_fast.config import RunConfig
from tango_fast.errors import InputError

AttentionKind = Literal["flash", "varlen", "sdpa"]


@dataclass(frozen=True)
class Compute:
    """The run's `auto` settings, decided."""

    device: torch.device
    dtype: torch.dtype
    kernels: Literal["torch", "triton"]
    attention: AttentionKind

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"device {self.device.type}, {dtype} compute, {self.kernels} kernels, {self.attention} attention"


def choose_compute(run: RunConfig, local_rank: int = 0) -> Compute:
    if run.device == "cuda" and not torch.cuda.is_available():
        raise InputError("run.device = 'cuda', but torch sees no GPU: use 'cpu', or install a CUDA build")
    gpu = run.device != "cpu" and torch.cuda.is_available()
    bf16 = gpu if run.dtype == "auto" else run.dtype == "bfloat16"
    kernels = ("triton" if gpu else "torch") if run.kernels == "auto" else run.kernels
    if kernels == "triton" and not gpu:
        import triton

        if not triton.knobs.runtime.interpret:
            raise InputError("run.kernels = 'triton' needs a GPU, or TRITON_INTERPRET=1: use 'auto'")
    # flash-attn-4 installs under the same top-level name, without the version 2 interface.
    has_flash = find_spec("flash_attn_2_cuda") is not None
    attention = run.attention
    if attention == "auto":
        attention = "sdpa" if not (gpu and bf16) else "flash" if has_flash else "varlen"
    if attention != "sdpa" and not (gpu and bf16):
        raise InputError(f"run.attention = {attention!r} needs a GPU and bfloat16: use 'auto'")
    if attention == "flash" and not has_flash:
        raise InputError("run.attention = 'flash', but flash-attn 2 is not installed: install it, or use 'auto'")
    device = torch.device("cuda", local_rank) if gpu else torch.device("cpu")
    return Compute(device, torch.bfloat16 if bf16 else torch.float32, kernels, attention)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
