"""What the benchmarks of whole cycles share: the job, and taking turns."""

import argparse
import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import harness
from benchmarks.workload import Workload, workload_for
from tango_fast.config import OFF_POLICY_CAP, EngineConfig, RunConfig
from tango_fast.errors import InputError
from tango_fast.launch.measure import Cycle, cycling
from tango_fast.launch.preflight import Job, choose_engine, fitting_plan, this_hardware
from tango_fast.launch.scripted import scripted_job
from tango_fast.model.decoder import Shape
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import World

ASYNC = {"schedule.mode": "async", "algorithm.importance_cap": OFF_POLICY_CAP}
FOUR_STEPS = {"schedule.steps_per_wake": 4, "algorithm.importance_cap": OFF_POLICY_CAP, "engine.max_sequences": 0}
Entrant = tuple[Callable[[World, Job], Cycle], Job]


def parse(description: str | None) -> argparse.Namespace:
    parser = harness.argument_parser(description)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    return parser.parse_args()


def sized(arguments: argparse.Namespace) -> tuple[Workload, int]:
    """The workload, and each entrant's turns."""
    compute = choose_compute(RunConfig())
    workload = workload_for(compute, arguments.quick)
    if compute.device.type == "cuda" and not arguments.quick:
        # 32 problems a GPU is the recipe on 8; the torch engine is too slow for its lengths.
        return replace(workload, problems=32, scale=1.0 if arguments.engine == "vllm" else 1 / 8), 1
    return workload, 1 if arguments.quick else 2


def planned_jobs(
    workload: Workload, engine: Any, ranks: int, folder: Path, variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, Job]:
    """One model in both roles, with the planner's settings for each variant of the recipe."""
    compute, jobs = choose_compute(RunConfig()), {}
    try:
        kind = choose_engine(EngineConfig(engine), compute)
        source = replace(workload.model(folder / "model", compute), stop_ids=())
        torch.cuda.empty_cache()
        for name, changes in variants.items():
            config = cycling(workload.config(ranks).changed({"run.dir": str(folder), **changes}))
            shapes = dict.fromkeys(config.roles, Shape(source.config))
            plan = fitting_plan(config, shapes, this_hardware(config, compute, kind))
            jobs[name] = scripted_job(config, dict.fromkeys(config.roles, source), kind, plan)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    return jobs


def race(world: World, entrants: Mapping[str, Entrant], turns: int) -> dict[str, Cycle]:
    """Each one's best. They take turns, so a slow spell on the machine hits all alike."""
    runs: dict[str, list[Cycle]] = {name: [] for name in entrants}
    for name in list(entrants) * turns:
        run, job = entrants[name]
        runs[name].append(run(world, job))
        gc.collect()
        torch.cuda.empty_cache()
    return {name: min(cycles, key=lambda cycle: cycle.seconds) for name, cycles in runs.items()}


def sampled_tokens(cycle: Cycle) -> int:
    attempts = [attempt for result in cycle.results for episode in result.episodes for attempt in episode.attempts]
    samples = [a.solution.completion for a in attempts] + [v.completion for a in attempts for v in a.verifications]
    return sum(len(sample.tokens) for sample in samples)


def require_same_work(cycles: Mapping[str, Cycle], exact: bool) -> None:
    """Of entrants that took the same steps. In bf16 a sample depends on its batch, so only its length is the same."""
    first = next(iter(cycles.values()))
    for name, cycle in cycles.items():
        pairs = [(a.stats.grad_norm, b.stats.grad_norm) for a, b in zip(cycle.results, first.results, strict=True)]
        gap = max(result.stats.logprob_gap for result in cycle.results)
        alike = not exact or all(abs(a - b) < 0.02 * b for a, b in pairs)
        if sampled_tokens(cycle) != sampled_tokens(first) or gap > (1e-3 if exact else 0.1) or not alike:
            raise SystemExit(f"{name} computes something else: log-prob gap {gap:.2g}, gradient norms {pairs}")


def rows_of(cycles: Mapping[str, Cycle], jobs: Mapping[str, Job]) -> list[dict[str, Any]]:
    """Ratios are of tokens a second, to the first."""
    rates = {name: sampled_tokens(cycle) / cycle.seconds for name, cycle in cycles.items()}
    return [
        {
            "mode": name,
            "sharing": jobs[name].config.memory.sharing,
            "seconds_a_cycle": cycle.seconds,
            "engine_passes": sum(sum(result.passes.values()) for result in cycle.results),
            "tokens_per_second": rates[name],
            "time_ratio": rates[name] / next(iter(rates.values())),
        }
        for name, cycle in cycles.items()
    ]
