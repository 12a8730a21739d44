"""Which letters are words, and which words after a value are only its unit."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

# Each measure's spellings. A single letter counts only where it is set as text, since 4m may be four times m.
_PREFIXES = "p pico|n nano|u micro|m milli|c centi|d deci|k kilo|M mega|G giga|T tera"
_METRIC = """
    m meter metre|g gram|s second sec|L liter litre l|N newton|J joule|W watt|V volt|A ampere amp|ohm ohm|Hz hertz
    |Pa pascal|C coulomb|F farad|H henry|T tesla|S siemens|K kelvin|mol mole|M molar|eV electronvolt|cal calorie|B byte
"""
_OTHERS = """
    in inch inches|ft foot feet|yd yard|mi mile|lb pound|oz ounce|t ton tonne|gal gallon|min minute|h hr hour|day|week
    |month|yr year|deg degree|rad radian|mph|am|pm|dollar usd|cent|% percent pct|atm atmosphere|light|nautical|fluid
"""
_MEASURE = {
    prefix + word: prefixes[0] + words[0]
    for prefixes in [[""], *map(str.split, _PREFIXES.split("|"))]
    for words in map(str.split, _METRIC.split("|"))
    for prefix, word in product(prefixes, words)
    if prefix == prefixes[0] or word != words[0] or word == "ohm"
}
_MEASURE |= {word: words[0] for words in map(str.split, _OTHERS.split("|")) for word in words}
_SPELT_OUT = {"mph": "mi / h", "kph": "km / h", "Nm": "N m", "kWh": "kW h", "per": "/"}
_SCALES = {"C": "celsius", "F": "fahrenheit"}
_POWER_BEFORE = {"sq": 2, "square": 2, "cubic": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_MEANINGFUL = """
    and or not no nor but perhaps maybe possibly probably either least most more less fewer than over under above below
    plus minus negative times divided half halves twice double triple root factorial if unless when for
    zero one two three four five six seven eight nine eleven twelve is are wrong incorrect except to
    doubled tripled quadrupled halved negated inverted inverse reciprocal repeating recurring power gross bn
"""
_MONTHS = "january february march april may june july august september october november december"
MEANINGFUL = frozenset(f"{_MEANINGFUL} {_MONTHS}".split())  # these change or hedge a value, so they are never a unit
# What is counted, though it has no plural in s.
_COUNTED = re.compile(r"\w+s|\w*(?:people|children|men|fish|teeth|geese|mice|dice|sheep|deer|yuan|yen|euro|unit)")
_NUMERAL = re.compile(
    r"(?:third|quarter|(?:four|fif|six|seven|eigh|nin|eleven|twelf)th|ten(?:th)?|dozen|lakh|crore"
    r"|(?:twen|thir|four|for|fif|six|seven|eigh|nine)(?:teen(?:th)?|ty|tieth)|(?:hundred|thousand|[a-z]+ill?i[oa][nr])(?:th)?)s?"
    r"|mill?[iho]\w*(?:nen|nes|ni|oes|rds?|rden)|\w+wards?|tops"
)
_BARE = {"or", "and", "if", "for", "not", "cm", "km", "mm", "dm", "kg", "ml", "mL", "ft", "hr", "lb", "oz", "sq", "of"}


def is_bare_word(letters: str, spaced: bool, follows_a_value: bool) -> bool:
    """Outside \\text, letters are a product unless they read as a word: `5 apples`, but not `2 xyz`."""
    if letters in _BARE or letters in ("AM", "PM", "am", "pm"):
        return follows_a_value or letters in ("or", "and", "if", "for", "not")
    if len(letters) < 3 or not spaced or not letters[1:].islower():
        return False
    alphabetical = list(letters) == sorted(set(letters))
    word = letters.lower()
    known = word in _MEASURE or word in _SPELT_OUT or word in MEANINGFUL or bool(_NUMERAL.fullmatch(word))
    return known or (len(letters) > 3 - follows_a_value and not alphabetical and bool(re.search("[aeiou]", letters)))


def is_measure(word: str) -> bool:
    return word in _MEASURE


def changes_the_value(words: Sequence[str]) -> bool:
    """As `fifths` does. `4 squared` is 16, though `4 cm squared` is 4, and `4k` is 4000."""
    lowered = [word.lower() for word in words]
    if list(words) == ["k"] or (lowered[0] in _POWER_AFTER and len(words) == 1):
        return True
    return any(word in MEANINGFUL or _NUMERAL.fullmatch(word) for word in lowered)


def same_unit(first: Sequence[str], second: Sequence[str]) -> bool:
    """A unit may be left out, but an answer may add only a measure or things that are counted.

    Two must name the same measures, and one's other words must be among the other's.
    """
    if not first or not second:
        return not second or any(
            word.isdigit() or _measure(word) or _COUNTED.fullmatch(word.lower()) for word in second
        )
    (measures, words) = _read_unit(first)
    (their_measures, theirs) = _read_unit(second)
    return measures == their_measures and (words <= theirs or theirs <= words)


def _measure(word: str) -> str:
    """Its symbol, or nothing. The case of a symbol counts: mW is not MW."""
    if word in _MEASURE:
        return _MEASURE[word]
    lowered = word.lower()
    if len(word) > 2 or word.islower() or lowered in ("km", "cm", "kg", "ft", "am", "pm"):
        measure = _MEASURE.get(lowered) or _MEASURE.get(lowered.removesuffix("s"), "")
        if measure or len(word) > 3 or (word.islower() and len(word) > 2) or word in ("a", "an", "of"):
            return measure
    return word


def _read_unit(unit: Sequence[str]) -> tuple[dict[str, int], set[str]]:
    """The power of each measure, and the other words. A power of one of those, as in `square units`, has no name."""
    text = " ".join(_SPELT_OUT.get(word, word) for word in unit)
    text = re.sub(r"\b(?:deg|degrees?) ([CF])\b", lambda found: _SCALES[found[1]], text)
    text = re.sub(r"(?i)\b(?:degrees? )?(celsius|fahrenheit)", r"deg \1", text)
    powers: Counter[str] = Counter()
    others = set()
    sign = 1
    before = 1
    for word, after in re.findall(r"(\w+|[/%])(?: (squared|cubed|(?:- )?\d)\b)?", text):
        if word == "/":
            sign = -1
        elif word.lower() in _POWER_BEFORE:
            before = _POWER_BEFORE[word.lower()]
        else:
            power = sign * before * (_POWER_AFTER.get(after) or int(after.replace(" ", "") or 1))
            before = 1
            measure = word if word.isdigit() else _measure(word)
            if measure or power != 1:
                powers[measure] += power
            if not measure:
                others.add(word.lower().removesuffix("s"))
    return dict(powers), others
