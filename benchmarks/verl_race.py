"""Times three generator updates and one verifier update, ours against verl's own FSDP2 engine.

Run it with `make bench-verl`, which installs verl. It first tunes verl: starting from the defaults, it tries each
option in turn and keeps those that are faster. Then four entrants race, each at its fastest micro-batch size. No
setting is timed before its gradients for both roles have matched ours.

verl_ratio                      verl's defaults, which recompute every layer, against ours without recomputation.
                                Our planner recomputes only what does not fit, which for the CPU's workload is nothing.
equal_recomputation_verl_ratio  verl's defaults against ours with every layer recomputed.
tuned_verl_ratio                verl's fastest settings against ours without recomputation.
"""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks import harness
from benchmarks.update import FIXED_WEIGHTS, MatmulCounter, Trainable, capture_gradient, perturb_weights, run_update
from benchmarks.verl_engine import VerlSettings, open_verl
from benchmarks.workload import QUICK, Workload, choose_workload
from tango_fast.config.schema import RunConfig
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.trainer.policy import Policy

TURNS = 5
VERL = "verl, defaults"
TUNED_VERL = "verl, tuned"
OURS_RECOMPUTING = "ours, full recomputation"
OURS = "ours, no recomputation"
# Each ratio divides the first entrant's time, or its FLOPs, by the second's.
RATIOS = {
    "verl": (VERL, OURS),
    "equal_recomputation_verl": (VERL, OURS_RECOMPUTING),
    "tuned_verl": (TUNED_VERL, OURS),
}
# These are changes to `VerlSettings`, in the order in which they are tried.
OPTIONS: dict[str, dict[str, Any]] = {
    "bypass the old-log-prob pass": {"bypass_mode": True},
    "no gradient checkpointing": {"enable_gradient_checkpointing": False},
    "Liger's layers": {"use_liger": True},
    "no torch.compile": {"use_torch_compile": False},
    "chunked entropy": {"entropy_from_logits_with_chunking": True},
    "fused kernels, torch": {"fused_kernels": "torch"},
    "fused kernels, Liger": {"fused_kernels": "liger"},
    "fused kernels, Triton": {"fused_kernels": "triton"},
    "fused AdamW": {"fused_adamw": True},
    "no resharding, and prefetch": {"reshard_after_forward": False, "forward_prefetch": True},
    "one gradient sync a step": {"use_no_sync_for_gradient_accumulation": True},
    "larger log-prob batches": {"log_prob_budget_factor": 2},
}
NOT_TRIED = {
    "use_prefix_grouper": "verl 0.9.1's FSDP engine never reads it",
    "entropy_checkpointing, tiled_mlp and offloading": "they add work in order to save memory",
    "FSDP1, Megatron and verl's other engines": "this benchmark drives only its FSDP2 engine",
}


@dataclass(frozen=True)
class Entrant:
    """A loaded trainer. `updates` has a function for each batch of the cycle, which takes the micro-batch size."""

    trainer: Trainable
    updates: Sequence[Callable[[int], object]]

    def capture_gradients(self, budget: int) -> Iterator[list[Tensor]]:
        """Yield the gradient of the cycle's last generator batch, and then that of its verifier batch."""
        for update in self.updates[-2:]:
            yield capture_gradient(self.trainer, partial(update, budget))


Loader = Callable[[], AbstractContextManager[Entrant]]


