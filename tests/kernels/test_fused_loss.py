"""Tests of `fused_loss`, and of what all heads share: ignored tokens, a temperature for each token, and their cost."""

from itertools import accumulate

import pytest
import torch
from support import DEVICE
from torch.utils.checkpoint import checkpoint

from benchmarks.update import MatmulCounter
from tango_kernels import fused_loss, kl_penalty, policy_loss, token_logprobs

WIDTH = 8
VOCABULARY = 37


def make_inputs(*shape, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        hidden = torch.randn(*shape, WIDTH, requires_grad=True)
        return hidden, torch.randn(vocabulary, WIDTH, requires_grad=True), torch.randint(vocabulary, shape)


def naive_statistics(hidden, weight, tokens, temperature=1.0, softcap=None):
    logits = hidden.double() @ weight.double().T
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    log_p = (logits / torch.as_tensor(temperature, device=DEVICE)[..., None]).log_softmax(-1)
    logp = log_p.gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
    return logp * (tokens >= 0), -(log_p.exp() * log_p).sum(-1) * (tokens >= 0)


def assert_same_gradients(found, expected, leaves):
    results = ([loss, *torch.autograd.grad(0.5 * loss, leaves)] for loss in (found, expected))
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-4)


def count_matmuls(work, tokens):
    """Return the FLOPs of a call, in matmuls over this many tokens."""
    with MatmulCounter() as counter:
        work()
    return counter.flops / (2 * tokens * WIDTH * VOCABULARY)


def sequence_loss(logprobs, entropy):
    """Return a loss that couples all the tokens of one sequence."""
    return (logprobs.sum() / 20).exp() * entropy.square().sum()


def packed_loss(lengths, seen):
    """Return `sequence_loss` for packed sequences, as a function that records its rows and needs whole sequences."""
    starts = list(accumulate(lengths, initial=0))

    def loss_fn(logprobs, entropy, rows):
        seen.append((rows.start, rows.stop))
        sizes = [n for n in lengths[starts.index(rows.start) : starts.index(rows.stop)] if n]
        return sum(map(sequence_loss, logprobs.split(sizes), entropy.split(sizes)))

    return loss_fn


@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.parametrize("lengths", [[3, 4, 1, 8, 2], [2, 0, 19, 3], [0, 17, 0]], ids=str)
def test_a_loss_that_couples_tokens_sees_whole_sequences(lengths, skip_ignored, backend):
    hidden, weight, tokens = make_inputs(sum(lengths))
    tokens[4::5] = -100
    seen = []
    options = {"lengths": lengths, "chunk_rows": 8, "skip_ignored": skip_ignored, "backend": backend}
    result = fused_loss(hidden, weight, tokens, packed_loss(lengths, seen), **options)
    assert [start for start, _ in seen] + [len(tokens)] == [0] + [stop for _, stop in seen]
    statistics = naive_statistics(hidden, weight, tokens)
    torch.testing.assert_close(result[1:], statistics, check_dtype=False, rtol=1e-4, atol=1e-4)
    expected = sum(map(sequence_loss, *(values.split(lengths) for values in statistics)))
    assert_same_gradients(result.loss, expected, (hidden, weight))


@pytest.mark.parametrize(("lengths", "repeated"), [([3, 4, 1, 8, 2], 0), ([2, 19, 3], 11)], ids=str)
def test_only_a_sequence_longer_than_a_chunk_takes_a_fourth_matmul(lengths, repeated):
    inputs = make_inputs(sum(lengths))

    def work():
        fused_loss(*inputs, packed_loss(lengths, []), lengths=lengths, chunk_rows=8, backend="torch").loss.backward()

    assert count_matmuls(work, 1) == 3 * sum(lengths) + repeated


HEADS = {
    "policy_loss": lambda *inputs, **options: policy_loss(*inputs, -inputs[2].sign(), **options).loss,
    "fused_loss": lambda *inputs, **options: fused_loss(*inputs, lambda logp, *_: logp.sum(), **options).loss,
    "token_logprobs": lambda *inputs, **options: token_logprobs(*inputs, **options)[0].sum(),
}


