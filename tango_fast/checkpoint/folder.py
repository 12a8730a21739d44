"""A run's folder: what its files are called, who may write there, and its logs."""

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
from tango_fast.errors import Fault, InputError, RunError, TransientError, log, wrap_os_error
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import PARTIAL_SUFFIX, json_lines
from tango_fast.runtime.progress import note_progress, run_file_io

Row = dict[str, Any]  # a line of a log, as docs/runs.md describes it
RECORD = "run.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TRACE = "trace.json"
WARNINGS = "warnings.jsonl"
BEST = "best"
LAST_FAULT = "last-fault.txt"  # why the run ended early, until it is resumed
PROFILE = "profile"
_RECORD_SECONDS = 3.0
_VISIBLE_SECONDS = 90  # NFS remembers for up to 60 that a file or folder is missing


def template_copy(folder: Path, role: str) -> Path:
    return folder / f"{role}-template.txt"


def check_folder(folder: Path, key: str, *outputs: str) -> None:
    """Refuse a folder that cannot be written, or in which results would be overwritten."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{key} = {str(folder)!r}: {existing} is not a writable folder; choose another")
    for name in outputs:
        if (folder / name).exists():
            raise InputError(f"{key} = {str(folder)!r} already holds {name}: choose another folder, or remove it")


def check_empty(out: Path | None) -> None:
    """None is a new folder under runs/. What a killed command or a new file system leaves there does not count."""
    names = {path.name for path in out.glob("*")} if out else set()
    check_folder(out or Path("runs"), "--out", *sorted(names - {PARTIAL_SUFFIX, "lost+found"}))


def check_room(config: Config, checkpoint: float, models: float) -> None:
    """Refuse a folder that lacks room for the checkpoints and models to come, which take this many bytes each.

    The last checkpoint stays until the next is complete. With `checkpoint.every="auto"` their number is not known.
    """
    folder = Path(config.run.dir).absolute()
    steps = CheckpointStore(folder).steps()
    if steps and steps[0] >= config.run.steps:
        return
    every = config.checkpoint.every
    to_come = (
        2 if every == "auto" else math.ceil((config.run.steps - max(steps, default=0)) / (every or config.run.steps))
    )
    needed = checkpoint * max(0, min(to_come, max(2, config.checkpoint.keep) - len(steps)))
    apart = config.checkpoint.snapshots or config.run.steps + 1
    snapshots = config.run.steps // apart - max(steps, default=0) // apart
    needed += models * (1 + snapshots + bool(config.checkpoint.best))
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if needed > free:
        raise InputError(
            f"run.dir = {config.run.dir!r} has {free / 2**30:.3g} GiB free, but its checkpoints and models need "
            f"{needed / 2**30:.3g}: free some space, keep fewer snapshots or checkpoints, or choose another run.dir"
        )


@contextmanager
def lock_run_folder(folder: Path) -> Iterator[None]:
    """The kernel lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"another run is using {folder}: stop it, or choose another run.dir") from None
            log.warning("%s cannot be locked (%s), so see to it that no other run uses it", folder, error.strerror)
        yield


def check_shared(folder: Path, world: World) -> None:
    """Shards on the nodes' own disks would never make a whole checkpoint."""
    mark = folder / f"shared-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        mark.touch()
    world.gather(None)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        note_progress()  # This wait has its own limit, and a better message.
        for each in (folder.parent, folder):  # reading a folder makes NFS look again
            with suppress(OSError):
                os.listdir(each)
    views = world.gather((socket.gethostname(), mark.exists()))
    if world.rank == 0:
        mark.unlink()
    for rank, (host, is_visible) in enumerate(views):
        if not is_visible:
            raise InputError(
                f"rank {rank} does not see rank 0's {folder} from {host}: put run.dir on a shared file system"
            )


def write_on_first_rank(world: World, work: Callable[[], object], timeout: float) -> Fault | None:
    """Have rank 0 write something. If that fails, return on every rank why the run must stop."""
    fault = None
    try:
        if world.rank == 0:
            run_file_io(work, timeout)
    except (OSError, RunError) as raised:
        error = wrap_os_error(raised) if isinstance(raised, OSError) else raised
        fault = Fault(str(error), transient=isinstance(error, TransientError))
    return world.gather(fault)[0]


def fault_recorder(folder: Path) -> Callable[[str], None]:
    """Return a function that writes last-fault.txt. Any rank may call it, and the first cause since now is kept."""
    path = folder / LAST_FAULT

    def written_at() -> int:
        return path.stat().st_mtime_ns if path.exists() else 0

    def write(message: str) -> None:
        if (folder / RECORD).exists() and written_at() in (0, earlier):  # Before that, the folder is not a run's.
            path.write_text(message + "\n", encoding="utf-8")

    def record(message: str) -> None:
        with suppress(OSError):  # The file system may be what failed, and the error is printed in any case.
            run_file_io(lambda: write(message), _RECORD_SECONDS)

    earlier = 0
    with suppress(OSError):  # The folder's own check reports this.
        earlier = written_at()
    return record


def read_log(path: Path) -> Iterator[Row]:
    """The whole rows of a file that may be absent, cut short, or still growing."""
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


def by_step(folder: Path) -> dict[int, Path]:
    """The finished evaluations or snapshots in it."""
    return {int(path.name[5:]): path for path in sorted(folder.glob("step-*")) if path.name[5:].isdecimal()}


def new_folder(kind: str) -> Path:
    """It is made, so that no other command takes it."""
    for number in itertools.count(1):
        folder = Path(f"runs/{kind}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """All of them, or on a full disk none."""
    finite = (
        {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()} for row in rows
    )
    text = json_lines(finite)
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())  # or a checkpoint could outlast the rows of its steps
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise
