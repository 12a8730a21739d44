"""Where a rank computes, and in what form."""

import math
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tango_fast.config.schema import RunConfig
from tango_fast.errors import InputError

AttentionKind = Literal["flash-attn-4", "flash-attn-2", "varlen", "sdpa"]
_DEVICE_FILES = Path("/dev")
_MARGIN = 2**30  # for what no allocator counts: kernels that load late, cuBLAS workspaces
_MATMUL_SIDE = {"cuda": 8192, "cpu": 1536}


@dataclass(frozen=True)
class Compute:
    """The run's `auto` settings, decided."""

    device: torch.device
    dtype: torch.dtype
    kernels: Literal["torch", "triton"]
    attention: AttentionKind
    layers: Literal["liger", "stock"]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        paths = f"{self.kernels} kernels, {self.attention} attention, {self.layers} layers"
        return f"device {self.device.type}, {dtype} compute, {paths}"


def choose_compute(run: RunConfig, local_rank: int = 0) -> Compute:
    if run.device != "cpu" and not torch.cuda.is_available():
        _refuse_an_unusable_gpu()
    if run.device == "cuda" and not torch.cuda.is_available():
        raise InputError("run.device = 'cuda', but torch sees no GPU: use 'cpu', or install a CUDA build")
    gpu = run.device != "cpu" and torch.cuda.is_available()
    bf16 = gpu if run.dtype == "auto" else run.dtype == "bfloat16"
    kernels = ("triton" if gpu else "torch") if run.kernels == "auto" else run.kernels
    if kernels == "triton" and not gpu:
        import triton

        if not triton.knobs.runtime.interpret:
            raise InputError("run.kernels = 'triton' needs a GPU, or TRITON_INTERPRET=1: use 'auto'")
    device = torch.device("cuda", local_rank) if gpu else torch.device("cpu")
    attention = _choose_attention(run, device, bf16)
    liger = gpu and run.liger and find_spec("liger_kernel") is not None
    return Compute(device, torch.bfloat16 if bf16 else torch.float32, kernels, attention, "liger" if liger else "stock")


def _choose_attention(run: RunConfig, device: torch.device, bf16: bool) -> AttentionKind:
    if device.type != "cuda" or not bf16:
        if run.attention not in ("auto", "sdpa"):
            raise InputError(f"run.attention = {run.attention!r} needs a GPU and bfloat16: use 'auto'")
        return "sdpa"
    if run.attention in ("varlen", "sdpa"):
        return run.attention
    # Both install as flash_attn. Version 4 has no backward pass before Hopper.
    if any(distributions(name="flash-attn-4")) and torch.cuda.get_device_capability(device) >= (9, 0):
        return "flash-attn-4"
    if find_spec("flash_attn_2_cuda"):
        return "flash-attn-2"
    if run.attention == "flash":
        raise InputError(
            "run.attention = 'flash', but no flash-attn for this card is installed: on an H100 or later install the "
            "flash extra, or use 'auto'"
        )
    return "varlen"


def _refuse_an_unusable_gpu() -> None:
    """A run that was meant for a GPU would otherwise crawl on the CPU."""
    if not any(_DEVICE_FILES.glob("nvidia[0-9]*")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cause = "this build of torch has no CUDA: install one that has"
    cuda = torch.version.cuda
    if cuda:
        needed = {"12": "525", "13": "580"}.get(cuda.split(".")[0], f"one for CUDA {cuda}")
        cause = f"torch is built for CUDA {cuda}, which needs NVIDIA driver {needed} or later: check `nvidia-smi`"
    raise InputError(f"this machine has an NVIDIA GPU that torch cannot use; {cause}, or set run.device=cpu")


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware and versions, to go beside a measurement."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    found = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    found |= {"cpu": f"{names[0]} x {len(os.sched_getaffinity(0))}", "python": platform.python_version()}
    for package in (
        "torch",
        "triton",
        "transformers",
        "vllm",
        "flash-attn",
        "flash-attn-4",
        "liger-kernel",
        "trl",
        "verl",
    ):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def host_memory(own: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """In bytes: the machine's, or the lowest limit of this process's cgroup and those above it, as Slurm nests them."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = own.read_text() if own.exists() else ""
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):  # versions 2 and 1
        group = Path(*re.findall(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE)[:1])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((root / controller / folder / name).read_text()))
    return min(limits)


def matmul_rate(compute: Compute, repeats: int = 10) -> float:
    """The measured ceiling: FLOPs a second in the best of a few square matmuls."""
    side = _MATMUL_SIDE[compute.device.type]
    best = math.inf
    a, b, c = torch.randn(3, side, side, device=compute.device, dtype=compute.dtype)
    for _ in range(repeats):
        synchronize(compute.device)
        start = time.perf_counter()
        torch.mm(a, b, out=c)
        synchronize(compute.device)
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best


def avoid_cudnn_attention() -> None:
    """On Hopper SDPA prefers cuDNN, which builds a plan for every new shape, and our shapes never repeat."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def allocator_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def avoid_fragmentation() -> None:
    """No two micro-batches have one shape, so fixed segments would fill with holes. The user's own settings win."""
    if not allocator_settings():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings(allocator_settings())


def mps_is_running() -> bool:
    """Only under CUDA MPS do two processes' kernels run at the same instant. The trainer never starts it."""
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def trainer_cap(free: float, reserved: float, withheld: float, engines: float) -> float:
    """What is ours now or free while the engines sleep, less what the user withholds and the engines will take."""
    return free + reserved - withheld - engines - _MARGIN


@contextmanager
def memory_limit(device: torch.device, offered: float, engines: float) -> Iterator[None]:
    """torch frees its cache only when its own allocation fails, so without a limit it would starve the engines.

    Enter it while they sleep, and once NCCL has its buffers. `offered` is the device's memory as planned, and
    `engines` their bytes beside an update.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = trainer_cap(free, torch.cuda.memory_reserved(device), max(0, total - offered), engines)
        torch.cuda.set_per_process_memory_fraction(max(0.0, cap / total), device)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
