"""The package's logger, and the exceptions that the command line reports as one line without a traceback."""

import errno
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

log = logging.getLogger("tango_fast")
# This logger reports on long waits. `collect_log_messages` never holds its messages back.
progress_log = log.getChild("progress")
WARNING_PREFIX = "warning"  # Every warning starts with this, so that it can be found in a log.


class InputError(Exception):
    """A config, file or model is invalid. The message gives the setting, its value and the remedy."""


class RunError(Exception):
    """A run has started but cannot continue. The message gives the cause."""


class TransientError(RunError):
    """A process, a host or a file system failed, so the same command may succeed when it is run again."""


@dataclass(frozen=True)
class Fault:
    """A problem that makes a run save a checkpoint and stop. The run's record stores it until the run is resumed."""

    message: str
    # This is the config key of the user's function that caused the problem, if any. A resume may fix that function.
    function: str = ""
    transient: bool = False  # A process or a file system caused the problem, so the job may be restarted.


class StepFailed(RunError):
    """A training step failed. The exception's argument is a `Fault`.

    All ranks raise it together, so that they can still save the steps before it.
    """


class Stopped(Exception):
    """The run ended early because a signal asked it to stop. The arguments are the signal number and a message."""


def first_line(error: BaseException) -> str:
    """Return the first line of an exception's message, or the name of its type if the message is empty.

    A line that ends in a colon only announces the cause, as torch.compile's errors do, so the next one is joined to it.
    """
    return re.sub(r":\s*\n\s*", ": ", str(error).strip() or type(error).__name__).splitlines()[0]


def describe_error(error: BaseException) -> str:
    """Return an exception's type and the first line of its message, as in "KeyError: 'x'"."""
    return f"{type(error).__name__}: {first_line(error)}"


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def wrap_os_error(error: OSError) -> RunError:
    """Convert an `OSError` into a `RunError` whose message gives a remedy.

    The result is a `TransientError` unless the disk is full, which a restart would not fix.
    """
    if is_disk_full(error):
        return RunError(f"{first_line(error)}: free some space, and run the same command again")
    return TransientError(f"{first_line(error)}: fix that, and run the same command again")


def exit_status(error: InputError | RunError) -> int:
    """Return the status with which the process exits: 2 for invalid input, and 1 for a failed run."""
    return 2 if isinstance(error, InputError) else 1


def format_error_line(error: InputError | RunError) -> str:
    """Format an error as the single line that the command line prints."""
    return f"error: {' '.join(str(error).splitlines())}"


def warn(message: str, *arguments: object) -> None:
    log.warning(f"{WARNING_PREFIX}: {message}", *arguments)


class LogMessage(NamedTuple):
    level: int
    text: str


@contextmanager
def collect_log_messages(hold: bool = True) -> Iterator[list[LogMessage]]:
    """Yield a list that collects the messages logged inside the block.

    With `hold` the messages are not printed, so that if the block fails, its error is the only output. The caller can
    print them later with `replay_log_messages`.
    """
    messages: list[LogMessage] = []

    def collect(record: logging.LogRecord) -> bool:
        messages.append(LogMessage(record.levelno, record.getMessage()))
        return not hold

    log.filters.insert(0, collect)
    try:
        yield messages
    finally:
        log.removeFilter(collect)


def replay_log_messages(messages: Iterable[LogMessage]) -> None:
    """Log the messages that `collect_log_messages` has collected, leaving out duplicates."""
    for level, text in dict.fromkeys(messages):
        log.log(level, "%s", text)


def configure_logging() -> None:
    """Print plain messages of level INFO and above. The command line and its child processes call this."""
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)


@contextmanager
def default_logging() -> Iterator[None]:
    """Print this package's messages during the block, unless the program has configured logging for itself."""
    if log.hasHandlers():
        yield
        return
    handler = logging.StreamHandler()
    level = log.level
    propagate = log.propagate
    log.propagate = False  # Otherwise each message is printed twice if a library gives the root logger a handler.
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
