"""The engine process: obeys commands, and decodes between them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from tango_fast.engines.spec import EngineBackend, EngineSpec
from tango_fast.engines.weight_sync import BucketHandle, Slot
from tango_fast.errors import describe_error
from tango_fast.records import Completion, EngineWork, Request
from tango_fast.runtime.devices import synchronize
from tango_fast.runtime.processes import write_output_to


class Decoded(NamedTuple):
    """The requests that finished, and the stretch of decoding that ended with them."""

    completions: list[tuple[int, Completion]]
    start: float
    end: float
    work: EngineWork


class _Server:
    """Its public methods are the commands. All but `submit` and `resume` are answered with None when done."""

    def __init__(self, spec: EngineSpec, bucket: BucketHandle | None) -> None:
        self._device = spec.device
        self._buffer = bucket.open() if bucket else torch.empty(0)
        self._sampler = _build(spec)
        self._held: list[tuple[int, Request]] = []
        self._running = False
        self._unfinished = 0
        self._version = 0

    def submit(self, requests: Sequence[tuple[int, Request]]) -> None:
        self._held += requests
        self._unfinished += len(requests)

    def pause(self) -> None:
        self._running = False

    def resume(self, threads: int) -> None:
        if self._device.type == "cpu":
            torch.set_num_threads(threads)
        self._running = True

    def sleep(self) -> None:
        if self._unfinished > len(self._held):
            raise RuntimeError("told to sleep while decoding, which would lose the requests")
        self._running = False
        self._sampler.sleep()

    def start_load(self) -> None:
        self._sampler.start_load()

    def load(self, slots: Sequence[Slot]) -> None:
        self._sampler.load((slot.name, slot.view(self._buffer)) for slot in slots)

    def finish_load(self, version: int) -> None:
        self._sampler.finish_load()
        self._version = version

    def _serve(self, parent: Connection) -> None:
        start = None
        work = EngineWork()
        while True:
            while not (self._running and self._unfinished) or parent.poll():
                command, *arguments = parent.recv()
                getattr(self, command)(*arguments)
                if command not in ("submit", "resume"):
                    synchronize(self._device)
                    parent.send(None)
                    start = None
            for key, request in sorted(self._held, key=lambda held: _order(held[1])):
                self._sampler.add(key, request)
            self._held.clear()
            start = start or time.time()
            finished, drafted, accepted = self._sampler.step()
            work += EngineWork(1, drafted, accepted)
            if finished or time.time() > start + 0.5:  # so that silence means a hang
                self._unfinished -= len(finished)
                stamped = [(key, replace(completion, version=self._version)) for key, completion in finished]
                parent.send(Decoded(stamped, start, time.time(), work))
                start = None
                work = EngineWork()


def _order(request: Request) -> tuple[int, bytes, int]:
    """Keeps equal prompts together, and does not depend on who submitted first."""
    return request.priority, request.prompt.tobytes(), request.seed


def _build(spec: EngineSpec) -> EngineBackend:
    if spec.kind == "vllm":
        from tango_fast.engines.vllm_engine import VllmEngine

        return VllmEngine(spec)
    from tango_fast.engines.torch_engine import TorchEngine

    return TorchEngine(spec)


def serve(parent: Connection, spec: EngineSpec, bucket: BucketHandle | None, log: Path) -> None:
    write_output_to(log)
    try:
        server = _Server(spec, bucket)
        parent.send(None)
        server._serve(parent)
    except Exception as error:
        parent.send(describe_error(error))
        raise
