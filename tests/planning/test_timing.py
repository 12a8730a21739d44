"""The time model against published runs on H100s, and the shape of its costs."""

import pytest
from transformers import AutoConfig

from tango_fast.config.schema import Config
from tango_fast.model.find import dimensions, find_model_info
from tango_fast.model.info import ModelInfo
from tango_fast.planning import timing
from tango_fast.planning.memory import GIB, Footprint, Hardware, Lengths
from tango_fast.planning.timing import Wake

LLAMA = find_model_info("meta-llama/Llama-3.1-8B-Instruct")
QWEN = find_model_info("Qwen/Qwen2.5-7B")
QWEN3_8B = ModelInfo(AutoConfig.for_model("qwen3", **dimensions(36, 4096, 12288, 32, 8, 151936)))
QWEN3_14B = ModelInfo(AutoConfig.for_model("qwen3", **dimensions(40, 5120, 17408, 40, 8, 151936)))


def role(shape, ranks=1, shards=1, lengths=None, changes=None):
    config = Config().with_overrides({"engine.speculation": False, "engine.max_sequences": 1024} | (changes or {}))
    footprint = Footprint(config, "generator", shape, Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40), shards)
    if lengths:
        vars(footprint)["lengths"] = lengths
    return footprint


def share_of(published, predicted):
    print(f"predicted {predicted:.4g} s, published {published:.4g} s: {predicted / published:.2f}")
    return predicted / published


def test_vllm_with_one_request():
    """github.com/vllm-project/vllm/pull/16937: 133 tokens a second on MT-Bench, without drafts."""
    assert 0.88 < share_of(1 / 133, timing.decoding_token(role(LLAMA), live=1, context=200)) < 1.1


def test_vllm_with_four_requests():
    """docs.gpustack.ai/latest/performance-lab/qwen3-8b/h100-latency: vLLM 0.11's median time between tokens."""
    context = 4 * (233 + 221 / 2)  # its mean prompt, and half of its mean response
    assert 0.88 < share_of(7.37e-3, timing.decoding_token(role(QWEN3_8B), live=4, context=context)) < 1.1


def test_vllm_with_a_full_batch():
    """research.aimultiple.com/inference-engines: 12,553 tokens a second for 1,000 ShareGPT prompts, offline.

    The lengths are those that GPUStack reports for 1,000 such prompts. The cache is what 80% of the card leaves.
    """
    engine = role(LLAMA, lengths=Lengths(0, 217, 202, 1024), changes={"algorithm.problems": 1000})
    predicted = timing.decoding(engine, 45 * GIB, Wake(1000, 1000, synced=True)).seconds
    assert 0.8 < share_of(1000 * 202 / 12553, predicted) < 1.25


def test_vllm_as_a_server_of_long_prompts_is_slower_than_predicted():
    """GPUStack's performance lab, qwen3-14b/h100.md: 500 prompts of 4,000 tokens, with 200 sampled for each."""
    engine = role(QWEN3_14B)
    live = 39 * GIB / engine.token_cache / 4100  # what 90% of the card leaves
    decoding = 500 * 200 / live * timing.decoding_token(engine, live, live * 4100)
    assert 0.6 < share_of(227.57, 500 * timing.prefill(engine, 4000, cached=0) + decoding) < 1


def test_a_whole_step_of_nemo_rl_is_slower_than_predicted():
    """NeMo-RL 0.5's performance summary: on-policy GRPO on 16 H100s, 2,048 responses of 1,019 tokens in 92.8 s.

    Its 1,581 tokens a second and GPU leave 127 for a prompt. Its recipe recomputes every layer. We take it to repeat
    each prompt, and to make a pass for the old log-probs. The model knows nothing of its pipeline stages.
    """
    changes = {"algorithm.problems": 64, "memory.network_gbit": 2560}
    policy = role(LLAMA, ranks=16, shards=8, lengths=Lengths(0, 127, 1019, 4096 - 127), changes=changes)
    sampling = timing.waking(policy) + timing.decoding(policy, 30 * GIB, Wake(64, 2048, synced=True)).seconds
    five_passes = timing.rounds(policy, 2048 * (127 + 1019) / 16, budget=8192, recompute=32)
    assert 0.6 < share_of(92.8, sampling + five_passes * 6 / 5 + timing.optimizer_step(policy, "none")) < 1


def test_rows_are_nearly_free_up_to_about_250():
    one, free, dear = (timing.decoding_pass(role(QWEN), rows, context=0) for rows in (1, 240, 1000))
    assert free < 1.1 * one
    assert dear > 3.5 * one


def test_drafts_pay_in_a_thin_batch_and_would_cost_time_in_a_full_one(monkeypatch):
    def gain(live):
        plain = timing.decoding_token(role(QWEN), live, 1000 * live)
        return plain / timing.decoding_token(role(QWEN, changes={"engine.speculation": "auto"}), live, 1000 * live)

    assert gain(8) > 1.55
    assert 1 < gain(128) < 1.37
    assert gain(256) == 1
    monkeypatch.setattr(timing, "DRAFTS", [(1, 2**16, 3)])
    assert gain(256) < 0.85


def test_a_cache_that_keeps_requests_waiting_is_never_a_gain():
    engine = role(QWEN, ranks=8, changes={"engine.speculation": True})
    seconds = [timing.decoding(engine, gib * GIB, Wake(256, 1280, synced=True)).seconds for gib in (40, 6, 4, 3, 1)]
    assert seconds == sorted(seconds)
    assert seconds[-1] > 1.5 * seconds[0]


def test_copies_of_a_model_pay_for_summing_their_gradients():
    slow = {"memory.network_gbit": 25}
    one, two = (timing.optimizer_step(role(QWEN, 16, shards, changes=slow), "none") for shards in (16, 8))
    assert two - one == pytest.approx(4 * 7.62e9 / (25e9 / 8), rel=0.01)  # one fp32 model crosses each node's link
