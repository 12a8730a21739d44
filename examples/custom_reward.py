"""Trains with a custom reward, which gives up to half a point for a nearly right answer.

Run: python examples/custom_reward.py [FOLDER]
"""

import difflib
import re
import sys

import tango_fast


def reward(question: str, answer: str, response: str) -> float:
    """Return 1 for the reference answer, and up to 0.5 for one that resembles it.

    A solution counts as right if its reward is above 0.5, and that is what the verifier learns to predict.
    """
    boxes = re.findall(r"\\boxed\{(\w*)\}", response)
    if not boxes:
        return 0.0
    return 1.0 if boxes[-1] == answer else 0.5 * difflib.SequenceMatcher(None, boxes[-1], answer).ratio()


if __name__ == "__main__":  # The grader processes import this file too.
    folder = sys.argv[1] if len(sys.argv) > 1 else "runs/custom_reward"
    config = tango_fast.load_config("tiny", {"run.dir": folder, "run.steps": 3, "grading.reward": f"{__file__}:reward"})
    print("trained in", tango_fast.train(config))
