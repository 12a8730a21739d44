"""Times three generator updates and one verifier update, ours against the released recipe.

Each row adds one saving to the row above, and runs at the micro-batch size that is fastest for it.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import harness
from benchmarks.plain import plain_update
from benchmarks.workload import QUICK, Workload, choose_workload, set_budget
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.model.packing import pack
from tango_fast.records import Group
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.micro_batches import balance_micro_batches
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

ALPHA = 0.1
# These settings take a full AdamW step, but one too small to change a weight, so every run starts from the same ones.
FIXED_WEIGHTS = RoleConfig(lr=1e-30, grad_clip=1e9, micro_batch_tokens=16384)


def our_update(policy: Policy, groups: Sequence[Group], algorithm: AlgorithmConfig, alpha: float) -> None:
    """Take one optimizer step with the trainer's own update."""
    update = Update(policy, algorithm, alpha, Trace())
    update.add(groups)
    update.finish()


@dataclass(frozen=True)
class Variant:
    """One way to run the update, which is one row of the table."""

    name: str
    update: Callable[[Policy, Sequence[Group], AlgorithmConfig, float], object]
    recompute_layers: int  # This is -1 for all of them.
    attention_passes: int  # A forward pass counts as 1, and a backward pass as 2.

    def run(self, policy: Policy, budget: int, *batches: Sequence[Group]) -> None:
        """Take an optimizer step on each batch, in micro-batches of `budget` tokens."""
        set_budget(policy, budget)
        policy.model.recompute(self.recompute_layers)
        for groups in batches:
            self.update(policy, groups, AlgorithmConfig(problems=len(groups)), ALPHA)


VARIANTS = PLAIN, _, _, EQUAL_RECOMPUTATION, OURS = (
    Variant("released recipe", plain_update, -1, 6),
    Variant("no old-log-prob pass", partial(plain_update, old_pass=False), -1, 5),
    Variant("fused head on responses", partial(plain_update, old_pass=False, fused_head=True), -1, 5),
    Variant("shared prefixes", our_update, -1, 5),
    Variant("no recomputation", our_update, 0, 4),
)


def perturb_weights(model: Any) -> None:
    """Move a policy's weights away from its reference's, so that the KL term has a gradient."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1.02 if "mlp" in name else 1)


def capture_gradient(policy: Policy, work: Callable[[], object]) -> list[Tensor]:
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


def count_flops(variant: Variant, policy: Policy, budget: int, cycle: Sequence[Sequence[Group]]) -> float:
    """Run the variant on the cycle's batches, and return its FLOPs.

    Matmuls are counted as they run. Attention's FLOPs come from the number of causal query-key pairs.
    """
    with MatmulCounter() as counter:
        variant.run(policy, budget, *cycle)
    if variant.update is our_update:
        pair_cost = policy.model_info.pair_cost
        batches = [pack(batch) for groups in cycle for (batch,) in balance_micro_batches(groups, 1, budget, pair_cost)]
        pairs = sum(int((batch.positions + 1).sum()) for batch in batches)
    else:
        lengths = [len(g.prompt) + len(response) for groups in cycle for g in groups for response in g.responses]
        pairs = sum(n * (n + 1) // 2 for n in lengths)
    config = policy.source.config
    flops_per_pair = 4 * config.num_hidden_layers * config.num_attention_heads * policy.model_info.head_dim
    return counter.flops + variant.attention_passes * pairs * flops_per_pair


def find_fastest_budget(variant: Variant, policy: Policy, workload: Workload, groups: Sequence[Group]) -> int:
    """Return the workload's micro-batch size at which the variant is fastest."""
    device = policy.world.compute.device
    return harness.find_fastest_size(lambda budget: variant.run(policy, budget, groups), workload.budgets, device)


def measure_scaling(policy: Policy, workload: Workload, budget: int) -> dict[str, float]:
    """Return the factors by which time and peak memory grow when the batch is ten times as large."""
    device = policy.world.compute.device
    small = workload.make_batch("generator", 0, 1 if workload is QUICK else None)
    large = [replace(group, index=index) for index, group in enumerate(small * 10)]
    runs = {"small": partial(OURS.run, policy, budget, small), "large": partial(OURS.run, policy, budget, large)}
    (times,) = harness.time_turns(runs, device, 1)
    memory = {name: harness.peak_bytes(run, device) for name, run in runs.items()}
    return {"time": times["large"] / times["small"], "memory": memory["large"] / memory["small"]}


