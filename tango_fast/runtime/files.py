"""Reading text, and writing so that a file or folder is whole or absent whenever the machine stops."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO

import psutil
from filelock import FileLock

from tango_fast.errors import InputError
from tango_fast.runtime.processes import under_torchrun

_PARTIAL = ".tango-partial"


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


def once_a_node(key: str, fetch: Callable[[], str]) -> str:
    """Of one torchrun agent's ranks, the first asks the Hub, and the others take its answer."""
    if not under_torchrun():
        return fetch()
    launch = os.getppid(), psutil.Process(os.getppid()).create_time()
    answer = node_folder() / fingerprint(repr((launch, key)))
    with FileLock(f"{answer}.lock"):
        if not answer.exists():
            write_text(answer, fetch())
        return answer.read_text(encoding="utf-8")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """For data, configs and templates: UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with path.open("rb") as raw, path.open(encoding=json.detect_encoding(raw.read(4))) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give the path of a readable file") from None
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 30) : error.end]
        raise InputError(f"{path} is not UTF-8 or UTF-16 text (at {near!r}): save it as UTF-8") from None


@contextmanager
def atomic(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which then takes the path's place. A link there is not followed."""
    partial = path.with_name(f".{path.name}{_PARTIAL}")
    _remove(partial)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        publish(partial, path, replaces)
    finally:
        _remove(partial)


@contextmanager
def atomic_folder(path: Path, replaces: bool = True) -> Iterator[Path]:
    with atomic(path, replaces) as partial:
        partial.mkdir()
        yield partial


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is absent."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def publish(partial: Path, path: Path, replaces: bool = True) -> None:
    """Of a folder that is there, only what the new one `replaces` is lost."""
    for each in (*partial.glob("*"), partial):
        _flush(each)
    if path.is_symlink():
        path.unlink()
    old = set_aside(path) if path.is_dir() else None  # no rename replaces a folder that holds anything
    partial.replace(path)
    _flush(path.parent)
    if old:
        for each in old.iterdir():
            if not (replaces and (os.path.lexists(path / each.name) or each.match("model*.safetensors*"))):
                each.rename(unused(path / each.name))
        shutil.rmtree(old)


def set_aside(path: Path) -> Path:
    return path.rename(unused(path))


def unused(path: Path) -> Path:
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
    finally:
        os.close(descriptor)
