"""A client for inference outside a training step: it samples solutions, verifies them, and chooses among them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Check, Config, Role
from tango_fast.evaluation.step_truth import find_first_wrong
from tango_fast.grading.graders import Graders
from tango_fast.records import (
    Candidate,
    Choice,
    Completion,
    ParsedSolution,
    Problem,
    Rating,
    Request,
    Review,
    Tokens,
    Verdict,
    is_judged_correct,
    mostly_failed,
)
from tango_fast.text.parsing import VERIFICATION_END, answer_boxes
from tango_fast.text.prompts import Prompter

Ask = Callable[[Role, Sequence[Request]], list[Completion]]
Rate = Callable[[Sequence[tuple[Problem, ParsedSolution]]], list[Rating]]


@dataclass(frozen=True)
class SampledText:
    """The decoded text of one sample."""

    text: str = ""
    truncated: bool = False
    too_long: bool = False  # The prompt left no room for a response, so nothing was sampled.


class _Vote(NamedTuple):
    text: str
    verdict: Future[Verdict]


def is_reference_assisted(prompters: Mapping[Role, Prompter], hooks: Hooks, problem: Problem) -> bool:
    """Return whether the verifier, or the function that reads its verdicts, sees this problem's reference answer."""
    return prompters["verifier"].shows_answer(problem) or hooks.verdict.takes("answer", "row")


def build_request(config: Config, role: Role, prompt: Tokens, draw: int | None) -> Request | None:
    """Return the request for one sample of a prompt, or None if the prompt leaves no room for a response.

    `draw` numbers the samples of a prompt, and None means greedy decoding. The seed is derived from the prompt and the
    draw, so that a sample depends neither on its rank nor on its position in the batch.
    """
    settings = config.roles[role]
    stop = VERIFICATION_END if role == "verifier" and not config.verifier.verdict else ""
    room = min(settings.max_response_tokens, settings.max_length - len(prompt))
    if room < 1:
        return None
    if draw is None:
        return Request(prompt, 0, room, 0.0, stop=stop)
    seed = derive_seed(config.run.seed, "panel", prompt.tobytes().hex(), draw)
    return Request(prompt, seed, room, config.eval.temperature or settings.temperature, settings.top_p, stop)


