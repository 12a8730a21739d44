"""Gated DeltaNet layers, as in Qwen3.5: a short causal convolution, then a recurrent state.

Neither part takes a mask or positions, so on a packed row they would leak from one sequence into the next. Here each
segment starts from its ancestors' last inputs and its parent's final state, and gradients flow through both.
"""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, softplus
from transformers.activations import ACT2FN

from tango_fast.model.packing import Segment
from tango_fast.runtime.devices import upload

_CHUNK = 64  # The delta rule processes this many tokens at once.
# The delta rule takes queries, keys and values [T, heads, d], followed by the log decay and β [T, heads].
DeltaRuleInputs = Sequence[Tensor]


class Recurrence(Protocol):
    """The two operations of a Gated DeltaNet block that depend on where each sequence starts."""

    def convolve(self, block: Any, x: Tensor) -> Tensor:
        """Apply the block's causal convolution to `x` [T, channels], and return the same shape."""

    def scan(self, block: Any, inputs: DeltaRuleInputs) -> Tensor:
        """Run the block's delta rule over the inputs, and return its outputs [T, heads, d]."""


def recurrent_blocks(model: nn.Module) -> list[Any]:
    """Return the model's Gated DeltaNet blocks, which are recognised by their attributes."""
    parts = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d", "A_log")
    return [module for module in model.modules() if all(hasattr(module, part) for part in parts)]


def patch_recurrent_blocks(model: nn.Module) -> list[Any]:
    """Make the model's Gated DeltaNet blocks take a `recurrence` argument, and return them."""
    blocks = recurrent_blocks(model)
    for block in blocks:
        block.forward = partial(_gated_delta_net, block)
    return blocks


def count_state_values(block: Any) -> int:
    """Return how many elements of state the block keeps for one sequence while sampling."""
    return math.prod(_conv_state_shape(block)) + math.prod(_delta_state_shape(block))


def uses_fla(device: torch.device) -> bool:
    """Return whether the delta rule runs in flash-linear-attention's kernels on this device."""
    return device.type == "cuda" and find_spec("fla") is not None


def _conv_state_shape(block: Any) -> tuple[int, int]:
    return block.conv_kernel_size - 1, block.conv_dim


def _delta_state_shape(block: Any) -> tuple[int, int, int]:
    return block.num_v_heads, block.head_k_dim, block.head_v_dim


def _gated_delta_net(block: Any, hidden_states: Tensor, *, recurrence: Recurrence, **_: object) -> Tensor:
    """Run a Gated DeltaNet block, leaving its convolution and its scan to `recurrence`."""
    x = hidden_states.squeeze(0)
    mixed = ACT2FN[block.activation](recurrence.convolve(block, block.in_proj_qkv(x)))
    q, k, v = mixed.split([block.key_dim, block.key_dim, block.value_dim], dim=1)
    repeats = block.num_v_heads // block.num_k_heads
    q, k = (part.unflatten(1, (block.num_k_heads, -1)).repeat_interleave(repeats, dim=1) for part in (q, k))
    v = v.unflatten(1, (block.num_v_heads, -1))
    log_decay = -block.A_log.float().exp() * softplus(block.in_proj_a(x).float() + block.dt_bias)
    out = recurrence.scan(block, (q, k, v, log_decay, block.in_proj_b(x).sigmoid()))
    gate = block.in_proj_z(x).view(-1, block.head_v_dim)
    return block.out_proj(block.norm(out.flatten(0, 1), gate).view(1, len(x), -1))


def _convolution(block: Any, x: Tensor) -> Tensor:
    """Convolve `x` [batch, tokens, channels]. The first `kernel size - 1` tokens are context, and get no output."""
    return conv1d(x.mT, block.conv1d.weight, block.conv1d.bias, groups=block.conv_dim).mT


def _delta_rule(inputs: DeltaRuleInputs, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the delta rule from `state` on inputs [batch, tokens, …], and return the outputs and the final state."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as rule

    q, k, v, log_decay, beta = inputs
    if not uses_fla(q.device):  # Only transformers' wrapper calls flash-linear-attention.
        rule = partial(inspect.unwrap(rule), chunk_size=min(_CHUNK, q.shape[1]))
    return rule(
        q, k, v, g=log_decay, beta=beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


class TreeRecurrence:
    """The `Recurrence` for a packed batch, in which a parent segment comes before its children."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._device = device
        self._layouts: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, block: Any, x: Tensor) -> Tensor:
        context = block.conv_kernel_size - 1
        if context not in self._layouts:
            self._layouts[context] = self._layout(context)
        sources, outputs = self._layouts[context]
        spaced = pad(x, (0, 0, 0, 1)).index_select(0, sources)
        return _convolution(block, spaced[None]).squeeze(0).index_select(0, outputs)

    def _layout(self, context: int) -> tuple[Tensor, Tensor]:
        """Return the gather indices that let one convolution serve all segments.

        The first index builds a longer sequence, in which each segment follows its own `context` preceding tokens. The
        second picks the segments' rows out of the convolution's output.
        """
        zero_row = self._segments[-1].rows.stop  # `convolve` appends this row of zeros.
        sources: list[int] = []
        outputs: list[int] = []
        for segment in self._segments:
            preceding = [zero_row] * context + [row for rows in segment.context[:-1] for row in rows[-context:]]
            outputs += range(len(sources), len(sources) + len(segment.rows))
            sources += [*preceding[-context:], *segment.rows]
        return upload(np.array(sources), self._device), upload(np.array(outputs), self._device)

    def scan(self, block: Any, inputs: DeltaRuleInputs) -> Tensor:
        lengths = [len(segment.rows) for segment in self._segments]
        pieces = zip(*(tensor[None].split(lengths, dim=1) for tensor in inputs), strict=True)
        states: dict[tuple[range, ...], Tensor] = {}
        outputs = []
        for segment, piece in zip(self._segments, pieces, strict=True):
            output, states[segment.context] = _delta_rule(piece, states.get(segment.context[:-1]))
            outputs.append(output)
        return torch.cat(outputs, dim=1).squeeze(0)


class CachedRecurrence:
    """The `Recurrence` for sampling, in which every sequence advances by the same number of tokens.

    `states` [sequences, values] holds the state of all the recurrent `layers`, and is updated in place.
    """

    def __init__(self, states: Tensor, layers: Sequence[int]) -> None:
        self._states = states
        self._layers = layers

    @cached_property
    def _by_layer(self) -> Mapping[int, Tensor]:
        return dict(zip(self._layers, self._states.chunk(len(self._layers), dim=1), strict=True))

    def convolve(self, block: Any, x: Tensor) -> Tensor:
        shape = _conv_state_shape(block)
        recent = self._by_layer[block.layer_idx][:, : math.prod(shape)].unflatten(1, shape)
        extended = torch.cat([recent.to(x.dtype), x.unflatten(0, (len(recent), -1))], dim=1)
        recent.copy_(extended[:, -shape[0] :])
        return _convolution(block, extended).flatten(0, 1)

    def scan(self, block: Any, inputs: DeltaRuleInputs) -> Tensor:
        shape = _delta_state_shape(block)
        state = self._by_layer[block.layer_idx][:, -math.prod(shape) :].unflatten(1, shape)
        output, final = _delta_rule([tensor.unflatten(0, (len(state), -1)) for tensor in inputs], state)
        state.copy_(final)
        return output.flatten(0, 1)
