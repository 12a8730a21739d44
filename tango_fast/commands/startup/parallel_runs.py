"""Trains several runs in child processes, and shows their progress and warnings in the parent's output."""

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from tango_fast.config.schema import Config
from tango_fast.errors import WARNING_PREFIX, Stopped, progress_log
from tango_fast.runtime import signals, status
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.processes import env_without_torchrun

OUTPUT_LOG = "logs/output.log"


def run_in_parallel(command: Callable[[Config], None], configs: Mapping[str, Config], jobs: int) -> None:
    """Run a command on each named config, `jobs` at a time. Each one's output goes to a log in its run folder."""
    outputs = {name: Path(config.run.dir, OUTPUT_LOG) for name, config in configs.items()}
    calls = [
        Call(name, partial(command, config), env_without_torchrun(), outputs[name], shows_status=True)
        for name, config in configs.items()
    ]
    with signals.handle_stop_signals(*signals.STOP_SIGNALS), status.silenced():
        reporter = _ProgressReporter(outputs)
        try:
            call_in_subprocesses(calls, jobs, on_poll=reporter.update)
        finally:
            reporter.update(())
        if signals.stop_signal():
            raise Stopped(signals.stop_signal(), "stopped and saved: run the same command to go on")


class _LogFollower:
    """A reader of the lines that are added to a run's output log from now on."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.latest = "starting"  # This is the last line that was not a warning.
        self._offset = path.stat().st_size if path.exists() else 0

    def repeat_new_warnings(self) -> None:
        """Read the complete lines that are new, and log those that are warnings under the run's name."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            complete, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(complete + newline)
        for line in filter(None, complete.decode(errors="replace").splitlines()):
            if line.startswith(WARNING_PREFIX):
                progress_log.warning("%s: %s", self.name, line)
            else:
                self.latest = line


class _ProgressReporter:
    """Reports when each run starts and ends, its warnings as they come, and its latest line every few seconds."""

    def __init__(self, outputs: Mapping[str, Path]) -> None:
        self._logs = [_LogFollower(name, path) for name, path in outputs.items()]
        self._running: set[int] = set()
        self._ended = 0
        self._reported_at = time.monotonic()

    def update(self, running: Collection[int]) -> None:
        """Report what has happened since the last call. `running` has the indices of the runs that are going on."""
        for index in sorted(self._running):
            follower = self._logs[index]
            follower.repeat_new_warnings()
            if index not in running:
                self._ended += 1
                progress_log.info("%s: %s", follower.name, follower.latest)
                progress_log.info("%s: ended (%d of %d runs)", follower.name, self._ended, len(self._logs))
        for index in sorted(set(running) - self._running):
            progress_log.info("%s: started, with its output in %s", self._logs[index].name, self._logs[index].path)
        if time.monotonic() - self._reported_at >= status.PROGRESS_SECONDS:
            self._reported_at = time.monotonic()
            for index in sorted(self._running.intersection(running)):
                progress_log.info("%s: %s", self._logs[index].name, self._logs[index].latest)
        self._running = set(running)
