"""The watchdog, a small process beside each rank that finds the rank that has failed when a run cannot continue.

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

from tango_fast.errors import InputError, RunError, TransientError, format_error_line
from tango_fast.runtime.processes import STOPPED_SECONDS, is_stopped
from tango_fast.runtime.progress import io_byte_count

TICK_SECONDS = 0.5
# TCP doubles its pause between retransmissions, so a link that is down for 20 s can stay silent for up to 40.
SILENT_SECONDS = 42.0
_STORE_SILENT_SECONDS = SILENT_SECONDS + 3  # Ranks that still reach the store know more, so they report first.
_BRIEF_SILENCE_SECONDS = 5.0  # This much silence is enough to blame a rank once a connection has been closed.
_PUBLISH_SECONDS = 2.0
_MIN_IO_BYTES = 2**16  # Reading or writing this much in one tick counts as progress. Polling and logging stay below it.
# A hang is reported after this many times `run.timeout`. Engines and file systems time out after one, so that their
# more precise errors come first.
_HANG_TIMEOUTS = 2
_FAILURE_KEY = "failure"


class Failure(NamedTuple):
    """The reason why a run ends, in a form that can be sent between ranks as JSON."""

    message: str
    kind: Literal["input", "permanent", "transient", "signal"] = "transient"
    grace_seconds: float = 5.0  # A rank that has not ended by itself after this long exits without cleaning up.
    is_hang: bool = False  # After a hang, each rank writes its stacks and flight recorder to the run's logs.

    @property
    def is_permanent(self) -> bool:
        """Return whether another attempt would fail in the same way."""
        return self.kind in ("input", "permanent")

    def error(self) -> InputError | RunError:
        """Return the exception that a rank raises for this failure."""
        if self.kind == "input":
            return InputError(self.message)
        return RunError(self.message) if self.is_permanent else TransientError(self.message)


class RankStatus(NamedTuple):
    """The status that a rank sends to its watchdog at every tick, unless another of its threads holds the GIL."""

    progress: int  # This is the rank's `progress_count`.
    waiting: bool  # The rank is blocked in a collective or a barrier, so it is not the one that hangs.
    disconnected: bool  # A peer has closed its connection.


@dataclass(frozen=True)
class WatchdogSpec:
    """The settings of one rank's watchdog."""

    open_store: Callable[[], dist.Store]
    rank: int
    hosts: Sequence[str]  # This lists the host name of every rank.
    interface: str  # The rank reaches the others through this network interface.
    timeout: float  # This is `run.timeout`.
    launcher_pid: int | None  # This is the process ID of torchrun's agent, if there is one.
    record_failure: Callable[[Failure], None]

    def name(self, *ranks: int) -> str:
        """Name these ranks and their hosts for a message, or this rank if none are given.

        Examples are "rank 3 on node1" and "ranks 2, 3 on node1 and rank 4 on node2".
        """
        by_host: dict[str, list[str]] = {}
        for rank in ranks or [self.rank]:
            by_host.setdefault(self.hosts[rank], []).append(str(rank))
        phrases = (f"{'ranks' if len(ids) > 1 else 'rank'} {', '.join(ids)} on {host}" for host, ids in by_host.items())
        return " and ".join(phrases)


class _Heartbeat(NamedTuple):
    """The state that a watchdog publishes in the store at every tick."""

    tick: int = 0
    progress: int = 0  # This counts the ticks in which the rank made progress.
    waiting: bool = False


def _parent_of(pid: int) -> int | None:
    with suppress(psutil.NoSuchProcess):
        return int(psutil.Process(pid).ppid())
    return None