@pytest.mark.parametrize(("name", "matmuls"), [("policy_loss", 3), ("fused_loss", 3), ("token_logprobs", 4)])
def test_padding_costs_no_matmul(name, matmuls):
    hidden, weight, tokens = make_inputs(4, 8)
    tokens[0] = tokens[1, 3:] = tokens[3, :3] = -100

    def work():
        HEADS[name](hidden, weight, tokens, chunk_rows=8, backend="torch").backward()

    assert count_matmuls(work, 16) == matmuls


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("shape", [(0,), (2, 0), (2, 3)], ids=str)
def test_a_batch_without_a_trained_token_has_zero_gradients(name, shape, backend):
    hidden, weight, tokens = make_inputs(*shape)
    loss = HEADS[name](hidden, weight, torch.full_like(tokens, -100), backend=backend)
    assert loss == 0 and not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, weight)))


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("shape", [(3, 5), (3, 1), (1,), ()], ids=str)
def test_each_token_may_have_its_own_temperature(shape, softcap, backend):
    hidden, weight, tokens = make_inputs(3, 5)
    tokens[0, 2:] = -100
    temperature = 0.5 + torch.rand(shape, device=DEVICE)
    options = {"temperature": temperature, "softcap": softcap, "chunk_rows": 7, "backend": backend}
    found = fused_loss(hidden, weight, tokens, lambda logp, entropy, _: (logp + entropy).sum(), **options).loss
    assert_same_gradients(
        found, sum(naive_statistics(hidden, weight, tokens, temperature, softcap)).sum(), (hidden, weight)
    )


def test_a_temperature_that_is_not_positive_gives_nan(backend):
    temperature = torch.tensor([1.0, 0.0, -1.0], device=DEVICE)
    logprobs, _ = token_logprobs(*make_inputs(3), temperature=temperature, backend=backend)
    assert logprobs.isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("options", [{}, {"softcap": 4.0}, {"vocab_share": 0.5}], ids=str)
@pytest.mark.parametrize("name", ["hidden", "advantages", "old_logprobs", "ref_logprobs", "policy_weights"])
def test_a_nan_under_a_loss_weight_of_zero_changes_nothing(name, options, backend):
    hidden, weight, tokens = make_inputs(5)

    def run(value, loss_weight):
        given = {key: -torch.ones(5, device=DEVICE) for key in ("advantages", "ref_logprobs", "loss_weights", name)}
        given["hidden"] = hidden.clone()
        given[name][2] = value
        given["loss_weights"][2] = loss_weight
        settings = {"kl_coef": 0.1, "entropy_coef": 0.1, "seed": 0, "backend": backend}
        loss = policy_loss(weight=weight, tokens=tokens, **given, **settings, **options).loss
        return loss, *torch.autograd.grad(loss, (given["hidden"], weight))

    torch.testing.assert_close(run(torch.nan, 0), run(1, 0), rtol=0, atol=0)
    assert all(result.isnan().any() for result in run(torch.nan, 1))


def test_a_nan_in_a_term_that_is_turned_off_changes_nothing():
    inputs = make_inputs(2)
    spoilt = torch.tensor([1.0, torch.nan], device=DEVICE)
    weights = spoilt.nan_to_num()
    found = policy_loss(*inputs, spoilt, policy_weights=weights, ref_logprobs=spoilt, kl_coef=0).loss
    assert_same_gradients(found, policy_loss(*inputs, weights).loss, inputs[:2])


def test_a_parameter_of_the_loss_function_gets_its_gradient():
    hidden, weight, tokens = make_inputs(9)
    coefficient = torch.tensor(0.3, device=DEVICE, requires_grad=True)
    derived = coefficient.exp()

    def loss_fn(logprobs, entropy, rows=None):
        return (logprobs + derived * entropy).sum()

    found = fused_loss(hidden, weight, tokens, loss_fn, chunk_rows=4).loss
    derived = coefficient.exp()
    assert_same_gradients(found, loss_fn(*naive_statistics(hidden, weight, tokens)), (hidden, weight, coefficient))


@pytest.mark.parametrize("name", HEADS)
def test_a_retained_graph_gives_the_same_gradients_again(name):
    inputs = make_inputs(9)
    loss = 0.5 * HEADS[name](*inputs)
    first = [gradient.clone() for gradient in torch.autograd.grad(loss, inputs[:2], retain_graph=True)]
    torch.testing.assert_close(first, list(torch.autograd.grad(loss, inputs[:2])), rtol=0, atol=0)


