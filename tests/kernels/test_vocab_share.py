"""Tests of the backward pass on a sample of the vocabulary."""

import pytest
import torch
from support import DEVICE

from benchmarks.update import MatmulCounter
from tango_kernels import policy_loss
from tango_kernels._sampling import sample_vocabulary


def make_loss(rows=12, vocabulary=64, dtype=torch.float32):
    """Return a function that gives the result of `policy_loss` and its three gradients, as one vector."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        shapes = (rows, 4), (vocabulary, 4), (vocabulary,)
        leaves = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        tokens = torch.randint(vocabulary, (rows,))
        advantages = torch.randn(rows)

    def run(**options):
        result = policy_loss(*leaves[:2], tokens, advantages, bias=leaves[2], entropy_coef=0.3, **options)
        return result, torch.cat([gradient.flatten() for gradient in torch.autograd.grad(result.loss, leaves)])

    return run


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_the_mean_over_the_draws_is_the_exact_gradient(monkeypatch, softcap):
    """Average over an even grid of the one random number that a chunk draws, which leaves no sampling noise."""
    run = make_loss()
    exact = run(chunk_rows=6, softcap=softcap)[1]
    draws = []
    for offset in (torch.arange(500) + 0.5) / 500:
        monkeypatch.setattr(torch, "rand", lambda *_, offset=offset, **__: offset)
        draws.append(run(chunk_rows=6, softcap=softcap, vocab_share=0.125, backend="torch")[1])
    errors = [(draw - exact).norm() / exact.norm() for draw in draws]
    assert min(errors) > 0.1 and (torch.stack(draws).mean(0) - exact).norm() / exact.norm() < 0.005


def test_the_mean_over_seeds_approaches_the_exact_gradient():
    run = make_loss()
    exact = run()[1]
    draws = torch.stack([run(vocab_share=0.125, seed=seed, backend="torch")[1] for seed in range(400)])
    expected_error = (draws.var(0).sum() / len(draws)).sqrt()
    assert (draws.mean(0) - exact).norm() < 2 * expected_error < 0.1 * exact.norm()


def test_the_forward_pass_is_exact_and_a_seed_repeats_its_draw(backend):
    run = make_loss()
    options = {"chunk_rows": 7, "softcap": 6.0, "temperature": 0.8}
    exact, _ = run(**options, backend=backend)
    result, gradient = run(**options, vocab_share=0.25, seed=1, backend=backend)
    torch.testing.assert_close(result, exact, rtol=0, atol=0)
    torch.testing.assert_close(
        gradient, run(**options, vocab_share=0.25, seed=1, backend="torch")[1], rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(gradient, run(**options, vocab_share=0.25, seed=2, backend="torch")[1], atol=0.01)


def test_what_all_rows_of_the_weight_share_adds_no_noise():
    torch.manual_seed(0)
    hidden = torch.randn(12, 4, device=DEVICE, requires_grad=True)
    weight = torch.randn(64, 4, device=DEVICE)
    tokens = torch.arange(12, device=DEVICE)
    losses = (policy_loss(hidden, weight + shift, tokens, tokens, vocab_share=0.25, seed=0).loss for shift in (0, 5))
    torch.testing.assert_close(*(torch.autograd.grad(loss, hidden) for loss in losses), rtol=1e-3, atol=1e-3)


def test_without_a_seed_torchs_generator_draws():
    run = make_loss()
    first, second = (run(vocab_share=0.25)[1] for _ in range(2))
    assert not torch.equal(first, second) and torch.equal(first, make_loss()(vocab_share=0.25)[1])


def test_an_eighth_of_the_vocabulary_takes_one_and_a_quarter_matmuls():
    run = make_loss(dtype=torch.bfloat16)
    with MatmulCounter() as counter:
        run(vocab_share=0.125, chunk_rows=5, backend="torch")
    assert counter.flops == 1.25 * 2 * 12 * 64 * 4


@pytest.mark.parametrize("nonzero", [0, 3, 19008, 152064])
def test_a_sample_has_distinct_ids_and_keeps_every_large_one(nonzero):
    torch.manual_seed(0)
    norms = (4 * torch.randn(152064, device=DEVICE)).exp()
    norms[torch.randperm(152064, device=DEVICE)[nonzero:]] = 0
    kept, weights = sample_vocabulary(norms, 19008, None)
    assert len(kept) == 19008 and (kept.diff() > 0).all() and weights.isfinite().all()
    largest = norms.topk(min(nonzero, 1000)).indices
    assert torch.isin(largest, kept[weights == 1]).all()
    # The probabilities are proportional to the norms, so this estimate has no variance at all.
    assert (norms[kept].double() * weights).sum().item() == pytest.approx(norms.double().sum().item(), rel=1e-5)
