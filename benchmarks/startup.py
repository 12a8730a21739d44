"""Times every command and Python call in a new process, on a small input and on one ten times as large.

For each it measures the seconds until the first line, the longest silence after that, the seconds until it exits, and
the peak memory of its main process. The output is piped, and the models are the tiny built-in ones, on a CPU.
"""

import csv
import json
import re
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness
from tango_fast.commands.startup.models import make_builtin_models
from tango_fast.config.schema import RunConfig
from tango_fast.data import letters
from tango_fast.model.synthetic import write_random_model
from tango_fast.runtime.devices import choose_compute

FIRST_LINE_SECONDS = 2.0  # These two are the targets.
SILENCE_SECONDS = 10.0
_READ_AS_MISSING = ("nan", "none")  # The last letters of some words spell these.
_CONFIG = 'base = "tiny"\nrun.device = "cpu"\n'


class Case(NamedTuple):
    """A command or Python statement. `{n}` in it stands for its input's size, and `{out}` for a new folder."""

    text: str
    size: int = 0  # This is the small input's size. It is 0 if there is no input.
    unit: str = ""
    is_python: bool = False


def _python(statement: str, size: int = 0, unit: str = "") -> Case:
    return Case(statement, size, unit, is_python=True)


_PAIRS = "[(row['question'], row['solution']) for row in csv.DictReader(open('rows-{n}.csv'))]"
_QUESTIONS = "[row['question'] for row in csv.DictReader(open('rows-{n}.csv'))]"
CASES = {
    "train": Case("train cpu.toml run.dir={out} run.steps={n}", 4, "steps"),
    "sft": Case("sft cpu.toml run.dir={out} data.train=rows-{n}.csv run.steps=20", 10_000, "rows"),
    "distill": Case("distill cpu.toml run.dir={out} data.train=rows-{n}.csv", 200, "problems"),
    "eval": Case("eval run rows-{n}.csv --out {out}", 200, "problems"),
    "audit": Case("audit run rows-200.csv --problems {n} --out {out}", 10, "problems"),
    "verify": Case("verify run --file rows-{n}.csv", 200, "solutions"),
    "solve": Case("solve run --file rows-{n}.csv", 20, "questions"),
    "experiment": Case(
        "experiment cpu.toml run.dir={out} data.train=rows-200.csv run.steps={n} --arm a --seeds 1 2 --jobs 2",
        4,
        "steps",
    ),
    "report": Case("report samples-{n} --out {out}.html", 40, "MB of samples"),
    "export": Case("export layers-{n} --out {out}", 2, "layers of 4M parameters"),
    "plan": Case("plan paper --gpus {n}", 8, "GPUs"),
    "data show": Case("data show rows-{n}.csv", 10_000, "rows"),
    "grade": Case("grade rows-{n}.csv", 10_000, "rows"),
    "doctor": Case("doctor --engine torch"),
    "train()": _python("train(load_config('cpu.toml', ['run.dir={out}', 'run.steps={n}']))", 4, "steps"),
    "evaluate()": _python("evaluate('run', 'rows-{n}.csv', out='{out}')", 200, "problems"),
    "verify()": _python(f"verify('run', {_PAIRS})", 200, "solutions"),
    "solve()": _python(f"solve('run', {_QUESTIONS})", 20, "questions"),
    "Loaded()": _python(f"Loaded('run').verify({_PAIRS})", 200, "solutions"),
    "export()": _python("export('layers-{n}', '{out}')", 2, "layers of 4M parameters"),
    "grade()": _python("print(sum(grade(r'\\boxed{{1/%d}}' % n, str(1 / n)) for n in range(1, {n})))", 100, "calls"),
    "load_config()": _python("print(load_config('paper').run.steps)"),
}


def time_process(command: list[str], folder: Path) -> dict[str, float]:
    """Run a command, and return the times of its output and its peak memory. Exit if it fails."""
    times = [time.perf_counter()]
    output = b""
    peak_kib = 0
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0) as process:
        assert process.stdout
        while True:
            high_water = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak_kib = int(high_water[1]) if high_water else peak_kib
            if select.select([process.stdout], [], [], 0.05)[0]:
                text = process.stdout.read(2**20)
                if not text:
                    break
                times.append(time.perf_counter())
                output = (output + text)[-2000:]
    times.append(time.perf_counter())
    if process.returncode:
        raise SystemExit(f"{shlex.join(command)} failed:\n{output.decode(errors='replace')}")
    return {
        "first_line": times[1] - times[0],
        "silence": max((later - earlier for earlier, later in pairwise(times[1:])), default=0.0),
        "seconds": times[-1] - times[0],
        "peak_mib": peak_kib / 1024,
    }


