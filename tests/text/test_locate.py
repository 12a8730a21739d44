"""`Tokenizer.locate` against its plain form, which decodes a prefix at every probe."""

import random
from bisect import bisect_left
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models
from tokenizers.pre_tokenizers import ByteLevel

from tango_fast.text.tokenizer import Tokenizer

WORDS = ["a", "bc", " ", " ", "  ", "\n", ".", " .", "é", "日本", "🙂", "\ufffd", "<step>", "</step>"]
STOP, BEYOND = 0, 10**6
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


def plain_locate(tokenizer, tokens, text, ends):
    ids = tokens.tolist()
    found = [0]
    for end in ends:

        def covers(last, prefix=text[:end]):
            return tokenizer.decode_all(ids[: last + 1]).startswith(prefix)

        found.append(bisect_left(range(len(ids) - 1), True, lo=found[-1], key=covers))
    return tuple(found[1:])


def cut(symbols, rng):
    cuts = sorted({0, len(symbols), *rng.choices(range(len(symbols)), k=rng.randrange(2 * len(symbols)))})
    return [symbols[a:b] for a, b in pairwise(cuts)]


def byte_pieces(text, rng):
    ((symbols, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return cut(symbols, rng)


def sentence_pieces(text, rng):
    pieces = []
    for piece in cut(text, rng):
        as_bytes = [f"<0x{byte:02X}>" for byte in piece.encode()]
        pieces += as_bytes if rng.random() < 0.2 else [piece.replace(" ", "▁")]
    return pieces


def marked_pieces(form):
    return lambda text, rng: [rng.choice([piece, form.format(piece)]) for piece in cut(text, rng)]


FAMILIES = {
    "byte level": (decoders.ByteLevel(), byte_pieces),
    "llama": (decoders.Sequence([*LLAMA, decoders.Strip(" ", 1, 0)]), sentence_pieces),
    "gemma": (decoders.Sequence(LLAMA), sentence_pieces),
    "metaspace": (decoders.Metaspace(), sentence_pieces),
    "word piece": (decoders.WordPiece(), marked_pieces("##{}")),
    "word suffix": (decoders.BPEDecoder(), marked_pieces("{}</w>")),
    "no decoder": (None, cut),
}


def tokenised(pieces, decoder):
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(["<|end|>", *pieces]))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.add_special_tokens(["<|end|>"])
    if decoder:
        backend.decoder = decoder
    return Tokenizer(SimpleNamespace(backend_tokenizer=backend), [STOP]), [vocabulary[piece] for piece in pieces]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_finds_what_the_plain_form_finds(family):
    decoder, split = FAMILIES[family]
    for seed in range(400):
        rng = random.Random(seed)
        tokenizer, ids = tokenised(split("".join(rng.choices(WORDS, k=rng.randint(1, 20))), rng), decoder)
        for _ in range(rng.randrange(4)):  # a stray token may break a character
            ids.insert(rng.randint(0, len(ids)), rng.choice([BEYOND, BEYOND, STOP, rng.choice(ids)]))
        tokens = np.array(rng.choice([ids, [*ids, STOP], ids[: rng.randrange(len(ids))]]), np.int32)
        text = tokenizer.decode(tokens)
        for ends in (range(len(text) + 2), sorted(rng.choices(range(len(text) + 1), k=3))):
            assert tokenizer.locate(tokens, text, ends) == plain_locate(tokenizer, tokens, text, ends), seed
        pieces = tokenizer.decode_each(tokenizer.without_stop(tokens))
        assert "".join(pieces) == text and len(pieces) == len(tokenizer.without_stop(tokens)), seed


@pytest.mark.parametrize(
    ("family", "pieces"),
    [("byte level", ["Ġa", "Ã", "©", "Ġb", "."]), ("llama", ["▁a", "<0xC3>", "<0xA9>", "▁b", "."])],
)
def test_it_decodes_fewer_tokens_than_the_plain_form(family, pieces, monkeypatch):
    tokenizer, ids = tokenised(pieces, FAMILIES[family][0])
    tokens = np.array(ids + [ids[0], *ids[3:]] * 200, np.int32)
    text = tokenizer.decode(tokens)
    decode = tokenizer.decode_all
    decoded = []
    monkeypatch.setattr(tokenizer, "decode_all", lambda ids: decoded.extend(ids) or decode(ids))
    assert len(tokenizer.locate(tokens, text, range(100, len(text), 100))) == 10
    assert len(decoded) < len(tokens) / 10


@pytest.mark.parametrize(
    ("family", "pieces", "texts"),
    [
        ("byte level", ["Ġa", "Ã", "©", "Ġb"], [" a", "", "é", " b"]),
        ("llama", ["▁a", "<0xC3>", "<0xA9>", "▁b"], ["a", "", "é", " b"]),
        ("word piece", ["a", "##bc", "d"], ["a", "bc", " d"]),
    ],
)
def test_each_token_is_given_the_text_that_it_adds(family, pieces, texts):
    tokenizer, ids = tokenised(pieces, FAMILIES[family][0])
    assert tokenizer.decode_each(ids) == texts
