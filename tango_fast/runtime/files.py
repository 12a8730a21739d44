"""Reading text, and writing so that a file or folder is whole or absent whenever the machine stops."""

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

from tango_fast.errors import InputError, collect_log_messages, log_messages
from tango_fast.runtime.progress import note_progress

T = TypeVar("T")

PARTIAL = ".tango-partial"
_node_results: list[Path] = []


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tango_fast"


def fingerprint(*parts: str | bytes) -> str:
    joined = b"".join(part if isinstance(part, bytes) else part.encode(errors="backslashreplace") for part in parts)
    return hashlib.sha256(joined).hexdigest()[:16]


def node_folder() -> Path:
    """This user's, on the machine's own disk. A home folder is often on NFS, where ranks would race."""
    folder = Path(tempfile.gettempdir(), f"tango_fast-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise InputError(f"{folder} belongs to another user: set TMPDIR to a folder of your own")
    return folder


@contextmanager
def sharing_within_node(attempt: str) -> Iterator[None]:
    """Let the ranks that one launcher has started on this node share the results of `once_per_node`."""
    folder = node_folder() / f"attempt-{attempt}-{socket.gethostname()}-{os.getppid()}"
    folder.mkdir(exist_ok=True)
    _node_results.append(folder)
    try:
        yield
    finally:
        _node_results.pop()
        shutil.rmtree(folder, ignore_errors=True)


def once_per_node(key: str, compute: Callable[[], T]) -> T:
    """Return `compute()`. Of a node's ranks only the first calls it, and the others get its result and log lines."""
    if not _node_results:
        return compute()
    path = _node_results[-1] / fingerprint(key)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            with collect_log_messages() as notes:
                computed = compute()
            with atomic_file(path) as partial:
                partial.write_bytes(pickle.dumps((computed, notes)))
    result: T
    result, notes = pickle.loads(path.read_bytes())  # Only this user can write to the folder.
    log_messages(notes)
    return result


@contextmanager
def open_text(
    path: Path, opener: Callable[[Path], AbstractContextManager[BinaryIO]] = lambda path: path.open("rb")
) -> Iterator[TextIO]:
    """Open data, a config or a template as UTF-8, UTF-16 or UTF-32 text, with any line ends."""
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
    """Yields a place to write a file or a folder, which then takes the path's place. A link there is not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(path.with_name(f".{path.name}{PARTIAL}")) as partial:
        yield partial
        publish(partial, path)


@contextmanager
def atomic_folder(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yield an empty folder, whose files appear at `path` once all of them are written.

    With `replaces=False`, an existing folder is filled and loses nothing. It is never renamed, since it may be a mount
    point or someone's working directory. The JSON files arrive last, because readers take them to mean completeness.
    """
    fills = not replaces and path.is_dir() and not path.is_symlink()
    with _scratch(path / PARTIAL) if fills else atomic_file(path) as partial:
        partial.mkdir()
        yield partial
        for file in sorted(partial.iterdir(), key=lambda file: file.suffix == ".json") if fills else ():
            if os.path.lexists(path / file.name):
                set_aside(path / file.name)
            publish(file, path / file.name)


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    _remove(path)
    try:
        yield path
    finally:
        _remove(path)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def publish(partial: Path, path: Path) -> None:
    """Move `partial` to `path`. A folder that is there keeps its other files, apart from older weights."""
    for each in (*partial.glob("*"), partial):
        _flush(each)
    if path.is_symlink():
        path.unlink()
    old = set_aside(path) if path.is_dir() else None  # no rename replaces a folder that holds anything
    partial.replace(path)
    _flush(path.parent)
    if old:
        for each in old.iterdir():
            if not (os.path.lexists(path / each.name) or each.match("model*.safetensors*")):
                each.rename(path / each.name)
        shutil.rmtree(old)


def set_aside(path: Path) -> Path:
    return path.rename(unused_path(path))


def unused_path(path: Path) -> Path:
    """The path itself, or the first of its `-superseded` names that is free."""
    names = chain([path.name, f"{path.name}-superseded"], (f"{path.name}-superseded-{n}" for n in count(2)))
    return next(each for each in map(path.with_name, names) if not os.path.lexists(each))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        note_progress()
    finally:
        os.close(descriptor)
