"""Moves tensors' bytes to pinned host memory and back, in place: whatever refers to them stays valid."""

import mmap
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from tango_fast.runtime.devices import synchronize


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._stream = self._api.Stream()
        self._hosts: dict[str, Tensor] = {}  # kept, since pinning is slow
        self._away: dict[str, Tensor] = {}

    def offload(self, changing: Mapping[str, Tensor], constant: Mapping[str, Tensor]) -> None:
        """Free the tensors' storage, which no two may share. The constant ones are copied only the first time."""
        self.wait()
        here = {name: tensor for name, tensor in {**changing, **constant}.items() if tensor.untyped_storage().nbytes()}
        for name, tensor in here.items():
            if new := name not in self._hosts:
                self._hosts[name] = self._host_buffer(tensor.untyped_storage().nbytes())
            if new or name in changing:
                self._hosts[name].copy_(_bytes(tensor), non_blocking=True)
        synchronize(self._device)
        for tensor in here.values():
            tensor.untyped_storage().resize_(0)
        self._away |= here

    def fetch(self) -> None:
        """Allocate at once, and copy back in the background. `wait` must come before any use."""
        for name, tensor in self._away.items():
            tensor.untyped_storage().resize_(len(self._hosts[name]))
        self._stream.wait_stream(self._api.current_stream())  # the memory's last user may still be running
        with self._api.stream(self._stream):
            for name, tensor in self._away.items():
                _bytes(tensor).copy_(self._hosts[name], non_blocking=True)
        self._away = {}

    def wait(self) -> None:
        self._api.current_stream().wait_stream(self._stream)

    def read(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor's values, wherever they are now."""
        if name in self._away:
            return (
                self._hosts[name].view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
            )
        self.wait()
        return tensor.detach()

    def _host_buffer(self, size: int) -> Tensor:
        """Pinned by hand, because torch's pinned allocator rounds every size up to a power of two."""
        buffer = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self._device.type == "cuda":
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(int(runtime.cudaHostRegister(buffer.data_ptr(), size, 0)))
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        return buffer


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
