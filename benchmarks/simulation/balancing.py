"""Every rank balances the same groups alike. Real ranks do so at once; one process need do it only once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tango_fast.records import Group
from tango_fast.trainer.micro_batches import Round, balance_micro_batches


class SharedBalance:
    """Stands for `balance`. A rank whose groups differ from the others' still gets the answer for its own."""

    def __init__(self) -> None:
        self._answers: dict[Any, list[Round]] = {}

    def __call__(self, groups: Sequence[Group], *sizes: Any) -> list[Round]:
        key = (tuple(tuple(response.completion for response in group.responses) for group in groups), sizes)
        if key not in self._answers:
            self._answers[key] = balance_micro_batches(groups, *sizes)
            return self._answers[key]
        # The ranks share the completions, but each has made its own groups and responses of them.
        whole = dict(zip(key[0], groups, strict=True))
        responses = {response.completion: response for group in groups for response in group.responses}

        def own(piece: Group) -> Group:
            completions = tuple(response.completion for response in piece.responses)
            return whole.get(completions) or replace(piece, responses=tuple(map(responses.__getitem__, completions)))

        return [[list(map(own, batch)) for batch in round_] for round_ in self._answers[key]]
