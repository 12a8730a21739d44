"""Records where the time goes: totals for the metrics, and a timeline in the JSON format that Perfetto opens."""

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
    """What one rank has recorded: the total seconds of each phase, and the events for the timeline."""

    seconds: Mapping[str, float]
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
    """Collects timed spans. Times are `time.time()`, which a rank and its children share. Any thread may record."""

    def __init__(self, rank: int = 0, timeline: bool = False) -> None:
        self._rank = rank
        self._timeline = timeline
        self._lock = threading.Lock()
        self._lanes: dict[str, int] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._events: list[Event] = []
        self._add_event(ph="M", name="process_name", args={"name": f"rank {rank}"})

    def record(self, lane: str, name: str, start: float, end: float, phase: str = "", ranks: int = 1) -> None:
        """Add a span to a lane of the timeline, and its time to the total of `phase`, which defaults to the lane.

        A span that this rank records on behalf of several `ranks` counts once for each, so that their mean is right.
        """
        with self._lock:
            self._seconds[phase or lane] += ranks * (end - start)
            if lane not in self._lanes:
                self._lanes[lane] = len(self._lanes) + 1
                self._add_event(tid=self._lanes[lane], ph="M", name="thread_name", args={"name": lane})
            self._add_event(tid=self._lanes[lane], ph="X", name=name, cat=lane, ts=start * 1e6, dur=(end - start) * 1e6)

    @contextmanager
    def span(self, name: str, lane: str = "trainer", phase: str = "") -> Iterator[None]:
        """Record the time that is spent inside the `with` block."""
        start = time.time()
        yield
        self.record(lane, name, start, time.time(), phase)

    def take(self) -> PhaseTimes:
        """Return and forget what was recorded since the last call."""
        with self._lock:
            times = PhaseTimes(dict(self._seconds), self._events)
            self._seconds = defaultdict(float)
            self._events = []
        return times

    def _add_event(self, **event: Any) -> None:
        if self._timeline:
            self._events.append({"pid": self._rank + 1, **event})  # Perfetto takes process 0 for the idle task.


def append_events(path: Path, events: Sequence[Event]) -> None:
    """Append events to a timeline, which is a complete JSON array after every call. A full disk leaves it as it was."""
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
    """Make a timeline valid JSON again if a killed process left it cut short, by dropping its last event."""
    text = path.read_text(encoding="utf-8")
    if not text.endswith(_END):
        complete = text.rpartition(",\n")[0]
        write_text(path, complete and complete + _END)
