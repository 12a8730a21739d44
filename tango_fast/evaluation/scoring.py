"""Puts the cases to the models. Each gives one row, with all that was sampled for it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tango_fast.evaluation.cases import Case
from tango_fast.panel import Panel

Scored = dict[str, Any]


def score(panel: Panel, cases: Sequence[Case]) -> list[Scored]:
    """The panel is asked the same number of times whatever the cases, as ranks must agree on that."""
    problems, labelled = ([case for case in cases if (case.solution is None) == kind] for kind in (True, False))
    return _solved(panel, problems) + _verified(panel, labelled)


def _about(case: Case) -> Scored:
    return {"benchmark": case.benchmark, "index": case.index, "question": case.problem.question}


def _solved(panel: Panel, cases: Sequence[Case]) -> list[Scored]:
    settings = panel.config.eval
    greedy, k = int(settings.greedy), settings.samples
    written = panel.solve([case.problem.question for case in cases], [*[None] * greedy, *range(k)])
    pairs = list(zip(cases, written, strict=True))
    grades = [
        [panel.graders.submit(case.problem.answer, each.text, case.problem.question, case.check) for each in row]
        for case, row in pairs
    ]
    sampled = [(case.problem.question, each.text) for case, row in pairs for each in row[greedy:]]
    reviews = panel.verify(sampled, settings.votes) if settings.votes else []
    rows = []
    for n, (case, row) in enumerate(pairs):
        samples: list[Scored] = [
            each._asdict() | {"correct": grade.result().correct, "status": grade.result().status}
            for each, grade in zip(row, grades[n], strict=True)
        ]
        scored = _about(case) | {"answer": case.problem.answer, "greedy": samples.pop(0) if greedy else None}
        scored["samples"], own = samples, reviews[n * k : (n + 1) * k]
        if k > 1:
            choice = panel.choose(case.problem.question, [each["text"] for each in samples], own, case.check or "math")
            scored |= {"majority": choice.majority} | ({"chosen": choice.chosen} if own else {})
        for sample, review in zip(samples, own, strict=False):
            sample["review"] = asdict(review)
        rows.append(scored)
    return rows


def _verified(panel: Panel, cases: Sequence[Case]) -> list[Scored]:
    reviews = panel.verify([(c.problem.question, c.solution or "") for c in cases], 1, panel.config.eval.greedy)
    return [
        _about(case)
        | {"solution": case.solution, "first_wrong_step": case.first_wrong_step, "labels": case.labels}
        | {"review": asdict(review)}
        for case, review in zip(cases, reviews, strict=True)
    ]
