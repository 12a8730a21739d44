"""Reads the configured sources, and accounts for every row."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from tango_fast.config.schema import BUILTIN, Config, DataConfig, StepStyle, as_tuple
from tango_fast.data import letters
from tango_fast.data.choices import Choices
from tango_fast.data.files import JSON_FORMATS, TABLE_FORMATS, format_of
from tango_fast.data.layouts import ANSWERS, QUESTIONS, SOLUTIONS, Layout, has_column, structured
from tango_fast.data.named import NAMED
from tango_fast.data.rows import FEW, MAX_ROW_CHARACTERS, BadRows, Cells, Number, RowError, Rows, fold, row_names
from tango_fast.data.sources import read_rows
from tango_fast.data.splits import with_split
from tango_fast.data.store import Problems
from tango_fast.data.tables import DecimalCheck
from tango_fast.errors import InputError, collect_log_messages, log, warn
from tango_fast.grading.worker import needs_reference_answer, needs_row
from tango_fast.records import Problem
from tango_fast.runtime.functions import FunctionSource
from tango_fast.text.parsing import as_solution, with_steps

# What JSON makes of \frac, \boxed, \times or \right when their backslash is not doubled.
_MANGLED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|inom|eta|ar|ig|mod)|\t(?:imes|ext[{b]|heta|frac|riangle)|\r(?:ight|angle|floor)"
    r"|\n(?:eq[ \d]|abla)"
)
_BLANK = "blank or a title"
_LACKING = "with no "
_BUILT_IN = 20_000  # problems of a built-in task


@dataclass(frozen=True)
class RequiredColumns:
    """What a command wants of each row."""

    gold: Literal["required", "optional", "unread"] = "required"
    row: bool = False  # whole, for a user's function
    solution: StepStyle | None = None  # a written one; a list of steps is put in this style
    verification: bool = False
    question: bool = True
    other_file: bool = False  # the data keys were set for another, so they count only where their columns are
    every_row: bool = False  # each has a line in the output, so none may be left out
    split: str = ""  # the one to read of a source that has several; without it, such a source is refused

    @staticmethod
    def of(reward: FunctionSource, *others: FunctionSource) -> "RequiredColumns":
        return RequiredColumns(
            "required" if needs_reference_answer(reward) else "unread", any(map(needs_row, (reward, *others)))
        )


_USUAL = RequiredColumns()
_HELD_OUT = RequiredColumns("unread", other_file=True, split="test")


class _LeftOut(Exception):
    """A row that is not bad, but is not wanted. The argument is the reason."""


def load_problems(config: Config, needs: RequiredColumns = _USUAL, fingerprint_rows: bool = True) -> Problems:
    """Rows that training never reads are to be no part of a run's identity."""
    data = config.data
    read = _of_every_source(data, partial(read_problems, data=data, needs=replace(needs, split="train")))
    problems = Problems.store(read, lambda each: (each.question, each.answer, each.row * fingerprint_rows))
    questions = Counter(map(_likeness, problems))
    log.info(
        "%d problems in all, of which %d repeat an earlier question", len(problems), len(problems) - len(questions)
    )
    for source in as_tuple(data.held_out):
        with collect_log_messages():
            held_out = set(map(_likeness, read_problems(source, replace(data, where=""), _HELD_OUT)))
        log.info("%d of them are also in the held-out %s", sum(questions[held] for held in held_out), source)
    return problems


