"""Launch sizes for the log-prob and loss kernels. `python -m benchmarks.kernels` finds the best ones for a GPU."""

import os
import re
from typing import NamedTuple

import triton

VARIABLE = "TANGO_KERNELS_TUNING"
# These pairs of a block size and a warp count are known not to spill registers.
LAUNCHES = (1024, 1), (2048, 1), (2048, 2), (4096, 4), (4096, 16)
# The vocabulary is divided among up to this many programs, so that even a small chunk fills the GPU.
VOCABULARY_PARTS = 256
# Each of a warp's 32 threads takes 8 tokens, which is one 128-bit load in bf16.
_TOKENS_PER_WARP = 256


class Tuning(NamedTuple):
    rows: int = 4096  # A chunk has this many tokens. From about 4096, cuBLAS hides the reading and writing of dW.
    block: int = 1024  # A program loads this many logits at once.
    warps: int = 1  # A program of one warp needs no barrier.


def tuning() -> Tuning:
    """Return the launch sizes that TANGO_KERNELS_TUNING sets as "rows,block,warps", or else the defaults."""
    setting = os.environ.get(VARIABLE)
    if not setting:
        return Tuning()
    match = re.fullmatch(r"([1-9]\d*),(1024|2048|4096|8192|16384),(1|2|4|8|16|32)", setting)
    if not match:
        raise ValueError(
            f"{VARIABLE} is {setting!r}: give rows, a block of 1024 to 16384 and 1 to 32 warps, as in 4096,1024,1"
        )
    return Tuning(*map(int, match.groups()))


def tile_launch(count: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the launch arguments of a kernel that reads `count` rows of logits for `width` tokens.

    Each program reads SPAN rows of COLUMNS tokens, in tiles of ROWS rows.
    """
    _, block, warps = tuning()
    columns = min(block, _TOKENS_PER_WARP * warps, triton.next_power_of_2(width))
    rows = block // columns
    span = rows * triton.cdiv(count, rows * VOCABULARY_PARTS)
    grid = triton.cdiv(width, columns), triton.cdiv(count, span)
    return grid, {"SPAN": span, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}
