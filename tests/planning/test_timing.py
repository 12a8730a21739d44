"""Tests of the time model, against published runs on H100s and against FLOPs that are counted independently."""

from dataclasses import replace

import pytest
from support import ROOT
from transformers import AutoConfig

from tango_fast.config.schema import Config
from tango_fast.model.find import dimensions, find_model_info
from tango_fast.model.info import ModelInfo
from tango_fast.planning import timing
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.lengths import Lengths
from tango_fast.planning.role import PlacedRole
from tango_fast.planning.timing import RolloutPhase

LLAMA = find_model_info("meta-llama/Llama-3.1-8B-Instruct")
QWEN = find_model_info("Qwen/Qwen2.5-7B")
QWEN3_8B = ModelInfo(AutoConfig.for_model("qwen3", **dimensions(36, 4096, 12288, 32, 8, 151936)))
QWEN3_14B = ModelInfo(AutoConfig.for_model("qwen3", **dimensions(40, 5120, 17408, 40, 8, 151936)))

# These are the FLOPs of a forward pass of Llama-3.1-8B, from its published widths.
LAYER_FLOPS_PER_TOKEN = 32 * 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
HEAD_FLOPS_PER_TOKEN = 2 * 4096 * 128256
FLOPS_PER_QUERY_KEY_PAIR = 32 * 4 * 4096
H100_MATMUL_FLOPS = 798e12


def on_h100s(model_info, ranks=1, shard_ranks=1, lengths=None, changes=None):
    """Return a generator on H100s, without speculative decoding unless `changes` turns it on."""
    config = Config().with_overrides({"engine.speculation": False, "engine.max_sequences": 1024} | (changes or {}))
    role = PlacedRole(config, "generator", model_info, Hardware(ranks, min(ranks, 8), 80 * GIB, 2**40), shard_ranks)
    if lengths:
        vars(role)["lengths"] = lengths
    return role


def check_documented_ratio(source, predicted, published):
    """Check that docs/memory.md gives predicted over published seconds beside its link to `source`, and return that."""
    ratio = predicted / published
    print(f"predicted {predicted:.4g} s, published {published:.4g} s: {ratio:.2f}")
    (row,) = (line for line in (ROOT / "docs/memory.md").read_text().splitlines() if source in line)
    assert f"| {ratio:.2f} |" in row
    return ratio


def test_vllm_with_one_request():
    """Compare with vLLM's 133 tokens a second on MT-Bench, without speculative decoding."""
    predicted = timing.seconds_per_token(on_h100s(LLAMA), live=1, context=200)
    assert 0.88 < check_documented_ratio("github.com/vllm-project/vllm/pull/16937", predicted, 1 / 133) < 1.1


def test_vllm_with_four_requests():
    """Compare with vLLM 0.11's median time between tokens, as GPUStack measured it."""
    context = 4 * (233 + 221 / 2)  # Each request has the mean prompt, and half of the mean response.
    predicted = timing.seconds_per_token(on_h100s(QWEN3_8B), live=4, context=context)
    assert 0.88 < check_documented_ratio("performance-lab/qwen3-8b/h100-latency", predicted, 7.37e-3) < 1.1


def test_vllm_with_a_full_batch():
    """Compare with vLLM's 12,553 tokens a second for 1,000 ShareGPT prompts, offline.

    The lengths are those that GPUStack reports for 1,000 such prompts. The cache is what 80% of the card leaves.
    """
    role = on_h100s(LLAMA, lengths=Lengths(0, 217, 202, 1024), changes={"algorithm.problems": 1000})
    predicted = timing.rollout_time(role, 45 * GIB, RolloutPhase(1000, 1000)).total
    assert 0.8 < check_documented_ratio("aimultiple.com/inference-engines", predicted, 1000 * 202 / 12553) < 1.25


def test_the_docs_give_the_error_for_a_server_of_long_prompts():
    """Compare with GPUStack's run of 500 prompts of 4,000 tokens, with 200 tokens sampled for each."""
    role = on_h100s(QWEN3_14B)
    live = 39 * GIB / role.cache_bytes_per_token / 4100  # The cache is what 90% of the card leaves.
    decoding = 500 * 200 / live * timing.seconds_per_token(role, live, live * 4100)
    prompts = 500 * timing.prefill_seconds(role, 4000, cached=0)
    check_documented_ratio("performance-lab/qwen3-14b/h100.md", prompts + decoding, 227.57)


