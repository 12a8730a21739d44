"""Reads and writes run.json, in which a run records its config, inputs and changes. docs/runs.md describes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from tango_fast.algorithm.schedule import position_after
from tango_fast.checkpoint.folder import RECORD, WARNINGS, template_copy_path
from tango_fast.checkpoint.identity import Identity
from tango_fast.checkpoint.migrate import migrate_record
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.schema import ROLES, VERSION, Command, Config, Role
from tango_fast.errors import Fault, InputError, first_line
from tango_fast.records import START_POSITION, DataPosition
from tango_fast.runtime.files import write_json

FORMAT = 3


@dataclass(frozen=True)
class Change:
    """A change that a resume accepted, with the last step before it took effect."""

    after_step: int
    change: str
    key: str = ""  # This names the setting, input or function that changed.


@dataclass(frozen=True)
class Stage:
    """The config and inputs under which the checkpoints up to `last_step` were written.

    Each resume that changes something starts a new stage.
    """

    last_step: int
    config: Config
    identity: Identity
    models: Mapping[Role, str]
    templates: Mapping[Role, str]


@dataclass(frozen=True)
class RunRecord:
    """The contents of run.json."""

    command: Command
    config: Config  # This includes the planner's choices, and has its secrets masked.
    identity: Identity
    models: Mapping[Role, str]  # These are the folders of the models that the roles started from.
    trained: Sequence[Role] = ()  # The checkpoints hold these roles, including any that has since been frozen.
    paths: str = ""  # This describes the engine, kernels and attention in use, for people to read.
    dtype: Literal["float32", "bfloat16"] = "float32"
    ranks: int = 1
    changes: Sequence[Change] = ()
    fault: Fault | None = None  # This says why the run stopped itself, until it is resumed.
    version: str = VERSION
    earlier_stages: Sequence[Stage] = ()  # The oldest comes first.
    parent: str = ""  # For a branch, this is the absolute path of the checkpoint that it started from.

    def write(self) -> None:
        """Write this record to the run.json in `run.dir`."""
        contents = {"format": FORMAT, **asdict(self), "trades": self.config.approximations}
        write_json(Path(self.config.run.dir, RECORD), contents)

    def stage_at(self, step: int, folder: Path) -> Stage:
        """Return the stage in which this step's checkpoint was written. `folder` is the run's current location."""
        for stage in self.earlier_stages:
            if step <= stage.last_step:
                return stage
        copies = {role: template_copy_path(folder, role) for role in self.models}
        templates = {role: path.read_text(encoding="utf-8") for role, path in copies.items() if path.exists()}
        return Stage(step, self.config, self.identity, self.models, templates)

    def position_after(self, step: int, start: DataPosition | None) -> DataPosition:
        """Return the position in the data after a step, counting from the position `start`.

        A checkpoint from before 0.5 has no position. With `start=None`, the count begins at step 0, and uses the config
        under which that checkpoint was written.
        """
        config = self.config if start else self.stage_at(step, Path(self.config.run.dir)).config
        batch = config.sft.batch if self.command is Command.SFT else config.algorithm.problems
        return position_after(config, batch, step, start or START_POSITION)


def read_record(folder: Path) -> RunRecord:
    """Read the run.json in a folder, of this version or an earlier one. Raise `InputError` if that is not possible."""
    path = folder / RECORD
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(f"{path} has format {stored['format']}, newer than {FORMAT}: upgrade tango-fast")
        return TypeAdapter(RunRecord).validate_python(migrate_record(stored, folder))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({first_line(error)}): give a run's folder, or restore it") from None


def read_earlier_record(folder: Path) -> RunRecord | None:
    """Return the record of the run in this folder, or None if there is none that has finished a step.

    If the run has logged steps but saved no weights, the record lists no trained roles.
    """
    has_logs = any(path.stat().st_size for path in folder.glob("*.jsonl") if path.name != WARNINGS)
    has_weights = CheckpointStore(folder).steps() or any((folder / role).is_dir() for role in ROLES)
    if not (folder / RECORD).exists() or not (has_logs or has_weights):
        return None
    return read_record(folder) if has_weights else replace(read_record(folder), trained=())
