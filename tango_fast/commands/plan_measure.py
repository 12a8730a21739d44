"""The measurements of `plan --measure`, which times cycles of scripted steps on this machine, one plan at a time.

A cycle is one period of the schedule, in which the generator and the verifier each take their steps.
"""

import itertools
import math
import threading
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from tango_fast.algorithm.schedule import plan_step
from tango_fast.commands.plan_scripted import WARM_UP_SHARE, LengthScript, RandomSource, scripted_job
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.job import Job
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.engines.spec import ACCEPTANCE, EngineKind, longest_draft
from tango_fast.errors import InputError, RunError
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import PlanEstimate, make_plan, may_split, rank_plans
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.lengths import expected_lengths
from tango_fast.records import StepResult
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.distributed import World, launch, local_rank_count, simulated_rank_world

_SHORT_DRAFT_TOKENS = 3  # One candidate limits speculative decoding to this many draft tokens.


@dataclass(frozen=True)
class Cycle:
    """The duration of one timed cycle, and the results of its steps."""

    seconds: float
    results: Sequence[StepResult]


class Candidate(NamedTuple):
    """A plan to be timed, with the most tokens that speculative decoding drafts at once, or 0 if it is off."""

    estimate: PlanEstimate
    draft_tokens: int

    @property
    def settings(self) -> Settings:
        """Return the overrides that ask for this candidate.

        They set `engine.speculation`, so that no measurement waits for the check that "auto" makes.
        """
        settings = self.estimate.plan.settings | {"engine.speculation": bool(self.draft_tokens)}
        if 0 < self.draft_tokens < len(ACCEPTANCE):
            settings["engine.vllm.speculative_config.num_speculative_tokens"] = self.draft_tokens
        return settings


class Measurement(NamedTuple):
    """One candidate's predicted and measured costs. The fields are the keys of a candidate in `plan --json`."""

    settings: Settings
    predicted_seconds: float
    predicted_warm_up_seconds: float
    predicted_peak_gib: float
    measured_seconds: float | None = None
    measured_peak_gib: float | None = None  # This counts all the processes on the fullest device.
    error: str | None = None


def in_steady_state(config: Config) -> Config:
    """Return the config of a run that alternates its roles from the first step, and whose end is far off."""
    warmups = {"schedule.generator_warmup": 0, "schedule.verifier_warmup": config.schedule.verifier_steps}
    return config.with_overrides(warmups | {"run.steps": max(config.run.steps, 400, 3 * timed_steps(config).stop)})


def timed_steps(config: Config) -> range:
    """Return the steps of the first timed cycle, which begins after each role has taken a step."""
    schedule = config.schedule
    block = schedule.steps_per_wake
    first = 1 + math.ceil((schedule.verifier_steps + 1) / block) * block
    return range(first, first + math.lcm(schedule.generator_steps + schedule.verifier_steps, block))


def warm_up_steps(config: Config) -> range:
    """Return the untimed steps that come before the first cycle."""
    return range(1, timed_steps(config).start)


def predicted_seconds(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> tuple[float, float]:
    """Predict the duration of a measurement's warm-up steps, and that of its timed cycle."""

    def total(config: Config, steps: range) -> float:
        seconds = make_plan(config, model_infos, hardware).seconds
        return sum(seconds[plan_step(config, step).role] for step in steps)

    short_responses = {
        f"{role}.mean_response_tokens": math.ceil(WARM_UP_SHARE * expected_lengths(config, role).response)
        for role in config.sampled_roles
    }
    return total(config.with_overrides(short_responses), warm_up_steps(config)), total(config, timed_steps(config))


def timed_cycles(world: World, job: Job, script: LengthScript | None = None) -> Generator[Cycle, None, None]:
    """Take the warm-up steps, and then time and yield one cycle after another, without end.

    The engines are idle at both ends of a cycle, so no mode can do part of a cycle's work outside its timing.
    """
    first_cycle = timed_steps(job.config)
    with build_trainer(world, job) as trainer:
        (script or LengthScript(job.config)).apply(trainer.rollouts.workers.samplers)
        for step in warm_up_steps(job.config):
            trainer.step(step)
        trainer.rollouts.drain()
        for start in itertools.count(first_cycle.start, len(first_cycle)):
            began = time.perf_counter()
            results = [trainer.step(step) for step in range(start, start + len(first_cycle))]
            trainer.rollouts.drain()
            yield Cycle(time.perf_counter() - began, results)


def _time_first_cycle(world: World, job: Job, script: LengthScript) -> tuple[float, int]:
    """Return the seconds of the first cycle, and the peak bytes on the fullest device of any rank."""
    with closing(timed_cycles(world, job, script)) as cycles, _track_peak_memory(world.compute.device) as peak:
        return next(cycles).seconds, max(world.gather(peak[0]))


@contextmanager
def _track_peak_memory(device: torch.device) -> Iterator[list[int]]:
    """Poll the memory in use from a thread, and yield a list whose only item is the peak so far, in bytes.

    On a GPU this counts the entire device. On a CPU it counts this process and its descendants.
    """
    peak = [0]
    ended = threading.Event()

    def used_bytes() -> int:
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            return total - free
        parent = psutil.Process()
        return sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True)))

    def poll() -> None:
        while not ended.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                peak[0] = max(peak[0], used_bytes())

    threading.Thread(target=poll, daemon=True).start()
    try:
        yield peak
    finally:
        ended.set()


