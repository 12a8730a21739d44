"""Random models and batches with the recipe's dimensions and lengths: at full size on a GPU, scaled down on a CPU."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any, TypeVar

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
from tango_fast.trainer.policy import Policy

T = TypeVar("T")

GROUP_SIZE = 5
STEPS_PER_SOLUTION = 8
# These are the lengths of the default prompt templates.
TEMPLATE_TOKENS = {role: expected_lengths(Config(), role).template for role in Config().roles}
# Lengths are log-normal with these (μ, σ), fitted to ProcessBench's 1,790 solutions by 7B and 8B models.
PROBLEM_FIT = (4.20, 0.66)
SOLUTION_FIT = (6.40, 0.57)
VERIFICATION_FIT = (6.23, 0.57)  # This one is an assumption: a solution's spread, around a mean of 600 tokens.


@dataclass(frozen=True)
class Workload:
    """The size of a benchmark's model and batches."""

    name: str
    dimensions: dict[str, Any]  # These are fields of the model's transformers config.
    scale: float  # Every length is multiplied by this.
    problems: int
    budgets: tuple[int, ...]  # Each entrant may choose from these micro-batch sizes, in tokens.

    def describe(self) -> str:
        return f"{self.name}, {self.problems} problems a batch, lengths x {self.scale:.3g}"

    def write_model(self, folder: Path, compute: Compute) -> ModelSource:
        """Write a Qwen2 model with random weights to the folder, and return it."""
        with torch.device(compute.device):
            write_random_model(folder, "qwen2", 0, initializer_range=0.02, **self.dimensions)
        return find_model(str(folder))

    def make_config(self, ranks: int) -> Config:
        """Return the recipe's config, with this workload's problems on each rank and its length limits scaled."""
        values: dict[str, Any] = {"algorithm.problems": self.problems * ranks}
        for role, settings in Config().roles.items():
            limits = {key: getattr(settings, key) for key in ("max_prompt_tokens", "max_response_tokens")}
            values |= {f"{role}.{key}": round(limit * self.scale) for key, limit in limits.items()}
        return Config().with_overrides(values)

    def draw_lengths(self, fit: tuple[float, float], count: int, rng: np.random.Generator) -> list[int]:
        """Return evenly spaced quantiles in random order, so that even a small batch has the right mean and tail."""
        logs = [NormalDist(*fit).inv_cdf((i + 0.5) / count) for i in rng.permutation(count)]
        return [max(2, round(min(2048, np.exp(log)) * self.scale)) for log in logs]

    def make_batch(self, role: Role, seed: int, problems: int | None = None) -> list[Group]:
        """Return groups for the role to train on, with random tokens, rewards and step judgements."""
        rng = np.random.default_rng(seed)
        count = problems or self.problems

        def draw_tokens(length: int) -> np.ndarray:
            return rng.integers(0, self.dimensions["vocab_size"], length, np.int32)

        template = draw_tokens(round(TEMPLATE_TOKENS[role] * self.scale))
        unshared = np.array(self.draw_lengths(PROBLEM_FIT, count, rng))
        if role == "verifier":
            unshared += self.draw_lengths(SOLUTION_FIT, count, rng)
        lengths = self.draw_lengths(SOLUTION_FIT if role == "generator" else VERIFICATION_FIT, count * GROUP_SIZE, rng)
        responses = []
        for length in lengths:
            steps = min(length, STEPS_PER_SOLUTION) if role == "generator" else 0
            ends = tuple(sorted(rng.choice(length, steps, replace=False).tolist()))
            step_rewards = (tuple(np.where(rng.random(steps) < 0.7, 1.0, -1.0).tolist()) or None,)
            completion = Completion(draw_tokens(length), np.zeros(length, np.float32))
            responses.append(Response(completion, float(rng.random() < 0.5), 1.0, ends, step_rewards))
        prompts = [np.append(template, draw_tokens(length)) for length in unshared]
        return [Group(index, prompt, tuple(responses[index::count])) for index, prompt in enumerate(prompts)]

    def make_cycle(self) -> list[list[Group]]:
        """Return the batches of one cycle of the recipe: three for the generator, and then one for the verifier."""
        return [*(self.make_batch("generator", seed) for seed in range(3)), self.make_batch("verifier", 3)]


GPU = Workload("Qwen2.5-1.5B", QWEN_1_5B, 1.0, 8, (4096, 8192, 16384))
# As in Qwen2.5-1.5B, the MLP is 5.8 times the hidden size and the tied head is about 15% of the weights.
CPU = Workload("2.6M-parameter Qwen2", dimensions(3, 192, 1120, 3, 1, 2048), 1 / 8, 8, (512, 1024, 2048, 4096))
QUICK = Workload("toy Qwen2", dimensions(2, 64, 96, 2, 1, 384), 1 / 64, 2, (128, 256))


def choose_workload(compute: Compute, quick: bool) -> Workload:
    if quick:
        return QUICK
    return GPU if compute.device.type == "cuda" else CPU


def set_budget(policy: Policy, tokens: int) -> None:
    """Set the policy's micro-batch size."""
    policy.plan = replace(policy.plan, micro_batch_tokens=tokens)


@dataclass(frozen=True)
class ScriptedSampler(Sampler):
    """A sampler that fixes each response's length. It spends no time on a stop text, since the rivals have none."""

    length: Callable[[int], int]  # This maps a request's seed to its length.

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        return Request(prompt, seed, self.length(seed), self.settings.temperature, priority=step)


def make_done_future(value: T) -> Future[T]:
    future = Future[T]()
    future.set_result(value)
    return future


def parse_at_once(text: str) -> Future[ParsedSolution]:
    """Split a solution as `Graders.parse` does, for a benchmark that has no grader processes."""
    return make_done_future(parse_solution(text, "tags"))
