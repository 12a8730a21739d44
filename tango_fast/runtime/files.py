"""File access: cache folders, reading text, and atomic writes.

After an atomic write, a file or folder is either complete or absent, even if the machine crashes at any moment.
"""

import hashlib
import json
import os
import pickle
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import TextIOWrapper
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

from filelock import FileLock

from tango_fast.errors import InputError, collect_log_messages, replay_log_messages
from tango_fast.runtime.progress import note_progress

T = TypeVar("T")

PARTIAL_SUFFIX = ".tango-partial"  # The name of a file or folder ends with this while it is being written.
_result_folders: list[Path] = []  # `once_per_node` stores its results in the last of these, if there is one.


def cache_folder() -> Path:
    """Return the user's persistent cache folder, which is ~/.cache/tango_fast by default."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tango_fast"


def fingerprint(*parts: str | bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of the concatenated parts."""
    joined = b"".join(part if isinstance(part, bytes) else part.encode(errors="backslashreplace") for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def node_folder() -> Path:
    """Return this user's private temporary folder on the node's local disk, creating it if necessary.

    The home folder is not used, because it is often on NFS, where ranks would race with each other.
    """
    folder = Path(tempfile.gettempdir(), f"tango_fast-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user: set TMPDIR to a folder of your own")
    return folder


@contextmanager
def share_results_within_node(attempt: str) -> Iterator[None]:
    """Let the ranks that one launcher has started on this node share `once_per_node` results inside the block."""
    folder = node_folder() / f"attempt-{attempt}-{socket.gethostname()}-{os.getppid()}"
    folder.mkdir(exist_ok=True)
    _result_folders.append(folder)
    try:
        yield
    finally:
        _result_folders.pop()
        shutil.rmtree(folder, ignore_errors=True)


def once_per_node(key: str, compute: Callable[[], T]) -> T:
    """Return `compute()`, calling it on only one of this node's ranks for each `key`.

    The first rank to arrive calls it, and the others receive its result and its log messages. Outside
    `share_results_within_node`, every caller computes its own result.
    """
    if not _result_folders:
        return compute()
    path = _result_folders[-1] / fingerprint(key)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with collect_log_messages() as messages:
                computed = compute()
            with atomic_file(path) as partial:
                partial.write_bytes(pickle.dumps((computed, messages)))
    result: T
    result, messages = pickle.loads(path.read_bytes())  # Only this user can write to the folder.
    replay_log_messages(messages)
    return result


@contextmanager
def open_text(
    path: Path, opener: Callable[[Path], AbstractContextManager[BinaryIO]] = lambda path: path.open("rb")
) -> Iterator[TextIO]:
    """Open data, a config or a template as UTF-8, UTF-16 or UTF-32 text, with any line endings."""
    try:
        with opener(path) as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            with TextIOWrapper(file, encoding) as text:
                yield text
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a readable file") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise InputError(f"{path} is not UTF-8 or UTF-16 text (at {near!r}): save it as UTF-8") from None


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or folder, and move that to `path` when the block succeeds.

    If `path` is a symbolic link, the link is replaced and its target is left alone.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with _temporary_path(path.with_name(f".{path.name}{PARTIAL_SUFFIX}")) as partial:
        yield partial
        move_into_place(partial, path)


@contextmanager
def atomic_folder(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yield an empty folder, whose files appear at `path` once all of them are written.

    With `replaces=False`, the files are moved one by one into an existing folder, and older files of the same names
    are kept as `-superseded`. The folder itself is never renamed, since it may be a mount point or someone's working
    directory. The JSON files are moved last, because readers take them as the sign that the folder is complete.
    """
    in_place = not replaces and path.is_dir() and not path.is_symlink()
    with _temporary_path(path / PARTIAL_SUFFIX) if in_place else atomic_file(path) as partial:
        partial.mkdir()
        yield partial
        if in_place:
            for file in sorted(partial.iterdir(), key=lambda file: file.suffix == ".json"):
                if os.path.lexists(path / file.name):
                    mark_superseded(path / file.name)
                move_into_place(file, path / file.name)


@contextmanager
def _temporary_path(path: Path) -> Iterator[Path]:
    """Yield `path`, and remove whatever is there both before and after the block."""
    _remove(path)
    try:
        yield path
    finally:
        _remove(path)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically. A value that JSON cannot represent is written as its `str`."""
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def json_lines(rows: Iterable[object]) -> str:
    """Return the rows as JSON Lines text."""
    return "".join(json.dumps(row) + "\n" for row in rows)


def move_into_place(partial: Path, path: Path) -> None:
    """Flush the file or folder `partial` to disk, and rename it to `path`.

    If `path` is already a folder, its files that `partial` does not replace are kept, except for old model weights.
    """
    for entry in (*partial.glob("*"), partial):
        _fsync(entry)
    if path.is_symlink():
        path.unlink()
    old = mark_superseded(path) if path.is_dir() else None  # A rename cannot replace a folder that is not empty.
    partial.replace(path)
    _fsync(path.parent)
    if old:
        for entry in old.iterdir():
            if not (os.path.lexists(path / entry.name) or entry.match("model*.safetensors*")):
                entry.rename(path / entry.name)
        shutil.rmtree(old)


def mark_superseded(path: Path) -> Path:
    """Rename an existing file or folder to an unused `-superseded` name, and return its new path."""
    return path.rename(unused_path(path))


def unused_path(path: Path) -> Path:
    """Return the first of `path`, `path-superseded`, `path-superseded-2` and so on that does not exist."""
    names = chain([path.name, f"{path.name}-superseded"], (f"{path.name}-superseded-{n}" for n in count(2)))
    return next(candidate for candidate in map(path.with_name, names) if not os.path.lexists(candidate))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        note_progress()
    finally:
        os.close(descriptor)
