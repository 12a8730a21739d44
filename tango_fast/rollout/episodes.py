"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

Each solution goes its own way as soon as it is finished: read `_attempt`. All of a Rollout lives on the event loop,
and requests.py takes its requests to the engines.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm import group_filter
from tango_fast.algorithm.schedule import derive_seed, seeded_chance
from tango_fast.config.schema import Config, Role, RoleConfig
from tango_fast.engines.client import Engine
from tango_fast.grading.graders import Graders
from tango_fast.plan import Plan
from tango_fast.records import (
    Attempt,
    Completion,
    Episode,
    FinishedEpisodes,
    Grade,
    Problem,
    Request,
    Solution,
    StepPlan,
    Tokens,
    Verification,
)
from tango_fast.rollout.event_loop import EventLoop
from tango_fast.rollout.requests import RequestTable, key_of
from tango_fast.text.parsing import VERIFICATION_END, step_texts
from tango_fast.text.prompts import Prompter


@dataclass(frozen=True)
class Sampler:
    """How one role is asked and sampled."""

    settings: RoleConfig
    prompter: Prompter
    engine: Engine | None  # Under `schedule.split` a rank may have only the other role's.

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        role = self.settings
        return Request(prompt, seed, role.max_response_tokens, role.temperature, role.top_p, stop, priority=step)


@dataclass(frozen=True)
class RolloutWorkers:
    samplers: dict[Role, Sampler]
    graders: Graders
    loop: EventLoop
    stored: Mapping[int, Completion]  # what a checkpoint had sampled ahead, by request

    @property
    def engines(self) -> dict[Role, Engine]:
        return {role: sampler.engine for role, sampler in self.samplers.items() if sampler.engine}


Batches = Callable[[int, int], Sequence[Problem]]  # a step's problems; after 0, those of each further batch


class _Solved(NamedTuple):
    solution: Solution
    grade: Future[Grade]


class _Candidate(NamedTuple):
    """A problem that is being solved. Under `algorithm.keep_accuracy` it may not be kept for the batch."""

    problem: Problem
    prompt: Tokens
    solving: list[asyncio.Task[_Solved]]

    def graded(self) -> tuple[Attempt, ...]:
        solved = [task.result() for task in self.solving]
        return tuple(Attempt(each.solution, each.grade.result(), None, ()) for each in solved)


