"""Grader processes with a time limit and a memory cap. One that overruns is killed and replaced."""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from tango_fast.config import Check, GradingConfig
from tango_fast.errors import InputError, RunError
from tango_fast.records import Grade, Problem
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource
from tango_fast.runtime.processes import Worker
from tango_fast.runtime.trace import Trace
from tango_fast.text.parsing import answer_boxes

log = logging.getLogger(__name__)

_START_SECONDS = 120


class Graders:
    """Each thread of the pool owns one process. `submit` may be called from any thread."""

    def __init__(self, settings: GradingConfig, trace: Trace, source: FunctionSource | None = None) -> None:
        self._settings, self._trace, self._source = settings, trace, source
        self._workers: dict[int, Worker] = {}
        self._reported: set[str] = set()
        self._threads = ThreadPoolExecutor(settings.workers, "grader")

    def submit(self, gold: str, response: str, question: str = "", check: Check = "", row: str = "") -> Future[Grade]:
        return self._threads.submit(self._traced, check, Problem(question, gold, row), response)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers.values():
            worker.kill()

    def _traced(self, check: str, problem: Problem, response: str) -> Grade:
        with self._trace.span("grade", lane=threading.current_thread().name):
            return self._grade(check, problem, response)

    def _grade(self, check: str, problem: Problem, response: str) -> Grade:
        if (check or not self._settings.reward) and not answer_boxes(response):
            return Grade(0.0, "no_answer")
        worker = self._workers.get(threading.get_ident())
        if worker is None or worker.process.poll() is not None:
            worker, self._source = _start(self._settings, self._source, RunError)
            self._workers[threading.get_ident()] = worker
        try:
            worker.connection.send((check, problem, response))
            if not worker.connection.poll(self._settings.timeout):
                worker.kill()
                return Grade(0.0, "timeout")
            reply = worker.connection.recv()
        except (EOFError, OSError):
            reply = f"its process {worker.ending()}"
            worker.kill()
        if isinstance(reply, Grade):
            return reply
        if reply not in self._reported and len(self._reported) < 20:
            self._reported.add(reply)
            log.warning("the grader failed on %r against %.80r: %s", response[-80:], problem.answer, reply)
        return Grade(0.0, "error")


def check_reward(settings: GradingConfig, problems: Sequence[Problem] = ()) -> FunctionSource:
    """Loads the user's function in a grader process, and tries it there on these problems, with their golds boxed."""
    if not settings.reward:
        return NO_FUNCTION
    (worker, source), faults = _start(settings, None, InputError), []
    try:
        for problem in problems:
            response = f"<think>\n<step>So.</step>\n</think>\n<answer>\\boxed{{{problem.answer}}}</answer>"
            worker.connection.send(("", problem, response))
            if not worker.connection.poll(settings.timeout) or isinstance(reply := worker.connection.recv(), Grade):
                return source  # a first call may be slow, and the run stops if all of them are
            faults.append(reply)
    except (EOFError, OSError):
        faults.append(f"its process {worker.ending()}")
    finally:
        worker.kill()
    if faults:
        raise InputError(
            f"grading.reward = {settings.reward!r} fails on every row that was tried ({faults[0]}): mend it"
        )
    return source


def _start(
    settings: GradingConfig, known: FunctionSource | None, failure: type[Exception]
) -> tuple[Worker, FunctionSource]:
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    worker = Worker("tango_fast.grading.worker:serve", settings, known, env=env)
    try:
        reply = worker.connection.recv() if worker.connection.poll(_START_SECONDS) else "it hung"
    except (EOFError, OSError):
        reply = f"it {worker.ending()}"
    if isinstance(reply, str):  # scoring every answer 0 would train on noise
        worker.kill()
        raise failure(f"a grader did not start ({reply}): check grading.reward = {settings.reward!r}")
    return worker, reply
