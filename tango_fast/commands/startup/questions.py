"""What `verify` and `solve` share: checking the items that the user gives, loading the models, and printing results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from tempfile import NamedTemporaryFile

from tango_fast.checkpoint.folder import Row
from tango_fast.commands.startup.service import prepare_inference
from tango_fast.config.schema import Config, Role
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import check_text, read_problems
from tango_fast.data.sources import encode_rows
from tango_fast.errors import InputError, collect_log_messages
from tango_fast.evaluation.client import InferenceClient
from tango_fast.grading.graders import inspect_grading_hooks
from tango_fast.records import Problem, Question
from tango_fast.runtime.redaction import replace_control_chars
from tango_fast.text.template import load_data_slots

_NEEDS_ROWS = "give rows that have it, with --file, or in Python as dicts in place of the questions"


class InferenceCall:
    """One call of `verify` or `solve`: it reads the problems, and then loads the roles unless `loaded` has them."""

    def __init__(self, config: Config, roles: Sequence[Role], loaded: InferenceClient | None = None) -> None:
        self.config = config
        self._roles = roles
        self._loaded = loaded
        if loaded:
            missing = set(roles) - loaded.prompters.keys()
            if missing:
                raise InputError(f"this needs the {min(missing)}, which was not loaded: add it to Loaded's roles")
            self._hooks = loaded.graders.hooks
            slots = [loaded.prompters[role].data_slots for role in roles]
        else:
            self._hooks = inspect_grading_hooks(config)
            slots = load_data_slots(config, roles)
        self.needs = RequiredColumns("unread").with_slots(slots, self._hooks.verdict)

    def read_questions(self, questions: Sequence[Question]) -> list[Problem]:
        """Return the problem of each question that was given in Python or on the command line."""
        rows = [question for question in questions if isinstance(question, Mapping)]
        if rows and len(rows) < len(questions):
            raise InputError("some questions are dicts and some are not: give all of them as dicts, or all as texts")
        if rows:
            return self._read_rows(rows)
        for number, question in enumerate(questions, 1):
            check_item(number, question)
            self.needs.refuse_bare_questions(f"item {number}", _NEEDS_ROWS)
        return [Problem(str(question).strip(), "") for question in questions]

    def _read_rows(self, rows: Sequence[Mapping[str, object]]) -> list[Problem]:
        """Read rows as those of a JSONL file would be read."""
        with NamedTemporaryFile(prefix="questions-", suffix=".jsonl") as file, collect_log_messages():
            file.writelines(encode_rows(rows))
            file.flush()
            needs = replace(self.needs, every_row=True)
            try:
                problems = list(read_problems(file.name, replace(self.config.data, where=""), needs))
            except InputError as error:
                raise InputError(str(error).replace(f"{file.name}, row", "item")) from None
        if len(problems) < len(rows):
            raise InputError("one of the questions is an empty dict: fill it in")
        return problems

    @contextmanager
    def client(self) -> Iterator[InferenceClient]:
        """Yield the client of the loaded models, or load them for the `with` block."""
        if self._loaded:
            yield self._loaded
            return
        with prepare_inference(self.config, self._roles, self._hooks).started() as (client, _):
            yield client


def check_count(name: str, value: int, least: int) -> None:
    """Refuse an argument that is not an integer of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} = {value!r}: use a whole number from {least} up")


def check_item(number: int, *texts: object) -> None:
    """Refuse the numbered item if its question, solution or any step is empty or is not valid text."""
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"item {number} has a question, solution or step that is empty or not text: fill it in")
    check_text("".join(map(str, texts)), f"item {number}")


def print_result(record: Row, lines: Sequence[str], as_json: bool) -> None:
    """Print one item's result, as a line of JSON or as text without the control characters that a terminal obeys."""
    if as_json:  # An id from the user's file may be NaN, which JSON lacks.
        print(json.dumps(json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)))
    else:
        print(replace_control_chars("\n".join(lines)) + "\n")
