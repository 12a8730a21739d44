"""Scripted jobs, which do the work of real training steps without needing a real model or data.

The weights are random, so their text means nothing. Response lengths are drawn from the expected distribution, and the
verdicts follow from the lengths. `plan --measure` and the benchmarks time these jobs.
"""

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
from tango_fast.config.hooks import Hooks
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
# A warm-up step only has to compile kernels and allocate state, so its responses have this share of their length.
WARM_UP_SHARE = 1 / 8


class RandomSource(ModelSource):
    """A model whose weights are generated as they are read. It has no weight files and no stop tokens."""

    @staticmethod
    def of(info: ModelInfo, folder: Path) -> "RandomSource":
        """Write the model's config and a tiny tokenizer to the folder, and return a source for them."""
        info.config.architectures = info.config.architectures or [info.architecture]
        info.config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        return RandomSource(folder, info.config, (), {}, info.parameters)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Return these rows of a weight: ones for a norm, and otherwise noise seeded by the name and first row."""
        first, *rest = self.shapes[name]
        size = (len(range(first)[rows]), *rest)
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        if "norm" in name:
            return torch.ones(size)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{name} {rows.start or 0}".encode()))
        return 0.02 * torch.randn(size, device=device, generator=generator)


@dataclass(frozen=True)
class TimedSampler(Sampler):
    """A sampler that fixes each response's length, since random weights never stop by themselves."""

    length: Callable[[int, int], int]  # This maps a request's step and seed to its length.

    def request(self, prompt: Tokens, seed: int, step: int, stop: str) -> Request:
        # The tiny tokenizer has single tokens that hold the real stop text, so random sampling would end responses
        # early. In capitals the text costs the same to search for, but would have to be sampled byte by byte.
        length = self.length(step, seed)
        return Request(prompt, seed, length, self.settings.temperature, stop=stop.upper(), priority=step)


class LengthScript:
    """The response lengths of a timed run. `config` describes the full batch, with the problems of every rank.

    One process may stand in for one of `played_ranks` ranks, and then samples only that rank's share of the problems.
    A real step waits for the longest response on any rank, so this process's longest response is given that length.
    """

    def __init__(self, config: Config, played_ranks: int = 1, warm_up: range = range(0)) -> None:
        self.problems = math.ceil(config.algorithm.problems / played_ranks)  # Only this many are sampled.
        self._config = config
        self._warm_up = warm_up
        self._lengths = {role: expected_lengths(config, role) for role in config.sampled_roles}
        self._longest: dict[tuple[Role, int], tuple[int, int]] = {}

    def apply(self, samplers: dict[Role, Sampler]) -> None:
        """Replace the samplers, in place, by ones that use this script's lengths."""
        for role, sampler in samplers.items():
            length = partial(self.length, role)
            samplers[role] = TimedSampler(sampler.settings, sampler.prompter, sampler.engine, length)

    def length(self, role: Role, step: int, seed: int) -> int:
        """Return the response length of the request that has this seed."""
        drawn = self._lengths[role].sample(seed)
        if step in self._warm_up:
            return math.ceil(WARM_UP_SHARE * drawn)
        if self.problems == self._config.algorithm.problems:
            return drawn
        if (role, step) not in self._longest:
            self._longest[role, step] = self._find_longest(role, step)
        longest_seed, longest_length = self._longest[role, step]
        return longest_length if seed == longest_seed else drawn

    def _find_longest(self, role: Role, step: int) -> tuple[int, int]:
        """Return the seed of this process's longest response in a step, and the length of the full batch's longest."""
        draw_length = self._lengths[role].sample
        local_seeds = self._seeds(role, step, self.problems)
        all_seeds = self._seeds(role, step, self._config.algorithm.problems)
        return max(local_seeds, key=draw_length), max(map(draw_length, all_seeds))

    def _seeds(self, role: Role, step: int, count: int) -> list[int]:
        """Return the seeds of the requests that a `Rollout` makes for the step's first `count` problems."""
        plan = plan_step(self._config, step)
        positions: Iterable[tuple[int, ...]] = product(range(count), range(plan.solutions))
        if role == "verifier":
            verified = [index for index in range(count) if is_verified(self._config, plan, index)]
            positions = product(verified, range(plan.solutions), range(plan.verifications))
        return [request_seed(self._config, step, *position) for position in positions]


class ScriptedPrompter(Prompter):
    """A prompter whose prompts are random tokens of the expected lengths.

    Every solution has one step. A response's format score or verdict depends only on whether its length is even.
    """

    def __init__(self, lengths: Lengths, problem_tokens: int) -> None:
        self._template = np.zeros(lengths.template, np.int32)
        self._problem_tokens = problem_tokens

    def build_solve_prompt(self, problem: Problem) -> Tokens:
        return self.build_verify_prompt(problem, ParsedSolution(""))

    def build_verify_prompt(self, problem: Problem, solution: ParsedSolution) -> Tokens:
        question = problem.question
        parts = (question, self._problem_tokens), (question + solution.text, len(solution.text))
        ids = [np.random.default_rng(zlib.crc32(text.encode())).integers(1, 256, n, np.int32) for text, n in parts]
        return np.concatenate([self._template, *ids])

    def build_score_prompt(self, problem: Problem, solution: ParsedSolution) -> Tokens:
        return self.build_verify_prompt(problem, solution)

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
    config: Config, sources: Mapping[Role, ModelSource], engine: EngineKind, estimate: PlanEstimate
) -> Job:
    """Return a job with dummy problems and scripted prompts, in which every step does a full update.

    The learning rates are too small to change a weight. The format score varies within a group, which gives the group
    non-zero advantages.
    """
    overrides: dict[str, object] = {f"{role}.lr": 1e-30 for role in config.roles}
    overrides |= {"generator.format_weight": 1.0, "algorithm.keep_accuracy": (0.0, 1.0)}
    # These functions may read a row or a text, and the scripted ones mean nothing.
    overrides |= {hook.key: "" for hook in (Hooks.reward, Hooks.verdict, Hooks.verifier_reward, Hooks.advantage)}
    problem_tokens = expected_lengths(config, "generator").unshared
    prompters = {role: ScriptedPrompter(expected_lengths(config, role), problem_tokens) for role in sources}
    config = config.with_overrides(overrides)
    return Job(config, Problems.store(PROBLEMS), Models(sources, prompters, engine, estimate), config.hooks)
