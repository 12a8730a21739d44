"""Where the time goes: totals for the metrics, and a timeline in the JSON format that Perfetto opens."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tango_fast.runtime.files import write_text

Event = dict[str, Any]
_END = "\n]\n"


class PhaseTimes(NamedTuple):
    seconds: Mapping[str, float]  # by the first word of the trainer's spans, and by lane for the others
    events: list[Event]


class Stopwatch:
    """Adds up the time that is spent inside `running`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


class Trace:
    """Times are `time.time()`, which a rank and its children share. Any thread may record."""

    def __init__(self, rank: int = 0, timeline: bool = False) -> None:
        self._rank = rank
        self._timeline = timeline
        self._lock = threading.Lock()
        self._lanes: dict[str, int] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[Event] = []
        self._add(ph="M", name="process_name", args={"name": f"rank {rank}"})

    def record(self, lane: str, name: str, start: float, end: float) -> None:
        with self._lock:
            self._seconds[name.split()[0] if lane == "trainer" else lane] += end - start
            if lane not in self._lanes:
                self._lanes[lane] = len(self._lanes) + 1
                self._add(tid=self._lanes[lane], ph="M", name="thread_name", args={"name": lane})
            self._add(tid=self._lanes[lane], ph="X", name=name, cat=lane, ts=start * 1e6, dur=(end - start) * 1e6)

    @contextmanager
    def span(self, name: str, lane: str = "trainer") -> Iterator[None]:
        start = time.time()
        yield
        self.record(lane, name, start, time.time())

    def take(self) -> PhaseTimes:
        """What was recorded since the last call."""
        with self._lock:
            spent = PhaseTimes(dict(self._seconds), self._events)
            self._seconds = defaultdict(float)
            self._events = []
        return spent

    def _add(self, **event: Any) -> None:
        if self._timeline:
            self._events.append({"pid": self._rank + 1, **event})  # Perfetto takes process 0 for the idle task


def append_events(path: Path, events: Sequence[Event]) -> None:
    """The file is a whole JSON array after every call. On a full disk it stays as it was."""
    size = path.stat().st_size if path.exists() else 0
    kept = max(size - len(_END), 0)
    opening = ",\n" if size else "[\n"
    try:
        _write_from(path, kept, opening + ",\n".join(map(json.dumps, events)) + _END)
    except OSError:
        _write_from(path, kept, _END if size else "")
        raise


def _write_from(path: Path, offset: int, text: str) -> None:
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(text.encode())


def repair_timeline(path: Path) -> None:
    """Drop the event in which a kill cut it short."""
    text = path.read_text(encoding="utf-8")
    if not text.endswith(_END):
        whole = text.rpartition(",\n")[0]
        write_text(path, whole and whole + _END)
