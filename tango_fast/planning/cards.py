"""The GPUs that the planner knows, by their makers' data sheets."""

import math
from contextlib import suppress
from typing import NamedTuple

from tango_fast.errors import InputError

PCIE = 25e9  # bytes a second, assumed: four fifths of a fourth-generation link


class Card(NamedTuple):
    name: str
    gib: float
    terabytes: float  # a second, of its memory
    tflops: float  # of dense bf16 matmuls that sum in fp32
    link: float = PCIE  # bytes a second to its peers; of NVLink, two thirds of one direction


H100 = Card("h100", 80, 3.35, 989, 300e9)
CARDS = (
    H100,
    Card("h200", 140, 4.8, 989, 300e9),
    Card("a100", 80, 2.04, 312, 200e9),
    Card("rtx5090", 31.5, 1.79, 210),
    Card("rtx4090", 23.5, 1.01, 165),
    Card("rtx3090", 23.5, 0.94, 71),
)


def card_named(name: str) -> Card:
    for card in CARDS:
        if card.name.removeprefix("rtx") == name.lower().removeprefix("rtx"):
            return card
    with suppress(ValueError):
        gib, terabytes, tflops = map(float, name.split(","))
        if all(0 < each < math.inf for each in (gib, terabytes, tflops)):
            return Card("your card", gib, terabytes, tflops)
    known = ", ".join(card.name for card in CARDS)
    raise InputError(f"--card {name}: choose from {known}, or give its GiB, TB/s and TFLOP/s, as in 48,0.86,362")
