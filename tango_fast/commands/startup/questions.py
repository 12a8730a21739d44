"""What `verify` and `solve` share: checking the items that the user gives, and printing results."""

import json
from collections.abc import Sequence

from tango_fast.checkpoint.folder import Row
from tango_fast.data.load import check_text
from tango_fast.errors import InputError
from tango_fast.runtime.redaction import replace_control_chars


def check_count(name: str, value: int, least: int) -> None:
    """Refuse an argument that is not an integer of at least `least`."""
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} = {value!r}: use a whole number from {least} up")


def check_item(number: int, *texts: str) -> None:
    """Refuse the numbered item if its question, solution or any step is empty or is not valid text."""
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"item {number} has a question, solution or step that is empty or not text: fill it in")
    check_text("".join(texts), f"item {number}")


def print_result(record: Row, lines: Sequence[str], as_json: bool) -> None:
    """Print one item's result, as a line of JSON or as text without the control characters that a terminal obeys."""
    if as_json:  # An id from the user's file may be NaN, which JSON lacks.
        print(json.dumps(json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)))
    else:
        print(replace_control_chars("\n".join(lines)) + "\n")
