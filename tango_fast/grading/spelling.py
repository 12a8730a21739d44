"""Turns an answer into tokens, so that its spellings (spacing, LaTeX variants, Unicode, plain text) become one.

Only what cannot change a value is dropped. A word is a token that starts with WORD.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tango_fast.grading.words import CONNECTIVES, is_bare_word

Tokens = tuple[str, ...]
WORD = "`"
AND = WORD + "and"
OR = WORD + "or"
OPENING = {"(", "[", "{", r"\{", r"\langle", r"\begin"}
CLOSING = {")", "]", "}", r"\}", r"\rangle", r"\end"}

_SYMBOLS = {
    "−–—": "-", "·⋅∙": r"\cdot ", "÷⁄∕": "/", "∞": r"\infty ", "∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ",
    "≤⩽≦": r"\le ", "≥⩾≧": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∓": r"\mp ", "°": r"^\circ ",
    "√": r"\root ", "∛": r"\root[3]", "∅": r"\emptyset ", "∠": r"\angle ", "△": r"\triangle ", "…⋯": r"\dots ",
    "ℝ": r"\mathbb{R}", "ℤ": r"\mathbb{Z}", "ℕ": r"\mathbb{N}", "ℚ": r"\mathbb{Q}", "′’": "'", "∣": "|", "、": ",",
    "⌊": r"\lfloor ", "⌋": r"\rfloor ", "⌈": r"\lceil ", "⌉": r"\rceil ", "。": ".", "→": r"\to ", "~`\u200b": " ",
    "×": r"\times ", "≡": r"\equiv ", "∖": r"\setminus ", "℃": r"^\circ C", "℉": r"^\circ F", "\u00b5": r"\mu ",
    "\u2126": r"\Omega ", "ℏħ": r"\hbar ", "ℓ": r"\ell ", "€": r"\text{ euro} ", "£": r"\text{ gbp} ",
    "¥￥": r"\text{ yen} ", "₹": r"\text{ rupee} ", "₩": r"\text{ won} ", "₽": r"\text{ ruble} ", "¢": r"\text{ cent} ",
}  # fmt: skip
_TRANSLATION = {ord(symbol): latex for symbols, latex in _SYMBOLS.items() for symbol in symbols}
_SYNONYMS = {
    r"\frac": r"\dfrac \tfrac \cfrac", r"\binom": r"\dbinom \tbinom", r"\cdot": r"\times \ast *", "/": r"\div",
    r"\le": r"\leq \leqslant \leqq <=", r"\ge": r"\geq \geqslant \geqq >=", r"\ne": r"\neq", "<": r"\lt", ">": r"\gt",
    "|": r"\mid \vert \lvert \rvert", "%": r"\%", r"\dots": r"\ldots \cdots", r"\emptyset": r"\varnothing",
    r"\{": r"\lbrace", r"\}": r"\rbrace", r"\phi": r"\varphi", r"\epsilon": r"\varepsilon", r"\lambda": r"\lamda",
    r"\to": r"\rightarrow", r"\vec": r"\overrightarrow", ":": r"\colon", "'": r"\prime", r"\setminus": r"\backslash",
    WORD + "Å": r"\AA",
}  # fmt: skip
_CANONICAL = {other: token for token, others in _SYNONYMS.items() for other in others.split()}
_BALANCED = r"(?:[^{}]|\{" * 4 + r"[^{}]*+" + r"\})*+" * 4  # what a group may hold: more groups, four deep
_BOLD = r"\\(?:mathbf|boldsymbol|bm|pmb)(?![a-zA-Z])"
_STYLE = rf"(?:{_BOLD}|\\(?:mathit|mathsf|underline|boxed|operatorname|textcolor\{{\w+\}}))\s*\{{({_BALANCED})\}}"
_MATRIX = r"\\begin\{matrix\}((?:(?!\\end).)*+)\\end\{matrix\}"
_UNIT = r"\\(?:text|mathrm)\{[a-zA-Z ]+\}(?:\^\{\d\})?"
_REWRITES = [
    (r"\\\\(?: *\[[\d.]+ ?[a-z]{2}\])?", "\0"),  # a row's end, until the other backslashes have been dealt with
    (r"\\log_(\d)(\d+)(?=\s*(?:$|[-+)}]))", r"\\log_\1 \2"),
    (r"([_^]|\\sqrt) *(\d+)(?!\.?\d)", r"\1{\2}"),  # these digits start no group of three, as in \log_2 128
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,;: ]\s?| )(?=\d{3}(?![\d/]))", "\1"),  # between digit groups, beyond doubt
    (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|rm|bf)(?![a-zA-Z])", " "),
    (r"(?<=\d)\\(?:text|mathrm)\{([KT])\}", r"\1"),  # Without a space, this may be a scale rather than a unit.
    (r"\$ ?, ?\$(?=\d)", ", "),  # One formula ends and the next begins, so this $ is no dollar.
    (r"\\\$|\$(?=\d(?:[^$]|\$\d)*+$)|^([^$]*\d ?)\$$", r"\1\\text{ dollar} "),  # Any other $ delimits maths.
    (r"\(\$\)|\$|\\[,;:! ()\[\]]|^\\(?=\d)", " "),
    (r"\^ *(\{[^{}]*\}|\w) *_ *(\{[^{}]*\}|\w)", r"_\2^\1"),
    *[(_STYLE, r" \1")] * 2,  # one style may hold another
    (rf"{_BOLD}|\\(?:no)?limits|\\color\{{\w+\}}", " "),
    (r"\\begin\{array\}\s*\{[lcr| ]*\}", r"\\begin{matrix}"),
    (r"\\end\{array\}", r"\\end{matrix}"),
    (rf"(?s)[(\[]\s*{_MATRIX}\s*[)\]]", r"\\begin{matrix}\1\\end{matrix}"),
    (rf"(?s)\\\{{\s*{_MATRIX}(?!\s*\\\}})", r"\\begin{cases}\1\\end{cases}"),
    (r"^([^{}]*\\choose[^{}]*)$", r"{\1}"),
    (r"\{((?:[^{}]|\{[^{}]*\})*)\\choose((?:[^{}]|\{[^{}]*\})*)\}", r"{\\binom{\1}{\2}}"),
    (rf"(?<=\d)\s*\\[dt]?frac\{{({_UNIT})\}}\{{({_UNIT})\}}", r" \1/(\2)"),
    (r"\\(?:text|mathrm)\{\s*mod(?:ulo)?\s*\}|(?:\\[bp]?|(?<![a-zA-Z]))mod(?:ulo)?(?![a-zA-Z])", r"\\bmod "),
    (r"\(\s*\\bmod([^()]*)\)|\\bmod\s*(\w+)", r"\\bmod{\1\2}"),
    (r"(?i:(?:the set of )?\b(?:all|any) real(?:s| numbers?| values?)?)\b|\\mathbb +R", r"\\mathbb{R}"),
    ("other than", "except"),
    (r"\\\{\s*\\\}", r"\\emptyset "),
    (r"\\degree(?![a-z])|\^\s*\{\s*\\circ\s*\}", r"^\\circ "),
    (r"(?<![\\a-zA-Z])(?:infinity|inf|oo)(?![a-zA-Z])", r"\\infty "),
    (r"(?<![\\a-zA-Z])(pi|exp|ln|log|(?:arc)?(?:sin|cos|tan)|cot|(?:sec|max|min)(?=\s*\()|csc)(?![a-zA-Z])", r"\\\1 "),
    (r"(?<![\\a-zA-Z])sqrt", r"\\root "),
    (r"\*\*", "^"),
    (r"(?<=\d) *x *(?=10 *\^)", r"\\cdot "),
    (r"(?<=\d)\.(?=[-+*/)eE}])|(?<=\d)(?:\^ *\{?)?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}*$", ""),  # 5./4, and 7th
    (r"(?<![\\\w])([a-z]{1,9}[aeiou][a-z]{1,9})-(?=[a-z]{2,}s\b)", r"\1 "),  # light-years, pull-ups
    (r" an? (?=hour|day|week|month|year)", " per "),
    # A unit in brackets, as in 26 (°C) or 26 (square feet).
    (r"(?<=\d) *\((\^\\circ *[CF]?)\)$", r"\1"),
    (r"^([\d.,/ -]+)(?: |(?=.\w{4}))\(((?:[a-zA-Z]{2,}+[ /]*)+|[mgsLlh]|\\?%)\^?[23]?\)$", r"\1\\text{ \2}"),
    (r"(?<![\d.\1])(\d{1,3}(?:\1\d{3})+)".replace(r"\1", "\1"), lambda found: found[1].replace("\1", "")),
    ("\1", " "),
    (r"(?<![\w.^}])(\d+\.?\d*)[eE]([-+]?\d+)(?![\w.])", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\w.^_}/])(\d+) +(\d+) */ *(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),  # 3 2/5
    (r"\\root *(\[\d\])? *(\d+(?:\.\d+)?)", r"\\sqrt\1{\2}"),  # unlike LaTeX's, it covers the whole number
    (r"\\root", r"\\sqrt"),
    (r"\^ *(-?\d\d+(?!\d*\.\d)|-\d)", r"^{\1}"),
    (r"(\\[dtc]?frac|\\binom) *(\d) *(\d)", r"\1{\2}{\3}"),
    (r"(?i)(?<![a-z])([ap])\. ?m\.?(?= *\}? *$)", lambda found: f"{found[1].lower()}m"),
    ("\0", r"\\\\"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_GROUPED = re.compile(r"(?<![\d.,(\[])[1-9]\d{0,2}(?:,\d{3})+(?![\d,]*\d)")
_BOLD_LETTER = re.compile(rf"{_BOLD}\s*(?:\{{\s*([a-zA-Z]|\\[a-z]+)\s*\}}|([a-zA-Z]))")
_TOKEN = re.compile(
    rf"\\(?:text(?:bf|it|rm|normal|tt)?|mathrm|mbox)\s*\{{(?P<text>{_BALANCED})\}}|\\(?:begin|end)|\\[a-zA-Z]+|\\.|[<>]="
    r"|\d+\.\d+|\.\d+|\d+|(?P<letters>[^\W\d_]+)|\S"
)


@lru_cache(maxsize=256)  # a group's solutions share their gold
def readings(answer: str) -> list[Tokens]:
    """Return each way to read an answer as tokens.

    A comma may part a list or the digits of a number, as in 120,130. Beside a fraction, a few letters may be a unit or
    a product, as in \\frac{1}{3} ml^2.
    """
    if answer.isascii() and answer.isdigit():
        return [(answer,)]
    text = "".join(map(_latex, re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+|[₀-₉]+", _script, answer))).translate(_TRANSLATION)
    text = _with_vectors(unicodedata.normalize("NFKC", text))
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    text = text.strip().removesuffix(".")
    grouped = _GROUPED.sub(lambda found: found[0].replace(",", ""), text)
    texts = [grouped] if re.search(r",0\d\d", text) else [grouped, text]
    texts += [_TOKEN.sub(_as_product, grouped)] if "frac" in text else []
    return [_with_numbered_indices(_bare(_tokens(each))) for each in dict.fromkeys(texts)]


def _as_product(token: re.Match[str]) -> str:
    return " ".join(token[0]) if token["letters"] and len(token[0]) < 4 and token[0] not in CONNECTIVES else token[0]


def spelling(tokens: Sequence[str]) -> str:
    """Equal for answers that differ only in how they are spaced, and in what is set as text."""
    return "".join(
        f"[{token}]" if is_number(token) or token[0] == "\\" else token.removeprefix(WORD) for token in tokens
    )


def joined(parts: Sequence[Tokens], marks: Sequence[str]) -> Tokens:
    """Undo `split`."""
    return tuple(token for part, mark in zip(parts, [*marks, ""], strict=True) for token in (*part, mark) if token)


def is_number(token: str) -> bool:
    return token[-1] in "0123456789" and token[0] in ".0123456789"


def split(tokens: Sequence[str], marks: set[str]) -> tuple[list[Tokens], list[str]]:
    """The parts between those marks that stand outside all brackets, and the marks."""
    parts = []
    found = []
    depth = 0
    start = 0
    for place, token in enumerate(tokens):
        depth += (token in OPENING) - (token in CLOSING)
        if token in marks and not depth:
            parts.append(tuple(tokens[start:place]))
            found.append(token)
            start = place + 1
    return [*parts, tuple(tokens[start:])], found


def first_group(tokens: Tokens) -> Tokens:
    """The first token, and if that opens a bracket, all up to its close. Nothing, if it is never closed."""
    depth = 0
    for place, token in enumerate(tokens):
        depth += (token in OPENING) - (token in CLOSING)
        if depth <= 0:
            return tokens[: place + 1]
    return ()


def is_enclosed(tokens: Tokens) -> bool:
    """Whether the first token opens a bracket that only the last one closes."""
    return 1 < len(tokens) == len(first_group(tokens))


def _script(found: re.Match[str]) -> str:
    return f"{'_' if found[0][0] in '₀₁₂₃₄₅₆₇₈₉' else '^'}{{{unicodedata.normalize('NFKC', found[0])}}}"


def _latex(character: str) -> str:
    name = "" if character.isascii() else unicodedata.name(character, "")
    if name.startswith("VULGAR FRACTION"):
        return r"\frac{%s}{%s}" % tuple(unicodedata.normalize("NFKC", character).split("⁄"))  # noqa: UP031
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name)
    if greek:
        return f"\\{greek[2].lower() if greek[1] == 'SMALL' else greek[2].capitalize()} "
    return character


def _with_vectors(text: str) -> str:
    """Bold letters that are multiplied are vectors or matrices, and a cross between vectors is no plain product."""
    marked = _BOLD_LETTER.sub(r"\\vec{\1\2}", text)
    several = len(re.findall(r"\\(?:vec|hat|overrightarrow)", marked)) > 1 or r"\nabla" in text
    multiplied = several and re.search(r"\\times(?!\s*\d)|\\cross|(?:\\cdot|\\vec\{\w\})[\s(]*\\vec", marked)
    return re.sub(r"\\times(?!\s*\d)", r"\\cross ", marked) if multiplied else text


def _with_numbered_indices(tokens: Tokens) -> Tokens:
    """Rename the index of each sum or product within its own term, since its letter makes no difference."""
    starts = [place for place, token in enumerate(tokens) if token in (r"\sum", r"\prod")]
    for number, start in enumerate(starts):
        term = split(first_group(("(", *tokens[start:], ")"))[1:-1], {"+", "-", "=", ","})[0][0]
        if term[1:3] == ("_", "{") and term[4:5] in (("=",), (r"\ge",)) and not is_number(term[3]):
            renamed = (rf"\index{number}" if token == term[3] else token for token in term)
            tokens = (*tokens[:start], *renamed, *tokens[start + len(term) :])
    return tokens


def _tokens(text: str, as_text: bool = False, previous: str = "") -> Iterator[str]:
    for found in _TOKEN.finditer(text):
        if found["text"] is not None:
            tokens = list(_tokens(found["text"], True, previous))
        elif found["letters"]:
            letters = found["letters"]
            follows_a_value = bool(re.fullmatch(rf"[\d.]*\d|{WORD}.+|\}}|\\pi", previous))
            if as_text:
                word = len(letters) > 1 or ((follows_a_value or previous == r"\mu") and letters not in "ei")
            else:
                word = is_bare_word(letters, text[max(0, found.start() - 1) : found.start()] in " (", follows_a_value)
            tokens = [WORD + letters] if word else list(letters)
        else:
            tokens = [_CANONICAL.get(found[0], found[0])]
        previous = tokens[-1] if tokens else previous
        yield from tokens


def _bare(tokens: Iterator[str]) -> Tokens:
    """Remove the braces around an index or an exponent of one character, so that x^{2} is x^2."""
    return tuple(re.sub(r"(?<=[\^_] )\{ (\S|\\\S+) \}", r"\1", " ".join(tokens)).split())
