"""The value of an expression at one point. Every token must be understood, or it has none: nothing is lost."""

import random
import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from mpmath import mp

from tango_fast.grading.spelling import CLOSING, OPENING, Tokens, first_group, is_number, spelling, split

_MOST_BITS = 60_000
_MOST_INEXACT_BITS = 2500  # At a higher precision, functions and fractional powers can take minutes.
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
_WHOLE = "jklmnpqKMN"  # the letters that stand for whole numbers beside a floor or a ceiling
_ACCENTS = {r"\vec", r"\hat", r"\bar", r"\overline", r"\dot", r"\ddot", r"\tilde", r"\mathcal"}
_NO_MATHS = re.compile(
    r"^(- )?\d+( - \d+)+$|\d / \d+ / \d|(?<![.\d])0\d+ [-/]|\d [-/] 0\d"  # dates, ranges and scores
    r"|(?<![\w\\])(?<![\^_] )[a-zA-Z]( \^ (\d|\{ \d+ \}))? [\d.]+(?![\d.]| \^)"  # a number after a letter: 3d^7 4s^2
    r"|(?<![\d.])(?<![\^_] )0 (?:[a-hj-zA-Z]\b|\\cdot)"  # 0 times something
    r"|\\vec \{ [A-Z] \} \\cdot \\vec \{ [A-Z] \}"  # bold capitals, which may be matrices
    r"|\b(?P<capital>[A-Z]) (\^ (\w|\{ [^{}]*\}) )?(?P=capital)\b(?! _)"  # a capital twice in a row: X^A X^a
    r"|\b([A-Z]|[A-Z] [A-Z] \)) \^ ([tH]|\{ - 1 \})|\b([a-df-zA-Z]|[A-Z] \)) \^ T"  # matrices, which do not commute
)
_SLOW = re.compile("|".join(map(re.escape, [*_FUNCTIONS, r"\binom", "! !", r"\sqrt ["])))
FIRST_POINTS = 3


class NoValue(Exception):
    """The tokens are not one expression that can be evaluated."""


def is_letter(token: str) -> bool:
    return (len(token) == 1 and token.isascii() and token.isalpha()) or token in _LETTERS


