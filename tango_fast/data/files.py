"""Opens a data file, which may be compressed, and tells its format by its name."""

import lzma
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, TextIO

import fsspec  # type: ignore[import-untyped]

from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import open_text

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


def open_lines(path: Path) -> AbstractContextManager[TextIO]:
    return open_text(path, open_bytes)


def is_too_large_for_json(path: Path) -> bool:
    """Return whether the file, once expanded, is too large to parse as one value. It is not held in memory."""
    with open_bytes(path) as file:
        file.seek(MAX_JSON_BYTES)
        return bool(file.read(1))
