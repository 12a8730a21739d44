"""The built-in task of last-letter concatenation, in which the answer to `zebra lamb` is `ab`.

A rule decides whether each step of a solution is correct, so a verifier can be measured against true step labels.
"""

import random
import string
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tango_fast.config.schema import BUILTIN
from tango_fast.records import Problem

Split = Literal["sft", "train", "test"]

NAME = BUILTIN + "letters"  # This names the demo's task, its templates and the tiny models.

WORDS = (
    *("zebra", "lamb", "music", "cloud", "apple", "leaf", "frog", "fish", "taxi", "book", "bell"),
    *("drum", "lemon", "piano", "lamp", "river", "pizza", "crab", "picnic", "bread", "stone", "wolf"),
    *("king", "moth", "kiwi", "duck", "snail", "worm", "train", "mango", "sheep", "tiger"),
)
LETTERS = sorted({word[-1] for word in WORDS})
_HARD_TO_SOLVE = frozenset(WORDS[0:16:4] + WORDS[18::4])
_HARD_TO_CHECK = frozenset(WORDS[1:16:4] + WORDS[19::4])

# The tiny models see these pieces as single tokens. All other text falls back to bytes.
PIECES = (
    *(f"{word} " for word in WORDS),
    *("Last letters of: ", "Check the last letters of: ", "<think>\n", "</think>\n", "<step>", "</step>\n"),
    *("ends in ", ", I get ", " \\boxed{CORRECT}</step>\n", " \\boxed{INCORRECT}</step>\n"),
    *("<answer>\\boxed{", "}</answer>", "<step_verification>\n", "</step_verification>\n"),
    *(f"<final_verification>\\boxed{{{word}}}</final_verification>" for word in ("CORRECT", "INCORRECT")),
)


class Demonstration(NamedTuple):
    """A noisy solver's solution, and a noisy checker's verification of it."""

    problem: Problem
    solution: str
    verification: str
    labels: tuple[bool, ...]  # These are the true step labels, which are used only for measuring.


class LetterGuesser(NamedTuple):
    """A simulated solver or checker, which guesses the last letter of a word and is sometimes wrong.

    A model that is trained on random errors is still correct when it decodes greedily. One that is trained on
    systematic errors is not.
    """

    hard_words: frozenset[str]
    easy_accuracy: float = 0.9
    hard_accuracy: float = 0.3
    systematic: bool = False  # If set, the wrong letter for a hard word is always the same.

    def guess(self, word: str, rng: random.Random) -> str:
        """Return the word's last letter with this guesser's accuracy, and otherwise a wrong letter."""
        if rng.random() < (self.hard_accuracy if word in self.hard_words else self.easy_accuracy):
            return word[-1]
        wrong_letters = [letter for letter in LETTERS if letter != word[-1]]
        if self.systematic and word in self.hard_words:
            return wrong_letters[zlib.crc32(word.encode()) % len(wrong_letters)]
        return rng.choice(wrong_letters)


_NOISY_SOLVER = LetterGuesser(_HARD_TO_SOLVE)
_NOISY_CHECKER = LetterGuesser(_HARD_TO_CHECK)


@dataclass(frozen=True)
class Task:
    """One variant of the last-letter task.

    Without `word_lengths`, the words come from `WORDS` and each step gives one letter. With it, the words are random
    strings and step n gives the first n letters of the answer, as in the paper. All ranges include both ends.
    """

    word_counts: Mapping[Split, tuple[int, int]]
    word_lengths: Mapping[Split, tuple[int, int]] = field(default_factory=dict)
    warm_start: tuple[int, int, float] = (700, 24, 3e-3)  # These are the steps, batch size and learning rate of SFT.
    solver: LetterGuesser = _NOISY_SOLVER
    checker: LetterGuesser = _NOISY_CHECKER
    leniency: float = 0.3  # The checker passes a step that it disagrees with at this probability.

    def problems(self, split: Split, count: int, seed: int = 0) -> list[Problem]:
        """Generate `count` problems. A question's hash decides whether it is a test question, so none is trained on."""
        rng = random.Random(f"{split}{seed}")
        problems: list[Problem] = []
        while len(problems) < count:
            words = rng.sample(WORDS, rng.randint(*self.word_counts[split]))
            if self.word_lengths:
                lengths = self.word_lengths[split]
                words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(*lengths))) for _ in words]
            question = " ".join(words)
            if (zlib.crc32(question.encode()) % 10 == 0) == (split == "test"):
                problems.append(Problem(question, "".join(word[-1] for word in words)))
        return problems

    def demonstrations(self, split: Split, count: int, seed: int = 0) -> Iterator[Demonstration]:
        """Generate `count` problems, each with a noisy solution, a noisy verification and the true step labels.

        The checker never sees the reference answer. It compares each claim with its own guess, and sometimes passes a
        step that it disagrees with.
        """
        rng = random.Random(f"lessons{split}{seed}")
        for problem in self.problems(split, count, seed):
            steps = checks = answer = checker_answer = ""
            labels = []
            verdicts = []
            for n, word in enumerate(problem.question.split(), 1):
                answer += self.solver.guess(word, rng)
                checker_answer += self.checker.guess(word, rng)
                claimed = slice(0 if self.word_lengths else n - 1, n)
                step = f"{word} ends in {answer[-1]}" + (f", which makes {answer}" if self.word_lengths else "")
                labels.append(answer[claimed] == problem.answer[claimed])
                verdicts.append(answer[claimed] == checker_answer[claimed] or rng.random() < self.leniency)
                steps += f"<step>{step}</step>\n"
                checks += f"<step>{step}, I get {checker_answer[claimed]} {_boxed_verdict(verdicts[-1])}</step>\n"
            solution = f"<think>\n{steps}</think>\n<answer>\\boxed{{{answer}}}</answer>"
            final = f"<final_verification>{_boxed_verdict(all(verdicts))}</final_verification>"
            verification = f"<step_verification>\n{checks}</step_verification>\n{final}"
            yield Demonstration(problem, solution, verification, tuple(labels))


TASKS = {
    NAME: Task({"sft": (3, 5), "train": (3, 5), "test": (3, 5)}),
    NAME + "_long": Task({"sft": (3, 7), "train": (6, 7), "test": (6, 7)}, warm_start=(1100, 24, 3e-3)),
    NAME + "_biased": Task(
        {"sft": (3, 5), "train": (3, 5), "test": (3, 5)},
        solver=LetterGuesser(_HARD_TO_SOLVE, systematic=True),
        checker=LetterGuesser(_HARD_TO_CHECK, systematic=True),
    ),
    # In this variant the chains are long, almost no answer is correct, and checking is easier than solving.
    NAME + "_hard": Task(
        {"sft": (3, 8), "train": (8, 8), "test": (8, 8)},
        warm_start=(900, 16, 3e-3),
        solver=LetterGuesser(frozenset(WORDS) - frozenset(WORDS[::4]), 0.95, 0.35, systematic=True),
        checker=LetterGuesser(frozenset(), 0.95),
        leniency=0.05,
    ),
    NAME + "_paper": Task(
        word_counts={"sft": (2, 4), "train": (2, 10), "test": (2, 12)},
        word_lengths={"sft": (3, 6), "train": (3, 10), "test": (3, 12)},
        warm_start=(36, 64, 5e-6),
    ),
}


def _boxed_verdict(correct: bool) -> str:
    return "\\boxed{CORRECT}" if correct else "\\boxed{INCORRECT}"
