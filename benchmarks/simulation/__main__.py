"""A simulation, not a measurement: the real scheduler on a virtual clock, beside the planner and a lower bound.

One cycle of the paper's recipe with 7B models, at the planner's settings, with 2,560 Gbit a node. Engines and trainer
are cost models that take turns on their GPU unless MPS runs. The bound is the critical path, or without MPS the
busiest GPU's work if that is longer.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from benchmarks import harness
from benchmarks.simulation.bound import critical_path
from benchmarks.simulation.cluster import Cluster
from tango_fast.config.load import build_config
from tango_fast.config.schema import ROLES
from tango_fast.model.find import find_model_info
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.planning.hardware import GIB, Hardware

RANKS = (8, 16, 32)
NETWORK_GBIT = 2560  # eight 400 Gbit cards a node, at four fifths of their rate
_SHAPES = dict.fromkeys(ROLES, find_model_info("Qwen/Qwen2.5-7B"))


def simulate(
    ranks: int,
    mode: str,
    steps: int,
    mps: bool = False,
    per_wake: int = 1,
    sharing: str = "auto",
    changes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The verifier's step comes first, so that it shares its wake with the next, as in the middle of a run."""
    schedule = {"verifier_warmup": 1, "mode": mode, "steps_per_wake": per_wake}
    memory = {"sharing": sharing, "network_gbit": NETWORK_GBIT}
    config = build_config({"run.steps": steps, "schedule": schedule, "memory": memory}).with_overrides(changes or {})
    hardware = Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40, concurrent=mps)
    plan = require_fitting_plan(config, _SHAPES, hardware)
    cluster = Cluster(config, _SHAPES, hardware, plan=plan.plan)
    first, *_ = everyone = cluster.run()
    bound = max(0 if mps else max(rank.ledger.work for rank in everyone), critical_path(cluster, first.results))
    return {
        "mode": mode,
        "ranks": ranks,
        "mps": mps,
        "steps_per_wake": per_wake,
        "sharing": cluster.plan.sharing,
        "split": cluster.plan.split,
        "engine_passes": sum(sum(work.passes for work in result.work.values()) for result in first.results),
        "simulated_seconds": first.seconds,
        "planned_seconds": plan.total_seconds - plan.checkpoint_seconds,
        "critical_path": bound,
        "over_the_bound": first.seconds / bound,
    }


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    steps = 2 if arguments.quick else 4
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # its threads take turns, which is slow between cores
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
    gains = [{"ranks": n, "serial": over_serial[n]} for n in over_serial]
    harness.print_table("The default plan is predicted to be this many times as fast as", gains)
    if arguments.json:
        figures = {"default_over_serial": over_serial}
        print(json.dumps({"simulation": True, "quick": arguments.quick, "rows": rows} | figures))


if __name__ == "__main__":
    main()
