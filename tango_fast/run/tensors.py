"""Tensors to and from torch.distributed.checkpoint, on any number of ranks."""

import pickle
import shutil
import threading
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from tango_fast.errors import InputError, RunError, first_line
from tango_fast.records import Completion
from tango_fast.run.store import CheckpointStore, RunState, checksum, write_samples
from tango_fast.runtime.distributed import World

_PARTING_SECONDS = 30  # that a failing run still gives a save in progress
_METADATA = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
# Not BytesStorageMetadata: the library would unpickle what it describes.
_HARMLESS = {
    "torch.distributed.checkpoint.metadata": {*_METADATA, "TensorProperties", "_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"its index calls for {module}.{name}, which is never run")
        return super().find_class("pathlib" if name == "PosixPath" else module, name)


class _Reader(dcp.FileSystemReader):
    """The library's own would run any code in the index. It reads the tensors themselves with `weights_only`."""

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return _Unpickler(file).load()


def load(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """In place. Each rank reads its own shards by itself, however they were sharded when saved."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is loading in one process
            reader = _Reader(folder)
            stored = reader.read_metadata().state_dict_metadata  # the library would hide a failure's cause
            # A head that the checkpoint lacks was the embedding when it was saved.
            heads = {
                name: each for name, each in tensors.items() if name.endswith("/lm_head.weight") and name not in stored
            }
            dcp.load(
                {name: tensors[name] for name in tensors if name not in heads}, storage_reader=reader, no_dist=True
            )
            for name, head in heads.items():
                head.copy_(tensors[name.replace("lm_head", "model.embed_tokens")])
    except pickle.UnpicklingError as error:
        raise InputError(
            f"checkpoint {folder} cannot be loaded ({_cause(error)}): remove it to use the one before"
        ) from None
    except (Exception, dcp.CheckpointException) as error:
        raise RunError(
            f"checkpoint {folder} was not loaded ({_cause(error)}), though its checksums are right: keep it, mend "
            "that cause, and run the same command again"
        ) from None


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    # That is how torch.save reports any failed write.
    return "a write failed: is the disk full?" if "unexpected pos" in str(error) else first_line(error)


class Saver:
    """Writes one checkpoint at a time in the background, with collectives on a group of its own."""

    def __init__(self, store: CheckpointStore, world: World, keep: int) -> None:
        self._store = store
        self._world = world
        self._keep = keep
        self._group = dist.new_group(backend="gloo")
        self._saving = Future[None]()
        self._saving.set_result(None)

    def start(self, state: RunState, tensors: Mapping[str, Tensor], samples: Mapping[int, Completion]) -> None:
        """The tensors must be copies on the host, and the last save must have been waited for."""
        self._saving = Future()
        arguments = state, tensors, samples, self._saving
        threading.Thread(target=self._save, args=arguments, name="saver", daemon=True).start()

    def check(self) -> None:
        if self._saving.done():
            self.wait()

    def wait(self) -> None:
        self._saving.result()

    def close(self) -> None:
        wait([self._saving], _PARTING_SECONDS)

    def _save(
        self, state: RunState, tensors: Mapping[str, Tensor], samples: Mapping[int, Completion], outcome: Future[None]
    ) -> None:
        folder = self._store.path(state.step, ".partial")
        rank = self._world.rank
        try:
            # One writer thread and no copying ahead, so that nothing here touches the GPU.
            writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
            dcp.save(dict(tensors), storage_writer=writer, process_group=self._group)
            everyones: list[Any] = [None] * self._world.size
            dist.all_gather_object(everyones, {f.name: checksum(f) for f in folder.glob(f"__{rank}_*")}, self._group)
            if rank == 0:
                if samples:
                    write_samples(folder, samples)
                self._store.commit(state, {name: sums for each in everyones for name, sums in each.items()}, self._keep)
            dist.all_reduce(torch.zeros(1), group=self._group)  # no rank leaves before the commit
            outcome.set_result(None)
        except (Exception, dcp.CheckpointException) as error:
            shutil.rmtree(folder, ignore_errors=True)
            remedy = "the earlier ones are whole, so mend that and run the same command again"
            outcome.set_exception(
                RunError(f"the checkpoint of step {state.step} was not saved ({_cause(error)}); {remedy}")
            )
