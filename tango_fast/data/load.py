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
from tango_fast.data.choices import Choices
from tango_fast.data.layouts import ANSWERS, QUESTIONS, Layout, structured
from tango_fast.data.named import NAMED
from tango_fast.data.released import LAYOUTS
from tango_fast.data.rows import MAX_ROW_CHARACTERS, BadRows, Number, RowError, fold, row_names
from tango_fast.data.sources import read_rows
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.grading.worker import needs_gold, needs_row
from tango_fast.records import Problem, Reading
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource

# What JSON makes of \frac, \boxed, \times or \right when their backslash is not doubled.
_MANGLED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|inom|eta|ar|ig|mod)|\t(?:imes|ext[{b]|heta|frac|riangle)|\r(?:ight|angle|floor)"
    r"|\n(?:eq[ \d]|abla)"
)
_BLANK = "blank or a title"


def load_problems(
    data: DataConfig, golds: bool = True, reading: Reading = Reading.TODAY, reward: FunctionSource = NO_FUNCTION
) -> tuple[Problems, list[str]]:
    """With lines that say what was read. They are for the caller to show, once nothing else is wrong."""
    notes: list[str] = []
    problems = Problems.store(
        each for source in sources_of(data) for each in read_problems(source, data, notes, golds, reading, reward)
    )
    questions = Counter(_likeness(problem) for problem in problems)
    notes.append(
        f"{len(problems)} problems in all, of which {len(problems) - len(questions)} repeat an earlier question"
    )
    for source in listed(data.held_out):
        held_out = read_problems(source, DataConfig(), [], False, reading)
        shared = sum(questions[held] for held in set(map(_likeness, held_out)))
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
    reading: Reading = Reading.TODAY,
    reward: FunctionSource = NO_FUNCTION,
) -> Iterator[Problem]:
    """Without `golds`, a problem's answer may be empty."""
    task = letters.TASKS.get(source)
    if task:
        yield from task.problems("train", 20_000)
        return
    golds = golds and (reading is Reading.V0_1 or needs_gold(reward))
    keeps_rows = needs_row(reward) and reading is not Reading.V0_1
    name, _, place = source.partition(":")
    named = NAMED.get(name)
    layout = None
    kept = 0
    find = partial(LAYOUTS[reading].find, question=data.question, answer=data.answer, golds=golds)
    choices = Choices(source, data, reading)
    bad = BadRows(source, strict=reading is not Reading.TODAY)
    left_out: dict[str, list[int]] = {}
    contexts = 0
    mangled_rows: list[int] = []
    rows = (
        named.rows(name, place, reading, bad) if named else read_rows(source, lambda top: bool(find(top)), reading, bad)
    )
    for number, row in rows:
        where = f"{source}, row {number}"
        if row is None:
            left_out.setdefault(_BLANK, []).append(number)
            continue
        with bad.catching(number):
            if data.where and not is_wanted(row, data.where, where):
                left_out.setdefault(f"without {data.where}", []).append(number)
                continue
            if named and named.only and row[named.only[0]] not in named.only[1:]:
                left_out.setdefault(f"of another {named.only[0]}", []).append(number)
                continue
            found = named.layout(row, reading) if named else find(row)  # joined files may mix layouts
            if not found and not layout:
                needs = data.question or " or ".join(QUESTIONS[:3]), data.answer or " or ".join(ANSWERS[:3])
                raise RowError(
                    f"{where} has the columns {list(row)}: it needs {', and '.join(needs)}; "
                    "data.question and data.answer name others"
                )
            layout = layout or found
            problem = Problem(found.read_question(row), found.read_answer(row)) if found else Problem("", "")
            if not named:
                gold = choices.gold(problem.answer, row) if needs_gold(reward) else problem.answer
                problem = Problem(choices.question(problem.question, row), gold)
            if found and keeps_rows:
                problem = with_row(problem, row, found)
            fault = None if reading is Reading.V0_1 else lost_backslash(problem, row, found, where)
            if fault:
                if is_json(source):
                    raise RowError(fault)
                mangled_rows.append(number)
            if not (found and problem.question and (problem.answer or not golds)):
                left_out.setdefault(f"with no {'answer' if problem.question else 'question'}", []).append(number)
                continue
            problem = replace(named.recast(problem, row), row=problem.row) if named else problem
            context = found.read_context(row)
            contexts += bool(context)
            if data.keep_context:
                problem = replace(problem, question="\n\n".join([*context, problem.question]))
            check_text(problem.question + problem.answer, where)
            kept += 1
            yield problem
    on_bad_rows = bad.notes(kept + sum(len(rows) for reason, rows in left_out.items() if reason != _BLANK))
    reasons = [f"{len(rows)} {reason} (first: row {rows[0]})" for reason, rows in left_out.items()]
    reasons += [f"{len(bad.faults)} bad"] if bad.faults else []
    omitted = f"rows left out: {', '.join(reasons) or 'none'}"
    if not kept or not layout:
        raise InputError(f"{source} holds no problems ({omitted}): it needs rows with a question and an answer")
    notes.append(
        f"{source}: {kept} problems from the columns {layout.question} and {layout.answer or 'no gold'}; {omitted}"
    )
    notes += [*choices.notes(), *on_bad_rows]
    if mangled_rows:
        notes.append(
            f"warning: in {len(mangled_rows)} rows of {source}, a LaTeX backslash has become a control character: "
            + row_names(mangled_rows)
        )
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
    value = structured(value)
    if isinstance(value, dict):
        return {str(name): typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value) if isinstance(value, Number) else value


def is_json(source: str) -> bool:
    return source.lower().endswith((".json", ".jsonl", ".ndjson"))


def lost_backslash(problem: Problem, row: dict[str, Any], layout: Layout | None, where: str) -> str:
    """The fault, if the row has it. Stripping a cell also strips the form feed that a leading \\frac has become."""
    cells = (row.get(layout.question), row.get(layout.answer)) if layout else ()
    starts = (_MANGLED.match(cell) for cell in cells if isinstance(cell, str))
    found = _MANGLED.search(f"{problem.question} {problem.answer}") or next(filter(None, starts), None)
    if not found:
        return ""
    return (
        f"{where} holds {found[0]!r}: a LaTeX command's backslash has been read as a control character; in JSON and "
        "in Python's strings, write each backslash twice"
    )


def is_wanted(row: dict[str, Any], condition: str, where: str) -> bool:
    column, _, value = condition.partition("=")
    column = fold(column)
    if column not in row:
        raise RowError(f"{where} has the columns {list(row)}, but data.where needs {column!r}")
    cell = str(row[column]).strip()
    value = value.strip()
    return cell == value or (value.lower() in ("true", "false") and cell.lower() == value.lower())


def check_text(text: str, where: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise RowError(f"{where} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(f"{where} holds half of a \\u surrogate pair, which is not text: mend it") from None
