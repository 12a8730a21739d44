"""Starts a run from another run's checkpoint. The branch copies it, and from then on resumes as any run does.

Nothing here writes to the parent's folder.
"""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tango_fast.checkpoint.folder import METRICS, RECORD, read_log, try_write
from tango_fast.checkpoint.record import RunRecord, read_record
from tango_fast.checkpoint.store import CheckpointStore, RunState
from tango_fast.config.schema import CHECKPOINT_PATH, ROLES, RunConfig
from tango_fast.errors import InputError, RunError, TransientError, first_line
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import json_lines, write_text
from tango_fast.runtime.progress import run_file_io


@dataclass(frozen=True)
class Parent:
    """The run folder and the step of the checkpoint that `run.branch_from` names."""

    folder: Path
    step: int

    @staticmethod
    def of(run: RunConfig) -> "Parent":
        # The path is cut before it is resolved, since `checkpoints` may be a link to another disk.
        return Parent(Path(os.path.realpath(CHECKPOINT_PATH.sub("", run.branch_from))), run.branch_step)


def read_parent_record(run: RunConfig) -> RunRecord:
    """Return the parent's record as it was when the checkpoint was written, or refuse a parent that cannot be used."""
    parent = Parent.of(run)
    setting = f"run.branch_from = {run.branch_from!r}"
    if Path(os.path.realpath(run.dir)).is_relative_to(parent.folder):
        raise InputError(f"run.dir = {run.dir!r} is in the run that it branches from: choose a new folder outside it")
    if not os.path.isfile(parent.folder / RECORD):
        raise InputError(f"{setting}, but {parent.folder} has no {RECORD}: give a checkpoint inside its run's folder")
    store = CheckpointStore(parent.folder, run.timeout)
    if parent.step not in store.steps():
        raise InputError(f"{setting}, but that run has checkpoints of the steps {store.steps()[::-1]}: choose one")
    record = read_record(parent.folder)
    try:
        trained = store.state(parent.step).optimizer_steps
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{setting} cannot be read ({first_line(error)}): choose another checkpoint") from None
    stage = replace(record.stage_at(parent.step, parent.folder), last_step=parent.step)
    return replace(
        record,
        config=stage.config,
        identity=stage.identity,
        models=stage.models,
        trained=[role for role in ROLES if role in trained],
        changes=[change for change in record.changes if change.after_step < parent.step],
        fault=None,
        earlier_stages=[stage],
        parent=str(store.path(parent.step)),
    )


def refuse_other_parent(run: RunConfig, earlier: RunRecord) -> None:
    """Refuse to resume a run under a `run.branch_from` other than the one that it was started with.

    The path may be spelt as it was, since both runs may have moved, or may lead to where the parent was.
    """
    first = earlier.config.run
    if run.branch_from and Parent.of(run) not in map(Parent.of, (first, replace(first, branch_from=earlier.parent))):
        origin = f"a branch of {first.branch_from}" if first.branch_from else "a run that is no branch"
        raise InputError(
            f"{run.dir} holds {origin}, but run.branch_from = {run.branch_from!r}: choose a new run.dir for the "
            "branch, or remove run.branch_from to resume that run"
        )


def read_parent_state(world: World, run: RunConfig) -> RunState:
    """Verify the parent's checkpoint, and return its state. All ranks must call this."""
    parent = Parent.of(run)
    store = CheckpointStore(parent.folder, run.timeout)
    for fault in filter(None, world.gather(store.find_fault(parent.step, world.rank, world.size))):
        error_class = InputError if fault.is_damage else TransientError
        raise error_class(f"{fault.message}: restore it, or choose another run.branch_from")
    return store.state(parent.step)


def copy_from_parent(world: World, run: RunConfig, state: RunState) -> None:
    """Copy the parent's checkpoint, and its metrics up to that step, into the branch. All ranks must call this.

    The metrics come last. A folder that has them and no checkpoint would be taken for a run that starts at step 0.
    """
    parent = Parent.of(run)
    source = CheckpointStore(parent.folder, run.timeout)
    store = CheckpointStore(Path(run.dir), run.timeout)

    def commit() -> None:
        history = json_lines(row for row in read_log(parent.folder / METRICS) if row["step"] <= state.step)
        store.commit(state, source.data_checksums(state.step), keep=1)
        write_text(Path(run.dir, METRICS), history)

    copy_share = partial(store.copy_files, source, state.step, world.rank, world.size)
    for work in (copy_share, commit if world.rank == 0 else lambda: None):
        for fault in filter(None, world.gather(try_write(partial(run_file_io, work, run.timeout)))):
            error_class = TransientError if fault.transient else RunError
            raise error_class(f"{run.branch_from} was not copied into the branch: {fault.message}")
