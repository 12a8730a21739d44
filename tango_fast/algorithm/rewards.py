"""The generator's reward for a solution, and the class weights of whatever learns to judge solutions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tango_fast.config.schema import ClassWeighting, Config
from tango_fast.records import Episode, Group, Response


def overlong_penalty(config: Config, tokens: int) -> float:
    """Return DAPO's length penalty, which rises from 0 over the last `algorithm.overlong_tokens` before the limit."""
    span = config.algorithm.overlong_tokens
    if not span:
        return 0.0
    excess = max(0, tokens - (config.generator.max_response_tokens - span))
    return config.algorithm.overlong_penalty * excess / span


def generator_group(episode: Episode, config: Config, verifications: int = 0, step_weight: float = 1.0) -> Group:
    """Return an episode's solutions as a group to train the generator on, with their outcome and step rewards.

    The outcome reward is the grade, plus the format bonus, minus the length penalty. `verifications` is how many the
    step asks for each solution, and `step_weight` multiplies the group's step advantages.
    """
    responses = []
    for attempt in episode.attempts:
        solution = attempt.solution
        reward = attempt.grade.reward + config.generator.format_weight * solution.format_score
        reward -= overlong_penalty(config, len(solution.completion.tokens))
        # At α₀ = 0 a run is outcome-only, so a user's own advantage gets no step rewards either.
        judgements = attempt.step_rewards(verifications) if config.algorithm.alpha else (None,)
        response = Response(solution.completion, reward, step_ends=solution.step_ends, judgements=judgements)
        responses.append(response if attempt.grade.known else replace(response, failed=True))
    return Group(episode.index, episode.prompt, with_failures_lowest(responses), step_weight)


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
