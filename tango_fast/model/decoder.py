"""transformers' decoder, run on one flat row of tokens with the caller's own attention."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
)

from tango_fast.errors import InputError
from tango_fast.model.architectures import ARCHITECTURES

T = TypeVar("T")
SCORE_HEAD = "score.weight"

# (layer, queries [T, heads, d], keys and values [T, kv_heads, d], scale, window) -> [T, heads, d]
# With a window, a token sees only that many, itself included.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]


def window_of(block: Any) -> int | None:
    """Of an attention block. Mistral's has one in every layer; the others say of each layer."""
    return (
        block.config.sliding_window if block.config.model_type == "mistral" else getattr(block, "sliding_window", None)
    )


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, *, attend: Attend, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    return attend(module.layer_idx, q, k, v, scaling, window_of(module))[None], None


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def as_classifier(config: Any) -> Any:
    """The same decoder with one scalar head."""
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"transformers has no classifier for {config.model_type}: use another family as the ORM")
    config = copy.deepcopy(config)
    config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    config.num_labels = 1
    return config


class Decoder(nn.Module):
    """Starts on the meta device, with the checkpoint's parameter names. Dropout is always off."""

    def __init__(self, config: Any, dtype: torch.dtype, *, liger: bool = False) -> None:
        super().__init__()
        # transformers builds no mask for an implementation that has no mask function registered.
        AttentionInterface.register("tango", _attention)
        with torch.device("meta"):
            auto = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
            whole = auto.from_config(copy.deepcopy(config), attn_implementation="tango", dtype=dtype)
        self.model: Any = whole.model
        self.lm_head: Any = getattr(whole, "lm_head", None)
        self.score: Any = getattr(whole, "score", None)
        self.eval()
        if liger and ARCHITECTURES[config.model_type].liger:
            from tango_fast.model.liger import use_liger

            use_liger(self.model)

    def recompute(self, count: int) -> None:
        """Keep no activations for the first `count` layers (-1: all), whose backward pass comes last."""
        for index, layer in enumerate(self.model.layers):
            layer.forward = partial(type(layer).forward, layer)
            if index < count or count < 0:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def materialise(self, device: torch.device, stored_on: torch.device | None = None) -> None:
        """Give the parameters uninitialised storage, by default on the device that computes."""
        self.to_empty(device=stored_on or device)
        self.model.rotary_emb = type(self.model.rotary_emb)(self.model.config).to(device)
        if hasattr(embedding := self.model.embed_tokens, "embed_scale"):  # Gemma's, which no checkpoint holds
            embedding.embed_scale = torch.tensor(embedding.scalar_embed_scale, device=device)
        if self.model.config.tie_word_embeddings and self.lm_head:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend, head: Callable[[Tensor, Tensor], T]) -> T:
        """`head(hidden [T, H], weight [V, H])` runs in here, where FSDP2 has gathered the weight."""
        output = self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
        return head(output.last_hidden_state.squeeze(0), (self.lm_head or self.score).weight)


@dataclass(frozen=True)
class Shape:
    """What follows from a model's config alone."""

    config: Any

    @cached_property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """A tied head appears once, under the embedding's name."""
        return {name: tuple(p.shape) for name, p in Decoder(self.config, torch.float32).named_parameters()}

    @property
    def positions(self) -> int:
        """The longest sequence. YaRN and linear scaling stretch the length that the model was trained at."""
        rope, stated = self.config.rope_parameters or {}, self.config.max_position_embeddings
        rope = rope.get("full_attention", rope)  # where each kind of layer has its own
        if rope.get("rope_type") not in ("yarn", "linear"):
            return stated
        return max(stated, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated)))

    @property
    def architecture(self) -> str:
        """transformers' class, by which vLLM knows the model."""
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)].__name__

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def cache_values(self) -> int:
        """Keys and values held for each token."""
        return 2 * self.config.num_hidden_layers * self.config.num_key_value_heads * self.head_dim

    @cached_property
    def layer_weights(self) -> int:
        """In all the layers together."""
        return sum(math.prod(shape) for name, shape in self.parameters.items() if ".layers." in name)

    @property
    def head_weights(self) -> int:
        return (1 if is_classifier(self.config) else self.config.vocab_size) * self.config.hidden_size

    @cached_property
    def pair_cost(self) -> float:
        """The FLOPs of one query-key pair over those of one token's matmuls."""
        return 2 * self.config.num_hidden_layers * self.config.num_attention_heads * self.head_dim / self.layer_weights