def load_examples(config: Config, cut: Callable[[str], str] = str) -> Problems:
    """For `sft`. A verifier's solutions are cut into steps, as `verify` shows them."""
    style = config.generator.step_style
    verifying = config.sft.role == "verifier"
    needs = RequiredColumns("unread", solution=style, verification=verifying, split="train")

    def examples(source: str) -> Iterator[Problem]:
        if source in letters.TASKS:
            for problem, solution, verification, _ in letters.TASKS[source].lessons("sft", _BUILT_IN, config.run.seed):
                yield replace(problem, solution=solution, verification=verification)
            return
        for each in read_problems(source, config.data, needs):
            yield (
                replace(each, solution=with_steps(cut(each.solution), style))
                if verifying and each.solution.strip()
                else each
            )

    def learned_from(each: Problem) -> tuple[str, str, str]:
        shown_and_taught = [each.solution, each.verification] if verifying else ["", each.solution]
        return each.question, json.dumps([*shown_and_taught, not each.truncated], ensure_ascii=False), ""

    return Problems.store(_of_every_source(config.data, examples), learned_from)


def load_solutions(config: Config, needs: RequiredColumns, cut: Callable[[str], str] = str) -> Problems:
    """With their golds, for a teacher to verify."""
    style = config.generator.step_style
    needs = replace(needs, solution=style, split="train")
    read = _of_every_source(config.data, lambda source: read_problems(source, config.data, needs))
    in_steps = (replace(each, solution=with_steps(cut(each.solution), style)) for each in read)
    return Problems.store(in_steps, lambda each: (each.question, json.dumps([each.answer, each.solution]), each.row))


def source_names(data: DataConfig) -> list[str]:
    """A file's stem, or the whole path where stems are alike."""
    sources = [source.removeprefix(BUILTIN) for source in as_tuple(data.train)]
    stems = [
        Path(each).stem if os.path.isfile(os.path.expanduser(each)) else Path(each.partition(":")[0]).name
        for each in sources
    ]
    return [source if stems.count(stem) > 1 else stem for source, stem in zip(sources, stems, strict=True)]


def _of_every_source(data: DataConfig, read: Callable[[str], Iterator[Problem]]) -> Iterator[Problem]:
    if not data.train:
        raise InputError("data.train is not set: give a file of problems, as in data.train=problems.jsonl")
    for source, name in zip(as_tuple(data.train), source_names(data), strict=True):
        yield from (replace(problem, source=name) for problem in read(source))


def mixture_of(data: DataConfig, problems: Problems) -> list[tuple[int, float]]:
    """Each source's rows and weight, if there are weights."""
    if not data.weights:
        return []
    sizes = Counter(problem.source for problem in problems)
    names = source_names(data)
    for name in names:
        if not sizes[name] or names.count(name) > 1:
            raise InputError(f"data.weights gives {name} a share, but it is listed twice or all too long: remove it")
    return [(sizes[name], weight) for name, weight in zip(names, data.weights, strict=True)]


def _likeness(problem: Problem) -> int:
    return hash(" ".join(problem.question.casefold().split()))


def read_problems(source: str, data: DataConfig, needs: RequiredColumns = _USUAL) -> Iterator[Problem]:
    """The one loop over rows. At its end it logs what was read, and what was not."""
    if source in letters.TASKS and not needs.solution:
        yield from letters.TASKS[source].problems("train", _BUILT_IN)
        return
    reader = _RowReader(source, data, needs)
    bad = BadRows(source, strict=needs.every_row)
    left_out: Counter[str] = Counter()
    first_rows: dict[str, int] = {}
    kept = 0
    for number, row in reader.rows(bad):
        try:
            with bad.catching(number):
                yield reader.read(number, row)
                kept += 1
        except _LeftOut as reason:
            left_out[str(reason)] += 1
            first_rows.setdefault(str(reason), number)
    bad.account(kept + left_out.total() - left_out[_BLANK])
    reasons = [f"{count} {reason} (first: row {first_rows[reason]})" for reason, count in left_out.items()]
    reasons += [f"{len(bad.faults)} bad"] if bad.faults else []
    omitted = f"rows left out: {', '.join(reasons) or 'none'}"
    if not kept:
        wanted = f"a question and one of {', '.join(SOLUTIONS)}" if needs.solution else "a question and an answer"
        raise InputError(f"{source} holds no problems ({omitted}): it needs rows with {wanted}")
    reader.report(kept, omitted)
    lacking = sum(count for reason, count in left_out.items() if reason.startswith(_LACKING))
    if lacking > FEW * (kept + lacking):
        remedy = "fill them in, or name the right columns in data.question and data.answer"
        warn("%d of %d rows of %s are incomplete (%s): %s", lacking, kept + lacking, source, omitted, remedy)


