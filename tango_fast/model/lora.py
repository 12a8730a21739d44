"""LoRA on every linear projection in a Decoder's layers, with peft's names. Stacked experts stay as they are."""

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

_DROPPED = 2**16  # fp32 values from one bf16 value to the next


class _AdaptedMatmul(torch.autograd.Function):
    """x Wᵀ + scale · (x Aᵀ) Bᵀ, for a frozen W.

    The adapters' product is the start of the large matmul's fp32 sum, forward and backward. Added to its result, it
    would cost more passes over memory, and in bf16 most of it would be rounded away.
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
    rows = x.flatten(0, -2)
    if layer.adapted:
        out = _AdaptedMatmul.apply(
            rows, layer.weight, layer.lora_A.default.weight, layer.lora_B.default.weight, layer.scale
        )
    else:
        out = rows @ layer.weight.T
    if layer.bias is not None:  # last, since the adapters' small product would be lost beside it
        out = out.add_(layer.bias)
    return out.unflatten(0, x.shape[:-1])


def targets(decoder: Decoder) -> list[str]:
    layers = decoder.layers.named_modules(prefix=decoder.layers_name)
    return [name for name, module in layers if isinstance(module, nn.Linear)]


def add_adapters(decoder: Decoder, rank: int, alpha: float) -> None:
    """Only the adapters and any scalar head then train. They are stored in fp32, whatever the rest is."""
    decoder.requires_grad_(False)
    for name in targets(decoder):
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
    layers: list[Any] = [module for module in decoder.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.adapted = False
    try:
        yield
    finally:
        for layer in layers:
            layer.adapted = True


def adapter_names(name: str) -> tuple[str, str]:
    """Of the A and B that would adapt this weight."""
    module, _, kind = name.rpartition(".")
    return f"{module}.lora_A.default.{kind}", f"{module}.lora_B.default.{kind}"


def trained_shapes(shape: ModelInfo, rank: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the weights that a role with this LoRA rank trains, and its checkpoints hold."""
    return adapter_shapes(shape, rank) if rank else shape.parameters


def adapter_shapes(shape: ModelInfo, rank: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for module in targets(shape.skeleton):
        outputs, inputs = shape.parameters[f"{module}.weight"]
        shapes |= zip(adapter_names(f"{module}.weight"), [(rank, inputs), (outputs, rank)], strict=True)
    if SCORE_HEAD in shape.parameters:
        shapes[SCORE_HEAD] = shape.parameters[SCORE_HEAD]
    return shapes


def adapter_weights(shape: ModelInfo, rank: int) -> int:
    return sum(map(math.prod, adapter_shapes(shape, rank).values()))


def initial(name: str, size: Sequence[int], seed: int) -> Tensor:
    """As peft starts them, but the same on every rank: B is 0, and A uniform within 1/sqrt(inputs)."""
    bound = size[1] ** -0.5 if ".lora_A." in name else 0.0
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(size).uniform_(-bound, bound, generator=generator)


def merged(weight: Tensor, down: Tensor, up: Tensor, alpha: float) -> Tensor:
    return torch.addmm(weight.float(), up, down, alpha=alpha / len(down))


def stochastically_rounded(name: str, weight: Tensor) -> Tensor:
    """To bf16. A weight plus a small update would round to the nearest as the old weight again. Rounded up with the
    chance of its remainder, it keeps the update on average.

    The draws follow from the name alone, so every rank, every wake and every export round alike.

    A weight's draw is the sum of its row's and its column's. Any two are independent, which is all that the variance
    of a sum depends on, and no device's own random numbers are needed.
    """
    bits = weight.float().reshape(-1, weight.shape[-1]).view(torch.int32)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    of_rows = upload(rng.integers(_DROPPED, size=(bits.shape[0], 1), dtype=np.int32), weight.device)
    of_columns = upload(rng.integers(_DROPPED, size=bits.shape[1], dtype=np.int32), weight.device)
    draws = (of_rows + of_columns).bitwise_and_(_DROPPED - 1)
    return draws.add_(bits).bitwise_and_(-_DROPPED).view(torch.float32).to(torch.bfloat16).view(weight.shape)
