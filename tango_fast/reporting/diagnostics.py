"""Measurements that explain a slow step: its timing, the slowest rank, the CUDA allocator's state, and a profile."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from tango_fast.checkpoint.folder import PROFILE, TRACE, Row
from tango_fast.config.schema import RunConfig
from tango_fast.errors import first_line, log, warn
from tango_fast.runtime.distributed import World
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.trace import PhaseTimes, Trace, append_events


class _RankMetrics(NamedTuple):
    """One rank's measurements of a step. `busy_seconds` comes first, so that `max` finds the slowest rank."""

    busy_seconds: float
    rank: int
    host: str
    reserved_bytes: int
    retries: int


@contextmanager
def measure_step(world: World, run: RunConfig, step: int) -> Iterator[Row]:
    """Time the `with` block, and profile it if the step is `run.profile_step`.

    The yielded row receives the metrics when the block ends. This is a collective.
    """
    device = world.compute.device
    on_gpu = device.type == "cuda"
    row: Row = {}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    retries_before = _allocator_stat(device, "num_alloc_retries")
    with _profile_if_due(world, run, step):
        waited_before = world.wait_timer.seconds
        start = time.perf_counter()
        yield row
        row["seconds"] = time.perf_counter() - start
        row["timestamp"] = round(time.time(), 3)
    # The ranks end a step together, so the slowest is the one that spent the least of it waiting for the others.
    busy_seconds = row["seconds"] - (world.wait_timer.seconds - waited_before)
    reserved_bytes = _allocator_stat(device, "reserved_bytes.all.peak")
    retries = _allocator_stat(device, "num_alloc_retries") - retries_before
    ranks = world.gather(_RankMetrics(busy_seconds, world.rank, socket.gethostname(), reserved_bytes, retries))
    slowest = max(ranks)
    row |= {"seconds_slowest_rank": slowest.busy_seconds, "slowest_rank": slowest.rank, "slowest_host": slowest.host}
    row["max_memory_reserved_gib"] = max(rank.reserved_bytes for rank in ranks) / 2**30 if on_gpu else None
    row["num_alloc_retries"] = max(rank.retries for rank in ranks) if on_gpu else None


def _allocator_stat(device: torch.device, name: str) -> int:
    return int(torch.cuda.memory_stats(device)[name]) if device.type == "cuda" else 0


@contextmanager
def _profile_if_due(world: World, run: RunConfig, step: int) -> Iterator[None]:
    """Write a torch profile of the `with` block for this rank, if the step is `run.profile_step`."""
    if step != run.profile_step:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    note_progress()
    folder = Path(run.dir, PROFILE, f"step-{step:06d}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank-{world.rank}.json.gz"))
    except OSError as error:  # The step itself is finished, and must not be lost.
        warn("the profile of step %d was not written (%s)", step, first_line(error))
    else:
        if world.rank == 0:
            log.info("the profile of step %d is in %s", step, folder)


def gather_phase_times(world: World, trace: Trace, folder: Path) -> list[PhaseTimes]:
    """Return every rank's phase times since the last call, and append their events to the run's timeline."""
    by_rank = world.gather(trace.take())
    events = [event for times in by_rank for event in times.events]
    if events and world.rank == 0:
        with suppress(OSError):  # The step's log rows, which follow, report a full disk.
            append_events(folder / TRACE, events)
    return by_rank
