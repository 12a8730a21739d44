"""A run's checkpoints on disk: which are whole, and committing one. docs/checkpoints.md has the format."""

import json
import re
import shutil
import socket
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter
from safetensors.numpy import load_file, save_file

from tango_fast.config.schema import Role, RunConfig
from tango_fast.errors import InputError, TransientError, first_line, log, warn
from tango_fast.records import START_POSITION, Completion, DataPosition
from tango_fast.runtime.files import move_into_place, write_json
from tango_fast.runtime.progress import run_file_io

FORMAT = 1
SAVED = "saved"
_STATE = "state.json"
_MANIFEST = "manifest.json"
_AHEAD = "samples.safetensors"


@dataclass(frozen=True)
class RunState:
    """All that a run carries besides tensors. Its seeds follow from `step`."""

    step: int = 0  # the last one that was finished
    class_averages: tuple[float, float] = (0.0, 0.0)  # right, wrong
    optimizer_steps: Mapping[Role, int] = field(default_factory=dict)
    skipped_in_a_row: Mapping[Role, int] = field(default_factory=dict)
    position: DataPosition | None = START_POSITION  # None in a checkpoint of a version before 0.5
    unwritten_rows: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # by the log's name


class CheckpointFault(NamedTuple):
    message: str
    is_damage: bool  # Its bytes were read and are wrong. Otherwise they could not be read, and may well be right.


def checksum(path: Path) -> list[int]:
    """[size, CRC-32]"""
    size = 0
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            size = size + len(block)
            crc = zlib.crc32(block, crc)
    return [size, crc]


class CheckpointStore:
    def __init__(self, run: Path, timeout: float = RunConfig.timeout) -> None:
        """Open the checkpoints of a run. Reading or writing one may go `timeout` seconds without progress."""
        self.folder = run / "checkpoints"
        self.timeout = timeout

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"step-{step:06d}{suffix}"

    def steps(self) -> list[int]:
        """Of the committed ones, newest first."""
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def commit(self, state: RunState, checksums: dict[str, list[int]], keep: int) -> None:
        """Make the `.partial` folder a checkpoint. Only then are older ones deleted."""
        folder = self.path(state.step, ".partial")
        write_json(folder / _STATE, {"format": FORMAT, **asdict(state)})
        checksums = checksums | {path.name: checksum(path) for path in folder.iterdir() if path.name not in checksums}
        write_json(folder / _MANIFEST, checksums)
        move_into_place(folder, self.path(state.step))
        for step in self.steps()[keep:]:
            self._delete(step)
        with suppress(OSError):  # it outlives this folder, to tell a run that has lost its checkpoints from a new one
            self.folder.with_name(SAVED).touch()

    def make_room(self, size: float, keep: int) -> None:
        """Retire checkpoints ahead of a save of this many bytes, if that save needs their room and would then fit.

        Only those that the save would retire may go, and never the newest.
        """
        retiring = self.steps()[max(1, keep - 1) :]
        missing = size - shutil.disk_usage(self.folder).free if retiring else 0
        if missing <= 0:
            return
        sizes = {step: sum(file.stat().st_size for file in self.path(step).iterdir()) for step in retiring}
        if missing > sum(sizes.values()):
            return
        while missing > 0:
            step = retiring.pop()
            warn("the disk is nearly full, so the checkpoint of step %d is retired before the next is written", step)
            self._delete(step)
            missing -= sizes[step]

    def _delete(self, step: int) -> None:
        shutil.rmtree(self.path(step).rename(self.path(step, ".partial")))

    def newest_whole(self, gather: Callable[[Any], list[Any]] = lambda value: [value], rank: int = 0) -> RunState:
        """The ranks share the reading. Without any checkpoint, this is the state before the first step."""
        everyones = gather(self.steps())
        damaged: list[str] = []
        for step in sorted(set().union(*everyones), reverse=True):  # One node's view of the folder may be stale.
            faults = [fault for fault in gather(self.fault(step, rank, len(everyones))) if fault]
            for fault in faults:
                if not fault.is_damage:
                    raise TransientError(
                        f"{fault.message}. Nothing was changed: check that host's mount and run the same command "
                        "again, or, if the file is lost, move that checkpoint away to resume from the one before"
                    )
            if not faults:
                if rank == 0:
                    for message in damaged:
                        log.warning("%s; using step %d instead", message, step)
                return self.state(step)
            damaged.append(faults[0].message)
        if damaged:
            raise InputError(f"{'; '.join(damaged)}. None is whole: restore one, or choose another run.dir")
        return RunState()

    def fault(self, step: int, rank: int = 0, ranks: int = 1) -> CheckpointFault | None:
        """Return what is wrong with this rank's share of the files, if anything."""
        folder = self.path(step)
        name = _MANIFEST
        try:
            checksums = json.loads(run_file_io((folder / _MANIFEST).read_bytes, self.timeout))
            names = sorted({*checksums, _STATE, ".metadata", *(file.name for file in folder.glob("*.distcp"))})
            for name in names[rank::ranks]:
                read = partial(checksum, folder / name)
                if Path(name).name != name or run_file_io(read, self.timeout) != checksums[name]:
                    raise ValueError("its size or checksum is wrong")
        except OSError as error:
            cause = f"{name}: {error.strerror or first_line(error)}"
            return CheckpointFault(f"{socket.gethostname()} cannot read checkpoint {folder} ({cause})", False)
        except (ValueError, TypeError, LookupError) as error:
            return CheckpointFault(f"checkpoint {folder} is damaged ({name}: {first_line(error)})", True)
        return None

    def state(self, step: int) -> RunState:
        stored = json.loads((self.path(step) / _STATE).read_bytes())
        written = stored.pop("format")
        if written != FORMAT:
            raise InputError(
                f"checkpoint {self.path(step)} has format {written}, newer than {FORMAT}: upgrade tango-fast"
            )
        return TypeAdapter(RunState).validate_python({"position": None} | stored)

    def tidy(self, step: int) -> None:
        """Before going on from this step: drop unfinished folders, and set the damaged later ones aside."""
        for unfinished in self.folder.glob("step-*.partial"):
            shutil.rmtree(unfinished)
        for later in (each for each in self.steps() if each > step):
            copies = len(list(self.folder.glob(self.path(later, ".damaged*").name)))
            self.path(later).rename(self.path(later, f".damaged-{copies}" if copies else ".damaged"))


def write_samples(folder: Path, samples: Mapping[int, Completion]) -> None:
    """What was sampled ahead for later steps. The weights that sampled it may be gone."""
    index = [(key, len(each.tokens), each.truncated, each.version) for key, each in samples.items()]
    columns = {
        "index": np.array(index, np.int64),
        "tokens": np.concatenate([each.tokens for each in samples.values()]),
        "logprobs": np.concatenate([each.logprobs for each in samples.values()]),
    }
    save_file(columns, folder / _AHEAD)


def read_samples(folder: Path) -> dict[int, Completion]:
    if not (folder / _AHEAD).exists():
        return {}
    stored = load_file(folder / _AHEAD)
    samples = {}
    start = 0
    for key, length, truncated, version in stored["index"].tolist():
        rows = slice(start, start + length)
        start += length
        samples[key] = Completion(stored["tokens"][rows], stored["logprobs"][rows], bool(truncated), version)
    return samples
