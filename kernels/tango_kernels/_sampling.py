"""Draws the weighted sample of the vocabulary that `vocab_share` runs the backward matmuls on.

A chunk's logit gradient lies in few ids of the vocabulary. Each id is kept with a probability that is proportional to
the norm of its gradient and at most 1, and its gradient is divided by that probability. The mean over the draws is
therefore the exact gradient. Systematic sampling keeps a fixed number of ids, so the host never waits for the device.
"""

import torch
from torch import Tensor

# This is added to every norm, so that an id whose squares underflow can still be drawn.
_MIN_NORM = 1e-30


def sample_vocabulary(norms: Tensor, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Return `count` ids in increasing order, and the inverse of the probability of each.

    `generator` is on the CPU, and None stands for the device's default one, which a CUDA graph advances at each replay.
    If a norm is NaN, every weight is NaN.
    """
    sizes = norms.double() + _MIN_NORM
    steps = torch.arange(count, dtype=sizes.dtype, device=sizes.device)
    # The probabilities min(1, factor · size) must add up to `count`. If the k largest are capped, the factor is
    # (count - k) / (the sum of the others), and the right k is the one that makes it largest.
    others = sizes.sort().values.cumsum(0)[-count:].flip(0)
    factor = ((count - steps) / others).max()
    probabilities = (factor * sizes).clamp(max=1)
    offset = torch.rand(
        (), dtype=sizes.dtype, device=generator.device if generator else sizes.device, generator=generator
    )
    kept = torch.searchsorted(probabilities.cumsum(0), steps + offset, right=True).clamp(max=len(sizes) - 1)
    return kept, (1 / probabilities[kept]).to(norms.dtype)
