"""`tango-fast report`: writes one self-contained HTML page about one run or several."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import chain, cycle, groupby, zip_longest
from pathlib import Path

from jinja2 import Environment

from tango_fast.checkpoint.folder import SAMPLES, WARNINGS, Row, check_folder, read_log
from tango_fast.config.load import flatten
from tango_fast.config.schema import StepStyle
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import spaced_indices
from tango_fast.reporting.charts import (
    COLOURS,
    VERIFIER_ACCURACY,
    X_LABELS,
    RunHistory,
    draw_learning_charts,
    draw_time_chart,
)
from tango_fast.reporting.metrics import CONFUSION
from tango_fast.runtime.files import write_text
from tango_fast.text.parsing import find_blocks, parse_solution

_MAX_SAMPLES = 600  # A page with this many samples is a few megabytes in size.
_CONFUSION_STEPS = 10  # A confusion table covers at most this many steps.
# Each key says whether a solution is correct, and whether the verifier passes it.
_DISAGREEMENTS = {(False, True): "passed-wrong", (True, False): "failed-right"}


def report(folders: Sequence[Path], out: Path | None, align: str | None = None) -> Path:
    """Write the report on these runs to `out`, by default report.html in the first folder, and return its path.

    `align` selects the x-axis. The default is steps, or generator updates if several runs all train the generator.
    """
    runs = {str(folder): RunHistory.read(folder) for folder in folders}
    all_train_generator = all(any(row.get("role") == "generator" for row in run.rows) for run in runs.values())
    align = align or ("updates" if len(runs) > 1 and all_train_generator else "steps")
    out = out.resolve() if out and out.is_symlink() else out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or os.path.isdir(out):
        raise InputError(f"--out {out}: name a file that ends in .html")
    check_folder(out.parent, "--out")
    if out.is_file() and not out.is_symlink() and b"<title>Tango: " not in out.read_bytes():
        raise InputError(f"{out} exists and is not a Tango report: remove it, or choose another --out")
    assets = files("tango_fast.reporting")
    script = (assets / "page.js").read_text()
    template = Environment(autoescape=True).from_string((assets / "page.html").read_text("utf-8"))
    colours = cycle(COLOURS)
    page = template.render(
        runs=[_describe_run(name, run, next(colours), _MAX_SAMPLES // len(runs)) for name, run in runs.items()],
        sections=list(draw_learning_charts(runs, align)),
        axis=X_LABELS[align],
        differing=_differing_settings(list(runs.values())),
        final=_final_scores(list(runs.values())),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(out, page.encode(errors="replace").decode())  # A sample may hold a lone surrogate.
    return out


def _differing_settings(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Return each run's value, as JSON, for every setting other than `run.dir` on which the runs differ."""
    configs = [dict(flatten(asdict(run.record.config.without_secrets()))) for run in runs]
    values = {key: [json.dumps(config.get(key)) for config in configs] for key in dict.fromkeys(chain(*configs))}
    return {key: row for key, row in values.items() if len(set(row)) > 1 and key != "run.dir"}


def _final_scores(runs: Sequence[RunHistory]) -> dict[str, list[str]]:
    """Return the rows of the table of final scores, by title. A row has one cell for each run, in percent."""
    steps = [max(run.scores, default=None) for run in runs]
    finals = [{} if step is None else run.scores[step] for run, step in zip(runs, steps, strict=True)]
    rows = {"at step": ["" if step is None else str(step) for step in steps]} if any(finals) else {}
    for name in dict.fromkeys(chain(*finals)):
        rows[name] = [f"{100 * scores[name]:.1f}" if name in scores else "" for scores in finals]
    curves = [run.smoothed_curve(VERIFIER_ACCURACY) for run in runs]
    if any(curves):
        cells = [f"{100 * curve[-1][1]:.1f}" if curve else "" for curve in curves]
        rows["Verifier's balanced accuracy on its last 10 batches; 50 is chance"] = cells
    if any(run.reference_assisted for run in runs):
        title = "The verifier's scores are reference-assisted: it saw the answers"
        rows[title] = ["yes" if run.reference_assisted else "no" for run in runs]
    return rows


def _describe_run(name: str, run: RunHistory, colour: str, max_samples: int) -> dict[str, object]:
    """Return everything that page.html shows about one run.

    The confusion tables cover its first and last steps. The samples are complete groups, spaced evenly over the run,
    with the newest first.
    """
    config = run.record.config
    last_step = max((row["step"] for row in run.rows), default=0)
    window = min(_CONFUSION_STEPS, max(1, last_step // 2))
    spans = [(1, window), (last_step - window + 1, last_step)]
    confusion = {span: {key: int(run.total(key, *span)) for key in CONFUSION} for span in spans}
    saved = list(read_log(run.folder / SAMPLES))
    groups = [list(rows) for _, rows in groupby(saved, lambda row: (row["step"], row.get("group", id(row))))][::-1]
    group_count = max(1, max_samples * len(groups) // max(1, len(saved)))
    shown = (row for index in spaced_indices(len(groups), group_count) for row in groups[index])
    return {
        "name": name,
        "colour": colour,
        "last_step": last_step,
        "steps": config.run.steps,
        "minutes": run.total("seconds", 1, last_step) / 60,
        "paths": run.record.paths,
        "approximations": config.approximations,
        "warnings": list(read_log(run.folder / WARNINGS)),
        "changes": run.record.changes,
        "time": draw_time_chart(run),
        "confusion": {span: counts for span, counts in confusion.items() if any(counts.values())},
        "saved": len(saved),
        "samples": [_describe_sample(row, config.generator.step_style) for row in shown],
    }


def _describe_sample(row: Row, style: StepStyle) -> Row:
    """Return a row of samples.jsonl with each step beside the verifier's judgement of it and its reasoning.

    If the reasoning cannot be matched to the steps, it appears only in the full text. The added `kind` says how the
    verifier's final judgement compares with the grade, for the page's filter.
    """
    steps = row.get("steps", [step.body for step in parse_solution(row["solution"], style).steps])
    judgements = row["judgements"] or []
    checks = next(find_blocks(row["verification"] or "", "step_verification"), None)
    reasons = [step.body for step in find_blocks(checks.body, "step")] if checks and judgements else []
    labels = row.get("step_labels") or []
    misjudged = [label == (not judgement) for label, judgement in zip(labels, judgements, strict=False)]
    matched = zip_longest(steps, judgements, reasons if len(reasons) == len(steps) else [], misjudged)
    outcome = row["correct"], row["final"]
    kind = "unjudged" if None in outcome else _DISAGREEMENTS.get(outcome, "agree")
    return row | {"steps": list(matched), "kind": kind, "misjudged": any(misjudged)}
