"""Grades solutions, splits them into steps, reads verdicts and labels steps. Users' code runs in worker processes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TypeVar

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import Check, Config
from tango_fast.errors import InputError
from tango_fast.grading.hook_calls import (
    HookCall,
    Reader,
    read_grade,
    read_labels,
    read_score,
    read_steps,
    read_user_verdict,
)
from tango_fast.grading.pool import Pool
from tango_fast.grading.worker import Failure
from tango_fast.records import NEEDS_CORRECT, Grade, ParsedSolution, Problem, StepLabels, Verdict, Verification
from tango_fast.runtime.trace import Trace
from tango_fast.text.parsing import answer_boxes, join_steps, parse_solution, read_verdict, solution_format

T = TypeVar("T")
_LABELLING_TIMEOUT_SHARE = 0.25  # Labelling a batch may take this share of `run.timeout`, so no rank seems to hang.
# The user's functions are first tried on these two verifications.
_UNREADABLE = "I cannot tell."
_PASSED_STEP = "<step>\\boxed{CORRECT}</step>"
_PASSING = "<step_verification>%s</step_verification><final_verification>\\boxed{CORRECT}</final_verification>"
_NO_PROBLEM = Problem("", "")  # A function that splits a text must not see the reference answer.


class Graders:
    """Process pools for the reward, and for the user's functions that split solutions, or read or reward verifications.

    `hooks` defaults to those of the config that inference needs. Any that have no source yet are loaded now, and
    `self.hooks` has their sources.
    """

    def __init__(self, config: Config, hooks: Hooks | None = None, trace: Trace | None = None) -> None:
        hooks = hooks or config.hooks.for_inference()
        self._style = config.generator.step_style
        with ExitStack() as stack:

            def start(hook: Hook, read: Reader[T], on_failure: Callable[[Failure, HookCall], T]) -> Pool[T]:
                return stack.enter_context(closing(Pool(config.grading, hook, read, on_failure, trace)))

            self._rewards = start(hooks.reward, read_grade, _failed_grade)
            self._steps = start(hooks.step_style, read_steps, lambda _, call: ParsedSolution(call.response, (), True))
            self._verdicts = start(hooks.verdict, read_user_verdict, lambda *_: Verdict(None, None, 0.0, failed=True))
            self._verifier_rewards = start(hooks.verifier_reward, read_score, _failed_grade)
            self.close = stack.pop_all().close
        self.hooks = replace(
            hooks,
            reward=self._rewards.hook,
            step_style=self._steps.hook,
            verdict=self._verdicts.hook,
            verifier_reward=self._verifier_rewards.hook,
        )

    def grade(self, problem: Problem, response: str | ParsedSolution, check: Check = "") -> Future[Grade]:
        """Grade a response with the reward, or with the built-in `check` of a benchmark if one is given."""
        text = response if isinstance(response, str) else response.text
        if (check or not self.hooks.reward) and not answer_boxes(text):
            return _ready(Grade(0.0, "no_answer"))
        if check or not self.hooks.reward.takes("steps"):
            return self._rewards.submit(HookCall(problem, text, check))
        parsed = self.parse(response).result() if isinstance(response, str) else response
        if parsed.failed:  # The reward would score a solution without its steps.
            return _ready(Grade(0.0, "error"))
        return self._rewards.submit(HookCall(problem, text, steps=parsed.step_texts))

    def parse(self, text: str) -> Future[ParsedSolution]:
        """Split a model's solution into steps, by the user's function or the built-in `generator.step_style`."""
        if self.hooks.step_style:
            return self._steps.submit(HookCall(_NO_PROBLEM, text))
        return _ready(parse_solution(text, self._style))

    def parse_given(self, text: str) -> ParsedSolution:
        """Split a solution that a person gave. If it has step tags, those are kept, and no user's function is asked."""
        return parse_solution(text, self._style) if parse_solution(text, "tags").steps else self.parse(text).result()

    def tag_steps(self, text: str) -> str:
        """Return a given solution with tags around the steps that the user's function finds, if it needs any."""
        if not self.hooks.step_style or parse_solution(text, "tags").steps:
            return text
        return join_steps(self.parse(text).result().step_texts, self._style)

    def read_verdict(
        self, problem: Problem, solution: ParsedSolution, verification: str, per_token: Mapping[str, object] = {}
    ) -> Future[Verdict]:
        """Read the judgements from a verification of this solution, by the user's function or the built-in format.

        `per_token` has the verification's `logprobs` and `tokens`, if the user's function names them.
        """
        if self.hooks.verdict:
            return self._verdicts.submit(HookCall(problem, verification, steps=solution.step_texts, more=per_token))
        return _ready(read_verdict(verification, len(solution.steps), solution_format(solution, self._style)))

    def reward_verification(
        self, problem: Problem, solution: ParsedSolution, label: bool, verification: Verification
    ) -> Future[Grade]:
        """Call `verifier.reward` on a verification of this solution. `label` says whether the solution is right."""
        call = _verifier_reward_call(problem, solution, label, verification.text, verification.verdict)
        return self._verifier_rewards.submit(call)

    def try_hooks(self, solutions: Iterable[tuple[Problem, str]], needs_labels: bool = False) -> None:
        """Refuse a function of the user's that fails on all of these solutions, whose steps are tagged."""
        solutions = list(solutions)
        texts = (HookCall(_NO_PROBLEM, text) for _, text in solutions)
        self._steps.refuse_if_all_fail(texts, "it must return parts of the response, in order")
        parsed = [(problem, parse_solution(text, "tags")) for problem, text in solutions]
        per_token = {"tokens": list(_UNREADABLE), "logprobs": [-1.0] * len(_UNREADABLE)}
        calls = (HookCall(problem, _UNREADABLE, steps=steps.step_texts, more=per_token) for problem, steps in parsed)
        self._verdicts.refuse_if_all_fail(calls, "it must return a judgement for each step, or None")
        self._verifier_rewards.refuse_if_all_fail(_trial_verifications(parsed), "it must return a number")
        self.try_reward(solutions, "fix it", needs_labels)

    def try_reward(self, solutions: Iterable[tuple[Problem, str]], remedy: str, needs_labels: bool) -> None:
        """Refuse a reward that fails on all of these solutions. With `needs_labels` it must say which are right."""
        takes_steps = self.hooks.reward.takes("steps")
        calls = (
            HookCall(problem, text, steps=self.parse(text).result().step_texts if takes_steps else ())
            for problem, text in solutions
        )
        grade = self._rewards.refuse_if_all_fail(calls, remedy)
        if needs_labels and grade and grade.is_ambiguous:
            raise InputError(f"grading.reward gave the score {grade.reward:g}, {NEEDS_CORRECT}")


