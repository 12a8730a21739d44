"""From scored rows to figures with 95% intervals, and the folder that holds both."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tango_fast.config.schema import Config, Role, Settings
from tango_fast.errors import warn
from tango_fast.evaluation.cases import Case
from tango_fast.evaluation.scoring import Judged, Solved
from tango_fast.evaluation.step_truth import RESAMPLES, Figure, Tally, step_figures, with_ends
from tango_fast.model.origin import step_of
from tango_fast.records import FAILED_STATUSES, NEEDS_CORRECT, mostly_failed
from tango_fast.runtime.files import atomic_folder, json_lines, write_json, write_text

FORMAT = 1
SUMMARY = "summary.json"
_ABOUT_A_MODEL = ("model", "template", "chat", "temperature", "top_p", "max_prompt_tokens", "max_response_tokens")
_Z = 1.96


ScoredRows = Sequence[Solved | Judged]


@dataclass(frozen=True)
class BenchmarkScore:
    cases: int
    role: Role
    figures: Mapping[str, Figure]
    counts: Mapping[str, int]  # of samples that went wrong, by the cause
    unscored: str = ""  # why some or all of the figures are missing


@dataclass(frozen=True)
class Summary:
    """What summary.json holds."""

    models: Mapping[Role, Settings]
    run: str | None
    step: int | None
    settings: Settings
    benchmarks: Mapping[str, BenchmarkScore]
    format: int = FORMAT

    @staticmethod
    def read(folder: Path) -> "Summary":
        stored = json.loads((folder / SUMMARY).read_bytes())
        benchmarks = {name: BenchmarkScore(**each) for name, each in stored["benchmarks"].items()}
        return Summary(stored["models"], stored.get("run"), stored.get("step"), stored["settings"], benchmarks)

    def warn_of_missing_scores(self) -> None:
        for name, benchmark in self.benchmarks.items():
            if benchmark.unscored:
                warn("%s has no score, because %s", name, benchmark.unscored)

    @property
    def flat(self) -> dict[str, float]:
        """As {"math500/pass@1": 0.8}."""
        return {
            f"{name}/{kind}": figure[0]
            for name, each in self.benchmarks.items()
            for kind, figure in each.figures.items()
        }


def _by_benchmark(rows: ScoredRows) -> dict[str, ScoredRows]:
    by_name = defaultdict(list)
    for row in rows:
        by_name[row.benchmark].append(row)
    return {name: sorted(own, key=lambda row: row.index) for name, own in by_name.items()}


def summary_of(config: Config, rows: ScoredRows, step: int | None = None) -> Summary:
    """With `step`, of a run in progress, whose config names the models that it started from."""
    steps = (step_of(Path(each.model)) for each in config.roles.values())
    return Summary(
        models={role: {key: getattr(each, key) for key in _ABOUT_A_MODEL} for role, each in config.roles.items()},
        run=None if step is None else config.run.dir,
        step=next((each for each in steps if each is not None), None) if step is None else step,
        settings=asdict(config.eval) | {"seed": config.run.seed, "reward": config.grading.reward},
        benchmarks={name: summarise(own) for name, own in _by_benchmark(rows).items()},
    )


def save_evaluation(folder: Path, summary: Summary, rows: ScoredRows) -> None:
    with atomic_folder(folder, replaces=False) as partial:
        for name, own in _by_benchmark(rows).items():
            write_text(partial / f"{name}.jsonl", json_lines(map(asdict, own)))
        write_json(partial / SUMMARY, asdict(summary))


def figure_names(config: Config, cases: Sequence[Case]) -> list[str]:
    """Of the figures that scoring these cases will give, such as math500/pass@1."""
    settings = config.eval
    k = config.eval.samples
    names = []
    given = {"pass@1": settings.greedy, f"avg@{k}": k, f"verifier@{k}": k > 1 and settings.votes}
    given |= dict.fromkeys([f"pass@{k}", f"majority@{k}"] if k > 1 else [], True)
    for name, case in {case.benchmark: case for case in cases}.items():
        kinds = [kind for kind, scored in given.items() if scored]
        if case.solution is not None:
            sound = [each.first_wrong_step is None for each in cases if each.benchmark == name]
            both = any(sound) and not all(sound)
            defined = {"f1": both, "balanced_accuracy": both and case.labels, "step_f1": case.labels and not all(sound)}
            kinds = [kind for kind, scored in defined.items() if scored]
        names += [f"{name}/{kind}" for kind in kinds]
    return names


def summarise(rows: ScoredRows) -> BenchmarkScore:
    solved = [row for row in rows if isinstance(row, Solved)]
    return _of_generator(solved) if solved else _of_verifier([row for row in rows if isinstance(row, Judged)])


def wilson(scores: Sequence[float]) -> Figure:
    """Over problems, not samples, whose errors are not independent. For shares between 0 and 1 it errs wide."""
    n = len(scores)
    mean = fmean(scores)
    centre = mean + _Z**2 / (2 * n)
    reach = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2))
    return [mean, *(min(1.0, max(0.0, end / (1 + _Z**2 / n))) for end in (centre - reach, centre + reach))]


def _of_generator(rows: Sequence[Solved]) -> BenchmarkScore:
    k = len(rows[0].samples)
    right = [[sample.correct for sample in row.samples] for row in rows]
    scores: dict[str, Sequence[float]] = {
        "pass@1": [row.greedy.correct for row in rows if row.greedy],
        f"avg@{k}": [fmean(each) for each in right if each],
    }
    if k > 1:
        scores[f"pass@{k}"] = list(map(any, right))
        scores[f"majority@{k}"] = [row.samples[row.majority].correct for row in rows if row.majority is not None]
        scores[f"verifier@{k}"] = [row.samples[row.chosen].correct for row in rows if row.chosen is not None]
    samples = [sample for row in rows for sample in (row.greedy, *row.samples) if sample]
    counts = {"truncated": sum(each.truncated for each in samples), "too_long": sum(each.too_long for each in samples)}
    counts |= {key: sum(sample.status == key for sample in samples) for key in ("no_answer", "timeout", "error")}
    unscored = _why_unscored("verifier.verdict", [sample.review.failed for sample in samples if sample.review])
    if unscored:
        scores.pop(f"verifier@{k}", None)
    ungraded = _why_unscored("grading.reward", [sample.status in FAILED_STATUSES for sample in samples])
    if any(sample.status == "ambiguous" for sample in samples):
        ungraded = f"grading.reward gave a score of 2 or more, {NEEDS_CORRECT}"
    figures = {name: wilson(values) for name, values in scores.items() if values and not ungraded}
    return BenchmarkScore(len(rows), "generator", figures, counts, ungraded or unscored)


def _why_unscored(key: str, failed: Sequence[bool]) -> str:
    """Return the reason why there is no score if over half of a function's calls failed, and otherwise nothing."""
    reason = f"{key} failed or timed out on {sum(failed)} of {len(failed)} samples"
    return reason if mostly_failed(sum(failed), len(failed)) else ""


