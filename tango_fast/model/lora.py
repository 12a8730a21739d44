"""peft's LoRA layers on every projection of a Decoder."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tango_fast.model.decoder import SCORE_HEAD, Shape

_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def peft_config(rank: int, alpha: float, **more: str) -> Any:
    from peft import LoraConfig

    return LoraConfig(r=rank, lora_alpha=alpha, target_modules=_TARGETS, **more)


def add_adapters(decoder: Any, rank: int, alpha: float) -> None:
    """Only the adapters and any scalar head then train. They are stored in fp32, whatever the rest is."""
    from peft import inject_adapter_in_model

    inject_adapter_in_model(peft_config(rank, alpha), decoder.model)
    decoder.requires_grad_(False)
    for name, module in decoder.named_modules():
        if name.endswith(("lora_A", "lora_B", "score")):
            module.float().requires_grad_(True)


def adapter_shapes(shape: Shape, rank: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, size in shape.parameters.items():
        if name.split(".")[-2] in _TARGETS and len(size) == 2:
            shapes |= zip(adapter_names(name), [(rank, size[1]), (size[0], rank)], strict=True)
        elif name == SCORE_HEAD:
            shapes[name] = size
    return shapes


def adapter_weights(shape: Shape, rank: int) -> int:
    return sum(map(math.prod, adapter_shapes(shape, rank).values()))


def merged(weight: Tensor, down: Tensor, up: Tensor, alpha: float) -> Tensor:
    return torch.addmm(weight.float(), up, down, alpha=alpha / len(down))


def named_parameters(decoder: Any) -> dict[str, Any]:
    """With the checkpoint's names for the weights that peft has wrapped."""
    return {name.replace(".base_layer", ""): parameter for name, parameter in decoder.named_parameters()}


def adapter_names(name: str) -> tuple[str, str]:
    """Of the A and B that would adapt this weight."""
    module, _, kind = name.rpartition(".")
    return f"{module}.lora_A.default.{kind}", f"{module}.lora_B.default.{kind}"


def initial(name: str, size: Sequence[int], seed: int) -> Tensor:
    """As peft starts them, but the same on every rank: B is 0, and A uniform within 1/sqrt(inputs)."""
    bound = size[1] ** -0.5 if ".lora_A." in name else 0.0
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(size).uniform_(-bound, bound, generator=generator)


@contextmanager
def adapters_off(decoder: Any) -> Iterator[None]:
    layers = [module for module in decoder.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.enable_adapters(False)
        for matrix in (layer.lora_A, layer.lora_B):  # peft has frozen them, which FSDP2 would remember
            matrix.requires_grad_(True)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
