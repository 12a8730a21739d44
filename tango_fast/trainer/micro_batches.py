"""Splits groups into micro-batches: within a token budget, and of equal cost across ranks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import PackedBatch, filler_batch, pack, shared_prefix_length
from tango_fast.records import Group, Response

Round = list[list[Group]]  # one micro-batch for each rank; it may be empty

# Attention copies a prompt's keys for each of its responses. A micro-batch holds at most this many
# keys for each token of its budget, so that long prompts with short responses stay within the plan.
KEYS_PER_TOKEN = 4


def own_tokens(group: Group, shared: int) -> int:
    """The rows that a group adds to a micro-batch that already holds the template."""
    return len(group.prompt) - 1 - shared + sum(map(len, group.responses))


def _size(group: Group, shared: int) -> int:
    keys = len(group.prompt) * (1 + len(group.responses)) + sum(map(len, group.responses))
    return max(own_tokens(group, shared), keys // KEYS_PER_TOKEN)


def cost(group: Group, shared: int, pair_cost: float) -> float:
    """FLOPs in units of one token's matmuls; `pair_cost` is one query-key pair's."""
    prompt = len(group.prompt) - 1
    pairs = (prompt**2 - shared**2) / 2 + sum(length * (prompt + length / 2) for length in map(len, group.responses))
    return own_tokens(group, shared) + pair_cost * pairs


def forward_flops(groups: Sequence[Group], shape: ModelInfo) -> float:
    """Of one pass in which every shared prefix is computed once."""
    if not groups:
        return 0.0
    shared = shared_prefix_length(groups)
    responses = sum(len(r) for group in groups for r in group.responses)
    rows = shared + sum(cost(group, shared, shape.pair_cost) for group in groups)
    return 2 * (shape.active_weights * rows + shape.head_weights * responses)


def balance_micro_batches(groups: Sequence[Group], ranks: int, budget: int, pair_cost: float) -> list[Round]:
    """As few rounds as hold the groups, dearest first. Every rank computes the same answer.

    A group over the budget is split, repeating its prompt; a single sequence over it goes alone.
    """
    if not groups:
        return []
    shared = shared_prefix_length(groups)
    room = max(1, budget - shared)
    pieces = [piece for group in groups for piece in _split(group, budget)]
    sized = [(cost(piece, shared, pair_cost), min(room, _size(piece, shared)), piece) for piece in pieces]
    sized.sort(key=lambda item: -item[0])
    rounds = math.ceil(sum(tokens for _, tokens, _ in sized) / (room * ranks))
    while (batches := _fill(sized, rounds * ranks, room)) is None:
        rounds += 1
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def micro_batches_for_rank(
    rounds: Iterable[Round], rank: int, ranks: range
) -> Iterator[tuple[list[Group], PackedBatch]]:
    """This rank's groups in each round of the ranks that train, packed.

    A round is a collective, so a rank with no groups gets a filler, to which the caller must give no weight.
    """
    if rank not in ranks:
        return
    for round_ in rounds:
        groups = round_[ranks.index(rank)]
        yield groups, pack(groups) if groups else filler_batch()


def _split(group: Group, budget: int) -> Iterator[Group]:
    if _size(group, 0) <= budget:
        yield group
        return
    taken: list[Response] = []
    for response in group.responses:
        if taken and _size(replace(group, responses=(*taken, response)), 0) > budget:
            yield replace(group, responses=tuple(taken))
            taken = []
        taken.append(response)
    yield replace(group, responses=tuple(taken))


def _fill(sized: list[tuple[float, int, Group]], count: int, room: int) -> list[list[Group]] | None:
    """Longest first, each into the cheapest batch that has room."""
    batches: list[list[Group]] = [[] for _ in range(count)]
    costs = [0.0] * count
    used = [0] * count
    for price, tokens, piece in sized:
        best = min((i for i in range(count) if used[i] + tokens <= room), key=costs.__getitem__, default=None)
        if best is None:
            return None
        batches[best].append(piece)
        costs[best] += price
        used[best] += tokens
    return [batches[i] for i in sorted(range(count), key=lambda i: -costs[i])]
