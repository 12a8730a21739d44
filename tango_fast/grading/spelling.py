"""Turns an answer into tokens, so that its spellings (spacing, LaTeX variants, Unicode, plain text) become one.

Only what cannot change a value is dropped. A word is a token that starts with WORD.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence

from tango_fast.grading.words import is_bare_word

Tokens = tuple[str, ...]
WORD = "`"
OPENING, CLOSING = {"(", "[", "{", r"\{", r"\langle", r"\begin"}, {")", "]", "}", r"\}", r"\rangle", r"\end"}

_SYMBOLS = {
    "−–—": "-", "×·⋅∙": r"\cdot ", "÷⁄∕": "/", "∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ",
    "≤⩽≦": r"\le ", "≥⩾≧": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∓": r"\mp ", "°": r"^\circ ",
    "√": r"\root ", "∛": r"\root[3]", "∅": r"\emptyset ", "∠": r"\angle ", "△": r"\triangle ", "…⋯": r"\dots ",
    "ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "ℚ": r"\mathbb{Q}", "′’": "'", "∣": "|", "、": ",",
    "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "。": ".", "→": r"\to ", "~€£¥\u200b": " ",
}  # fmt: skip
_TRANSLATION = {ord(symbol): latex for symbols, latex in _SYMBOLS.items() for symbol in symbols}
_SYNONYMS = {
    r"\frac": r"\dfrac \tfrac \cfrac", r"\binom": r"\dbinom \tbinom", r"\cdot": r"\times \ast *", "/": r"\div",
    r"\le": r"\leq \leqslant \leqq <=", r"\ge": r"\geq \geqslant \geqq >=", r"\ne": r"\neq", "<": r"\lt", ">": r"\gt",
    "|": r"\mid \vert \lvert \rvert", "%": r"\%", r"\dots": r"\ldots \cdots", r"\emptyset": r"\varnothing",
    r"\{": r"\lbrace", r"\}": r"\rbrace", r"\phi": r"\varphi", r"\epsilon": r"\varepsilon", r"\lambda": r"\lamda",
    r"\to": r"\rightarrow", r"\vec": r"\overrightarrow", ":": r"\colon", "'": r"\prime",
}  # fmt: skip
_CANONICAL = {other: token for token, others in _SYNONYMS.items() for other in others.split()}
_REWRITES = [
    (r"\\\\", "\0"),  # a row's end, until the other backslashes have been dealt with
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,;: ]\s?| )(?=\d{3}(?![\d/]))", "\1"),  # between digit groups, beyond doubt
    (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|rm|bf)(?![a-zA-Z])", " "),
    (r"\\?\$|\\[,;:! ()\[\]]|\\(?=\d)", " "),
    (r"\\(?:mathbf|boldsymbol|mathit|boxed|operatorname)\s*\{([^{}]*)\}", r" \1"),
    (r"\\degree(?![a-z])|\^\s*\{\s*\\circ\s*\}", r"^\\circ "),
    (r"(?<![\\a-zA-Z])(?:infinity|inf|oo)(?![a-zA-Z])", r"\\infty "),
    (r"(?<![\\a-zA-Z])(pi|exp|ln|log|(?:arc)?(?:sin|cos|tan)|cot|sec(?=\s*\()|csc)(?![a-zA-Z])", r"\\\1 "),
    (r"(?<![\\a-zA-Z])sqrt", r"\\root "),
    (r"\*\*", "^"),
    (r"(?<![\d.\1])(\d{1,3}(?:\1\d{3})+)".replace(r"\1", "\1"), lambda found: found[1].replace("\1", "")),
    ("\1", " "),
    (r"(?<![\w.^}])(\d+\.?\d*)[eE]([-+]?\d+)(?![\w.])", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\w.^_}/])(\d+) +(\d+) */ *(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),  # 3 2/5
    (r"\\root *(\[\d\])? *(\d+(?:\.\d+)?)", r"\\sqrt\1{\2}"),  # unlike LaTeX's, it covers the whole number
    (r"\\root", r"\\sqrt"),
    (r"\^ *(-?\d\d+(?!\d*\.\d)|-\d)", r"^{\1}"),
    (r"(\\[dtc]?frac|\\binom) *(\d) *(\d)", r"\1{\2}{\3}"),
    (r"(?<![a-zA-Z])([apAP])\.? ?[mM]\.?(?= *\}? *$)(?<=\.)", r"\1m"),
    ("\0", r"\\\\"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_GROUPED = re.compile(r"(?<![\d.,(\[])[1-9]\d{0,2}(?:,\d{3})+(?![\d,]*\d)")
_TOKEN = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|tt)?|mathrm|mbox)\s*\{(?P<text>[^{}]*)\}|\\(?:begin|end)|\\[a-zA-Z]+|\\.|[<>]="
    r"|\d+\.\d+|\.\d+|\d+|(?P<letters>[a-zA-Z]+)|\S"
)


def readings(answer: str) -> list[Tokens]:
    """One, or two where commas may part a list as well as a number's digits, as in 120,130."""
    text = "".join(map(_latex, re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+|[₀-₉]+", _script, answer))).translate(_TRANSLATION)
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    text = text.strip().removesuffix(".")
    joined = _GROUPED.sub(lambda found: found[0].replace(",", ""), text)
    return [
        _bare(list(_tokens(each)))
        for each in dict.fromkeys([joined] if re.search(r",0\d\d", text) and joined != text else [joined, text])
    ]


def spelling(tokens: Sequence[str]) -> str:
    """Equal for answers that differ only in how they are spaced, and in what is set as text."""
    return "".join(
        f"[{token}]" if is_number(token) or token[0] == "\\" else token.removeprefix(WORD) for token in tokens
    )


def is_number(token: str) -> bool:
    return token[-1] in "0123456789" and token[0] in ".0123456789"


def split(tokens: Sequence[str], marks: set[str]) -> tuple[list[Tokens], list[str]]:
    """The parts between those marks that stand outside all brackets, and the marks."""
    parts, found, depth, start = [], [], 0, 0
    for place, token in enumerate(tokens):
        depth += (token in OPENING) - (token in CLOSING)
        if token in marks and not depth:
            parts.append(tuple(tokens[start:place]))
            found.append(token)
            start = place + 1
    return [*parts, tuple(tokens[start:])], found


def is_enclosed(tokens: Sequence[str]) -> bool:
    """Whether the first token opens a bracket that only the last one closes."""
    depth = 0
    for place, token in enumerate(tokens):
        if not (depth := depth + (token in OPENING) - (token in CLOSING)):
            return 0 < place == len(tokens) - 1 and tokens[0] in OPENING
    return False


def _script(found: re.Match[str]) -> str:
    return f"{'_' if found[0][0] in '₀₁₂₃₄₅₆₇₈₉' else '^'}{{{unicodedata.normalize('NFKC', found[0])}}}"


def _latex(character: str) -> str:
    name = "" if character.isascii() else unicodedata.name(character, "")
    if name.startswith("VULGAR FRACTION"):
        return r"\frac{%s}{%s}" % tuple(unicodedata.normalize("NFKC", character).split("⁄"))  # noqa: UP031
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name):
        return f"\\{greek[2].lower() if greek[1] == 'SMALL' else greek[2].capitalize()} "
    return character


def _tokens(text: str, as_text: bool = False, previous: str = "") -> Iterator[str]:
    for found in _TOKEN.finditer(text):
        if found["text"] is not None:
            tokens = list(_tokens(found["text"], True, previous))
        elif letters := found["letters"]:
            follows_a_value = bool(previous) and (is_number(previous) or previous[0] in WORD + "}")
            spaced = text[max(0, found.start() - 1) : found.start()] in " ("
            if as_text:
                word = len(letters) > 1 or (follows_a_value and letters not in "ei")
            else:
                word = is_bare_word(letters, spaced, follows_a_value)
            tokens = [WORD + letters] if word else list(letters)
        else:
            tokens = [_CANONICAL.get(found[0], found[0])]
        previous = tokens[-1] if tokens else previous
        yield from tokens


def _bare(tokens: list[str]) -> Tokens:
    """Without the braces around one character, so that x^{2} is x^2."""
    kept: list[str] = []
    for token in tokens:
        if (
            token == "}"
            and kept[-2:-1] == ["{"]
            and (len(kept[-1]) == 1 or kept[-1][0] == "\\")
            and kept[-3:-2] in (["^"], ["_"])
        ):
            del kept[-2]
        else:
            kept.append(token)
    return tuple(kept)
