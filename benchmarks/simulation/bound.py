"""A lower bound on the time of a cluster's steps: their critical path, with the same samples and cost models.

There is no scheduler. An engine wakes the instant that its weights exist, and never sleeps or pauses. A verification
starts the instant that its solution ends. The update is spread evenly over the ranks, in full micro-batches of the
planned size. It may train on a group as soon as that is complete, but a verifier's update also needs every grade, for
the class weights. Nothing waits for memory, for a round or for another rank.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.cluster import Cluster
from benchmarks.simulation.parts import Ledger, VirtualEngine, VirtualLoop
from benchmarks.workload import TEMPLATE_TOKENS
from tango_fast.algorithm.schedule import oldest_version, version_at
from tango_fast.config.schema import Role
from tango_fast.planning import timing
from tango_fast.records import Attempt, Completion, Episode, Request, StepResult, Tokens


class CriticalPath:
    """Replays the steps that a cluster took on a new clock, with each piece of work waiting only for its inputs."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._clock = Clock()
        self._engine_count = cluster.size // cluster.plan.tensor_parallel
        # Each version of a role's weights has its own engines, on all the ranks, which are ready once they have woken.
        self._engines: dict[tuple[Role, int], Future[list[VirtualEngine]]] = defaultdict(Future)
        self._solved_at: dict[int, float] = {}  # This is when each step's last solution ended.
        self._finished_at: dict[Attempt, Future[float]] = defaultdict(Future)

    def measure(self, results: Sequence[StepResult]) -> float:
        """Return the virtual seconds until the last of these steps has updated its weights."""
        (seconds,) = self._clock.run([partial(self._take_steps, results)])
        return seconds

    def _take_steps(self, results: Sequence[StepResult]) -> float:
        loop = VirtualLoop(self._clock)
        for result in results:
            for episode in result.episodes:
                for attempt in episode.attempts:
                    loop.spawn(self._sample(result.plan.step, episode, attempt))
        for role in self._cluster.roles:
            self._wake(role, 0)
        for result in results:
            self._update(result.plan.role, result.plan.step, result.episodes)
        return self._clock.now

    def _wake(self, role: Role, version: int) -> None:
        placed = self._cluster.roles[role]
        engines = [VirtualEngine(self._clock, placed, Ledger(), version) for _ in range(self._engine_count)]
        for engine in engines:
            engine.resume(1)
        self._clock.after(timing.wake_seconds(placed), partial(self._engines[role, version].set_result, engines))

    async def _decode(self, role: Role, step: int, rank: int, prompt: Tokens, lengths: list[int]) -> None:
        engines = await asyncio.wrap_future(self._engines[role, oldest_version(self._cluster.config, role, step)])
        futures = {Request(prompt, 0, length, priority=step): Future[Completion]() for length in lengths}
        engines[rank].submit_all(futures)
        await asyncio.gather(*map(asyncio.wrap_future, futures.values()))

    async def _sample(self, step: int, episode: Episode, attempt: Attempt) -> None:
        """Decode an attempt's solution and then its verifications, and record when each ended."""
        rank = episode.index % self._engine_count
        await self._decode("generator", step, rank, episode.prompt, [len(attempt.solution.completion.tokens)])
        self._solved_at[step] = self._clock.now
        if attempt.verifier_prompt is not None:
            lengths = [len(verification.completion.tokens) for verification in attempt.verifications]
            await self._decode("verifier", step, rank, attempt.verifier_prompt, lengths)
        self._finished_at[attempt].set_result(self._clock.now)

    def _update(self, role: Role, step: int, episodes: Sequence[Episode]) -> None:
        """Wait until the earliest time at which the step's update could end, and then wake engines on its weights."""
        cluster = self._cluster
        clock = self._clock
        placed = cluster.roles[role]
        began = clock.now
        groups = [(max(clock.wait(self._finished_at[a]) for a in e.attempts), _count_tokens(role, e)) for e in episodes]
        if role == "verifier":
            began = max(began, self._solved_at[step])
        planned = placed.settings.micro_batch_tokens, placed.settings.recompute_layers
        later_tokens = 0
        end = 0.0
        for ready_at, tokens in sorted(groups, reverse=True):  # This group and all later ones train after `ready_at`.
            later_tokens += tokens
            end = max(end, max(began, ready_at) + timing.batch_seconds(placed, later_tokens / cluster.size, *planned))
        clock.sleep(end + timing.optimizer_seconds(placed, cluster.plan.offload) - clock.now)
        self._wake(role, version_at(cluster.config, role, step + 1))


def _count_tokens(role: Role, episode: Episode) -> int:
    """Return the tokens that the role's update computes for this episode, leaving out the shared template."""
    first = episode.attempts[0]
    prompt = episode.prompt if role == "generator" or first.verifier_prompt is None else first.verifier_prompt
    samples = [attempt.solution for attempt in episode.attempts] if role == "generator" else first.verifications
    return len(prompt) - TEMPLATE_TOKENS[role] + sum(len(sample.completion.tokens) for sample in samples)
