"""Attention over a packed batch with shared prefixes.

Each segment's keys and values are gathered as its ancestors' followed by its own, and the causal mask
is aligned bottom-right. On a GPU that is one varlen call per layer. Attending to the parts separately and
merging by log-sum-exp would save the gather, but torch's varlen kernel drops that gradient.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from tango_fast.model.decoder import Attend
from tango_fast.model.packing import Segment
from tango_fast.runtime.devices import AttentionKind, Compute, upload

# Padding a bucket by this many query-key pairs costs about as much as one more SDPA call.
_CALL_COST = 4_000
# flash-attn 4 compiles another backward kernel when the longest sequence fits in one tile, as a filler batch's does.
# It needs only an upper bound on the lengths, so it is never given one below two tiles.
_FLASH_4_MIN_LENGTH = 256


def packed_attention(segments: Sequence[Segment], compute: Compute) -> Attend:
    """Return the attention function for a packed batch with these segments, using the kernel that `compute` names."""
    if compute.attention == "sdpa":
        return _BucketedSdpa(segments, compute)
    return Varlen(segments, compute.device, varlen_kernel(compute.attention))


def _row_indices(ranges: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(rows.start, rows.stop) for rows in ranges])


def _key_count(segment: Segment) -> int:
    return sum(map(len, segment.context))


class _Gather(torch.autograd.Function):
    """An `index_select` whose gradient is summed in fp32, because a template row receives one from every segment."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index = index
        ctx.shape = source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return total.index_add_(0, ctx.index, grad.to(total.dtype)).to(grad.dtype), None


def repeats_keys(kind: AttentionKind) -> bool:
    """Return whether the kernel needs keys and values repeated for every query head, as torch 2.11's does."""
    return kind == "varlen" and "enable_gqa" not in inspect.signature(varlen.varlen_attn).parameters


def _flash_attn_4(q: Tensor, k: Tensor, v: Tensor, *layout: Any, scale: float, window_size: tuple[int, int]) -> Tensor:
    """Call flash-attn 4 through the signature that `varlen_kernel` describes."""
    from flash_attn.cute import flash_attn_varlen_func

    q_starts, k_starts, *lengths = layout
    max_q, max_k = (max(length, _FLASH_4_MIN_LENGTH) for length in lengths)
    kwargs = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, "max_seqlen_q": max_q, "max_seqlen_k": max_k}
    output, _ = flash_attn_varlen_func(q, k, v, **kwargs, softmax_scale=scale, causal=True, window_size=window_size)
    return output


