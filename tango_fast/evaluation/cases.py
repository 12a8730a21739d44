"""Loading of the benchmarks in `eval.benchmarks` as test cases, and the paper's scores on them."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import BUILTIN, ROLES, Check, Config, DataConfig, as_tuple
from tango_fast.data import letters
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.files import without_compression
from tango_fast.data.load import check_text, read_problems
from tango_fast.data.named import NAMED_DATASETS
from tango_fast.data.rows import BadRows
from tango_fast.data.splits import source_folder
from tango_fast.errors import InputError
from tango_fast.evaluation.step_truth import find_first_wrong
from tango_fast.records import Problem
from tango_fast.text.parsing import join_steps
from tango_fast.text.template import load_data_slots

_BENCHMARKS = [name for name in NAMED_DATASETS if not name.startswith("eurus")]
_LETTERS_CASES = 1000
# The name of a group can be given in `eval.benchmarks` in place of its members.
GROUPS = {
    "math": ["math500", "aime2024", "aime2025", "amc2023", "olympiadbench"],
    "out_of_domain": ["boardgameqa", "cruxeval", "strategyqa", "tablebench"],
}
# A mean score is reported for each of these groups.
MEAN_GROUPS = GROUPS | {
    "processbench": [f"processbench_{name}" for name in ("gsm8k", "math", "olympiadbench", "omnimath")]
}


@dataclass(frozen=True)
class Case:
    """One test case of a benchmark: a problem for the generator, or a labelled solution for the verifier."""

    benchmark: str
    index: int
    problem: Problem
    check: Check = ""
    solution: str | None = None
    first_wrong_step: int | None = None  # Steps count from 1, and None means that no step is wrong.
    labels: tuple[bool, ...] = ()  # These say whether each step is correct, if the benchmark labels all steps.


def load_cases(config: Config, needs: RequiredColumns, where: str = "", verdict: Hook = Hooks.verdict) -> list[Case]:
    """Load the cases of all benchmarks in `eval.benchmarks`, at most `eval.limit` of each.

    `data.question` and `data.answer` apply to a benchmark file if it has those columns. `data.where` is meant for the
    training data, so rows are filtered by the argument `where` instead. A benchmark is refused if it lacks what a
    template or the inspected `verdict` function would read from it.
    """
    data = replace(config.data, where=where)
    needs = replace(needs, other_file=bool(config.data.train), split="test")
    benchmarks: dict[str, list[Case]] = {}
    for source in _benchmark_sources(config):
        loaded: dict[str, list[Case]] = {}
        for case in _read_cases(os.path.expanduser(source), config, needs, data, verdict):
            loaded.setdefault(case.benchmark, []).append(case)
        duplicates = loaded.keys() & benchmarks.keys()
        if duplicates:
            raise InputError(f"the benchmark {min(duplicates)} is named twice: leave one out, or rename its file")
        benchmarks |= loaded
    limit = config.eval.limit
    return [cases[index] for cases in benchmarks.values() for index in spaced_indices(len(cases), limit or len(cases))]


def _benchmark_sources(config: Config) -> list[str]:
    """Return the entries of `eval.benchmarks`, split at commas and with each group replaced by its members."""
    value = config.eval.benchmarks
    entries = value.split(",") if isinstance(value, str) and value and not os.path.exists(value) else as_tuple(value)
    return [name for entry in entries for name in GROUPS.get(entry, [entry])]


def all_have_builtin_checks(config: Config) -> bool:
    """Return whether there are benchmarks and all have a built-in answer check, so none needs `grading.reward`."""
    sources = _benchmark_sources(config)
    return bool(sources) and all(name in letters.TASKS or name.partition(":")[0] in _BENCHMARKS for name in sources)


def spaced_indices(size: int, count: int) -> list[int]:
    """Return at most `count` evenly spaced indices below `size`.

    The first `count` rows would be a biased sample, because some files are sorted by their labels.
    """
    count = min(size, count)
    return [n * size // count for n in range(count)]


def _read_cases(source: str, config: Config, needs: RequiredColumns, data: DataConfig, verdict: Hook) -> Iterator[Case]:
    """Yield the cases of one source, which is a built-in task, a named benchmark, a file or a folder."""
    name, _, location = source.partition(":")
    task = letters.TASKS.get(source)
    remedy = "leave that benchmark out"
    if task:
        needs.with_slots(load_data_slots(config, ROLES)).refuse_named_columns(source, remedy)
        name = source.removeprefix(BUILTIN)
        examples = task.demonstrations("test", _LETTERS_CASES, config.run.seed)
        for n, (problem, solution, _, labels) in enumerate(examples):
            yield Case(name, n, problem, "math")
            if config.scorer.judges_steps:
                yield Case(f"{name}_steps", n, problem, "", solution, find_first_wrong(labels), labels)
    elif name == "processbench":
        if not config.scorer.judges_steps:
            raise InputError("processbench needs the verifier to be enabled, and generative or a PRM: leave it out")
        needs.with_slots(load_data_slots(config, ["verifier"]), verdict).refuse_bare_questions(name, remedy)
        yield from _read_processbench(location, config)
    elif name in _BENCHMARKS or os.path.exists(source) or source_folder(source):
        check = NAMED_DATASETS[name].check if name in _BENCHMARKS else ""
        name = name if name in _BENCHMARKS else without_compression(Path(source).resolve()).stem
        slots = load_data_slots(config, ROLES if config.eval.votes else ["generator"])
        problems = read_problems(source, data, needs.with_slots(slots, verdict))
        yield from (Case(name, n, replace(problem, source=name), check) for n, problem in enumerate(problems))
    else:
        suggestions = difflib.get_close_matches(name.lower(), _BENCHMARKS, 1) or _BENCHMARKS
        known = ", ".join(f"{benchmark} ({NAMED_DATASETS[benchmark].schema})" for benchmark in suggestions)
        raise InputError(
            f"unknown benchmark {source!r}: give {' or '.join(GROUPS)}, a file with the columns question and answer, "
            f"or NAME or NAME:FILE for {known}"
        )


def _read_processbench(location: str, config: Config) -> Iterator[Case]:
    """Yield the cases of ProcessBench, from `location` or else from the Hub. Any bad row is an error.

    A row's `id`, such as `gsm8k-12`, gives its subset. If one row of a file has `step_labels`, all of them need it.
    """
    dataset = NAMED_DATASETS["processbench"]
    source = dataset.locate("processbench", location, split=dataset.hub_id.partition("@")[2])
    bad_rows = BadRows(location, strict=True)
    rows = [(number, row) for number, row in dataset.rows("processbench", source, bad_rows) if row]
    if not rows:
        raise InputError(f"{location} holds no rows: processbench needs {dataset.schema}")
    labelled_files = {getattr(number, "file", None) for number, row in rows if "step_labels" in row}
    for number, row in rows:
        steps = row["steps"]
        where = f"{location or 'processbench'}, row {number}"
        if not (isinstance(steps, list) and steps and all(isinstance(text, str) for text in (row["problem"], *steps))):
            raise InputError(f"{where}: problem must be text, and steps a list of texts")
        if str(row["label"]) not in map(str, range(-1, len(steps))):
            raise InputError(f"{where}: label must be the first wrong step, from 0, or -1; it is {row['label']!r}")
        check_text(row["problem"] + "".join(steps), where)
        subset = re.match(r"([a-z0-9]+)-\d", str(row.get("id")))
        name = f"processbench_{subset[1]}" if subset else "processbench"
        solution = join_steps(steps, config.generator.step_style)
        first_wrong_step = int(row["label"]) + 1 or None
        is_labelled = getattr(number, "file", None) in labelled_files
        labels = _check_step_labels(row.get("step_labels"), len(steps), first_wrong_step, where) if is_labelled else ()
        yield Case(name, int(number), Problem(row["problem"], ""), "", solution, first_wrong_step, labels)


def _check_step_labels(labels: object, steps: int, first_wrong_step: int | None, where: str) -> tuple[bool, ...]:
    """Return a row's `step_labels`, after checking that there is one for each step and that they agree with `label`."""
    if not (isinstance(labels, list) and len(labels) == steps and all(isinstance(label, bool) for label in labels)):
        raise InputError(f"{where}: step_labels must be a list of true or false, one for each of its {steps} steps")
    if find_first_wrong(labels) != first_wrong_step:
        raise InputError(f"{where}: label is not the index of the first false in step_labels: fix one of them")
    return tuple(labels)