@dataclass(frozen=True)
class InferenceClient:
    """The generator, the verifier and the graders, behind one interface for evaluation and inference.

    `ask` samples a completion for each request from a role's engine. `rate` scores (problem, solution) pairs, and is
    given only if the verifier is a reward model. During training both are collectives, so they are called even when
    this rank has nothing to send.
    """

    config: Config
    prompters: Mapping[Role, Prompter]
    graders: Graders
    ask: Ask
    rate: Rate | None = None

    def solve(self, problems: Sequence[Problem], draws: Sequence[int | None]) -> list[list[SampledText]]:
        """Sample a solution to each problem for each draw. A draw of None is greedy."""
        prompter = self.prompters["generator"]
        rows = self._sample("generator", list(map(prompter.build_solve_prompt, problems)), draws)

        def decode(completion: Completion | None) -> SampledText:
            return (
                SampledText(prompter.read(completion), completion.truncated)
                if completion
                else SampledText(too_long=True)
            )

        return [list(map(decode, row)) for row in rows]

    def parse(self, texts: Sequence[Sequence[str]]) -> list[list[ParsedSolution]]:
        """Split each solution into steps. All are submitted first, so that an async function has many in flight."""
        futures = [[self.graders.parse(text) for text in row] for row in texts]
        return [[future.result() for future in row] for row in futures]

    def verify(self, pairs: Sequence[tuple[Problem, ParsedSolution]], votes: int, greedy: bool = True) -> list[Review]:
        """Judge each (problem, solution) pair by `votes` verifications. `greedy` applies only to a single vote."""
        solutions = [solution for _, solution in pairs]
        if self.rate:
            reviews = list(map(_review_from_rating, solutions, self.rate(pairs)))
        else:
            prompts = [self.prompters["verifier"].build_verify_prompt(*pair) for pair in pairs]
            rows = self._sample("verifier", prompts, [None] if greedy and votes == 1 else range(votes))
            ballots = [
                [self._read_vote(*pair, vote) for vote in row if vote] for pair, row in zip(pairs, rows, strict=True)
            ]
            reviews = list(map(_review_from_votes, solutions, ballots))
        assisted = (is_reference_assisted(self.prompters, self.graders.hooks, problem) for problem, _ in pairs)
        return [replace(review, reference_assisted=flag) for review, flag in zip(reviews, assisted, strict=True)]

    def _read_vote(self, problem: Problem, solution: ParsedSolution, vote: Completion) -> _Vote:
        prompter = self.prompters["verifier"]
        text = prompter.read(vote)
        per_token = prompter.describe_tokens(vote, self.graders.hooks.verdict)
        return _Vote(text, self.graders.read_verdict(problem, solution, text, per_token))

    def choose(self, question: str, texts: Sequence[str], reviews: Sequence[Review], check: Check = "math") -> Choice:
        """Choose among the solutions in `texts`, by the verifier's approval or, without reviews, by majority vote.

        A solution with an answer is preferred to one without. A tie in approval goes to the most common answer.
        """
        answers = self._normalise_answers([next(reversed(answer_boxes(text)), "") for text in texts], check)
        counts = Counter(filter(None, answers))
        indices = range(len(texts))
        chosen = majority = max(indices, key=lambda n: counts[answers[n]])
        if reviews:
            chosen = max(indices, key=lambda n: (bool(answers[n]), reviews[n].approval, counts[answers[n]]))
        candidates = (Candidate(texts[n], answers[n] or None, reviews[n] if reviews else None) for n in indices)
        return Choice(question, tuple(candidates), chosen, majority)

    def _normalise_answers(self, answers: Sequence[str], check: Check) -> list[str]:
        """Replace each answer by the first that the grader finds equal to it, so that 0.5 and 1/2 share their votes.

        The reference answer is not used.
        """
        canonical: dict[str, str] = {}
        for answer in dict.fromkeys(filter(None, answers)):
            distinct = dict.fromkeys(canonical.values())
            boxed = f"\\boxed{{{answer}}}"
            grades = {other: self.graders.grade(Problem("", other), boxed, check) for other in distinct}
            canonical[answer] = next((other for other, grade in grades.items() if grade.result().correct), answer)
        return [canonical.get(answer, "") for answer in answers]

    def _sample(
        self, role: Role, prompts: Sequence[Tokens], draws: Sequence[int | None]
    ) -> list[list[Completion | None]]:
        """Sample a response to each prompt for each draw. A prompt that is too long gets None."""
        rows = [[build_request(self.config, role, prompt, draw) for draw in draws] for prompt in prompts]
        requests = [request for row in rows for request in row if request]
        completions = dict(zip(requests, self.ask(role, requests), strict=True))
        if role == "verifier" and not self.config.verifier.verdict:
            self._continue_verifications(completions)
        return [[completions[request] if request else None for request in row] for row in rows]

    def _continue_verifications(self, completions: dict[Request, Completion]) -> None:
        """Extend, in place, the verifications that met their stop text before they had judged their steps.

        All ranks must call `ask` equally often, so there are always two rounds, and the second has no stop text.
        """
        unfinished = list(completions)
        for number in (1, 2):
            continuations = {}
            for request in unfinished:
                continuation = self.prompters["verifier"].continue_verification(request, completions[request], number)
                if continuation:
                    continuations[request] = continuation if number == 1 else replace(continuation, stop="")
            unfinished = list(continuations)
            for request, ending in zip(unfinished, self.ask("verifier", list(continuations.values())), strict=True):
                completions[request] = completions[request].followed_by(ending)


def _review_from_rating(solution: ParsedSolution, rating: Rating) -> Review:
    """Turn a reward model's probability, or a PRM's probability for each step, into a review."""
    scores = rating if isinstance(rating, tuple) else ()
    score = min(rating) if isinstance(rating, tuple) else rating
    judgements = tuple(map(is_judged_correct, scores))
    return Review(
        solution.step_texts,
        judgements or None,
        first_wrong_step=find_first_wrong(judgements),
        correct=None if score is None else is_judged_correct(score),
        approval=score or 0.0,
        verifications=(),
        score=score,
        step_scores=scores,
    )


def _review_from_votes(solution: ParsedSolution, votes: Sequence[_Vote]) -> Review:
    """Combine the verifications of a solution into one review.

    A step, or the solution, is judged correct if the mean of the readable votes is over 0.5. A vote is a probability,
    or else 1 or 0.
    """
    verdicts = [vote.verdict.result() for vote in votes]
    step_votes = [verdict.soft_judgements for verdict in verdicts if verdict.soft_judgements]
    final_votes = [verdict.soft_final for verdict in verdicts if verdict.soft_final is not None]
    step_means = tuple(map(fmean, zip(*step_votes, strict=True)))
    judgements = tuple(map(is_judged_correct, step_means))
    return Review(
        solution.step_texts,
        judgements or None,
        first_wrong_step=find_first_wrong(judgements),
        correct=is_judged_correct(fmean(final_votes)) if final_votes else None,
        approval=sum(final_votes) / max(1, len(votes)),
        verifications=tuple(vote.text for vote in votes),
        score=fmean(final_votes) if any(verdict.probability is not None for verdict in verdicts) else None,
        step_scores=step_means if any(verdict.step_probabilities for verdict in verdicts) else (),
        failed=mostly_failed(sum(verdict.failed for verdict in verdicts), len(verdicts)),
    )
