"""What all the readers share."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate, count
from pathlib import Path
from typing import Any, TextIO

from tango_fast.errors import InputError, warn

MAX_ROW_CHARACTERS = 2**24
MAX_DEPTH = 64
_MAX_PYTHON = 50_000  # characters outside the quotes of a literal; parsing takes 500 bytes for each
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.DOTALL)
FEW = 0.1  # the share of a source's rows that may be bad
_EXPLAINED = 5  # bad rows
_NAMED = 100  # bad rows

Cells = dict[str, Any]  # by folded column name, as json, csv or Arrow gave them
Row = Cells | None  # None if it is blank
Rows = Iterator[tuple[int, Row]]  # with its number: in a text file, its line


class Number(str):
    """A number in a JSON file, as it is spelt."""


class RowInFile(int):
    """The number of a row in one of a source's several files. A message shows it as "3 of FILE"."""

    file: Path

    def __str__(self) -> str:
        return f"{int(self)} of {self.file}"


class RowError(InputError):
    """A fault of one row, which says nothing of the others."""


class BadRows:
    """A few are left out and named; many refuse the source. If `strict`, the first does."""

    def __init__(self, source: str, strict: bool = False) -> None:
        self.source = source
        self.strict = strict
        self.faults: list[tuple[int, str]] = []

    def add(self, number: int, fault: str) -> None:
        if self.strict:
            raise InputError(fault) from None
        self.faults.append((number, fault if len(self.faults) < _EXPLAINED else ""))

    @contextmanager
    def catching(self, number: int) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            self.add(number, str(error))
        except InputError:
            raise
        except (ValueError, RecursionError, MemoryError) as error:
            self.add(number, f"{self.source}, row {number}: {error}")

    def account(self, others: int) -> None:
        """Once the source has been read. `others` counts the rows that are neither bad nor blank."""
        share = f"{len(self.faults)} of {len(self.faults) + others} rows"
        if len(self.faults) > FEW * (len(self.faults) + others):
            raise InputError(f"{self.faults[0][1]} ({share} are bad; over {FEW:.0%} are not left out)")
        if self.faults:
            names = row_names([number for number, _ in self.faults])
            causes = "\n  ".join(fault for _, fault in self.faults[:_EXPLAINED])
            warn("%s of %s are bad and left out: %s\n  %s", share, self.source, names, causes)


def check_literal(cell: str, is_python: bool) -> None:
    """Before a table's cell is parsed as a list or a struct."""
    bare = _QUOTED.sub("_", cell)
    if is_python and len(bare) > _MAX_PYTHON:
        raise ValueError(
            f"a cell spells a Python value of over {_MAX_PYTHON:,} parts: save it as Parquet or JSON lines"
        )
    if any(depth > MAX_DEPTH for depth in accumulate((mark in "[{(") - (mark in ")}]") for mark in bare)):
        raise ValueError(f"a cell is nested more than {MAX_DEPTH} deep: flatten it")


def row_names(numbers: list[int]) -> str:
    more = ", …" if len(numbers) > _NAMED else ""
    return ", ".join(f"row {number}" for number in numbers[:_NAMED]) + more


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number in count(1):
        line = file.readline(MAX_ROW_CHARACTERS + 1)
        if not line:
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, row {number} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
        yield line
