"""Reads a set of real numbers as intervals, however it is written."""

import re
from functools import reduce
from itertools import product
from typing import NamedTuple

from tango_fast.grading.expression import NoValue, is_letter
from tango_fast.grading.spelling import AND, OR, WORD, Tokens, is_enclosed, split
from tango_fast.grading.structure import FLIPPED, cells, is_finite_set, items
from tango_fast.grading.values import is_constant, real, same_value, variables

_BELOW_ALL = ("-", r"\infty")
_ABOVE_ALL = (r"\infty",)
_REALS = (r"\mathbb", "{", "R", "}")
_EXCEPT = {r"\setminus", WORD + "except", WORD + "excluding"}
_MOST_PAIRS = 24  # of intervals to intersect; a longer list of exceptions is compared as a list


class Interval(NamedTuple):
    name: str  # of its variable, if it was written with one
    brackets: str
    low: Tokens
    high: Tokens


def as_intervals(tokens: Tokens) -> list[Interval]:
    """Empty if this is no set of real numbers, or one whose ends cannot be put in order."""
    try:
        return _intervals(tokens)
    except NoValue:
        return []


def _intervals(tokens: Tokens) -> list[Interval]:
    if tokens[-1:] == (",",):
        tokens = tokens[:-1]
    if tokens[1:2] in ((r"\in",), (r"\notin",)) and is_letter(tokens[0]) and not split(tokens, {",", AND, OR})[1]:
        members = _intervals(tokens[2:])
        if members and tokens[1] == r"\notin":
            members = reduce(_intersection, map(_complement, members))
        return [member._replace(name=tokens[0]) for member in members]
    if tokens[:4] == _REALS and len(tokens) > 5 and is_letter(tokens[4]):  # all real x except 0; all real x > 0
        return _intervals((*_REALS, *tokens[5:]) if tokens[5] in _EXCEPT else tokens[4:])
    if tokens[:6] == (*_REALS, "-", r"\{"):
        tokens = (*_REALS, r"\setminus", *tokens[5:])
    parts, marks = split(tokens, _EXCEPT)
    if len(marks) == 1:
        points = re.sub(rf"{WORD}for |\b[a-z] = ", "", " ".join(parts[1])).split()  # except for x = 1 and x = 2
        left_out = _single(parts[1]) if is_enclosed(parts[1]) else _single((r"\{", *points, r"\}"))
        return left_out and reduce(_intersection, map(_complement, left_out), _intervals(parts[0]))
    parts, marks = split(tokens, {r"\cup", OR})
    if marks:
        unions = [_intervals(part) for part in parts]
        return [each for union in unions for each in union] if all(unions) else []
    parts, marks = split(tokens, {r"\cap"})
    if marks:
        return reduce(_intersection, map(_intervals, parts))
    conditions = items(tokens)
    if len(conditions) > 1 and not is_finite_set(tokens):
        return _all_of(conditions) if r"\pm" not in tokens or r"\ne" in tokens else []
    return _single(tokens)


def _single(tokens: Tokens) -> list[Interval]:
    if tokens in (_REALS, (*_REALS, "^", "+")):
        return [Interval("", "()", _BELOW_ALL if tokens == _REALS else ("0",), _ABOVE_ALL)]
    if tokens[:1] == (r"\{",) and is_enclosed(tokens) and len(tokens) > 4 and is_letter(tokens[1]):
        (head, *_), marks = split(tokens[1:-1], {"|", ":"})
        if marks:
            parts = _intervals(tokens[len(head) + 2 : -1])
            if len(head) > 1:  # {x ∈ R | ...}
                parts = parts if head[1:] == (r"\in", *_REALS) else _intersection(_intervals(head), parts)
            return [each._replace(name="") for each in parts] if all(each.name == tokens[1] for each in parts) else []
    kind, ends = cells(tokens)
    if kind in ("()", "(]", "[)", "[]") and len(ends) == 2 and tokens[0] in "([" and is_enclosed(tokens):
        return [Interval("", kind, *ends)]
    if is_finite_set(tokens):
        return [Interval("", "[]", item, item) for item in items(tokens)]
    return _inequality(tokens)


