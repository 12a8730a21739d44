"""Cost models that replace the engines, the policies and the network. They assert the rules that the real ones need.

Times come from planning/timing.py, and sizes from planning/memory.py. Without MPS, the components that are computing
on a device share it equally. With MPS they do not slow each other, which is the best case.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.simulation.clock import Clock
from tango_fast.model.packing import PackedBatch
from tango_fast.plan import RolePlan
from tango_fast.planning import timing
from tango_fast.planning.memory import MemoryEstimate, max_live_requests
from tango_fast.planning.role import PlacedRole
from tango_fast.records import Completion, EngineWork, Request
from tango_fast.rollout.event_loop import EventLoop
from tango_kernels import PolicyLoss

COLLECTIVE_SECONDS = 0.005


@dataclass
class Ledger:
    """The record of one device: the memory that each component holds, and which components are computing."""

    concurrent: bool = True  # This is true if MPS runs.
    held: dict[str, float] = field(default_factory=dict)
    unpaused: set[str] = field(default_factory=set)  # These engines may allocate memory at any time.
    peak: float = 0.0
    work: float = 0.0  # This sums the seconds that each pass and micro-batch would take if it had the device alone.
    computing: dict[str, Callable[[], None]] = field(default_factory=dict)  # Each has a callback for a new slowdown.

    @property
    def slowdown(self) -> int:
        return 1 if self.concurrent else max(1, len(self.computing))

    def set_computing(self, name: str, on_change: Callable[[], None] | None) -> None:
        """Record that a component is computing, or with None that it is not, and notify the others of any change."""
        if (name in self.computing) == bool(on_change):
            return
        callbacks = [callback for other, callback in self.computing.items() if other != name]
        if on_change:
            self.computing[name] = on_change
        else:
            del self.computing[name]
        for callback in callbacks:
            callback()

    def hold(self, name: str, size: float) -> None:
        """Set the number of bytes that a component holds."""
        self.held[name] = size
        self.peak = max(self.peak, sum(self.held.values()))


class Network:
    """The collectives of a set of ranks, which is either the entire cluster or one shard group."""

    def __init__(self, clock: Clock, ranks: range) -> None:
        self._clock = clock
        self._ranks = ranks
        self._arrived: dict[int, tuple[str, Any]] = {}
        self._result: Future[list[Any]] = Future()

    def collective(self, rank: int, kind: str, value: Any) -> list[Any]:
        """Wait until every rank has called this with the same `kind`, and return all their values."""
        self._arrived[rank] = (kind, value)
        done = self._result
        if len(self._arrived) == len(self._ranks):
            kinds, values = zip(*(self._arrived[rank] for rank in self._ranks), strict=True)
            assert len(set(kinds)) == 1, f"the ranks are in different collectives: {set(kinds)}"
            self._arrived = {}
            self._result = Future()
            self._clock.after(COLLECTIVE_SECONDS, lambda: done.set_result(list(values)))
        return self._clock.wait(done)


class _ClockLoop(asyncio.BaseEventLoop):
    """An asyncio loop that runs its callbacks as events of the virtual clock."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        def run() -> None:
            asyncio._set_running_loop(self)
            try:
                callback(*arguments)
            finally:
                asyncio._set_running_loop(None)

        self._clock.after(0, run)

    call_soon_threadsafe = call_soon  # type: ignore[assignment]

    def __del__(self) -> None:
        """Do nothing, since this loop has no resources to close."""


