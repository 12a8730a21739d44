"""An asyncio loop on its own thread. It keeps engines and graders fed while the main thread computes or waits."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class EventLoop:
    """Runs asyncio tasks. They take turns on one thread, so they need no locks, and must not run collectives."""

    def __init__(self) -> None:
        self._notified = threading.Event()
        self._ended = Future[None]()
        self._loop = self._new_loop()
        self._loop.set_exception_handler(lambda *_: None)  # One cause may fail every task, and `call` raises it once.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failure: BaseException | None = None

    def call(self, function: Callable[[], T]) -> T:
        """Run a function on the loop's thread, and return its result. If a task has failed, raise its error."""

        async def on_the_loop() -> T:
            if self._failure:
                raise self._failure
            return function()

        return self._result(asyncio.run_coroutine_threadsafe(on_the_loop(), self._loop))

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task, whose failure the next `call` will raise. Only code on the loop's thread may call this."""
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def notify(self) -> None:
        """Wake the thread that is in `wait`."""
        self._notified.set()

    def wait(self, timeout: float) -> None:
        """Block until `notify` is called, a task fails, or `timeout` seconds have passed."""
        self._notified.wait(timeout)
        self._notified.clear()

    def close(self) -> None:
        self._ended.set_result(None)

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # On exit, it cancels the unfinished tasks.
                runner.run(asyncio.wait_for(asyncio.wrap_future(self._ended, loop=loop), None))

        threading.Thread(target=run, name="rollouts", daemon=True).start()
        return loop

    def _result(self, future: Future[T]) -> T:
        return future.result()

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            self._failure = self._failure or task.exception()
            self.notify()
