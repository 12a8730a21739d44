"""Opening of data files, which may be compressed, and detection of their format by the file name."""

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
COMPRESSIONS = (".gz", ".bz2", ".xz", ".lzma")  # .zip is not listed, because fsspec would read only its first member.
MAX_JSON_BYTES = 2**27


def without_compression(path: Path) -> Path:
    """Return the path without its compression suffix, such as `a.csv` for `a.csv.gz`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


@lru_cache(maxsize=64)  # This function is called for every row.
def file_format(path: Path) -> str:
    """Return the suffix that gives the file's format, in lower case, such as `.csv` for `a.CSV.gz`."""
    return without_compression(path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and decompress it according to its suffix. Read errors become an `InputError`."""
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
    """Open a file as text, decompressing it if needed and detecting its encoding."""
    return open_text(path, open_bytes)


def is_too_large_for_json(path: Path) -> bool:
    """Return whether the decompressed file is too large to parse as one value, without holding it in memory."""
    with open_bytes(path) as file:
        file.seek(MAX_JSON_BYTES)
        return bool(file.read(1))
