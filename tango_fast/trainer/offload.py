"""Offloads tensors to pinned host memory and back. Storages are resized in place, so references stay valid."""

import math
import mmap
import socket
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tango_fast.errors import warn
from tango_fast.runtime.devices import synchronize


class Offloader:
    """Moves one policy's tensors, by name, between the device and host buffers that it reuses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream()
        # Both kinds of buffer are kept, since pinning is slow, and fresh memory is six times as slow to fill.
        self._buffers: dict[str, Tensor] = {}
        self._snapshot: dict[str, Tensor] = {}
        self._offloaded: dict[str, Tensor] = {}
        self._may_pin = device.type == "cuda"

    def offload(self, changing: Mapping[str, Tensor], constant: Mapping[str, Tensor]) -> None:
        """Copy the tensors to the host, and free their device storage, which no two of them may share.

        The constant ones are copied only the first time.
        """
        self.wait()
        resident = {name: t for name, t in {**changing, **constant}.items() if t.untyped_storage().nbytes()}
        for name, tensor in resident.items():
            is_new = name not in self._buffers
            if is_new:
                self._buffers[name] = self._allocate_buffer(tensor.untyped_storage().nbytes())
            if is_new or name in changing:
                self._buffers[name].copy_(_storage_as_uint8(tensor), non_blocking=True)
        synchronize(self._device)
        for tensor in resident.values():
            tensor.untyped_storage().resize_(0)
        self._offloaded |= resident

    def fetch(self) -> None:
        """Allocate the offloaded tensors now, and copy them back in the background. Call `wait` before using them."""
        for name, tensor in self._offloaded.items():
            tensor.untyped_storage().resize_(len(self._buffers[name]))
        self._stream.wait_stream(self._api.current_stream())  # The memory's last user may still be running.
        with self._api.stream(self._stream):
            for name, tensor in self._offloaded.items():
                _storage_as_uint8(tensor).copy_(self._buffers[name], non_blocking=True)
        self._offloaded = {}

    def wait(self) -> None:
        """Make the current stream wait for the copies that `fetch` has started."""
        self._api.current_stream().wait_stream(self._stream)

    def read(self, name: str, tensor: Tensor) -> Tensor:
        """Return the tensor's values without a copy: from its host buffer if it is offloaded, or else in place."""
        if name in self._offloaded:
            storage = self._buffers[name].view(tensor.dtype)
            return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self.wait()
        return tensor.detach()

    def snapshot(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return host copies of the tensors, whether they are offloaded or not. The next call overwrites the copies."""
        for name, tensor in tensors.items():
            if name not in self._snapshot:
                buffer = self._allocate_buffer(tensor.nbytes) if tensor.nbytes else torch.empty(0, dtype=torch.uint8)
                self._snapshot[name] = buffer.view(tensor.dtype).view(tensor.shape)
            self._snapshot[name].copy_(self.read(name, tensor), non_blocking=True)
        synchronize(self._device)
        return self._snapshot

    def _allocate_buffer(self, size: int) -> Tensor:
        """Return a host buffer of `size` bytes, which is pinned if the machine allows it.

        It is pinned by hand, because torch's pinned allocator rounds every size up to a power of two.
        """
        buffer = _map_pages(size)
        self._may_pin = self._may_pin and _pin(buffer, self._device)
        if self._may_pin:
            runtime = torch.cuda.cudart()
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        return buffer


def can_pin(size: int, device: torch.device) -> bool:
    """Return whether this many more bytes of host memory can be pinned, by trying it."""
    if device.type != "cuda":
        return False
    buffer = _map_pages(size)
    pinned = _pin(buffer, device)
    if pinned:
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
    return pinned


def _map_pages(size: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


def _pin(buffer: Tensor, device: torch.device) -> bool:
    """Pin the buffer, or warn and return False. Copies to pageable memory are slower, but just as correct."""

    def register() -> int:
        torch.cuda.set_device(device)
        return int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0))

    # CUDA keeps a refusal as the calling thread's last error, which torch would raise at its next kernel launch.
    with ThreadPoolExecutor(1) as thread:
        code = thread.submit(register).result()
    if code:
        warn(
            "%s refused to pin more host memory (CUDA error %d), so offloading and checkpoints use pageable memory, "
            "which is slower; check `ulimit -l` and the container's limits",
            socket.gethostname(),
            code,
        )
    return not code


def accumulate_on_device(unit: Any, ranks: int) -> None:
    """Make an FSDP2 unit whose gradients live on the host accumulate them on the device.

    FSDP2 would block the host to fetch each new gradient, and add it there. Instead, the sum so far is uploaded and
    added to the new gradient. FSDP2 then finds no earlier gradient, and copies the total to the host in the background.
    """
    group = unit._get_fsdp_state()._fsdp_param_group

    def add_earlier(reduced: Tensor) -> None:
        # The reduced gradients lie end to end in FSDP2's order, each padded to the longest shard.
        weights = [param.sharded_param for param in group.fsdp_params if param.sharded_param.grad is not None]
        sizes = [math.ceil(len(weight) / ranks) * math.prod(weight.shape[1:]) for weight in weights]
        for weight, new in zip(weights, reduced.split(sizes) if weights else (), strict=True):
            earlier = weight.grad._local_tensor.flatten()
            new[: len(earlier)] += earlier.to(reduced.device, non_blocking=True)
            weight.grad = None

    def install_hook(*_: object) -> None:
        # It runs on the stream that allocates the reduced gradients, which would otherwise reuse their memory too soon.
        unit.set_all_reduce_hook(add_earlier, stream=group.comm_ctx.reduce_scatter_stream)

    unit.register_forward_hook(install_hook)  # FSDP2 makes its streams in the first forward pass.


def _storage_as_uint8(tensor: Tensor) -> Tensor:
    """Return a flat view of the bytes of the tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
