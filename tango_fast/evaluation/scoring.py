"""Puts the cases to the models. Each gives one row, with all that was sampled for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tango_fast.evaluation.cases import Case
from tango_fast.evaluation.client import InferenceClient, Written
from tango_fast.records import Grade, Review
from tango_fast.text.parsing import parse_solution


@dataclass(frozen=True, kw_only=True)
class Sample(Written):
    correct: bool
    status: str
    review: Review | None = None


@dataclass(frozen=True)
class Solved:
    """A generator's row."""

    benchmark: str
    index: int
    question: str
    answer: str
    greedy: Sample | None
    samples: Sequence[Sample]
    majority: int | None = None  # of several samples, the one with the commonest answer
    chosen: int | None = None  # and the one that the verifier's votes pick


@dataclass(frozen=True)
class Judged:
    """A verifier's row."""

    benchmark: str
    index: int
    question: str
    solution: str
    first_wrong_step: int | None
    labels: tuple[bool, ...]
    review: Review


def score_cases(client: InferenceClient, cases: Sequence[Case]) -> list[Solved | Judged]:
    """The models are asked the same number of times whatever the cases, as ranks must agree on that."""
    problems = [case for case in cases if case.solution is None]
    labelled = [case for case in cases if case.solution is not None]
    return [*_solved(client, problems), *_judged(client, labelled)]


def _solved(client: InferenceClient, cases: Sequence[Case]) -> Iterator[Solved]:
    settings = client.config.eval
    greedy = int(settings.greedy)
    written = client.solve([case.problem.question for case in cases], [*[None] * greedy, *range(settings.samples)])
    pairs = list(zip(cases, written, strict=True))
    parsed = list(zip(cases, client.parse([[sample.text for sample in row] for row in written]), strict=True))
    grades = [[client.graders.grade(case.problem, solution, case.check) for solution in row] for case, row in parsed]
    sampled = [(case.problem.question, solution) for case, row in parsed for solution in row[greedy:]]
    reviews = iter(client.verify(sampled, settings.votes) if settings.votes else ())
    for (case, row), futures in zip(pairs, grades, strict=True):
        graded = [_graded(sample, future.result()) for sample, future in zip(row, futures, strict=True)]
        samples = [replace(sample, review=next(reviews, None)) for sample in graded[greedy:]]
        question = case.problem.question
        solved = Solved(
            case.benchmark, case.index, question, case.problem.answer, graded[0] if greedy else None, samples
        )
        if len(samples) > 1:
            own = [sample.review for sample in samples if sample.review]
            choice = client.choose(question, [sample.text for sample in samples], own, case.check or "math")
            solved = replace(solved, majority=choice.majority, chosen=choice.chosen if own else None)
        yield solved


def _graded(written: Written, grade: Grade) -> Sample:
    return Sample(**vars(written), correct=grade.correct, status="ambiguous" if grade.is_ambiguous else grade.status)


def _judged(client: InferenceClient, cases: Sequence[Case]) -> Iterator[Judged]:
    style = client.config.generator.step_style
    pairs = [(case.problem.question, parse_solution(case.solution or "", style)) for case in cases]
    reviews = client.verify(pairs, 1, client.config.eval.greedy) if client.config.scorer.judges_steps else []
    for case, (question, solution), review in zip(cases, pairs, reviews, strict=True):
        yield Judged(case.benchmark, case.index, question, solution.text, case.first_wrong_step, case.labels, review)
