"""The sizes that follow from a model's config alone, and the names under which its files store its tensors."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from tango_fast.model.decoder import Decoder, is_classifier
from tango_fast.model.recurrent import count_state_values, recurrent_blocks

Sizes = dict[str, tuple[int, ...]]  # This maps tensor names to their shapes.
# With these RoPE types, the frequencies depend on the longest sequence in a call, once that passes a threshold.
LENGTH_DEPENDENT_ROPE = ("longrope", "dynamic")
# Each stacked parameter holds these matrices of every expert, in this order.
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@dataclass(frozen=True)
class ModelInfo:
    """The shapes, parameter counts and limits of a model, derived from its config without loading weights."""

    config: PreTrainedConfig

    @cached_property
    def skeleton(self) -> Decoder:
        """The model on the meta device."""
        return Decoder(self.config, torch.float32)

    @cached_property
    def parameters(self) -> Sizes:
        """The shape of every parameter. A tied head appears once, under the embedding's name."""
        return _parameter_shapes(self.skeleton)

    @cached_property
    def layers(self) -> list[Sizes]:
        """The shapes of each layer's parameters, with names relative to the layer."""
        return [_parameter_shapes(layer) for layer in self.skeleton.layers]

    @property
    def ropes(self) -> list[dict[str, Any]]:
        """The RoPE settings, as one dict for the whole model or one for each layer type."""
        settings = getattr(self.config, "rope_parameters", None) or {}
        return [rope for rope in settings.values() if isinstance(rope, dict)] or [settings]

    @property
    def positions(self) -> int:
        """The maximum sequence length. YaRN and linear scaling extend the length that the model was trained at."""
        stated = self.config.max_position_embeddings
        longest = stated
        for rope in self.ropes:
            original = rope.get("original_max_position_embeddings", stated)
            if rope.get("rope_type") == "longrope":
                return original
            if rope.get("rope_type") in ("yarn", "linear"):
                longest = max(longest, int((rope.get("factor") or 1) * original))
        return longest

    @property
    def logit_settings(self) -> dict[str, Any]:
        """The scale and soft cap that the model applies to its logits, as keyword arguments for the fused kernels."""
        scale = (getattr(self.config, "logit_scale", 1) or 1) / (getattr(self.config, "logits_scaling", 1) or 1)
        return {"logit_scale": scale, "softcap": getattr(self.config, "final_logit_softcapping", None) or None}

    @property
    def architecture(self) -> str:
        """The name of the transformers class, by which vLLM identifies the model."""
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].__name__

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def kv_heads(self) -> int:
        if getattr(self.config, "multi_query", False):
            return 1
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    @cached_property
    def recurrent_layers(self) -> list[int]:
        return [block.layer_idx for block in recurrent_blocks(self.skeleton)]

    @cached_property
    def attention_layers(self) -> list[int]:
        return [index for index in range(self.config.num_hidden_layers) if index not in self.recurrent_layers]

    @property
    def cache_values(self) -> int:
        """The number of KV cache elements per token."""
        return 2 * len(self.attention_layers) * self.kv_heads * self.head_dim

    @cached_property
    def state_values(self) -> int:
        """The number of fp32 state elements per sequence, over all recurrent layers."""
        return sum(map(count_state_values, recurrent_blocks(self.skeleton)))

    @cached_property
    def layer_weights(self) -> int:
        """The number of parameters in all decoder layers together."""
        return sum(math.prod(size) for layer in self.layers for size in layer.values())

    @cached_property
    def _expert_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the expert parameters, which transformers stacks as [experts, outputs, inputs]."""
        return [size for name, size in self.parameters.items() if ".experts." in name and len(size) == 3]

    @cached_property
    def expert_weights(self) -> int:
        return sum(map(math.prod, self._expert_shapes))

    @cached_property
    def routed_share(self) -> float:
        """The fraction of the experts that one token is routed to, or 1 for a dense model."""
        return getattr(self.config, "num_experts_per_tok", 1) / self._expert_shapes[0][0] if self._expert_shapes else 1

    @cached_property
    def active_weights(self) -> int:
        """The number of parameters in the decoder layers that one token is multiplied by."""
        return self.layer_weights - round((1 - self.routed_share) * self.expert_weights)

    @cached_property
    def mlp_width(self) -> int:
        """The MLP's intermediate size for one token, summed over the experts that it is routed to."""
        if self._expert_shapes:
            experts, _, width = self._expert_shapes[-1]
            return round(self.routed_share * experts * width)
        return getattr(self.config, "intermediate_size", None) or 4 * self.config.hidden_size

    @cached_property
    def head_weights(self) -> int:
        return (1 if is_classifier(self.config) else self.config.vocab_size) * self.config.hidden_size

    @cached_property
    def pair_cost(self) -> float:
        """The FLOPs of one query-key pair, divided by the FLOPs of one token's matmuls."""
        return 2 * len(self.attention_layers) * self.config.num_attention_heads * self.head_dim / self.active_weights


def _parameter_shapes(module: torch.nn.Module) -> Sizes:
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


@dataclass(frozen=True)
class StoredNames:
    """A mapping from parameter names in memory to tensor names in a model's files.

    A multimodal wrapper stores its text model under a prefix. Experts are stacked in memory, but not in files.
    """

    parts: Mapping[str, tuple[str, ...]]  # Only the parameters that are not stored under their own name are listed.

    @staticmethod
    def of(info: ModelInfo, stored: Container[str]) -> "StoredNames":
        """Match each of the model's parameters to its names among the `stored` tensors."""
        shapes = {f"{info.skeleton.head_name}.weight": (0,)} | info.parameters  # A tied head may be stored too.
        parts = {}
        for name, shape in shapes.items():
            stored_names = next((names for names in _candidate_names(name, shape[0]) if names[0] in stored), (name,))
            if stored_names != (name,):
                parts[name] = stored_names
        return StoredNames(parts)

    def names(self, name: str) -> tuple[str, ...]:
        """Return the names of the stored tensors that make up a parameter."""
        return self.parts.get(name, (name,))

    def stored_sizes(self, name: str, size: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Return the name and shape of each stored tensor that makes up a parameter of this shape."""
        names = self.names(name)
        return dict.fromkeys(names, (size[0] * size[1] // len(names), size[2]) if len(names) > 1 else size)

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights under their stored names, with stacked experts split into views."""
        for name, tensor in weights:
            names = self.names(name)
            yield from zip(names, tensor.flatten(0, 1).chunk(len(names)) if len(names) > 1 else [tensor], strict=True)


def name_in_wrapper(name: str) -> str:
    """Return the name that transformers gives a text model's parameter in memory, inside a multimodal model."""
    return name.replace("model.", "model.language_model.", 1)


def _candidate_names(name: str, rows: int) -> Iterator[tuple[str, ...]]:
    """Yield each tuple of names under which a parameter may be stored. `rows` is the size of its first dimension."""
    for full_name in (name, name_in_wrapper(name), f"language_model.{name}", name.partition(".")[2]):
        yield (full_name,)
        module, _, matrix = full_name.rpartition(".")
        if module.endswith(".experts") and matrix in _STACKED:
            yield tuple(f"{module}.{expert}.{part}.weight" for expert in range(rows) for part in _STACKED[matrix])
    if name == "lm_head.weight":
        yield ("embed_out.weight",)  # GPT-NeoX stores its head under this name.
