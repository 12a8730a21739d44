"""The generator's reward for a solution, and the class weights of whatever learns to judge solutions.

The verifier's own reward is `verifier_reward`, in scorers/verifier.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tango_fast.config.schema import ClassWeighting, Config
from tango_fast.records import Attempt, Episode, Group, Response, StepRewards


def overlong_penalty(config: Config, tokens: int) -> float:
    """Return DAPO's length penalty, which rises from 0 over the last `algorithm.overlong_tokens` before the limit."""
    span = config.algorithm.overlong_tokens
    if not span:
        return 0.0
    excess = max(0, tokens - (config.generator.max_response_tokens - span))
    return config.algorithm.overlong_penalty * excess / span


def step_rewards(attempt: Attempt, verifications: int = 1) -> StepRewards:
    """Return a reward for each step of the solution from each verdict, or None for an unusable verdict.

    A judgement gives +1 or -1, and a probability p gives 2p - 1. If the user's reward function gives step rewards
    too, the two are averaged. Without verdicts, the result has `verifications` entries.
    """
    custom = attempt.grade.step_rewards

    def rewards_from(judgements: Sequence[float] | None) -> tuple[float, ...] | None:
        if not judgements:
            return custom
        judged = tuple(2.0 * probability - 1.0 for probability in judgements)
        return tuple((first + second) / 2 for first, second in zip(judged, custom, strict=True)) if custom else judged

    by_verdict = tuple(rewards_from(verdict.soft_judgements) for verdict in attempt.verdicts)
    return by_verdict or (custom,) * max(1, verifications)


def generator_group(episode: Episode, config: Config, verifications: int = 0, step_weight: float = 1.0) -> Group:
    """Return an episode's solutions as a group to train the generator on, with their outcome and step rewards.

    The outcome reward is the grade, plus the format bonus, minus the length penalty. `verifications` is how many were
    requested for each solution. `step_weight` multiplies the advantages that come from the solutions' step rewards.
    """
    responses = []
    for attempt in episode.attempts:
        solution = attempt.solution
        reward = attempt.grade.reward + config.generator.format_weight * solution.format_score
        reward -= overlong_penalty(config, len(solution.completion.tokens))
        # At α₀ = 0 a run is outcome-only, so a user's own advantage gets no step rewards either.
        of_steps = step_rewards(attempt, verifications) if config.algorithm.alpha else (None,)
        response = Response(solution.completion, reward, step_ends=solution.step_ends, step_rewards=of_steps)
        responses.append(replace(response, failed=not attempt.grade.known, text=solution.text))
    return Group(episode.index, episode.prompt, with_failures_lowest(responses), step_weight, episode.problem)


def with_failures_lowest(responses: Sequence[Response]) -> tuple[Response, ...]:
    """Give each response that could not be scored the lowest reward among the others of its group."""
    lowest = min((response.reward for response in responses if not response.failed), default=0.0)
    return tuple(replace(response, reward=lowest) if response.failed else response for response in responses)


@dataclass(frozen=True)
class ClassAverages:
    """Moving averages of how many verifier samples have a right, and a wrong, solution."""

    right: float = 0.0
    wrong: float = 0.0

    def after(self, right: int, wrong: int, decay: float) -> "ClassAverages":
        """Return the averages after a batch with these counts."""
        if not right + wrong:
            return self
        keep = decay if self.right + self.wrong else 0.0  # The first batch sets the averages.
        return ClassAverages(keep * self.right + (1 - keep) * right, keep * self.wrong + (1 - keep) * wrong)

    def weights(self, right: int, wrong: int, method: ClassWeighting) -> dict[bool, float]:
        """Return the loss weights of right (True) and wrong (False) solutions, with a mean of 1 over this batch."""
        if method == "none" or not right + wrong:
            return {True: 1.0, False: 1.0}
        power = 0.5 if method == "sqrt_inverse" else 1.0
        right_weight = 1 / (self.right**power + 1e-6)
        wrong_weight = 1 / (self.wrong**power + 1e-6)
        mean = (right * right_weight + wrong * wrong_weight) / (right + wrong)
        return {True: right_weight / mean, False: wrong_weight / mean}
