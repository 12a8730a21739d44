"""Tests of each kernel, on both backends, against plain autograd in float64."""

import pytest
import torch
from support import DEVICE, naive_advantages, naive_loss, random_groups
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.records import Group, Response
from tango_kernels import policy_loss, step_advantages, token_logprobs, token_returns

# Each size is (rows, hidden, vocabulary, chunk). They cover no rows, one element, ragged chunks and blocks, and
# Qwen2.5-7B's vocabulary.
SIZES = [(0, 8, 11, 4), (1, 1, 1, 4), (7, 5, 37, 3), (5, 16, 4097, 2), (3, 8, 152064, 2)]


def make_inputs(rows, width, vocabulary, dtype=torch.float32):
    """Return random hidden states, a head weight and tokens. The first token is the last of the vocabulary."""
    torch.manual_seed(rows)
    hidden, weight = (torch.randn(n, width, device=DEVICE).to(dtype).requires_grad_() for n in (rows, vocabulary))
    tokens = torch.randint(vocabulary, (rows,), device=DEVICE)
    tokens[:1] = vocabulary - 1
    return hidden, weight, tokens


def naive_logprobs(hidden, weight, tokens, temperature):
    """Return the log-probs and entropy in float64, computed from all the logits at once."""
    log_p = (hidden.double() @ weight.double().T / temperature).log_softmax(-1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def assert_close(actual, expected, tolerance=5e-5):
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("rows", "width", "vocabulary", "chunk"), SIZES)
def test_logprobs_and_their_gradients(rows, width, vocabulary, chunk, backend):
    inputs = make_inputs(rows, width, vocabulary)
    actual = token_logprobs(*inputs, temperature=0.7, chunk_rows=chunk, backend=backend)
    expected = naive_logprobs(*inputs, 0.7)
    assert_close(actual, expected)
    mix = torch.randn(rows, device=DEVICE)
    gradients = (torch.autograd.grad((logp * mix).sum() + 0.3 * h.sum(), inputs[:2]) for logp, h in (actual, expected))
    # dX is an fp32 sum over the vocabulary, in an order that depends on the threads.
    assert_close(*gradients, tolerance=2e-4)


@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "chunk", "kl_kind"),
    [(*size, "low_var_kl") for size in SIZES] + [(24, 5, 37, 7, kind) for kind in ("low_var_kl", "mse", "kl", "abs")],
)
def test_policy_loss_and_its_gradients(rows, width, vocabulary, chunk, kl_kind, backend):
    inputs = make_inputs(rows, width, vocabulary)
    logp, entropy = naive_logprobs(*inputs, 1.3)
    noise = torch.randn(6, rows, device=DEVICE)
    old, ref, sampler = logp.detach().float() + noise[:3] * torch.tensor([[0.3], [2.0], [0.6]], device=DEVICE)
    advantages, policy_weights, loss_weights = noise[3], noise[4].abs(), noise[5].abs()
    settings = {"clip": 0.2, "kl_kind": kl_kind, "kl_coef": 0.1, "entropy_coef": 0.05}
    result = policy_loss(
        *inputs, advantages, policy_weights=policy_weights, loss_weights=loss_weights, old_logprobs=old,
        ref_logprobs=ref, sampler_logprobs=sampler, importance_cap=1.5, temperature=1.3, chunk_rows=chunk,
        backend=backend, **settings,
    )  # fmt: skip
    weights = policy_weights * (old - sampler).exp().clamp(max=1.5)
    expected = (loss_weights * naive_loss(logp, entropy, old, ref, advantages, weights, **settings)).sum()
    assert_close(result[:3], (expected, logp, entropy))
    assert_close(*(torch.autograd.grad(0.5 * loss, inputs[:2]) for loss in (result.loss, expected)))
    assert rows < 20 or 0 < result.clipped.sum() < rows


@pytest.mark.parametrize(("scale", "cap"), [(0.125, None), (1.0, 3.0), (2.5, 30.0)])
def test_scaled_and_capped_logits(scale, cap, backend):
    hidden, weight, tokens = make_inputs(7, 16, 4097)
    logits = scale * hidden.double() @ weight.double().T
    log_p = ((cap * (logits / cap).tanh() if cap else logits) / 0.7).log_softmax(-1)
    logp, entropy = log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)
    advantages = torch.randn(7, device=DEVICE)
    expected = torch.autograd.grad(-(advantages * logp + 0.3 * entropy).sum(), (hidden, weight))
    settings = {"temperature": 0.7, "logit_scale": scale, "softcap": cap, "chunk_rows": 4, "backend": backend}
    unfused = token_logprobs(hidden, weight, tokens, **settings)
    fused = policy_loss(hidden, weight, tokens, advantages, entropy_coef=0.3, **settings)
    assert_close([*unfused, *fused[1:3]], [logp, entropy] * 2)
    for loss in (-(advantages * unfused[0] + 0.3 * unfused[1]).sum(), fused.loss):
        assert_close(torch.autograd.grad(loss, (hidden, weight)), expected, 2e-4)


