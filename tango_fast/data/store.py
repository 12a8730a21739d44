"""Problems as one block of bytes. A large one is a mapped file on the node's own disk, which its ranks share."""

import filecmp
import hashlib
import json
import mmap
import os
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from tango_fast.errors import InputError
from tango_fast.records import Problem
from tango_fast.runtime.files import node_folder
from tango_fast.runtime.progress import note_progress

_SMALL = 2**22  # bytes that are not worth a file


def question_and_gold(problem: Problem) -> tuple[str, str, str]:
    return problem.question, problem.answer, problem.row


@dataclass(frozen=True)
class Source:
    """What a run records of one source of its data."""

    name: str
    problems: int
    fingerprint: str  # of the questions and answers
    row_fingerprint: str  # of the whole rows, if a function of the user's reads them

    def has_rows_of(self, other: "Source") -> bool:
        """Return whether both have the same rows, as far as both were read."""
        read = {self.row_fingerprint, other.row_fingerprint} - {""}
        return self.fingerprint == other.fingerprint and len(read) < 2


@dataclass(frozen=True, eq=False)
class Problems:
    fingerprint: str  # of all that were stored, in order
    block: bytes | Path  # each as a JSON array of its fields
    bounds: np.ndarray = field(repr=False)  # [problems, 2]
    sources: tuple[Source, ...] = ()

    @staticmethod
    def store(
        problems: Iterable[Problem], learned_from: Callable[[Problem], tuple[str, str, str]] = question_and_gold
    ) -> "Problems":
        """The fingerprint is of what is `learned_from` each."""
        digest = hashlib.sha256()
        ends = array("q", [0])
        sources = []
        folder = node_folder() / "data"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                for name, own in groupby(problems, lambda problem: problem.source):
                    first = len(ends)
                    texts = hashlib.sha256()
                    rows = hashlib.sha256()
                    has_rows = False
                    for problem in own:
                        question, answer, row = map(str.encode, learned_from(problem))
                        digest.update(b"\xff".join((question, answer, row)))  # No UTF-8 text holds this byte.
                        texts.update(b"\xff".join((question, answer, b"")))
                        rows.update(row)
                        has_rows |= bool(row)
                        stored = json.dumps([*vars(problem).values()], ensure_ascii=False).encode()
                        ends.append(ends[-1] + file.write(stored))
                    of_rows = rows.hexdigest()[:16] if has_rows else ""
                    sources.append(Source(name, len(ends) - first, texts.hexdigest()[:16], of_rows))
                file.flush()
                block = Path(file.name).read_bytes() if ends[-1] < _SMALL else _share(Path(file.name))
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; set TMPDIR to a folder with room") from None
        return Problems(digest.hexdigest()[:16], block, np.stack([ends[:-1], ends[1:]], axis=1), tuple(sources))

    def select(self, rows: Iterable[int]) -> "Problems":
        return replace(self, bounds=self.bounds[list(rows)])

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, row: int) -> Problem:
        note_progress()  # Checking every row of a large data set takes minutes.
        return Problem(*json.loads(self._bytes[slice(*self.bounds[row])]))

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[object, ...]:
        return Problems, (self.fingerprint, self.block, self.bounds, self.sources)

    @cached_property
    def _bytes(self) -> bytes | mmap.mmap:
        if isinstance(self.block, bytes):
            return self.block
        with self.block.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _share(written: Path) -> Path:
    """Name the file by its contents, so that every run on the same data maps one copy."""
    with written.open("rb") as file:
        path = written.with_name(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    if path.exists() and not filecmp.cmp(written, path, shallow=False):
        path.unlink(missing_ok=True)
    with suppress(FileExistsError):
        os.link(written, path)
    return path
