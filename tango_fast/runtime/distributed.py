"""One process a device: starting the ranks, and how they agree."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from tango_fast.config.schema import RunConfig
from tango_fast.errors import InputError
from tango_fast.runtime.calls import Call, call_all, tell_parent
from tango_fast.runtime.cluster import Membership, cluster_job, local_job
from tango_fast.runtime.devices import Compute, avoid_cudnn_attention, avoid_fragmentation, choose_compute, synchronize
from tango_fast.runtime.files import node_folder
from tango_fast.runtime.processes import under_torchrun
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.trace import Stopwatch

T = TypeVar("T")

# The watchdogs limit every wait. A backend's own limit would blame the rank that waits, and end slow but sound work.
NO_TIMEOUT = timedelta(days=7)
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
    local_rank: int = 0
    waiting: Stopwatch = field(default_factory=Stopwatch, compare=False)  # The time that this rank waits for others.

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, over the CPU. Only the main thread may call this."""
        note_progress()
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.waiting.running():
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Of a few numbers over all ranks; the result is on the CPU."""
        return torch.tensor(self.gather(values.tolist()), dtype=torch.float64).sum(0)

    def network_gbit(self) -> float:
        """Measure the rate into one node. An all-gather's ring takes nearly all of its bytes through every node."""
        return self._all_gather_gbit(None)

    def node_link_gbit(self) -> float:
        """Measure the rate between the devices of one node, which is NVLink's or PCIe's."""
        first_ranks = self.gather(self.rank - self.local_rank)
        nodes = [[rank for rank, own in enumerate(first_ranks) if own == first] for first in sorted(set(first_ranks))]
        if len(nodes) == 1:
            return self._all_gather_gbit(None)
        group, _ = dist.new_subgroups_by_enumeration(nodes, NO_TIMEOUT)
        gbit = self._all_gather_gbit(group)
        dist.destroy_process_group(group)  # This frees NCCL's buffers.
        return gbit

    def _all_gather_gbit(self, group: dist.ProcessGroup | None) -> float:
        """Return the rate at which the slowest rank receives, rounded to two digits."""
        device = self.compute.device
        ranks = dist.get_world_size(group)
        shard = torch.zeros(_PROBE_BYTES[device.type] // ranks, dtype=torch.uint8, device=device)
        whole = shard.repeat(ranks)
        seconds = []
        for _ in range(4):  # The first also connects.
            self.gather(None)
            began = time.perf_counter()
            _all_gather(whole, shard, group=group)
            synchronize(device)
            seconds.append(time.perf_counter() - began)
        gbit = 8e-9 * (len(whole) - len(shard)) / min(seconds)
        return float(f"{min(rate for rate in self.gather(gbit) if rate):.2g}")  # A rank that is alone receives nothing.

    def sharded_over(self, ranks: int) -> "World":
        """Each run of this many ranks then holds a whole model. A collective."""
        world = self
        if ranks != self.size:
            shape = (self.size // ranks, ranks)
            mesh = init_device_mesh(self.mesh.device_type, shape, mesh_dim_names=("copy", "shard"))
            for group in mesh.get_all_groups():
                _remove_timeout(group)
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


def _remove_timeout(group: dist.ProcessGroup) -> None:
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # It is public from 2.14.
    set_timeout(NO_TIMEOUT, group)


def has_first_rank() -> bool:
    """Whether this process is rank 0, or will start it."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def threads_per_process(run: RunConfig, processes: int) -> int:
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
    with cluster_job(run) as membership:
        if membership:
            return _as_rank(run, membership, int(os.environ["LOCAL_RANK"]), count, listener, function, args)
    if count == 1:
        with single_process_world(run) as world:
            return function(replace(world, tell=listener), *args)
    with tempfile.TemporaryDirectory() as folder:
        calls = []
        for rank in range(count):
            as_rank = partial(_as_local_rank, run, f"{folder}/store", rank, count, function, args)
            calls.append(Call(f"rank {rank}", as_rank, _LOOPBACK | os.environ))
        return call_all(calls, listener=listener)[0]


def _as_local_rank(
    run: RunConfig, store_file: str, rank: int, size: int, function: Callable[..., T], args: Sequence[object]
) -> T:
    with local_job(run, store_file, rank, size) as membership:
        return _as_rank(run, membership, rank, size, tell_parent, function, args)


def _as_rank(
    run: RunConfig,
    membership: Membership,
    local_rank: int,
    local_size: int,
    tell: Callable[[object], None],
    function: Callable[..., T],
    args: Sequence[object],
) -> T:
    membership.barrier("ready")  # A rank that refuses its input never comes, and the others then get its reason.
    spec = membership.spec
    with _joined(run, membership.store, spec.rank, len(spec.hosts), local_rank, local_size) as world:
        return function(replace(world, tell=tell), *args)


@contextmanager
def single_process_world(run: RunConfig) -> Iterator[World]:
    """A world of this process only."""
    for name, value in _LOOPBACK.items():
        os.environ.setdefault(name, value)
    with _joined(run, dist.HashStore(), 0, 1, 0, 1) as world:
        yield world


@contextmanager
def simulated_rank_world(run: RunConfig, ranks: int) -> Iterator[World]:
    """For timing: real shards, memory and work, but collectives are local copies, so communication costs nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    compute = _take_device(run, 0)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    if not hasattr(dist, "reduce_scatter_single"):  # before torch 2.13 the fake one writes nothing
        vars(dist)["reduce_scatter_tensor"] = lambda output, input, **_: output.copy_(input[: len(output)])
    try:
        mesh = init_device_mesh(compute.device.type, (ranks,))
        yield World(0, 1, threads_per_process(run, 1), compute, mesh, mesh.get_group())
    finally:
        dist.destroy_process_group()


def _take_device(run: RunConfig, local_rank: int) -> Compute:
    compute = choose_compute(run, local_rank)
    if compute.device.type == "cuda":
        os.environ.setdefault("TRITON_CACHE_DIR", str(node_folder() / f"triton-{local_rank}"))
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # Or flash-attn 4 compiles at every start.
        torch.cuda.set_device(compute.device)
        avoid_cudnn_attention()
        avoid_fragmentation()
    return compute


@contextmanager
def _joined(
    run: RunConfig, store: dist.Store, rank: int, size: int, local_rank: int, local_size: int
) -> Iterator[World]:
    compute = _take_device(run, local_rank)
    gpu = compute.device.type == "cuda"
    cores = threads_per_process(run, local_size)
    threads = torch.get_num_threads()
    torch.set_num_threads(cores)
    dist.init_process_group("nccl" if gpu else "gloo", timeout=NO_TIMEOUT, world_size=size, rank=rank, store=store)
    try:
        host_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        mesh = init_device_mesh(compute.device.type, (size,))
        _remove_timeout(mesh.get_group())
        yield World(rank, size, cores, compute, mesh, host_group, local_rank=local_rank)
    except BaseException:
        if size == 1:  # with peers, a clean shutdown could wait for a collective that never ends
            dist.destroy_process_group()
        raise
    else:
        dist.destroy_process_group()
    finally:
        torch.set_num_threads(threads)
