"""Loading of the configured data sources as problems. Every row is either kept, or counted in the log."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tango_fast.config.schema import BUILTIN, Config, DataConfig, as_tuple
from tango_fast.data import letters, rows
from tango_fast.data.choices import MultipleChoiceReader
from tango_fast.data.columns import RequiredColumns, find_solution_column, with_cells, with_row
from tango_fast.data.files import JSON_FORMATS, TABLE_FORMATS, file_format
from tango_fast.data.layouts import ANSWER_KEYS, QUESTION_KEYS, SOLUTION_KEYS, Layout, has_column
from tango_fast.data.named import NAMED_DATASETS
from tango_fast.data.rows import BadRows, Cells, RowError, Rows, format_rows, normalise_name
from tango_fast.data.sources import read_rows
from tango_fast.data.splits import with_split
from tango_fast.data.store import Problems
from tango_fast.data.tables import DecimalCheck
from tango_fast.errors import InputError, collect_log_messages, log, warn
from tango_fast.records import Problem
from tango_fast.runtime.status import activity, track
from tango_fast.text.parsing import ensure_steps, join_steps
from tango_fast.text.template import load_data_slots

# JSON turns the start of \frac, \boxed, \times or \right into a control character if the backslash is not doubled.
_BROKEN_ESCAPE = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|inom|eta|ar|ig|mod)|\t(?:imes|ext[{b]|heta|frac|riangle)|\r(?:ight|angle|floor)"
    r"|\n(?:eq[ \d]|abla)"
)
# These are reasons for leaving a row out, as the log gives them. `_INCOMPLETE` is followed by the missing part.
_BLANK = "blank or a title"
_INCOMPLETE = "with no "
_BUILTIN_PROBLEMS = 20_000  # A built-in task generates this many problems.


_DEFAULT_NEEDS = RequiredColumns()
_HELD_OUT = RequiredColumns("unread", other_file=True, split="test")


class _SkippedRow(Exception):
    """A signal that a row is left out without being bad, such as a blank one. The argument is the reason."""


@activity("reading the problems")
def load_problems(config: Config, needs: RequiredColumns = _DEFAULT_NEEDS, fingerprint_rows: bool = True) -> Problems:
    """Load the problems of `data.train`, and log how many are duplicates or also appear in `data.held_out`.

    Pass `fingerprint_rows=False` if the complete rows are kept only for a function that does not affect training. They
    are then no part of the run's identity.
    """

    def hashed_fields(problem: Problem) -> tuple[str, str, str]:
        return problem.question, problem.answer, (problem.row if fingerprint_rows else "") + _hashed_cells(problem)

    data = config.data
    read = partial(read_problems, data=data, needs=replace(needs, split="train"), limit=data.limit)
    problems = Problems.store(_read_sources(data, read), hashed_fields)
    counts = Counter(map(_question_hash, problems))
    log.info("%d problems in all, of which %d repeat an earlier question", len(problems), len(problems) - len(counts))
    for source in as_tuple(data.held_out):
        with collect_log_messages():
            held_out = set(map(_question_hash, read_problems(source, replace(data, where=""), _HELD_OUT)))
        log.info("%d of them are also in the held-out %s", sum(counts[question] for question in held_out), source)
    return problems


@activity("reading the examples")
def load_examples(config: Config, cut: Callable[[str], str] = str) -> Problems:
    """Load the examples of `data.train` for `sft`, each with a solution, and for a verifier also a verification.

    A verifier's solutions are divided into steps with `cut`, so that they look as they do in `verify`.
    """
    style = config.generator.step_style
    for_verifier = config.sft.role == "verifier"
    needs = RequiredColumns("unread", solution=style, verification=for_verifier, split="train")
    needs = needs.with_slots(load_data_slots(config, [config.sft.role]))
    limit = config.data.limit

    def read_examples(source: str) -> Iterator[Problem]:
        task = letters.TASKS.get(source)
        if task:
            count = _count_builtin_problems(source, needs, limit)
            for problem, solution, verification, _ in task.demonstrations("sft", count, config.run.seed):
                yield replace(problem, solution=solution, verification=verification)
            return
        for example in read_problems(source, config.data, needs, limit):
            needs_steps = for_verifier and example.solution.strip()
            yield replace(example, solution=ensure_steps(cut(example.solution), style)) if needs_steps else example

    def hashed_fields(example: Problem) -> tuple[str, str, str]:
        input_and_target = [example.solution, example.verification] if for_verifier else ["", example.solution]
        in_template = _hashed_cells(example) + (example.answer if needs.answer_reader else "")
        return example.question, json.dumps([*input_and_target, not example.truncated], ensure_ascii=False), in_template

    return Problems.store(_read_sources(config.data, read_examples), hashed_fields)


def load_solutions(config: Config, needs: RequiredColumns, cut: Callable[[str], str] = str) -> Problems:
    """Load the problems of `data.train` with their solutions, divided into steps, for a teacher model to verify."""
    style = config.generator.step_style
    needs = replace(needs, solution=style, split="train")
    problems = _read_sources(
        config.data, partial(read_problems, data=config.data, needs=needs, limit=config.data.limit)
    )
    in_steps = (replace(problem, solution=ensure_steps(cut(problem.solution), style)) for problem in problems)

    def hashed_fields(problem: Problem) -> tuple[str, str, str]:
        return problem.question, json.dumps([problem.answer, problem.solution]), problem.row + _hashed_cells(problem)

    return Problems.store(in_steps, hashed_fields)


def _hashed_cells(problem: Problem) -> str:
    return json.dumps(problem.cells) if problem.cells else ""


def _count_builtin_problems(source: str, needs: RequiredColumns, limit: int) -> int:
    """Return how many problems of a built-in task to generate, once it is checked that no template needs a column."""
    needs.refuse_named_columns(source, "give a file in data.train, or change the template")
    return min(limit or _BUILTIN_PROBLEMS, _BUILTIN_PROBLEMS)


def _source_names(data: DataConfig) -> list[str]:
    """Return a short name for each source, such as a file's stem. Sources with equal short names keep their paths."""
    paths = [source.removeprefix(BUILTIN) for source in as_tuple(data.train)]
    stems = [
        Path(path).stem if os.path.isfile(os.path.expanduser(path)) else Path(path.partition(":")[0]).name
        for path in paths
    ]
    return [path if stems.count(stem) > 1 else stem for path, stem in zip(paths, stems, strict=True)]


