"""From the names in `eval.benchmarks` to the cases that are put to the models."""

import difflib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tango_fast.config.schema import BUILTIN, Check, Config, DataConfig, PaperRow, as_tuple
from tango_fast.data import letters
from tango_fast.data.files import uncompressed
from tango_fast.data.load import RequiredColumns, check_text, read_problems
from tango_fast.data.named import NAMED
from tango_fast.data.rows import BadRows
from tango_fast.data.splits import folder_of
from tango_fast.errors import InputError
from tango_fast.evaluation.step_truth import first_wrong
from tango_fast.records import Problem
from tango_fast.text.parsing import as_solution

_NAMES = [name for name in NAMED if not name.startswith("eurus")]
_LETTERS_CASES = 1000
GROUPS = {
    "math": ["math500", "aime2024", "aime2025", "amc2023", "olympiadbench"],
    "out_of_domain": ["boardgameqa", "cruxeval", "strategyqa", "tablebench"],
}
MEANS = GROUPS | {"processbench": [f"processbench_{name}" for name in ("gsm8k", "math", "olympiadbench", "omnimath")]}

# The paper's figures, in percent (arXiv 2505.15034).
_GENERATOR = {  # the five math benchmarks, their mean, and the out-of-domain mean
    "sft": (66.6, 3.3, 3.3, 27.5, 28.1, 25.8, 52.8),
    "grpo": (74.6, 13.3, 10.0, 50.0, 36.9, 37.0, 57.6),
    "grpo_tango": (81.4, 20.0, 20.0, 65.0, 43.9, 46.1, 61.1),
    "rloo": (74.0, 13.3, 10.0, 52.5, 36.0, 37.2, 57.4),
    "rloo_tango": (80.8, 23.3, 16.7, 67.5, 45.3, 46.7, 61.8),
    "reinforce_pp": (73.2, 13.3, 10.0, 52.5, 36.7, 37.1, 57.0),
    "reinforce_pp_tango": (81.6, 20.0, 23.3, 65.0, 44.6, 46.9, 61.6),
    "grpo_tango_300": (82.4, 26.7, 23.3, 70.0, 45.3, 49.5, 62.8),
    "prime": (80.4, 26.7, 13.3, 60.0, 43.7, 44.8),
}
_VERIFIER = (53.1, 48.2, 37.8, 36.3, 43.9)


@dataclass(frozen=True)
class Case:
    """For the generator, a problem. For the verifier, also a solution with its labels."""

    benchmark: str
    index: int
    problem: Problem
    check: Check = ""
    solution: str | None = None
    first_wrong_step: int | None = None  # from 1
    labels: tuple[bool, ...] = ()  # of every step, where they are known


def load_cases(config: Config, needs: RequiredColumns, where: str = "") -> list[Case]:
    """A file is read as the training data is, where it has those columns. `data.where` is for that data alone."""
    layout = replace(config.data, where=where)
    needs = replace(needs, other_file=bool(config.data.train), split="test")
    found: dict[str, list[Case]] = {}
    for source in _sources(config):
        fresh: dict[str, list[Case]] = {}
        for case in _cases(os.path.expanduser(source), config, needs, layout):
            fresh.setdefault(case.benchmark, []).append(case)
        twice = fresh.keys() & found.keys()
        if twice:
            raise InputError(f"the benchmark {min(twice)} is named twice: leave one out, or rename its file")
        found |= fresh
    return [cases[n] for cases in found.values() for n in evenly_spaced(len(cases), config.eval.limit or len(cases))]


def _sources(config: Config) -> list[str]:
    given = config.eval.benchmarks
    words = given.split(",") if isinstance(given, str) and given and not os.path.exists(given) else as_tuple(given)
    return [name for word in words for name in GROUPS.get(word, [word])]


def have_own_checks(config: Config) -> bool:
    """Whether there are benchmarks, and none is graded by `grading.reward` in a training run."""
    sources = _sources(config)
    return bool(sources) and all(each in letters.TASKS or each.partition(":")[0] in _NAMES for each in sources)


