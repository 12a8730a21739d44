"""Compares answers: math-verify, with its known faults mended. Only for a grader process, as sympy may never return."""

import logging
import re
from typing import Any

from math_verify import LatexExtractionConfig, grader, parse, verify
from sympy import Eq, Expr, FiniteSet, Float, Tuple, UnevaluatedExpr

_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}")
_MIXED = re.compile(r"(?<![\w.^_}/])(\d+)(?:\s|~|\\[,;: ])+(\d+)\s*/\s*(\d+)(?![\d.])")  # 3 2/5
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d)(?:[\s~]|\\[,;! ])*(?:([ap])\.?\s?m\.?)?", re.IGNORECASE)
_SAME_WORD = {"yes": "true", "no": "false"}

logging.getLogger("math_verify").setLevel(logging.ERROR)


def is_correct(gold: str, boxes: list[str]) -> bool:
    """Whether the last box is the gold answer, or the boxes together are where the gold is a list."""
    gold, answer = gold.strip(), boxes[-1]
    if answer == gold:
        return True
    plain_gold, plain = (_TEXT.sub(r"\1", text).replace("\\!", "").strip(" $") for text in (gold, answer))
    if plain_gold.isalpha() and len(plain_gold) > 1:  # as mathematics, "cat" would be a product equal to "act"
        words = (text.casefold() for text in (plain_gold, plain))
        return len({_SAME_WORD.get(word, word) for word in words}) == 1
    if (time := _CLOCK.fullmatch(plain_gold)) and (other := _CLOCK.fullmatch(plain)):  # not the ratios that they spell
        halves = {half.lower() for half in (time[2], other[2]) if half}
        if time[1] != other[1] or len(halves) > 1:
            return False
    expected, candidates = _parse(gold), [answer]
    if len(boxes) > 1 and any(map(_is_list, expected)):
        candidates.append(", ".join(dict.fromkeys(boxes)))
    if "=" not in gold and answer.count("=") == 1 and all(isinstance(value, str) for value in _parse(answer)):
        candidates.append(answer.partition("=")[2])  # its left side is in a notation of the problem's own
    return any(
        verify(expected, _parse(each), allow_set_relation_comp=True, timeout_seconds=None) for each in candidates
    )


def _is_list(value: object) -> bool:
    return isinstance(value.rhs if isinstance(value, Eq) else value, FiniteSet | Tuple)


def _parse(latex: str) -> list[object]:
    latex = re.sub(r"\\text\s+\{", r"\\text{", re.sub(r"\\?\$", "", latex)).strip()
    if (words := _TEXT.fullmatch(latex)) and re.fullmatch(r"[A-Z](\s*,\s*[A-Z])+", words[1].strip()):
        latex = words[1]  # a list of options
    latex = re.sub(r"\\sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}", _MIXED.sub(r"\1\\frac{\2}{\3}", latex))
    # The library's own time limits use signals and cannot stop C code; the pool has a real one.
    return parse("\\boxed{" + latex + "}", [LatexExtractionConfig()], parsing_timeout=None)


def _numerically_equal(a: Any, b: Any, *precisions: int, roughly: Any = grader.sympy_numeric_eq) -> bool:
    """The library drops any difference that is small. After a False it goes on to compare symbolically."""
    if not roughly(a, b, *precisions):
        return False
    if not all(
        isinstance(x, Expr) and not x.is_Matrix and not x.has(UnevaluatedExpr) for x in (a, b)
    ):  # or a percentage
        return True
    rounded, a, b = a.has(Float) or b.has(Float), a.doit(), b.doit()
    if a.free_symbols or b.free_symbols:
        return bool(rounded)
    return a == b or bool(abs((a - b).evalf()) <= 1e-4 * abs(a.evalf()) if rounded else (a - b).is_zero is not False)


grader.sympy_numeric_eq = _numerically_equal  # every element of a set, matrix or equation is compared through it
