"""Decides which runs of letters are words, and which words after a value are only its unit.

Only a known word is a unit. Any other, in any language, may be a scale or a hedge, so it stays part of the value.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product

# In these tables, | separates the entries, and each entry lists the spellings of one prefix or unit, its symbol first.
# A single letter is a unit only inside \text, since 4m may be four times m.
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
# This maps each spelling of a unit to its symbol, such as kilometre to km.
_SYMBOL_OF = {
    prefix + word: prefixes[0] + words[0]
    for prefixes in [[""], *map(str.split, _PREFIXES.split("|"))]
    for words in map(str.split, _METRIC.split("|"))
    for prefix, word in product(prefixes, words)
    if prefix == prefixes[0] or word != words[0] or word == "ohm"
}
_SYMBOL_OF |= {word: words[0] for words in map(str.split, f"{_OTHERS}|{_CURRENCIES}".split("|")) for word in words}
_EXPANSIONS = {"mph": "mi / h", "kph": "km / h", "Nm": "N m", "kWh": "kW h", "per": "/"}
_TEMPERATURES = {"C": "celsius", "F": "fahrenheit"}
_POWER_BEFORE = {"sq": 2, "square": 2, "cubic": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
# These are countable things and other words that do not change the value before them.
_NEUTRAL = """
    unit item piece people person men women children student boy girl player worker way point step game book page card
    ticket coin marble ball toy apple orange onion egg cookie slice cup jar bag box bottle car tree flower animal dog
    cat fish side edge face vertices solution integer number multiple digit term share atom molecule electron each old
    of total per square sq cubic squared cubed celsius fahrenheit año día hora metro persona jahre tage stunden an jour
    heure 个 人 天 年 岁 次 种 只 本 件 条 张 名 лет 個 개 명 remaining long tall wide away word value
    divisor arrangement percentage photon solar mass magnitude
"""
_NEUTRAL_WORDS = set(_NEUTRAL.split())
_CURRENCY_WORDS = set(re.findall(r"\w+", _CURRENCIES))
# After a container, a weight or a volume, any word names the contents, as in 26 jars of honey.
_CONTENTS = re.compile(r"\b((?:piece|slice|cup|jar|bag|box|bottle|kg|\w*gram|\w*liter|pound|ounce|gallon)e?s?) of \w+$")
# These known words change the value if they directly follow it: 4k is 4000, 4 squared is 16, and 4 K shares are 4000.
_SCALE = re.compile(r"(?:[kMB]|MM|squared|cubed)\b|[KTm] (?!squared|cubed)[a-z]{4}")
CONNECTIVES = {"or", "and", "if", "for", "not"}
_SHORT_WORDS = {"am", "pm", "AM", "PM", "cm", "km", "mm", "dm", "kg", "ml", "mL", "ft", "hr", "lb", "oz", "sq", "of"}


def is_bare_word(letters: str, spaced: bool, follows_value: bool) -> bool:
    r"""Return whether a run of letters outside `\text` is a word, as in `5 apples`, or a product, as in `2 xyz`.

    `spaced` says that the letters start the text or follow a space or an opening parenthesis.
    """
    if letters in CONNECTIVES or not letters.isascii():
        return True
    if len(letters) < 3 or not spaced or not letters[1:].islower():
        return (letters in _SHORT_WORDS and follows_value) or is_currency(letters)
    alphabetical = list(letters) == sorted(set(letters))
    pronounceable = len(letters) > 3 - follows_value and not alphabetical and bool(re.search("[aeiou]", letters))
    return pronounceable or letters.lower() in _SYMBOL_OF or letters in _EXPANSIONS


def is_currency(word: str) -> bool:
    return _unit_symbol(word) in _CURRENCY_WORDS


def is_unit(words: Sequence[str]) -> bool:
    """Return whether all the words are known, and do not change the value that they follow."""
    text = _CONTENTS.sub(r"\1", " ".join(words))
    return all(map(_is_known, text.split())) and not _SCALE.match(text)


def _is_known(word: str) -> bool:
    forms = {word.lower().removesuffix(plural) for plural in ("", "s", "es")}
    return _unit_symbol(word) in _SYMBOL_OF or word in _EXPANSIONS or not forms.isdisjoint(_NEUTRAL_WORDS)


def same_unit(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two units agree, or one of them is left out.

    Two units agree if they have the same symbols with the same powers, and the remaining words of one include those of
    the other.
    """
    powers, words = _parse_unit(first)
    other_powers, other_words = _parse_unit(second)
    if first and second:
        return powers == other_powers and (words <= other_words or other_words <= words)
    factors = [symbol for symbol, power in (powers | other_powers).items() if power > 0]
    return len(factors) < 2 or not any(map(is_currency, factors))  # In $8 m, the m is a scale.


def _unit_symbol(word: str) -> str:
    """Return the symbol of the unit that a word names. Symbols are case-sensitive, so mW is not MW.

    An unknown word that is short enough to be a symbol is returned unchanged. Any other word gives "".
    """
    if word in _SYMBOL_OF:
        return _SYMBOL_OF[word]
    lowered = word.lower()
    if len(word) > 2 or word.islower() or lowered in ("km", "cm", "kg", "ft", "am", "pm"):
        symbol = _SYMBOL_OF.get(lowered) or _SYMBOL_OF.get(lowered.removesuffix("s"), "")
        if symbol or len(word) > 3 or (word.islower() and len(word) > 2) or word in ("a", "an", "of"):
            return symbol
    return word


def _parse_unit(unit: Sequence[str]) -> tuple[dict[str, int], set[str]]:
    """Return the power of each symbol in a unit, and the set of its words that have no symbol.

    The power of a word without a symbol, as in `square units`, is stored under the key "".
    """
    text = " ".join(_EXPANSIONS.get(word, word) for word in unit)
    text = re.sub(r"\b(?:deg|degrees?) ([CF])\b", lambda match: _TEMPERATURES[match[1]], text)
    text = re.sub(r"(?i)\b(?:degrees? )?(celsius|fahrenheit)", r"deg \1", text)
    powers: Counter[str] = Counter()
    other_words = set()
    sign = 1
    leading_power = 1
    for word, exponent in re.findall(r"(\w+|[/%])(?: (squared|cubed|(?:- )?\d)\b)?", text):
        if word == "/":
            sign = -1
        elif word.lower() in _POWER_BEFORE:
            leading_power = _POWER_BEFORE[word.lower()]
        else:
            power = sign * leading_power * (_POWER_AFTER.get(exponent) or int(exponent.replace(" ", "") or 1))
            leading_power = 1
            symbol = _unit_symbol(word)
            if symbol or power != 1:
                powers[symbol] = power if is_currency(word) else powers[symbol] + power  # $5 USD names it twice.
            if not symbol:
                other_words.add(word.lower().removesuffix("s"))
    return dict(powers), other_words
