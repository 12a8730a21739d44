"""`tango-fast report`: one HTML page that needs no other file, for one run or several."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from itertools import chain, groupby, zip_longest
from pathlib import Path

from jinja2 import Environment

from tango_fast.checkpoint.folder import SAMPLES, WARNINGS, Row, check_folder, read_log
from tango_fast.config.load import flatten
from tango_fast.config.schema import StepStyle
from tango_fast.errors import InputError
from tango_fast.reporting.charts import AXES, COLOURS, VERIFIER_ACCURACY, History, learning_charts, time_chart
from tango_fast.reporting.metrics import CONFUSION
from tango_fast.runtime.files import write_text
from tango_fast.text.parsing import blocks, parse_solution

_SHOWN = 600  # samples in a page, which is then a few megabytes
_WINDOW = 10  # steps in a confusion table


def report(folders: Sequence[Path], out: Path | None, align: str | None = None) -> Path:
    runs = {str(folder): History.read(folder) for folder in folders}
    all_train_it = all(any(row.get("role") == "generator" for row in run.rows) for run in runs.values())
    align = align or ("updates" if len(runs) > 1 and all_train_it else "steps")
    out = out.resolve() if out and out.is_symlink() else out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or os.path.isdir(out):
        raise InputError(f"--out {out}: name a file that ends in .html")
    check_folder(out.parent, "--out")
    if out.is_file() and not out.is_symlink() and b"<title>Tango: " not in out.read_bytes():
        raise InputError(f"{out} is no report of ours: remove it, or choose another --out")
    script = (files("tango_fast.reporting") / "page.js").read_text()
    template = Environment(autoescape=True).from_string(
        (files("tango_fast.reporting") / "page.html").read_text("utf-8")
    )
    page = template.render(
        runs=[
            _about(name, run, COLOURS[n % len(COLOURS)], _SHOWN // len(runs))
            for n, (name, run) in enumerate(runs.items())
        ],
        sections=list(learning_charts(runs, align)),
        axis=AXES[align],
        differing=_differing(list(runs.values())),
        final=_final_scores(list(runs.values())),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(out, page.encode(errors="replace").decode())
    return out


def _differing(runs: Sequence[History]) -> dict[str, list[str]]:
    settings = [dict(flatten(asdict(run.record.config.without_secrets()))) for run in runs]
    values = {key: [json.dumps(each.get(key)) for each in settings] for key in dict.fromkeys(chain(*settings))}
    return {key: row for key, row in values.items() if len(set(row)) > 1 and key != "run.dir"}


def _final_scores(runs: Sequence[History]) -> dict[str, list[str]]:
    steps = [max(run.scores, default=None) for run in runs]
    last = [{} if step is None else run.scores[step] for run, step in zip(runs, steps, strict=True)]
    names = dict.fromkeys(name for scores in last for name in scores)
    rows = {name: [f"{100 * scores[name]:.1f}" if name in scores else "" for scores in last] for name in names}
    rows = {"at step": ["" if step is None else str(step) for step in steps]} | rows if rows else {}
    verifiers = [[f"{100 * value:.1f}" for _, value in run.smoothed(VERIFIER_ACCURACY)[-1:]] for run in runs]
    if any(verifiers):
        rows["Verifier's balanced accuracy on its last 10 batches; 50 is chance"] = list(map("".join, verifiers))
    return rows


def _about(name: str, run: History, colour: str, shown: int) -> dict[str, object]:
    config = run.record.config
    done = max((row["step"] for row in run.rows), default=0)
    window = min(_WINDOW, max(1, done // 2))
    spans = dict.fromkeys([(1, window), (done - window + 1, done)])
    confusion = {span: {key: int(run.total(key, *span)) for key in CONFUSION} for span in spans}
    saved = list(read_log(run.folder / SAMPLES))
    groups = [list(rows) for _, rows in groupby(saved, lambda row: (row["step"], row.get("group", id(row))))][::-1]
    count = min(len(groups), max(1, shown * len(groups) // max(1, len(saved))))
    chosen = (row for n in range(count) for row in groups[n * len(groups) // count])
    return {
        "name": name,
        "colour": colour,
        "done": done,
        "steps": config.run.steps,
        "minutes": run.total("seconds", 1, done) / 60,
        "paths": run.record.paths,
        "trades": config.approximations,
        "warnings": list(read_log(run.folder / WARNINGS)),
        "changes": run.record.changes,
        "time": time_chart(run),
        "confusion": {span: counts for span, counts in confusion.items() if any(counts.values())},
        "saved": len(saved),
        "samples": [_sample(row, config.generator.step_style) for row in chosen],
    }


def _sample(row: Row, style: StepStyle) -> Row:
    """Each step beside the verifier's reasoning on it. Reasoning that does not match the steps is shown whole."""
    steps = row.get("steps", [step.body for step in parse_solution(row["solution"], style).steps])
    judgements = row["judgements"] or []
    checks = next(blocks(row["verification"] or "", "step_verification"), None)
    reasons = [step.body for step in blocks(checks.body, "step")] if checks and judgements else []
    labels = row.get("step_labels") or []
    misjudged = [label == (not judgement) for label, judgement in zip(labels, judgements, strict=False)]
    matched = zip_longest(steps, judgements, reasons if len(reasons) == len(steps) else [], misjudged)
    kind = "unjudged" if None in (row["final"], row["correct"]) else "agree" if row["final"] == row["correct"] else None
    kind = kind or ("passed-wrong" if row["final"] else "failed-right")
    return row | {"steps": list(matched), "kind": kind, "misjudged": any(misjudged)}
