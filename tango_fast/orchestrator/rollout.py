"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

Each solution goes its own way as soon as it is finished. All of a Rollout lives on the event loop.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm import group_filter
from tango_fast.algorithm.schedule import chance, derive_seed
from tango_fast.config import Config, Role, RoleConfig
from tango_fast.engines.client import Engine
from tango_fast.grading.pool import Graders
from tango_fast.orchestrator.event_loop import EventLoop
from tango_fast.records import (
    Arrivals,
    Attempt,
    Completion,
    Episode,
    Grade,
    Problem,
    Request,
    Solution,
    StepPlan,
    Tokens,
    Verification,
)
from tango_fast.runtime.distributed import World
from tango_fast.text.parsing import VERIFICATION_END
from tango_fast.text.prompts import Prompter


@dataclass(frozen=True)
class Sampler:
    """How one role is asked and sampled."""

    settings: RoleConfig
    prompter: Prompter
    engine: Engine

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        s = self.settings
        return Request(prompt, seed, s.max_response_tokens, s.temperature, s.top_p, stop, priority=step)


@dataclass(frozen=True)
class RolloutWorkers:
    samplers: dict[Role, Sampler]
    graders: Graders
    loop: EventLoop
    stored: Mapping[int, Completion]  # what a checkpoint had sampled ahead, by request


Batches = Callable[[int, int], Sequence[Problem]]  # a step's problems; after 0, those of each further batch


class _Candidate(NamedTuple):
    problem: Problem
    prompt: Tokens
    solving: list[asyncio.Task[tuple[Solution, Future[Grade]]]]


