"""From what a step sampled to the groups that one role trains on. A new reward goes here."""

from dataclasses import dataclass

from tango_fast.config import ClassWeighting, Config
from tango_fast.records import Episode, Group, Response, Verdict


def overlong_penalty(config: Config, tokens: int) -> float:
    """DAPO's: it rises from 0 over a solution's last `algorithm.overlong_tokens` before the limit."""
    if not (span := config.algorithm.overlong_tokens):
        return 0.0
    return config.algorithm.overlong_penalty * max(0, tokens - (config.generator.max_response_tokens - span)) / span


def generator_group(episode: Episode, config: Config, verifications: int = 0, step_weight: float = 1.0) -> Group:
    responses = []
    for attempt in episode.attempts:
        solution = attempt.solution
        judgements = tuple(verification.verdict.judgements for verification in attempt.verifications)
        responses.append(
            Response(
                solution.completion,
                reward=attempt.grade.reward
                + config.generator.format_weight * solution.format_score
                - overlong_penalty(config, len(solution.completion.tokens)),
                step_ends=solution.step_ends,
                judgements=judgements or (None,) * max(1, verifications),
            )
        )
    return Group(episode.index, episode.prompt, tuple(responses), step_weight)


def verifier_reward(verdict: Verdict, label: bool, format_weight: float) -> float:
    return 0.0 if verdict.final is None else (verdict.final == label) + format_weight * verdict.format_score


def verifier_group(episode: Episode, label: bool, format_weight: float, class_weight: float) -> Group:
    (attempt,) = episode.attempts
    assert attempt.verifier_prompt is not None
    responses = tuple(
        Response(sample.completion, verifier_reward(sample.verdict, label, format_weight), class_weight)
        for sample in attempt.verifications
    )
    return Group(episode.index, attempt.verifier_prompt, responses)


@dataclass(frozen=True)
class ClassAverages:
    """Moving averages of how many verifier samples have a right, and a wrong, solution."""

    right: float = 0.0
    wrong: float = 0.0

    def after(self, right: int, wrong: int, decay: float) -> "ClassAverages":
        if not right + wrong:
            return self
        keep = decay if self.right + self.wrong else 0.0  # the first batch sets them
        return ClassAverages(keep * self.right + (1 - keep) * right, keep * self.wrong + (1 - keep) * wrong)

    def weights(self, right: int, wrong: int, method: ClassWeighting) -> dict[bool, float]:
        """Each class's weight, such that the mean over this batch's samples is 1."""
        if method == "none" or not right + wrong:
            return {True: 1.0, False: 1.0}
        power = 0.5 if method == "sqrt_inverse" else 1.0
        for_right, for_wrong = 1 / (self.right**power + 1e-6), 1 / (self.wrong**power + 1e-6)
        mean = (right * for_right + wrong * for_wrong) / (right + wrong)
        return {True: for_right / mean, False: for_wrong / mean}
