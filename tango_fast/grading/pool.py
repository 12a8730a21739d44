"""A pool of processes that run the built-in grader or a user's function, with a time limit and a memory cap.

A process that exceeds the time limit is killed and replaced.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tango_fast.config.hooks import Hook
from tango_fast.config.schema import GradingConfig
from tango_fast.errors import InputError, warn
from tango_fast.grading.hook_calls import HookCall, Reader
from tango_fast.grading.worker import Failure, serve
from tango_fast.runtime.processes import Worker
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.redaction import OutputRelay
from tango_fast.runtime.trace import Trace

T = TypeVar("T")
_START_SECONDS = 120
_MAX_LOGGED_CAUSES = 20  # A pool logs this many different errors. Later ones are only counted in the metrics.
_MAX_ASYNC_CALLS = 64  # Each process runs up to this many calls of an async function at once.
_RETRY_GROUPS = 8  # The calls that a failure leaves unanswered are retried in about this many groups.
_MAX_FAILURES_IN_A_ROW = 7  # After this many failed groups with no answer between them, nothing is retried.
_ASYNC_SPARE_SECONDS = 1.0
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Pool(Generic[T]):
    """Worker processes for one function, whose results have the type T.

    Each of the pool's threads owns one process, which starts when it is first needed. Any thread may call `submit`.
    """

    def __init__(
        self,
        limits: GradingConfig,
        hook: Hook,
        read: Reader[T],
        on_failure: Callable[[Failure, HookCall], T],
        trace: Trace | None = None,
    ) -> None:
        """Make a pool for a hook, or for the built-in grader. A function that has no source yet is loaded now.

        `read` validates each result in the worker, and `on_failure` makes the result of a call that has failed.
        """
        self.hook = hook
        self._read = read
        self._on_failure = on_failure
        self._trace = trace or Trace()
        self._limits = limits
        self._threads = ThreadPoolExecutor(limits.workers, "grader")
        self._workers: dict[int, Worker] = {}
        self._logged_causes: set[str] = set()
        self._waiting: deque[tuple[HookCall, Future[T]]] = deque()
        self._output = OutputRelay()
        self._failed_start: tuple[float, Failure | None] = 0.0, None
        self._is_closed = False
        self._failures_in_a_row = 0
        if hook and not hook.source:
            started = self._threads.submit(self._start).result()
            if isinstance(started, Failure):
                self.close()
                cause = started.cause or "it hung"
                raise InputError(f"a grader did not start ({cause}): check {hook.key} = {hook.name!r}")
        self._is_async = bool(self.hook.source and self.hook.source.is_async)

    def close(self) -> None:
        """Cancel the calls that are still waiting, and kill the worker processes."""
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        for _, future in self._waiting:
            future.cancel()
        for worker in self._workers.values():
            worker.kill()
        self._output.close()

    def refuse_if_all_fail(self, calls: Iterable[HookCall], remedy: str) -> T | None:
        """Try the user's function on each call until one succeeds, and return that answer.

        Raise an InputError that ends in `remedy` if all fail. Return None if there is no such function, or no call.
        """
        causes = []
        for call in calls if self.hook else ():
            ((_, reply),) = self._threads.submit(list, self._exchange({0: call})).result()
            if not isinstance(reply, Failure):
                return reply
            causes.append(reply.cause or f"it takes longer than grading.timeout = {self._limits.timeout:g} seconds")
        if causes:
            setting = f"{self.hook.key} = {self.hook.name!r}"
            raise InputError(f"{setting} fails on every row that was tried ({causes[0]}): {remedy}")
        return None

    def submit(self, call: HookCall) -> Future[T]:
        """Queue a call. If it fails or times out, its future gets the result of `on_failure`."""
        future: Future[T] = Future()
        if call.check:  # A built-in check is never async, so it cannot share a batch with the user's calls.
            self._threads.submit(self._run_next, deque([(call, future)]))
        else:
            self._waiting.append((call, future))
            self._threads.submit(self._run_next, self._waiting)
        return future

    def _run_next(self, waiting: deque[tuple[HookCall, Future[T]]]) -> None:
        """Run the next waiting call, or a batch of them if the function is async, and resolve their futures."""
        taken: list[tuple[HookCall, Future[T]]] = []
        with suppress(IndexError):  # Other threads may have emptied the queue.
            while len(taken) < (_MAX_ASYNC_CALLS if self._is_async else 1):
                call, future = waiting.popleft()
                if future.set_running_or_notify_cancel():
                    taken.append((call, future))
        try:
            with self._trace.span("grade", lane=threading.current_thread().name):
                for index, reply in self._exchange({index: call for index, (call, _) in enumerate(taken)}):
                    note_progress()
                    call, future = taken[index]
                    future.set_result(self._handle_failure(reply, call) if isinstance(reply, Failure) else reply)
        except Exception as error:
            for _, future in taken:
                if not future.done():
                    future.set_exception(error)

    def _handle_failure(self, failure: Failure, call: HookCall) -> T:
        """Log the failure if its cause is new, and return the result that stands in for the call's."""
        if failure.cause not in {"", *self._logged_causes} and len(self._logged_causes) < _MAX_LOGGED_CAUSES:
            self._logged_causes.add(failure.cause)
            name = self.hook.key if self.hook else "the grader"
            ending = call.response[-80:]
            warn("%s failed on %r against %.80r: %s", name, ending, call.problem.answer, failure.cause)
        return self._on_failure(failure, call)

    def _exchange(self, calls: Mapping[int, HookCall]) -> Iterator[tuple[int, T | Failure]]:
        """Send numbered calls to this thread's process, and yield each call's number and answer as they arrive.

        A call that hangs, blocks its loop or ends its process holds up the unanswered ones. Those are run again in
        smaller groups, until the call that is to blame fails alone, or until it is plain that no call works.
        """
        if not calls:
            return
        worker = self._running_worker()
        if isinstance(worker, Failure):
            yield from ((number, worker) for number in calls)
            return
        with suppress(OSError):  # If the process has died, that is reported below.
            worker.connection.send(list(calls.values()))
        numbers = list(calls)
        unanswered = list(calls)
        while unanswered:
            if self._is_closed:
                raise CancelledError
            # An async call times out by itself, unless it blocks its loop.
            reply = _receive(worker, self._limits.timeout + (_ASYNC_SPARE_SECONDS if self._is_async else 0))
            if isinstance(reply, Failure):
                self._failures_in_a_row += 1
                break
            self._failures_in_a_row = 0
            unanswered.remove(numbers[reply[0]])
            yield numbers[reply[0]], reply[1]
        size = max(1, len(unanswered) // _RETRY_GROUPS)
        for first in range(0, len(unanswered), size):
            group = unanswered[first : first + size]
            if len(unanswered) == 1 or self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                yield from ((number, reply) for number in group)
            else:
                yield from self._exchange({number: calls[number] for number in group})

    def _running_worker(self) -> Worker | Failure:
        """Return this thread's process, which is started if it has none.

        If it fails to start twice in a row, calls fail at once for a while, so that the run can save and stop soon.
        """
        worker = self._workers.get(threading.get_ident())
        if worker and worker.process.poll() is None:
            return worker
        failed_at, failure = self._failed_start
        if failure and time.monotonic() < failed_at + self._limits.timeout:
            return failure
        started = self._start()
        if isinstance(started, Failure):
            started = self._start()
        if isinstance(started, Worker):
            return started
        failure = Failure("error", f"its process did not start: {started.cause or 'it hung'}")
        self._failed_start = time.monotonic(), failure
        return failure

    def _start(self) -> Worker | Failure:
        """Start a process for this thread, wait until it has loaded the function, and record the function's source."""
        output = self._output.descriptor()
        worker = Worker(serve, self.hook, self._read, self._limits, output, env=os.environ | _ONE_THREAD, fds=[output])
        reply = _receive(worker, _START_SECONDS)
        note_progress()
        if isinstance(reply, Failure):
            worker.kill()
            return reply
        self.hook = replace(self.hook, source=reply)
        self._workers[threading.get_ident()] = worker
        return worker


def _receive(worker: Worker, seconds: float) -> Any:
    """Return the worker's next message. If it has died or sends none in time, kill it and return a Failure."""
    try:
        if worker.connection.poll(seconds):
            return worker.connection.recv()
        failure = Failure("timeout")
    except (EOFError, OSError):
        failure = Failure("error", f"its process {worker.describe_exit()}")
    worker.kill()
    return failure
