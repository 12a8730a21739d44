"""Scores saved models on held-out problems, at temperature 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tango_fast import letters
from tango_fast.config import Config, Role
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.torch_engine import TorchSampler
from tango_fast.metrics import balanced_accuracy
from tango_fast.model.source import find_model
from tango_fast.parsing import answer_boxes
from tango_fast.prompts import Prompter
from tango_fast.records import Completion, Problem, Request, Solution, Tokens, Verification
from tango_fast.schedule import derive_seed


class SavedModel:
    def __init__(self, config: Config, role: Role, folder: Path) -> None:
        source, self._seed = find_model(str(folder)), derive_seed(config.run.seed, "measure", role)
        self._prompter = Prompter(config, role, source.tokenizer(), source.stop_ids)
        self._max_tokens = config.roles[role].max_response_tokens
        self._sampler = TorchSampler(EngineSpec("torch", source, torch.device("cpu"), torch.float32, 0, 256, 2**30))
        self._sampler.start_load()
        self._sampler.load((name, source.read(name)) for name in source.files)

    def solve(self, problems: Sequence[Problem]) -> list[Solution]:
        prompts = [self._prompter.ask_to_solve(problem.question) for problem in problems]
        return list(map(self._prompter.read_solution, self._sample(prompts)))

    def verify(self, problems: Sequence[Problem], solutions: Sequence[Solution]) -> list[Verification]:
        prompts = [self._prompter.ask_to_verify(p.question, s.text) for p, s in zip(problems, solutions, strict=True)]
        return list(map(self._prompter.read_verification, self._sample(prompts), solutions))

    def _sample(self, prompts: Sequence[Tokens]) -> list[Completion]:
        for key, prompt in enumerate(prompts):
            self._sampler.add(key, Request(prompt, derive_seed(self._seed, key), self._max_tokens))
        finished: dict[int, Completion] = {}
        while len(finished) < len(prompts):
            finished.update(self._sampler.step())
        return [finished[key] for key in range(len(prompts))]


def is_right(problem: Problem, solution: Solution) -> bool:
    return answer_boxes(solution.text)[-1:] == [problem.answer]


@dataclass(frozen=True)
class Scores:
    generator_accuracy: float
    verifier_balanced_accuracy: float | None
    verifier_step_f1: float


def score(
    problems: Sequence[Problem],
    own: Sequence[Solution],
    judged: Sequence[Solution],
    verifications: Sequence[Verification],
) -> Scores:
    """The generator on its `own` solutions; the verifier on its verifications of the `judged` ones.

    Step F1 is for finding wrong steps. An unreadable verification finds none, and has the wrong verdict.
    """
    finals, found, flagged, wrong = [], 0, 0, 0
    for problem, solution, verification in zip(problems, judged, verifications, strict=True):
        finals.append((is_right(problem, solution), verification.verdict.final))
        labels = letters.step_labels(problem, solution.text)
        judgements = verification.verdict.judgements or [True] * len(labels)
        found += sum(not label and not judgement for label, judgement in zip(labels, judgements, strict=True))
        flagged += judgements.count(False)
        wrong += labels.count(False)
    accuracy = sum(map(is_right, problems, own)) / len(problems)
    return Scores(accuracy, balanced_accuracy(finals), 2 * found / max(1, flagged + wrong))
