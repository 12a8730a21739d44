"""Times complete Tango cycles with long-tailed lengths, in the three schedule modes, on every GPU of this machine.

The real scheduler, engines and trainer run, with the planner's settings for each mode. The weights are random and do
not change, so all modes do the same work. No solution has an answer, so the graders are idle.
In every mode, steps that sample from the same weights share a rollout phase, and the engines are idle when the clock
starts and stops. On a CPU, whatever is running has all the cores, which in serial mode is each part in turn.
The results are the median and range of three cycles.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import cycles, harness
from tango_fast.commands.plan_measure import timed_cycles
from tango_fast.config.schema import RunConfig
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import launch, rank_count

MODES: dict[str, Any] = {
    "serial": cycles.SERIAL,
    "overlap": {"schedule.mode": "overlap"},
    "async": cycles.ASYNC,
}


def main() -> None:
    arguments = cycles.parse_arguments(__doc__)
    compute = choose_compute(RunConfig())
    ranks = rank_count(RunConfig())
    workload, turns = cycles.choose_size(arguments)
    with tempfile.TemporaryDirectory() as folder:
        jobs = cycles.plan_jobs(workload, arguments.engine, ranks, Path(folder), MODES)
        entrants = {mode: (timed_cycles, job) for mode, job in jobs.items()}
        timed = launch(RunConfig(), cycles.time_cycles, entrants, turns)
    cycles.require_same_work(timed, exact=compute.dtype == torch.float32)
    _, overlap, asynchronous = rows = cycles.make_rows(timed, jobs)
    size = f"{workload.problems * ranks} problems, lengths x {workload.scale:.3g}, ranks: {ranks}"
    harness.print_table(f"A 3:1 cycle on the {arguments.engine} engine: {workload.name}, {size}", rows)
    results = {"model": workload.name, "engine": arguments.engine, "ranks": ranks, "turns": turns, "rows": rows}
    results |= harness.copy_time_ratio(overlap)
    results |= harness.copy_time_ratio(asynchronous, "async_ratio")
    harness.print_footer(arguments, compute, results)


if __name__ == "__main__":
    main()
