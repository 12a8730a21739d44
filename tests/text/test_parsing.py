"""The step and verdict parsers on any text."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tango_fast.text.parsing import answer_boxes, parse_solution, read_verdict, solution_format

TAGS = [f"<{end}{tag}>" for tag in ("step", "answer", "step_verification", "final_verification") for end in ("", "/")]
PIECES = [
    *TAGS,
    "\\boxed{",
    "\\boxed{CORRECT}",
    "\\box{incorrect} ",
    "\\boxed ",
    "{",
    "}",
    "\\",
    " ",
    "\n",
    "\n\n",
    "x",
]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join)
PROSE = st.text(st.characters(exclude_characters="<"), max_size=20)
seeded = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def format_score(text, style):
    return solution_format(parse_solution(text, style), style)


@seeded
@given(TEXTS, st.integers(0, 3))
def test_any_text_is_read_as_the_plain_pattern_reads_it(text, count):
    assert [step.body for step in parse_solution(text, "tags").steps] == re.findall("<step>(.*?)</step>", text, re.S)
    paragraphs = parse_solution(text, "paragraphs").steps
    assert all(text[step.start : step.end] == step.body for step in paragraphs)
    assert [word for step in paragraphs for word in step.body.split()] == text.split()
    verdict = read_verdict(text, count, format_score(text, "tags"))
    assert 0 <= verdict.format_score <= 1 and (verdict.judgements is None or len(verdict.judgements) == count)
    assert all(box in text for box in answer_boxes(text))


@seeded
@given(st.lists(st.tuples(PROSE, st.booleans()), min_size=1, max_size=6), st.booleans())
def test_a_well_formed_verification_gives_back_its_judgements(steps, final):
    box = {True: "\\boxed{CORRECT}", False: "\\boxed{INCORRECT}"}
    checks = "\n".join(f"<step>{prose} {box[judgement]}</step>" for prose, judgement in steps)
    text = f"<step_verification>{checks}</step_verification><final_verification>{box[final]}</final_verification>"
    verdict = read_verdict(text, len(steps), 1.0)
    assert (verdict.judgements, verdict.final, verdict.format_score) == (tuple(j for _, j in steps), final, 1)


@pytest.mark.timeout(60)  # at this size a quadratic parser would take many minutes
@pytest.mark.parametrize("piece", [*PIECES, "\\boxed{}", "\n "])
def test_300_000_of_anything(piece):
    flood = piece * 300_000
    inside = (
        f"<step_verification><step>{flood}x</step></step_verification><final_verification>{flood}</final_verification>"
    )
    for text in (flood, inside):
        assert read_verdict(text, 2, 1.0).judgements is None
        assert format_score(text, "tags") == 0 and format_score(text, "paragraphs") < 1
