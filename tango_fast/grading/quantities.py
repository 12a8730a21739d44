"""Compares values that may carry a unit."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import gcd

from tango_fast.grading.spelling import WORD, Tokens, joined, spelling, split
from tango_fast.grading.structure import EQUAL, SEPARATORS, cells, items
from tango_fast.grading.values import is_constant, is_within, same_maths
from tango_fast.grading.words import is_currency, is_unit, same_unit

# Over tokens with spaces between them. After a constant, these symbols are units.
_SYMBOLS = [
    (rf"(?:{WORD}?\b([kMGm]) )?\\Omega", rf"{WORD}\1ohm"),
    (rf"\\mu (?:{WORD}(\w+)|([msACF])$)", rf"{WORD}u\1\2"),
    (rf"(?:\{{ \}} )?\^ \\circ {WORD}?([CF]|Celsius|Fahrenheit)\b", rf"{WORD}deg {WORD}\1"),
    (r"(?<=\d )m / s\b", f"{WORD}m / s"),
]
_LETTERS_IN_ORDER = re.compile(r"[a-zA-Z]+|([A-Z][a-z]?(_\{?\[\d+\]\}?)?)+")  # a word, or a chemical formula
_PRODUCT = re.compile(r"(?=.{2,4}$)[d-z]+[A-Z]{1,2}[a-z]?")  # No word or formula is spelt as nRT or qEd is.


def same_quantity(gold: Tokens, answer: Tokens, equal: Callable[[Tokens, Tokens], bool] = same_maths) -> bool:
    """Return whether the units agree, and the values are spelt alike or are `equal`."""
    (expected, unit), (found, their_unit) = map(_without_unit, _without_shared_words(gold, answer))
    if spelling(expected) == spelling(found):
        return same_unit(unit, their_unit)
    in_order = all(_LETTERS_IN_ORDER.fullmatch(spelling(each)) for each in (expected, found))
    if in_order and not _PRODUCT.fullmatch(spelling(expected)):
        return False
    clocks = [re.fullmatch(r"\[(\d\d?)\]:\[(\d\d)\]", spelling(each)) for each in (expected, found)]
    times = [(int(each[1]), int(each[2])) for each in clocks if each]
    if len(times) == 2:  # not the ratios that they spell
        return times[0] == times[1] and same_unit(unit, their_unit)
    if times and (unit or their_unit or gcd(*times[0]) > 1):
        return False
    if same_unit(unit, their_unit) and equal(_as_fraction(expected), _as_fraction(found)):
        return True
    return [*unit, *their_unit] in (["%"], ["deg"]) and equal(gold, answer)  # 25% is also 0.25, and 90° also π/2.


def with_near_values_replaced(gold: Tokens, answer: Tokens, tolerance: float) -> Tokens:
    """Replace each number in the answer with the reference answer's number that it is within the tolerance of.

    The exact comparison then decides on names, order and structure, as it does without a tolerance.
    """
    if cells(gold)[0] == cells(answer)[0] == "()" and gold[0] == answer[0] == "(":
        return ("(", *with_near_values_replaced(gold[1:-1], answer[1:-1], tolerance), ")")
    values = [split(item, EQUAL)[0][-1] for item in items(gold)]
    numbers = (_without_unit(tuple(token for token in value if not token.endswith("illion")))[0] for value in values)
    if not all(is_constant(number) and not re.match(r"0\d", number[0]) for number in numbers):
        return answer  # A date or a code holds numbers, but is not one.
    parts, marks = split(answer, SEPARATORS | EQUAL)
    is_near = partial(same_quantity, equal=partial(is_within, tolerance=tolerance))
    near = [[value for value in values if is_near(value, part)] for part in parts]
    return joined([found[0] if len(found) == 1 else part for found, part in zip(near, parts, strict=True)], marks)


def _as_fraction(tokens: Tokens) -> Tokens:
    parts = split(tokens, {":"})[0]
    return ("(", *parts[0], ")", "/", "(", *parts[1], ")") if len(parts) == 2 else tokens


def _without_shared_words(*pair: Tokens) -> Sequence[Tokens]:
    """Drop the words after two numbers where they are spelt alike, known or not, even if one side has bare letters."""
    for tokens in pair:
        ending = spelling(tokens[1 + len(_before_words(tokens[1:])) :])
        cut = [each[:end] for each in pair for end in range(1, len(each))[-20:] if spelling(each[end:]) == ending]
        if len(cut) == 2 and all(is_constant(each[is_currency(each[0][1:]) :]) for each in cut):
            return cut
    return pair


def _without_unit(tokens: Tokens) -> tuple[Tokens, list[str]]:
    """Split a quantity into its value and its unit, which is a leading currency and the known words at the end."""
    if len(tokens) == 1:
        return tokens, []
    sign = int(tokens[:1] == ("-",))
    if tokens[sign:] and tokens[sign][0] == WORD and is_currency(tokens[sign][1:]):
        value, unit = _without_unit(tokens[:sign] + tokens[sign + 1 :])
        return value, [tokens[sign][1:], *unit]
    if tokens[-1:] == ("%",) and tokens.count("%") == 1:
        return tokens[:-1], ["%"]
    if tokens[-2:] == ("^", r"\circ") and not any(token[0] == "\\" and token != r"\frac" for token in tokens[:-2]):
        return tokens[:-2], ["deg"]
    text = " ".join(tokens)
    for pattern, replacement in _SYMBOLS:
        text = re.sub(pattern, replacement, text)
    worded = tuple(text.split())
    value, unit = _without_words(worded)
    return (value, unit) if worded == tokens or (unit and is_constant(value)) else _without_words(tokens)


def _before_words(tokens: Tokens) -> Tokens:
    return split(tokens, {token for token in tokens if token[0] == WORD})[0][0]


def _without_words(tokens: Tokens) -> tuple[Tokens, list[str]]:
    value = _before_words(tokens)
    rest = " ".join(tokens[len(value) :]).replace(WORD, "")
    if value and is_unit(re.sub(r"\^ (\{ )?(- )?[1-4]\b|[(){}./]|\\cdot", "", rest).split()):
        return value, re.sub(r"[(){}.^]|\\cdot", "", rest).split()
    return tokens, []
