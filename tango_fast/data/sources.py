"""The rows of a file, a folder or a Hub set. In text files numbers stay text, as spelt."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import ArrowException, DataType, Field, RecordBatch, parquet

from tango_fast.data.files import (
    COMPRESSIONS,
    FORMATS,
    MAX_JSON_BYTES,
    TABLE_FORMATS,
    format_of,
    is_too_large_for_json,
    open_bytes,
    open_lines,
)
from tango_fast.data.rows import MAX_DEPTH, BadRows, Cells, Number, Row, RowError, RowInFile, Rows, fold, read_lines
from tango_fast.data.splits import is_one_file, parts_of
from tango_fast.data.tables import table_rows
from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import cache_folder

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_NARROW = {"float": np.float32, "halffloat": np.float16}  # by Arrow's names


def read_rows(source: str, is_header: Callable[[list[str]], bool], bad: BadRows) -> Rows:
    """Yield the rows of a file, or of the one split that the source names or has."""
    if is_one_file(source):
        yield from _file_rows(Path(source).expanduser(), is_header, bad)
        return
    for part in parts_of(source):
        if isinstance(part, Path):
            for number, row in _file_rows(part, is_header, bad):
                place = RowInFile(number)
                place.file = part
                yield place, row
        else:
            yield from _numbered(_arrow_rows(part.with_format("arrow").iter(1024)), source, bad)


def _file_rows(path: Path, is_header: Callable[[list[str]], bool], bad: BadRows) -> Rows:
    suffix = format_of(path)
    if not path.is_file():
        raise InputError(f"{str(path)!r} is not a file: check the path")
    if suffix not in FORMATS:
        raise InputError(
            f"{path} is not of a kind that is read: save it as {', '.join(FORMATS)}, plain or compressed as "
            f"{', '.join(COMPRESSIONS)}"
        )
    if suffix in TABLE_FORMATS:
        return table_rows(path, is_header, bad)
    if suffix == ".parquet":
        return _parquet(path, bad)
    return (_json if suffix == ".json" else _jsonl)(path, bad)


def save_rows(rows: Iterable[Mapping[str, object]]) -> Path:
    """Rows in memory, or a `datasets.Dataset`, as a file in the cache that is named by its contents."""
    folder = cache_folder() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    types = narrow_fields(getattr(getattr(rows, "features", None), "arrow_schema", ()))
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InputError(
                    f"data's row {number} is a {type(row).__name__}: give dicts, or one split of a data set"
                )
            line = json.dumps(with_short_floats(row, types), default=short_json).encode() + b"\n"
            digest.update(line)
            file.write(line)
        file.flush()
        path = folder / f"{digest.hexdigest()[:16]}.jsonl"
        with suppress(FileExistsError):
            os.link(file.name, path)
    return path


def _row(value: object, where: str) -> Row:
    if value and isinstance(value, list) and all(isinstance(turn, dict) for turn in value):  # a dialogue, with its gold
        value = {name: cell for turn in value for name, cell in turn.items()} | {"messages": value}
    if not isinstance(value, dict):
        raise RowError(f"{where} is not an object: each row needs named fields")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inside if isinstance(each, dict | list)]
        if not level:
            break
    else:
        raise RowError(f"{where} is nested more than {MAX_DEPTH} deep: flatten it")
    row = {fold(name): cell for name, cell in value.items()}
    if len(row) < len(value):
        raise RowError(f"{where} has columns that differ only in case or spacing, {list(value)}: rename one")
    return row or None


def _object(pairs: list[tuple[str, object]]) -> Cells:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object names a field twice")
    return fields


_JSON = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object)


def _values(text: str, path: Path, line: int) -> Iterator[Any]:
    """The JSON values that stand one after another in a text that starts on this line."""
    place = 0
    try:
        while True:
            gap = _SPACE.match(text, place)
            place = gap.end() if gap else len(text)
            if place == len(text):
                return
            value, place = _JSON.raw_decode(text, place)
            yield value
    except RecursionError:
        raise RowError(f"{path}, row {line} is nested more than {MAX_DEPTH} deep: flatten it") from None
    except ValueError as error:
        line += text.count("\n", 0, min(getattr(error, "pos", place), len(text.rstrip()) - 1))
        raise RowError(f"{path}, row {line}: {getattr(error, 'msg', error)}; mend the JSON there") from None


def _jsonl(path: Path, bad: BadRows) -> Rows:
    with open_lines(path) as file:
        if re.match(r"\s*(\[|\{\s*\n)", file.read(1000)):  # an array or indented objects, under the wrong name
            yield from _json(path, bad)
            return
        file.seek(0)
        for number, line in enumerate(read_lines(file, path), 1):
            with bad.catching(number):
                values = list(_values(line, path, number)) or [{}]
                yield from [(number, _row(value, f"{path}, row {number}")) for value in values]


def _json(path: Path, bad: BadRows) -> Rows:
    if is_too_large_for_json(path):
        raise InputError(
            f"{path} holds over {MAX_JSON_BYTES >> 20} MiB of JSON, which is too much to read as one value: save "
            "it as .parquet, or as .jsonl with one object a line"
        )
    with open_lines(path) as file:
        values = list(_values(file.read(), path, 1))
    if len(values) == 1 and isinstance(values[0], dict):
        values = _from_pandas(values[0]) or values
    if len(values) == 1 and isinstance(values[0], dict):  # perhaps {"data": [rows], "version": 1}
        lists = {name: v for name, v in values[0].items() if v and isinstance(v, list) and isinstance(v[0], dict)}
        lists = {name: rows for name, rows in lists.items() if not {"role", "from"} & rows[0].keys()}
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists, {list(lists)}: save the one that you mean by itself")
        values = list(lists.values()) or values
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    yield from _numbered(rows, str(path), bad)


def _from_pandas(whole: Cells) -> list[Cells]:
    """The rows of a frame that `to_json` saved by columns, by index or split; none if it is something else."""
    parts = list(whole.values())
    columns = whole.get("columns")
    data = whole.get("data")
    if isinstance(columns, list) and isinstance(data, list):
        return [dict(zip(map(str, columns), cells, strict=False)) for cells in data if isinstance(cells, list)]
    if len(parts) > 1 and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        if all(map(str.isdecimal, whole)):
            return parts
        return [{name: column[label] for name, column in whole.items()} for label in parts[0]]
    return []


def _numbered(rows: Iterable[object], name: str, bad: BadRows) -> Rows:
    for number, row in enumerate(rows, 1):
        with bad.catching(number):
            yield number, _row(row, f"{name}, row {number}")


def _parquet(path: Path, bad: BadRows) -> Rows:
    try:
        with open_bytes(path) as file:
            batches = parquet.ParquetFile(file).iter_batches(64)  # a batch's nested column cannot pass 2 GiB
            yield from _numbered(_arrow_rows(batches), str(path), bad)
    except (ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}): download or save it again") from None


def _arrow_rows(batches: Iterable[RecordBatch]) -> Iterator[Cells]:
    for batch in batches:
        types = narrow_fields(batch.schema)
        yield from (with_short_floats(row, types) for row in batch.to_pylist())


def narrow_fields(fields: Iterable[Field]) -> dict[str, DataType]:
    """The types of those that may hold a narrow float, whose text must be kept: an fp32 0.1 widens to 0.10000000149."""
    return {field.name: field.type for field in fields if "float" in str(field.type)}


def with_short_floats(row: Mapping[str, object], types: Mapping[str, DataType]) -> Cells:
    return {name: _short(cell, types[name]) if name in types else cell for name, cell in row.items()}


def _short(value: object, kind: DataType) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value  # a data set's numpy format may have widened it
    if isinstance(value, dict) and kind.num_fields:
        return with_short_floats(value, narrow_fields(map(kind.field, range(kind.num_fields))))
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_short(each, kind.value_type) for each in value]
    if isinstance(value, float) and str(kind) in _NARROW:
        return float(str(_NARROW[str(kind)](value)))
    return value


def short_json(value: object) -> object:
    """For `json.dumps`: what stands for a value of numpy's or torch's."""
    if str(getattr(value, "dtype", "")).removeprefix("torch.") in ("float32", "float16"):
        return np.asarray(value).astype(str).astype(float).tolist()
    return value.tolist() if hasattr(value, "tolist") else str(value)