class _RowReader:
    def __init__(self, source: str, data: DataConfig, needs: RequiredColumns) -> None:
        self._source = source
        self._data = data
        self._needs = needs
        self._name, _, place = source.partition(":")
        self._named = NAMED.get(self._name)
        if self._named:  # The named sets are benchmarks, unless they are trained on.
            self._located = self._named.locate(self._name, place, needs.split or "test")
        else:
            self._located = with_split(source, needs.split)
        self._path = Path(self._located)
        self._choices = Choices(self._located, data)
        self._decimals = DecimalCheck()
        self._layouts: dict[Path, Layout] = {}  # each file's first
        self._contexts = 0
        self._mangled: list[int] = []

    def rows(self, bad: BadRows) -> Rows:
        if self._named:
            return self._named.rows(self._name, self._located, bad)
        return read_rows(self._located, lambda header: bool(self._find(header)), bad)

    def read(self, number: int, row: Cells | None) -> Problem:
        where = f"{self._source}, row {number}"
        named = self._named
        needs = self._needs
        if row is None:
            raise _LeftOut(_BLANK)
        if self._data.where and not is_wanted(row, self._data.where, where):
            raise _LeftOut(f"without {self._data.where}")
        if named and named.only and row[named.only[0]] not in named.only[1:]:
            raise _LeftOut(f"of another {named.only[0]}")
        file = getattr(number, "file", self._path)
        layout = self._layout(row, file, where)
        problem = Problem(layout.read_question(row), layout.read_answer(row))
        if needs.gold != "unread" and format_of(file) in TABLE_FORMATS:
            self._decimals.add(file, row.get(layout.answer), problem.answer, where)
        if not named and layout.question:
            problem = self._choices.with_options(problem, row, resolve_answer=needs.gold != "unread")
        problem = with_row(problem, row, layout) if needs.row else problem
        problem = _with_solution(problem, row, needs, where) if needs.solution else problem
        fault = needs.question and lost_backslash(problem, row, layout, where)
        if fault and format_of(file) in JSON_FORMATS and not needs.every_row:
            raise RowError(fault)
        self._mangled += [number] if fault else []
        self._require_parts(problem, where)
        problem = named.recast(problem, row) if named else problem
        system, turns = layout.read_context(row)
        self._contexts += bool(system)
        problem = replace(problem, question="\n\n".join([*system * self._data.keep_context, *turns, problem.question]))
        check_text(problem.question + problem.answer + problem.solution + problem.verification, where)
        return problem

    def report(self, kept: int, omitted: str) -> None:
        self._decimals.finish()
        first = next(iter(self._layouts.values()))
        columns = f"{first.question or 'response'} and {first.answer or 'no gold'}"
        log.info("%s: %d problems from the columns %s; %s", self._source, kept, columns, omitted)
        self._choices.report()
        if self._mangled:
            fault = "a LaTeX backslash has become a control character"
            warn("in %d rows of %s, %s: %s", len(self._mangled), self._source, fault, row_names(self._mangled))
        if self._contexts and not self._data.keep_context:
            warn(
                "%d rows of %s have a system message, which is left out; data.keep_context=true keeps it",
                self._contexts,
                self._source,
            )

    def _find(self, columns: Collection[str]) -> Layout | None:
        needs = self._needs
        if needs.solution and needs.question:  # a solution to be judged is not its own gold
            cells = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, True)
            columns = {name: cell for name, cell in cells.items() if name not in SOLUTIONS}
        question, answer = (
            key if not needs.other_file or has_column(columns, fold(key)) else ""
            for key in (self._data.question, self._data.answer)
        )
        find = partial(Layout.find, columns, answer=answer, golds=needs.gold == "required")
        unasked = None if needs.question else find("response")
        return find(question) or (unasked and Layout("", unasked.answer))

    def _layout(self, row: Cells, file: Path, where: str) -> Layout:
        layout = self._named.layout(row) if self._named else self._find(row)  # joined files may mix layouts
        if not layout and file in self._layouts and not self._needs.every_row:
            raise _LeftOut(_LACKING + "question")
        if not layout:
            asked = self._data.question or " or ".join(QUESTIONS[:3]) if self._needs.question else "response"
            gold = f", and {self._data.answer or ' or '.join(ANSWERS[:3])}" * (self._needs.gold == "required")
            raise RowError(
                f"{where} has the columns {list(row)}: it needs {asked}{gold}; "
                "data.question and data.answer name others"
            )
        self._layouts.setdefault(file, layout)
        return layout

    def _require_parts(self, problem: Problem, where: str) -> None:
        needs = self._needs
        lacks = {
            "question": needs.question and not problem.question,
            "answer": needs.gold == "required" and not problem.answer,
            "verification": needs.verification and not problem.verification.strip(),
            "response": needs.solution and needs.question and not (needs.verification or problem.solution.strip()),
        }
        for part in filter(lacks.get, lacks):
            raise RowError(f"{where} has no {part}: fill it in") if needs.every_row else _LeftOut(_LACKING + part)


