"""Says in words when a run's metrics show that something is going wrong."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from statistics import fmean, median

from tango_fast.algorithm.schedule import version_at
from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import Config
from tango_fast.records import NEEDS_CORRECT
from tango_fast.reporting.metrics import CONFUSION, balanced_accuracy

_QUIET_STEPS = 50  # before the same warning is given again
_SILENT_STEPS = 8
_CHANCE_STEPS = 40
_NEAR_CHANCE = 0.55
_WINDOW = 4  # steps, over which a trend is judged
_SHARES = {  # (the share at which it is a fault, what to say)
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
_COUNTS = ("no_answer", "too_long_to_verify", "grader_timeouts", "grader_errors")
_ENDS = 5  # generator steps at the start of the span, and as many at its end
_SPAN = 40  # the most generator steps that are looked back over
_REWARD_RISE = 0.1  # a solution's step rewards sum to between -1 and 1
_ACCURACY_SHARE = 0.25  # of that rise. Where whole solutions come right, accuracy gains half as much or more.
_SHARE_RISE = 0.15  # of the unverifiable solutions, or of the wrong ones that pass
_STEPS_LEFT = 0.8
_ESCAPE_RISE = 0.3  # of the unverifiable solutions. They earn 0, so step rewards need not rise with them.


class Health:
    def __init__(self, config: Config, earlier_rows: Iterable[Row] = (), break_even_acceptance: float = 0.0) -> None:
        """`break_even_acceptance` is the acceptance at which drafts are predicted to gain nothing."""
        self._break_even_acceptance = break_even_acceptance
        self._config = config
        self._rows = deque(earlier_rows, maxlen=_CHANCE_STEPS * 4)
        self._gaming = GamingWatch(self._rows)
        self._gaps: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._verdicts: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._without_signal = Counter[str]()  # steps in a row
        self._warned: dict[str, int] = {}

    def warnings(self, row: Row) -> Iterator[str]:
        self._rows.append(row)
        checks = (
            self._at_chance,
            self._shares,
            self._gap,
            self._collapse,
            self._no_signal,
            self._drafts,
            self._gaming.warnings,
            _function_errors,
        )
        for kind, message in [found for check in checks for found in check(row)]:
            if row["step"] >= self._warned.get(kind, -_QUIET_STEPS) + _QUIET_STEPS:
                self._warned[kind] = row["step"]
                yield f"warning, step {row['step']}: {message}"

    def _solutions(self, row: Row) -> int:
        algorithm = self._config.algorithm
        return row.get("groups_sampled", algorithm.problems) * (
            algorithm.group_size if row["role"] == "generator" else 1
        )

    def _no_signal(self, row: Row) -> Iterator[tuple[str, str]]:
        role = row["role"]
        steps = self._without_signal
        steps[role] = 0 if row["advantage_abs"] else steps[role] + 1
        if steps[role] < max(1, min(_SILENT_STEPS, version_at(self._config, role, self._config.run.steps + 1))):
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
        elif row["no_answer"] > self._solutions(row) / 2:
            cause = "its solutions have no answer: raise generator.max_response_tokens, or fine-tune it on the format"
        else:
            cause = "no solution is right: check the golds with `tango-fast grade`, or use easier problems"
        yield (
            f"{role} signal",
            f"the {role}'s advantages have all been 0 for {steps[role]} steps, so it learns nothing; {cause}",
        )

    def _shares(self, row: Row) -> Iterator[tuple[str, str]]:
        solutions = self._solutions(row)
        usable = row["verification_usable"]
        shares = row | {key: row[key] / solutions for key in _COUNTS} | {"unparsed": usable is not None and 1 - usable}
        for key, (limit, message) in _SHARES.items():
            if (shares[key] or 0) > limit:
                yield key, f"{shares[key]:.0%} of {message}"

    def _gap(self, row: Row) -> Iterator[tuple[str, str]]:
        gaps = self._gaps[row["role"], row["staleness"]]  # stale samples rightly have a larger one
        if row["logprob_gap"]:
            gaps.append(row["logprob_gap"])
        if len(gaps) >= 2 * _WINDOW:
            first = median(gaps[:_WINDOW])
            last = median(gaps[-_WINDOW:])
            if last > max(3 * first, 0.01):
                grown = f"the {row['role']}'s log-prob gap has grown from {first:.2g} to {last:.2g}"
                yield f"{row['role']} gap", f"{grown}: set algorithm.importance_cap=2, or lower the rate"

    def _drafts(self, row: Row) -> Iterator[tuple[str, str]]:
        acceptance = row.get("draft_acceptance")
        if acceptance is not None and acceptance < self._break_even_acceptance:
            yield (
                "drafts",
                f"{acceptance:.1%} of drafted tokens are accepted, and drafts are predicted to pay only above "
                f"{self._break_even_acceptance:.1%}: set engine.speculation=false",
            )

    def _at_chance(self, _: Row) -> Iterator[tuple[str, str]]:
        rows = [row for row in self._rows if any(map(row.get, CONFUSION))][-_CHANCE_STEPS:]
        if len(rows) < _CHANCE_STEPS:
            return
        late = rows[len(rows) // 2 :]
        cases = [case for row in late for key, case in CONFUSION.items() for _ in range(row[key])]
        accuracy = balanced_accuracy(cases)
        if accuracy is not None and accuracy < _NEAR_CHANCE:
            yield (
                "chance",
                f"after {len(rows)} steps the verifier's balanced accuracy is {accuracy:.2f}, no better than chance, "
                "so its step rewards are noise: fine-tune it first, as docs/research.md shows",
            )

    def _collapse(self, row: Row) -> Iterator[tuple[str, str]]:
        if row["verifier_says_correct"] is not None:
            self._verdicts.append((row["verifier_says_correct"], row["accuracy"]))
        if len(self._verdicts) == _WINDOW:
            says, right = map(fmean, zip(*self._verdicts, strict=True))
            if abs(says - 0.5) > 0.48 and abs(says - right) > 0.1:
                verdict = f"it calls {max(says, 1 - says):.0%} of solutions {'correct' if says > 0.5 else 'incorrect'}"
                remedy = "check its template" if self._config.verifier.frozen else "lower verifier.lr"
                yield "collapse", f"the verifier has collapsed: {verdict}, though {right:.0%} are right; {remedy}"


def _function_errors(row: Row) -> Iterator[tuple[str, str]]:
    for figure, key in (("step_style_errors", "generator.step_style"), ("verdict_errors", "verifier.verdict")):
        if row.get(figure):
            yield key, f"{key} failed or timed out on {row[figure]} texts, which have no step rewards: see the log"
    if row.get("ambiguous_scores"):
        yield "scale", f"the logged accuracy may be wrong: grading.reward gave a score of 2 or more, {NEEDS_CORRECT}"
    if row.get("step_label_errors"):
        failed = f"eval.step_labels failed or timed out on {row['step_label_errors']} solutions"
        yield "step labels", f"{failed}, which step_f1 leaves out: fix it, or raise grading.timeout"


class GamingWatch:
    """Tells when the generator earns its step rewards by something other than solving.

    On a hard task, more steps come right long before any answer does. So it also takes a sign of how the rewards
    are had: wrong solutions pass, or solutions shrink, or they escape judgement."""

    def __init__(self, earlier_rows: Iterable[Row]) -> None:
        self._rows = [row for row in earlier_rows if _has_step_rewards(row)]

    def warnings(self, row: Row) -> Iterator[tuple[str, str]]:
        if not _has_step_rewards(row):
            return
        self._rows = [*self._rows, row][-_SPAN:]
        if len(self._rows) < 2 * _ENDS:
            return
        rewards = self._trend("step_reward")
        accuracy = self._trend("accuracy")
        unearned = self._outruns_accuracy("step_reward", _REWARD_RISE)
        escaping = self._outruns_accuracy("unverifiable", _ESCAPE_RISE)
        signs = ", and ".join(self._signs())
        if (unearned or escaping) and signs:
            yield (
                "gaming",
                f"the generator may be gaming the verifier: since step {self._rows[0]['step']} its step rewards have "
                f"gone from {rewards[0]:.2f} to {rewards[1]:.2f}, and accuracy from {accuracy[0]:.0%} to "
                f"{accuracy[1]:.0%}; {signs}. Read the report's samples, and lower algorithm.alpha or generator.lr",
            )

    def _outruns_accuracy(self, key: str, least_rise: float) -> bool:
        before, now = self._trend(key)
        accuracy_before, accuracy_now = self._trend("accuracy")
        rise = now - before
        return rise > least_rise and accuracy_now - accuracy_before < _ACCURACY_SHARE * rise

    def _signs(self) -> Iterator[str]:
        before, now = self._trend("solution_steps")
        if now < _STEPS_LEFT * before:
            yield f"solutions have {now:.1f} steps where they had {before:.1f}"
        shares = {"unverifiable": "solutions cannot be verified", "wrong_pass_rate": "wrong solutions pass"}
        for key, what in shares.items():
            before, now = self._trend(key)
            if now - before > _SHARE_RISE:
                yield f"{now:.0%} of {what}, up from {before:.0%}"

    def _trend(self, key: str) -> tuple[float, float]:
        """The means at the span's start and at its end."""
        values = [row[key] for row in self._rows if row[key] is not None] or [0.0]
        return fmean(values[:_ENDS]), fmean(values[-_ENDS:])


def _has_step_rewards(row: Row) -> bool:
    return row.get("role") == "generator" and row.get("step_reward") is not None