def evenly_spaced(size: int, count: int) -> list[int]:
    """At most `count` places, evenly, since some files are sorted by their labels."""
    count = min(size, count)
    return [n * size // count for n in range(count)]


def _cases(source: str, config: Config, needs: RequiredColumns, layout: DataConfig) -> Iterator[Case]:
    name, _, place = source.partition(":")
    task = letters.TASKS.get(source)
    if task:
        name = source.removeprefix(BUILTIN)
        for n, (problem, solution, _, labels) in enumerate(task.lessons("test", _LETTERS_CASES, config.run.seed)):
            yield Case(name, n, problem, "math")
            if config.scorer.judges_steps:
                yield Case(f"{name}_steps", n, problem, "", solution, first_wrong(labels), labels)
    elif name == "processbench":
        if not config.scorer.judges_steps:
            raise InputError("processbench needs the verifier to be enabled, and generative or a PRM: leave it out")
        yield from _processbench(place, config)
    elif name in _NAMES or os.path.exists(source) or folder_of(source):
        name, check = (name, NAMED[name].check) if name in _NAMES else (uncompressed(Path(source).resolve()).stem, "")
        problems = read_problems(source, layout, needs)
        yield from (Case(name, n, replace(problem, source=name), check) for n, problem in enumerate(problems))
    else:
        close = difflib.get_close_matches(name.lower(), _NAMES, 1)
        known = ", ".join(f"{each} ({', '.join(filter(None, NAMED[each].columns))})" for each in close or _NAMES)
        raise InputError(
            f"unknown benchmark {source!r}: give {' or '.join(GROUPS)}, a file with the columns question and answer, "
            f"or NAME or NAME:FILE for {known.replace('|', ' or ')}"
        )


def _processbench(place: str, config: Config) -> Iterator[Case]:
    named = NAMED["processbench"]
    source = named.locate("processbench", place, split=named.hub.partition("@")[2])
    rows = [(number, row) for number, row in named.rows("processbench", source, BadRows(place, strict=True)) if row]
    if not rows:
        raise InputError(f"{place} holds no rows: processbench needs problem, steps, label")
    labelled_files = {getattr(number, "file", None) for number, row in rows if "step_labels" in row}
    for number, row in rows:
        steps = row["steps"]
        where = f"{place or 'processbench'}, row {number}"
        if not (isinstance(steps, list) and steps and all(isinstance(text, str) for text in (row["problem"], *steps))):
            raise InputError(f"{where}: problem must be text, and steps a list of texts")
        if str(row["label"]) not in map(str, range(-1, len(steps))):
            raise InputError(f"{where}: label must be the first wrong step, from 0, or -1; it is {row['label']!r}")
        check_text(row["problem"] + "".join(steps), where)
        subset = re.match(r"([a-z0-9]+)-\d", str(row.get("id")))
        name = f"processbench_{subset[1]}" if subset else "processbench"
        solution = as_solution(steps, config.generator.step_style)
        first_wrong_step = int(row["label"]) + 1 or None
        labelled = getattr(number, "file", None) in labelled_files
        labels = _labels(row.get("step_labels"), len(steps), first_wrong_step, where) if labelled else ()
        yield Case(name, int(number), Problem(row["problem"], ""), "", solution, first_wrong_step, labels)


def _labels(labels: object, steps: int, first_wrong_step: int | None, where: str) -> tuple[bool, ...]:
    if not (isinstance(labels, list) and len(labels) == steps and all(isinstance(each, bool) for each in labels)):
        raise InputError(f"{where}: step_labels must be a list of true or false, one for each of its {steps} steps")
    if first_wrong(labels) != first_wrong_step:
        raise InputError(f"{where}: label is not the place of the first false in step_labels: mend one of them")
    return tuple(labels)


def published_scores(row: PaperRow) -> dict[str, float]:
    """Greedy pass@1 for the generator, and F1 for the paper's one published verifier."""
    if row == "none":
        return {}
    names = [*GROUPS["math"], "math mean", "out_of_domain mean", *MEANS["processbench"], "processbench mean"]
    if row == "prime":  # it has only the math columns
        return dict(zip(names, _GENERATOR[row], strict=False))
    return dict(zip(names, (*_GENERATOR[row], *_VERIFIER), strict=True))
