"""Three generator updates and one verifier update, ours against the released recipe.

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
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import harness
from benchmarks.plain import plain_update
from benchmarks.workload import QUICK, Workload, workload_for
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.model.packing import pack
from tango_fast.records import Group
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.micro_batches import balance_micro_batches
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

ALPHA = 0.1
# A full AdamW step that leaves every run the same weights.
STILL = RoleConfig(lr=1e-30, grad_clip=1e9, micro_batch_tokens=16384)


def our_update(policy: Policy, groups: Sequence[Group], algorithm: AlgorithmConfig, alpha: float) -> None:
    update = Update(policy, algorithm, alpha, Trace())
    update.add(groups)
    update.finish()


@dataclass(frozen=True)
class Variant:
    name: str
    update: Callable[[Policy, Sequence[Group], AlgorithmConfig, float], object]
    recompute: int
    attention_passes: int  # in units of one forward; backward counts as 2

    def run(self, policy: Policy, budget: int, *batches: Sequence[Group]) -> None:
        policy.plan = replace(policy.plan, micro_batch_tokens=budget)
        policy.model.recompute(self.recompute)
        for groups in batches:
            self.update(policy, groups, AlgorithmConfig(problems=len(groups)), ALPHA)


VARIANTS = PLAIN, _, _, EQUAL, OURS = (
    Variant("released recipe", plain_update, -1, 6),
    Variant("no old-log-prob pass", partial(plain_update, old_pass=False), -1, 5),
    Variant("fused head on responses", partial(plain_update, old_pass=False, fused_head=True), -1, 5),
    Variant("shared prefixes", our_update, -1, 5),
    Variant("no recomputation", our_update, 0, 4),
)


def drift(model: Any) -> None:
    """Move a policy off its reference, so that the KL term has a gradient."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1.02 if "mlp" in name else 1)


def gradient_of(policy: Policy, work: Callable[[], object]) -> list[Tensor]:
    """What the optimizer is given at the last step of `work`."""
    seen: list[Tensor] = []

    def keep(*_: object) -> None:
        trained = (parameter for parameter in policy.model.parameters() if parameter.requires_grad)
        seen[:] = [parameter.grad.to_local().to("cpu", copy=True) for parameter in trained]

    with policy.optimizer.register_step_pre_hook(keep):
        work()
    return seen


def matmul_counter() -> FlopCounterMode:
    def accumulating(_: object, a: Sequence[int], b: Sequence[int], *__: object, **___: object) -> int:
        return 2 * a[0] * a[1] * b[1]

    aten = torch.ops.aten
    return FlopCounterMode(display=False, custom_mapping={aten.addmm_: accumulating, aten.addmm: accumulating})


def matmul_flops(counter: FlopCounterMode) -> int:
    return sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in op.__name__)


