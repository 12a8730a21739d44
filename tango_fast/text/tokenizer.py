"""Converts between text and one model's tokens."""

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
    """A thread-safe tokenizer that keeps special tokens out of user content and maps text offsets to tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, stop_ids: Sequence[int]) -> None:
        self.stop_ids = tuple(stop_ids)
        # `_markup` recognises special tokens and `_literal` encodes them as plain text. They are separate copies, so
        # that no call changes a setting while another thread is encoding.
        self._markup, self._literal = (
            tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) for _ in range(2)
        )
        for copy in (self._markup, self._literal):
            copy.no_truncation()
            copy.no_padding()
        self._literal.encode_special_tokens = True
        # Keep only the tokens that the tokenizer prepends. One that it appends, such as an EOS, would end a prompt.
        probe = self._markup.encode("a")
        self._bos: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        special_tokens = [token.content for token in self._markup.get_added_tokens_decoder().values() if token.special]
        self._special_tokens = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        # With any other decoder, a token's text may depend on what follows it.
        self._is_stable = isinstance(self._markup.decoder, decoders.ByteLevel | decoders.Metaspace | decoders.Sequence)
        self._pieces: dict[int, str] = {}

    def vocabulary(self) -> dict[str, int]:
        return self._markup.get_vocab()

    def encode(self, pieces: Sequence[str], *, add_bos: bool = False) -> Tokens:
        """Encode pieces that alternate between markup and content: `[markup, content, markup, …]`.

        A special token spelt out in content, such as `<|im_end|>` in a question, stays plain text.
        """
        if not any(self._special_tokens.search(content) for content in pieces[1::2]):
            pieces = ["".join(pieces)]
        ids = list(self._bos) if add_bos else []
        for index, piece in enumerate(pieces):
            tokenizer = self._literal if index % 2 else self._markup
            ids += tokenizer.encode(piece, add_special_tokens=False).ids
        return np.array(ids, np.int32)

    def decode(self, tokens: Tokens) -> str:
        """Return the text of the tokens, without a final stop token. An id that the tokenizer lacks adds nothing."""
        return self.decode_all(self.without_stop(tokens))

    def without_stop(self, tokens: Tokens) -> list[int]:
        """Return the ids of the tokens, without a final stop token."""
        ids = tokens.tolist()
        return ids[:-1] if ids and ids[-1] in self.stop_ids else ids

    def decode_each(self, ids: list[int]) -> list[str]:
        """Return the text that each token adds, so that the pieces join to the text of all of them.

        A character that takes several tokens belongs to the last of them, and the others add "".
        """
        text = self.decode_all(ids)
        pieces = []
        offset = 0
        context = first = 0  # The last piece began at the token `context`, and the next one begins at `first`.
        for last, token in enumerate(ids[:-1]):
            piece = self._decode_piece(token) if 0 < first == last else ""
            if not (piece and text.startswith(piece, offset)):
                piece = self.decode_all(ids[context : last + 1])[len(self.decode_all(ids[context:first])) :]
            is_complete = piece and text.startswith(piece, offset)
            pieces.append(piece if is_complete else "")
            if is_complete:
                offset += len(piece)
                context, first = first, last + 1
        return [*pieces, text[offset:]] if ids else []

    def locate(self, tokens: Tokens, text: str, ends: Sequence[int]) -> tuple[int, ...]:
        """Return, for each ascending character offset in `ends`, the index of the token that completes `text[:end]`.

        This searches the prefixes of the sampled ids, so it is right however they split the text, even in a character.
        """
        ids = tokens.tolist()
        lengths = self._measure_prefixes(ids[:-1], text) if ends and self._is_stable else {}

        def covers(prefix: str, last: int) -> bool:
            if last in lengths:
                return lengths[last] >= len(prefix)
            return self.decode_all(ids[: last + 1]).startswith(prefix)

        indices = [0]
        for end in ends:
            indices.append(bisect_left(range(len(ids) - 1), True, lo=indices[-1], key=partial(covers, text[:end])))
        return tuple(indices[1:])

    def _measure_prefixes(self, ids: list[int], text: str) -> dict[int, int]:
        """Map each index `last` whose token holds complete characters to the length of the text of `ids[: last + 1]`.

        The result is empty if the tokens' pieces do not add up to the text, as when a decoder rewrites earlier output.
        """
        indices = [index for index, token in enumerate(ids) if self._decode_piece(token)]
        pieces = []
        previous = -1
        for last in indices:
            if previous < 0:  # A decoder may strip the first token's space.
                pieces.append(self.decode_all(ids[: last + 1]))
            elif previous < last - 1:  # The tokens in between hold parts of characters.
                pieces.append(self._decode_after(ids[previous], ids[previous + 1 : last + 1]))
            else:
                pieces.append(self._pieces[ids[last]])
            previous = last
        if not text.startswith("".join(pieces)):
            return {}
        return dict(zip(indices, accumulate(map(len, pieces)), strict=True))

    def _decode_piece(self, token: int) -> str:
        """Return the text that a token adds in the middle of a text, or "" if it holds part of a character."""
        if token not in self._pieces:
            self._pieces[token] = "" if "\ufffd" in self.decode_all([token]) else self._decode_after(token, [token])
        return self._pieces[token]

    def _decode_after(self, before: int, ids: list[int]) -> str:
        """Return the text that `ids` add when they follow the token `before`."""
        return self.decode_all([before, *ids])[len(self.decode_all([before])) :]

    def decode_all(self, ids: list[int]) -> str:
        """Return the text of the ids, with every special token spelt out."""
        return self._markup.decode(ids, skip_special_tokens=False)
