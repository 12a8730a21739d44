"""Where each request of a rank's rollouts is. The rank that makes a request owns it, and only this table moves it.

    HELD ──release──▶ DECODING ──▶ DONE     on this rank's engine
    HELD ──release──▶ SENT ──────▶ DONE     on another rank's, under `schedule.split`

Letters between ranks travel with the gather that begins each round. All of the table lives on the event loop.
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
from tango_fast.engines.client import Engine
from tango_fast.records import Completion, Request


class State(Enum):
    HELD = auto()  # until the role's engines have the weights that its step is to sample from
    DECODING = auto()  # with this rank's engine
    SENT = auto()  # to another rank, whose answer has not come back
    DONE = auto()


@dataclass(eq=False)
class PendingRequest:
    key: int  # the same in every process, and after a resume
    role: Role
    request: Request
    rank: int  # whose engine samples it
    state: State = State.HELD
    completion: Future[Completion] = field(default_factory=Future)

    async def done(self) -> Completion:
        """Done in the same turn of the loop in which its rollout reads it, and makes any request that follows."""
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
    def __init__(
        self,
        rank: int,
        engines: Mapping[Role, Engine],
        stored: Mapping[int, Completion],
        notify: Callable[[], None],
        in_waves: bool = False,
    ) -> None:
        self._rank = rank
        self._engines = engines
        self._stored = stored  # what a checkpoint had sampled ahead
        self._notify = notify  # that there is a letter to send; any thread may call it
        # A sample's rounding depends on its batch, so for a run to repeat, no request may join one that is under way.
        self._in_waves = in_waves
        self._tickets: dict[int, dict[int, PendingRequest]] = {}  # by step, and by key
        self._released: set[tuple[Role, int]] = set()
        self._outbox: list[RemoteRequest] = []
        self._sent: dict[int, PendingRequest] = {}
        self.guests: list[tuple[RemoteRequest, Future[Completion]]] = []  # other ranks' requests, on this one's engine

    def add(self, role: Role, step: int, request: Request, key: int, rank: int) -> Awaitable[Completion]:
        ticket = PendingRequest(key, role, request, rank)
        ticket.completion.set_running_or_notify_cancel()  # so that it outlives a cancelled task
        self._tickets.setdefault(step, {})[key] = ticket
        if key in self._stored:
            ticket.state = State.DONE
            ticket.completion.set_result(self._stored[key])
        elif self.is_released(role, step) and not self._in_waves:
            self._dispatch(role, [ticket])
        return ticket.done()

    def release(self, role: Role, steps: Collection[int]) -> None:
        """These steps' held requests reach the engine together, and their later ones as they are made, or in waves."""
        self._released |= {(role, step) for step in steps}
        tickets = [ticket for step in steps for ticket in self._tickets.get(step, {}).values()]
        self._dispatch(role, [ticket for ticket in tickets if ticket.role == role and ticket.state is State.HELD])

    def next_wave(self) -> None:
        """Once nothing is decoding, what has been held meanwhile."""
        if self._in_waves and not self.decoding():
            for role in ROLES:
                self.release(role, sorted(step for released, step in self._released if released == role))

    def decoding(self) -> bool:
        return any(ticket.state is State.DECODING for step in self._tickets.values() for ticket in step.values())

    def is_released(self, role: Role, step: int) -> bool:
        return (role, step) in self._released

    def completions(self) -> dict[int, Completion]:
        tickets = [ticket for step in self._tickets.values() for ticket in step.values()]
        return {ticket.key: ticket.completion.result() for ticket in tickets if ticket.completion.done()}

    def forget(self, step: int) -> None:
        self._tickets.pop(step, None)
        self._released -= {(role, step) for role in ROLES}

    def take_letters(self) -> list[RemoteRequest]:
        letters = self._outbox
        self._outbox = []
        decoding = []
        for asked, completion in self.guests:
            if completion.done():
                letters.append(RemoteRequest(self._rank, asked.sender, asked.role, asked.key, completion.result()))
            else:
                decoding.append((asked, completion))
        self.guests = decoding
        return letters

    def deliver(self, letters: Iterable[RemoteRequest]) -> None:
        asked: dict[Role, dict[Request, Future[Completion]]] = {}
        for letter in letters:
            if isinstance(letter.content, Completion):
                self._sent.pop(letter.key).completion.set_result(letter.content)
            else:
                completion = Future[Completion]()
                completion.add_done_callback(lambda _: self._notify())
                self.guests.append((letter, completion))
                asked.setdefault(letter.role, {})[letter.content] = completion
        for role, requests in asked.items():
            self._engines[role].submit_all(requests)

    def _dispatch(self, role: Role, tickets: list[PendingRequest]) -> None:
        own = {}
        for ticket in tickets:
            if ticket.rank == self._rank:
                ticket.state = State.DECODING
                own[ticket.request] = ticket.completion
            else:
                ticket.state = State.SENT
                self._sent[ticket.key] = ticket
                self._outbox.append(RemoteRequest(self._rank, ticket.rank, role, ticket.key, ticket.request))
                self._notify()
        if own:
            self._engines[role].submit_all(own)


def key_of(role: Role, request: Request, stop: str) -> int:
    """Checkpoints store samples under it."""
    return derive_seed(role, request.seed, stop, zlib.crc32(request.prompt.tobytes()))