def choose_candidates(
    config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, count: int
) -> list[Candidate]:
    """Return up to `count` distinct plans that fit in memory and are worth timing.

    The first is the planner's best. Each of the others is the best that differs from it in the split, tensor
    parallelism, speculative decoding, sharing, the micro-batch size or recomputation.
    """
    may_draft = config.engine.speculation == "auto" and hardware.gpu and hardware.paged_cache
    config = config.with_overrides({"engine.speculation": may_draft or config.engine.speculation is True})
    ranked = [estimate.plan for estimate in rank_plans(config, model_infos, hardware) if estimate.fits]
    best = ranked[0]
    same_size = {"engine.tensor_parallel": best.tensor_parallel}
    fixed = same_size | {"schedule.split": best.split, "memory.sharing": best.sharing}
    other_sizes = dict.fromkeys(plan.tensor_parallel for plan in ranked if plan.tensor_parallel != best.tensor_parallel)
    sizes = [{"engine.tensor_parallel": size} for size in other_sizes]
    of_same_size = [plan for plan in ranked if plan.tensor_parallel == best.tensor_parallel]
    other_sharings = dict.fromkeys(plan.sharing for plan in of_same_size if plan.sharing != best.sharing)
    sharings = [same_size | {"memory.sharing": sharing} for sharing in other_sharings]
    can_split = may_split(config, hardware, best.tensor_parallel)
    trained = {role: settings for role, settings in config.roles.items() if not settings.frozen}
    budgets = {role: best.roles[role].micro_batch_tokens for role in trained if not trained[role].micro_batch_tokens}
    changes: list[Settings] = [
        {},
        same_size | {"schedule.split": not best.split} if can_split else {},
        *sizes[:1],
        fixed | {"engine.speculation": False} if may_draft else {},
        fixed | _speculation_override(config, num_speculative_tokens=_SHORT_DRAFT_TOKENS) if may_draft else {},
        *sharings[:1],
        fixed | {f"{role}.micro_batch_tokens": budget * 2 for role, budget in budgets.items()},
        *sharings[1:],
        *sizes[1:],
        fixed | {f"{role}.micro_batch_tokens": budget // 2 for role, budget in budgets.items()},
        fixed | {f"{role}.recompute_layers": 0 for role, settings in trained.items() if settings.recompute_layers < 0},
    ]
    candidates = []
    for variant in map(config.with_overrides, changes):
        draft_tokens = longest_draft(variant.engine) if variant.engine.speculation is True else 0
        candidates.append(Candidate(make_plan(variant, model_infos, hardware), draft_tokens))
    distinct = {str(candidate.settings): candidate for candidate in candidates if candidate.estimate.fits}
    return list(distinct.values())[:count]


def _speculation_override(config: Config, **options: object) -> dict[str, object]:
    """Return the override of `engine.vllm` that adds these options to its `speculative_config`."""
    vllm = config.engine.vllm
    return {"engine.vllm": vllm | {"speculative_config": vllm.get("speculative_config", {}) | options}}


def measure_candidate(
    config: Config, model_infos: Mapping[Role, ModelInfo], engine: EngineKind, candidate: Candidate, folder: Path
) -> Measurement:
    """Time one cycle of a candidate with random weights, and write its logs to `folder`.

    It runs in a process of its own, so that running out of memory ends only this candidate.
    """
    estimate, drafted = candidate
    overrides = {"run.dir": str(folder), "run.trace": False, "engine.speculation": bool(drafted)}
    if drafted:  # Random weights repeat nothing, so vLLM is told to accept draft tokens at the rates of real solutions.
        rates = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": ACCEPTANCE[:drafted]}
        overrides |= _speculation_override(config, num_speculative_tokens=drafted, **rates)
    config = in_steady_state(config).with_overrides(estimate.plan.settings | overrides)
    warm_up, cycle = predicted_seconds(config, model_infos, estimate.hardware)
    predicted = Measurement(candidate.settings, round(cycle, 2), round(warm_up, 2), round(estimate.peak / GIB, 2))
    sources = {role: RandomSource.of(info, folder / role) for role, info in model_infos.items()}
    job = scripted_job(config, sources, engine, estimate)
    try:
        ((seconds, peak),) = call_in_subprocesses(
            [Call("its process", partial(_time_job, job), output=folder / "logs/output.log")]
        )
    except (InputError, RunError) as error:
        return predicted._replace(error=str(error))
    return predicted._replace(measured_seconds=round(seconds, 3), measured_peak_gib=round(peak / GIB, 2))


def _time_job(job: Job) -> tuple[float, int]:
    """Return the seconds and the peak bytes of a job's first cycle.

    If the plan has more ranks than this machine, this process plays one of them, with that rank's share of the batch.
    """
    config = job.config
    if job.plan.ranks == local_rank_count(config.run):
        return launch(config.run, _time_first_cycle, job, LengthScript(config, warm_up=warm_up_steps(config)))
    script = LengthScript(config, job.plan.ranks, warm_up_steps(config))
    rank_estimate = replace(job.models.estimate, plan=replace(job.plan, ranks=1, shard_ranks=1))
    rank_config = config.with_overrides({"algorithm.problems": script.problems})
    rank_job = replace(job, config=rank_config, models=replace(job.models, estimate=rank_estimate))
    with simulated_rank_world(config.run, job.plan.shard_ranks) as world:
        return _time_first_cycle(world, rank_job, script)
