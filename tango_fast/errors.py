"""How the user is told: the log, and the failures that are reported as one line, with no traceback."""

import errno
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

log = logging.getLogger("tango_fast")
progress_log = log.getChild("progress")  # of a long wait, which `collect_log_messages` never holds back


class InputError(Exception):
    """A bad config, file or model. The message gives the field, the value and the remedy."""


class RunError(Exception):
    """A run that started cannot go on. The message gives the cause."""


class TransientError(RunError):
    """A process, a host or a file system failed, so the same command may succeed when it is run again."""


@dataclass(frozen=True)
class Fault:
    """Why a run saves and stops."""

    message: str
    function: str = ""  # the key of a user's function that is to blame; a resume may then mend it
    transient: bool = False  # A process or a file system is to blame, so the job may be restarted.


class StepFailed(RunError):
    """On every rank alike, so that the steps before it can still be saved. Its argument is a Fault."""


class Stopped(Exception):
    """The run ended because it was asked to. The arguments are the signal and a message."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def error_for(error: OSError) -> RunError:
    """Return an operating system's error as one of ours, with a remedy. A full disk needs a person."""
    if is_disk_full(error):
        return RunError(f"{first_line(error)}: free some space, and run the same command again")
    return TransientError(f"{first_line(error)}: fix that, and run the same command again")


def exit_status(error: InputError | RunError) -> int:
    return 2 if isinstance(error, InputError) else 1


def error_line(error: InputError | RunError) -> str:
    return f"error: {' '.join(str(error).splitlines())}"


def warn(message: str, *arguments: object) -> None:
    log.warning(f"warning: {message}", *arguments)


class LogMessage(NamedTuple):
    level: int
    text: str


@contextmanager
def collect_log_messages(hold: bool = True) -> Iterator[list[LogMessage]]:
    """Collect what is logged. With `hold` it is not printed, so that an error can stand alone."""
    notes: list[LogMessage] = []

    def note(record: logging.LogRecord) -> bool:
        notes.append(LogMessage(record.levelno, record.getMessage()))
        return not hold

    log.filters.insert(0, note)
    try:
        yield notes
    finally:
        log.removeFilter(note)


def log_messages(notes: Iterable[LogMessage]) -> None:
    for level, text in dict.fromkeys(notes):
        log.log(level, "%s", text)


def configure_logging() -> None:
    """For the command line and the processes that it starts."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
