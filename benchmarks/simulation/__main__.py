"""A simulation, not a measurement: the real scheduler on a virtual clock, beside the planner and a lower bound.

One cycle of the paper's recipe with 7B models, at the planner's settings. Engines and trainer are cost models
that take turns on their GPU unless MPS runs. The bound is the critical path, or without MPS the busiest GPU's work
if that is longer.
"""

import json
import os
from typing import Any

from benchmarks import harness
from benchmarks.simulation.bound import critical_path
from benchmarks.simulation.cluster import Cluster
from tango_fast.config_file import build_config
from tango_fast.launch.preflight import fitting_plan
from tango_fast.model.known import find_shape
from tango_fast.planning.footprint import GIB, Hardware


def simulate(
    ranks: int, mode: str, steps: int, mps: bool = False, per_wake: int = 1, sharing: str = "auto"
) -> dict[str, Any]:
    schedule = {"verifier_warmup": 0, "mode": mode, "steps_per_wake": per_wake}
    config = build_config({"run.steps": steps, "schedule": schedule, "memory.sharing": sharing})
    shapes = dict.fromkeys(config.roles, find_shape("Qwen/Qwen2.5-7B"))
    plan = fitting_plan(config, shapes, Hardware(ranks, 8, 80 * GIB, 2**40, concurrent=mps))
    cluster = Cluster(config.changed(plan.settings), shapes, plan.hardware)
    first, *_ = everyone = cluster.run()
    bound = max(0 if mps else max(rank.ledger.work for rank in everyone), critical_path(cluster, first.results))
    return {
        "mode": mode,
        "ranks": ranks,
        "mps": mps,
        "steps_per_wake": per_wake,
        "sharing": cluster.config.memory.sharing,
        "engine_passes": sum(sum(result.passes.values()) for result in first.results),
        "simulated_seconds": first.seconds,
        "planned_seconds": plan.total_seconds,
        "critical_path": bound,
        "over_the_bound": first.seconds / bound,
    }


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    steps = 2 if arguments.quick else 4
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # its threads take turns, which is slow between cores
    rows = [simulate(ranks, mode, steps) for ranks in (8, 32) for mode in ("serial", "overlap")]
    rows += [simulate(8, "overlap", steps, sharing="engines"), simulate(8, "overlap", steps, mps=True)]
    rows.append(simulate(8, "overlap", steps, per_wake=4))
    harness.print_table(f"A simulation of {steps} steps of the paper's recipe", rows)
    if arguments.json:
        print(json.dumps({"simulation": True, "quick": arguments.quick, "rows": rows}))


if __name__ == "__main__":
    main()