class Race:
    """The model, the batches and our gradients, with which every entrant is checked and timed."""

    def __init__(self, world: World, workload: Workload, folder: Path) -> None:
        self._world = world
        self._workload = workload
        self._folder = folder
        self._device = world.compute.device
        self._source = workload.write_model(folder, world.compute)
        self._batches = workload.make_cycle()
        self._turns = 1 if workload is QUICK else TURNS
        self._trial_budget = workload.budgets[1]  # Gradients are checked, and verl's options compared, at this size.
        with self.load_ours(recompute_layers=0) as ours:
            self._gradients = list(ours.capture_gradients(self._trial_budget))

    @contextmanager
    def load_ours(self, recompute_layers: int) -> Iterator[Entrant]:
        gc.collect()  # An earlier entrant's models are in reference cycles, and a GPU needs their memory.
        settings = replace(FIXED_WEIGHTS, recompute_layers=recompute_layers)
        policy = Policy(self._source, settings, self._world, with_reference=True)
        perturb_weights(policy.model)
        yield Entrant(policy, [partial(run_update, policy, groups) for groups in self._batches])

    @contextmanager
    def load_verl(self, settings: VerlSettings) -> Iterator[Entrant]:
        gc.collect()
        with open_verl(self._folder, settings, self._world.compute) as verl:
            yield Entrant(verl, [partial(verl.update, verl.prepare(groups)) for groups in self._batches])

    def compare_settings(self, current: VerlSettings, candidate: VerlSettings) -> float:
        """Return how many times as fast the candidate settings of verl are, on a generator batch."""

        def time_batches(settings: VerlSettings) -> harness.Turns[float]:
            with self.load_verl(settings) as entrant:
                self._check_gradients("verl", entrant)
                while True:
                    yield harness.time_call(partial(entrant.updates[-2], self._trial_budget), self._device)

        entrants = {"candidate": time_batches(candidate), "current": time_batches(current)}
        times = harness.take_turns(entrants, self._device, self._turns)
        return median(a / b for a, b in zip(times["current"], times["candidate"], strict=True))

    def run(self, loaders: Mapping[str, Loader]) -> tuple[dict[str, dict[str, Any]], dict[str, list[float]]]:
        """Return each entrant's micro-batch size, FLOPs and gradient error, and its seconds for a cycle in each turn.

        On a CPU the entrants alternate on every batch. A GPU has room for only one, so there they follow one another.
        """
        details: dict[str, dict[str, Any]] = {}

        def time_batches(name: str) -> harness.Turns[float]:
            with loaders[name]() as entrant:
                error = self._check_gradients(name, entrant)
                budget = self._find_fastest_budget(entrant)
                details[name] = {"micro_batch": budget, "tflop": self._count_tflop(entrant, budget)}
                details[name]["gradient_error"] = error
                for update in cycle(entrant.updates):
                    yield harness.time_call(partial(update, budget), self._device)

        count = len(self._batches)
        turns = self._turns
        times = harness.take_turns({name: time_batches(name) for name in loaders}, self._device, turns * count)
        return details, {name: [sum(times[name][i * count :][:count]) for i in range(turns)] for name in loaders}

    def _check_gradients(self, name: str, entrant: Entrant) -> float:
        """Return the larger error of the two roles' gradients, or exit if one is not ours. This also warms up."""
        tolerance = 1e-5 if self._world.compute.dtype == torch.float32 else 0.1
        pairs = zip(entrant.capture_gradients(self._trial_budget), self._gradients, strict=True)
        return max(harness.require_same(name, actual, expected, tolerance) for actual, expected in pairs)

    def _find_fastest_budget(self, entrant: Entrant) -> int:
        def update_both_roles(budget: int) -> None:
            for update in entrant.updates[-2:]:
                update(budget)

        rounds = min(self._turns, 3)
        return harness.find_fastest_size(
            update_both_roles, self._workload.budgets, self._device, rounds, self._trial_budget
        )

    def _count_tflop(self, entrant: Entrant, budget: int) -> float:
        # Nothing is compiled while it is counted, which costs memory. verl's count is the same at any size.
        budget = budget if isinstance(entrant.trainer, Policy) else self._workload.budgets[0]
        with torch.compiler.set_stance("force_eager"), MatmulCounter() as counter:
            for update in entrant.updates:
                update(budget)
        return counter.flops / 1e12


def find_obstacle(settings: VerlSettings, device: torch.device) -> str | None:
    """Return the reason why these settings cannot run here, if one is known."""
    if device.type != "cuda" and (settings.use_liger or settings.fused_kernels == "triton"):
        return "it needs a GPU"
    if (settings.use_liger or settings.fused_kernels == "liger") and not find_spec("liger_kernel"):
        return "liger-kernel is not installed"  # verl would silently use its torch backend.
    return None


