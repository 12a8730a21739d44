"""A rank's membership in a job of several processes: when one rank fails, all end with its host and its reason."""

import gc
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from tango_fast.config.schema import RunConfig
from tango_fast.errors import InputError, RunError, Stopped, TransientError, describe_error, error_for
from tango_fast.runtime import flight_recorder, restarts, signals
from tango_fast.runtime.calls import exit_with
from tango_fast.runtime.files import sharing_within_node
from tango_fast.runtime.processes import START_TIMEOUTS, under_torchrun
from tango_fast.runtime.progress import progress_count, run_file_io
from tango_fast.runtime.redaction import redacted
from tango_fast.runtime.rendezvous import POLL_SECONDS, Member, interface_to_peers, meet, source_address
from tango_fast.runtime.watchdog import TICK_SECONDS, Failure, RankStatus, Watchdog, WatchdogSpec

_LEAST_START_SECONDS = 60.0
_LINGER_SECONDS = 4 * TICK_SECONDS  # The store may end with this rank, so the others get time to read the failure.
_BLAME_SECONDS = 15.0  # After a connection closes, the watchdogs get this long to find out whose it was.
_CLEAN_UP_SECONDS = 20.0  # After a rank's own error, its peers get this long to close their trackers and engines.
_DUMP_SECONDS = 3.0
_LOST_CONNECTION = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_current: list["Membership"] = []


def is_lost_connection(error: BaseException) -> bool:
    """Return whether the error only says that some peer is gone, which makes this rank a witness and not the cause."""
    from_backend = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
    return isinstance(error, dist.DistNetworkError) or bool(from_backend)


class Membership:
    """Starts this rank's watchdog, and a thread that reports to it."""

    def __init__(self, spec: WatchdogSpec, attempt: str, store: dist.Store, run: RunConfig) -> None:
        self.spec = spec
        self.attempt = attempt
        self.store = dist.PrefixStore(attempt, store)  # Its keys belong to this attempt alone.
        self._run = run
        self._failure = Future[Failure]()
        self._closed = threading.Event()
        self._at_barrier = False
        self._disconnected = False
        self._connection, theirs = Pipe()
        rank_pid = os.getpid()
        self._watchdog_pid = os.fork()  # A fork has torch's store at once, and shares the memory of its imports.
        if not self._watchdog_pid:
            self._connection.close()
            _run_watchdog(spec, theirs, rank_pid)
        theirs.close()
        self._reporter = threading.Thread(target=self._report, name="watchdog reporter", daemon=True)
        self._reporter.start()

    def barrier(self, name: str) -> None:
        """Wait for every rank, or raise the failure of one. Unlike a collective, this needs no process group."""
        keys = [f"{name}/{rank}" for rank in range(len(self.spec.hosts))]
        self._at_barrier = True
        self.store.set(keys[self.spec.rank], "yes")
        while not self.store.check(keys):
            if wait([self._failure], POLL_SECONDS).done:
                raise self._failure.result().error()
        self._at_barrier = False

    def cause_of(self, error: BaseException) -> tuple[BaseException, Failure]:
        """Tell the other ranks of this rank's error, or find out which peer caused it. Return what to raise."""
        self._disconnected = is_lost_connection(error)
        if self._disconnected:
            wait([self._failure], _BLAME_SECONDS)
        own = failure_from(error, self.spec.name())
        with suppress(OSError):  # The reporter tells of a dead watchdog.
            self._connection.send(own)
        wait([self._failure], _BLAME_SECONDS)
        first = self._failure.result() if self._failure.done() else own
        # torchrun sends SIGTERM to the ranks that outlive a failure, so a signal may be only a consequence too.
        is_consequence = (
            self._disconnected or str(error) == first.message or (own.kind == "signal" and first.kind != "signal")
        )
        return (first.error(), first) if is_consequence else (error, own)

    def close(self) -> None:
        self._closed.set()
        os.kill(self._watchdog_pid, signal.SIGKILL)
        os.waitpid(self._watchdog_pid, 0)
        self._reporter.join()
        self._connection.close()

    def _report(self) -> None:
        try:
            failure = self._report_until_failure()
        except (EOFError, OSError):
            failure = Failure(f"the watchdog process of {self.spec.name()} died")
        if self._closed.is_set():
            return
        if failure.is_hang:
            dump = partial(flight_recorder.write_dump, Path(self._run.dir, "logs/hang"), self.spec.rank)
            with suppress(OSError):  # The file system may be what hangs.
                run_file_io(dump, _DUMP_SECONDS)
        self._failure.set_result(failure)
        if not self._closed.wait(failure.grace_seconds):  # The main thread is blocked, and cannot be interrupted.
            exit_with(failure.error())

    def _report_until_failure(self) -> Failure:
        progress = progress_count()
        progress_at = time.monotonic()
        while not self._connection.poll(TICK_SECONDS):
            if progress != progress_count():
                progress = progress_count()
                progress_at = time.monotonic()
            is_idle = time.monotonic() - progress_at > self._run.timeout  # A healthy rank never reads the recorder.
            waiting = self._at_barrier or (is_idle and flight_recorder.is_in_collective())
            self._connection.send(RankStatus(progress, waiting, self._disconnected))
        failure: Failure = self._connection.recv()
        return failure


