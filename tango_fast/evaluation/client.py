"""Puts questions to a generator and a verifier, outside any training step: solve, verify, choose."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from statistics import fmean

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config.schema import Check, Config, Role
from tango_fast.evaluation.step_truth import first_wrong
from tango_fast.grading.graders import Graders
from tango_fast.records import (
    Candidate,
    Choice,
    Completion,
    Problem,
    Rating,
    Request,
    Review,
    Tokens,
    Verdict,
    mostly_failed,
)
from tango_fast.scorers.reward_model import passes
from tango_fast.text.parsing import VERIFICATION_END, answer_boxes, step_texts
from tango_fast.text.prompts import Prompter

Ask = Callable[[Role, Sequence[Request]], list[Completion]]
Rate = Callable[[Sequence[tuple[str, str]]], list[Rating]]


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
        rows = self._sample("generator", [self.prompters["generator"].ask_to_solve(q) for q in questions], draws)
        # All are asked before any is awaited, so that an async function has many in flight.
        cuts = {each: self.graders.cut(each.text) for row in rows for each in row}
        return [[replace(each, text=cuts[each].result()) for each in row] for row in rows]

    def verify(self, pairs: Sequence[tuple[str, str]], votes: int, greedy: bool = True) -> list[Review]:
        """Of (question, solution). Several votes are always sampled."""
        if self.rate:
            return [self._rated(text, rating) for (_, text), rating in zip(pairs, self.rate(pairs), strict=True)]
        prompts = [self.prompters["verifier"].ask_to_verify(*pair) for pair in pairs]
        samples = self._sample("verifier", prompts, [None] if greedy and votes == 1 else range(votes))
        steps = [self._steps(solution) for _, solution in pairs]
        readings = [
            [self.graders.read(each.text, own) for each in row] for own, row in zip(steps, samples, strict=True)
        ]
        return list(map(_review, steps, samples, readings))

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
                other: self.graders.submit(Problem("", other), f"\\boxed{{{answer}}}", check=check) for other in known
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
                stops = {first: self.prompters[role].stop_to_continue_to(first, sampled[first]) for first in asked}
                asked = [first for first in asked if stops[first]]
                rests = [first.continuing(sampled[first], number, "" if is_last else stops[first]) for first in asked]
                for first, rest in zip(asked, self.ask(role, rests), strict=True):
                    sampled[first] = sampled[first].followed_by(rest)

        def read(completion: Completion) -> Written:
            return Written(self.prompters[role].read(completion), completion.truncated)

        return [[read(sampled[each]) if each else Written(too_long=True) for each in row] for row in requests]

    def _steps(self, solution: str) -> tuple[str, ...]:
        return tuple(step_texts(solution, self.config.generator.step_style))

    def _rated(self, solution: str, rating: Rating) -> Review:
        scores = rating if isinstance(rating, tuple) else ()
        score = min(rating) if isinstance(rating, tuple) else rating
        judgements = tuple(map(passes, scores))
        return Review(
            self._steps(solution),
            judgements or None,
            first_wrong_step=first_wrong(judgements),
            correct=None if score is None else passes(score),
            approval=score or 0.0,
            verifications=(),
            score=score,
            step_scores=scores,
        )


def _review(steps: tuple[str, ...], written: Sequence[Written], readings: Sequence[Future[Verdict]]) -> Review:
    """A step, or the whole, is right if more than half of the readable votes say so."""
    verdicts = [reading.result() for reading in readings]
    rows = [verdict.judgements for verdict in verdicts if verdict.judgements]
    finals = [verdict.final for verdict in verdicts if verdict.final is not None]
    judgements = tuple(fmean(column) > 0.5 for column in zip(*rows, strict=True))
    return Review(
        steps,
        judgements or None,
        first_wrong_step=first_wrong(judgements),
        correct=fmean(finals) > 0.5 if finals else None,
        approval=sum(finals) / len(written),
        verifications=tuple(each.text for each in written if not each.too_long),
        failed=mostly_failed(sum(verdict.failed for verdict in verdicts), len(verdicts)),
    )
