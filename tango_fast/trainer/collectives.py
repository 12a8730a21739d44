"""Wraps FSDP2's collectives, to count the time for which they block the host as waiting for other ranks.

Without this, one slow rank would make every rank's update look equally slow.
"""

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from tango_fast.runtime.trace import Stopwatch


class _TimedCollective:
    def __init__(self, collective: Any, waiting: Stopwatch) -> None:
        self.allocate = collective.allocate
        self._collective = collective
        self._waiting = waiting

    def __call__(self, *args: object, **kwargs: object) -> object:
        with self._waiting.running():
            return self._collective(*args, **kwargs)


def time_collectives(unit: Any, waiting: Stopwatch) -> None:
    """Add the time that an FSDP2 unit spends in its all-gathers and reduce-scatters to the stopwatch."""
    unit.set_custom_all_gather(_TimedCollective(DefaultAllGather(), waiting))
    unit.set_custom_reduce_scatter(_TimedCollective(DefaultReduceScatter(), waiting))
