"""A cache for micro-batch balancing, which every rank computes alike.

Real ranks do that in parallel. The simulation's ranks take turns in one process, so they share one result.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tango_fast.records import Group
from tango_fast.trainer.micro_batches import Round, balance_micro_batches


class SharedBalance:
    """A caching `balance_micro_batches`. A rank whose groups differ from the others' still gets its own result."""

    def __init__(self) -> None:
        self._cache: dict[Any, list[Round]] = {}

    def __call__(self, groups: Sequence[Group], *sizes: Any) -> list[Round]:
        key = (tuple(tuple(response.completion for response in group.responses) for group in groups), sizes)
        if key not in self._cache:
            self._cache[key] = balance_micro_batches(groups, *sizes)
            return self._cache[key]
        # The ranks share the completions, but each has made its own groups and responses of them.
        local = dict(zip(key[0], groups, strict=True))
        responses = {response.completion: response for group in groups for response in group.responses}

        def to_local(piece: Group) -> Group:
            """Return this rank's equivalent of a cached group, or of a piece of one."""
            completions = tuple(response.completion for response in piece.responses)
            return local.get(completions) or replace(piece, responses=tuple(map(responses.__getitem__, completions)))

        return [[list(map(to_local, batch)) for batch in round_] for round_ in self._cache[key]]
