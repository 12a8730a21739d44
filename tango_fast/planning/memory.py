"""Predictions of the bytes that one rank needs. A test compares the training side with FSDP2's memory tracker."""

import math
from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tango_fast.engines.spec import DRAFTS, PREFILL_TOKENS
from tango_fast.model import lora
from tango_fast.model.decoder import LIGER_FAMILIES, Decoder
from tango_fast.model.info import LENGTH_DEPENDENT_ROPE, ModelInfo
from tango_fast.model.packing import Segment
from tango_fast.model.recurrent import TreeRecurrence
from tango_fast.model.synthetic import truncate_layers
from tango_fast.model.writer import SHARD_BYTES
from tango_fast.planning.role import PlacedRole
from tango_fast.trainer.micro_batches import KEYS_PER_TOKEN
from tango_kernels import tuning

# Both engines round a sequence up to full blocks, so each sequence is allowed this many more tokens.
_PAGED_SLACK = 256
_DENSE_SLACK = 64
_TRACED_TOKENS = 128  # Activations are counted on a sequence of this length.
_META = torch.device("meta")
_traced_activations: dict[tuple[str, int, int], list[float]] = {}


class MemoryEstimate:
    """The memory that one role needs on one rank. Every attribute and every result is in bytes.

    Attributes:
        gradients: The rank's shard of the fp32 gradients.
        state: What stays between steps: the fp32 weights, Adam's two moments, and any frozen or reference weights.
        checkpoint: The rank's part of a checkpoint. The model's replicas divide the tensors among themselves.
        engine_weights: The rank's part of the weights of an engine that is awake.
        recurrent_state: The state of one sequence's recurrent layers in the engine. It counts three times in vLLM,
            which keeps a second state to share a prefix, and makes its blocks of keys as large as a state.
        sequence_cache: The engine's cache for one sequence of the greatest length.
    """

    def __init__(self, role: PlacedRole) -> None:
        self._role = role
        hardware = role.hardware
        frozen_weights = role.weights if role.trained_weights != role.weights or role.has_reference else 0
        self.gradients = 4 * role.trained_weights / role.shard_ranks
        self.state = 3 * self.gradients + frozen_weights * hardware.value_bytes / role.shard_ranks
        self.checkpoint = 3 * self.gradients * role.shard_ranks / hardware.ranks
        self.engine_weights = role.weights * hardware.value_bytes / role.tensor_parallel
        state_values = role.model_info.state_values / role.tensor_parallel
        self.recurrent_state = 4 * state_values * (3 if hardware.paged_cache else 1)
        tokens = role.settings.max_length + (_PAGED_SLACK if hardware.paged_cache else _DENSE_SLACK)
        self.sequence_cache = tokens * role.cache_bytes_per_token + self.recurrent_state

    @cached_property
    def largest_tensor(self) -> int:
        """Return the size of the model's largest parameter, in the compute dtype."""
        return max(map(math.prod, self._role.model_info.parameters.values())) * self._role.hardware.value_bytes

    @cached_property
    def export(self) -> float:
        """Return the host memory that a node needs to write the model in fp32, which it does one file at a time.

        On a CPU, each rank also gathers every tensor in host memory.
        """
        hardware = self._role.hardware
        largest = 4 * self.largest_tensor / hardware.value_bytes
        one_file = min(4 * self._role.weights, max(SHARD_BYTES, largest))
        return one_file + (0 if hardware.gpu else 3 * largest * hardware.node_ranks)

    def decoding_buffers(self, live: int) -> float:
        """Return an engine's working memory with `live` requests: prefill activations and the sampler's logits.

        Under tensor parallelism every worker samples from all the logits.
        """
        role = self._role
        mlp_width = role.model_info.mlp_width / role.tensor_parallel
        prefill_values = PREFILL_TOKENS * (3 * mlp_width + 4 * role.hidden_size)
        rows = max(min(live, most) * (1 + min(drafted, role.max_draft_tokens)) for _, most, drafted in DRAFTS)
        # vLLM keeps a table of token counts for its penalties.
        token_counts = 4 * live * role.vocab_size if role.hardware.paged_cache else 0
        return prefill_values * role.hardware.value_bytes + 4 * 4 * rows * role.vocab_size + token_counts

    def engine(self, cache_bytes: float) -> float:
        """Return the peak of an engine that is awake, with a KV cache of this size.

        While the engine loads its weights, the largest tensor is gathered and copied, but the cache does not exist yet.
        """
        role = self._role
        cache = cache_bytes * (1 if role.hardware.paged_cache else 2)
        decoding = cache + self.decoding_buffers(max_live_requests(role, cache_bytes))
        return self.engine_weights + max(decoding, 3 * self.largest_tensor)

    def micro_batch(self, budget: int, recompute: int, on_host: bool = False) -> float:
        """Return the peak of a micro-batch's forward and backward passes, on top of the state and the gradients.

        The micro-batch has up to `budget` tokens, the first `recompute` layers recompute their activations, and
        `on_host` says that the weights live in host memory. The peak comes in the head, in a layer's backward pass,
        or while FSDP2 gathers or reduces its root module, which holds the weights outside the layers.
        """
        role = self._role
        info = role.model_info
        size = role.hardware.value_bytes
        tokens = max(budget, role.settings.max_length)  # A sequence that is longer than the budget goes alone.
        hidden = tokens * info.config.hidden_size
        by_layer = [tokens * per_token for per_token in self._activations_per_token]
        activations = sum(by_layer[recompute:]) + recompute * hidden * size

        # These count weights. A gathered root stays for the entire pass.
        layer = info.layer_weights / role.layers
        root = role.weights - info.layer_weights
        sizes = layer, root, info.head_weights, info.expert_weights / role.layers
        layer_grad, root_grad, head_grad, experts_grad = (0, 0, 0, 0) if role.settings.lora_rank else sizes
        if role.settings.lora_rank and role.shard_ranks == 1 and not on_host:
            layer = root = 0  # The frozen weights are used in place, so nothing is gathered.

        logits: float = min(tokens, tuning().rows) * role.vocab_size * size
        if role.samples_vocabulary:  # The sampled rows of the logits are copied, and so are those of the weight or dW.
            logits += role.config.algorithm.vocab_share * (logits + max(size * info.head_weights, 4 * head_grad))
        in_head = activations + hidden * (4 + 3 * size) + layer * size + 4 * head_grad + max(logits, size * head_grad)
        temporaries = tokens * 2 * info.mlp_width * size + (max(by_layer) if recompute == role.layers else 0)
        in_layer = activations + temporaries + layer * 3 * size + (layer_grad * (size + 4) + head_grad * size)
        # The experts' gradient is complete only when the layer's activations have been freed.
        in_layer -= min(experts_grad * (size + 4), max(by_layer))
        gathering_root = 2 * (root + layer) * size if role.shard_ranks > 1 else 0
        reducing_root = root_grad * (4 + max(size, 4 / role.shard_ranks))
        return max(root * size + max(in_head, in_layer), gathering_root, reducing_root)

    @cached_property
    def _activations_per_token(self) -> list[float]:
        """Return what each layer saves for backward, per token."""
        info = self._role.model_info
        hardware = self._role.hardware
        queries = info.config.num_attention_heads * info.head_dim
        keys = queries if hardware.repeats_keys else info.kv_heads * info.head_dim
        attention = (2 * queries + 2 * KEYS_PER_TOKEN * keys) * hardware.value_bytes
        layers = _activations_outside_attention(info, hardware.value_bytes, self._role.settings.lora_rank)
        if hardware.liger and info.config.model_type in LIGER_FAMILIES and info.config.hidden_act == "silu":
            layers = [
                size - _liger_saving(info, hardware.value_bytes, self._role.settings.lora_rank) for size in layers
            ]
        return [size + (attention if index in info.attention_layers else 0) for index, size in enumerate(layers)]


