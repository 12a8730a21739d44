"""Compares values that may carry a unit."""

import re
from contextlib import suppress
from math import gcd

from tango_fast.grading.spelling import WORD, Tokens, is_number, spelling, split
from tango_fast.grading.values import is_constant, same_maths, same_value
from tango_fast.grading.words import changes_the_value, is_measure, same_unit

# Over tokens with spaces between them. After a constant, these symbols are units.
_SYMBOLS = [
    (rf"(?:{WORD}?\b([kMGm]) )?\\Omega", rf"{WORD}\1ohm"),
    (rf"\\mu (?:{WORD}(\w+)|([msACF])$)", rf"{WORD}u\1\2"),
    (rf"(?:\{{ \}} )?\^ \\circ {WORD}?([CF]|Celsius|Fahrenheit)\b", rf"{WORD}deg {WORD}\1"),
    (r"(?<=\d )m / s\b", f"{WORD}m / s"),
]
_LETTERS_IN_ORDER = re.compile(r"[a-zA-Z]+|([A-Z][a-z]?(_\{?\[\d+\]\}?)?)+")  # a word, or a chemical formula


def same_quantity(gold: Tokens, answer: Tokens) -> bool:
    (expected, unit) = _without_unit(gold)
    (found, their_unit) = _without_unit(answer)
    if spelling(expected) == spelling(found):
        return same_unit(unit, their_unit) or (expected == ("1",) and not unit)
    if all(_LETTERS_IN_ORDER.fullmatch(spelling(each)) for each in (expected, found)):
        return False
    clocks = [re.fullmatch(r"\[(\d\d?)\]:\[(\d\d)\]", spelling(each)) for each in (expected, found)]
    times = [(int(each[1]), int(each[2])) for each in clocks if each]
    if len(times) == 2:  # not the ratios that they spell
        return times[0] == times[1] and same_unit(unit, their_unit)
    if times and (unit or their_unit or gcd(*times[0]) > 1):
        return False
    if same_unit(unit, their_unit) and same_maths(_as_fraction(expected), _as_fraction(found)):
        return True
    # 25% is also 0.25, and 90° also π/2.
    return bool(unit) != bool(their_unit) and bool({"%", "deg"} & {*unit, *their_unit}) and same_value(gold, answer)


def _as_fraction(tokens: Tokens) -> Tokens:
    parts = split(tokens, {":"})[0]
    return ("(", *parts[0], ")", "/", "(", *parts[1], ")") if len(parts) == 2 else tokens


def _without_unit(tokens: Tokens) -> tuple[Tokens, list[str]]:
    """A unit is the words at the end, if they hold no number but a power and say nothing of the value."""
    if len(tokens) == 1:
        return tokens, []
    if tokens[-1:] == ("%",) and tokens.count("%") == 1:
        return tokens[:-1], ["%"]
    if tokens[-2:] == ("^", r"\circ") and not any(token[0] == "\\" and token != r"\frac" for token in tokens[:-2]):
        return tokens[:-2], ["deg"]
    if len(tokens) > 2 and is_number(tokens[0]) and tokens[1] == "_":  # a number's base
        with suppress(ValueError):
            return tokens[:1], [str(int("".join(tokens[2:]).strip("{}")))]
    text = " ".join(tokens)
    for pattern, replacement in _SYMBOLS:
        text = re.sub(pattern, replacement, text)
    worded = tuple(text.split())
    if worded != tokens:
        value, unit = _without_words(worded)
        if unit and is_constant(value):
            return value, unit
    return _without_words(tokens)


def _without_words(tokens: Tokens) -> tuple[Tokens, list[str]]:
    parts, words = split(tokens, {token for token in tokens if token[0] == WORD})
    start = len(parts[0]) if words else len(tokens)
    if not words and tokens[-1:] == (")",) and "(" in tokens:  # 17 (marbles)
        start = len(tokens) - 1 - tokens[::-1].index("(")
    rest = tokens[start:]
    unit = [token.removeprefix(WORD) for token in rest if token not in ("(", ")", "{", "}", "^", ".", r"\cdot")]
    plain = all(
        token[0] == WORD
        or token in ("(", ")", "{", "}", "/", "^", ".", "-", r"\cdot")
        or ("^" in rest[max(0, n - 3) : n] and token in "1234")
        or (rest[n - 1] in ("/", "(", r"\cdot") and bool(words) and is_measure(token))
        for n, token in enumerate(rest)
    )
    if start and plain and any(token[0] == WORD for token in rest) and not changes_the_value(unit):
        return tokens[:start], unit
    return tokens, []
