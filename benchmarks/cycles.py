"""What the benchmarks of whole cycles share: the job, and taking turns."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from benchmarks import harness
from benchmarks.workload import Workload, workload_for
from tango_fast.commands.plan_measure import Cycle, in_steady_state
from tango_fast.commands.plan_scripted import scripted_job
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.preflight import choose_engine, detect_hardware
from tango_fast.config.schema import OFF_POLICY_CAP, EngineConfig, RunConfig
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import World

SERIAL = {"schedule.mode": "serial"}
ASYNC = {"schedule.mode": "async", "algorithm.importance_cap": OFF_POLICY_CAP}
FOUR_STEPS = {"schedule.steps_per_wake": 4, "algorithm.importance_cap": OFF_POLICY_CAP, "engine.max_sequences": 0}
Entrant = tuple[Callable[[World, Job], harness.Turns[Cycle]], Job]


def parse(description: str | None) -> argparse.Namespace:
    parser = harness.argument_parser(description)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    return parser.parse_args()


def sized(arguments: argparse.Namespace) -> tuple[Workload, int]:
    """The workload, and each entrant's turns."""
    compute = choose_compute(RunConfig())
    workload = workload_for(compute, arguments.quick)
    if compute.device.type == "cuda" and not arguments.quick:
        # 32 problems a GPU is the recipe on 8. The torch engine's lengths are cut so that three turns fit gpu_check.
        workload = replace(workload, problems=32, scale=1.0 if arguments.engine == "vllm" else 1 / 20)
    return workload, 1 if arguments.quick else harness.TURNS


def planned_jobs(
    workload: Workload, engine: Any, ranks: int, folder: Path, variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, Job]:
    """One model in both roles, with the planner's settings for each variant of the recipe."""
    compute = choose_compute(RunConfig())
    jobs = {}
    try:
        kind = choose_engine(EngineConfig(engine), compute)
        # Random weights never repeat themselves, so no draft token would be accepted.
        engine_settings = {"engine.kind": kind, "engine.speculation": False}
        source = replace(workload.model(folder / "model", compute), stop_ids=())
        torch.cuda.empty_cache()
        for name, changes in variants.items():
            config = in_steady_state(
                workload.config(ranks).with_overrides({"run.dir": str(folder), **engine_settings, **changes})
            )
            shapes = dict.fromkeys(config.roles, ModelInfo(source.config))
            plan = require_fitting_plan(config, shapes, detect_hardware(config)[1])
            jobs[name] = scripted_job(config, dict.fromkeys(config.roles, source), kind, plan)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    return jobs


def race(world: World, entrants: Mapping[str, Entrant], turns: int) -> dict[str, list[Cycle]]:
    started = {name: cycles(world, job) for name, (cycles, job) in entrants.items()}
    return harness.take_turns(started, world.compute.device, turns)


def sampled_tokens(cycle: Cycle) -> int:
    attempts = [attempt for result in cycle.results for episode in result.episodes for attempt in episode.attempts]
    samples = [a.solution.completion for a in attempts] + [v.completion for a in attempts for v in a.verifications]
    return sum(len(sample.tokens) for sample in samples)


def require_same_work(turns: Mapping[str, Sequence[Cycle]], exact: bool) -> None:
    """Of entrants that took the same steps. In bf16 a sample depends on its batch, so only its length is the same."""
    firsts = next(iter(turns.values()))
    for name, cycles in turns.items():
        for cycle, first in zip(cycles, firsts, strict=True):
            pairs = [(a.stats.grad_norm, b.stats.grad_norm) for a, b in zip(cycle.results, first.results, strict=True)]
            gap = max(result.stats.logprob_gap for result in cycle.results)
            alike = not exact or all(abs(a - b) < 0.02 * b for a, b in pairs)
            if sampled_tokens(cycle) != sampled_tokens(first) or gap > (1e-3 if exact else 0.1) or not alike:
                raise SystemExit(f"{name} computes something else: log-prob gap {gap:.2g}, gradient norms {pairs}")


def rows_of(turns: Mapping[str, Sequence[Cycle]], jobs: Mapping[str, Job]) -> list[dict[str, Any]]:
    """Medians over the turns. A turn's ratio is of tokens a second, to the first entrant's in the same turn."""
    rates = {name: [sampled_tokens(cycle) / cycle.seconds for cycle in cycles] for name, cycles in turns.items()}
    firsts = next(iter(rates.values()))
    return [
        {
            "mode": name,
            "sharing": jobs[name].plan.sharing,
            **harness.median_and_range("seconds_a_cycle", [cycle.seconds for cycle in cycles]),
            "engine_passes": median_low(
                sum(sum(work.passes for work in each.work.values()) for each in cycle.results) for cycle in cycles
            ),
            **harness.median_and_range("tokens_per_second", rates[name]),
            **harness.median_and_range("time_ratio", [a / b for a, b in zip(rates[name], firsts, strict=True)]),
        }
        for name, cycles in turns.items()
    ]
