"""Reports each step: to the terminal, to the run's JSONL logs, and to any trackers."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from tango_fast.checkpoint.folder import METRICS, SAMPLES, WARNINGS, Row, append_rows, write_on_first_rank
from tango_fast.config.schema import Command, Config
from tango_fast.errors import Fault, LogMessage, log
from tango_fast.reporting.step_line import StepLines
from tango_fast.reporting.trackers import open_trackers
from tango_fast.runtime.distributed import World
from tango_fast.runtime.status import activity


class RunLog:
    """The logs of a run that continues after `last_step`. All ranks call `add_step` and `flush`, and rank 0 writes.

    `messages` is the list that `collect_log_messages` is filling. Its warnings are moved to warnings.jsonl.
    """

    def __init__(
        self, world: World, config: Config, command: Command, last_step: int, messages: list[LogMessage]
    ) -> None:
        self.fault: Fault | None = None  # If the last write failed, this says why.
        self.unwritten_rows: dict[str, Sequence[Row]] = {}  # The next checkpoint stores these for a resume to append.
        self._world = world
        self._run = config.run
        self._last_step = last_step
        self._messages = messages
        self._lines = StepLines(config, is_sft=command == Command.SFT)
        self._stack = ExitStack()
        self.track = self._stack.enter_context(open_trackers(config, last_step, world.rank))
        self.close = self._stack.close

    def remaining_steps(self) -> Iterator[int]:
        """Iterate over the remaining steps, and name the current one in the status line."""
        for step in range(self._last_step + 1, self._run.steps + 1):
            with activity(f"step {step}"):
                yield step

    def add_step(self, row: Row, samples: Sequence[Row] = ()) -> None:
        """Report a step's metrics and samples, with the warnings that any rank has logged since the last step."""
        step = row["step"]
        self.track(step, row)
        line = self._lines.format(row) if self._world.rank == 0 else None
        if line:
            log.info("%s", line)
        self._append({METRICS: [row], SAMPLES: samples, WARNINGS: self._take_warnings(step)})

    def flush(self, step: int) -> None:
        """Retry the rows whose write failed, and write any new warnings under `step`."""
        warnings = [*self.unwritten_rows.get(WARNINGS, ()), *self._take_warnings(step)]
        self._append(self.unwritten_rows | {WARNINGS: warnings})

    def _take_warnings(self, step: int) -> list[Row]:
        """Return the distinct warnings that the ranks have logged since the last call, as rows, and clear them."""
        by_rank = self._world.gather([message.text for message in self._messages if message.level >= logging.WARNING])
        self._messages.clear()
        return [{"step": step, "message": text} for text in dict.fromkeys(chain(*by_rank))]

    def _append(self, rows_by_file: Mapping[str, Sequence[Row]]) -> None:
        """Append rows to the logs on rank 0. If that fails, set `fault`, and keep the rest in `unwritten_rows`."""
        unwritten = {name: rows for name, rows in rows_by_file.items() if rows}

        def append() -> None:
            for name in list(unwritten):
                append_rows(Path(self._run.dir, name), unwritten[name])
                del unwritten[name]

        self.fault = write_on_first_rank(self._world, append, self._run.timeout)
        self.unwritten_rows = dict(unwritten) if self.fault else {}  # Only rank 0's rows reach the checkpoint.
