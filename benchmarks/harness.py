"""Timing, memory, ceilings and output."""

import argparse
import gc
import json
import math
import os
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from statistics import median
from typing import Any, TypeVar

import torch
from torch import Tensor

from tango_fast.runtime.devices import Compute, describe_machine, measure_matmul_flops, synchronize

T = TypeVar("T")
Turns = Generator[T, None, None]  # starts and warms up before its first turn, and keeps its engines until it is closed

MIB = 2**20
TURNS = 3


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="also print the figures as JSON, on the last line")
    parser.add_argument("--quick", action="store_true", help="toy sizes: shows that it runs, and measures nothing")
    return parser


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def race(entrants: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Each entrant's best time. They take turns, so a slow spell on the machine hits all alike."""
    best = dict.fromkeys(entrants, math.inf)
    for _ in range(rounds):
        for name, work in entrants.items():
            best[name] = min(best[name], seconds(work, device))
    return best


def take_turns(
    entrants: Mapping[str, Turns[T]],
    device: torch.device,
    turns: int,
    enough: Callable[[dict[str, list[T]]], bool] = lambda _: False,
) -> dict[str, list[T]]:
    """On a CPU they alternate, so a slow spell on the machine hits all alike. A GPU holds only one at a time."""
    results: dict[str, list[T]] = {name: [] for name in entrants}
    for heat in [[name] for name in entrants] if device.type == "cuda" else [list(entrants)]:
        with ExitStack() as stack:
            for name in heat:
                stack.enter_context(closing(entrants[name]))
            for _ in range(turns):
                for name in heat:
                    results[name].append(next(entrants[name]))
                if enough(results):
                    break
        gc.collect()
        torch.cuda.empty_cache()
    return results


def median_and_range(name: str, values: Sequence[float]) -> dict[str, Any]:
    return {name: median(values), f"{name}_range": [min(values), max(values)]}


def renamed(row: Mapping[str, Any], figure: str, name: str) -> dict[str, Any]:
    """One of a row's medians, with its range."""
    return {name: row[figure], f"{name}_range": row[f"{figure}_range"]}


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator held during the call, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([0] + [size for _, size in changes]).cumsum(0).max())


def ceilings(compute: Compute) -> tuple[float, float]:
    """Measured (FLOP/s of a square matmul, bytes/s of a copy)."""
    length = 2**30 if compute.device.type == "cuda" else 2**27
    source, target = torch.ones(2, length, device=compute.device, dtype=torch.uint8)
    best = race({"copy": lambda: target.copy_(source)}, compute.device, 10)
    return measure_matmul_flops(compute), 2 * length / best["copy"]


def require_same(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], limit: float) -> float:
    """The relative error over all the tensors together. Two things that differ are not raced."""
    pairs = list(zip(found, expected, strict=True))
    difference = sum((a.float() - b.to(a.device)).norm().item() ** 2 for a, b in pairs)
    error = math.sqrt(difference / sum(b.float().norm().item() ** 2 for _, b in pairs))
    if not error <= limit:
        raise SystemExit(f"{name} computes something else: relative error {error:.2g}, limit {limit:.2g}")
    return error


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, list):
            return " to ".join(map(cell, value))
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        return "-" if value is None else str(value)

    header = ["range" if name.endswith("_range") else name.replace("_", " ") for name in rows[0]]
    lines = [header, *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}")
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ", flush=True)


def finish(arguments: argparse.Namespace, compute: Compute, figures: Mapping[str, Any]) -> None:
    machine = describe_machine(compute.device)
    print(f"\n{compute}\n" + ", ".join(f"{name} {value}" for name, value in machine.items()))
    if arguments.json:
        print(json.dumps({**figures, "quick": arguments.quick, "paths": str(compute), "machine": machine}))
