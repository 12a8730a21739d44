"""`tango-fast data show` and `tango-fast grade`: what the trainer would read, and how it would score."""

import json
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace

from tango_fast.config.schema import Config
from tango_fast.data.load import RequiredColumns, load_problems, read_problems
from tango_fast.errors import collect_log_messages
from tango_fast.grading.graders import Graders


def print_problems(config: Config) -> None:
    with collect_log_messages() as notes:
        problems = load_problems(config)
    for problem in problems:
        print(json.dumps({"question": problem.question, "answer": problem.answer}))
    print(*(note.text for note in notes), sep="\n", file=sys.stderr)


def print_grades(source: str, config: Config) -> None:
    counts: Counter[str] = Counter()
    with closing(Graders(config)) as graders:
        needs = replace(RequiredColumns.of(graders.source), solution="tags", question=False, every_row=True)
        with collect_log_messages() as notes:
            cases = list(read_problems(source, config.data, needs))
        for future in [graders.submit(case, case.solution) for case in cases]:
            grade = future.result()
            parts = {"parts": grade.parts} if grade.parts else {}
            reward = grade.reward if grade.known else None
            print(json.dumps({"correct": grade.correct, "reward": reward, "status": grade.status} | parts))
            counts[("right" if grade.correct else "wrong") if grade.status == "graded" else grade.status] += 1
    print(*(note.text for note in notes), f"{len(cases)} rows: {dict(counts)}", sep="\n", file=sys.stderr)