# NVIDIA's aiconfigurator-core 0.12.0 has these timings of vLLM on H100s. The first table has the microseconds of an
# all-reduce in a CUDA graph on 2, 4 and 8 GPUs, by its KiB. The second has Qwen3-32B's milliseconds per output token on
# as many GPUs, by the number of requests, each with 1,024 tokens of input and of output.
ALL_REDUCE_MICROSECONDS = {
    16: (4.49, 4.83, 5.31),
    1024: (8.34, 12.76, 14.97),
    4096: (20.24, 30.25, 30.81),
    65536: (306.72, 329.94, 343.96),
}
QWEN3_32B_MILLISECONDS = {8: (15.90, 10.60, 7.96), 32: (20.06, 13.69, 10.45), 128: (37.84, 25.63, 19.28)}


def check_documented_range(source, ratios):
    """Check that docs/memory.md gives the range of these ratios in the row that has `source`."""
    print(source, " ".join(f"{ratio:.2f}" for ratio in ratios))
    (row,) = (line for line in (ROOT / "docs/memory.md").read_text().splitlines() if source in line)
    assert f"| {min(ratios):.2f} to {max(ratios):.2f} |" in row


def test_vllms_all_reduce():
    ratios = [
        timing.all_reduce_seconds(on_h100s(QWEN), 1024 * kib) / (1e-6 * published)
        for kib, by_size in ALL_REDUCE_MICROSECONDS.items()
        for published in by_size
    ]
    check_documented_range("custom_allreduce_perf", ratios)
    assert all(0.7 < ratio < 1.4 for ratio in ratios)


def test_vllm_with_tensor_parallelism():
    """Compare with a server's time per output token, which includes the prefill of the other requests."""
    sizes = dimensions(64, 5120, 25600, 64, 8, 151936) | {"head_dim": 128}
    on_one_gpu = on_h100s(ModelInfo(AutoConfig.for_model("qwen3", **sizes)), ranks=8)
    ratios = []
    for live, by_size in QWEN3_32B_MILLISECONDS.items():
        for size, published in zip((2, 4, 8), by_size, strict=True):
            role = replace(on_one_gpu, tensor_parallel=size)
            prefill = (live - 1) * timing.prefill_seconds(role, 1024, cached=0) / 1024
            ratios.append((timing.seconds_per_token(role, live, live * 1536) + prefill) / (1e-3 * published))
    check_documented_range("silicon_sample", ratios)
    assert all(0.85 < ratio < 1.15 for ratio in ratios)


def test_the_docs_give_the_error_for_a_step_of_nemo_rl():
    """Compare with NeMo-RL 0.5's on-policy GRPO on 16 H100s: 2,048 responses of 1,019 tokens in 92.8 s.

    Its 1,581 tokens a second and GPU leave 127 for a prompt. Its recipe recomputes every layer. We assume that it
    repeats each prompt, and makes a sixth pass for the old log-probs. The model knows nothing of its pipeline stages.
    """
    changes = {"algorithm.problems": 64, "memory.network_gbit": 2560}
    role = on_h100s(LLAMA, ranks=16, shard_ranks=8, lengths=Lengths(0, 127, 1019, 4096 - 127), changes=changes)
    sampling = timing.wake_seconds(role) + timing.rollout_time(role, 30 * GIB, RolloutPhase(64, 2048)).total
    five_passes = timing.batch_seconds(role, 2048 * (127 + 1019) / 16, budget=8192, recompute=32)
    predicted = sampling + five_passes * 6 / 5 + timing.optimizer_seconds(role, "none")
    check_documented_ratio("about/performance-summary.md", predicted, 92.8)


