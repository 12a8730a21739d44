"""Compares answers by their structure: lists, relations, sets and tuples, down to values with units.

Each level accounts for all its tokens. What it cannot read matches only the same spelling.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from tango_fast.grading.spelling import WORD, Tokens, is_enclosed, is_number, readings, spelling, split
from tango_fast.grading.values import NoValue, is_letter, nearly, same_relation, same_value, variables
from tango_fast.grading.words import MEANINGFUL, same_unit
from tango_fast.text.parsing import answer_boxes, listed_gold

_AND, _OR = WORD + "and", WORD + "or"
_FLIPPED = {"=": "=", r"\approx": r"\approx", r"\ne": r"\ne", "<": ">", ">": "<", r"\le": r"\ge", r"\ge": r"\le"}
_EQUAL, _ORDER = {"=", r"\approx"}, {"<", ">", r"\le", r"\ge"}
_BELOW_ALL, _ABOVE_ALL = ("-", r"\infty"), (r"\infty",)
_IN_Z = (r"\in", r"\mathbb", "{", "Z", "}")
_PHRASE = re.compile(
    r"(?:\\(?:text|textbf|mathrm|mathbf)\s*\{|[\s$]|\\[ !])*+([^\W\d_]{2,}(?:[ '-][^\W\d_]{2,})*)[\s$}.]*"
)
_SAME_WORD = {"yes": "true", "no": "false"}
_LONGEST = 5000  # characters; a longer answer matches only itself


def is_correct(gold: str, boxes: list[str]) -> bool:
    """Whether the last box is the gold answer, or the boxes together are where the gold is a list."""
    if (answer := boxes[-1]) == (gold := gold.strip()):
        return True
    if max(len(gold := listed_gold(gold)), len(answer)) > _LONGEST:
        return False
    if (words := _PHRASE.fullmatch(gold)) and (others := _PHRASE.fullmatch(answer)):  # as a product, cat would be act
        return len({_SAME_WORD.get(each, each) for each in (words[1].casefold(), others[1].casefold())}) == 1
    golds, candidates = readings(gold), [answer]
    if len(boxes) > 1 and sum(map(len, boxes)) < _LONGEST and len(_items(golds[0])) > 1:
        candidates += {", ".join(each) for each in (filter(None, boxes), dict.fromkeys(filter(None, boxes)))}
    if words and golds[0][:1] not in ((r"\pi",), (r"\infty",)):
        return any(spelling(golds[0]) == spelling(each) for each in readings(answer))
    pairs = (pair for each in candidates for pair in product(golds, readings(each)))
    return any(found and (same(expected, found) or _same_option(expected, found)) for expected, found in pairs)


def accepts_itself(gold: str) -> bool:
    """A gold with a stray brace, say, cannot be put in a box."""
    if not re.search(r"[{}\\<]", gold):
        return True
    return bool(found := answer_boxes(f"\\boxed{{{gold}}}")) and is_correct(gold, found)


def _same_option(gold: Tokens, answer: Tokens) -> bool:
    """The answer may go on to spell the option out, as in `(B) 23`, if it names no other."""
    option, found = (re.match(r"\(?([A-Ja-j])(?:\)|$|[.:](?!\[\d))(.*)", spelling(each)) for each in (gold, answer))
    if not (option and found) or option[2] or option[1].upper() != found[1].upper():
        return False
    others = any(re.fullmatch(f"{WORD}?[A-J]", token) or token[1:] in MEANINGFUL for token in answer[2:])
    return not found[2] or (option[1].isupper() and not others and found[2][0] not in "^+/\\(")


def same(gold: Tokens, answer: Tokens) -> bool:
    if spelling(gold) == spelling(answer):
        return True
    if not gold or not answer:
        return False
    if (gold[-5:] == _IN_Z) != (answer[-5:] == _IN_Z):  # that k is any whole number may go without saying
        return same(_unquantified(gold), _unquantified(answer))
    if (expected := _as_intervals(gold)) and (found := _as_intervals(answer)):
        names = {each.name for each in (*expected, *found)} - {""}
        if len(names) <= 1 and _unordered(expected, found, _same_interval):
            return True
    if len(_items(gold)) > 1 or len(_items(answer)) > 1:
        return _same_list(gold, answer)
    (gold,), (answer,) = _items(gold), _items(answer)
    if split(gold, set(_FLIPPED))[1] or split(answer, set(_FLIPPED))[1]:
        return _same_relation(gold, answer)
    (kind, expected_cells), (other_kind, cells) = _cells(gold), _cells(answer)
    if kind or other_kind:
        return kind == other_kind and _ordered(expected_cells, cells)
    return _same_quantity(gold, answer)


def _unquantified(tokens: Tokens) -> Tokens:
    if tokens[-5:] != _IN_Z:
        return tokens
    return tokens[:-7] if tokens[-7:-6] in ((",",), (WORD + "for",), (WORD + "where",)) else ()


def _ordered(golds: Sequence[Tokens], answers: Sequence[Tokens]) -> bool:
    return len(golds) == len(answers) and all(map(same, golds, answers))


def _unordered(golds: Sequence[Any], answers: Sequence[Any], equal: Callable[[Any, Any], bool] = same) -> bool:
    left = list(answers)
    for gold in golds if len(golds) == len(left) else ():
        if (match := next((n for n, answer in enumerate(left) if equal(gold, answer)), None)) is None:
            return False
        del left[match]
    return not left


def _items(tokens: Tokens) -> list[Tokens]:
    """Of a list or a finite set, with each ± spelt out."""
    if tokens[:1] == (r"\{",) and tokens[-1] == r"\}" and is_enclosed(tokens) and len(tokens) > 2 and "|" not in tokens:
        tokens = tokens[1:-1]
    items = []
    for item in filter(None, split(tokens, {",", ";", _AND, _OR})[0]):
        signs = ({r"\pm": "+", r"\mp": "-"}, {r"\pm": "-", r"\mp": "+"}) if item.count(r"\pm") == 1 else ({},)
        items += [tuple(sign.get(token, token) for token in item) for sign in signs]
    return items or [tokens]


def _same_list(gold: Tokens, answer: Tokens) -> bool:
    expected, found = _items(gold), _items(answer)
    if len(expected) == 1 or len(found) == 1:  # the other may be the same things as a tuple, perhaps a named one
        expected, found = (items if len(items) > 1 else _tuple_items(items[0]) for items in (expected, found))
        return len(expected) > 1 and _ordered(expected, found)
    if _ORDER & set(gold) and (_OR in gold) != (_OR in answer) and _AND in (*gold, *answer):
        return False
    names = [{sides[0] for item in items if len(sides := split(item, {"="})[0]) > 1} for items in (expected, found)]
    if len(names[0]) > 1 and not names[1]:  # x = 1, y = 2 is not 2, 1
        return _ordered(expected, found)
    return _unordered(expected, found)


def _tuple_items(tokens: Tokens) -> list[Tokens]:
    *names, values = (_cells(side) for side in split(tokens, {"="})[0])
    if values[0] != "()":
        return []
    named = names and len(names[0][1]) == len(values[1])
    return [(*name, "=", *value) for name, value in zip(names[0][1], values[1], strict=True)] if named else values[1]


def _cells(tokens: Tokens) -> tuple[str, list[Tokens]]:
    """What kind of ordered thing this is, if any, and its parts."""
    if tokens[:1] == (r"\begin",) and r"\end" in tokens and "}" in tokens:
        name, end = spelling(tokens[: tokens.index("}")]), len(tokens) - 1 - tokens[::-1].index(r"\end")
        rows = [split(row, {"&"})[0] for row in split(tokens[tokens.index("}") + 1 : end], {"\\\\"})[0] if row]
        if tokens.index("}", end) == len(tokens) - 1 if "}" in tokens[end:] else False:
            kind = "matrix" if re.search("[pb{]matrix", name) else name
            vector = kind == "matrix" and {len(row) for row in rows} == {1}
            return "()" if vector else f"{kind} {list(map(len, rows))}", [cell for row in rows for cell in row]
    if is_enclosed(tokens) and len(parts := split(tokens[1:-1], {",", ";"})[0]) > 1:
        return "()" if tokens[0] == r"\langle" else tokens[0] + tokens[-1], parts
    if len(parts := split(tokens, {":"})[0]) > 2:
        return "ratio", parts
    return "", []


def _is_name(tokens: Tokens) -> bool:
    """Such as x, f(3), (a, b) or S_{cone}, rather than something computed."""
    computed = split(tokens, {"+", "-", "^", "/", r"\cdot", r"\frac", r"\sqrt"})[1]
    return bool(tokens) and not computed and not is_number(tokens[0])


def _is_constant(tokens: Tokens) -> bool:
    try:
        return not variables(tokens)
    except NoValue:
        return False


def _results(sides: Sequence[Tokens], marks: Sequence[str]) -> list[Tokens]:
    """What a chain of equalities gives as the answer. Nothing, if it is false on its face or states a condition."""
    if not set(marks) <= _EQUAL:
        return []
    for left, mark, right in zip(sides, marks, sides[1:], strict=False):
        checkable = _is_constant(left) and _is_constant(right) and not _is_name(left)
        if checkable and not (same_value(left, right) if mark == "=" else nearly(left, right)):
            return []
    if len(sides) == 2 and sides[1] == ("0",) and not _is_name(sides[0]) and not _is_constant(sides[0]):
        return []
    return (
        [sides[-1], sides[-2]]
        if r"\approx" in marks[-1:] and (len(sides) > 2 or _is_constant(sides[0]))
        else [sides[-1]]
    )


def _same_relation(gold: Tokens, answer: Tokens) -> bool:
    (sides, marks), (theirs, their_marks) = (split(each, set(_FLIPPED)) for each in (gold, answer))
    if len(sides) != len(theirs):
        if marks and not (_is_name(sides[0]) or _is_constant(sides[0])):
            return False
        if marks and their_marks and spelling(sides[0]) != spelling(theirs[0]):
            return False
        return any(same(*pair) for pair in product(_results(sides, marks), _results(theirs, their_marks)))
    readings_of_it = [(theirs, their_marks), (theirs[::-1], [_FLIPPED[mark] for mark in reversed(their_marks)])]
    for found in (found for found, found_marks in readings_of_it if found_marks == marks):
        if "(" in sides[0] and _is_name(sides[0]) and spelling(sides[0]) != spelling(found[0]):
            continue  # h(0) is not 0 times h
        if _ordered(sides, found):
            return True
        if len(sides) == 2 and same_relation((sides[0], sides[1]), (found[0], found[1]), marks[0] in _ORDER):
            return True
    return False


class _Interval(NamedTuple):
    name: str  # of its variable, if it was written with one
    brackets: str
    low: Tokens
    high: Tokens


def _same_interval(gold: _Interval, answer: _Interval) -> bool:
    ends = (gold.low, answer.low), (gold.high, answer.high)
    return gold.brackets == answer.brackets and all(_same_quantity(*pair) for pair in ends)


def _as_intervals(tokens: Tokens) -> list[_Interval]:
    """A set of real numbers, however it is written; empty if this is none."""
    if spelling(tokens) == r"[\mathbb]{R}":
        return [_Interval("", "()", _BELOW_ALL, _ABOVE_ALL)]
    if (
        tokens[:1] == (r"\{",)
        and is_enclosed(tokens)
        and len(tokens) > 4
        and is_letter(tokens[1])
        and tokens[2] in "|:"
    ):
        parts = _as_intervals(tokens[3:-1])
        return [each._replace(name="") for each in parts] if all(each.name == tokens[1] for each in parts) else []
    if len(tokens) > 2 and is_letter(tokens[0]) and tokens[1] == r"\in":
        return [each._replace(name=tokens[0]) for each in _as_intervals(tokens[2:])]
    if len(parts_of_it := split(tokens, {r"\cup", _OR})[0]) > 1:
        unions = [_as_intervals(part[:-1] if part[-1:] == (",",) else part) for part in parts_of_it]
        return [each for union in unions for each in union] if all(unions) else []
    kind, ends = _cells(tokens)
    if kind in ("()", "(]", "[)", "[]") and len(ends) == 2 and tokens[0] in "([":
        return [_Interval("", kind, *ends)]
    if tokens[:1] == (r"\{",) and is_enclosed(tokens) and len(tokens) > 2 and "," not in tokens:
        return [_Interval("", "[]", tokens[1:-1], tokens[1:-1])]
    sides, marks = split(tokens, set(_FLIPPED))
    if marks and set(marks) <= {">", r"\ge"}:
        sides, marks = sides[::-1], [_FLIPPED[mark] for mark in reversed(marks)]
    if len(sides) == 2 and len(sides[0]) == 1 and is_letter(sides[0][0]) and _is_constant(sides[1]):
        if marks == [r"\ne"]:
            return [_Interval(sides[0][0], "()", *ends) for ends in ((_BELOW_ALL, sides[1]), (sides[1], _ABOVE_ALL))]
        sides, marks = [_BELOW_ALL, *sides], ["<", *marks]
    elif len(sides) == 2 and _is_constant(sides[0]):
        sides, marks = [*sides, _ABOVE_ALL], [*marks, "<"]
    if len(sides) != 3 or not set(marks) <= {"<", r"\le"} or len(sides[1]) != 1 or not is_letter(sides[1][0]):
        return []
    return [_Interval(sides[1][0], "(["[marks[0] != "<"] + ")]"[marks[1] != "<"], sides[0], sides[2])]


def _same_quantity(gold: Tokens, answer: Tokens) -> bool:
    (expected, unit), (found, their_unit) = _without_unit(gold), _without_unit(answer)
    if spelling(expected) == spelling(found):
        return same_unit(unit, their_unit)
    clocks = [re.fullmatch(r"\[0?(\d\d?)\]:\[(\d\d)\]", spelling(each)) for each in (expected, found)]
    if clocks[0] and clocks[1]:  # not the ratios that they spell
        return clocks[0].groups() == clocks[1].groups() and same_unit(unit, their_unit)
    if same_unit(unit, their_unit) and same_value(_as_fraction(expected), _as_fraction(found)):
        return True
    # 25% is also 0.25, and 90° also π/2.
    return bool(unit) != bool(their_unit) and bool({"%", "deg"} & {*unit, *their_unit}) and same_value(gold, answer)


def _as_fraction(tokens: Tokens) -> Tokens:
    parts = split(tokens, {":"})[0]
    return ("(", *parts[0], ")", "/", "(", *parts[1], ")") if len(parts) == 2 else tokens


def _without_unit(tokens: Tokens) -> tuple[Tokens, list[str]]:
    """A unit is the words at the end, if they hold no number but a power and say nothing of the value."""
    if tokens[-1:] == ("%",) and tokens.count("%") == 1:
        return tokens[:-1], ["%"]
    if tokens[-2:] == ("^", r"\circ") and not any(token[0] == "\\" and token != r"\frac" for token in tokens[:-2]):
        return tokens[:-2], ["deg"]
    if len(tokens) > 2 and is_number(tokens[0]) and tokens[1] == "_":  # a number's base
        with suppress(ValueError):
            return tokens[:1], [str(int("".join(tokens[2:]).strip("{}")))]
    parts, words = split(tokens, {token for token in tokens if token[0] == WORD})
    start = len(parts[0]) if words else len(tokens)
    if not words and tokens[-1:] == (")",) and "(" in tokens:  # 17 (marbles)
        start = len(tokens) - 1 - tokens[::-1].index("(")
    rest = tokens[start:]
    unit = [token.removeprefix(WORD) for token in rest if token not in ("(", ")", "{", "}", "^", ".", r"\cdot")]
    plain = all(
        token[0] == WORD
        or token in ("(", ")", "{", "}", "/", "^", ".", "-", r"\cdot")
        or ("^" in rest[max(0, n - 3) : n] and token in "123")
        for n, token in enumerate(rest)
    )
    if start and plain and any(token[0] == WORD for token in rest) and not MEANINGFUL & {word.lower() for word in unit}:
        return tokens[:start], unit
    return tokens, []
