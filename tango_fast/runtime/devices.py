"""Selection of a rank's device, dtype and kernels, with functions that measure the hardware and limit memory use."""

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
_MARGIN_BYTES = 2**30  # This covers what no allocator counts, such as lazily loaded kernels and cuBLAS workspaces.
_MATMUL_SIDE = {"cuda": 8192, "cpu": 1536}
_PACKAGES = ("torch", "triton", "transformers", "vllm", "flash-attn", "flash-attn-4", "liger-kernel", "trl", "verl")


@dataclass(frozen=True)
class Compute:
    """The device, dtype and kernel implementations that a rank uses, with every `auto` setting resolved."""

    device: torch.device
    dtype: torch.dtype
    kernels: Literal["torch", "triton"]
    attention: AttentionKind
    layers: Literal["liger", "stock"]

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        implementations = f"{self.kernels} kernels, {self.attention} attention, {self.layers} layers"
        return f"device {self.device.type}, {dtype} compute, {implementations}"


def choose_compute(run: RunConfig, local_rank: int = 0) -> Compute:
    """Resolve the run's `auto` settings for this machine. Raise `InputError` for a setting that it cannot support."""
    if run.device != "cpu" and not torch.cuda.is_available():
        _check_for_unusable_gpu()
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
    """Return the attention kernel that `run.attention` names, or the fastest one that is installed."""
    if device.type != "cuda" or not bf16:
        if run.attention not in ("auto", "sdpa"):
            raise InputError(f"run.attention = {run.attention!r} needs a GPU and bfloat16: use 'auto'")
        return "sdpa"
    if run.attention in ("varlen", "sdpa"):
        return run.attention
    # Versions 2 and 4 both install as `flash_attn`. Version 4 has no backward pass on GPUs older than Hopper.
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


def _check_for_unusable_gpu() -> None:
    """Raise `InputError` if the machine has a visible NVIDIA GPU. Call this only when torch cannot use CUDA.

    A run that was meant for that GPU would otherwise run very slowly on the CPU.
    """
    if not any(_DEVICE_FILES.glob("nvidia[0-9]*")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    cause = "this build of torch has no CUDA: install a CUDA build"
    cuda = torch.version.cuda
    if cuda:
        needed = {"12": "525", "13": "580"}.get(cuda.split(".")[0], f"one for CUDA {cuda}")
        cause = f"torch is built for CUDA {cuda}, which needs NVIDIA driver {needed} or later: check `nvidia-smi`"
    raise InputError(f"this machine has an NVIDIA GPU that torch cannot use; {cause}, or set run.device=cpu")


def describe_machine(device: torch.device) -> dict[str, str]:
    """Return the names of the GPU and CPU and the installed package versions, to be stored with a measurement."""
    cpu_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    machine = {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
    machine |= {"cpu": f"{cpu_names[0]} x {len(os.sched_getaffinity(0))}", "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    return machine


def host_memory_bytes(cgroup_file: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Return how many bytes of host memory this process may use.

    That is the machine's RAM, or the lowest limit of the process's cgroup and its ancestors, since Slurm nests cgroups.
    """
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = cgroup_file.read_text() if cgroup_file.exists() else ""
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):  # These are cgroup v2 and v1.
        group = Path(*re.findall(rf"^\d+:{controller}:/(.*)", groups, re.MULTILINE)[:1])
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # The file may be absent, or hold "max".
                limits.append(int((root / controller / folder / name).read_text()))
    return min(limits)


def measure_matmul_flops(compute: Compute, repeats: int = 10) -> float:
    """Measure the device's peak FLOPs per second, from the fastest of `repeats` square matmuls."""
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
    """Disable the cuDNN backend of SDPA.

    SDPA prefers it on Hopper, but cuDNN builds a plan for every new shape, and the trainer's shapes never repeat.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def allocator_settings() -> str:
    """Return the environment's settings for torch's CUDA allocator, or an empty string."""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def avoid_fragmentation() -> None:
    """Turn on the allocator's expandable segments, unless the user has configured the allocator.

    Every micro-batch has a different shape, so segments of a fixed size would become fragmented.
    """
    if not allocator_settings():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings(allocator_settings())


def mps_is_running() -> bool:
    """Return whether the CUDA MPS daemon is running. The trainer never starts it.

    Without MPS, the kernels of two processes on one GPU take turns instead of running concurrently.
    """
    return Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()


def trainer_memory_cap(free: float, reserved: float, withheld: float, engines: float) -> float:
    """Return how many bytes of GPU memory the trainer's allocator may hold.

    `free` is the GPU's free memory while the engines sleep, and `reserved` is what the allocator already holds.
    `withheld` is what the user's config keeps from the run, and `engines` is what the engines take when they wake up.
    """
    return free + reserved - withheld - engines - _MARGIN_BYTES


@contextmanager
def limit_trainer_memory(device: torch.device, planned: float, engines: float) -> Iterator[None]:
    """Limit the GPU memory of torch's allocator inside the block, to leave room for the inference engines.

    torch frees its cache only when one of its own allocations fails, so without a limit it would starve the engines.
    Enter the block while the engines sleep, and after NCCL has allocated its buffers. `planned` is the device's memory
    as the planner assumed it, and `engines` is the memory of the engines that are awake during an update, in bytes.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = trainer_memory_cap(free, torch.cuda.memory_reserved(device), max(0, total - planned), engines)
        torch.cuda.set_per_process_memory_fraction(max(0.0, cap / total), device)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0, device)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device. On a GPU the copy goes through pinned memory, and does not block the host."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
