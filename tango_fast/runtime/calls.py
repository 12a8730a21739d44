"""Function calls that run in child processes and return their results or errors to the parent."""

import math
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from tango_fast.errors import (
    InputError,
    RunError,
    Stopped,
    TransientError,
    configure_logging,
    describe_error,
    exit_status,
    format_error_line,
    wrap_os_error,
)
from tango_fast.runtime import signals
from tango_fast.runtime.processes import Worker, fast_imports, redirect_output
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.redaction import redact
from tango_fast.runtime.status import activity, show_status

_parent: list[Connection] = []  # In a child process this holds the connection to the parent. Otherwise it is empty.


class Call(NamedTuple):
    """A function to run in a child process, with the settings of that process."""

    name: str  # Error messages refer to the call by this name, such as "rank 1".
    function: Callable[[], object]
    env: Mapping[str, str] | None = None
    output: Path | None = None  # The child's stdout and stderr are appended to this file.
    timeout: float = math.inf  # The call counts as hung this many seconds after `call_in_subprocesses` began.
    shows_status: bool = False  # The child shows its own status line.


class _ListenerMessage(NamedTuple):
    """A value that a child sends to the parent's listener while its call is still running."""

    value: object


def send_to_listener(value: object) -> None:
    """Send a value from a child process to the `listener` that its parent passed to `call_in_subprocesses`."""
    _parent[0].send(_ListenerMessage(value))


def exit_with(error: InputError | RunError) -> NoReturn:
    """Exit this process at once, without cleaning up. Any thread may call this.

    A child of `call_in_subprocesses` sends the error to its parent. Any other process prints it to stderr.
    """
    with suppress(OSError, EOFError):
        if _parent:
            _reply_to_parent(error)
        else:
            print(format_error_line(error) + "\n", end="", file=sys.stderr, flush=True)
    os._exit(exit_status(error))


def call_in_subprocesses(
    calls: Sequence[Call],
    limit: int = 0,
    listener: Callable[[Any], None] | None = None,
    on_poll: Callable[[Collection[int]], None] = lambda running: None,
) -> list[Any]:
    """Run each call in its own child process, and return the results in order.

    The first error kills all the children and is raised here. If this process receives a stop signal, it sends SIGTERM
    to the children and still waits for their results. `listener` receives the values of `send_to_listener`, and
    `on_poll` the indices of the running calls, after any has started and at least twice a second.

    By default all calls run together, as the ranks of one job do. With `limit` they are independent jobs, of which at
    most that many run at a time. Jobs that have not started when a stop signal arrives are skipped, and return None.
    """
    pending = deque(enumerate(calls))
    running: dict[int, Worker] = {}
    results: list[object] = [None] * len(calls)
    began = time.monotonic()
    with ExitStack() as stack:
        while pending or running:
            while pending and len(running) < (limit or len(calls)):
                index, call = pending.popleft()
                if not (limit and signals.stop_signal()):
                    running[index] = Worker(_run_in_child, call.name, call.output, call.shows_status, env=call.env)
                    stack.callback(running[index].kill)
                    running[index].send(call.function)
            on_poll(running.keys())
            for index in _poll_children(calls, running, began):
                reply = _receive_reply(calls, running, index)
                if not isinstance(reply, _ListenerMessage):
                    results[index] = reply
                    worker = running.pop(index)
                    if limit:
                        worker.kill()
                elif listener:
                    listener(reply.value)
    return results


def _poll_children(calls: Sequence[Call], running: Mapping[int, Worker], began: float) -> list[int]:
    """Wait briefly, and return the indices of the calls whose children have sent a message or died.

    This also forwards a stop signal to the children, and raises an error if a call has exceeded its timeout.
    """
    if signals.stop_signal():
        for worker in running.values():
            worker.process.terminate()  # Every poll repeats this, since a child that is still starting ignores it.
    ready = wait([worker.connection for worker in running.values()], timeout=0.5)
    note_progress()  # Waiting here is not a hang: each child monitors its own work, or has a timeout below.
    for index in running:
        call = calls[index]
        if time.monotonic() - began > call.timeout:
            raise TransientError(f"{call.name} hung for {call.timeout:g} s on {socket.gethostname()}")
    return [index for index, worker in running.items() if worker.connection in ready]


def _receive_reply(calls: Sequence[Call], running: Mapping[int, Worker], index: int) -> object:
    """Return the next message from the child of `calls[index]`, or raise an error if it failed or died."""

    def death_error(dead: int) -> RunError:
        where = f"see {calls[dead].output}" if calls[dead].output else "its output is above"
        return TransientError(f"{calls[dead].name} {running[dead].describe_exit()} on {socket.gethostname()}; {where}")

    try:
        reply = running[index].connection.recv()
    except (EOFError, OSError):
        raise death_error(index) from None
    if isinstance(reply, InputError | RunError) or (isinstance(reply, Stopped) and not signals.stop_signal()):
        exited = [peer for peer, worker in running.items() if worker.process.poll() is not None]
        raise death_error(exited[0]) if exited else reply  # If a child has died, that caused its peers' errors.
    return reply


def _run_in_child(parent: Connection, name: str, output: Path | None, shows_status: bool) -> None:
    """Receive a call's function in this child process, run it, and send its result or its error to the parent.

    The function comes in a message of its own, so that the status line is shown while its modules are imported.
    """
    _parent.append(parent)
    if output:
        redirect_output(output)
    configure_logging()
    with show_status() if shows_status else nullcontext():
        with activity(f"starting {name}"), fast_imports():
            function = pickle.loads(parent.recv_bytes())
        result = _result_or_error(name, function)
    _reply_to_parent(result)


def _result_or_error(name: str, function: Callable[[], object]) -> object:
    try:
        with signals.handle_stop_signals(signal.SIGTERM):
            return function()
    except (InputError, RunError, Stopped) as error:
        return error
    except OSError as error:
        return wrap_os_error(error)
    except Exception as error:
        traceback.print_exc()
        return RunError(f"{name} failed with {redact(describe_error(error))}")


def _reply_to_parent(result: object) -> None:
    _parent[0].send_bytes(pickle.dumps(result))  # This copies tensors, which `send` would try to share.
    _parent[0].recv()  # Stay alive until the parent kills this process, so that no peer reports a broken connection.
