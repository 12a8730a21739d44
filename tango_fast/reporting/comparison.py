"""An experiment's table and plot: its arms over seeds, at equal updates, sampled tokens and FLOPs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tango_fast.algorithm.schedule import version_at
from tango_fast.config.schema import Config, Role
from tango_fast.reporting.charts import COLOURS, VERIFIER_ACCURACY, History, plain_axes

UPDATES, TFLOP, SCORE, TOKENS = range(4)  # what a point holds
TRAINING_ACCURACY = "accuracy"  # the key of the one score that needs no benchmark
_AXES = {UPDATES: "updates", TOKENS: "sampled tokens", TFLOP: "TFLOP"}
_FLOPS = ("flops", "sampling_flops", "reward_model_flops")

Curves = Mapping[str, Mapping[str, np.ndarray]]  # by arm and by a score's title: [seed, evaluation, point]


class Score(NamedTuple):
    role: Role
    key: str  # as in math500/pass@1


def curves_of(seeds: Sequence[Config], scores: Mapping[str, Score]) -> dict[str, np.ndarray]:
    """Of one arm, by title."""
    runs = [History.read(Path(config.run.dir)) for config in seeds]
    curves = {}
    for title, (role, key) in scores.items():
        values = [_values(run, key) for run in runs]
        steps = sorted(set.intersection(*map(set, values)))
        if steps:
            points = [
                [_point(seeds[0], run, role, step, own[step]) for step in steps]
                for run, own in zip(runs, values, strict=True)
            ]
            curves[title] = np.array(points)
    return curves


def _values(run: History, key: str) -> dict[int, float]:
    if key == TRAINING_ACCURACY:
        return {int(step): value for step, value in run.curve(key)}
    if key == VERIFIER_ACCURACY:
        return {int(step): value for step, value in run.smoothed(key)}
    # A figure that the run's settings stopped giving would pass for its final one.
    scored = {step: figures[key] for step, figures in run.scores.items() if key in figures}
    return scored if scored.keys() >= {min(run.scores, default=0), max(run.scores, default=0)} else {}


def _point(config: Config, run: History, role: Role, step: int, score: float) -> tuple[float, ...]:
    flops = sum(run.total(kind, 1, step) for kind in _FLOPS)
    return version_at(config, role, step + 1), flops / 1e12, score, run.total("sampled_tokens", 1, step)


def table(curves: Curves, titles: Sequence[str]) -> Iterator[str]:
    """Yield the lines of a Markdown table. The first score is also compared at the costs that every arm reached."""
    first = {name: scores[titles[0]] for name, scores in curves.items() if titles[0] in scores}
    budgets = {axis: _common_budget(list(first.values()), axis) for axis in _AXES}
    equal = [f"At {_cost(axis, budget)} {_AXES[axis]}" for axis, budget in budgets.items()]
    header = ["Arm", *titles, *equal, "Sampled tokens", "TFLOP"]

    def row(*cells: str) -> str:
        return "| " + " | ".join([*cells, *[""] * (len(header) - len(cells))]) + " |"

    def at(scores: Mapping[str, np.ndarray], evaluation: int) -> list[str]:
        return [_spread(scores[title][:, evaluation, SCORE]) if title in scores else "" for title in titles]

    yield row(*header)
    yield "|---" * len(header) + "|"
    yield row("start", *at(max(curves.values(), key=len), 0))
    for name, scores in curves.items():
        levels = [_score_within(first[name], axis, budgets[axis]) if name in first else "" for axis in budgets]
        spent = next(iter(scores.values()))[:, -1].mean(0)
        yield row(name, *at(scores, -1), *levels, f"{spent[TOKENS]:,.0f}", f"{spent[TFLOP]:.3g}")
    yield (
        f"\nThe columns at equal cost are of: {titles[0]}. Each has an arm's last measurement within that cost, and "
        "says where it was made if that was earlier; a lower eval.every brings them closer."
    )


def _common_budget(arms: Sequence[np.ndarray], axis: int) -> float:
    """An arm that never updates the role does not hold the others to their start."""
    return min(filter(None, (points[..., axis].mean(0)[-1] for points in arms)), default=0.0)


def _score_within(points: np.ndarray, axis: int, budget: float) -> str:
    """Return the last score that was measured within the budget, by the seeds' mean cost. Nothing is interpolated."""
    costs = points[..., axis].mean(0)
    last = np.count_nonzero(costs <= budget) - 1
    if last < 0 or not points[:, last, TOKENS].any():  # The score before training has its own row.
        return "not measured"
    return _spread(points[:, last, SCORE]) + (f" (at {_cost(axis, costs[last])})" if costs[last] < budget else "")


def _cost(axis: int, value: float) -> str:
    return f"{value:,.{2 if axis == TFLOP else 0}f}"


def _spread(values: np.ndarray) -> str:
    return f"{values.mean():.3f}" + (f" ± {values.std(ddof=1):.3f}" if len(values) > 1 else "")


def plot(curves: Curves, scores: Mapping[str, Score]) -> Figure:
    """Lines are means over seeds, and bands run from the lowest seed to the highest."""
    figure = Figure((max(7, 3.5 * len(scores)), 9), layout="constrained")
    grid = figure.subplots(len(_AXES), len(scores), sharey="col", squeeze=False)
    lines = {}
    for column, (title, score) in enumerate(scores.items()):
        grid[0, column].set_title(title, parse_math=False)
        for axes, (axis, label) in zip(grid[:, column], _AXES.items(), strict=True):
            plain_axes(axes, f"{score.role} {label}" if axis == UPDATES else label)
            for colour, (name, own) in zip(cycle(COLOURS), curves.items(), strict=False):
                if title in own:
                    x = own[title][..., axis].mean(0)
                    y = own[title][..., SCORE]
                    (lines[name],) = axes.plot(x, y.mean(0), "o-", ms=3, color=colour)
                    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.13, lw=0)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(6, len(lines)), frameon=False)
    return figure
