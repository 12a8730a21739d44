"""The implementations of the LM head and its loss that benchmarks.kernels compares: ours, and the rivals'.

Each starts from the hidden states, the head's weight and the target tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain import compute_token_losses, softmax_statistics
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.runtime.devices import Compute
from tango_kernels import fused_loss, policy_loss, token_logprobs

# The entropy term is large enough that a rival without its gradient would fail the comparison.
ALGORITHM = AlgorithmConfig(kl_coef=0.1, entropy_coef=0.5)
VOCAB_SHARE = 0.125
SEQUENCES = 16
REFERENCE_ROWS = 1024  # The fp32 reference holds the logits of this many tokens at once.
# These are the names of our entrants.
EXACT = "ours: policy_loss"
SAMPLED = f"ours: vocab_share={VOCAB_SHARE}"
UNFUSED = "ours: token_logprobs"
FILTERED = "cut-cross-entropy with its filter"
APPROXIMATE = SAMPLED, FILTERED

# This kind of head returns each token's log-prob and entropy.
Statistics = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
# This kind of head returns a scalar whose gradient is that of the summed cross-entropy.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Inputs:
    """The inputs of the policy loss, with one row for each token."""

    hidden: Tensor
    weight: Tensor
    tokens: Tensor
    advantages: Tensor
    ref_logprobs: Tensor
    is_padded: bool = False  # This says whether any token is -100.

    @staticmethod
    def peaked(size: Sequence[int], compute: Compute) -> "Inputs":
        """Return random inputs whose logits are as large and peaked as a trained model's, with tokens drawn from them.

        The first feature gives the ids a power-law prior, and the others add noise and raise one id for each token.
        The top logit is then about 30, and the entropy about 1.2, as in SmolLM2-135M. Every value is exact in bf16.
        """
        rows, width, vocabulary = size
        torch.manual_seed(0)
        with torch.device(compute.device):
            ranks = torch.randperm(vocabulary) + 1.0
            weight = torch.randn(vocabulary, width) * width**-0.5
            favourites = torch.multinomial(1 / ranks, rows, replacement=True)
            boosts = 1.6 * ranks[favourites].log() + 3 + 2 * torch.randn(rows)
            directions = weight[favourites, 1:]
            hidden = 1.5 * torch.randn(rows, width)
            hidden[:, 1:] += directions * (boosts / directions.square().sum(1))[:, None]
            hidden[:, 0] = 16
            weight[:, 0] = (26 - 1.6 * ranks.log()) / 16
            hidden, weight = hidden.bfloat16().float(), weight.bfloat16().float()
            tokens, logprobs = [], []
            for part in hidden.split(REFERENCE_ROWS):
                log_p = (part @ weight.T).log_softmax(-1)
                tokens.append(torch.multinomial(log_p.exp(), 1))
                logprobs.append(log_p.gather(1, tokens[-1]))
            ref_logprobs = torch.cat(logprobs)[:, 0] + 0.3 * torch.randn(rows)
            return Inputs(hidden, weight, torch.cat(tokens)[:, 0], torch.randn(rows), ref_logprobs).to(compute.dtype)

    def to(self, dtype: torch.dtype) -> "Inputs":
        hidden, weight = (tensor.detach().to(dtype).requires_grad_() for tensor in (self.hidden, self.weight))
        return replace(self, hidden=hidden, weight=weight)

    def padded(self) -> "Inputs":
        """Return the inputs as a batch of sequences of evenly spread lengths, so that about half of it is padding."""
        grid = self.tokens.view(SEQUENCES, -1)
        lengths = torch.linspace(1, grid.shape[1], SEQUENCES, device=grid.device)
        is_padding = torch.arange(grid.shape[1], device=grid.device) >= lengths[:, None]
        return replace(self, tokens=grid.masked_fill(is_padding, -100).flatten(), is_padded=True)

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the loss with respect to the hidden states and the weight."""
        return torch.autograd.grad(loss, (self.hidden, self.weight))

    def sum_losses(self, logp: Tensor, entropy: Tensor, rows: slice | Tensor) -> Tensor:
        """Return the summed policy loss of these rows, computed by torch."""
        terms = self.ref_logprobs[rows], self.advantages[rows], ALGORITHM
        return compute_token_losses(logp, entropy, logp.detach(), *terms).sum()


# An entrant returns the two gradients, or in the forward comparison the log-probs and the entropy.
Entrant = Callable[[Inputs], Sequence[Tensor]]


def compute_in_fp32(entrant: Entrant, x: Inputs, backward: bool) -> list[Tensor]:
    """Return what an entrant gives for the same values in fp32, a few rows at a time so that it fits."""
    x = x.to(torch.float32)
    firsts = []
    seconds: list[Tensor] = []
    for start in range(0, len(x.tokens), REFERENCE_ROWS):
        names = "hidden", "tokens", "advantages", "ref_logprobs"
        first, second = entrant(replace(x, **{n: getattr(x, n)[start : start + REFERENCE_ROWS] for n in names}))
        firsts.append(first)
        seconds = [second + sum(seconds)] if backward else [*seconds, second]  # The weight's gradients add up.
    return [torch.cat(firsts), torch.cat(seconds)]


