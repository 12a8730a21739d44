"""Lists, verifies, commits and deletes a run's checkpoints on disk. docs/checkpoints.md describes the format."""

import io
import json
import os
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
from tango_fast.errors import InputError, TransientError, first_line, warn
from tango_fast.records import START_POSITION, Completion, DataPosition
from tango_fast.runtime.files import move_into_place, write_json
from tango_fast.runtime.progress import run_file_io

FORMAT = 1
# This file outlives a deleted `checkpoints/`, and so tells a run that has lost its checkpoints from a new one.
SAVED_MARKER = "saved"
_STATE = "state.json"
_MANIFEST = "manifest.json"
_SAMPLES = "samples.safetensors"
_BLOCK_BYTES = 2**23  # Files are read and written in blocks of this size.
_SYNC_BYTES = 2**26


@dataclass(frozen=True)
class RunState:
    """The part of a checkpoint that is not tensors. There is no RNG state, since all seeds derive from `step`."""

    step: int = 0  # This is the last step that finished.
    class_averages: tuple[float, float] = (0.0, 0.0)  # These are the `ClassAverages`, as (right, wrong).
    optimizer_steps: Mapping[Role, int] = field(default_factory=dict)
    skipped_in_a_row: Mapping[Role, int] = field(default_factory=dict)
    position: DataPosition | None = START_POSITION  # This is None in a checkpoint from before version 0.5.
    # These log rows could not be written. They are keyed by the log's file name.
    unwritten_rows: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)


class CheckpointFault(NamedTuple):
    """The reason why a checkpoint cannot be used."""

    message: str
    is_damage: bool  # If true, a file's bytes are wrong. If false, they could not be read, and may well be right.


class ChunkedFile(io.BufferedWriter):
    """A file that writes and syncs in chunks, since one fsync of a large shard could show no progress for minutes."""

    unsynced_bytes = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _BLOCK_BYTES):
            self.unsynced_bytes += super().write(view[start : start + _BLOCK_BYTES])
            if self.unsynced_bytes >= _SYNC_BYTES:
                os.fdatasync(self.fileno())
                self.unsynced_bytes = 0
        return len(view)


def checksum(path: Path) -> list[int]:
    """Return a file's size and CRC-32, as a list like those in the manifest."""
    size = 0
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            crc = zlib.crc32(block, crc)
    return [size, crc]