def test_without_old_logprobs_the_gradient_is_the_policy_gradient(backend):
    inputs = make_inputs(6, 8, 50)
    advantages = torch.randn(6, device=DEVICE)
    actual = policy_loss(*inputs, advantages, backend=backend).loss
    expected = -(advantages * naive_logprobs(*inputs, 1.0)[0]).sum()
    assert_close(*(torch.autograd.grad(loss, inputs[:2]) for loss in (actual, expected)))


def test_bfloat16_stays_near_float64(backend):
    inputs = make_inputs(9, 16, 300, torch.bfloat16)
    advantages = torch.randn(9, device=DEVICE)
    result = policy_loss(*inputs, advantages, temperature=4.0, entropy_coef=0.1, chunk_rows=4, backend=backend)
    logp, entropy = naive_logprobs(*inputs, 4.0)
    assert result.logprobs.dtype == torch.float32
    assert_close(result[1:3], (logp, entropy), 0.02)
    expected = -(advantages * logp + 0.1 * entropy).sum()
    assert_close(*(torch.autograd.grad(loss, inputs[:2]) for loss in (result.loss, expected)), 0.02)


@pytest.mark.parametrize("kl_kind", ["low_var_kl", "mse", "kl", "abs"])
def test_a_log_ratio_of_200_stays_finite(kl_kind, backend):
    inputs = make_inputs(8, 8, 50)
    extreme = torch.tensor([200.0, -200.0] * 4, device=DEVICE)
    result = policy_loss(
        *inputs, torch.tensor([1.0, 1.0, -1.0, -1.0] * 2, device=DEVICE), old_logprobs=extreme, ref_logprobs=-extreme,
        sampler_logprobs=-extreme, loss_weights=(torch.arange(8, device=DEVICE) < 4).float(), kl_kind=kl_kind,
        kl_coef=0.1, backend=backend,
    )  # fmt: skip
    gradients = torch.autograd.grad(result.loss, inputs[:2])
    assert all(tensor.isfinite().all() for tensor in (*result, *gradients))
    assert not gradients[0][4:].any()


