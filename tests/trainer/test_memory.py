"""LoRA, offloading, the optimizer on the host and hybrid sharding, each against a plain computation."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import CPU, distance, naive_update, plain_model, random_groups, record_gradients

from tango_fast.config.schema import AlgorithmConfig, RoleConfig
from tango_fast.model import lora
from tango_fast.model.find import find_model
from tango_fast.runtime.distributed import launch
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy, _local
from tango_fast.trainer.update import Update

pytestmark = pytest.mark.slow

GROUPS = random_groups([[5, 1, 9], [30, 12, 2], [17, 8, 21], [2, 6, 4]])
SETTINGS = RoleConfig(lr=1e-2, micro_batch_tokens=64, recompute_layers=1, grad_clip=0.5)
ADAPTED = replace(SETTINGS, lora_rank=3, lora_alpha=6.0)
ALGORITHM = AlgorithmConfig(problems=len(GROUPS), kl_coef=0.5, entropy_coef=0.05)


def learn(policy):
    update = Update(policy, ALGORITHM, 0.3, Trace())
    update.add(GROUPS)
    return update.finish()


def weights(policy):
    return {name: weight.clone() for name, weight in policy.weights(torch.float32)}


def three_updates(world, folder, settings=SETTINGS, shard_ranks=0, on_host=False, offloads=False):
    world = world.sharded_over(shard_ranks or world.size)
    policy, norms = Policy(find_model(str(folder)), settings, world, with_reference=True, on_host=on_host), []
    for _ in range(3):
        norms.append(learn(policy).grad_norm)
        if offloads:
            before = weights(policy)
            policy.offload()
            moments = [
                value for state in policy.optimizer.state.values() for key, value in state.items() if key != "step"
            ]
            held = [*policy.model.parameters(), *moments, *(policy.reference.parameters() if policy.reference else [])]
            assert not any(_local(tensor).untyped_storage().nbytes() for tensor in held)
            assert distance(weights(policy), before) == 0  # an engine can wake from an offloaded role
            policy.offloader.fetch()
            policy.offloader.wait()
    return norms, {name: weight - policy.source.read(name) for name, weight in weights(policy).items()}


def every_layout(world, folder, layouts):
    return [world.gather(three_updates(world, folder, **layout)) for layout in layouts]


def test_no_layout_on_four_ranks_changes_the_result(world, models):
    layouts = [
        {"shard_ranks": 2},
        {"shard_ranks": 1, "offloads": True},
        {"shard_ranks": 2, "on_host": True},
        {"offloads": True},
        {"settings": ADAPTED, "offloads": True},  # of rank 3, so one rank's shard of A is empty
        {"settings": ADAPTED, "shard_ranks": 2, "on_host": True},
    ]
    expected = {settings: three_updates(world, models["llama"], settings) for settings in (SETTINGS, ADAPTED)}
    found = launch(replace(CPU, processes=4), every_layout, models["llama"], layouts)
    for layout, ranks in zip(layouts, found, strict=True):
        norms, moved = expected[layout.get("settings", SETTINGS)]
        assert ranks[0][0] == pytest.approx(norms, rel=1e-3) and distance(ranks[0][1], moved) < 1e-2, layout
        assert all(distance(rank[1], ranks[0][1]) == 0 for rank in ranks), layout


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_lora_has_pefts_gradient_with_the_base_as_reference_and_merges_as_peft_does(world, models, kind):
    policy = Policy(find_model(str(models[kind])), ADAPTED, world, with_reference=True)
    assert learn(policy).kl == 0 and policy.reference is None  # B has now left 0
    stock = get_peft_model(plain_model(models[kind]), LoraConfig(r=3, lora_alpha=6, target_modules="all-linear"))
    adapters = {name: p.full_tensor().clone() for name, p in policy.model.named_parameters() if p.requires_grad}
    assert not stock.base_model.model.load_state_dict(adapters, strict=False).unexpected_keys
    assert sum(map(torch.numel, adapters.values())) == lora.count_adapter_weights(policy.model_info, 3)
    merged, gradients = weights(policy), record_gradients(policy)
    assert learn(policy).kl > 1e-3
    still = replace(ADAPTED, lr=1e-30)
    ((_, _, expected),) = naive_update(stock.base_model.model, plain_model(models[kind]), GROUPS, still, ALGORITHM, 0.3)
    assert distance(gradients[0], expected) < 1e-5
    assert distance(merged, dict(stock.merge_and_unload().named_parameters())) < 1e-6


def two_snapshots(world, folder):
    policy = Policy(find_model(str(folder)), SETTINGS, world.sharded_over(1), with_reference=True)
    found = []
    for _ in range(2):
        learn(policy)
        saved = {name: tensor._local_tensor for name, tensor in policy.snapshot().items()}
        state = policy._training_state()
        assert all(torch.equal(tensor, state[name]._local_tensor) for name, tensor in saved.items())
        found.append({name: tensor.data_ptr() for name, tensor in saved.items()})
    return sorted(state), world.gather(found)


def test_snapshots_reuse_their_buffers_and_each_tensor_is_copied_by_one_of_a_models_copies(models):
    names, ranks = launch(replace(CPU, processes=2), two_snapshots, models["llama"])
    assert all(first == second != {} for first, second in ranks)
    assert sorted(name for first, _ in ranks for name in first) == names
