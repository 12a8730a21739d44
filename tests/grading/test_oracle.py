"""The grader agrees with sympy on seeded, generated pairs of expressions and of sets of numbers.

sympy builds, rewrites, prints and judges each pair, so the test shares no code with the grader.
"""

import random
from itertools import product

import pytest
import sympy
from sympy import Interval, Rational, latex, oo

from tango_fast.grading.answers import is_correct

X, Y = sympy.symbols("x y", real=True)
POINTS = [{X: Rational(x, 7), Y: Rational(y, 11)} for x, y in [(9, 25), (-17, 5), (30, -41), (-500, -900), (300, 700)]]
REWRITES = [sympy.expand, sympy.together, sympy.factor_terms, sympy.expand_trig]


def draw_expression(rng, depth):
    if not depth:
        number = Rational(rng.randint(1, 12), rng.choice([1, 1, 2, 3]))
        return rng.choice([X, X, Y, number, number, sympy.pi, sympy.sqrt(rng.choice([2, 3, 5]))])
    left = draw_expression(rng, depth - 1)
    right = draw_expression(rng, rng.randrange(depth))
    forms = [
        lambda: left + right,
        lambda: left - right,
        lambda: left * right,
        lambda: (left + 1) * (right - 2),
        lambda: left / (right**2 + 1),
        lambda: (left + right) ** 2,
        lambda: sympy.sin(rng.randint(1, 2) * X + rng.choice([0, Y])) * right,
        lambda: sympy.Abs(X - rng.randint(1, 9)) + right,
    ]
    return rng.choice(forms)()


def perturb(rng, expression):
    """Return the expression with one number or symbol changed. That usually changes its value, but not always."""
    atom = rng.choice(sorted(expression.atoms(), key=str))
    return expression.xreplace({atom: rng.choice([atom + 1, -atom, 2 * atom, X, atom + Rational(1, 10**9)])})


def are_equal(first, second):
    """Return whether sympy's own evaluation, to 40 digits, finds no difference at any point."""
    return all(abs(first.evalf(40, subs=point) - second.evalf(40, subs=point)) < 1e-22 for point in POINTS)


def draw_expression_pairs(rng):
    """Yield (reference answer, answer, whether they are equal) for rewritten and for perturbed expressions."""
    for _ in range(200):
        reference = draw_expression(rng, rng.randint(1, 3))
        for other in (reference, perturb(rng, reference)):
            answer = rng.choice(REWRITES)(other)
            if not answer.has(sympy.zoo, sympy.nan):
                yield (
                    latex(reference),
                    latex(answer, order=rng.choice(["lex", "rev-lex"])),
                    are_equal(reference, answer),
                )


def draw_intervals(rng):
    ends = sorted(rng.sample([-oo, oo, sympy.sqrt(2), sympy.pi, *(Rational(n, 2) for n in range(-8, 9))], 4))
    starts = rng.choice([[0], [1], [2], [0, 2]])
    return [Interval(*ends[start : start + 2], rng.random() < 0.5, rng.random() < 0.5) for start in starts]


def as_inequalities(intervals):
    def inequality(interval):
        low = "" if interval.start == -oo else f"{latex(interval.start)} {'<' if interval.left_open else '≤'} "
        high = "" if interval.end == oo else f" {'<' if interval.right_open else '≤'} {latex(interval.end)}"
        return f"{low}x{high}"

    return r" \text{ or } ".join(map(inequality, intervals))


def draw_set_pairs(rng):
    """Yield (reference answer, answer, whether they are equal) for unions of intervals in different notations."""
    notations = [
        as_inequalities,
        lambda intervals: rf"\{{x \mid {as_inequalities(intervals)}\}}",
        lambda intervals: r"x \in " + r" \cup ".join(map(latex, reversed(intervals))),
    ]
    for _ in range(150):
        reference = draw_intervals(rng)
        first = reference[0]
        other_brackets = [Interval(first.start, first.end, rng.random() < 0.5, rng.random() < 0.5), *reference[1:]]
        for answer in (reference, other_brackets, draw_intervals(rng)):
            expected = sympy.Union(*reference)
            yield latex(expected), rng.choice(notations)(answer), expected == sympy.Union(*answer)


def draw_condition_pairs(rng):
    """Yield (reference answer, answer, whether they are equal) for solution sets and the conditions on x."""
    relations = [sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge]
    for _ in range(60):
        distance = sympy.Abs(rng.choice([-2, 1, 3]) * X + rng.randint(-5, 5), evaluate=False)
        radius = rng.randint(1, 6)
        conditions = [relation(distance, radius) for relation in rng.sample(relations, 2)]
        solved = {latex(condition): sympy.solveset(condition, X, sympy.Reals) for condition in conditions}
        excluded = sympy.Union(*draw_intervals(rng))
        solved[rf"x \notin {latex(excluded)}"] = sympy.Reals - excluded
        for reference, answer in product(solved.values(), solved):
            yield latex(reference), answer, reference == solved[answer]


@pytest.mark.parametrize("draw_pairs", [draw_expression_pairs, draw_set_pairs, draw_condition_pairs])
def test_the_grader_agrees_with_sympy(draw_pairs):
    pairs = [pair for pair in draw_pairs(random.Random(0)) if pair[0] != pair[1]]
    equal = [(reference, answer) for reference, answer, same in pairs if same]
    unequal = [(reference, answer) for reference, answer, same in pairs if not same]
    assert min(len(equal), len(unequal)) > 100
    assert [(reference, answer) for reference, answer in unequal if is_correct(reference, [answer])] == []
    refused = [(reference, answer) for reference, answer in equal if not is_correct(reference, [answer])]
    assert len(refused) <= len(equal) / 20, refused  # Some spellings, such as 3 - 1, are text on purpose.
