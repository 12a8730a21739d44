"""What counts as a change to a user's function when a run resumes."""

import pytest

from tango_fast.run.record import _function_differences
from tango_fast.runtime.functions import load_function

SOURCE = """
import functools, re, numpy
BONUS = 0.5
WORDS = {"b", "a"}
PATTERN = re.compile("x+")
TABLE = numpy.arange(5000)
def unused(): return 1
@functools.cache
def helper(text):
    return len(text) % 2
def plain(response, scale=2):
    total = helper(response) * scale
    if response in WORDS or PATTERN.match(response):
        total += BONUS + TABLE[3]
    return total
class Scorer:
    FLOOR = 0
    def __init__(self, weight): self.weight = weight
    def __call__(self, response): return self.inner(response) + self.FLOOR
    @staticmethod
    def inner(response): return 7
def closing_over(limit):
    return lambda response: len(response) < limit
score = FUNCTION
"""


@pytest.fixture
def compared(tmp_path):
    def differences_of(function, before, after):
        prints = []
        source = SOURCE.replace("FUNCTION", function)
        assert before in source
        for text in (source, source.replace(before, after)):
            (tmp_path / "own.py").write_text(text)
            prints.append(load_function(f"{tmp_path}/own.py:score")[1].print)
        return list(_function_differences("grading.reward", *prints, to_mend=False))

    return differences_of


@pytest.mark.parametrize(
    ("function", "before", "after"),
    [
        ("plain", "    return total", "    # a comment\n\n    return (\n        total\n    )"),
        ("plain", "    total = helper", '    """A docstring."""\n    total = helper'),
        ("plain", "    return len(text)", '    """A docstring."""\n    return len(text)'),
        ("Scorer(1)", "    FLOOR", '    """A docstring."""\n    FLOOR'),
        ("closing_over(3)", "def closing", "\n\ndef closing"),
    ],
)
def test_comments_and_layout_are_free(compared, function, before, after):
    assert compared(function, before, after) == []


@pytest.mark.parametrize(
    ("function", "before", "after", "told"),
    [
        ("plain", "0.5", "0.25", "BONUS was 0.5 and is now 0.25"),
        ("plain", '"a"}', '"c"}', "has changed around it"),
        ("plain", "% 2", "% 3", "has changed around it"),
        ("functools.partial(plain, scale=4)", "scale=4", "scale=5", "scale was 4 and is now 5"),
        ("functools.partial(plain, 'a')", "'a')", "'b')", "argument 1 was"),
        ("Scorer(1)", "Scorer(1)", "Scorer(2)", "weight was 1 and is now 2"),
        ("Scorer(1).__call__", "FLOOR = 0", "FLOOR = 1", "has changed around it"),
        ("closing_over(3)", "over(3)", "over(4)", "limit was 3"),
    ],
)
def test_a_change_around_the_function_is_told(compared, function, before, after, told):
    ((text, verdict),) = compared(function, before, after)
    assert verdict == "told" and told in text


@pytest.mark.parametrize(
    ("function", "before", "after"),
    [
        ("plain", "* scale", "/ scale"),
        ("plain", "    return total", "        return total"),
        ("functools.partial(plain, scale=4)", "+= BONUS", "-= BONUS"),
        ("Scorer(1)", "+ self.FLOOR", "- self.FLOOR"),
        ("Scorer(1)", "return 7", "return 8"),
        ("closing_over(3)", "< limit", "> limit"),
    ],
)
def test_other_code_is_refused(compared, function, before, after):
    assert compared(function, before, after) == [("grading.reward had other code", "refused")]