class Watchdog:
    """The monitor of one rank, which runs in a process that the rank has forked.

    It receives `RankStatus` and `Failure` messages from its rank, and sends back the one `Failure` that ends the run.
    """

    def __init__(self, spec: WatchdogSpec, connection: Connection, rank_pid: int) -> None:
        self._spec = spec
        self._connection = connection
        self._rank_pid = rank_pid
        self._store: dist.Store | None = None
        self._store_thread = ThreadPoolExecutor(1)  # A call to the store blocks for as long as its link is down.
        self._now = 0.0  # The times whose names end in `_at` are readings of this clock. See `_advance_clock`.
        self._last_clock_reading = time.monotonic()
        self._status = RankStatus(0, waiting=False, disconnected=False)
        self._status_at = 0.0
        self._io_bytes = 0
        self._heartbeat = _Heartbeat()
        self._running_at = dict.fromkeys(filter(None, [rank_pid, spec.launcher_pid]), 0.0)
        self._beats = [_Heartbeat()] * len(spec.hosts)
        self._heard_at = [0.0] * len(spec.hosts)
        self._progress_at = 0.0

    def run(self) -> None:
        """Wait for a failure, send it to the rank and record it. Kill the rank if it does not exit in time."""
        failure = self._wait_for_failure()
        with suppress(OSError):  # The rank may be dead.
            self._connection.send(failure)
            os.kill(self._rank_pid, signal.SIGCONT)  # A rank that was stopped can then report the failure and exit.
        self._spec.record_failure(failure)
        deadline = time.monotonic() + failure.grace_seconds + _BRIEF_SILENCE_SECONDS
        while os.getppid() == self._rank_pid:
            if time.monotonic() > deadline:  # The rank holds the GIL, so it cannot exit by itself.
                print(format_error_line(failure.error()), file=sys.stderr, flush=True)
                os.kill(self._rank_pid, signal.SIGKILL)
                return
            time.sleep(0.05)

    def _wait_for_failure(self) -> Failure:
        """Run the checks and exchange heartbeats at every tick, until there is a failure to return.

        That is the first failure that any watchdog has published, or a local one if the store cannot be reached.
        """
        while True:
            failure = self._check_own_node(TICK_SECONDS) or self._check_heartbeats() or self._check_progress()
            exchange = self._store_thread.submit(self._exchange, failure)
            asked_at = self._now
            while not wait([exchange], _PUBLISH_SECONDS if failure else TICK_SECONDS).done:
                if failure:
                    return failure
                failure = self._check_own_node(0)
                if failure:
                    exchange = self._store_thread.submit(self._exchange, failure)
                elif self._now - asked_at > _STORE_SILENT_SECONDS:
                    silence = f"has not answered {self._spec.name()} for {_STORE_SILENT_SECONDS:.0f} s"
                    cause = f"{self._spec.hosts[0]} {silence}: it is down or stopped, or their link is down"
                    return self._check_own_link() or Failure(cause)
            if exchange.exception():
                # At a normal end the store closes too, but this process is then killed during the pause.
                time.sleep(0 if failure else TICK_SECONDS)
                return failure or Failure(f"rank 0 or its launcher on {self._spec.hosts[0]} died, and closed the store")
            published, beats = exchange.result()
            if published:
                return published
            self._record_heartbeats(beats)

    def _exchange(self, failure: Failure | None) -> tuple[Failure | None, list[_Heartbeat]]:
        """Publish this rank's heartbeat and any failure. Return the first published failure and all heartbeats."""
        keys = [_FAILURE_KEY, *(f"heartbeat/{rank}" for rank in range(len(self._spec.hosts)))]
        if not self._store:
            self._store = self._spec.open_store()
            for key in keys:  # Reading a key that does not exist would block.
                self._store.compare_set(key, "", "[]")
        if failure:
            self._store.compare_set(_FAILURE_KEY, "[]", json.dumps(failure))
        self._store.set(f"heartbeat/{self._spec.rank}", json.dumps(self._heartbeat))
        published, *beats = map(json.loads, self._store.multi_get(keys))
        return Failure(*published) if published else None, [_Heartbeat(*beat) for beat in beats]

    def _record_heartbeats(self, beats: list[_Heartbeat]) -> None:
        """Store the latest heartbeats, and note which ranks are alive and whether any has made progress."""
        for rank, (before, beat) in enumerate(zip(self._beats, beats, strict=True)):
            if beat.tick != before.tick:
                self._heard_at[rank] = self._now
            if beat.progress != before.progress:
                self._progress_at = self._now
        self._beats = beats

    def _check_own_node(self, seconds: float) -> Failure | None:
        """Read the rank's messages for `seconds`, and then advance the clock and update this rank's heartbeat.

        Return a failure if the rank has sent one, or if the rank or its launcher has died or is stopped.
        """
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

        io_bytes = io_byte_count(Path(f"/proc/{self._rank_pid}"))
        progressed = self._status.progress != progress_before or io_bytes - self._io_bytes >= _MIN_IO_BYTES
        self._io_bytes = io_bytes
        waiting = self._status.waiting and self._now - self._status_at < _BRIEF_SILENCE_SECONDS
        self._heartbeat = _Heartbeat(self._heartbeat.tick + 1, self._heartbeat.progress + progressed, waiting)

        for pid in self._running_at:
            process_name = name if pid == self._rank_pid else f"the launcher of {name}"
            if pid != self._rank_pid and pid != _parent_of(self._rank_pid):
                return Failure(f"{process_name} died")
            if not is_stopped(pid):
                self._running_at[pid] = self._now
            elif self._now - self._running_at[pid] > STOPPED_SECONDS:
                return Failure(f"{process_name} has been stopped by a signal for {STOPPED_SECONDS:.0f} s")
        return None

    def _advance_clock(self) -> None:
        """Advance the watchdog's clock by the elapsed time, but by at most a few ticks.

        The limit means that suspending the whole job does not count as any rank's silence.
        """
        reading = time.monotonic()
        self._now += min(reading - self._last_clock_reading, 4 * TICK_SECONDS)
        self._last_clock_reading = reading

    def _silent_ranks(self, seconds: float) -> list[int]:
        """Return the ranks that have sent no heartbeat for more than `seconds`."""
        # Measuring up to this rank's own latest heartbeat leaves out the time in which the store did not answer.
        heard_own_at = self._heard_at[self._spec.rank]
        return [rank for rank, heard_at in enumerate(self._heard_at) if heard_own_at - heard_at > seconds]

    def _check_heartbeats(self) -> Failure | None:
        """Return a failure if any rank has sent no heartbeat for too long."""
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
        """Return a failure if this host's network interface is down, which would explain the silence of its peers."""
        interface = psutil.net_if_stats().get(self._spec.interface)
        if interface and interface.isup:
            return None
        return Failure(f"the link of {self._spec.name()} is down, on its interface {self._spec.interface}")

    def _check_progress(self) -> Failure | None:
        """Return a failure if no rank has made progress for too long. It names the ranks that are not waiting."""
        limit = _HANG_TIMEOUTS * self._spec.timeout
        if self._now - self._progress_at <= limit:
            return None
        silent = self._silent_ranks(_BRIEF_SILENCE_SECONDS)
        hung = [rank for rank, beat in enumerate(self._beats) if not beat.waiting or rank in silent]
        if hung:
            cause = f"{self._spec.name(*hung)} hung: no progress for {limit:g} s"
        else:
            cause = f"every rank has waited in a collective for {limit:g} s, so a GPU or the network is at fault"
        return Failure(f"{cause} (if it is only slow, raise run.timeout)", is_hang=True)
