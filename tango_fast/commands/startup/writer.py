"""What `train` and `sft` do alike after each step, so that no run is lost: log it, and save when it is due."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from torch.distributed.tensor import DTensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.folder import LAST_FAULT, METRICS, SAMPLES, WARNINGS, Row, append_rows, snapshot_folder
from tango_fast.checkpoint.record import RunRecord
from tango_fast.checkpoint.saver import Saver
from tango_fast.checkpoint.store import CheckpointStore, RunState
from tango_fast.config.schema import AUTO_CHECKPOINT_SECONDS, Config, Role
from tango_fast.errors import Fault, LogMessage, RunError, TransientError, error_for, log
from tango_fast.model.origin import Origin, step_of
from tango_fast.records import Completion
from tango_fast.reporting.trackers import tracking
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import set_aside, write_text
from tango_fast.runtime.progress import run_file_io
from tango_fast.text.prompts import load_template
from tango_fast.trainer.policy import Policy

_SHOWN = ("role", "accuracy", "loss")


class RunWriter:
    """Its calls are collectives, and rank 0 writes."""

    def __init__(self, world: World, record: RunRecord, start: RunState, notes: list[LogMessage]) -> None:
        """`notes` grows with whatever is logged."""
        self.state = start
        self.folder = Path(record.config.run.dir)
        self._world = world
        self.record = record
        self._config = record.config
        self._notes = notes
        self._saved = start  # This is the state of the last checkpoint that was started.
        self._saved_at = time.monotonic()
        self._ahead: Mapping[int, Completion] = {}
        self._policies: dict[Role, Policy] = {}
        self._frozen: dict[Role, Policy] = {}  # These were trained before a resume froze them.
        self._copies: dict[str, DTensor] = {}  # of the last finished step, where the next one may fail half done
        self._store = CheckpointStore(self.folder, self._config.run.timeout)
        # A role that no longer trains is copied from each checkpoint to the next, with its optimizer state.
        idle = [role for role in record.trained if role not in self._config.roles or self._config.roles[role].frozen]
        self._carried = tensors.load_whole(self._store.path(start.step), idle, world.rank, world.size)
        self._unwritten_rows: dict[str, Sequence[Row]] = {}
        self._saver = Saver(self._store, world, self._config.checkpoint.keep)
        self._stack = ExitStack()
        self._stack.callback(self._saver.close)
        self._stack.enter_context(logging_redirect_tqdm())
        self.track = self._stack.enter_context(tracking(self._config, start.step, world.rank))

    def restored(self, role: Role, policy: Policy) -> Policy:
        """Load the checkpoint's state into the policy, and include the policy in later checkpoints and exports."""
        if role in self.state.optimizer_steps:
            state = policy.to_restore(self.state.optimizer_steps[role], self.state.skipped_in_a_row[role])
            tensors.load(self._store.path(self.state.step), {f"{role}/{name}": each for name, each in state.items()})
        if not policy.settings.frozen:
            self._policies[role] = policy
        elif role in self.state.optimizer_steps:
            self._frozen[role] = policy
        return policy

    def steps(self) -> Iterator[int]:
        """Those still to take. A terminal gets a bar, and a file or a pipe a line for each."""
        steps = range(self.state.step + 1, self._config.run.steps + 1)
        bar = tqdm(
            steps, total=steps.stop - 1, initial=self.state.step, unit="step", disable=self._world.rank > 0 or None
        )
        self._bar = self._stack.enter_context(bar)
        return iter(bar)

    def log(self, row: Row, samples: Sequence[Row] = ()) -> Fault | None:
        """Returns why the run must stop, if it must."""
        step = row["step"]
        self.track(step, row)
        shown = {key: f"{row[key]:.3g}" if isinstance(row[key], float) else row[key] for key in _SHOWN if key in row}
        self._bar.set_postfix(shown, refresh=False)
        if self._bar.disable and self._world.rank == 0:
            log.info("step %d of %d: %s", step, self._config.run.steps, ", ".join(map(" ".join, shown.items())))
        return self._append({METRICS: [row], SAMPLES: samples, WARNINGS: self._new_warnings(step)})

    def _new_warnings(self, step: int) -> list[Row]:
        warned = self._world.gather([note.text for note in self._notes if note.level >= logging.WARNING])
        self._notes.clear()
        return [{"step": step, "message": message} for message in dict.fromkeys(chain(*warned))]

    def _append(self, logs: Mapping[str, Sequence[Row]]) -> Fault | None:
        """Add rows to the logs. Any that cannot be written go into the next checkpoint, for a resume to add."""
        unwritten = {name: rows for name, rows in logs.items() if rows}

        def append() -> None:
            for name in list(unwritten):
                append_rows(self.folder / name, unwritten[name])
                del unwritten[name]

        fault = self.write(append)
        self._unwritten_rows = dict(unwritten) if fault else {}  # Only rank 0's reach the checkpoint.
        return fault

    def finished(
        self, step: int, class_averages: tuple[float, float] = (0.0, 0.0), ahead: Mapping[int, Completion] | None = None
    ) -> Fault | None:
        """Count the step as finished, save whatever is due, and return why the run must stop, if it must.

        `ahead` is what this rank has sampled for later steps.
        """
        self._ahead = ahead or {}
        skipped = {role: policy.skipped_in_a_row for role, policy in self._policies.items()}
        for role, count in skipped.items():
            if count >= self._config.run.max_skipped_steps:
                raise RunError(f"{count} {role} gradients in a row were not finite: lower {role}.lr")
        # Rank 0's clock decides for all, and a write that is still going on anywhere puts the next one off.
        writing, seconds = zip(*self._world.gather((self._saver.is_writing(), self._since_save())), strict=True)
        self.state = RunState(
            step,
            class_averages,
            {**self.state.optimizer_steps, **{role: policy.steps for role, policy in self._policies.items()}},
            {**self.state.skipped_in_a_row, **skipped},
            self.record.position_after(step, self.state.position),
            self._unwritten_rows,
        )
        every = self._config.checkpoint.every
        must_not_wait = every == "auto" and any(writing)
        if _may_fail_half_done(self._config):
            self._copies = {} if must_not_wait else self._copied()
        is_due = seconds[0] >= AUTO_CHECKPOINT_SECONDS if every == "auto" else every and step % every == 0
        if is_due and not must_not_wait:
            self._save()
        if self._config.checkpoint.snapshots and step % self._config.checkpoint.snapshots == 0:
            return self.export(snapshot_folder(self.folder, step))
        return None

    def end(self) -> int:
        """Returns the last step that was finished. After the run's last, it also writes the models."""
        if self._saved.step < self.state.step:
            self._save()
        self._saver.wait()
        warnings = [*self._unwritten_rows.get(WARNINGS, ()), *self._new_warnings(self.state.step)]
        self._append(self._unwritten_rows | {WARNINGS: warnings})
        if self.state.step == self._config.run.steps:
            fault = self.write(self._keep_earlier_models) or self.export(self.folder)
            if fault:
                raise self._error_after_saving(fault)
        return self.state.step

    def export(self, folder: Path) -> Fault | None:
        """Write each role that has been trained as a Hugging Face folder, and return the fault if that fails."""
        for role, policy in (self._policies | self._frozen).items():
            origin = Origin(role, load_template(self._config, role), self._config, self.state.step)
            try:
                policy.save(folder / role, origin, self._config.run.timeout)
            except (OSError, RunError) as error:
                return _fault_of(error)
        return None

    def write(self, work: Callable[[], object]) -> Fault | None:
        """Have rank 0 write something to the run's folder, and return why the run must stop if that fails."""
        error = None
        try:
            if self._world.rank == 0:
                run_file_io(work, self._config.run.timeout)
        except OSError as raised:
            error = raised
        error = self._world.gather(error)[0]
        return _fault_of(error) if error else None

    def stop_if(self, fault: Fault | None) -> None:
        """Save the steps so far, and end the run."""
        if not fault:
            return
        if fault.transient and self._world.rank == 0:
            log.info("saving the finished steps, because %s", fault.message)
        if fault.function.startswith("algorithm.") and _may_fail_half_done(self._config) and not self._copies:
            self.state = self._saved  # The weights are half updated, and the buffers held that checkpoint meanwhile.
        self.end()
        self.write(replace(self.record, fault=fault).write)
        self.write(partial(write_text, self.folder / LAST_FAULT, fault.message + "\n"))
        raise self._error_after_saving(fault)

    def _error_after_saving(self, fault: Fault) -> RunError:
        kind = TransientError if fault.transient else RunError
        return kind(f"the run was saved after step {self.state.step}, and stopped: {fault.message}")

    def close(self) -> None:
        self._stack.close()

    def _keep_earlier_models(self) -> None:
        """Those that a run ended with before it was extended become a snapshot."""
        for model in filter(Path.exists, (self.folder / role for role in self._policies | self._frozen)):
            step = step_of(model)
            snapshot = snapshot_folder(self.folder, step or 0) / model.name
            if step is None:
                set_aside(model)
            elif step != self.state.step and not snapshot.exists():
                os.renames(model, snapshot)

    def _make_room(self, size: float) -> None:
        self._saver.wait()
        if self._world.rank == 0:
            run_file_io(partial(self._store.make_room, size, self._config.checkpoint.keep), self._config.run.timeout)
        self._world.gather(None)

    def _copied(self) -> dict[str, DTensor]:
        self._saver.wait()  # it reads the buffers that are now to be filled
        return {f"{role}/{n}": copy for role, p in self._policies.items() for n, copy in p.snapshot().items()}

    def _save(self) -> None:
        copies = self._copies or self._copied()
        samples = {key: sample for part in self._world.gather(self._ahead) for key, sample in part.items()}
        own = [*(copy.to_local() for copy in copies.values()), *self._carried.values()]
        self._make_room(sum(self._world.gather(sum(tensor.nbytes for tensor in own))))
        self._saver.start(self.state, {**copies, **self._carried}, samples)
        self._saved = self.state
        self._saved_at = time.monotonic()

    def _since_save(self) -> float:
        return time.monotonic() - self._saved_at


def _fault_of(error: OSError | RunError) -> Fault:
    error = error_for(error) if isinstance(error, OSError) else error
    return Fault(str(error), transient=isinstance(error, TransientError))


def _may_fail_half_done(config: Config) -> bool:
    """Whether a user's function is called after a step has changed some weights."""
    has_own = bool(config.functions.keys() & {"algorithm.advantage", "algorithm.loss"})
    return has_own and (config.scorer.rates or config.algorithm.epochs * config.algorithm.mini_batches > 1)
