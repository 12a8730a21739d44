"""Reading of CSV and TSV files, including several that were concatenated into one."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

from tango_fast.data.files import open_lines
from tango_fast.data.layouts import ANSWER_KEYS, QUESTION_KEYS, SOLUTION_KEYS
from tango_fast.data.rows import MAX_ROW_CHARACTERS, BadRows, Rows, normalise_name, read_lines
from tango_fast.errors import InputError, warn

_HEADER_SEARCH_ROWS = 50  # The header must be among this many top lines, and any above it are titles.
# These match numbers with a decimal comma, by delimiter. Spreadsheets use semicolons where the comma is decimal.
_DECIMAL_COMMA = {";": re.compile(r"[-+]?[\d. ]+,(?!000$)\d+ ?%?"), "\t": re.compile(r"[-+]?0,\d+")}
_MAYBE_DECIMAL_COMMA = re.compile(
    r"(?![^\d]*[1-9]\d{0,2},\d{3}(?!\d))[-+−$€£ ]*+\d[\d. ]*+,\d++(?:[eE][-+]?\d+)?[^,\d]{0,8}\d?"
)
_DECIMAL_POINT = re.compile(r"\d\.(?!\d{3}\b)\d|\b0\.\d")  # 1.234 does not match, as its point may mark thousands.
_KNOWN_COLUMNS = {*QUESTION_KEYS, *ANSWER_KEYS, *SOLUTION_KEYS}


class DecimalComma(str):
    """A cell that may be a number with a decimal comma, which the grader would read as a list or as thousands."""


class DecimalCheck:
    """A check that refuses tables whose answers may have decimal commas.

    An answer such as `2,75` is accepted as a list only if other answers in the same table have decimal points.
    """

    _REMEDY = "write decimals with a point, thousands without commas, and lists with a space after each comma"

    def __init__(self) -> None:
        self._messages: dict[Path, str] = {}  # Each describes the first ambiguous answer of a table.
        self._tables_with_points: set[Path] = set()

    def add(self, table: Path, cell: object, answer: str, where: str) -> None:
        """Record one answer and the cell that it came from. A `DecimalComma` cell is refused at once."""
        if isinstance(cell, DecimalComma) or _MAYBE_DECIMAL_COMMA.fullmatch(answer):
            message = f"{where} has the answer {answer!r}, whose comma may be a decimal comma: {self._REMEDY}"
            if isinstance(cell, DecimalComma):
                raise InputError(message)
            self._messages.setdefault(table, message)
        elif _DECIMAL_POINT.search(answer):
            self._tables_with_points.add(table)

    def report(self) -> None:
        """Raise an `InputError` for a table with an ambiguous answer, or only warn if it has decimal points too."""
        for table, message in self._messages.items():
            if table not in self._tables_with_points:
                raise InputError(message)
            warn("%s; it is read as a list, since other answers have decimal points", message)


def read_table(path: Path, is_header: Callable[[list[str]], bool], bad_rows: BadRows) -> Rows:
    """Yield the rows of a CSV or TSV file, with None for titles, blank rows and repeated headers.

    A row whose cells do not fit the header is added to `bad_rows`. So is the row after a short one, because an unquoted
    line break may have split one row in two.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_lines(path) as file:
        lines = read_lines(file, path)
        top = list(islice(lines, _HEADER_SEARCH_ROWS))
        titles, delimiter, header = _find_header(top, path, is_header)
        yield from ((number, None) for number in range(1, titles + 1))
        tabs = len(header) - 1 if delimiter == "\t" else None
        after_short_row = False
        for number, cells in _read_records(chain(top[titles + 1 :], lines), titles + 2, path, delimiter, tabs):
            # A long row cannot be a header, so its cells are not normalised.
            names = _column_names(cells) if sum(map(len, cells)) < 40 * len(cells) + 1000 else []
            repeats_header = sorted(names) == sorted(header)
            if repeats_header or not "".join(cells).strip():
                header = names if repeats_header else header  # The next file's columns may be in another order.
                yield number, None
                continue
            # Only the first column may have values without a name, because pandas writes its index there.
            unnamed = [cell for name, cell in zip(header[1:], cells[1:], strict=False) if not name]
            is_short = any(header[len(cells) :])
            if is_short or "".join([*cells[len(header) :], *unnamed]).strip():
                bad_rows.add(
                    number,
                    f"{path}, row {number} has {len(cells)} cells under {len(header)} columns: put a cell that holds "
                    f"{delimiter!r} or a line break in quotes, and remove any notes",
                )
            elif after_short_row:
                bad_rows.add(number, f"{path}, row {number} may be the rest of the short row above it: fix that row")
            else:
                decimal = _DECIMAL_COMMA.get(delimiter)
                cells = [DecimalComma(cell) if decimal and decimal.fullmatch(cell) else cell for cell in cells]
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            after_short_row = is_short


