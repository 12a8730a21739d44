"""Times a complete Tango cycle on one device, sampling included, against the released recipe's way of running it.

The rival is our own rewrite of that recipe, on the same engines. In every step it wakes the generator, samples and
puts it to sleep, does the same with the verifier, and then runs benchmarks.plain's update with full recomputation.
It uses the micro-batch size that is fastest for it. Ours uses the planner's settings in serial mode. On a CPU a last
row adds overlap, which fills a core that the engine leaves idle; a GPU has no such gain.
The results are the median and range of three cycles.
"""

import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks import cycles, harness
from benchmarks.plain import plain_update
from benchmarks.workload import ScriptedSampler, set_budget
from tango_fast.algorithm.schedule import plan_step, version_at
from tango_fast.commands.plan_measure import Cycle, timed_cycles, timed_steps, warm_up_steps
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.job import Job
from tango_fast.config.schema import Config, RunConfig
from tango_fast.planning.lengths import expected_lengths
from tango_fast.records import FinishedEpisodes, Group, StepPlan, StepResult, UpdateStats
from tango_fast.rollout.episodes import Rollout
from tango_fast.rollout.manager import RolloutManager
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime.distributed import World, single_process_world

RELEASED = "released recipe"
OURS = "ours"
FOUR_STEPS = "ours, 4 steps per rollout phase (an approximation)"
CPU_OVERLAP = "ours, with overlap (a gain only on a CPU)"
VARIANTS: dict[str, dict[str, Any]] = {
    RELEASED: cycles.SERIAL | {"generator.recompute_layers": 999, "verifier.recompute_layers": 999},
    OURS: cycles.SERIAL,
    FOUR_STEPS: cycles.SERIAL | cycles.FOUR_STEPS,
    CPU_OVERLAP: {"schedule.mode": "overlap"},
}
RATIO_KEYS = {OURS: "time_ratio", FOUR_STEPS: "four_steps_ratio", CPU_OVERLAP: "cpu_overlap_ratio"}


def sample_as_released(config: Config, plan: StepPlan, manager: RolloutManager) -> FinishedEpisodes:
    """Sample a step's episodes with one engine at a time, which is woken first and put to sleep afterwards."""
    colocator = manager.colocator
    workers = manager.workers
    requests = RequestTable(0, workers.engines, {}, workers.loop.notify)
    rollout = Rollout(config, plan, colocator.plan, workers, requests)
    workers.loop.call(rollout.start)
    colocator.prefetch(plan.role)
    for role in workers.samplers:
        colocator.wake(role, version_at(config, role, plan.step), busy=())
        workers.loop.call(partial(requests.release, role, [plan.step]))
        colocator.resume_engines([role])
        while workers.loop.call(rollout.busy_roles) or (role == "verifier" and rollout.unfinished):
            workers.loop.wait(0.01)
        colocator.sleep(role)
    return workers.loop.call(rollout.take_finished)


def time_released_cycles(budgets: Sequence[int], world: World, job: Job) -> harness.Turns[Cycle]:
    """Yield timed cycles of the released recipe, as `timed_cycles` does for ours.

    The warm-up steps also choose each role's fastest micro-batch size from `budgets`.
    """
    config = job.config
    results = []
    seconds = 0.0
    with build_trainer(world, job) as trainer:
        colocator = trainer.rollouts.colocator
        samplers = trainer.rollouts.workers.samplers
        for role, sampler in samplers.items():
            samplers[role] = ScriptedSampler(**vars(sampler), length=expected_lengths(config, role).sample)

        def update(plan: StepPlan, groups: Sequence[Group], budget: int) -> float:
            set_budget(trainer.policies[plan.role], budget)
            return plain_update(trainer.policies[plan.role], groups, config.algorithm, plan.alpha)

        fastest = {}
        for step in count(1):
            began = time.perf_counter()
            plan = plan_step(config, step)
            batch = sample_as_released(config, plan, trainer.rollouts)
            work = trainer.rollouts.collect_engine_work()
            update_at_size = partial(update, plan, trainer.scorer.score(plan, batch))
            trainer.scorer.score_batch(plan, batch.episodes)
            colocator.reserve_for_update(())
            colocator.resume_engines((), with_trainer=True)
            if step in warm_up_steps(config):
                fastest[plan.role] = harness.find_fastest_size(update_at_size, budgets, world.compute.device)
            else:
                grad_norm = update_at_size(fastest[plan.role])
                stats = UpdateStats(0, grad_norm, 0, 0, 0, 0, 0, 0, 0, optimizer_steps=1, skipped_steps=0, flops=0)
                results.append(StepResult(plan, batch.episodes, stats, {}, work))
                seconds += time.perf_counter() - began
            colocator.training = False
            if len(results) == len(timed_steps(config)):
                yield Cycle(seconds, results)
                results = []
                seconds = 0.0


def main() -> None:
    arguments = cycles.parse_arguments(__doc__)
    workload, turns = cycles.choose_size(arguments)
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        variants = {name: {"run.processes": 1, **changes} for name, changes in VARIANTS.items()}
        if world.compute.device.type == "cuda":
            variants = {name: variants[name] for name in (RELEASED, OURS)}
        jobs = cycles.plan_jobs(workload, arguments.engine, 1, Path(folder), variants)
        entrants: dict[str, cycles.Entrant] = {name: (timed_cycles, job) for name, job in jobs.items()}
        entrants[RELEASED] = (partial(time_released_cycles, workload.budgets), jobs[RELEASED])
        timed = cycles.time_cycles(world, entrants, turns)
    exact = world.compute.dtype == torch.float32
    cycles.require_same_work({name: timed[name] for name in timed if name != FOUR_STEPS}, exact)
    rows = cycles.make_rows(timed, jobs)
    size = f"{workload.problems} problems, lengths x {workload.scale:.3g}"
    harness.print_table(f"A 3:1 cycle on the {arguments.engine} engine: {workload.name}, {size}", rows)
    results = {"model": workload.name, "engine": arguments.engine, "turns": turns, "rows": rows}
    for row in rows[1:]:
        results |= harness.copy_time_ratio(row, RATIO_KEYS[row["mode"]])
    harness.print_footer(arguments, world.compute, results)


if __name__ == "__main__":
    main()
