"""Times a complete outcome-only GRPO step (sample, reward, reference pass, update), ours against TRL's GRPOTrainer.

Both get the same model, prompts, ragged response lengths and β, and neither recomputes activations.
Both sample with vLLM where it is installed, TRL in its colocated mode, and otherwise with torch.
TRL's first step is replayed through our update, and the gradients must agree. Ours runs in serial mode.
A pilot run finds each side's fastest micro-batch size. On a CPU those two then take turns until the ratio's 95%
interval is no wider than 10%. A GPU holds one side at a time, so there the pilot's turns are the result.
"""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks import harness
from benchmarks.peers_trl import BETA, MAX_TURNS, TRL, FirstStep, Setup, StepTime, Times, time_trl_steps
from benchmarks.update import (
    FIXED_WEIGHTS,
    MatmulCounter,
    capture_gradient,
    our_update,
    perturb_weights,
)
from benchmarks.workload import (
    GROUP_SIZE,
    PROBLEM_FIT,
    SOLUTION_FIT,
    TEMPLATE_TOKENS,
    ScriptedSampler,
    Workload,
    choose_workload,
    set_budget,
)
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.job import Job, Models
from tango_fast.commands.startup.preflight import choose_engine, detect_hardware
from tango_fast.config.schema import AlgorithmConfig, Config, EngineConfig, GeneratorConfig, RunConfig, VerifierConfig
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.records import Problem
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.text.prompts import Prompter
from tango_fast.trainer.policy import Policy

OURS = "ours"
MIN_TURNS = 8
STUDENTS_T = 2.365  # This is the value for a 95% interval from MIN_TURNS samples.

Timings = Mapping[str, Sequence[Times]]  # This holds every turn of each entrant.


def draw_prompts_and_lengths(workload: Workload) -> tuple[list[str], list[int]]:
    """Return random prompts that share a template, and the lengths of all their responses."""
    rng = np.random.default_rng(0)

    def draw_text(length: int) -> str:
        return "".join(map(chr, rng.integers(ord("A"), ord("Z") + 1, length)))

    template = draw_text(round(TEMPLATE_TOKENS["generator"] * workload.scale))
    prompts = [template + draw_text(length) for length in workload.draw_lengths(PROBLEM_FIT, workload.problems, rng)]
    return prompts, workload.draw_lengths(SOLUTION_FIT, workload.problems * GROUP_SIZE, rng)


def make_job(setup: Setup) -> Job:
    """Return a job of outcome-only GRPO on the setup's prompts, whose model never stops a response by itself."""
    template = setup.folder / "template.txt"
    template.write_text("{problem}")
    generator = GeneratorConfig(
        template=str(template), lr=FIXED_WEIGHTS.lr, grad_clip=FIXED_WEIGHTS.grad_clip, recompute_layers=0
    )
    longest_prompt = max(map(len, setup.prompts))
    generator = replace(generator, max_prompt_tokens=longest_prompt, max_response_tokens=max(setup.lengths))
    algorithm = AlgorithmConfig(problems=len(setup.prompts), kl_coef=BETA, entropy_coef=0.0)
    run = RunConfig(str(setup.folder), processes=1)
    config = Config(run, generator=generator, verifier=VerifierConfig(enabled=False), algorithm=algorithm)
    # TRL does not use speculative decoding, so neither do we.
    config = config.with_overrides({"schedule.mode": "serial", "engine.speculation": False})
    _, hardware = detect_hardware(config.with_overrides({"engine.kind": setup.engine}))
    plan = require_fitting_plan(config, {"generator": ModelInfo(setup.source.config)}, hardware)
    prompter = Prompter(config, "generator", setup.source.tokenizer(), ())
    models = Models({"generator": replace(setup.source, stop_ids=())}, {"generator": prompter}, setup.engine, plan)
    return Job(config, Problems.store([Problem(prompt, "0") for prompt in setup.prompts]), models, config.hooks)


def time_our_steps(
    world: World, setup: Setup, budgets: Sequence[int], check: Callable[[Policy, AlgorithmConfig], None]
) -> harness.Turns[Times]:
    """Start our trainer, call `check` on its policy, warm up, and time a step at each micro-batch size per turn."""
    job = make_job(setup)
    lengths = cycle(setup.lengths)
    step_numbers = count(1)
    with build_trainer(world, job) as trainer:
        policy = trainer.policies["generator"]
        samplers = trainer.rollouts.workers.samplers
        samplers["generator"] = ScriptedSampler(**vars(samplers["generator"]), length=lambda seed: next(lengths))
        perturb_weights(policy.model)
        set_budget(policy, budgets[0])
        check(policy, job.config.algorithm)

        def time_step(budget: int) -> StepTime:
            set_budget(policy, budget)
            trainer.trace.take()
            began = time.perf_counter()
            tokens = trainer.step(next(step_numbers)).stats.tokens  # A step waits for the device before it returns.
            seconds = time.perf_counter() - began
            if tokens != sum(setup.lengths):
                raise SystemExit("our engine did not sample the scripted lengths")
            return StepTime(seconds, seconds - trainer.trace.take().seconds["update"])

        time_step(budgets[0])
        while True:
            yield {(OURS, budget): time_step(budget) for budget in budgets}


