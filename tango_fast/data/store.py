"""Compact storage for problems, which the ranks of a node share."""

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

_MIN_MAPPED_BYTES = 2**22  # A smaller block is not worth a file, and stays in memory.


def _question_answer_row(problem: Problem) -> tuple[str, str, str]:
    return problem.question, problem.answer, problem.row


@dataclass(frozen=True)
class SourceRecord:
    """The size and the fingerprints of one data source, as a run records them."""

    name: str
    problems: int
    fingerprint: str  # This covers the questions and answers.
    row_fingerprint: str  # This covers the complete rows. It is empty unless a user's function reads them.

    def has_rows_of(self, other: "SourceRecord") -> bool:
        """Return whether both sources have the same data. Complete rows are compared only if both recorded them."""
        row_fingerprints = {self.row_fingerprint, other.row_fingerprint} - {""}
        return self.fingerprint == other.fingerprint and len(row_fingerprints) < 2


@dataclass(frozen=True, eq=False)
class Problems:
    """A read-only sequence of problems, stored as one block of bytes.

    A large block is a memory-mapped file on the node's local disk, so the node's ranks share one copy of it.
    """

    fingerprint: str  # This covers all stored problems in order, and `select` does not change it.
    block: bytes | Path  # Each problem is stored as a JSON array of its fields.
    bounds: np.ndarray = field(repr=False)  # The shape is [problems, 2], for the start and end offsets in the block.
    sources: tuple[SourceRecord, ...] = ()

    @staticmethod
    def store(
        problems: Iterable[Problem], hashed_fields: Callable[[Problem], tuple[str, str, str]] = _question_answer_row
    ) -> "Problems":
        """Store the problems, and compute fingerprints for all of them together and for each source.

        `hashed_fields` returns the question, the answer and the row that the fingerprints cover. Those should be the
        parts of a problem that the command learns from.
        """
        digest = hashlib.sha256()
        ends = array("q", [0])
        sources = []
        folder = node_folder() / "data"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                for name, source_problems in groupby(problems, lambda problem: problem.source):
                    first = len(ends)
                    text_digest = hashlib.sha256()
                    row_digest = hashlib.sha256()
                    has_rows = False
                    for problem in source_problems:
                        question, answer, row = map(str.encode, hashed_fields(problem))
                        digest.update(b"\xff".join((question, answer, row)))  # No UTF-8 text holds this byte.
                        text_digest.update(b"\xff".join((question, answer, b"")))
                        row_digest.update(row)
                        has_rows |= bool(row)
                        encoded = json.dumps([*vars(problem).values()], ensure_ascii=False).encode()
                        ends.append(ends[-1] + file.write(encoded))
                    row_fingerprint = row_digest.hexdigest()[:16] if has_rows else ""
                    sources.append(SourceRecord(name, len(ends) - first, text_digest.hexdigest()[:16], row_fingerprint))
                file.flush()
                block = Path(file.name).read_bytes() if ends[-1] < _MIN_MAPPED_BYTES else _link_by_hash(Path(file.name))
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}; set TMPDIR to a folder with room") from None
        return Problems(digest.hexdigest()[:16], block, np.stack([ends[:-1], ends[1:]], axis=1), tuple(sources))

    def select(self, rows: Iterable[int]) -> "Problems":
        """Return a view of the problems at these indices, which shares the block."""
        return replace(self, bounds=self.bounds[list(rows)])

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, row: int) -> Problem:
        note_progress()  # Checking every row of a large data set takes minutes.
        return Problem(*json.loads(self._bytes[slice(*self.bounds[row])]))

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the fields without the cached memory map, which each process opens for itself."""
        return Problems, (self.fingerprint, self.block, self.bounds, self.sources)

    @cached_property
    def _bytes(self) -> bytes | mmap.mmap:
        if isinstance(self.block, bytes):
            return self.block
        with self.block.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _link_by_hash(written: Path) -> Path:
    """Hard-link the file under the hash of its contents and return that path, so that runs share one copy."""
    with written.open("rb") as file:
        path = written.with_name(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    if path.exists() and not filecmp.cmp(written, path, shallow=False):
        path.unlink(missing_ok=True)
    with suppress(FileExistsError):
        os.link(written, path)
    return path
