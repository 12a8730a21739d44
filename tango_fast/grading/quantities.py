"""Compares values that may carry a unit."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from math import gcd

from tango_fast.grading.spelling import WORD, Tokens, join, spell, split
from tango_fast.grading.structure import EQUAL, SEPARATORS, list_items, split_cells
from tango_fast.grading.values import is_constant, is_within, same_maths
from tango_fast.grading.words import is_currency, is_unit, same_unit

# After a constant, these symbols are units, so they are rewritten as words. The patterns match space-separated tokens.
_UNIT_REWRITES = [
    (rf"(?:{WORD}?\b([kMGm]) )?\\Omega", rf"{WORD}\1ohm"),
    (rf"\\mu (?:{WORD}(\w+)|([msACF])$)", rf"{WORD}u\1\2"),
    (rf"(?:\{{ \}} )?\^ \\circ {WORD}?([CF]|Celsius|Fahrenheit)\b", rf"{WORD}deg {WORD}\1"),
    (r"(?<=\d )m / s\b", f"{WORD}m / s"),
]
# This matches a word or a chemical formula, whose letters cannot be reordered.
_LETTERS_IN_ORDER = re.compile(r"[a-zA-Z]+|([A-Z][a-z]?(_\{?\[\d+\]\}?)?)+")
_PRODUCT = re.compile(r"(?=.{2,4}$)[d-z]+[A-Z]{1,2}[a-z]?")  # nRT and qEd are products, not words or formulas.


def same_quantity(reference: Tokens, answer: Tokens, equal: Callable[[Tokens, Tokens], bool] = same_maths) -> bool:
    """Return whether the units agree, and the values are spelt alike or are equal according to `equal`."""
    (expected, expected_unit), (actual, actual_unit) = map(_split_unit, _drop_shared_words(reference, answer))
    spellings = spell(expected), spell(actual)
    if spellings[0] == spellings[1]:
        return same_unit(expected_unit, actual_unit)
    if all(map(_LETTERS_IN_ORDER.fullmatch, spellings)) and not _PRODUCT.fullmatch(spellings[0]):
        return False
    clock_matches = [re.fullmatch(r"\[(\d\d?)\]:\[(\d\d)\]", spelling) for spelling in spellings]
    times = [(int(match[1]), int(match[2])) for match in clock_matches if match]
    if len(times) == 2:  # Two times of day are not compared as ratios, so 6:30 is not 2:10.
        return times[0] == times[1] and same_unit(expected_unit, actual_unit)
    if times and (expected_unit or actual_unit or gcd(*times[0]) > 1):
        return False
    if same_unit(expected_unit, actual_unit) and equal(_ratio_to_fraction(expected), _ratio_to_fraction(actual)):
        return True
    # 25% is also 0.25, and 90° is also π/2.
    return expected_unit + actual_unit in (["%"], ["deg"]) and equal(reference, answer)


def snap_to_reference(reference: Tokens, answer: Tokens, tolerance: float) -> Tokens:
    """Replace each number in the answer that is within the tolerance of one reference number with that number.

    The exact comparison then decides on names, order and structure, as it does without a tolerance.
    """
    if split_cells(reference)[0] == split_cells(answer)[0] == "()" and reference[0] == answer[0] == "(":
        return ("(", *snap_to_reference(reference[1:-1], answer[1:-1], tolerance), ")")
    values = [split(item, EQUAL)[0][-1] for item in list_items(reference)]
    numbers = (_split_unit(tuple(token for token in value if not token.endswith("illion")))[0] for value in values)
    if not all(is_constant(number) and not re.match(r"0\d", number[0]) for number in numbers):
        return answer  # A date or a code holds numbers, but is not one.
    parts, separators = split(answer, SEPARATORS | EQUAL)
    is_near = partial(same_quantity, equal=partial(is_within, tolerance=tolerance))
    candidates = [[value for value in values if is_near(value, part)] for part in parts]
    snapped = [near[0] if len(near) == 1 else part for near, part in zip(candidates, parts, strict=True)]
    return join(snapped, separators)


def _ratio_to_fraction(tokens: Tokens) -> Tokens:
    """Rewrite a : b as (a) / (b), and return anything else unchanged."""
    parts = split(tokens, {":"})[0]
    return ("(", *parts[0], ")", "/", "(", *parts[1], ")") if len(parts) == 2 else tokens


def _drop_shared_words(*pair: Tokens) -> Sequence[Tokens]:
    """Drop the trailing words of two numbers, known as units or not, if both have the same ones.

    One side may write them as bare letters, which are separate tokens, so the endings are compared by their spelling.
    """
    for tokens in pair:
        ending = spell(tokens[1 + len(_take_until_word(tokens[1:])) :])
        cut = [side[:end] for side in pair for end in range(1, len(side))[-20:] if spell(side[end:]) == ending]
        if len(cut) == 2 and all(is_constant(side[is_currency(side[0][1:]) :]) for side in cut):
            return cut
    return pair


def _split_unit(tokens: Tokens) -> tuple[Tokens, list[str]]:
    """Split a quantity into its value and its unit, which is a leading currency and the known words at the end."""
    if len(tokens) == 1:
        return tokens, []
    start = int(tokens[:1] == ("-",))
    if tokens[start:] and tokens[start][0] == WORD and is_currency(tokens[start][1:]):
        value, unit = _split_unit(tokens[:start] + tokens[start + 1 :])
        return value, [tokens[start][1:], *unit]
    if tokens[-1:] == ("%",) and tokens.count("%") == 1:
        return tokens[:-1], ["%"]
    if tokens[-2:] == ("^", r"\circ") and not any(token[0] == "\\" and token != r"\frac" for token in tokens[:-2]):
        return tokens[:-2], ["deg"]
    text = " ".join(tokens)
    for pattern, replacement in _UNIT_REWRITES:
        text = re.sub(pattern, replacement, text)
    rewritten = tuple(text.split())
    value, unit = _split_unit_words(rewritten)
    return (value, unit) if rewritten == tokens or (unit and is_constant(value)) else _split_unit_words(tokens)


def _take_until_word(tokens: Tokens) -> Tokens:
    """Return the tokens before the first word that is outside all brackets."""
    return split(tokens, {token for token in tokens if token[0] == WORD})[0][0]


def _split_unit_words(tokens: Tokens) -> tuple[Tokens, list[str]]:
    """Split off everything from the first word on as a unit, if it holds only known words and their powers."""
    value = _take_until_word(tokens)
    rest = " ".join(tokens[len(value) :]).replace(WORD, "")
    if value and is_unit(re.sub(r"\^ (\{ )?(- )?[1-4]\b|[(){}./]|\\cdot", "", rest).split()):
        return value, re.sub(r"[(){}.^]|\\cdot", "", rest).split()
    return tokens, []
