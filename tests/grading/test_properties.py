"""Property tests on real and synthetic reference answers: a respelling is accepted, and a changed digit never is."""

import random
import re

import pytest
from support import CASES, problems_and_notes, read_jsonl, shared_file

from tango_fast.config.schema import DataConfig
from tango_fast.grading.answers import accepts_itself, is_correct

FILES = "math500/test.jsonl", "olympiadbench/test_sample.jsonl", "verl/deepscaler_sub.parquet", "gsm8k/test.jsonl"
# These are the forms of synthetic reference answers, separated by |. Each # becomes a random digit.
FORMS = r"""g(#) = #|\frac{#}{#}x + #t|# \text{ h } # \text{ min}|(-\infty, #] \cup (#, \infty)|#\sqrt{#} - #\pi|#.#e#
|y = #x + #|x \leq # \text{ or } x > #|S_{#} = \frac{#}{#}|(#, #), (#, #)|#^\circ|# \times 10^{#}|# (apples)
|2^{#00} + #|\{x \mid # < x\}|\begin{pmatrix} # & # \\ # & # \end{pmatrix}|\lfloor (n + #) / #0 \rfloor|#,###
|#:#0 \text{ p.m.}|# + #i"""
RESPELLINGS = [
    lambda text: (
        re.sub(r"\s*([-+=<>])\s*(?![^{]*})(?<![eE]. )", r" \1 ", text) if not re.search(r"\d[eE]", text) else text
    ),
    lambda text: re.sub(r"\s*([-+=<>(){}^_])\s*", r"\1", text),
    lambda text: re.sub(r"\\[dt]?frac", r"\\dfrac", text),
    lambda text: re.sub(
        r"(?<!left)(?<!right)(?<!\\)([()])", lambda m: (r"\left" if m[1] == "(" else r"\right") + m[1], text
    ),
    lambda text: text.replace(r"\left", "").replace(r"\right", "").replace("$", ""),
    lambda text: re.sub(r"\\(pi|infty|cup|leq?|geq?|times|theta)(?![a-z])", lambda m: UNICODE[m[1]], text).replace(
        "-", "−"
    ),
    lambda text: re.sub(r"\^\{?\\circ\}?(?![^{]*})", "°", re.sub(r"\\sqrt\{(\d+)\}(?!\s*\d)", r"√\1", text)),
]
UNICODE = {
    "pi": "π",
    "infty": "∞",
    "cup": "∪",
    "le": "≤",
    "leq": "≤",
    "ge": "≥",
    "geq": "≥",
    "times": "×",
    "theta": "θ",
}


@pytest.fixture(params=["synthetic", *FILES], scope="module")
def references(request):
    if request.param != "synthetic":
        return sorted(
            {problem.answer for problem in problems_and_notes(DataConfig(str(shared_file(request.param))))[0]}
        )
    rng = random.Random(0)
    forms = FORMS.replace("\n", "").split("|")
    drawn = [re.sub("#", lambda _: str(rng.randint(2, 9)), form) for form in forms for _ in range(10)]
    return [*drawn, *{case["answer"] for case in read_jsonl(CASES / "grading.jsonl") if '"' not in case["answer"]}]


def test_a_respelling_is_accepted(references):
    pairs = [(text, respell(text)) for text in references for respell in RESPELLINGS if respell(text) != text]
    refused = [pair for pair in pairs if not is_correct(pair[0], [pair[1]])]
    assert len(refused) <= len(pairs) / 100, refused
    assert all(accepts_itself(text) == (text.count("{") == text.count("}")) for text in references if r"\{" not in text)


def test_a_changed_digit_is_never_accepted(references):
    rng = random.Random(0)
    accepted = []
    for reference in references:
        digits = list(re.finditer("[0-9]", reference))
        for digit in rng.sample(digits, min(4, len(digits))):
            replacement = rng.choice("23456789".replace(digit[0], ""))
            changed = reference[: digit.start()] + replacement + reference[digit.end() :]
            if is_correct(reference, [changed]):
                accepted.append((reference, changed))
    assert not accepted


def test_no_random_token_sequence_raises_an_error():
    tokens = r"1 0 3.5 x g C O \$ € , ; = \approx < ( ) \{ \} { } ^ _ - / \frac \text{m} \text{or} \dot ! % \pm : 元"
    rng = random.Random(0)
    for _ in range(5000):
        reference, answer = (" ".join(rng.choices(tokens.split(), k=rng.randint(1, 5))) for _ in range(2))
        assert is_correct(reference, [answer], "Sort them.", tolerance=0.01) in (True, False)


def draw(rng, alphabet, shortest, longest):
    """Return a random string over the alphabet."""
    return "".join(rng.choices(alphabet, k=rng.randint(shortest, longest)))


TEXTS = {
    "prefixed": lambda rng: rng.choice(["0x", "-0x"]) + draw(rng, "0123456789abcdef", 1, 5),
    "binary": lambda rng: "0b" + draw(rng, "01", 2, 6),
    "code": lambda rng: draw(rng, "123456789", 1, 2) + draw(rng, "abcdfABCDFKZ", 1, 3) + draw(rng, "0123", 0, 2),
    "formula": lambda rng: "".join(f"{atom}{rng.randint(2, 9)}" for atom in rng.sample(["C", "H", "O", "Na"], 3)),
    "subscripts": lambda rng: "".join(f"{atom}_{rng.randint(2, 9)}" for atom in rng.sample(["C", "H", "O", "N"], 3)),
    "date": lambda rng: rng.choice("-/.").join(
        [f"20{rng.randint(10, 30)}", *(f"{rng.randint(1, 12):02}" for _ in "md")]
    ),
    "time": lambda rng: f"{rng.randint(1, 12)}:{rng.randrange(60):02}" + rng.choice(["", " P.M.", " a.m.", " PM"]),
    "range": lambda rng: f"{rng.randint(1, 9)}-{rng.randint(1, 9)}",
    "words": lambda rng: ", ".join(draw(rng, "aeostnr", 3, 5) for _ in range(rng.randint(1, 3))),
    "matrices": lambda rng: "".join(matrix + rng.choice(["", "^{-1}"]) for matrix in rng.sample("ABDP", 3)),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_no_changed_or_moved_character_of_a_text_is_accepted(kind):
    """Check that no character of a text is ignored, as it could be if the text were read as maths."""
    rng = random.Random(0)
    accepted = []
    texts = [TEXTS[kind](rng) for _ in range(150)]
    for text, other in zip(texts, reversed(texts), strict=True):
        assert is_correct(text, [rf"\text{{{text}}}" if "^" not in text and "_" not in text else f" {text}"])
        indices = [match.start() for match in re.finditer(r"(?<!\{-)[^\W_](?!\.?[mM]|\.$)(?<![mM])", text)]
        answers = {other, "0"}
        for index in indices:
            answers.add(text[:index] + rng.choice("3578" if text[index].isdigit() else "gQ") + text[index + 1 :])
        for first, second in zip(indices, indices[1:] + indices[:1], strict=True):
            swapped = list(text)
            swapped[first], swapped[second] = swapped[second], swapped[first]
            answers.add("".join(swapped))
        changed = [answer for answer in answers if answer.lower() != text.lower()]
        accepted += [(text, answer) for answer in changed if is_correct(text, [answer])]
    assert not accepted
