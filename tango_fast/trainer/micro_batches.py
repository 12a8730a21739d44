"""Splits groups into micro-batches that fit a token budget, and that cost about the same on every rank.

Throughout, `shared` is the length of the prefix that all the prompts have in common, which a micro-batch holds once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import PackedBatch, filler_batch, pack, shared_prefix_length
from tango_fast.records import Group, Response
from tango_fast.runtime.status import track

Round = list[list[Group]]  # A round has one micro-batch for each rank, which may be empty.

# Attention copies a prompt's keys for each of its responses. A micro-batch holds at most this many
# keys for each token of its budget, so that long prompts with short responses stay within the plan.
KEYS_PER_TOKEN = 4


def _added_tokens(group: Group, shared: int) -> int:
    """Return how many tokens a group adds to a micro-batch that already holds the shared prefix."""
    return len(group.prompt) - 1 - shared + sum(map(len, group.responses))


def _budget_used(group: Group, shared: int) -> int:
    """Return how much of the token budget a group takes, by its tokens or by its attention keys if those are more."""
    keys = len(group.prompt) * (1 + len(group.responses)) + sum(map(len, group.responses))
    return max(_added_tokens(group, shared), keys // KEYS_PER_TOKEN)


def group_cost(group: Group, shared: int, pair_cost: float) -> float:
    """Return a group's FLOPs in units of one token's matmuls. `pair_cost` is that of one query-key pair."""
    prompt = len(group.prompt) - 1
    pairs = (prompt**2 - shared**2) / 2 + sum(length * (prompt + length / 2) for length in map(len, group.responses))
    return _added_tokens(group, shared) + pair_cost * pairs


def forward_flops(groups: Sequence[Group], info: ModelInfo) -> float:
    """Return the FLOPs of one forward pass over the groups, in which every shared prefix is computed once."""
    if not groups:
        return 0.0
    shared = shared_prefix_length(groups)
    response_tokens = sum(len(r) for group in groups for r in group.responses)
    rows = shared + sum(group_cost(group, shared, info.pair_cost) for group in groups)
    return 2 * (info.active_weights * rows + info.head_weights * response_tokens)


def balance_micro_batches(groups: Sequence[Group], ranks: int, budget: int, pair_cost: float) -> list[Round]:
    """Distribute the groups over as few rounds of micro-batches as can hold them, with the most expensive first.

    Every rank computes the same answer. A group that exceeds the budget is split, and each piece repeats its prompt. A
    single sequence that exceeds it gets a micro-batch to itself.
    """
    if not groups:
        return []
    shared = shared_prefix_length(groups)
    room = max(1, budget - shared)
    pieces = [piece for group in groups for piece in _split_to_fit(group, budget)]
    sized = [(group_cost(piece, shared, pair_cost), min(room, _budget_used(piece, shared)), piece) for piece in pieces]
    sized.sort(key=lambda item: -item[0])
    rounds = math.ceil(sum(tokens for _, tokens, _ in sized) / (room * ranks))
    while (batches := _fill_micro_batches(sized, rounds * ranks, room)) is None:
        rounds += 1
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def micro_batches_for_rank(
    rounds: Sequence[Round], rank: int, ranks: range
) -> Iterator[tuple[list[Group], PackedBatch]]:
    """Yield this rank's groups and their packed batch for each round, or nothing if it is not among `ranks`.

    A round is a collective, so a rank with no groups gets a filler, to which the caller must give no weight.
    """
    if rank not in ranks:
        return
    for round_ in track(rounds, "running micro-batches", len(rounds)):
        groups = round_[ranks.index(rank)]
        yield groups, pack(groups) if groups else filler_batch()


def _split_to_fit(group: Group, budget: int) -> Iterator[Group]:
    """Yield the group in pieces that each fit the budget, or that have only one response."""
    if _budget_used(group, 0) <= budget:
        yield group
        return
    taken: list[Response] = []
    for response in group.responses:
        if taken and _budget_used(replace(group, responses=(*taken, response)), 0) > budget:
            yield replace(group, responses=tuple(taken))
            taken = []
        taken.append(response)
    yield replace(group, responses=tuple(taken))


def _fill_micro_batches(sized: list[tuple[float, int, Group]], count: int, room: int) -> list[list[Group]] | None:
    """Put each (cost, tokens, group) in turn into the cheapest micro-batch that has room. Return None if none has."""
    batches: list[list[Group]] = [[] for _ in range(count)]
    costs = [0.0] * count
    used = [0] * count
    for cost, tokens, piece in sized:
        best = min((i for i in range(count) if used[i] + tokens <= room), key=costs.__getitem__, default=None)
        if best is None:
            return None
        batches[best].append(piece)
        costs[best] += cost
        used[best] += tokens
    return [batches[i] for i in sorted(range(count), key=lambda i: -costs[i])]
