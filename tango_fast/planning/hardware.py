"""The hardware that a run is planned for, and the known GPUs as their makers' data sheets describe them."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from tango_fast.errors import InputError

GIB = 2**30
# PCIe is assumed to move this many bytes per second, which is four fifths of a fourth-generation link.
PCIE_BANDWIDTH = 25e9


class Card(NamedTuple):
    """A model of GPU.

    Attributes:
        gib: The size of its memory.
        terabytes: The bandwidth of its memory, in TB/s.
        tflops: The rate of dense bf16 matmuls that accumulate in fp32, in TFLOP/s.
        link: The bytes per second to its peers. NVLink is counted at two thirds of its rate in one direction.
    """

    name: str
    gib: float
    terabytes: float
    tflops: float
    link: float = PCIE_BANDWIDTH


H100 = Card("h100", 80, 3.35, 989, 300e9)
CARDS = (
    H100,
    Card("h200", 140, 4.8, 989, 300e9),
    Card("a100", 80, 2.04, 312, 200e9),
    Card("rtx5090", 31.5, 1.79, 210),
    Card("rtx4090", 23.5, 1.01, 165),
    Card("rtx3090", 23.5, 0.94, 71),
)


def parse_card(name: str) -> Card:
    """Return the card that `--card` gives, either by its name or as `GiB,TB/s,TFLOP/s`."""
    for card in CARDS:
        if card.name.removeprefix("rtx") == name.lower().removeprefix("rtx"):
            return card
    with suppress(ValueError):
        gib, terabytes, tflops = map(float, name.split(","))
        if all(0 < number < math.inf for number in (gib, terabytes, tflops)):
            return Card("your card", gib, terabytes, tflops)
    known = ", ".join(card.name for card in CARDS)
    raise InputError(f"--card {name}: choose from {known}, or give its GiB, TB/s and TFLOP/s, as in 48,0.86,362")


@dataclass(frozen=True)
class Hardware:
    """The devices that a run is planned for, and the properties of its software that affect memory and time.

    Attributes:
        ranks: The number of ranks on all the nodes together.
        node_ranks: The number of ranks on one node.
        device_bytes: The memory of one GPU. On a CPU, it is a rank's share of the host's memory.
        host_bytes: The host memory of one node.
        value_bytes: The size of one value of the compute dtype.
        paged_cache: Whether the KV cache is paged, as vLLM's is. The torch engine instead keeps a full-length row for
            each sequence, and copies its cache to grow it.
        repeats_keys: Whether keys and values are repeated for every query head, because the attention kernel has no
            grouped-query form.
        engines: Whether the run starts inference engines. SFT does not.
        concurrent: Whether two processes can compute at once, as they do under CUDA MPS or on a CPU's cores.
        card: The GPU that times are predicted for.
        liger: Whether the model families that Liger supports run on its layers.
        shm_bytes: The free space in a node's /dev/shm, through which a tensor-parallel engine's workers communicate.
    """

    ranks: int
    node_ranks: int
    device_bytes: float
    host_bytes: float
    gpu: bool = True
    value_bytes: int = 2
    paged_cache: bool = True
    repeats_keys: bool = False
    engines: bool = True
    concurrent: bool = False
    card: Card = H100
    liger: bool = False
    shm_bytes: float = math.inf
