"""The one buffer through which a rank's weights reach its engines: CUDA IPC, or shared memory."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from tango_fast.model.info import ModelInfo
from tango_fast.runtime.devices import allocator_settings, synchronize

_TARGET_VALUES = 1 << 26  # large enough that the round trips to the child do not count
_ALIGNMENT = 64
_DEVICE_ARGUMENT = 6  # of rebuild_cuda_tensor


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    start: int

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.start + math.prod(self.shape)].view(self.shape)


@dataclass(frozen=True)
class BucketHandle:
    dtype: torch.dtype
    descriptor: int | None = None
    ipc: tuple[Any, ...] = ()

    def open(self) -> Tensor:
        if self.descriptor is not None:
            return torch.frombuffer(mmap.mmap(self.descriptor, 0), dtype=self.dtype)
        arguments = list(self.ipc)
        arguments[_DEVICE_ARGUMENT] = 0  # the child sees only its rank's GPU
        return rebuild_cuda_tensor(*arguments)


class Bucket:
    def __init__(self, shapes: Sequence[ModelInfo], dtype: torch.dtype, device: torch.device) -> None:
        """Allocate a buffer that can hold the largest weight of these models.

        On a CPU `device` it is shared host memory, which an engine on a GPU can read too.
        """
        sizes = [_padded(math.prod(size)) for shape in shapes for size in shape.parameters.values()]
        length = max(*sizes, min(sum(sizes), _TARGET_VALUES))
        self._descriptor: int | None = None
        if device.type == "cuda":
            self._buffer = _exportable(length, dtype, device)
        else:  # not a file in /dev/shm, which containers often cap at 64 MB
            with tempfile.TemporaryFile() as nameless:
                self._descriptor = os.dup(nameless.fileno())
            os.ftruncate(self._descriptor, length * dtype.itemsize)
            self._buffer = BucketHandle(dtype, self._descriptor).open()

    def handle(self) -> BucketHandle:
        """For one child, which must inherit the descriptor if there is one."""
        if self._descriptor is None:
            return BucketHandle(self._buffer.dtype, ipc=reduce_tensor(self._buffer)[1])
        return BucketHandle(self._buffer.dtype, self._descriptor)

    def fill(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[list[Slot]]:
        """Yields each time the buffer is full. The child must have read it before the next is asked for."""
        slots: list[Slot] = []
        used = 0
        for name, tensor in weights:
            if used + tensor.numel() > len(self._buffer):
                synchronize(self._buffer.device)
                yield slots
                slots = []
                used = 0
            slots.append(Slot(name, tuple(tensor.shape), used))
            slots[-1].view(self._buffer).copy_(tensor)
            used += _padded(tensor.numel())
        synchronize(self._buffer.device)
        yield slots

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _padded(values: int) -> int:
    return math.ceil(values / _ALIGNMENT) * _ALIGNMENT


def _exportable(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory in an expandable segment has no classic IPC handle, so those are turned off for a moment."""
    settings = allocator_settings()
    if "expandable_segments:True" not in settings.replace(" ", ""):
        return torch.empty(length, dtype=dtype, device=device)
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(length, dtype=dtype, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
