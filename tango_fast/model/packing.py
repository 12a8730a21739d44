"""Sequence packing, which lays groups end to end and stores every shared prefix once.

    [ template | rest of prompt 1 | rest of prompt 2 | … | response 1a | response 1b | response 2a | … ]

A segment attends to its ancestors and, causally, to itself. A response's segment is its prompt's last
token followed by all its own tokens but the last, so its hidden states predict exactly the response,
and the head reads one contiguous slice at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tango_fast.records import Completion, Group, Response, Tokens


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of consecutive tokens in a packed batch: the template, the rest of a prompt, or a response."""

    rows: range
    context: tuple[range, ...]  # It attends to these rows, which are its ancestors' followed by its own.


@dataclass(frozen=True, eq=False)
class PackedBatch:
    """A micro-batch as one row of T tokens, of which the last N predict the responses."""

    tokens: Tokens  # [T]
    positions: Tokens  # [T]
    segments: tuple[Segment, ...]
    responses: tuple[Response, ...]
    targets: Tokens  # [N]

    def per_token(self, values: Sequence[float]) -> np.ndarray:
        """Expand one value per response into one value per response token, with shape [N]."""
        return np.repeat(np.asarray(values, np.float32), [len(response) for response in self.responses])


def common_prefix_length(a: Tokens, b: Tokens) -> int:
    """Return the length of the longest common prefix of two token sequences."""
    n = min(len(a), len(b))
    differs = np.flatnonzero(a[:n] != b[:n])
    return int(differs[0]) if len(differs) else n


def shared_prefix_length(groups: Sequence[Group]) -> int:
    """Return how many leading tokens all the prompts share. This compares token ids, so any template works."""
    shortest = min(len(group.prompt[:-1]) for group in groups)  # A prompt's last token belongs to its responses.
    starts = np.stack([group.prompt[:shortest] for group in groups])
    differs = np.flatnonzero((starts != starts[0]).any(0))
    return int(differs[0]) if len(differs) else shortest


def pack(groups: Sequence[Group]) -> PackedBatch:
    """Pack the groups into one row of tokens, in the layout that the module's docstring shows."""
    tokens: list[Tokens] = []
    positions: list[np.ndarray] = []
    segments: list[Segment] = []

    def add_segment(ids: Tokens, ancestors: tuple[range, ...]) -> tuple[range, ...]:
        """Append a segment unless `ids` is empty, and return the rows that its children attend to."""
        if not len(ids):
            return ancestors
        start = segments[-1].rows.stop if segments else 0
        depth = sum(map(len, ancestors))
        rows = range(start, start + len(ids))
        tokens.append(ids)
        positions.append(np.arange(depth, depth + len(ids), dtype=np.int32))
        segments.append(Segment(rows, (*ancestors, rows)))
        return segments[-1].context

    shared = shared_prefix_length(groups)
    template = add_segment(groups[0].prompt[:shared], ())
    prompts = [add_segment(group.prompt[shared:-1], template) for group in groups]
    for group, prompt in zip(groups, prompts, strict=True):
        for response in group.responses:
            add_segment(np.concatenate([group.prompt[-1:], response.completion.tokens[:-1]]), prompt)
    responses = tuple(response for group in groups for response in group.responses)
    targets = np.concatenate([response.completion.tokens for response in responses])
    return PackedBatch(np.concatenate(tokens), np.concatenate(positions), tuple(segments), responses, targets)


def filler_batch() -> PackedBatch:
    """Return a batch of one token, for a rank that has no work in a round but must join its collectives."""
    token = np.zeros(1, np.int32)
    return pack([Group(0, token, (Response(Completion(token, np.zeros(1, np.float32))),))])
