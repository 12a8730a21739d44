"""Each kernel, in both forms, against plain autograd in float64."""

import pytest
import torch
from support import DEVICE, naive_advantages, naive_loss, random_groups
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.records import Group, Response
from tango_kernels import policy_loss, step_advantages, token_logprobs, token_returns

# rows, hidden, vocabulary, chunk: empty, single, ragged around a block, and Qwen2.5-7B's vocabulary
SIZES = [(0, 8, 11, 4), (1, 1, 1, 4), (7, 5, 37, 3), (5, 16, 4097, 2), (3, 8, 152064, 2)]


def head(rows, width, vocabulary, dtype=torch.float32):
    torch.manual_seed(rows)
    hidden, weight = (torch.randn(n, width, device=DEVICE).to(dtype).requires_grad_() for n in (rows, vocabulary))
    tokens = torch.randint(vocabulary, (rows,), device=DEVICE)
    tokens[:1] = vocabulary - 1
    return hidden, weight, tokens


def exact(hidden, weight, tokens, temperature):
    log_p = (hidden.double() @ weight.double().T / temperature).log_softmax(-1)
    return log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def close(found, expected, tolerance=5e-5):
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a.double(), b.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("rows", "width", "vocabulary", "chunk"), SIZES)
def test_logprobs_and_their_gradients(rows, width, vocabulary, chunk, backend):
    inputs = head(rows, width, vocabulary)
    found = token_logprobs(*inputs, temperature=0.7, chunk_rows=chunk, backend=backend)
    expected = exact(*inputs, 0.7)
    close(found, expected)
    mix = torch.randn(rows, device=DEVICE)
    gradients = (torch.autograd.grad((logp * mix).sum() + 0.3 * h.sum(), inputs[:2]) for logp, h in (found, expected))
    close(*gradients, tolerance=2e-4)  # dX sums over the whole vocabulary in fp32, in an order that threads decide


@pytest.mark.parametrize(
    ("rows", "width", "vocabulary", "chunk", "kl_kind"),
    [(*size, "low_var_kl") for size in SIZES] + [(24, 5, 37, 7, kind) for kind in ("low_var_kl", "mse", "kl", "abs")],
)
def test_policy_loss_and_its_gradients(rows, width, vocabulary, chunk, kl_kind, backend):
    inputs = head(rows, width, vocabulary)
    logp, entropy = exact(*inputs, 1.3)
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
    close(result[:3], (expected, logp, entropy))
    close(*(torch.autograd.grad(0.5 * loss, inputs[:2]) for loss in (result.loss, expected)))
    assert rows < 20 or 0 < result.clipped.sum() < rows


