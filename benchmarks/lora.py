"""A LoRA update, with our adapters against peft's layers under plain FSDP2. Packing, attention and loss are the same.

It also counts the operations of one micro-batch of the 7B model, and the bytes that they read and write, on fake
tensors. The count is of the reference pass, forward and backward, without the head and with torch's own norms.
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
from benchmarks.update import ALPHA, STILL, gradient_of, our_update
from benchmarks.workload import GPU, Workload, workload_for
from tango_fast.config.schema import AlgorithmConfig, RunConfig
from tango_fast.model.decoder import Decoder
from tango_fast.model.find import find_model_info
from tango_fast.model.packing import pack
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.trainer.policy import Policy

PEFT = "peft"
OURS = "ours"
SETTINGS = replace(STILL, lora_rank=32, recompute_layers=0)


def _shard_everything(unit: nn.Module, *, ignored_params: object, **options: Any) -> None:
    fully_shard(unit, **options)


@unset_fake_temporarily()
def _hand_to_peft(layer: Any) -> None:
    """The layer then computes by peft's code, with the parameters that it has."""
    base = nn.Linear(layer.in_features, layer.out_features, device="meta")
    config = LoraConfig(r=SETTINGS.lora_rank, lora_alpha=SETTINGS.lora_alpha, target_modules=["0"])
    (theirs,) = inject_adapter_in_model(config, nn.Sequential(base)).children()
    base._parameters = layer._parameters
    theirs.lora_A = layer.lora_A
    theirs.lora_B = layer.lora_B
    layer.forward = lambda x: theirs(x) if layer.adapted else base(x)


def policy_of(name: str, source: Any, world: World) -> Policy:
    with patch("tango_fast.trainer.policy.fully_shard", _shard_everything) if name == PEFT else nullcontext():
        policy = Policy(source, SETTINGS, world, with_reference=True)
    for layer in policy.model.modules():
        if hasattr(layer, "adapted"):
            nn.init.constant_(layer.lora_B.default.weight, 1e-3)  # at 0, A would have no gradient
            if name == PEFT:
                _hand_to_peft(layer)
    return policy


class Count(TorchDispatchMode):
    operations = 0
    bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        if not function.is_view and function.namespace != "prim" and "empty" not in function.name():
            self.operations += 1
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return result


def counted(name: str, world: World) -> dict[str, float]:
    source = SimpleNamespace(config=find_model_info("Qwen/Qwen2.5-7B").config, read=lambda *_: torch.zeros(()))
    compute = replace(world.compute, dtype=torch.bfloat16, attention="varlen", layers="stock")
    batch = pack(GPU.batch("generator", 0, 2))
    with (
        patch("tango_fast.trainer.policy.Decoder", unset_fake_temporarily()(Decoder)),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        policy = policy_of(name, source, replace(world, compute=compute))
        staged = policy.to_device(batch)
        with Count() as count:
            policy.forward(staged, lambda hidden, *_: hidden, of_reference=True)
            policy._forward(policy.model, staged, lambda hidden, *_: hidden.sum()).backward()
    return {"rows_at_7b": len(batch.tokens), "operations": count.operations, "gigabytes": count.bytes / 1e9}


def measure(world: World, workload: Workload, folder: Path, turns: int) -> dict[str, Any]:
    source = workload.model(folder, world.compute)
    groups = workload.batch("generator", 0)
    runs: dict[str, Callable[[], None]] = {}
    gradients = {}
    for name in (PEFT, OURS):
        policy = policy_of(name, source, world)
        policy.plan = replace(policy.plan, micro_batch_tokens=workload.budgets[1])
        runs[name] = partial(our_update, policy, groups, AlgorithmConfig(problems=len(groups)), ALPHA)
        gradients[name] = gradient_of(policy, runs[name])
    limit = 1e-5 if world.compute.dtype == torch.float32 else 0.1
    error = harness.require_same(PEFT, gradients[PEFT], gradients[OURS], limit)
    times = [harness.race(runs, world.compute.device, 1) for _ in range(turns)]
    rows = [{"adapters": name} | harness.median_and_range("seconds", [turn[name] for turn in times]) for name in runs]
    ratios = harness.median_and_range("time_ratio", [turn[PEFT] / turn[OURS] for turn in times])
    return {"rows": rows, "gradient_error": error} | ratios


def main() -> None:
    arguments = harness.argument_parser(__doc__).parse_args()
    with single_process_world(RunConfig()) as world, tempfile.TemporaryDirectory() as folder:
        workload = workload_for(world.compute, arguments.quick)
        figures = measure(world, workload, Path(folder), 1 if arguments.quick else 9)
        for row in figures["rows"] if not arguments.quick else ():
            row |= counted(row["adapters"], world)
    harness.print_table(f"A LoRA update: {workload.name}, rank {SETTINGS.lora_rank}", figures["rows"])
    print(
        "\nOurs is {:.2f} times as fast, from {:.2f} to {:.2f}.".format(
            figures["time_ratio"], *figures["time_ratio_range"]
        )
    )
    harness.finish(arguments, world.compute, figures)


if __name__ == "__main__":
    main()