def max_live_requests(role: PlacedRole, cache_bytes: float) -> int:
    """Return how many requests of the mean length an engine can run at once with a KV cache of this size.

    Given more, vLLM preempts some requests and computes them again. With a recurrent model it refuses to start.
    """
    memory = MemoryEstimate(role)
    paged = (role.lengths.unshared + role.lengths.response) * role.cache_bytes_per_token + memory.recurrent_state
    per_request = paged if role.hardware.paged_cache else memory.sequence_cache
    return max(1, min(role.max_sequences, int(cache_bytes / per_request)))


def _liger_saving(info: ModelInfo, value_bytes: int, lora_rank: int) -> int:
    """Return the bytes per token by which a layer on Liger's kernels saves less for backward than transformers' does.

    Its SwiGLU does not keep the SiLU's output. Each of its two norms keeps its input in the compute dtype, where
    transformers' keeps it in fp32, and also keeps the normalised values if the norm's weight trains.
    """
    per_norm = 4 - value_bytes if lora_rank else 4
    return info.mlp_width * value_bytes + 2 * info.config.hidden_size * per_norm


def _activations_outside_attention(info: ModelInfo, value_bytes: int, lora_rank: int) -> list[float]:
    """Return the bytes per token that each layer saves for backward, apart from what the attention kernel saves.

    Only a shallow copy of the model is traced, with a layer of each kind. The result is cached.
    """
    key = info.config.to_json_string(use_diff=False), value_bytes, lora_rank
    if key not in _traced_activations:
        sizes = _trace_activations(truncate_layers(info), value_bytes, lora_rank)
        # A later layer of a kind replaces the first, which was also charged with RoPE's tables.
        by_kind = {tuple(layer.items()): size for layer, size in zip(info.layers, sizes, strict=False)}
        _traced_activations[key] = [by_kind[tuple(layer.items())] for layer in info.layers]
    return _traced_activations[key]


