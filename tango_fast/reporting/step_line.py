"""The line that the terminal shows for each step, with an estimate of the time that is left."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from statistics import fmean

from tango_fast.algorithm.schedule import version_at
from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import ROLES, Config, Role
from tango_fast.runtime.status import format_duration

_RECENT_STEPS = 24  # The time left is estimated from this many of each role's steps.
_SFT_LINE_SECONDS = 1.0  # SFT steps that are faster than this do not all get a line.


class StepLines:
    """Formats the steps of one RL or SFT run, which must be given in order."""

    def __init__(self, config: Config, is_sft: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._config = config
        self._is_sft = is_sft
        self._clock = clock
        self._seconds: dict[Role, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_STEPS))
        self._timed_steps = 0
        self._paused_seconds = 0.0  # This is the time between those steps, for evaluations and checkpoints.
        self._last_step_at: float | None = None
        self._last_line_at = -math.inf

    def format(self, row: Row) -> str | None:
        """Return the line for a step that has just finished, or None for a fast SFT step that follows a recent line."""
        now = self._clock()
        # The first step also warms up the engines and kernels, so its time is used only until there is a second.
        if self._last_step_at is not None:
            self._seconds[row["role"]].append(row["seconds"])
            self._paused_seconds += now - self._last_step_at - row["seconds"]
            self._timed_steps += 1
        self._last_step_at = now
        steps = self._config.run.steps
        if self._is_sft and row["step"] < steps and now - self._last_line_at < _SFT_LINE_SECONDS:
            return None
        self._last_line_at = now

        parts = [f"{row['role']} update"]
        if self._is_sft:
            parts.append(f"loss {row['loss']:.3g}")
        else:
            parts.append(f"generator accuracy {_format_share(row['accuracy'])}")
            if self._config.verifier.enabled:
                parts.append(f"verifier balanced accuracy {_format_share(row['verifier_balanced_accuracy'])}")
        parts += [
            f"{row['seconds']:.{2 if row['seconds'] < 1 else 1}f} s",
            f"{format_duration(self._time_left(row))} left",
        ]
        return f"step {row['step']} of {steps}: {', '.join(parts)}"

    def _time_left(self, row: Row) -> float:
        """Estimate the seconds after this step. A role that has not been timed yet is taken to be as fast as this."""
        means = {role: fmean(seconds) for role, seconds in self._seconds.items()}
        default = means.get(row["role"], float(row["seconds"]))
        pause = self._paused_seconds / max(1, self._timed_steps)
        return sum(count * (means.get(role, default) + pause) for role, count in self._steps_left(row).items())

    def _steps_left(self, row: Row) -> Mapping[Role, int]:
        config = self._config
        if self._is_sft:
            return {row["role"]: config.run.steps - row["step"]}
        return {
            role: version_at(config, role, config.run.steps + 1) - version_at(config, role, row["step"] + 1)
            for role in ROLES
        }


def _format_share(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.2f}"
