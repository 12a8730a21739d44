"""Whether two expressions have the same value, by evaluating both at the same points.

The precision follows the size of the numbers, so 2^2023 - 1 and 2^2023 - 2 differ.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

from mpmath import mp

from tango_fast.grading.expression import FIRST_POINTS, Evaluation, NoValue, Point, is_letter
from tango_fast.grading.spelling import Tokens, is_number

_STEPS = {r"\lfloor", r"\lceil"}
_CORNERS = {"|", *_STEPS, r"\max", r"\min"}
_OF_NUMBERS = {"/", r"\frac", r"\sqrt", r"\pi", r"\angle"}  # beside these, capitals are no matrices
INTEGRATED_OVER = {*"nrstuvwxyz", r"\theta"}
_WIDE_POINTS = 54


def variables(tokens: Tokens) -> set[str]:
    with mp.workprec(100):
        return Evaluation(tokens, Point()).variables


def is_constant(tokens: Tokens) -> bool:
    try:
        return (len(tokens) == 1 and is_number(tokens[0])) or not variables(tokens)
    except NoValue:
        return False


def real(tokens: Tokens) -> Any:
    """The value of a real constant, to some 300 digits."""
    with mp.workprec(1100):
        evaluation = Evaluation(tokens, Point())
    if evaluation.variables or mp.im(evaluation.value):
        raise NoValue
    with mp.workprec(1000):
        return +mp.re(evaluation.value)


def _values(expressions: tuple[Tokens, ...], first: list[Evaluation], bits: int) -> Iterator[list[Any]]:
    """At each point. Expressions with corners or roots may agree in one range alone, so they are tried far and wide."""
    free = any(each.variables for each in first)
    tokens = {token for each in expressions for token in each}
    cornered = free and bool(_CORNERS & tokens)
    if not cornered:
        radicands = set()
        for number in range(FIRST_POINTS if free else 1):
            found = [Evaluation(each, Point(number)) for each in expressions]
            radicands.add(tuple(value for each in found for value in each.radicands))
            yield [each.value for each in found]
        if len(radicands) == 1:  # no root of a variable
            return
    landmarks = tuple(sorted({"1", *filter(is_number, tokens)}))
    defined = 0
    for number in range(FIRST_POINTS, FIRST_POINTS + _WIDE_POINTS):
        with suppress(NoValue):
            point = Point(number, landmarks, bits, bool(_STEPS & tokens))
            found = [Evaluation(each, point) for each in expressions]
            if cornered or all(mp.re(value) >= 0 for each in found for value in each.radicands):  # √a √b is √(ab)
                defined += 1
                yield [each.value for each in found]
    if cornered and defined < FIRST_POINTS:
        raise NoValue


def _compared(expressions: tuple[Tokens, ...], relation: Callable[[Iterator[list[Any]], Any], bool]) -> bool:
    """`relation` is given each point's values, and the size below which a difference is rounding."""
    try:
        with mp.workprec(100):
            first = [Evaluation(tokens, Point()) for tokens in expressions]
        bits = sum(each.bits for each in first) + 60
        with mp.workprec(3 * bits + 100):
            return relation(_values(expressions, first, max(each.bits for each in first)), mp.ldexp(1, -bits))
    except (NoValue, ZeroDivisionError):
        return False


def _close(a: Any, b: Any, tolerance: Any) -> bool:
    return bool(a == b or abs(a - b) < tolerance * max(1, min(abs(a), abs(b)) * tolerance))


def same_value(gold: Tokens, answer: Tokens) -> bool:
    """Return whether the values are equal, or one is a decimal of six places or more to which the other rounds."""
    if _STEPS & set(gold) & set(answer) and any(map(is_letter, gold)):  # Wide steps may agree at every point tried.
        digits = [sorted(filter(is_number, each)) for each in (gold, answer)]
        wide = any(float(number) > 6 for number in digits[0] + digits[1])
        if wide and len(digits[0]) == len(digits[1]) and digits[0] != digits[1]:
            return False
    decimals = [each[-1] for each in (gold, answer) if each and each[:-1] in ((), ("-",)) and is_number(each[-1])]
    places = len(decimals[0].partition(".")[2]) if len(decimals) == 1 else 0
    rounded = places >= 6 and not any("." in token for token in (*gold, *answer) if token not in decimals)

    def equal(points: Iterator[list[Any]], tolerance: Any) -> bool:
        rounding = mp.mpf(10) ** -places / 2 if rounded else 0
        return all(_close(a, b, tolerance) or abs(a - b) <= min(rounding, abs(a) / 10**4) for a, b in points)

    return _compared((gold, answer), equal)


