"""Parses a set of real numbers into intervals, whether it is written with brackets, inequalities or set operations."""

import re
from functools import reduce
from itertools import product
from typing import NamedTuple

from tango_fast.grading.expression import EvaluationError, is_letter
from tango_fast.grading.spelling import AND, OR, WORD, Tokens, is_enclosed, split
from tango_fast.grading.structure import FLIPPED, is_finite_set, list_items, split_cells
from tango_fast.grading.values import evaluate_real, find_variables, is_constant, same_value

_MINUS_INFINITY = ("-", r"\infty")
_INFINITY = (r"\infty",)
_REALS = (r"\mathbb", "{", "R", "}")
_EXCEPT = {r"\setminus", WORD + "except", WORD + "excluding"}
_MAX_PAIRS = 24  # At most this many pairs of intervals are intersected. More exceptions are compared as a list.


class Interval(NamedTuple):
    """An interval whose ends are unevaluated expressions. A single point is a closed interval with equal ends."""

    name: str  # This is the variable that the set was written with, or "".
    brackets: str  # This is "()", "(]", "[)" or "[]".
    low: Tokens
    high: Tokens


def parse_intervals(tokens: Tokens) -> list[Interval]:
    """Return the intervals whose union the tokens describe.

    The result is empty if they are not a set of real numbers, or if ends that must be put in order cannot be evaluated.
    """
    try:
        return _parse_set(tokens)
    except EvaluationError:
        return []


def _parse_set(tokens: Tokens) -> list[Interval]:
    """Parse membership, exceptions, unions, intersections and lists of conditions, recursively."""
    if tokens[-1:] == (",",):
        tokens = tokens[:-1]
    if tokens[1:2] in ((r"\in",), (r"\notin",)) and is_letter(tokens[0]) and not split(tokens, {",", AND, OR})[1]:
        members = _parse_set(tokens[2:])
        if members and tokens[1] == r"\notin":
            members = reduce(_intersect, map(_complement, members))
        return [member._replace(name=tokens[0]) for member in members]
    if tokens[:4] == _REALS and len(tokens) > 5 and is_letter(tokens[4]):
        # The answer reads "all real x except 0" or "all real x > 0".
        return _parse_set((*_REALS, *tokens[5:]) if tokens[5] in _EXCEPT else tokens[4:])
    if tokens[:6] == (*_REALS, "-", r"\{"):
        tokens = (*_REALS, r"\setminus", *tokens[5:])
    parts, operators = split(tokens, _EXCEPT)
    if len(operators) == 1:
        # Reduce "for x = 1 and x = 2" to "1 and 2".
        points = re.sub(rf"{WORD}for |\b[a-z] = ", "", " ".join(parts[1])).split()
        excluded = _parse_simple_set(parts[1]) if is_enclosed(parts[1]) else _parse_simple_set((r"\{", *points, r"\}"))
        return excluded and reduce(_intersect, map(_complement, excluded), _parse_set(parts[0]))
    parts, operators = split(tokens, {r"\cup", OR})
    if operators:
        unions = [_parse_set(part) for part in parts]
        return [interval for union in unions for interval in union] if all(unions) else []
    parts, operators = split(tokens, {r"\cap"})
    if operators:
        return reduce(_intersect, map(_parse_set, parts))
    conditions = list_items(tokens)
    if len(conditions) > 1 and not is_finite_set(tokens):
        return _intersect_conditions(conditions) if r"\pm" not in tokens or r"\ne" in tokens else []
    return _parse_simple_set(tokens)


def _parse_simple_set(tokens: Tokens) -> list[Interval]:
    """Parse the real numbers, set-builder notation, an interval, a finite set or an inequality."""
    if tokens in (_REALS, (*_REALS, "^", "+")):
        return [Interval("", "()", _MINUS_INFINITY if tokens == _REALS else ("0",), _INFINITY)]
    if tokens[:1] == (r"\{",) and is_enclosed(tokens) and len(tokens) > 4 and is_letter(tokens[1]):
        (head, *_), operators = split(tokens[1:-1], {"|", ":"})
        if operators:
            parts = _parse_set(tokens[len(head) + 2 : -1])
            if len(head) > 1:  # The head gives a domain, as in {x ∈ R | ...}.
                parts = parts if head[1:] == (r"\in", *_REALS) else _intersect(_parse_set(head), parts)
            return [part._replace(name="") for part in parts] if all(part.name == tokens[1] for part in parts) else []
    kind, ends = split_cells(tokens)
    if kind in ("()", "(]", "[)", "[]") and len(ends) == 2 and tokens[0] in "([" and is_enclosed(tokens):
        return [Interval("", kind, *ends)]
    if is_finite_set(tokens):
        return [Interval("", "[]", item, item) for item in list_items(tokens)]
    return _parse_inequality(tokens)


