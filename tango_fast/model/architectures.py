"""The families that can be packed, and all that the trainer must know of each. A new family starts here."""

from typing import NamedTuple


class Architecture(NamedTuple):
    heads: tuple[int, int]  # of a real model, for `doctor`: query heads, and key heads
    qk_norm: bool = False  # whether queries and keys are normed, which saves more activations


# By transformers' model_type. Others are refused, as features such as logit capping would be silently lost.
ARCHITECTURES = {
    "llama": Architecture((32, 8)),
    "qwen2": Architecture((28, 4)),
    "qwen3": Architecture((16, 8), qk_norm=True),
}
