"""The code shared by `benchmarks.cycle` and `benchmarks.overlap`, which both time complete training cycles.

A cycle is three generator steps and one verifier step, with their sampling.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low
from typing import Any

import torch

from benchmarks import harness
from benchmarks.workload import Workload, choose_workload
from tango_fast.commands.plan_measure import Cycle, in_steady_state
from tango_fast.commands.plan_scripted import scripted_job
from tango_fast.commands.startup.job import Job
from tango_fast.commands.startup.preflight import choose_engine, detect_hardware
from tango_fast.config.schema import OFF_POLICY_CAP, EngineConfig, RunConfig
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.records import StepResult
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import World

SERIAL = {"schedule.mode": "serial"}
ASYNC = {"schedule.mode": "async", "algorithm.importance_cap": OFF_POLICY_CAP}
FOUR_STEPS = {"schedule.steps_per_wake": 4, "algorithm.importance_cap": OFF_POLICY_CAP, "engine.max_sequences": 0}
# An entrant is a function that yields timed cycles, and the job to give it.
Entrant = tuple[Callable[[World, Job], harness.Turns[Cycle]], Job]


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = harness.make_parser(description)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    return parser.parse_args()


def choose_size(arguments: argparse.Namespace) -> tuple[Workload, int]:
    """Return the workload, and the number of turns that each entrant takes."""
    compute = choose_compute(RunConfig())
    workload = choose_workload(compute, arguments.quick)
    if compute.device.type == "cuda" and not arguments.quick:
        # On 8 GPUs the recipe gives each one 32 problems. The torch engine gets shorter lengths, so that three turns
        # fit the time limit of gpu_check.
        workload = replace(workload, problems=32, scale=1 / 4 if arguments.engine == "vllm" else 1 / 20)
    return workload, 1 if arguments.quick else harness.TURNS


def plan_jobs(
    workload: Workload, engine: Any, ranks: int, folder: Path, variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, Job]:
    """Return a job for each variant's config overrides, with the planner's settings and one model in both roles."""
    compute = choose_compute(RunConfig())
    jobs = {}
    try:
        kind = choose_engine(EngineConfig(engine), compute)
        # Random weights never repeat themselves, so no draft token would be accepted.
        engine_settings = {"engine.kind": kind, "engine.speculation": False}
        source = replace(workload.write_model(folder / "model", compute), stop_ids=())
        torch.cuda.empty_cache()
        for name, changes in variants.items():
            overrides = {"run.dir": str(folder), **engine_settings, **changes}
            config = in_steady_state(workload.make_config(ranks).with_overrides(overrides))
            model_infos = dict.fromkeys(config.roles, ModelInfo(source.config))
            plan = require_fitting_plan(config, model_infos, detect_hardware(config)[1])
            jobs[name] = scripted_job(config, dict.fromkeys(config.roles, source), kind, plan)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    return jobs


def time_cycles(world: World, entrants: Mapping[str, Entrant], turns: int) -> dict[str, list[Cycle]]:
    """Time `turns` cycles of each entrant."""
    started = {name: run_cycles(world, job) for name, (run_cycles, job) in entrants.items()}
    return harness.take_turns(started, world.compute.device, turns)


def count_sampled_tokens(cycle: Cycle) -> int:
    attempts = [attempt for result in cycle.results for episode in result.episodes for attempt in episode.attempts]
    samples = [a.solution.completion for a in attempts] + [v.completion for a in attempts for v in a.verifications]
    return sum(len(sample.tokens) for sample in samples)


def require_same_work(turns: Mapping[str, Sequence[Cycle]], exact: bool) -> None:
    """Exit unless every entrant sampled and trained as the first one did. All must have taken the same steps.

    Gradient norms are compared only if `exact`: in bf16 a sample depends on its batch, and only its length is the same.
    """
    baseline = next(iter(turns.values()))
    for name, cycles in turns.items():
        for cycle, first in zip(cycles, baseline, strict=True):
            norms = [(a.stats.grad_norm, b.stats.grad_norm) for a, b in zip(cycle.results, first.results, strict=True)]
            gap = max(result.stats.logprob_gap for result in cycle.results)
            same_tokens = count_sampled_tokens(cycle) == count_sampled_tokens(first)
            same_norms = not exact or all(abs(a - b) < 0.02 * b for a, b in norms)
            if not same_tokens or not same_norms or gap > (1e-3 if exact else 0.1):
                raise SystemExit(f"{name} computes something else: log-prob gap {gap:.2g}, gradient norms {norms}")


def count_engine_passes(results: Sequence[StepResult]) -> int:
    return sum(work.passes for result in results for work in result.work.values())


def make_rows(turns: Mapping[str, Sequence[Cycle]], jobs: Mapping[str, Job]) -> list[dict[str, Any]]:
    """Return a table row for each entrant, with its medians over the turns.

    A turn's `time_ratio` is the entrant's tokens per second, divided by the first entrant's in the same turn.
    """
    rates = {name: [count_sampled_tokens(cycle) / cycle.seconds for cycle in cycles] for name, cycles in turns.items()}
    baseline = next(iter(rates.values()))
    return [
        {
            "mode": name,
            "sharing": jobs[name].plan.sharing,
            **harness.summarize("seconds_a_cycle", [cycle.seconds for cycle in cycles]),
            "engine_passes": median_low(count_engine_passes(cycle.results) for cycle in cycles),
            **harness.summarize("tokens_per_second", rates[name]),
            **harness.summarize("time_ratio", [a / b for a, b in zip(rates[name], baseline, strict=True)]),
        }
        for name, cycles in turns.items()
    ]
