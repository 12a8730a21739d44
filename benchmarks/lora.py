"""Times a LoRA update, our adapters against peft's layers under plain FSDP2. Packing, attention and loss are the same.

It also counts the operations of one micro-batch of the 7B model, and the bytes that they read and write, on fake
tensors. The count covers the reference, forward and backward passes, without the head and with torch's own norms.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import harness
from benchmarks.update import FIXED_WEIGHTS, capture_gradient, run_update
from benchmarks.workload import GPU, Workload, choose_workload
from tango_fast.config.schema import RunConfig
from tango_fast.model.decoder import Decoder
from tango_fast.model.find import find_model_info
from tango_fast.model.packing import pack
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.trainer.policy import Policy

PEFT = "peft"
OURS = "ours"
SETTINGS = replace(FIXED_WEIGHTS, lora_rank=32, recompute_layers=0)


def _shard_everything(unit: nn.Module, *, ignored_params: object, **options: Any) -> None:
    """Shard as plain FSDP2 does, including the frozen weights that our policy leaves unsharded on one rank."""
    fully_shard(unit, **options)


@unset_fake_temporarily()
def _use_peft_forward(layer: Any) -> None:
    """Make one of our LoRA layers run peft's forward pass, on the parameters that it already has."""
    base = nn.Linear(layer.in_features, layer.out_features, device="meta")
    config = LoraConfig(r=SETTINGS.lora_rank, lora_alpha=SETTINGS.lora_alpha, target_modules=["0"])
    (peft_layer,) = inject_adapter_in_model(config, nn.Sequential(base)).children()
    base._parameters = layer._parameters
    peft_layer.lora_A = layer.lora_A
    peft_layer.lora_B = layer.lora_B
    layer.forward = lambda x: peft_layer(x) if layer.adapted else base(x)


def build_policy(name: str, source: Any, world: World) -> Policy:
    """Return a LoRA policy with peft's layers or with ours, as `name` says."""
    with patch("tango_fast.trainer.policy.fully_shard", _shard_everything) if name == PEFT else nullcontext():
        policy = Policy(source, SETTINGS, world, with_reference=True)
    for layer in policy.model.modules():
        if hasattr(layer, "adapted"):
            nn.init.constant_(layer.lora_B.default.weight, 1e-3)  # With B at 0, A would have no gradient.
            if name == PEFT:
                _use_peft_forward(layer)
    return policy


class OperationCounter(TorchDispatchMode):
    """Counts the operations that touch memory, and the bytes of their inputs and outputs."""

    operations = 0
    bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        if not function.is_view and function.namespace != "prim" and "empty" not in function.name():
            self.operations += 1
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return result


def count_operations(name: str, world: World) -> dict[str, float]:
    """Return the operations and the memory traffic of one micro-batch of the 7B model, counted on fake tensors."""
    source = SimpleNamespace(config=find_model_info("Qwen/Qwen2.5-7B").config, read=lambda *_: torch.zeros(()))
    compute = replace(world.compute, dtype=torch.bfloat16, attention="varlen", layers="stock")
    batch = pack(GPU.make_batch("generator", 0, 2))
    with (
        patch("tango_fast.trainer.policy.Decoder", unset_fake_temporarily()(Decoder)),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        policy = build_policy(name, source, replace(world, compute=compute))
        staged = policy.to_device(batch)
        with OperationCounter() as counter:
            policy.forward(staged, lambda hidden, *_: hidden, of_reference=True)
            policy._forward(policy.model, staged, lambda hidden, *_: hidden.sum()).backward()
    return {"rows_at_7b": len(batch.tokens), "operations": counter.operations, "gigabytes": counter.bytes / 1e9}


def measure(world: World, workload: Workload, folder: Path, turns: int) -> dict[str, Any]:
    """Check that both kinds of adapter give the same gradient, then time them and return the results."""
    source = workload.write_model(folder, world.compute)
    groups = workload.make_batch("generator", 0)
    runs: dict[str, Callable[[], object]] = {}
    gradients = {}
    for name in (PEFT, OURS):
        policy = build_policy(name, source, world)
        runs[name] = partial(run_update, policy, groups, workload.budgets[1])
        gradients[name] = capture_gradient(policy, runs[name])
    tolerance = 1e-5 if world.compute.dtype == torch.float32 else 0.1
    error = harness.require_same(PEFT, gradients[PEFT], gradients[OURS], tolerance)
    times = harness.time_turns(runs, world.compute.device, turns)
    rows = [{"adapters": name} | harness.summarize("seconds", [turn[name] for turn in times]) for name in runs]
    ratios = harness.summarize("time_ratio", [turn[PEFT] / turn[OURS] for turn in times])
    return {"rows": rows, "gradient_error": error} | ratios


def main() -> None:
    arguments = harness.make_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = choose_workload(world.compute, arguments.quick)
        results = measure(world, workload, Path(folder), 1 if arguments.quick else 9)
        if not arguments.quick:
            for row in results["rows"]:
                row |= count_operations(row["adapters"], world)
    harness.print_table(f"A LoRA update: {workload.name}, rank {SETTINGS.lora_rank}", results["rows"])
    low, high = results["time_ratio_range"]
    print(f"\nOurs is {results['time_ratio']:.2f} times as fast, from {low:.2f} to {high:.2f}.")
    harness.print_footer(arguments, world.compute, results)


if __name__ == "__main__":
    main()
