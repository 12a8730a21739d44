"""One role's model under FSDP2: fp32 master weights or adapters, its optimizer, and its frozen reference."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tango_fast.config.schema import RoleConfig
from tango_fast.model import lora
from tango_fast.model.attention import packed_attention
from tango_fast.model.decoder import Attend, Decoder
from tango_fast.model.info import ModelInfo
from tango_fast.model.lora import round_stochastically
from tango_fast.model.packing import PackedBatch
from tango_fast.model.recurrent import TreeRecurrence
from tango_fast.model.source import ModelSource
from tango_fast.plan import RolePlan
from tango_fast.runtime.devices import upload
from tango_fast.runtime.distributed import World
from tango_fast.runtime.progress import note_progress
from tango_fast.trainer.collectives import time_collectives
from tango_fast.trainer.offload import Offloader, accumulate_on_device, can_pin
from tango_kernels import PolicyLoss, policy_loss, token_logprobs

T = TypeVar("T")
# Of the responses' hidden states [N, H], the head's weight, and their tokens [N].
Head = Callable[[Tensor, Tensor, Tensor], T]

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, eq=False)
class DeviceBatch:
    """A packed batch on the device."""

    tokens: Tensor
    positions: Tensor
    targets: Tensor
    attend: Attend
    recurrence: TreeRecurrence


class Policy:
    """Computing and gathering weights are collectives: all ranks must call them, in the same order.

    With `on_host`, weights, gradients and optimizer live on the CPU, and each layer visits the device to compute.
    """

    def __init__(
        self,
        source: ModelSource,
        settings: RoleConfig,
        world: World,
        *,
        with_reference: bool,
        plan: RolePlan | None = None,  # where no planner has run, the settings' own sizes
        on_host: bool = False,
        seed: int = 0,
        reference: ModelSource | None = None,  # where the model is not at its start
    ) -> None:
        self.source = source
        self.settings = settings
        self.plan = plan or RolePlan(settings.micro_batch_tokens, settings.recompute_layers)
        self.world = world
        self._on_host = on_host
        self._seed = seed
        self.offloader = Offloader(world.compute.device)
        self.model_info = ModelInfo(source.config)
        self.lr = settings.lr  # of the next optimizer steps
        self.steps = 0  # of the optimizer
        self.skipped_in_a_row = 0
        trains = not settings.frozen
        self.model = self._load(source, trains)
        self.model.recompute(self.plan.recompute_layers)
        self.has_reference = with_reference and (trains or bool(reference))
        self.reference = None
        if self.has_reference and not settings.lora_rank:  # under LoRA it is the model with its adapters off
            self.reference = self._load(reference or source, trains=False)
        self.optimizer = torch.optim.AdamW(  # it holds no state until its first step
            self.model.parameters(),
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def _load(self, source: ModelSource, trains: bool) -> Any:
        compute = self.world.compute
        mesh = self.world.mesh
        rank = self.settings.lora_rank
        # An update of 1e-6 vanishes in bf16, so what trains is stored in fp32.
        stored = torch.float32 if trains and not rank else compute.dtype
        model: Any = Decoder(source.config, stored, liger=compute.layers == "liger").requires_grad_(trains)
        if rank:
            lora.add_adapters(model, rank, self.settings.lora_alpha)
        for weight in model.parameters() if rank and not trains else ():  # A resume has frozen trained adapters.
            weight.requires_grad_(False).data = weight.data.to(stored)
        offload = OffloadPolicy()
        if self._on_host:  # FSDP2 pins the weights and their gradients, and fails if that is refused.
            size = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.parameters()) // mesh.size()
            offload = CPUOffloadPolicy(pin_memory=can_pin(size, compute.device))
        precision = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
        layers = list(model.layers)
        # FSDP2 would copy every weight in every pass. Alone, those that are stored as they compute need no copy.
        in_place = mesh.size() == 1 and not self._on_host
        unsharded = {weight for weight in model.parameters() if in_place and not weight.requires_grad}
        for unit in (*layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=unsharded)
            if mesh.size() > 1:
                time_collectives(unit, self.world.wait_timer)
            if self._on_host:
                accumulate_on_device(unit, mesh.size())
        # Backward prefetches by itself; forward would only while the host runs ahead of the device.
        for unit, following in zip([model, *layers], layers, strict=False):
            unit.set_modules_to_forward_prefetch([following])
        model.materialise(compute.device, torch.device("cpu") if self._on_host else None)
        with torch.no_grad():
            for name, parameter in model.named_parameters():  # each rank reads only its own rows
                shard = _local(parameter)
                start = math.ceil(len(parameter) / mesh.size()) * mesh.get_local_rank()
                rows = slice(start, start + len(shard))
                if name not in self.model_info.parameters:
                    shard.copy_(lora.init_adapter(name, parameter.shape, self._seed)[rows])
                elif len(shard):
                    shard.copy_(source.read(name, rows))
                note_progress()
        return model

    def to_device(self, batch: PackedBatch) -> DeviceBatch:
        compute = self.world.compute
        ids = (batch.tokens, batch.positions, batch.targets)
        tokens, positions, targets = (upload(array.astype(np.int64), compute.device) for array in ids)
        attend = packed_attention(batch.segments, compute)
        return DeviceBatch(tokens, positions, targets, attend, TreeRecurrence(batch.segments, compute.device))

    def _forward(self, model: PreTrainedModel, batch: DeviceBatch, head: Head[T]) -> T:
        def on_responses(hidden: Tensor, weight: Tensor) -> T:
            return head(hidden[-len(batch.targets) :], weight, batch.targets)

        note_progress()
        return model(batch.tokens, batch.positions, batch.attend, on_responses, batch.recurrence)

    def kernel(self, function: Callable[..., T], **arguments: Any) -> Head[T]:
        """One of `tango_kernels`' heads, by default at this role's temperature."""
        own = {"temperature": self.settings.temperature, "backend": self.world.compute.kernels}
        return partial(function, **self.model_info.logit_settings | own | arguments)

    def clipped_loss(self, advantages: Tensor, **terms: Any) -> Head[PolicyLoss]:
        return self.kernel(policy_loss, advantages=advantages, **terms)

    @torch.no_grad()
    def forward(self, batch: DeviceBatch, head: Head[T], *, of_reference: bool = False) -> T:
        model: Any = self.reference if of_reference and self.reference else self.model
        with lora.adapters_off(model) if of_reference and not self.reference else nullcontext():
            result = self._forward(model, batch, head)
            model.reshard()  # without a backward pass the root stays gathered, and would miss the next update
        return result

    def logprobs(self, batch: DeviceBatch, *, of_reference: bool = False) -> Tensor:
        return self.forward(batch, self.kernel(token_logprobs), of_reference=of_reference)[0]

    def backward(self, batch: DeviceBatch, loss: Head[Any]) -> Any:
        """Add the gradient of a summed loss. `loss` returns a named tuple that has it as the field `loss`."""
        result = self._forward(self.model, batch, loss)
        result.loss.backward()
        return result._replace(loss=result.loss.detach())

    @torch.no_grad()
    def step(self, count: float) -> float:
        """Divide the summed gradient by `count`, clip it and apply it. Returns its norm before clipping.

        A non-finite gradient is dropped, on every rank alike, since the norm is global.
        """
        world = self.world
        shards = [_local(parameter.grad) for parameter in self.model.parameters() if parameter.requires_grad]
        if world.replicas:  # once a step, where FSDP2's own hybrid mode would cross nodes in every round
            for shard in shards:
                total = shard.to(world.compute.device)
                dist.all_reduce(total, group=world.replicas)
                shard.copy_(total)
        scale = world.mesh.size() / count  # FSDP2 has averaged over the mesh
        squares = world.sum(torch.nn.utils.get_total_norm(shards).double() ** 2).item()
        norm = math.sqrt(squares * world.mesh.size() / world.size) * scale
        if math.isfinite(norm):
            torch._foreach_mul_(shards, scale * min(1.0, self.settings.grad_clip / (norm + 1e-6)))
            self.optimizer.param_groups[0]["lr"] = self.lr
            self.optimizer.step()
            self.steps += 1
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        self.optimizer.zero_grad()
        return norm

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """The checkpoint's tensors, whole and with any adapters merged in, gathered one at a time."""
        parameters = dict(self.model.named_parameters())
        settings = self.settings

        def whole(name: str, dtype: torch.dtype) -> Tensor:
            sharded = parameters[name]
            local = self.offloader.read(f"weights/{name}", _local(sharded)).to(self.world.compute.device).to(dtype)
            if not isinstance(sharded, DTensor):
                return local
            return DTensor(local, sharded._spec, requires_grad=False).full_tensor()

        for name in self.model_info.parameters:
            weight = whole(name, dtype)
            down_name, up_name = lora.adapter_names(name)
            if down_name in parameters:
                down = whole(down_name, torch.float32)
                up = whole(up_name, torch.float32)
                weight = lora.merge_weight(weight, down, up, settings.lora_alpha)
                if dtype == torch.bfloat16:
                    weight = round_stochastically(name, weight)
            note_progress()
            yield name, weight

    def offload(self) -> None:
        """Move weights, optimizer state and reference to the host, until fetched. `weights` still works."""
        changing = {name: _local(tensor) for name, tensor in self._training_state().items()}
        constant = {f"weights/{n}": _local(p) for n, p in self.model.named_parameters() if not p.requires_grad}
        if self.reference:
            constant |= {f"reference/{name}": _local(weight) for name, weight in self.reference.named_parameters()}
        self.offloader.offload(changing, constant)

    def snapshot(self) -> dict[str, DTensor]:
        """This rank's part of a checkpoint, on the host, until the next call. The model's copies share the tensors."""
        copy = self.world.rank // self.world.mesh.size()
        copies = max(1, self.world.size // self.world.mesh.size())
        state = dict(list(self._training_state().items())[copy::copies])
        saved = self.offloader.snapshot({name: _local(tensor) for name, tensor in state.items()})
        return {name: DTensor(saved[name], tensor._spec, requires_grad=False) for name, tensor in state.items()}

    def to_restore(self, steps: int, skipped_in_a_row: int) -> dict[str, Tensor]:
        """The tensors that a snapshot taken after this many optimizer steps is to be read into."""
        if self.settings.frozen:
            names = lora.trained_shapes(self.model_info, self.settings.lora_rank)
            return {f"weights/{name}": self.model.get_parameter(name).detach() for name in names}
        self.steps = steps
        self.skipped_in_a_row = skipped_in_a_row
        for weight in self.model.parameters():
            if weight.requires_grad and steps:
                moments = {key: torch.zeros_like(weight) for key in _MOMENTS}
                self.optimizer.state[weight] = moments | {"step": torch.tensor(float(steps), device=weight.device)}
        return {name: tensor.detach() for name, tensor in self._training_state().items()}

    def _training_state(self) -> dict[str, Any]:
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        state = {f"weights/{name}": weight for name, weight in trained.items()}
        if self.steps:
            for key in _MOMENTS:
                state |= {f"{key}/{name}": self.optimizer.state[weight][key] for name, weight in trained.items()}
        return state


def _local(sharded: Any) -> Tensor:
    """`to_local` makes a view, which an offloaded tensor has no storage for."""
    return getattr(sharded, "_local_tensor", sharded)