def _run_watchdog(spec: WatchdogSpec, connection: Connection, rank_pid: int) -> NoReturn:
    try:
        gc.freeze()  # Collecting would copy the rank's pages, and could run the finalizers of its CUDA tensors.
        for number in signals.STOPS:  # They reach a whole process group, but the rank is still watched while it saves.
            signal.signal(number, signal.SIG_IGN)
        sys.stderr = os.fdopen(os.dup(2), "w")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The store's client prints a C++ stack for a closed socket.
        Watchdog(spec, connection, rank_pid).run()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def failure_from(error: BaseException, who: str) -> Failure:
    """Describe an error for the other ranks. One that the trainer did not raise on purpose may not come again."""
    error = error_for(error) if isinstance(error, OSError) else error
    if isinstance(error, InputError):
        return Failure(f"{who} refused its input: {error}", "input")
    if isinstance(error, RunError):
        failure = Failure(f"{who} failed: {error}", "permanent", _CLEAN_UP_SECONDS)
        return failure._replace(kind="transient") if isinstance(error, TransientError) else failure
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Failure(f"{who} was told to exit", "signal")
    return Failure(f"{who} failed with {redacted(describe_error(error))}", grace_seconds=_CLEAN_UP_SECONDS)


@contextmanager
def _joined(
    run: RunConfig,
    store: dist.Store,
    open_store: Callable[[], dist.Store],
    rank: int,
    size: int,
    record_failure: Callable[[Failure], None],
) -> Iterator[Membership]:
    """Meet the other ranks and start the watchdog. On an error, tell the other ranks and raise the first cause.

    `open_store` makes the watchdog's own connection to the same store.
    """
    own = Member(socket.gethostname(), source_address(os.environ["MASTER_ADDR"]) if under_torchrun() else "127.0.0.1")
    attempt, members = meet(store, rank, size, own, _start_seconds(run))
    interface = interface_to_peers(own, members)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # The watchdog needs the flight recorder to be on.
    spec = WatchdogSpec(
        lambda: dist.PrefixStore(attempt, open_store()),
        rank,
        [member.host for member in members],
        interface,
        run.timeout,
        os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None,
        record_failure,
    )
    membership = Membership(spec, attempt, store, run)
    try:
        yield membership
        with suppress(dist.DistNetworkError):  # Rank 0 has passed the barrier, and taken the store with it.
            membership.barrier("finished")  # Until then, a rank that left would count as dead.
        if rank == 0 and under_torchrun():  # It may host the store, which the others are still polling.
            time.sleep(_LINGER_SECONDS)
    except BaseException as error:
        with signals.handling_signals(
            *signals.STOPS
        ):  # The rank is ending already, and its reason must still be printed.
            cause, failure = membership.cause_of(error)
            if under_torchrun():
                if failure.is_permanent:
                    restarts.forbid_restart(failure.message, failure.kind == "input")
                time.sleep(_LINGER_SECONDS)
        if cause is error:
            raise
        raise cause from None
    finally:
        membership.close()


def _start_seconds(run: RunConfig) -> float:
    return max(_LEAST_START_SECONDS, START_TIMEOUTS * run.timeout)


@contextmanager
def local_job(run: RunConfig, store_file: str, rank: int, size: int) -> Iterator[Membership]:
    """Join the ranks that one parent process has started. Meeting through a file opens no port."""
    open_store = partial(dist.FileStore, store_file)
    with _joined(run, open_store(), open_store, rank, size, lambda failure: None) as membership:
        yield membership


@contextmanager
def cluster_job(run: RunConfig, record_fault: Callable[[str], None] = lambda text: None) -> Iterator[Membership | None]:
    """Join the ranks that torchrun or srun has started, if any. A nested call shares the outer one's membership."""
    if _current or not under_torchrun():
        yield next(iter(_current), None)
        return
    address = os.environ["MASTER_ADDR"]
    timeout = timedelta(seconds=_start_seconds(run))
    try:
        root, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistError as error:
        raise TransientError(f"the ranks did not all reach MASTER_ADDR = {address} ({describe_error(error)})") from None
    store = dist.PrefixStore("tango_fast", root)

    def open_store() -> dist.Store:
        return dist.PrefixStore("tango_fast", dist.TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=timeout))

    def record(failure: Failure) -> None:
        if failure.is_permanent:  # The rank may be killed before it can say so itself.
            restarts.leave_note("stop")
        if failure.kind != "input":
            record_fault(failure.message)

    stop = None
    with (
        restarts.unless_forbidden(store),
        ExitStack() as until_all_know,
        _joined(run, store, open_store, rank, size, record) as membership,
    ):
        until_all_know.enter_context(sharing_within_node(membership.attempt))
        _current.append(membership)
        try:
            yield membership
        except Stopped as stopped:  # Every rank has saved and raises this, so it is an orderly end.
            stop = stopped
            if stop.args[0] != signal.SIGTERM:  # Ctrl-C and a closed terminal are a person's doing.
                restarts.forbid_restart(f"{membership.spec.name()} was told to stop")
        finally:
            _current.clear()
    if stop:
        raise stop
