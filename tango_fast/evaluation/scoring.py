"""Puts the cases to the models. Each gives one row, with all that was sampled for it."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tango_fast.evaluation.best_of_n import BestOfN
from tango_fast.evaluation.cases import Case

Scored = dict[str, Any]


def score(best_of_n: BestOfN, cases: Sequence[Case]) -> list[Scored]:
    """The models are asked the same number of times whatever the cases, as ranks must agree on that."""
    problems = [case for case in cases if case.solution is None]
    labelled = [case for case in cases if case.solution is not None]
    return _solved(best_of_n, problems) + _verified(best_of_n, labelled)


def _about(case: Case) -> Scored:
    return {"benchmark": case.benchmark, "index": case.index, "question": case.problem.question}


def _solved(best_of_n: BestOfN, cases: Sequence[Case]) -> list[Scored]:
    settings = best_of_n.config.eval
    greedy = int(settings.greedy)
    k = settings.samples
    written = best_of_n.solve([case.problem.question for case in cases], [None, *range(k)] if greedy else range(k))
    pairs = list(zip(cases, written, strict=True))
    grades = [
        [
            best_of_n.graders.submit(
                case.problem.answer, each.text, case.problem.question, case.check, case.problem.row
            )
            for each in row
        ]
        for case, row in pairs
    ]
    sampled = [(case.problem.question, each.text) for case, row in pairs for each in row[greedy:]]
    reviews = best_of_n.verify(sampled, settings.votes) if settings.votes else []
    rows = []
    for n, (case, row) in enumerate(pairs):
        samples: list[Scored] = [
            each._asdict() | {"correct": grade.result().correct, "status": grade.result().status}
            for each, grade in zip(row, grades[n], strict=True)
        ]
        scored = _about(case) | {"answer": case.problem.answer, "greedy": samples.pop(0) if greedy else None}
        scored["samples"] = samples
        own = reviews[n * k : (n + 1) * k]
        if k > 1:
            choice = best_of_n.choose(
                case.problem.question, [each["text"] for each in samples], own, case.check or "math"
            )
            scored |= {"majority": choice.majority} | ({"chosen": choice.chosen} if own else {})
        for sample, review in zip(samples, own, strict=False):
            sample["review"] = asdict(review)
        rows.append(scored)
    return rows


def _verified(best_of_n: BestOfN, cases: Sequence[Case]) -> list[Scored]:
    if not best_of_n.config.scorer.generative:
        return []
    reviews = best_of_n.verify([(c.problem.question, c.solution or "") for c in cases], 1, best_of_n.config.eval.greedy)
    return [
        _about(case)
        | {"solution": case.solution, "first_wrong_step": case.first_wrong_step, "labels": case.labels}
        | {"review": asdict(review)}
        for case, review in zip(cases, reviews, strict=True)
    ]
