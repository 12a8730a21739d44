"""What a command needs from each row, and the reading of the columns that templates and users' functions name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tango_fast.config.hooks import Hook
from tango_fast.config.schema import StepStyle
from tango_fast.data.layouts import SOLUTION_KEYS, Layout, look_up, parse_struct, paths_overlap
from tango_fast.data.rows import Cells, JsonNumber, normalise_name
from tango_fast.errors import InputError
from tango_fast.records import Problem
from tango_fast.text.template import DataSlots

_MISSING = object()


@dataclass(frozen=True)
class RequiredColumns:
    """A description of what a command needs from each row of a source."""

    # An "unread" reference answer is not used by the command, so it is neither validated nor resolved to an option.
    answer: Literal["required", "optional", "unread"] = "required"
    row: bool = False  # If set, the complete row is kept for a user's function.
    solution: StepStyle | None = None  # If set, a written solution is needed. A list of steps is joined in this style.
    verification: bool = False
    question: bool = True
    # If set, `data.question` and `data.answer` were meant for another file, so they apply only if those columns exist.
    other_file: bool = False
    every_row: bool = False  # If set, each row has a line in the output, so a bad or incomplete row is an error.
    split: str = ""  # This split is read from a source that has several. If it is empty, such a source is refused.
    slots: tuple[DataSlots, ...] = ()  # These are the slots that the command's templates fill from the row.
    # These name the verifier's template or function that needs the reference answer, or the row, for error messages.
    answer_reader: str = ""
    row_reader: str = ""

    @staticmethod
    def for_hooks(reward: Hook, *others: Hook) -> "RequiredColumns":
        """Return the columns that the reward and the user's other functions read."""
        needs_row = any(hook.needs_row for hook in (reward, *others))
        return RequiredColumns("required" if reward.needs_reference_answer else "unread", needs_row)

    def with_slots(self, slots: Sequence[DataSlots], *verifier_hooks: Hook) -> "RequiredColumns":
        """Add what these templates read and, if the verifier's is among them, what these functions read."""
        hooks = verifier_hooks if any(template.role == "verifier" for template in slots) else ()
        readers = ["{gold_answer} in verifier.template" for template in slots if template.gold_answer]
        readers += [hook.key for hook in hooks if hook.takes("answer")]
        row_reader = next((hook.key for hook in hooks if hook.needs_row), "")
        needs = replace(self, slots=tuple(slots), row=self.row or bool(row_reader), row_reader=row_reader)
        return replace(needs, answer="required", answer_reader=readers[0]) if readers else needs

    def refuse_named_columns(self, source: str, remedy: str) -> None:
        """Raise an InputError if a template names a column, for a `source` of problems that has no columns."""
        for template in self.slots:
            for column in template.columns:
                raise InputError(
                    f"{template.role}.template has {{row.{column}}}, but {source} has no such column: {remedy}"
                )

    def refuse_bare_questions(self, source: str, remedy: str) -> None:
        """Raise an InputError if a template or a function needs more than the questions, which is all `source` has."""
        self.refuse_named_columns(source, remedy)
        if self.answer_reader:
            raise InputError(f"{self.answer_reader} needs a reference answer, but {source} has none: {remedy}")
        if self.row_reader:
            raise InputError(f"{self.row_reader} needs the problem's row, but {source} has none: {remedy}")


def find_solution_column(row: Cells) -> str:
    """Return the column that holds a row's written solution, or "" if it has none."""
    return next((key for key in SOLUTION_KEYS if key in row), "")


def with_cells(problem: Problem, row: Cells, layout: Layout, needs: RequiredColumns, where: str) -> Problem:
    """Return the problem with the text of each column that the templates name. `where` names the row in errors."""
    cells = {}
    shows_answer = False
    for template in needs.slots:
        for column in template.columns:
            slot = f"{template.role}.template has {{row.{column}}}"
            path = normalise_name(column)
            value = look_up(row, path, _MISSING)
            if value is _MISSING:
                raise InputError(f"{slot}, but {where} has the columns {list(row)}: add it, or change the template")
            if needs.solution and paths_overlap(path, find_solution_column(row)):
                raise InputError(f"{slot}, but in {where} that is the solution itself: put yours in another column")
            reveals_answer = layout.reveals_answer(row, path)
            if reveals_answer and template.role == "generator":
                raise InputError(
                    f"{slot}, which holds the reference answer in {where}, or has an answer's name: remove that slot, "
                    "or if it is no answer, copy it to a column with another name"
                )
            shows_answer |= reveals_answer
            cells[column] = _cell_text(value)
    return replace(problem, cells=cells, shows_answer=shows_answer) if cells else problem


def _cell_text(value: object) -> str:
    """Return a cell as a template shows it: nothing for a missing value, and JSON for a list, a struct or a bool."""
    if isinstance(value, list | dict | bool):
        return json.dumps(_restore_types(value), ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value)  # pandas writes a missing number as NaN.


def with_row(problem: Problem, row: Cells, layout: Layout) -> Problem:
    """Return the problem with its complete row and its raw reference answer as JSON, for the user's functions.

    If the reference answer is a struct or a list that has no text form, its JSON becomes `Problem.answer`.
    """
    raw = _restore_types(layout.read_raw_answer(row))
    answer = problem.answer or (json.dumps(raw, default=str) if raw and isinstance(raw, dict | list) else "")
    return replace(problem, answer=answer, row=json.dumps({"row": _restore_types(row), "gold": raw}, default=str))


def _restore_types(value: object) -> object:
    """Return the value with each `JsonNumber` converted to a number, and each struct in a string parsed."""
    value = parse_struct(value)
    if isinstance(value, dict):
        return {str(name): _restore_types(field) for name, field in value.items()}
    if isinstance(value, list):
        return list(map(_restore_types, value))
    return json.loads(value) if isinstance(value, JsonNumber) else value
