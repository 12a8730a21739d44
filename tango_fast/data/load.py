"""Reads the configured sources, and accounts for every row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from tango_fast.config import DataConfig, listed
from tango_fast.data import letters
from tango_fast.data.layouts import ANSWERS, QUESTIONS, Layout
from tango_fast.data.named import NAMED
from tango_fast.data.sources import MAX_ROW_CHARACTERS, fold, read_rows
from tango_fast.data.store import Problems
from tango_fast.errors import InputError
from tango_fast.records import Problem


def load_problems(data: DataConfig, golds: bool = True) -> tuple[Problems, list[str]]:
    """With lines that say what was read. They are for the caller to show, once nothing else is wrong."""
    notes: list[str] = []
    problems = Problems.store(each for source in sources_of(data) for each in read_problems(source, data, notes, golds))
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


def read_problems(source: str, data: DataConfig, notes: list[str], golds: bool = True) -> Iterator[Problem]:
    """Without `golds`, a problem's answer may be empty."""
    if task := letters.TASKS.get(source):
        yield from task.problems("train", 20_000)
        return
    name, _, place = source.partition(":")
    named, layout, kept = NAMED.get(name), None, 0
    find = partial(Layout.find, question=data.question, answer=data.answer, golds=golds)
    left_out: dict[str, list[int]] = {}
    for number, row in named.rows(name, place) if named else read_rows(source, lambda header: bool(find(header))):
        if row is None:
            left_out.setdefault("blank or a title", []).append(number)
            continue
        if data.where and not is_wanted(row, data.where, f"{source}, row {number}"):
            left_out.setdefault(f"without {data.where}", []).append(number)
            continue
        if named and named.only and row[named.only[0]] not in named.only[1:]:
            left_out.setdefault(f"of another {named.only[0]}", []).append(number)
            continue
        found = named.layout(row) if named else find(row)  # files that were joined may mix layouts
        if not found and not layout:
            needs = data.question or " or ".join(QUESTIONS[:3]), data.answer or " or ".join(ANSWERS[:3])
            raise InputError(
                f"{source}, row {number} has the columns {list(row)}: it needs {', and '.join(needs)}; "
                "data.question and data.answer name others"
            )
        layout = layout or found
        problem = Problem(found.read_question(row), found.read_answer(row)) if found else Problem("", "")
        if problem.question and (problem.answer or not golds):
            problem = named.recast(problem, row) if named else problem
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


def is_wanted(row: dict[str, Any], condition: str, where: str) -> bool:
    column, _, value = condition.partition("=")
    if (column := fold(column)) not in row:
        raise InputError(f"{where} has the columns {list(row)}, but data.where needs {column!r}")
    return str(row[column]).strip() == value.strip()


def check_text(text: str, where: str) -> None:
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(f"{where} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} holds half of a \\u surrogate pair, which is not text: mend it") from None
