"""Launch sizes for the log-prob and loss kernels. `python -m benchmarks.kernels` finds the best ones for a GPU."""

import os
import re
from typing import NamedTuple

import triton

VARIABLE = "TANGO_KERNELS_TUNING"
# These pairs of a block size and a warp count are known not to spill registers.
LAUNCHES = (2048, 8), (4096, 8), (4096, 16), (8192, 16), (8192, 32)


class Tuning(NamedTuple):
    rows: int = 4096  # A chunk has this many rows. From about 4096, cuBLAS hides the reading and writing of dW.
    block: int = 4096  # A row's program loads this many logits at once.
    warps: int = 16  # With 16 warps each thread takes 8 logits, which is one 128-bit load in bf16.


def tuning() -> Tuning:
    """Return the launch sizes that TANGO_KERNELS_TUNING sets as "rows,block,warps", or else the defaults."""
    setting = os.environ.get(VARIABLE)
    if not setting:
        return Tuning()
    match = re.fullmatch(r"([1-9]\d*),(1024|2048|4096|8192|16384),(4|8|16|32)", setting)
    if not match:
        raise ValueError(
            f"{VARIABLE} is {setting!r}: give rows, a block of 1024 to 16384 and 4 to 32 warps, as in 4096,4096,16"
        )
    return Tuning(*map(int, match.groups()))


def row_launch(vocabulary: int) -> dict[str, int]:
    """Return the launch arguments of a kernel that runs one program for each row of logits.

    A small vocabulary gets a smaller block, and proportionally fewer warps.
    """
    _, max_block, warps = tuning()
    block = min(max_block, triton.next_power_of_2(vocabulary))
    return {"V": vocabulary, "BLOCK": block, "num_warps": max(1, warps * block // max_block)}
