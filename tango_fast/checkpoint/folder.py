"""A run's folder: the names of its files, the checks before writing to it, its lock, and its JSONL logs."""

import errno
import fcntl
import itertools
import json
import math
import os
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.schema import Config
from tango_fast.errors import Fault, InputError, RunError, TransientError, warn, wrap_os_error
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import PARTIAL_SUFFIX, json_lines
from tango_fast.runtime.progress import note_progress, run_file_io

Row = dict[str, Any]  # This is one line of a JSONL log. docs/runs.md lists the keys.
RECORD = "run.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TRACE = "trace.json"
WARNINGS = "warnings.jsonl"
BEST = "best"
LAST_FAULT = "last-fault.txt"  # This file says why the run ended early, until the run is resumed.
PROFILE = "profile"
_FAULT_WRITE_SECONDS = 3.0
_VISIBLE_SECONDS = 90  # NFS may cache the absence of a file or folder for up to 60 seconds.


def template_copy_path(folder: Path, role: str) -> Path:
    """Return the path at which a run keeps its own copy of a role's prompt template."""
    return folder / f"{role}-template.txt"


def rendered_prompt_path(folder: Path, role: str) -> Path:
    """Return the path at which a run keeps one of a role's prompts, as the model received it."""
    return folder / f"{role}-rendered-prompt.txt"


def check_folder(folder: Path, key: str, *outputs: str) -> None:
    """Refuse a folder that is not writable, or that already holds one of the `outputs`.

    `key` is the setting or flag that named the folder, for the error message.
    """
    existing = _nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{key} = {str(folder)!r}: {existing} is not a writable folder; choose another")
    for name in outputs:
        if (folder / name).exists():
            raise InputError(f"{key} = {str(folder)!r} already holds {name}: choose another folder, or remove it")


def _nearest_existing(folder: Path) -> Path:
    """Return the folder if it exists, and otherwise its nearest ancestor that does."""
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))


def check_out_is_empty(out: Path | None) -> None:
    """Refuse an `--out` folder that is not writable or not empty. None stands for a new folder under runs/.

    The partial output of a killed command is ignored, and so is a new file system's `lost+found`.
    """
    names = {path.name for path in out.glob("*")} if out else set()
    check_folder(out or Path("runs"), "--out", *sorted(names - {PARTIAL_SUFFIX, "lost+found"}))


def check_disk_space(config: Config, checkpoint_bytes: float, model_bytes: float) -> None:
    """Refuse a run whose remaining checkpoints, snapshots, best models and final models would not fit on the disk.

    `checkpoint_bytes` is the size of one checkpoint, and `model_bytes` that of one export of all the trained roles.
    A checkpoint stays until the next is complete, so two may exist even with `checkpoint.keep=1`. With
    `checkpoint.every="auto"` the number of saves is unknown, and two are counted.
    """
    folder = Path(config.run.dir)
    steps = config.run.steps
    saved = CheckpointStore(folder).steps()
    last_saved = max(saved, default=config.run.branch_step)
    if saved and last_saved >= steps:
        return
    every = config.checkpoint.every
    saves_left = 2 if every == "auto" else math.ceil((steps - last_saved) / (every or steps))
    saves_left += bool(last_saved and not saved)  # A new branch first copies its parent's checkpoint.
    needed = checkpoint_bytes * max(0, min(saves_left, max(2, config.checkpoint.keep) - len(saved)))
    interval = config.checkpoint.snapshots or steps + 1
    snapshots_left = steps // interval - last_saved // interval
    needed += model_bytes * (1 + snapshots_left + bool(config.checkpoint.best))
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if needed > free:
        raise InputError(
            f"run.dir = {config.run.dir!r} has {free / 2**30:.3g} GiB free, but its checkpoints and models need "
            f"{needed / 2**30:.3g}: free some space, keep fewer snapshots or checkpoints, or choose another run.dir"
        )


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and lock it against other runs. The kernel releases the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"another run is using {folder}: stop it, or choose another run.dir") from None
            warn("%s cannot be locked (%s), so make sure that no other run uses it", folder, error.strerror)
        yield


