"""Whole steps on models that say nothing sensible: every length and verdict is drawn from a seed instead."""

import random
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.workload import PROBLEM, SOLUTION, TEMPLATE_TOKENS, VERIFICATION
from tango_fast.config import Config, Role
from tango_fast.data.store import Problems
from tango_fast.devices import choose_compute
from tango_fast.engines.spec import EngineKind
from tango_fast.model.decoder import Shape
from tango_fast.model.source import ModelSource
from tango_fast.preflight import Job, fitting_plan, this_hardware
from tango_fast.prompts import Prompter
from tango_fast.records import Completion, Problem, Request, Solution, Tokens, Verdict, Verification
from tango_fast.rollout import Voice

PROBLEMS = [Problem(str(number), "0") for number in range(10_000)]


def drawn_length(fit: tuple[float, float], scale: float, seed: int | str) -> int:
    return max(2, round(min(2048, random.Random(seed).lognormvariate(*fit)) * scale))


def response_length(role: Role, scale: float, seed: int) -> int:
    return drawn_length(SOLUTION if role == "generator" else VERIFICATION, scale, seed)


@dataclass(frozen=True)
class ScriptedVoice(Voice):
    """Random weights never stop by themselves, so each request is given its length."""

    length: Callable[[int], int]  # from the request's seed

    def sample(self, prompt: Tokens, seed: int, step: int, stop: str = "") -> Future[Completion]:
        return self.engine.submit(Request(prompt, seed, self.length(seed), priority=step))


class ScriptedPrompter(Prompter):
    """Prompts of the recipe's lengths. Every solution has one step, and its length decides all rewards."""

    def __init__(self, role: Role, scale: float) -> None:
        self._template, self._scale = np.zeros(round(TEMPLATE_TOKENS[role] * scale), np.int32), scale

    def ask_to_solve(self, question: str) -> Tokens:
        return self.ask_to_verify(question, "")

    def ask_to_verify(self, question: str, solution: str) -> Tokens:
        parts = (question, drawn_length(PROBLEM, self._scale, question)), (question + solution, len(solution))
        ids = [np.random.default_rng(zlib.crc32(text.encode())).integers(1, 256, n, np.int32) for text, n in parts]
        return np.concatenate([self._template, *ids])

    def read_solution(self, completion: Completion) -> Solution:
        length = len(completion.tokens)
        return Solution(completion, "x" * length, (length - 1,), length % 2)

    def cut_too_soon(self, completion: Completion) -> bool:
        return False

    def read_verification(self, completion: Completion, solution: Solution) -> Verification:
        judgement = len(completion.tokens) % 2 == 0
        return Verification(completion, "", Verdict((judgement,), judgement, 1.0))


def planned_job(
    config: Config, source: ModelSource, problems: list[Problem], prompters: Mapping[Role, Prompter], engine: EngineKind
) -> Job:
    """One model in every role, with no stop tokens."""
    hardware = this_hardware(config, choose_compute(config.run), engine)
    plan = fitting_plan(config, dict.fromkeys(config.roles, Shape(source.config)), hardware)
    sources = dict.fromkeys(config.roles, replace(source, stop_ids=()))
    return Job(config.changed(plan.settings), Problems.store(problems), sources, prompters, engine, plan)
