"""Chooses the samples that the report shows from a samples.jsonl of any size, and prepares them for the page.

One pass over the file finds where each group starts, and keeps a bounded number of those offsets. Only the groups
that are then chosen are parsed, so memory does not grow with the file.
"""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from pathlib import Path

from tango_fast.checkpoint.folder import Row
from tango_fast.config.schema import StepStyle
from tango_fast.text.parsing import answer_boxes, find_blocks, parse_solution

# The keys before this one (step, role, group and source) are a row's header, which is the same throughout a group.
# These bytes cannot occur inside a JSON string, where quotes are escaped.
_HEADER_END = b', "question": '
_BUFFER_BYTES = 2**16
# Each key says whether a solution is correct, and whether the verifier says that it is.
_DISAGREEMENTS = {(False, True): "passed-wrong", (True, False): "failed-right"}


@dataclass(order=True)
class _GroupSpan:
    """The position of a group in samples.jsonl: the byte offset of its first row, and its number of rows."""

    offset: int
    rows: int
    source: str


@dataclass
class _SourceGroups:
    """The number of groups and rows of one source, with its first and last group and a uniform random subset."""

    groups: int = 0
    rows: int = 0
    ends: list[_GroupSpan] = field(default_factory=list)
    reservoir: list[_GroupSpan] = field(default_factory=list)

    def add(self, span: _GroupSpan, capacity: int, rng: random.Random) -> None:
        """Count a group, and keep it by reservoir sampling.

        Keeping every n-th group instead could miss a role altogether, since the roles take turns in a fixed cycle.
        """
        self.groups += 1
        self.rows += span.rows
        self.ends[1:] = [span]
        if len(self.reservoir) < capacity:
            self.reservoir.append(span)
        elif (index := rng.randrange(self.groups)) < capacity:
            self.reservoir[index] = span

    def spread(self, rows: int) -> list[_GroupSpan]:
        """Return groups with about this many rows in all, evenly spaced from the last group back to the first."""
        spans = sorted({span.offset: span for span in (*self.ends, *self.reservoir)}.values(), reverse=True)
        count = min(len(spans), max(1, rows * self.groups // self.rows))
        return [spans[n * (len(spans) - 1) // max(1, count - 1)] for n in range(count)]


def choose_samples(path: Path, limit: int) -> tuple[list[Row], int]:
    """Return about `limit` rows of a samples.jsonl, as complete groups with the newest first, and its number of rows.

    Each source gets an equal share of the rows, spread over the run, so that a rare source can be read too. What a
    small source leaves unused goes to the others. Each row gains its number in its group, `member`, and the
    group's size, `members`. The file may be missing, truncated or still growing.
    """
    if not path.exists():
        return [], 0
    sources: dict[str, _SourceGroups] = defaultdict(_SourceGroups)
    rng = random.Random(0)
    with path.open("rb", buffering=_BUFFER_BYTES) as file:
        for span in _find_groups(file):
            sources[span.source].add(span, limit, rng)
        chosen: list[_GroupSpan] = []
        for done, source in enumerate(sorted(sources.values(), key=lambda source: source.rows)):
            unused = limit - sum(span.rows for span in chosen)
            chosen += source.spread(unused // (len(sources) - done))
        rows = []
        for span in sorted(chosen, reverse=True):
            file.seek(span.offset)
            group = enumerate(map(_parse_row, islice(file, span.rows)), 1)
            rows += [row | {"member": member, "members": span.rows} for member, row in group if row]
    return rows, sum(source.rows for source in sources.values())


def _find_groups(lines: Iterable[bytes]) -> Iterator[_GroupSpan]:
    """Yield the position of each run of lines that have the same header. Only that header is parsed, and only once.

    A line whose keys are in another order, because some other tool wrote it, is parsed in full as a group of its own.
    """
    span = None
    header = b""
    offset = 0
    for line in lines:
        if not line.endswith(b"\n"):  # The run is still writing this line.
            break
        if span and header and line.startswith(header):
            span.rows += 1
        else:
            if span:
                yield span
            end = line.find(_HEADER_END)
            row = _parse_row(line[:end] + b"}") if end > 0 else None
            header = line[: end + len(_HEADER_END)] if row else b""
            row = row or _parse_row(line)
            span = _GroupSpan(offset, 1, row.get("source", "")) if row else None
        offset += len(line)
    if span:
        yield span


def _parse_row(line: bytes) -> Row | None:
    """Return the row on a line, or None if the line is damaged."""
    with suppress(ValueError, LookupError, TypeError):
        row: Row = json.loads(line)
        if isinstance(row["step"], int):
            return row
    return None


def describe_sample(row: Row, style: StepStyle) -> Row:
    """Return a row of samples.jsonl with its final answer, and each step beside the verifier's judgement and reasoning.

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
    return row | {
        "final_answer": next(reversed(answer_boxes(row["solution"])), None),
        "steps": list(matched),
        "kind": "unjudged" if None in outcome else _DISAGREEMENTS.get(outcome, "agree"),
        "misjudged": any(misjudged),
    }
