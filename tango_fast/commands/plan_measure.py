"""Times whole cycles of scripted steps on this machine's devices, one plan at a time."""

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
from tango_fast.commands.plan_scripted import WARM_UP_SHARE, RandomSource, Script, scripted_job
from tango_fast.commands.startup.build import Job, build_trainer
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.engines.spec import ACCEPTANCE, EngineKind, longest_draft
from tango_fast.errors import InputError, RunError
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import PlanEstimate, make_plan, may_split, ranked_plans
from tango_fast.planning.memory import GIB, Hardware, expected_lengths
from tango_fast.records import StepResult
from tango_fast.runtime.calls import Call, call_all
from tango_fast.runtime.distributed import World, launch, process_count, simulated_rank_world

_SHORT_DRAFTS = 3


@dataclass(frozen=True)
class Cycle:
    seconds: float
    results: Sequence[StepResult]


class Contender(NamedTuple):
    forecast: PlanEstimate
    drafts: int  # the longest

    @property
    def settings(self) -> Settings:
        """It says whether it drafts, so that no measurement waits for the check that "auto" makes."""
        settings = self.forecast.plan.settings | {"engine.speculation": bool(self.drafts)}
        if 0 < self.drafts < len(ACCEPTANCE):
            settings["engine.vllm.speculative_config.num_speculative_tokens"] = self.drafts
        return settings


class Measurement(NamedTuple):
    settings: Settings
    predicted_seconds: float
    predicted_warm_up_seconds: float
    predicted_peak_gib: float
    measured_seconds: float | None = None
    measured_peak_gib: float | None = None  # on the fullest device, of all processes
    error: str | None = None


def cycling(config: Config) -> Config:
    """A run that is in its cycle from the start, and whose end is far off."""
    warmups = {"schedule.generator_warmup": 0, "schedule.verifier_warmup": config.schedule.verifier_steps}
    return config.with_overrides(warmups | {"run.steps": max(config.run.steps, 400, 3 * timed_steps(config).stop)})


def timed_steps(config: Config) -> range:
    """One period of the schedule, after each role has taken a step."""
    schedule = config.schedule
    block = config.schedule.steps_per_wake
    first = 1 + math.ceil((schedule.verifier_steps + 1) / block) * block
    return range(first, first + math.lcm(schedule.generator_steps + schedule.verifier_steps, block))


def warm_up_steps(config: Config) -> range:
    return range(1, timed_steps(config).start)


