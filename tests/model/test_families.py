"""Mistral, Gemma 3, OLMo 3 and SmolLM3 against stock transformers, on sequences longer than the window."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import distance, naive_update, plain_logprobs, plain_model, random_groups, record_gradients, write_model

from benchmarks.update import STILL, our_update
from tango_fast.config import AlgorithmConfig, Config
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchEngine
from tango_fast.engines.weight_sync import Bucket
from tango_fast.errors import InputError
from tango_fast.model.decoder import Shape
from tango_fast.model.source import find_model
from tango_fast.planning.footprint import GIB, Hardware
from tango_fast.planning.search import make_plan
from tango_fast.records import Request
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy

MIXED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "mistral": {"sliding_window": 16},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 24, "tie_word_embeddings": True},
    "olmo3": MIXED | {"hidden_size": 128},
    "smollm3": {"no_rope_layers": [1, 0], "hidden_size": 128},
    "qwen2": MIXED | {"use_sliding_window": True, "max_window_layers": 0},
}
CPU, PROMPT = torch.device("cpu"), np.arange(20, 70, dtype=np.int32)
REQUESTS = [Request(PROMPT[:length], length, 24) for length in (5, 30, 50)]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp(request.param), request.param, **FAMILIES[request.param])


def test_the_gradient_is_transformers(world, folder):
    groups, algorithm = (
        random_groups([[40, 3, 25], [18, 60]], template=20),
        AlgorithmConfig(problems=2, entropy_coef=0.1),
    )
    policy = Policy(find_model(str(folder)), replace(STILL, recompute_layers=1), world, with_reference=True)
    gradients = record_gradients(policy)
    our_update(policy, groups, algorithm, 0.3)
    ((_, _, expected),) = naive_update(plain_model(folder), plain_model(folder), groups, STILL, algorithm, 0.3)
    assert distance(gradients[0], expected) < 1e-5
    plan = make_plan(Config(), dict.fromkeys(Config().roles, policy.shape), Hardware(1, 1, 80 * GIB, 2**40))
    assert plan.fits and plan.settings["generator.recompute_layers"] == 0


def assert_transformers_log_probs(folder, completions):
    for request, completion in zip(REQUESTS, completions, strict=True):
        expected, _ = plain_logprobs(plain_model(folder), request.prompt, completion.tokens)
        assert completion.logprobs == pytest.approx(expected.detach().numpy(), abs=2e-4)


def test_the_torch_engine(folder):
    source, finished = replace(find_model(str(folder)), stop_ids=()), {}
    engine = TorchEngine(EngineSpec("torch", source, CPU, torch.float32, 256, 4, 2**26, from_files=True))
    for key, request in enumerate(REQUESTS):
        engine.add(key, request)
    while len(finished) < len(REQUESTS):
        finished.update(engine.step())
    assert_transformers_log_probs(folder, [finished[key] for key in range(len(REQUESTS))])


@pytest.mark.vllm
def test_vllm_after_a_weight_sync(folder):
    source = replace(find_model(str(folder)), stop_ids=())
    spec = EngineSpec("vllm", source, CPU, torch.float32, 256, 4, 2**26)
    with (
        closing(Bucket([Shape(source.config)], torch.float32, CPU)) as bucket,
        closing(Engine("engine", spec, bucket, folder / "engine.log", Trace())) as engine,
    ):
        engine.wake(plain_model(folder).requires_grad_(False).named_parameters())
        engine.resume(1)
        assert_transformers_log_probs(folder, [engine.submit(request).result() for request in REQUESTS])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "gemma2", "attn_logit_softcapping": 50}, "caps its attention scores"),
        ({"model_type": "gemma3", "vision_config": {"hidden_size": 8}}, "save its text model alone"),
        ({"model_type": "mamba2", "state_size": 128}, "recurrent state"),
    ],
)
def test_a_family_that_cannot_be_packed_is_refused_with_the_reason(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=reason):
        find_model(str(tmp_path))
