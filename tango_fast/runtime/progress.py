"""Tells slow work from work that has stalled, so that a time limit applies only to the latter."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.25
_total = 0
_task = threading.local()


def note_progress() -> None:
    """Record that this process has finished a piece of work, such as a micro-batch. Any thread may call this."""
    global _total
    _total += 1
    if hasattr(_task, "notes"):
        _task.notes.append(_total)


def progress_count() -> int:
    return _total


def bytes_moved(proc_folder: Path) -> int:
    """Return how many bytes a process or thread has read and written, given its folder under /proc."""
    with suppress(OSError):  # The process or thread may have just ended.
        counters = dict(line.split(": ") for line in (proc_folder / "io").read_text().splitlines())
        return int(counters["rchar"]) + int(counters["wchar"])
    return 0


def run_file_io(work: Callable[[], T], timeout: float) -> T:
    """Return `work()`, or raise TimeoutError once it has read and written nothing for `timeout` seconds.

    A call into a stalled mount cannot be interrupted, so the work runs on a daemon thread that can be left behind.
    """
    outcome = Future[T]()
    notes: list[int] = []

    def run() -> None:
        _task.notes = notes
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="file I/O", daemon=True)
    thread.start()
    last_seen = None
    idle_seconds = 0.0  # This counts polls, so that time in which the whole job was suspended is left out.
    while not wait([outcome], _POLL_SECONDS).done:
        seen = bytes_moved(Path(f"/proc/self/task/{thread.native_id}")), len(notes)
        idle_seconds = idle_seconds + _POLL_SECONDS if seen == last_seen else 0.0
        last_seen = seen
        if idle_seconds >= timeout:
            raise TimeoutError(f"the file system on {socket.gethostname()} made no progress for {timeout:g} s")
    return outcome.result()
