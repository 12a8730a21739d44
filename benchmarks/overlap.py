"""Whole Tango cycles with long-tailed lengths, in the three schedule modes, on every GPU of this machine.

The real scheduler, engines and trainer run, with the planner's settings for each mode. Weights are random
and stay still, so all modes do the same work; no solution has an answer, so the graders are idle.
On a CPU, whatever is running has all the cores: in serial mode, each part in turn.
"""

import gc
import math
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.scripted import PROBLEMS, ScriptedPrompter, ScriptedVoice, planned_job, response_length
from benchmarks.update import STILL
from benchmarks.workload import workload_for
from tango_fast.assemble import assembled
from tango_fast.config import OFF_POLICY_CAP, Config, EngineConfig, RunConfig
from tango_fast.devices import choose_compute
from tango_fast.errors import InputError
from tango_fast.preflight import Job, choose_engine
from tango_fast.ranks import World, launch, rank_count

MODES = ("serial", "overlap", "async")


@dataclass(frozen=True)
class Timing:
    seconds: float
    tokens: int  # sampled, by both roles
    norms: list[float]
    gap: float


def timed_cycle(world: World, job: Job, scale: float) -> Timing:
    """The first step warms up. The last is not taken, so async mode is equally far ahead at both ends."""
    with assembled(world, job) as scheduler:
        voices = scheduler.crew.voices
        for role, voice in voices.items():
            voices[role] = ScriptedVoice(**vars(voice), length=partial(response_length, role, scale))
        scheduler.step(1)
        began = time.perf_counter()
        results = [result for step in range(2, job.config.run.steps) if (result := scheduler.step(step))]
        seconds = time.perf_counter() - began
    attempts = [attempt for result in results for episode in result.episodes for attempt in episode.attempts]
    tokens = sum(len(attempt.solution.completion.tokens) for attempt in attempts)
    tokens += sum(len(sample.completion.tokens) for attempt in attempts for sample in attempt.verifications)
    return Timing(seconds, tokens, [r.stats.grad_norm for r in results], max(r.stats.logprob_gap for r in results))


def race_modes(world: World, jobs: dict[str, Job], scale: float, turns: int) -> dict[str, Timing]:
    """Each mode's best. They take turns, so a slow spell on the machine hits all alike."""
    runs: dict[str, list[Timing]] = {mode: [] for mode in jobs}
    for mode in list(jobs) * turns:
        runs[mode].append(timed_cycle(world, jobs[mode], scale))
        gc.collect()
        torch.cuda.empty_cache()
    return {mode: min(timings, key=lambda timing: timing.seconds) for mode, timings in runs.items()}


def require_same_work(timings: dict[str, Timing], exact: bool) -> None:
    """In bf16 a sample depends on its batch, so only its length and its log-probs can be compared."""
    serial = timings["serial"]
    for mode, timing in timings.items():
        same = all(math.isclose(a, b, rel_tol=0.02) for a, b in zip(timing.norms, serial.norms, strict=True))
        if timing.tokens != serial.tokens or timing.gap > (1e-3 if exact else 0.1) or (exact and not same):
            raise SystemExit(f"{mode} mode computes something else: {timing}, against {serial}")


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch")
    arguments = parser.parse_args()
    compute, ranks = choose_compute(RunConfig()), rank_count(RunConfig())
    gpu, workload = compute.device.type == "cuda", workload_for(compute, arguments.quick)
    if (
        gpu and not arguments.quick
    ):  # 32 problems a GPU is the recipe on 8; the torch engine is too slow for its lengths
        workload = replace(workload, problems=32, scale=1.0 if arguments.engine == "vllm" else 1 / 8)
    turns = 1 if gpu or arguments.quick else 3
    settings = {"run.steps": 6, "schedule.verifier_warmup": 0, "generator.format_weight": 1.0}
    settings["algorithm.problems"] = workload.problems * ranks
    for role, prompt in (("generator", 2048), ("verifier", 4096)):
        limits = {"max_prompt_tokens": prompt * workload.scale, "max_response_tokens": 2048 * workload.scale}
        settings |= {f"{role}.lr": STILL.lr} | {f"{role}.{key}": round(n) for key, n in limits.items()}
    with tempfile.TemporaryDirectory() as folder:
        config, jobs = Config(RunConfig(folder)).changed(settings), {}
        prompters = {role: ScriptedPrompter(role, workload.scale) for role in config.roles}
        try:
            engine = choose_engine(EngineConfig(arguments.engine), compute)
            source = workload.model(Path(folder) / "model", compute)
            for mode in MODES:
                changes = {"schedule.mode": mode, "algorithm.importance_cap": OFF_POLICY_CAP * (mode == "async")}
                jobs[mode] = planned_job(config.changed(changes), source, PROBLEMS, prompters, engine)
        except InputError as error:
            raise SystemExit(f"error: {error}") from None
        torch.cuda.empty_cache()
        from benchmarks.overlap import race_modes  # by its module's name, which the ranks can import

        timings = launch(config.run, race_modes, jobs, workload.scale, turns)
    require_same_work(timings, exact=compute.dtype == torch.float32)
    ratios = {mode: timings["serial"].seconds / timing.seconds for mode, timing in timings.items()}
    rows = [
        {
            "mode": mode,
            "sharing": jobs[mode].config.memory.sharing,
            "seconds_a_cycle": timing.seconds,
            "tokens_per_second": timing.tokens / timing.seconds,
            "time_ratio": ratios[mode],
        }
        for mode, timing in timings.items()
    ]
    size = f"{config.algorithm.problems} problems, lengths x {workload.scale:.3g}, ranks: {ranks}"
    harness.print_table(f"A 3:1 cycle on the {engine} engine: {workload.name}, {size}", rows)
    figures = {"model": workload.name, "engine": engine, "ranks": ranks, "rows": rows}
    harness.finish(arguments, compute, figures | {"time_ratio": ratios["overlap"], "async_ratio": ratios["async"]})


if __name__ == "__main__":
    main()
