"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

This only submits and collects. Whether an engine is awake to do the work is the scheduler's business.
"""

from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from dataclasses import dataclass
from typing import Any

from tango_fast.config import Role, RoleConfig
from tango_fast.engines.client import Engine
from tango_fast.grading.pool import Graders
from tango_fast.prompts import Prompter
from tango_fast.records import Attempt, Completion, Episode, Grade, Problem, Request, Solution, StepPlan, Tokens
from tango_fast.schedule import derive_seed


@dataclass(frozen=True)
class Voice:
    """How one role is asked and sampled."""

    settings: RoleConfig
    prompter: Prompter
    engine: Engine

    def sample(self, prompt: Tokens, seed: int) -> Future[Completion]:
        settings = self.settings
        return self.engine.submit(
            Request(prompt, seed, settings.max_response_tokens, settings.temperature, settings.top_p)
        )


@dataclass(frozen=True, eq=False)
class _OpenAttempt:
    solution: Solution
    grade: Future[Grade]
    verifier_prompt: Tokens | None
    verifications: tuple[Future[Completion], ...]


class Rollout:
    def __init__(
        self,
        plan: StepPlan,
        problems: Mapping[int, Problem],  # by their place in the step's batch
        voices: Mapping[Role, Voice],
        graders: Graders,
        seed: int,
    ) -> None:
        self._plan, self._problems, self._voices, self._graders, self._seed = plan, problems, voices, graders, seed
        generator = voices["generator"]
        self._prompts = {index: generator.prompter.ask_to_solve(p.question) for index, p in problems.items()}
        self._solving = {
            generator.sample(prompt, derive_seed(seed, plan.step, index, member)): (index, member)
            for index, prompt in self._prompts.items()
            for member in range(plan.solutions)
        }
        self._open: dict[int, dict[int, _OpenAttempt]] = {index: {} for index in problems}

    def solve(self) -> None:
        """Send each solution on to the graders and the verifier as it finishes. Returns after the last."""
        for future in as_completed(self._solving):
            index, member = self._solving[future]
            problem = self._problems[index]
            solution = self._voices["generator"].prompter.read_solution(future.result())
            grade = self._graders.submit(problem.answer, solution.text)
            prompt, verifications = None, []
            # With no steps to reward, a verification cannot change the generator's update.
            if self._plan.verifications and (solution.step_ends or self._plan.role == "verifier"):
                verifier = self._voices["verifier"]
                prompt = verifier.prompter.ask_to_verify(problem.question, solution.text)
                if len(prompt) <= verifier.settings.max_prompt_tokens:  # never cut: it goes unverified
                    for repeat in range(self._plan.verifications):
                        seed = derive_seed(self._seed, self._plan.step, index, member, repeat)
                        verifications.append(verifier.sample(prompt, seed))
            self._open[index][member] = _OpenAttempt(solution, grade, prompt, tuple(verifications))

    def labels(self) -> dict[int, bool]:
        """In a verifier step, after `solve`: the grade of each solution that is being verified."""
        only = {index: attempts[0] for index, attempts in self._open.items()}
        return {index: attempt.grade.result().correct for index, attempt in only.items() if attempt.verifications}

    def take(self, timeout: float | None) -> list[Episode]:
        """After `solve`: the episodes finished since the last call. A timeout of None waits for all."""
        unfinished = [future for index in self._open for future in self._futures(index) if not future.done()]
        if timeout is None:
            wait(unfinished)
        elif not self._finished():
            # With nothing of its own left, a rank blocks in the next exchange instead.
            wait(unfinished, timeout, FIRST_COMPLETED)
        return [self._close(index) for index in self._finished()]

    def _futures(self, index: int) -> list[Future[Any]]:
        attempts = self._open[index].values()
        return [attempt.grade for attempt in attempts] + [f for attempt in attempts for f in attempt.verifications]

    def _finished(self) -> list[int]:
        return [index for index in self._open if all(future.done() for future in self._futures(index))]

    def _close(self, index: int) -> Episode:
        attempts = []
        for _, attempt in sorted(self._open.pop(index).items()):
            verifications = tuple(
                self._voices["verifier"].prompter.read_verification(future.result(), attempt.solution)
                for future in attempt.verifications
            )
            attempts.append(Attempt(attempt.solution, attempt.grade.result(), attempt.verifier_prompt, verifications))
        return Episode(index, self._prompts[index], tuple(attempts))