@pytest.mark.parametrize("name", HEADS)
def test_autocast_around_the_backward_pass_changes_nothing(name):
    hidden, weight, tokens = make_inputs(9)
    tokens[0] = -100
    losses = [HEADS[name](hidden, weight, tokens) for _ in range(2)]
    expected = torch.autograd.grad(losses[0], (hidden, weight))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(losses[1], (hidden, weight)), expected, rtol=0, atol=0)


def test_activation_checkpointing_runs_the_loss_only_twice():
    inputs = make_inputs(9)

    def work():
        checkpoint(HEADS["fused_loss"], *inputs, chunk_rows=2, backend="torch", use_reentrant=False).backward()

    assert count_matmuls(work, 9) == 6


def test_the_loss_function_may_be_compiled():
    inputs = make_inputs(12)
    lengths = [5, 3, 4]
    compiled = torch.compile(sequence_loss, backend="aot_eager")
    found = fused_loss(*inputs, lambda logp, entropy, _: compiled(logp, entropy), lengths=lengths, chunk_rows=5).loss
    expected = sum(map(sequence_loss, *(values.split(lengths) for values in naive_statistics(*inputs))))
    assert_same_gradients(found, expected, inputs[:2])


def test_without_gradients_the_loss_takes_one_matmul():
    inputs = make_inputs(9)
    with torch.inference_mode():
        assert count_matmuls(lambda: HEADS["fused_loss"](*inputs, backend="torch"), 9) == 1


@pytest.mark.parametrize("kind", ["low_var_kl", "mse", "kl", "abs"])
def test_the_kl_penalty_is_that_of_the_policy_loss(kind):
    inputs = make_inputs(20)
    ref = -6 * torch.rand(20, device=DEVICE)
    found = fused_loss(*inputs, lambda logp, _, rows: kl_penalty(logp, ref[rows], kind).sum(), chunk_rows=7).loss
    assert_same_gradients(
        found, policy_loss(*inputs, 0 * ref, ref_logprobs=ref, kl_kind=kind, kl_coef=1).loss, inputs[:2]
    )


def test_wrong_arguments_are_named():
    inputs = make_inputs(4)
    for lengths in ([1, 2], [5, -1]):
        with pytest.raises(ValueError, match="lengths adds up to"):
            HEADS["fused_loss"](*inputs, lengths=lengths)
    with pytest.raises(ValueError, match=r"loss_fn returned a tensor of shape \(4,\)"):
        fused_loss(*inputs, lambda logp, *_: logp)
    with pytest.raises(ValueError, match="temperature requires a gradient"):
        HEADS["fused_loss"](*inputs, temperature=torch.ones(4, device=DEVICE, requires_grad=True))
    with pytest.raises(ValueError, match="move hidden to the head's device"):
        token_logprobs(inputs[0], inputs[1].to("meta"), inputs[2])


@pytest.mark.parametrize("vocab_share", [1.0, 0.3])
def test_the_default_tiles_cover_a_chunk_that_is_wider_than_one(vocab_share, monkeypatch):
    monkeypatch.delenv("TANGO_KERNELS_TUNING", raising=False)
    inputs = make_inputs(270)
    options = {"vocab_share": vocab_share, "seed": 0, "bias": torch.randn(VOCABULARY, device=DEVICE)}
    assert_same_gradients(
        *(HEADS["fused_loss"](*inputs, **options, backend=b) for b in ("triton", "torch")), inputs[:2]
    )


def test_every_launch_is_guarded_to_the_device_of_its_tensors(monkeypatch):
    guarded = []
    device_of = torch.cuda.device_of
    monkeypatch.setattr(torch.cuda, "device_of", lambda tensor: guarded.append(tensor.device) or device_of(tensor))
    hidden, weight, tokens = make_inputs(4)
    HEADS["policy_loss"](hidden.bfloat16(), weight.bfloat16(), tokens, backend="triton")
    assert guarded == [hidden.device] * 4  # These are the centres, the partial sums, their merge and the gradient.
