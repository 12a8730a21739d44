"""The policy: one role's model under FSDP2, with fp32 master weights or adapters, an optimizer and a reference."""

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
# A head is a function of the responses' hidden states [N, H], the output layer's weight, and the target tokens [N].
# It computes log-probs, a loss or scores inside the model's forward pass, while FSDP2 has that weight gathered.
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
    """This rank's shard of one role's model, with its optimizer and its frozen reference model.

    Forward and backward passes, optimizer steps and gathering the weights are collectives, so all ranks must call them
    in the same order.

    Args:
        source: The files that the model's weights are loaded from.
        settings: The role's settings.
        world: The ranks, and the mesh that the model is sharded over.
        with_reference: Whether to keep the starting model as a reference, such as for the KL term.
        plan: The planner's sizes for this role. Without it, those in `settings` are used.
        on_host: Keep the weights, gradients and optimizer on the CPU, and copy each layer to the device to compute.
        seed: The seed for initialising LoRA adapters.
        reference: The files of the reference model, if `source` has already been trained away from it.
    """

    def __init__(
        self,
        source: ModelSource,
        settings: RoleConfig,
        world: World,
        *,
        with_reference: bool,
        plan: RolePlan | None = None,
        on_host: bool = False,
        seed: int = 0,
        reference: ModelSource | None = None,
    ) -> None:
        self.source = source
        self.settings = settings
        self.plan = plan or RolePlan(settings.micro_batch_tokens, settings.recompute_layers)
        self.world = world
        self._on_host = on_host
        self._seed = seed
        self.offloader = Offloader(world.compute.device)
        self.model_info = ModelInfo(source.config)
        self.lr = settings.lr  # The next optimizer steps use this rate.
        self.steps = 0  # This counts the optimizer steps that were applied.
        self.skipped_in_a_row = 0  # This counts the latest steps whose gradient was not finite.
        trains = not settings.frozen
        self.model = self._load(source, trains)
        self.model.recompute(self.plan.recompute_layers)
        self.has_reference = with_reference and (trains or bool(reference))
        self.reference = None
        if self.has_reference and not settings.lora_rank:  # Under LoRA, turning the adapters off gives it.
            self.reference = self._load(reference or source, trains=False)
        self.optimizer = torch.optim.AdamW(  # It holds no state until its first step.
            self.model.parameters(),
            lr=settings.lr,
            betas=(settings.beta1, settings.beta2),
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def _load(self, source: ModelSource, trains: bool) -> Any:
        """Build a model without storage, shard it, and then allocate and read only this rank's shards."""
        compute = self.world.compute
        rank = self.settings.lora_rank
        # An update of 1e-6 vanishes in bf16, so what trains is stored in fp32.
        stored = torch.float32 if trains and not rank else compute.dtype
        model: Any = Decoder(source.config, stored, liger=compute.layers == "liger").requires_grad_(trains)
        if rank:
            lora.add_adapters(model, rank, self.settings.lora_alpha)
        if rank and not trains:  # A resume has frozen a role whose adapters were trained.
            for weight in model.parameters():
                weight.requires_grad_(False).data = weight.data.to(stored)
        self._shard(model)
        model.materialise(compute.device, torch.device("cpu") if self._on_host else None)
        self._read_shards(model, source)
        return model

    def _shard(self, model: Any) -> None:
        """Make each layer, and the rest of the model, an FSDP2 unit."""
        compute = self.world.compute
        mesh = self.world.mesh
        offload = OffloadPolicy()
        if self._on_host:  # FSDP2 pins the weights and their gradients, and fails if that is refused.
            size = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.parameters()) // mesh.size()
            offload = CPUOffloadPolicy(pin_memory=can_pin(size, compute.device))
        precision = MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
        layers = list(model.layers)
        # FSDP2 copies every weight in every pass. On one rank, frozen weights need no copy, since they are stored in
        # the compute dtype.
        in_place = mesh.size() == 1 and not self._on_host
        unsharded = {weight for weight in model.parameters() if in_place and not weight.requires_grad}
        for unit in (*layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=unsharded)
            if mesh.size() > 1:
                time_collectives(unit, self.world.wait_timer)
            if self._on_host:
                accumulate_on_device(unit, mesh.size())
        # FSDP2 prefetches in backward by itself, but in forward only while the host runs ahead of the device.
        for unit, following in zip([model, *layers], layers, strict=False):
            unit.set_modules_to_forward_prefetch([following])

    @torch.no_grad()
    def _read_shards(self, model: Any, source: ModelSource) -> None:
        """Fill this rank's rows of each weight from the model's files, or initialise them if it is an adapter."""
        mesh = self.world.mesh
        for name, parameter in model.named_parameters():
            shard = _local(parameter)
            start = math.ceil(len(parameter) / mesh.size()) * mesh.get_local_rank()
            rows = slice(start, start + len(shard))
            if name not in self.model_info.parameters:
                shard.copy_(lora.init_adapter(name, parameter.shape, self._seed)[rows])
            elif len(shard):
                shard.copy_(source.read(name, rows))
            note_progress()

    def to_device(self, batch: PackedBatch) -> DeviceBatch:
        """Upload a packed batch, and prepare its attention and recurrence for the layers."""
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
        """Return a `tango_kernels` function as a head, by default with this role's logit settings and temperature."""
        defaults = {"temperature": self.settings.temperature, "backend": self.world.compute.kernels}
        defaults["skip_ignored"] = False  # A packed batch has no padding, and looking for it would make the host wait.
        return partial(function, **self.model_info.logit_settings | defaults | arguments)

    def clipped_loss(self, advantages: Tensor, **terms: Any) -> Head[PolicyLoss]:
        """Return the head for the fused policy loss. `terms` are further arguments of `policy_loss`."""
        return self.kernel(policy_loss, advantages=advantages, **terms)

    @torch.no_grad()
    def forward(self, batch: DeviceBatch, head: Head[T], *, of_reference: bool = False) -> T:
        """Run the model, or its reference, without gradients, and return what the head computes."""
        model: Any = self.reference if of_reference and self.reference else self.model
        with lora.adapters_off(model) if of_reference and not self.reference else nullcontext():
            result = self._forward(model, batch, head)
            model.reshard()  # Without a backward pass the root stays gathered, and would miss the next update.
        return result

    def logprobs(self, batch: DeviceBatch, *, of_reference: bool = False) -> Tensor:
        """Return the log-prob of each response token under the model or its reference, without gradients."""
        return self.forward(batch, self.kernel(token_logprobs), of_reference=of_reference)[0]

    def backward(self, batch: DeviceBatch, loss: Head[Any]) -> Any:
        """Run forward and backward, add to the gradient, and return the head's result with its loss detached.

        The head must return a named tuple whose field `loss` is a sum over the micro-batch.
        """
        result = self._forward(self.model, batch, loss)
        result.loss.backward()
        return result._replace(loss=result.loss.detach())

    @torch.no_grad()
    def step(self, count: float) -> float:
        """Divide the summed gradient by `count`, clip it and apply it. Return its norm before clipping.

        A non-finite gradient is dropped, on every rank alike, since the norm is global.
        """
        world = self.world
        shards = [_local(parameter.grad) for parameter in self.model.parameters() if parameter.requires_grad]
        # The replicas' gradients are summed once a step. FSDP2's hybrid sharding would cross nodes in every round.
        if world.replicas:
            for shard in shards:
                total = shard.to(world.compute.device)
                dist.all_reduce(total, group=world.replicas)
                shard.copy_(total)
        scale = world.mesh.size() / count  # FSDP2 has averaged over the mesh.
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
        """Yield the model's named weights, gathered from all shards one at a time, with any adapters merged in."""
        parameters = dict(self.model.named_parameters())
        settings = self.settings

        def gather(name: str, dtype: torch.dtype) -> Tensor:
            sharded = parameters[name]
            local = self.offloader.read(f"weights/{name}", _local(sharded)).to(self.world.compute.device).to(dtype)
            if not isinstance(sharded, DTensor):
                return local
            return DTensor(local, sharded._spec, requires_grad=False).full_tensor()

        for name in self.model_info.parameters:
            weight = gather(name, dtype)
            down_name, up_name = lora.adapter_names(name)
            if down_name in parameters:
                down = gather(down_name, torch.float32)
                up = gather(up_name, torch.float32)
                weight = lora.merge_weight(weight, down, up, settings.lora_alpha)
                if dtype == torch.bfloat16:
                    weight = round_stochastically(name, weight)
            note_progress()
            yield name, weight

    def offload(self) -> None:
        """Move the weights, optimizer state and reference to the host, until `offloader.fetch` brings them back.

        `weights` and `snapshot` still work meanwhile.
        """
        changing = {name: _local(tensor) for name, tensor in self._training_state().items()}
        constant = {f"weights/{n}": _local(p) for n, p in self.model.named_parameters() if not p.requires_grad}
        if self.reference:
            constant |= {f"reference/{name}": _local(weight) for name, weight in self.reference.named_parameters()}
        self.offloader.offload(changing, constant)

    def snapshot(self) -> dict[str, DTensor]:
        """Return this rank's part of a checkpoint in host buffers, which the next call overwrites.

        Where several shard groups each hold a replica of the model, they divide the tensors among them.
        """
        replica = self.world.rank // self.world.mesh.size()
        replicas = max(1, self.world.size // self.world.mesh.size())
        state = dict(list(self._training_state().items())[replica::replicas])
        saved = self.offloader.snapshot({name: _local(tensor) for name, tensor in state.items()})
        return {name: DTensor(saved[name], tensor._spec, requires_grad=False) for name, tensor in state.items()}

    def prepare_restore(self, steps: int, skipped_in_a_row: int) -> dict[str, Tensor]:
        """Set the step counters, allocate any optimizer state, and return the tensors to read a checkpoint into."""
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
        """Return the trained weights and their AdamW moments, by their names in a checkpoint."""
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        state = {f"weights/{name}": weight for name, weight in trained.items()}
        if self.steps:
            for key in _MOMENTS:
                state |= {f"{key}/{name}": self.optimizer.state[weight][key] for name, weight in trained.items()}
        return state


def _local(sharded: Any) -> Tensor:
    """Return this rank's shard of a tensor. Unlike `to_local`, this makes no view, so it works while offloaded."""
    return getattr(sharded, "_local_tensor", sharded)
