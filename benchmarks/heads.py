"""Ways to get from hidden states to the two heads' gradients: ours, and the rivals of benchmarks.kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.plain import softmax_statistics, token_losses
from tango_fast.config import AlgorithmConfig
from tango_fast.runtime.devices import Compute
from tango_kernels import policy_loss, token_logprobs

# The entropy term is large enough that a rival without its gradient would fail the comparison.
ALGORITHM = AlgorithmConfig(kl_coef=0.1, entropy_coef=0.5)
Statistics = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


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


def _liger() -> Statistics:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    def statistics(hidden: Tensor, weight: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        nll, entropy = Function.apply(hidden, weight, tokens, 1.0, -100, 1, True)
        return -nll, entropy

    return statistics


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
    "verl linear_cross_entropy": _verl_triton,
    "verl FusedLinearForPPO": _verl_torch,
}
