"""Launching of one rank for each device, and the `World` through which the ranks communicate."""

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
from tango_fast.runtime import status
from tango_fast.runtime.calls import Call, call_in_subprocesses, send_to_listener
from tango_fast.runtime.cluster import Membership, cluster_job, local_job
from tango_fast.runtime.devices import Compute, avoid_cudnn_attention, avoid_fragmentation, choose_compute, synchronize
from tango_fast.runtime.files import node_folder
from tango_fast.runtime.processes import under_torchrun
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.trace import Stopwatch

T = TypeVar("T")

# The watchdogs limit every wait. A backend's own timeout would blame the rank that waits instead of the one that hangs,
# and would also end work that is slow but healthy.
NO_TIMEOUT = timedelta(days=7)
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_WARM_UP_ELEMENTS = 2**24
_PROBE_BYTES = {"cuda": 2**28, "cpu": 2**24}  # An all-gather of this size measures the bandwidth.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed both functions.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class World:
    """One rank's view of the job: its position, its device, its process groups, and a few collectives."""

    rank: int
    size: int
    cores: int  # This is the rank's share of the machine's CPU cores.
    compute: Compute
    mesh: DeviceMesh  # A model is sharded over these ranks.
    host_group: dist.ProcessGroup  # This group of all ranks carries Python objects over the CPU.
    replicas: dist.ProcessGroup | None = None  # Under hybrid sharding, these ranks hold the same shard as this one.
    # This sends a value to the `listener` that was passed to `launch`.
    notify_listener: Callable[[object], None] = field(default=lambda value: None, compare=False)
    local_rank: int = 0
    # This adds up the time that the rank spends waiting for other ranks.
    wait_timer: Stopwatch = field(default_factory=Stopwatch, compare=False)

    def gather(self, value: T) -> list[T]:
        """All-gather a value over the CPU, and return the values in rank order. Only the main thread may call this."""
        note_progress()
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self.wait_timer.running():
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def sum(self, values: Tensor) -> Tensor:
        """Sum a small tensor elementwise over all ranks, and return the result as float64 on the CPU."""
        return torch.tensor(self.gather(values.tolist()), dtype=torch.float64).sum(0)

    def make_barrier(self, size: int) -> Callable[[], None]:
        """Return a barrier over the CPU for this rank's group of `size` consecutive ranks. All ranks must call this."""
        group, _ = dist.new_subgroups(size, timeout=NO_TIMEOUT, backend="gloo")

        def barrier() -> None:
            note_progress()
            with self.wait_timer.running():
                dist.all_reduce(torch.zeros(1), group=group)

        return barrier

    def network_gbit(self) -> float:
        """Measure the network bandwidth into one node, in Gbit/s. All ranks must call this.

        It times an all-gather over all ranks, whose ring passes nearly all of the bytes through every node.
        """
        return self._all_gather_gbit(None)

    def node_link_gbit(self) -> float:
        """Measure the NVLink or PCIe bandwidth between the devices of a node, in Gbit/s. All ranks must call this."""
        node_ids = self.gather(self.rank - self.local_rank)  # A node is identified by its first rank.
        nodes = [[rank for rank in range(self.size) if node_ids[rank] == node] for node in sorted(set(node_ids))]
        if len(nodes) == 1:
            return self._all_gather_gbit(None)
        group, _ = dist.new_subgroups_by_enumeration(nodes, NO_TIMEOUT)
        gbit = self._all_gather_gbit(group)
        dist.destroy_process_group(group)  # This frees NCCL's buffers.
        return gbit

    def _all_gather_gbit(self, group: dist.ProcessGroup | None) -> float:
        """Time an all-gather, and return the Gbit/s at which the slowest rank receives, to two significant digits."""
        device = self.compute.device
        ranks = dist.get_world_size(group)
        shard = torch.zeros(_PROBE_BYTES[device.type] // ranks, dtype=torch.uint8, device=device)
        gathered = shard.repeat(ranks)
        seconds = []
        for _ in range(4):  # The first round is slow, because it also sets up the connections.
            self.gather(None)
            began = time.perf_counter()
            _all_gather(gathered, shard, group=group)
            synchronize(device)
            seconds.append(time.perf_counter() - began)
        gbit = 8e-9 * (len(gathered) - len(shard)) / min(seconds)
        return float(f"{min(rate for rate in self.gather(gbit) if rate):.2g}")  # A rank that is alone receives nothing.

    def sharded_over(self, ranks: int) -> "World":
        """Return a world in which each group of `ranks` consecutive ranks holds one sharded copy of a model.

        With fewer ranks than the world has, this is hybrid sharding. All ranks must call this.
        """
        world = self
        if ranks != self.size:
            shape = (self.size // ranks, ranks)
            mesh = init_device_mesh(self.mesh.device_type, shape, mesh_dim_names=("copy", "shard"))
            for group in mesh.get_all_groups():
                _remove_timeout(group)
            world = replace(self, mesh=mesh["shard"], replicas=mesh.get_group("copy"))
        if self.compute.device.type == "cuda":
            world._warm_up_nccl()
        return world

    def _warm_up_nccl(self) -> None:
        """Run each collective that training uses, so that NCCL allocates its buffers now.

        NCCL allocates at the first use of each algorithm, outside torch's allocator. That must happen before the
        allocator's limit is computed from the free memory.
        """
        ranks = self.mesh.size()
        for elements in (1, _WARM_UP_ELEMENTS // ranks):  # NCCL chooses its algorithm by the size of the message.
            gathered = torch.zeros(elements * ranks, device=self.compute.device)
            shard = gathered.new_zeros(elements)
            _all_gather(gathered, shard, group=self.mesh.get_group())
            _reduce_scatter(shard, gathered, group=self.mesh.get_group())
            if self.replicas:
                dist.all_reduce(gathered, group=self.replicas)
        synchronize(self.compute.device)


def _remove_timeout(group: dist.ProcessGroup) -> None:
    # `set_timeout` is public from torch 2.14.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(NO_TIMEOUT, group)


def threads_per_process(run: RunConfig, processes: int) -> int:
    """Return `run.threads` if it is set, or else an equal share of the available cores for each of `processes`."""
    return run.threads or max(1, len(os.sched_getaffinity(0)) // processes)


def local_rank_count(run: RunConfig) -> int:
    """Return the number of ranks on this machine. Raise `InputError` if it has GPUs, but fewer than ranks."""
    gpus = torch.cuda.device_count() if choose_compute(run).device.type == "cuda" else 0
    if under_torchrun():
        count = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    else:
        count = run.processes or gpus or 1
    if 0 < gpus < count:
        raise InputError(f"{count} processes on {gpus} GPUs: lower run.processes, or torchrun's --nproc-per-node")
    return count


def rank_count(run: RunConfig) -> int:
    """Return the total number of ranks on all machines."""
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else local_rank_count(run)


def launch(
    run: RunConfig, function: Callable[..., T], *args: object, listener: Callable[[Any], None] | None = None
) -> T:
    """Call `function(world, *args)` on every rank, and return the result.

    Under torchrun this process is one of the ranks, and returns its own result. Otherwise a single rank runs in this
    process, or several run in child processes, and the result is rank 0's. `listener` is called in this process with
    the values that the ranks send through their `World`.
    """
    count = local_rank_count(run)
    listener = listener or (lambda value: None)
    with cluster_job(run) as membership:
        if membership:
            return _run_rank(run, membership, int(os.environ["LOCAL_RANK"]), count, listener, function, args)
    if count == 1:
        with single_process_world(run) as world:
            return function(replace(world, notify_listener=listener), *args)
    with tempfile.TemporaryDirectory() as folder:
        calls = []
        for rank in range(count):
            run_rank = partial(_run_local_rank, run, f"{folder}/store", rank, count, function, args)
            calls.append(Call(f"rank {rank}", run_rank, _LOOPBACK | os.environ, shows_status=rank == 0))
        with status.silenced():
            return call_in_subprocesses(calls, listener=listener)[0]


def _run_local_rank(
    run: RunConfig, store_file: str, rank: int, size: int, function: Callable[..., T], args: Sequence[object]
) -> T:
    """Run one rank in a child process of `launch`."""
    with status.activity(f"running on {size} ranks"), local_job(run, store_file, rank, size) as membership:
        return _run_rank(run, membership, rank, size, send_to_listener, function, args)


def _run_rank(
    run: RunConfig,
    membership: Membership,
    local_rank: int,
    local_size: int,
    listener: Callable[[object], None],
    function: Callable[..., T],
    args: Sequence[object],
) -> T:
    """Create the process groups once all ranks are ready, and return `function(world, *args)`."""
    membership.barrier("ready")  # A rank that rejects its input never arrives, and the others then raise its error.
    spec = membership.spec
    with _init_world(run, membership.store, spec.rank, len(spec.hosts), local_rank, local_size) as world:
        return function(replace(world, notify_listener=listener), *args)


@contextmanager
def single_process_world(run: RunConfig) -> Iterator[World]:
    """Yield a world whose only rank is this process."""
    for name, value in _LOOPBACK.items():
        os.environ.setdefault(name, value)
    with _init_world(run, dist.HashStore(), 0, 1, 0, 1) as world:
        yield world


@contextmanager
def simulated_rank_world(run: RunConfig, ranks: int) -> Iterator[World]:
    """Yield a world in which this process simulates one of `ranks` ranks, for timing a step on a single device.

    The shards, the memory use and the computation are real. Collectives are local copies, so communication is free.
    """
    from torch.testing._internal.distributed.fake_pg import FakeStore

    compute = _set_up_device(run, 0)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    if not hasattr(dist, "reduce_scatter_single"):  # Before torch 2.13, the fake reduce-scatter writes no output.
        vars(dist)["reduce_scatter_tensor"] = lambda output, input, **_: output.copy_(input[: len(output)])
    try:
        mesh = init_device_mesh(compute.device.type, (ranks,))
        yield World(0, 1, threads_per_process(run, 1), compute, mesh, mesh.get_group())
    finally:
        dist.destroy_process_group()


def _set_up_device(run: RunConfig, local_rank: int) -> Compute:
    """Choose this rank's device. On a GPU, also make it current and configure the kernel caches and the allocator."""
    compute = choose_compute(run, local_rank)
    if compute.device.type == "cuda":
        os.environ.setdefault("TRITON_CACHE_DIR", str(node_folder() / f"triton-{local_rank}"))
        # Without its cache, flash-attn 4 compiles its kernels at every start.
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        torch.cuda.set_device(compute.device)
        avoid_cudnn_attention()
        avoid_fragmentation()
    return compute


@contextmanager
def _init_world(
    run: RunConfig, store: dist.Store, rank: int, size: int, local_rank: int, local_size: int
) -> Iterator[World]:
    """Set up this rank's device, threads and process groups for the duration of the block, and yield its world."""
    compute = _set_up_device(run, local_rank)
    gpu = compute.device.type == "cuda"
    cores = threads_per_process(run, local_size)
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(cores)
    dist.init_process_group("nccl" if gpu else "gloo", timeout=NO_TIMEOUT, world_size=size, rank=rank, store=store)
    try:
        host_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        mesh = init_device_mesh(compute.device.type, (size,))
        _remove_timeout(mesh.get_group())
        yield World(rank, size, cores, compute, mesh, host_group, local_rank=local_rank)
    except BaseException:
        if size == 1:  # With peers, a clean shutdown could wait for a collective that never ends.
            dist.destroy_process_group()
        raise
    else:
        dist.destroy_process_group()
    finally:
        torch.set_num_threads(previous_threads)
