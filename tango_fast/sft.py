"""Supervised fine-tuning, on the same policy, packing and fused head as RL."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tango_fast.balance import deal
from tango_fast.packing import filler, pack
from tango_fast.policy import Policy
from tango_fast.records import Completion, Group, Response, Tokens


def example(prompt: Tokens, response: Tokens) -> Group:
    return Group(0, prompt, (Response(Completion(response, np.zeros(len(response), np.float32))),))


def fine_tune(policy: Policy, batch_at: Callable[[int], Sequence[Group]], steps: int, warmup: float = 0.1) -> None:
    """Minimise the token-mean cross-entropy: a linear warm-up, then cosine decay.

    `batch_at(step)` must give every rank the same examples.
    """
    world, rising = policy.world, max(1, round(warmup * steps))
    for step in range(steps):
        falling = (1 + math.cos(math.pi * max(0, step - rising) / max(1, steps - rising))) / 2
        policy.optimizer.param_groups[0]["lr"] = policy.settings.lr * min((step + 1) / rising, falling)
        groups = batch_at(step)
        for round_ in deal(groups, world.size, policy.settings.micro_batch_tokens, policy.shape.pair_cost):
            mine = round_[world.rank]
            batch = policy.stage(pack(mine) if mine else filler())
            # The policy gradient with every advantage 1 is the cross-entropy's gradient.
            policy.backward(batch, torch.full_like(batch.targets, bool(mine), dtype=torch.float32))
        policy.step(sum(len(response) for group in groups for response in group.responses))
