"""Reading a run's logs without disturbing the run, and drawing the report's charts as SVG images."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tango_fast.checkpoint.folder import METRICS, Row, folders_by_step, read_log
from tango_fast.checkpoint.record import RunRecord, read_record
from tango_fast.config.schema import ROLES, Role
from tango_fast.evaluation.figures import Summary
from tango_fast.reporting.labels import PREFIXED_SECTIONS, ROLE_CHARTS, TIME_PHASES, UPDATE_CHARTS, describe_score

Curve = list[tuple[float, float]]  # Each point is a (step, value) pair, or an (x, value) pair once it is aligned.
# Colour-blind readers can also tell these colours apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999900")
VERIFIER_ACCURACY = "verifier_balanced_accuracy"
RECENT_STEPS = 10  # A score on the training batches is a mean over this many steps.
SMOOTHING_POINTS = 7  # This is the width of the charts' centred moving average.
MIN_SMOOTHED_POINTS = 15  # A shorter curve is drawn as it is, with a marker on each point.
_SCHEDULES = ("alpha", "lr")  # These metrics have no noise to smooth.


class Chart(NamedTuple):
    """A learning curve, as the page shows it."""

    title: str
    key: str  # This is the metric's name.
    x_label: str
    image: str  # This is a data URL.


@dataclass(frozen=True)
class RunHistory:
    """A run's record, the rows of its metrics.jsonl, and its evaluations. The run may still be in progress."""

    folder: Path
    record: RunRecord
    rows: list[Row]
    scores: dict[int, dict[str, float]]  # These are the benchmark metrics of each evaluation, by step.
    reference_assisted: bool = False  # The verifier saw reference answers, in training or in an evaluation.
    benchmark_roles: Mapping[str, Role] = field(default_factory=dict)  # This says which role each benchmark tests.

    @staticmethod
    def read(folder: Path) -> "RunHistory":
        summaries = {}
        for step, path in folders_by_step(folder / "eval").items():
            with suppress(OSError, ValueError):  # A run that is resuming may be removing this evaluation.
                summaries[step] = Summary.read(path)
        rows = list(read_log(folder / METRICS))
        benchmarks = [item for summary in summaries.values() for item in summary.benchmarks.items()]
        assisted = [row.get("reference_assisted") for row in rows]
        assisted += [score.reference_assisted for _, score in benchmarks]
        scores = {step: summary.flat for step, summary in summaries.items()}
        roles = {name: score.role for name, score in benchmarks}
        return RunHistory(folder, read_record(folder), rows, scores, any(assisted), roles)

    def curve(self, key: str, role: str | None = None) -> Curve:
        """Return a metric at each step that has it. With `role`, only the steps that train that role are included."""
        rows = (row for row in self.rows if role in (None, row.get("role")))
        return [(row["step"], row[key]) for row in rows if isinstance(row.get(key), int | float)]

    def benchmark_curve(self, key: str) -> Curve:
        """Return a benchmark metric, such as math500/pass@1, at each evaluation that has it."""
        return [(step, metrics[key]) for step, metrics in self.scores.items() if key in metrics]

    def smoothed_curve(self, key: str) -> Curve:
        """Return a metric's moving average over its last `RECENT_STEPS` values."""
        return _moving_average(self.curve(key), RECENT_STEPS - 1, 0)

    def update_steps(self, role: Role) -> list[int]:
        """Return the steps that updated a role. A reward model is a verifier that learns in the generator's steps."""
        own = [step for step, _ in self.curve("step", role)]
        shared = [step for step, _ in self.curve("reward_model_loss")] if role == "verifier" else []
        return sorted(map(int, {*own, *shared}))

    def x_positions(self, align: str, role: Role, is_evaluation: bool = False) -> dict[float, float]:
        """Map each step to its position on the x-axis: its number, the role's updates, or the GPU-hours so far.

        A step's batch is sampled before its update, and an evaluation comes after it, so only that counts the update.
        """
        updates = set(self.update_steps(role))
        positions = {0.0: 0.0}
        count = 0
        hours = 0.0
        for row in self.rows:
            step = row["step"]
            hours += (row.get("seconds") or 0) * self.record.ranks / 3600
            by_align = {"steps": step, "gpu-time": hours, "updates": count + (is_evaluation and step in updates)}
            positions[step] = by_align[align]
            count += step in updates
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
    histories = list(runs.values())
    sections: dict[str, list[Chart | None]] = {"Held-out evaluations": []}
    benchmark_roles = {name: role for run in histories for name, role in run.benchmark_roles.items()}
    for key in dict.fromkeys(key for run in histories for scores in run.scores.values() for key in scores):
        curves = [run.benchmark_curve(key) for run in histories]
        if max(map(len, curves)) > 2:  # The table of scores has both ends, and a line between them would mislead.
            role = benchmark_roles[key.rpartition("/")[0]]
            chart = _draw_chart(histories, curves, describe_score(key), key, role, align, is_evaluation=True)
            sections["Held-out evaluations"].append(chart)

    def draw_metric(title: str, key: str, role: Role, trained: Role | None = None) -> Chart | None:
        return _draw_chart(histories, [run.curve(key, trained) for run in histories], title, key, role, align)

    for role in ROLES:
        charts = [draw_metric(title, key, role) for key, title in ROLE_CHARTS[role].items()]
        charts += [draw_metric(title, key, role, trained=role) for key, title in UPDATE_CHARTS[role].items()]
        sections[f"{role.capitalize()} training"] = charts
    all_keys = dict.fromkeys(key for run in histories for row in run.rows for key in row)
    for section, (prefix, role) in PREFIXED_SECTIONS.items():
        keys = (key for key in all_keys if key.startswith(prefix))
        sections[section] = [draw_metric(key.removeprefix(prefix), key, role) for key in keys]
    for section, charts in sections.items():
        if any(charts):
            yield section, [chart for chart in charts if chart]


