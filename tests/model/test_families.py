"""Each model family matches stock transformers, on sequences that are longer than its windows and RoPE thresholds."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import NEW, SETTINGS, stock, write_family
from support import ORIGIN, distance, naive_update, plain_logprobs, random_groups, record_gradients

from benchmarks.update import FIXED_WEIGHTS, our_update
from tango_fast.checkpoint.models import save_model
from tango_fast.checks.model import require_supported_model
from tango_fast.config.schema import AlgorithmConfig, Config
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchEngine
from tango_fast.engines.weight_sync import Bucket
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.records import Request
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy

CPU = torch.device("cpu")
PROMPT = np.arange(20, 70, dtype=np.int32)
REQUESTS = [Request(PROMPT[:length], length, 24) for length in (5, 50, 30, 1, 30, 40)]


@pytest.fixture(scope="module", params=SETTINGS)
def folder(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp(request.param), request.param)


def test_the_gradient_matches_transformers(world, folder):
    groups = random_groups([[40, 3, 25], [18, 60]], template=20)
    algorithm = AlgorithmConfig(problems=2, entropy_coef=0.1)
    policy = Policy(find_model(str(folder)), replace(FIXED_WEIGHTS, recompute_layers=1), world, with_reference=True)
    gradients = record_gradients(policy)
    our_update(policy, groups, algorithm, 0.3)
    ((_, _, expected),) = naive_update(stock(folder), stock(folder), groups, FIXED_WEIGHTS, algorithm, 0.3)
    assert distance(gradients[0], {name.replace("language_model.", ""): grad for name, grad in expected.items()}) < 1e-5
    plan = make_plan(Config(), dict.fromkeys(Config().roles, policy.model_info), Hardware(1, 1, 80 * GIB, 2**40))
    assert plan.fits and plan.plan.settings["generator.recompute_layers"] == 0


def assert_transformers_log_probs(folder, completions):
    for request, completion in zip(REQUESTS, completions, strict=True):
        expected, _ = plain_logprobs(stock(folder), request.prompt, completion.tokens)
        assert completion.logprobs == pytest.approx(expected.detach().numpy(), abs=2e-4)


def test_the_torch_engines_log_probs_match_transformers(folder):
    source, finished = replace(find_model(str(folder)), stop_ids=()), {}
    engine = TorchEngine(EngineSpec("torch", source, CPU, torch.float32, 256, 4, 2**26, from_files=True))
    for key, request in enumerate(REQUESTS):
        engine.add(key, request)
    while len(finished) < len(REQUESTS):
        finished.update(engine.step().finished)
    assert_transformers_log_probs(folder, [finished[key] for key in range(len(REQUESTS))])


def test_the_family_passes_the_model_check(folder):
    assert require_supported_model(ModelInfo(find_model(str(folder)).config), "generator", "") is None


def test_an_expert_that_a_batch_does_not_use_gets_a_gradient_of_0(world, tmp_path):
    policy = Policy(find_model(str(write_family(tmp_path, "qwen3_moe"))), FIXED_WEIGHTS, world, with_reference=True)
    gradients = record_gradients(policy)
    our_update(policy, random_groups([[2, 3]], template=1), AlgorithmConfig(problems=1), 0.3)
    norms = gradients[0]["model.layers.0.mlp.experts.down_proj"].flatten(1).norm(dim=1)
    assert norms.isfinite().all() and 0 < norms.count_nonzero() < len(norms) / 2


@pytest.mark.vllm
@pytest.mark.parametrize("kind", [kind for kind in SETTINGS if kind not in ("phi", "qwen3_5", "qwen3_moe")])
def test_vllm_matches_transformers_after_a_weight_sync_and_on_an_export(world, tmp_path, kind):
    """Some families are left out, because vLLM's CPU build has no kernels for experts or recurrent layers."""
    source = replace(find_model(str(write_family(tmp_path / "start", kind))), stop_ids=())
    policy = Policy(source, replace(FIXED_WEIGHTS, lr=1e-2), world, with_reference=True)
    our_update(policy, random_groups([[9, 12]]), AlgorithmConfig(problems=1), 0.3)
    save_model(policy, tmp_path / "trained", ORIGIN)
    spec = EngineSpec("vllm", source, CPU, torch.float32, 256, 4, 2**26)
    with (
        closing(Bucket([policy.model_info], torch.float32, CPU)) as bucket,
        closing(Engine("engine", spec, EngineGroup.alone(bucket), tmp_path / "engine.log", Trace())) as engine,
    ):
        engine.wake(policy.weights(torch.float32))
        engine.resume(1)
        assert_transformers_log_probs(tmp_path / "trained", [engine.submit(request).result() for request in REQUESTS])
    if kind in NEW:
        spec = replace(spec, source=replace(find_model(str(tmp_path / "trained")), stop_ids=()), from_files=True)
        with closing(Engine("engine", spec, None, tmp_path / "engine.log", Trace())) as engine:
            engine.wait_until_started()
            engine.resume(1)
            assert_transformers_log_probs(
                tmp_path / "trained", [engine.submit(request).result() for request in REQUESTS]
            )
