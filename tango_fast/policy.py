"""One role's model under FSDP2: fp32 master weights, its optimizer, and its frozen reference."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tango_fast.config import RoleConfig
from tango_fast.devices import upload
from tango_fast.model.attention import packed_attention
from tango_fast.model.decoder import Attend, Decoder, Shape
from tango_fast.model.source import ModelSource
from tango_fast.packing import PackedBatch
from tango_fast.ranks import World
from tango_kernels import PolicyLoss, policy_loss, token_logprobs

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Staged:
    """A packed batch on the device."""

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    attend: Attend


class Policy:
    """Every method but `stage` is a collective: all ranks must call it, in the same order."""

    def __init__(self, source: ModelSource, settings: RoleConfig, world: World, *, with_reference: bool) -> None:
        self.source, self.settings, self.world = source, settings, world
        self.shape = Shape(source.config)
        self.skipped_in_a_row = 0
        trains = not settings.frozen
        self.model = self._load(trains)
        self.model.recompute(settings.recompute_layers)
        self.reference = self._load(trains=False) if with_reference and trains else None
        self.optimizer = torch.optim.AdamW(  # it holds no state until its first step
            self.model.parameters(),
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def _load(self, trains: bool) -> Any:
        compute = self.world.compute
        # An update of 1e-6 vanishes in bf16, so what trains is stored in fp32.
        stored = torch.float32 if trains else compute.dtype
        model: Any = Decoder(self.source.config, stored, liger=compute.layers == "liger").requires_grad_(trains)
        precision = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
        layers = list(model.model.layers)
        for layer in layers:
            fully_shard(layer, mesh=self.world.mesh, mp_policy=precision)
        fully_shard(model, mesh=self.world.mesh, mp_policy=precision)
        # Backward prefetches by itself; forward would only while the host runs ahead of the device.
        for unit, following in zip([model, *layers], layers, strict=False):
            unit.set_modules_to_forward_prefetch([following])
        model.materialise(compute.device)
        with torch.no_grad():
            for name, parameter in model.named_parameters():  # each rank reads only its own rows
                shard = _local(parameter)
                start = math.ceil(len(parameter) / self.world.size) * self.world.rank
                if len(shard):
                    shard.copy_(self.source.read(name, slice(start, start + len(shard))))
        return model

    def stage(self, batch: PackedBatch) -> Staged:
        compute = self.world.compute
        ids = (batch.tokens, batch.positions, batch.targets)
        tokens, positions, targets = (upload(array.astype(np.int64), compute.device) for array in ids)
        return Staged(tokens, positions, targets, packed_attention(batch.segments, compute))

    def _forward(self, model: Any, batch: Staged, kernel: Callable[..., T], **arguments: Any) -> T:
        def head(hidden: Tensor, weight: Tensor) -> T:
            shared = {"temperature": self.settings.temperature, "backend": self.world.compute.kernels}
            return kernel(hidden[-len(batch.targets) :], weight, batch.targets, **shared, **arguments)

        return model(batch.tokens, batch.positions, batch.attend, head)

    @torch.no_grad()
    def logprobs(self, batch: Staged, *, of_reference: bool = False) -> Tensor:
        model: Any = self.reference if of_reference else self.model
        logprobs, _ = self._forward(model, batch, token_logprobs)
        model.reshard()  # without a backward pass the root stays gathered, and would miss the next update
        return logprobs

    def backward(self, batch: Staged, advantages: Tensor, **loss_arguments: Any) -> PolicyLoss:
        """Add the gradient of the loss, summed over tokens. The arguments are `policy_loss`'s."""
        result = self._forward(self.model, batch, policy_loss, advantages=advantages, **loss_arguments)
        result.loss.backward()
        return result._replace(loss=result.loss.detach())

    @torch.no_grad()
    def step(self, count: float) -> float:
        """Divide the summed gradient by `count`, clip it and apply it. Returns its norm before clipping.

        A non-finite gradient is dropped, on every rank alike, since the norm is global.
        """
        shards = [_local(parameter.grad) for parameter in self.model.parameters()]
        scale = self.world.size / count  # FSDP2 has averaged over the ranks
        squares = torch.nn.utils.get_total_norm(shards).double() ** 2
        dist.all_reduce(squares)
        norm = math.sqrt(squares.item()) * scale
        if math.isfinite(norm):
            torch._foreach_mul_(shards, scale * min(1.0, self.settings.grad_clip / (norm + 1e-6)))
            self.optimizer.step()
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        self.optimizer.zero_grad()
        return norm

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, gathered one at a time."""
        for name, parameter in self.model.named_parameters():
            yield name, parameter.detach().to(dtype).full_tensor()

    def save(self, folder: Path) -> None:
        first = self.world.rank == 0
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.weights(torch.float32) if first}
        if first:
            self.source.save_like(weights, folder)
        self.world.gather(None)


def _local(sharded: Any) -> Tensor:
    return sharded.to_local()
