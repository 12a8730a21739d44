"""Benchmark metrics with 95% confidence intervals, and the folder that an evaluation is saved in."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.errors import warn
from tango_fast.evaluation.cases import Case
from tango_fast.evaluation.scoring import GeneratorRow, VerifierRow
from tango_fast.evaluation.step_truth import RESAMPLES, Estimate, StepConfusion, step_estimates, with_interval
from tango_fast.model.origin import read_export_step
from tango_fast.records import FAILED_STATUSES, NEEDS_CORRECT, REFERENCE_ASSISTED, mostly_failed
from tango_fast.runtime.files import atomic_folder, json_lines, write_json, write_text

FORMAT = 1
SUMMARY_FILE = "summary.json"
_MODEL_KEYS = ("model", "template", "chat", "temperature", "top_p", "max_prompt_tokens", "max_response_tokens")
_Z = 1.96  # This is the quantile of the normal distribution for a 95% interval.

ScoredRows = Sequence[GeneratorRow | VerifierRow]


@dataclass(frozen=True)
class BenchmarkScore:
    """The results of one benchmark. The field names are keys in summary.json."""

    cases: int
    role: Role
    figures: Mapping[str, Estimate]  # The keys are metric names, such as pass@1.
    counts: Mapping[str, int]  # These count the samples that went wrong, by cause.
    unscored: str = ""  # If some or all of the metrics are missing, this gives the reason.
    reference_assisted: bool = False  # The verifier saw the reference answers, which helps the metrics that use it.


@dataclass(frozen=True)
class Summary:
    """The contents of an evaluation's summary.json."""

    models: Mapping[Role, Settings]
    run: str | None
    step: int | None
    settings: Settings
    benchmarks: Mapping[str, BenchmarkScore]
    format: int = FORMAT

    @staticmethod
    def read(folder: Path) -> "Summary":
        stored = json.loads((folder / SUMMARY_FILE).read_bytes())
        benchmarks = {name: BenchmarkScore(**fields) for name, fields in stored["benchmarks"].items()}
        return Summary(stored["models"], stored.get("run"), stored.get("step"), stored["settings"], benchmarks)

    def warn_about_scores(self) -> None:
        """Warn of each benchmark that has no score, or on which the verifier saw the reference answers."""
        for name, benchmark in self.benchmarks.items():
            if benchmark.unscored:
                warn("%s has no score, because %s", name, benchmark.unscored)
            if benchmark.reference_assisted:
                warn("on %s, %s", name, REFERENCE_ASSISTED)

    @property
    def flat(self) -> dict[str, float]:
        """The value of every metric without its interval, in the form {"math500/pass@1": 0.8}."""
        return {
            f"{name}/{metric}": estimate[0]
            for name, benchmark in self.benchmarks.items()
            for metric, estimate in benchmark.figures.items()
        }


