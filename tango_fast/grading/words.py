"""Which letters are words, and which words after a value are only its unit."""

import re
from collections.abc import Sequence

# Each measure's spellings. A single letter counts only where it is set as text, since 4m may be four times m.
_MEASURES = """
    m meter metre|cm centimeter centimetre|mm millimeter millimetre|km kilometer kilometre|dm decimeter|in inch inches
    |ft foot feet|yd yard|mi mile|g gram|kg kilogram|mg milligram|lb pound|oz ounce|t ton tonne|l liter litre
    |ml milliliter|gal gallon|s sec second|ms millisecond|min minute|h hr hour|day|week|month|yr year
    |deg degree|rad radian|mph|am|pm|dollar usd|cent|% percent pct|2 sq square squared|3 cubic|/ per
"""
_MEASURE = {word: group.split()[0] for group in _MEASURES.split("|") for word in group.split()}
_MEANINGFUL = """
    and or not no nor but perhaps maybe possibly probably either least most more less fewer than over under above below
    plus minus negative times divided half halves third quarter twice double triple root factorial if unless when for
    zero one two three four five six seven eight nine ten eleven twelve twenty dozen hundred thousand million billion
    trillion is are wrong incorrect except to
"""
MEANINGFUL = frozenset(_MEANINGFUL.split())  # these change or hedge a value, so they are never a unit
_BARE = {"or", "and", "if", "for", "not", "cm", "km", "mm", "dm", "kg", "ml", "mL", "ft", "hr", "lb", "oz", "sq"}


def is_bare_word(letters: str, spaced: bool, follows_a_value: bool) -> bool:
    """Outside \\text, letters are a product unless they read as a word: `5 apples`, but not `2 xyz`."""
    if letters in _BARE or letters in ("AM", "PM", "am", "pm"):
        return follows_a_value or letters in ("or", "and", "if", "for", "not")
    if len(letters) < 3 or not spaced or not letters[1:].islower():
        return False
    alphabetical = list(letters) == sorted(letters)
    known = letters.lower() in _MEASURE or letters.lower() in MEANINGFUL
    return known or (len(letters) > 3 and not alphabetical and bool(re.search("[aeiou]", letters)))


def same_unit(first: Sequence[str], second: Sequence[str]) -> bool:
    """A unit may be left out. Two must name the same measures, and one's other words must be among the other's."""
    if not first or not second:
        return True
    (measures, words), (their_measures, theirs) = _read_unit(first), _read_unit(second)
    return measures == their_measures and (words <= theirs or theirs <= words)


def _read_unit(words: Sequence[str]) -> tuple[list[list[str]], set[str]]:
    singular = [word if word in _MEASURE else word.removesuffix("s") for word in map(str.lower, words)]
    named = " ".join(_MEASURE.get(word, word) for word in singular if word in _MEASURE or not word.isalpha())
    return [sorted(part.split()) for part in named.split("/")], {
        w for w in singular if w.isalpha() and w not in _MEASURE
    }
