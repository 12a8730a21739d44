"""The stand-in can fail: each of these mistakes is harmless on a CPU, or nearly, and is caught."""

import inspect
import textwrap
from dataclasses import replace

import pytest
import torch
from support import random_groups

from standin.streams import DeviceError
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.engines import weight_sync
from tango_fast.model import attention
from tango_fast.model.find import find_model
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.offload import Offloader
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update
from tango_kernels import _head, _logprobs

pytestmark = pytest.mark.standin

ON_THE_HOST = "(lambda array, _: torch.tensor(array))("
MIXED = "expected all tensors on cuda"
# fmt: off
MISTAKES = {  # where, the function, the right text, the wrong text, the error
    "a vector on the host": (Update, "_backward", "sampler = upload(", f"sampler = {ON_THE_HOST}", MIXED),
    "a sum on the host": (Update, "__init__", ", device=policy.world.compute.device", "", MIXED),
    "a host index": (attention.Varlen, "__init__", "_index = upload(", f"_index = {ON_THE_HOST}", MIXED),
    "a host tensor in backward": (attention._Gather, "backward", "grad.new_zeros", "torch.zeros", MIXED),
    "int64 starts for varlen": (attention.Varlen, "__init__", "np.int32", "np.int64", "int32 starts"),
    "numpy of a device tensor": (World, "sum", "values.tolist()", "values.numpy().tolist()", "to numpy"),
    "a host pointer": (_logprobs, "per_row", "hidden.new_empty", "torch.empty", "Triton kernel"),
    "dW in bf16": (_head.HeadGradients, "add", "out_dtype=total.dtype", "out_dtype=left.dtype", "addmm cannot"),
    "a host tensor to NCCL": (World, "sum", "return ", "dist.all_reduce(values.cpu()); return ", "gives NCCL"),
    "offload read too soon": (Offloader, "offload", "synchronize(self._device)", "pass", "the host has not waited"),
    "no wait for the copy": (Offloader, "wait", "wait_stream(self._stream)", "seen", "its stream has not waited"),
    "an offloaded weight read": (Offloader, "read", "if name in self._away", "if False", "has been freed"),
    "IPC of an expandable segment": (weight_sync, "_exportable", "segments:False", "segments:True", "IPC handle"),
}
# fmt: on


def exercise(world, folder):
    """An update, an offload with a snapshot and a weight sync from the host, and all of it again."""
    policy = Policy(find_model(str(folder)), RoleConfig(micro_batch_tokens=1024), world, with_reference=True)
    for _ in range(2):
        policy.offloader.fetch()
        policy.offloader.wait()
        update = Update(policy, AlgorithmConfig(problems=1), 0.1, Trace())
        update.add(random_groups([[2, 2]], template=1))
        update.finish()
        policy.offload()
        policy.snapshot()
        bucket = weight_sync.Bucket([policy.model_info], world.compute.dtype, world.compute.device)
        bucket.handle()
        list(bucket.fill(policy.weights(world.compute.dtype)))
    return policy


def test_with_no_mistake_the_tuned_path_passes(models):
    with single_process_world(RunConfig(threads=1)) as world:
        assert str(world.compute) == "device cuda, bfloat16 compute, triton kernels, varlen attention, liger layers"
        assert exercise(world, models["qwen2"]).steps == 2


@pytest.mark.parametrize("name", MISTAKES)
def test_a_planted_mistake_is_caught(models, monkeypatch, name):
    owner, function_name, right, wrong, error = MISTAKES[name]
    function = getattr(owner, function_name)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    planted = {}
    exec(source.replace(right, wrong), function.__globals__, planted)
    monkeypatch.setattr(owner, function_name, planted[function_name])
    with single_process_world(RunConfig(threads=1)) as world, pytest.raises(DeviceError, match=error):
        exercise(replace(world, compute=replace(world.compute, layers="stock")), models["qwen2"])  # Liger is slow
    torch.cuda.synchronize()
