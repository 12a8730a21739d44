"""Processes that run a grader or a user's function, with a time limit and a memory cap.

One that overruns is killed and replaced.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from tango_fast.config import Config
from tango_fast.errors import InputError, RunError, log
from tango_fast.grading.worker import Asked, Failure, Reader, serve
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource
from tango_fast.runtime.processes import Worker
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.trace import Trace

T = TypeVar("T")
_START_SECONDS = 120
_REPORTED = 20  # different errors, after which a pool only counts them
_IN_FLIGHT = 64  # calls of an async function, in each process
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Pool(Generic[T]):
    """Each of its threads owns one process, which starts when it is first needed. Any thread may `ask`."""

    def __init__(
        self,
        config: Config,
        key: str,
        read: Reader[T],
        failed: Callable[[Failure, Asked], T],
        source: FunctionSource | None,
        trace: Trace | None = None,
    ) -> None:
        """Without `source`, the user's function under this key is loaded now, to learn it."""
        self.function = config.functions.get(key, "")
        self._key = key
        self._read = read
        self._failed = failed
        self._trace = trace or Trace()
        self._limits = config.grading
        self._threads = ThreadPoolExecutor(config.grading.workers, "grader")
        self._workers: dict[int, Worker] = {}
        self._reported: set[str] = set()
        self._waiting: deque[tuple[Asked, Future[T]]] = deque()
        self.source = source or NO_FUNCTION
        if self.function and not source:
            self._threads.submit(self._start, None).result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for _, future in self._waiting:
            future.cancel()
        for worker in self._workers.values():
            worker.kill()

    def refuse_if_all_fail(self, calls: Iterable[Asked], remedy: str) -> None:
        """Tries the user's function before any model loads."""
        causes = []
        for asked in calls if self.function else ():
            (reply,) = self._threads.submit(self._exchange, [asked]).result()
            if not isinstance(reply, Failure):
                return
            causes.append(reply.cause or f"it takes longer than grading.timeout = {self._limits.timeout:g} seconds")
        if causes:
            raise InputError(
                f"{self._key} = {self.function!r} fails on every row that was tried ({causes[0]}): {remedy}"
            )

    def ask(self, asked: Asked) -> Future[T]:
        future: Future[T] = Future()
        if asked.check:  # ours, which is never async, goes alone
            self._threads.submit(self._answer, deque([(asked, future)]))
        else:
            self._waiting.append((asked, future))
            self._threads.submit(self._answer, self._waiting)
        return future

    def _answer(self, waiting: deque[tuple[Asked, Future[T]]]) -> None:
        """The next call, or for an async function as many as wait."""
        taken: list[tuple[Asked, Future[T]]] = []
        with suppress(IndexError):  # other threads take from it too
            while len(taken) < (_IN_FLIGHT if self.source.is_async else 1):
                asked, future = waiting.popleft()
                if future.set_running_or_notify_cancel():
                    taken.append((asked, future))
        try:
            with self._trace.span("grade", lane=threading.current_thread().name):
                replies = self._exchange([asked for asked, _ in taken]) if taken else []
        except Exception as error:
            for _, future in taken:
                future.set_exception(error)
            return
        for (asked, future), reply in zip(taken, replies, strict=True):
            note_progress()
            future.set_result(self._after(reply, asked) if isinstance(reply, Failure) else reply)

    def _after(self, failure: Failure, asked: Asked) -> T:
        """Each cause is logged once."""
        if failure.cause not in {"", *self._reported} and len(self._reported) < _REPORTED:
            self._reported.add(failure.cause)
            who = self._key if self.function else "the grader"
            log.warning(
                "%s failed on %r against %.80r: %s", who, asked.response[-80:], asked.problem.answer, failure.cause
            )
        return self._failed(failure, asked)

    def _exchange(self, calls: list[Asked]) -> list[T | Failure]:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.process.poll() is not None:
            worker = self._start(self.source)
        with suppress(OSError):  # its death is told below
            worker.connection.send(calls)
        # An async call times out by itself, unless it blocks its loop.
        replies = _reply(worker, 2 * self._limits.timeout + 1 if self.source.is_async else self._limits.timeout)
        return [replies] * len(calls) if isinstance(replies, Failure) else replies

    def _start(self, known: FunctionSource | None) -> Worker:
        worker = Worker(serve, self._read, self.function, known, self._limits, env=os.environ | _ONE_THREAD)
        reply = _reply(worker, _START_SECONDS)
        if isinstance(reply, Failure):  # scoring every answer 0 would train on noise
            worker.kill()
            failure = RunError if known else InputError
            raise failure(f"a grader did not start ({reply.cause or 'it hung'}): check {self._key} = {self.function!r}")
        self.source = reply
        self._workers[threading.get_ident()] = worker
        return worker


def _reply(worker: Worker, seconds: float) -> Any:
    try:
        if worker.connection.poll(seconds):
            return worker.connection.recv()
        failure = Failure("timeout")
    except (EOFError, OSError):
        failure = Failure("error", f"its process {worker.ending()}")
    worker.kill()
    return failure
