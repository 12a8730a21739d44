"""run.json: what a run records about itself. docs/runs.md describes the file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from tango_fast.algorithm.schedule import position_after
from tango_fast.checkpoint.folder import RECORD, WARNINGS, template_copy
from tango_fast.checkpoint.identity import Identity
from tango_fast.checkpoint.migrate import migrated
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.schema import ROLES, VERSION, Command, Config, Role
from tango_fast.errors import Fault, InputError, first_line
from tango_fast.records import START_POSITION, DataPosition
from tango_fast.runtime.files import write_json

FORMAT = 3


@dataclass(frozen=True)
class Change:
    after_step: int
    change: str
    key: str = ""  # of the setting, input or function that changed


@dataclass(frozen=True)
class Stage:
    """What the checkpoints up to a step were written under, before a resume changed it."""

    last_step: int
    config: Config
    identity: Identity
    models: Mapping[Role, str]
    templates: Mapping[Role, str]


@dataclass(frozen=True)
class RunRecord:
    command: Command
    config: Config  # with the planner's choices, and no secrets
    identity: Identity
    models: Mapping[Role, str]  # the folders that the roles started from
    trained: Sequence[Role] = ()  # the roles that its checkpoints hold, including any that has since been frozen
    paths: str = ""  # the engine, kernels and attention in use, for a reader
    dtype: Literal["float32", "bfloat16"] = "float32"
    ranks: int = 1
    changes: Sequence[Change] = ()
    fault: Fault | None = None  # why it stopped itself, until it is resumed
    version: str = VERSION
    earlier_stages: Sequence[Stage] = ()  # oldest first

    def write(self) -> None:
        write_json(
            Path(self.config.run.dir, RECORD), {"format": FORMAT, **asdict(self), "trades": self.config.approximations}
        )

    def stage_at(self, step: int, folder: Path) -> Stage:
        """Return what the checkpoint of this step was written under. `folder` is where the run is now."""
        for stage in self.earlier_stages:
            if step <= stage.last_step:
                return stage
        copies = {role: template_copy(folder, role) for role in self.models}
        templates = {role: path.read_text(encoding="utf-8") for role, path in copies.items() if path.exists()}
        return Stage(step, self.config, self.identity, self.models, templates)

    def position_after(self, step: int, start: DataPosition | None) -> DataPosition:
        """Return the position after a step. Without `start`, it is that of an older version's checkpoint."""
        config = self.config if start else self.stage_at(step, Path(self.config.run.dir)).config
        batch = config.sft.batch if self.command is Command.SFT else config.algorithm.problems
        return position_after(config, batch, step, start or START_POSITION)


def read_record(folder: Path) -> RunRecord:
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder / RECORD} has format {stored['format']}, newer than {FORMAT}: upgrade tango-fast"
            )
        return TypeAdapter(RunRecord).validate_python(migrated(stored, folder))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / RECORD} cannot be read ({first_line(error)}): give a run's folder, or restore it"
        ) from None


def earlier_record(folder: Path) -> RunRecord | None:
    """Return the record of the run in this folder, unless that stopped before it had finished a step."""
    logged = any(path.stat().st_size for path in folder.glob("*.jsonl") if path.name != WARNINGS)
    saved = CheckpointStore(folder).steps() or any((folder / role).is_dir() for role in ROLES)
    if not (folder / RECORD).exists() or not (logged or saved):
        return None
    return read_record(folder) if saved else replace(read_record(folder), trained=())