def predicted_seconds(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> tuple[float, float]:
    """Of a measurement's warm-up, and of its timed cycle."""

    def total(config: Config, steps: range) -> float:
        seconds = make_plan(config, shapes, hardware).seconds
        return sum(seconds[plan_step(config, step).role] for step in steps)

    short = {
        f"{role}.mean_response_tokens": math.ceil(WARM_UP_SHARE * expected_lengths(config, role).response)
        for role in config.sampled_roles
    }
    return total(config.with_overrides(short), warm_up_steps(config)), total(config, timed_steps(config))


def timed_cycles(world: World, job: Job, script: Script | None = None) -> Generator[Cycle, None, None]:
    """One period of the schedule after another. The engines are idle at both ends of each, so no mode starts ahead of
    the clock or leaves work behind it."""
    first = timed_steps(job.config)
    with build_trainer(world, job) as scheduler:
        (script or Script(job.config)).apply(scheduler.rollouts.workers.samplers)
        for step in warm_up_steps(job.config):
            scheduler.step(step)
        scheduler.rollouts.drain()
        for start in itertools.count(first.start, len(first)):
            began = time.perf_counter()
            results = [scheduler.step(step) for step in range(start, start + len(first))]
            scheduler.rollouts.drain()
            yield Cycle(time.perf_counter() - began, results)


def _seconds_and_peak(world: World, job: Job, script: Script) -> tuple[float, int]:
    with closing(timed_cycles(world, job, script)) as cycles, _watching_memory(world.compute.device) as peak:
        return next(cycles).seconds, max(world.gather(peak[0]))


@contextmanager
def _watching_memory(device: torch.device) -> Iterator[list[int]]:
    peak = [0]
    ended = threading.Event()

    def used() -> int:
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            return total - free
        return sum(each.memory_info().rss for each in (psutil.Process(), *psutil.Process().children(recursive=True)))

    def watch() -> None:
        while not ended.wait(0.05):
            with suppress(psutil.NoSuchProcess):
                peak[0] = max(peak[0], used())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        ended.set()


def candidates(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware, count: int) -> list[Contender]:
    """The best plan, and the best that differ from it in split, drafts, sharing, micro-batch or recomputation."""
    may_draft = config.engine.speculation == "auto" and hardware.gpu and hardware.paged_cache
    config = config.with_overrides({"engine.speculation": may_draft or config.engine.speculation is True})
    ranked = [forecast.plan for forecast in ranked_plans(config, shapes, hardware) if forecast.fits]
    best = ranked[0]
    fixed = {"schedule.split": best.split, "memory.sharing": best.sharing}
    sharings = [
        {"memory.sharing": each} for each in dict.fromkeys(plan.sharing for plan in ranked) if each != best.sharing
    ]
    trained = {role: settings for role, settings in config.roles.items() if not settings.frozen}
    budgets = {role: best.roles[role].micro_batch_tokens for role in trained if not trained[role].micro_batch_tokens}
    changes: list[Settings] = [
        {},
        {"schedule.split": not best.split} if may_split(config, hardware) else {},
        fixed | {"engine.speculation": False} if may_draft else {},
        fixed | {"engine.vllm": _drafting(config, num_speculative_tokens=_SHORT_DRAFTS)} if may_draft else {},
        *sharings[:1],
        fixed | {f"{role}.micro_batch_tokens": budget * 2 for role, budget in budgets.items()},
        *sharings[1:],
        fixed | {f"{role}.micro_batch_tokens": budget // 2 for role, budget in budgets.items()},
        fixed | {f"{role}.recompute_layers": 0 for role, settings in trained.items() if settings.recompute_layers < 0},
    ]
    configs = map(config.with_overrides, changes)
    found = [
        Contender(make_plan(each, shapes, hardware), longest_draft(each.engine) * (each.engine.speculation is True))
        for each in configs
    ]
    return list({str(each.settings): each for each in found if each.forecast.fits}.values())[:count]


def _drafting(config: Config, **options: object) -> dict[str, object]:
    return config.engine.vllm | {"speculative_config": config.engine.vllm.get("speculative_config", {}) | options}


def measure(
    config: Config, shapes: Mapping[Role, ModelInfo], engine: EngineKind, contender: Contender, folder: Path
) -> Measurement:
    """In a process of its own, so that running out of memory ends only this candidate."""
    forecast = contender.forecast
    config = cycling(config).with_overrides(forecast.plan.settings | {"run.dir": str(folder), "run.trace": False})
    config = config.with_overrides({"engine.speculation": bool(contender.drafts)})
    if contender.drafts:  # random weights repeat nothing, so drafts are accepted at the rates of real solutions
        rates = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": ACCEPTANCE[: contender.drafts]}
        config = config.with_overrides(
            {"engine.vllm": _drafting(config, num_speculative_tokens=contender.drafts, **rates)}
        )
    warm_up, cycle = predicted_seconds(config, shapes, forecast.hardware)
    predicted = Measurement(contender.settings, round(cycle, 2), round(warm_up, 2), round(forecast.peak / GIB, 2))
    sources = {role: RandomSource.of(shape, folder / role) for role, shape in shapes.items()}
    call = Call(
        "its process",
        partial(_timed, scripted_job(config, sources, engine, forecast)),
        None,
        folder / "logs/output.log",
    )
    try:
        ((seconds, peak),) = call_all([call])
    except (InputError, RunError) as error:
        return predicted._replace(error=str(error))
    return predicted._replace(measured_seconds=round(seconds, 3), measured_peak_gib=round(peak / GIB, 2))


def _timed(job: Job) -> tuple[float, int]:
    config = job.config
    if job.plan.ranks == process_count(config.run):
        return launch(config.run, _seconds_and_peak, job, Script(config, warm_up=warm_up_steps(config)))
    script = Script(config, job.plan.ranks, warm_up_steps(config))
    alone = replace(job.models.forecast, plan=replace(job.plan, ranks=1, shard_ranks=1))
    own = replace(
        job,
        config=config.with_overrides({"algorithm.problems": script.problems}),
        models=replace(job.models, forecast=alone),
    )
    with simulated_rank_world(config.run, job.plan.shard_ranks) as world:
        return _seconds_and_peak(world, own, script)
