"""`tango-fast verify`: has a trained verifier judge solutions step by step."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from tango_fast.checkpoint.folder import Row
from tango_fast.commands.startup.questions import check_count, check_item, print_result
from tango_fast.commands.startup.service import inference_client
from tango_fast.config.schema import Config
from tango_fast.data.load import RequiredColumns, read_problems
from tango_fast.errors import InputError, log
from tango_fast.evaluation.client import InferenceClient
from tango_fast.records import ParsedSolution, Review
from tango_fast.text.parsing import answer_boxes, join_steps, parse_solution, split_steps, thinking_end


def verify(
    config: Config, pairs: Iterable[tuple[str, str | Sequence[str]]], votes: int, loaded: InferenceClient | None = None
) -> list[Review]:
    """Return the verifier's review of each (question, solution) pair, from `votes` verifications.

    A solution is one text or a list of steps. The verifier is loaded for this call, unless `loaded` has it.
    """
    cases = []
    check_count("votes", votes, 1)
    for number, pair in enumerate(pairs, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"item {number} is not a pair: give a list of (question, solution)")
        question, solution = pair
        steps = list(solution) if isinstance(solution, Iterable) and not isinstance(solution, str) else [solution]
        check_item(number, question, *(steps or [""]))
        cases.append((question.strip(), solution if isinstance(solution, str) else steps))
    with inference_client(config, ["verifier"], loaded) as client:
        parsed = [(question, _parse_solution(client, solution)) for question, solution in cases]
        unboxed = sum(not answer_boxes(solution.text) for _, solution in parsed)
        if unboxed:
            log.warning("%d of the solutions have no \\boxed{} answer; a verifier may misjudge them", unboxed)
        return client.verify(parsed, votes)


def _parse_solution(client: InferenceClient, solution: str | Sequence[str]) -> ParsedSolution:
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
    pairs = [pair]
    ids: list[Row] = [{}]
    if file:
        needs = RequiredColumns("unread", row=True, solution=config.generator.step_style, every_row=True)
        problems = list(read_problems(file, config.data, needs))
        pairs = [(problem.question, problem.solution) for problem in problems]
        rows = (json.loads(problem.row)["row"] for problem in problems)
        ids = [{name: row[name] for name in row if re.fullmatch(r"(.+_)?(u|uu)?id|idx|index", name)} for row in rows]
    for row_ids, (question, _), review in zip(ids, pairs, verify(config, pairs, votes), strict=True):
        lines = [*(f"{name}: {cell}" for name, cell in row_ids.items()), question, *_format_review(review)]
        print_result({**row_ids, "question": question, **asdict(review)}, lines, as_json)


def _format_review(review: Review) -> Iterator[str]:
    """Yield the lines that show a review: each step with its judgement, the first wrong step, and the verdict."""
    if review.score is not None and not review.step_scores:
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
        yield f"Verdict: {'correct' if review.correct else 'incorrect'} ({review.approval:.0%} of votes pass it)"
