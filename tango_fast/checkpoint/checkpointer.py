"""Decides when a run is saved, takes the copies that saver.py writes, and restores policies from a checkpoint."""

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
    """Holds the state after the last finished step, and saves it in the background. Every method is a collective."""

    def __init__(self, world: World, record: RunRecord, state: RunState) -> None:
        config = record.config
        self.state = state
        self.record = record
        self.policies: dict[Role, Policy] = {}  # These train now, or were trained before a resume froze them.
        self._world = world
        self._config = config
        self._saved = state  # This is the state of the last checkpoint that was started.
        self._saved_at = time.monotonic()
        self._samples_ahead: Mapping[int, Completion] = {}
        # A user's advantage or loss may fail after a step has changed some weights, so each step then ends in a copy.
        changes_weights_early = (
            config.scorer.is_reward_model or config.algorithm.epochs * config.algorithm.mini_batches > 1
        )
        self._copies_every_step = bool(config.hooks.advantage or config.hooks.loss) and changes_weights_early
        self._copies: dict[str, DTensor] = {}
        self._store = CheckpointStore(Path(config.run.dir), config.run.timeout)
        # A role that no longer trains is copied from each checkpoint to the next, with its optimizer state.
        idle = [role for role in record.trained if role not in config.roles or config.roles[role].frozen]
        self._carried = tensors.load_whole(self._store.path(state.step), idle, world.rank, world.size)
        self._saver = Saver(self._store, world, config.checkpoint.keep)

    def restore(self, role: Role, policy: Policy) -> None:
        """Load the checkpoint's state into the policy, and include the policy in later checkpoints and exports."""
        is_in_checkpoint = role in self.state.optimizer_steps
        if is_in_checkpoint:
            state = policy.to_restore(self.state.optimizer_steps[role], self.state.skipped_in_a_row[role])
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
        """Record the state after a step, and start a checkpoint if one is due."""
        self._samples_ahead = samples_ahead
        skipped = {role: policy.skipped_in_a_row for role, policy in self._training.items()}
        for role, count in skipped.items():
            if count >= self._config.run.max_skipped_steps:
                raise RunError(f"{count} {role} gradients in a row were not finite: lower {role}.lr")
        # Rank 0's clock decides for all, and a write that is still going on anywhere puts the next one off.
        status = self._saver.is_writing(), time.monotonic() - self._saved_at
        writing, seconds = zip(*self._world.gather(status), strict=True)
        self.state = RunState(
            step,
            class_averages,
            {**self.state.optimizer_steps, **{role: policy.steps for role, policy in self._training.items()}},
            {**self.state.skipped_in_a_row, **skipped},
            self.record.position_after(step, self.state.position),
            unwritten_rows,
        )
        every = self._config.checkpoint.every
        must_not_wait = every == "auto" and any(writing)
        if self._copies_every_step:
            self._copies = {} if must_not_wait else self._copy_to_host()
        is_due = seconds[0] >= AUTO_CHECKPOINT_SECONDS if every == "auto" else every and step % every == 0
        if is_due and not must_not_wait:
            self._start_saving()

    def discard_half_applied_step(self) -> None:
        """After a user's function failed during an update, go back to the last state of which there is a clean copy."""
        if self._copies_every_step and not self._copies:  # The buffers were holding the last checkpoint meanwhile.
            self.state = self._saved

    def save_and_wait(self) -> None:
        """Save the last finished step unless that has been done, and wait until it is on disk."""
        if self._saved.step < self.state.step:
            self._start_saving()
        self._saver.wait()

    def close(self) -> None:
        self._saver.close()

    @property
    def _training(self) -> dict[Role, Policy]:
        return {role: policy for role, policy in self.policies.items() if not policy.settings.frozen}

    def _copy_to_host(self) -> dict[str, DTensor]:
        self._saver.wait()  # It reads the buffers that are now to be filled.
        snapshots = {role: policy.snapshot() for role, policy in self._training.items()}
        return {f"{role}/{name}": copy for role, snapshot in snapshots.items() for name, copy in snapshot.items()}

    def _start_saving(self) -> None:
        world = self._world
        copies = self._copies or self._copy_to_host()
        samples = {key: sample for part in world.gather(self._samples_ahead) for key, sample in part.items()}
        local = [*(copy.to_local() for copy in copies.values()), *self._carried.values()]
        size = sum(world.gather(sum(tensor.nbytes for tensor in local)))
        self._saver.wait()
        if world.rank == 0:
            run_file_io(partial(self._store.make_room, size, self._config.checkpoint.keep), self._config.run.timeout)
        world.gather(None)
        self._saver.start(self.state, {**copies, **self._carried}, samples)
        self._saved = self.state
        self._saved_at = time.monotonic()
