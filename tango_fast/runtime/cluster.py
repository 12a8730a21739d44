"""Failure handling for a job of several ranks.

Each rank joins the job through `local_job` or `cluster_job`, which starts its watchdog. When one rank fails, every rank
ends with an error that names that rank, its host and the cause.
"""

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
from tango_fast.errors import InputError, RunError, Stopped, TransientError, describe_error, wrap_os_error
from tango_fast.runtime import flight_recorder, restarts, signals
from tango_fast.runtime.calls import exit_with
from tango_fast.runtime.files import share_results_within_node
from tango_fast.runtime.processes import START_TIMEOUTS, under_torchrun
from tango_fast.runtime.progress import progress_count, run_file_io
from tango_fast.runtime.redaction import redact
from tango_fast.runtime.rendezvous import POLL_SECONDS, Member, interface_to_peers, rendezvous, source_address
from tango_fast.runtime.watchdog import TICK_SECONDS, Failure, RankStatus, Watchdog, WatchdogSpec

_MIN_START_SECONDS = 60.0
_LINGER_SECONDS = 4 * TICK_SECONDS  # The store may end with this rank, so the others get time to read the failure.
_DIAGNOSIS_SECONDS = 15.0  # After a connection closes, the watchdogs get this long to find the rank that failed.
_CLEAN_UP_SECONDS = 20.0  # After a rank's own error, its peers get this long to close their trackers and engines.
_DUMP_SECONDS = 3.0
_LOST_CONNECTION = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")
_current: list["Membership"] = []  # This holds the membership of the outermost `cluster_job`, while it is open.


def is_lost_connection(error: BaseException) -> bool:
    """Return whether the error only says that a peer has disconnected, so that the real cause is on another rank."""
    from_backend = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
    return isinstance(error, dist.DistNetworkError) or bool(from_backend)


class Membership:
    """One rank's link to the job's failure handling.

    Creating it forks the rank's watchdog process, and starts a thread that reports the rank's status to the watchdog.
    """

    def __init__(self, spec: WatchdogSpec, attempt: str, store: dist.Store, run: RunConfig) -> None:
        self.spec = spec
        self.attempt = attempt
        self.store = dist.PrefixStore(attempt, store)  # Its keys belong to this attempt alone.
        self._run = run
        self._failure = Future[Failure]()
        self._closed = threading.Event()
        self._at_barrier = False
        self._disconnected = False
        self._connection, watchdog_end = Pipe()
        rank_pid = os.getpid()
        self._watchdog_pid = os.fork()  # A fork need not import torch again, and shares the imports' memory.
        if not self._watchdog_pid:
            self._connection.close()
            _run_watchdog(spec, watchdog_end, rank_pid)
        watchdog_end.close()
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

    def find_root_cause(self, error: BaseException) -> tuple[BaseException, Failure]:
        """Publish this rank's error to the other ranks, and return the exception to raise with its `Failure`.

        If the error is only a consequence of a failure that was published earlier, return that failure instead.
        """
        self._disconnected = is_lost_connection(error)
        if self._disconnected:
            wait([self._failure], _DIAGNOSIS_SECONDS)
        local = _failure_from(error, self.spec.name())
        with suppress(OSError):  # If the watchdog has died, the reporter thread reports that.
            self._connection.send(local)
        wait([self._failure], _DIAGNOSIS_SECONDS)
        first = self._failure.result() if self._failure.done() else local
        # torchrun sends SIGTERM to the ranks that outlive a failure, so a signal may be only a consequence too.
        is_consequence = (
            self._disconnected or str(error) == first.message or (local.kind == "signal" and first.kind != "signal")
        )
        return (first.error(), first) if is_consequence else (error, local)

    def close(self) -> None:
        self._closed.set()
        os.kill(self._watchdog_pid, signal.SIGKILL)
        os.waitpid(self._watchdog_pid, 0)
        self._reporter.join()
        self._connection.close()

    def _report(self) -> None:
        """Run the reporter thread. After a failure, exit the process unless the main thread ends in time."""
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
        """Send this rank's status to the watchdog at every tick, and return the failure that it finally sends back."""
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
    """Run the watchdog in the process that was just forked, and then exit that process."""
    try:
        gc.freeze()  # Collecting would copy the rank's pages, and could run the finalizers of its CUDA tensors.
        # Stop signals reach the whole process group, but the rank must still be watched while it saves.
        for number in signals.STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        sys.stderr = os.fdopen(os.dup(2), "w")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The store's client prints a C++ stack for a closed socket.
        Watchdog(spec, connection, rank_pid).run()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def _failure_from(error: BaseException, rank_name: str) -> Failure:
    """Convert an exception into a `Failure` that can be sent to the other ranks.

    An exception that the trainer did not raise on purpose counts as transient, since it may not happen again.
    """
    error = wrap_os_error(error) if isinstance(error, OSError) else error
    if isinstance(error, InputError):
        return Failure(f"{rank_name} refused its input: {error}", "input")
    if isinstance(error, RunError):
        failure = Failure(f"{rank_name} failed: {error}", "permanent", _CLEAN_UP_SECONDS)
        return failure._replace(kind="transient") if isinstance(error, TransientError) else failure
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return Failure(f"{rank_name} was asked to exit", "signal")
    return Failure(f"{rank_name} failed with {redact(describe_error(error))}", grace_seconds=_CLEAN_UP_SECONDS)


