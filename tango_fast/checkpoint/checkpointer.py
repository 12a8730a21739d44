"""Decides when a run is saved, copies its state to host memory for saver.py, and restores policies on a resume."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from torch.distributed.tensor import DTensor

from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.folder import Row
from tango_fast.checkpoint.record import RunRecord
from tango_fast.checkpoint.saver import Saver
from tango_fast.checkpoint.store import CheckpointStore, RunState
from tango_fast.config.schema import AUTO_CHECKPOINT_SECONDS, Role
from tango_fast.errors import RunError
from tango_fast.records import Completion
from tango_fast.runtime.distributed import World
from tango_fast.runtime.progress import run_file_io
from tango_fast.trainer.policy import Policy


class Checkpointer:
    """Tracks the state after the last finished step, and saves it in the background.

    All ranks must call its methods together, because they use collectives.
    """

    def __init__(self, world: World, record: RunRecord, state: RunState) -> None:
        config = record.config
        self.state = state
        self.record = record
        # These policies are being trained, or were trained before a resume froze them.
        self.policies: dict[Role, Policy] = {}
        self._world = world
        self._config = config
        self._saved_state = state  # This is the state of the last checkpoint that was started.
        self._saved_at = time.monotonic()
        self._samples_ahead: Mapping[int, Completion] = {}
        # A user's advantage or loss may fail after a step has already changed some weights. Such a run copies its state
        # to the host after every step, so that it has a clean state to save.
        updates_mid_step = config.scorer.is_reward_model or config.algorithm.epochs * config.algorithm.mini_batches > 1
        self._copies_every_step = bool(config.hooks.advantage or config.hooks.loss) and updates_mid_step
        self._host_copies: dict[str, DTensor] = {}
        self._store = CheckpointStore(Path(config.run.dir), config.run.timeout)
        # A role that no longer trains is copied from each checkpoint to the next, with its optimizer state.
        idle = [role for role in record.trained if role not in config.roles or config.roles[role].frozen]
        self._idle_tensors = tensors.load_unsharded(self._store.path(state.step), idle, world.rank, world.size)
        self._saver = Saver(self._store, world, config.checkpoint.keep)

    def restore(self, role: Role, policy: Policy) -> None:
        """Load the checkpoint's state into the policy, and include the policy in later checkpoints and exports."""
        is_in_checkpoint = role in self.state.optimizer_steps
        if is_in_checkpoint:
            state = policy.prepare_restore(self.state.optimizer_steps[role], self.state.skipped_in_a_row[role])
            tensors.load(self._store.path(self.state.step), {f"{role}/{name}": value for name, value in state.items()})
        if is_in_checkpoint or not policy.settings.frozen:
            self.policies[role] = policy

    def finish_step(
        self,
        step: int,
        class_averages: tuple[float, float],
        samples_ahead: Mapping[int, Completion],
        unwritten_rows: Mapping[str, Sequence[Row]],
    ) -> None:
        """Record the state after a step, and start saving a checkpoint if one is due.

        `samples_ahead` are this rank's samples for later steps, and `unwritten_rows` are log rows whose write failed.
        The checkpoint stores both. Raise `RunError` if too many gradients in a row were not finite.
        """
        self._samples_ahead = samples_ahead
        skipped = {role: policy.skipped_in_a_row for role, policy in self._trainable.items()}
        for role, count in skipped.items():
            if count >= self._config.run.max_skipped_steps:
                raise RunError(f"{count} {role} gradients in a row were not finite: lower {role}.lr")
        # Rank 0's clock decides for all, and a write still in progress on any rank postpones an automatic checkpoint.
        status = self._saver.is_writing(), time.monotonic() - self._saved_at
        writing, seconds = zip(*self._world.gather(status), strict=True)
        self.state = RunState(
            step,
            class_averages,
            {**self.state.optimizer_steps, **{role: policy.steps for role, policy in self._trainable.items()}},
            {**self.state.skipped_in_a_row, **skipped},
            self.record.position_after(step, self.state.position),
            unwritten_rows,
        )
        every = self._config.checkpoint.every
        is_postponed = every == "auto" and any(writing)
        if self._copies_every_step:
            self._host_copies = {} if is_postponed else self._copy_to_host()
        is_due = seconds[0] >= AUTO_CHECKPOINT_SECONDS if every == "auto" else every and step % every == 0
        if is_due and not is_postponed:
            self._start_saving()

    def discard_half_applied_step(self) -> None:
        """Fall back to the last clean state, after a user's function has failed in the middle of an update.

        That is normally the last finished step. If that step was not copied, because the host buffers were still being
        written to disk, it is the last checkpoint.
        """
        if self._copies_every_step and not self._host_copies:
            self.state = self._saved_state

    def save_and_wait(self) -> None:
        """Save the last finished step if it has not been saved yet, and wait until it is on disk."""
        if self._saved_state.step < self.state.step:
            self._start_saving()
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()

    @property
    def _trainable(self) -> dict[Role, Policy]:
        return {role: policy for role, policy in self.policies.items() if not policy.settings.frozen}

    def _copy_to_host(self) -> dict[str, DTensor]:
        """Copy this rank's shards of the weights and optimizer state to the host, keyed by their checkpoint names."""
        self._saver.wait()  # A save in progress is still reading the buffers that this overwrites.
        snapshots = {role: policy.snapshot() for role, policy in self._trainable.items()}
        return {f"{role}/{name}": copy for role, snapshot in snapshots.items() for name, copy in snapshot.items()}

    def _start_saving(self) -> None:
        """Free disk space if necessary, and hand the current state to the background saver."""
        world = self._world
        copies = self._host_copies or self._copy_to_host()
        samples = {key: sample for part in world.gather(self._samples_ahead) for key, sample in part.items()}
        local = [*(copy.to_local() for copy in copies.values()), *self._idle_tensors.values()]
        size = sum(world.gather(sum(tensor.nbytes for tensor in local)))
        self._saver.wait()
        if world.rank == 0:
            run_file_io(partial(self._store.make_room, size, self._config.checkpoint.keep), self._config.run.timeout)
        world.gather(None)
        self._saver.start(self.state, {**copies, **self._idle_tensors}, samples)
        self._saved_state = self.state
        self._saved_at = time.monotonic()
