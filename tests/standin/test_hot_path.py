"""What a micro-batch asks of the device, as one rank of eight. A wait of the host's leaves a GPU idle."""

from collections import Counter

import pytest
import torch
from support import distance, random_groups, record_gradients, write_model

from standin import device, kernels, nccl
from standin.streams import counts, waits
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.model.find import find_model
from tango_fast.runtime.devices import limit_trainer_memory
from tango_fast.runtime.distributed import launch, simulated_rank_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

pytestmark = pytest.mark.standin

LAYERS = 3
TENSORS = 12 * LAYERS + 3
INPUTS = 14  # the uploads of a micro-batch: its tokens, its layout, its advantages' terms and its weights


def second_micro_batch(folder, algorithm=None, on_host=False, **settings):
    """Its counts and waits, with its reference pass. The second, since it adds to a gradient as most do."""
    source = find_model(str(write_model(folder, "qwen2", num_hidden_layers=LAYERS)))
    with simulated_rank_world(RunConfig(threads=1), 8) as world, kernels.skipped():
        role = RoleConfig(micro_batch_tokens=1024, **settings)
        policy = Policy(source, role, world, with_reference=True, on_host=on_host)
        update = Update(policy, AlgorithmConfig(problems=2, **algorithm or {}), 0.1, Trace())
        for group in random_groups([[2, 2], [2, 2]]):
            update.add([group])
            counts.clear()
            waits.clear()
            update.backward_on(range(world.size))
        return Counter(counts), dict(waits)


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"recompute_layers": 0},
        {"lora_rank": 8},
        {"algorithm": {"loss": "gspo"}},
        {"algorithm": {"vocab_share": 0.125}},
        {"algorithm": {"loss": "cispo", "importance_cap": 2.0}},
    ],
    ids=str,
)
def test_the_host_never_waits_and_only_the_inputs_are_copied(tmp_path, case):
    made, waited = second_micro_batch(tmp_path, **case)
    assert waited == {}
    assert (made["uploads"], made["downloads"], made["blocking copies"]) == (INPUTS, 0, 0)
    # Each layer is gathered for the reference, for forward and for backward, and then reduced; the root only twice.
    assert made["collectives"] == 4 * LAYERS + (2 if "lora_rank" in case else 3)


def test_with_the_optimizer_on_the_host_no_copy_blocks_and_the_host_waits_only_at_the_end(tmp_path):
    made, waited = second_micro_batch(tmp_path, on_host=True)
    assert waited == {"_fsdp_param_group.py:finalize_backward": 3}  # for the root's gradients, which come last
    # Every tensor comes up for the reference, for forward, for backward (but the root's) and as the gradient so far.
    assert (made["uploads"], made["downloads"], made["blocking copies"]) == (INPUTS + 4 * TENSORS - 3, TENSORS, 0)


def several_micro_batches(world, source, shard_ranks):
    """The gradients with the optimizer on the device and on the host, and the memory free beside the trainer's cap."""
    world = world.sharded_over(shard_ranks)
    found = []
    with limit_trainer_memory(world.compute.device, device.CARD.total_memory, engines=0):
        connected = set(nccl.state.buffers)
        for on_host in (False, True):
            policy = Policy(source, RoleConfig(micro_batch_tokens=24), world, with_reference=False, on_host=on_host)
            gradients = record_gradients(policy)
            update = Update(policy, AlgorithmConfig(problems=5, kl_coef=0), 0.1, Trace())
            update.add(random_groups([[5, 6]] * 5))
            update.finish()
            list(policy.weights(world.compute.dtype))
            found.append({name: gradient.cpu() for name, gradient in gradients[0].items()})
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        spare = free - device.memory.fraction * device.CARD.total_memory
    return distance(*found), connected, nccl.state.buffers, spare


@pytest.mark.parametrize("shard_ranks", [2, 1])
def test_gradients_add_up_alike_on_the_host_and_nccls_buffers_are_in_the_trainers_cap(tmp_path, shard_ranks):
    source = find_model(str(write_model(tmp_path, "qwen2", vocab_size=385)))  # so that a shard is padded
    run = RunConfig(processes=2, threads=1, liger=False)
    error, before, after, spare = launch(run, several_micro_batches, source, shard_ranks)
    assert error < 1e-6
    assert before == after != set()
    assert spare == pytest.approx(2**30, abs=1)
