"""Tests of what other trainers need from the kernels: their own tensors, torch.compile and a standalone package."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from support import DEVICE, ROOT
from torch._dynamo.utils import counters
from torch.distributed.tensor import Shard, distribute_tensor

from tango_fast.config.schema import VERSION
from tango_kernels import _tuning, fused_loss, policy_loss, step_advantages, token_logprobs, token_returns

VOCABULARY = 37


def make_batch(length=5, dtype=torch.float32):
    """Return [hidden, weight, bias] and padded tokens. The hidden states are a slice, as they are in a trainer."""
    torch.manual_seed(length)
    with torch.device(DEVICE):
        leaves = torch.randn(3, length + 1, 8, dtype=dtype)[:, :-1], torch.randn(VOCABULARY, 8), torch.randn(VOCABULARY)
        tokens = torch.randint(VOCABULARY - 4, (3, length))
    tokens[0, 1:] = tokens[2, 0] = -100
    return [leaf.requires_grad_() for leaf in leaves], tokens


def make_advantages(tokens):
    return torch.linspace(-1, 2, len(tokens), device=DEVICE)[:, None]


def naive(hidden, weight, bias, tokens):
    """Return the loss, log-probs and entropy from plain autograd in float64."""
    log_p = ((hidden.double() @ weight.double().T + bias) / 0.7).log_softmax(-1)
    logp = log_p.gather(-1, tokens.clamp(min=0)[..., None])[..., 0] * (tokens >= 0)
    entropy = -(log_p.exp() * log_p).sum(-1) * (tokens >= 0)
    return -(make_advantages(tokens) * logp + 0.3 * entropy).sum(), logp, entropy


def fused(hidden, weight, bias, tokens, backend=None):
    """Return the loss, log-probs and entropy from `policy_loss`."""
    settings = {"bias": bias, "temperature": 0.7, "entropy_coef": 0.3, "chunk_rows": 4, "backend": backend}
    return policy_loss(hidden, weight, tokens, make_advantages(tokens), **settings)[:3]


def unfused(hidden, weight, bias, tokens, backend=None):
    """Return the loss, log-probs and entropy, with the loss computed in torch from `token_logprobs`."""
    logp, entropy = token_logprobs(hidden, weight, tokens, bias=bias, temperature=0.7, chunk_rows=4, backend=backend)
    return -(make_advantages(tokens) * logp + 0.3 * entropy).sum(), logp, entropy


def own_loss(hidden, weight, bias, tokens, backend=None):
    """Return the loss, log-probs and entropy from `fused_loss`."""

    def loss_fn(logprobs, entropy, rows):
        return -(make_advantages(tokens)[rows] * logprobs + 0.3 * entropy).sum()

    return fused_loss(hidden, weight, tokens, loss_fn, bias=bias, temperature=0.7, chunk_rows=4, backend=backend)


def assert_same(actual, expected, leaves, tolerance=1e-4):
    """Assert that two results of a head have the same metrics, and that their losses have the same gradients."""
    results = ([*metrics, *torch.autograd.grad(loss, leaves)] for loss, *metrics in (actual, expected))
    torch.testing.assert_close(*results, check_dtype=False, rtol=tolerance, atol=tolerance)


heads = pytest.mark.parametrize("head", [fused, unfused, own_loss])


@heads
def test_batches_with_ignored_tokens_and_a_bias(head, backend):
    leaves, tokens = make_batch()
    assert_same(head(*leaves, tokens, backend), naive(*leaves, tokens), leaves)


@heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_with_an_fp32_head(head, dtype, backend):
    leaves, tokens = make_batch(dtype=dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = head(*leaves, tokens, backend)
    (weight_grad,) = torch.autograd.grad(actual[0], leaves[1], retain_graph=True)
    assert actual[1].dtype == torch.float32 and (weight_grad != weight_grad.bfloat16()).any()
    assert_same(actual, naive(*leaves, tokens), leaves, 0.15)


@heads
def test_fp16_where_no_gradient_is_asked_for(head, backend):
    leaves, tokens = make_batch()
    with torch.no_grad():
        actual = head(*(leaf.half() for leaf in leaves), tokens, backend)
    torch.testing.assert_close(actual[1:], naive(*leaves, tokens)[1:], check_dtype=False, rtol=0, atol=0.03)


@heads
@pytest.mark.parametrize("ban", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_banned_token_is_as_if_it_were_not_there(head, ban, backend):
    leaves, tokens = make_batch()
    hidden, weight, bias = leaves
    banning = bias.masked_fill(torch.arange(VOCABULARY, device=DEVICE) >= VOCABULARY - 4, ban)
    assert_same(head(hidden, weight, banning, tokens, backend), naive(hidden, weight[:-4], bias[:-4], tokens), leaves)


@pytest.mark.parametrize("settings", [{}, {"cispo": True, "kl_kind": "abs"}], ids=str)
@pytest.mark.parametrize("name", ["advantages", "old_logprobs", "ref_logprobs", "sampler_logprobs", "loss_weights"])
def test_nan_reaches_the_loss_and_the_gradient_unless_its_token_is_ignored(name, settings, backend):
    (hidden, weight, _), tokens = make_batch()
    for row, ignored in enumerate([True, False]):
        vectors = {key: -torch.ones(3, 5, device=DEVICE) for key in ("advantages", "ref_logprobs", name)}
        vectors[name][row, 2] = torch.nan
        loss = policy_loss(hidden, weight, tokens, **vectors, **settings, kl_coef=0.1, backend=backend).loss
        assert loss.isfinite() == torch.autograd.grad(loss, weight)[0].isfinite().all() == ignored


def test_unsupported_inputs_are_refused_with_a_remedy(world, monkeypatch):
    (hidden, weight, _), tokens = make_batch(3)
    with pytest.raises(ValueError, match="full_tensor"):
        token_logprobs(hidden, distribute_tensor(weight, world.mesh, [Shard(0)]), tokens)
    with pytest.raises(ValueError, match="autocast"):
        token_logprobs(hidden.bfloat16(), weight, tokens)
    with pytest.raises(ValueError, match=r"expected \(3, 3\)"):  # Three values could be for rows or for columns.
        policy_loss(hidden, weight, tokens, torch.ones(3, device=DEVICE))
    monkeypatch.setenv(_tuning.VARIABLE, "4096,3000,16")
    with pytest.raises(ValueError, match="as in 4096"):
        token_logprobs(hidden, weight, tokens, backend="triton")
    monkeypatch.setenv(_tuning.VARIABLE, "512,2048,8")
    assert _tuning.tile_launch(152064, 512) == ((1, 256), {"SPAN": 596, "ROWS": 4, "COLUMNS": 512, "num_warps": 8})


@pytest.mark.parametrize("head", [fused, unfused])
def test_one_graph_serves_every_token_count(head, backend):
    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (5, 6, 11):
        leaves, tokens = make_batch(length)
        assert_same(compiled(*leaves, tokens, backend), naive(*leaves, tokens), leaves)
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_a_loss_of_ones_own_runs_between_two_compiled_graphs():
    leaves, tokens = make_batch()
    torch.compiler.reset()
    assert_same(torch.compile(own_loss, backend="aot_eager")(*leaves, tokens), naive(*leaves, tokens), leaves)


@pytest.mark.slow
def test_inductor_compiles_both_heads_under_autocast():
    leaves, tokens = make_batch(dtype=torch.bfloat16)

    def both(*inputs):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return [a + b for a, b in zip(fused(*inputs), unfused(*inputs), strict=True)]

    assert_same(torch.compile(both, fullgraph=True, dynamic=True)(*leaves, tokens), both(*leaves, tokens), leaves, 0.05)


def test_the_advantage_kernels_compile(backend):
    def both(starts, rewards):
        ones = torch.ones(2, device=DEVICE)
        steps = torch.arange(3, device=DEVICE), torch.ones(2, device=DEVICE), ones[:, None]
        terms = {"outcome": ones, "centre": 0 * ones, "scale": ones, "offset": ones, "alpha": 0.5}
        scattered = step_advantages(starts, *steps, **terms, total_tokens=len(rewards), backend=backend)
        return scattered + token_returns(starts, rewards, backend=backend)

    torch.compiler.reset()
    graphs = counters["stats"]["unique_graphs"]
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (7, 12):
        inputs = torch.tensor([0, 4, length], device=DEVICE), torch.randn(length, device=DEVICE)
        torch.testing.assert_close(compiled(*inputs), both(*inputs))
    assert counters["stats"]["unique_graphs"] == graphs + 1


def test_every_operator_passes_opcheck(backend):
    leaves, tokens = make_batch()
    head = leaves[0].detach().flatten(0, 1).requires_grad_(), *leaves[1:], tokens.flatten()
    vector = torch.rand(15, device=DEVICE)
    pair = torch.ones(2, dtype=torch.float64, device=DEVICE)
    starts, steps = torch.tensor([[0, 4, 15], [0, 1, 2]], device=DEVICE)
    triton = backend == "triton"
    wanted = [True] * 3
    terms = [0.2, 0.2, 0.0, 2.0, 0.1, 0.1], False, "mse"
    options = 8, True, triton
    statistics = torch.rand(4, 15, device=DEVICE) + torch.tensor([[0], [0], [20], [0]], device=DEVICE)
    calls = {
        "policy_loss": (*head, vector + 1, None, *[vector] * 4, -vector, None, *terms, *options, 0.5, 1, wanted),
        "token_logprobs": (*head, vector + 1, vector + 9, *options),
        "token_logprobs_backward": (
            *(t.detach() for t in head),
            None,
            None,
            statistics,
            statistics[:2],
            *options,
            wanted,
        ),
        "step_advantages": (starts, steps, steps[1:], pair[:, None], pair, pair, pair, 15, triton),
        "token_returns": (starts, vector, pair, pair, pair, triton),
    }
    for name, arguments in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.tango, name).default, arguments).values()) == {"SUCCESS"}


@pytest.mark.slow
def test_the_wheel_stands_alone_and_runs_its_readme(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT / "kernels"], check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    metadata = (tmp_path / f"tango_kernels-{VERSION}.dist-info/METADATA").read_text()
    assert re.findall(r"Requires-Dist: (\w+)", metadata) == ["torch", "triton"]
    code = re.search(r"```python\n(.*?)```", metadata, re.DOTALL)[1]
    code += "import sys; print(sys.modules['tango_kernels'].__file__, 'tango_fast' in sys.modules, weight.grad.any())"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ, text=True)
    assert output.split() == [str(tmp_path / "tango_kernels/__init__.py"), "False", "tensor(True)"]