class VirtualLoop(EventLoop):
    """The rollout's event loop, waiting in virtual time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm = Future[None]()
        super().__init__()

    def _new_loop(self) -> asyncio.AbstractEventLoop:
        return _ClockLoop(self._clock)

    def _result(self, future: Future[Any]) -> Any:
        return self._clock.wait(future)

    def notify(self) -> None:
        if not self._alarm.done():
            self._alarm.set_result(None)

    def wait(self, timeout: float) -> None:
        if not self._alarm.done():
            self._alarm = self._clock.timer(timeout)
            self._clock.wait(self._alarm)
        self._alarm = Future()


class VirtualEngine:
    """A model of continuous batching: each pass extends every live request, and takes longer the more there are.

    Draft tokens are accepted at their mean rate, so with speculative decoding a response has the same length, and takes
    fewer passes.

    Under tensor parallelism every rank of a group has one of these, for its own device. `group` lists them all, and
    only the first gets requests. `barrier` waits for the group's ranks.
    """

    failure = None

    def __init__(self, clock: Clock, role: PlacedRole, ledger: Ledger, version: int | None = None) -> None:
        self._clock = clock
        self._role = role
        self._memory = MemoryEstimate(role)
        self._ledger = ledger
        self._name = f"{role.name} engine"
        self._cache_bytes = role.settings.cache_gib * 2**30
        self._max_live = max_live_requests(role, self._cache_bytes)
        self._waiting: list[tuple[int, int, Request, Future[Completion]]] = []
        # This heap is ordered by the value of `_tokens` at which each request ends.
        self._live: list[tuple[float, int, Request, Future[Completion]]] = []
        self._keys = itertools.count()
        self._prompts: set[bytes] = set()  # These are in the prefix cache.
        self._tokens = 0.0  # A request that had always been live would have this many tokens by now.
        self._passes = 0.0
        self._context = 0.0  # This counts the tokens of the live requests, their prompts included.
        self._since = 0.0  # Time is accounted for up to this moment.
        self._prefill = 0.0  # This many seconds of prefill remain to be done.
        self._seconds_per_token: float | None = None  # This is None while nothing is being decoded.
        self._version = version  # This is None while the engine is asleep.
        self._running = False
        self._event_id = 0  # This numbers the scheduled calls of `_advance`, of which only the latest is valid.
        self._slowdown = 1
        self.group = [self]
        self.barrier: Callable[[], object] = lambda: None
        self.wakes = 0
        self.sampled: list[Completion] = []

    @property
    def work(self) -> EngineWork:
        return EngineWork(round(self._passes))

    def submit_all(self, futures: Mapping[Request, Future[Completion]]) -> None:
        assert self is self.group[0] or not futures, "requests for a rank that does not lead its engine"
        for request, future in futures.items():
            heapq.heappush(self._waiting, (request.priority, next(self._keys), request, future))
        self._advance()

    def wake(self, weights: Iterable[int], version: int) -> None:
        assert self._version is None, "woken while awake"
        self._ledger.hold(self._name, self._memory.engine(self._cache_bytes))
        assert list(weights) == [version], "the version is not that of the weights"
        self.barrier()
        self._clock.sleep(timing.wake_seconds(self._role))
        self._version = version
        self.barrier()
        self.wakes += 1

    def resume(self, threads: int) -> None:
        assert self._version is not None, "resumed while asleep"
        self._running = True
        self._ledger.unpaused.add(self._name)
        self._advance()

    def pause(self) -> None:
        self._running = False
        self._ledger.unpaused.discard(self._name)
        self._advance()

    def sleep(self) -> None:
        self.barrier()
        self.pause()
        assert not self._live and not self._waiting, "put to sleep with requests"
        assert not self._ledger.unpaused, f"{self._ledger.unpaused} may allocate while the {self._name} falls asleep"
        self._clock.sleep(timing.SLEEP_SECONDS)
        self._version = None
        self._prompts = set()
        self._ledger.hold(self._name, 0)
        self.barrier()

    def _advance(self, event_id: int | None = None) -> None:
        """Account for the time since the last call, finish and admit requests, and schedule a call for the next end."""
        if event_id not in (None, self._event_id):
            return
        if self._seconds_per_token:
            elapsed = (self._clock.now - self._since) / self._slowdown
            for shard in self.group:
                shard._ledger.work += elapsed
            gained = max(0, elapsed - self._prefill) / self._seconds_per_token
            self._tokens += gained
            self._context += gained * len(self._live)
            self._passes += gained / timing.tokens_per_pass(self._role, len(self._live))
            self._prefill = max(0, self._prefill - elapsed)
        self._since = self._clock.now
        self._seconds_per_token = None
        self._event_id += 1
        finished = []
        while self._live and self._live[0][0] <= self._tokens + 1e-6:
            _, _, request, future = heapq.heappop(self._live)
            self._context -= len(request.prompt) + request.max_tokens
            finished.append((request, future))
        if self._running:
            self._admit()
        self._occupy_devices()
        if self._running and self._live:
            ahead = self._live[0][0] - self._tokens
            context = self._context + len(self._live) * ahead / 2
            self._seconds_per_token = timing.seconds_per_token(self._role, len(self._live), context)
            delay = (self._prefill + ahead * self._seconds_per_token) * self._slowdown
            self._clock.after(delay, partial(self._advance, self._event_id))
        for request, future in finished:
            assert self._version is not None
            zeros = np.zeros(request.max_tokens, np.float32)
            self.sampled.append(Completion(zeros.astype(np.int32), zeros, version=self._version))
            future.set_result(self.sampled[-1])

    def _occupy_devices(self) -> None:
        """Record on all the group's devices whether the engine is computing. The busiest device sets its pace."""
        if self is self.group[0]:
            for shard in self.group:
                assert not self._live or shard._version == self._version, "decoding with a worker's other weights"
                shard._ledger.set_computing(self._name, self._reschedule if self._running and self._live else None)
            self._slowdown = max(shard._ledger.slowdown for shard in self.group)

    def _reschedule(self) -> None:
        self._clock.after(0, self._advance)

    def _admit(self) -> None:
        """Start waiting requests in order of priority, for as long as the KV cache has room."""
        while self._waiting and len(self._live) < self._max_live:
            _, key, request, future = self._waiting[0]
            template = min(len(request.prompt), self._role.lengths.template)  # All requests share it in the cache.
            held = self._context + len(request.prompt) - len(self._live) * template
            if self._live and held * self._role.cache_bytes_per_token > self._cache_bytes:
                break
            heapq.heappop(self._waiting)
            heapq.heappush(self._live, (self._tokens + request.max_tokens, key, request, future))
            self._context += len(request.prompt)
            if request.prompt.tobytes() not in self._prompts:
                self._prompts.add(request.prompt.tobytes())
                self._prefill += timing.prefill_seconds(self._role, len(request.prompt) - template, template)