def tune_verl(
    compare: Callable[[VerlSettings, VerlSettings], float], device: torch.device
) -> tuple[VerlSettings, list[dict[str, Any]]]:
    """Try each option on top of the fastest settings so far. Return those settings, and a table row for each option."""
    fastest = VerlSettings()
    rows = []
    for option, changes in OPTIONS.items():
        print(f"Trying verl with: {option}", file=sys.stderr)
        candidate = replace(fastest, **changes)
        obstacle = find_obstacle(candidate, device)
        speedup = None
        try:
            speedup = None if obstacle else compare(fastest, candidate)
        except (Exception, SystemExit) as error:  # It failed to run, or its gradient is not ours.
            obstacle = f"{type(error).__name__}: {error}".splitlines()[0]
        if speedup and speedup > 1:
            fastest = candidate
        rows.append({"option": option, "speedup": speedup, "kept": fastest is candidate, "left_out": obstacle})
    return fastest, rows


def summarize_race(details: Mapping[str, Mapping[str, Any]], times: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """Return a table row for each entrant, and each of `RATIOS` for the times, turn by turn, and for the FLOPs."""
    rows = [{"entrant": name, **harness.summarize("seconds", times[name]), **details[name]} for name in times]
    results: dict[str, Any] = {"rows": rows}
    for key, (theirs, ours) in RATIOS.items():
        results |= harness.summarize(f"{key}_ratio", [a / b for a, b in zip(times[theirs], times[ours], strict=True)])
        their_tflop = details[theirs]["tflop"]
        results[f"{key}_flops_ratio"] = their_tflop and their_tflop / details[ours]["tflop"]
    return results


def measure(world: World, workload: Workload, folder: Path) -> dict[str, Any]:
    """Tune verl, run the race, and return the benchmark's results."""
    device = world.compute.device
    race = Race(world, workload, folder)
    tuned, options = tune_verl(race.compare_settings, device)
    loaders = {
        VERL: partial(race.load_verl, VerlSettings()),
        TUNED_VERL: partial(race.load_verl, tuned),
        OURS_RECOMPUTING: partial(race.load_ours, -1),
        OURS: partial(race.load_ours, 0),
    }
    print("Racing", file=sys.stderr)
    details, times = race.run(loaders)
    if device.type == "cuda" and tuned.fused_kernels in ("triton", "liger"):
        details[TUNED_VERL]["tflop"] = None  # The counter cannot see the matmuls inside these kernels.
    tuning = {"tuned_settings": asdict(tuned), "options": options, "not_tried": NOT_TRIED}
    return {"model": workload.name, **summarize_race(details, times), **tuning}


def print_results(results: Mapping[str, Any], workload: Workload) -> None:
    tried = [row for row in results["options"] if not row["left_out"]]
    columns = ("option", "speedup", "kept")
    if tried:
        title = "verl's options, each added to those that were kept before it"
        harness.print_table(title, [{name: row[name] for name in columns} for row in tried])
    reasons = {row["option"]: row["left_out"] for row in results["options"] if row["left_out"]} | NOT_TRIED
    print("\nLeft out", *(f"{option}: {reason}" for option, reason in reasons.items()), sep="\n")
    harness.print_table(f"A 3:1 cycle of updates: {workload.describe()}", results["rows"])
    ratios = [
        {
            "ratio": f"{key}_ratio",
            "theirs": theirs,
            "ours": ours,
            "times_as_fast": results[f"{key}_ratio"],
            "time_range": results[f"{key}_ratio_range"],
            "times_fewer_flops": results[f"{key}_flops_ratio"],
        }
        for key, (theirs, ours) in RATIOS.items()
    ]
    harness.print_table("verl's defaults recompute every layer. The FLOPs are matmuls, without attention.", ratios)


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    if not find_spec("verl"):
        raise SystemExit("error: verl is not installed in this environment: run `make bench-verl`")
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        results = measure(world, workload, Path(folder))
    print_results(results, workload)
    harness.print_footer(arguments, world.compute, results)


if __name__ == "__main__":
    main()
