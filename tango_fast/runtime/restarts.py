"""Tells Slurm's batch script, or the ranks that torchrun starts next, whether another attempt can help.

The exit status cannot say it: a dead engine and a failing reward function both exit with 1.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from tango_fast.errors import InputError, RunError

_KEY = "permanent failure"
_stores: list[dist.Store] = []
_is_first_attempt = True  # A program that catches an error and trains again has not been restarted.


def is_automatic() -> bool:
    """Return whether Slurm or torchrun has restarted the job, so that no person has asked for this attempt."""
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def leave_note(name: str) -> None:
    """Create `stop` or `restart` in the folder that configs/paper.sbatch reads, if the job runs under that script."""
    folder = os.environ.get("TANGO_REQUEUE_DIR")
    if folder:
        with suppress(OSError):  # The error that ends the run matters more.
            Path(folder, name).touch()


def forbid_restart(reason: str, is_bad_input: bool = False) -> None:
    leave_note("stop")
    for store in _stores:
        with suppress(dist.DistError):  # torchrun cannot restart without its store.
            store.compare_set(_KEY, "", json.dumps([reason, is_bad_input]))


@contextmanager
def unless_forbidden(store: dist.Store) -> Iterator[None]:
    """Run an attempt, or repeat an earlier one's permanent error. torchrun restarts after any error at all."""
    global _is_first_attempt
    if _is_first_attempt and store.check([_KEY]):
        reason, is_bad_input = json.loads(store.get(_KEY))
        raise (InputError if is_bad_input else RunError)(f"not starting again, because {reason}")
    _is_first_attempt = False
    _stores.append(store)
    try:
        yield
    finally:
        _stores.pop()
