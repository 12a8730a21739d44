"""Evaluates an expression numerically at one point.

Evaluation fails unless every token is understood, so no part of an answer is silently ignored.
"""

import random
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from mpmath import mp

from tango_fast.grading.spelling import CLOSING, OPENING, Tokens, first_group, is_number, spell, split

_MAX_BITS = 60_000
_MAX_INEXACT_BITS = 2500  # At a higher precision, functions and fractional powers can take minutes.
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {rf"\{name}": getattr(mp, name) for name in (*_TRIGONOMETRY, "exp", "ln")}
_FUNCTIONS |= {rf"\arc{name}": getattr(mp, f"a{name}") for name in _TRIGONOMETRY[:4]}
_FUNCTIONS |= {r"\log": mp.log10, r"\lg": mp.log10}
_BRACKETS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{opening: (closing, mp.mpmathify) for opening, closing in ("()", "[]", "{}")},
    "|": ("|", abs),
    r"\lfloor": (r"\rfloor", lambda x: mp.floor(x + mp.eps**0.5)),
    r"\lceil": (r"\rceil", lambda x: mp.ceil(x - mp.eps**0.5)),
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi rho sigma tau phi chi psi omega"
_LETTERS = {rf"\{name}" for name in (*_GREEK.split(), *_GREEK.title().split(), "ell", "hbar")}
_CONSTANTS = {r"\pi": mp.pi, "e": mp.e, "i": mp.j, r"\infty": mp.inf}
_ENDS_A_PRODUCT = {"", "+", "-", r"\rfloor", r"\rceil", *CLOSING, ","}
_EXTREMES = {r"\max": max, r"\min": min}
_SEGMENTS = re.compile(r"\b[A-Z] [A-Z] \\cdot [A-Z] [A-Z]\b")  # AB · CD is a product of two lengths.
_INTEGER_LETTERS = "jklmnpqKMN"  # These letters stand for integers beside a floor or a ceiling.
_ACCENTS = {r"\vec", r"\hat", r"\bar", r"\overline", r"\dot", r"\ddot", r"\tilde", r"\mathcal"}
# These token sequences could be evaluated, but their value would lose part of their meaning.
_NOT_MATHS = re.compile(
    r"^(- )?\d+( - \d+)+$|\d / \d+ / \d|(?<![.\d])0\d+ [-/]|\d [-/] 0\d"  # It is a date, a range or a score.
    r"|(?<![\w\\])(?<![\^_] )[a-zA-Z]( \^ (\d|\{ \d+ \}))? [\d.]+(?![\d.]| \^)"  # A number follows a letter: 3d^7 4s^2.
    r"|(?<![\d.])(?<![\^_] )0 (?:[a-hj-zA-Z]\b|\\cdot)"  # Something is multiplied by 0.
    r"|\\vec \{ [A-Z] \} \\cdot \\vec \{ [A-Z] \}"  # Bold capitals may be matrices.
    r"|\b(?P<capital>[A-Z]) (\^ (\w|\{ [^{}]*\}) )?(?P=capital)\b(?! _)"  # A capital comes twice in a row: X^A X^a.
    r"|\b([A-Z]|[A-Z] [A-Z] \)) \^ ([tH]|\{ - 1 \})|\b([a-df-zA-Z]|[A-Z] \)) \^ T"  # Matrices do not commute.
)
_SLOW = re.compile("|".join(map(re.escape, [*_FUNCTIONS, r"\binom", "! !", r"\sqrt ["])))
BASIC_POINTS = 3  # This many points give every variable a value from 1 to 4.


class EvaluationError(Exception):
    """The tokens are not one expression that can be evaluated."""


def is_letter(token: str) -> bool:
    """Return whether the token is one Latin or Greek letter, which may name a variable."""
    return (len(token) == 1 and token.isascii() and token.isalpha()) or token in _LETTERS


