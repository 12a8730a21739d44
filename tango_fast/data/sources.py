"""The rows of a file, a `datasets` folder or a Hub set. In text files numbers stay text, as spelt."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import open_text

MAX_ROW_CHARACTERS, MAX_DEPTH = 2**24, 64
_TITLE_ROWS = 50  # that may stand above a table's header
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks

Row = dict[str, Any] | None  # by folded column name; None if it is blank
Rows = Iterator[tuple[int, Row]]  # with its number: in a text file, its line


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_rows(source: str, is_header: Callable[[list[str]], bool]) -> Rows:
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if path.is_dir() or not (path.exists() or suffix in _READERS or re.match(r"[./~]|.*/.*/|$", source)):
        return _data_set(source, path)
    if not path.is_file():
        raise InputError(f"{source!r} is not a file: check the path")
    if suffix not in _READERS:
        raise InputError(f"{source} is not of a kind that is read: save it as {', '.join(_READERS)}")
    return _table(path, is_header) if _READERS[suffix] is None else _READERS[suffix](path)


def _row(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{where} is not an object: each row needs named fields")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for each in inside if isinstance(each, dict | list)]):
            break
    else:
        raise InputError(f"{where} is nested more than {MAX_DEPTH} deep: flatten it")
    row = {fold(name): cell for name, cell in value.items()}
    if len(row) < len(value):
        raise InputError(f"{where} has columns that differ only in case or spacing, {list(value)}: rename one")
    return row or None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object names a field twice")
    return fields


_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object)


def _values(text: str, path: Path, line: int) -> Iterator[Any]:
    """The JSON values that stand one after another in a text that starts on this line."""
    place = 0
    try:
        while (place := len(text) if (gap := _SPACE.match(text, place)) is None else gap.end()) < len(text):
            value, place = _JSON.raw_decode(text, place)
            yield value
    except RecursionError:
        raise InputError(f"{path}, row {line} is nested more than {MAX_DEPTH} deep: flatten it") from None
    except ValueError as error:
        line += text.count("\n", 0, min(getattr(error, "pos", place), len(text.rstrip()) - 1))
        raise InputError(f"{path}, row {line}: {getattr(error, 'msg', error)}; mend the JSON there") from None


def _lines(file: Any, path: Path) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, row {number} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
        yield line


def _jsonl(path: Path) -> Rows:
    with open_text(path) as file:
        if re.match(r"\s*(\[|\{\s*\n)", file.read(1000)):  # an array or indented objects, under the wrong name
            yield from _json(path)
            return
        file.seek(0)
        for number, line in enumerate(_lines(file, path), 1):
            for value in list(_values(line, path, number)) or [{}]:
                yield number, _row(value, f"{path}, row {number}")


def _json(path: Path) -> Rows:
    with open_text(path) as file:
        values = list(_values(file.read(), path, 1))
    if len(values) == 1 and isinstance(values[0], dict):  # perhaps {"data": [rows], "version": 1}
        lists = {name: v for name, v in values[0].items() if v and isinstance(v, list) and isinstance(v[0], dict)}
        lists = {name: rows for name, rows in lists.items() if not {"role", "from"} & rows[0].keys()}
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists, {list(lists)}: save the one that you mean by itself")
        values = list(lists.values()) or values
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    yield from _numbered(rows, str(path))


def _numbered(rows: Iterable[Any], name: str) -> Rows:
    return ((number, _row(row, f"{name}, row {number}")) for number, row in enumerate(rows, 1))


def _table(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _lines(file, path)
        top = list(islice(lines, _TITLE_ROWS))
        above, delimiter, header = _find_header(top, path, is_header)
        yield from ((number, None) for number in range(1, above + 1))
        reader = csv.reader(chain(top[above + 1 :], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            where = f"{path}, row {(number := above + 2 + reader.line_num)}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise InputError(f'{where}: {error}; put such a cell in quotes, with each " in it doubled') from None
            if cells is None:
                return
            if not "".join(cells).strip() or (
                cells[0][:40].strip().casefold() == header[0] and header == [*map(fold, cells)]
            ):
                yield number, None
                continue
            nameless = [cell for name, cell in zip(header, cells, strict=False) if not name][not header[0] :]
            if "".join([*cells[len(header) :], *nameless]).strip() or any(header[len(cells) :]):
                raise InputError(
                    f"{where} has {len(cells)} cells under {len(header)} columns: put a cell that holds "
                    f"{delimiter!r} or a line break in quotes, and remove any notes"
                )
            yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(top: list[str], path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    for above, line in enumerate(top):
        for delimiter in ",\t;|":
            header = [
                fold(cell) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if is_header(header):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InputError(f"{path}, row {above + 1} has the column {twice[0]!r} twice: rename one")
                return above, delimiter, header
    start = next((line.strip()[:80] for line in top if line.strip()), "")
    raise InputError(
        f"{path} has no header that names the columns needed, such as question and answer; it starts {start!r}"
    )


def _parquet(path: Path) -> Rows:
    from pyarrow import ArrowException, parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(1024)
        yield from _numbered(chain.from_iterable(batch.to_pylist() for batch in batches), str(path))
    except (OSError, ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}): download or save it again") from None


def _data_set(source: str, folder: Path) -> Rows:
    """A folder, or NAME[:SUBSET][@SPLIT] on the Hub."""
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it then raises
    name, _, split = (str(folder), "", "") if folder.is_dir() else source.partition("@")
    name, _, subset = (name, "", "") if folder.is_dir() else name.partition(":")
    try:
        if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
            found = datasets.load_from_disk(name)
        elif any(file.suffix.lower() in _READERS.keys() - {".parquet"} for file in folder.glob("[!.]*")):
            raise ValueError("`datasets` would retype the golds in its text files, so name those files themselves")
        else:
            found = datasets.load_dataset(name, subset or None, split=split or None)
        if isinstance(found, dict):
            if "train" not in found and len(found) > 1:
                raise ValueError(f"it has no train split, but {list(found)}")
            found = found["train"] if "train" in found else next(iter(found.values()))
    except Exception as error:  # the Hub's client raises many kinds, some from its HTTP library
        raise InputError(
            f"{source!r} is not a file, and not a data set that loads ({first_line(error)}): "
            "check it, or give a local copy"
        ) from None
    return _numbered(chain.from_iterable(batch.to_pylist() for batch in found.with_format("arrow").iter(1024)), source)


_READERS: dict[str, Any] = {
    ".jsonl": _jsonl,
    ".ndjson": _jsonl,
    ".json": _json,
    ".csv": None,
    ".tsv": None,
    ".parquet": _parquet,
}