def policy_loss_entrants(rivals: Sequence[str]) -> dict[str, Entrant]:
    """Return the ways to compute the policy loss's gradients. The rivals are given no padding."""

    def fused(x: Inputs, **options: Any) -> Sequence[Tensor]:
        options |= {
            "ref_logprobs": x.ref_logprobs,
            "kl_coef": ALGORITHM.kl_coef,
            "entropy_coef": ALGORITHM.entropy_coef,
        }
        return x.gradients(policy_loss(x.hidden, x.weight, x.tokens, x.advantages, **options).loss)

    def own_loss(x: Inputs) -> Sequence[Tensor]:
        lengths = [len(x.tokens) // SEQUENCES] * SEQUENCES
        return x.gradients(fused_loss(x.hidden, x.weight, x.tokens, x.sum_losses, lengths=lengths).loss)

    def unfused(load: Callable[[], Statistics], x: Inputs) -> Sequence[Tensor]:
        rows = (x.tokens != -100).nonzero()[:, 0] if x.is_padded else slice(None)
        return x.gradients(x.sum_losses(*load()(x.hidden[rows], x.weight, x.tokens[rows]), rows))

    ours: dict[str, Entrant] = {EXACT: fused, SAMPLED: partial(fused, vocab_share=VOCAB_SHARE, seed=0)}
    ours |= {"ours: fused_loss": own_loss, UNFUSED: partial(unfused, lambda: token_logprobs)}
    return ours | {name: partial(unfused, cache(RIVALS[name])) for name in rivals}


def logprob_entrants() -> dict[str, Entrant]:
    """Return the ways to compute the log-probs and the entropy, without gradients."""

    @torch.no_grad()
    def run(load: Callable[[], Statistics], x: Inputs) -> Sequence[Tensor]:
        return load()(x.hidden, x.weight, x.tokens)

    return {name: partial(run, cache(load)) for name, load in ({UNFUSED: lambda: token_logprobs} | RIVALS).items()}


def cross_entropy_entrants() -> dict[str, Entrant]:
    """Return the ways to compute the gradients of the plain cross-entropy."""

    def run(load: Callable[[], Loss], x: Inputs) -> Sequence[Tensor]:
        return x.gradients(load()(x.hidden, x.weight, x.tokens))

    return {name: partial(run, cache(load)) for name, load in CROSS_ENTROPIES.items()}


def _eager_statistics(hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return softmax_statistics(hidden @ weight.T, tokens)


def _call_liger(function: Any, hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    nll, entropy = function.apply(hidden, weight, tokens, 1.0, -100, 1, True)
    return -nll, entropy


def _load_liger() -> Statistics:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    return partial(_call_liger, LigerFusedLinearScaledCrossEntropyFunction)


def _load_liger_hopper() -> Statistics:
    """Load Liger's Hopper kernel directly, since its general function falls back to torch without `cutedsl`."""
    from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import LigerFusedScaledCrossEntropySM90Function

    return partial(_call_liger, LigerFusedScaledCrossEntropySM90Function)


def _load_trl() -> Statistics:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    settings = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy")
    return lambda hidden, weight, tokens: ChunkedLogProbFunction.apply(hidden, weight, None, tokens, *settings)[:2]


def _load_verl_triton() -> Statistics:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return lambda hidden, weight, tokens: linear_cross_entropy(hidden, weight, tokens, 1.0, "none")


def _load_verl_torch() -> Statistics:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return FusedLinearForPPO()


# All of these can differentiate the entropy. Each is loaded on demand, since most need a package or a GPU.
RIVALS: dict[str, Callable[[], Statistics]] = {
    "eager": lambda: _eager_statistics,
    "torch.compile": partial(torch.compile, _eager_statistics, dynamic=False),
    "Liger scaled cross-entropy": _load_liger,
    "Liger Hopper kernel": _load_liger_hopper,
    "TRL chunked log-probs": _load_trl,
    "verl linear_cross_entropy": _load_verl_triton,
    "verl FusedLinearForPPO": _load_verl_torch,
}


def _our_cross_entropy(hidden: Tensor, weight: Tensor, tokens: Tensor, vocab_share: float = 1.0) -> Tensor:
    """Return our policy loss with every advantage at 1, which has the gradient of the cross-entropy."""
    return policy_loss(hidden, weight, tokens, torch.ones_like(tokens), vocab_share=vocab_share, seed=0).loss


def _eager_cross_entropy(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy((hidden @ weight.T).float(), tokens, reduction="sum")


def _load_liger_grpo() -> Loss:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    mean_loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")

    def loss(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        ids = tokens.view(4, -1)  # Liger processes one sequence at a time.
        ones = torch.ones_like(ids, dtype=torch.float32)
        return len(tokens) * mean_loss(hidden.unflatten(0, ids.shape), weight, ids, ones, ones[:, 0])[0]

    return loss


def _load_quack() -> Loss:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return partial(chunked_linear_cross_entropy, reduction="sum")


def _load_cut_cross_entropy(**options: Any) -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, reduction="sum", **options)


def _load_torch_chunked() -> Loss:
    options = torch.nn.LinearCrossEntropyOptions()
    return partial(torch.nn.functional.linear_cross_entropy, reduction="sum", options=options)


# The rivals among these compute no entropy, so they are compared on the cross-entropy alone.
CROSS_ENTROPIES: dict[str, Callable[[], Loss]] = {
    EXACT: lambda: _our_cross_entropy,
    SAMPLED: lambda: partial(_our_cross_entropy, vocab_share=VOCAB_SHARE),
    "eager": lambda: _eager_cross_entropy,
    "torch linear_cross_entropy": _load_torch_chunked,
    "Liger GRPO loss": _load_liger_grpo,
    "quack": _load_quack,
    "cut-cross-entropy": partial(_load_cut_cross_entropy, filter_eps=None),
    FILTERED: _load_cut_cross_entropy,
}
