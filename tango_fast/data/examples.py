"""Rows that hold written solutions: SFT's examples, and what `verify` is given."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tango_fast.config import Config
from tango_fast.data import letters
from tango_fast.data.choices import Choices
from tango_fast.data.layouts import Layout
from tango_fast.data.load import check_text, is_json, is_wanted, lost_backslash, sources_of, with_row
from tango_fast.data.released import LAYOUTS, with_steps_as_read
from tango_fast.data.rows import BadRows, RowError
from tango_fast.data.sources import read_rows
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.grading.worker import needs_gold, needs_row
from tango_fast.records import Problem, Reading
from tango_fast.runtime.functions import FunctionSource
from tango_fast.text.parsing import as_solution

_SOLUTIONS = ("response", "solution", "steps", "completion")
_LESSONS = 20_000


def load_examples(config: Config, notes: list[str], reading: Reading = Reading.TODAY) -> Problems:
    """Each one's `answer` is for `unpacked`."""
    rows = (row for source in sources_of(config.data) for row in _examples(source, config, notes, reading))
    return Problems.store(Problem(question, json.dumps(rest, ensure_ascii=False)) for question, *rest in rows)


def read_examples(config: Config, reading: Reading) -> tuple[Problems, list[str]]:
    notes: list[str] = []
    return load_examples(config, notes, reading), notes


def unpacked(example: Problem) -> tuple[str, str, bool]:
    """The solution that a verifier is shown, the text to learn, and whether that text came to its end."""
    solution, response, ended = json.loads(example.answer)
    return solution, response, ended


def read_solutions(config: Config, reward: FunctionSource, reading: Reading) -> tuple[Problems, list[str]]:
    """Solutions with their golds, to be verified and graded. Each is for `unpacked_solution`."""
    notes: list[str] = []

    def cases() -> Iterator[Problem]:
        for source in sources_of(config.data):
            choices = Choices(source, config.data, reading)
            bad = BadRows(source, strict=reading is not Reading.TODAY)
            for number, question, solution, row in written(source, config, notes, reading, bad, choices):
                with bad.catching(number):
                    beside = {name: cell for name, cell in row.items() if name not in _SOLUTIONS}
                    layout = LAYOUTS[reading].find(beside, config.data.question, config.data.answer, golds=False)
                    gold = layout.read_answer(row) if layout else ""
                    problem = Problem(question, choices.gold(gold, row) if needs_gold(reward) else gold)
                    problem = with_row(problem, row, layout) if layout and needs_row(reward) else problem
                    if needs_gold(reward) and not problem.answer:
                        raise ValueError("it has no gold answer to grade its solution by: add one, or set data.answer")
                    if question and solution.strip():
                        shown = with_steps_as_read(solution, style, reading)
                        yield replace(problem, answer=json.dumps([problem.answer, shown]))

    style = config.generator.step_style
    found = Problems.store(cases())
    if not found:
        raise InputError("data.train holds no solutions: it needs rows with a question, an answer and a response")
    return found, notes


def unpacked_solution(case: Problem) -> tuple[Problem, str]:
    gold, solution = json.loads(case.answer)
    return replace(case, answer=gold), solution


def _examples(source: str, config: Config, notes: list[str], reading: Reading) -> Iterator[tuple[str, str, str, bool]]:
    solving = config.sft.role == "generator"
    task = letters.TASKS.get(source)
    if task:
        for problem, solution, verification, _ in task.lessons("sft", _LESSONS, config.run.seed):
            yield (
                (problem.question, "", solution, True) if solving else (problem.question, solution, verification, True)
            )
        return
    kept = 0
    empty = 0
    style = config.generator.step_style
    bad = BadRows(source, strict=reading is not Reading.TODAY)
    for number, question, solution, row in written(source, config, notes, reading, bad):
        where = f"{source}, row {number}"
        with bad.catching(number):
            if not solving and "verification" not in row:
                raise RowError(f"{where} has the columns {list(row)}: a verifier's examples also need verification")
            target = solution if solving else _text(row["verification"], where)
            if question and target.strip():
                kept += 1
                if not solving and solution.strip():  # as `verify` shows it
                    solution = with_steps_as_read(solution, style, reading)
                yield question, "" if solving else solution, target, str(row.get("truncated")).lower() != "true"
            else:
                empty += 1
    if not kept:
        raise InputError(f"{source} holds no examples: it needs rows with a question and a response")
    notes.append(f"{source}: {kept} examples; {empty} with an empty question or response are left out")


def written(
    source: str,
    config: Config,
    notes: list[str],
    reading: Reading = Reading.TODAY,
    bad: BadRows | None = None,
    choices: Choices | None = None,
) -> Iterator[tuple[int, str, str, Any]]:
    """(the row's number, question, solution, the whole row). Without `bad`, the first bad row refuses the source."""
    blank = 0
    unwanted = 0
    column = config.data.question
    condition = config.data.where
    good = 0
    bad = bad or BadRows(source, strict=True)
    choices = choices or Choices(source, config.data, reading)
    for number, row in read_rows(source, lambda header: bool(Layout.find(header, column, golds=False)), reading, bad):
        if row is None:
            blank += 1
            continue
        where = f"{source}, row {number}"
        layout = LAYOUTS[reading].find(row, column, golds=False)
        faults = len(bad.faults)
        with bad.catching(number):
            if condition and not is_wanted(row, condition, where):
                unwanted += 1
                continue
            name = next((name for name in _SOLUTIONS if name in row), "")
            if not layout or not name:
                needs = f"{column or 'question or problem'}, and one of {', '.join(_SOLUTIONS)}"
                raise RowError(f"{where} has the columns {list(row)}: it needs {needs}")
            if name == "steps" and isinstance(row[name], list):
                steps = row[name]
                style = config.generator.step_style
                row[name] = as_solution([_text(step, where) for step in steps], style) if steps else ""
            question = _text(choices.question(layout.read_question(row), row), where)
            solution = _text(row[name], where)
            fault = lost_backslash(Problem(question, solution), row, layout, where)
            if fault and is_json(source) and not bad.strict:
                raise RowError(fault)
            yield number, question, solution, row
        good += len(bad.faults) == faults  # the caller may have found it bad too
    notes += bad.notes(good + unwanted)
    notes.append(
        f"{source}: {blank} blank or title rows" + (f", and {unwanted} without {condition}" if condition else "")
    )


def _text(value: Any, where: str) -> str:
    if not isinstance(value or "", str):
        raise RowError(f"{where} has a {type(value).__name__} where text is needed: give a string")
    check_text(value or "", where)
    return value or ""