def _read_sources(data: DataConfig, read: Callable[[str], Iterator[Problem]]) -> Iterator[Problem]:
    """Call `read` on each source of `data.train`, and yield the problems with the name of their source."""
    if not data.train:
        raise InputError("data.train is not set: give a file of problems, as in data.train=problems.jsonl")
    for source, name in zip(as_tuple(data.train), _source_names(data), strict=True):
        yield from (replace(problem, source=name) for problem in read(source))


def source_mixture(data: DataConfig, problems: Problems) -> list[tuple[int, float]]:
    """Return the number of problems and the weight of each source, or an empty list if `data.weights` is not set."""
    if not data.weights:
        return []
    sizes = Counter(problem.source for problem in problems)
    names = _source_names(data)
    for name in names:
        if not sizes[name] or names.count(name) > 1:
            raise InputError(f"data.weights covers {name}, which is listed twice or has no usable problem: remove it")
    return [(sizes[name], weight) for name, weight in zip(names, data.weights, strict=True)]


def _question_hash(problem: Problem) -> int:
    """Return a hash of the question that ignores letter case and spacing, for counting duplicates."""
    return hash(" ".join(problem.question.casefold().split()))


def read_problems(
    source: str, data: DataConfig, needs: RequiredColumns = _DEFAULT_NEEDS, limit: int = 0
) -> Iterator[Problem]:
    """Yield the problems of one source, and then log how many rows were read and why any were left out.

    With `limit`, reading stops after that many problems. Raise an `InputError` at the end if no row was usable, or if
    too many were bad.
    """
    if source in letters.TASKS and not needs.solution:
        yield from letters.TASKS[source].problems("train", _count_builtin_problems(source, needs, limit))
        return
    reader = _RowReader(source, data, needs)
    bad_rows = BadRows(source, strict=needs.every_row)
    skipped: Counter[str] = Counter()
    first_skipped: dict[str, int] = {}
    kept = 0
    for number, row in track(reader.read_source(bad_rows), f"the rows of {source}"):
        try:
            with bad_rows.catch(number):
                yield reader.to_problem(number, row)
                kept += 1
        except _SkippedRow as reason:
            skipped[str(reason)] += 1
            first_skipped.setdefault(str(reason), number)
        if limit and kept == limit:
            log.info("%s: only its first %d problems are read, as data.limit asks", source, limit)
            break
    bad_rows.report(kept + skipped.total() - skipped[_BLANK])
    reasons = [f"{count} {reason} (first: row {first_skipped[reason]})" for reason, count in skipped.items()]
    reasons += [f"{len(bad_rows.errors)} bad"] if bad_rows.errors else []
    left_out = f"rows left out: {', '.join(reasons) or 'none'}"
    if not kept:
        required = f"one of {', '.join(SOLUTION_KEYS)}" if needs.solution else "an answer"
        raise InputError(f"{source} holds no problems ({left_out}): it needs rows with a question and {required}")
    reader.report(kept, left_out)
    incomplete = sum(count for reason, count in skipped.items() if reason.startswith(_INCOMPLETE))
    if incomplete > rows.MAX_BAD_SHARE * (kept + incomplete):
        remedy = "fill them in, or name the right columns in data.question and data.answer"
        warn("%d of %d rows of %s are incomplete (%s): %s", incomplete, kept + incomplete, source, left_out, remedy)


