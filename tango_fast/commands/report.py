"""`tango-fast report`: one HTML page that needs no other file, for one run or several."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

from jinja2 import Environment

from tango_fast.checkpoint.run_folder import SAMPLES, check_folder, read_log
from tango_fast.errors import InputError
from tango_fast.monitor.charts import COLOURS, learning_charts, time_chart
from tango_fast.monitor.history import History
from tango_fast.monitor.metrics import CONFUSION
from tango_fast.runtime.files import write_text
from tango_fast.text.parsing import blocks, solution_steps

_SHOWN = 600  # samples in a page, which is then a few megabytes
_WINDOW = 10  # steps in a confusion table


def report(folders: Sequence[Path], out: Path | None) -> Path:
    runs = {str(folder): History.read(folder) for folder in folders}
    out = out or folders[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm") or os.path.isdir(out):
        raise InputError(f"--out {out}: name a file that ends in .html")
    check_folder(out.parent, "--out")
    script = (files("tango_fast.monitor") / "page.js").read_text()
    template = Environment(autoescape=True).from_string((files("tango_fast.monitor") / "page.html").read_text("utf-8"))
    page = template.render(
        runs=[
            _about(name, run, COLOURS[n % len(COLOURS)], _SHOWN // len(runs))
            for n, (name, run) in enumerate(runs.items())
        ],
        sections=list(learning_charts(runs)),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_text(out, page.encode(errors="replace").decode())
    return out


def _about(name: str, run: History, colour: str, shown: int) -> dict[str, Any]:
    config, done = run.record["config"], max((row["step"] for row in run.rows), default=0)
    window = min(_WINDOW, max(1, done // 2))
    spans = dict.fromkeys([(1, window), (done - window + 1, done)])
    confusion = {span: {key: int(run.total(key, *span)) for key in CONFUSION} for span in spans}
    saved = list(read_log(run.folder / SAMPLES))[::-1]
    count = min(shown, len(saved))
    return {
        "name": name,
        "colour": colour,
        "done": done,
        "steps": config["run"]["steps"],
        "minutes": run.total("seconds", 1, done) / 60,
        "paths": run.record.get("paths"),
        "trades": run.record.get("trades"),
        "time": time_chart(run),
        "confusion": {span: counts for span, counts in confusion.items() if any(counts.values())},
        "saved": len(saved),
        "samples": [_sample(saved[n * len(saved) // count], config["generator"]["step_style"]) for n in range(count)],
    }


def _sample(row: dict[str, Any], style: Any) -> dict[str, Any]:
    """Each step beside the verifier's reasoning on it. Reasoning that does not match the steps is shown whole."""
    steps, judgements = [step.body for step in solution_steps(row["solution"], style)], row["judgements"] or []
    checks = next(blocks(row["verification"] or "", "step_verification"), None)
    reasons = [step.body for step in blocks(checks.body, "step")] if checks and judgements else []
    matched = zip_longest(steps, judgements, reasons if len(reasons) == len(steps) else [])
    kind = "unjudged" if row["final"] is None else "agree" if row["final"] == row["correct"] else None
    return row | {"steps": list(matched), "kind": kind or ("passed-wrong" if row["final"] else "failed-right")}
