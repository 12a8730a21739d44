"""The table and plot that compare an experiment's arms at equal numbers of updates, sampled tokens and FLOPs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tango_fast.config.schema import Config, Role
from tango_fast.reporting.charts import COLOURS, VERIFIER_ACCURACY, RunHistory, style_axes

UPDATES, TFLOP, SCORE, TOKENS = range(4)  # These index the last axis of a curve, whose order results.json keeps.
TRAINING_ACCURACY = "accuracy"  # This score comes from the training batches, so it needs no benchmark.
_COST_LABELS = {UPDATES: "updates", TOKENS: "sampled tokens", TFLOP: "TFLOP"}
_FLOPS_METRICS = ("flops", "sampling_flops", "reward_model_flops")

# The keys are an arm's name and then a score's title. Each array has the shape [seeds, evaluations, 4].
Curves = Mapping[str, Mapping[str, np.ndarray]]


class Score(NamedTuple):
    """A metric on which arms are compared, with the role whose updates it is plotted against."""

    role: Role
    key: str  # This is the metric's name, such as math500/pass@1.


def read_curves(configs: Sequence[Config], scores: Mapping[str, Score]) -> dict[str, np.ndarray]:
    """Read one arm's curves, by the title of their score, from the runs of its seeds.

    A curve has the steps at which every seed was scored, and is left out if there are none.
    """
    runs = [RunHistory.read(Path(config.run.dir)) for config in configs]
    curves = {}
    for title, (role, key) in scores.items():
        values = [_values_by_step(run, key) for run in runs]
        steps = sorted(set.intersection(*map(set, values)))
        if steps:
            points = [
                [_make_point(run, role, int(step), run_values[step]) for step in steps]
                for run, run_values in zip(runs, values, strict=True)
            ]
            curves[title] = np.array(points)
    return curves


def _values_by_step(run: RunHistory, key: str) -> dict[float, float]:
    """Return a score's values in one run.

    A benchmark metric must be in both the first and the last evaluation. If a resume has turned it off, an earlier
    value would otherwise be taken for the final one.
    """
    if key == TRAINING_ACCURACY:
        return dict(run.curve(key))
    if key == VERIFIER_ACCURACY:
        return dict(run.smoothed_curve(key))
    values = dict(run.benchmark_curve(key))
    return values if values.keys() >= {min(run.scores, default=0), max(run.scores, default=0)} else {}


def _make_point(run: RunHistory, role: Role, step: int, score: float) -> tuple[float, ...]:
    """Return (updates, TFLOP, score, sampled tokens), where the costs are totals up to and including the step."""
    flops = sum(run.total(metric, 1, step) for metric in _FLOPS_METRICS)
    updates = sum(row["role"] == role for row in run.rows if row["step"] <= step)
    return updates, flops / 1e12, score, run.total("sampled_tokens", 1, step)


def format_table(curves: Curves, titles: Sequence[str]) -> Iterator[str]:
    """Yield the lines of a Markdown table. The first score is also compared at the costs that every arm reached."""
    first = {name: scores[titles[0]] for name, scores in curves.items() if titles[0] in scores}
    budgets = {axis: _common_budget(list(first.values()), axis) for axis in _COST_LABELS}
    budget_titles = [f"At {_format_cost(axis, budget)} {_COST_LABELS[axis]}" for axis, budget in budgets.items()]
    header = ["Arm", *titles, *budget_titles, "Sampled tokens", "TFLOP"]

    def format_row(*cells: str) -> str:
        return "| " + " | ".join([*cells, *[""] * (len(header) - len(cells))]) + " |"

    def format_scores(scores: Mapping[str, np.ndarray], evaluation: int) -> list[str]:
        return [_format_mean(scores[title][:, evaluation, SCORE]) if title in scores else "" for title in titles]

    yield format_row(*header)
    yield "|---" * len(header) + "|"
    yield format_row("start", *format_scores(max(curves.values(), key=len), 0))
    for name, scores in curves.items():
        at_budgets = [_score_within(first[name], axis, budgets[axis]) if name in first else "" for axis in budgets]
        spent = next(iter(scores.values()))[:, -1].mean(0)
        yield format_row(name, *format_scores(scores, -1), *at_budgets, f"{spent[TOKENS]:,.0f}", f"{spent[TFLOP]:.3g}")
    yield (
        f"\nThe columns at equal cost are of: {titles[0]}. Each has an arm's last measurement within that cost, and "
        "says where it was made if that was earlier; a lower eval.every brings them closer."
    )


def format_seed_table(curves: Curves, title: str, seeds: Sequence[int]) -> Iterator[str]:
    """Yield the lines of a Markdown table of each seed's final score, since a mean can hide the runs that failed."""
    yield f"| {title}, by seed | {' | '.join(map(str, seeds))} |"
    yield "|---" * (1 + len(seeds)) + "|"
    for name, scores in curves.items():
        if title in scores:
            yield f"| {name} | {' | '.join(f'{score:.3f}' for score in scores[title][:, -1, SCORE])} |"


def _common_budget(arms: Sequence[np.ndarray], axis: int) -> float:
    """Return the highest cost that every arm reached, by the mean of its seeds.

    An arm whose cost is 0, because it never updates the role, is ignored. It would limit the others to their start.
    """
    return min(filter(None, (points[..., axis].mean(0)[-1] for points in arms)), default=0.0)


def _score_within(points: np.ndarray, axis: int, budget: float) -> str:
    """Format the last score that was measured within the budget, by the seeds' mean cost. Nothing is interpolated."""
    costs = points[..., axis].mean(0)
    last = np.count_nonzero(costs <= budget) - 1
    if last < 0 or not points[:, last, TOKENS].any():  # The score before training has its own row.
        return "not measured"
    score = _format_mean(points[:, last, SCORE])
    return f"{score} (at {_format_cost(axis, costs[last])})" if costs[last] < budget else score


def _format_cost(axis: int, value: float) -> str:
    return f"{value:,.{2 if axis == TFLOP else 0}f}"


def _format_mean(values: np.ndarray) -> str:
    """Format the mean of the values, with their standard deviation if there are several."""
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def plot_curves(curves: Curves, scores: Mapping[str, Score]) -> Figure:
    """Plot each score against each kind of cost.

    A line is an arm's mean over its seeds, and its band runs from the lowest seed to the highest.
    """
    figure = Figure((max(7, 3.5 * len(scores)), 9), layout="constrained")
    grid = figure.subplots(len(_COST_LABELS), len(scores), sharey="col", squeeze=False)
    lines = {}
    for column, (title, score) in enumerate(scores.items()):
        grid[0, column].set_title(title, parse_math=False)
        for axes, (axis, label) in zip(grid[:, column], _COST_LABELS.items(), strict=True):
            style_axes(axes, f"{score.role} {label}" if axis == UPDATES else label)
            for colour, (name, arm) in zip(cycle(COLOURS), curves.items(), strict=False):
                if title in arm:
                    x = arm[title][..., axis].mean(0)
                    y = arm[title][..., SCORE]
                    (lines[name],) = axes.plot(x, y.mean(0), "o-", ms=3, color=colour)
                    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.13, lw=0)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(6, len(lines)), frameon=False)
    return figure
