"""The buffer through which a rank's weights reach its engines, by CUDA IPC or shared memory."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from tango_fast.model.info import ModelInfo
from tango_fast.runtime.devices import allocator_settings, synchronize

_TARGET_VALUES = 1 << 26  # A buffer of this many elements makes the round trips to the engine negligible.
_ALIGNMENT = 64
_DEVICE_ARGUMENT = 6  # This is the position of the device among `rebuild_cuda_tensor`'s arguments.
_COUNTER_ARGUMENTS = slice(11, 13)  # These two locate the counter by which torch tracks a reader of the memory.


class Slot(NamedTuple):
    """The place of one weight in the buffer."""

    name: str
    shape: tuple[int, ...]
    start: int

    def view(self, buffer: Tensor) -> Tensor:
        return buffer[self.start : self.start + math.prod(self.shape)].view(self.shape)


@dataclass(frozen=True)
class BucketHandle:
    """A picklable reference to a `Bucket`, which any number of processes on its node may open while the bucket lives.

    It holds either a path to host memory, or the arguments for CUDA IPC.
    """

    dtype: torch.dtype
    path: str = ""
    ipc: tuple[Any, ...] = ()

    def open(self) -> Tensor:
        """Map the buffer into this process. If it is on a GPU, that must be the current device."""
        if self.path:
            with open(self.path, "r+b") as file:
                return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=self.dtype)
        arguments = list(self.ipc)
        arguments[_DEVICE_ARGUMENT] = torch.cuda.current_device()  # An engine numbers its GPUs from 0.
        return rebuild_cuda_tensor(*arguments)


_open_once = cache(BucketHandle.open)


def read_slots(handles: Sequence[BucketHandle], slots: Sequence[Slot], device_index: int) -> list[tuple[str, Tensor]]:
    """Return the weights in these slots of one device's bucket. With the first two bound, this is a `WeightReader`."""
    buffer = _open_once(handles[device_index])
    return [(slot.name, slot.view(buffer)) for slot in slots]


class Bucket:
    """A reusable buffer that a rank fills with weights, and that its engine processes read."""

    def __init__(self, model_infos: Sequence[ModelInfo], dtype: torch.dtype, device: torch.device) -> None:
        """Allocate a buffer that can hold the largest weight of these models.

        On a CPU `device` it is shared host memory, which an engine on a GPU can read too.
        """
        sizes = [_align(math.prod(shape)) for info in model_infos for shape in info.parameters.values()]
        length = max(*sizes, min(sum(sizes), _TARGET_VALUES))
        self._descriptor: int | None = None
        if device.type == "cuda":
            self._buffer = _allocate_for_ipc(length, dtype, device)
        else:  # This avoids /dev/shm, which containers often cap at 64 MB.
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
            os.ftruncate(self._descriptor, length * dtype.itemsize)
            self._path = f"/proc/{os.getpid()}/fd/{self._descriptor}"  # The file has no other name.
            self._buffer = BucketHandle(dtype, self._path).open()

    @cached_property
    def handle(self) -> BucketHandle:
        """Return the handle by which engines read this buffer. The bucket must outlive them.

        torch would keep GPU memory until exactly one reader has released it, but there may be several, and they end by
        being killed. So torch's counter is released here, and the readers are not told where it is.
        """
        if self._descriptor is not None:
            return BucketHandle(self._buffer.dtype, self._path)
        arguments = list(reduce_tensor(self._buffer)[1])
        torch.UntypedStorage._release_ipc_counter_cuda(*arguments[_COUNTER_ARGUMENTS])
        arguments[_COUNTER_ARGUMENTS] = b"", 0
        return BucketHandle(self._buffer.dtype, ipc=tuple(arguments))

    def fill(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[list[Slot]]:
        """Copy the weights into the buffer, and yield their slots each time it is full, and at the end.

        The engine must have read the buffer before the iterator is advanced.
        """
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
            used += _align(tensor.numel())
        synchronize(self._buffer.device)
        yield slots

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _align(values: int) -> int:
    return math.ceil(values / _ALIGNMENT) * _ALIGNMENT


def _allocate_for_ipc(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a GPU tensor that can be shared by CUDA IPC.

    Memory in an expandable segment has no classic IPC handle, so those segments are turned off for this allocation.
    """
    settings = allocator_settings()
    if "expandable_segments:True" not in settings.replace(" ", ""):
        return torch.empty(length, dtype=dtype, device=device)
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return torch.empty(length, dtype=dtype, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
