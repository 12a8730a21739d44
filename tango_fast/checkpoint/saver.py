"""Writes checkpoints on a background thread. A write may take any time, but fails if it stops making progress."""

import io
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem

from tango_fast.checkpoint.store import CheckpointStore, ChunkedFile, RunState, checksum, write_samples
from tango_fast.checkpoint.tensors import root_cause
from tango_fast.errors import RunError, TransientError, first_line, is_disk_full
from tango_fast.records import Completion
from tango_fast.runtime.cluster import is_lost_connection
from tango_fast.runtime.distributed import NO_TIMEOUT, World
from tango_fast.runtime.progress import run_file_io

T = TypeVar("T")

_CLOSE_WAIT_SECONDS = 30  # A run that is failing still waits this long for a save in progress.
_CLEAN_UP_SECONDS = 3.0


class _ChunkedFileSystem(FileSystem):
    """The file system through which torch.distributed.checkpoint opens its files as `ChunkedFile`s."""

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        with ChunkedFile(io.FileIO(path, mode)) as stream:
            yield stream


def _run_save_io(work: Callable[[], T], timeout: float) -> T:
    """Run one file operation of a save, and fail if it makes no progress for `timeout` seconds.

    The error names this host, because it is passed on to the other ranks.
    """
    try:
        return run_file_io(work, timeout)
    except Exception as error:
        # torch.save hides a failed write behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        message = f"a write on {socket.gethostname()} failed: {first_line(cause)}"
        raise RunError(f"{message}; is the disk full?") if is_disk_full(cause) else TransientError(message) from None


class _TimedWriter(dcp.FileSystemWriter):
    """A checkpoint writer with a stall timeout on each file operation. Waiting for other ranks has no timeout."""

    def __init__(self, folder: Path, timeout: float) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Copying ahead would touch the GPU.
        self.fs = _ChunkedFileSystem()
        self._timeout = timeout

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return _run_save_io(partial(super().prepare_local_plan, plan), self._timeout)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        return _run_save_io(partial(super().write_data, plan, planner), self._timeout)

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        _run_save_io(partial(super().finish, metadata, results), self._timeout)


class Saver:
    """Writes one checkpoint at a time in the background. Its collectives use a separate gloo group from training's."""

    def __init__(self, store: CheckpointStore, world: World, keep: int) -> None:
        self._store = store
        self._world = world
        self._keep = keep
        self._group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._saving = Future[None]()
        self._saving.set_result(None)

    def start(self, state: RunState, tensors: Mapping[str, Tensor], samples: Mapping[int, Completion]) -> None:
        """Start a save. The tensors must be copies on the host, and the last save must have been waited for."""
        self._saving = Future()
        threading.Thread(target=self._save, args=(state, tensors, samples), name="saver", daemon=True).start()

    def is_writing(self) -> bool:
        """Return whether a save is in progress on this rank, or raise the error of one that has failed."""
        if not self._saving.done():
            return True
        self.wait()
        return False

    def wait(self) -> None:
        """Wait for the last save to finish, and raise its error if it failed."""
        self._saving.result()

    def close(self) -> None:
        """Give a save in progress a limited time to finish, without raising its error."""
        wait([self._saving], _CLOSE_WAIT_SECONDS)

    def _save(self, state: RunState, tensors: Mapping[str, Tensor], samples: Mapping[int, Completion]) -> None:
        """Write a checkpoint, and report the outcome through `_saving`. If that fails, remove its partial folder."""
        folder = self._store.path(state.step, ".partial")
        try:
            self._write(folder, state, tensors, samples)
            self._saving.set_result(None)
        except (Exception, dcp.CheckpointException) as wrapped:
            with suppress(TimeoutError):  # A resume removes what is left.
                run_file_io(partial(shutil.rmtree, folder, ignore_errors=True), _CLEAN_UP_SECONDS)
            error = root_cause(wrapped)
            error_class = type(error) if isinstance(error, RunError) else TransientError
            remedy = "the earlier ones are complete, so fix that and run the same command again"
            failure = error_class(f"the checkpoint of step {state.step} was not saved ({first_line(error)}); {remedy}")
            self._saving.set_exception(error if is_lost_connection(error) else failure)

    def _write(
        self, folder: Path, state: RunState, tensors: Mapping[str, Tensor], samples: Mapping[int, Completion]
    ) -> None:
        """Write and checksum this rank's shards. Rank 0 then adds the samples and commits the checkpoint."""
        rank = self._world.rank
        timeout = self._store.timeout
        dcp.save(dict(tensors), storage_writer=_TimedWriter(folder, timeout), process_group=self._group)
        local = _run_save_io(lambda: {file.name: checksum(file) for file in folder.glob(f"__{rank}_*")}, timeout)
        by_rank: list[Any] = [None] * self._world.size
        dist.all_gather_object(by_rank, local, self._group)

        def commit() -> None:
            if samples:
                write_samples(folder, samples)
            self._store.commit(state, {name: value for part in by_rank for name, value in part.items()}, self._keep)

        if rank == 0:
            _run_save_io(commit, timeout)
        dist.all_reduce(torch.zeros(1), group=self._group)  # No rank leaves before the commit.
