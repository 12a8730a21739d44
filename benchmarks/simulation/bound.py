"""The critical path of the steps that a cluster took: the same samples and cost models, with no scheduler.

An engine wakes the instant that its weights exist, and never sleeps or pauses. A verification starts the
instant that its solution ends. The update is spread evenly over the ranks, in full micro-batches of the
planned size, each group from the instant that it is whole; a verifier's also needs every grade, for the class
weights. Nothing waits for memory, for a round or for another rank.
"""

import asyncio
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


def critical_path(cluster: Cluster, results: Sequence[StepResult]) -> float:
    clock = Clock()
    config = cluster.config
    roles = cluster.roles
    loop = VirtualLoop(clock)
    awake: dict[tuple[Role, int], Future[list[VirtualEngine]]] = {
        (role, version): Future() for role in roles for version in range(len(results) + 1)
    }

    solved: dict[int, float] = {}  # when each step's last solution ended

    def wake(role: Role, version: int) -> None:
        engines = [VirtualEngine(clock, roles[role], Ledger(), version) for _ in range(cluster.size)]
        for engine in engines:
            engine.resume(1)
        clock.after(timing.wake_seconds(roles[role]), partial(awake[role, version].set_result, engines))

    async def decode(role: Role, step: int, rank: int, prompt: Tokens, lengths: list[int]) -> None:
        engines = await asyncio.wrap_future(awake[role, oldest_version(config, role, step)])
        futures = {Request(prompt, 0, length, priority=step): Future[Completion]() for length in lengths}
        engines[rank].submit_all(futures)
        await asyncio.gather(*map(asyncio.wrap_future, futures.values()))

    async def sample(step: int, episode: Episode, attempt: Attempt, done: Future[float]) -> None:
        rank = episode.index % cluster.size
        await decode("generator", step, rank, episode.prompt, [len(attempt.solution.completion.tokens)])
        solved[step] = clock.now
        prompt = attempt.verifier_prompt
        if prompt is not None:
            await decode("verifier", step, rank, prompt, [len(v.completion.tokens) for v in attempt.verifications])
        done.set_result(clock.now)

    def take_steps() -> float:
        ends: dict[Attempt, Future[float]] = {}
        for result in results:
            for episode in result.episodes:
                for attempt in episode.attempts:
                    loop.spawn(sample(result.plan.step, episode, attempt, ends.setdefault(attempt, Future())))
        for role in roles:
            wake(role, 0)
        for result in results:
            role = result.plan.role
            began = clock.now
            tokens = 0
            end = 0.0
            whole = [(max(clock.wait(ends[a]) for a in e.attempts), _tokens(role, e)) for e in result.episodes]
            began = max(began, solved[result.plan.step]) if role == "verifier" else began
            planned = roles[role].settings.micro_batch_tokens, roles[role].settings.recompute_layers
            for ready, own in sorted(whole, reverse=True):  # all that is ready this late must come after it
                tokens += own
                end = max(end, max(began, ready) + timing.batch_seconds(roles[role], tokens / cluster.size, *planned))
            clock.sleep(end + timing.optimizer_seconds(roles[role], cluster.plan.offload) - clock.now)
            wake(role, version_at(config, role, result.plan.step + 1))
        return clock.now

    (seconds,) = clock.run([take_steps])
    return seconds


def _tokens(role: Role, episode: Episode) -> int:
    """That the update computes for this episode, with the template shared."""
    first = episode.attempts[0]
    prompt = episode.prompt if role == "generator" or first.verifier_prompt is None else first.verifier_prompt
    samples = [attempt.solution for attempt in episode.attempts] if role == "generator" else first.verifications
    return len(prompt) - TEMPLATE_TOKENS[role] + sum(len(sample.completion.tokens) for sample in samples)
