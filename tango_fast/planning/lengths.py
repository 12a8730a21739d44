"""The lengths that a run's prompts and responses are expected to have, before anything has been sampled."""

import math
import random
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

from tango_fast.config.schema import Config, Role
from tango_fast.text.template import load_template

_CHARACTERS_PER_TOKEN = 3.12  # This is the ratio in the shipped templates.
# These are the mean lengths in the paper's recipe. That of a verification is an assumption.
_PROBLEM_TOKENS = 90
_RESPONSE_TOKENS = {"generator": 700, "verifier": 600}
# The standard deviation of a response's log length was fitted to ProcessBench's solutions by 7B and 8B models.
_SIGMA = 0.57


class Lengths(NamedTuple):
    """The expected lengths of one role's sequences, in tokens.

    Attributes:
        template: The length of the prompt template, which all prompts share.
        unshared: The mean length of the rest of a prompt: the problem, and for the verifier also the solution.
        response: The mean length of a response. Response lengths follow a log-normal distribution.
        limit: The length at which a response is truncated.
    """

    template: int
    unshared: int
    response: int
    limit: int

    @property
    def prompt(self) -> int:
        return self.template + self.unshared

    @property
    def mean_context(self) -> float:
        """Return how many tokens precede the average sampled token, its prompt included.

        That is more than the prompt and half of the mean response, because long responses hold more of the tokens.
        """
        return self.prompt + min(self.limit, self.response * math.exp(_SIGMA**2)) / 2

    def quantile(self, share: float) -> int:
        """Return the length that this share of the responses stays under."""
        return _quantile(self.response, self.limit, share)

    def sample(self, seed: int) -> int:
        """Draw the length of one response."""
        return self.quantile(random.Random(seed).uniform(1e-9, 1 - 1e-9))


@lru_cache(maxsize=4096)  # The search for a plan asks for the same few shares many times.
def _quantile(mean: int, limit: int, share: float) -> int:
    log_length = NormalDist(math.log(mean) - _SIGMA**2 / 2, _SIGMA).inv_cdf(share)
    return max(1, min(limit, round(math.exp(log_length))))


def expected_lengths(config: Config, role: Role) -> Lengths:
    """Estimate the lengths of a role's prompts and responses.

    Unless the config sets `mean_response_tokens`, responses are assumed to fill the same share of their limit as in
    the paper's recipe. A reward model reads the solutions, so it has the generator's lengths.
    """
    role = role if role in config.sampled_roles else "generator"
    settings = config.roles[role]
    recipe = Config().roles[role]
    share = _RESPONSE_TOKENS[role] / recipe.max_response_tokens
    response = settings.mean_response_tokens or math.ceil(share * settings.max_response_tokens)
    template = min(round(len(load_template(config, role)) / _CHARACTERS_PER_TOKEN), settings.max_prompt_tokens // 2)
    problem = math.ceil(min(1, settings.max_prompt_tokens / recipe.max_prompt_tokens) * _PROBLEM_TOKENS)
    solution = expected_lengths(config, "generator").response if role == "verifier" else 0
    unshared = min(problem + solution, settings.max_prompt_tokens - template)
    return Lengths(template, unshared, response, settings.max_response_tokens)
