"""transformers' decoder, run on one flat row of tokens with the caller's own attention."""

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
from tango_fast.model.recurrent import Recurrence, take_over_recurrent_blocks

T = TypeVar("T")
SCORE_HEAD = "score.weight"
_QWEN_PRM = "Qwen2ForProcessRewardModel"  # a token classifier with a hidden layer in its head
LIGER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # whose norms and attention block model/liger.py replaces
_ALIGNMENT = 8  # columns, for a fast matmul

# (layer, queries [T, heads, d], keys and values [T, kv_heads, d], scale, window) -> [T, heads, d]
# With a window, a token sees only that many, itself included.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]
_running: ContextVar[Attend | None] = ContextVar("attend", default=None)  # some layers do not pass their arguments on


class Unsupported(Exception):
    """Says what a model does that the packed path cannot."""


def _attention(
    block: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    attend = _running.get()
    obstacles = {
        "its layers do not pass our attention on": attend is None,
        "it makes an attention mask of its own": mask is not None,
        "its attention has sinks, whose gradient torch's varlen kernel drops": others.get("s_aux") is not None,
        "it caps its attention scores, which the packed attention does not": others.get("softcap"),
        "its attention is not causal, so a prefix cannot be shared": not getattr(block, "is_causal", True),
        "its keys and values differ in size, which the packed attention does not allow": k.shape != v.shape,
    }
    for obstacle, found in obstacles.items():
        if found:
            raise Unsupported(obstacle)
    assert attend
    q, k, v = (heads.squeeze(0).transpose(0, 1) for heads in (q, k, v))
    return attend(block.layer_idx, q, k, v, scaling or q.shape[-1] ** -0.5, sliding_window)[None], None


def _run_layer(layer: Any, *arguments: Any, **named: Any) -> Any:
    before = _running.set(named.get("attend"))
    try:
        return type(layer).forward(layer, *arguments, **named)
    finally:
        _running.reset(before)


def _is_built(config: PreTrainedConfig, *endings: str) -> bool:
    return any(name.endswith(endings) for name in config.architectures or ())


def classifies_tokens(config: PreTrainedConfig) -> bool:
    return _is_built(config, "ForTokenClassification", _QWEN_PRM)


def is_classifier(config: PreTrainedConfig) -> bool:
    return _is_built(config, "ForSequenceClassification") or classifies_tokens(config)


def as_classifier(config: PreTrainedConfig) -> PreTrainedConfig:
    """The same decoder with one scalar head."""
    config = copy.deepcopy(config)
    known = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if known is None:
        raise InputError(f"transformers has no classifier for {config.model_type}: use another family as the ORM")
    config.architectures = [known.__name__]
    config.num_labels = 1
    return config


class Decoder(nn.Module):
    """Starts on the meta device, with transformers' parameter names. Dropout is always off."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, *, liger: bool = False) -> None:
        super().__init__()
        # transformers builds no mask for an implementation that has no mask function registered.
        AttentionInterface.register("tango", _attention)
        auto = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
        auto = AutoModelForTokenClassification if classifies_tokens(config) else auto
        self._deep_head = _is_built(config, _QWEN_PRM)
        with torch.device("meta"):
            whole = auto.from_config(copy.deepcopy(config), attn_implementation="tango", dtype=dtype)
            if self._deep_head:
                width = config.hidden_size
                whole.score = nn.Sequential(nn.Linear(width, width, dtype=dtype), nn.ReLU(), whole.score)
        for name, child in whole.named_children():
            self.add_module(name, child)
        names = {module: name for name, module in whole.named_modules()}
        self._body_name = names[whole.base_model]
        self.head_name = [*names.values()][-1] if is_classifier(config) else names[whole.get_output_embeddings()]
        self.embedding_name = names[whole.get_input_embeddings()]
        self.layers_name = names[_layers_of(whole)]
        self._tied = self.head.weight is whole.get_input_embeddings().weight
        self._constants = _constants_of(whole)
        self.eval()
        self.recompute(0)
        self._recurrent = take_over_recurrent_blocks(self)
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
        """Keep no activations for the first `count` layers (-1: all), whose backward pass comes last."""
        for index, layer in enumerate(self.layers):
            layer.forward = partial(_run_layer, layer)
            if index < count or count < 0:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)

    def materialise(self, device: torch.device, stored_on: torch.device | None = None) -> None:
        """Give the parameters uninitialised storage, by default on the device that computes."""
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
        """`head(hidden [T, H], weight [V, H])` runs in here, where FSDP2 has gathered the weight."""
        mixers: dict[str, Any] = {"attend": attend}
        if self._recurrent:
            mixers["recurrence"] = recurrence
        output = self.body(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **mixers)
        hidden = output.last_hidden_state.squeeze(0)
        if self._deep_head:
            hidden = self.get_submodule("score.0")(hidden).relu()
        weight = self.head.weight
        if self.head.bias is not None:  # it becomes one more column of the weight
            hidden = pad(hidden, (0, _ALIGNMENT), value=1)
            weight = torch.cat([weight, pad(self.head.bias[:, None], (0, _ALIGNMENT - 1))], dim=1)
        return head(hidden, weight)


def _layers_of(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.num_hidden_layers
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise Unsupported(f"it has no list of its {count} layers, by which it could be sharded")


def _constants_of(model: PreTrainedModel) -> dict[tuple[nn.Module, str], Tensor]:
    """The buffers, such as RoPE's frequencies. No checkpoint holds them, so transformers computes them again."""
    stored = model.state_dict().keys() & dict(model.named_buffers()).keys()
    if stored:
        raise Unsupported(f"it stores {min(stored)}, which is no weight, and which loading, sync and export would miss")
    constants: dict[tuple[nn.Module, str], Tensor] = {}
    for module in model.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        if buffers:
            model._init_weights(module)
        constants |= {(module, name): getattr(module, name) for name in buffers}
    return constants