def flops(variant: Variant, policy: Policy, budget: int, cycle: Sequence[Sequence[Group]]) -> float:
    """Matmuls are counted as they run. Attention, which the counter gets wrong, is its causal pairs."""

    with matmul_counter() as counter:
        variant.run(policy, budget, *cycle)
    matmuls = matmul_flops(counter)
    if variant.update is our_update:
        batches = [
            pack(batch)
            for groups in cycle
            for (batch,) in balance_micro_batches(groups, 1, budget, policy.model_info.pair_cost)
        ]
        pairs = sum(int((batch.positions + 1).sum()) for batch in batches)
    else:
        lengths = [len(g.prompt) + len(response) for groups in cycle for g in groups for response in g.responses]
        pairs = sum(n * (n + 1) // 2 for n in lengths)
    config = policy.source.config
    pair = 4 * config.num_hidden_layers * config.num_attention_heads * policy.model_info.head_dim
    return matmuls + variant.attention_passes * pairs * pair


def fastest_budget(variant: Variant, policy: Policy, workload: Workload, groups: Sequence[Group]) -> int:
    """A size is passed over if the last one's activations, scaled up, would not fit."""
    device = policy.world.compute.device
    times = {}
    last = 0.0
    for budget in workload.budgets:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            if last * budget > 0.9 * torch.cuda.mem_get_info()[0]:
                break
            last = harness.peak_bytes(partial(variant.run, policy, budget, groups), device) / budget  # and warms up
        times[budget] = harness.seconds(partial(variant.run, policy, budget, groups), device)
    return min(times, key=times.__getitem__)


def scaling(policy: Policy, workload: Workload, budget: int) -> dict[str, float]:
    """Ten times the batch, over one times."""
    device = policy.world.compute.device
    small = workload.batch("generator", 0, 1 if workload is QUICK else None)
    large = [replace(group, index=index) for index, group in enumerate(small * 10)]
    runs = {"small": partial(OURS.run, policy, budget, small), "large": partial(OURS.run, policy, budget, large)}
    times = harness.race(runs, device, 1)
    memory = {name: harness.peak_bytes(run, device) for name, run in runs.items()}
    return {"time": times["large"] / times["small"], "memory": memory["large"] / memory["small"]}


def measure(world: World, workload: Workload, folder: Path) -> dict[str, Any]:
    compute = world.compute
    policy = Policy(workload.model(folder, compute), STILL, world, with_reference=True)
    drift(policy.model)
    cycle = [*(workload.batch("generator", seed) for seed in range(3)), workload.batch("verifier", 3)]
    turns = harness.TURNS
    if workload is QUICK:  # one batch of each role shows that it runs
        cycle = cycle[2:]
        turns = 1
    limit = 1e-5 if compute.dtype == torch.float32 else 0.1
    errors = {}
    expected = None
    for variant in VARIANTS:
        # Three problems of each role are enough to compare, and it warms every path.
        runs = (partial(variant.run, policy, workload.budgets[0], groups[:3]) for groups in cycle[-2:])
        found = [tensor for run in runs for tensor in gradient_of(policy, run)]
        expected = expected or found
        errors[variant] = harness.require_same(variant.name, found, expected, limit)
    budgets = {variant: fastest_budget(variant, policy, workload, cycle[0]) for variant in VARIANTS}
    ceiling = 0.0
    timed = [Counter[str]() for _ in range(turns)]  # each turn's seconds for the cycle
    for groups in cycle:  # a race for each batch, so that a slow spell on the machine hits all alike
        entrants = {v.name: partial(v.run, policy, budgets[v], groups) for v in VARIANTS}
        for turn in timed:
            turn.update(harness.race(entrants, compute.device, 1))
        ceiling = max(ceiling, harness.ceilings(compute)[0])
    times = {variant.name: median(turn[variant.name] for turn in timed) for variant in VARIANTS}
    # The counter turns torch.compile off, which costs memory; the rival's FLOPs are the same at any size.
    counts = {
        v: flops(v, policy, budgets[v] if v.update is our_update else workload.budgets[0], cycle) for v in VARIANTS
    }

    rows = []
    saved = times[PLAIN.name] - times[OURS.name]
    for above, variant in zip((None, *VARIANTS), VARIANTS, strict=False):
        rows.append(
            {
                "variant": variant.name,
                "micro_batch": budgets[variant],
                "seconds": times[variant.name],
                "tflop": counts[variant] / 1e12,
                **harness.median_and_range("time_ratio", [turn[PLAIN.name] / turn[variant.name] for turn in timed]),
                "flops_ratio": counts[PLAIN] / counts[variant],
                "share_of_time_saved": above and (times[above.name] - times[variant.name]) / saved,
                "gradient_error": errors[variant],
            }
        )
    return {
        "model": workload.name,
        "rows": rows,
        "flops_ratio": rows[-1]["flops_ratio"],
        **harness.renamed(rows[-1], "time_ratio", "time_ratio"),
        "flops_ratio_equal_recomputation": rows[VARIANTS.index(EQUAL)]["flops_ratio"],
        **harness.renamed(rows[VARIANTS.index(EQUAL)], "time_ratio", "time_ratio_equal_recomputation"),
        "ceiling_tflops": ceiling / 1e12,
        "share_of_ceiling": counts[OURS] / times[OURS.name] / ceiling,
        "tenfold_batch": scaling(policy, workload, budgets[OURS]),
    }


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = workload_for(world.compute, arguments.quick)
        figures = measure(world, workload, Path(folder))
    title = f"A 3:1 cycle: {workload.name}, {workload.problems} problems a batch, lengths x {workload.scale:.3g}"
    harness.print_table(title, figures["rows"])
    print(f"\nUseful FLOPs reach {figures['share_of_ceiling']:.0%} of {figures['ceiling_tflops']:.3g} TFLOP/s.")
    print(
        "Ten times the batch takes {time:.1f} times the time and {memory:.2f} times the memory.".format(
            **figures["tenfold_batch"]
        )
    )
    harness.finish(arguments, world.compute, figures)


if __name__ == "__main__":
    main()
