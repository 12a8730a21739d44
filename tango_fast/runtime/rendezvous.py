"""The rendezvous of a job's ranks, and the choice of the network interface that they use.

An attempt is one start of the job. Each restart by torchrun or Slurm is a new attempt.
"""

import ipaddress
import json
import secrets
import socket
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch.distributed as dist

from tango_fast.errors import TransientError

POLL_SECONDS = 0.02


class Member(NamedTuple):
    """The host name and address that a rank shares with the others at the rendezvous."""

    host: str
    address: str  # This is the rank's own address on its route to MASTER_ADDR.


def rendezvous(store: dist.Store, rank: int, size: int, local: Member, timeout: float) -> tuple[str, list[Member]]:
    """Wait for every rank, and return a unique ID for this attempt with every rank's `Member`, in rank order.

    torchrun keeps its store across restarts, and keys of an earlier attempt would point gloo at dead ranks. Its restart
    count cannot serve as the ID, because that can differ between nodes. So rank 0 draws a random ID, and the other
    ranks register under each ID that they see until rank 0 confirms one. A rank never accepts an ID under which it had
    already registered before it was restarted.
    """
    if rank == 0:
        store.set("attempt", secrets.token_hex(8))
    is_new: dict[str, bool] = {}
    missing = [0]
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if store.check(["attempt"]):
            attempt = store.get("attempt").decode()
            keys = [f"{attempt}/member/{other}" for other in range(size)]
            if attempt not in is_new:
                is_new[attempt] = not store.check([keys[rank]])
                store.compare_set(keys[rank], "", json.dumps(local))
            if rank == 0 and store.check(keys):
                store.set(f"{attempt}/confirmed", "yes")
            if is_new[attempt] and store.check([f"{attempt}/confirmed"]):
                return attempt, [Member(*json.loads(member)) for member in store.multi_get(keys)]
            if time.monotonic() + 1 > deadline:
                missing = [other for other, key in enumerate(keys) if not store.check([key])] or [0]
        time.sleep(POLL_SECONDS)
    raise TransientError(
        f"ranks {missing} did not start within {timeout:g} s: see their nodes' output, or raise run.timeout"
    )


def source_address(destination: str) -> str:
    """Return the address from which this host would reach the destination. No packet is sent."""
    family, kind, _, _, address = min(socket.getaddrinfo(destination, 9, type=socket.SOCK_DGRAM))  # IPv4 is preferred.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def interface_to_peers(local: Member, members: Sequence[Member]) -> str:
    """Return the name of the network interface on which the other ranks can reach this one.

    gloo would listen on whatever the host name resolves to, which on Debian and Ubuntu is 127.0.1.1. On the first node
    MASTER_ADDR may resolve to that too, so that node uses the interface of its route to another node instead.
    """
    routable = [member.address for member in (local, *members) if not ipaddress.ip_address(member.address).is_loopback]
    if not routable:
        return "lo"
    address = local.address if local.address in routable else source_address(routable[0])
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces for entry in entries if entry.address.partition("%")[0] == address)
