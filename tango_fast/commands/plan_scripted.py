"""Whole steps on models that say nothing sensible: weights are random, and lengths and verdicts are drawn."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tango_fast.algorithm.schedule import is_verified, plan_step, request_seed
from tango_fast.commands.startup.job import Job, Models
from tango_fast.config.schema import Config, Role
from tango_fast.data.store import Problems
from tango_fast.engines.spec import EngineKind
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.planning.choose import PlanEstimate
from tango_fast.planning.lengths import Lengths, expected_lengths
from tango_fast.records import Completion, ParsedSolution, Problem, Request, Solution, Tokens, Verdict, Verification
from tango_fast.rollout.episodes import Sampler
from tango_fast.text.prompts import Prompter

PROBLEMS = [Problem(str(number), "0") for number in range(10_000)]
WARM_UP_SHARE = 1 / 8  # of a response's length, in a step that only compiles kernels and allocates state


class RandomSource(ModelSource):
    """A model with no weight files, and no stop tokens."""

    @staticmethod
    def of(shape: ModelInfo, folder: Path) -> "RandomSource":
        shape.config.architectures = shape.config.architectures or [shape.architecture]
        shape.config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return RandomSource(folder, shape.config, (), {}, shape.parameters)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        first, *rest = self.shapes[name]
        size = (len(range(first)[rows]), *rest)
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        if "norm" in name:
            return torch.ones(size)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name} {rows.start or 0}".encode()))
        return 0.02 * torch.randn(size, device=device, generator=generator)


@dataclass(frozen=True)
class TimedSampler(Sampler):
    """Random weights never stop by themselves, so each request is given its length."""

    length: Callable[[int, int], int]  # from the request's step and seed

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        # Single tokens of the tiny tokenizer hold the real text, which would cut lengths short. In capitals it costs
        # the same to look for, and would have to be drawn byte by byte.
        return Request(
            prompt, seed, self.length(step, seed), self.settings.temperature, stop=stop.upper(), priority=step
        )


class Script:
    """The response lengths of a timed run, whose `config` has every rank's problems.

    One process may play a rank of `played_ranks`. A step waits for the longest response of any rank, so the played
    rank's own longest is given that length.
    """

    def __init__(self, config: Config, played_ranks: int = 1, warm_up: range = range(0)) -> None:
        self.problems = math.ceil(config.algorithm.problems / played_ranks)  # the first ones, which are sampled
        self._config = config
        self._warm_up = warm_up
        self._lengths = {role: expected_lengths(config, role) for role in config.sampled_roles}
        self._tails: dict[tuple[Role, int], dict[int, int]] = {}

    def apply(self, samplers: dict[Role, Sampler]) -> None:
        for role, sampler in samplers.items():
            samplers[role] = TimedSampler(
                sampler.settings, sampler.prompter, sampler.engine, partial(self.length, role)
            )

    def length(self, role: Role, step: int, seed: int) -> int:
        drawn = self._lengths[role].sample(seed)
        if step in self._warm_up:
            return math.ceil(WARM_UP_SHARE * drawn)
        if self.problems == self._config.algorithm.problems:
            return drawn
        if (role, step) not in self._tails:
            self._tails[role, step] = self._tail(role, step)
        return self._tails[role, step].get(seed, drawn)

    def _tail(self, role: Role, step: int) -> dict[int, int]:
        """The seed of the played rank's longest response, with the length of the whole step's longest."""
        drawn = self._lengths[role].sample
        own = self._seeds(role, step, self.problems)
        everyones = self._seeds(role, step, self._config.algorithm.problems)
        return {max(own, key=drawn): max(map(drawn, everyones))}

    def _seeds(self, role: Role, step: int, count: int) -> list[int]:
        """Of the requests that a Rollout makes for the step's first `count` problems."""
        plan = plan_step(self._config, step)
        positions: Iterable[tuple[int, ...]] = product(range(count), range(plan.solutions))
        if role == "verifier":
            verified = [index for index in range(count) if is_verified(self._config, plan, index)]
            positions = product(verified, range(plan.solutions), range(plan.verifications))
        return [request_seed(self._config, step, *position) for position in positions]


class ScriptedPrompter(Prompter):
    """Prompts of the given lengths. Every solution has one step, and its length decides all rewards."""

    def __init__(self, lengths: Lengths, problem_tokens: int) -> None:
        self._template = np.zeros(lengths.template, np.int32)
        self._problem_tokens = problem_tokens

    def build_solve_prompt(self, question: str) -> Tokens:
        return self.build_verify_prompt(question, ParsedSolution(""))

    def build_verify_prompt(self, question: str, solution: ParsedSolution) -> Tokens:
        parts = (question, self._problem_tokens), (question + solution.text, len(solution.text))
        ids = [np.random.default_rng(zlib.crc32(text.encode())).integers(1, 256, n, np.int32) for text, n in parts]
        return np.concatenate([self._template, *ids])

    def build_score_prompt(self, question: str, solution: ParsedSolution) -> Tokens:
        return self.build_verify_prompt(question, solution)

    def read(self, completion: Completion) -> str:
        return "x" * len(completion.tokens)

    def read_solution(self, completion: Completion, parsed: ParsedSolution) -> Solution:
        length = len(completion.tokens)
        return Solution(completion, parsed, (length - 1,), length % 2)

    def continue_verification(self, request: Request, so_far: Completion, number: int) -> None:
        return None

    def read_verification(self, completion: Completion, solution: Solution) -> Verification:
        judgement = len(completion.tokens) % 2 == 0
        return Verification(completion, "", Verdict((judgement,), judgement, 1.0))


def scripted_job(
    config: Config, sources: Mapping[Role, ModelSource], engine: EngineKind, forecast: PlanEstimate
) -> Job:
    """The rates leave the weights as they are, and the format score gives every group advantages."""
    still: dict[str, object] = {f"{role}.lr": 1e-30 for role in config.roles}
    still |= {"generator.format_weight": 1.0, "grading.reward": "", "algorithm.keep_accuracy": (0.0, 1.0)}
    problem_tokens = expected_lengths(config, "generator").unshared
    prompters = {role: ScriptedPrompter(expected_lengths(config, role), problem_tokens) for role in sources}
    config = config.with_overrides(still)
    return Job(config, Problems.store(PROBLEMS), Models(sources, prompters, engine, forecast), config.hooks)
