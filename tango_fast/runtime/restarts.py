"""Control of automatic restarts, so that a failed job is restarted only if another attempt can succeed.

The exit status cannot carry that decision: a dead engine and a failing reward function both exit with 1. Slurm's batch
script reads it from a marker file instead, and the ranks that torchrun starts next read it from torchrun's store.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from tango_fast.errors import InputError, RunError

_KEY = "permanent failure"
_stores: list[dist.Store] = []  # This holds torchrun's store while an attempt is running.
# Only a process's first run checks for an earlier failure. A program that catches an error and trains again has not
# been restarted, so it is allowed to continue.
_is_first_attempt = True


def is_automatic_restart() -> bool:
    """Return whether Slurm or torchrun has restarted the job, so that no person has asked for this attempt."""
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def write_requeue_marker(name: str) -> None:
    """Create the marker file `stop` or `restart` that configs/paper.sbatch reads, if the job runs under that script."""
    folder = os.environ.get("TANGO_REQUEUE_DIR")
    if folder:
        with suppress(OSError):  # The error that ends the run matters more.
            Path(folder, name).touch()


def forbid_restart(reason: str, is_bad_input: bool = False) -> None:
    """Record that the job must not be restarted. If torchrun restarts it anyway, the ranks fail with `reason`."""
    write_requeue_marker("stop")
    for store in _stores:
        with suppress(dist.DistError):  # torchrun cannot restart without its store.
            store.compare_set(_KEY, "", json.dumps([reason, is_bad_input]))


@contextmanager
def check_restart_allowed(store: dist.Store) -> Iterator[None]:
    """Raise the error of an earlier attempt if it forbade a restart, and otherwise run the block.

    This is needed because torchrun restarts after any error. Inside the block, `forbid_restart` writes to `store`.
    """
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
