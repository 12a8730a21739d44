"""A simulation, not a measurement: the real scheduler on a virtual clock, against the critical path.

Two cycles of the paper's recipe with 7B models, at the planner's settings. Engines and trainer are cost
models that do not slow each other, so this shows what the scheduling loses, not what a GPU would take.
"""

import json
from typing import Any

from benchmarks import harness
from benchmarks.simulation.bound import critical_path
from benchmarks.simulation.cluster import Cluster
from tango_fast.config import Config
from tango_fast.model.known import find_shape
from tango_fast.planning.footprint import GIB, Hardware
from tango_fast.preflight import fitting_plan


def simulate(ranks: int, mode: str, steps: int) -> dict[str, Any]:
    config = Config().changed({"run.steps": steps, "schedule.verifier_warmup": 1, "schedule.mode": mode})
    shapes, hardware = dict.fromkeys(config.roles, find_shape("Qwen/Qwen2.5-7B")), Hardware(ranks, 8, 80 * GIB, 2**40)
    cluster = Cluster(config.changed(fitting_plan(config, shapes, hardware).settings), shapes, hardware)
    first = cluster.run()[0]
    bound = critical_path(cluster, first.results)
    row = {"mode": mode, "ranks": ranks, "sharing": cluster.config.memory.sharing}
    return row | {"simulated_seconds": first.seconds, "critical_path": bound, "over_the_bound": first.seconds / bound}


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    steps = 2 if arguments.quick else 8
    rows = [simulate(ranks, mode, steps) for ranks in (8, 32) for mode in ("serial", "overlap")]
    harness.print_table(f"A simulation of {steps} steps of the paper's recipe", rows)
    if arguments.json:
        print(json.dumps({"simulation": True, "quick": arguments.quick, "rows": rows}))


if __name__ == "__main__":
    main()
