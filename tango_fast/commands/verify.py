"""`tango-fast verify`: has a trained verifier judge solutions step by step."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from tango_fast.commands.startup.questions import InferenceCall, check_count, check_item, print_result
from tango_fast.config.schema import Config
from tango_fast.data.load import read_problems
from tango_fast.errors import InputError, warn
from tango_fast.evaluation.client import InferenceClient
from tango_fast.records import REFERENCE_ASSISTED, ParsedSolution, Problem, Question, Review
from tango_fast.runtime.status import activity
from tango_fast.text.parsing import answer_boxes, join_steps, parse_solution, split_steps, thinking_end

_ID_COLUMN = re.compile(r"(.+_)?(u|uu)?id|idx|index")
GivenSolution = str | Sequence[str]  # This is one text, or a list of steps.


def verify(
    config: Config, pairs: Iterable[tuple[Question, GivenSolution]], votes: int, loaded: InferenceClient | None = None
) -> list[Review]:
    """Return the verifier's review of each (question, solution) pair, from `votes` verifications.

    The verifier is loaded for this call, unless `loaded` has it.
    """
    items = list(pairs)
    for number, pair in enumerate(items, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"item {number} is not a pair: give a list of (question, solution)")
    call = InferenceCall(config, ["verifier"], loaded)
    problems = call.read_questions([question for question, _ in items])
    return _review(call, problems, [solution for _, solution in items], votes)


@activity("verifying")
def _review(
    call: InferenceCall, problems: Sequence[Problem], solutions: Sequence[GivenSolution], votes: int
) -> list[Review]:
    check_count("votes", votes, 1)
    checked: list[GivenSolution] = []
    for number, solution in enumerate(solutions, 1):
        steps = list(solution) if isinstance(solution, Iterable) and not isinstance(solution, str) else [solution]
        check_item(number, *(steps or [""]))
        checked.append(solution if isinstance(solution, str) else steps)
    with call.client() as client:
        parsed = [_parse_solution(client, solution) for solution in checked]
        unboxed = sum(not answer_boxes(solution.text) for solution in parsed)
        if unboxed:
            warn("%d of the solutions have no \\boxed{} answer; a verifier may misjudge them", unboxed)
        return client.verify(list(zip(problems, parsed, strict=True)), votes)


def _parse_solution(client: InferenceClient, solution: GivenSolution) -> ParsedSolution:
    """Split a user's solution by the run's step style or, if that does not apply, by its tags, paragraphs or lines."""
    style = client.config.generator.step_style
    if isinstance(solution, str):
        parsed = client.graders.parse_given(solution)
        if parsed.steps and style != "paragraphs" and (style != "thinking" or thinking_end(solution)):
            return parsed
        solution = split_steps(solution)
    return parse_solution(join_steps(solution, style), style)


def print_reviews(config: Config, pair: tuple[str, str], file: str | None, votes: int, as_json: bool) -> None:
    """Verify one (question, solution) pair, or every row of a file, and print each review with its row's id columns."""
    if (pair[0] is None) != (pair[1] is None):
        raise InputError("give --question with --solution, or --file alone")
    call = InferenceCall(config, ["verifier"])
    if file:
        needs = replace(call.needs, row=True, solution=config.generator.step_style, every_row=True)
        problems = list(read_problems(file, config.data, needs))
    else:
        problems = [replace(*call.read_questions([pair[0]]), solution=pair[1])]
    reviews = _review(call, problems, [problem.solution for problem in problems], votes)
    for problem, review in zip(problems, reviews, strict=True):
        ids = {name: cell for name, cell in problem.read_row().items() if _ID_COLUMN.fullmatch(name)}
        lines = [*(f"{name}: {cell}" for name, cell in ids.items()), problem.question, *_format_review(review)]
        lines += [f"Note that {REFERENCE_ASSISTED}."] if review.reference_assisted else []
        print_result({**ids, "question": problem.question, **asdict(review)}, lines, as_json)


def _format_review(review: Review) -> Iterator[str]:
    """Yield the lines that show a review: each step with its judgement, the first wrong step, and the verdict."""
    if review.score is not None and not (review.step_scores or review.verifications):
        yield f"Score: {review.score:.3f}, the reward model's probability that the solution is right"
        return
    for index, step in enumerate(review.steps):
        mark = "?" if review.judgements is None else {True: "right", False: "WRONG"}[review.judgements[index]]
        score = f" {review.step_scores[index]:.3f}" if review.step_scores else ""
        yield f"{index + 1:3} {mark:5}{score}  {step}"
    if not (review.verifications or review.step_scores):
        yield "It is too long to verify: raise verifier.max_prompt_tokens."
    elif review.judgements is None:
        yield f"The verifier's judgements of the steps cannot be read. It wrote:\n{review.verifications[0]}"
    else:
        yield f"First wrong step: {review.first_wrong_step or 'none'}"
    if review.correct is not None and review.verifications:
        support = f"{review.approval:.0%} of votes pass it"
        if review.score is not None:
            support = f"the probability that it is right is {review.score:.3f}"
        yield f"Verdict: {'correct' if review.correct else 'incorrect'} ({support})"
