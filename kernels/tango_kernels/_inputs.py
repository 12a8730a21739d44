"""Validates the arguments that `token_logprobs`, `policy_loss` and `fused_loss` share, and flattens them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tango_kernels._backend import Backend, check_vectors, uses_triton

IGNORED = -100


class HeadInputs(NamedTuple):
    """The tensors of one call, with one row for each of its N tokens.

    A token's scaled logits are z = scale · logits, or with a bound, z = bound · tanh(scale · logits / bound).
    """

    hidden: Tensor  # This is [N, H], in the dtype of the matmuls.
    weight: Tensor  # This is [V, H].
    bias: Tensor | None  # This is [V].
    tokens: Tensor  # This is [N], in int64.
    scale: Tensor | None  # This is [N]. None stands for 1.
    bound: Tensor | None  # This is [N]. None means that there is no soft cap.


class HeadOptions(NamedTuple):
    """The settings of one call that say how its result is computed."""

    chunk_rows: int | None
    skip_ignored: bool
    triton: bool
    vocab_share: float = 1.0
    seed: int | None = None


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def needs_gradients(*tensors: Tensor | None) -> list[bool]:
    """Return, for each tensor, whether autograd will ask for its gradient."""
    return [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]


def flatten_vector(name: str, vector: Tensor, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """Broadcast a per-sequence vector over its tokens, check its shape, and flatten it without its gradient."""
    if tokens.ndim > 1 and vector.shape == (*tokens.shape[:-1], 1):
        vector = vector.expand(tokens.shape)
    check_vectors(tokens.shape, tokens, **{name: vector})
    return vector.detach().to(dtype).flatten().contiguous()


def prepare_inputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tokens: Tensor,
    temperature: float | Tensor,
    logit_scale: float,
    softcap: float | None,
) -> HeadInputs:
    """Validate a call's tensors and its scaling of the logits, and flatten them."""
    if any(hasattr(tensor, "full_tensor") for tensor in (hidden, weight, bias)):
        raise ValueError(
            "a DTensor was given: under FSDP2, call this inside the forward of the module that holds the head; "
            "under tensor parallelism, pass its .full_tensor()"
        )
    if hidden.ndim < 2 or weight.ndim != 2 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden is {tuple(hidden.shape)} and weight {tuple(weight.shape)}: expected [..., H] and [V, H]"
        )
    if hidden.device != weight.device:
        raise ValueError(
            f"hidden is on {hidden.device} and weight on {weight.device}: move hidden to the head's device"
        )
    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != torch.float64:
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    elif hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} and weight {weight.dtype}: cast one, or call under torch.autocast")
    if hidden.dtype == torch.float16 and any(needs_gradients(hidden, weight, bias)):
        raise ValueError("float16 would flush the logits' gradient to zero: use bfloat16 or float32, or torch.no_grad")
    if tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"tokens is {tokens.dtype}: use torch.int64")
    check_vectors(hidden.shape[:-1], hidden, tokens=tokens)
    check_vectors(weight.shape[:1], hidden, bias=bias)
    scale, bound = _fold_scaling(tokens, at_least_fp32(hidden.dtype), temperature, logit_scale, softcap)
    return HeadInputs(hidden.flatten(0, -2), weight, bias, tokens.long().flatten().contiguous(), scale, bound)


def _fold_scaling(
    tokens: Tensor, dtype: torch.dtype, temperature: float | Tensor, logit_scale: float, softcap: float | None
) -> tuple[Tensor | None, Tensor | None]:
    """Check that the settings are positive, and fold them into a scale and a bound for each token."""
    single = None if isinstance(temperature, Tensor) else temperature
    for name, value in {"temperature": single, "logit_scale": logit_scale, "softcap": softcap}.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} is {value}: it must be above 0")
    if isinstance(temperature, Tensor):
        if any(needs_gradients(temperature)):
            raise ValueError("temperature requires a gradient, and would get none: divide hidden by it, or detach it")
        each = temperature.to(tokens.device).view(()).expand(tokens.shape) if temperature.numel() == 1 else temperature
        each = flatten_vector("temperature", each, tokens, dtype)
        each = each.where(each > 0, torch.nan)  # Raising an error here would make the host wait for the device.
    elif temperature == logit_scale and softcap is None:
        return None, None
    else:
        each = tokens.new_ones(tokens.numel(), dtype=dtype) * temperature
    return logit_scale / each, None if softcap is None else softcap / each


def prepare_options(
    hidden: Tensor,
    chunk_rows: int | None,
    skip_ignored: bool,
    backend: Backend | None,
    vocab_share: float = 1.0,
    seed: int | None = None,
) -> HeadOptions:
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows is {chunk_rows}: it must be at least 1")
    if not 0 < vocab_share <= 1:
        raise ValueError(f"vocab_share is {vocab_share}: it must be above 0 and at most 1, which is exact")
    return HeadOptions(chunk_rows, skip_ignored, uses_triton(backend, hidden), float(vocab_share), seed)
