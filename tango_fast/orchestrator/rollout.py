"""One rank's share of a step's sampling: problem → solutions → grades and verifications.

Each solution goes its own way as soon as it is finished. All of a Rollout lives on the event loop.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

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


class Rollout:
    """`problems` are keyed by their place in the step's batch."""

    def __init__(
        self, config: Config, plan: StepPlan, problems: Mapping[int, Problem], workers: RolloutWorkers
    ) -> None:
        self._config, self._plan, self._problems, self._workers = config, plan, problems, workers
        self.requested: dict[int, Future[Completion]] = {}
        # A role's requests are held here until its engine has the weights that this step is to sample from.
        self._held: dict[Role, dict[Request, Future[Completion]]] = {role: {} for role in workers.samplers}
        self._unsampled = dict.fromkeys(workers.samplers, len(problems) * plan.solutions)  # attempts that may need it
        self._labels: dict[int, Future[Grade]] = {}
        self._finished: list[Episode] = []
        self.unfinished = len(problems)
        for index, problem in problems.items():
            prompt = workers.samplers["generator"].prompter.ask_to_solve(problem.question)
            solving = [self._sample("generator", prompt, self._seed(index, n)) for n in range(plan.solutions)]
            workers.loop.spawn(self._episode(index, prompt, solving))

    def start(self, role: Role) -> None:
        self._workers.samplers[role].engine.submit_all(self._held.pop(role))

    def busy(self) -> set[Role]:
        """The started roles whose engines have, or may yet get, requests of this step."""
        return {role for role, left in self._unsampled.items() if left and role not in self._held}

    def take(self) -> Arrivals:
        episodes, self._finished = self._finished, []
        if self._unsampled["generator"] or not all(grade.done() for grade in self._labels.values()):
            return Arrivals(episodes, None)
        return Arrivals(episodes, {index: grade.result().correct for index, grade in self._labels.items()})

    async def _episode(self, index: int, prompt: Tokens, solving: list[Awaitable[Completion]]) -> None:
        attempts = await asyncio.gather(*(self._attempt(index, member, each) for member, each in enumerate(solving)))
        self._finished.append(Episode(index, prompt, tuple(attempts)))
        self.unfinished -= 1

    async def _attempt(self, index: int, member: int, solving: Awaitable[Completion]) -> Attempt:
        plan, problem, samplers = self._plan, self._problems[index], self._workers.samplers
        solution = samplers["generator"].prompter.read_solution(await solving)
        grading = self._workers.graders.submit(problem.answer, solution.text, problem.question)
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