def _column_names(cells: list[str]) -> list[str]:
    """Return the cells of a header as normalised names, without any byte-order mark or quotes."""
    return [normalise_name(cell.strip('\ufeff"')) for cell in cells]


def _read_records(
    lines: Iterator[str], number: int, path: Path, delimiter: str, tabs: int | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each CSV record with the number of its first line. `lines` starts at line `number`.

    Many tab-separated files do not use quoting. So if the quotes in a record are malformed, or would swallow complete
    rows, a line that has exactly `tabs` tabs is split at them and keeps its quotes. For other delimiters, `tabs` is
    None.
    """
    pending = deque[str]()
    consumed: list[str] = []

    def feed() -> Iterator[str]:
        while line := pending.popleft() if pending else next(lines, ""):
            consumed.append(line)
            yield line

    while True:
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
            is_unquoted = len(consumed) > 1 and all(line.count("\t") == tabs for line in consumed if line.strip())
        except csv.Error as error:
            is_unquoted = consumed[0].count("\t") == tabs
            if not is_unquoted:
                raise InputError(
                    f'{path}, row {number}: {error}; put such a cell in quotes, with each " in it doubled'
                ) from None
        if is_unquoted:
            while len(consumed) > 1:
                pending.appendleft(consumed.pop())
            cells = consumed[0].rstrip("\n").split("\t")
        if cells is None:
            return
        yield number, cells
        number += len(consumed)
        consumed.clear()


def _find_header(top: list[str], path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """Return the number of lines above the header, its delimiter and its columns.

    A title such as `Problem, set 3` names a column too. So a line that names two known columns wins over one that names
    fewer, and then a line that is as wide as the row below it. A tie is refused.
    """
    candidates: dict[frozenset[str], tuple[tuple[bool, bool], int, str, list[str]]] = {}
    quotes = 0  # This counts the quotes below the first candidate. While it is odd, a line is inside a cell.
    for index, line in enumerate(top):
        for delimiter in ",\t;|" if quotes % 2 == 0 else "":
            reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
            header = _column_names(next(reader([line[:10_000]]), []))
            if is_header(header):
                below = next(filter(any, reader(later[:10_000] for later in top[index + 1 :])), [])
                rank = len(_KNOWN_COLUMNS.intersection(header)) > 1, len(below) == len(header)
                candidates.setdefault(frozenset(header), (rank, index, delimiter, header))
                break
        else:
            quotes += line.count('"') if candidates else 0
    if not candidates:
        start = next((line.strip()[:80] for line in top if line.strip()), "")
        raise InputError(
            f"{path} has no header that names the columns needed, such as question and answer; it starts {start!r}"
        )
    (rank, index, delimiter, header), *others = sorted(candidates.values(), key=itemgetter(0), reverse=True)
    if others and others[0][0] == rank:
        raise InputError(f"{path}: row {index + 1} or row {others[0][1] + 1} may be its header: remove one of them")
    duplicates = [name for name in header if name and header.count(name) > 1]
    if duplicates:
        raise InputError(f"{path}, row {index + 1} has the column {duplicates[0]!r} twice: rename one")
    return index, delimiter, header
