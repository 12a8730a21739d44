"""Says in words when a run's metrics show that something is going wrong."""

from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean, median
from typing import Any

from tango_fast.config import Config

_QUIET_STEPS = 50  # before the same warning is given again
_WINDOW = 4  # steps, over which a trend is judged
_SHARES = {  # (the share at which it is a fault, what to say)
    "no_answer": (0.3, "solutions have no \\boxed{} answer: check generator.template, or fine-tune on the format"),
    "solution_truncated": (0.25, "solutions are truncated: raise generator.max_response_tokens"),
    "verification_truncated": (0.25, "verifications are truncated: raise verifier.max_response_tokens"),
    "unparsed": (0.5, "verifications cannot be parsed into step judgements: lengthen schedule.verifier_warmup"),
    "too_long_to_verify": (0.1, "solutions are too long to verify: raise verifier.max_prompt_tokens"),
    "grader_timeouts": (0.05, "answers timed out in grading and scored 0: raise grading.timeout"),
    "grader_errors": (0.05, "answers made the grader fail and scored 0: see the log above"),
}
_COUNTS = ("no_answer", "too_long_to_verify", "grader_timeouts", "grader_errors")


class Health:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._gaps: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._verdicts: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._warned: dict[str, int] = {}

    def warnings(self, row: dict[str, Any]) -> Iterator[str]:
        for kind, message in (*self._shares(row), *self._gap(row), *self._collapse(row)):
            if row["step"] >= self._warned.get(kind, -_QUIET_STEPS) + _QUIET_STEPS:
                self._warned[kind] = row["step"]
                yield f"warning, step {row['step']}: {message}"

    def _shares(self, row: dict[str, Any]) -> Iterator[tuple[str, str]]:
        algorithm, usable = self._config.algorithm, row["verification_usable"]
        solutions = row.get("groups_sampled", algorithm.problems) * (
            algorithm.group_size if row["role"] == "generator" else 1
        )
        shares = row | {key: row[key] / solutions for key in _COUNTS} | {"unparsed": usable is not None and 1 - usable}
        for key, (limit, message) in _SHARES.items():
            if (shares[key] or 0) > limit:
                yield key, f"{shares[key]:.0%} of {message}"

    def _gap(self, row: dict[str, Any]) -> Iterator[tuple[str, str]]:
        gaps = self._gaps[row["role"], row["staleness"]]  # stale samples rightly have a larger one
        if row["logprob_gap"]:
            gaps.append(row["logprob_gap"])
        if len(gaps) >= 2 * _WINDOW:
            first, last = median(gaps[:_WINDOW]), median(gaps[-_WINDOW:])
            if last > max(3 * first, 0.01):
                grown = f"the {row['role']}'s log-prob gap has grown from {first:.2g} to {last:.2g}"
                yield f"{row['role']} gap", f"{grown}: set algorithm.importance_cap=2, or lower the rate"

    def _collapse(self, row: dict[str, Any]) -> Iterator[tuple[str, str]]:
        if row["verifier_says_correct"] is not None:
            self._verdicts.append((row["verifier_says_correct"], row["accuracy"]))
        if len(self._verdicts) == _WINDOW:
            says, right = map(fmean, zip(*self._verdicts, strict=True))
            if abs(says - 0.5) > 0.48 and abs(says - right) > 0.1:
                verdict = f"it calls {max(says, 1 - says):.0%} of solutions {'correct' if says > 0.5 else 'incorrect'}"
                yield (
                    "collapse",
                    f"the verifier has collapsed: {verdict}, though {right:.0%} are right; lower verifier.lr",
                )
