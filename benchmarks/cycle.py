"""A whole Tango cycle, sampling included, against the released recipe's way of running it, on one device.

The rival is our own rewrite of that recipe, on the same engines. In every step it wakes the generator, samples and
puts it to sleep, does the same with the verifier, and then runs benchmarks.plain's update with full recomputation.
It has the micro-batch size that is fastest for it. Ours has the planner's settings in serial mode. On a CPU a last
row adds the overlap, which fills a core that the engine leaves idle; a GPU has no such gain.
Figures are the median and range of three cycles.
"""

import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks import cycles, harness
from benchmarks.plain import plain_update
from benchmarks.workload import ScriptedSampler
from tango_fast.algorithm.schedule import plan_step, version_at
from tango_fast.commands.plan_measure import Cycle, timed_cycles, timed_steps, warm_up_steps
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.startup.job import Job
from tango_fast.config.schema import RunConfig
from tango_fast.planning.lengths import expected_lengths
from tango_fast.records import StepResult, UpdateStats
from tango_fast.rollout.episodes import Rollout
from tango_fast.rollout.requests import RequestTable
from tango_fast.runtime.distributed import World, single_process_world

RELEASED = "released recipe"
OURS = "ours"
TRADE = "ours, four steps a wake (a trade)"
CPU_OVERLAP = "ours, with overlap (a CPU's gain only)"
VARIANTS: dict[str, dict[str, Any]] = {
    RELEASED: cycles.SERIAL | {"generator.recompute_layers": 999, "verifier.recompute_layers": 999},
    OURS: cycles.SERIAL,
    TRADE: cycles.SERIAL | cycles.FOUR_STEPS,
    CPU_OVERLAP: {"schedule.mode": "overlap"},
}
RATIOS = {OURS: "time_ratio", TRADE: "four_steps_ratio", CPU_OVERLAP: "cpu_overlap_ratio"}


def released_cycles(budgets: tuple[int, ...], world: World, job: Job) -> harness.Turns[Cycle]:
    config = job.config
    results = []
    seconds = 0.0
    with build_trainer(world, job) as trainer:
        colocator = trainer.rollouts.colocator
        workers = trainer.rollouts.workers
        for role, sampler in workers.samplers.items():
            workers.samplers[role] = ScriptedSampler(**vars(sampler), length=expected_lengths(config, role).sample)
        for step in count(1):
            began = time.perf_counter()
            plan = plan_step(config, step)
            requests = RequestTable(0, workers.engines, {}, workers.loop.notify)
            rollout = Rollout(config, plan, job.plan, workers, requests)
            workers.loop.call(rollout.start)
            colocator.prefetch(plan.role)
            for role in workers.samplers:
                colocator.wake(role, version_at(config, role, step), busy=())
                workers.loop.call(partial(requests.release, role, [step]))
                colocator.resume_engines([role])
                while workers.loop.call(rollout.busy_roles) or (role == "verifier" and rollout.unfinished):
                    workers.loop.wait(0.01)
                colocator.sleep(role)
            arrived = workers.loop.call(rollout.take_finished)
            passes = trainer.rollouts.collect_engine_work()
            groups = trainer.scorer.score(plan, arrived)
            trainer.scorer.score_batch(plan, arrived.episodes)
            policy = colocator.policies[plan.role]
            colocator.reserve_for_update(())
            colocator.resume_engines((), with_trainer=True)
            if step in warm_up_steps(config):  # these also choose the role's micro-batch size
                times = {}
                for budget in budgets:
                    policy.plan = replace(policy.plan, micro_batch_tokens=budget)
                    times[budget] = harness.seconds(
                        partial(plain_update, policy, groups, config.algorithm, plan.alpha), world.compute.device
                    )
                policy.plan = replace(policy.plan, micro_batch_tokens=min(times, key=times.__getitem__))
            else:
                stats = UpdateStats(
                    0, plain_update(policy, groups, config.algorithm, plan.alpha), 0, 0, 0, 0, 0, 0, 0, 1, 0, 0
                )
                results.append(StepResult(plan, arrived.episodes, stats, {}, passes))
                seconds += time.perf_counter() - began
            colocator.training = False
            if len(results) == len(timed_steps(config)):
                yield Cycle(seconds, results)
                results = []
                seconds = 0.0


def main() -> None:
    arguments = cycles.parse(__doc__)
    workload, turns = cycles.sized(arguments)
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        variants = {name: {"run.processes": 1, **changes} for name, changes in VARIANTS.items()}
        if world.compute.device.type == "cuda":
            del variants[CPU_OVERLAP]
        jobs = cycles.planned_jobs(workload, arguments.engine, 1, Path(folder), variants)
        entrants: dict[str, cycles.Entrant] = {name: (timed_cycles, job) for name, job in jobs.items()}
        entrants[RELEASED] = (partial(released_cycles, workload.budgets), jobs[RELEASED])
        timed = cycles.race(world, entrants, turns)
    exact = world.compute.dtype == torch.float32
    cycles.require_same_work({name: each for name, each in timed.items() if name != TRADE}, exact)
    rows = cycles.rows_of(timed, jobs)
    size = f"{workload.problems} problems, lengths x {workload.scale:.3g}"
    harness.print_table(f"A 3:1 cycle on the {arguments.engine} engine: {workload.name}, {size}", rows)
    figures = {"model": workload.name, "engine": arguments.engine, "turns": turns, "rows": rows}
    for row in rows[1:]:
        figures |= harness.renamed(row, "time_ratio", RATIOS[row["mode"]])
    harness.finish(arguments, world.compute, figures)


if __name__ == "__main__":
    main()