def _inequality(tokens: Tokens) -> list[Interval]:
    sides, marks = split(tokens, set(FLIPPED))
    if marks and set(marks) <= {">", r"\ge"}:
        sides = sides[::-1]
        marks = [FLIPPED[mark] for mark in reversed(marks)]
    if marks in (["<"], [r"\le"]) and "|" in tokens and "z" not in tokens:  # |z| < 1 is usually a complex disc.
        return _solve_absolute_value(sides, marks[0])
    if len(sides) == 2 and len(sides[0]) == 1 and is_letter(sides[0][0]) and is_constant(sides[1]):
        if marks == [r"\ne"]:
            return _complement(Interval(sides[0][0], "[]", sides[1], sides[1]))
        sides = [_BELOW_ALL, *sides]
        marks = ["<", *marks]
    elif len(sides) == 2 and is_constant(sides[0]):
        sides = [*sides, _ABOVE_ALL]
        marks = [*marks, "<"]
    if len(sides) != 3 or not set(marks) <= {"<", r"\le"} or len(sides[1]) != 1 or not is_letter(sides[1][0]):
        return []
    return [Interval(sides[1][0], "(["[marks[0] != "<"] + ")]"[marks[1] != "<"], sides[0], sides[2])]


def _solve_absolute_value(sides: list[Tokens], mark: str) -> list[Interval]:
    """Return the solutions of |ax + b| < r or of r < |ax + b|."""
    within = sides[0][:1] == ("|",)
    bars, radius = sides if within else sides[::-1]
    inner = bars[1:-1]
    names = variables(inner)
    if bars != ("|", *inner, "|") or len(names) != 1 or real(radius) <= 0:
        return []
    name = names.pop()
    at_0, at_1 = (_substituted(inner, name, number) for number in "01")
    slope = ("(", *at_1, "-", *at_0, ")")
    if not same_value(inner, (*slope, name, "+", *at_0)):
        return []
    ends = sorted((("(", sign, "(", *radius, ")", "-", *at_0, ")", "/", *slope) for sign in "+-"), key=real)
    between = Interval(name, "()" if (mark == "<") == within else "[]", *ends)
    return [between] if within else _complement(between)


def _substituted(tokens: Tokens, name: str, number: str) -> Tokens:
    return ("(", *(part for token in tokens for part in (("(", number, ")") if token == name else (token,))), ")")


def _all_of(conditions: list[Tokens]) -> list[Interval]:
    """Of conditions on one variable. In `x ≠ 1, 2` the second goes on from the first."""
    sets = []
    for place, condition in enumerate(conditions):
        if place and conditions[place - 1][1:2] == (r"\ne",) and is_constant(condition):
            conditions[place] = (*conditions[place - 1][:2], *condition)
        sets.append(_intervals(conditions[place]))
        if not sets[-1] or not (sets[-1][0].name or condition == _REALS):
            return []
    return reduce(_intersection, sets)


def _complement(interval: Interval) -> list[Interval]:
    below = Interval(interval.name, "()" if interval.brackets[0] == "[" else "(]", _BELOW_ALL, interval.low)
    above = Interval(interval.name, "()" if interval.brackets[1] == "]" else "[)", interval.high, _ABOVE_ALL)
    return [each for each in (below, above) if real(each.low) < real(each.high)]


def _intersection(first: list[Interval], second: list[Interval]) -> list[Interval]:
    if len({each.name for each in (*first, *second)} - {""}) > 1 or len(first) * len(second) > _MOST_PAIRS:
        raise NoValue
    found = []
    for pair in product(first, second):
        starts = max(pair, key=lambda each: (real(each.low), each.brackets[0] == "("))
        ends = min(pair, key=lambda each: (real(each.high), each.brackets[1] == "]"))
        shared = Interval(pair[0].name or pair[1].name, starts.brackets[0] + ends.brackets[1], starts.low, ends.high)
        if real(shared.low) < real(shared.high) or (shared.brackets == "[]" and same_value(shared.low, shared.high)):
            found.append(shared)
    return found
