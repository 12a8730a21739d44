"""Last-letter concatenation: a task small enough for a CPU, in which every step has a gold label."""

import random
import zlib
from typing import Literal

from tango_fast.config import BUILTIN
from tango_fast.parsing import solution_steps
from tango_fast.records import Problem

NAME = BUILTIN + "letters"  # of its data, its templates and its models

WORDS = (
    *("zebra", "lamb", "music", "cloud", "apple", "leaf", "frog", "fish", "taxi", "book", "bell"),
    *("drum", "lemon", "piano", "lamp", "river", "pizza", "crab", "picnic", "bread", "stone", "wolf"),
    *("king", "moth", "kiwi", "duck", "snail", "worm", "train", "mango", "sheep", "tiger"),
)
LETTERS = sorted({word[-1] for word in WORDS})
_HARD_TO_SOLVE = frozenset(WORDS[0:16:4] + WORDS[18::4])
_HARD_TO_CHECK = frozenset(WORDS[1:16:4] + WORDS[19::4])
_LENIENCY = 0.3  # how often the checker passes a step that it disagrees with

# The pieces that the tiny models see as single tokens. All other text falls back to bytes.
PIECES = (
    *(f" {word}" for word in WORDS),
    *("Last letters of:", "Check the last letters of:", "<think>\n", "</think>\n", "<step>", "</step>\n"),
    *(" ends in ", ", I get ", " \\boxed{CORRECT}</step>\n", " \\boxed{INCORRECT}</step>\n"),
    *("<answer>\\boxed{", "}</answer>", "<step_verification>\n", "</step_verification>\n"),
    *(f"<final_verification>\\boxed{{{word}}}</final_verification>" for word in ("CORRECT", "INCORRECT")),
)


def problems(split: Literal["train", "test"], count: int, seed: int = 0) -> list[Problem]:
    """A question's hash decides its split, so no test question is ever trained on."""
    rng, found = random.Random(f"{split}{seed}"), list[Problem]()
    while len(found) < count:
        words = rng.sample(WORDS, rng.randint(3, 5))
        question = "".join(f" {word}" for word in words)
        if (zlib.crc32(question.encode()) % 10 == 0) == (split == "test"):
            found.append(Problem(question, "".join(word[-1] for word in words)))
    return found


def _guess(word: str, hard_words: frozenset[str], rng: random.Random) -> str:
    """Right 90% of the time, and 30% on the hard words."""
    if rng.random() < (0.3 if word in hard_words else 0.9):
        return word[-1]
    return rng.choice([letter for letter in LETTERS if letter != word[-1]])


def teach(problem: Problem, rng: random.Random) -> tuple[str, str]:
    """A noisy solver's solution, and a noisy checker's verification of it.

    The checker never sees the gold. It compares each claim with its own guess, and is lenient.
    """
    steps = checks = answer = ""
    all_passed = True
    for word in problem.question.split():
        claim, own = _guess(word, _HARD_TO_SOLVE, rng), _guess(word, _HARD_TO_CHECK, rng)
        passed = claim == own or rng.random() < _LENIENCY
        steps += f"<step> {word} ends in {claim}</step>\n"
        checks += f"<step> {word} ends in {claim}, I get {own} {_box(passed)}</step>\n"
        answer += claim
        all_passed &= passed
    final = f"<final_verification>{_box(all_passed)}</final_verification>"
    return (
        f"<think>\n{steps}</think>\n<answer>\\boxed{{{answer}}}</answer>",
        f"<step_verification>\n{checks}</step_verification>\n{final}",
    )


def _box(correct: bool) -> str:
    return "\\boxed{CORRECT}" if correct else "\\boxed{INCORRECT}"


def step_labels(problem: Problem, solution: str) -> list[bool]:
    """Step n is right if it gives word n's last letter. These labels are for measuring only."""
    right = [f"{word} ends in {word[-1]}" for word in problem.question.split()]
    return [[step.body.strip()] == right[n : n + 1] for n, step in enumerate(solution_steps(solution, "tags"))]
