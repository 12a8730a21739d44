"""The rows of a CSV or TSV file, also of several that were joined."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from tango_fast.data.files import open_lines
from tango_fast.data.layouts import ANSWERS, QUESTIONS, SOLUTIONS
from tango_fast.data.rows import MAX_ROW_CHARACTERS, BadRows, Rows, fold, read_lines
from tango_fast.errors import InputError, warn

_TITLE_ROWS = 50  # that may stand above the header
# Spreadsheets part cells with semicolons where the comma is decimal.
_DECIMAL = {";": re.compile(r"[-+]?[\d. ]+,(?!000$)\d+ ?%?"), "\t": re.compile(r"[-+]?0,\d+")}
_MAYBE_DECIMAL = re.compile(
    r"(?![^\d]*[1-9]\d{0,2},\d{3}(?!\d))[-+−$€£ ]*+\d[\d. ]*+,\d++(?:[eE][-+]?\d+)?[^,\d]{0,8}\d?"
)
_DECIMAL_POINT = re.compile(r"\d\.(?!\d{3}\b)\d|\b0\.\d")  # 1.234 may be thousands.
_USUAL_COLUMNS = {*QUESTIONS, *ANSWERS, *SOLUTIONS}


class DecimalComma(str):
    """A cell that may be one number, though the grader would read a list or thousands."""


class DecimalCheck:
    """Refuses a table whose answers may have decimal commas. `2,75` is a list only where others have decimal points."""

    _REMEDY = "write decimals with a point, thousands without commas, and lists with a space after each comma"

    def __init__(self) -> None:
        self._doubts: dict[Path, str] = {}
        self._with_points: set[Path] = set()

    def add(self, table: Path, cell: object, answer: str, where: str) -> None:
        if isinstance(cell, DecimalComma) or _MAYBE_DECIMAL.fullmatch(answer):
            doubt = f"{where} has the answer {answer!r}, whose comma may be a decimal one: {self._REMEDY}"
            if isinstance(cell, DecimalComma):
                raise InputError(doubt)
            self._doubts.setdefault(table, doubt)
        elif _DECIMAL_POINT.search(answer):
            self._with_points.add(table)

    def finish(self) -> None:
        for table, doubt in self._doubts.items():
            if table not in self._with_points:
                raise InputError(doubt)
            warn("%s; it is read as a list, since other answers have decimal points", doubt)


def table_rows(path: Path, is_header: Callable[[list[str]], bool], bad: BadRows) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_lines(path) as file:
        lines = read_lines(file, path)
        top = list(islice(lines, _TITLE_ROWS))
        above, delimiter, header = _find_header(top, path, is_header)
        yield from ((number, None) for number in range(1, above + 1))
        tabs = len(header) - 1 if delimiter == "\t" else None
        after_short_row = False
        for number, cells in _records(chain(top[above + 1 :], lines), above + 2, path, delimiter, tabs):
            names = (
                [fold(cell.strip('\ufeff"')) for cell in cells] if sum(map(len, cells)) < 40 * len(cells) + 1000 else []
            )
            repeated = sorted(names) == sorted(header)
            if repeated or not "".join(cells).strip():
                header = names if repeated else header  # the next file's columns may be in another order
                yield number, None
                continue
            nameless = [cell for name, cell in zip(header, cells, strict=False) if not name][not header[0] :]
            short = any(header[len(cells) :])
            if short or "".join([*cells[len(header) :], *nameless]).strip():
                bad.add(
                    number,
                    f"{path}, row {number} has {len(cells)} cells under {len(header)} columns: put a cell that holds "
                    f"{delimiter!r} or a line break in quotes, and remove any notes",
                )
            elif after_short_row:
                bad.add(number, f"{path}, row {number} may be the rest of the short row above it: mend that one")
            else:
                decimal = _DECIMAL.get(delimiter)
                cells = [DecimalComma(cell) if decimal and decimal.fullmatch(cell) else cell for cell in cells]
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            after_short_row = short


def _records(
    lines: Iterator[str], number: int, path: Path, delimiter: str, tabs: int | None
) -> Iterator[tuple[int, list[str]]]:
    """Many tab-separated files know no quoting. So where quotes make no sense, or would swallow whole rows, a line
    that has this many `tabs` is taken as it stands."""
    put_back = deque[str]()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while line := put_back.popleft() if put_back else next(lines, ""):
            taken.append(line)
            yield line

    while True:
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
            literal = len(taken) > 1 and all(line.count("\t") == tabs for line in taken if line.strip())
        except csv.Error as error:
            literal = taken[0].count("\t") == tabs
            if not literal:
                raise InputError(
                    f'{path}, row {number}: {error}; put such a cell in quotes, with each " in it doubled'
                ) from None
        if literal:
            while len(taken) > 1:
                put_back.appendleft(taken.pop())
            cells = taken[0].rstrip("\n").split("\t")
        if cells is None:
            return
        yield number, cells
        number += len(taken)
        taken.clear()


def _find_header(top: list[str], path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, its delimiter and its columns.

    A title such as `Problem, set 3` names a column too. So a line that names two known columns wins over one that names
    fewer, and then a line that is as wide as the row below it. A tie is refused.
    """
    candidates: dict[frozenset[str], tuple[tuple[bool, bool], int, str, list[str]]] = {}
    quotes = 0  # below the first candidate; while their number is odd, a line is part of a cell
    for above, line in enumerate(top):
        for delimiter in ",\t;|" if quotes % 2 == 0 else "":
            reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            header = [fold(cell.strip('\ufeff"')) for cell in next(reader([line[:10_000]]), [])]
            if is_header(header):
                below = next(filter(any, reader(later[:10_000] for later in top[above + 1 :])), [])
                rank = len(_USUAL_COLUMNS.intersection(header)) > 1, len(below) == len(header)
                candidates.setdefault(frozenset(header), (rank, above, delimiter, header))
                break
        else:
            quotes += line.count('"') if candidates else 0
    if not candidates:
        start = next((line.strip()[:80] for line in top if line.strip()), "")
        raise InputError(
            f"{path} has no header that names the columns needed, such as question and answer; it starts {start!r}"
        )
    (rank, above, delimiter, header), *others = sorted(candidates.values(), key=itemgetter(0), reverse=True)
    if others and others[0][0] == rank:
        raise InputError(f"{path}: row {above + 1} or row {others[0][1] + 1} may be its header: remove one of them")
    twice = [name for name in header if name and header.count(name) > 1]
    if twice:
        raise InputError(f"{path}, row {above + 1} has the column {twice[0]!r} twice: rename one")
    return above, delimiter, header
