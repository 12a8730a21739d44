"""Each exact saving is exact, and is really made."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import (
    CPU,
    VOCABULARY,
    completion,
    distance,
    naive_update,
    plain_model,
    prepared,
    random_groups,
    record_gradients,
    tiny_config,
)
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import peak_bytes
from benchmarks.plain import plain_update
from benchmarks.update import FIXED_WEIGHTS, our_update, perturb_weights
from tango_fast.commands.startup.build import build_trainer
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchEngine
from tango_fast.model.find import find_model
from tango_fast.records import Group, Request, Response
from tango_fast.runtime.distributed import single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

# Prompts over three tokens, so that they are often equal, or prefixes of one another.
PROMPTS = st.lists(st.integers(0, 2), min_size=1, max_size=5)
RESPONSES = st.tuples(st.lists(st.integers(0, VOCABULARY - 1), min_size=1, max_size=30), st.booleans())
BATCHES = st.lists(st.tuples(PROMPTS, st.lists(RESPONSES, min_size=2, max_size=4)), min_size=1, max_size=5)


def policy_for(world, folder, with_reference=True, **changes):
    return Policy(find_model(str(folder)), replace(FIXED_WEIGHTS, **changes), world, with_reference=with_reference)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.slow
def test_gradients_equal_the_plain_ones_on_any_ragged_groups(world, models, kind):
    policy, model, reference = policy_for(world, models[kind]), plain_model(models[kind]), plain_model(models[kind])
    perturb_weights(policy.model)
    perturb_weights(model)
    gradients = record_gradients(policy)

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(BATCHES, st.integers(0, 20), st.integers(1, 200), st.integers(-1, 2))
    def check(batch, template, budget, recompute):
        groups = [
            Group(i, completion([9] * template + prompt).tokens, tuple(Response(completion(t), r) for t, r in samples))
            for i, (prompt, samples) in enumerate(batch)
        ]
        algorithm = AlgorithmConfig(problems=len(groups), kl_coef=0.1, entropy_coef=0.1)
        policy.plan = replace(policy.plan, micro_batch_tokens=budget)
        policy.model.recompute(recompute)
        our_update(policy, groups, algorithm, 0.1)
        plain_update(policy, groups, algorithm, 0.1)
        ((_, norm, stock),) = naive_update(model, reference, groups, FIXED_WEIGHTS, algorithm, 0.1)
        # With no advantage anywhere the gradient is so small that fp32 rounding alone reaches 1e-5 of it.
        assume(norm > 0.5)
        assert distance(gradients[-2], gradients[-1]) < 1e-5
        assert distance(gradients[-2], stock) < 1e-5

    check()


def rows_through(module):
    seen = []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    return seen


@pytest.mark.parametrize(("recompute", "passes"), [(0, [1, 1]), (1, [2, 1]), (-1, [2, 2])])
def test_what_an_update_computes(world, models, recompute, passes):
    policy, groups = policy_for(world, models["qwen2"], recompute_layers=recompute), random_groups([[5, 6, 7], [8, 9]])
    seen = [rows_through(layer.mlp) for layer in (*policy.model.layers, policy.reference.layers[0])]
    our_update(policy, groups, AlgorithmConfig(problems=2), 0.1)
    once = 7 + sum(len(group.prompt) - 7 - 1 for group in groups) + 35  # template, problems, responses
    assert seen == [[once] * count for count in (*passes, 1)]


def test_logged_means_count_a_group_that_was_kept_by_chance_as_often_as_it_stands_for(world, models, monkeypatch):
    policy = policy_for(world, models["qwen2"])
    perturb_weights(policy.model)
    useful, level = random_groups([[5, 9], [12, 7]], verifications=1)
    useful = replace(useful, responses=tuple(replace(r, reward=n) for n, r in enumerate(useful.responses)))
    copies = [Group(n, level.prompt, tuple(Response(r.completion) for r in level.responses)) for n in range(1, 5)]

    def stats(share, kept=()):
        monkeypatch.setattr(
            "tango_fast.trainer.update.seeded_chance", lambda share, _, index: share == 1 or index in kept
        )
        update = Update(policy, AlgorithmConfig(problems=5, zero_advantage_share=share), 0.1, Trace())
        update.add([useful, *copies])
        return update.finish()

    exact, sampled = stats(1.0), stats(0.25, [2])
    assert sampled.tokens < exact.tokens
    for key in ("advantage_abs", "entropy", "kl", "logprob_gap"):
        assert getattr(sampled, key) == pytest.approx(getattr(exact, key), rel=1e-5), key
    for kept in ([], [1, 2, 3]):
        assert stats(0.25, kept).advantage_abs == pytest.approx(exact.advantage_abs, rel=1e-5)


def test_no_reference_is_loaded_when_beta_is_0(models, tmp_path):
    switches = "algorithm.kl_coef=0", "verifier.enabled=false", "engine.kind=torch"
    job = prepared(tiny_config(tmp_path, f"generator.model={models['llama']}", *switches))
    with single_process_world(CPU) as world, build_trainer(world, job) as trainer:
        assert trainer.policies["generator"].reference is None


def test_nothing_in_a_micro_batch_reads_a_value_back(world, models):
    ops = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            ops.add(function.overloadpacket.__name__)
            return result

    update = Update(policy_for(world, models["qwen2"]), AlgorithmConfig(problems=2), 0.1, Trace())
    update.add(random_groups([[5, 6], [8, 9]]))
    with Watch():
        update.backward_on(range(world.size))
    assert "embedding_dense_backward" in ops
    assert not ops & {"_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero"}


def test_ten_times_the_batch_takes_no_more_memory(world, models):
    policy = policy_for(world, models["qwen2"], micro_batch_tokens=400, recompute_layers=0)

    def peak(count):
        groups = random_groups([[60, 50, 70]] * count)
        return peak_bytes(lambda: our_update(policy, groups, AlgorithmConfig(problems=count), 0.1), torch.device("cpu"))

    peak(1)  # the optimizer's state
    assert peak(40) < 1.1 * peak(4)


def test_the_torch_engine_computes_a_shared_prefix_once_and_no_finished_sequence(models):
    source = replace(find_model(str(models["llama"])), stop_ids=())
    sampler = TorchEngine(EngineSpec("torch", source, torch.device("cpu"), torch.float32, 512, 4, 2**27))
    sampler.start_load()
    sampler.load(sampler._spec.read_files)
    rows, lengths = rows_through(sampler._model.model.embed_tokens), [2, 9, 3, 9, 4, 5]
    for key, length in enumerate(lengths):  # two problems of 11 tokens behind a template of 100
        sampler.add(key, Request(np.array([1] * 100 + [2 + key // 3] * 11, np.int32), key, length))
    finished = {key: step for step in range(1, 10) for key, _ in sampler.step().finished}
    assert sum(rows) == 100 + 2 * 10 + sum(lengths)
    assert finished == {0: 2, 1: 9, 2: 3, 3: 9, 4: 2 + 4, 5: 3 + 5}  # 4 and 5 start as soon as a row is free
