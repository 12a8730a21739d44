"""Last-letter concatenation: a task in which a rule labels every step."""

import random
import string
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tango_fast.config.schema import BUILTIN
from tango_fast.records import Problem

Split = Literal["sft", "train", "test"]

NAME = BUILTIN + "letters"  # of the demo's task, its templates and the tiny models

WORDS = (
    *("zebra", "lamb", "music", "cloud", "apple", "leaf", "frog", "fish", "taxi", "book", "bell"),
    *("drum", "lemon", "piano", "lamp", "river", "pizza", "crab", "picnic", "bread", "stone", "wolf"),
    *("king", "moth", "kiwi", "duck", "snail", "worm", "train", "mango", "sheep", "tiger"),
)
LETTERS = sorted({word[-1] for word in WORDS})
_HARD_TO_SOLVE = frozenset(WORDS[0:16:4] + WORDS[18::4])
_HARD_TO_CHECK = frozenset(WORDS[1:16:4] + WORDS[19::4])

# The pieces that the tiny models see as single tokens. All other text falls back to bytes.
PIECES = (
    *(f"{word} " for word in WORDS),
    *("Last letters of: ", "Check the last letters of: ", "<think>\n", "</think>\n", "<step>", "</step>\n"),
    *("ends in ", ", I get ", " \\boxed{CORRECT}</step>\n", " \\boxed{INCORRECT}</step>\n"),
    *("<answer>\\boxed{", "}</answer>", "<step_verification>\n", "</step_verification>\n"),
    *(f"<final_verification>\\boxed{{{word}}}</final_verification>" for word in ("CORRECT", "INCORRECT")),
)


class Lesson(NamedTuple):
    """A noisy solver's solution, and a noisy checker's verification of it."""

    problem: Problem
    solution: str
    verification: str
    labels: tuple[bool, ...]  # of the steps, by the rule. They are for measuring only.


class Guesser(NamedTuple):
    """Of last letters. A model that learns from random errors is still right when greedy; from systematic ones not."""

    hard_words: frozenset[str]
    right: float = 0.9  # how often, on the other words
    right_when_hard: float = 0.3
    systematic: bool = False  # a hard word's wrong letter is then always the same one

    def guess(self, word: str, rng: random.Random) -> str:
        if rng.random() < (self.right_when_hard if word in self.hard_words else self.right):
            return word[-1]
        others = [letter for letter in LETTERS if letter != word[-1]]
        if self.systematic and word in self.hard_words:
            return others[zlib.crc32(word.encode()) % len(others)]
        return rng.choice(others)


_NOISY_SOLVER = Guesser(_HARD_TO_SOLVE)
_NOISY_CHECKER = Guesser(_HARD_TO_CHECK)


@dataclass(frozen=True)
class Task:
    """Without `letters`, the words are `WORDS` and a step gives one letter. With it they are random strings,
    and step n gives the first n letters of the answer, as in the paper."""

    words: Mapping[Split, tuple[int, int]]  # the least and the most in a problem
    letters: Mapping[Split, tuple[int, int]] = field(default_factory=dict)  # in a word
    warm_start: tuple[int, int, float] = (700, 24, 3e-3)  # SFT's steps, batch and rate
    solver: Guesser = _NOISY_SOLVER
    checker: Guesser = _NOISY_CHECKER
    leniency: float = 0.3  # how often the checker passes a step that it disagrees with

    def problems(self, split: Split, count: int, seed: int = 0) -> list[Problem]:
        """A question's hash decides whether it is for testing, so none of those is ever trained on."""
        rng = random.Random(f"{split}{seed}")
        found: list[Problem] = []
        while len(found) < count:
            words = rng.sample(WORDS, rng.randint(*self.words[split]))
            if self.letters:
                words = [
                    "".join(rng.choices(string.ascii_lowercase, k=rng.randint(*self.letters[split]))) for _ in words
                ]
            question = " ".join(words)
            if (zlib.crc32(question.encode()) % 10 == 0) == (split == "test"):
                found.append(Problem(question, "".join(word[-1] for word in words)))
        return found

    def lessons(self, split: Split, count: int, seed: int = 0) -> Iterator[Lesson]:
        """The checker never sees the gold. It compares each claim with its own guess, and is lenient."""
        rng = random.Random(f"lessons{split}{seed}")
        for problem in self.problems(split, count, seed):
            steps = checks = answer = own = ""
            labels = []
            passes = []
            for n, word in enumerate(problem.question.split(), 1):
                answer = answer + self.solver.guess(word, rng)
                own = own + self.checker.guess(word, rng)
                claimed = slice(0 if self.letters else n - 1, n)
                step = f"{word} ends in {answer[-1]}" + (f", which makes {answer}" if self.letters else "")
                labels.append(answer[claimed] == problem.answer[claimed])
                passes.append(answer[claimed] == own[claimed] or rng.random() < self.leniency)
                steps += f"<step>{step}</step>\n"
                checks += f"<step>{step}, I get {own[claimed]} {_box(passes[-1])}</step>\n"
            solution = f"<think>\n{steps}</think>\n<answer>\\boxed{{{answer}}}</answer>"
            final = f"<final_verification>{_box(all(passes))}</final_verification>"
            yield Lesson(
                problem, solution, f"<step_verification>\n{checks}</step_verification>\n{final}", tuple(labels)
            )


TASKS = {
    NAME: Task({"sft": (3, 5), "train": (3, 5), "test": (3, 5)}),
    NAME + "_long": Task({"sft": (3, 7), "train": (6, 7), "test": (6, 7)}, warm_start=(1100, 24, 3e-3)),
    NAME + "_biased": Task(
        {"sft": (3, 5), "train": (3, 5), "test": (3, 5)},
        solver=Guesser(_HARD_TO_SOLVE, systematic=True),
        checker=Guesser(_HARD_TO_CHECK, systematic=True),
    ),
    # Long chains, almost no right answers, and checking easier than solving.
    NAME + "_hard": Task(
        {"sft": (3, 8), "train": (8, 8), "test": (8, 8)},
        warm_start=(900, 16, 3e-3),
        solver=Guesser(frozenset(WORDS) - frozenset(WORDS[::4]), 0.95, 0.35, systematic=True),
        checker=Guesser(frozenset(), 0.95),
        leniency=0.05,
    ),
    NAME + "_paper": Task(
        words={"sft": (2, 4), "train": (2, 10), "test": (2, 12)},
        letters={"sft": (3, 6), "train": (3, 10), "test": (3, 12)},
        warm_start=(36, 64, 5e-6),
    ),
}


def _box(correct: bool) -> str:
    return "\\boxed{CORRECT}" if correct else "\\boxed{INCORRECT}"
