"""A small process beside each rank that finds out which rank is at fault when a run cannot go on.

The watchdogs exchange heartbeats through torch's store. They are processes and not threads, so that a rank that holds
the GIL still has a heartbeat, and a rank that is killed can still be reported. The first watchdog to find a failure
publishes it, and every rank then ends with that one message. Restarting is left to Slurm or torchrun.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch.distributed as dist

from tango_fast.errors import InputError, RunError, TransientError, error_line
from tango_fast.runtime.processes import STOPPED_SECONDS, is_stopped
from tango_fast.runtime.progress import bytes_moved

TICK_SECONDS = 0.5
# TCP doubles its pause between retransmissions, so a link that is down for 20 s can stay silent for up to 40.
SILENT_SECONDS = 42.0
_STORE_SILENT_SECONDS = SILENT_SECONDS + 3  # The side that still reaches the store knows more, so it reports first.
_BRIEF_SILENCE_SECONDS = 5.0  # This is enough to blame a rank once a connection to it has been closed.
_PUBLISH_SECONDS = 2.0
_IO_BYTES = 2**16  # Reading or writing this much in one tick counts as progress. Polling and logging stay below it.
HANG_TIMEOUTS = 2  # Engines and file systems get one `run.timeout`, so their more precise errors come first.
FAILURE_KEY = "failure"


class Failure(NamedTuple):
    """Why a run ends, in the form that travels between ranks."""

    message: str
    kind: Literal["input", "permanent", "transient", "signal"] = "transient"
    grace_seconds: float = 5.0  # A rank that has not ended by itself after this long exits without cleaning up.
    is_hang: bool = False  # Each rank then writes down where it is.

    @property
    def is_permanent(self) -> bool:
        """Return whether another attempt would fail in the same way."""
        return self.kind in ("input", "permanent")

    def error(self) -> InputError | RunError:
        if self.kind == "input":
            return InputError(self.message)
        return RunError(self.message) if self.is_permanent else TransientError(self.message)


class RankStatus(NamedTuple):
    """What a rank tells its watchdog at every tick, unless another of its threads holds the GIL."""

    progress: int
    waiting: bool  # It is blocked in a collective, so it is not the one that hangs.
    disconnected: bool  # A peer has closed its connection.


@dataclass(frozen=True)
class WatchdogSpec:
    open_store: Callable[[], dist.Store]
    rank: int
    hosts: Sequence[str]  # This has each rank's host name.
    interface: str  # This rank reaches the others through it.
    timeout: float  # This is `run.timeout`.
    launcher_pid: int | None  # This is torchrun's agent, if there is one.
    record_failure: Callable[[Failure], None]

    def name(self, *ranks: int) -> str:
        """Return a phrase such as "rank 3 on node1" or "ranks 2, 3 on node1 and rank 4 on node2"."""
        by_host: dict[str, list[str]] = {}
        for rank in ranks or [self.rank]:
            by_host.setdefault(self.hosts[rank], []).append(str(rank))
        return " and ".join(f"rank{'s' * (len(own) > 1)} {', '.join(own)} on {host}" for host, own in by_host.items())


class _Heartbeat(NamedTuple):
    tick: int = 0
    progress: int = 0
    waiting: bool = False


def _parent_of(pid: int) -> int | None:
    with suppress(psutil.NoSuchProcess):
        return int(psutil.Process(pid).ppid())
    return None


class Watchdog:
    """Runs in the forked process. It receives a RankStatus or a Failure from its rank, and sends back one Failure."""

    def __init__(self, spec: WatchdogSpec, connection: Connection, rank_pid: int) -> None:
        self._spec = spec
        self._connection = connection
        self._rank_pid = rank_pid
        self._store: dist.Store | None = None
        self._store_thread = ThreadPoolExecutor(1)  # A call to the store blocks for as long as its link is down.
        self._now = 0.0
        self._last_clock_reading = time.monotonic()
        self._status = RankStatus(0, waiting=False, disconnected=False)
        self._status_at = 0.0
        self._bytes_moved = 0
        self._own_beat = _Heartbeat()
        self._running_at = dict.fromkeys(filter(None, [rank_pid, spec.launcher_pid]), 0.0)
        self._beats = [_Heartbeat()] * len(spec.hosts)
        self._heard_at = [0.0] * len(spec.hosts)
        self._progress_at = 0.0

    def run(self) -> None:
        failure = self._wait_for_failure()
        with suppress(OSError):  # The rank may be dead.
            self._connection.send(failure)
            os.kill(self._rank_pid, signal.SIGCONT)  # A rank that was stopped can then report the failure and exit.
        self._spec.record_failure(failure)
        deadline = time.monotonic() + failure.grace_seconds + _BRIEF_SILENCE_SECONDS
        while os.getppid() == self._rank_pid:
            if time.monotonic() > deadline:  # The rank holds the GIL, so it cannot exit by itself.
                print(error_line(failure.error()), file=sys.stderr, flush=True)
                os.kill(self._rank_pid, signal.SIGKILL)
                return
            time.sleep(0.05)

    def _wait_for_failure(self) -> Failure:
        while True:
            found = self._check_own_node(TICK_SECONDS) or self._check_heartbeats() or self._check_progress()
            exchange = self._store_thread.submit(self._exchange, found)
            asked_at = self._now
            while not wait([exchange], _PUBLISH_SECONDS if found else TICK_SECONDS).done:
                if found:
                    return found
                found = self._check_own_node(0)
                if found:
                    exchange = self._store_thread.submit(self._exchange, found)
                elif self._now - asked_at > _STORE_SILENT_SECONDS:
                    silence = f"has not answered {self._spec.name()} for {_STORE_SILENT_SECONDS:.0f} s"
                    cause = f"{self._spec.hosts[0]} {silence}: it is down or stopped, or their link is down"
                    return self._check_own_link() or Failure(cause)
            if exchange.exception():
                # At a normal end the store closes too, but this process is then killed during the pause.
                time.sleep(0 if found else TICK_SECONDS)
                return found or Failure(f"rank 0 or its launcher on {self._spec.hosts[0]} died, and closed the store")
            published, beats = exchange.result()
            if published:
                return published
            self._receive(beats)

    def _exchange(self, found: Failure | None) -> tuple[Failure | None, list[_Heartbeat]]:
        """Publish this rank's heartbeat and any failure. Return the first published failure and all heartbeats."""
        keys = [FAILURE_KEY, *(f"heartbeat/{rank}" for rank in range(len(self._spec.hosts)))]
        if not self._store:
            self._store = self._spec.open_store()
            for key in keys:  # Reading a key that does not exist would block.
                self._store.compare_set(key, "", "[]")
        if found:
            self._store.compare_set(FAILURE_KEY, "[]", json.dumps(found))
        self._store.set(f"heartbeat/{self._spec.rank}", json.dumps(self._own_beat))
        published, *beats = map(json.loads, self._store.multi_get(keys))
        return Failure(*published) if published else None, [_Heartbeat(*beat) for beat in beats]

    def _receive(self, beats: list[_Heartbeat]) -> None:
        for rank, (before, beat) in enumerate(zip(self._beats, beats, strict=True)):
            if beat.tick != before.tick:
                self._heard_at[rank] = self._now
            if beat.progress != before.progress:
                self._progress_at = self._now
        self._beats = beats

    def _check_own_node(self, seconds: float) -> Failure | None:
        """Listen to the rank for this long, advance the clock, and check the rank's and the launcher's processes."""
        name = self._spec.name()
        progress_before = self._status.progress
        deadline = time.monotonic() + seconds
        try:
            while self._connection.poll(max(0.0, deadline - time.monotonic())):
                message = self._connection.recv()
                if isinstance(message, Failure):
                    return message
                self._status = message
                self._status_at = self._now
        except (EOFError, OSError):
            return Failure(f"{name} died: see its output, and that host's kernel log for an out-of-memory kill")
        self._advance_clock()

        moved = bytes_moved(Path(f"/proc/{self._rank_pid}"))
        progressed = self._status.progress != progress_before or moved - self._bytes_moved >= _IO_BYTES
        self._bytes_moved = moved
        waiting = self._status.waiting and self._now - self._status_at < _BRIEF_SILENCE_SECONDS
        self._own_beat = _Heartbeat(self._own_beat.tick + 1, self._own_beat.progress + progressed, waiting)

        for pid in self._running_at:
            who = name if pid == self._rank_pid else f"the launcher of {name}"
            if pid != self._rank_pid and pid != _parent_of(self._rank_pid):
                return Failure(f"{who} died")
            if not is_stopped(pid):
                self._running_at[pid] = self._now
            elif self._now - self._running_at[pid] > STOPPED_SECONDS:
                return Failure(f"{who} has been stopped by a signal for {STOPPED_SECONDS:.0f} s")
        return None

    def _advance_clock(self) -> None:
        """Advance by at most a few ticks, so that suspending the whole job does not count as any rank's silence."""
        reading = time.monotonic()
        self._now += min(reading - self._last_clock_reading, 4 * TICK_SECONDS)
        self._last_clock_reading = reading

    def _silent_ranks(self, seconds: float) -> list[int]:
        heard_own_at = self._heard_at[self._spec.rank]  # Time in which the store did not answer is no peer's fault.
        return [rank for rank, heard_at in enumerate(self._heard_at) if heard_own_at - heard_at > seconds]

    def _check_heartbeats(self) -> Failure | None:
        limit = _BRIEF_SILENCE_SECONDS if self._status.disconnected else SILENT_SECONDS
        if not self._silent_ranks(limit):
            return None
        silent = self._silent_ranks(limit - 4 * TICK_SECONDS)
        cause = f"{self._spec.name(*silent)} sent no heartbeat for {limit:.0f} s"
        own_host = self._spec.hosts[self._spec.rank]
        other_hosts = set(self._spec.hosts) - {own_host}
        if len(other_hosts) > 1 and other_hosts == {self._spec.hosts[rank] for rank in silent}:
            return Failure(f"{own_host} is cut off from every other host: {cause}")
        return self._check_own_link() or Failure(f"{cause}: its host or link is down, or it is stopped")

    def _check_own_link(self) -> Failure | None:
        """Blame this host for a peer's silence if its own network interface is down."""
        interface = psutil.net_if_stats().get(self._spec.interface)
        if interface and interface.isup:
            return None
        return Failure(f"the link of {self._spec.name()} is down, on its interface {self._spec.interface}")

    def _check_progress(self) -> Failure | None:
        """Report a hang once no rank at all makes progress. The ranks that are not waiting are the ones at fault."""
        limit = HANG_TIMEOUTS * self._spec.timeout
        if self._now - self._progress_at <= limit:
            return None
        silent = self._silent_ranks(_BRIEF_SILENCE_SECONDS)
        hung = [rank for rank, beat in enumerate(self._beats) if not beat.waiting or rank in silent]
        if hung:
            cause = f"{self._spec.name(*hung)} hung: no progress for {limit:g} s"
        else:
            cause = f"every rank has waited in a collective for {limit:g} s, so a GPU or the network is at fault"
        return Failure(f"{cause} (if it is only slow, raise run.timeout)", is_hang=True)
