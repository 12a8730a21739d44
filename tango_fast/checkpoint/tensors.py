"""Loads tensors from torch.distributed.checkpoint, on any number of ranks."""

import pickle
import socket
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from tango_fast.errors import InputError, TransientError, first_line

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
    stored = stored_shapes(folder)
    # A head that the checkpoint lacks was the embedding when it was saved.
    heads = {name: head for name, head in tensors.items() if name.endswith("/lm_head.weight") and name not in stored}
    # The library warns that it is loading in one process.
    with _reporting_errors(folder), warnings.catch_warnings(action="ignore", category=UserWarning):
        others = {name: tensors[name] for name in tensors if name not in heads}
        dcp.load(others, storage_reader=_Reader(folder), no_dist=True)
        for name, head in heads.items():
            head.copy_(tensors[name.replace("lm_head", "model.embed_tokens")])


@contextmanager
def _reporting_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise InputError(
            f"checkpoint {folder} cannot be loaded ({first_line(error)}): remove it to use the one before"
        ) from None
    except (Exception, dcp.CheckpointException) as error:
        raise TransientError(
            f"checkpoint {folder} was not loaded on {socket.gethostname()} ({first_line(root_cause(error))}), though "
            "its checksums are right: keep it, fix that cause, and run the same command again"
        ) from None


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor in a checkpoint."""
    with _reporting_errors(folder):
        stored: dict[str, Any] = _Reader(folder).read_metadata().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in stored.items()}


def load_whole(folder: Path, roles: Collection[str], rank: int, ranks: int) -> dict[str, Tensor]:
    """Return this rank's share of the roles' tensors, each whole and on the host."""
    shapes = stored_shapes(folder) if roles else {}
    names = sorted(name for name in shapes if name.partition("/")[0] in roles)
    own = {name: torch.empty(shapes[name], device="cpu") for name in names[rank::ranks]}
    if own:
        load(folder, own)
    return own


def root_cause(error: BaseException) -> BaseException:
    """Return the first failing rank's own error, where the library has wrapped it."""
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
