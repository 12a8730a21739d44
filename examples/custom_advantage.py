"""Trains with a custom advantage estimator, which subtracts the group's median from each reward.

Run: python examples/custom_advantage.py [FOLDER]
"""

import sys

from torch import Tensor

import tango_fast


def against_the_median(rewards: Tensor, token_rewards: Tensor, alpha: float) -> Tensor:
    """Return the advantages [M, T] of a group of M responses with up to T tokens.

    `rewards` [M] has their outcome rewards, and `token_rewards` [M, T] has the step rewards, placed on their tokens.
    """
    returns = token_rewards.flip(1).cumsum(1).flip(1)
    return (1 - alpha) * (rewards - rewards.median())[:, None] + alpha * returns


if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else "runs/custom_advantage"
    config = tango_fast.load_config("tiny", {"run.dir": folder, "run.steps": 3})
    print("trained in", tango_fast.train(config, advantage=against_the_median))