class Rollout:
    """Of the problems that this rank owns. A rank that only verifies has none."""

    def __init__(
        self,
        config: Config,
        plan: StepPlan,
        batch_at: Batches,
        placement: Plan,
        rank: int,
        workers: RolloutWorkers,
        requests: RequestTable,
    ) -> None:
        self._config = config
        self._plan = plan
        self._rank = rank
        self._placement = placement
        self._workers = workers
        self._requests = requests
        self._batch = cache(partial(batch_at, plan.step))
        self._unsampled = dict.fromkeys(workers.samplers, 0)  # attempts that may still need the role
        self._labels: dict[int, Future[Grade]] = {}
        self._finished: list[Episode] = []
        self._dropped: list[Episode] = []
        self._candidates: dict[int, _Candidate] = {}
        self._filtering = plan.role == "generator" and config.algorithm.filters_groups
        self.unfinished = 0  # episodes, or while filtering candidates
        self._solve_all(range(config.algorithm.problems))
        if not self._filtering:
            for index in self._candidates:
                self._keep(index, index)

    def busy(self) -> set[Role]:
        """The released roles whose engines have, or may yet get, requests of this step."""
        needed = {role for role, left in self._unsampled.items() if left or self._filtering}
        return {role for role in needed if self._requests.is_released(role, self._plan.step)}

    def take(self) -> FinishedEpisodes:
        labels = None
        if not self._unsampled["generator"] and all(grade.done() for grade in self._labels.values()):
            labels = {index: grade.result().correct for index, grade in self._labels.items() if grade.result().known}
        arrived = FinishedEpisodes(self._finished, labels, self._dropped)
        self._finished = []
        self._dropped = []
        return arrived

    def is_grading_candidates(self) -> bool:
        return self._filtering and bool(self.unfinished) and self._requests.is_released("generator", self._plan.step)

    def accuracies(self) -> dict[int, float] | None:
        """Return the accuracy of each of this rank's candidates, once all are graded and the batch is being filled.

        A failed call is no label. A group that has no label gets NaN, which no range keeps.
        """
        if not self._filtering or self.unfinished:
            return None
        return {
            episode.index: fmean([a.grade.correct for a in episode.attempts if a.grade.known] or [math.nan])
            for episode in self.graded_candidates()
        }

    def graded_candidates(self) -> list[Episode]:
        candidates = self._candidates.items()
        return [Episode(number, own.problem, own.prompt, own.graded()) for number, own in candidates]

    def filter(self, accuracies: Mapping[int, float]) -> None:
        """Given every rank's, sample more candidates, or go on with those that are kept. Only they are verified."""
        more = group_filter.next_candidates(self._config.algorithm, accuracies, self._plan.step)
        if more:
            self._solve_all(more)
            return
        places = {number: index for index, number in enumerate(group_filter.kept(self._config.algorithm, accuracies))}
        for episode in self.graded_candidates():
            if episode.index in places:
                self._keep(episode.index, places[episode.index])
            else:
                self._dropped.append(episode)
        self._filtering = False

    def _solve_all(self, numbers: range) -> None:
        loop = self._workers.loop
        for number in numbers:
            if self._placement.rank_for("generator", number) != self._rank:
                continue
            refill, place = divmod(number, self._config.algorithm.problems)
            problem = self._batch(refill)[place]
            prompt = self._prompter("generator").ask_to_solve(problem.question)
            seeds = [self._seed(number, member) for member in range(self._plan.solutions)]
            samples = [
                self._sample("generator", self._rank, self._request("generator", prompt, seed)) for seed in seeds
            ]
            solving = [loop.spawn(self._solve(problem, sampling)) for sampling in samples]
            self._candidates[number] = _Candidate(problem, prompt, solving)
            if self._filtering:
                self.unfinished += 1
                loop.spawn(self._await_grades(self._candidates[number]))

    async def _solve(self, problem: Problem, sampling: Awaitable[Completion]) -> _Solved:
        prompter = self._prompter("generator")
        completion = await sampling
        cut = None
        if "generator.step_style" in self._config.functions:
            cut = await asyncio.wrap_future(self._workers.graders.cut(prompter.read(completion)))
        solution = prompter.read_solution(completion, cut)
        grade = self._workers.graders.submit(problem, solution.text)
        return _Solved(solution, grade)

    async def _await_grades(self, candidate: _Candidate) -> None:
        for task in candidate.solving:
            solved = await task
            await asyncio.wrap_future(solved.grade)
        self.unfinished -= 1
        self._workers.loop.notify()

    def _keep(self, number: int, index: int) -> None:
        self.unfinished += 1
        for role in self._unsampled:
            self._unsampled[role] += self._plan.solutions
        self._workers.loop.spawn(self._episode(index, self._candidates[number]))

    async def _episode(self, index: int, candidate: _Candidate) -> None:
        attempts = await asyncio.gather(*(self._attempt(index, n, candidate) for n in range(self._plan.solutions)))
        self._finished.append(Episode(index, candidate.problem, candidate.prompt, tuple(attempts)))
        self.unfinished -= 1
        self._workers.loop.notify()

    async def _attempt(self, index: int, member: int, candidate: _Candidate) -> Attempt:
        solution, grade = await candidate.solving[member]
        prompt = None
        verifying = []
        if self._worth_verifying(index, solution):
            prompt = self._prompter("verifier").ask_to_verify(candidate.problem.question, solution.text)
            if len(prompt) <= self._workers.samplers["verifier"].settings.max_prompt_tokens:  # it is never cut
                seeds = [self._seed(index, member, n) for n in range(self._plan.verifications)]
                verifying = [self._verify(index, prompt, seed, solution) for seed in seeds]
                if self._plan.role == "verifier":
                    self._labels[index] = grade
        self._sampled("generator")  # only now, so that a verifier that starts next has the whole batch
        verifications = tuple(await asyncio.gather(*verifying))
        if "verifier" in self._unsampled:
            self._sampled("verifier")
        return Attempt(solution, await asyncio.wrap_future(grade), prompt, verifications)

    def _verify(self, index: int, prompt: Tokens, seed: int, solution: Solution) -> Awaitable[Verification]:
        # A generator step reads only the judgements, which nothing after the two blocks can change.
        stop = VERIFICATION_END if self._plan.role == "generator" and not self._config.verifier.verdict else ""
        rank = self._placement.rank_for("verifier", index) if self._placement.split else self._rank
        request = self._request("verifier", prompt, seed, stop)
        sampling = self._sample("verifier", rank, request, stop)

        async def read() -> Verification:
            completion = await sampling
            continuations = count(1)
            while stop and (next_stop := self._prompter("verifier").stop_to_continue_to(request, completion)):
                rest = request.continuing(completion, next(continuations), next_stop)
                completion = completion.followed_by(await self._sample("verifier", rank, rest))
            verification = self._prompter("verifier").read_verification(completion, solution)
            if not self._config.verifier.verdict:
                return verification
            steps = step_texts(solution.text, self._config.generator.step_style)
            reading = self._workers.graders.read(verification.text, steps)
            return replace(verification, verdict=await asyncio.wrap_future(reading))

        return read()

    def _request(self, role: Role, prompt: Tokens, seed: int, stop: str = "") -> Request:
        return self._workers.samplers[role].request(prompt, seed, self._plan.step, stop)

    def _sample(self, role: Role, rank: int, request: Request, stop: str = "") -> Awaitable[Completion]:
        return self._requests.add(role, self._plan.step, request, key_of(role, request, stop), rank)

    def _prompter(self, role: Role) -> Prompter:
        return self._workers.samplers[role].prompter

    def _seed(self, *place: int) -> int:
        return derive_seed(self._config.run.seed, self._plan.step, *place)

    def _worth_verifying(self, index: int, solution: Solution) -> bool:
        if self._plan.role == "verifier":
            return True
        if not (self._plan.verifications and solution.step_ends):  # with no steps there is nothing to reward
            return False
        return seeded_chance(
            self._config.algorithm.verify_share, self._config.run.seed, "verify", self._plan.step, index
        )

    def _sampled(self, role: Role) -> None:
        self._unsampled[role] -= 1
        if not self._unsampled[role]:
            self._workers.loop.notify()
