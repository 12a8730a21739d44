"""Lays groups end to end with every shared prefix stored once.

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
    rows: range
    context: tuple[range, ...]  # its ancestors' rows, then its own


@dataclass(frozen=True, eq=False)
class PackedBatch:
    tokens: Tokens  # [T]
    positions: Tokens  # [T]
    segments: tuple[Segment, ...]
    responses: tuple[Response, ...]
    targets: Tokens  # [N], predicted by the last N rows

    def per_token(self, values: Sequence[float]) -> np.ndarray:
        """[N] from one value a response."""
        return np.repeat(np.asarray(values, np.float32), [len(response) for response in self.responses])


def common_length(a: Tokens, b: Tokens) -> int:
    n = min(len(a), len(b))
    differs = np.flatnonzero(a[:n] != b[:n])
    return int(differs[0]) if len(differs) else n


def shared_length(groups: Sequence[Group]) -> int:
    """How many leading tokens all the prompts share. It is found from the ids, so any template works."""
    shortest = min(len(group.prompt[:-1]) for group in groups)  # a prompt's last token belongs to its responses
    starts = np.stack([group.prompt[:shortest] for group in groups])
    differs = np.flatnonzero((starts != starts[0]).any(0))
    return int(differs[0]) if len(differs) else shortest


def pack(groups: Sequence[Group]) -> PackedBatch:
    tokens: list[Tokens] = []
    positions: list[np.ndarray] = []
    segments: list[Segment] = []

    def add(ids: Tokens, ancestors: tuple[range, ...]) -> tuple[range, ...]:
        if not len(ids):
            return ancestors
        start = segments[-1].rows.stop if segments else 0
        depth = sum(map(len, ancestors))
        rows = range(start, start + len(ids))
        tokens.append(ids)
        positions.append(np.arange(depth, depth + len(ids), dtype=np.int32))
        segments.append(Segment(rows, (*ancestors, rows)))
        return segments[-1].context

    shared = shared_length(groups)
    template = add(groups[0].prompt[:shared], ())
    prompts = [add(group.prompt[shared:-1], template) for group in groups]
    for group, prompt in zip(groups, prompts, strict=True):
        for response in group.responses:
            add(np.concatenate([group.prompt[-1:], response.completion.tokens[:-1]]), prompt)
    responses = tuple(response for group in groups for response in group.responses)
    targets = np.concatenate([response.completion.tokens for response in responses])
    return PackedBatch(np.concatenate(tokens), np.concatenate(positions), tuple(segments), responses, targets)


def filler_batch() -> PackedBatch:
    """One token, for a rank that has nothing to do in a round but must join its collectives."""
    token = np.zeros(1, np.int32)
    return pack([Group(0, token, (Response(Completion(token, np.zeros(1, np.float32))),))])
