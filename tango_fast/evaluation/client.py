"""A client for inference outside a training step: it samples solutions, verifies them, and chooses among them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean

from tango_fast.algorithm.schedule import derive_seed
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
Rate = Callable[[Sequence[tuple[str, ParsedSolution]]], list[Rating]]


@dataclass(frozen=True)
class SampledText:
    """The decoded text of one sample."""

    text: str = ""
    truncated: bool = False
    too_long: bool = False  # The prompt left no room for a response, so nothing was sampled.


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

    `ask` samples a completion for each request from a role's engine. `rate` scores (question, solution) pairs, and is
    given only if the verifier is a reward model. During training both are collectives, so they are called even when
    this rank has nothing to send.
    """

    config: Config
    prompters: Mapping[Role, Prompter]
    graders: Graders
    ask: Ask
    rate: Rate | None = None

    def solve(self, questions: Sequence[str], draws: Sequence[int | None]) -> list[list[SampledText]]:
        """Sample a solution to each question for each draw. A draw of None is greedy."""
        return self._sample("generator", list(map(self.prompters["generator"].build_solve_prompt, questions)), draws)

    def parse(self, texts: Sequence[Sequence[str]]) -> list[list[ParsedSolution]]:
        """Split each solution into steps. All are submitted first, so that an async function has many in flight."""
        futures = [[self.graders.parse(text) for text in row] for row in texts]
        return [[future.result() for future in row] for row in futures]

    def verify(self, pairs: Sequence[tuple[str, ParsedSolution]], votes: int, greedy: bool = True) -> list[Review]:
        """Judge each (question, solution) pair by `votes` verifications. `greedy` applies only to a single vote."""
        solutions = [solution for _, solution in pairs]
        if self.rate:
            return list(map(_review_from_rating, solutions, self.rate(pairs)))
        prompts = [self.prompters["verifier"].build_verify_prompt(*pair) for pair in pairs]
        samples = self._sample("verifier", prompts, [None] if greedy and votes == 1 else range(votes))
        futures = [
            [self.graders.read_verdict(sample.text, solution) for sample in row]
            for solution, row in zip(solutions, samples, strict=True)
        ]
        return list(map(_review_from_votes, solutions, samples, futures))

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

    def _sample(self, role: Role, prompts: Sequence[Tokens], draws: Sequence[int | None]) -> list[list[SampledText]]:
        """Sample and decode a response to each prompt for each draw."""
        rows = [[build_request(self.config, role, prompt, draw) for draw in draws] for prompt in prompts]
        requests = [request for row in rows for request in row if request]
        completions = dict(zip(requests, self.ask(role, requests), strict=True))
        if role == "verifier" and not self.config.verifier.verdict:
            self._continue_verifications(completions)

        def decode(request: Request | None) -> SampledText:
            if not request:
                return SampledText(too_long=True)
            return SampledText(self.prompters[role].read(completions[request]), completions[request].truncated)

        return [list(map(decode, row)) for row in rows]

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


def _review_from_votes(solution: ParsedSolution, votes: list[SampledText], futures: list[Future[Verdict]]) -> Review:
    """Combine the verifications of a solution, whose verdicts are in `futures`, into one review.

    A step, or the solution, is judged correct if more than half of the readable votes say so.
    """
    verdicts = [future.result() for future in futures]
    step_votes = [verdict.judgements for verdict in verdicts if verdict.judgements]
    final_votes = [verdict.final for verdict in verdicts if verdict.final is not None]
    judgements = tuple(fmean(column) > 0.5 for column in zip(*step_votes, strict=True))
    return Review(
        solution.step_texts,
        judgements or None,
        first_wrong_step=find_first_wrong(judgements),
        correct=fmean(final_votes) > 0.5 if final_votes else None,
        approval=sum(final_votes) / len(votes),
        verifications=tuple(vote.text for vote in votes if not vote.too_long),
        failed=mostly_failed(sum(verdict.failed for verdict in verdicts), len(verdicts)),
    )
