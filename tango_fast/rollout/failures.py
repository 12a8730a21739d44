"""Stops a step before its update if the user's functions failed on most of its samples."""

from collections import Counter
from collections.abc import Iterable

from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config
from tango_fast.errors import Fault, StepFailed
from tango_fast.records import NEEDS_CORRECT, Episode, mostly_failed

CallCounts = Counter[tuple[str, str]]  # The keys are a hook's key, and "calls", "failed", "timeout" or "unlabelled".


def count_calls(episodes: Iterable[Episode]) -> CallCounts:
    """Count how often each hook was called for these episodes, and how often it failed."""
    counts = CallCounts()
    for attempt in (attempt for episode in episodes for attempt in episode.attempts):
        grade = attempt.grade
        grades = [(Hooks.reward, grade)]
        grades += [(Hooks.verifier_reward, sample.grade) for sample in attempt.verifications if sample.grade]
        calls = [(Hooks.step_style, attempt.solution.parsed.failed)]
        calls += [(Hooks.verdict, verdict.failed) for verdict in attempt.verdicts]
        for hook, result in grades:
            calls.append((hook, not result.known))
            counts[hook.key, "timeout"] += result.status == "timeout"
        for hook, failed in calls:
            counts[hook.key, "calls"] += 1
            counts[hook.key, "failed"] += failed
        counts[Hooks.reward.key, "unlabelled"] += grade.is_ambiguous
    return counts


def require_working_hooks(config: Config, step: int, counts: CallCounts) -> None:
    """Raise `StepFailed` if over half of a function's calls failed, or if the reward gave no label where one is due."""
    hooks = config.hooks
    # A reward that takes `steps` fails whenever the step function does, so that function is checked first.
    for hook in (hooks.step_style, hooks.reward, hooks.verdict, hooks.verifier_reward):
        failed = counts[hook.key, "failed"]
        calls = counts[hook.key, "calls"]
        if mostly_failed(failed, calls):
            name = f"{hook.key} = {hook.name!r}" if hook else "the built-in grader"
            remedy = "raise grading.timeout" if 2 * counts[hook.key, "timeout"] > failed else "fix what the log shows"
            message = (
                f"{name} failed or timed out on {failed} of its {calls} calls in step {step}, so that step was not "
                f"applied: {remedy}, and run the same command again"
            )
            raise StepFailed(Fault(message, hook.key if hook else ""))
    key = hooks.reward.key
    if config.learns_from_labels and counts[key, "unlabelled"]:
        raise StepFailed(Fault(f"{key} gave a score of 2 or more in step {step}, {NEEDS_CORRECT}", key))