@pytest.mark.parametrize(("scale", "cap"), [(0.125, None), (1.0, 3.0), (2.5, 30.0)])
def test_scaled_and_capped_logits(scale, cap, backend):
    hidden, weight, tokens = head(7, 16, 4097)
    logits = scale * hidden.double() @ weight.double().T
    log_p = ((cap * (logits / cap).tanh() if cap else logits) / 0.7).log_softmax(-1)
    logp, entropy = log_p.gather(1, tokens[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)
    advantages = torch.randn(7, device=DEVICE)
    expected = torch.autograd.grad(-(advantages * logp + 0.3 * entropy).sum(), (hidden, weight))
    settings = {"temperature": 0.7, "logit_scale": scale, "softcap": cap, "chunk_rows": 4, "backend": backend}
    alone = token_logprobs(hidden, weight, tokens, **settings)
    fused = policy_loss(hidden, weight, tokens, advantages, entropy_coef=0.3, **settings)
    close([*alone, *fused[1:3]], [logp, entropy] * 2)
    for loss in (-(advantages * alone[0] + 0.3 * alone[1]).sum(), fused.loss):
        close(torch.autograd.grad(loss, (hidden, weight)), expected, 2e-4)


def test_without_old_logprobs_the_gradient_is_the_policy_gradient(backend):
    inputs, advantages = head(6, 8, 50), torch.randn(6, device=DEVICE)
    found = policy_loss(*inputs, advantages, backend=backend).loss
    expected = -(advantages * exact(*inputs, 1.0)[0]).sum()
    close(*(torch.autograd.grad(loss, inputs[:2]) for loss in (found, expected)))


def test_bfloat16_stays_near_float64(backend):
    inputs, advantages = head(9, 16, 300, torch.bfloat16), torch.randn(9, device=DEVICE)
    result = policy_loss(*inputs, advantages, temperature=4.0, entropy_coef=0.1, chunk_rows=4, backend=backend)
    logp, entropy = exact(*inputs, 4.0)
    assert result.logprobs.dtype == torch.float32
    close(result[1:3], (logp, entropy), 0.02)
    expected = -(advantages * logp + 0.1 * entropy).sum()
    close(*(torch.autograd.grad(loss, inputs[:2]) for loss in (result.loss, expected)), 0.02)


@pytest.mark.parametrize("kl_kind", ["low_var_kl", "mse", "kl", "abs"])
def test_a_log_ratio_of_200_stays_finite(kl_kind, backend):
    inputs = head(8, 8, 50)
    far = torch.tensor([200.0, -200.0] * 4, device=DEVICE)
    result = policy_loss(
        *inputs, torch.tensor([1.0, 1.0, -1.0, -1.0] * 2, device=DEVICE), old_logprobs=far, ref_logprobs=-far,
        sampler_logprobs=-far, loss_weights=(torch.arange(8, device=DEVICE) < 4).float(), kl_kind=kl_kind,
        kl_coef=0.1, backend=backend,
    )  # fmt: skip
    gradients = torch.autograd.grad(result.loss, inputs[:2])
    assert all(tensor.isfinite().all() for tensor in (*result, *gradients))
    assert not gradients[0][4:].any()


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max([self.values, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


def test_three_matmuls_and_never_the_whole_logits():
    rows, width, vocabulary = 64, 4, 500
    inputs = head(rows, width, vocabulary)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as flops, Largest() as largest:
        policy_loss(*inputs, torch.ones(rows, device=DEVICE), chunk_rows=8, backend="torch").loss.backward()
    assert flops.get_total_flops() == 3 * 2 * rows * width * vocabulary
    with largest:
        sum(token_logprobs(*inputs, chunk_rows=8, backend="torch")).sum().backward()
    assert largest.values == 8 * vocabulary


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
def test_step_advantages_on_ragged_sequences(estimator, backend):
    groups = random_groups([[1, 1023, 1024], [1025, 2, 2500, 9], [3, 4]], seed=1, verifications=3)
    expected = naive_advantages(groups, estimator, 0.3)
    found = token_advantages(list(expected), advantage_params(groups, estimator), 0.3, DEVICE, backend)
    close([found.cpu()], [torch.cat(list(expected.values()))], 1e-5)


@pytest.mark.parametrize("lengths", [[], [1], [1023, 1024, 0, 1025, 2500, 2]])
def test_token_returns_on_ragged_sequences(lengths, backend):
    torch.manual_seed(0)
    rewards, (offset, centre, scale) = (
        torch.randn(sum(lengths), device=DEVICE),
        torch.randn(3, len(lengths), device=DEVICE),
    )
    starts = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
    found = token_returns(starts, rewards, offset=offset, centre=centre, scale=scale, backend=backend)
    expected = [
        offset[s] + scale[s] * (own[t:].double() - centre[s]).sum()
        for s, own in enumerate(rewards.split(lengths) if lengths else [])
        for t in range(len(own))
    ]
    close([found], [torch.tensor(expected, dtype=torch.float64, device=DEVICE)], 1e-6)


def test_step_advantages_of_nothing(backend):
    start, none = torch.zeros(1, dtype=torch.int64, device=DEVICE), torch.zeros(0, device=DEVICE)
    per_sequence = dict.fromkeys(("outcome", "centre", "scale", "offset"), none)
    found = step_advantages(start, start, none, none[:, None], **per_sequence, alpha=1, total_tokens=0, backend=backend)
    assert found.shape == (0,)


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
@pytest.mark.parametrize("step_ends", [(), (8,) * 5])
def test_equal_rewards_and_no_steps_give_exactly_zero(estimator, step_ends, backend):
    (made,) = random_groups([[9] * 7])
    judgements = ((True,) * len(step_ends) or None,)
    group = Group(0, made.prompt, tuple(Response(r.completion, 0.2, 1, step_ends, judgements) for r in made.responses))
    assert not token_advantages(group.responses, advantage_params([group], estimator), 0.5, DEVICE, backend).any()


def test_bad_arguments_are_named():
    hidden, weight, tokens = head(4, 8, 11)
    ones = torch.ones(4, device=DEVICE)
    with pytest.raises(ValueError, match=r"advantages has shape \(3,\)"):
        policy_loss(hidden, weight, tokens, ones[:3])
    with pytest.raises(ValueError, match="without ref_logprobs"):
        policy_loss(hidden, weight, tokens, ones, kl_coef=0.1)
    with pytest.raises(ValueError, match="bfloat16 or float32"):
        token_logprobs(hidden.half(), weight.half(), tokens)


def test_triton_reads_nothing_outside_the_row():
    hidden, weight, _ = head(3, 8, 11)
    logprobs, _ = token_logprobs(hidden, weight, torch.tensor([-1, 3, 11], device=DEVICE), backend="triton")
    assert logprobs.isnan().tolist() == [True, False, True]
