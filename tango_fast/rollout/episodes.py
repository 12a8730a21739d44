"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

Each solution goes on to be graded and verified as soon as it is finished, which `Rollout._make_attempt` shows. All of a
Rollout runs on the event loop, and requests.py takes its requests to the engines.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm import group_filter
from tango_fast.algorithm.schedule import is_verified, request_seed
from tango_fast.config.schema import Config, Role, RoleConfig
from tango_fast.engines.shard import EngineShard
from tango_fast.grading.graders import Graders
from tango_fast.plan import Plan
from tango_fast.records import (
    Attempt,
    Completion,
    Episode,
    FinishedEpisodes,
    Grade,
    ParsedSolution,
    Problem,
    Request,
    Solution,
    StepPlan,
    Tokens,
    Verification,
)
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.requests import RequestTable, request_key
from tango_fast.text.parsing import VERIFICATION_END
from tango_fast.text.prompts import Prompter


@dataclass(frozen=True)
class Sampler:
    """One role's sampling settings, prompter and engine."""

    settings: RoleConfig
    prompter: Prompter
    engine: EngineShard | None  # Under `schedule.split` a rank may have only the other role's engine.

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        """Return a request with this role's sampling settings. Earlier steps have priority."""
        role = self.settings
        return Request(prompt, seed, role.max_response_tokens, role.temperature, role.top_p, stop, priority=step)


@dataclass(frozen=True)
class RolloutWorkers:
    """What all of a rank's rollouts share."""

    samplers: dict[Role, Sampler]
    graders: Graders
    loop: EventLoop
    # Given a step and 0, this returns the step's problems. 1, 2, … give the further batches that filtering may need.
    batch_at: Callable[[int, int], Sequence[Problem]]
    stored: Mapping[int, Completion] = field(default_factory=dict)  # A checkpoint had sampled these ahead.

    @property
    def engines(self) -> dict[Role, EngineShard]:
        return {role: sampler.engine for role, sampler in self.samplers.items() if sampler.engine}


class _Candidate(NamedTuple):
    """A problem that is being solved. Under `algorithm.keep_accuracy` it may not be kept for the batch."""

    problem: Problem
    prompt: Tokens
    solving: list[asyncio.Task[tuple[Solution, Future[Grade]]]]

    def graded_attempts(self) -> tuple[Attempt, ...]:
        results = (task.result() for task in self.solving)
        return tuple(Attempt(solution, grade.result()) for solution, grade in results)


