"""The engine process, which executes its parent's commands and decodes between them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from tango_fast.engines.spec import EngineBackend, EngineSpec, WeightReader
from tango_fast.errors import describe_error
from tango_fast.records import Completion, EngineWork, Request
from tango_fast.runtime.processes import redirect_output


class DecodeReport(NamedTuple):
    """The requests that finished since the last report, with the time span and the work of that decoding."""

    completions: list[tuple[int, Completion]]
    start: float
    end: float
    work: EngineWork


class _Server:
    """The command loop around an engine backend.

    Its public methods are the commands. All but `submit` and `resume` are answered with None when they are done.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._device = spec.device
        self._backend = _make_backend(spec)
        self._pending: list[tuple[int, Request]] = []  # The backend has not received these yet.
        self._running = False
        self._unfinished = 0
        self._version = 0

    def submit(self, requests: Sequence[tuple[int, Request]]) -> None:
        self._pending += requests
        self._unfinished += len(requests)

    def pause(self) -> None:
        self._running = False

    def resume(self, threads: int) -> None:
        if self._device.type == "cpu":
            torch.set_num_threads(threads)
        self._running = True

    def sleep(self) -> None:
        if self._unfinished > len(self._pending):
            raise RuntimeError("the engine cannot sleep while it is decoding, because it would lose the requests")
        self._running = False
        self._backend.sleep()

    def start_load(self) -> None:
        self._backend.start_load()

    def load(self, read: WeightReader) -> None:
        self._backend.load(read)

    def finish_load(self, version: int) -> None:
        self._backend.finish_load()
        self._version = version

    def _serve(self, parent: Connection) -> None:
        """Execute commands forever, and run decoding steps whenever there are requests and no command is waiting."""
        start = None
        work = EngineWork()
        while True:
            while not (self._running and self._unfinished) or parent.poll():
                command, *arguments = parent.recv()
                getattr(self, command)(*arguments)
                if command not in ("submit", "resume"):
                    self._backend.synchronize()
                    parent.send(None)
                    start = None
            for key, request in sorted(self._pending, key=lambda item: _admission_order(item[1])):
                self._backend.add(key, request)
            self._pending.clear()
            start = start or time.time()
            finished, drafted, accepted = self._backend.step()
            work += EngineWork(1, drafted, accepted)
            if finished or time.time() > start + 0.5:  # Reporting regularly lets the client take silence for a hang.
                self._unfinished -= len(finished)
                stamped = [(key, replace(completion, version=self._version)) for key, completion in finished]
                parent.send(DecodeReport(stamped, start, time.time(), work))
                start = None
                work = EngineWork()


def _admission_order(request: Request) -> tuple[int, bytes, int]:
    """Return a sort key that keeps equal prompts together, and does not depend on the order of submission."""
    return request.priority, request.prompt.tobytes(), request.seed


def _make_backend(spec: EngineSpec) -> EngineBackend:
    if spec.kind == "vllm":
        from tango_fast.engines.vllm_engine import VllmEngine

        return VllmEngine(spec)
    from tango_fast.engines.torch_engine import TorchEngine

    return TorchEngine(spec)


def serve(parent: Connection, spec: EngineSpec, log: Path) -> None:
    """Run an engine in this process, with its output in `log`. An error is sent to the parent as a string."""
    redirect_output(log)
    try:
        server = _Server(spec)
        parent.send(None)
        server._serve(parent)
    except Exception as error:
        parent.send(describe_error(error))
        raise
