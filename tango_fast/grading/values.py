"""Compares expressions numerically, by evaluating them at the same points.

The precision follows the size of the numbers, so 2^2023 - 1 and 2^2023 - 2 differ.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

from mpmath import mp

from tango_fast.grading.expression import BASIC_POINTS, Evaluation, EvaluationError, Point, is_letter
from tango_fast.grading.spelling import Tokens, is_number

_STEP_FUNCTIONS = {r"\lfloor", r"\lceil"}
_PIECEWISE = {"|", *_STEP_FUNCTIONS, r"\max", r"\min"}
_SCALAR_ONLY = {"/", r"\frac", r"\sqrt", r"\pi", r"\angle"}  # Beside these, capitals are not matrices.
INTEGRATION_VARIABLES = {*"nrstuvwxyz", r"\theta"}
_WIDE_POINTS = 54  # This many more points are tried for piecewise expressions and roots of variables.


def find_variables(tokens: Tokens) -> set[str]:
    """Return the names of an expression's variables, or raise `EvaluationError` if it cannot be evaluated."""
    with mp.workprec(100):
        return Evaluation(tokens, Point()).variables


def is_constant(tokens: Tokens) -> bool:
    """Return whether the tokens are an expression that can be evaluated and has no variables."""
    try:
        return (len(tokens) == 1 and is_number(tokens[0])) or not find_variables(tokens)
    except EvaluationError:
        return False


def evaluate_real(tokens: Tokens) -> Any:
    """Return the value of a real constant to about 300 digits, or raise `EvaluationError` for anything else."""
    with mp.workprec(1100):
        evaluation = Evaluation(tokens, Point())
    if evaluation.variables or mp.im(evaluation.value):
        raise EvaluationError
    with mp.workprec(1000):
        return +mp.re(evaluation.value)


def _sample_values(expressions: tuple[Tokens, ...], probes: list[Evaluation], bits: int) -> Iterator[list[Any]]:
    """Yield the values of all the expressions at one point after another.

    A few small positive points are usually enough. Piecewise expressions and roots of variables may agree in one range
    alone, so they are tried at points of both signs and of sizes up to about 2^bits. `probes` holds a low-precision
    evaluation of each expression.
    """
    has_variables = any(probe.variables for probe in probes)
    tokens = {token for expression in expressions for token in expression}
    is_piecewise = has_variables and bool(_PIECEWISE & tokens)
    if not is_piecewise:
        radicands = set()
        for number in range(BASIC_POINTS if has_variables else 1):
            results = [Evaluation(expression, Point(number)) for expression in expressions]
            radicands.add(tuple(value for result in results for value in result.radicands))
            yield [result.value for result in results]
        if len(radicands) == 1:  # No root depends on a variable.
            return
    landmarks = tuple(sorted({"1", *filter(is_number, tokens)}))
    usable_points = 0
    for number in range(BASIC_POINTS, BASIC_POINTS + _WIDE_POINTS):
        with suppress(EvaluationError):
            point = Point(number, landmarks, bits, bool(_STEP_FUNCTIONS & tokens))
            results = [Evaluation(expression, point) for expression in expressions]
            # Points with a negative radicand are skipped, so that √a √b equals √(ab).
            if is_piecewise or all(mp.re(value) >= 0 for result in results for value in result.radicands):
                usable_points += 1
                yield [result.value for result in results]
    if is_piecewise and usable_points < BASIC_POINTS:
        raise EvaluationError


def _compare(expressions: tuple[Tokens, ...], predicate: Callable[[Iterator[list[Any]], Any], bool]) -> bool:
    """Evaluate the expressions precisely enough, and return `predicate(values at each point, tolerance)`.

    A difference below the tolerance is a rounding error. The result is False if an expression cannot be evaluated.
    """
    try:
        with mp.workprec(100):
            probes = [Evaluation(tokens, Point()) for tokens in expressions]
        bits = sum(probe.bits for probe in probes) + 60
        with mp.workprec(3 * bits + 100):
            points = _sample_values(expressions, probes, max(probe.bits for probe in probes))
            return predicate(points, mp.ldexp(1, -bits))
    except (EvaluationError, ZeroDivisionError):
        return False


def _is_close(a: Any, b: Any, tolerance: Any) -> bool:
    return bool(a == b or abs(a - b) < tolerance * max(1, min(abs(a), abs(b)) * tolerance))


