"""Reading a run's logs without disturbing the run, and drawing the report's charts as SVG images."""

import base64
import io
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tango_fast.checkpoint.folder import METRICS, Row, folders_by_step, read_log
from tango_fast.checkpoint.record import RunRecord, read_record
from tango_fast.config.schema import ROLES
from tango_fast.evaluation.figures import Summary

Curve = list[tuple[float, float]]  # Each point is a (step, value) pair.
Chart = tuple[str, str]  # This is a title and the data URL of an image.
# Colour-blind readers can also tell these colours apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999900")
X_LABELS = {"steps": "step", "updates": "generator updates", "gpu-time": "GPU-hours"}  # The keys are `--align` values.
VERIFIER_ACCURACY = "verifier_balanced_accuracy"

# Each section's charts are (title, metric, role). A chart shows only the steps that train its role, if it has one.
_SECTIONS = {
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
# Both sections also have these charts, for the steps that train their role.
_UPDATE_CHARTS = {"Reward": "reward", "Groups with no signal": "no_signal", "Learning rate": "lr"}
_UPDATE_CHARTS |= {"Loss": "loss", "Entropy": "entropy", "KL": "kl", "Gradient norm": "grad_norm"}
_UPDATE_CHARTS |= {"Log-prob gap, engine to trainer": "logprob_gap"}
# Each of these sections has a chart for every metric whose name has its prefix.
_PREFIXED_SECTIONS = {"Accuracy by source": "accuracy/", "Parts of the reward": "reward/"}
_PREFIXED_SECTIONS |= {"Parts of the verifier's reward": "verifier_reward/"}
_TRAINER_PHASES = ("update", "waiting", "wake", "sleep", "offload")


@dataclass(frozen=True)
class RunHistory:
    """A run's record, the rows of its metrics.jsonl, and its evaluations. The run may still be in progress."""

    folder: Path
    record: RunRecord
    rows: list[Row]
    scores: dict[int, dict[str, float]]  # These are the benchmark metrics of each evaluation, by step.
    reference_assisted: bool = False  # The verifier saw reference answers, in training or in an evaluation.

    @staticmethod
    def read(folder: Path) -> "RunHistory":
        summaries = {}
        for step, path in folders_by_step(folder / "eval").items():
            with suppress(OSError, ValueError):  # A run that is resuming may be removing this evaluation.
                summaries[step] = Summary.read(path)
        rows = list(read_log(folder / METRICS))
        assisted = [row.get("reference_assisted") for row in rows]
        assisted += [
            score.reference_assisted for summary in summaries.values() for score in summary.benchmarks.values()
        ]
        scores = {step: summary.flat for step, summary in summaries.items()}
        return RunHistory(folder, read_record(folder), rows, scores, any(assisted))

    def curve(self, key: str, role: str | None = None) -> Curve:
        """Return a metric at each step that has it. With `role`, only the steps that train that role are included."""
        rows = (row for row in self.rows if role in (None, row.get("role")))
        return [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]

    def benchmark_curve(self, key: str) -> Curve:
        """Return a benchmark metric, such as math500/pass@1, at each evaluation that has it."""
        return [(step, metrics[key]) for step, metrics in self.scores.items() if key in metrics]

    def smoothed_curve(self, key: str) -> Curve:
        """Return a metric's moving average over its last ten values."""
        curve = self.curve(key)
        values = [value for _, value in curve]
        return [(step, fmean(values[max(0, index - 9) : index + 1])) for index, (step, _) in enumerate(curve)]

    def x_positions(self, align: str) -> dict[float, float]:
        """Map each step to its position on the x-axis: its number, or the generator updates or GPU-hours so far."""
        positions = {0.0: 0.0}
        total = 0.0
        for row in self.rows:
            hours = (row.get("seconds") or 0) * self.record.ranks / 3600
            total += hours if align == "gpu-time" else row.get("role") == "generator"
            positions[row["step"]] = row["step"] if align == "steps" else total
        return positions

    def total(self, key: str, first: int, last: int) -> float:
        """Return the sum of a metric over the steps from `first` to `last`, both included."""
        return sum(value for step, value in self.curve(key) if first <= step <= last)


def style_axes(axes: Axes, xlabel: str) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_xlabel(xlabel)


def draw_learning_charts(runs: Mapping[str, RunHistory], align: str) -> Iterator[tuple[str, list[Chart]]]:
    """Draw the runs' learning curves, and yield each section's title with its charts.

    A run has the same colour in every chart. A chart for which no run has data is left out.
    """
    sections: dict[str, dict[str, list[Curve]]] = {"Held-out scores": {}}
    for name in dict.fromkeys(name for run in runs.values() for scores in run.scores.values() for name in scores):
        sections["Held-out scores"][name] = [run.benchmark_curve(name) for run in runs.values()]
    for section_role, (section, specs) in zip(ROLES, _SECTIONS.items(), strict=True):
        all_specs = [*specs, *((title, key, section_role) for title, key in _UPDATE_CHARTS.items())]
        sections[section] = {title: [run.curve(key, role) for run in runs.values()] for title, key, role in all_specs}
    for section, prefix in _PREFIXED_SECTIONS.items():
        keys = dict.fromkeys(key for run in runs.values() for row in run.rows for key in row if key.startswith(prefix))
        sections[section] = {key: [run.curve(key) for run in runs.values()] for key in keys}
    positions = [run.x_positions(align) for run in runs.values()]
    for section, charts in sections.items():
        drawn = [(title, _draw_curves(curves, positions, align)) for title, curves in charts.items() if any(curves)]
        if drawn:
            yield section, drawn


def draw_time_chart(run: RunHistory) -> str | None:
    """Draw where each step's time went, and return the image's data URL, or None if no RL step has finished."""
    steps = [step for step, _ in run.curve("seconds_update")]
    if not steps:
        return None
    figure, axes = _new_figure((7.2, 2.7), "steps")
    edges = [steps[0] - 0.5, *(step + 0.5 for step in steps)]
    phases = [[value for _, value in run.curve(f"seconds_{name}")] for name in _TRAINER_PHASES]
    heights = ([*seconds, seconds[-1]] for seconds in phases)  # There is one more edge than there are steps.
    labels = [f"trainer: {name}" for name in _TRAINER_PHASES]
    axes.stackplot(edges, *heights, labels=labels, colors=COLOURS, step="post", alpha=0.7)
    for role, style in zip(ROLES, ("-", ":"), strict=True):
        curve = run.curve(f"seconds_{role}_engine")
        axes.plot(*zip(*curve, strict=True), style, color="k", lw=1, label=f"{role} engine")
    axes.set_ylabel("seconds")
    figure.legend(loc="outside right upper", frameon=False)
    return _to_data_url(figure)


def _draw_curves(curves: list[Curve], positions: list[dict[float, float]], align: str) -> str:
    """Draw one curve for each run, at that run's x-positions, and return the image's data URL."""
    figure, axes = _new_figure((3.6, 2.3), align)
    for curve, x_by_step, colour in zip(curves, positions, cycle(COLOURS), strict=False):
        points = [(x_by_step[step], value) for step, value in curve if step in x_by_step]
        if points:
            axes.plot(*zip(*points, strict=True), color=colour, marker="o" if len(points) < 15 else "", ms=3, lw=1.3)
    return _to_data_url(figure)


def _new_figure(size: tuple[float, float], align: str) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    style_axes(axes, X_LABELS[align])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=align != "gpu-time"))
    return figure, axes


def _to_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
