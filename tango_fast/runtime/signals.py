"""Handling of the stop signals.

SIGTERM, SIGHUP and Ctrl-C ask a run to save a checkpoint and exit. A second Ctrl-C ends it at once.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_received: list[int] = []


class Interrupted(Exception):
    """A step or an evaluation was abandoned because a rank received a stop signal. All ranks raise this together."""


def stop_signal() -> int:
    """Return the number of the first stop signal that this process has received, or 0 if it has received none."""
    return _received[0] if _received else 0


def request_stop(number: int) -> None:
    """Ask the run to stop, as if this process had received the signal `number`."""
    if number not in _received:
        _received.append(number)


@contextmanager
def handle_stop_signals(*signals: signal.Signals, exits: bool = False) -> Iterator[None]:
    """Treat these signals as requests to stop inside the block, which the running code must poll for.

    With `exits`, a signal raises `SystemExit` at once instead, for code that has nothing to save and only cleans up.
    SIGHUP stays ignored under nohup. Only the main thread can install handlers, so other threads install none.
    """

    def on_signal(number: int, frame: object) -> None:
        if exits:
            raise SystemExit(128 + number)
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        request_stop(number)

    is_main = threading.current_thread() is threading.main_thread()
    ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
    previous = {number: signal.signal(number, on_signal) for number in signals if is_main and number not in ignored}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
