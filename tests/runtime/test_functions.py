"""What counts as a change to a user's function when a run resumes."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest

from tango_fast.runtime.functions import load_function

SOURCE = """
import functools, importlib, os, re, time, numpy
import helpers.signs
BONUS = 0.5
WORDS = {"b", "a"}
PATTERN = re.compile("x+")
TABLE = numpy.arange(5000)
TABLE[3] = 11
STARTED = time.time_ns()
KEY = os.environ["JUDGE"]
def unused(): return 1
@functools.cache
def helper(text):
    return len(text) % 2
def plain(response, scale=2):
    steps = 1
    total = helper(response) * scale * helpers.signs.sign() * steps
    if response in WORDS or PATTERN.match(response) or STARTED == KEY:
        total += BONUS + TABLE[3]
    return total
class Scorer:
    FLOOR = 0
    def __init__(self, weight): self.weight, self.made = weight, time.time_ns()
    def __call__(self, response): return self.inner(response) + self.FLOOR
    @staticmethod
    def inner(response): return 7
def closing_over(limit):
    return lambda response: len(response) < limit
def exact(response): return 1
def fuzzy(response): return 0.75
def best_of(checks):
    def best(response): return max(check(response) for check in checks)
    return best
def doubled(function):
    @functools.wraps(function)
    def wrapper(response): return 2 * function(response)
    return wrapper
class Judge:
    def __init__(self, inner): self.inner, self.args, self.keywords, self.calls = inner, object(), ["so"], 0
    def __call__(self, response):
        self.calls += 1
        return self.inner.inner(response)
CHECKS = []
CHECKS.append(exact)
def listed(response): return CHECKS[0](response)
def by_source(response, data_source):
    return importlib.import_module(f"helpers.{data_source}").ONE
score = FUNCTION
steps = 4
if __name__ == "__main__":
    from tango_fast.runtime.functions import load_function, named_callable
    with named_callable(score, "reward") as name:
        found = load_function(name)[1]
    print(steps, 20)
"""
FILES = {
    "helpers/__init__.py": "",
    "helpers/signs.py": "def sign():\n    from . import deep\n    return +deep.ONE\n",
    "helpers/deep.py": "ONE = 100\n",
}


@pytest.fixture(params=["named", "callable"])
def changes(request, tmp_path, monkeypatch):
    """Return the parts that differ after an edit, for a function that a config names or a script gives to the API."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("helpers").mkdir()

    def fingerprint(files, script):
        for name, text in files.items():
            Path(name).write_text(text)
        Path("own.py").rename(script)
        monkeypatch.setenv("JUDGE", script)
        importlib.invalidate_caches()
        try:
            if request.param == "named":
                return load_function(f"{script}:score")[1].fingerprint
            return runpy.run_path(str(tmp_path / script), run_name="__main__")["found"].fingerprint
        finally:
            for name in [name for name in sys.modules if name.startswith("helpers")]:
                del sys.modules[name]

    def after(function, old, new):
        files = FILES | {"own.py": SOURCE.replace("FUNCTION", function)}
        assert any(old in text for text in files.values())
        before = fingerprint(files, "before.py")
        edited = {name: text.replace(old, new) for name, text in files.items()}
        return fingerprint(edited, "after.py").changes_since(before)

    return after


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        ("plain", "    return total", "    # a comment\n\n    return (\n        total\n    )"),
        ("plain", "    steps = 1", '    """A docstring."""\n    steps = 1'),
        ("plain", "    return len(text)", '    """A docstring."""\n    return len(text)'),
        ("plain", "ONE = 100", '"""A docstring."""\nONE = (100)  # and a comment'),
        ("plain", "def unused(): return 1", "import json\nLIMIT = 3\ndef labels(steps): return json.dumps(LIMIT)"),
        ("plain", "steps = 4", "steps = 8"),
        ("plain", "os, re, time", "time, re, os"),
        ("Judge(Scorer(1))", "steps = 4", "steps = 8"),
        ("Judge(Scorer(1))", "    from tango_fast.runtime", "    score('')\n    from tango_fast.runtime"),
        ("plain", "print(steps, 20)", "print(steps, 30)"),
        ("Scorer(1)", "BONUS = 0.5", "BONUS = 0.25"),
        ("closing_over(3)", "def closing", "\n\ndef closing"),
        ("functools.partial(plain, scale=time.time())", "def closing", "\n\ndef closing"),
    ],
)
def test_comments_run_time_values_and_unused_code_are_no_difference(changes, function, old, new):
    assert changes(function, old, new) == []


@pytest.mark.parametrize(
    ("function", "old", "new", "part"),
    [
        ("plain", "0.5", "0.25", "BONUS"),
        ("plain", '"a"}', '"c"}', "WORDS"),
        ("plain", "% 2", "% 3", "helper"),
        ("plain", "TABLE[3] = 11", "TABLE[3] = 12", "TABLE"),
        ("plain", "* scale", "/ scale", "plain"),
        ("plain", "    return total", "        return total", "plain"),
        ("plain", "+deep", "-deep", "the module helpers.signs"),
        ("plain", "ONE = 100", "ONE = 200", "the module helpers.deep"),
        ("functools.partial(plain, scale=4)", "scale=4", "scale=5", "sc"),
        ("functools.partial(plain, scale=4)", "+= BONUS", "-= BONUS", "plain"),
        ("functools.partial(plain, 'a')", "'a')", "'b')", ""),
        ("Scorer(1)", "Scorer(1)", "Scorer(2)", ""),
        ("Scorer(1)", "+ self.FLOOR", "- self.FLOOR", "Scorer"),
        ("Scorer(1)", "return 7", "return 8", "Scorer"),
        ("Scorer(1).__call__", "FLOOR = 0", "FLOOR = 1", "Scorer"),
        ("closing_over(3)", "over(3)", "over(4)", ""),
        ("closing_over(3)", "< limit", "> limit", "clos"),
        ("functools.partial(plain, scale=(1, 0))", "=(1, 0)", "=(0, 1)", "sc"),
        ("functools.partial(plain, scale=None)", "=None", "=100", "sc"),
        ("functools.partial(plain)", "partial(plain)", "partial(plain, scale=3)", ""),
        ("best_of([exact])", "[exact]", "[fuzzy]", ""),
        ("best_of([fuzzy])", "0.75", "0.85", "fuzzy"),
        ("doubled(exact)", "2 * function", "3 * function", "doubled"),
        ("Judge(Scorer(1))", "return 7", "return 8", "Scorer"),
        ("listed", "append(exact)", "append(fuzzy)", "CHECKS"),
        ("by_source", "ONE = 100", "ONE = 200", "the module helpers.deep"),
    ],
)
def test_a_change_to_what_the_function_uses_is_named(changes, function, old, new, part):
    assert any(part in name for name in changes(function, old, new))
