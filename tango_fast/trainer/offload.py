"""Moves tensors' bytes to pinned host memory and back, in place: whatever refers to them stays valid."""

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
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = torch.get_device_module(device)
        self._stream = self._api.Stream()
        self._hosts: dict[str, Tensor] = {}  # kept, since pinning is slow
        self._snapshot: dict[str, Tensor] = {}  # likewise; and fresh memory is six times as slow to fill
        self._away: dict[str, Tensor] = {}
        self._may_pin = device.type == "cuda"

    def offload(self, changing: Mapping[str, Tensor], constant: Mapping[str, Tensor]) -> None:
        """Free the tensors' storage, which no two may share. The constant ones are copied only the first time."""
        self.wait()
        here = {name: tensor for name, tensor in {**changing, **constant}.items() if tensor.untyped_storage().nbytes()}
        for name, tensor in here.items():
            new = name not in self._hosts
            if new:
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

    def snapshot(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Copies on the host, offloaded or not, which the next call overwrites."""
        for name, tensor in tensors.items():
            if name not in self._snapshot:
                buffer = self._host_buffer(tensor.nbytes) if tensor.nbytes else torch.empty(0, dtype=torch.uint8)
                self._snapshot[name] = buffer.view(tensor.dtype).view(tensor.shape)
            self._snapshot[name].copy_(self.read(name, tensor), non_blocking=True)
        synchronize(self._device)
        return self._snapshot

    def _host_buffer(self, size: int) -> Tensor:
        """Pinned by hand, because torch's pinned allocator rounds every size up to a power of two."""
        buffer = _mapped(size)
        self._may_pin = self._may_pin and _pin(buffer, self._device)
        if self._may_pin:
            runtime = torch.cuda.cudart()
            weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
        return buffer


def can_pin(size: int, device: torch.device) -> bool:
    """Return whether this many more bytes of host memory can be pinned, by trying it."""
    if device.type != "cuda":
        return False
    buffer = _mapped(size)
    pinned = _pin(buffer, device)
    if pinned:
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
    return pinned


def _mapped(size: int) -> Tensor:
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
    """For an FSDP2 unit whose gradients live on the host.

    FSDP2 would stop the host to fetch each new gradient, and add it there. So the earlier sum is sent up and added
    first, and FSDP2, which then finds no gradient, sends the total down in the background.
    """
    group = unit._get_fsdp_state()._fsdp_param_group

    def add_earlier(reduced: Tensor) -> None:
        # The reduced gradients lie end to end in FSDP2's order, each padded to the longest shard.
        weights = [each.sharded_param for each in group.fsdp_params if each.sharded_param.grad is not None]
        sizes = [math.ceil(len(weight) / ranks) * math.prod(weight.shape[1:]) for weight in weights]
        for weight, new in zip(weights, reduced.split(sizes) if weights else (), strict=True):
            earlier = weight.grad._local_tensor.flatten()
            new[: len(earlier)] += earlier.to(reduced.device, non_blocking=True)
            weight.grad = None

    def hook_in(*_: object) -> None:
        """On the stream that allocates the reduced gradients, which would otherwise use their memory again too soon."""
        unit.set_all_reduce_hook(add_earlier, stream=group.comm_ctx.reduce_scatter_stream)

    unit.register_forward_hook(hook_in)  # FSDP2 makes its streams in the first forward pass


def _bytes(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