def same_maths(gold: Tokens, answer: Tokens) -> bool:
    """The same value, where that says all: no symbol cancels, and factors that may be matrices keep their order."""
    integrals = {gold[-2:], answer[-2:]} <= {("+", "C"), ("+", "c")} and INTEGRATED_OVER & {*gold} and "b" not in gold
    equal = _compared((gold, answer[:-1] + gold[-1:]), _differ_by_a_constant) if integrals else same_value(gold, answer)
    if not (equal and any(map(is_letter, gold + answer))):
        return equal
    orders = [_order_of_matrices(each) for each in (gold, answer)]
    return not (all(orders) and orders[0] != orders[1]) and not any(map(_loses_a_symbol, (gold, answer)))


def _differ_by_a_constant(points: Iterator[list[Any]], tolerance: Any) -> bool:
    first, *others = (a - b for a, b in points)
    return all(_close(first, each, tolerance) for each in others)


def _order_of_matrices(tokens: Tokens) -> set[tuple[str, ...]]:
    text = re.sub(r"\^ (?:\{[^}]*\}|\S+)|\\cdot|[()]", "", " ".join(tokens))
    products = () if _OF_NUMBERS & set(tokens) else re.findall(r"(?:\b[A-DMPQSUXY]\b *)+", text)
    pairs = {pair for each in products for pair in combinations(each.split(), 2) if pair[0] != pair[1]}
    return {pair for pair in pairs if variables(tokens).issuperset(pair)}  # In AB · CD, the letters are points.


def _loses_a_symbol(tokens: Tokens) -> bool:
    """As PDP^{-1} loses P. Through a function it may rightly go, as in sin²x + cos²x."""
    if {r"\sin", r"\cos", r"\tan", r"\ln", r"\log", r"\sqrt", *_CORNERS} & set(tokens):
        return False
    with mp.workprec(400):
        whole = Evaluation(tokens, Point())
        names = (name for name in whole.variables if f"{name}()" not in whole.variables)
        moved = (Evaluation(tokens, Point(moved=name)).value for name in names)
        return whole.bits < 300 and any(mp.almosteq(whole.value, value, 2**-350) for value in moved)


def same_relation(gold: tuple[Tokens, Tokens], answer: tuple[Tokens, Tokens], signed: bool) -> bool:
    """Whether one's left side less its right is a constant times the other's; a positive one, if `signed`."""

    def proportional(points: Iterator[list[Any]], tolerance: Any) -> bool:
        differences = [(a - b, c - d) for a, b, c, d in points]
        ours, theirs = next((pair for pair in differences if abs(pair[1]) >= tolerance), (0, 0))
        if not ours or all(_close(ours, each, tolerance) for each, _ in differences):
            return False  # without variables, any two true equations would be equal
        factor = ours / theirs
        if abs(factor) < tolerance or (signed and mp.re(factor) <= 0):
            return False
        return all(_close(a, factor * b, tolerance) for a, b in differences)

    return _compared((*gold, *answer), proportional)


def is_within(gold: Tokens, answer: Tokens, tolerance: float) -> bool:
    """Return whether the answer is a constant within this relative error of the reference answer."""

    def close(points: Iterator[list[Any]], rounding: Any) -> bool:
        return all(abs(a - b) <= abs(a) * (mp.mpf(str(tolerance)) + rounding) < mp.inf for a, b in points)

    return is_constant(gold) and is_constant(answer) and _compared((gold, answer), close)


def nearly(first: Tokens, second: Tokens) -> bool:
    """Whether the first, rounded or cut as the decimal that is second, gives it."""
    unit = mp.mpf(10) ** -len(second[-1].partition(".")[2]) if second else 0
    return _compared((first, second), lambda points, _: all(abs(a - b) < unit for a, b in points))
