"""Ends a sample at a piece of text, the same way in both engines.

vLLM's own stop strings would turn every token and log-prob into text, ids beyond the tokenizer included.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tango_fast.model.source import ModelSource


class StopTexts:
    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._pieces: dict[int, str] = {}

    def reached(self, stop: str, tokens: Sequence[int], fresh: int) -> bool:
        """Whether the last `fresh` tokens complete the text. Most are ruled out without decoding."""
        if not stop or not any(stop[-1] in self._piece(token) for token in tokens[len(tokens) - fresh :]):
            return False
        return stop in self._tokenizer.decode(list(tokens[-fresh - len(stop) :]), skip_special_tokens=False)

    @cached_property
    def _tokenizer(self) -> Any:
        return self._source.tokenizer().backend_tokenizer

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._tokenizer.decode([token], skip_special_tokens=False)
        return self._pieces[token]
