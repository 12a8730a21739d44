"""Reads the configured sources, and accounts for every row."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tango_fast.config import DataConfig, listed
from tango_fast.data import letters
from tango_fast.data.layouts import ANSWERS, QUESTIONS, Layout, structured
from tango_fast.data.named import NAMED
from tango_fast.data.rows import MAX_ROW_CHARACTERS, fold
from tango_fast.data.sources import Number, read_rows
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.grading.worker import needs_gold, needs_row
from tango_fast.records import Problem
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource

# What JSON makes of \frac, \boxed, \times or \right when their backslash is not doubled.
_MANGLED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|inom|eta|ar|ig|mod)|\t(?:imes|ext[{b]|heta|frac|riangle)|\r(?:ight|angle|floor)"
    r"|\n(?:eq[ \d]|abla)"
)


def load_problems(
    data: DataConfig, golds: bool = True, as_released: bool = False, reward: FunctionSource = NO_FUNCTION
) -> tuple[Problems, list[str]]:
    """With lines that say what was read. They are for the caller to show, once nothing else is wrong."""
    notes: list[str] = []
    problems = Problems.store(
        each for source in sources_of(data) for each in read_problems(source, data, notes, golds, as_released, reward)
    )
    questions = Counter(_likeness(problem) for problem in problems)
    notes.append(
        f"{len(problems)} problems in all, of which {len(problems) - len(questions)} repeat an earlier question"
    )
    for source in listed(data.held_out):
        shared = sum(questions[held] for held in set(map(_likeness, read_problems(source, DataConfig(), [], False))))
        notes.append(f"{shared} of them are also in the held-out {source}")
    return problems, notes


def sources_of(data: DataConfig) -> Sequence[str]:
    if not data.train:
        raise InputError("data.train is not set: give a file of problems, as in data.train=problems.jsonl")
    return listed(data.train)


def _likeness(problem: Problem) -> int:
    return hash(" ".join(problem.question.casefold().split()))


def read_problems(
    source: str,
    data: DataConfig,
    notes: list[str],
    golds: bool = True,
    as_released: bool = False,
    reward: FunctionSource = NO_FUNCTION,
) -> Iterator[Problem]:
    """Without `golds`, a problem's answer may be empty."""
    if task := letters.TASKS.get(source):
        yield from task.problems("train", 20_000)
        return
    golds = golds and (as_released or needs_gold(reward))
    keeps_rows = needs_row(reward) and not as_released
    name, _, place = source.partition(":")
    named, layout, kept = NAMED.get(name), None, 0
    find = partial(Layout.find, question=data.question, answer=data.answer, golds=golds, as_released=as_released)
    left_out: dict[str, list[int]] = {}
    contexts = mangled_rows = 0
    rows = named.rows(name, place) if named else read_rows(source, lambda header: bool(find(header)), as_released)
    for number, row in rows:
        if row is None:
            left_out.setdefault("blank or a title", []).append(number)
            continue
        if data.where and not is_wanted(row, data.where, f"{source}, row {number}"):
            left_out.setdefault(f"without {data.where}", []).append(number)
            continue
        if named and named.only and row[named.only[0]] not in named.only[1:]:
            left_out.setdefault(f"of another {named.only[0]}", []).append(number)
            continue
        found = (
            replace(named.layout(row), as_released=as_released) if named else find(row)
        )  # files that were joined may mix layouts
        if not found and not layout:
            needs = data.question or " or ".join(QUESTIONS[:3]), data.answer or " or ".join(ANSWERS[:3])
            raise InputError(
                f"{source}, row {number} has the columns {list(row)}: it needs {', and '.join(needs)}; "
                "data.question and data.answer name others"
            )
        layout = layout or found
        try:
            problem = Problem(found.read_question(row), found.read_answer(row)) if found else Problem("", "")
            if found and keeps_rows:
                problem = with_row(problem, row, found)
        except ValueError as error:
            raise InputError(f"{source}, row {number}: {error}") from None
        if not as_released and (
            mangled := _MANGLED.search(f"{problem.question} {problem.answer}") or _lost_start(row, found)
        ):
            if source.lower().endswith((".json", ".jsonl", ".ndjson")):
                raise InputError(
                    f"{source}, row {number} holds {mangled[0]!r}: JSON has read a LaTeX command's backslash as a "
                    "control character; write each backslash twice"
                )
            mangled_rows += 1
        if found and problem.question and (problem.answer or not golds):
            problem = replace(named.recast(problem, row), row=problem.row) if named else problem
            if context := [] if as_released else found.read_context(row):
                contexts += 1
                problem = (
                    replace(problem, question="\n\n".join([*context, problem.question]))
                    if data.keep_context
                    else problem
                )
            check_text(problem.question + problem.answer, f"{source}, row {number}")
            kept += 1
            yield problem
        else:
            left_out.setdefault(f"with no {'answer' if problem.question else 'question'}", []).append(number)
    reasons = [f"{len(rows)} {reason} (first: row {rows[0]})" for reason, rows in left_out.items()]
    omitted = f"rows left out: {', '.join(reasons) or 'none'}"
    if not kept or not layout:
        raise InputError(f"{source} holds no problems ({omitted}): it needs rows with a question and an answer")
    notes.append(
        f"{source}: {kept} problems from the columns {layout.question} and {layout.answer or 'no gold'}; {omitted}"
    )
    if mangled_rows:
        notes.append(f"warning: in {mangled_rows} rows of {source}, a LaTeX backslash has become a control character")
    if contexts and not data.keep_context:
        notes.append(
            f"warning: {contexts} rows of {source} have a system message or earlier turns, which are left out; "
            "data.keep_context=true puts them before the question"
        )


def with_row(problem: Problem, row: dict[str, Any], layout: Layout) -> Problem:
    """A gold that is a struct, and so has no text of its own, is known by its JSON."""
    gold = typed(layout.whole_gold(row))
    answer = problem.answer or (json.dumps(gold, default=str) if gold and isinstance(gold, dict | list) else "")
    return Problem(problem.question, answer, json.dumps({"row": typed(row), "gold": gold}, default=str))


def typed(value: Any) -> Any:
    """With its numbers as numbers again, and the structs that a table's cells spell out."""
    if isinstance(value := structured(value), dict):
        return {str(name): typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value) if isinstance(value, Number) else value


def _lost_start(row: dict[str, Any], layout: Layout | None) -> re.Match[str] | None:
    """Stripping a cell also strips the form feed that a leading \\frac has become."""
    cells = (row.get(layout.question), row.get(layout.answer)) if layout else ()
    return next(filter(None, (_MANGLED.match(cell) for cell in cells if isinstance(cell, str))), None)


def is_wanted(row: dict[str, Any], condition: str, where: str) -> bool:
    column, _, value = condition.partition("=")
    if (column := fold(column)) not in row:
        raise InputError(f"{where} has the columns {list(row)}, but data.where needs {column!r}")
    cell, value = str(row[column]).strip(), value.strip()
    return cell == value or (value.lower() in ("true", "false") and cell.lower() == value.lower())


def check_text(text: str, where: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f"{where} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a \\u surrogate pair, which is not text: mend it") from None
