"""What can be shown about the GPU paths without a GPU, and that the self-checks catch a wrong one."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import triton.language as tl
from support import (
    CPU,
    ROOT,
    KernelFloat,
    distance,
    exits_with,
    naive_update,
    plain_model,
    random_groups,
    record_gradients,
)
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

from benchmarks.update import FIXED_WEIGHTS, our_update
from tango_fast.checks import numerics as selfcheck
from tango_fast.checks.engine import speculation_checks
from tango_fast.cli import main
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.engines.client import Engine
from tango_fast.errors import RunError
from tango_fast.model import attention
from tango_fast.model.find import find_model
from tango_fast.model.packing import pack
from tango_fast.runtime.devices import choose_compute
from tango_fast.trainer.policy import Policy
from tango_kernels import _policy_loss, policy_loss

COMPUTE = choose_compute(CPU)
CONFIGS = [AutoConfig.for_model("qwen3", num_attention_heads=4, num_key_value_heads=2, head_dim=128)]
WINDOWED = [AutoConfig.for_model("mistral", num_attention_heads=4, num_key_value_heads=2, head_dim=32)]


@pytest.fixture
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(selfcheck, "_VOCABULARY", 5000)


def failures(compute):
    return [check.name for check in selfcheck.numerical_checks(compute, CONFIGS) if not check.passed]


def by_segment(bottom_right):
    """A varlen kernel's contract, spelt out with SDPA."""

    def kernel(q, k, v, q_starts, k_starts, longest_q, longest_k, scale, window_size):
        assert q_starts.dtype == k_starts.dtype == torch.int32
        assert (longest_q, longest_k) == (q_starts.diff().max(), k_starts.diff().max())
        outputs = []
        for (a, b), (c, d) in zip(pairwise(q_starts.tolist()), pairwise(k_starts.tolist()), strict=True):
            mask = causal_lower_right(b - a, d - c) if bottom_right else None
            if window_size[0] >= 0:
                mask = (
                    torch.ones(b - a, d - c, dtype=torch.bool).tril(d - c - b + a).triu(d - c - b + a - window_size[0])
                )
            heads = (x.transpose(0, 1)[None] for x in (q[a:b], k[c:d], v[c:d]))
            out = scaled_dot_product_attention(*heads, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)

    return lambda kind: kernel


def test_the_varlen_layout_is_right_and_a_top_left_kernel_would_be_caught(monkeypatch, small_vocabulary):
    monkeypatch.setattr(attention, "varlen_kernel", by_segment(bottom_right=True))
    assert failures(replace(COMPUTE, attention="varlen")) == []
    selfcheck.require_agreement(replace(COMPUTE, attention="varlen"), WINDOWED)
    monkeypatch.setattr(attention, "varlen_kernel", by_segment(bottom_right=False))
    with pytest.raises(RunError, match=r"attention, 4/2 heads of 128 \(varlen\) failed.*run.attention=sdpa"):
        selfcheck.require_agreement(replace(COMPUTE, attention="varlen", dtype=torch.bfloat16), CONFIGS)


def test_torchs_own_varlen_function_takes_our_call():
    batch, meta = pack(random_groups([[3, 4], [5]])), torch.device("meta")
    q, k, v = (torch.empty(len(batch.tokens), n, 64, device=meta, requires_grad=True) for n in (4, 2, 2))
    attend = attention.Varlen(batch.segments, meta, attention.varlen_kernel("varlen"))
    out = attend(0, q, k, v, 0.1)
    assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), (q, k, v)))] == [x.shape for x in (q, q, k, v)]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the older meta kernel does not know out_dtype")
