"""Opens text as editors and spreadsheets save it."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from tango_fast.errors import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, with any line ends. Other encodings cannot be told apart, so they are refused."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        unmarked = "utf-16-be" if head[:1] == b"\0" else "utf-16-le" if head[1:2] == b"\0" else "utf-8-sig"
        encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), unmarked)
        with path.open(encoding=encoding) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a readable file") from None
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            row = next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        raise InputError(f"{path}, row {row}: it is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
