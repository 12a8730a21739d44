"""What follows from a model's config alone: its sizes, and how its files name its tensors."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from tango_fast.model.decoder import Decoder, is_classifier
from tango_fast.model.recurrent import recurrent_blocks, state_values

Sizes = dict[str, tuple[int, ...]]  # of tensors, by name
# With these, transformers picks the frequencies by a call's longest sequence, once that is over a length.
LENGTH_DEPENDENT_ROPE = ("longrope", "dynamic")
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # an expert's matrices, in order


@dataclass(frozen=True)
class ModelInfo:
    config: PreTrainedConfig

    @cached_property
    def skeleton(self) -> Decoder:
        return Decoder(self.config, torch.float32)

    @cached_property
    def parameters(self) -> Sizes:
        """A tied head appears once, under the embedding's name."""
        return _sizes(self.skeleton)

    @cached_property
    def layers(self) -> list[Sizes]:
        """Each one's parameters, named from within it."""
        return [_sizes(layer) for layer in self.skeleton.layers]

    @property
    def ropes(self) -> list[dict[str, Any]]:
        """RoPE's settings: one table, or one for each kind of layer."""
        settings = getattr(self.config, "rope_parameters", None) or {}
        return [each for each in settings.values() if isinstance(each, dict)] or [settings]

    @property
    def positions(self) -> int:
        """The longest sequence. YaRN and linear scaling stretch the length that the model was trained at."""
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
        """What the model does to its logits after the head, as the fused kernels take it."""
        scale = (getattr(self.config, "logit_scale", 1) or 1) / (getattr(self.config, "logits_scaling", 1) or 1)
        return {"logit_scale": scale, "softcap": getattr(self.config, "final_logit_softcapping", None) or None}

    @property
    def architecture(self) -> str:
        """transformers' class, by which vLLM knows the model."""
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
        """Keys and values held for each token."""
        return 2 * len(self.attention_layers) * self.kv_heads * self.head_dim

    @cached_property
    def state_values(self) -> int:
        """Held in fp32 for each sequence, by all the recurrent layers."""
        return sum(map(state_values, recurrent_blocks(self.skeleton)))

    @cached_property
    def layer_weights(self) -> int:
        """In all the layers together."""
        return sum(math.prod(size) for layer in self.layers for size in layer.values())

    @cached_property
    def _experts(self) -> list[tuple[int, ...]]:
        """transformers stacks a layer's experts: [experts, outputs, inputs]."""
        return [size for name, size in self.parameters.items() if ".experts." in name and len(size) == 3]

    @cached_property
    def expert_weights(self) -> int:
        return sum(map(math.prod, self._experts))

    @cached_property
    def routed_share(self) -> float:
        """Of the experts, for one token."""
        return getattr(self.config, "num_experts_per_tok", 1) / self._experts[0][0] if self._experts else 1

    @cached_property
    def active_weights(self) -> int:
        """Those in the layers that one token is multiplied by."""
        return self.layer_weights - round((1 - self.routed_share) * self.expert_weights)

    @cached_property
    def mlp_width(self) -> int:
        """For one token, over its experts."""
        if self._experts:
            experts, _, width = self._experts[-1]
            return round(self.routed_share * experts * width)
        return getattr(self.config, "intermediate_size", None) or 4 * self.config.hidden_size

    @property
    def head_weights(self) -> int:
        return (1 if is_classifier(self.config) else self.config.vocab_size) * self.config.hidden_size

    @cached_property
    def pair_cost(self) -> float:
        """The FLOPs of one query-key pair over those of one token's matmuls."""
        return 2 * len(self.attention_layers) * self.config.num_attention_heads * self.head_dim / self.active_weights


def _sizes(module: torch.nn.Module) -> Sizes:
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


@dataclass(frozen=True)
class StoredNames:
    """A multimodal wrapper stores its text model under a prefix. Experts are stacked in memory, but not in files."""

    parts: Mapping[str, tuple[str, ...]]  # the stored names, of each tensor that is not stored under its own

    @staticmethod
    def of(shape: ModelInfo, stored: Container[str]) -> "StoredNames":
        sizes = {f"{shape.skeleton.head_name}.weight": (0,)} | shape.parameters  # a tied head may be stored too
        parts = {}
        for name, size in sizes.items():
            found = next((each for each in _spellings(name, size[0]) if each[0] in stored), (name,))
            if found != (name,):
                parts[name] = found
        return StoredNames(parts)

    def names(self, name: str) -> tuple[str, ...]:
        return self.parts.get(name, (name,))

    def stored_sizes(self, name: str, size: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        names = self.names(name)
        return dict.fromkeys(names, (size[0] * size[1] // len(names), size[2]) if len(names) > 1 else size)

    def as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The parts are views."""
        for name, tensor in weights:
            names = self.names(name)
            yield from zip(names, tensor.flatten(0, 1).chunk(len(names)) if len(names) > 1 else [tensor], strict=True)


def in_wrapper(name: str) -> str:
    """As transformers names it in memory, inside a multimodal model."""
    return name.replace("model.", "model.language_model.", 1)


def _spellings(name: str, rows: int) -> Iterator[tuple[str, ...]]:
    for whole in (name, in_wrapper(name), f"language_model.{name}", name.partition(".")[2]):
        yield (whole,)
        module, _, matrix = whole.rpartition(".")
        if module.endswith(".experts") and matrix in _STACKED:
            yield tuple(f"{module}.{expert}.{part}.weight" for expert in range(rows) for part in _STACKED[matrix])
    if name == "lm_head.weight":
        yield ("embed_out.weight",)  # GPT-NeoX's files
