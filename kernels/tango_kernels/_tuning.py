"""The sizes that the heads' kernels are launched with. `python -m benchmarks.kernels` finds a GPU's best."""

import os
import re
from typing import NamedTuple

import triton

VARIABLE = "TANGO_KERNELS_TUNING"
LAUNCHES = (2048, 8), (4096, 8), (4096, 16), (8192, 16), (8192, 32)  # blocks and warps that are known not to spill


class Tuning(NamedTuple):
    rows: int = 4096  # of a chunk; from about this many, cuBLAS hides the reading and writing of dW
    block: int = 4096  # logits that a row's program takes at once
    warps: int = 16  # so that each thread takes 8 of them, which is one 128-bit load in bf16


def tuning() -> Tuning:
    given = os.environ.get(VARIABLE)
    if not given:
        return Tuning()
    found = re.fullmatch(r"([1-9]\d*),(1024|2048|4096|8192|16384),(4|8|16|32)", given)
    if not found:
        raise ValueError(
            f"{VARIABLE} is {given!r}: give rows, a block of 1024 to 16384 and 4 to 32 warps, as in 4096,4096,16"
        )
    return Tuning(*map(int, found.groups()))


def row_launch(vocabulary: int) -> dict[str, int]:
    """One program a row. A small vocabulary gets a smaller block, and as many fewer warps."""
    _, widest, warps = tuning()
    block = min(widest, triton.next_power_of_2(vocabulary))
    return {"V": vocabulary, "BLOCK": block, "num_warps": max(1, warps * block // widest)}
