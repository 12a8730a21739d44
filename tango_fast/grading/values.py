"""Whether two expressions have the same value, by evaluating both at the same few points.

Every token must be understood, or the expression has no value: nothing can be lost in a parse. The precision follows
the size of the numbers, so 2^2023 - 1 and 2^2023 - 2 differ.
"""

import random
from collections.abc import Callable
from typing import Any

from mpmath import mp

from tango_fast.grading.spelling import CLOSING, OPENING, Tokens, is_number, spelling

_MOST_BITS = 60_000
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh")
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {rf"\{name}": getattr(mp, name) for name in (*_TRIGONOMETRY, "exp", "ln")}
_FUNCTIONS |= {rf"\arc{name}": getattr(mp, f"a{name}") for name in _TRIGONOMETRY[:4]} | {
    r"\log": mp.log10,
    r"\lg": mp.log10,
}
_BRACKETS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{opening: (closing, mp.mpmathify) for opening, closing in ("()", "[]", "{}")},
    "|": ("|", abs),
    r"\lfloor": (r"\rfloor", lambda x: mp.floor(x + mp.eps**0.5)),
    r"\lceil": (r"\rceil", lambda x: mp.ceil(x - mp.eps**0.5)),
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi rho sigma tau phi chi psi omega"
_LETTERS = {rf"\{name}" for name in (*_GREEK.split(), *_GREEK.title().split(), "ell", "hbar")}
_CONSTANTS = {r"\pi": mp.pi, "e": mp.e, "i": mp.j, r"\infty": mp.inf}
_ENDS_A_PRODUCT = {"", "+", "-", r"\rfloor", r"\rceil", *CLOSING}


class NoValue(Exception):
    """The tokens are not one expression that can be evaluated."""


def is_letter(token: str) -> bool:
    return (len(token) == 1 and token.isascii() and token.isalpha()) or token in _LETTERS


class _Evaluation:
    """A recursive-descent parser that computes as it reads. `point` decides the variables' values."""

    def __init__(self, tokens: Tokens, point: int) -> None:
        self._tokens, self._place, self._point, self._in_bars = tokens, 0, point, False
        self.variables: set[str] = set()
        self.bits = 0  # that a sum of these numbers could need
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
        total = self._signed()
        while self._next not in _ENDS_A_PRODUCT and not (self._next == "|" and self._in_bars):
            if self._take("/"):
                total /= self._signed()
            elif self._take(r"\cdot"):
                total *= self._signed()
            elif (
                is_number(self._next)
                and is_number(self._tokens[self._place - 1])
                and "^" not in self._tokens[max(0, self._place - 2) : self._place]
            ):
                raise NoValue
            else:
                total *= self._power()
        return total

    def _signed(self) -> Any:
        if sign := self._take("+", "-"):
            return self._signed() * (1 if sign == "+" else -1)
        return self._power()

    def _power(self) -> Any:
        value = self._atom()
        while mark := self._take("^", "!", "%"):
            if mark == "%":
                value /= 100
            elif mark == "!":
                value = self._sized((mp.fac2 if self._take("!") else mp.factorial)(self._small(value)))
            elif self._take(r"\circ"):
                value *= mp.pi / 180
            else:
                value = self._raised(value, self._argument())
                if self._next == "^":  # 2^3^2 can be read in two ways
                    raise NoValue
        return value

    def _small(self, value: Any) -> Any:
        if abs(value) > _MOST_BITS:
            raise NoValue
        return value

    def _raised(self, base: Any, exponent: Any) -> Any:
        return self._sized(mp.power(base, self._small(exponent)))

    def _argument(self) -> Any:
        """Of a command or a power: a group, or one token."""
        token = self._next
        if token in OPENING or token in (r"\frac", r"\sqrt"):
            return self._atom()
        if is_number(token):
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
            (closing, function), outer, self._in_bars = _BRACKETS[token], self._in_bars, token == "|"
            value, self._in_bars = self._sum(), outer
            if not self._take(closing):
                raise NoValue
            return function(value)
        if token == r"\frac":
            return self._argument() / self._argument()
        if token == r"\binom":
            return self._sized(mp.binomial(self._small(self._argument()), self._small(self._argument())))
        if token == r"\sqrt":
            degree, value = self._atom() if self._next == "[" else 2, self._argument()
            odd_of_negative = mp.im(value) == 0 and mp.re(value) < 0 and degree % 2 == 1
            return -mp.power(-value, 1 / mp.mpf(degree)) if odd_of_negative else mp.power(value, 1 / mp.mpf(degree))
        if token in _FUNCTIONS:
            return self._call(token)
        if token in (r"\vec", r"\hat", r"\bar", r"\overline", r"\angle"):
            token += self._raw()
        elif not is_letter(token):
            return self._named(token)
        while mark := self._take("_", "'"):
            token += mark + (self._raw() if mark == "_" else "")
        if token[0] in "fg" and self._next == "(":  # an unknown function: any will do that keeps its arguments apart
            return mp.sin(self._variable(token) * self._atom() + self._variable(token + "()")) + 2
        return self._named(token) if token in _CONSTANTS else self._variable(token)

    def _literal(self, token: str) -> Any:
        value, ahead = self._number(token), self._tokens[self._place : self._place + 7]
        shape = tuple("9" if each.isdigit() else each for each in ahead)
        if token.isdigit() and shape == (r"\frac", "{", "9", "}", "{", "9", "}") and int(ahead[2]) < int(ahead[5]):
            return value + self._atom()  # a mixed number
        if shape[(point := int(shape[:1] == (".",))) :][:4] == (r"\overline", "{", "9", "}") and (
            "." in token or point
        ):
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
        if power == -1 and (inverse := _FUNCTIONS.get(rf"\arc{name[1:]}")):
            return inverse(value)
        function = _FUNCTIONS[name] if base is None else lambda x: mp.log(x, base)
        return self._raised(function(value if "l" in name else self._small(value)), power)

    def _raw(self) -> str:
        """A group as it is spelt."""
        start, depth = self._place, 0
        while (token := self._take()) and (depth := depth + (token == "{") - (token == "}")):
            pass
        return spelling([each for each in self._tokens[start : self._place] if each not in ("{", "}")])

    def _named(self, token: str) -> Any:
        if token in _CONSTANTS:
            return +_CONSTANTS[token]
        if not is_letter(token):
            raise NoValue
        return self._variable(token)

    def _variable(self, name: str) -> Any:
        self.variables.add(name)
        rng = random.Random(f"{name} {self._point}")
        return mp.mpf(
            rng.uniform(1, 4) if self._point < 3 else rng.choice([-1, 1]) * rng.randint(1, 10 ** rng.randint(1, 3))
        )


