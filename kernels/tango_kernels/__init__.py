"""Fused kernels for policy-gradient training. They need torch and Triton only.

Each function takes `backend`: "triton", "torch", or None for Triton on a GPU and torch elsewhere.
"""

from tango_kernels._backend import Backend
from tango_kernels._fused_loss import FusedLoss, fused_loss
from tango_kernels._logprobs import token_logprobs
from tango_kernels._policy_loss import KLKind, PolicyLoss, kl_penalty, policy_loss
from tango_kernels._step_advantages import step_advantages
from tango_kernels._token_returns import token_returns
from tango_kernels._tuning import tuning

__all__ = [
    "Backend",
    "FusedLoss",
    "KLKind",
    "PolicyLoss",
    "fused_loss",
    "kl_penalty",
    "policy_loss",
    "step_advantages",
    "token_logprobs",
    "token_returns",
    "tuning",
]