class VirtualPolicy:
    """A policy that computes nothing, but takes the time, memory and collectives that a real one would."""

    def __init__(
        self, clock: Clock, role: PlacedRole, ledger: Ledger, world: Any, collective: Callable[[str, Any], list[Any]]
    ) -> None:
        self._clock = clock
        self._role = role
        self._memory = MemoryEstimate(role)
        self._ledger = ledger
        self._collective = collective
        self.world = world
        self.settings = role.settings
        self.plan = RolePlan(role.settings.micro_batch_tokens, role.settings.recompute_layers)
        self.model_info = role.model_info
        self.has_reference = True
        self.offloader = SimpleNamespace(fetch=self._fetch, wait=lambda: None)
        self._offload = role.config.memory.offload
        self._name = f"{role.name} state"
        self.version = 0  # The cluster increments this after each of the role's steps.
        self.trained: list[Completion] = []
        self.lr = role.settings.lr
        self._has_gradient = False
        self._fetch()

    def to_device(self, batch: PackedBatch) -> PackedBatch:
        return batch

    def logprobs(self, batch: PackedBatch, of_reference: bool = False) -> Tensor:
        self._compute("forward", 0.0)  # The time of this pass is included in that of `backward`.
        return torch.zeros(len(batch.targets))

    def clipped_loss(self, advantages: Tensor, loss_weights: Tensor, **_: Any) -> Tensor:
        return loss_weights

    def backward(self, batch: PackedBatch, loss_weights: Tensor) -> PolicyLoss:
        layers = self.settings.recompute_layers
        self._compute("backward", timing.micro_batch_seconds(self._role, len(batch.tokens), layers, self._offload))
        self._has_gradient = True
        self.trained += [response.completion for response in batch.responses if loss_weights.any()]
        return PolicyLoss(torch.zeros(()), *torch.zeros(4, len(batch.targets)))

    def step(self, count: float) -> float:
        assert self._has_gradient, "an optimizer step on a shard group that has made no backward pass"
        self._has_gradient = False
        self.world.gather(None)  # The replicas sum their gradients here.
        self._compute("optimizer", timing.optimizer_seconds(self._role, self._offload))
        return 1.0

    def release(self) -> None:
        """Free the update's working memory, once its step is over."""
        self._ledger.hold("trainer", 0)

    def weights(self, dtype: torch.dtype) -> list[int]:
        self._collective(f"{self._name}: weights", None)
        return [self.version]

    def offload(self) -> None:
        self._clock.sleep(timing.offload_seconds(self._role))
        self._ledger.hold(self._name, 0)

    def _fetch(self) -> None:
        self._ledger.hold(self._name, self._memory.state * (self._offload != "optimizer"))

    def _compute(self, kind: str, seconds: float) -> None:
        """Spend this much device time in step with the shard group, and longer while engines share the device."""
        assert self._offload == "optimizer" or self._ledger.held[self._name], "computing with offloaded weights"
        working = self._memory.micro_batch(self.settings.micro_batch_tokens, self.settings.recompute_layers)
        self._ledger.hold("trainer", working + self._memory.gradients * (self._offload != "optimizer"))
        self._ledger.work += seconds
        changed: Future[None] = Future()

        def on_change() -> None:
            if not changed.done():
                changed.set_result(None)

        self._ledger.set_computing("trainer", on_change)  # Waiting for peers counts too, since NCCL's kernels spin.
        self._collective(f"{self._name}: {kind}", None)
        while seconds > 1e-9:
            began = self._clock.now
            slowdown = self._ledger.slowdown
            changed = self._clock.timer(seconds * slowdown)
            self._clock.wait(changed)
            seconds -= (self._clock.now - began) / slowdown
        self._collective(f"{self._name}: {kind} done", None)
        self._ledger.set_computing("trainer", None)
