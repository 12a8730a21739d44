"""Divides a call's tokens into chunks for the matmuls, and into spans of whole sequences for the loss."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tango_kernels._inputs import IGNORED, HeadInputs, HeadOptions
from tango_kernels._logits import Rows
from tango_kernels._tuning import tuning

# By default a chunk on a CPU holds this many logits, or this many tokens if that is more.
CPU_CHUNK_LOGITS = 1 << 23
CPU_CHUNK_ROWS = 512


class Span(NamedTuple):
    """Consecutive whole sequences. They take one chunk, unless the span is one sequence that is longer than a chunk."""

    rows: slice
    chunks: list[Rows]


def split_into_spans(
    inputs: HeadInputs, options: HeadOptions, starts: Sequence[int] | None = None
) -> tuple[list[Span], int]:
    """Return spans that cover all the tokens, and the number of tokens in their largest chunk.

    `starts` is the running sum of the sequences' lengths, from 0. Without it a span may end after any token. With
    `skip_ignored` no chunk holds an ignored token, for which the host waits for the device once. It cannot wait while a
    CUDA graph is being captured, so the graph computes every token.
    """
    tokens = inputs.tokens
    default_size = tuning().rows if tokens.is_cuda else max(CPU_CHUNK_ROWS, CPU_CHUNK_LOGITS // len(inputs.weight))
    size = options.chunk_rows or default_size
    starts = range(len(tokens) + 1) if starts is None else starts
    kept: Sequence[int] = range(len(tokens))
    positions = None
    if options.skip_ignored and not (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
        is_ignored = tokens == IGNORED
        kept = (~is_ignored.cpu()).nonzero()[:, 0].tolist()
        positions = is_ignored.argsort(stable=True) if len(kept) < len(tokens) else None
    spans = []
    largest = 0
    first = 0
    while first < len(starts) - 1:
        begin = bisect_left(kept, starts[first])
        limit = kept[begin + size] if begin + size < len(kept) else len(tokens)  # This token would not fit the chunk.
        last = max(first + 1, bisect_right(starts, limit) - 1)
        end = bisect_left(kept, starts[last])
        # The short chunk comes first, because only the last one escapes a second pass.
        parts = [slice(max(begin, stop - size), stop) for stop in reversed(range(end, begin, -size))]
        chunks = [part if positions is None else positions[part] for part in parts]
        if starts[first] < starts[last]:
            spans.append(Span(slice(starts[first], starts[last]), chunks))
        largest = max(largest, min(size, end - begin))
        first = last
    return spans, largest
