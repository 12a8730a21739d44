"""`tango-fast report`: writes one self-contained HTML page about one run or several."""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import chain, cycle
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from jinja2 import Environment

from tango_fast.checkpoint.folder import SAMPLES, WARNINGS, check_folder, read_log
from tango_fast.config.load import flatten
from tango_fast.errors import InputError
from tango_fast.reporting.charts import (
    COLOURS,
    MIN_SMOOTHED_POINTS,
    RECENT_STEPS,
    SMOOTHING_POINTS,
    VERIFIER_ACCURACY,
    RunHistory,
    draw_learning_charts,
    draw_time_chart,
)
from tango_fast.reporting.labels import describe_score
from tango_fast.reporting.metrics import CONFUSION
from tango_fast.reporting.samples import choose_samples, describe_sample
from tango_fast.runtime.files import write_text

_MAX_SAMPLES = 600  # A page with this many samples is a few megabytes in size.
_TRAINING_SCORES = {"accuracy": "Generator's accuracy", VERIFIER_ACCURACY: "Verifier's balanced accuracy"}


class _ScoreRow(NamedTuple):
    """A row of the table of scores, with each run's starting and final score. A score that is missing is None."""

    title: str
    key: str
    cells: list[tuple[float | None, float | None]]


def report(folders: Sequence[Path], out: Path | None, align: str | None = None) -> Path:
    """Write the report on these runs to `out`, by default report.html in the first folder, and return its path.

    `align` selects the x-axis. By default, each role is plotted against its own updates.
    """
    runs = {str(folder): RunHistory.read(folder) for folder in folders}
    align = align or "updates"
    out = out.resolve() if out and out.is_symlink() else out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or os.path.isdir(out):
        raise InputError(f"--out {out}: name a file that ends in .html")
    check_folder(out.parent, "--out")
    if out.is_file() and not out.is_symlink() and b"<title>Tango: " not in out.read_bytes():
        raise InputError(f"{out} exists and is not a Tango report: remove it, or choose another --out")
    assets = files("tango_fast.reporting")
    script = (assets / "page.js").read_text()
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        (assets / "page.html").read_text("utf-8")
    )
    histories = list(runs.values())
    page = template.render(
        runs=[
            _describe_run(run, _MAX_SAMPLES // len(runs)) | {"name": name, "label": label, "colour": colour}
            for (name, run), label, colour in zip(runs.items(), _short_names(list(runs)), cycle(COLOURS), strict=False)
        ],
        held_out_scores=list(_held_out_scores(histories)),
        training_scores=list(_training_scores(histories)),
        differing=_differing_settings(histories),
        sections=list(draw_learning_charts(runs, align)),
        align=align,
        recent_steps=RECENT_STEPS,
        smoothing_points=SMOOTHING_POINTS,
        min_smoothed_points=MIN_SMOOTHED_POINTS,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(out, page.encode(errors="replace").decode())  # A sample may hold a lone surrogate.
    return out


def _short_names(folders: Sequence[str]) -> list[str]:
    """Return each folder's path without the leading folders that all of them share."""
    parents = os.path.commonpath([os.path.dirname(os.path.abspath(folder)) for folder in folders])
    return [os.path.relpath(folder, parents) for folder in folders]


def _differing_settings(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Return each run's value, as JSON, for every setting other than `run.dir` on which the runs differ."""
    configs = [dict(flatten(asdict(run.record.config.without_secrets()))) for run in runs]
    values = {key: [json.dumps(config.get(key)) for config in configs] for key in dict.fromkeys(chain(*configs))}
    return {key: row for key, row in values.items() if len(set(row)) > 1 and key != "run.dir"}


def _evaluated_steps(run: RunHistory) -> tuple[int | None, int | None]:
    """Return the step of the evaluation that a run started with, and that of its latest one after the start.

    A branch starts at the step of its parent's checkpoint. A run that gained its benchmarks on a resume has no start.
    """
    start = run.record.config.run.branch_step
    return start if start in run.scores else None, max((step for step in run.scores if step > start), default=None)


def _held_out_scores(runs: Sequence[RunHistory]) -> Iterator[_ScoreRow]:
    """Yield a row for each benchmark metric, with its values in each run's starting and latest evaluations."""
    ends = [[{} if step is None else run.scores[step] for step in _evaluated_steps(run)] for run in runs]
    for key in dict.fromkeys(chain(*chain(*ends))):
        yield _ScoreRow(describe_score(key), key, [(start.get(key), final.get(key)) for start, final in ends])


def _training_scores(runs: Sequence[RunHistory]) -> Iterator[_ScoreRow]:
    """Yield a row for each role's accuracy on the training batches, as means over each run's first and last steps."""
    for key, title in _TRAINING_SCORES.items():
        cells: list[tuple[float | None, float | None]] = []
        for run in runs:
            values = [value for _, value in run.curve(key)]
            window = _end_window(len(values))
            cells.append((fmean(values[:window]), fmean(values[-window:])) if values else (None, None))
        if any(start is not None for start, _ in cells):
            yield _ScoreRow(title, key, cells)


def _end_window(steps: int) -> int:
    """Return how many of a run's first and last steps to compare, so that the two windows do not overlap."""
    return min(RECENT_STEPS, max(1, steps // 2))


def _describe_run(run: RunHistory, max_samples: int) -> dict[str, object]:
    """Return everything that page.html shows about one run. The confusion tables cover its first and last steps."""
    config = run.record.config
    last_step = max((row["step"] for row in run.rows), default=0)
    window = _end_window(last_step)
    spans = [(1, window), (last_step - window + 1, last_step)]
    confusion = {span: {key: int(run.total(key, *span)) for key in CONFUSION} for span in spans}
    samples, saved = choose_samples(run.folder / SAMPLES, max_samples)
    return {
        "last_step": last_step,
        "steps": config.run.steps,
        "updates": {role: len(run.update_steps(role)) for role in config.roles if run.update_steps(role)},
        "minutes": run.total("seconds", 1, last_step) / 60,
        "paths": run.record.paths,
        "approximations": config.approximations,
        "evaluated_steps": _evaluated_steps(run),
        "reference_assisted": run.reference_assisted,
        "warnings": list(read_log(run.folder / WARNINGS)),
        "changes": run.record.changes,
        "time": draw_time_chart(run),
        "confusion": {span: counts for span, counts in confusion.items() if any(counts.values())},
        "saved": saved,
        "samples": [describe_sample(row, config.generator.step_style) for row in samples],
    }
