"""Tokenizes answers, so that differences in spacing, LaTeX commands, Unicode and plain-text notation disappear.

Only what cannot change a value is dropped. A word is a token that starts with the `WORD` prefix, while the letters of a
product such as xyz are separate tokens.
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
_BALANCED = r"(?:[^{}]|\{" * 4 + r"[^{}]*+" + r"\})*+" * 4  # This matches balanced braces, up to four deep.
_BOLD = r"\\(?:mathbf|boldsymbol|bm|pmb)(?![a-zA-Z])"
_STYLE = rf"(?:{_BOLD}|\\(?:mathit|mathsf|underline|boxed|operatorname|textcolor\{{\w+\}}))\s*\{{({_BALANCED})\}}"
_MATRIX = r"\\begin\{matrix\}((?:(?!\\end).)*+)\\end\{matrix\}"
_UNIT = r"\\(?:text|mathrm)\{[a-zA-Z ]+\}(?:\^\{\d\})?"
# These are applied in order. Two control characters are temporary markers: \0 stands for the end of a matrix row,
# and \1 for a separator between groups of digits.
_REWRITES = [
    (r"\\\\(?: *\[[\d.]+ ?[a-z]{2}\])?", "\0"),  # Hide a row's end until the other backslashes are handled.
    (r"\\log_(\d)(\d+)(?=\s*(?:$|[-+)}]))", r"\\log_\1 \2"),
    (r"([_^]|\\sqrt) *(\d+)(?!\.?\d)", r"\1{\2}"),  # The braces keep \log_2 128 from being read as 2,128.
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[,;: ]\s?| )(?=\d{3}(?![\d/]))", "\1"),  # These can only separate digit groups.
    (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|rm|bf)(?![a-zA-Z])", " "),
    (r"(?<=\d)\\(?:text|mathrm)\{([KT])\}", r"\1"),  # Without a space, this may be a scale rather than a unit.
    (r"\$ ?, ?\$(?=\d)", ", "),  # One formula ends and the next begins, so this $ is not a dollar.
    (r"\\\$|\$(?=\d(?:[^$]|\$\d)*+$)|^([^$]*\d ?)\$$", r"\1\\text{ dollar} "),  # Any other $ delimits maths.
    (r"\(\$\)|\$|\\[,;:! ()\[\]]|^\\(?=\d)", " "),
    (r"\^ *(\{[^{}]*\}|\w) *_ *(\{[^{}]*\}|\w)", r"_\2^\1"),
    *[(_STYLE, r" \1")] * 2,  # This runs twice, since styles may be nested.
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
    # Drop a trailing decimal point, as in 5./4, and an ordinal suffix, as in 7th.
    (r"(?<=\d)\.(?=[-+*/)eE}])|(?<=\d)(?:\^ *\{?)?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}*$", ""),
    (r"(?<![\\\w])([a-z]{1,9}[aeiou][a-z]{1,9})-(?=[a-z]{2,}s\b)", r"\1 "),  # Split light-years and pull-ups.
    (r" an? (?=hour|day|week|month|year)", " per "),
    # Unwrap a unit in parentheses, as in 26 (°C) or 26 (square feet).
    (r"(?<=\d) *\((\^\\circ *[CF]?)\)$", r"\1"),
    (r"^([\d.,/ -]+)(?: |(?=.\w{4}))\(((?:[a-zA-Z]{2,}+[ /]*)+|[mgsLlh]|\\?%)\^?[23]?\)$", r"\1\\text{ \2}"),
    (r"(?<![\d.\1])(\d{1,3}(?:\1\d{3})+)".replace(r"\1", "\1"), lambda match: match[1].replace("\1", "")),
    ("\1", " "),
    (r"(?<![\w.^}])(\d+\.?\d*)[eE]([-+]?\d+)(?![\w.])", r"(\1\\cdot 10^{\2})"),
    (r"(?<![\w.^_}/])(\d+) +(\d+) */ *(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),  # 3 2/5 is a mixed number.
    (r"\\root *(\[\d\])? *(\d+(?:\.\d+)?)", r"\\sqrt\1{\2}"),  # Unlike \sqrt, a plain √ covers all the digits.
    (r"\\root", r"\\sqrt"),
    (r"\^ *(-?\d\d+(?!\d*\.\d)|-\d)", r"^{\1}"),
    (r"(\\[dtc]?frac|\\binom) *(\d) *(\d)", r"\1{\2}{\3}"),
    (r"(?i)(?<![a-z])([ap])\. ?m\.?(?= *\}? *$)", lambda match: f"{match[1].lower()}m"),
    ("\0", r"\\\\"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
_GROUPED_DIGITS = re.compile(r"(?<![\d.,(\[])[1-9]\d{0,2}(?:,\d{3})+(?![\d,]*\d)")
_BOLD_LETTER = re.compile(rf"{_BOLD}\s*(?:\{{\s*([a-zA-Z]|\\[a-z]+)\s*\}}|([a-zA-Z]))")
_TOKEN = re.compile(
    rf"\\(?:text(?:bf|it|rm|normal|tt)?|mathrm|mbox)\s*\{{(?P<text>{_BALANCED})\}}|\\(?:begin|end)|\\[a-zA-Z]+|\\.|[<>]="
    r"|\d+\.\d+|\.\d+|\d+|(?P<letters>[^\W\d_]+)|\S"
)


@lru_cache(maxsize=256)  # The solutions to one problem share a reference answer.
def tokenize(answer: str) -> list[Tokens]:
    r"""Return the tokens of each possible reading of an answer.

    A comma may separate the items of a list or the digits of a number, as in 120,130. Beside a fraction, a few letters
    may be a unit or a product, as in \frac{1}{3} ml^2.
    """
    if answer.isascii() and answer.isdigit():
        return [(answer,)]
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+|[₀-₉]+", _script_to_latex, answer)
    text = "".join(map(_character_to_latex, text)).translate(_TRANSLATION)
    text = _mark_vectors(unicodedata.normalize("NFKC", text))
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    text = text.strip().removesuffix(".")
    without_commas = _GROUPED_DIGITS.sub(lambda match: match[0].replace(",", ""), text)
    variants = [without_commas] if re.search(r",0\d\d", text) else [without_commas, text]
    if "frac" in text:
        variants.append(_TOKEN.sub(_space_letters, without_commas))
    return [_number_indices(_drop_braces(_scan(variant))) for variant in dict.fromkeys(variants)]


def _space_letters(token: re.Match[str]) -> str:
    """Put spaces between the letters of a run of up to three, so that it is read as a product."""
    return " ".join(token[0]) if token["letters"] and len(token[0]) < 4 and token[0] not in CONNECTIVES else token[0]


def spell(tokens: Sequence[str]) -> str:
    r"""Return the tokens as one string, which is equal for answers that differ only in spacing and in use of `\text`.

    Numbers and commands are put in square brackets, so that the tokens 1, 2 differ from the token 12.
    """
    return "".join(
        f"[{token}]" if is_number(token) or token[0] == "\\" else token.removeprefix(WORD) for token in tokens
    )


def join(parts: Sequence[Tokens], separators: Sequence[str]) -> Tokens:
    """Interleave the parts with their separators, which undoes `split`."""
    pairs = zip(parts, [*separators, ""], strict=True)
    return tuple(token for part, separator in pairs for token in (*part, separator) if token)


def is_number(token: str) -> bool:
    return token[-1] in "0123456789" and token[0] in ".0123456789"


def split(tokens: Sequence[str], delimiters: set[str]) -> tuple[list[Tokens], list[str]]:
    """Split the tokens at the delimiters that are outside all brackets, and return the parts and the separators."""
    parts = []
    separators = []
    depth = 0
    start = 0
    for index, token in enumerate(tokens):
        depth += (token in OPENING) - (token in CLOSING)
        if token in delimiters and not depth:
            parts.append(tuple(tokens[start:index]))
            separators.append(token)
            start = index + 1
    return [*parts, tuple(tokens[start:])], separators


def first_group(tokens: Tokens) -> Tokens:
    """Return the first token or, if that opens a bracket, the tokens through the matching closing bracket.

    The result is empty if the bracket is never closed.
    """
    depth = 0
    for index, token in enumerate(tokens):
        depth += (token in OPENING) - (token in CLOSING)
        if depth <= 0:
            return tokens[: index + 1]
    return ()


def is_enclosed(tokens: Tokens) -> bool:
    """Return whether the first token opens a bracket that the last token closes."""
    return 1 < len(tokens) == len(first_group(tokens))


def _script_to_latex(match: re.Match[str]) -> str:
    """Convert a run of Unicode superscripts or subscripts to `^{…}` or `_{…}`."""
    return f"{'_' if match[0][0] in '₀₁₂₃₄₅₆₇₈₉' else '^'}{{{unicodedata.normalize('NFKC', match[0])}}}"


def _character_to_latex(character: str) -> str:
    """Convert a fraction such as ½ or a Greek letter to LaTeX, and return any other character unchanged."""
    name = "" if character.isascii() else unicodedata.name(character, "")
    if name.startswith("VULGAR FRACTION"):
        return r"\frac{" + unicodedata.normalize("NFKC", character).replace("⁄", "}{") + "}"
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", name)
    if greek:
        return f"\\{greek[2].lower() if greek[1] == 'SMALL' else greek[2].capitalize()} "
    return character


def _mark_vectors(text: str) -> str:
    r"""Rewrite bold letters as `\vec` and × as `\cross`, if the text multiplies vectors or matrices.

    This keeps their products from being read as products of numbers, which commute.
    """
    marked = _BOLD_LETTER.sub(r"\\vec{\1\2}", text)
    has_several = len(re.findall(r"\\(?:vec|hat|overrightarrow)", marked)) > 1 or r"\nabla" in text
    are_multiplied = has_several and re.search(r"\\times(?!\s*\d)|\\cross|(?:\\cdot|\\vec\{\w\})[\s(]*\\vec", marked)
    return re.sub(r"\\times(?!\s*\d)", r"\\cross ", marked) if are_multiplied else text


def _number_indices(tokens: Tokens) -> Tokens:
    """Replace the index of each sum or product with a numbered name, since its letter makes no difference."""
    starts = [index for index, token in enumerate(tokens) if token in (r"\sum", r"\prod")]
    for number, start in enumerate(starts):
        term = split(first_group(("(", *tokens[start:], ")"))[1:-1], {"+", "-", "=", ","})[0][0]
        if term[1:3] == ("_", "{") and term[4:5] in (("=",), (r"\ge",)) and not is_number(term[3]):
            renamed = (rf"\index{number}" if token == term[3] else token for token in term)
            tokens = (*tokens[:start], *renamed, *tokens[start + len(term) :])
    return tokens


def _scan(text: str, in_text: bool = False, previous: str = "") -> Iterator[str]:
    r"""Yield the canonical tokens of normalised text.

    `in_text` says that the text is the argument of a command such as `\text`, and `previous` is the token before it.
    """
    for match in _TOKEN.finditer(text):
        if match["text"] is not None:
            tokens = list(_scan(match["text"], True, previous))
        elif match["letters"]:
            letters = match["letters"]
            follows_value = bool(re.fullmatch(rf"[\d.]*\d|{WORD}.+|\}}|\\pi", previous))
            if in_text:
                is_word = len(letters) > 1 or ((follows_value or previous == r"\mu") and letters not in "ei")
            else:
                spaced = text[max(0, match.start() - 1) : match.start()] in " ("
                is_word = is_bare_word(letters, spaced, follows_value)
            tokens = [WORD + letters] if is_word else list(letters)
        else:
            tokens = [_CANONICAL.get(match[0], match[0])]
        previous = tokens[-1] if tokens else previous
        yield from tokens


def _drop_braces(tokens: Iterator[str]) -> Tokens:
    """Remove the braces around a subscript or an exponent of one character or command, so that x^{2} is x^2."""
    return tuple(re.sub(r"(?<=[\^_] )\{ (\S|\\\S+) \}", r"\1", " ".join(tokens)).split())
