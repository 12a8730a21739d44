"""Over real golds and made-up ones: a respelling is accepted, and a changed digit never is."""

import random
import re

import pytest
from support import CASES, problems_and_notes, read_jsonl, shared_file

from tango_fast.config.schema import DataConfig
from tango_fast.grading.answers import accepts_itself, is_correct

FILES = "math500/test.jsonl", "olympiadbench/test_sample.jsonl", "verl/deepscaler_sub.parquet", "gsm8k/test.jsonl"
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


@pytest.fixture(params=["made up", *FILES], scope="module")
def golds(request):
    if request.param != "made up":
        return sorted(
            {problem.answer for problem in problems_and_notes(DataConfig(str(shared_file(request.param))))[0]}
        )
    rng, forms = random.Random(0), FORMS.replace("\n", "").split("|")
    drawn = [re.sub("#", lambda _: str(rng.randint(2, 9)), form) for form in forms for _ in range(10)]
    return [*drawn, *{case["answer"] for case in read_jsonl(CASES / "grading.jsonl") if '"' not in case["answer"]}]


def test_a_respelling_is_accepted(golds):
    pairs = [(gold, respell(gold)) for gold in golds for respell in RESPELLINGS if respell(gold) != gold]
    refused = [pair for pair in pairs if not is_correct(pair[0], [pair[1]])]
    assert len(refused) <= len(pairs) / 100, refused
    assert all(accepts_itself(gold) == (gold.count("{") == gold.count("}")) for gold in golds if r"\{" not in gold)


def test_a_changed_digit_is_never_accepted(golds):
    rng, accepted = random.Random(0), []
    for gold in golds:
        for digit in rng.sample(found := list(re.finditer("[0-9]", gold)), min(4, len(found))):
            changed = gold[: digit.start()] + rng.choice("23456789".replace(digit[0], "")) + gold[digit.end() :]
            accepted += [(gold, changed)] if is_correct(gold, [changed]) else []
    assert not accepted


def test_no_jumble_of_marks_raises_an_error():
    marks = r"1 0 3.5 x g C O \$ € , ; = \approx < ( ) \{ \} { } ^ _ - / \frac \text{m} \text{or} \dot ! % \pm : 元"
    rng = random.Random(0)
    for _ in range(5000):
        gold, answer = (" ".join(rng.choices(marks.split(), k=rng.randint(1, 5))) for _ in range(2))
        assert is_correct(gold, [answer], "Sort them.", tolerance=0.01) in (True, False)


def _drawn(rng, alphabet, least, most):
    return "".join(rng.choices(alphabet, k=rng.randint(least, most)))


TEXTS = {
    "prefixed": lambda rng: rng.choice(["0x", "-0x"]) + _drawn(rng, "0123456789abcdef", 1, 5),
    "binary": lambda rng: "0b" + _drawn(rng, "01", 2, 6),
    "code": lambda rng: _drawn(rng, "123456789", 1, 2) + _drawn(rng, "abcdfABCDFKZ", 1, 3) + _drawn(rng, "0123", 0, 2),
    "formula": lambda rng: "".join(f"{each}{rng.randint(2, 9)}" for each in rng.sample(["C", "H", "O", "Na"], 3)),
    "subscripts": lambda rng: "".join(f"{each}_{rng.randint(2, 9)}" for each in rng.sample(["C", "H", "O", "N"], 3)),
    "date": lambda rng: rng.choice("-/.").join(
        [f"20{rng.randint(10, 30)}", *(f"{rng.randint(1, 12):02}" for _ in "md")]
    ),
    "time": lambda rng: f"{rng.randint(1, 12)}:{rng.randrange(60):02}" + rng.choice(["", " P.M.", " a.m.", " PM"]),
    "range": lambda rng: f"{rng.randint(1, 9)}-{rng.randint(1, 9)}",
    "words": lambda rng: ", ".join(_drawn(rng, "aeostnr", 3, 5) for _ in range(rng.randint(1, 3))),
    "matrices": lambda rng: "".join(each + rng.choice(["", "^{-1}"]) for each in rng.sample("ABDP", 3)),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_no_changed_or_moved_character_of_a_text_is_accepted(kind):
    """If one were, the reading would have thrown it away."""
    rng, accepted = random.Random(0), []
    golds = [TEXTS[kind](rng) for _ in range(150)]
    for gold, other in zip(golds, reversed(golds), strict=True):
        assert is_correct(gold, [rf"\text{{{gold}}}" if "^" not in gold and "_" not in gold else f" {gold}"])
        places = [found.start() for found in re.finditer(r"(?<!\{-)[^\W_](?!\.?[mM]|\.$)(?<![mM])", gold)]
        answers = {other, "0"}
        for place in places:
            answers.add(gold[:place] + rng.choice("3578" if gold[place].isdigit() else "gQ") + gold[place + 1 :])
        for first, second in zip(places, places[1:] + places[:1], strict=True):
            swapped = list(gold)
            swapped[first], swapped[second] = swapped[second], swapped[first]
            answers.add("".join(swapped))
        accepted += [(gold, each) for each in answers if each.lower() != gold.lower() and is_correct(gold, [each])]
    assert not accepted