@cache
def varlen_kernel(kind: AttentionKind) -> Callable[..., Any]:
    """Return a causal variable-length attention kernel of this kind.

    Call it as `kernel(q, k, v, q_starts, k_starts, max_q, max_k, scale=…, window_size=(left, 0))`, where `left` is the
    number of earlier tokens that a query sees, or -1 for all.
    """
    if kind == "flash-attn-4":
        return _flash_attn_4
    if kind == "flash-attn-2":
        from flash_attn import flash_attn_varlen_func

        return lambda *args, scale, **window: flash_attn_varlen_func(*args, softmax_scale=scale, causal=True, **window)
    if not repeats_keys(kind):
        return partial(varlen.varlen_attn, enable_gqa=True)

    def with_repeated_heads(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        k, v = (heads.repeat_interleave(q.shape[1] // heads.shape[1], dim=1) for heads in (k, v))
        return varlen.varlen_attn(q, k, v, *args, **kwargs)

    return with_repeated_heads


class Varlen:
    """Packed attention for a GPU, which gathers each segment's context and makes one varlen call per layer."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, kernel: Callable[..., Any]) -> None:
        lengths = [len(segment.rows) for segment in segments], list(map(_key_count, segments))
        starts = (upload(np.cumsum([0, *side], dtype=np.int32), device) for side in lengths)
        self._layout = (*starts, *map(max, lengths))
        self._index = upload(_row_indices([rows for segment in segments for rows in segment.context]), device)
        self._kernel = kernel

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None) -> Tensor:
        k, v = (_Gather.apply(heads, self._index) for heads in (k, v))
        return self._kernel(q, k, v, *self._layout, scale=scale, window_size=(window - 1 if window else -1, 0))


class _BucketedSdpa:
    """Exact packed attention for any device, which pads segments of similar size into a few SDPA calls."""

    def __init__(self, segments: Sequence[Segment], compute: Compute) -> None:
        q_index = []
        k_index = []
        padded_rows = 0
        output_index = np.empty(segments[-1].rows.stop, np.int64)
        # A bucket is (segments, padded query rows, padded keys, the number of ancestor keys of each segment).
        self._buckets: list[tuple[int, int, int, np.ndarray]] = []
        self._compute = compute
        self._masks: dict[int | None, list[Tensor | None]] = {}
        for bucket in _group_by_size(segments):
            q_lengths = [len(segment.rows) for segment in bucket]
            k_lengths = list(map(_key_count, bucket))
            rows = max(q_lengths)
            keys = max(k_lengths)
            q_rows = np.zeros((len(bucket), rows), np.int64)
            k_rows = np.zeros((len(bucket), keys), np.int64)
            for i, segment in enumerate(bucket):
                q_rows[i, : q_lengths[i]] = segment.rows
                k_rows[i, : k_lengths[i]] = _row_indices(segment.context)
                output_index[segment.rows.start : segment.rows.stop] = padded_rows + np.arange(q_lengths[i])
                padded_rows += rows
            q_index.append(q_rows.ravel())
            k_index.append(k_rows.ravel())
            self._buckets.append((len(bucket), rows, keys, np.subtract(k_lengths, q_lengths)))
        self._q_index = upload(np.concatenate(q_index), compute.device)
        self._k_index = upload(np.concatenate(k_index), compute.device)
        self._output_index = upload(output_index, compute.device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None) -> Tensor:
        queries = q.index_select(0, self._q_index).split([n * rows for n, rows, _, _ in self._buckets])
        sizes = [n * keys for n, _, keys, _ in self._buckets]
        keys, values = (_Gather.apply(heads, self._k_index).split(sizes) for heads in (k, v))
        outputs = []
        if window not in self._masks:
            self._masks[window] = [self._mask(*bucket[1:], window) for bucket in self._buckets]
        for (count, *_), mask, *flat in zip(self._buckets, self._masks[window], queries, keys, values, strict=True):
            q, k, v = (heads.unflatten(0, (count, -1)).transpose(1, 2) for heads in flat)
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_index)

    def _mask(self, rows: int, keys: int, ancestors: np.ndarray, window: int | None) -> Tensor | None:
        """Return a bucket's additive mask [segments, 1, rows, keys], or None if the plain causal mask is right."""
        if not ancestors.any() and keys <= (window or keys):
            return None  # SDPA is faster without an explicit mask.
        device = self._compute.device
        column = torch.arange(keys, device=device)
        row = torch.arange(rows, device=device)
        position = upload(ancestors, device)[:, None, None, None] + row[:, None]
        position = position.clamp(max=keys - 1)  # A padding row must see a key too.
        masked = (column > position) | (column <= position - (window or keys))
        return torch.zeros_like(masked, dtype=self._compute.dtype).masked_fill_(masked, -torch.inf)


def _group_by_size(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Group the segments, longest first, so that a bucket's padding costs no more than another SDPA call would."""
    buckets: list[list[Segment]] = []
    keys = useful_pairs = 0  # Both describe the last bucket.
    for segment in sorted(segments, key=lambda segment: -len(segment.rows)):
        keys = max(keys, _key_count(segment))
        useful_pairs += len(segment.rows) * _key_count(segment)
        if buckets and (len(buckets[-1]) + 1) * len(buckets[-1][0].rows) * keys - useful_pairs <= _CALL_COST:
            buckets[-1].append(segment)
        else:
            buckets.append([segment])
            keys = _key_count(segment)
            useful_pairs = len(segment.rows) * _key_count(segment)
    return buckets