class Point(NamedTuple):
    """A reproducible choice of a value for every variable.

    The first `BASIC_POINTS` points give each variable a value from 1 to 4. Later ones have both signs and many sizes,
    to find where an expression has a corner or a jump.
    """

    number: int = 0
    landmarks: tuple[str, ...] = ()  # These are the numbers in the expressions, near which corners are likely.
    bits: int = 0  # 2^bits is larger than any constant that those numbers can form.
    on_grid: bool = False  # Values are rounded to a grid, for expressions with a floor or a ceiling.
    moved: str = ""  # This variable gets a different value, to test whether the result depends on it.

    def draw_value(self, name: str) -> Any:
        """Return the value of the named variable at this point."""
        rng = random.Random(f"{name} {self.number}'" if name == self.moved else f"{name} {self.number}")
        if self.number < BASIC_POINTS:
            return mp.mpf(rng.uniform(1, 4))
        sizes = 10 ** rng.uniform(-1, 3), rng.choice(self.landmarks), mp.ldexp(rng.uniform(1, 4), self.bits)
        value = rng.choice([-1, 1]) * (mp.mpf(sizes[self.number % 3]) + rng.uniform(-1, 1))
        if not self.on_grid:
            return value
        # Step functions may differ only at the edges of their steps, so some points lie exactly on those.
        grid = 1 if name[0] in _INTEGER_LETTERS else (1, 6, 2**30)[self.number // 3 % 3]
        return mp.nint(value * grid) / grid


class Evaluation:
    """A recursive-descent parser that computes an expression's value as it reads the tokens.

    The constructor does the work, at mpmath's current precision, and raises `EvaluationError` if it fails. `point`
    gives the variables their values. Each `_read_*` method consumes one part of the grammar and returns its value.

    Attributes:
        value: The value of the expression.
        variables: The names of its variables.
        bits: The number of bits that an exact sum of its numbers could need.
        radicands: The values under its even roots and fractional powers.
    """

    def __init__(self, tokens: Tokens, point: Point) -> None:
        self._tokens = tokens
        self._position = 0
        self._point = point
        self._in_bars = False
        self.variables: set[str] = set()
        self.bits = 0
        self.radicands: list[Any] = []
        if _NOT_MATHS.search(" ".join(tokens)) or (mp.prec > _MAX_INEXACT_BITS and _SLOW.search(" ".join(tokens))):
            raise EvaluationError
        try:
            self.value = self._read_sum()
        except (ArithmeticError, ValueError, TypeError, RecursionError) as error:
            raise EvaluationError from error
        if self._next or mp.isnan(self.value):
            raise EvaluationError

    @property
    def _next(self) -> str:
        return self._tokens[self._position] if self._position < len(self._tokens) else ""

    def _take(self, *wanted: str) -> str:
        """Consume and return the next token. If `wanted` tokens are given and it is not one of them, return ""."""
        if wanted and self._next not in wanted:
            return ""
        self._position += 1
        return self._tokens[self._position - 1] if self._position <= len(self._tokens) else ""

    def _count_bits(self, value: Any) -> Any:
        """Add the value's magnitude to `bits` and return the value. Fail if the total exceeds the limit."""
        self.bits += abs(mp.mag(value)) if value and mp.isfinite(value) else 0
        if self.bits > _MAX_BITS:
            raise EvaluationError
        return value

    def _read_sum(self) -> Any:
        total = self._read_product()
        while sign := self._take("+", "-"):
            total += self._read_product() * (1 if sign == "+" else -1)
        return total

    def _read_product(self) -> Any:
        """Evaluate a run of factors that are multiplied, divided or written side by side."""
        start = self._position
        total = self._read_signed()
        while self._next not in _ENDS_A_PRODUCT and not (self._next == "|" and self._in_bars):
            middle = self._position
            if self._take("/"):
                total /= self._read_signed()
            elif self._take(r"\cdot"):
                total *= self._read_signed()
            elif (
                is_number(self._next)
                and is_number(self._tokens[self._position - 1])
                and {"^", "_"}.isdisjoint(self._tokens[max(0, self._position - 2) : self._position])
            ):
                raise EvaluationError  # Two numbers side by side are not a product.
            else:
                total *= self._read_power()
            self._check_vectors(self._tokens[start:middle], self._tokens[middle : self._position])
        return total

    def _check_vectors(self, left: Tokens, right: Tokens) -> None:
        """Refuse a product of vectors or operators, except one dot product, which behaves as a product of numbers."""
        if right[0] != "/" and all({r"\vec", r"\hat"} & set(factor) for factor in (left, right)):
            is_one_dot_product = right[0] == r"\cdot" and r"\cdot" not in left + right[1:]
            if not is_one_dot_product or {"|", "^", "/", r"\frac", r"\sqrt", r"\hat"} & set(self._tokens):
                raise EvaluationError

    def _read_signed(self) -> Any:
        sign = self._take("+", "-")
        return self._read_signed() * (1 if sign == "+" else -1) if sign else self._read_power()

    def _read_power(self) -> Any:
        """Read an atom with any exponent, factorial, percent sign or degree sign after it."""
        first = self._next
        value = self._read_atom()
        while operator := self._take("^", "!", "%"):
            if operator == "%":
                value /= 100
            elif operator == "!":
                value = self._count_bits((mp.fac2 if self._take("!") else mp.factorial)(self._check_size(value)))
            elif self._take(r"\circ"):
                value *= mp.pi / 180
            else:
                exponent = self._read_argument()
                value = self._raise_to(value, exponent)
                may_modify_function = exponent == -1 or len(first_group(self._tokens[self._position :])) == 3
                # Both 2^3^2 and h^2(3) have two readings.
                if self._next == "^" or (may_modify_function and self._is_called(first)):
                    raise EvaluationError
        return value

    def _check_size(self, value: Any) -> Any:
        """Return the argument of a function or a power, or fail if the result would take too long to compute."""
        if abs(value) > _MAX_BITS or (mp.prec > _MAX_INEXACT_BITS and not mp.isint(value)):
            raise EvaluationError
        return value

    def _raise_to(self, base: Any, exponent: Any) -> Any:
        if not mp.isint(exponent):
            self.radicands.append(base)
        return self._count_bits(mp.power(base, self._check_size(exponent)))

    def _read_argument(self) -> Any:
        """Read the argument of a command or an exponent, which is a group, a fraction, a root or one token."""
        token = self._next
        if token in OPENING or token in (r"\frac", r"\sqrt"):
            return self._read_atom()
        if token and is_number(token):
            return self._to_number(self._take())
        return self._look_up(self._take())

    def _to_number(self, token: str) -> Any:
        self.bits += 4 * len(token)
        return self._count_bits(mp.mpf(token))

    def _read_atom(self) -> Any:
        """Read a number, a bracketed expression, a command with its arguments, or a symbol."""
        token = self._take()
        if token and is_number(token):
            return self._read_literal(token)
        if token in _BRACKETS:
            closing, function = _BRACKETS[token]
            was_in_bars = self._in_bars
            self._in_bars = token == "|"
            value = self._read_sum()
            self._in_bars = was_in_bars
            if not self._take(closing):
                raise EvaluationError
            return function(value)
        if token == r"\frac":
            return self._read_argument() / self._read_argument()
        if token == r"\binom":
            arguments = [self._check_size(self._read_argument()) for _ in range(2)]
            return self._count_bits(mp.binomial(*arguments))
        if token == r"\sqrt":
            return self._read_root()
        if token in _FUNCTIONS:
            return self._read_call(token)
        if token in _EXTREMES and self._take("(", r"\{"):
            return _EXTREMES[token](self._read_argument_list())
        return self._read_angle() if token == r"\angle" else self._read_symbol(token)

    def _read_root(self) -> Any:
        r"""Read the degree and the radicand after `\sqrt`. An odd root of a negative number is the real one."""
        degree = self._read_atom() if self._next == "[" else 2
        value = self._read_argument()
        if degree % 2 != 1:
            self.radicands.append(value)
        elif mp.im(value) == 0 and mp.re(value) < 0:
            return -mp.power(-value, 1 / mp.mpf(degree))
        return mp.power(value, 1 / mp.mpf(degree))

    def _read_argument_list(self) -> list[Any]:
        """Read two or more expressions with commas between them, and the closing bracket."""
        values = [self._read_sum()]
        while self._take(","):
            values.append(self._read_sum())
        if len(values) < 2 or not self._take(")", r"\}"):
            raise EvaluationError
        return values

    def _read_angle(self) -> Any:
        r"""Read the points or the number after `\angle` as one variable. Angle ABC is angle CBA, but not ACB."""
        points = [self._take()] if self._next.isdigit() else []
        while is_letter(self._next):
            points.append(self._take() + self._read_suffixes())
        if not points:
            raise EvaluationError
        return self._bind_variable(r"\angle" + "".join(min(points, points[::-1])))

    def _read_symbol(self, token: str) -> Any:
        """Read the constant, variable, segment or call of an unknown function that starts with `token`."""
        name = token
        if token in _ACCENTS or self._is_differential(token):
            name += self._read_spelling()
        elif not is_letter(token):
            return self._look_up(token)
        elif token.isupper() and self._next.isupper() and _SEGMENTS.search(" ".join(self._tokens)):
            name = "".join(sorted([token, self._take()]))
            if self._next.isupper() or self._next in ("_", "'"):  # ABC is not a segment, and CD_1 is not DC_1.
                raise EvaluationError
        name += self._read_suffixes()
        # An unknown function is replaced by a sinusoid of its own, which tells different arguments apart.
        if self._is_called("f" if token in _ACCENTS else token):
            return mp.sin(self._bind_variable(name) * self._read_atom() + self._bind_variable(name + "()")) + 2
        return self._look_up(name) if name in _CONSTANTS else self._bind_variable(name)

    def _read_suffixes(self) -> str:
        """Consume the subscripts and primes after a letter, and return their spelling."""
        suffixes = ""
        while mark := self._take("_", "'"):
            suffixes += mark + (self._read_spelling() if mark == "_" else "")
        return suffixes

    def _is_differential(self, token: str) -> bool:
        """Return whether `token` and the next letter form one variable, as dx and Δx do."""
        if token not in ("d", r"\Delta", r"\delta") or not is_letter(self._next):
            return False
        in_derivative = {("{", token), ("/", token)} & set(pairwise(self._tokens)) and self._tokens.count(token) > 1
        return token == r"\Delta" or self._next in "txyz" or bool(in_derivative)

    def _is_called(self, letter: str) -> bool:
        """Return whether the next brackets hold the letter's argument, as in I(0), and not a factor, as in k(k + 3)."""
        if self._next not in ("(", "[") or not is_letter(letter):
            return False
        group = first_group(self._tokens[self._position :])
        inside = group[1:-1]
        before = self._tokens[: self._position - 1][-1:]
        # In mg(d + x), g is gravity rather than a function.
        is_gravity = re.fullmatch(r"[\w.)}]+|\\mu|\\rho", "".join(before)) and set(filter(is_letter, inside)) - {*"xtn"}
        is_function = letter in ("f", r"\Gamma", r"\zeta") or (letter == "g" and not is_gravity)
        if self._next == "(" and (is_function or self._tokens[self._position - 1] == "'"):
            return True
        after = self._tokens[self._position + len(group) :][:2]
        if letter in inside or (inside[:1] == (r"\frac",) and any(map(is_letter, inside))):
            return False
        if split(inside[1:] if inside[:1] == ("-",) else inside, {"+", "-"})[1]:  # T is called in T(n - 1) + T(n - 2).
            return 1 < self._tokens.count(letter) == list(pairwise(self._tokens)).count((letter, self._next))
        is_base = after[:1] == ("^",) and (len(inside) > 1 or not is_number(after[-1]))  # P(1.05)^t is a product.
        return not is_base or inside == ("0",)

    def _read_literal(self, token: str) -> Any:
        """Read the number that starts with `token`, including the rest of a mixed number or a repeating decimal."""
        value = self._to_number(token)
        ahead = self._tokens[self._position : self._position + 7]
        pattern = tuple("9" if part.isdigit() else part for part in ahead)
        if token.isdigit() and pattern == (r"\frac", "{", "9", "}", "{", "9", "}") and int(ahead[2]) < int(ahead[5]):
            return value + self._read_atom()  # This is a mixed number.
        skipped = int(pattern[:1] == (".",))
        if pattern[skipped:][:4] == (r"\overline", "{", "9", "}") and ("." in token or skipped):
            self._position += skipped + 4  # This is a repeating decimal.
            digits = ahead[skipped + 2]
            return value + self._to_number(digits) / (10 ** len(digits) - 1) / 10 ** len(token.partition(".")[2])
        return value

    def _read_call(self, name: str) -> Any:
        """Read the base, power and argument after a known function's name, and apply the function."""
        base = self._read_argument() if name == r"\log" and self._take("_") else None
        power = self._read_argument() if self._take("^") else 1
        if self._next == "(":
            value = self._read_atom()
        else:  # Without brackets, the argument runs on through the letters, as in sin 2x cos x.
            value = self._read_power()
            while is_letter(self._next) or self._next == r"\pi":
                value *= self._read_power()
        inverse = _FUNCTIONS.get(rf"\arc{name[1:]}")
        if power == -1 and inverse:
            return inverse(value)
        function = _FUNCTIONS[name] if base is None else lambda x: mp.log(x, base)
        # The logarithms, whose names hold an "l", are fast for arguments of any size.
        return self._raise_to(function(value if "l" in name else self._check_size(value)), power)

    def _read_spelling(self) -> str:
        """Consume one token or group without evaluating it, and return its spelling without braces."""
        group = first_group(self._tokens[self._position :])
        self._position += max(1, len(group))
        return spell([token for token in group if token not in ("{", "}")])

    def _look_up(self, token: str) -> Any:
        """Return the value of a constant or a one-letter variable, and fail on any other token."""
        if token in _CONSTANTS:
            return +_CONSTANTS[token]
        if not is_letter(token):
            raise EvaluationError
        return self._bind_variable(token)

    def _bind_variable(self, name: str) -> Any:
        """Record that the expression uses a variable, and return its value at this point."""
        self.variables.add(name)
        return self._point.draw_value(name)
