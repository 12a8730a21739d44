"""Opens a data file, which may be compressed, and tells its format by its name."""

import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, TextIO

import fsspec  # type: ignore[import-untyped]

from tango_fast.errors import InputError, first_line

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
TABLE_FORMATS = (".csv", ".tsv")
FORMATS = (*JSON_FORMATS, *TABLE_FORMATS, ".parquet")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma")  # Of a .zip, fsspec would read only the first member.
MAX_JSON_BYTES = 2**27


def uncompressed(path: Path) -> Path:
    """Return the path without its compression suffix, as `a.csv` for `a.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


@lru_cache(maxsize=64)  # It is asked for every row.
def format_of(path: Path) -> str:
    return uncompressed(path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    try:
        # `fsspec.open` would take a "::" in the name for a chain of URLs.
        with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), compression="infer") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path} is damaged or cannot be read ({first_line(error)}): check that its suffix is right, and download "
            "or save it again"
        ) from None


@contextmanager
def open_lines(path: Path) -> Iterator[TextIO]:
    """Open the file as UTF-8, UTF-16 or UTF-32 text, with any line ends."""
    try:
        with open_bytes(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            yield TextIOWrapper(file, encoding)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise InputError(f"{path} is not UTF-8 or UTF-16 text (at {near!r}): save it as UTF-8") from None


def is_too_large_for_json(path: Path) -> bool:
    """Return whether the file, once expanded, is too large to parse as one value. It is not held in memory."""
    with open_bytes(path) as file:
        file.seek(MAX_JSON_BYTES)
        return bool(file.read(1))