class Rollout:
    """A problem's requests all go to one rank, whose prefix cache then hits."""

    def __init__(
        self, config: Config, plan: StepPlan, batch_at: Batches, world: World, workers: RolloutWorkers
    ) -> None:
        self._config, self._plan, self._world, self._workers = config, plan, world, workers
        self._batch = cache(partial(batch_at, plan.step))
        self.requested: dict[int, Future[Completion]] = {}
        # A role's requests are held here until its engine has the weights that this step is to sample from.
        self._held: dict[Role, dict[Request, Future[Completion]]] = {role: {} for role in workers.samplers}
        self._unsampled = dict.fromkeys(workers.samplers, 0)  # attempts that may still need the role
        self._labels: dict[int, Future[Grade]] = {}
        self._finished: list[Episode] = []
        self._dropped: list[Episode] = []
        self._candidates: dict[int, _Candidate] = {}
        self._filtering, self.unfinished = plan.role == "generator" and config.algorithm.filters_groups, 0
        self._solve_all(range(config.algorithm.problems))
        for index in () if self._filtering else self._candidates:
            self._keep(index, index)

    def start(self, role: Role) -> None:
        self._workers.samplers[role].engine.submit_all(self._held.pop(role))

    def busy(self) -> set[Role]:
        """The started roles whose engines have, or may yet get, requests of this step."""
        return {role for role, left in self._unsampled.items() if (left or self._filtering) and role not in self._held}

    def take(self) -> Arrivals:
        labels = None
        if not self._unsampled["generator"] and all(grade.done() for grade in self._labels.values()):
            labels = {index: grade.result().correct for index, grade in self._labels.items() if grade.result().known}
        arrived, self._finished, self._dropped = Arrivals(self._finished, labels, self._dropped), [], []
        return arrived

    def accuracies(self) -> dict[int, float] | None:
        """While the batch is being filled: of this rank's candidates, once all are graded."""
        if not self._filtering or self.unfinished:
            return None
        solved = {c: [task.result() for task in each.solving] for c, each in self._candidates.items()}
        return {c: fmean(grading.result().correct for _, grading in pairs) for c, pairs in solved.items()}

    def filter(self, accuracies: Mapping[int, float]) -> None:
        """Given every rank's, sample more candidates, or go on with those that are kept. Only they are verified."""
        if more := group_filter.next_candidates(self._config.algorithm, accuracies, self._plan.step):
            self._held["generator"] = {}
            self._solve_all(more)
            self.start("generator")
            return
        places = {c: index for index, c in enumerate(group_filter.kept(self._config.algorithm, accuracies))}
        for c, (problem, prompt, solving) in self._candidates.items():
            if c in places:
                self._keep(c, places[c])
            else:
                attempts = (
                    Attempt(s, grading.result(), None, ()) for s, grading in (task.result() for task in solving)
                )
                self._dropped.append(Episode(c, problem, prompt, tuple(attempts)))
        self._filtering = False

    def _solve_all(self, candidates: range) -> None:
        prompter, loop = self._workers.samplers["generator"].prompter, self._workers.loop
        for c in (c for c in candidates if c % self._world.size == self._world.rank):
            refill, place = divmod(c, self._config.algorithm.problems)
            prompt = prompter.ask_to_solve((problem := self._batch(refill)[place]).question)
            samples = [self._sample("generator", prompt, self._seed(c, n)) for n in range(self._plan.solutions)]
            self._candidates[c] = _Candidate(
                problem, prompt, [loop.spawn(self._solve(problem, each)) for each in samples]
            )
            if self._filtering:
                self.unfinished += 1
                loop.spawn(self._await_grades(self._candidates[c]))

    async def _solve(self, problem: Problem, sampling: Awaitable[Completion]) -> tuple[Solution, Future[Grade]]:
        solution = self._workers.samplers["generator"].prompter.read_solution(await sampling)
        return solution, self._workers.graders.submit(problem.answer, solution.text, problem.question, row=problem.row)

    async def _await_grades(self, candidate: _Candidate) -> None:
        for task in candidate.solving:
            await asyncio.wrap_future((await task)[1])
        self.unfinished -= 1
        self._workers.loop.notify()

    def _keep(self, candidate: int, index: int) -> None:
        self.unfinished += 1
        for role in self._unsampled:
            self._unsampled[role] += self._plan.solutions
        self._workers.loop.spawn(self._episode(index, self._candidates[candidate]))

    async def _episode(self, index: int, candidate: _Candidate) -> None:
        attempts = await asyncio.gather(*(self._attempt(index, n, candidate) for n in range(self._plan.solutions)))
        self._finished.append(Episode(index, candidate.problem, candidate.prompt, tuple(attempts)))
        self.unfinished -= 1
        self._workers.loop.notify()

    async def _attempt(self, index: int, member: int, candidate: _Candidate) -> Attempt:
        plan, problem, samplers = self._plan, candidate.problem, self._workers.samplers
        solution, grading = await candidate.solving[member]
        prompt, verifying = None, []
        if self._worth_verifying(index, solution):
            prompt = samplers["verifier"].prompter.ask_to_verify(problem.question, solution.text)
            if len(prompt) <= samplers["verifier"].settings.max_prompt_tokens:  # a longer one is never cut
                verifying = [
                    self._verify(prompt, self._seed(index, member, n), solution) for n in range(plan.verifications)
                ]
                if plan.role == "verifier":
                    self._labels[index] = grading
        self._sampled("generator")  # only now, so that a verifier that starts next has the whole batch
        verifications = tuple(await asyncio.gather(*verifying))
        if "verifier" in samplers:
            self._sampled("verifier")
        return Attempt(solution, await asyncio.wrap_future(grading), prompt, verifications)

    def _verify(self, prompt: Tokens, seed: int, solution: Solution) -> Awaitable[Verification]:
        # A generator step reads only the judgements, which nothing after the two blocks can change.
        stop = VERIFICATION_END if self._plan.role == "generator" else ""
        prompter, sampling = self._workers.samplers["verifier"].prompter, self._sample("verifier", prompt, seed, stop)

        async def read() -> Verification:
            completion = await sampling
            if stop and prompter.cut_too_soon(completion):
                completion = await self._sample("verifier", prompt, seed)
            return prompter.read_verification(completion, solution)

        return read()

    def _sample(self, role: Role, prompt: Tokens, seed: int, stop: str = "") -> Awaitable[Completion]:
        sampler, key = self._workers.samplers[role], derive_seed(role, seed, stop, zlib.crc32(prompt.tobytes()))
        request, future = sampler.request(prompt, seed, self._plan.step, stop), Future[Completion]()
        future.set_running_or_notify_cancel()  # so that it outlives a cancelled task
        if key in self._workers.stored:
            future.set_result(self._workers.stored[key])
        elif role in self._held:
            self._held[role][request] = future
        else:
            sampler.engine.submit_all({request: future})
        self.requested[key] = future
        return asyncio.wrap_future(future)

    def _seed(self, *place: int) -> int:
        return derive_seed(self._config.run.seed, self._plan.step, *place)

    def _worth_verifying(self, index: int, solution: Solution) -> bool:
        plan, config = self._plan, self._config
        if plan.role == "verifier":
            return True
        chosen = chance(config.algorithm.verify_share, config.run.seed, "verify", plan.step, index)
        return chosen and bool(plan.verifications and solution.step_ends)  # with no steps there is nothing to reward

    def _sampled(self, role: Role) -> None:
        self._unsampled[role] -= 1
        if not self._unsampled[role]:
            self._workers.loop.notify()