def _with_solution(problem: Problem, row: Cells, needs: RequiredColumns, where: str) -> Problem:
    name = next((name for name in SOLUTIONS if name in row), "")
    if not name or (needs.verification and "verification" not in row):
        wanted = "a verifier's examples also need verification" if name else f"it needs one of {', '.join(SOLUTIONS)}"
        raise RowError(f"{where} has the columns {list(row)}: {wanted}")
    solution = row[name]
    if name == "steps" and isinstance(solution, list) and needs.solution:
        solution = solution and as_solution([_text(step, where) for step in solution], needs.solution)
    verification = _text(row["verification"], where) if needs.verification else ""
    truncated = str(row.get("truncated")).lower() == "true"
    return replace(problem, solution=_text(solution, where), verification=verification, truncated=truncated)


def _text(value: object, where: str) -> str:
    if value and not isinstance(value, str):
        raise RowError(f"{where} has a {type(value).__name__} where text is needed: give a string")
    return str(value or "")


def with_row(problem: Problem, row: Cells, layout: Layout) -> Problem:
    """A gold that is a struct, and so has no text of its own, is known by its JSON."""
    gold = typed(layout.whole_gold(row))
    answer = problem.answer or (json.dumps(gold, default=str) if gold and isinstance(gold, dict | list) else "")
    return replace(problem, answer=answer, row=json.dumps({"row": typed(row), "gold": gold}, default=str))


def typed(value: object) -> object:
    """With its numbers as numbers again, and the structs that a table's cells spell out."""
    value = structured(value)
    if isinstance(value, dict):
        return {str(name): typed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value) if isinstance(value, Number) else value


def lost_backslash(problem: Problem, row: Cells, layout: Layout, where: str) -> str:
    """The fault, if the row has it. Stripping a cell also strips the form feed that a leading \\frac has become."""
    cells = (row.get(layout.question), row.get(layout.answer))
    starts = (_MANGLED.match(cell) for cell in cells if isinstance(cell, str))
    found = _MANGLED.search(f"{problem.question} {problem.solution or problem.answer}") or next(
        filter(None, starts), None
    )
    if not found:
        return ""
    return (
        f"{where} holds {found[0]!r}: a LaTeX command's backslash has been read as a control character; in JSON and "
        "in Python's strings, write each backslash twice"
    )


def is_wanted(row: Cells, condition: str, where: str) -> bool:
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
