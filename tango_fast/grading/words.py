"""Decides which letters are words, and which words after a value are only its unit.

Only a known word is a unit. Any other, in any language, may be a scale or a hedge, so it stays part of the value.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

# Each measure's spellings. A single letter counts only where it is set as text, since 4m may be four times m.
_PREFIXES = "f femto|p pico|n nano|u micro|m milli|c centi|d deci|k kilo|M mega|G giga|T tera"
_METRIC = """
    m meter metre|g gram|s second sec|L liter litre l|N newton|J joule|W watt|V volt|A ampere amp|ohm ohm|Hz hertz
    |Pa pascal|C coulomb|F farad|H henry|T tesla|S siemens|K kelvin|mol mole|M molar|eV electronvolt|cal calorie|B byte
    |Wb weber|Gy gray|Sv sievert|Bq becquerel|Ci curie|Da dalton|pc parsec|bar|bit|rad radian
"""
_CURRENCIES = """
    dollar usd|euro eur|gbp|yen jpy|yuan cny rmb 元|rupee inr|won krw|ruble rub|peso|cent|chf|cad|aud|hkd|sgd|mxn|brl
"""
_OTHERS = """
    in inch inches|ft foot feet|yd yard|mi mile|lb pound|oz ounce|t ton tonne|gal gallon|min minute|h hr hour|day|week
    |month|yr year|deg degree|mph|am|pm|% percent pct|atm atmosphere|light|nautical|fluid|Å angstrom|cd|sr|erg|dyn dyne
    |torr|mmHg|psi|rpm|ppm|amu|AU au|ly|hp|gauss|lux lx|acre|ha hectare|米|厘米|千米|克|秒|分钟|小时|度
    |qt quart|pint|tsp teaspoon|tbsp tablespoon|cc|knot|rev revolution|arcsec arcsecond|arcmin arcminute|Myr|Gyr|dB
"""
_MEASURE = {
    prefix + word: prefixes[0] + words[0]
    for prefixes in [[""], *map(str.split, _PREFIXES.split("|"))]
    for words in map(str.split, _METRIC.split("|"))
    for prefix, word in product(prefixes, words)
    if prefix == prefixes[0] or word != words[0] or word == "ohm"
}
_MEASURE |= {word: words[0] for words in map(str.split, f"{_OTHERS}|{_CURRENCIES}".split("|")) for word in words}
_SPELT_OUT = {"mph": "mi / h", "kph": "km / h", "Nm": "N m", "kWh": "kW h", "per": "/"}
_TEMPERATURES = {"C": "celsius", "F": "fahrenheit"}
_POWER_BEFORE = {"sq": 2, "square": 2, "cubic": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
# Things that are counted, and other words that leave a value as it is.
_HARMLESS = """
    unit item piece people person men women children student boy girl player worker way point step game book page card
    ticket coin marble ball toy apple orange onion egg cookie slice cup jar bag box bottle car tree flower animal dog
    cat fish side edge face vertices solution integer number multiple digit term share atom molecule electron each old
    of total per square sq cubic squared cubed celsius fahrenheit año día hora metro persona jahre tage stunden an jour
    heure 个 人 天 年 岁 次 种 只 本 件 条 张 名 лет 個 개 명 remaining long tall wide away word value
    divisor arrangement percentage photon solar mass magnitude
"""
_HARMLESS_WORDS = set(_HARMLESS.split())
_CURRENCY_WORDS = set(re.findall(r"\w+", _CURRENCIES))
# After a container, a weight or a volume, any word names the contents, as in 26 jars of honey.
_CONTENTS = re.compile(r"\b((?:piece|slice|cup|jar|bag|box|bottle|kg|\w*gram|\w*liter|pound|ounce|gallon)e?s?) of \w+$")
# Known words that change the value where they come first: 4k is 4000, 4 squared is 16, and 4 K shares are 4000.
_SCALE = re.compile(r"(?:[kMB]|MM|squared|cubed)\b|[KTm] (?!squared|cubed)[a-z]{4}")
CONNECTIVES = {"or", "and", "if", "for", "not"}
_BARE = {"am", "pm", "AM", "PM", "cm", "km", "mm", "dm", "kg", "ml", "mL", "ft", "hr", "lb", "oz", "sq", "of"}


def is_bare_word(letters: str, spaced: bool, follows_a_value: bool) -> bool:
    """Outside \\text, letters are a product unless they read as a word: `5 apples`, but not `2 xyz`."""
    if letters in CONNECTIVES or not letters.isascii():
        return True
    if len(letters) < 3 or not spaced or not letters[1:].islower():
        return (letters in _BARE and follows_a_value) or is_currency(letters)
    alphabetical = list(letters) == sorted(set(letters))
    pronounced = len(letters) > 3 - follows_a_value and not alphabetical and bool(re.search("[aeiou]", letters))
    return pronounced or letters.lower() in _MEASURE or letters in _SPELT_OUT


def is_currency(word: str) -> bool:
    return _measure(word) in _CURRENCY_WORDS


def is_unit(words: Sequence[str]) -> bool:
    """Return whether these words are all known to leave the value before them as it is."""
    text = _CONTENTS.sub(r"\1", " ".join(words))
    return all(map(_is_known, text.split())) and not _SCALE.match(text)


def _is_known(word: str) -> bool:
    forms = {word.lower().removesuffix(plural) for plural in ("", "s", "es")}
    return _measure(word) in _MEASURE or word in _SPELT_OUT or not forms.isdisjoint(_HARMLESS_WORDS)


def same_unit(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether one unit is left out, or both name the same measures and one has all the other's words."""
    (measures, words) = _read_unit(first)
    (their_measures, theirs) = _read_unit(second)
    if first and second:
        return measures == their_measures and (words <= theirs or theirs <= words)
    factors = [measure for measure, power in (measures | their_measures).items() if power > 0]
    return len(factors) < 2 or not any(map(is_currency, factors))  # In $8 m, the m is a scale.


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
    text = re.sub(r"\b(?:deg|degrees?) ([CF])\b", lambda found: _TEMPERATURES[found[1]], text)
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
            measure = _measure(word)
            if measure or power != 1:
                powers[measure] = power if is_currency(word) else powers[measure] + power  # $5 USD names it twice.
            if not measure:
                others.add(word.lower().removesuffix("s"))
    return dict(powers), others