class _RowReader:
    """A converter from the rows of one source to problems, which also collects what `report` logs at the end."""

    def __init__(self, source: str, data: DataConfig, needs: RequiredColumns) -> None:
        self._source = source
        self._data = data
        self._needs = needs
        self._name, _, location = source.partition(":")
        self._dataset = NAMED_DATASETS.get(self._name)
        if self._dataset:  # A named data set is a benchmark, so it gives its test split by default.
            self._resolved_source = self._dataset.locate(self._name, location, needs.split or "test")
        else:
            self._resolved_source = with_split(source, needs.split)
        self._path = Path(self._resolved_source)
        self._choices = MultipleChoiceReader(self._resolved_source, data)
        self._decimals = DecimalCheck()
        self._first_layouts: dict[Path, Layout] = {}
        self._system_rows = 0  # This many rows have a system message.
        self._backslash_rows: list[int] = []  # These rows were kept although they have lost a LaTeX backslash.

    def read_source(self, bad_rows: BadRows) -> Rows:
        """Return the source's numbered rows as they are stored. A row that cannot be read is recorded in `bad_rows`."""
        if self._dataset:
            return self._dataset.rows(self._name, self._resolved_source, bad_rows)
        return read_rows(self._resolved_source, lambda header: bool(self._find_layout(header)), bad_rows)

    def to_problem(self, number: int, row: Cells | None) -> Problem:
        """Convert a row to a problem. Raise `_SkippedRow` to leave it out, and a `RowError` if it is bad."""
        where = f"{self._source}, row {number}"
        dataset = self._dataset
        needs = self._needs
        if row is None:
            raise _SkippedRow(_BLANK)
        if self._data.where and not _matches_filter(row, self._data.where, where):
            raise _SkippedRow(f"without {self._data.where}")
        if dataset and dataset.keep and row[dataset.keep[0]] not in dataset.keep[1:]:
            raise _SkippedRow(f"of another {dataset.keep[0]}")
        file = getattr(number, "file", self._path)
        layout = self._require_layout(row, file, where)
        problem = Problem(layout.read_question(row), layout.read_answer(row))
        if needs.answer != "unread" and file_format(file) in TABLE_FORMATS:
            self._decimals.add(file, row.get(layout.answer), problem.answer, where)
        if not dataset and layout.question:
            problem = self._choices.with_options(problem, row, resolve_answer=needs.answer != "unread")
        problem = with_row(problem, row, layout) if needs.row else problem
        problem = _with_solution(problem, row, needs, where) if needs.solution else problem
        error = needs.question and _backslash_error(problem, row, layout, where)
        if error and file_format(file) in JSON_FORMATS and not needs.every_row:
            raise RowError(error)
        if error:
            self._backslash_rows.append(number)
        self._require_parts(problem, where)
        problem = dataset.reformat(problem, row) if dataset else problem
        problem = with_cells(problem, row, layout, needs, where)
        system_messages, turns = layout.read_context(row)
        self._system_rows += bool(system_messages)
        context = system_messages + turns if self._data.keep_context else turns
        problem = replace(problem, question="\n\n".join([*context, problem.question]))
        check_text(problem.question + problem.answer + problem.solution + problem.verification, where)
        check_text("".join(problem.cells.values()), where)
        return problem

    def report(self, kept: int, left_out: str) -> None:
        """Finish the check for decimal commas, and log the columns that were read and any warnings about the rows."""
        self._decimals.report()
        layout = next(iter(self._first_layouts.values()))
        columns = f"{layout.question or 'response'} and {layout.answer or 'no reference answer'}"
        log.info("%s: %d problems from the columns %s; %s", self._source, kept, columns, left_out)
        self._choices.report()
        if self._backslash_rows:
            message = "in %d rows of %s, a LaTeX backslash has become a control character: %s"
            warn(message, len(self._backslash_rows), self._source, format_rows(self._backslash_rows))
        if self._system_rows and not self._data.keep_context:
            message = "%d rows of %s have a system message, which is left out; data.keep_context=true keeps it"
            warn(message, self._system_rows, self._source)

    def _find_layout(self, columns: Collection[str]) -> Layout | None:
        """Return the layout of a header or a row, or None if it lacks a column that the command needs."""
        needs = self._needs
        if needs.solution and needs.question:  # A solution that is to be judged must not be its own reference answer.
            cells = columns if isinstance(columns, Mapping) else dict.fromkeys(columns, True)
            columns = {name: cell for name, cell in cells.items() if name not in SOLUTION_KEYS}
        question, answer = (
            key if not needs.other_file or has_column(columns, normalise_name(key)) else ""
            for key in (self._data.question, self._data.answer)
        )
        find = partial(Layout.find, columns, answer=answer, needs_answer=needs.answer == "required")
        # If the command needs no question, `response` stands in for it while the answer's column is looked up.
        response_layout = None if needs.question else find("response")
        return find(question) or (response_layout and Layout("", response_layout.answer))

    def _require_layout(self, row: Cells, file: Path, where: str) -> Layout:
        """Return the row's layout, which is found for each row because concatenated files may mix layouts.

        A row without one is skipped as incomplete if an earlier row of its file had one. Otherwise it is a bad row.
        """
        layout = self._dataset.layout(row) if self._dataset else self._find_layout(row)
        if not layout and file in self._first_layouts and not self._needs.every_row:
            raise _SkippedRow(_INCOMPLETE + "question")
        if not layout:
            required = (self._data.question or " or ".join(QUESTION_KEYS[:3])) if self._needs.question else "response"
            if self._needs.answer == "required":
                required += f", and {self._data.answer or ' or '.join(ANSWER_KEYS[:3])}"
            if self._needs.answer_reader:
                required += f" (the reference answer for {self._needs.answer_reader})"
            remedy = "set data.question and data.answer to use other columns"
            raise RowError(f"{where} has the columns {list(row)}: it needs {required}; {remedy}")
        self._first_layouts.setdefault(file, layout)
        return layout

    def _require_parts(self, problem: Problem, where: str) -> None:
        """Skip the row if a part that the command needs is empty, or raise a `RowError` if no row may be skipped."""
        needs = self._needs
        missing = {
            "question": needs.question and not problem.question,
            "answer": needs.answer == "required" and not problem.answer,
            "verification": needs.verification and not problem.verification.strip(),
            "response": needs.solution and needs.question and not (needs.verification or problem.solution.strip()),
        }
        for part in filter(missing.get, missing):
            raise RowError(f"{where} has no {part}: fill it in") if needs.every_row else _SkippedRow(_INCOMPLETE + part)


