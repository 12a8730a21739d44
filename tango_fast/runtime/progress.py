"""Progress tracking, so that time limits apply only to work that has stalled and not to work that is merely slow."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.25
_count = 0
_io_thread = threading.local()  # On a thread of `run_file_io`, `events` lists that thread's calls to `note_progress`.


def note_progress() -> None:
    """Record that this process has finished a piece of work, such as a micro-batch. Any thread may call this."""
    global _count
    _count += 1
    if hasattr(_io_thread, "events"):
        _io_thread.events.append(_count)


def progress_count() -> int:
    """Return how many times this process has called `note_progress`."""
    return _count


def io_byte_count(proc_folder: Path) -> int:
    """Return how many bytes a process or thread has read and written, given its folder under /proc."""
    with suppress(OSError):  # The process or thread may have just ended.
        counters = dict(line.split(": ") for line in (proc_folder / "io").read_text().splitlines())
        return int(counters["rchar"]) + int(counters["wchar"])
    return 0


def run_file_io(work: Callable[[], T], timeout: float) -> T:
    """Return `work()`, or raise `TimeoutError` once it has made no progress for `timeout` seconds.

    Reading, writing and calling `note_progress` all count as progress. A call into a stalled mount cannot be
    interrupted, so the work runs on a daemon thread that can be abandoned.
    """
    outcome = Future[T]()
    events: list[int] = []

    def run() -> None:
        _io_thread.events = events
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="file I/O", daemon=True)
    thread.start()
    last_activity = None
    idle_seconds = 0.0  # This counts polls, so that time in which the whole job was suspended is left out.
    while not wait([outcome], _POLL_SECONDS).done:
        activity = io_byte_count(Path(f"/proc/self/task/{thread.native_id}")), len(events)
        idle_seconds = idle_seconds + _POLL_SECONDS if activity == last_activity else 0.0
        last_activity = activity
        if idle_seconds >= timeout:
            raise TimeoutError(f"the file system on {socket.gethostname()} made no progress for {timeout:g} s")
    return outcome.result()