class CheckpointStore:
    """The `checkpoints/` folder of a run. A read or write may go `timeout` seconds without progress before it fails."""

    def __init__(self, run: Path, timeout: float = RunConfig.timeout) -> None:
        self.folder = run / "checkpoints"
        self.timeout = timeout

    def path(self, step: int, suffix: str = "") -> Path:
        return self.folder / f"step-{step:06d}{suffix}"

    def steps(self) -> list[int]:
        """Return the step numbers of the committed checkpoints, newest first."""
        matches = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def commit(self, state: RunState, checksums: dict[str, list[int]], keep: int) -> None:
        """Add the state and the manifest to a step's `.partial` folder, and rename it into a checkpoint.

        `checksums` covers the shards. Only after the rename are all but the newest `keep` checkpoints deleted.
        """
        folder = self.path(state.step, ".partial")
        write_json(folder / _STATE, {"format": FORMAT, **asdict(state)})
        checksums = checksums | {path.name: checksum(path) for path in folder.iterdir() if path.name not in checksums}
        write_json(folder / _MANIFEST, checksums)
        move_into_place(folder, self.path(state.step))
        for step in self.steps()[keep:]:
            self._delete(step)
        with suppress(OSError):
            self.folder.with_name(SAVED_MARKER).touch()

    def data_checksums(self, step: int) -> dict[str, list[int]]:
        """Return the checksums of all of a checkpoint's files but its state, by their names."""
        checksums = json.loads((self.path(step) / _MANIFEST).read_bytes())
        return {name: value for name, value in sorted(checksums.items()) if name != _STATE}

    def copy_files(self, source: "CheckpointStore", step: int, rank: int, ranks: int) -> None:
        """Copy this rank's share of another run's verified checkpoint into a `.partial` folder, for `commit`."""
        folder = self.path(step, ".partial")
        folder.mkdir(parents=True, exist_ok=True)
        for name in list(source.data_checksums(step))[rank::ranks]:
            with (source.path(step) / name).open("rb") as original, ChunkedFile(io.FileIO(folder / name, "wb")) as copy:
                shutil.copyfileobj(original, copy, _BLOCK_BYTES)

    def make_room(self, size: float, keep: int) -> None:
        """Delete old checkpoints early, if a save of `size` bytes needs their space and would then fit.

        Only checkpoints that the save would delete anyway are candidates, and never the newest.
        """
        candidates = self.steps()[max(1, keep - 1) :]
        missing = size - shutil.disk_usage(self.folder).free if candidates else 0
        if missing <= 0:
            return
        sizes = {step: sum(file.stat().st_size for file in self.path(step).iterdir()) for step in candidates}
        if missing > sum(sizes.values()):
            return
        while missing > 0:
            step = candidates.pop()
            warn("the disk is nearly full, so the checkpoint of step %d is deleted before the next is written", step)
            self._delete(step)
            missing -= sizes[step]

    def _delete(self, step: int) -> None:
        """Delete a checkpoint. It is renamed first, so that a half-deleted one is never taken for complete."""
        shutil.rmtree(self.path(step).rename(self.path(step, ".partial")))

    def read_newest_intact(self, gather: Callable[[Any], list[Any]] = lambda value: [value], rank: int = 0) -> RunState:
        """Return the state of the newest checkpoint with correct checksums, or the initial state if there is none.

        Damaged checkpoints are skipped with a warning, but it is an error if all are damaged, or if one cannot be read.
        With several ranks, each passes `world.gather` and its rank, and verifies a share of the files.
        """
        steps_by_rank = gather(self.steps())
        damaged: list[str] = []
        for step in sorted(set().union(*steps_by_rank), reverse=True):  # One node's view of the folder may be stale.
            faults = [fault for fault in gather(self.find_fault(step, rank, len(steps_by_rank))) if fault]
            for fault in faults:
                if not fault.is_damage:
                    raise TransientError(
                        f"{fault.message}. Nothing was changed: check that host's mount and run the same command "
                        "again, or, if the file is lost, move that checkpoint away to resume from the one before"
                    )
            if not faults:
                if rank == 0:
                    for message in damaged:
                        warn("%s; using step %d instead", message, step)
                return self.state(step)
            damaged.append(faults[0].message)
        if damaged:
            raise InputError(f"{'; '.join(damaged)}. No checkpoint is intact: restore one, or choose another run.dir")
        return RunState()

    def find_fault(self, step: int, rank: int = 0, ranks: int = 1) -> CheckpointFault | None:
        """Verify this rank's share of a checkpoint's files against the manifest, and return the first problem found."""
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
        """Read the state.json of a step's checkpoint."""
        folder = self.path(step)
        stored = json.loads((folder / _STATE).read_bytes())
        version = stored.pop("format")
        if version != FORMAT:
            raise InputError(f"checkpoint {folder} has format {version}, newer than {FORMAT}: upgrade tango-fast")
        return TypeAdapter(RunState).validate_python({"position": None} | stored)

    def clear_after(self, step: int) -> None:
        """Prepare to resume after `step`: delete all `.partial` folders, and rename later checkpoints to `.damaged`."""
        for unfinished in self.folder.glob("step-*.partial"):
            shutil.rmtree(unfinished)
        for later in (saved for saved in self.steps() if saved > step):
            copies = len(list(self.folder.glob(self.path(later, ".damaged*").name)))
            self.path(later).rename(self.path(later, f".damaged-{copies}" if copies else ".damaged"))


def write_samples(folder: Path, samples: Mapping[int, Completion]) -> None:
    """Store the samples for later steps in a checkpoint, since the weights that generated them may be gone."""
    index = [(key, len(sample.tokens), sample.truncated, sample.version) for key, sample in samples.items()]
    columns = {
        "index": np.array(index, np.int64),
        "tokens": np.concatenate([sample.tokens for sample in samples.values()]),
        "logprobs": np.concatenate([sample.logprobs for sample in samples.values()]),
    }
    save_file(columns, folder / _SAMPLES)


def read_samples(folder: Path) -> dict[int, Completion]:
    """Return the samples that `write_samples` stored in a checkpoint, if any."""
    if not (folder / _SAMPLES).exists():
        return {}
    stored = load_file(folder / _SAMPLES)
    samples = {}
    start = 0
    for key, length, truncated, version in stored["index"].tolist():
        rows = slice(start, start + length)
        start += length
        samples[key] = Completion(stored["tokens"][rows], stored["logprobs"][rows], bool(truncated), version)
    return samples