class Rollout:
    """Samples the episodes of one step, for the problems that this rank owns, if it leads a generator engine.

    A problem has a `number` among the step's candidates, and once it is kept, an `index` in the batch. The two are
    equal unless groups are filtered. `member` counts the solutions of one problem.
    """

    def __init__(
        self, config: Config, step_plan: StepPlan, placement: Plan, workers: RolloutWorkers, requests: RequestTable
    ) -> None:
        self.unfinished = 0  # This counts episodes, or while filtering, the candidates that are not yet graded.
        self._config = config
        self._step_plan = step_plan
        self._step = step_plan.step
        self._rank_for = placement.rank_for
        self._is_split = placement.split
        self._workers = workers
        self._requests = requests
        self._batch = cache(partial(workers.batch_at, self._step))
        self._unsampled = dict.fromkeys(workers.samplers, 0)  # This many attempts may still need each role's engine.
        self._grades: dict[int, Future[Grade]] = {}  # When the verifier trains, these are its labels, by batch index.
        self._finished: list[Episode] = []
        self._dropped: list[Episode] = []
        self._candidates: dict[int, _Candidate] = {}
        self._is_filtering = step_plan.role == "generator" and config.algorithm.filters_groups

    def start(self) -> None:
        """Request the solutions of the step's problems. Grading and verifying follow as each solution finishes."""
        self._request_solutions(range(self._config.algorithm.problems))
        if not self._is_filtering:
            for number in self._candidates:
                self._keep_candidate(number, index=number)

    def busy_roles(self) -> set[Role]:
        """Return the roles whose engines have started this step, and have or may yet get its requests."""
        needed = {role for role, attempts in self._unsampled.items() if attempts or self._is_filtering}
        return {role for role in needed if self._requests.is_released(role, self._step)}

    def take_finished(self) -> FinishedEpisodes:
        """Return the episodes that have finished since the last call."""
        labels = None
        if not self._unsampled["generator"] and all(grade.done() for grade in self._grades.values()):
            labels = {index: grade.result().correct for index, grade in self._grades.items() if grade.result().known}
        finished = FinishedEpisodes(self._finished, labels, self._dropped)
        self._finished = []
        self._dropped = []
        return finished

    def is_grading_candidates(self) -> bool:
        return self._is_filtering and bool(self.unfinished) and self._requests.is_released("generator", self._step)

    def accuracies(self) -> dict[int, float] | None:
        """Return the accuracy of each of this rank's candidates, once all are graded and the batch is being filled.

        A failed call is no label. A group that has no label gets NaN, which no range keeps.
        """
        if not self._is_filtering or self.unfinished:
            return None
        return {
            episode.index: fmean([a.grade.correct for a in episode.attempts if a.grade.known] or [math.nan])
            for episode in self.graded_candidates()
        }

    def graded_candidates(self) -> list[Episode]:
        """Return this rank's candidates as episodes with grades but no verifications, indexed by their numbers."""
        return [
            Episode(number, candidate.problem, candidate.prompt, candidate.graded_attempts())
            for number, candidate in self._candidates.items()
        ]

    def filter_candidates(self, accuracies: Mapping[int, float]) -> None:
        """Given every rank's accuracies, sample more candidates, or go on to verify those that fill the batch."""
        algorithm = self._config.algorithm
        more = group_filter.next_candidates(algorithm, accuracies, self._step)
        if more:
            self._request_solutions(more)
            return
        indices = {number: index for index, number in enumerate(group_filter.kept_candidates(algorithm, accuracies))}
        for episode in self.graded_candidates():
            if episode.index in indices:
                self._keep_candidate(episode.index, indices[episode.index])
            else:
                self._dropped.append(episode)
        self._is_filtering = False

    def _request_solutions(self, numbers: range) -> None:
        """Start solving and grading those of these candidate problems that this rank owns."""
        sampler = self._workers.samplers["generator"]
        loop = self._workers.loop
        for number in numbers:
            if self._rank_for("generator", number) != self._requests.rank:
                continue
            refill, position = divmod(number, self._config.algorithm.problems)
            problem = self._batch(refill)[position]
            prompt = sampler.prompter.build_solve_prompt(problem)
            solving = []
            for member in range(self._step_plan.solutions):
                seed = request_seed(self._config, self._step, number, member)
                sampling = self._sample("generator", self._requests.rank, sampler.request(prompt, seed, self._step, ""))
                solving.append(loop.spawn(self._parse_and_grade(problem, sampling)))
            self._candidates[number] = _Candidate(problem, prompt, solving)
            if self._is_filtering:
                self.unfinished += 1
                loop.spawn(self._await_grades(self._candidates[number]))

    async def _parse_and_grade(
        self, problem: Problem, sampling: Awaitable[Completion]
    ) -> tuple[Solution, Future[Grade]]:
        """Wait for a sample, split it into steps, and send it to the graders without waiting for its grade."""
        prompter = self._workers.samplers["generator"].prompter
        completion = await sampling
        parsed = await _result_of(self._workers.graders.parse(prompter.read(completion)))
        return prompter.read_solution(completion, parsed), self._workers.graders.grade(problem, parsed)

    async def _await_grades(self, candidate: _Candidate) -> None:
        for task in candidate.solving:
            _, grade = await task
            await asyncio.wrap_future(grade)
        self.unfinished -= 1
        self._workers.loop.notify()

    def _keep_candidate(self, number: int, index: int) -> None:
        """Make a candidate the episode at `index` of the batch."""
        self.unfinished += 1
        for role in self._unsampled:
            self._unsampled[role] += self._step_plan.solutions
        self._workers.loop.spawn(self._make_episode(index, self._candidates[number]))

    async def _make_episode(self, index: int, candidate: _Candidate) -> None:
        members = range(self._step_plan.solutions)
        attempts = await asyncio.gather(*(self._make_attempt(index, member, candidate) for member in members))
        self._finished.append(Episode(index, candidate.problem, candidate.prompt, tuple(attempts)))
        self.unfinished -= 1
        self._workers.loop.notify()

    async def _make_attempt(self, index: int, member: int, candidate: _Candidate) -> Attempt:
        """Wait for one solution of a problem, have it verified if the step calls for that, and wait for its grade."""
        solution, grade = await candidate.solving[member]
        prompt = None
        verifying = []
        has_steps_to_judge = solution.step_ends or self._step_plan.role == "verifier"
        if has_steps_to_judge and is_verified(self._config, self._step_plan, index):
            sampler = self._workers.samplers["verifier"]
            prompt = sampler.prompter.build_verify_prompt(candidate.problem, solution.parsed)
            if len(prompt) <= sampler.settings.max_prompt_tokens:  # A prompt is never truncated.
                for verification in range(self._step_plan.verifications):
                    seed = request_seed(self._config, self._step, index, member, verification)
                    verifying.append(self._request_verification(index, prompt, seed, candidate.problem, solution))
                if self._step_plan.role == "verifier":
                    self._grades[index] = grade
        # The verifier's engine may wake as soon as the generator's is idle, so its requests must be made before this.
        self._mark_sampled("generator")
        verifications = tuple(await asyncio.gather(*verifying))
        if "verifier" in self._unsampled:
            self._mark_sampled("verifier")
        attempt = Attempt(solution, await asyncio.wrap_future(grade), prompt, verifications)
        if self._step_plan.role == "verifier" and self._config.verifier.reward and attempt.grade.known:
            return await self._reward_verifications(candidate.problem, attempt)
        return attempt

    async def _reward_verifications(self, problem: Problem, attempt: Attempt) -> Attempt:
        """Return the attempt with the grade that `verifier.reward` gives each verification whose verdict was read."""
        reward = partial(
            self._workers.graders.reward_verification, problem, attempt.solution.parsed, attempt.grade.correct
        )

        async def with_grade(verification: Verification) -> Verification:
            if verification.verdict.failed:
                return verification
            return replace(verification, grade=await asyncio.wrap_future(reward(verification)))

        return replace(attempt, verifications=tuple(await asyncio.gather(*map(with_grade, attempt.verifications))))

    def _request_verification(
        self, index: int, prompt: Tokens, seed: int, problem: Problem, solution: Solution
    ) -> Awaitable[Verification]:
        """Request one verification at once, and return an awaitable that reads its verdict."""
        sampler = self._workers.samplers["verifier"]
        # A generator step reads only the judgements, which nothing after the two blocks can change.
        stop = VERIFICATION_END if self._step_plan.role == "generator" and not self._config.verifier.verdict else ""
        rank = self._rank_for("verifier", index) if self._is_split else self._requests.rank
        request = sampler.request(prompt, seed, self._step, stop)
        sampling = self._sample("verifier", rank, request, stop)

        async def read_verdict() -> Verification:
            completion = await sampling
            numbers = count(1)
            while stop and (rest := sampler.prompter.continue_verification(request, completion, next(numbers))):
                completion = completion.followed_by(await self._sample("verifier", rank, rest))
            verification = sampler.prompter.read_verification(completion, solution)
            if not self._config.verifier.verdict:
                return verification
            graders = self._workers.graders
            per_token = sampler.prompter.describe_tokens(completion, graders.hooks.verdict)
            reading = graders.read_verdict(problem, solution.parsed, verification.text, per_token)
            return replace(verification, verdict=await asyncio.wrap_future(reading))

        return read_verdict()

    def _sample(self, role: Role, rank: int, request: Request, stop: str = "") -> Awaitable[Completion]:
        return self._requests.add(role, self._step, request, request_key(role, request, stop), rank)

    def _mark_sampled(self, role: Role) -> None:
        """Record that one attempt no longer needs the role's engine."""
        self._unsampled[role] -= 1
        if not self._unsampled[role]:
            self._workers.loop.notify()


async def _result_of(future: Future[ParsedSolution]) -> ParsedSolution:
    """Await a future, but without yielding to other tasks if it is already done."""
    return future.result() if future.done() else await asyncio.wrap_future(future)