@contextmanager
def _join_job(
    run: RunConfig,
    store: dist.Store,
    open_store: Callable[[], dist.Store],
    rank: int,
    size: int,
    record_failure: Callable[[Failure], None],
) -> Iterator[Membership]:
    """Wait for the other ranks, start this rank's watchdog, and yield the membership.

    If the block raises an error, publish it to the other ranks and raise its root cause, which may be on another rank.
    The watchdog calls `open_store` to make its own connection to the same store, and `record_failure` on a failure.
    """
    local = Member(socket.gethostname(), source_address(os.environ["MASTER_ADDR"]) if under_torchrun() else "127.0.0.1")
    attempt, members = rendezvous(store, rank, size, local, _start_timeout(run))
    interface = interface_to_peers(local, members)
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
        with suppress(dist.DistNetworkError):  # Rank 0 has passed the barrier and exited, which closed the store.
            membership.barrier("finished")  # A rank that exited before the others had finished would count as dead.
        if rank == 0 and under_torchrun():  # Rank 0 may host the store, which the others are still polling.
            time.sleep(_LINGER_SECONDS)
    except BaseException as error:
        # Stop signals must not interrupt this: the rank is already ending, and its error must still be printed.
        with signals.handle_stop_signals(*signals.STOP_SIGNALS):
            cause, failure = membership.find_root_cause(error)
            if under_torchrun():
                if failure.is_permanent:
                    restarts.forbid_restart(failure.message, failure.kind == "input")
                time.sleep(_LINGER_SECONDS)
        if cause is error:
            raise
        raise cause from None
    finally:
        membership.close()


def _start_timeout(run: RunConfig) -> float:
    """Return how many seconds a rank waits for all the others to start."""
    return max(_MIN_START_SECONDS, START_TIMEOUTS * run.timeout)


@contextmanager
def local_job(run: RunConfig, store_file: str, rank: int, size: int) -> Iterator[Membership]:
    """Join the job whose ranks one parent process has started. They use a `FileStore`, which opens no port."""
    open_store = partial(dist.FileStore, store_file)
    with _join_job(run, open_store(), open_store, rank, size, lambda failure: None) as membership:
        yield membership


@contextmanager
def cluster_job(run: RunConfig, record_fault: Callable[[str], None] = lambda text: None) -> Iterator[Membership | None]:
    """Join the job whose ranks torchrun or srun has started, or yield None if there is no such launcher.

    A nested call yields the outer call's membership. The watchdog calls `record_fault` with the message of any failure
    other than invalid input.
    """
    if _current or not under_torchrun():
        yield next(iter(_current), None)
        return
    address = os.environ["MASTER_ADDR"]
    timeout = timedelta(seconds=_start_timeout(run))
    try:
        root, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistError as error:
        raise TransientError(f"the ranks did not all reach MASTER_ADDR = {address} ({describe_error(error)})") from None
    store = dist.PrefixStore("tango_fast", root)

    def open_store() -> dist.Store:
        return dist.PrefixStore("tango_fast", dist.TCPStore(address, int(os.environ["MASTER_PORT"]), timeout=timeout))

    def record_failure(failure: Failure) -> None:
        if failure.is_permanent:  # The rank may be killed before it can forbid a restart itself.
            restarts.write_requeue_marker("stop")
        if failure.kind != "input":
            record_fault(failure.message)

    stop = None
    with (
        restarts.check_restart_allowed(store),
        ExitStack() as cleanup,  # This closes only after any failure has been published to the other ranks.
        _join_job(run, store, open_store, rank, size, record_failure) as membership,
    ):
        cleanup.enter_context(share_results_within_node(membership.attempt))
        _current.append(membership)
        try:
            yield membership
        except Stopped as stopped:  # Every rank has saved and raises this, so it is an orderly end.
            stop = stopped
            if stop.args[0] != signal.SIGTERM:  # SIGINT and SIGHUP come from a person, who wants no restart.
                restarts.forbid_restart(f"{membership.spec.name()} was stopped by the user")
        finally:
            _current.clear()
    if stop:
        raise stop