def variables(tokens: Tokens) -> set[str]:
    with mp.workprec(100):
        return _Evaluation(tokens, 0).variables


def _compared(expressions: tuple[Tokens, ...], relation: Callable[[list[list[Any]], Any], bool]) -> bool:
    """`relation` is given each point's values, and the size below which a difference is rounding."""
    try:
        with mp.workprec(100):
            first = [_Evaluation(tokens, 0) for tokens in expressions]
        bits, free = sum(each.bits for each in first) + 60, any(each.variables for each in first)
        stepped = free and any(mark in tokens for tokens in expressions for mark in ("|", r"\lfloor", r"\lceil"))
        with mp.workprec(3 * bits + 100):
            points = range(3, 40) if stepped else range(3 if free else 1)  # there, whole numbers of both signs
            return relation(
                [[_Evaluation(tokens, point).value for tokens in expressions] for point in points], mp.ldexp(1, -bits)
            )
    except (NoValue, ZeroDivisionError):
        return False


def same_value(gold: Tokens, answer: Tokens) -> bool:
    """Exactly; or one is a decimal of six places or more, and the other no decimal, which rounds to it."""
    if {r"\lfloor", r"\lceil"} & set(gold) & set(answer) and any(map(is_letter, gold)):
        digits = [sorted(filter(is_number, each)) for each in (gold, answer)]  # steps may agree at every point tried
        if len(digits[0]) == len(digits[1]) and digits[0] != digits[1]:
            return False
    decimals = [each[-1] for each in (gold, answer) if each and each[:-1] in ((), ("-",)) and is_number(each[-1])]
    places = len(decimals[0].partition(".")[2]) if len(decimals) == 1 else 0
    rounded = places >= 6 and not any("." in token for token in (*gold, *answer) if token not in decimals)

    def equal(points: list[list[Any]], tolerance: Any) -> bool:
        ((a, b), *_) = points
        if rounded and abs(a - b) <= min(mp.mpf(10) ** -places / 2, abs(a) / 10**4):
            return True
        return all(a == b or abs(a - b) < tolerance for a, b in points)

    return _compared((gold, answer), equal)


def same_relation(gold: tuple[Tokens, Tokens], answer: tuple[Tokens, Tokens], signed: bool) -> bool:
    """Whether one's left side less its right is a constant times the other's; a positive one, if `signed`."""

    def proportional(points: list[list[Any]], tolerance: Any) -> bool:
        ours, theirs = [a - b for a, b, _, _ in points], [c - d for _, _, c, d in points]
        if len(points) == 1 or abs(ours[0] - ours[1]) < tolerance or abs(theirs[0]) < tolerance:
            return False  # without variables, any two true equations would be equal
        factor = ours[0] / theirs[0]
        return all(abs(a - factor * b) < tolerance for a, b in zip(ours, theirs, strict=True)) and (
            not signed or mp.re(factor) > 0
        )

    return _compared((*gold, *answer), proportional)


def nearly(first: Tokens, second: Tokens) -> bool:
    """Whether the first, rounded or cut as the decimal that is second, gives it."""
    unit = mp.mpf(10) ** -len(second[-1].partition(".")[2]) if second else 0
    return _compared((first, second), lambda points, _: all(abs(a - b) < unit for a, b in points))