def check_shared(folder: Path, world: World) -> None:
    """Refuse a folder that is not the same on every rank, by having all ranks look for a file that rank 0 creates.

    Shards that were written to each node's local disk would never make a complete checkpoint.
    """
    marker = folder / f"shared-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        marker.touch()
    world.gather(None)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        note_progress()  # Keep the watchdog quiet, since this wait has its own deadline and a clearer error.
        for directory in (folder.parent, folder):  # Listing a directory makes NFS refresh its cache.
            with suppress(OSError):
                os.listdir(directory)
    views = world.gather((socket.gethostname(), marker.exists()))
    if world.rank == 0:
        marker.unlink()
    for rank, (host, is_visible) in enumerate(views):
        if not is_visible:
            raise InputError(
                f"rank {rank} does not see rank 0's {folder} from {host}: put run.dir on a shared file system"
            )


def write_on_first_rank(world: World, work: Callable[[], object], timeout: float) -> Fault | None:
    """Run the write `work` on rank 0. If it fails or stalls, return the fault on every rank, and otherwise None."""
    return world.gather(try_write(lambda: run_file_io(work, timeout)) if world.rank == 0 else None)[0]


def try_write(work: Callable[[], object]) -> Fault | None:
    """Run the write `work`, and return its failure as a fault, or None if it succeeds."""
    try:
        work()
    except (OSError, RunError) as raised:
        error = wrap_os_error(raised) if isinstance(raised, OSError) else raised
        return Fault(str(error), transient=isinstance(error, TransientError))
    return None


def fault_recorder(folder: Path) -> Callable[[str], None]:
    """Return a function that writes a message to last-fault.txt. Any rank may call it.

    The first cause is kept: a file from an earlier attempt is replaced, but one written since this call is not. Nothing
    is written until the folder has a run.json, since before that it may not belong to a run.
    """
    path = folder / LAST_FAULT

    def read_mtime() -> int:
        return path.stat().st_mtime_ns if path.exists() else 0

    def write(message: str) -> None:
        if (folder / RECORD).exists() and read_mtime() in (0, earlier_mtime):
            path.write_text(message + "\n", encoding="utf-8")

    def record(message: str) -> None:
        with suppress(OSError):  # The file system may be what failed, and the error is printed in any case.
            run_file_io(lambda: write(message), _FAULT_WRITE_SECONDS)

    earlier_mtime = 0
    with suppress(OSError):  # `check_folder` reports a folder that cannot be used.
        earlier_mtime = read_mtime()
    return record


def read_log(path: Path) -> Iterator[Row]:
    """Yield the complete rows of a JSONL log. The file may be missing, truncated or still growing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                row = json.loads(line)
                if isinstance(row["step"], int):
                    yield row


def evaluation_folder(folder: Path, step: int) -> Path:
    return folder / "eval" / f"step-{step:06d}"


def snapshot_folder(folder: Path, step: int) -> Path:
    return folder / "snapshots" / f"step-{step:06d}"


def folders_by_step(folder: Path) -> dict[int, Path]:
    """Return the finished evaluations or snapshots in a folder, keyed by their step."""
    return {int(path.name[5:]): path for path in sorted(folder.glob("step-*")) if path.name[5:].isdecimal()}


def make_numbered_folder(kind: str) -> Path:
    """Create and return the first unused `runs/KIND-N`. Creating it stops another command from taking the same name."""
    for number in itertools.count(1):
        folder = Path(f"runs/{kind}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Append rows to a JSONL log, and sync it to disk. If the write fails, the log is left as it was.

    NaN and infinity are written as null.
    """
    text = json_lines({key: None if _is_nonfinite(value) else value for key, value in row.items()} for row in rows)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a crash could keep a checkpoint but lose the rows of its steps.
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def _is_nonfinite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
