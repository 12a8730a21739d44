"""Between one model's tokens and text."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import tokenizers
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from tango_fast.records import Tokens


class Tokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, stop_ids: Sequence[int]) -> None:
        self.stop_ids = tuple(stop_ids)
        # Two private copies, so that no call changes a setting under another thread.
        self._markup, self._literal = (
            tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) for _ in range(2)
        )
        for copy in (self._markup, self._literal):
            copy.no_truncation()
            copy.no_padding()
        self._literal.encode_special_tokens = True
        probe = self._markup.encode("a")  # what a tokenizer appends, as an EOS, would end a prompt
        self._bos: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        controls = [token.content for token in self._markup.get_added_tokens_decoder().values() if token.special]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        # With any other decoder, a token's text may depend on what follows it.
        self._appends = isinstance(self._markup.decoder, decoders.ByteLevel | decoders.Metaspace | decoders.Sequence)
        self._pieces: dict[int, str] = {}

    def vocabulary(self) -> dict[str, int]:
        return self._markup.get_vocab()

    def encode(self, pieces: Sequence[str], *, add_bos: bool = False) -> Tokens:
        """Encode markup and content in turn: `[markup, content, markup, …]`.

        A control token spelt out in content, such as `<|im_end|>` in a question, stays plain text.
        """
        if not any(self._controls.search(content) for content in pieces[1::2]):
            pieces = ["".join(pieces)]
        ids = self._bos * add_bos
        for place, piece in enumerate(pieces):
            tokenizer = self._literal if place % 2 else self._markup
            ids += tokenizer.encode(piece, add_special_tokens=False).ids
        return np.array(ids, np.int32)

    def decode(self, tokens: Tokens) -> str:
        """The text without its final stop token. An id that the tokenizer lacks adds nothing."""
        ids = tokens.tolist()
        return self._decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def locate(self, tokens: Tokens, text: str, ends: Sequence[int]) -> tuple[int, ...]:
        """For each rising character offset, the index of the token that completes `text[:end]`.

        It searches the prefixes of the sampled ids, so it holds for any split, even inside a character.
        """
        ids = tokens.tolist()
        lengths = self._prefix_lengths(ids[:-1], text) if ends and self._appends else {}

        def covers(prefix: str, last: int) -> bool:
            if last in lengths:
                return lengths[last] >= len(prefix)
            return self._decode(ids[: last + 1]).startswith(prefix)

        found = [0]
        for end in ends:
            found.append(bisect_left(range(len(ids) - 1), True, lo=found[-1], key=partial(covers, text[:end])))
        return tuple(found[1:])

    def _prefix_lengths(self, ids: list[int], text: str) -> dict[int, int]:
        """How much of the text `ids[: last + 1]` spell, for each `last` whose token is whole characters.

        Empty where the tokens' pieces do not add up to the text, as when a decoder rewrites what came before.
        """
        lasts = [place for place, token in enumerate(ids) if self._piece(token)]
        pieces = []
        previous = -1
        for last in lasts:
            if previous < 0:  # a decoder may strip the first token's space
                pieces.append(self._decode(ids[: last + 1]))
            elif previous < last - 1:  # parts of characters lie between
                pieces.append(self._added(ids[previous], ids[previous + 1 : last + 1]))
            else:
                pieces.append(self._pieces[ids[last]])
            previous = last
        if not text.startswith("".join(pieces)):
            return {}
        return dict(zip(lasts, accumulate(map(len, pieces)), strict=True))

    def _piece(self, token: int) -> str:
        """What it adds in the middle of a text; nothing if it holds part of a character."""
        if token not in self._pieces:
            self._pieces[token] = "" if "\ufffd" in self._decode([token]) else self._added(token, [token])
        return self._pieces[token]

    def _added(self, before: int, ids: list[int]) -> str:
        return self._decode([before, *ids])[len(self._decode([before])) :]

    def _decode(self, ids: list[int]) -> str:
        return self._markup.decode(ids, skip_special_tokens=False)
