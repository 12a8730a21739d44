"""`tango-fast verify` and `tango-fast solve`: trained models at work."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from tango_fast.checkpoint.folder import Row
from tango_fast.commands.startup.service import InferenceService
from tango_fast.config.schema import Config, Role
from tango_fast.data.load import RequiredColumns, check_text, read_problems
from tango_fast.errors import InputError, log
from tango_fast.evaluation.client import InferenceClient
from tango_fast.records import Choice, Review
from tango_fast.runtime.redaction import plain_text
from tango_fast.text.parsing import answer_boxes, as_solution, solution_steps, split_steps, thinking_end


@contextmanager
def _models(config: Config, roles: Sequence[Role], loaded: InferenceClient | None) -> Iterator[InferenceClient]:
    if not loaded:
        with InferenceService.of(config, roles).started() as (started, _):
            yield started
        return
    missing = set(roles) - loaded.prompters.keys()
    if missing:
        raise InputError(f"this needs the {min(missing)}, which was not loaded: add it to Loaded's roles")
    yield loaded


def verify(
    config: Config, pairs: Iterable[tuple[str, str | Sequence[str]]], votes: int, loaded: InferenceClient | None = None
) -> list[Review]:
    cases = []
    _check_count("votes", votes, 1)
    for n, pair in enumerate(pairs, 1):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"item {n} is not a pair: give a list of (question, solution)")
        question, solution = pair
        steps = list(solution) if isinstance(solution, Iterable) and not isinstance(solution, str) else [solution]
        _check_texts(n, question, *(steps or [""]))
        cases.append((question.strip(), solution if isinstance(solution, str) else steps))
    with _models(config, ["verifier"], loaded) as client:
        cut = [(question, _in_steps(client, solution)) for question, solution in cases]
        bare = sum(not answer_boxes(solution) for _, solution in cut)
        if bare:
            log.warning("%d of the solutions have no \\boxed{} answer; a verifier may misjudge them", bare)
        return client.verify(cut, votes)


def _in_steps(client: InferenceClient, solution: str | Sequence[str]) -> str:
    style = client.config.generator.step_style
    if not isinstance(solution, str):
        return as_solution(solution, style)
    solution = client.graders.cut_given(solution)
    whole = style == "paragraphs" or (style == "thinking" and not thinking_end(solution))
    return solution if solution_steps(solution, style) and not whole else as_solution(split_steps(solution), style)


def solve(
    config: Config, questions: Iterable[str], samples: int, votes: int, loaded: InferenceClient | None = None
) -> list[Choice]:
    if isinstance(questions, str):
        raise InputError("questions is one string: give a list of them")
    _check_count("samples", samples, 1)
    _check_count("votes", votes, 0)
    asked = [_check_texts(n, question).strip() for n, question in enumerate(questions, 1)]
    roles: list[Role] = ["generator", "verifier"] if votes else ["generator"]
    with _models(config, roles, loaded) as client:
        solutions = [[each.text for each in row] for row in client.solve(asked, range(samples))]
        pairs = [(question, text) for question, row in zip(asked, solutions, strict=True) for text in row]
        reviews = client.verify(pairs, votes) if votes else []
        return [client.choose(q, solutions[n], reviews[n * samples : (n + 1) * samples]) for n, q in enumerate(asked)]


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} = {value!r}: use a whole number from {least} up")


def _check_texts(n: int, *texts: str) -> str:
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"item {n} has a question, solution or step that is empty or not text: fill it in")
    check_text("".join(texts), f"item {n}")
    return texts[0]


def print_reviews(config: Config, one: tuple[str, str], file: str | None, votes: int, as_json: bool) -> None:
    if (one[0] is None) != (one[1] is None):
        raise InputError("give --question with --solution, or --file alone")
    pairs = [one]
    ids: list[Row] = [{}]
    if file:
        needs = RequiredColumns("unread", row=True, solution=config.generator.step_style, every_row=True)
        rows = list(read_problems(file, config.data, needs))
        pairs = [(each.question, each.solution) for each in rows]
        cells = (json.loads(each.row)["row"] for each in rows)
        ids = [{name: row[name] for name in row if re.fullmatch(r"(.+_)?(u|uu)?id|idx|index", name)} for row in cells]
    for own, (question, _), review in zip(ids, pairs, verify(config, pairs, votes), strict=True):
        lines = [*(f"{name}: {cell}" for name, cell in own.items()), question, *_review_lines(review)]
        _print({**own, "question": question, **asdict(review)}, lines, as_json)


def print_choices(config: Config, one: str, file: str | None, samples: int, votes: int, as_json: bool) -> None:
    questions = (
        [each.question for each in read_problems(file, config.data, RequiredColumns("unread"))] if file else [one]
    )
    for choice in solve(config, questions, samples, votes):
        best = choice.candidates[choice.chosen]
        common = choice.candidates[choice.majority].answer
        sharing = sum(each.answer == best.answer for each in choice.candidates)
        approval = f", and {best.review.approval:.0%} of the verifier's votes pass it" if best.review else ""
        if best.review and best.review.score is not None:
            approval = f", and the reward model scores it {best.review.score:.3f}"
        verdict = f"Answer: {best.answer} ({sharing} of {samples} solutions give it{approval}); majority vote: {common}"
        lines = [choice.question, best.solution, verdict if best.answer else "No solution has a \\boxed{} answer."]
        _print({"answer": choice.answer, "solution": choice.solution, **asdict(choice)}, lines, as_json)


def _review_lines(review: Review) -> Iterator[str]:
    if review.score is not None and not review.step_scores:
        yield f"Score: {review.score:.3f}, the reward model's probability that the solution is right"
        return
    for n, step in enumerate(review.steps):
        mark = "?" if review.judgements is None else {True: "right", False: "WRONG"}[review.judgements[n]]
        score = f" {review.step_scores[n]:.3f}" if review.step_scores else ""
        yield f"{n + 1:3} {mark:5}{score}  {step}"
    if not (review.verifications or review.step_scores):
        yield "It is too long to verify: raise verifier.max_prompt_tokens."
    elif review.judgements is None:
        yield f"The verifier's judgements of the steps cannot be read. It wrote:\n{review.verifications[0]}"
    else:
        yield f"First wrong step: {review.first_wrong_step or 'none'}"
    if review.correct is not None and review.verifications:
        yield f"Verdict: {'correct' if review.correct else 'incorrect'} ({review.approval:.0%} of votes pass it)"


def _print(record: Row, lines: Sequence[str], as_json: bool) -> None:
    """A terminal would obey the control characters in a model's text."""
    print(
        json.dumps(json.loads(json.dumps(record, default=str), parse_constant=lambda _: None))  # an id may be NaN
        if as_json
        else plain_text("\n".join(lines)) + "\n"
    )
