"""Writes a run's live policies as Hugging Face folders: its final models, its snapshots and its best models."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tango_fast.checkpoint.folder import snapshot_folder, try_write
from tango_fast.config.schema import Role, RunConfig
from tango_fast.errors import Fault
from tango_fast.model.origin import Origin, read_export_step
from tango_fast.runtime.files import mark_superseded
from tango_fast.trainer.policy import Policy


def save_model(policy: Policy, folder: Path, origin: Origin, timeout: float = RunConfig.timeout) -> Fault | None:
    """Gather a policy's weights one at a time while rank 0 writes them. If that fails, return the fault on every rank.

    While rank 0 writes a shard, the others wait in the next gather, and its writes count as the whole job's progress.
    """
    world = policy.world
    dtype = policy.source.saving_dtype(policy.settings.lora_rank, world.compute.dtype)
    weights = policy.weights(dtype)
    write = partial(policy.source.save_like, weights, folder, origin, dtype, timeout)
    fault = try_write(write) if world.rank == 0 else None
    for _ in weights:  # Every rank takes part in every gather, including rank 0 after a failed write.
        pass
    return world.gather(fault)[0]


def keep_earlier_models(run_folder: Path, roles: Iterable[Role], step: int) -> None:
    """Move a run's earlier final models into `snapshots/`, so that extending the run does not overwrite them.

    `step` is the step that is about to be exported. A folder that records no step is renamed to `-superseded`.
    """
    for model in filter(Path.exists, (run_folder / role for role in roles)):
        exported_at = read_export_step(model)
        snapshot = snapshot_folder(run_folder, exported_at or 0) / model.name
        if exported_at is None:
            mark_superseded(model)
        elif exported_at != step and not snapshot.exists():
            os.renames(model, snapshot)