@torch.enable_grad()
def _trace_activations(config: PreTrainedConfig, value_bytes: int, lora_rank: int) -> list[float]:
    """Run a forward pass on the meta device, and return the bytes per token that autograd saves in each layer."""
    for rope in ModelInfo(config).ropes:
        if rope.get("rope_type") in LENGTH_DEPENDENT_ROPE:  # These read a position, but meta tensors have no values.
            rope["rope_type"] = "default"
    model = Decoder(config, torch.bfloat16)  # The experts' matmul takes no other dtype on the meta device.
    if lora_rank:
        lora.add_adapters(model, lora_rank, 1)
        model.to(torch.bfloat16)
    model.materialise(_META)
    model.get_submodule(model.embedding_name).requires_grad_(True)  # This makes the first layer like any other.
    ignored = {parameter.untyped_storage() for parameter in model.parameters()}
    saved: dict[int | None, float] = defaultdict(float)
    running: list[int | None] = [None]  # The last item is the index of the running layer, or None between layers.
    for index, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: running.append(index))
        layer.register_forward_hook(lambda *_: running.append(None))

    def count_saved(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in ignored:
            ignored.add(storage)
            saved[running[-1]] += storage.nbytes() * (value_bytes / 2 if tensor.dtype == torch.bfloat16 else 1)
        return tensor

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
        output = (q + (k + v).sum()).contiguous()
        ignored.add(output.untyped_storage())
        return output

    rows = range(_TRACED_TOKENS)
    tokens = torch.arange(_TRACED_TOKENS, device=_META)
    with torch.autograd.graph.saved_tensors_hooks(count_saved, lambda tensor: tensor):
        model(tokens, tokens, attend, lambda *_: None, TreeRecurrence([Segment(rows, (rows,))], _META))
    return [saved[index] / _TRACED_TOKENS for index in range(len(model.layers))]
