"""LoRA on every linear projection in a `Decoder`'s layers, with peft's names. Stacked experts are not adapted."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tango_fast.model.decoder import SCORE_HEAD, Decoder
from tango_fast.model.info import ModelInfo
from tango_fast.runtime.devices import upload

_BF16_SPACING = 2**16  # This many fp32 values lie between one bf16 value and the next.


class _AdaptedMatmul(torch.autograd.Function):
    """The product x Wᵀ + scale · (x Aᵀ) Bᵀ for a frozen W, where A is `down` and B is `up`.

    In both passes, the adapters' product initialises the large matmul's fp32 accumulator. Adding it to the result
    instead would cost more passes over memory, and in bf16 most of it would be rounded away.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        inner = (x @ down.T).mul_(scale)  # [T, rank]
        ctx.save_for_backward(x, weight, down, up, inner)
        ctx.scale = scale
        return (inner @ up.T).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor, None]:
        x, weight, down, up, inner = ctx.saved_tensors
        grad_inner = (grad @ up).mul_(ctx.scale)
        grad_x = (grad_inner @ down).addmm_(grad, weight) if ctx.needs_input_grad[0] else None
        return grad_x, None, grad_inner.T @ x, grad.T @ inner, None


def _adapted_linear(layer: Any, x: Tensor) -> Tensor:
    """Apply a linear layer, with its LoRA adapter if that is switched on."""
    rows = x.flatten(0, -2)
    if layer.adapted:
        out = _AdaptedMatmul.apply(
            rows, layer.weight, layer.lora_A.default.weight, layer.lora_B.default.weight, layer.scale
        )
    else:
        out = rows @ layer.weight.T
    # The bias comes last, because the adapters' small product would be rounded away beside it.
    if layer.bias is not None:
        out = out.add_(layer.bias)
    return out.unflatten(0, x.shape[:-1])


def target_modules(decoder: Decoder) -> list[str]:
    """Return the names of the modules that LoRA adapts, which are all linear projections in the decoder's layers."""
    layers = decoder.layers.named_modules(prefix=decoder.layers_name)
    return [name for name, module in layers if isinstance(module, nn.Linear)]


def add_adapters(decoder: Decoder, rank: int, alpha: float) -> None:
    """Add adapters to the decoder, and freeze everything but them and any scalar head.

    The trained parameters are stored in fp32, whatever the dtype of the rest.
    """
    decoder.requires_grad_(False)
    for name in target_modules(decoder):
        layer: Any = decoder.get_submodule(name)
        layer.lora_A = nn.ModuleDict({"default": nn.Linear(layer.in_features, rank, bias=False, device="meta")})
        layer.lora_B = nn.ModuleDict({"default": nn.Linear(rank, layer.out_features, bias=False, device="meta")})
        layer.scale = alpha / rank
        layer.adapted = True
        layer.forward = partial(_adapted_linear, layer)
    if decoder.head_name == "score":
        decoder.head.float().requires_grad_(True)


@contextmanager
def adapters_off(decoder: Decoder) -> Iterator[None]:
    """Run the base model without its adapters inside this block."""
    layers: list[Any] = [module for module in decoder.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.adapted = False
    try:
        yield
    finally:
        for layer in layers:
            layer.adapted = True


def adapter_names(name: str) -> tuple[str, str]:
    """Return the names of the A and B matrices that would adapt the weight with this name."""
    module, _, kind = name.rpartition(".")
    return f"{module}.lora_A.default.{kind}", f"{module}.lora_B.default.{kind}"


def trained_shapes(info: ModelInfo, rank: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the weights that a role with this LoRA rank trains, and its checkpoints hold."""
    return adapter_shapes(info, rank) if rank else info.parameters


def adapter_shapes(info: ModelInfo, rank: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the adapters of this rank, and of the scalar head if the model has one."""
    shapes: dict[str, tuple[int, ...]] = {}
    for module in target_modules(info.skeleton):
        outputs, inputs = info.parameters[f"{module}.weight"]
        shapes |= zip(adapter_names(f"{module}.weight"), [(rank, inputs), (outputs, rank)], strict=True)
    if SCORE_HEAD in info.parameters:
        shapes[SCORE_HEAD] = info.parameters[SCORE_HEAD]
    return shapes


def count_adapter_weights(info: ModelInfo, rank: int) -> int:
    """Return the number of parameters that are trained with LoRA of this rank."""
    return sum(map(math.prod, adapter_shapes(info, rank).values()))


def init_adapter(name: str, size: Sequence[int], seed: int) -> Tensor:
    """Return the initial value of an adapter matrix, which is the same on every rank.

    As in peft, B is 0 and A is uniform within ±1/sqrt(inputs).
    """
    bound = size[1] ** -0.5 if ".lora_A." in name else 0.0
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(size).uniform_(-bound, bound, generator=generator)


def merge_weight(weight: Tensor, down: Tensor, up: Tensor, alpha: float) -> Tensor:
    """Return W + alpha / rank · B A in fp32, where A is `down` and B is `up`."""
    return torch.addmm(weight.float(), up, down, alpha=alpha / len(down))


def round_stochastically(name: str, weight: Tensor) -> Tensor:
    """Round a weight to bf16 stochastically.

    Rounding to nearest would turn a weight plus a small update back into the old weight. Rounding up with a probability
    proportional to the remainder keeps the update on average.

    The noise is seeded by `name` alone, so every rank, every weight sync and every export rounds in the same way.

    An element's noise is the sum of one draw for its row and one for its column. That makes the elements pairwise
    independent, which is all that the variance of a sum depends on, and it needs no device's random number generator.
    """
    bits = weight.float().reshape(-1, weight.shape[-1]).view(torch.int32)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    row_noise = upload(rng.integers(_BF16_SPACING, size=(bits.shape[0], 1), dtype=np.int32), weight.device)
    column_noise = upload(rng.integers(_BF16_SPACING, size=bits.shape[1], dtype=np.int32), weight.device)
    noise = (row_noise + column_noise).bitwise_and_(_BF16_SPACING - 1)
    return noise.add_(bits).bitwise_and_(-_BF16_SPACING).view(torch.float32).to(torch.bfloat16).view(weight.shape)
