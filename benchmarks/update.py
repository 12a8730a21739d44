"""Times three generator updates and one verifier update, and compares their FLOP/s with the device's matmul rate.

It also measures how time and memory grow with the batch. The other benchmarks use this module to run our update.
"""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import harness
from benchmarks.workload import QUICK, Workload, choose_workload, set_budget
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.records import Group, UpdateStats
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

ALPHA = 0.1
# These settings take a full AdamW step, but one too small to change a weight, so every run starts from the same ones.
FIXED_WEIGHTS = RoleConfig(lr=1e-30, grad_clip=1e9, micro_batch_tokens=16384)


class Trainable(Protocol):
    """A model under FSDP2 with its optimizer, such as a `Policy`."""

    model: Any
    optimizer: Any


def our_update(policy: Policy, groups: Sequence[Group], algorithm: AlgorithmConfig, alpha: float) -> UpdateStats:
    """Take one optimizer step with the trainer's own update."""
    update = Update(policy, algorithm, alpha, Trace())
    update.add(groups)
    return update.finish()


def run_update(policy: Policy, groups: Sequence[Group], budget: int) -> UpdateStats:
    """Take one optimizer step with the recipe's loss, in micro-batches of `budget` tokens."""
    set_budget(policy, budget)
    return our_update(policy, groups, AlgorithmConfig(problems=len(groups)), ALPHA)


def perturb_weights(model: Any) -> None:
    """Move a policy's weights away from its reference's, so that the KL term has a gradient."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1.02 if "mlp" in name else 1)


def capture_gradient(policy: Trainable, work: Callable[[], object]) -> list[Tensor]:
    """Call `work`, and return a copy of the gradient that the optimizer received in its last step."""
    gradient: list[Tensor] = []

    def record(*_: object) -> None:
        trained = (parameter for parameter in policy.model.parameters() if parameter.requires_grad)
        gradient[:] = [parameter.grad.to_local().to("cpu", copy=True) for parameter in trained]

    with policy.optimizer.register_step_pre_hook(record):
        work()
    return gradient


class MatmulCounter(TorchDispatchMode):
    """Adds up the FLOPs of the matmuls that run inside its `with` block.

    torch's FlopCounterMode also tracks modules, and so keeps every micro-batch's activations until the block ends.
    """

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            left, right = args[1:3] if "add" in name else args[:2]
            self.flops += 2 * left.numel() * right.shape[-1]
        return func(*args, **kwargs or {})


def measure_scaling(policy: Policy, workload: Workload, budget: int) -> dict[str, float]:
    """Return the factors by which time and peak memory grow when the batch is ten times as large."""
    device = policy.world.compute.device
    small = workload.make_batch("generator", 0, 1 if workload is QUICK else None)
    large = [replace(group, index=index) for index, group in enumerate(small * 10)]
    runs = {"small": partial(run_update, policy, small, budget), "large": partial(run_update, policy, large, budget)}
    (times,) = harness.time_turns(runs, device, 1)
    memory = {name: harness.peak_bytes(run, device) for name, run in runs.items()}
    return {"time": times["large"] / times["small"], "memory": memory["large"] / memory["small"]}


def measure(world: World, workload: Workload, folder: Path) -> dict[str, Any]:
    """Time the update without recomputation, at its fastest micro-batch size, and return the benchmark's results."""
    compute = world.compute
    settings = replace(FIXED_WEIGHTS, recompute_layers=0)
    policy = Policy(workload.write_model(folder, compute), settings, world, with_reference=True)
    cycle = workload.make_cycle()
    run_update(policy, cycle[0], workload.budgets[0])  # This warms up.
    budget = harness.find_fastest_size(partial(run_update, policy, cycle[0]), workload.budgets, compute.device)

    def run_cycle() -> float:
        return sum(run_update(policy, groups, budget).flops for groups in cycle)

    flops = run_cycle()
    times = [harness.time_call(run_cycle, compute.device) for _ in range(1 if workload is QUICK else harness.TURNS)]
    rates = harness.summarize("useful_tflops", [flops / seconds / 1e12 for seconds in times])
    ceiling = harness.measure_ceilings(compute)[0] / 1e12
    return {
        "model": workload.name,
        "micro_batch": budget,
        **harness.summarize("seconds", times),
        "tflop": flops / 1e12,
        **rates,
        "ceiling_tflops": ceiling,
        "share_of_ceiling": rates["useful_tflops"] / ceiling,
        "tenfold_batch": measure_scaling(policy, workload, budget),
    }


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        results = measure(world, workload, Path(folder))
    row = {name: value for name, value in results.items() if name != "tenfold_batch"}
    harness.print_table(f"A 3:1 cycle of updates: {workload.describe()}", [row])
    growth = results["tenfold_batch"]
    print("\nTen times the batch takes {time:.1f} times the time and {memory:.2f} times the memory.".format(**growth))
    harness.print_footer(arguments, world.compute, results)


if __name__ == "__main__":
    main()