def _of_verifier(rows: Sequence[Judged]) -> BenchmarkScore:
    """ProcessBench's F1 is the harmonic mean of the two accuracies. An unreadable verdict is wrong in both."""
    sound = np.array([row.first_wrong_step is None for row in rows])
    read = np.array([row.review.judgements is not None for row in rows])
    hit = read & [row.first_wrong_step == row.review.first_wrong_step for row in rows]
    figures = {}
    if sound.any() and not sound.all():
        figures["f1"] = _bootstrap(lambda a, b: 2 * a * b / np.maximum(a + b, 1e-12), hit, sound)
    for name, part in (("accuracy_with_error", hit[~sound]), ("accuracy_without_error", hit[sound])):
        figures |= {name: wilson(part.tolist())} if len(part) else {}
    if rows[0].labels and "f1" in figures:
        agrees = np.array([row.review.correct for row in rows]) == sound
        figures["balanced_accuracy"] = _bootstrap(lambda a, b: (a + b) / 2, agrees, sound)
    if rows[0].labels and not sound.all():
        figures["step_f1"] = step_figures([Tally.of(row.labels, row.review.judgements) for row in rows])["step_f1"]
    too_long = sum(not row.review.verifications and row.review.score is None for row in rows)
    counts = {"unreadable": int((~read).sum()), "too_long": too_long}
    unscored = _why_unscored("verifier.verdict", [row.review.failed for row in rows])
    return BenchmarkScore(len(rows), "verifier", {} if unscored else figures, counts, unscored)


def _bootstrap(combine: Callable[[Any, Any], Any], hits: np.ndarray, sound: np.ndarray) -> Figure:
    """Of a function of the two classes' accuracies, each resampled by itself."""
    rng = np.random.default_rng(0)
    parts = (hits[sound], hits[~sound])
    resampled = combine(*(rng.beta(part.sum() + 0.5, (~part).sum() + 0.5, RESAMPLES) for part in parts))
    return with_ends(combine(*(part.mean() for part in parts)), resampled)
