"""Puts questions to a generator and a verifier, outside any training step: solve, verify, choose."""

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
class Written:
    text: str = ""
    truncated: bool = False
    too_long: bool = False  # the prompt left no room, so nothing was sampled


def sampling_request(config: Config, role: Role, prompt: Tokens, draw: int | None) -> Request | None:
    """Draw None is greedy. The seed follows from the prompt, so no sample depends on its rank or its place."""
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
    config: Config
    prompters: Mapping[Role, Prompter]
    graders: Graders
    ask: Ask  # during training a collective, so it is called even with no requests
    rate: Rate | None = None  # likewise, where the verifier is a reward model

    def solve(self, questions: Sequence[str], draws: Sequence[int | None]) -> list[list[Written]]:
        """Sample a solution to each question for each draw. A draw of None is greedy."""
        return self._sample("generator", [self.prompters["generator"].build_solve_prompt(q) for q in questions], draws)

    def parse(self, texts: Sequence[Sequence[str]]) -> list[list[ParsedSolution]]:
        """Split each solution into steps. All are submitted first, so that an async function has many in flight."""
        futures = [[self.graders.parse(text) for text in row] for row in texts]
        return [[future.result() for future in row] for row in futures]

    def verify(self, pairs: Sequence[tuple[str, ParsedSolution]], votes: int, greedy: bool = True) -> list[Review]:
        """Judge each (question, solution) by `votes` verifications. More than one are always sampled, not greedy."""
        solutions = [solution for _, solution in pairs]
        if self.rate:
            return list(map(_review_from_rating, solutions, self.rate(pairs)))
        prompts = [self.prompters["verifier"].build_verify_prompt(*pair) for pair in pairs]
        samples = self._sample("verifier", prompts, [None] if greedy and votes == 1 else range(votes))
        readings = [
            [self.graders.read_verdict(sample.text, solution) for sample in row]
            for solution, row in zip(solutions, samples, strict=True)
        ]
        return list(map(_review, solutions, samples, readings))

    def choose(
        self, question: str, solutions: Sequence[str], reviews: Sequence[Review], check: Check = "math"
    ) -> Choice:
        """By the verifier's votes, where there are reviews; ties go to the answer that most solutions share."""
        answers = self._pooled([next(reversed(answer_boxes(text)), "") for text in solutions], check)
        counts = Counter(filter(None, answers))
        places = range(len(solutions))
        majority = max(places, key=lambda n: counts[answers[n]])
        best = (
            max(places, key=lambda n: (bool(answers[n]), reviews[n].approval, counts[answers[n]])) if reviews else None
        )
        candidates = (Candidate(solutions[n], answers[n] or None, reviews[n] if reviews else None) for n in places)
        return Choice(question, tuple(candidates), majority if best is None else best, majority)

    def _pooled(self, answers: Sequence[str], check: Check) -> list[str]:
        """Each answer as the first that equals it was spelt, so that 0.5 votes with 1/2. No gold is used."""
        spelling: dict[str, str] = {}
        for answer in dict.fromkeys(filter(None, answers)):
            known = dict.fromkeys(spelling.values())
            grades = {
                other: self.graders.grade(Problem("", other), f"\\boxed{{{answer}}}", check=check) for other in known
            }
            spelling[answer] = next((other for other, grade in grades.items() if grade.result().correct), answer)
        return [spelling.get(answer, "") for answer in answers]

    def _sample(self, role: Role, prompts: Sequence[Tokens], draws: Sequence[int | None]) -> list[list[Written]]:
        requests = [[sampling_request(self.config, role, prompt, draw) for draw in draws] for prompt in prompts]
        asked = [each for row in requests for each in row if each]
        sampled = dict(zip(asked, self.ask(role, asked), strict=True))
        if role == "verifier" and not self.config.verifier.verdict:
            # In a training run `ask` is a collective, so there are always two rounds, and the last has no stop text.
            for number, is_last in ((1, False), (2, True)):
                rests = {
                    first: self.prompters[role].continue_verification(first, sampled[first], number) for first in asked
                }
                unfinished = {
                    first: replace(rest, stop="") if is_last else rest for first, rest in rests.items() if rest
                }
                asked = list(unfinished)
                for first, rest in zip(asked, self.ask(role, list(unfinished.values())), strict=True):
                    sampled[first] = sampled[first].followed_by(rest)

        def read(completion: Completion) -> Written:
            return Written(self.prompters[role].read(completion), completion.truncated)

        return [[read(sampled[each]) if each else Written(too_long=True) for each in row] for row in requests]


def _review_from_rating(solution: ParsedSolution, rating: Rating) -> Review:
    """Turn a reward model's probability, or a PRM's for each step, into a review."""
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


def _review(solution: ParsedSolution, written: Sequence[Written], readings: Sequence[Future[Verdict]]) -> Review:
    """A step, or the whole, is right if more than half of the readable votes say so."""
    verdicts = [reading.result() for reading in readings]
    rows = [verdict.judgements for verdict in verdicts if verdict.judgements]
    finals = [verdict.final for verdict in verdicts if verdict.final is not None]
    judgements = tuple(fmean(column) > 0.5 for column in zip(*rows, strict=True))
    return Review(
        solution.step_texts,
        judgements or None,
        first_wrong_step=find_first_wrong(judgements),
        correct=fmean(finals) > 0.5 if finals else None,
        approval=sum(finals) / len(written),
        verifications=tuple(each.text for each in written if not each.too_long),
        failed=mostly_failed(sum(verdict.failed for verdict in verdicts), len(verdicts)),
    )
