"""What is asked of a solution outside the trainer's process: its grade, its steps, its verdict and its labels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from typing import TypeVar

from tango_fast.config.schema import Check, Config
from tango_fast.errors import InputError
from tango_fast.grading.pool import Pool
from tango_fast.grading.worker import (
    Asked,
    Failure,
    Reader,
    read_grade,
    read_labels,
    read_own_verdict,
    read_steps,
    takes_steps,
)
from tango_fast.records import NEEDS_CORRECT, Grade, Problem, StepLabels, Verdict
from tango_fast.runtime.functions import FunctionSource
from tango_fast.runtime.trace import Trace
from tango_fast.text.parsing import Stepped, answer_boxes, read_verdict, step_texts

T = TypeVar("T")
_SHARE_OF_TIMEOUT = 0.25  # that a batch's labels may take, so that no rank gives up on another
_NO_PROBLEM = Problem("", "")  # what cuts or reads a text must not see the gold


class Graders:
    """The reward, and any functions of the user's that cut a solution into steps or read a verification."""

    def __init__(self, config: Config, known: Mapping[str, FunctionSource] = {}, trace: Trace | None = None) -> None:
        self._style = config.generator.step_style
        with ExitStack() as stack:

            def pool(key: str, read: Reader[T], failed: Callable[[Failure, Asked], T]) -> Pool[T]:
                return stack.enter_context(closing(Pool(config, key, read, failed, known.get(key), trace)))

            self._rewards = pool("grading.reward", read_grade, lambda failure, _: Grade(0.0, failure.status))
            self._cutters = pool("generator.step_style", read_steps, _uncut)
            self._readers = pool("verifier.verdict", read_own_verdict, lambda *_: Verdict(None, None, 0.0, failed=True))
            self.close = stack.pop_all().close
        self.source = self._rewards.source
        self.sources = {
            "grading.reward": self.source,
            "generator.step_style": self._cutters.source,
            "verifier.verdict": self._readers.source,
        }

    def submit(self, problem: Problem, response: str, check: Check = "") -> Future[Grade]:
        if (check or not self._rewards.function) and not answer_boxes(response):
            return _done(Grade(0.0, "no_answer"))
        if takes_steps(self.source) and not check:
            response = self.cut(response).result()
            if getattr(response, "failed", False):  # The reward would score a solution without its steps.
                return _done(Grade(0.0, "error"))
        return self._rewards.ask(self._asked(problem, response, check))

    def cut(self, solution: str) -> Future[str]:
        """The same text, in which `solution_steps` finds the steps of the user's function, if there is one."""
        if isinstance(solution, Stepped) or not self._cutters.function:
            return _done(solution)
        return self._cutters.ask(Asked(_NO_PROBLEM, solution))

    def cut_given(self, solution: str) -> str:
        """One that a person has cut stays so."""
        return solution if step_texts(solution, "tags") else self.cut(solution).result()

    def read(self, verification: str, steps: Sequence[str], solution_format: float = 1.0) -> Future[Verdict]:
        if not self._readers.function:
            return _done(read_verdict(verification, len(steps), solution_format))
        return self._readers.ask(Asked(_NO_PROBLEM, verification, steps=steps))

    def try_on(self, solutions: Iterable[tuple[Problem, str]], needs_labels: bool = False) -> None:
        """Refuse a function of the user's that fails on all of these solutions."""
        solutions = list(solutions)
        texts = (Asked(_NO_PROBLEM, text) for _, text in solutions)
        self._cutters.refuse_if_all_fail(texts, "it must return parts of the response, in order")
        unreadable = Asked(_NO_PROBLEM, "I cannot tell.", steps=["First this.", "Then that."])
        self._readers.refuse_if_all_fail([unreadable], "it must return a judgement for each step, or None")
        self.try_reward(solutions, "fix it", needs_labels)

    def try_reward(self, solutions: Iterable[tuple[Problem, str]], remedy: str, needs_labels: bool) -> None:
        grade = self._rewards.refuse_if_all_fail((self._asked(*solution) for solution in solutions), remedy)
        if needs_labels and grade and grade.is_ambiguous:
            raise InputError(f"grading.reward gave the score {grade.reward:g}, {NEEDS_CORRECT}")

    def _asked(self, problem: Problem, response: str, check: Check = "") -> Asked:
        wanted = takes_steps(self.source) and not check
        steps = step_texts(self.cut(response).result(), self._style) if wanted else ()
        return Asked(problem, str(response), check, steps)


def _done(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def _uncut(_: Failure, asked: Asked) -> str:
    text = Stepped(asked.response)
    text.failed = True
    return text


class StepLabellers(Pool[StepLabels | None]):
    """`eval.step_labels`: the user's own truth about a solution's steps. It is for measuring; no reward reads it."""

    def __init__(self, config: Config, source: FunctionSource | None = None) -> None:
        super().__init__(config, "eval.step_labels", read_labels, lambda *_: None, source)
        self._style = config.generator.step_style
        self._seconds = _SHARE_OF_TIMEOUT * config.run.timeout

    def label(self, solutions: Sequence[tuple[Problem, str]]) -> list[StepLabels | None]:
        """None where the function failed, or there was no time left for it."""
        calls = (Asked(problem, str(text), steps=step_texts(text, self._style)) for problem, text in solutions)
        futures: list[Future[StepLabels | None]] = [self.ask(asked) if asked.steps else _done(()) for asked in calls]
        done, late = wait(futures, self._seconds)
        for future in late:
            future.cancel()
        return [future.result() if future in done and not future.exception() else None for future in futures]

    def try_on(self, solutions: Iterable[tuple[Problem, str]]) -> None:
        calls = (Asked(problem, text, steps=step_texts(text, "tags")) for problem, text in solutions)
        self.refuse_if_all_fail(
            calls, "it must return true, false or None for each step, and None for one that it cannot read"
        )


def reward_of(config: Config) -> FunctionSource:
    with closing(Graders(config)) as graders:
        return graders.source
