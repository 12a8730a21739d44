"""The thread that keeps engines and graders fed while the main one computes or waits for other ranks."""

import threading
from collections.abc import Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

# A task yields a future to wait for it, and is sent its result.
Task = Generator[Future[Any], Any, None]


class Feeder:
    """Runs one task at a time, so tasks need no locks. They must issue no collectives."""

    def __init__(self, thread: Executor | None = None) -> None:
        self._thread = thread or ThreadPoolExecutor(1, "feeder")
        self._news = threading.Event()
        self._failure: BaseException | None = None

    def start(self, task: Task, after: Future[Any] | None = None) -> None:
        with suppress(RuntimeError):  # closed: the run is over, and nobody wants the result
            self._thread.submit(self._advance, task, after)

    def catch_up(self) -> None:
        """Return when every task that could go on has done so."""
        self._thread.submit(lambda: None).result()

    def notify(self) -> None:
        self._news.set()

    def wait(self, timeout: float) -> None:
        """Until a task has news."""
        self._news.wait(timeout)
        self._news.clear()

    def check(self) -> None:
        """Raise what a task raised, or what it was waiting for."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _advance(self, task: Task, done: Future[Any] | None) -> None:
        try:
            task.send(done.result() if done else None).add_done_callback(lambda future: self.start(task, future))
        except StopIteration:
            pass
        except Exception as error:
            self._failure = self._failure or error
            self.notify()
