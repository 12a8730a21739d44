"""Simulates the real scheduler on a virtual clock, and compares it with the planner's estimate and a lower bound.

Nothing is measured. It simulates one cycle of the paper's recipe with 7B models, at the planner's settings, with 2,560
Gbit/s per node. The engines and the trainer are cost models, which take turns on their GPU unless MPS runs. The bound
is the critical path, or without MPS the busiest GPU's work if that is longer.
"""

import json
import os
from collections.abc import Mapping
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
_MODEL_INFOS = dict.fromkeys(ROLES, find_model_info("Qwen/Qwen2.5-7B"))


def simulate(
    ranks: int,
    mode: str,
    steps: int,
    mps: bool = False,
    per_wake: int = 1,
    sharing: str = "auto",
    changes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Simulate the first steps of the recipe, with these config `changes`, and return a table row.

    The verifier's step comes first, so that it shares a rollout phase with the next step, as in the middle of a run.
    """
    schedule = {"verifier_warmup": 1, "mode": mode, "steps_per_wake": per_wake}
    memory = {"sharing": sharing, "network_gbit": NETWORK_GBIT}
    config = build_config({"run.steps": steps, "schedule": schedule, "memory": memory}).with_overrides(changes or {})
    hardware = Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40, concurrent=mps)
    plan = require_fitting_plan(config, _MODEL_INFOS, hardware)
    cluster = Cluster(config, _MODEL_INFOS, hardware, plan=plan.plan)
    first, *_ = all_ranks = cluster.run()
    bound = max(0 if mps else max(rank.ledger.work for rank in all_ranks), CriticalPath(cluster).measure(first.results))
    return {
        "mode": mode,
        "ranks": ranks,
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


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    steps = 2 if arguments.quick else 4
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # The threads take turns, which is slow across cores.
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
    harness.print_table("The default plan is predicted to be this many times as fast as", gains)
    if arguments.json:
        results = {"simulation": True, "quick": arguments.quick, "rows": rows, "default_over_serial": over_serial}
        print(json.dumps(results))


if __name__ == "__main__":
    main()
