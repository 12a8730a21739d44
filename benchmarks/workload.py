"""The recipe's shapes and lengths, at full size on a GPU and in proportion on a CPU."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch

from tango_fast.config.schema import Config, Role
from tango_fast.model.find import QWEN_1_5B, dimensions, find_model
from tango_fast.model.source import ModelSource
from tango_fast.model.synthetic import write_random_model
from tango_fast.planning.lengths import expected_lengths
from tango_fast.records import Completion, Group, ParsedSolution, Request, Response, Tokens
from tango_fast.rollout.episodes import Sampler
from tango_fast.runtime.devices import Compute
from tango_fast.text.parsing import parse_solution

GROUP_SIZE = 5
TEMPLATE_TOKENS = {role: expected_lengths(Config(), role).template for role in Config().roles}  # of the shipped ones
# Log-normal (μ, σ), fitted to the token counts of ProcessBench's 1,790 solutions by 7B and 8B models.
PROBLEM = (4.20, 0.66)
SOLUTION = (6.40, 0.57)
VERIFICATION = 6.23, 0.57  # an assumption: a solution's spread around a mean of 600
STEPS_PER_SOLUTION = 8


@dataclass(frozen=True)
class Workload:
    name: str
    shape: dict[str, Any]
    scale: float  # of every length
    problems: int
    budgets: tuple[int, ...]  # the micro-batch sizes that each side may choose from

    def model(self, folder: Path, compute: Compute) -> ModelSource:
        with torch.device(compute.device):
            write_random_model(folder, "qwen2", 0, initializer_range=0.02, **self.shape)
        return find_model(str(folder))

    def config(self, ranks: int = 1) -> Config:
        """The recipe, with this workload's batch on each rank and its lengths."""
        values: dict[str, Any] = {"algorithm.problems": self.problems * ranks}
        for role, settings in Config().roles.items():
            limits = {key: getattr(settings, key) for key in ("max_prompt_tokens", "max_response_tokens")}
            values |= {f"{role}.{key}": round(limit * self.scale) for key, limit in limits.items()}
        return Config().with_overrides(values)

    def lengths(self, fit: tuple[float, float], count: int, rng: np.random.Generator) -> list[int]:
        """Evenly spaced quantiles, shuffled, so that even a small batch has the right mean and tail."""
        logs = [NormalDist(*fit).inv_cdf((i + 0.5) / count) for i in rng.permutation(count)]
        return [max(2, round(min(2048, np.exp(log)) * self.scale)) for log in logs]

    def batch(self, role: Role, seed: int, problems: int | None = None) -> list[Group]:
        rng = np.random.default_rng(seed)
        count = problems or self.problems

        def tokens(length: int) -> np.ndarray:
            return rng.integers(0, self.shape["vocab_size"], length, np.int32)

        template = tokens(round(TEMPLATE_TOKENS[role] * self.scale))
        own = np.array(self.lengths(PROBLEM, count, rng))
        if role == "verifier":
            own += self.lengths(SOLUTION, count, rng)
        lengths = self.lengths(SOLUTION if role == "generator" else VERIFICATION, count * GROUP_SIZE, rng)
        responses = []
        for length in lengths:
            steps = min(length, STEPS_PER_SOLUTION) if role == "generator" else 0
            ends = tuple(sorted(rng.choice(length, steps, replace=False).tolist()))
            judgements = (tuple((rng.random(steps) < 0.7).tolist()) or None,)
            completion = Completion(tokens(length), np.zeros(length, np.float32))
            responses.append(Response(completion, float(rng.random() < 0.5), 1.0, ends, judgements))
        return [Group(i, np.append(template, tokens(own[i])), tuple(responses[i::count])) for i in range(count)]


GPU = Workload("Qwen2.5-1.5B", QWEN_1_5B, 1.0, 8, (4096, 8192, 16384))
# As in Qwen2.5-1.5B, the MLP is 5.8 times the hidden size and the tied head is about 15% of the weights.
CPU = Workload("2.6M-parameter Qwen2", dimensions(3, 192, 1120, 3, 1, 2048), 1 / 8, 8, (512, 1024, 2048, 4096))
QUICK = Workload("toy Qwen2", dimensions(2, 64, 96, 2, 1, 384), 1 / 64, 2, (128, 256))


def workload_for(compute: Compute, quick: bool) -> Workload:
    return QUICK if quick else GPU if compute.device.type == "cuda" else CPU


@dataclass(frozen=True)
class ScriptedSampler(Sampler):
    """Each request is given its length. It has no stop text to pay for, as a rival has none."""

    length: Callable[[int], int]  # from the request's seed

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        return Request(prompt, seed, self.length(seed), self.settings.temperature, priority=step)


def parse_at_once(text: str) -> Future[ParsedSolution]:
    """Split a solution as `Graders.parse` does, for a benchmark that has no grader processes."""
    future = Future[ParsedSolution]()
    future.set_result(parse_solution(text, "tags"))
    return future
