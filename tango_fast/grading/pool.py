"""Grader processes with a time limit and a memory cap. One that overruns is killed and replaced."""

import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from tango_fast.config import GradingConfig
from tango_fast.errors import RunError
from tango_fast.parsing import answer_boxes
from tango_fast.records import Grade
from tango_fast.trace import Trace
from tango_fast.workers import Worker

log = logging.getLogger(__name__)


class Graders:
    """Each thread of the pool owns one process. `submit` may be called from any thread."""

    def __init__(self, settings: GradingConfig, trace: Trace) -> None:
        self._settings, self._trace = settings, trace
        self._workers: dict[int, Worker] = {}
        self._threads = ThreadPoolExecutor(settings.workers, "grader")

    def submit(self, gold: str, response: str) -> Future[Grade]:
        return self._threads.submit(self._traced, gold, response)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.kill()

    def _traced(self, gold: str, response: str) -> Grade:
        with self._trace.span("grade", lane=threading.current_thread().name):
            return self._grade(gold, response)

    def _grade(self, gold: str, response: str) -> Grade:
        boxes = answer_boxes(response)
        if not boxes:
            return Grade(False, "no_answer")
        worker = self._worker()
        try:
            worker.connection.send((gold, boxes))
            if not worker.connection.poll(self._settings.timeout):
                worker.kill()
                return Grade(False, "timeout")
            reply = worker.connection.recv()
        except (EOFError, OSError):
            reply = f"its process {worker.ending()}"
            worker.kill()
        if isinstance(reply, bool):
            return Grade(reply)
        log.warning("the grader failed on %.80r against %.80r: %s", boxes[-1], gold, reply)
        return Grade(False, "error")

    def _worker(self) -> Worker:
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.process.poll() is not None:
            env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            worker = Worker("tango_fast.grading.answers:serve", int(self._settings.memory_gib * 2**30), env=env)
            self._workers[threading.get_ident()] = worker
            try:
                worker.connection.recv()
            except (EOFError, OSError):  # scoring every answer 0 would train on noise
                raise RunError(f"a grader {worker.ending()} at its start; its output is above") from None
        return worker
