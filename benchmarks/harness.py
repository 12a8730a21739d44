"""The benchmarks' shared tools for timing, measuring memory, comparing results and printing them.

An entrant is one of the implementations that a benchmark compares. In a turn, every entrant is timed once.
"""

import argparse
import gc
import json
import math
import os
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor

from tango_fast.runtime.devices import Compute, describe_machine, measure_matmul_flops, synchronize

T = TypeVar("T")
# An entrant that has state is a generator, which yields one result per turn. It starts and warms up before its first
# turn, and keeps its engines until it is closed.
Turns = Generator[T, None, None]

MIB = 2**20
TURNS = 3


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="also print the results as JSON, on the last line")
    parser.add_argument("--quick", action="store_true", help="use toy sizes, only to check that the benchmark runs")
    return parser


def time_call(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that a call takes, including the work that it queues on the device."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def time_turns(
    entrants: Mapping[str, Callable[[], object]], device: torch.device, turns: int
) -> list[dict[str, float]]:
    """Return each turn's seconds by entrant. The entrants alternate, so that a noisy machine slows them all alike."""
    return [{name: time_call(work, device) for name, work in entrants.items()} for _ in range(turns)]


def find_fastest_size(
    work: Callable[[int], object], sizes: Iterable[int], device: torch.device, rounds: int = 1, known_to_fit: int = 0
) -> int:
    """Call `work` with each size, from the smallest, `rounds` times over. Return the size that took the least time.

    On a GPU the search stops at a size above `known_to_fit` that would not fit, judging by the memory that the size
    before it took. Each size is also run once untimed there, to measure that memory and to compile its kernels.
    """
    times = {}
    bytes_per_unit = 0.0
    for size in sorted(sizes):
        if device.type == "cuda":
            torch.cuda.empty_cache()
            if size > known_to_fit and bytes_per_unit * size > 0.9 * torch.cuda.mem_get_info()[0]:
                break
            bytes_per_unit = peak_bytes(partial(work, size), device) / size
        times[size] = time_call(partial(work, size), device)
    for _ in range(rounds - 1):
        times = {size: min(seconds, time_call(partial(work, size), device)) for size, seconds in times.items()}
    return min(times, key=times.__getitem__)


def take_turns(
    entrants: Mapping[str, Turns[T]],
    device: torch.device,
    turns: int,
    is_enough: Callable[[dict[str, list[T]]], bool] = lambda _: False,
) -> dict[str, list[T]]:
    """Collect `turns` results from each entrant, or fewer if `is_enough` accepts those so far, and then close it.

    On a CPU the entrants alternate, so that a noisy machine slows them all alike. A GPU has room for only one, so there
    each entrant takes all its turns before the next one starts.
    """
    results: dict[str, list[T]] = {name: [] for name in entrants}
    for names in [[name] for name in entrants] if device.type == "cuda" else [list(entrants)]:
        with ExitStack() as stack:
            for name in names:
                stack.enter_context(closing(entrants[name]))
            for _ in range(turns):
                for name in names:
                    results[name].append(next(entrants[name]))
                if is_enough(results):
                    break
        gc.collect()
        torch.cuda.empty_cache()
    return results


def summarize(name: str, values: Sequence[float]) -> dict[str, Any]:
    """Return the values' median under the key `name`, and their minimum and maximum under `{name}_range`."""
    return {name: median(values), f"{name}_range": [min(values), max(values)]}


def copy_time_ratio(row: Mapping[str, Any], name: str = "time_ratio") -> dict[str, Any]:
    """Return a table row's time ratio and its range under the keys `name` and `{name}_range`."""
    return {name: row["time_ratio"], f"{name}_range": row["time_ratio_range"]}


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Return the most memory that torch's allocator held during a call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([0] + [size for _, size in changes]).cumsum(0).max())


def measure_ceilings(compute: Compute) -> tuple[float, float]:
    """Return the device's FLOP/s on a square matmul, and its bytes/s on a copy."""
    length = 2**30 if compute.device.type == "cuda" else 2**27
    source, target = torch.ones(2, length, device=compute.device, dtype=torch.uint8)
    copy_seconds = min(time_call(lambda: target.copy_(source), compute.device) for _ in range(10))
    return measure_matmul_flops(compute), 2 * length / copy_seconds


def require_same(name: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """Return the relative error over all the tensors together, or exit if it is above the tolerance.

    Comparing the speed of two implementations means nothing unless they compute the same thing.
    """
    pairs = list(zip(actual, expected, strict=True))
    difference = sum((a.float() - b.to(a.device)).norm().item() ** 2 for a, b in pairs)
    error = math.sqrt(difference / sum(b.float().norm().item() ** 2 for _, b in pairs))
    if not error <= tolerance:
        raise SystemExit(f"{name} computes something else: relative error {error:.2g}, limit {tolerance:.2g}")
    return error


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Print the rows in aligned columns, with the first row's keys as the header."""

    def format_cell(value: Any) -> str:
        if isinstance(value, list):
            return " to ".join(map(format_cell, value))
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return "-" if value is None else str(value)

    header = ["range" if name.endswith("_range") else name.replace("_", " ") for name in rows[0]]
    lines = [header, *([format_cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ", flush=True)


def print_footer(arguments: argparse.Namespace, compute: Compute, results: Mapping[str, Any]) -> None:
    """Describe the machine, and with `--json` print the results as the last line."""
    machine = describe_machine(compute.device)
    print(f"\n{compute}\n" + ", ".join(f"{name} {value}" for name, value in machine.items()))
    if arguments.json:
        print(json.dumps({**results, "quick": arguments.quick, "paths": str(compute), "machine": machine}))
