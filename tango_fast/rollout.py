"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

Each solution goes its own way, on the feeder's thread, as soon as it is finished. When each role may
start, and whether its engine is awake, is the scheduler's business.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from tango_fast.config import Config, Role, RoleConfig
from tango_fast.engines.client import Engine
from tango_fast.feeder import Feeder, Task
from tango_fast.grading.pool import Graders
from tango_fast.parsing import VERIFICATION_END
from tango_fast.prompts import Prompter
from tango_fast.records import Attempt, Completion, Episode, Grade, Problem, Request, Solution, StepPlan, Tokens
from tango_fast.schedule import chance, derive_seed


@dataclass(frozen=True)
class Voice:
    """How one role is asked and sampled."""

    settings: RoleConfig
    prompter: Prompter
    engine: Engine

    def sample(self, prompt: Tokens, seed: int, step: int, stop: str = "") -> Future[Completion]:
        s = self.settings
        return self.engine.submit(Request(prompt, seed, s.max_response_tokens, s.temperature, s.top_p, stop, step))


@dataclass(frozen=True)
class Crew:
    voices: dict[Role, Voice]
    graders: Graders
    feeder: Feeder


class Rollout:
    """`problems` are keyed by their place in the step's batch. `stored` is what a checkpoint had sampled ahead."""

    def __init__(
        self,
        config: Config,
        plan: StepPlan,
        problems: Mapping[int, Problem],
        crew: Crew,
        stored: Mapping[int, Completion],
    ) -> None:
        self._stored, self.requested = stored, dict[int, Future[Completion]]()
        self._config, self._plan, self._problems, self._crew = config, plan, problems, crew
        self._prompts = {i: crew.voices["generator"].prompter.ask_to_solve(p.question) for i, p in problems.items()}
        self._may_start: dict[Role, Future[None]] = {role: Future() for role in crew.voices}
        self._unsampled = dict.fromkeys(crew.voices, len(problems) * plan.solutions)  # attempts that may need the role
        self._grades: list[Future[Grade]] = []
        self._labels: dict[int, Future[Grade]] = {}
        self._attempts: dict[int, dict[int, Attempt]] = {index: {} for index in problems}
        self._finished: deque[Episode] = deque()
        for index in problems:
            for member in range(plan.solutions):
                crew.feeder.start(self._attempt(index, member))

    def start(self, role: Role) -> None:
        """The role's engine now holds the weights that this step is to sample from."""
        self._may_start[role].set_result(None)

    def busy(self) -> set[Role]:
        """The started roles whose engines have, or may yet get, requests of this step."""
        return {role for role, left in self._unsampled.items() if left and self._may_start[role].done()}

    def in_flight(self) -> bool:
        return bool(self.busy()) or not all(grade.done() for grade in self._grades)

    def labels(self) -> dict[int, bool] | None:
        """For a verifier step: the grade of each solution that is being verified, once all are known."""
        if self._unsampled["generator"] or not all(grade.done() for grade in self._labels.values()):
            return None
        return {index: grade.result().correct for index, grade in self._labels.items()}

    def take(self) -> list[Episode]:
        """The episodes finished since the last call."""
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def _attempt(self, index: int, member: int) -> Task:
        plan, problem, generator = self._plan, self._problems[index], self._crew.voices["generator"]
        place = self._config.run.seed, plan.step, index, member
        yield self._may_start["generator"]
        completion = yield self._sample("generator", self._prompts[index], derive_seed(*place))
        solution = generator.prompter.read_solution(completion)
        self._grades.append(grade := self._crew.graders.submit(problem.answer, solution.text, problem.question))

        verifier, verifications = self._crew.voices.get("verifier"), []
        prompt = None
        if verifier and self._worth_verifying(index, solution):
            prompt = verifier.prompter.ask_to_verify(problem.question, solution.text)
        if verifier and prompt is not None and len(prompt) <= verifier.settings.max_prompt_tokens:  # never cut
            self._labels[index] = grade
            self._sampled("generator")
            yield self._may_start["verifier"]
            # A generator step reads only the judgements, which nothing after the two blocks can change.
            stop = VERIFICATION_END if plan.role == "generator" else ""
            seeds = [derive_seed(*place, repeat) for repeat in range(plan.verifications)]
            for seed, future in [(seed, self._sample("verifier", prompt, seed, stop)) for seed in seeds]:
                completion = yield future
                if stop and verifier.prompter.cut_too_soon(completion):
                    completion = yield self._sample("verifier", prompt, seed)
                verifications.append(verifier.prompter.read_verification(completion, solution))
        else:
            self._sampled("generator")
        if verifier:
            self._sampled("verifier")
        self._finish(index, member, Attempt(solution, (yield grade), prompt, tuple(verifications)))

    def _sample(self, role: Role, prompt: Tokens, seed: int, stop: str = "") -> Future[Completion]:
        key, future = derive_seed(role, seed, stop, zlib.crc32(prompt.tobytes())), Future[Completion]()
        if key in self._stored:
            future.set_result(self._stored[key])
        else:
            future = self._crew.voices[role].sample(prompt, seed, self._plan.step, stop)
        self.requested[key] = future
        return future

    def _worth_verifying(self, index: int, solution: Solution) -> bool:
        plan, config = self._plan, self._config
        if plan.role == "verifier":
            return True
        chosen = chance(config.algorithm.verify_share, config.run.seed, "verify", plan.step, index)
        return chosen and bool(plan.verifications and solution.step_ends)  # with no steps there is nothing to reward

    def _sampled(self, role: Role) -> None:
        self._unsampled[role] -= 1
        if not self._unsampled[role]:
            self._crew.feeder.notify()

    def _finish(self, index: int, member: int, attempt: Attempt) -> None:
        attempts = self._attempts[index]
        attempts[member] = attempt
        if len(attempts) == self._plan.solutions:
            self._finished.append(Episode(index, self._prompts[index], tuple(attempts[m] for m in sorted(attempts))))
            self._crew.feeder.notify()
