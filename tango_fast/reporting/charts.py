"""A run's logs, read without disturbing it, and the report's charts of them: SVG images that need no script."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tango_fast.checkpoint.folder import METRICS, Row, by_step, read_log
from tango_fast.checkpoint.record import RunRecord, read_record
from tango_fast.config.schema import ROLES
from tango_fast.evaluation.figures import Summary

Curve = list[tuple[float, float]]
# Apart for the colour-blind too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999900")
AXES = {"steps": "step", "updates": "generator updates", "gpu-time": "GPU-hours"}
VERIFIER_ACCURACY = "verifier_balanced_accuracy"
Chart = tuple[str, str]  # its title, and its image's address

_CURVES = {  # section: (title, key, the role whose steps count)
    "Generator": (
        ("Accuracy on the training batch", "accuracy", None),
        ("Tokens in a solution", "solution_tokens", None),
        ("Steps in a solution", "solution_steps", None),
        ("Step rewards of a solution", "step_reward", "generator"),
        ("α, the weight of the step rewards", "alpha", "generator"),
    ),
    "Verifier": (
        ("Balanced accuracy on the training batch", "verifier_balanced_accuracy", None),
        ("Step F1 on the training batch", "step_f1", None),
        ("Step balanced accuracy on the training batch", "step_balanced_accuracy", None),
        ("Share of solutions that it passes", "verifier_says_correct", None),
        ("Share of wrong solutions that it passes", "wrong_pass_rate", None),
        ("Share of solutions that cannot be verified", "unverifiable", None),
        ("Share of verifications that can be read", "verification_usable", None),
        ("Reward model's loss", "reward_model_loss", None),
        ("Right solutions that it ranks over wrong ones", "reward_model_accuracy", None),
    ),
}
_OF_EACH_ROLE = {"Reward": "reward", "Groups with no signal": "no_signal", "Learning rate": "lr"}
_OF_EACH_ROLE |= {"Loss": "loss", "Entropy": "entropy", "KL": "kl", "Gradient norm": "grad_norm"}
_OF_EACH_ROLE |= {"Log-prob gap, engine to trainer": "logprob_gap"}
_TRAINER = ("update", "waiting", "wake", "sleep", "offload")


@dataclass(frozen=True)
class History:
    folder: Path
    record: RunRecord
    rows: list[Row]
    scores: dict[int, dict[str, float]]  # of the evaluations, by step

    @staticmethod
    def read(folder: Path) -> "History":
        scores = {}
        for step, path in by_step(folder / "eval").items():
            with suppress(OSError, ValueError):  # a resuming run may be removing it
                scores[step] = Summary.read(path).flat
        return History(folder, read_record(folder), list(read_log(folder / METRICS)), scores)

    def curve(self, key: str, role: str | None = None) -> Curve:
        rows = (row for row in self.rows if role in (None, row.get("role")))
        return [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]

    def smoothed(self, key: str) -> Curve:
        """Each step's value is the mean of the last ten."""
        steps, values = zip(*self.curve(key), strict=True) if self.curve(key) else ((), ())
        return [(step, fmean(values[max(0, n - 9) : n + 1])) for n, step in enumerate(steps)]

    def places(self, align: str) -> dict[float, float]:
        """Where each step lies on the axis: its number, the generator updates so far, or the GPU-hours."""
        places = {0.0: 0.0}
        so_far = 0.0
        for row in self.rows:
            hours = (row.get("seconds") or 0) * self.record.ranks / 3600
            so_far += {"steps": 1, "updates": row.get("role") == "generator", "gpu-time": hours}[align]
            places[row["step"]] = row["step"] if align == "steps" else so_far
        return places

    def total(self, key: str, first: int, last: int) -> float:
        """Over these steps, both included."""
        return sum(value for step, value in self.curve(key) if first <= step <= last)


def plain_axes(axes: Axes, xlabel: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_xlabel(xlabel)


def learning_charts(runs: Mapping[str, History], align: str) -> Iterator[tuple[str, list[Chart]]]:
    """By section. A run has the same colour in all, and a curve that no run has is left out."""
    names = dict.fromkeys(name for run in runs.values() for scores in run.scores.values() for name in scores)
    sections: dict[str, dict[str, list[Curve]]] = {
        "Held-out scores": {
            name: [[(step, s[name]) for step, s in run.scores.items() if name in s] for run in runs.values()]
            for name in names
        }
    }
    for role, (section, curves) in zip(ROLES, _CURVES.items(), strict=True):
        wanted = [*curves, *((title, key, role) for title, key in _OF_EACH_ROLE.items())]
        sections[section] = {title: [run.curve(key, of) for run in runs.values()] for title, key, of in wanted}
    for section, prefix in (("Accuracy by source", "accuracy/"), ("Parts of the reward", "reward/")):
        keys = dict.fromkeys(key for run in runs.values() for row in run.rows for key in row if key.startswith(prefix))
        sections[section] = {key: [run.curve(key) for run in runs.values()] for key in keys}
    places = [run.places(align) for run in runs.values()]
    for section, charts in sections.items():
        drawn = [(title, _lines(curves, places, AXES[align])) for title, curves in charts.items() if any(curves)]
        if drawn:
            yield section, drawn


def time_chart(run: History) -> str | None:
    whole = run.curve("seconds_update")
    if not whole:
        return None
    figure, axes = _new((7.2, 2.7))
    parts = [[value for _, value in run.curve(f"seconds_{name}")] for name in _TRAINER]
    edges = [whole[0][0] - 0.5, *(step + 0.5 for step, _ in whole)]
    stacked = ([*part, part[-1]] for part in parts)
    axes.stackplot(
        edges, *stacked, labels=[f"trainer: {name}" for name in _TRAINER], colors=COLOURS, step="post", alpha=0.7
    )
    for role, style in zip(ROLES, ("-", ":"), strict=True):
        axes.plot(
            *zip(*run.curve(f"seconds_{role}_engine"), strict=True), style, color="k", lw=1, label=f"{role} engine"
        )
    axes.set_ylabel("seconds")
    figure.legend(loc="outside right upper", frameon=False)
    return _address(figure)


def _lines(curves: list[Curve], places: list[dict[float, float]], label: str) -> str:
    figure, axes = _new((3.6, 2.3), label)
    for n, (points, place) in enumerate(zip(curves, places, strict=True)):
        curve = [(place[step], value) for step, value in points if step in place]
        if curve:
            marker = "o" if len(curve) < 15 else ""
            axes.plot(*zip(*curve, strict=True), color=COLOURS[n % len(COLOURS)], marker=marker, ms=3, lw=1.3)
    return _address(figure)


def _new(size: tuple[float, float], label: str = "step") -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    plain_axes(axes, label)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=label != AXES["gpu-time"]))
    return figure, axes


def _address(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
