"""The status line, which says what a command is doing whenever it has had nothing else to say for a while.

Slow code names its work with `activity` or `track`, and a thread of `show_status` reports the activities that are open.
On a terminal the line is redrawn in place and then erased. Elsewhere it is logged, and starts with "... ".
Print results only outside all activities, so that the line never lands among them.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from tango_fast.errors import log, progress_log

T = TypeVar("T")

PROGRESS_SECONDS = 8.0  # Output that is not a terminal gets a line at least this often.
_FIRST_LINE_SECONDS = 1.0  # This much silence is enough on a terminal, and before a process's first line.
_POLL_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"


@dataclass(eq=False)
class Activity:
    """A piece of work in progress. Its owner may count the finished items in `done`, out of a `total` if known."""

    text: str
    total: int = 0
    done: int = 0

    def __str__(self) -> str:
        if self.total:
            return f"{self.text}, {self.done:,} of {self.total:,}"
        return f"{self.text}, {self.done:,} done" if self.done else self.text


class _StatusLine(logging.Handler):
    """This process's status line. As a log handler, it learns of each message just before that is printed."""

    def __init__(self) -> None:
        super().__init__()
        self.activities: list[Activity] = []
        self.is_shown = False
        self.is_silenced = False
        self.shown_since = self.quiet_since = self._refreshed_at = time.monotonic()
        self._has_logged = False
        self._is_drawn = False

    def emit(self, record: logging.LogRecord) -> None:
        self._has_logged = True
        self.quiet_since = time.monotonic()
        self.erase()

    def erase(self) -> None:
        """Remove the line from the terminal, if it is there."""
        self.acquire()
        if self._is_drawn:
            self._is_drawn = False
            _write_to_terminal(_ERASE_LINE)
        self.release()

    def refresh(self) -> None:
        """Show the open activities if nothing has been logged for long enough. Any thread may call this, and often."""
        now = time.monotonic()
        if not self.is_shown or now - self._refreshed_at < _POLL_SECONDS:
            return
        self._refreshed_at = now
        on_terminal = sys.stderr.isatty()
        patience = PROGRESS_SECONDS if self._has_logged and not on_terminal else _FIRST_LINE_SECONDS
        self.acquire()
        try:
            if self.activities and not self.is_silenced and now - self.quiet_since >= patience:
                text = f"... {': '.join(map(str, self.activities))} ({format_duration(now - self.shown_since)} so far)"
                if on_terminal:
                    self._is_drawn = True
                    width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
                    _write_to_terminal(f"{_ERASE_LINE}{text[: width - 1]}\r")
                else:
                    progress_log.info("%s", text)
        finally:
            self.release()


_line = _StatusLine()


def _write_to_terminal(text: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def activity(text: str, total: int = 0) -> Iterator[Activity]:
    """Name the work of a block, or of a decorated function, for the status line. Activities may nest."""
    work = Activity(text, total)
    _line.activities.append(work)
    try:
        yield work
    finally:
        _line.activities.remove(work)
        if not _line.activities:
            _line.erase()


def track(items: Iterable[T], text: str, total: int = 0) -> Iterator[T]:
    """Iterate over the items, as an activity that counts each one as done when the next is asked for."""
    with activity(text, total) as work:
        for item in items:
            yield item
            work.done += 1
            _line.refresh()  # A loop that reads a file can keep the status thread from getting the GIL for seconds.


@contextmanager
def show_status() -> Iterator[None]:
    """Show the status line during the block, unless progress messages are turned off or it is already being shown."""
    if _line.is_shown or not progress_log.isEnabledFor(logging.INFO):
        yield
        return
    _line.shown_since = _line.quiet_since = time.monotonic()
    ended = threading.Event()

    def refresh_until_ended() -> None:
        while not ended.wait(_POLL_SECONDS):
            _line.refresh()

    thread = threading.Thread(target=refresh_until_ended, name="status line", daemon=True)
    _line.is_shown = True
    log.handlers.insert(0, _line)  # It erases the line before any other handler prints.
    try:
        thread.start()
        yield
    finally:
        ended.set()
        log.removeHandler(_line)
        _line.is_shown = False


@contextmanager
def silenced() -> Iterator[None]:
    """Hide this process's status line during the block, because another process reports on the same work."""
    was_silenced = _line.is_silenced
    _line.is_silenced = True
    _line.erase()
    try:
        yield
    finally:
        _line.is_silenced = was_silenced


def format_duration(seconds: float) -> str:
    """Format a duration in at most two units, as in "45 s", "3 min 20 s" or "5 h 2 min"."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
