"""Child processes that run one function, communicate over a private socket, and die with their parent."""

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

from tango_fast.runtime.signals import STOP_SIGNALS

STOPPED_SECONDS = 30.0  # A process that a signal has stopped for this long counts as dead.
START_TIMEOUTS = 3  # A rank or an engine may take this many times `run.timeout` to start.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CHILD_COMMAND = f"from {__name__} import _main; _main()"  # With `python -m`, this module would be imported twice.
# The names of torchrun's environment variables start with these prefixes.
_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def under_torchrun() -> bool:
    """Return whether torchrun, or a launcher that sets the same environment variables, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"))


def has_first_rank() -> bool:
    """Return whether this process is rank 0, or is the parent that will start rank 0."""
    return not under_torchrun() or os.environ["RANK"] == "0"


def env_without_torchrun() -> dict[str, str]:
    """Return the environment without torchrun's variables, for a child that must not join the ranks' process group."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_TORCHRUN)}


def is_stopped(pid: int) -> bool:
    """Return whether a signal such as SIGSTOP has stopped the process. A debugger's stop does not count."""
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.NoSuchProcess:
        return False


def redirect_output(log: Path) -> None:
    """Redirect this process's stdout and stderr to the end of a file, including the output of native code."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)


class Worker:
    """A child process that runs `function(connection, *args)` in a fresh interpreter.

    `self.connection` is the parent's end of the connection, and the child also inherits the file descriptors in `fds`.
    Set `has_subprocesses` if the child starts processes that would outlive it, as a tensor-parallel engine does.
    The child then gets a process group of its own, which `kill` ends.

    Linux kills the child when the thread that created it ends, so create it on a thread that outlives it.
    """

    def __init__(
        self,
        function: Callable[..., None],
        *args: object,
        env: Mapping[str, str] | None = None,
        fds: Sequence[int] = (),
        has_subprocesses: bool = False,
    ) -> None:
        self._leads_process_group = has_subprocesses
        parent_end, child_end = socket.socketpair()
        # The child inherits the signal mask, and unblocks the stop signals once it has begun to ignore them.
        with child_end, _block_signals(STOP_SIGNALS):
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_COMMAND, str(child_end.fileno()), str(os.getpid())],
                env={**(os.environ if env is None else env), "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=(child_end.fileno(), *fds),
                process_group=0 if has_subprocesses else None,
            )
        self.connection = Connection(parent_end.detach())
        self.send((function, args))

    def send(self, value: object) -> None:
        """Send the child a pickled value. If the child has already died, whoever waits for it reports that."""
        with contextlib.suppress(ConnectionError):
            self.connection.send_bytes(pickle.dumps(value))

    def describe_exit(self) -> str:
        """Wait briefly for the process to exit, and return a phrase for an error, such as "exited with status 1"."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        code = self.process.returncode
        if code is None:
            return "stopped answering"
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    def kill(self) -> None:
        """Kill the process and its descendants. It is safe to call this more than once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None and not self._leads_process_group:
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
        self.process.kill()
        self.process.wait()
        if self._leads_process_group:
            self._leads_process_group = False
            with contextlib.suppress(ProcessLookupError):
                for _ in range(50):  # The subprocesses get time to exit, and to have their shared memory removed.
                    os.killpg(self.process.pid, 0)
                    time.sleep(0.1)
                os.killpg(self.process.pid, signal.SIGKILL)


def end_descendants_with_this_process() -> None:
    """Make the processes that this one starts end with it. A worker that runs the user's code calls this.

    Orphaned descendants become children of this process, so that `Worker.kill` finds them. In case this process is
    killed from outside, a forked watcher waits for its death and then kills its process group.
    """
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not os.fork():
        os.closerange(3, 1024)  # The watcher must not keep the worker's socket open, or the parent sees no EOF.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1)
        if os.getppid() == os.getpgrp():
            signal.sigwait([signal.SIGUSR1])
        os.killpg(0, signal.SIGKILL)


@contextlib.contextmanager
def _block_signals(signals: Sequence[signal.Signals]) -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextlib.contextmanager
def fast_imports() -> Iterator[None]:
    """Pause garbage collection inside the block, to speed up importing torch and transformers.

    They create a million long-lived objects, and collections among those take a third of the import time. If the block
    is the first to import torch, the objects are then frozen, so that later collections skip them too.
    """
    is_first_import = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first_import and "torch" in sys.modules:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Otherwise Triton reports its objects as leaked.
        gc.enable()


def _main() -> None:
    """Run a `Worker`'s child process: tie its life to the parent's, then receive the function and call it."""
    faulthandler.enable()
    descriptor, parent_pid = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # The parent died before the line above took effect.
        return
    for number in STOP_SIGNALS:  # These may reach every process, but the parent needs its children while it saves.
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.set_inheritable(descriptor, False)  # A grandchild must not keep the socket open.
    connection = Connection(descriptor)
    with fast_imports():
        function, args = pickle.loads(connection.recv_bytes())
    function(connection, *args)
