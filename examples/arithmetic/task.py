"""A task of chained arithmetic, with synthetic solutions and verifications for fine-tuning.

The teachers that write them share one bad habit: when told to multiply, they usually add.
"""

import json
import operator
import random
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SIGNS = {"add": "+", "subtract": "-", "multiply by": "*"}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
HABIT = 0.65  # A teacher adds instead of multiplying with this probability.
SLIP = 0.1  # In the solutions that the verifier is fine-tuned or scored on, a result is off by one this often.


def parse_question(question: str) -> tuple[int, list[tuple[str, int]]]:
    """Return the number to start at, and each operation's sign and operand."""
    start, *parts = question.rstrip(".").split(", ")
    return int(start.split()[-1]), [(SIGNS[part[:-2]], int(part[-1])) for part in parts]


def labels(question: str, steps: list[str]) -> list[bool | None]:
    """Return whether each step is right, with None from the first unreadable step on, and for surplus steps.

    A step is right if it applies its own operation to the result before it, whether or not that result was right.
    """
    value, operations = parse_question(question)
    step_labels: list[bool | None] = [None] * len(steps)
    for n, (step, (sign, operand)) in enumerate(zip(steps, operations, strict=False)):
        result = re.search(r"= (?:\\boxed\{)?(-?\d+)\}?$", step)
        if not result:
            break
        step_labels[n] = int(result[1]) == OPERATIONS[sign](value, operand)
        value = int(result[1])
    return step_labels


def generate_problems(held_out: bool, rng: random.Random) -> Iterator[dict[str, str]]:
    """Yield random held-out or training problems without end. A question's hash decides which of the two it is."""
    while True:
        parts = [f"{rng.choice(list(SIGNS))} {rng.randint(2, 5)}" for _ in range(2)]
        question = f"Start at {rng.randint(1, 9)}, {', '.join(parts)}."
        start, operations = parse_question(question)
        values = [start]
        for sign, operand in operations:
            values.append(OPERATIONS[sign](values[-1], operand))
        if all(0 < value <= 30 for value in values) and (zlib.crc32(question.encode()) % 4 == 0) == held_out:
            yield {"question": question, "answer": str(values[-1])}


def make_example(question: str, slip: float, rng: random.Random) -> dict[str, Any]:
    """Return a solution and its verification. The checker never sees the answer, and often has the same habit."""
    value, operations = parse_question(question)
    steps = []
    checks = []
    passes = []
    for n, (sign, operand) in enumerate(operations, 1):
        used = "+" if sign == "*" and rng.random() < HABIT else sign
        result = OPERATIONS[used](value, operand) + (rng.random() < slip)
        written = f"\\boxed{{{result}}}" if n == len(operations) else result
        steps.append(f"{value} {used} {operand} = {written}")
        checked = used if rng.random() < HABIT else sign
        expected = OPERATIONS[checked](value, operand)
        passes.append(expected == result)
        checks.append(f"<step>{value} {checked} {operand} is {expected} {_box(passes[-1])}</step>")
        value = result
    final = f"<final_verification>{_box(all(passes))}</final_verification>"
    verification = f"<step_verification>{''.join(checks)}</step_verification>{final}"
    return {"question": question, "steps": steps, "verification": verification}


def to_processbench(row: dict[str, Any]) -> dict[str, Any]:
    """Return an example in ProcessBench's layout, with the label of every step."""
    truth = labels(row["question"], row["steps"])
    first_wrong = truth.index(False) if False in truth else -1
    return {"problem": row["question"], "steps": row["steps"], "label": first_wrong, "step_labels": truth}


def write_files(folder: Path) -> None:
    """Write the training data, the held-out data and the two prompt templates to the folder."""
    rng = random.Random(0)
    training = generate_problems(False, rng)
    testing = generate_problems(True, rng)
    held_out = list({row["question"]: row for row in (next(testing) for _ in range(400))}.values())[:150]
    files = {
        "problems": [next(training) for _ in range(2000)],
        "solutions": [make_example(next(training)["question"], 0, rng) for _ in range(2000)],
        "verifications": [make_example(next(training)["question"], SLIP, rng) for _ in range(2000)],
        "held_out": held_out,
        "held_out_steps": [to_processbench(make_example(row["question"], SLIP, rng)) for row in held_out],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "generator.txt").write_text("{problem}\n")
    (folder / "verifier.txt").write_text("{problem}\n{solution}\n")


def _box(correct: bool) -> str:
    return "\\boxed{CORRECT}" if correct else "\\boxed{INCORRECT}"
