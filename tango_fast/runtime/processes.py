"""Child processes that run one function, talk over a private socket, and die with their parent."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tango_fast.runtime.signals import STOPS

STOPPED_SECONDS = 30.0  # A process that a signal has stopped for this long counts as dead.
START_TIMEOUTS = 3  # A rank or an engine may take this many times `run.timeout` to start.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_START = f"from {__name__} import _main; _main()"  # with -m, this module would be imported twice
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))


def env_without_torchrun() -> dict[str, str]:
    """The environment for a child that must not join the ranks' process group."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN)}


def is_stopped(pid: int) -> bool:
    """Return whether a signal such as SIGSTOP has stopped the process. A debugger's stop does not count."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


def write_output_to(log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


class Worker:
    """Runs `function(connection, *args)` in a fresh interpreter.

    The kernel kills it when the thread that made it ends, so make it on a thread that outlives it.
    """

    def __init__(
        self,
        function: Callable[..., None],
        *args: object,
        env: Mapping[str, str] | None = None,
        fds: Sequence[int] = (),
        has_workers: bool = False,  # processes of its own, which do not die with it
    ) -> None:
        self._leads = has_workers
        ours, theirs = socket.socketpair()
        with theirs, _blocked(STOPS):  # until it has begun to ignore them
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(os.getpid())],
                env={**(os.environ if env is None else env), "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), *fds),
                process_group=0 if has_workers else None,
            )
        self.connection = Connection(ours.detach())
        with contextlib.suppress(ConnectionError):  # it has died already, which whoever waits for it will report
            self.connection.send_bytes(pickle.dumps((function, args)))

    def ending(self) -> str:
        """How the process ended, for an error message."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        code = self.process.returncode
        if code is None:
            return "stopped answering"
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            running = self.process.poll() is None and not self._leads
            if running:
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
        self.process.kill()
        self.process.wait()
        if self._leads:
            self._leads = False
            with contextlib.suppress(ProcessLookupError):
                for _ in range(50):  # sound workers leave by themselves, and remove their shared memory
                    os.killpg(self.process.pid, 0)
                    time.sleep(0.1)
                os.killpg(self.process.pid, signal.SIGKILL)


def end_descendants_with_this_process() -> None:
    """For a worker that runs users' code. Orphans become its children, for `kill` to find; and if it is killed from
    outside, a watcher ends its process group."""
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not os.fork():
        os.closerange(3, 1024)  # the parent must see its worker's socket close
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1)
        if os.getppid() == os.getpgrp():
            signal.sigwait([signal.SIGUSR1])
        os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def _blocked(signals: Sequence[signal.Signals]) -> Iterator[None]:
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def fast_imports() -> Iterator[None]:
    """torch and transformers make a million lasting objects, and collecting among them is a third of their import."""
    first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first and "torch" in sys.modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports its objects as leaked
        gc.enable()


def _main() -> None:
    faulthandler.enable()
    descriptor, parent = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the line above
        return
    for number in STOPS:  # they may reach a whole job, but the parent needs its children while it saves
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    os.set_inheritable(descriptor, False)  # a grandchild must not keep the socket open
    connection = Connection(descriptor)
    with fast_imports():
        function, args = pickle.loads(connection.recv_bytes())
    function(connection, *args)