@dataclass
class GradientCheck:
    """Replays TRL's first step through our update, to compare the two gradients and FLOP counts."""

    first_step: FirstStep | None = None
    error: float = 0.0
    flops: dict[str, int] = field(default_factory=dict)

    def record(self, first_step: FirstStep) -> None:
        self.first_step = first_step
        self.flops[TRL] = first_step.flops

    def replay(self, policy: Policy, algorithm: AlgorithmConfig) -> None:
        """Train our policy on the recorded groups, and exit unless its gradient agrees with TRL's."""
        assert self.first_step
        with MatmulCounter() as counter:
            gradient = capture_gradient(policy, partial(our_update, policy, self.first_step.groups, algorithm, 0.0))
        self.flops[OURS] = counter.flops
        # In fp32, the remaining error comes from TRL adding 1e-4 to a group's std where the paper adds 1e-6.
        tolerance = 1e-3 if policy.world.compute.dtype == torch.float32 else 0.1
        self.error = harness.require_same(TRL, gradient, self.first_step.gradient, tolerance)


def pick_fastest(timings: Timings, trainer: str) -> tuple[int, list[StepTime]]:
    """Return the trainer's micro-batch size with the best median time, and the steps taken at that size."""
    steps = {key: [turn[key] for turn in turns] for turns in timings.values() for key in turns[0]}
    by_size = {size: steps[name, size] for name, size in steps if name == trainer}
    return min(by_size.items(), key=lambda item: median(step.seconds for step in item[1]))


def compute_ratios(timings: Timings, part: str = "seconds") -> list[float]:
    """Return TRL's time divided by ours in each turn, with each side at its fastest size. `part` is StepTime's."""
    pairs = zip(pick_fastest(timings, TRL)[1], pick_fastest(timings, OURS)[1], strict=True)
    return [getattr(theirs, part) / getattr(ours, part) for theirs, ours in pairs]


def compute_interval(timings: Timings) -> list[float] | None:
    """Return the 95% confidence interval of the ratios' geometric mean, or None if there are too few turns."""
    logs = np.log(compute_ratios(timings))
    if len(logs) < MIN_TURNS:
        return None
    margin = STUDENTS_T * logs.std(ddof=1) / len(logs) ** 0.5
    return np.exp([logs.mean() - margin, logs.mean() + margin]).tolist()


def is_interval_narrow(timings: Timings) -> bool:
    low, high = compute_interval(timings) or (1, np.inf)
    return high / low <= 1.1


def summarize_timings(timings: Timings, flops: Mapping[str, int]) -> dict[str, Any]:
    """Return a table row for each trainer at its fastest micro-batch size, and the ratios of their times."""
    rows = []
    for trainer, unit in ((TRL, "sequences"), (OURS, "tokens")):
        size, steps = pick_fastest(timings, trainer)
        row = {"trainer": trainer, "micro_batch": f"{size} {unit}", "update_tflop": flops[trainer] / 1e12}
        for part in ("seconds", "sampling", "update"):
            row |= harness.summarize(part, [getattr(step, part) for step in steps])
        rows.append(row)
    return (
        {"rows": rows, "turns": len(steps), "trl_ratio_interval": compute_interval(timings)}
        | harness.summarize("trl_ratio", compute_ratios(timings))
        | harness.summarize("sampling_ratio", compute_ratios(timings, "sampling"))
        | harness.summarize("update_ratio", compute_ratios(timings, "update"))
    )


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--engine", choices=["auto", "torch", "vllm"], default="auto")
    arguments = parser.parse_args()
    compute = choose_compute(RunConfig())
    if not find_spec("trl"):
        raise SystemExit("TRL is not installed, so there is nothing to compare with: pip install '.[bench]'")
    try:
        engine = choose_engine(EngineConfig(arguments.engine), compute)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    workload = choose_workload(compute, arguments.quick)
    trl_sizes = [5] if arguments.quick else [2, 5, 10, 20]
    budgets = workload.budgets
    if compute.device.type == "cuda" and not arguments.quick:
        # Neither side could hold more without recomputation, and gpu_check limits the time. On an H100, TRL was slower
        # with 5 sequences, and took 75 GiB with 10.
        workload = replace(workload, problems=8, scale=1 / 3)
        trl_sizes = [10]
        budgets = budgets[:2]
    check = GradientCheck()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        source = workload.write_model(Path(folder, "model"), compute)
        setup = Setup(source, *draw_prompts_and_lengths(workload), compute, engine, Path(folder))

        def make_entrants(trl_sizes: Sequence[int], budgets: Sequence[int]) -> dict[str, harness.Turns[Times]]:
            theirs = {str(size): time_trl_steps(setup, size, check.record) for size in trl_sizes}
            return theirs | {OURS: time_our_steps(world, setup, budgets, check.replay)}

        pilot_turns = 1 if arguments.quick else harness.TURNS
        timings = harness.take_turns(make_entrants(trl_sizes, budgets), compute.device, pilot_turns)
        if compute.device.type == "cpu" and not arguments.quick:
            finalists = make_entrants([pick_fastest(timings, TRL)[0]], [pick_fastest(timings, OURS)[0]])
            timings = harness.take_turns(finalists, compute.device, MAX_TURNS, is_interval_narrow)
    results = summarize_timings(timings, check.flops)
    title = f"A GRPO step: {workload.name}, {workload.problems} problems x {GROUP_SIZE}, lengths x {workload.scale:.3g}"
    harness.print_table(f"{title}; both sample with {engine}", results["rows"])
    harness.print_table("TRL's time over ours", [{name: value for name, value in results.items() if name != "rows"}])
    print(f"The gradients differ by {check.error:.1e}.")
    results |= {"model": workload.name, "engine": engine, "gradient_error": check.error}
    harness.print_footer(arguments, compute, results | {"response_tokens": sum(setup.lengths)})


if __name__ == "__main__":
    main()
