"""The row types, size limits and handling of bad rows that all file readers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, chain, count
from pathlib import Path
from typing import Any, TextIO

from tango_fast.errors import InputError, warn

MAX_ROW_CHARACTERS = 2**24
MAX_DEPTH = 64
# This limits the characters outside the quotes of a Python literal, because parsing takes 500 bytes for each.
_MAX_PYTHON_ELEMENTS = 50_000
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.DOTALL)
MAX_BAD_SHARE = 0.1  # Up to this share of a source's rows may be bad.
_MAX_ERRORS_SHOWN = 5
_MAX_ROWS_LISTED = 100

Cells = dict[str, Any]  # The keys are normalised column names, and the values are as json, csv or Arrow gave them.
Row = Cells | None  # A blank row is None.
Rows = Iterator[tuple[int, Row]]  # Each row comes with its number, which in a text file is its line number.


class JsonNumber(str):
    """A number from a JSON file, kept as text so that `1.10` does not become `1.1`."""


class RowInFile(int):
    """The number of a row in one of a source's several files. A message shows it as "3 of FILE"."""

    file: Path

    def __str__(self) -> str:
        return f"{int(self)} of {self.file}"


class RowError(InputError):
    """An error in a single row, after which the other rows can still be read."""


class BadRows:
    """A collector of the errors in one source's rows.

    A few bad rows are left out with a warning, but if more than 10% are bad, the source is refused. With `strict`, the
    first bad row raises an `InputError`.
    """

    def __init__(self, source: str, strict: bool = False) -> None:
        self.source = source
        self.strict = strict
        self.errors: list[tuple[int, str]] = []  # Each is a row number and a message. Only the first few keep theirs.

    def add(self, number: int, message: str) -> None:
        if self.strict:
            raise InputError(message) from None
        self.errors.append((number, message if len(self.errors) < _MAX_ERRORS_SHOWN else ""))

    @contextmanager
    def catch(self, number: int) -> Iterator[None]:
        """Record the row as bad if the block fails on it. An `InputError` about the entire source propagates."""
        try:
            yield
        except RowError as error:
            self.add(number, str(error))
        except InputError:
            raise
        except (ValueError, RecursionError, MemoryError) as error:
            self.add(number, f"{self.source}, row {number}: {error}")

    def report(self, good_rows: int) -> None:
        """Warn of the bad rows once the source has been read, or raise an `InputError` if there are too many.

        `good_rows` counts the rows that are neither bad nor blank.
        """
        share = f"{len(self.errors)} of {len(self.errors) + good_rows} rows"
        if len(self.errors) > MAX_BAD_SHARE * (len(self.errors) + good_rows):
            raise InputError(f"{self.errors[0][1]} ({share} are bad; at most {MAX_BAD_SHARE:.0%} can be left out)")
        if self.errors:
            rows = format_rows([number for number, _ in self.errors])
            messages = "\n  ".join(message for _, message in self.errors[:_MAX_ERRORS_SHOWN])
            warn("%s of %s are bad and left out: %s\n  %s", share, self.source, rows, messages)


def to_row(value: object, where: str) -> Row:
    """Validate a parsed value, and return it as a row with normalised column names, or None if it is empty.

    A list of chat messages becomes a row with the column `messages`. The messages' fields become columns too, because
    one of them may hold the reference answer.
    """
    if value and isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        value = {name: cell for turn in value for name, cell in turn.items()} | {"messages": value}
    if not isinstance(value, dict):
        raise RowError(f"{where} is not an object: each row needs named fields")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = chain.from_iterable(node.values() if isinstance(node, dict) else node for node in level)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            break
    else:
        raise RowError(f"{where} is nested more than {MAX_DEPTH} deep: flatten it")
    row = {normalise_name(name): cell for name, cell in value.items()}
    if len(row) < len(value):
        raise RowError(f"{where} has columns that differ only in case or spacing, {list(value)}: rename one")
    return row or None


def check_literal_size(cell: str, is_python: bool) -> None:
    """Raise a `ValueError` if a CSV cell is too large or too deeply nested to be parsed as a list or a struct."""
    unquoted = _QUOTED.sub("_", cell)
    if is_python and len(unquoted) > _MAX_PYTHON_ELEMENTS:
        raise ValueError(
            f"a cell holds a Python literal of over {_MAX_PYTHON_ELEMENTS:,} elements: save it as Parquet or JSON lines"
        )
    if any(depth > MAX_DEPTH for depth in accumulate((char in "[{(") - (char in ")}]") for char in unquoted)):
        raise ValueError(f"a cell is nested more than {MAX_DEPTH} deep: flatten it")


def format_rows(numbers: list[int]) -> str:
    """Return the row numbers as a list for a message, such as "row 3, row 7". A long list is cut short."""
    more = ", …" if len(numbers) > _MAX_ROWS_LISTED else ""
    return ", ".join(f"row {number}" for number in numbers[:_MAX_ROWS_LISTED]) + more


@lru_cache(maxsize=4096)
def normalise_name(name: str) -> str:
    """Return a column name in lower case with underscores, such as `final_answer` for `Final Answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the file's lines, and refuse one that is too long before all of it is in memory."""
    for number in count(1):
        line = file.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, row {number} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
        yield line