def _group_by_benchmark(rows: ScoredRows) -> dict[str, ScoredRows]:
    """Return the rows of each benchmark, sorted by their index."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.benchmark].append(row)
    return {name: sorted(group, key=lambda row: row.index) for name, group in groups.items()}


def build_summary(config: Config, rows: ScoredRows, step: int | None = None) -> Summary:
    """Compute the metrics of every benchmark, and return them with the models and settings that were used.

    Pass `step` for a run in progress, whose config names the models that it started from. Otherwise the step is read
    from the models' folders.
    """
    saved_steps = (read_export_step(Path(role.model)) for role in config.roles.values())
    return Summary(
        models={name: {key: getattr(role, key) for key in _MODEL_KEYS} for name, role in config.roles.items()},
        run=None if step is None else config.run.dir,
        step=next((saved for saved in saved_steps if saved is not None), None) if step is None else step,
        settings=asdict(config.eval) | {"seed": config.run.seed, "reward": config.grading.reward},
        benchmarks={name: score_benchmark(group) for name, group in _group_by_benchmark(rows).items()},
    )


def save_evaluation(folder: Path, summary: Summary, rows: ScoredRows) -> None:
    """Write a folder atomically, with summary.json and one JSONL file of rows for each benchmark."""
    with atomic_folder(folder, replaces=False) as partial:
        for name, group in _group_by_benchmark(rows).items():
            write_text(partial / f"{name}.jsonl", json_lines(map(asdict, group)))
        write_json(partial / SUMMARY_FILE, asdict(summary))


def list_metric_names(config: Config, cases: Sequence[Case]) -> list[str]:
    """Return the names of the headline metrics that scoring these cases will give, such as math500/pass@1."""
    k = config.eval.samples
    names = []
    generator_metrics = {"pass@1": config.eval.greedy, f"avg@{k}": k}
    if k > 1:
        generator_metrics |= {f"verifier@{k}": config.eval.votes, f"pass@{k}": True, f"majority@{k}": True}
    for name, last_case in {case.benchmark: case for case in cases}.items():
        metrics: Mapping[str, object] = generator_metrics
        if last_case.solution is not None:
            correct = [case.first_wrong_step is None for case in cases if case.benchmark == name]
            has_both_classes = any(correct) and not all(correct)
            metrics = {
                "f1": has_both_classes,
                "balanced_accuracy": has_both_classes and last_case.labels,
                "step_f1": last_case.labels and not all(correct),
            }
        names += [f"{name}/{metric}" for metric, is_defined in metrics.items() if is_defined]
    return names


def score_benchmark(rows: ScoredRows) -> BenchmarkScore:
    """Compute the metrics of one benchmark from its rows, which are all the generator's or all the verifier's."""
    solved = [row for row in rows if isinstance(row, GeneratorRow)]
    judged = [row for row in rows if isinstance(row, VerifierRow)]
    return _score_generator(solved) if solved else _score_verifier(judged)


def wilson_interval(scores: Sequence[float]) -> Estimate:
    """Return the mean of the scores with its 95% Wilson interval.

    Pass one score for each problem, not for each sample, because the errors on one problem are not independent. For
    scores strictly between 0 and 1, the interval is conservative.
    """
    n = len(scores)
    mean = fmean(scores)
    centre = mean + _Z**2 / (2 * n)
    margin = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return [mean, *(min(1.0, max(0.0, end / (1 + _Z**2 / n))) for end in (centre - margin, centre + margin))]


def _score_generator(rows: Sequence[GeneratorRow]) -> BenchmarkScore:
    """Compute pass@1 and the metrics over k samples, leaving out any that rest on a function that mostly failed."""
    k = len(rows[0].samples)
    correct = [[sample.correct for sample in row.samples] for row in rows]
    scores: dict[str, Sequence[float]] = {
        "pass@1": [row.greedy.correct for row in rows if row.greedy],
        f"avg@{k}": [fmean(outcomes) for outcomes in correct if outcomes],
    }
    if k > 1:
        scores[f"pass@{k}"] = list(map(any, correct))
        scores[f"majority@{k}"] = [row.samples[row.majority].correct for row in rows if row.majority is not None]
        scores[f"verifier@{k}"] = [row.samples[row.chosen].correct for row in rows if row.chosen is not None]
    samples = [sample for row in rows for sample in (row.greedy, *row.samples) if sample]
    counts = {"truncated": sum(sample.truncated for sample in samples)}
    counts["too_long"] = sum(sample.too_long for sample in samples)
    counts |= {key: sum(sample.status == key for sample in samples) for key in ("no_answer", "timeout", "error")}
    unscored = _unscored_reason(Hooks.verdict.key, [sample.review.failed for sample in samples if sample.review])
    if unscored:
        scores.pop(f"verifier@{k}", None)
    ungraded = _unscored_reason(Hooks.reward.key, [sample.status in FAILED_STATUSES for sample in samples])
    if any(sample.status == "ambiguous" for sample in samples):
        ungraded = f"{Hooks.reward.key} gave a score of 2 or more, {NEEDS_CORRECT}"
    metrics = {name: wilson_interval(values) for name, values in scores.items() if values and not ungraded}
    assisted = any(sample.review.reference_assisted for sample in samples if sample.review)
    return BenchmarkScore(len(rows), "generator", metrics, counts, ungraded or unscored, assisted)


def _unscored_reason(key: str, failed: Sequence[bool]) -> str:
    """Return the reason to withhold a score if over half of the calls to the function `key` failed, or else ""."""
    reason = f"{key} failed or timed out on {sum(failed)} of {len(failed)} samples"
    return reason if mostly_failed(sum(failed), len(failed)) else ""


def _score_verifier(rows: Sequence[VerifierRow]) -> BenchmarkScore:
    """Compute how well the verifier finds the first wrong step of each solution.

    As in ProcessBench, F1 is the harmonic mean of the accuracies on solutions with and without an error. An unreadable
    verdict counts as wrong in both. A benchmark that labels every step also gets the balanced accuracy of the final
    verdicts, and the F1 over steps.
    """
    correct = np.array([row.first_wrong_step is None for row in rows])
    readable = np.array([row.review.judgements is not None for row in rows])
    hits = readable & [row.first_wrong_step == row.review.first_wrong_step for row in rows]
    metrics = {}
    if correct.any() and not correct.all():
        metrics["f1"] = _bootstrap(lambda a, b: 2 * a * b / np.maximum(a + b, 1e-12), hits, correct)
    for name, class_hits in (("accuracy_with_error", hits[~correct]), ("accuracy_without_error", hits[correct])):
        metrics |= {name: wilson_interval(class_hits.tolist())} if len(class_hits) else {}
    if rows[0].labels and "f1" in metrics:
        agrees = np.array([row.review.correct for row in rows]) == correct
        metrics["balanced_accuracy"] = _bootstrap(lambda a, b: (a + b) / 2, agrees, correct)
    if rows[0].labels and not correct.all():
        confusions = [StepConfusion.of(row.labels, row.review.judgements) for row in rows]
        metrics["step_f1"] = step_estimates(confusions)["step_f1"]
    too_long = sum(not row.review.verifications and row.review.score is None for row in rows)
    counts = {"unreadable": int((~readable).sum()), "too_long": too_long}
    unscored = _unscored_reason(Hooks.verdict.key, [row.review.failed for row in rows])
    assisted = any(row.review.reference_assisted for row in rows)
    return BenchmarkScore(len(rows), "verifier", {} if unscored else metrics, counts, unscored, assisted)


def _bootstrap(combine: Callable[[Any, Any], Any], hits: np.ndarray, correct: np.ndarray) -> Estimate:
    """Return `combine` of the accuracies on correct and on incorrect solutions, with a 95% interval.

    Each accuracy is resampled independently from its Beta posterior under Jeffreys' prior.
    """
    rng = np.random.default_rng(0)
    classes = (hits[correct], hits[~correct])
    resampled = combine(*(rng.beta(group.sum() + 0.5, (~group).sum() + 0.5, RESAMPLES) for group in classes))
    return with_interval(combine(*(group.mean() for group in classes)), resampled)
