"""SIGTERM, SIGHUP and Ctrl-C ask a run to save and end. A second Ctrl-C ends it at once."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_received: list[int] = []


class Interrupted(Exception):
    """A step or an evaluation was given up, on every rank alike, because one was asked to stop."""


def requested() -> int:
    """The signal, or 0."""
    return _received[0] if _received else 0


def request(number: int) -> None:
    """As if this signal had come."""
    if number not in _received:
        _received.append(number)


@contextmanager
def handling_signals(*signals: signal.Signals, exits: bool = False) -> Iterator[None]:
    """With `exits` there is nothing to save, and the process only cleans up."""

    def note(number: int, frame: object) -> None:
        if exits:
            raise SystemExit(128 + number)
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        request(number)

    main = threading.current_thread() is threading.main_thread()
    nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    earlier = {number: signal.signal(number, note) for number in signals if main and number not in nohup}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in earlier.items():
            signal.signal(number, handler)
