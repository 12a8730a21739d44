"""The implementations of the LM head and its loss that benchmarks.kernels compares: ours, and the rivals'.

Each starts from the hidden states, the head's weight and the target tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain import compute_token_losses, softmax_statistics
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.runtime.devices import Compute
from tango_kernels import policy_loss, token_logprobs

# The entropy term is large enough that a rival without its gradient would fail the comparison.
ALGORITHM = AlgorithmConfig(kl_coef=0.1, entropy_coef=0.5)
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

    @staticmethod
    def random(rows: int, width: int, vocabulary: int, compute: Compute) -> "Inputs":
        torch.manual_seed(0)
        with torch.device(compute.device):
            hidden = torch.randn(rows, width, dtype=compute.dtype).requires_grad_()
            weight = (torch.randn(vocabulary, width, dtype=compute.dtype) * width**-0.5).requires_grad_()
            tokens = torch.randint(vocabulary, (rows,))
            ref = token_logprobs(hidden, weight, tokens)[0].detach() + 0.3 * torch.randn(rows)
            return Inputs(hidden, weight, tokens, torch.randn(rows), ref)

    def gradients(self, loss: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the loss with respect to the hidden states and the weight."""
        return torch.autograd.grad(loss, (self.hidden, self.weight))


def fused_gradients(x: Inputs) -> tuple[Tensor, ...]:
    """Return the policy loss's gradients, from our fused kernel."""
    terms: dict[str, Any] = {"kl_coef": ALGORITHM.kl_coef, "entropy_coef": ALGORITHM.entropy_coef}
    result = policy_loss(x.hidden, x.weight, x.tokens, x.advantages, ref_logprobs=x.ref_logprobs, **terms)
    return x.gradients(result.loss)


def unfused_gradients(statistics: Statistics, x: Inputs) -> tuple[Tensor, ...]:
    """Return the policy loss's gradients, with the loss computed by torch from a head's log-probs and entropies."""
    logp, entropy = statistics(x.hidden, x.weight, x.tokens)
    losses = compute_token_losses(logp, entropy, logp.detach(), x.ref_logprobs, x.advantages, ALGORITHM)
    return x.gradients(losses.sum())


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


def our_cross_entropy(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    """Return our policy loss with every advantage at 1, which has the gradient of the cross-entropy."""
    return policy_loss(hidden, weight, tokens, torch.ones_like(tokens)).loss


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


def _load_cut_cross_entropy() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, reduction="sum", filter_eps=None)  # Its filter would change the gradient.


def _load_torch_chunked() -> Loss:
    options = torch.nn.LinearCrossEntropyOptions()
    return partial(torch.nn.functional.linear_cross_entropy, reduction="sum", options=options)


# These compute no entropy, so they are compared on the cross-entropy alone.
WITHOUT_ENTROPY: dict[str, Callable[[], Loss]] = {
    "torch linear_cross_entropy": _load_torch_chunked,
    "Liger GRPO loss": _load_liger_grpo,
    "quack": _load_quack,
    "cut-cross-entropy": _load_cut_cross_entropy,
}
