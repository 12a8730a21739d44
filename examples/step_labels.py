"""Scores the verifier against true step labels that you compute, here for the last-letter task.

Run: python examples/step_labels.py [FOLDER]
"""

import sys

import tango_fast


def labels(question: str, steps: list[str]) -> list[bool | None]:
    """Return whether each step is right. Step n should name the nth word and its last letter.

    Steps beyond the last word get None, which leaves them unlabelled.
    """
    expected = [f"{word} ends in {word[-1]}" for word in question.split()]
    return [step == expected[n] if n < len(expected) else None for n, step in enumerate(steps)]


if __name__ == "__main__":  # The processes that compute the labels import this file too.
    folder = sys.argv[1] if len(sys.argv) > 1 else "runs/step_labels"
    settings = {"run.dir": folder, "run.steps": 3, "eval.step_labels": f"{__file__}:labels"}
    config = tango_fast.load_config("tiny", settings)
    tango_fast.train(config, on_step=lambda row: print("step F1:", row["step_f1"]))
