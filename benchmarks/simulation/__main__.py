"""Simulates the real scheduler on a virtual clock, and compares it with the planner's estimate and a lower bound.

Nothing is measured. It simulates one cycle of the paper's recipe at the planner's settings, with 2,560 Gbit/s per
node. The engines and the trainer are cost models, which take turns on their GPU unless MPS runs. The bound is the
critical path, or without MPS the busiest GPU's work if that is longer.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import harness
from benchmarks.cycles import count_engine_passes
from benchmarks.simulation.bound import CriticalPath
from benchmarks.simulation.cluster import Cluster
from tango_fast.config.load import build_config
from tango_fast.config.schema import ROLES
from tango_fast.model.find import find_model_info
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.planning.hardware import GIB, Hardware

RANKS = (8, 16, 32)
NETWORK_GBIT = 2560  # A node has eight 400 Gbit/s cards, which reach four fifths of that rate.
# Each case of `--tensor-parallel` gives the size of Qwen2.5 in each role, the ranks, and the engine sizes to compare.
TENSOR_PARALLEL_CASES = ((("7B", "7B"), 32, (1, 2, 4)), (("32B", "32B"), 32, (1, 4, 8)), (("72B", "7B"), 64, (4,)))


def simulate(
    ranks: int,
    mode: str,
    steps: int,
    mps: bool = False,
    per_wake: int = 1,
    sharing: str = "auto",
    changes: Mapping[str, Any] | None = None,
    models: Sequence[str] = ("7B", "7B"),
) -> dict[str, Any]:
    """Simulate the first steps of the recipe, with these config `changes`, and return a table row.

    The verifier's step comes first, so that it shares a rollout phase with the next step, as in the middle of a run.
    """
    schedule = {"verifier_warmup": 1, "mode": mode, "steps_per_wake": per_wake}
    memory = {"sharing": sharing, "network_gbit": NETWORK_GBIT}
    values = {"run.steps": steps, "schedule": schedule, "memory": memory, "engine.tensor_parallel": 1}
    config = build_config(values).with_overrides(changes or {})
    infos = {role: find_model_info(f"Qwen/Qwen2.5-{size}") for role, size in zip(ROLES, models, strict=True)}
    hardware = Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40, concurrent=mps)
    plan = require_fitting_plan(config, infos, hardware)
    cluster = Cluster(config, infos, hardware, plan=plan.plan)
    first, *_ = all_ranks = cluster.run()
    bound = max(0 if mps else max(rank.ledger.work for rank in all_ranks), CriticalPath(cluster).measure(first.results))
    return {
        "mode": mode,
        "ranks": ranks,
        "tensor_parallel": cluster.plan.tensor_parallel,
        "mps": mps,
        "steps_per_wake": per_wake,
        "sharing": cluster.plan.sharing,
        "split": cluster.plan.split,
        "engine_passes": count_engine_passes(first.results),
        "simulated_seconds": first.seconds,
        "planned_seconds": plan.total_seconds - plan.checkpoint_seconds,
        "critical_path": bound,
        "over_the_bound": first.seconds / bound,
    }


def compare_tensor_parallel(steps: int) -> dict[str, Any]:
    """Simulate engines of several sizes for each of `TENSOR_PARALLEL_CASES`, print a table, and return the results."""
    rows = []
    for models, ranks, sizes in TENSOR_PARALLEL_CASES:
        runs = [simulate(ranks, "overlap", steps, changes={"engine.tensor_parallel": n}, models=models) for n in sizes]
        for run in runs:
            gain = runs[0]["simulated_seconds"] / run["simulated_seconds"] if sizes[0] == 1 else None
            rows.append({"models": " and ".join(models), **run, "over_one_gpu_engines": gain})
    harness.print_table(f"A simulation of {steps} steps of the paper's recipe, with engines of several sizes", rows)
    return {"rows": rows}


def compare_schedules(steps: int) -> dict[str, Any]:
    """Simulate each schedule with 7B models and engines on one GPU, print two tables, and return the results."""
    rows = []
    over_serial = {}
    for ranks in RANKS:
        serial = simulate(ranks, "serial", steps)
        default = simulate(ranks, "overlap", steps)
        over_serial[str(ranks)] = serial["simulated_seconds"] / default["simulated_seconds"]
        rows += [serial, default]
    rows += [simulate(8, "overlap", steps, sharing="engines"), simulate(8, "overlap", steps, mps=True)]
    rows.append(simulate(8, "overlap", steps, per_wake=4))
    rows.append(simulate(8, "overlap", steps, changes={"schedule.split": True}))
    harness.print_table(f"A simulation of {steps} steps of the paper's recipe", rows)
    gains = [{"ranks": ranks, "serial": gain} for ranks, gain in over_serial.items()]
    harness.print_table(
        "With engines on one GPU, the planner's choice is predicted to be this many times as fast as", gains
    )
    return {"rows": rows, "default_over_serial": over_serial}


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--tensor-parallel", action="store_true", help="compare engine sizes, from 7B to 72B")
    arguments = parser.parse_args()
    steps = 2 if arguments.quick else 4
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # The threads take turns, which is slow across cores.
    results = compare_tensor_parallel(steps) if arguments.tensor_parallel else compare_schedules(steps)
    if arguments.json:
        print(json.dumps({"simulation": True, "quick": arguments.quick, **results}))


if __name__ == "__main__":
    main()
