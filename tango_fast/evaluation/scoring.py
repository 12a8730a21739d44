"""Running the models on benchmark cases. Each case gives one row, with everything that was sampled for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tango_fast.evaluation.cases import Case
from tango_fast.evaluation.client import InferenceClient, SampledText
from tango_fast.records import Grade, Review
from tango_fast.text.parsing import parse_solution


@dataclass(frozen=True, kw_only=True)
class GradedSample(SampledText):
    """A sampled solution with its grade, and with the verifier's review if `eval.votes` is set."""

    correct: bool
    status: str
    review: Review | None = None


@dataclass(frozen=True)
class GeneratorRow:
    """The generator's solutions to one problem. The field names are keys in the benchmark's JSONL file."""

    benchmark: str
    index: int
    question: str
    answer: str
    greedy: GradedSample | None
    samples: Sequence[GradedSample]
    majority: int | None = None  # If there are several samples, this indexes one with the most common answer.
    chosen: int | None = None  # If they were also verified, this indexes the one that the verifier's votes pick.


@dataclass(frozen=True)
class VerifierRow:
    """The verifier's review of one labelled solution. The field names are keys in the benchmark's JSONL file."""

    benchmark: str
    index: int
    question: str
    solution: str
    first_wrong_step: int | None
    labels: tuple[bool, ...]
    review: Review


def score_cases(client: InferenceClient, cases: Sequence[Case]) -> list[GeneratorRow | VerifierRow]:
    """Have the generator solve the problems among the cases, and the verifier judge the labelled solutions.

    The number of calls to the models does not depend on the cases, because during training those calls are collectives.
    """
    problems = [case for case in cases if case.solution is None]
    labelled = [case for case in cases if case.solution is not None]
    return [*_solve_cases(client, problems), *_judge_cases(client, labelled)]


def _solve_cases(client: InferenceClient, cases: Sequence[Case]) -> Iterator[GeneratorRow]:
    """Sample and grade solutions to each problem. With `eval.votes`, verify all of them but the greedy one."""
    settings = client.config.eval
    draws: list[int | None] = [None, *range(settings.samples)] if settings.greedy else [*range(settings.samples)]
    first_sampled = int(settings.greedy)
    texts = client.solve([case.problem for case in cases], draws)
    parsed = list(zip(cases, client.parse([[sample.text for sample in row] for row in texts]), strict=True))
    grades = [[client.graders.grade(case.problem, solution, case.check) for solution in row] for case, row in parsed]
    to_verify = [(case.problem, solution) for case, row in parsed for solution in row[first_sampled:]]
    all_reviews = iter(client.verify(to_verify, settings.votes) if settings.votes else ())
    for case, row, futures in zip(cases, texts, grades, strict=True):
        graded = [_with_grade(sample, future.result()) for sample, future in zip(row, futures, strict=True)]
        greedy = graded[0] if settings.greedy else None
        samples = [replace(sample, review=next(all_reviews, None)) for sample in graded[first_sampled:]]
        result = GeneratorRow(case.benchmark, case.index, case.problem.question, case.problem.answer, greedy, samples)
        if len(samples) > 1:
            reviews = [sample.review for sample in samples if sample.review]
            choice = client.choose(result.question, [sample.text for sample in samples], reviews, case.check or "math")
            result = replace(result, majority=choice.majority, chosen=choice.chosen if reviews else None)
        yield result


def _with_grade(sample: SampledText, grade: Grade) -> GradedSample:
    status = "ambiguous" if grade.is_ambiguous else grade.status
    return GradedSample(**vars(sample), correct=grade.correct, status=status)


def _judge_cases(client: InferenceClient, cases: Sequence[Case]) -> Iterator[VerifierRow]:
    """Verify each labelled solution with a single vote."""
    style = client.config.generator.step_style
    pairs = [(case.problem, parse_solution(case.solution or "", style)) for case in cases]
    reviews = client.verify(pairs, 1, client.config.eval.greedy) if client.config.scorer.judges_steps else []
    for case, (problem, parsed), review in zip(cases, pairs, reviews, strict=True):
        yield VerifierRow(
            case.benchmark, case.index, problem.question, parsed.text, case.first_wrong_step, case.labels, review
        )
