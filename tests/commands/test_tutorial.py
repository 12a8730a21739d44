"""The tutorial works as it is written: its files are saved, its commands are run, and their output is compared."""

import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from support import ROOT, cached_model, read_jsonl

BLOCK = re.compile(r"(?:as `(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.S)


def without_figures(line):
    """Mask the times and scores, which differ between machines."""
    line = re.sub(r"(\d+ h )?(\d+ min )?[\d.]+ s\b|\d+ h \d+ min", "TIME", line)
    return " ".join(re.sub(r"\d+\.\d+|\d+%", "N", line).split())


@pytest.mark.slow
def test_the_tutorial_runs_as_written_and_shows_what_it_says(tmp_path):
    cached_model("generator")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    compared = 0
    for block in BLOCK.finditer((ROOT / "docs/tutorial.md").read_text()):
        if block["file"]:
            (tmp_path / block["file"]).write_text(block["text"])
        elif block["language"] == "sh":
            command = ["bash", "-e", "-o", "pipefail", "-c", block["text"]]
            done = subprocess.run(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            output = done.stdout.decode()
            assert done.returncode == 0, output
        else:
            assert block["language"] == "text"
            printed = set(map(without_figures, output.splitlines()))
            for line in block["text"].splitlines():
                if line.startswith("warning"):  # Which step a failing run warns at is a matter of rounding.
                    assert re.search(r"^warning, step \d+: ", output, re.M)
                elif line != "...":
                    assert without_figures(line) in printed, f"{line}\nis not in\n{output}"
                    compared += 1
    assert compared > 25

    def mean(run, metric, first, last):
        rows = read_jsonl(tmp_path / "runs" / run / "metrics.jsonl")[first - 1 : last]
        return fmean(row[metric] for row in rows if row[metric] is not None)

    assert mean("mine", "accuracy", 1, 20) < 0.45 and mean("mine", "accuracy", 51, 60) > 0.75
    verifier = "verifier_balanced_accuracy"
    assert mean("mine", verifier, 1, 5) < 0.75 < mean("mine", verifier, 21, 60)
    assert mean("too_fast", verifier, 5, 12) < 0.56
