"""Both engines match stock transformers when they run in their real child processes."""

import json
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import plain_logprobs, plain_model, write_model

from tango_fast.engines import weight_sync
from tango_fast.engines.client import Engine, child_environment
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import RunError, describe_error
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.records import Request
from tango_fast.runtime.trace import Trace

PROMPT = np.arange(20, 320, dtype=np.int32) % 250  # This is long enough to fill blocks of vLLM's prefix cache.
CPU = torch.device("cpu")


@contextmanager
def start_engine(kind, folder):
    source = find_model(str(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weight_sync, "_TARGET_VALUES", 1)  # An update then fills the bucket several times.
        bucket = weight_sync.Bucket([ModelInfo(source.config)], torch.float32, CPU)
    spec = EngineSpec(kind, source, CPU, torch.float32, max_length=512, max_sequences=16, cache_bytes=2**27)
    with (
        closing(bucket),
        closing(Engine("engine", spec, EngineGroup.alone(bucket), folder / "engine.log", Trace())) as engine,
    ):
        yield engine


@pytest.fixture(scope="module", params=["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def rig(request, tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("engine"), "qwen2", eos_token_id=5)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [6, 7], "top_k": 2, "do_sample": True}))
    with start_engine(request.param, folder) as engine:
        yield SimpleNamespace(engine=engine, folder=folder, source=find_model(str(folder)))


def perturbed_model(folder, seed):
    model = plain_model(folder).requires_grad_(False)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def sample(engine, model, requests):
    engine.wake(model.named_parameters())
    futures = [engine.submit(request) for request in requests]
    engine.resume(1)
    completions = [future.result() for future in futures]
    engine.sleep()
    return completions


def max_logprob_gap(model, requests, completions):
    worst = 0.0
    for request, completion in zip(requests, completions, strict=True):
        expected, _ = plain_logprobs(model, request.prompt, completion.tokens, request.temperature)
        worst = max(worst, np.abs(expected.detach().numpy() - completion.logprobs).max())
    return worst


def test_a_long_temporary_folder_is_not_used_for_vllms_sockets(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    assert "VLLM_RPC_BASE_PATH" not in child_environment(CPU)
    monkeypatch.setattr(tempfile, "tempdir", "/" + 70 * "x")
    assert child_environment(CPU)["VLLM_RPC_BASE_PATH"] == "/dev/shm"


def test_waking_gives_the_trainers_weights_not_the_base_ones(rig):
    requests, model = [Request(PROMPT[:9], seed, 12) for seed in range(3)], perturbed_model(rig.folder, 1)
    for _ in range(2):
        # On a CPU vLLM's sleep frees nothing, so a reload that did nothing could pass without this wipe.
        rig.engine.wake((name, torch.zeros_like(weight)) for name, weight in model.named_parameters())
        rig.engine.sleep()
        completions = sample(rig.engine, model, requests)
        assert max_logprob_gap(model, requests, completions) < 1e-4
        assert max_logprob_gap(plain_model(rig.folder), requests, completions) > 0.1


def test_no_cached_prefix_outlives_an_update(rig):
    requests = [Request(PROMPT, seed, 8) for seed in range(2)]
    for seed in (2, 3):
        model = perturbed_model(rig.folder, seed)
        assert max_logprob_gap(model, requests, sample(rig.engine, model, requests)) < 1e-4


def test_log_probs_follow_the_temperature(rig):
    model = perturbed_model(rig.folder, 4)
    requests = [Request(PROMPT[:30], 0, 16, temperature) for temperature in (0.6, 1.0, 1.3)]
    assert max_logprob_gap(model, requests, sample(rig.engine, model, requests)) < 1e-4


def test_top_p_renormalises_which_is_why_it_is_refused_with_importance_weights(rig):
    model, requests = perturbed_model(rig.folder, 4), [Request(PROMPT[:9], seed, 1, top_p=0.3) for seed in range(40)]
    ranked, order = model(torch.from_numpy(PROMPT[:9]).long()[None]).logits[0, -1].softmax(-1).sort(descending=True)
    size = int((ranked.cumsum(0) < 0.3).sum()) + 1
    nucleus = dict(zip(order[:size].tolist(), (ranked[:size] / ranked[:size].sum()).log().tolist(), strict=True))
    for completion in sample(rig.engine, model, requests):
        assert completion.logprobs[0] == pytest.approx(nucleus[completion.tokens[0]], abs=1e-4)


def test_tokens_are_drawn_from_the_models_distribution(rig):
    model, count = perturbed_model(rig.folder, 5), 1000
    completions = sample(rig.engine, model, [Request(PROMPT[:2], seed, 1, 0.25) for seed in range(count)])
    p = (model(torch.from_numpy(PROMPT[:2]).long()[None]).logits[0, -1] / 0.25).softmax(-1).numpy()
    seen = np.bincount([completion.tokens[0] for completion in completions], minlength=len(p))
    assert (np.abs(seen - count * p) < 4 * np.sqrt(count * p) + 3).all()
    assert (seen > 0).sum() > 10  # The folder's own top_k of 2 is not applied.


def test_a_sample_follows_its_seed_and_not_its_batch(rig):
    model, requests = (
        perturbed_model(rig.folder, 6),
        [Request(PROMPT[:9], seed, 10) for seed in range(2**62, 2**62 + 6)],
    )
    together = [completion.tokens.tolist() for completion in sample(rig.engine, model, requests)]
    assert len(set(map(tuple, together))) == len(requests)
    assert sample(rig.engine, model, requests[3:4])[0].tokens.tolist() == together[3]


def test_every_eos_stops_and_ids_beyond_the_tokenizer_pass(rig):
    model, stops = perturbed_model(rig.folder, 7), {5, 6, 7, rig.source.tokenizer().eos_token_id}
    requests = [Request(PROMPT[: 1 + 3 * seed], seed, 60 + seed) for seed in range(80)]  # These do not all fit at once.
    completions = sample(rig.engine, model, requests)
    assert {completion.tokens[-1] for completion in completions if not completion.truncated} == stops
    for request, completion in zip(requests, completions, strict=True):
        assert not stops & set(completion.tokens[:-1].tolist())
        assert completion.truncated == (completion.tokens[-1] not in stops)
        assert not completion.truncated or len(completion.tokens) == request.max_tokens
    assert max(completion.tokens.max() for completion in completions) >= len(rig.source.tokenizer())
    assert max_logprob_gap(model, requests, completions) < 1e-4


def test_a_stop_text_ends_a_sample_at_the_token_that_completes_it(rig):
    model, tokenizer = perturbed_model(rig.folder, 9), rig.source.tokenizer().backend_tokenizer
    requests = [Request(PROMPT[:9], seed, 100) for seed in range(24)]
    uncut, cases = sample(rig.engine, model, requests), []
    for request, full in zip(requests, uncut, strict=True):
        texts = [tokenizer.decode(full.tokens[:n].tolist(), False) for n in range(len(full.tokens))]
        # Each of these tokens is one printable character.
        plain = (n for n in range(8, len(texts)) if full.tokens[n - 3 : n].max() < 94)
        if stop := next((texts[n][-3:] for n in plain), None):
            cases.append((replace(request, stop=stop), full.tokens[: [stop in text for text in texts].index(True)]))
    assert len(cases) > 5
    for (_, expected), cut in zip(cases, sample(rig.engine, model, [request for request, _ in cases]), strict=True):
        assert cut.tokens.tolist() == expected.tolist() and not cut.truncated


SEVERAL_TOKENS_A_STEP = """
import pickle, sys
from types import SimpleNamespace
import numpy as np
from tango_fast.engines.vllm_engine import VllmEngine
spec, requests = pickle.load(open(sys.argv[1], "rb"))
sampler, results = VllmEngine(spec), []
core, get_output = sampler._llm.llm_engine.engine_core, sampler._llm.llm_engine.engine_core.get_output
def passes(count):
    joined = {}
    for new in (output for _ in range(count) for output in get_output().outputs):
        old = joined.get(new.request_id)
        if old:
            new.new_token_ids = old.new_token_ids + new.new_token_ids
            logprobs = np.concatenate([old.new_logprobs.logprobs, new.new_logprobs.logprobs])
            new.new_logprobs = new.new_logprobs._replace(logprobs=logprobs)
        joined[new.request_id] = new
    return SimpleNamespace(outputs=list(joined.values()), scheduler_stats=None)
for tokens in (1, 4):  # This imitates speculative decoding, which vLLM's CPU runner lacks.
    core.get_output = lambda: passes(tokens)
    for key, request in enumerate(requests):
        sampler.add(key, request)
    results.append({})
    while len(results[-1]) < len(requests):
        results[-1].update(sampler.step().finished)
pickle.dump(results, open(sys.argv[1], "wb"))
"""


@pytest.mark.vllm
def test_stops_limits_and_log_probs_hold_when_a_step_returns_several_tokens(models, tmp_path):
    spec = EngineSpec("vllm", find_model(str(models["qwen2"])), CPU, torch.float32, 512, 64, 2**27, from_files=True)
    requests = [Request(PROMPT[:9], seed, 5 + seed % 40, stop="abcde"[seed % 5]) for seed in range(240)]
    (tmp_path / "io").write_bytes(pickle.dumps((spec, requests)))
    subprocess.run(
        [sys.executable, "-c", SEVERAL_TOKENS_A_STEP, tmp_path / "io"], env=child_environment(CPU), check=True
    )
    single, several = pickle.loads((tmp_path / "io").read_bytes())
    assert len({len(output.tokens) % 4 for output in single.values() if not output.truncated}) == 4
    for key, expected in single.items():
        assert (several[key].tokens.tolist(), several[key].truncated) == (expected.tokens.tolist(), expected.truncated)
        assert several[key].logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_paused_engine_holds_its_requests_and_takes_new_ones_mid_flight(rig):
    model, engine = perturbed_model(rig.folder, 8), rig.engine
    requests = [Request(PROMPT[: 5 + 40 * seed], seed, 100) for seed in range(6)]
    engine.wake(model.named_parameters())
    futures = [engine.submit(request) for request in requests[:3]]
    engine.resume(1)
    engine.pause()
    futures += [engine.submit(request) for request in requests[3:]]
    time.sleep(0.5)
    assert not any(future.done() for future in futures[3:])
    engine.resume(1)
    assert max_logprob_gap(model, requests, [future.result() for future in futures]) < 1e-4
    engine.sleep()


def test_a_missing_weight_and_a_dead_engine_are_named(models):
    weights = dict(plain_model(models["llama"]).requires_grad_(False).named_parameters())
    del weights["model.layers.1.self_attn.k_proj.weight"]
    with start_engine("torch", models["llama"]) as engine:
        with pytest.raises(RunError, match=r"not sent model\.layers\.1\.self_attn\.k_proj"):
            engine.wake(weights.items())
        waiting = engine.submit(Request(PROMPT, 0, 5))
        engine._worker.process.kill()
        with pytest.raises(RunError, match="killed by signal 9"):
            waiting.result(timeout=20)
        with pytest.raises(RunError, match="killed by signal 9"):
            engine.resume(1)


def test_a_child_sees_only_its_ranks_gpu_and_nothing_of_torchrun(monkeypatch):
    for name, value in {"CUDA_VISIBLE_DEVICES": "4,6", "RANK": "1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    env = child_environment(torch.device("cuda", 1))
    assert (env["CUDA_VISIBLE_DEVICES"], env["VLLM_NO_USAGE_STATS"]) == ("6", "1")
    assert not {"RANK", "MASTER_PORT"} & env.keys()


def test_an_error_that_only_announces_its_cause_is_reported_with_that_cause():
    def failing_backend(graph, inputs):
        raise TypeError("the real cause")

    with pytest.raises(Exception, match="raised:\n") as caught:
        torch.compile(torch.sin, backend=failing_backend)(torch.ones(1))
    assert describe_error(caught.value).endswith("raised: TypeError: the real cause")