def _command_line(text: str, is_python: bool = False) -> list[str]:
    if is_python:
        return [sys.executable, "-c", f"import csv; from tango_fast import *; {text}"]
    return [sys.executable, "-m", "tango_fast", *text.split()]


def _write_rows(path: Path, rows: int) -> None:
    lessons = letters.TASKS[letters.NAME].demonstrations("train", 2 * rows)
    lessons = islice((lesson for lesson in lessons if lesson.problem.answer not in _READ_AS_MISSING), rows)
    with path.open("w", newline="") as file:
        cells = ((lesson.problem.question, lesson.problem.answer, lesson.solution) for lesson in lessons)
        csv.writer(file).writerows([("question", "answer", "solution"), *cells])


def _write_run_with_samples(path: Path, megabytes: int) -> None:
    """Copy the trained run, with its samples repeated over later steps and padded to the length of real ones."""
    shutil.copytree(path.parent / "run", path)
    rows = list(map(json.loads, (path / "samples.jsonl").read_text().splitlines()))
    with (path / "samples.jsonl").open("w") as file:
        for number in count():
            row = rows[number % len(rows)]
            longer = {key: 800 * "word " + (row[key] or "") for key in ("solution", "verification")}
            file.write(json.dumps(row | longer | {"step": row["step"] + number // len(rows) * rows[-1]["step"]}) + "\n")
            if file.tell() >= megabytes * 1e6:
                break


def _write_run_with_layers(path: Path, layers: int) -> None:
    shape = {"num_hidden_layers": layers, "hidden_size": 512, "intermediate_size": 2048}
    model = write_random_model(path.with_suffix(".model"), "llama", 0, **shape)
    settings = f"run.dir={path.name} generator.model={model.name} run.steps=1 sft.batch=1"
    time_process(_command_line(f"sft cpu.toml {settings}"), path.parent)


_INPUTS: dict[str, Callable[[Path, int], None]] = {
    "rows": _write_rows,
    "samples": _write_run_with_samples,
    "layers": _write_run_with_layers,
}


def measure(case: Case, size: int, turns: int, folder: Path) -> dict[str, Any]:
    """Write the inputs that a case names, and return the median and range of each measurement over the turns."""
    text = case.text.format(n=size, out="out")
    for match in re.finditer(rf"({'|'.join(_INPUTS)})-(\d+)(\.csv)?", text):
        if not (folder / match[0]).exists():
            _INPUTS[match[1]](folder / match[0], int(match[2]))
    results = []
    for _ in range(turns):
        shutil.rmtree(folder / "out", ignore_errors=True)
        results.append(time_process(_command_line(text, case.is_python), folder))
    row: dict[str, Any] = {"input": f"{size:,} {case.unit}" if size else None}
    for key in results[0]:
        row |= harness.summarize(key, [result[key] for result in results])
    return row


def _worst(rows: Iterable[dict[str, Any]], key: str) -> float:
    return float(max(row[f"{key}_range"][1] for row in rows))


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES), help="default: every case")
    parser.add_argument("--turns", type=int, default=harness.TURNS, help="times to run each case")
    arguments = parser.parse_args()
    make_builtin_models()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cpu.toml").write_text(_CONFIG)
        time_process(_command_line("train cpu.toml run.dir=run"), folder)
        for title in arguments.only:
            case = CASES[title]
            for size in [case.size] if arguments.quick or not case.size else [case.size, 10 * case.size]:
                rows.append({"case": title} | measure(case, size, 1 if arguments.quick else arguments.turns, folder))
                print(f"{title}, {rows[-1]['input'] or 'no input'}: {rows[-1]['seconds']:.1f} s", flush=True)
    harness.print_table("Seconds from a cold start", rows)
    first_line = _worst(rows, "first_line")
    silence = _worst(rows, "silence")
    print(f"\nThe latest first line came after {first_line:.1f} s, and the target is {FIRST_LINE_SECONDS:g} s.")
    print(f"The longest silence was {silence:.1f} s, and the target is {SILENCE_SECONDS:g} s.")
    results = {"rows": rows, "first_line": first_line, "silence": silence}
    harness.print_footer(arguments, choose_compute(RunConfig(device="cpu")), results)


if __name__ == "__main__":
    main()