def _draw_chart(
    runs: Sequence[RunHistory],
    curves: Sequence[Curve],
    title: str,
    key: str,
    role: Role,
    align: str,
    is_evaluation: bool = False,
) -> Chart | None:
    """Draw each run's curve of one metric of `role`, or return None if no run has it.

    If one of those runs never updates the role, its whole curve would lie at 0 updates, so the chart uses steps.
    """
    update_steps = [run.update_steps(role) for run, curve in zip(runs, curves, strict=True) if curve]
    if not update_steps:
        return None
    if align == "updates" and not all(update_steps):
        align = "steps"
    x_label = {"steps": "step", "updates": f"{role} updates", "gpu-time": "GPU-hours"}[align]
    figure = Figure((3.6, 2.4))
    axes = figure.add_axes((0.17, 0.25, 0.76, 0.68))  # Fixed margins draw faster than a computed layout.
    style_axes(axes, x_label)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=align != "gpu-time", min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", scilimits=(-3, 5))
    axes.tick_params(labelsize=9)
    if align == "updates" and all(steps == update_steps[0] for steps in update_steps):
        # Warnings and samples are listed by step, so each tick also names the step that made its update.
        step_labels = {float(count): f"\nstep {step}" for count, step in enumerate([0, *update_steps[0]])}
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:.0f}{step_labels.get(x, '')}")
    if key.endswith("balanced_accuracy"):
        axes.axhline(0.5, color="grey", ls="--", lw=1)
    for run, curve, colour in zip(runs, curves, cycle(COLOURS), strict=False):
        x_by_step = run.x_positions(align, role, is_evaluation)
        points = [(x_by_step[step], value) for step, value in curve if step in x_by_step]
        if points:
            _plot_curve(axes, points, colour, is_noisy=not is_evaluation and key not in _SCHEDULES)
    return Chart(title, key, x_label, _to_data_url(figure))


def _plot_curve(axes: Axes, points: Curve, colour: str, is_noisy: bool) -> None:
    """Plot the raw points faintly, and their smoothed curve on top."""
    line = smooth_curve(points) if is_noisy else points
    if line != points:
        axes.plot(*zip(*points, strict=True), color=colour, lw=0.8, alpha=0.3)
    marker = "o" if len(line) < MIN_SMOOTHED_POINTS else ""
    axes.plot(*zip(*line, strict=True), color=colour, marker=marker, ms=3, lw=1.7, zorder=3)


def smooth_curve(points: Curve) -> Curve:
    """Average the points that share an x, and return their centred moving average if there are enough of them.

    Points share an x when a role is measured in the steps that train the other one, with unchanged weights.
    """
    means = [(x, fmean(value for _, value in group)) for x, group in groupby(points, lambda point: point[0])]
    reach = SMOOTHING_POINTS // 2
    return means if len(means) < MIN_SMOOTHED_POINTS else _moving_average(means, reach, reach)


def _moving_average(curve: Curve, before: int, after: int) -> Curve:
    """Average each value with up to `before` earlier ones and `after` later ones."""
    values = [value for _, value in curve]
    return [(x, fmean(values[max(0, index - before) : index + after + 1])) for index, (x, _) in enumerate(curve)]


def draw_time_chart(run: RunHistory) -> str | None:
    """Draw where each step's time went, and return the image's data URL, or None if no RL step has finished."""
    steps = [step for step, _ in run.curve("seconds_update")]
    if not steps:
        return None
    figure = Figure((5.4, 3.3), layout="constrained")
    axes = figure.subplots()
    style_axes(axes, "step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    edges = [steps[0] - 0.5, *(step + 0.5 for step in steps)]
    phases = [[value for _, value in run.curve(f"seconds_{name}")] for name in TIME_PHASES]
    heights = ([*seconds, seconds[-1]] for seconds in phases)  # There is one more edge than there are steps.
    axes.stackplot(edges, *heights, labels=TIME_PHASES.values(), colors=COLOURS, step="post", alpha=0.7)
    for role, style in zip(ROLES, ("-", ":"), strict=True):
        curve = run.curve(f"seconds_{role}_engine")
        axes.plot(*zip(*curve, strict=True), style, color="k", lw=1, label=f"{role} decoding")
    axes.set_ylabel("seconds")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return _to_data_url(figure)


def _to_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    with rc_context({"svg.fonttype": "none"}):  # Text that the browser renders is smaller than outlines of glyphs.
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