class Point(NamedTuple):
    """The first few give each variable a value from 1 to 4. The others look for where an expression turns or jumps."""

    number: int = 0
    landmarks: tuple[str, ...] = ()  # the numbers in the expressions
    bits: int = 0  # 2^bits lies beyond all that they make
    stepped: bool = False
    moved: str = ""  # a variable that has another value

    def value(self, name: str) -> Any:
        rng = random.Random(f"{name} {self.number}" + "'" * (name == self.moved))
        if self.number < FIRST_POINTS:
            return mp.mpf(rng.uniform(1, 4))
        sizes = 10 ** rng.uniform(-1, 3), rng.choice(self.landmarks), mp.ldexp(rng.uniform(1, 4), self.bits)
        value = rng.choice([-1, 1]) * (mp.mpf(sizes[self.number % 3]) + rng.uniform(-1, 1))
        if not self.stepped:
            return value
        grid = 1 if name[0] in _WHOLE else (1, 6, 2**30)[self.number // 3 % 3]  # steps differ at their edges too
        return mp.nint(value * grid) / grid


class Evaluation:
    """A recursive-descent parser that computes as it reads. `point` decides the variables' values."""

    def __init__(self, tokens: Tokens, point: Point) -> None:
        self._tokens = tokens
        self._place = 0
        self._point = point
        self._in_bars = False
        self.variables: set[str] = set()
        self.bits = 0  # that a sum of these numbers could need
        self.radicands: list[Any] = []
        if _NO_MATHS.search(" ".join(tokens)) or (mp.prec > _MOST_INEXACT_BITS and _SLOW.search(" ".join(tokens))):
            raise NoValue
        try:
            self.value = self._sum()
        except (ArithmeticError, ValueError, TypeError, RecursionError) as error:
            raise NoValue from error
        if self._next or mp.isnan(self.value):
            raise NoValue

    @property
    def _next(self) -> str:
        return self._tokens[self._place] if self._place < len(self._tokens) else ""

    def _take(self, *wanted: str) -> str:
        """The next token, if it is one of these or none is named."""
        if wanted and self._next not in wanted:
            return ""
        self._place += 1
        return self._tokens[self._place - 1] if self._place <= len(self._tokens) else ""

    def _sized(self, value: Any) -> Any:
        self.bits += abs(mp.mag(value)) if value and mp.isfinite(value) else 0
        if self.bits > _MOST_BITS:
            raise NoValue
        return value

    def _sum(self) -> Any:
        total = self._product()
        while sign := self._take("+", "-"):
            total += self._product() * (1 if sign == "+" else -1)
        return total

    def _product(self) -> Any:
        start = self._place
        total = self._signed()
        while self._next not in _ENDS_A_PRODUCT and not (self._next == "|" and self._in_bars):
            middle = self._place
            if self._take("/"):
                total /= self._signed()
            elif self._take(r"\cdot"):
                total *= self._signed()
            elif (
                is_number(self._next)
                and is_number(self._tokens[self._place - 1])
                and {"^", "_"}.isdisjoint(self._tokens[max(0, self._place - 2) : self._place])
            ):
                raise NoValue
            else:
                total *= self._power()
            self._check_vectors(self._tokens[start:middle], self._tokens[middle : self._place])
        return total

    def _check_vectors(self, left: Tokens, right: Tokens) -> None:
        """Refuse a product of vectors or operators, except one dot product, which behaves as a product of numbers."""
        if right[0] != "/" and all({r"\vec", r"\hat"} & set(factor) for factor in (left, right)):
            one_dot = right[0] == r"\cdot" and r"\cdot" not in left + right[1:]
            if not one_dot or {"|", "^", "/", r"\frac", r"\sqrt", r"\hat"} & set(self._tokens):
                raise NoValue

    def _signed(self) -> Any:
        sign = self._take("+", "-")
        return self._signed() * (1 if sign == "+" else -1) if sign else self._power()

    def _power(self) -> Any:
        first = self._next
        value = self._atom()
        while mark := self._take("^", "!", "%"):
            if mark == "%":
                value /= 100
            elif mark == "!":
                value = self._sized((mp.fac2 if self._take("!") else mp.factorial)(self._small(value)))
            elif self._take(r"\circ"):
                value *= mp.pi / 180
            else:
                exponent = self._argument()
                value = self._raised(value, exponent)
                of_a_function = exponent == -1 or len(first_group(self._tokens[self._place :])) == 3
                if self._next == "^" or (of_a_function and self._is_called(first)):  # 2^3^2, h^2(3): two readings
                    raise NoValue
        return value

    def _small(self, value: Any) -> Any:
        """Return the argument of a function or a power, unless the result would take too long to compute."""
        if abs(value) > _MOST_BITS or (mp.prec > _MOST_INEXACT_BITS and not mp.isint(value)):
            raise NoValue
        return value

    def _raised(self, base: Any, exponent: Any) -> Any:
        if not mp.isint(exponent):
            self.radicands.append(base)
        return self._sized(mp.power(base, self._small(exponent)))

    def _argument(self) -> Any:
        """Of a command or a power: a group, or one token."""
        token = self._next
        if token in OPENING or token in (r"\frac", r"\sqrt"):
            return self._atom()
        if token and is_number(token):
            return self._number(self._take())
        return self._named(self._take())

    def _number(self, token: str) -> Any:
        self.bits += 4 * len(token)
        return self._sized(mp.mpf(token))

    def _atom(self) -> Any:
        token = self._take()
        if token and is_number(token):
            return self._literal(token)
        if token in _BRACKETS:
            (closing, function) = _BRACKETS[token]
            outer = self._in_bars
            self._in_bars = token == "|"
            value = self._sum()
            self._in_bars = outer
            if not self._take(closing):
                raise NoValue
            return function(value)
        if token == r"\frac":
            return self._argument() / self._argument()
        if token == r"\binom":
            return self._sized(mp.binomial(self._small(self._argument()), self._small(self._argument())))
        if token == r"\sqrt":
            degree = self._atom() if self._next == "[" else 2
            value = self._argument()
            if degree % 2 != 1:
                self.radicands.append(value)
            odd_of_negative = mp.im(value) == 0 and mp.re(value) < 0 and degree % 2 == 1
            return -mp.power(-value, 1 / mp.mpf(degree)) if odd_of_negative else mp.power(value, 1 / mp.mpf(degree))
        if token in _FUNCTIONS:
            return self._call(token)
        if token in _EXTREMES and self._take("(", r"\{"):
            values = [self._sum()]
            while self._take(","):
                values.append(self._sum())
            if len(values) < 2 or not self._take(")", r"\}"):
                raise NoValue
            return _EXTREMES[token](values)
        return self._angle() if token == r"\angle" else self._symbol(token)

    def _angle(self) -> Any:
        """Return the variable that an angle's points or its number name. ABC is CBA, but not ACB."""
        points = [self._take()] if self._next.isdigit() else []
        while is_letter(self._next):
            points.append(self._take() + self._marks())
        if not points:
            raise NoValue
        return self._variable(r"\angle" + "".join(min(points, points[::-1])))

    def _symbol(self, token: str) -> Any:
        name = token
        if token in _ACCENTS or self._is_differential(token):
            name += self._raw()
        elif not is_letter(token):
            return self._named(token)
        elif token.isupper() and self._next.isupper() and _SEGMENTS.search(" ".join(self._tokens)):
            name = "".join(sorted([token, self._take()]))
            if self._next.isupper() or self._next in ("_", "'"):  # ABC is no segment, and CD_1 is not DC_1.
                raise NoValue
        name += self._marks()
        # For an unknown function, any will do that keeps its arguments apart.
        if self._is_called("f" if token in _ACCENTS else token):
            return mp.sin(self._variable(name) * self._atom() + self._variable(name + "()")) + 2
        return self._named(name) if name in _CONSTANTS else self._variable(name)

    def _marks(self) -> str:
        marks = ""
        while mark := self._take("_", "'"):
            marks += mark + (self._raw() if mark == "_" else "")
        return marks

    def _is_differential(self, token: str) -> bool:
        """Whether this and the next letter are one thing, as dx and Δx are."""
        if token not in ("d", r"\Delta", r"\delta") or not is_letter(self._next):
            return False
        divides = {("{", token), ("/", token)} & set(pairwise(self._tokens)) and self._tokens.count(token) > 1
        return token == r"\Delta" or self._next in "txyz" or bool(divides)

    def _is_called(self, letter: str) -> bool:
        """Whether brackets follow that hold this letter's argument, as in I(0), and not a factor, as in k(k + 3)."""
        if self._next not in ("(", "[") or not is_letter(letter):
            return False
        group = first_group(self._tokens[self._place :])
        inside = group[1:-1]
        before = self._tokens[: self._place - 1][-1:]
        is_gravity = re.fullmatch(r"[\w.)}]+|\\mu|\\rho", "".join(before)) and set(filter(is_letter, inside)) - {*"xtn"}
        is_function = letter in ("f", r"\Gamma", r"\zeta") or (letter == "g" and not is_gravity)  # as in mg(d + x)
        if self._next == "(" and (is_function or self._tokens[self._place - 1] == "'"):
            return True
        after = self._tokens[self._place + len(group) :][:2]
        if letter in inside or (inside[:1] == (r"\frac",) and any(map(is_letter, inside))):
            return False
        if split(inside[1:] if inside[:1] == ("-",) else inside, {"+", "-"})[1]:  # T(n - 1) + T(n - 2)
            return 1 < self._tokens.count(letter) == list(pairwise(self._tokens)).count((letter, self._next))
        is_a_base = after[:1] == ("^",) and (len(inside) > 1 or not is_number(after[-1]))  # P(1.05)^t
        return not is_a_base or inside == ("0",)

    def _literal(self, token: str) -> Any:
        value = self._number(token)
        ahead = self._tokens[self._place : self._place + 7]
        shape = tuple("9" if each.isdigit() else each for each in ahead)
        if token.isdigit() and shape == (r"\frac", "{", "9", "}", "{", "9", "}") and int(ahead[2]) < int(ahead[5]):
            return value + self._atom()  # a mixed number
        point = int(shape[:1] == (".",))
        if shape[point:][:4] == (r"\overline", "{", "9", "}") and ("." in token or point):
            self._place += point + 4  # a repeating decimal
            digits = ahead[point + 2]
            return value + self._number(digits) / (10 ** len(digits) - 1) / 10 ** len(token.partition(".")[2])
        return value

    def _call(self, name: str) -> Any:
        base = self._argument() if name == r"\log" and self._take("_") else None
        power = self._argument() if self._take("^") else 1
        if self._next == "(":
            value = self._atom()
        else:  # sin 2x cos x
            value = self._power()
            while is_letter(self._next) or self._next == r"\pi":
                value *= self._power()
        inverse = _FUNCTIONS.get(rf"\arc{name[1:]}")
        if power == -1 and inverse:
            return inverse(value)
        function = _FUNCTIONS[name] if base is None else lambda x: mp.log(x, base)
        return self._raised(function(value if "l" in name else self._small(value)), power)

    def _raw(self) -> str:
        """Take a group, and return its spelling."""
        group = first_group(self._tokens[self._place :])
        self._place += max(1, len(group))
        return spelling([token for token in group if token not in ("{", "}")])

    def _named(self, token: str) -> Any:
        if token in _CONSTANTS:
            return +_CONSTANTS[token]
        if not is_letter(token):
            raise NoValue
        return self._variable(token)

    def _variable(self, name: str) -> Any:
        self.variables.add(name)
        return self._point.value(name)
