"""Trains with a custom loss, which replaces PPO's clip by a soft gate on the probability ratio.

Run: python examples/custom_loss.py [FOLDER]
"""

import sys

from torch import Tensor

import tango_fast


def soft_gate(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Return one loss for each token. The trainer adds the KL and entropy terms, and takes the mean."""
    return -4 * ((logprobs - old_logprobs).exp() - 1).sigmoid() * advantages


if __name__ == "__main__":  # The trainer imports this file too.
    folder = sys.argv[1] if len(sys.argv) > 1 else "runs/custom_loss"
    settings = {"run.dir": folder, "run.steps": 3, "algorithm.epochs": 2, "algorithm.loss": f"{__file__}:soft_gate"}
    print("trained in", tango_fast.train(tango_fast.load_config("tiny", settings)))
