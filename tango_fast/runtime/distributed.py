"""One process a device: starting the ranks, and how they agree."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tango_fast.config import RunConfig
from tango_fast.errors import InputError, RunError
from tango_fast.runtime.calls import Call, call_all, tell_parent
from tango_fast.runtime.devices import Compute, avoid_cudnn_attention, avoid_fragmentation, choose_compute, synchronize
from tango_fast.runtime.files import node_folder
from tango_fast.runtime.processes import under_torchrun

T = TypeVar("T")

# What gloo says when a peer is gone or silent.
_LOST = re.compile("Timed out waiting|Connection (closed|reset) by peer|Broken pipe")
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_CONNECTING_VALUES = 2**24
_PROBE_BYTES = {"cuda": 2**28, "cpu": 2**24}
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    cores: int  # this rank's share of the machine
    compute: Compute
    mesh: DeviceMesh  # the ranks over which a model is sharded
    host_group: dist.ProcessGroup
    replicas: dist.ProcessGroup | None = None  # under hybrid sharding, the ranks that hold this one's shard
    tell: Callable[[object], None] = field(default=lambda value: None, compare=False)  # the listener given to `launch`
    patience: timedelta = timedelta(minutes=10)  # for a collective

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, over the CPU. Only the main thread may call this."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Of a few numbers over all ranks; the result is on the CPU."""
        return torch.tensor(self.gather(values.tolist()), dtype=torch.float64).sum(0)

    def network_gbit(self) -> float:
        """Into one node, on the slowest rank. An all-gather's ring takes nearly all its bytes through every node."""
        device = self.compute.device
        shard = torch.zeros(_PROBE_BYTES[device.type] // self.size, dtype=torch.uint8, device=device)
        whole = shard.repeat(self.size)
        seconds = []
        for _ in range(4):  # the first also connects
            self.gather(None)
            began = time.perf_counter()
            _all_gather(whole, shard)
            synchronize(device)
            seconds.append(time.perf_counter() - began)
        gbit = 8e-9 * (len(whole) - len(shard)) / max(self.gather(min(seconds)))
        return float(f"{gbit:.2g}")

    def sharded_over(self, ranks: int) -> "World":
        """Each run of this many ranks then holds a whole model. A collective."""
        world = self
        if ranks != self.size:
            shape = (self.size // ranks, ranks)
            mesh = init_device_mesh(self.mesh.device_type, shape, mesh_dim_names=("copy", "shard"))
            for group in mesh.get_all_groups():
                _set_timeout(self.patience, group)
            world = replace(self, mesh=mesh["shard"], replicas=mesh.get_group("copy"))
        if self.compute.device.type == "cuda":
            world._connect()
        return world

    def _connect(self) -> None:
        """NCCL allocates at the first use of each algorithm, outside torch's allocator and after any cap on it."""
        ranks = self.mesh.size()
        for values in (1, _CONNECTING_VALUES // ranks):  # the algorithm depends on the size
            whole = torch.zeros(values * ranks, device=self.compute.device)
            shard = whole.new_zeros(values)
            _all_gather(whole, shard, group=self.mesh.get_group())
            _reduce_scatter(shard, whole, group=self.mesh.get_group())
            if self.replicas:
                dist.all_reduce(whole, group=self.replicas)
        synchronize(self.compute.device)


def _set_timeout(patience: timedelta, group: dist.ProcessGroup | None = None) -> None:
    (getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout)(patience, group)  # public from 2.14


def has_first_rank() -> bool:
    """Whether this process is rank 0, or will start it."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def threads_each(run: RunConfig, processes: int) -> int:
    return run.threads or max(1, len(os.sched_getaffinity(0)) // processes)


def process_count(run: RunConfig) -> int:
    """The ranks on this machine."""
    gpus = torch.cuda.device_count() if choose_compute(run).device.type == "cuda" else 0
    if under_torchrun():
        count = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    else:
        count = run.processes or gpus or 1
    if 0 < gpus < count:
        raise InputError(f"{count} processes on {gpus} GPUs: lower run.processes, or torchrun's --nproc-per-node")
    return count


def rank_count(run: RunConfig) -> int:
    """The ranks on all machines."""
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else process_count(run)


def launch(
    run: RunConfig, function: Callable[..., T], *args: object, listener: Callable[[Any], None] | None = None
) -> T:
    """Call `function(world, *args)` on every rank, and return the first local rank's result."""
    count = process_count(run)
    listener = listener or (lambda value: None)
    if under_torchrun():
        rank = int(os.environ["RANK"])
        size = int(os.environ["WORLD_SIZE"])
        local = int(os.environ["LOCAL_RANK"])
        with _joined(run, "env://", rank, size, local, count) as world:
            return function(replace(world, tell=listener), *args)
    if count == 1:
        with alone(run) as world:
            return function(replace(world, tell=listener), *args)
    with tempfile.TemporaryDirectory() as folder:  # meeting through a file opens no port
        calls = []
        for rank in range(count):
            joining = partial(_joined, run, f"file://{folder}/store", rank, count, rank, count)
            calls.append(Call(f"rank {rank}", partial(_as_rank, joining, function, args), _LOOPBACK | os.environ))
        return call_all(calls, listener=listener)[0]


def _as_rank(
    joining: Callable[[], AbstractContextManager[World]], function: Callable[..., T], args: Sequence[object]
) -> T:
    with joining() as world:
        return function(replace(world, tell=tell_parent), *args)


@contextmanager
def alone(run: RunConfig) -> Iterator[World]:
    """A world of this process only."""
    for name, value in _LOOPBACK.items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as folder, _joined(run, f"file://{folder}/store", 0, 1, 0, 1) as world:
        yield world


@contextmanager
def one_rank_of(run: RunConfig, ranks: int) -> Iterator[World]:
    """For timing: real shards, memory and work, but collectives are local copies, so communication costs nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    compute = _take_device(run, 0)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    if not hasattr(dist, "reduce_scatter_single"):  # before torch 2.13 the fake one writes nothing
        vars(dist)["reduce_scatter_tensor"] = lambda output, input, **_: output.copy_(input[: len(output)])
    try:
        mesh = init_device_mesh(compute.device.type, (ranks,))
        yield World(0, 1, threads_each(run, 1), compute, mesh, mesh.get_group())
    finally:
        dist.destroy_process_group()


def _take_device(run: RunConfig, local_rank: int) -> Compute:
    compute = choose_compute(run, local_rank)
    if compute.device.type == "cuda":
        os.environ.setdefault("TRITON_CACHE_DIR", str(node_folder() / f"triton-{local_rank}"))
        torch.cuda.set_device(compute.device)
        avoid_cudnn_attention()
        avoid_fragmentation()
    return compute


@contextmanager
def _joined(run: RunConfig, address: str, rank: int, size: int, local_rank: int, local_size: int) -> Iterator[World]:
    compute = _take_device(run, local_rank)
    gpu = compute.device.type == "cuda"
    cores = threads_each(run, local_size)
    threads = torch.get_num_threads()
    torch.set_num_threads(cores)
    dist.init_process_group("nccl" if gpu else "gloo", address, timedelta(minutes=30), world_size=size, rank=rank)
    try:
        # Ranks meet after every micro-batch. This is longer than an engine is given, so that its cause comes first.
        patience = timedelta(seconds=2 * run.timeout)
        host_group = dist.new_group(backend="gloo", timeout=patience)
        _set_timeout(patience)
        mesh = init_device_mesh(compute.device.type, (size,))
        yield World(rank, size, cores, compute, mesh, host_group, patience=patience)
    except BaseException as error:
        lost = _LOST.search(str(error)) if isinstance(error, RuntimeError) else None
        if lost:
            cause = (
                f"hung for {patience.seconds} s (if it is only slow, raise run.timeout)"
                if "Timed" in lost[0]
                else "died"
            )
            raise RunError(f"rank {rank} was waiting for a rank that {cause}") from None
        if size == 1:  # with peers, a clean shutdown could wait for a collective that never ends
            dist.destroy_process_group()
        raise
    else:
        dist.destroy_process_group()
    finally:
        torch.set_num_threads(threads)
