"""The logging, saving and stopping that `train` and `sft` share, so that neither loses a finished step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from tango_fast.checkpoint.checkpointer import Checkpointer
from tango_fast.checkpoint.folder import LAST_FAULT, rendered_prompt_path, snapshot_folder, write_on_first_rank
from tango_fast.checkpoint.models import keep_earlier_models, save_model
from tango_fast.checkpoint.record import RunRecord
from tango_fast.checkpoint.store import RunState
from tango_fast.config.schema import Role
from tango_fast.errors import Fault, LogMessage, RunError, TransientError, log
from tango_fast.model.origin import Origin
from tango_fast.records import Completion, ParsedSolution, Problem
from tango_fast.reporting.run_log import RunLog
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import write_text
from tango_fast.runtime.status import activity
from tango_fast.text.prompts import Prompter
from tango_fast.text.template import load_template


class TrainingRun:
    """A run's logs and checkpoints, and the rules for ending it. All ranks must call its methods together.

    Rank 0 writes the logs and models. A write that fails returns a `Fault` on every rank instead of raising, and the
    caller passes it to `stop_if`, which saves the run before it stops.
    """

    def __init__(self, world: World, record: RunRecord, state: RunState, messages: list[LogMessage]) -> None:
        self.folder = Path(record.config.run.dir)
        self.checkpointer = Checkpointer(world, record, state)
        self.log = RunLog(world, record.config, record.command, state.step, messages)
        self._world = world
        self._config = record.config

    @property
    def last_step(self) -> int:
        """The last step that has finished."""
        return self.checkpointer.state.step

    def finish_step(
        self, step: int, class_averages: tuple[float, float] = (0.0, 0.0), ahead: Mapping[int, Completion] = {}
    ) -> None:
        """Mark a logged step as finished, and save any checkpoint or snapshot that is due.

        `ahead` holds this rank's samples for later steps. If writing the log or the snapshot failed, save and stop.
        """
        self.checkpointer.finish_step(step, class_averages, ahead, self.log.unwritten_rows)
        every = self._config.checkpoint.snapshots
        fault = self.export(snapshot_folder(self.folder, step)) if every and step % every == 0 else None
        self.stop_if(self.log.fault or fault)

    @activity("saving the run")
    def end(self) -> int:
        """Save the finished steps, and return the last one's number. If the run is complete, also export the models."""
        self.checkpointer.save_and_wait()
        self.log.flush(self.last_step)
        if self.last_step == self._config.run.steps:
            keep_earlier = partial(keep_earlier_models, self.folder, list(self.checkpointer.policies), self.last_step)
            fault = self.write(keep_earlier) or self.export(self.folder)
            if fault:
                self._raise_after_saving(fault)
        return self.last_step

    @activity("writing the models")
    def export(self, folder: Path) -> Fault | None:
        """Write each role that has been trained as a Hugging Face folder inside `folder`."""
        for role, policy in self.checkpointer.policies.items():
            origin = Origin(role, load_template(self._config, role), self._config, self.last_step)
            fault = save_model(policy, folder / role, origin, self._config.run.timeout)
            if fault:
                return fault
        return None

    def save_prompts(
        self, prompters: Mapping[Role, Prompter], problem: Problem, solution: ParsedSolution | None = None
    ) -> None:
        """Write each role's prompt for this problem into the run's folder. If that fails, save and stop."""
        for role, prompter in prompters.items():
            text = prompter.show_prompt(problem, solution)
            self.stop_if(self.write(partial(write_text, rendered_prompt_path(self.folder, role), text)))

    def write(self, work: Callable[[], object]) -> Fault | None:
        """Run the write `work` on rank 0. If it fails or stalls, return the fault on every rank."""
        return write_on_first_rank(self._world, work, self._config.run.timeout)

    def stop_if(self, fault: Fault | None) -> None:
        """If there is a fault, save the finished steps, record the fault, and raise it as a RunError."""
        if not fault:
            return
        if fault.transient and self._world.rank == 0:
            log.info("saving the finished steps, because %s", fault.message)
        if fault.function.startswith("algorithm."):
            self.checkpointer.discard_half_applied_step()
        self.end()
        self.write(replace(self.checkpointer.record, fault=fault).write)
        self.write(partial(write_text, self.folder / LAST_FAULT, fault.message + "\n"))
        self._raise_after_saving(fault)

    def close(self) -> None:
        try:
            self.log.close()
        finally:
            self.checkpointer.close()

    def _raise_after_saving(self, fault: Fault) -> NoReturn:
        error_class = TransientError if fault.transient else RunError
        raise error_class(f"the run was saved after step {self.last_step}, and stopped: {fault.message}")
