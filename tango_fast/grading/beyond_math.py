"""Answer checks for benchmarks that are not mathematics.

Each check takes the reference answer and the contents of the response's boxes, and grades the last box.
"""

import ast
import re
from contextlib import suppress
from decimal import Decimal

_WRAPPER = re.compile(r"\\(?:text(?:bf|tt|it)?|math(?:rm|tt|bf))\s*\{((?:[^{}\\]|\\.)*)\}")
_ESCAPE = re.compile(r"\\([{}_%$&# ])|\\(?:left|right|[,;!])")
_TRUTH_SYNONYMS = {"yes": "true", "proved": "true", "no": "false", "disproved": "false", "unknown": "uncertain"}
_NUMBER = re.compile(r"\$?\s*([-+]?\d*\.?\d+)\s*%?")


def strip_latex(latex: str) -> str:
    r"""Remove wrappers such as `\text{…}`, escapes, spacing commands and the surrounding dollar signs."""
    return _ESCAPE.sub(lambda match: match[1] or "", _WRAPPER.sub(r"\1", latex)).strip("$ \n")


def same_truth(reference: str, boxes: list[str]) -> bool:
    """Return whether the last box gives the reference truth value. "Yes" and "proved" both count as "true"."""
    words = (strip_latex(text).strip(" .").casefold() for text in (reference, boxes[-1]))
    return len({_TRUTH_SYNONYMS.get(word, word) for word in words}) == 1


def same_literal(reference: str, boxes: list[str]) -> bool:
    """Return whether the last box and the reference answer are equal Python literals. Neither is executed."""
    for answer in (boxes[-1], strip_latex(boxes[-1])):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if ast.literal_eval(answer) == ast.literal_eval(reference):
                return True
    return False


def same_cells(reference: str, boxes: list[str]) -> bool:
    """Return whether the last box lists the reference answer's names and numbers in the same order.

    Where the reference answer has a decimal, any number that rounds to it is accepted.
    """
    texts = [strip_latex(text).replace("{,}", ",") for text in (reference, boxes[-1])]
    # 120,130 may be one number or two, so both splits are tried.
    splits = ([re.split(comma, text) for text in texts] for comma in (r",(?!\d{3}\b)", ","))
    return any(len(expected) == len(actual) and all(map(_same_cell, expected, actual)) for expected, actual in splits)


def _same_cell(reference: str, answer: str) -> bool:
    """Compare two table cells as text, or as numbers to the precision that the reference is written with."""
    texts = [" ".join(re.sub("–|--|−", "-", text).casefold().split()).strip("\"'") for text in (reference, answer)]
    expected, actual = (_NUMBER.fullmatch(text.replace(",", "")) for text in texts)
    if not (expected and actual):
        return texts[0] == texts[1]
    places = len(expected[1].partition(".")[2])
    return abs(Decimal(expected[1]) - Decimal(actual[1])) <= (Decimal("0.5").scaleb(-places) if places else 0)
