"""Tracks the state of each request of a rank's rollouts. The rank that makes a request owns it.

    HELD ──release──▶ DECODING ──▶ DONE     on this rank's engine
    HELD ──release──▶ SENT ──────▶ DONE     on another rank's, under `schedule.split`

Requests and completions travel between ranks with the gather that begins each round. All of the table runs on the event
loop.
"""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.schema import ROLES, Role
from tango_fast.engines.shard import EngineShard
from tango_fast.records import Completion, Request


class State(Enum):
    HELD = auto()  # It waits until the role's engines have the weights that its step is to sample from.
    DECODING = auto()  # It is with this rank's engine.
    SENT = auto()  # It went to another rank, whose answer has not come back.
    DONE = auto()


@dataclass(eq=False)
class PendingRequest:
    """A request of this rank, with its state and its future completion."""

    key: int  # This is the same in every process, and after a resume.
    role: Role
    request: Request
    rank: int  # This rank's engine samples it.
    state: State = State.HELD
    completion: Future[Completion] = field(default_factory=Future)

    async def result(self) -> Completion:
        """Await the completion. It counts as done only in the turn of the loop in which any next request is made."""
        completion = await asyncio.wrap_future(self.completion)
        self.state = State.DONE
        return completion


class RemoteRequest(NamedTuple):
    """A request on its way to another rank's engine, or its completion on the way back."""

    sender: int
    receiver: int
    role: Role
    key: int
    content: Request | Completion


class RequestTable:
    """Holds a rank's requests until their engine has the right weights, and then sends them to it."""

    def __init__(
        self,
        rank: int,
        engines: Mapping[Role, EngineShard],
        stored: Mapping[int, Completion],
        notify: Callable[[], None],
        in_waves: bool = False,
    ) -> None:
        self.rank = rank
        self._engines = engines
        self._stored = stored  # A checkpoint had sampled these ahead.
        self._notify = notify  # It says that there is a message to send. Any thread may call it.
        # A sample's rounding depends on its batch, so for a run to repeat, no request may join one that is under way.
        self._in_waves = in_waves
        self._by_step: dict[int, dict[int, PendingRequest]] = {}  # Within a step they are by key.
        self._released: set[tuple[Role, int]] = set()
        self._outbox: list[RemoteRequest] = []
        self._sent: dict[int, PendingRequest] = {}
        # These requests of other ranks are on this rank's engine.
        self.remote_requests: list[tuple[RemoteRequest, Future[Completion]]] = []

    def add(self, role: Role, step: int, request: Request, key: int, rank: int) -> Awaitable[Completion]:
        """Register a request for the engine of `rank`, and return an awaitable for its completion."""
        pending = PendingRequest(key, role, request, rank)
        pending.completion.set_running_or_notify_cancel()  # It then outlives a cancelled task.
        self._by_step.setdefault(step, {})[key] = pending
        if key in self._stored:
            pending.state = State.DONE
            pending.completion.set_result(self._stored[key])
        elif self.is_released(role, step) and not self._in_waves:
            self._dispatch(role, [pending])
        return pending.result()

    def release(self, role: Role, steps: Collection[int]) -> None:
        """Send the role's held requests of these steps together. Later ones go as they are made, or in waves."""
        self._released |= {(role, step) for step in steps}
        requests = [pending for step in steps for pending in self._by_step.get(step, {}).values()]
        self._dispatch(role, [pending for pending in requests if pending.role == role and pending.state is State.HELD])

    def release_next_wave(self) -> None:
        """Send the held requests to their engines. This acts only in serial mode, when nothing is decoding."""
        if self._in_waves and not self.is_decoding():
            for role in ROLES:
                self.release(role, sorted(step for released, step in self._released if released == role))

    def is_decoding(self) -> bool:
        return any(pending.state is State.DECODING for step in self._by_step.values() for pending in step.values())

    def is_released(self, role: Role, step: int) -> bool:
        return (role, step) in self._released

    def finished_completions(self) -> dict[int, Completion]:
        requests = [pending for step in self._by_step.values() for pending in step.values()]
        return {pending.key: pending.completion.result() for pending in requests if pending.completion.done()}

    def forget(self, step: int) -> None:
        self._by_step.pop(step, None)
        self._released -= {(role, step) for role in ROLES}

    def take_outbox(self) -> list[RemoteRequest]:
        """Return the requests to send to other ranks, and the completions to send back to them."""
        messages = self._outbox
        self._outbox = []
        decoding = []
        for remote, completion in self.remote_requests:
            if completion.done():
                messages.append(RemoteRequest(self.rank, remote.sender, remote.role, remote.key, completion.result()))
            else:
                decoding.append((remote, completion))
        self.remote_requests = decoding
        return messages

    def deliver(self, messages: Iterable[RemoteRequest]) -> None:
        """Submit other ranks' requests to this rank's engine, and accept the completions that they send back."""
        by_role: dict[Role, dict[Request, Future[Completion]]] = {}
        for message in messages:
            if isinstance(message.content, Completion):
                self._sent.pop(message.key).completion.set_result(message.content)
            else:
                completion = Future[Completion]()
                completion.add_done_callback(lambda _: self._notify())
                self.remote_requests.append((message, completion))
                by_role.setdefault(message.role, {})[message.content] = completion
        for role, requests in by_role.items():
            self._engines[role].submit_all(requests)

    def _dispatch(self, role: Role, requests: list[PendingRequest]) -> None:
        """Submit the requests that this rank samples to its engine, and put the others in the outbox."""
        local = {}
        for pending in requests:
            if pending.rank == self.rank:
                pending.state = State.DECODING
                local[pending.request] = pending.completion
            else:
                pending.state = State.SENT
                self._sent[pending.key] = pending
                self._outbox.append(RemoteRequest(self.rank, pending.rank, role, pending.key, pending.request))
                self._notify()
        if local:
            self._engines[role].submit_all(local)


def request_key(role: Role, request: Request, stop: str) -> int:
    """Return the key under which a checkpoint stores the request's completion."""
    return derive_seed(role, request.seed, stop, zlib.crc32(request.prompt.tobytes()))