class StepLabellers(Pool[StepLabels | None]):
    """A pool for `eval.step_labels`, the user's ground truth about steps. Its labels affect only metrics."""

    def __init__(self, config: Config, hook: Hook | None = None) -> None:
        super().__init__(config.grading, hook or config.hooks.step_labels, read_labels, lambda *_: None)
        self._seconds = _LABELLING_TIMEOUT_SHARE * config.run.timeout

    def label(self, solutions: Sequence[tuple[Problem, ParsedSolution]]) -> list[StepLabels | None]:
        """Return each solution's step labels, or None where the function failed or there was no time left for it."""
        calls = (HookCall(problem, solution.text, steps=solution.step_texts) for problem, solution in solutions)
        futures: list[Future[StepLabels | None]] = [self.submit(call) if call.steps else _ready(()) for call in calls]
        done, late = wait(futures, self._seconds)
        for future in late:
            future.cancel()
        return [future.result() if future in done and not future.exception() else None for future in futures]

    def try_hook(self, solutions: Iterable[tuple[Problem, str]]) -> None:
        """Refuse a function that fails on all of these solutions, whose steps are tagged."""
        calls = (HookCall(problem, text, steps=parse_solution(text, "tags").step_texts) for problem, text in solutions)
        remedy = "it must return true, false or None for each step, and None for one that it cannot read"
        self.refuse_if_all_fail(calls, remedy)


def inspect_grading_hooks(config: Config) -> Hooks:
    """Load the functions that `Graders` would run, and return the config's hooks with their sources."""
    with closing(Graders(config)) as graders:
        return graders.hooks


def _failed_grade(failure: Failure, _: HookCall) -> Grade:
    return Grade(0.0, failure.status)


def _verifier_reward_call(
    problem: Problem, solution: ParsedSolution, label: bool, verification: str, verdict: Verdict
) -> HookCall:
    more = {
        "judgements": verdict.soft_judgements and list(verdict.soft_judgements),
        "final": verdict.soft_final,
        "format_score": verdict.format_score,
        "label": label,
        "solution": solution.text,
    }
    return HookCall(problem, verification, steps=solution.step_texts, more=more)


def _trial_verifications(solutions: Iterable[tuple[Problem, ParsedSolution]]) -> Iterator[HookCall]:
    """Yield calls of the verifier's reward on a passing and on an unreadable verification of each solution."""
    for problem, solution in solutions:
        for text in (_PASSING % (_PASSED_STEP * len(solution.steps)), _UNREADABLE):
            yield _verifier_reward_call(problem, solution, True, text, read_verdict(text, len(solution.steps), 1.0))


def _ready(value: T) -> Future[T]:
    """Return a future that already has this result."""
    future: Future[T] = Future()
    future.set_result(value)
    return future
