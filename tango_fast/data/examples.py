"""Rows that hold written solutions: SFT's examples, and what `verify` is given."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tango_fast.config import Config
from tango_fast.data import letters
from tango_fast.data.layouts import Layout
from tango_fast.data.load import check_text, is_wanted, sources_of, with_row
from tango_fast.data.sources import read_rows
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.grading.worker import needs_gold, needs_row
from tango_fast.records import Problem
from tango_fast.runtime.functions import FunctionSource
from tango_fast.text.parsing import as_solution, solution_steps, split_steps

_SOLUTIONS = ("response", "solution", "steps", "completion")
_LESSONS = 20_000


def load_examples(config: Config, notes: list[str], as_released: bool = False) -> Problems:
    """Each one's `answer` is for `unpacked`."""
    rows = (row for source in sources_of(config.data) for row in _examples(source, config, notes, as_released))
    return Problems.store(Problem(question, json.dumps(rest, ensure_ascii=False)) for question, *rest in rows)


def unpacked(example: Problem) -> tuple[str, str, bool]:
    """The solution that a verifier is shown, the text to learn, and whether that text came to its end."""
    solution, response, ended = json.loads(example.answer)
    return solution, response, ended


def load_solutions(config: Config, notes: list[str], reward: FunctionSource) -> Problems:
    """Solutions with their golds, to be verified and graded. Each is for `unpacked_solution`."""

    def cases() -> Iterator[Problem]:
        for source in sources_of(config.data):
            for where, question, solution, row in written(source, config, notes):
                beside = [name for name in row if name not in _SOLUTIONS]
                layout = Layout.find(beside, config.data.question, config.data.answer, golds=False)
                problem = Problem(question, layout.read_answer(row) if layout else "")
                problem = with_row(problem, row, layout) if layout and needs_row(reward) else problem
                if needs_gold(reward) and not problem.answer:
                    raise InputError(
                        f"{where} has no gold answer to grade its solution by: add one, or set data.answer"
                    )
                if question and solution.strip():
                    shown = solution if solution_steps(solution, style) else as_solution(split_steps(solution), style)
                    yield replace(problem, answer=json.dumps([problem.answer, shown]))

    style = config.generator.step_style
    if not (found := Problems.store(cases())):
        raise InputError("data.train holds no solutions: it needs rows with a question, an answer and a response")
    return found


def unpacked_solution(case: Problem) -> tuple[Problem, str]:
    gold, solution = json.loads(case.answer)
    return replace(case, answer=gold), solution


def _examples(source: str, config: Config, notes: list[str], as_released: bool) -> Iterator[tuple[str, str, str, bool]]:
    solving = config.sft.role == "generator"
    if task := letters.TASKS.get(source):
        for problem, solution, verification, _ in task.lessons("sft", _LESSONS, config.run.seed):
            yield (
                (problem.question, "", solution, True) if solving else (problem.question, solution, verification, True)
            )
        return
    kept, empty, style = 0, 0, config.generator.step_style
    for where, question, solution, row in written(source, config, notes, as_released):
        if not solving and "verification" not in row:
            raise InputError(f"{where} has the columns {list(row)}: a verifier's examples also need verification")
        target = solution if solving else _text(row["verification"], where)
        if question and target.strip():
            kept += 1
            if not solving and solution.strip() and not solution_steps(solution, style):  # as `verify` would show it
                solution = as_solution(split_steps(solution), style)
            yield question, "" if solving else solution, target, str(row.get("truncated")).lower() != "true"
        else:
            empty += 1
    if not kept:
        raise InputError(f"{source} holds no examples: it needs rows with a question and a response")
    notes.append(f"{source}: {kept} examples; {empty} with an empty question or response are left out")


def written(
    source: str, config: Config, notes: list[str], as_released: bool = False
) -> Iterator[tuple[str, str, str, Any]]:
    """(where, question, solution, the whole row)."""
    blank, unwanted, column, condition = 0, 0, config.data.question, config.data.where
    for number, row in read_rows(source, lambda header: bool(Layout.find(header, column, golds=False)), as_released):
        if row is None:
            blank += 1
            continue
        where, layout = f"{source}, row {number}", Layout.find(row, column, golds=False, as_released=as_released)
        if condition and not is_wanted(row, condition, where):
            unwanted += 1
            continue
        if not layout or not (name := next((name for name in _SOLUTIONS if name in row), "")):
            needs = f"{column or 'question or problem'}, and one of {', '.join(_SOLUTIONS)}"
            raise InputError(f"{where} has the columns {list(row)}: it needs {needs}")
        if name == "steps" and isinstance(steps := row[name], list):
            row[name] = (
                as_solution([_text(step, where) for step in steps], config.generator.step_style) if steps else ""
            )
        yield where, _text(layout.read_question(row), where), _text(row[name], where), row
    notes.append(
        f"{source}: {blank} blank or title rows" + (f", and {unwanted} without {condition}" if condition else "")
    )


def _text(value: Any, where: str) -> str:
    if not isinstance(value or "", str):
        raise InputError(f"{where} has a {type(value).__name__} where text is needed: give a string")
    check_text(value or "", where)
    return value or ""
