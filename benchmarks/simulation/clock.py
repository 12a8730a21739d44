"""Virtual time for ordinary blocking code. Each rank has a thread, but only one thread runs at a time."""

import heapq
import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Deadlock(Exception):
    """Some ranks are unfinished, and either nothing can wake them or the time limit has passed."""


def _make_signal() -> "threading.Lock":
    """Return a held lock, whose `acquire` waits for another thread's `release`. A Semaphore would be slower."""
    lock = threading.Lock()
    lock.acquire()
    return lock


class Clock:
    """A discrete-event loop. It hands control to one rank's thread at a time, until that thread waits or ends."""

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._handed_back = _make_signal()

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        """Schedule a call for this many virtual seconds from now."""
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def timer(self, seconds: float, value: Any = None) -> Future[Any]:
        """Return a future that gets this value after the delay, unless something else completes it first."""
        future: Future[Any] = Future()
        self.after(seconds, lambda: None if future.done() else future.set_result(value))
        return future

    def wait(self, future: Future[T]) -> T:
        """Block the calling rank's thread while virtual time passes, and return the future's result."""
        turn = _make_signal()
        future.add_done_callback(lambda _: self.after(0, partial(self._hand_over, turn.release)))
        self._handed_back.release()
        turn.acquire()
        return future.result()

    def sleep(self, seconds: float) -> None:
        self.wait(self.timer(seconds))

    def run(self, programs: Sequence[Callable[[], T]], limit: float = 1e5) -> list[T]:
        """Run each program in a thread of its own, and return their results.

        A program's exception is raised here. `Deadlock` is raised unless all finish within `limit` virtual seconds.
        """
        results: dict[int, T] = {}
        errors: list[BaseException] = []

        def main(rank: int) -> None:
            try:
                results[rank] = programs[rank]()
            except BaseException as error:
                errors.append(error)
            self._handed_back.release()

        for rank in range(len(programs)):
            self.after(0, partial(self._hand_over, threading.Thread(target=main, args=(rank,), daemon=True).start))
        while len(results) < len(programs):
            if not self._events or self.now > limit:
                raise Deadlock(f"{len(programs) - len(results)} ranks are unfinished after {self.now:.0f} s")
            self.now, _, event = heapq.heappop(self._events)
            event()
            if errors:
                raise errors[0]
        return [results[rank] for rank in range(len(programs))]

    def _hand_over(self, resume: Callable[[], object]) -> None:
        """Let a rank's thread run, and wait until it hands control back."""
        resume()
        self._handed_back.acquire()
