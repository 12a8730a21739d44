"""Grader processes with a time limit and a memory cap. One that overruns is killed and replaced."""

import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from tango_fast.config import Check, GradingConfig
from tango_fast.errors import InputError, RunError
from tango_fast.records import Grade
from tango_fast.runtime.processes import Worker
from tango_fast.runtime.trace import Trace
from tango_fast.text.parsing import answer_boxes

log = logging.getLogger(__name__)

_START_SECONDS = 120


class Graders:
    """Each thread of the pool owns one process. `submit` may be called from any thread."""

    def __init__(self, settings: GradingConfig, trace: Trace) -> None:
        self._settings, self._trace = settings, trace
        self._workers: dict[int, Worker] = {}
        self._threads = ThreadPoolExecutor(settings.workers, "grader")

    def submit(self, gold: str, response: str, question: str = "", check: Check = "") -> Future[Grade]:
        return self._threads.submit(self._traced, check, question, gold, response)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.kill()

    def _traced(self, *case: str) -> Grade:
        with self._trace.span("grade", lane=threading.current_thread().name):
            return self._grade(*case)

    def _grade(self, check: str, question: str, gold: str, response: str) -> Grade:
        if (check or not self._settings.reward) and not answer_boxes(response):
            return Grade(0.0, "no_answer")
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.process.poll() is not None:
            worker = self._workers[threading.get_ident()] = _start(self._settings, RunError)
        try:
            worker.connection.send((check, question, gold, response))
            if not worker.connection.poll(self._settings.timeout):
                worker.kill()
                return Grade(0.0, "timeout")
            reply = worker.connection.recv()
        except (EOFError, OSError):
            reply = f"its process {worker.ending()}"
            worker.kill()
        if isinstance(reply, float):
            return Grade(reply)
        log.warning("the grader failed on %r against %.80r: %s", response[-80:], gold, reply)
        return Grade(0.0, "error")


def check_reward(settings: GradingConfig) -> None:
    """The user's function is imported only in a grader process."""
    if settings.reward:
        _start(settings, InputError).kill()


def _start(settings: GradingConfig, failure: type[Exception]) -> Worker:
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    worker = Worker("tango_fast.grading.worker:serve", settings, env=env)
    try:
        fault = worker.connection.recv() if worker.connection.poll(_START_SECONDS) else "it hung"
    except (EOFError, OSError):
        fault = f"it {worker.ending()}"
    if fault:  # scoring every answer 0 would train on noise
        worker.kill()
        raise failure(f"a grader did not start ({fault}): check grading.reward = {settings.reward!r}")
    return worker
