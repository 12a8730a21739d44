"""A timeline of what ran when, in the JSON array format that Perfetto opens."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Trace:
    """Times are `time.time()`, which a rank and its children share. With no path it records nothing."""

    def __init__(self, path: Path | None = None, rank: int = 0) -> None:
        self._rank, self._lock = rank, threading.Lock()
        self._lanes: dict[str, int] = {}
        self._file = path.open("w") if path else None

    def record(self, lane: str, name: str, start: float, end: float) -> None:
        with self._lock:
            if self._file is None:
                return
            if lane not in self._lanes:
                self._write(lane, ph="M", name="thread_name", args={"name": lane})
            self._write(lane, ph="X", name=name, cat=lane, ts=start * 1e6, dur=(end - start) * 1e6)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.time()
        yield
        self.record("trainer", name, start, time.time())

    def close(self) -> None:
        with self._lock:
            if self._file:  # Perfetto also reads a killed run's file, which lacks the bracket
                self._file.write("\n]\n" if self._lanes else "[]\n")
                self._file.close()
            self._file = None

    def _write(self, lane: str, **event: object) -> None:
        assert self._file
        separator = ",\n" if self._lanes else "[\n"
        thread = self._lanes.setdefault(lane, len(self._lanes) + 1)
        self._file.write(separator + json.dumps({"pid": self._rank, "tid": thread, **event}))