def check_gradients(policy: Policy, budget: int, batches: Sequence[Sequence[Group]]) -> dict[Variant, float]:
    """Return each variant's gradient error against the first variant's, or exit if one is too large.

    Three problems of each batch are enough to compare. This also warms up every variant.
    """
    tolerance = 1e-5 if policy.world.compute.dtype == torch.float32 else 0.1
    errors = {}
    expected = None
    for variant in VARIANTS:
        runs = (partial(variant.run, policy, budget, groups[:3]) for groups in batches)
        actual = [tensor for run in runs for tensor in capture_gradient(policy, run)]
        expected = expected or actual
        errors[variant] = harness.require_same(variant.name, actual, expected, tolerance)
    return errors


def measure(world: World, workload: Workload, folder: Path) -> dict[str, Any]:
    """Check, time and count every variant, and return the benchmark's results."""
    compute = world.compute
    policy = Policy(workload.write_model(folder, compute), FIXED_WEIGHTS, world, with_reference=True)
    perturb_weights(policy.model)
    cycle = [*(workload.make_batch("generator", seed) for seed in range(3)), workload.make_batch("verifier", 3)]
    turns = harness.TURNS
    if workload is QUICK:  # One batch of each role is enough to show that it runs.
        cycle = cycle[2:]
        turns = 1
    errors = check_gradients(policy, workload.budgets[0], cycle[-2:])
    budgets = {variant: find_fastest_budget(variant, policy, workload, cycle[0]) for variant in VARIANTS}
    ceiling = 0.0
    timed = [Counter[str]() for _ in range(turns)]  # These hold each variant's seconds for the complete cycle.
    for groups in cycle:  # The variants alternate on every batch, so that a noisy machine slows them all alike.
        entrants = {v.name: partial(v.run, policy, budgets[v], groups) for v in VARIANTS}
        for turn, seconds in zip(timed, harness.time_turns(entrants, compute.device, turns), strict=True):
            turn.update(seconds)
        ceiling = max(ceiling, harness.measure_ceilings(compute)[0])
    times = {variant.name: median(turn[variant.name] for turn in timed) for variant in VARIANTS}
    # The counter turns torch.compile off, which costs memory. So the rival, whose FLOPs are the same at any micro-batch
    # size, is counted at the smallest.
    sizes = {v: budgets[v] if v.update is our_update else workload.budgets[0] for v in VARIANTS}
    flops = {variant: count_flops(variant, policy, size, cycle) for variant, size in sizes.items()}

    rows = []
    saved = times[PLAIN.name] - times[OURS.name]
    for above, variant in zip((None, *VARIANTS), VARIANTS, strict=False):
        rows.append(
            {
                "variant": variant.name,
                "micro_batch": budgets[variant],
                "seconds": times[variant.name],
                "tflop": flops[variant] / 1e12,
                **harness.summarize("time_ratio", [turn[PLAIN.name] / turn[variant.name] for turn in timed]),
                "flops_ratio": flops[PLAIN] / flops[variant],
                "share_of_time_saved": above and (times[above.name] - times[variant.name]) / saved,
                "gradient_error": errors[variant],
            }
        )
    return {
        "model": workload.name,
        "rows": rows,
        "flops_ratio": rows[-1]["flops_ratio"],
        **harness.copy_time_ratio(rows[-1]),
        "flops_ratio_equal_recomputation": rows[VARIANTS.index(EQUAL_RECOMPUTATION)]["flops_ratio"],
        **harness.copy_time_ratio(rows[VARIANTS.index(EQUAL_RECOMPUTATION)], "time_ratio_equal_recomputation"),
        "ceiling_tflops": ceiling / 1e12,
        "share_of_ceiling": flops[OURS] / times[OURS.name] / ceiling,
        "tenfold_batch": measure_scaling(policy, workload, budgets[OURS]),
    }


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        results = measure(world, workload, Path(folder))
    title = f"A 3:1 cycle: {workload.name}, {workload.problems} problems a batch, lengths x {workload.scale:.3g}"
    harness.print_table(title, results["rows"])
    print(f"\nUseful FLOPs reach {results['share_of_ceiling']:.0%} of {results['ceiling_tflops']:.3g} TFLOP/s.")
    growth = results["tenfold_batch"]
    print("Ten times the batch takes {time:.1f} times the time and {memory:.2f} times the memory.".format(**growth))
    harness.print_footer(arguments, world.compute, results)


if __name__ == "__main__":
    main()
