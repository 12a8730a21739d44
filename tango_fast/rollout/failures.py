"""Stops a step before its update if the user's functions failed on most of its samples."""

from collections import Counter
from collections.abc import Iterable

from tango_fast.config.schema import Config
from tango_fast.errors import Fault, StepFailed
from tango_fast.records import NEEDS_CORRECT, Episode, mostly_failed

# A reward that takes `steps` fails whenever the step function does, so that function is checked first.
_KEYS = ("generator.step_style", "grading.reward", "verifier.verdict")

CallCounts = Counter[tuple[str, str]]  # by a function's key, and "calls", "failed", "timeout" or "unlabelled"


def count_calls(episodes: Iterable[Episode]) -> CallCounts:
    counts = CallCounts()
    for attempt in (attempt for episode in episodes for attempt in episode.attempts):
        grade = attempt.grade
        calls = [("generator.step_style", getattr(attempt.solution.text, "failed", False))]
        calls += [("grading.reward", not grade.known)]
        calls += [("verifier.verdict", sample.verdict.failed) for sample in attempt.verifications]
        for key, failed in calls:
            counts[key, "calls"] += 1
            counts[key, "failed"] += failed
        counts["grading.reward", "timeout"] += grade.status == "timeout"
        counts["grading.reward", "unlabelled"] += grade.is_ambiguous
    return counts


def require_working_functions(config: Config, step: int, counts: CallCounts) -> None:
    """Raise `StepFailed` if over half of a function's calls failed, or if the reward gave no label where one is due."""
    for key in _KEYS:
        failed = counts[key, "failed"]
        if mostly_failed(failed, counts[key, "calls"]):
            is_users = key in config.functions
            name = f"{key} = {config.functions[key]!r}" if is_users else "the built-in grader"
            remedy = "raise grading.timeout" if 2 * counts[key, "timeout"] > failed else "fix what the log shows"
            message = (
                f"{name} failed or timed out on {failed} of its {counts[key, 'calls']} calls in step {step}, so that "
                f"step was not applied: {remedy}, and run the same command again"
            )
            raise StepFailed(Fault(message, key if is_users else ""))
    if config.learns_from_labels and counts["grading.reward", "unlabelled"]:
        raise StepFailed(
            Fault(f"grading.reward gave a score of 2 or more in step {step}, {NEEDS_CORRECT}", "grading.reward")
        )