def _parse_inequality(tokens: Tokens) -> list[Interval]:
    """Parse a condition on one variable, such as x > 1, 1 < x ≤ 3, x ≠ 2 or |x - 1| < 2."""
    sides, operators = split(tokens, set(FLIPPED))
    if operators and set(operators) <= {">", r"\ge"}:
        sides = sides[::-1]
        operators = [FLIPPED[operator] for operator in reversed(operators)]
    if operators in (["<"], [r"\le"]) and "|" in tokens and "z" not in tokens:  # |z| < 1 is usually a complex disc.
        return _solve_absolute_value(sides, operators[0])
    if len(sides) == 2 and len(sides[0]) == 1 and is_letter(sides[0][0]) and is_constant(sides[1]):
        if operators == [r"\ne"]:
            return _complement(Interval(sides[0][0], "[]", sides[1], sides[1]))
        sides = [_MINUS_INFINITY, *sides]
        operators = ["<", *operators]
    elif len(sides) == 2 and is_constant(sides[0]):
        sides = [*sides, _INFINITY]
        operators = [*operators, "<"]
    if len(sides) != 3 or not set(operators) <= {"<", r"\le"} or len(sides[1]) != 1 or not is_letter(sides[1][0]):
        return []
    brackets = ("(" if operators[0] == "<" else "[") + (")" if operators[1] == "<" else "]")
    return [Interval(sides[1][0], brackets, sides[0], sides[2])]


def _solve_absolute_value(sides: list[Tokens], operator: str) -> list[Interval]:
    """Return the solutions of |ax + b| < r or of r < |ax + b|."""
    within = sides[0][:1] == ("|",)
    bars, radius = sides if within else sides[::-1]
    inner = bars[1:-1]
    names = find_variables(inner)
    if bars != ("|", *inner, "|") or len(names) != 1 or evaluate_real(radius) <= 0:
        return []
    name = names.pop()
    at_0, at_1 = (_substitute(inner, name, number) for number in "01")
    slope = ("(", *at_1, "-", *at_0, ")")
    if not same_value(inner, (*slope, name, "+", *at_0)):
        return []
    ends = sorted((("(", sign, "(", *radius, ")", "-", *at_0, ")", "/", *slope) for sign in "+-"), key=evaluate_real)
    between = Interval(name, "()" if (operator == "<") == within else "[]", *ends)
    return [between] if within else _complement(between)


def _substitute(tokens: Tokens, name: str, number: str) -> Tokens:
    """Return the expression in parentheses, with a number in place of the named variable."""
    return ("(", *(part for token in tokens for part in (("(", number, ")") if token == name else (token,))), ")")


def _intersect_conditions(conditions: list[Tokens]) -> list[Interval]:
    """Return the intervals in which all the conditions on one variable hold. `x ≠ 1, 2` means x ≠ 1 and x ≠ 2."""
    sets = []
    for index, condition in enumerate(conditions):
        if index and conditions[index - 1][1:2] == (r"\ne",) and is_constant(condition):
            conditions[index] = (*conditions[index - 1][:2], *condition)
        sets.append(_parse_set(conditions[index]))
        if not sets[-1] or not (sets[-1][0].name or condition == _REALS):
            return []
    return reduce(_intersect, sets)


def _complement(interval: Interval) -> list[Interval]:
    below = Interval(interval.name, "()" if interval.brackets[0] == "[" else "(]", _MINUS_INFINITY, interval.low)
    above = Interval(interval.name, "()" if interval.brackets[1] == "]" else "[)", interval.high, _INFINITY)
    return [side for side in (below, above) if _has_length(side)]


def _has_length(interval: Interval) -> bool:
    return bool(evaluate_real(interval.low) < evaluate_real(interval.high))


def _intersect(first: list[Interval], second: list[Interval]) -> list[Interval]:
    """Intersect two unions of intervals. Raise `EvaluationError` if their variables differ or they are too long."""
    if len({interval.name for interval in (*first, *second)} - {""}) > 1 or len(first) * len(second) > _MAX_PAIRS:
        raise EvaluationError
    overlaps = []
    for pair in product(first, second):
        last_start = max(pair, key=lambda interval: (evaluate_real(interval.low), interval.brackets[0] == "("))
        first_end = min(pair, key=lambda interval: (evaluate_real(interval.high), interval.brackets[1] == "]"))
        brackets = last_start.brackets[0] + first_end.brackets[1]
        shared = Interval(pair[0].name or pair[1].name, brackets, last_start.low, first_end.high)
        if _has_length(shared) or (brackets == "[]" and same_value(shared.low, shared.high)):
            overlaps.append(shared)
    return overlaps
