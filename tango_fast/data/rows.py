"""What all the readers share."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from tango_fast.errors import InputError

MAX_ROW_CHARACTERS = 2**24

Row = dict[str, Any] | None  # by folded column name; None if it is blank
Rows = Iterator[tuple[int, Row]]  # with its number: in a text file, its line


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_lines(file: Any, path: Path) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, row {number} is over {MAX_ROW_CHARACTERS:,} characters long: shorten it")
        yield line