def _with_solution(problem: Problem, row: Cells, needs: RequiredColumns, where: str) -> Problem:
    """Return the problem with the row's solution and `truncated` flag, and with its verification if one is needed."""
    key = find_solution_column(row)
    if not key or (needs.verification and "verification" not in row):
        hint = "a verifier's examples also need verification" if key else f"it needs one of {', '.join(SOLUTION_KEYS)}"
        raise RowError(f"{where} has the columns {list(row)}: {hint}")
    solution = row[key]
    if key == "steps" and isinstance(solution, list) and needs.solution:
        solution = solution and join_steps([_require_text(step, where) for step in solution], needs.solution)
    verification = _require_text(row["verification"], where) if needs.verification else ""
    truncated = str(row.get("truncated")).lower() == "true"
    return replace(problem, solution=_require_text(solution, where), verification=verification, truncated=truncated)


def _require_text(value: object, where: str) -> str:
    """Return a cell as a string, which is "" if the cell is empty. Raise a `RowError` if it holds another type."""
    if value and not isinstance(value, str):
        raise RowError(f"{where} has a {type(value).__name__} where text is needed: give a string")
    return str(value or "")


def _backslash_error(problem: Problem, row: Cells, layout: Layout, where: str) -> str:
    r"""Return an error message if a LaTeX backslash in the row has become a control character, and otherwise "".

    The starts of the raw cells are checked too, because stripping a cell removes the form feed of a leading `\frac`.
    """
    cells = (row.get(layout.question), row.get(layout.answer))
    at_starts = filter(None, (_BROKEN_ESCAPE.match(cell) for cell in cells if isinstance(cell, str)))
    match = _BROKEN_ESCAPE.search(f"{problem.question} {problem.solution or problem.answer}") or next(at_starts, None)
    if not match:
        return ""
    return (
        f"{where} holds {match[0]!r}: a LaTeX command's backslash has been read as a control character; in JSON and "
        "in Python's strings, write each backslash twice"
    )


def _matches_filter(row: Cells, condition: str, where: str) -> bool:
    """Return whether the row meets a `data.where` condition, `column=value`. Only true and false ignore letter case."""
    column, _, value = condition.partition("=")
    column = normalise_name(column)
    if column not in row:
        raise RowError(f"{where} has the columns {list(row)}, but data.where needs {column!r}")
    cell = str(row[column]).strip()
    value = value.strip()
    return cell == value or (value.lower() in ("true", "false") and cell.lower() == value.lower())


def check_text(text: str, where: str) -> None:
    """Raise a `RowError` if the text is too long or cannot be encoded as UTF-8. `where` names its row."""
    if len(text) > rows.MAX_ROW_CHARACTERS:
        raise RowError(f"{where} is over {rows.MAX_ROW_CHARACTERS:,} characters long: shorten it")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(f"{where} holds half of a \\u surrogate pair, which is not text: fix or remove it") from None
