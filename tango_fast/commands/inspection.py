"""`tango-fast data show` and `tango-fast grade`: what the trainer would read, and how it would score."""

import json
import sys
from collections import Counter
from contextlib import closing

from tango_fast.config import DataConfig, GradingConfig
from tango_fast.data.layouts import Layout
from tango_fast.data.load import load_problems
from tango_fast.data.sources import read_rows
from tango_fast.errors import InputError
from tango_fast.grading.pool import Graders, check_reward
from tango_fast.runtime.trace import Trace


def show(data: DataConfig) -> None:
    problems, notes = load_problems(data)
    for problem in problems:
        print(json.dumps({"question": problem.question, "answer": problem.answer}))
    print(*notes, sep="\n", file=sys.stderr)


def grade(source: str, settings: GradingConfig) -> None:
    cases, blank = [], 0
    for number, row in read_rows(source, lambda header: bool(Layout.find(header, "response"))):
        if row is None:
            blank += 1
            continue
        if not (layout := Layout.find(row, "response")):
            raise InputError(f"{source}, row {number} has the columns {list(row)}: it needs answer and response")
        if not (gold := layout.read_answer(row)) or not isinstance(response := row["response"] or "", str):
            raise InputError(f"{source}, row {number}: the answer must not be empty, and the response must be text")
        asked = Layout.find(row)
        cases.append((gold, response, asked.read_question(row) if asked else ""))
    check_reward(settings)
    counts: Counter[str] = Counter()
    with closing(Graders(settings, Trace())) as graders:
        for future in [graders.submit(*case) for case in cases]:
            found = future.result()
            print(json.dumps({"correct": found.correct, "reward": found.reward, "status": found.status}))
            counts[("right" if found.correct else "wrong") if found.status == "graded" else found.status] += 1
    print(f"{len(cases)} rows: {dict(counts)}; blank or title rows: {blank}", file=sys.stderr)