def same_value(reference: Tokens, answer: Tokens) -> bool:
    """Return whether the values are equal, or one is a decimal of six places or more to which the other rounds."""
    pair = reference, answer
    # Floors with wide steps may agree at every point that is tried, so a changed number in them counts as a difference.
    if _STEP_FUNCTIONS & set(reference) & set(answer) and any(map(is_letter, reference)):
        expected, actual = (sorted(filter(is_number, tokens)) for tokens in pair)
        is_wide = any(float(number) > 6 for number in expected + actual)
        if is_wide and len(expected) == len(actual) and expected != actual:
            return False
    decimals = [tokens[-1] for tokens in pair if tokens and tokens[:-1] in ((), ("-",)) and is_number(tokens[-1])]
    places = len(decimals[0].partition(".")[2]) if len(decimals) == 1 else 0
    is_rounded = places >= 6 and not any("." in token for token in reference + answer if token not in decimals)

    def are_equal(points: Iterator[list[Any]], tolerance: Any) -> bool:
        rounding = mp.mpf(10) ** -places / 2 if is_rounded else 0
        return all(_is_close(a, b, tolerance) or abs(a - b) <= min(rounding, abs(a) / 10**4) for a, b in points)

    return _compare(pair, are_equal)


def same_maths(reference: Tokens, answer: Tokens) -> bool:
    """Return whether two expressions have the same value, in the cases where numeric values are enough to tell.

    They are not enough if a variable cancels, or if factors that may be matrices appear in another order.
    Two antiderivatives that end in `+ C` may differ by a constant.
    """
    end_in_constants = {reference[-2:], answer[-2:]} <= {("+", "C"), ("+", "c")}
    if end_in_constants and INTEGRATION_VARIABLES & set(reference) and "b" not in reference:
        equal = _compare((reference, answer[:-1] + reference[-1:]), _differ_by_a_constant)
    else:
        equal = same_value(reference, answer)
    if not (equal and any(map(is_letter, reference + answer))):
        return equal
    orders = [_find_matrix_order(tokens) for tokens in (reference, answer)]
    return not (all(orders) and orders[0] != orders[1]) and not any(map(_cancels_a_variable, (reference, answer)))


def _differ_by_a_constant(points: Iterator[list[Any]], tolerance: Any) -> bool:
    first, *others = (a - b for a, b in points)
    return all(_is_close(first, other, tolerance) for other in others)


def _find_matrix_order(tokens: Tokens) -> set[tuple[str, ...]]:
    """Return the ordered pairs of capitals that are multiplied together and may be matrices."""
    text = re.sub(r"\^ (?:\{[^}]*\}|\S+)|\\cdot|[()]", "", " ".join(tokens))
    products = () if _SCALAR_ONLY & set(tokens) else re.findall(r"(?:\b[A-DMPQSUXY]\b *)+", text)
    pairs = {pair for product in products for pair in combinations(product.split(), 2) if pair[0] != pair[1]}
    return {pair for pair in pairs if find_variables(tokens).issuperset(pair)}  # In AB · CD, the letters are points.


def _cancels_a_variable(tokens: Tokens) -> bool:
    """Return whether the value does not depend on one of the variables, as PDP^{-1} does not depend on P.

    An expression with a function gives False, since a variable may rightly cancel there, as in sin²x + cos²x.
    """
    if {r"\sin", r"\cos", r"\tan", r"\ln", r"\log", r"\sqrt", *_PIECEWISE} & set(tokens):
        return False
    with mp.workprec(400):
        original = Evaluation(tokens, Point())
        names = (name for name in original.variables if f"{name}()" not in original.variables)
        moved_values = (Evaluation(tokens, Point(moved=name)).value for name in names)
        return original.bits < 300 and any(mp.almosteq(original.value, value, 2**-350) for value in moved_values)


def are_proportional(reference: Sequence[Tokens], answer: Sequence[Tokens], signed: bool) -> bool:
    """Return whether two relations, each given as (left side, right side), are multiples of one another.

    The factor between their `left - right` must be a constant other than 0. It must be positive if `signed` is set, as
    it is for inequalities.
    """

    def have_one_ratio(points: Iterator[list[Any]], tolerance: Any) -> bool:
        differences = [(a - b, c - d) for a, b, c, d in points]
        expected, actual = next((pair for pair in differences if abs(pair[1]) >= tolerance), (0, 0))
        if not expected or all(_is_close(expected, difference, tolerance) for difference, _ in differences):
            return False  # Without variables, any two true equations would be equal.
        factor = expected / actual
        if abs(factor) < tolerance or (signed and mp.re(factor) <= 0):
            return False
        return all(_is_close(a, factor * b, tolerance) for a, b in differences)

    return _compare((*reference, *answer), have_one_ratio)


def is_within(reference: Tokens, answer: Tokens, tolerance: float) -> bool:
    """Return whether the answer is a constant within this relative error of the reference answer."""

    def are_close(points: Iterator[list[Any]], rounding: Any) -> bool:
        return all(abs(a - b) <= abs(a) * (mp.mpf(str(tolerance)) + rounding) < mp.inf for a, b in points)

    return is_constant(reference) and is_constant(answer) and _compare((reference, answer), are_close)


def rounds_to(exact: Tokens, decimal: Tokens) -> bool:
    """Return whether rounding or truncating `exact` can give `decimal`: they differ by less than its last place."""
    unit = mp.mpf(10) ** -len(decimal[-1].partition(".")[2]) if decimal else 0
    return _compare((exact, decimal), lambda points, _: all(abs(a - b) < unit for a, b in points))