@pytest.mark.parametrize(("tokens", "cached"), [(100, 0), (4000, 0), (1000, 8000)])
def test_prefill_costs_its_matmuls_and_its_causal_attention(tokens, cached):
    """Check the FLOPs, with matmuls at 75% of the peak rate and attention at half of that."""
    pairs = sum(range(cached, cached + tokens))
    flops = tokens * LAYER_FLOPS_PER_TOKEN + 2 * pairs * FLOPS_PER_QUERY_KEY_PAIR
    predicted = timing.prefill_seconds(on_h100s(LLAMA), tokens, cached)
    assert predicted == pytest.approx(flops / (0.75 * H100_MATMUL_FLOPS), rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "recompute", "forward_passes"),
    [
        ({"algorithm.kl_coef": 0.0}, 0, 3),
        ({}, 0, 4),
        ({}, 16, 4.5),
        ({"algorithm.reference_share": 0.25}, 0, 3.25),
        ({"algorithm.epochs": 2}, 32, 9),
        ({"generator.lora_rank": 8}, 0, 3),
    ],
    ids=str,
)
def test_a_trained_token_costs_the_flops_of_each_of_its_passes(changes, recompute, forward_passes):
    """Check the FLOPs, at 60% of the peak rate. Backward costs two forward passes, or one with LoRA."""
    role = on_h100s(LLAMA, lengths=Lengths(0, 2000, 1000, 1000), changes=changes)  # The mean token has 2,500 keys.
    flops = forward_passes * (LAYER_FLOPS_PER_TOKEN + HEAD_FLOPS_PER_TOKEN + 2500 * FLOPS_PER_QUERY_KEY_PAIR)
    short, long = (timing.micro_batch_seconds(role, tokens, recompute, "none") for tokens in (4000, 8000))
    assert (long - short) / 4000 == pytest.approx(flops / (0.6 * H100_MATMUL_FLOPS), rel=1e-3)


@pytest.mark.parametrize(("lora_rank", "backward_matmuls"), [(0, 2), (8, 1)])
def test_a_sampled_vocabulary_saves_its_share_of_the_heads_backward_matmuls(lora_rank, backward_matmuls):
    roles = (on_h100s(LLAMA, changes={"generator.lora_rank": lora_rank, "algorithm.vocab_share": s}) for s in (1, 0.25))
    exact, sampled = (timing.micro_batch_seconds(role, 8000, 0, "none") for role in roles)
    flops = 0.75 * backward_matmuls * HEAD_FLOPS_PER_TOKEN
    assert (exact - sampled) / 8000 == pytest.approx(flops / (0.6 * H100_MATMUL_FLOPS), rel=1e-3)


def test_a_sampled_vocabulary_saves_nothing_for_primes_model():
    roles = (on_h100s(LLAMA, changes={"verifier.kind": "prime", "algorithm.vocab_share": s}) for s in (1, 0.25))
    exact, sampled = (timing.micro_batch_seconds(replace(role, name="verifier"), 8000, 0, "none") for role in roles)
    assert exact == sampled


def test_rows_are_nearly_free_up_to_about_250():
    single, few, many = (timing.decode_pass_seconds(on_h100s(QWEN), rows, context=0) for rows in (1, 240, 1000))
    assert few < 1.1 * single
    assert many > 3.5 * single


def test_speculative_decoding_pays_in_a_small_batch_and_would_cost_time_in_a_full_one(monkeypatch):
    def speedup(live):
        plain = timing.seconds_per_token(on_h100s(QWEN), live, 1000 * live)
        speculative = on_h100s(QWEN, changes={"engine.speculation": "auto"})
        return plain / timing.seconds_per_token(speculative, live, 1000 * live)

    assert speedup(8) > 1.55
    assert 1 < speedup(128) < 1.37
    assert speedup(256) == 1
    monkeypatch.setattr(timing, "DRAFTS", [(1, 2**16, 3)])
    assert speedup(256) < 0.85


def test_a_cache_that_keeps_requests_waiting_is_never_a_gain():
    role = on_h100s(QWEN, ranks=8, changes={"engine.speculation": True})
    seconds = [timing.rollout_time(role, gib * GIB, RolloutPhase(256, 1280)).total for gib in (40, 6, 4, 3, 1)]
    assert seconds == sorted(seconds)
    assert seconds[-1] > 1.5 * seconds[0]


def test_replicas_of_a_model_pay_for_summing_their_gradients():
    slow = {"memory.network_gbit": 25}
    sharded, replicated = (timing.optimizer_seconds(on_h100s(QWEN, 16, size, changes=slow), "none") for size in (16, 8))
    # One model in fp32 crosses each node's link.
    assert replicated - sharded == pytest.approx(4 * 7.62e9 / (25e9 / 8), rel=0.01)