def test_the_gpu_matmul_that_sums_dw_in_fp32_is_a_valid_call(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # It refuses the meta device.
    shapes = [(8, 4), (9, 4)]
    hidden, weight = (torch.empty(size, dtype=torch.bfloat16, device="meta", requires_grad=True) for size in shapes)
    tokens = torch.empty(8, dtype=torch.int64, device="meta")
    for share in (1, 0.5):
        loss = policy_loss(hidden, weight, tokens, tokens, vocab_share=share, chunk_rows=4, skip_ignored=False).loss
        assert [gradient.shape for gradient in torch.autograd.grad(loss, (hidden, weight))] == shapes


@pytest.mark.skipif(torch.cuda.is_available(), reason="doctor runs Liger's compiled kernels")
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.slow
def test_ligers_own_kernels_interpreted_give_the_naive_gradient(world, models, monkeypatch, kind):
    monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x))  # libdevice is not interpreted
    monkeypatch.setattr("liger_kernel.ops.swiglu.float", KernelFloat, raising=False)
    world = replace(world, compute=replace(world.compute, layers="liger"))
    groups, algorithm = random_groups([[3, 2], [1, 2]], template=2), AlgorithmConfig(problems=2, kl_coef=0.0)
    policy = Policy(
        find_model(str(models[kind])), replace(FIXED_WEIGHTS, recompute_layers=1), world, with_reference=False
    )
    gradients = record_gradients(policy)
    with torch.autograd.profiler.profile() as profile:
        our_update(policy, groups, algorithm, 0.1)
    stock = plain_model(models[kind])
    assert distance(gradients[0], naive_update(stock, stock, groups, FIXED_WEIGHTS, algorithm, 0.1)[0][2]) < 1e-5
    ran = {event.name for event in profile.function_events}
    assert {f"Liger{name}FunctionBackward" for name in ("RMSNorm", "SiLUMul", "Rope")} <= ran


def test_the_cpu_attention_is_linear_in_the_packed_length():
    def pairs(copies):
        segments = pack(random_groups([[40, 300, 90, 170, 20]] * copies, template=100)).segments
        buckets = attention.packed_attention(segments, COMPUTE)._buckets
        return sum(count * rows * keys for count, rows, keys, _ in buckets)

    assert pairs(40) < 10.5 * pairs(4)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_right_bf16_paths_pass_with_room_to_spare(kernels, small_vocabulary):
    checks = selfcheck.numerical_checks(replace(COMPUTE, dtype=torch.bfloat16, kernels=kernels), CONFIGS)
    assert all(check.error < check.limit / 2 for check in checks)


def test_a_wrong_entropy_gradient_and_a_kernel_that_cannot_run_are_caught(monkeypatch, small_vocabulary):
    def without_entropy(*arguments):
        results = token_losses(*arguments)
        results[-1] = 0
        return results

    token_losses = _policy_loss._token_losses
    monkeypatch.setattr(_policy_loss, "_token_losses", without_entropy)
    found = failures(replace(COMPUTE, dtype=torch.bfloat16, attention="flash-attn-4"))
    assert found == ["policy loss", "attention, 4/2 heads of 128", "qwen3 decoder"]


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
@pytest.mark.slow
def test_doctor_passes(engine, capfd):
    main(["doctor", "--engine", engine, "--json"])
    *table, last = capfd.readouterr().out.splitlines()
    checks = json.loads(last)["checks"]
    assert len(checks) == sum(line.endswith(" ok") for line in table) >= 11
    assert checks[-1]["path"].startswith(engine)


@pytest.fixture
def stale_engines(monkeypatch):
    """Engines that wake with the first weights they were sent."""
    wake, first = Engine.wake, {}

    def stale(engine, weights, version=0):
        wake(engine, first.setdefault(engine, [(name, weight.clone()) for name, weight in weights]), version)

    monkeypatch.setattr(Engine, "wake", stale)


@pytest.mark.slow
def test_doctor_catches_an_engine_that_wakes_with_old_weights(stale_engines, small_vocabulary, capfd):
    with exits_with(1):
        main(["doctor", "--engine", "torch"])
    failed = [line[:40].strip() for line in capfd.readouterr().out.splitlines() if line.endswith("FAILED")]
    assert failed == ["sleep, update and wake", "sampling distribution"]


@pytest.mark.vllm
def test_the_speculation_checks_do_not_pass_an_engine_that_drafts_nothing(world):
    checks = list(speculation_checks(world, {}))
    assert [check.passed for check in checks] == [True] * 4 + [False] and checks[-1].error == 1


@pytest.mark.slow
def test_a_run_stops_when_its_engine_has_other_weights(stale_engines, models, tmp_path, capfd):
    overrides = f"generator.model={models['llama']}", "generator.lr=0.05", "verifier.enabled=false", "engine.kind=torch"
    with exits_with(1):
        main(["train", str(ROOT / "configs/tiny.toml"), f"run.dir={tmp_path}", "algorithm.problems=2", *overrides])
    assert "engine and trainer disagree" in capfd.readouterr().err
