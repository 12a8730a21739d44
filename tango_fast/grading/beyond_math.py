"""Answer checks for the benchmarks that are not mathematics. Each takes the gold and the response's boxes."""

import ast
import re
from contextlib import suppress
from decimal import Decimal

_WRAPPER = re.compile(r"\\(?:text(?:bf|tt|it)?|math(?:rm|tt|bf))\s*\{((?:[^{}\\]|\\.)*)\}")
_ESCAPE = re.compile(r"\\([{}_%$&# ])|\\(?:left|right|[,;!])")
_SAME_TRUTH = {"yes": "true", "proved": "true", "no": "false", "disproved": "false", "unknown": "uncertain"}
_NUMBER = re.compile(r"\$?\s*([-+]?\d*\.?\d+)\s*%?")


def plain(latex: str) -> str:
    return _ESCAPE.sub(lambda found: found[1] or "", _WRAPPER.sub(r"\1", latex)).strip("$ \n")


def same_truth(gold: str, boxes: list[str]) -> bool:
    words = (plain(text).strip(" .").casefold() for text in (gold, boxes[-1]))
    return len({_SAME_TRUTH.get(word, word) for word in words}) == 1


def same_literal(gold: str, boxes: list[str]) -> bool:
    """As Python literals, which are parsed and never run."""
    for answer in (boxes[-1], plain(boxes[-1])):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if ast.literal_eval(answer) == ast.literal_eval(gold):
                return True
    return False


def same_cells(gold: str, boxes: list[str]) -> bool:
    """The same names and numbers in the same order. A decimal counts if it rounds to the gold's."""
    texts = [plain(text).replace("{,}", ",") for text in (gold, boxes[-1])]
    readings = ([re.split(comma, text) for text in texts] for comma in (r",(?!\d{3}\b)", ","))  # 120,130 is either
    return any(len(expected) == len(found) and all(map(_same_cell, expected, found)) for expected, found in readings)


def _same_cell(gold: str, answer: str) -> bool:
    gold, answer = (" ".join(re.sub("–|--|−", "-", text).casefold().split()).strip("\"'") for text in (gold, answer))
    expected, found = (_NUMBER.fullmatch(text.replace(",", "")) for text in (gold, answer))
    if not (expected and found):
        return gold == answer
    places = len(expected[1].partition(".")[2])
    return abs(Decimal(expected[1]) - Decimal(found[1])) <= (Decimal("0.5").scaleb(-places) if places else 0)
