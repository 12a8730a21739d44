"""A transformers decoder that runs on one flat row of tokens, with an attention function that the caller supplies."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from tango_fast.errors import InputError
from tango_fast.model.recurrent import Recurrence, patch_recurrent_blocks

T = TypeVar("T")
SCORE_HEAD = "score.weight"
_QWEN_PRM = "Qwen2ForProcessRewardModel"  # This is a token classifier with a hidden layer in its head.
# model/liger.py can replace the norms and the attention block of these families.
LIGER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ALIGNMENT = 8  # A matmul is fast when its number of columns is a multiple of this.

# An attention function maps (layer, queries [T, heads, d], keys and values [T, kv_heads, d], scale, window) to
# [T, heads, d]. With a window, a token sees only that many tokens, itself included.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]
# Some layers do not forward their keyword arguments, so the attention function travels in a context variable.
_current_attend: ContextVar[Attend | None] = ContextVar("attend", default=None)


class Unsupported(Exception):
    """The model does something that packed sequences cannot support. The message says what, as a clause."""


def _attention(
    block: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Adapt transformers' attention interface to the current `Attend` function, or raise `Unsupported`."""
    attend = _current_attend.get()
    obstacles = {
        "its layers do not use a custom attention function": attend is None,
        "it makes an attention mask of its own": mask is not None,
        "its attention has sinks, whose gradient torch's varlen kernel drops": kwargs.get("s_aux") is not None,
        "it caps its attention scores, which the packed attention does not": kwargs.get("softcap"),
        "its attention is not causal, so a prefix cannot be shared": not getattr(block, "is_causal", True),
        "its keys and values differ in size, which the packed attention does not allow": k.shape != v.shape,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise Unsupported(obstacle)
    assert attend
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    return attend(block.layer_idx, q, k, v, scaling or q.shape[-1] ** -0.5, sliding_window)[None], None


def _run_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a decoder layer, with its `attend` argument made available to `_attention`."""
    token = _current_attend.set(kwargs.get("attend"))
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        _current_attend.reset(token)


def _has_architecture(config: PreTrainedConfig, *suffixes: str) -> bool:
    return any(name.endswith(suffixes) for name in config.architectures or ())


def classifies_tokens(config: PreTrainedConfig) -> bool:
    return _has_architecture(config, "ForTokenClassification", _QWEN_PRM)


def is_classifier(config: PreTrainedConfig) -> bool:
    return _has_architecture(config, "ForSequenceClassification") or classifies_tokens(config)


def as_classifier(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of the config for the same decoder with one scalar head."""
    config = copy.deepcopy(config)
    model_class = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if model_class is None:
        raise InputError(f"transformers has no classifier for {config.model_type}: use another family as the ORM")
    config.architectures = [model_class.__name__]
    config.num_labels = 1
    return config


class Decoder(nn.Module):
    """A causal language model or classifier from transformers, adapted to packed sequences.

    It starts on the meta device, and keeps transformers' parameter names. Dropout is always off.
    """

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, *, liger: bool = False) -> None:
        super().__init__()
        # transformers builds no mask for an implementation that has no mask function registered.
        AttentionInterface.register("tango", _attention)
        auto_class = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
        auto_class = AutoModelForTokenClassification if classifies_tokens(config) else auto_class
        self._has_mlp_head = _has_architecture(config, _QWEN_PRM)
        with torch.device("meta"):
            model = auto_class.from_config(copy.deepcopy(config), attn_implementation="tango", dtype=dtype)
            if self._has_mlp_head:
                width = config.hidden_size
                model.score = nn.Sequential(nn.Linear(width, width, dtype=dtype), nn.ReLU(), model.score)
        for name, child in model.named_children():
            self.add_module(name, child)
        names = {module: name for name, module in model.named_modules()}
        self._body_name = names[model.base_model]
        self.head_name = [*names.values()][-1] if is_classifier(config) else names[model.get_output_embeddings()]
        self.embedding_name = names[model.get_input_embeddings()]
        self.layers_name = names[_find_layers(model)]
        self._tied = self.head.weight is model.get_input_embeddings().weight
        self._constants = _compute_buffers(model)
        self.eval()
        self.recompute(0)
        self._recurrent = patch_recurrent_blocks(self)
        if sum(isinstance(module, nn.Conv1d) for module in self.modules()) > len(self._recurrent):
            raise Unsupported("a recurrent state or a convolution would run on from one packed sequence into the next")
        if liger and config.model_type in LIGER_FAMILIES:
            from tango_fast.model.liger import use_liger

            use_liger(self.body)

    @property
    def body(self) -> Any:
        return self.get_submodule(self._body_name)

    @property
    def head(self) -> Any:
        return self.get_submodule(self.head_name)

    @property
    def layers(self) -> Any:
        return self.get_submodule(self.layers_name)

    def recompute(self, count: int) -> None:
        """Turn on activation checkpointing for the first `count` layers, or for all of them if `count` is -1.

        The first layers are chosen because their backward pass comes last.
        """
        for index, layer in enumerate(self.layers):
            layer.forward = partial(_run_layer, layer)
            if index < count or count < 0:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def materialise(self, device: torch.device, stored_on: torch.device | None = None) -> None:
        """Give the parameters uninitialised storage on `stored_on`, or by default on `device`, where buffers go."""
        self.to_empty(device=stored_on or device)
        for (module, name), constant in self._constants.items():
            setattr(module, name, constant.to(device, copy=True))
        if self._tied:
            self.head.weight = self.get_submodule(self.embedding_name).weight

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        attend: Attend,
        head: Callable[[Tensor, Tensor], T],
        recurrence: Recurrence | None = None,
    ) -> T:
        """Run the decoder on `tokens` [T], and return `head(hidden [T, H], weight [V, H])`.

        The head is called inside this method, because only here has FSDP2 gathered its weight.
        """
        mixers: dict[str, Any] = {"attend": attend}
        if self._recurrent:
            mixers["recurrence"] = recurrence
        output = self.body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **mixers)
        hidden = output.last_hidden_state.squeeze(0)
        if self._has_mlp_head:
            hidden = self.get_submodule("score.0")(hidden).relu()
        weight = self.head.weight
        if self.head.bias is not None:  # The bias becomes one more column of the weight.
            hidden = pad(hidden, (0, _ALIGNMENT), value=1)
            weight = torch.cat([weight, pad(self.head.bias[:, None], (0, _ALIGNMENT - 1))], dim=1)
        return head(hidden, weight)


def _find_layers(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.num_hidden_layers
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise Unsupported(f"it has no list of its {count} layers, by which it could be sharded")


def _compute_buffers(model: PreTrainedModel) -> dict[tuple[nn.Module, str], Tensor]:
    """Return the model's buffers, such as RoPE's frequencies, on the CPU and keyed by (module, name).

    No checkpoint holds them, so transformers computes them again.
    """
    stored = model.state_dict().keys() & dict(model.named_buffers()).keys()
    if stored:
        raise Unsupported(f"it stores {min(stored)}, a buffer that loading, weight sync and export would miss")
    constants: dict[tuple[nn.Module, str], Tensor] = {}
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        if buffers:
            model._init_weights(module)
        constants |= {(module, name): getattr(module, name) for name in buffers}
    return constants
