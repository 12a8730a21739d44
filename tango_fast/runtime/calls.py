"""Calls functions in child processes, and brings back their results or their errors."""

import math
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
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
    error_for,
    error_line,
    exit_status,
)
from tango_fast.runtime import signals
from tango_fast.runtime.processes import Worker, write_output_to
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.redaction import redacted

_parent: list[Connection] = []  # in a child


class Call(NamedTuple):
    name: str  # for errors, as in "rank 1"
    function: Callable[[], object]
    env: Mapping[str, str] | None = None
    output: Path | None = None  # a file for all that it prints
    timeout: float = math.inf  # This many seconds after `call_all` began, the call counts as hung.


class _Told(NamedTuple):
    value: object


def tell_parent(value: object) -> None:
    """For the listener that `call_all` was given."""
    _parent[0].send(_Told(value))


def exit_with(error: InputError | RunError) -> NoReturn:
    """End this process from any thread, without cleaning up. The error goes to the parent, or else to stderr."""
    with suppress(OSError, EOFError):
        if _parent:
            _reply_to_parent(error)
        else:
            print(error_line(error) + "\n", end="", file=sys.stderr, flush=True)
    os._exit(exit_status(error))


def call_all(calls: Sequence[Call], at_once: int = 0, listener: Callable[[Any], None] | None = None) -> list[Any]:
    """The first error ends them all. Once this process is asked to stop, it asks them, and waits for their results.

    With `at_once` they are independent jobs that take turns, and those that have not begun by then are left out.
    """
    waiting = deque(enumerate(calls))
    running: dict[int, Worker] = {}
    results: list[object] = [None] * len(calls)
    began = time.monotonic()
    with ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < (at_once or len(calls)):
                number, call = waiting.popleft()
                if not (at_once and signals.requested()):
                    running[number] = Worker(_answer, call, env=call.env)
                    stack.callback(running[number].kill)
            if signals.requested():
                for worker in running.values():
                    worker.process.terminate()  # again and again, since one that is still starting ignores it
            ready = wait([worker.connection for worker in running.values()], timeout=0.5)
            note_progress()  # A child watches its own work, or else has a timeout here.
            for number in running:
                call = calls[number]
                if time.monotonic() - began > call.timeout:
                    raise TransientError(f"{call.name} hung for {call.timeout:g} s on {socket.gethostname()}")
            for number in [number for number, worker in running.items() if worker.connection in ready]:
                reply = _reply(calls, running, number)
                if isinstance(reply, _Told) and listener:
                    listener(reply.value)
                elif not isinstance(reply, _Told):
                    results[number] = reply
                    worker = running.pop(number)
                    if at_once:
                        worker.kill()
    return results


def _reply(calls: Sequence[Call], running: Mapping[int, Worker], number: int) -> object:
    def death_of(dead: int) -> RunError:
        where = f"see {calls[dead].output}" if calls[dead].output else "its output is above"
        return TransientError(f"{calls[dead].name} {running[dead].ending()} on {socket.gethostname()}; {where}")

    try:
        reply = running[number].connection.recv()
    except (EOFError, OSError):
        raise death_of(number) from None
    if isinstance(reply, InputError | RunError) or (isinstance(reply, Stopped) and not signals.requested()):
        dead = [each for each, worker in running.items() if worker.process.poll() is not None]
        raise death_of(dead[0]) if dead else reply  # a death is the cause of its peers' errors
    return reply


def _answer(parent: Connection, call: Call) -> None:
    _parent.append(parent)
    if call.output:
        write_output_to(call.output)
    configure_logging()
    try:
        with signals.handling_signals(signal.SIGTERM):
            result = call.function()
    except (InputError, RunError, Stopped) as error:
        result = error
    except OSError as error:
        result = error_for(error)
    except Exception as error:
        traceback.print_exc()
        result = RunError(f"{call.name} failed with {redacted(describe_error(error))}")
    _reply_to_parent(result)


def _reply_to_parent(result: object) -> None:
    _parent[0].send_bytes(pickle.dumps(result))  # by value: `send` would try to share any tensors
    _parent[0].recv()  # stay until killed, so that no peer reports a broken connection
