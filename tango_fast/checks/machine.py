"""Checks of what a GPU machine must offer besides the GPU: a C compiler, and sharing the device between processes."""

import os
import shutil
import socket
import subprocess
import sysconfig
from collections.abc import Sequence
from functools import partial

import torch

from tango_fast.config.schema import RunConfig
from tango_fast.engines.client import child_environment
from tango_fast.engines.spec import EngineKind
from tango_fast.engines.weight_sync import Bucket, BucketHandle
from tango_fast.errors import InputError, first_line, warn
from tango_fast.model.info import ModelInfo
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.devices import Compute
from tango_fast.runtime.processes import START_TIMEOUTS

_PROBE_VALUE = 3.0


def require_compiler(compute: Compute, engine: EngineKind) -> None:
    """Refuse a GPU machine on which Triton cannot build its launcher. Our kernels, Liger and vLLM all need that."""
    uses_triton = compute.kernels == "triton" or compute.layers == "liger" or engine == "vllm"
    if compute.device.type != "cuda" or not uses_triton:
        return
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # Triton chooses in this order.
    if not compiler or not shutil.which(compiler):
        cause = f"CC = {compiler!r} is not a program" if compiler else "neither gcc nor clang is installed"
    else:
        command = [compiler, "-fsyntax-only", "-xc", f"-I{sysconfig.get_path('include')}", "-"]
        compiled = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, check=False)
        if not compiled.returncode:
            return
        errors = [line for line in compiled.stderr.splitlines() if "error" in line]
        cause = f"{compiler} cannot compile Python.h" + "".join(f" ({line})" for line in errors[:1])
    python = f"python{sysconfig.get_python_version()}"
    raise InputError(
        f"Triton needs a C compiler and Python's headers, but on {socket.gethostname()} {cause}: run "
        f"`apt install gcc libc6-dev {python}-dev`, or `dnf install gcc {python}-devel`"
    )


def shareable_bucket(infos: Sequence[ModelInfo], compute: Compute, timeout: float = RunConfig.timeout) -> Bucket:
    """Return a weight buffer that an engine's process can read: on the GPU if CUDA IPC works, and else on the host."""
    bucket = Bucket(infos, compute.dtype, compute.device)
    failure = _probe_ipc(bucket, compute, timeout) if compute.device.type == "cuda" else ""
    if not failure:
        return bucket
    warn("CUDA IPC fails on %s (%s), so weights reach the engines through host memory", socket.gethostname(), failure)
    return Bucket(infos, compute.dtype, torch.device("cpu"))


def _probe_ipc(bucket: Bucket, compute: Compute, timeout: float) -> str:
    """Have a second process read a value from the bucket, as an engine will. Return what went wrong, if anything."""
    list(bucket.fill([("probe", torch.full((1,), _PROBE_VALUE, device=compute.device))]))
    handle = None
    failure = ""
    try:
        handle = bucket.handle
    except RuntimeError as error:
        failure = first_line(error)
    env = child_environment(compute.device)
    call = Call("the check of CUDA IPC", partial(_read_probe, handle), env, timeout=START_TIMEOUTS * timeout)
    return call_in_subprocesses([call])[0] or failure


def _read_probe(handle: BucketHandle | None) -> str:
    """Read the probe value in a second process. Return what went wrong, or "" if nothing did or there is no handle."""
    try:
        torch.zeros(1, device="cuda:0")
    except RuntimeError as error:
        raise InputError(
            f"a second process cannot use the GPU on {socket.gethostname()} ({first_line(error)}), and each engine is "
            "one: if `nvidia-smi` shows an exclusive compute mode, have it set with `nvidia-smi -c DEFAULT`"
        ) from None
    try:
        return "" if not handle or handle.open()[0].item() == _PROBE_VALUE else "another process reads other values"
    except RuntimeError as error:
        return first_line(error)
