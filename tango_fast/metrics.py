"""One row of metrics.jsonl a step."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from tango_fast.records import Episode, StepPlan, UpdateStats

Row = dict[str, str | float | None]


def _mean(values: Iterable[float]) -> float | None:
    values = list(values)
    return fmean(values) if values else None


def balanced_accuracy(cases: Sequence[tuple[bool, bool | None]]) -> float | None:
    """From (grade, final judgement) pairs: the mean of both classes' recalls; None if one is absent."""
    right, wrong = (_mean(final == label for grade, final in cases if grade == label) for label in (True, False))
    return None if right is None or wrong is None else (right + wrong) / 2


def step_row(plan: StepPlan, episodes: Sequence[Episode], stats: UpdateStats, seconds: float) -> Row:
    attempts = [attempt for episode in episodes for attempt in episode.attempts]
    checks = [(attempt, sample) for attempt in attempts for sample in attempt.verifications]
    finals = [(attempt.grade.correct, sample.verdict.final) for attempt, sample in checks]
    return {
        "step": plan.step,
        "role": plan.role,
        **asdict(stats),
        "alpha": plan.alpha,
        "accuracy": _mean(attempt.grade.correct for attempt in attempts),
        "solution_tokens": _mean(len(attempt.solution.completion.tokens) for attempt in attempts),
        "solution_format": _mean(attempt.solution.format_score for attempt in attempts),
        "solution_truncated": _mean(attempt.solution.completion.truncated for attempt in attempts),
        "verifier_accuracy": _mean(grade == final for grade, final in finals),
        "verifier_balanced_accuracy": balanced_accuracy(finals),
        "verification_tokens": _mean(len(sample.completion.tokens) for _, sample in checks),
        "verification_format": _mean(sample.verdict.format_score for _, sample in checks),
        "verification_truncated": _mean(sample.completion.truncated for _, sample in checks),
        "verification_usable": _mean(sample.verdict.judgements is not None for _, sample in checks),
        "too_long_to_verify": sum(a.verifier_prompt is not None and not a.verifications for a in attempts),
        "no_answer": sum(attempt.grade.status == "no_answer" for attempt in attempts),
        "grader_timeouts": sum(attempt.grade.status == "timeout" for attempt in attempts),
        "grader_errors": sum(attempt.grade.status == "error" for attempt in attempts),
        "seconds": seconds,
    }


def append_row(path: Path, row: Row) -> None:
    finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
    with path.open("a") as file:
        file.write(json.dumps(finite) + "\n")
