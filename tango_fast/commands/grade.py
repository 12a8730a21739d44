"""`tango-fast grade`: grades the responses in a file as the trainer would."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

from tango_fast.config.schema import Config
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import read_problems
from tango_fast.errors import collect_log_messages
from tango_fast.grading.graders import Graders
from tango_fast.runtime.status import activity, track


def print_grades(source: str, config: Config) -> None:
    """Print a line of JSON with the grade of each row of a source, and then the totals on stderr."""
    counts: Counter[str] = Counter()
    with activity("grading"), closing(Graders(config)) as graders:
        needs = RequiredColumns.for_hooks(graders.hooks.reward)
        needs = replace(needs, solution="tags", question=False, every_row=True)
        with collect_log_messages() as messages:
            rows = list(read_problems(source, config.data, needs))
        futures = [graders.grade(row, row.solution) for row in rows]
        grades = [future.result() for future in track(futures, "responses", len(futures))]
    for grade in grades:
        parts = {"parts": grade.parts} if grade.parts else {}
        reward = grade.reward if grade.known else None
        print(json.dumps({"correct": grade.correct, "reward": reward, "status": grade.status} | parts))
        counts[("right" if grade.correct else "wrong") if grade.status == "graded" else grade.status] += 1
    print(*(message.text for message in messages), f"{len(rows)} rows: {dict(counts)}", sep="\n", file=sys.stderr)