class LargestTensor(TorchDispatchMode):
    """A dispatch mode that records, in `values`, the most elements of any tensor that an operator returns."""

    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max([self.values, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


def test_the_loss_takes_three_matmuls_and_never_holds_all_logits():
    rows, width, vocabulary = 64, 4, 500
    inputs = make_inputs(rows, width, vocabulary)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops, LargestTensor() as largest:
        policy_loss(*inputs, torch.ones(rows, device=DEVICE), chunk_rows=8, backend="torch").loss.backward()
    assert flops.get_total_flops() == 3 * 2 * rows * width * vocabulary
    with largest:
        sum(token_logprobs(*inputs, chunk_rows=8, backend="torch")).sum().backward()
    assert largest.values == 8 * vocabulary


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
def test_step_advantages_on_ragged_sequences(estimator, backend):
    groups = random_groups([[1, 1023, 1024], [1025, 2, 2500, 9], [3, 4]], seed=1, verifications=3)
    expected = naive_advantages(groups, estimator, 0.3)
    actual = token_advantages(list(expected), advantage_params(groups, estimator), 0.3, DEVICE, backend)
    assert_close([actual.cpu()], [torch.cat(list(expected.values()))], 1e-5)


@pytest.mark.parametrize("lengths", [[], [1], [1023, 1024, 0, 1025, 2500, 2]])
def test_token_returns_on_ragged_sequences(lengths, backend):
    torch.manual_seed(0)
    rewards = torch.randn(sum(lengths), device=DEVICE)
    offset, centre, scale = torch.randn(3, len(lengths), device=DEVICE)
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    actual = token_returns(starts, rewards, offset=offset, centre=centre, scale=scale, backend=backend)
    expected = [
        offset[s] + scale[s] * (sequence[t:].double() - centre[s]).sum()
        for s, sequence in enumerate(rewards.split(lengths) if lengths else [])
        for t in range(len(sequence))
    ]
    assert_close([actual], [torch.tensor(expected, dtype=torch.float64, device=DEVICE)], 1e-6)


def test_step_advantages_of_an_empty_batch(backend):
    start = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    empty = torch.zeros(0, device=DEVICE)
    per_sequence = dict.fromkeys(("outcome", "centre", "scale", "offset"), empty)
    actual = step_advantages(
        start, start, empty, empty[:, None], **per_sequence, alpha=1, total_tokens=0, backend=backend
    )
    assert actual.shape == (0,)


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("step_ends", [(), (8,) * 5])
def test_equal_rewards_and_no_steps_give_exactly_zero(estimator, step_ends, backend):
    (original,) = random_groups([[9] * 7])
    step_rewards = ((1.0,) * len(step_ends) or None,)
    group = Group(
        0, original.prompt, tuple(Response(r.completion, 0.2, 1, step_ends, step_rewards) for r in original.responses)
    )
    assert not token_advantages(group.responses, advantage_params([group], estimator), 0.5, DEVICE, backend).any()


def test_bad_arguments_are_named():
    hidden, weight, tokens = make_inputs(4, 8, 11)
    ones = torch.ones(4, device=DEVICE)
    with pytest.raises(ValueError, match=r"advantages has shape \(3,\)"):
        policy_loss(hidden, weight, tokens, ones[:3])
    with pytest.raises(ValueError, match="without ref_logprobs"):
        policy_loss(hidden, weight, tokens, ones, kl_coef=0.1)
    with pytest.raises(ValueError, match="bfloat16 or float32"):
        token_logprobs(hidden.half(), weight.half(), tokens)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("clip", -0.2), ("clip_high", -0.1), ("dual_clip", 0.5), ("dual_clip", -3.0), ("importance_cap", -1.0),
        ("clip", torch.nan), ("vocab_share", 0), ("vocab_share", 1.5), ("chunk_rows", 0), ("temperature", 0),
    ],
)  # fmt: skip
def test_a_setting_outside_its_range_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}: it must"):
        policy_loss(*make_inputs(4, 8, 11), torch.ones(4, device=DEVICE), **{name: value})


def test_an_importance_cap_of_zero_turns_the_weight_off():
    inputs = make_inputs(4, 8, 11)
    ones = torch.ones(4, device=DEVICE)
    losses = (policy_loss(*inputs, ones, importance_cap=0, sampler_logprobs=sampler).loss for sampler in (-ones, None))
    assert_close(*(torch.autograd.grad(loss, inputs[:2]) for loss in losses), 0)


@pytest.mark.parametrize("starts", [[0, 4, 2000], [0, 4, 6], [-900, 4, 8], [0, 2000, 8]], ids=str)
def test_starts_that_do_not_match_the_tokens_write_nothing(starts, backend):
    if backend == "torch" and DEVICE.type == "cuda":
        pytest.skip("a failed assertion on the device would end the CUDA context")
    starts, right = torch.tensor([starts, [0, 4, 8]], device=DEVICE)
    ones = torch.ones(8, device=DEVICE)
    terms = dict.fromkeys(("outcome", "centre", "scale", "offset"), ones[:2])
    terms |= {"alpha": 0.5, "total_tokens": 8, "backend": backend}
    calls = [
        lambda: token_returns(starts, ones, backend=backend),
        lambda: step_advantages(starts, right, ones, ones[:, None], **terms),
        lambda: step_advantages(right, starts, ones, ones[:, None], **terms),
    ]
    for call in calls:
        if backend == "triton":
            assert call().isnan().all()
        else:
            with pytest.raises(RuntimeError, match="running sum of lengths, from 0 to 8"):
                call()


def test_returns_and_advantages_have_no_gradient_in_either_form(backend):
    starts = torch.tensor([0, 2], device=DEVICE)
    ones = torch.ones(2, device=DEVICE, requires_grad=True)
    terms = dict.fromkeys(("centre", "scale", "offset"), ones[:1]) | {"backend": backend}
    assert not token_returns(starts, ones, **terms).requires_grad
    steps = starts, torch.arange(2, device=DEVICE), ones[:, None]
    assert not step_advantages(starts, *steps, outcome=ones[:1], alpha=0.5, total_tokens=2, **terms).requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_triton_reads_nothing_outside_the_vocabulary(dtype):
    hidden, weight, _ = make_inputs(3, 8, 11, dtype)
    logprobs, _ = token_logprobs(hidden, weight, torch.tensor([-1, 3, 11], device=DEVICE), backend="triton")
    assert logprobs.isnan().tolist() == [True, False, True]
