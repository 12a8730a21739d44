"""Between one model's tokens and text."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from tango_fast.records import Tokens


class Tokenizer:
    def __init__(self, tokenizer: Any, stop_ids: Sequence[int]) -> None:
        self.stop_ids = tuple(stop_ids)
        # Two private copies, so that no call changes a setting under another thread.
        self._markup, self._literal = (
            tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) for _ in range(2)
        )
        for copy in (self._markup, self._literal):
            copy.no_truncation()
            copy.no_padding()
        self._literal.encode_special_tokens = True
        controls = [token.content for token in self._markup.get_added_tokens_decoder().values() if token.special]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def encode(self, pieces: Sequence[str], *, add_bos: bool = False) -> Tokens:
        """Encode markup and content in turn: `[markup, content, markup, …]`.

        A control token spelt out in content, such as `<|im_end|>` in a question, stays plain text.
        """
        if not any(self._controls.search(content) for content in pieces[1::2]):
            pieces = ["".join(pieces)]
        ids: list[int] = []
        for place, piece in enumerate(pieces):
            tokenizer = self._literal if place % 2 else self._markup
            ids += tokenizer.encode(piece, add_special_tokens=add_bos and place == 0).ids
        return np.array(ids, np.int32)

    def decode(self, tokens: Tokens) -> str:
        """The text without its final stop token. An id that the tokenizer lacks adds nothing."""
        ids = tokens.tolist()
        return self._decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def locate(self, tokens: Tokens, text: str, ends: Sequence[int]) -> tuple[int, ...]:
        """For each rising character offset, the index of the token that completes `text[:end]`.

        This decodes prefixes of the sampled ids, so it holds for any split, even inside a character.
        """
        ids, found = tokens.tolist(), [0]
        for end in ends:

            def covers(last: int, prefix: str = text[:end]) -> bool:
                return self._decode(ids[: last + 1]).startswith(prefix)

            found.append(bisect_left(range(len(ids) - 1), True, lo=found[-1], key=covers))
        return tuple(found[1:])

    def _decode(self, ids: list[int]) -> str:
        return self._markup.decode(ids, skip_special_tokens=False)
