"""Warnings, in plain words and with a remedy, for when a run's metrics show that training is going wrong."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median

from tango_fast.algorithm.schedule import version_at
from tango_fast.checkpoint.folder import Row
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config
from tango_fast.records import NEEDS_CORRECT
from tango_fast.reporting.metrics import CONFUSION, balanced_accuracy

Findings = Iterator[tuple[str, str]]  # A check yields a (kind, message) pair for each problem that it finds.

_REPEAT_AFTER_STEPS = 50  # The same kind of warning is given at most once in this many steps.
_NO_SIGNAL_STEPS = 8  # A role is warned about after this many updates in a row whose advantages are all 0.
_CHANCE_STEPS = 40  # The verifier has this many steps to become better than chance.
_NEAR_CHANCE = 0.55  # A balanced accuracy below this counts as chance.
# The verifier's balanced accuracy is pooled over this many steps, and compared with its best so far.
_DECLINE_STEPS = 8
_DECLINE = 0.2  # A larger fall gives a warning.
_MIN_CLASS_CASES = 50  # With fewer verifications of right or of wrong solutions, that accuracy is too noisy to compare.
_TREND_STEPS = 4  # The log-prob gap and the verifier's pass rate are judged over this many steps.
# Each entry has the share of a batch above which there is a warning, and the end of its message.
_SHARE_LIMITS = {
    "no_answer": (0.3, "solutions have no \\boxed{} answer: check generator.template, or fine-tune on the format"),
    "solution_truncated": (0.25, "solutions are truncated: raise generator.max_response_tokens"),
    "verification_truncated": (0.25, "verifications are truncated: raise verifier.max_response_tokens"),
    "unparsed": (
        0.5,
        "verifications cannot be parsed into step judgements: if that lasts, fine-tune the verifier first",
    ),
    "too_long_to_verify": (0.1, "solutions are too long to verify: raise verifier.max_prompt_tokens"),
    "grader_timeouts": (
        0.05,
        "answers timed out in grading, and got their group's lowest reward: raise grading.timeout",
    ),
    "grader_errors": (0.05, "answers made the grader fail, and got their group's lowest reward: see the log above"),
}
_COUNT_METRICS = ("no_answer", "too_long_to_verify", "grader_timeouts", "grader_errors")

# The remaining constants are for detecting reward hacking.
_HISTORY_STEPS = 40  # At most this many generator steps are looked back over.
_END_STEPS = 5  # The means of this many steps at the start and at the end of that history are compared.
_REWARD_RISE = 0.1  # A larger rise of the step rewards is examined. A solution's step rewards sum to between -1 and 1.
# A larger rise in the share of unverifiable solutions is examined too. They earn 0, so step rewards need not rise.
_UNVERIFIABLE_RISE = 0.3
# Accuracy should gain this share of either rise. When whole solutions become correct, it gains half as much or more.
_ACCURACY_SHARE = 0.25
_SYMPTOM_RISE = 0.15  # It is a symptom if the share of unverifiable solutions, or of wrong ones that pass, rises more.
_SHRINK_RATIO = 0.8  # It is a symptom if solutions keep less than this share of their steps.


class HealthMonitor:
    """A monitor that reads each step's metrics, and warns of signs that training is going wrong.

    `earlier_rows` are the metrics from before a resume. `break_even_acceptance` is the acceptance rate of draft tokens
    at which speculative decoding is predicted to gain nothing.
    """

    def __init__(self, config: Config, earlier_rows: Iterable[Row] = (), break_even_acceptance: float = 0.0) -> None:
        self._break_even_acceptance = break_even_acceptance
        self._config = config
        self._rows = deque(earlier_rows, maxlen=_CHANCE_STEPS * 4)
        self._gaming = GamingDetector(self._rows)
        self._gaps: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._pass_rates_and_accuracies: deque[tuple[float, float]] = deque(maxlen=_TREND_STEPS)
        self._steps_without_signal = Counter[str]()
        self._last_warned: dict[str, int] = {}

    def warnings(self, row: Row) -> Iterator[str]:
        """Record a step's metrics, and yield the warnings that they call for, unless those were given recently."""
        self._rows.append(row)
        findings = [
            *self._check_chance_level(),
            *self._check_decline(),
            *self._check_shares(row),
            *self._check_logprob_gap(row),
            *self._check_collapse(row),
            *self._check_signal(row),
            *self._check_speculation(row),
            *self._gaming.warnings(row),
            *_check_hooks(row),
        ]
        for kind, message in findings:
            if row["step"] >= self._last_warned.get(kind, -_REPEAT_AFTER_STEPS) + _REPEAT_AFTER_STEPS:
                self._last_warned[kind] = row["step"]
                yield f"warning, step {row['step']}: {message}"

    def _count_solutions(self, row: Row) -> int:
        groups = row.get("groups_sampled", self._config.algorithm.problems)
        return groups * self._config.algorithm.group_size if row["role"] == "generator" else groups

    def _check_signal(self, row: Row) -> Findings:
        """Warn, with the likely cause, if a role's advantages have all been 0 for several of its updates in a row."""
        role = row["role"]
        steps = 0 if row["advantage_abs"] else self._steps_without_signal[role] + 1
        self._steps_without_signal[role] = steps
        planned_updates = version_at(self._config, role, self._config.run.steps + 1)
        if steps < max(1, min(_NO_SIGNAL_STEPS, planned_updates)):
            return
        truncated = row["solution_truncated" if role == "generator" else "verification_truncated"] or 0
        if self._config.algorithm.mask_truncated and truncated > 0.5:
            cause = f"its truncated responses are masked: raise {role}.max_response_tokens"
        elif role == "verifier":
            cause = "it writes no readable verdict, or always the same: fine-tune it first, as docs/research.md shows"
        elif row["accuracy"] == 1:
            cause = "every solution is right: use harder problems"
        elif row["accuracy"]:
            cause = "each problem's solutions all get the same reward: check it, or raise generator.temperature"
        elif row["no_answer"] > self._count_solutions(row) / 2:
            cause = "its solutions have no answer: raise generator.max_response_tokens, or fine-tune it on the format"
        else:
            cause = "no solution is right: check the reference answers with `tango-fast grade`, or use easier problems"
        finding = f"the {role}'s advantages have all been 0 for {steps} steps"
        yield f"{role} signal", f"{finding}, so it learns nothing; {cause}"

    def _check_shares(self, row: Row) -> Findings:
        """Warn if too much of the batch is truncated, unparsed, too long or ungraded."""
        usable = row["verification_usable"]
        shares = row | {key: row[key] / self._count_solutions(row) for key in _COUNT_METRICS}
        shares["unparsed"] = None if usable is None else 1 - usable
        for key, (limit, message) in _SHARE_LIMITS.items():
            if (shares[key] or 0) > limit:
                yield key, f"{shares[key]:.0%} of {message}"

    def _check_logprob_gap(self, row: Row) -> Findings:
        """Warn if the gap between the engine's and the trainer's log-probs has tripled, and is no longer negligible."""
        role = row["role"]
        gaps = self._gaps[role, row["staleness"]]  # Stale samples have a larger gap, so they are compared separately.
        if row["logprob_gap"]:
            gaps.append(row["logprob_gap"])
        if len(gaps) >= 2 * _TREND_STEPS:
            first = median(gaps[:_TREND_STEPS])
            last = median(gaps[-_TREND_STEPS:])
            if last > max(3 * first, 0.01):
                finding = f"the {role}'s log-prob gap has grown from {first:.2g} to {last:.2g}"
                yield f"{role} gap", f"{finding}: set algorithm.importance_cap=2, or lower {role}.lr"

    def _check_speculation(self, row: Row) -> Findings:
        """Warn if so few draft tokens are accepted that speculative decoding slows the sampling down."""
        acceptance = row.get("draft_acceptance")
        if acceptance is not None and acceptance < self._break_even_acceptance:
            finding = f"{acceptance:.1%} of drafted tokens are accepted"
            prediction = f"speculative decoding is predicted to pay only above {self._break_even_acceptance:.1%}"
            yield "speculation", f"{finding}, and {prediction}: set engine.speculation=false"

    def _check_chance_level(self) -> Findings:
        """Warn if the verifier is no better than chance in the later half of its last `_CHANCE_STEPS` steps."""
        rows = self._verified_rows()[-_CHANCE_STEPS:]
        if len(rows) < _CHANCE_STEPS:
            return
        accuracy = _pooled_balanced_accuracy(rows[len(rows) // 2 :], min_cases=1)
        if accuracy is not None and accuracy < _NEAR_CHANCE:
            finding = f"after {len(rows)} steps the verifier's balanced accuracy is {accuracy:.2f}"
            remedy = "fine-tune it first, as docs/research.md shows"
            yield "chance", f"{finding}, no better than chance, so its step rewards are noise: {remedy}"

    def _check_decline(self) -> Findings:
        """Warn if the verifier's balanced accuracy has fallen far below the best that it has had in the history."""
        rows = self._verified_rows()
        windows = [rows[end - _DECLINE_STEPS : end] for end in range(_DECLINE_STEPS, len(rows) + 1)]
        accuracies = [_pooled_balanced_accuracy(window, _MIN_CLASS_CASES) for window in windows]
        if accuracies and accuracies[-1] is not None:
            best = max(accuracy for accuracy in accuracies if accuracy is not None)
            if best - accuracies[-1] > _DECLINE:
                finding = f"the verifier's balanced accuracy has fallen from {best:.2f} to {accuracies[-1]:.2f}"
                rate = "generator.lr" if self._config.verifier.frozen else "verifier.lr or generator.lr"
                yield (
                    "decline",
                    f"{finding}, each over {_DECLINE_STEPS} steps: read the report's samples, and lower {rate}",
                )

    def _verified_rows(self) -> list[Row]:
        return [row for row in self._rows if any(map(row.get, CONFUSION))]

    def _check_collapse(self, row: Row) -> Findings:
        """Warn if the verifier gives nearly all solutions the same verdict, and their accuracy does not explain it."""
        recent = self._pass_rates_and_accuracies
        if row["verifier_says_correct"] is not None:
            recent.append((row["verifier_says_correct"], row["accuracy"]))
        if len(recent) == _TREND_STEPS:
            pass_rate, accuracy = map(fmean, zip(*recent, strict=True))
            if abs(pass_rate - 0.5) > 0.48 and abs(pass_rate - accuracy) > 0.1:
                verdict = "correct" if pass_rate > 0.5 else "incorrect"
                finding = f"it calls {max(pass_rate, 1 - pass_rate):.0%} of solutions {verdict}"
                remedy = "check its template" if self._config.verifier.frozen else "lower verifier.lr"
                yield "collapse", f"the verifier has collapsed: {finding}, though {accuracy:.0%} are right; {remedy}"


def _pooled_balanced_accuracy(rows: Sequence[Row], min_cases: int) -> float | None:
    """Return the balanced accuracy of these steps' verifications together, or None if a class has too few of them."""
    return balanced_accuracy({key: sum(row[key] for row in rows) for key in CONFUSION}, min_cases)


def _check_hooks(row: Row) -> Findings:
    """Warn if a function of the user's has failed, or the reward's scale does not show which solutions are correct."""
    for metric, key in (("step_style_errors", Hooks.step_style.key), ("verdict_errors", Hooks.verdict.key)):
        if row.get(metric):
            yield key, f"{key} failed or timed out on {row[metric]} texts, which have no step rewards: see the log"
    if row.get("verifier_reward_errors"):
        key = Hooks.verifier_reward.key
        finding = f"{key} failed or timed out on {row['verifier_reward_errors']} verifications"
        yield key, f"{finding}, which take the lowest reward of their groups: see the log"
    if row.get("ambiguous_scores"):
        finding = f"{Hooks.reward.key} gave a score of 2 or more, {NEEDS_CORRECT}"
        yield "scale", f"the logged accuracy may be wrong: {finding}"
    if row.get("step_label_errors"):
        finding = f"{Hooks.step_labels.key} failed or timed out on {row['step_label_errors']} solutions"
        yield "step labels", f"{finding}, which step_f1 leaves out: fix it, or raise grading.timeout"


class GamingDetector:
    """A detector of reward hacking, in which the generator earns step rewards without solving more problems.

    On a hard task, more steps become correct long before any answer does, so rising rewards prove nothing by
    themselves. A warning also needs a symptom: wrong solutions pass, solutions shrink, or they cannot be verified.
    """

    def __init__(self, earlier_rows: Iterable[Row]) -> None:
        self._rows = [row for row in earlier_rows if _has_step_rewards(row)]

    def warnings(self, row: Row) -> Findings:
        """Record a step's metrics, and yield a (kind, message) pair if the generator may be gaming the verifier."""
        if not _has_step_rewards(row):
            return
        self._rows = [*self._rows, row][-_HISTORY_STEPS:]
        if len(self._rows) < 2 * _END_STEPS:
            return
        rewards = self._trend("step_reward")
        accuracy = self._trend("accuracy")
        has_unearned_rewards = self._outruns_accuracy("step_reward", _REWARD_RISE)
        evades_verifier = self._outruns_accuracy("unverifiable", _UNVERIFIABLE_RISE)
        symptoms = ", and ".join(self._describe_symptoms())
        if (has_unearned_rewards or evades_verifier) and symptoms:
            yield (
                "gaming",
                f"the generator may be gaming the verifier: since step {self._rows[0]['step']} its step rewards have "
                f"gone from {rewards[0]:.2f} to {rewards[1]:.2f}, and accuracy from {accuracy[0]:.0%} to "
                f"{accuracy[1]:.0%}; {symptoms}. Read the report's samples, and lower algorithm.alpha or generator.lr",
            )

    def _outruns_accuracy(self, key: str, min_rise: float) -> bool:
        """Return whether a metric has risen by more than `min_rise` while accuracy has gained little."""
        before, now = self._trend(key)
        accuracy_before, accuracy_now = self._trend("accuracy")
        rise = now - before
        return rise > min_rise and accuracy_now - accuracy_before < _ACCURACY_SHARE * rise

    def _describe_symptoms(self) -> Iterator[str]:
        """Yield a phrase for each trend that suggests how the generator is gaming the verifier."""
        before, now = self._trend("solution_steps")
        if now < _SHRINK_RATIO * before:
            yield f"solutions have {now:.1f} steps where they had {before:.1f}"
        shares = {"unverifiable": "solutions cannot be verified", "wrong_pass_rate": "wrong solutions pass"}
        for key, description in shares.items():
            before, now = self._trend(key)
            if now - before > _SYMPTOM_RISE:
                yield f"{now:.0%} of {description}, up from {before:.0%}"

    def _trend(self, key: str) -> tuple[float, float]:
        """Return a metric's means over the first and the last `_END_STEPS` steps of the history."""
        values = [row[key] for row in self._rows if row[key] is not None] or [0.0]
        return fmean(values[:_END_STEPS]), fmean(values[-_END_STEPS:])


def _has_step_rewards(row: Row) -> bool:
    return row.get("role") == "generator" and row.get("step_reward") is not None
