"""Reading of the rows of a file, a folder or a Hub data set.

Numbers in CSV and JSON files stay text, exactly as they are written, so that an answer such as `025` is not changed.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import ArrowException, DataType, Field, RecordBatch, parquet

from tango_fast.data import files
from tango_fast.data.rows import MAX_DEPTH, BadRows, Cells, JsonNumber, RowError, RowInFile, Rows, read_lines, to_row
from tango_fast.data.splits import is_one_file, list_shards
from tango_fast.data.tables import read_table
from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import cache_folder

_WHITESPACE = re.compile(r"[\s\ufeff]*")  # Concatenated files keep their byte-order marks.
_NARROW_FLOATS = {"float": np.float32, "halffloat": np.float16}  # The keys are Arrow's type names.


def read_rows(source: str, is_header: Callable[[list[str]], bool], bad_rows: BadRows) -> Rows:
    """Yield the numbered rows of a file, or of the one split that the source names or has.

    `is_header` says whether a list of column names can be the header of a CSV file. Rows that cannot be parsed are
    added to `bad_rows` instead of being yielded.
    """
    if is_one_file(source):
        yield from _read_file(Path(source).expanduser(), is_header, bad_rows)
        return
    for shard in list_shards(source):
        if isinstance(shard, Path):
            for number, row in _read_file(shard, is_header, bad_rows):
                location = RowInFile(number)
                location.file = shard
                yield location, row
        else:
            yield from _number_rows(_arrow_rows(shard.with_format("arrow").iter(1024)), source, bad_rows)


def _read_file(path: Path, is_header: Callable[[list[str]], bool], bad_rows: BadRows) -> Rows:
    """Return the numbered rows of one file, in the format that its suffix names."""
    suffix = files.file_format(path)
    if not path.is_file():
        raise InputError(f"{str(path)!r} is not a file: check the path")
    if suffix not in files.FORMATS:
        raise InputError(
            f"{path} is not in a supported format: save it as {', '.join(files.FORMATS)}, plain or compressed as "
            f"{', '.join(files.COMPRESSIONS)}"
        )
    if suffix in files.TABLE_FORMATS:
        return read_table(path, is_header, bad_rows)
    if suffix == ".parquet":
        return _read_parquet(path, bad_rows)
    return (_read_json if suffix == ".json" else _read_jsonl)(path, bad_rows)


def save_rows(rows: Iterable[Mapping[str, object]]) -> Path:
    """Write rows or a `datasets.Dataset` to a JSONL file in the cache, named by its hash, and return the path."""
    folder = cache_folder() / "rows"
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        for line in encode_rows(rows):
            digest.update(line)
            file.write(line)
        file.flush()
        path = folder / f"{digest.hexdigest()[:16]}.jsonl"
        with suppress(FileExistsError):
            os.link(file.name, path)
    return path


def encode_rows(rows: Iterable[Mapping[str, object]]) -> Iterator[bytes]:
    """Yield a line of JSON for each of the rows that were given in Python."""
    types = _narrow_float_types(getattr(getattr(rows, "features", None), "arrow_schema", ()))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise InputError(f"data's row {number} is a {type(row).__name__}: give dicts, or one split of a data set")
        yield json.dumps(_shorten_row(row, types), default=_to_jsonable).encode() + b"\n"


def _unique_fields(pairs: list[tuple[str, object]]) -> Cells:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("an object names a field twice")
    return fields


_DECODER = json.JSONDecoder(
    parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=lambda _: None, object_pairs_hook=_unique_fields
)


def _decode_values(text: str, path: Path, line: int) -> Iterator[Any]:
    """Yield the consecutive JSON values in a text. `line` is the number of its first line, for error messages."""
    offset = 0
    try:
        while True:
            gap = _WHITESPACE.match(text, offset)
            offset = gap.end() if gap else len(text)
            if offset == len(text):
                return
            value, offset = _DECODER.raw_decode(text, offset)
            yield value
    except RecursionError:
        raise RowError(f"{path}, row {line} is nested more than {MAX_DEPTH} deep: flatten it") from None
    except ValueError as error:
        line += text.count("\n", 0, min(getattr(error, "pos", offset), len(text.rstrip()) - 1))
        raise RowError(f"{path}, row {line}: {getattr(error, 'msg', error)}; fix the JSON there") from None


def _read_jsonl(path: Path, bad_rows: BadRows) -> Rows:
    """Yield the numbered rows of a JSON Lines file, or of a plain JSON file that has that suffix."""
    with files.open_lines(path) as file:
        if re.match(r"\s*(\[|\{\s*\n)", file.read(1000)):  # The file holds an array or indented objects.
            yield from _read_json(path, bad_rows)
            return
        file.seek(0)
        for number, line in enumerate(read_lines(file, path), 1):
            with bad_rows.catch(number):
                values = list(_decode_values(line, path, number)) or [{}]
                yield from [(number, to_row(value, f"{path}, row {number}")) for value in values]


def _read_json(path: Path, bad_rows: BadRows) -> Rows:
    """Yield the rows of a JSON array, a series of objects, a pandas frame, or an object with one list of rows."""
    if files.is_too_large_for_json(path):
        raise InputError(
            f"{path} holds over {files.MAX_JSON_BYTES >> 20} MiB of JSON, which is too much to read as one value: "
            "save it as .parquet, or as .jsonl with one object a line"
        )
    with files.open_lines(path) as file:
        values = list(_decode_values(file.read(), path, 1))
    if len(values) == 1 and isinstance(values[0], dict):
        values = _pandas_rows(values[0]) or values
    if len(values) == 1 and isinstance(values[0], dict):  # It may be a wrapper, as in {"data": [...], "version": 1}.
        lists = {name: value for name, value in values[0].items() if _is_list_of_rows(value)}
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists, {list(lists)}: save the one to read in a file of its own")
        values = list(lists.values()) or values
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    yield from _number_rows(rows, str(path), bad_rows)


def _is_list_of_rows(value: object) -> bool:
    """Return whether the value is a list of objects, other than a list of chat messages."""
    first = value[0] if value and isinstance(value, list) else None
    return isinstance(first, dict) and not {"role", "from"} & first.keys()


def _pandas_rows(frame: Cells) -> list[Cells]:
    """Return the rows of a frame that `to_json` saved with the orient split, index or columns, or else no rows."""
    parts = list(frame.values())
    columns = frame.get("columns")
    data = frame.get("data")
    if isinstance(columns, list) and isinstance(data, list):
        return [dict(zip(map(str, columns), cells, strict=False)) for cells in data if isinstance(cells, list)]
    if len(parts) > 1 and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        if all(map(str.isdecimal, frame)):
            return parts
        return [{name: column[label] for name, column in frame.items()} for label in parts[0]]
    return []


def _number_rows(rows: Iterable[object], source: str, bad_rows: BadRows) -> Rows:
    """Validate parsed values as rows, and yield them with their numbers, counted from 1."""
    for number, row in enumerate(rows, 1):
        with bad_rows.catch(number):
            yield number, to_row(row, f"{source}, row {number}")


def _read_parquet(path: Path, bad_rows: BadRows) -> Rows:
    try:
        with files.open_bytes(path) as file:
            # The batches are small, because a nested column cannot exceed 2 GiB in one batch.
            batches = parquet.ParquetFile(file).iter_batches(64)
            yield from _number_rows(_arrow_rows(batches), str(path), bad_rows)
    except (ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is not readable Parquet ({first_line(error)}): download or save it again") from None


def _arrow_rows(batches: Iterable[RecordBatch]) -> Iterator[Cells]:
    for batch in batches:
        types = _narrow_float_types(batch.schema)
        yield from (_shorten_row(row, types) for row in batch.to_pylist())


def _narrow_float_types(fields: Iterable[Field]) -> dict[str, DataType]:
    """Return the Arrow types, by name, of the fields that may hold an fp32 or fp16 value at any depth."""
    return {field.name: field.type for field in fields if "float" in str(field.type)}


def _shorten_row(row: Mapping[str, object], types: Mapping[str, DataType]) -> Cells:
    """Return the row with `_shorten_floats` applied to the columns in `types`."""
    return {name: _shorten_floats(cell, types[name]) if name in types else cell for name, cell in row.items()}


def _shorten_floats(value: object, dtype: DataType) -> object:
    """Replace each fp32 or fp16 number in a value by the Python float with the same shortest decimal form.

    Plain widening would change a reference answer: an fp32 0.1 would become 0.10000000149.
    """
    # A data set in the numpy format gives numpy values, which may have been widened already.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict) and dtype.num_fields:
        return _shorten_row(value, _narrow_float_types(map(dtype.field, range(dtype.num_fields))))
    if isinstance(value, list) and hasattr(dtype, "value_type"):
        return [_shorten_floats(item, dtype.value_type) for item in value]
    if isinstance(value, float) and str(dtype) in _NARROW_FLOATS:
        return float(str(_NARROW_FLOATS[str(dtype)](value)))
    return value


def _to_jsonable(value: object) -> object:
    """Convert a numpy or torch value for `json.dumps`, with fp32 and fp16 in their shortest decimal form.

    Any other value is converted to its text.
    """
    if str(getattr(value, "dtype", "")).removeprefix("torch.") in ("float32", "float16"):
        return np.asarray(value).astype(str).astype(float).tolist()
    return value.tolist() if hasattr(value, "tolist") else str(value)
