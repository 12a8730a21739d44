"""Ways to get from hidden states to the two heads' gradients: ours, and the rivals of benchmarks.kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain import softmax_statistics, token_losses
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.runtime.devices import Compute
from tango_kernels import policy_loss, token_logprobs

# The entropy term is large enough that a rival without its gradient would fail the comparison.
ALGORITHM = AlgorithmConfig(kl_coef=0.1, entropy_coef=0.5)
Statistics = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # it has the gradient of the summed cross-entropy


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor
    weight: Tensor
    tokens: Tensor
    advantages: Tensor
    ref: Tensor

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
        return torch.autograd.grad(loss, (self.hidden, self.weight))


def fused_loss(x: Inputs) -> tuple[Tensor, ...]:
    result = policy_loss(
        x.hidden, x.weight, x.tokens, x.advantages, ref_logprobs=x.ref, kl_coef=ALGORITHM.kl_coef,
        entropy_coef=ALGORITHM.entropy_coef,
    )  # fmt: skip
    return x.gradients(result.loss)


def loss_through(statistics: Statistics, x: Inputs) -> tuple[Tensor, ...]:
    logp, entropy = statistics(x.hidden, x.weight, x.tokens)
    return x.gradients(token_losses(logp, entropy, logp.detach(), x.ref, x.advantages, ALGORITHM).sum())


def _eager(hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return softmax_statistics(hidden @ weight.T, tokens)


def _of_liger(function: Any, hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    nll, entropy = function.apply(hidden, weight, tokens, 1.0, -100, 1, True)
    return -nll, entropy


def _liger() -> Statistics:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    return partial(_of_liger, LigerFusedLinearScaledCrossEntropyFunction)


def _liger_hopper() -> Statistics:
    """By its own name: the entry above falls back to torch where the `cutedsl` extra is missing."""
    from liger_kernel.ops.cutedsl.ops.fused_scaled_cross_entropy_sm90 import LigerFusedScaledCrossEntropySM90Function

    return partial(_of_liger, LigerFusedScaledCrossEntropySM90Function)


def _trl() -> Statistics:
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

    settings = 1.0, _CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("log_probs", "entropy")
    return lambda hidden, weight, tokens: ChunkedLogProbFunction.apply(hidden, weight, None, tokens, *settings)[:2]


def _verl_triton() -> Statistics:
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    return lambda hidden, weight, tokens: linear_cross_entropy(hidden, weight, tokens, 1.0, "none")


def _verl_torch() -> Statistics:
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    return FusedLinearForPPO()


# Every one has an entropy gradient. Each is built on demand, since most need a package or a GPU.
RIVALS: dict[str, Callable[[], Statistics]] = {
    "eager": lambda: _eager,
    "torch.compile": partial(torch.compile, _eager, dynamic=False),
    "Liger scaled cross-entropy": _liger,
    "Liger Hopper kernel": _liger_hopper,
    "TRL chunked log-probs": _trl,
    "verl linear_cross_entropy": _verl_triton,
    "verl FusedLinearForPPO": _verl_torch,
}


def our_cross_entropy(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return policy_loss(hidden, weight, tokens, torch.ones_like(tokens)).loss


def _liger_grpo() -> Loss:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    mean_loss = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")

    def loss(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        ids = tokens.view(4, -1)  # it takes a sequence at a time
        ones = torch.ones_like(ids, dtype=torch.float32)
        return len(tokens) * mean_loss(hidden.unflatten(0, ids.shape), weight, ids, ones, ones[:, 0])[0]

    return loss


def _quack() -> Loss:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return partial(chunked_linear_cross_entropy, reduction="sum")


def _cut_cross_entropy() -> Loss:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, reduction="sum", filter_eps=None)  # its filter would change the gradient


def _torch_chunked() -> Loss:
    options = torch.nn.LinearCrossEntropyOptions()
    return partial(torch.nn.functional.linear_cross_entropy, reduction="sum", options=options)


WITHOUT_ENTROPY: dict[str, Callable[[], Loss]] = {
    "torch linear_cross_entropy": _torch_chunked,
    "Liger GRPO loss": _liger_grpo,
    "quack": _quack,
    "cut-cross-entropy": _cut_cross_entropy,
}
