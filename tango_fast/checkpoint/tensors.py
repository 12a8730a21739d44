"""Loads tensors from a torch.distributed.checkpoint folder, on any number of ranks, without running its code."""

import pickle
import socket
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from tango_fast.errors import InputError, TransientError, first_line

_METADATA = ("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata")
# BytesStorageMetadata is left out, because torch would unpickle the bytes that it describes.
_ALLOWED_CLASSES = {
    "torch.distributed.checkpoint.metadata": {*_METADATA, "TensorProperties", "_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata refers to {module}.{name}, which is never run")
        return super().find_class("pathlib" if name == "PosixPath" else module, name)


class _SafeReader(dcp.FileSystemReader):
    """A reader that unpickles only known classes from `.metadata`, where torch's own reader would run any code.

    The tensors need no such guard, because torch reads them with `weights_only`.
    """

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        return self._metadata

    @cached_property
    def _metadata(self) -> dcp.Metadata:
        """The metadata, which lists every rank's part of every tensor, and so is too slow to read for each tensor."""
        with Path(self.path, ".metadata").open("rb") as file:
            return _RestrictedUnpickler(file).load()


def load(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill the given tensors in place from a checkpoint.

    Each rank reads its shards without any collective, however the tensors were sharded when they were saved. Besides
    its own shards, it holds one saved shard of one tensor at a time.
    """
    _fill(_SafeReader(folder), tensors)


def tensor_reader(folder: Path) -> Callable[[str, tuple[int, ...]], Tensor]:
    """Return a function that reads one complete tensor from a checkpoint into host memory, given its name and shape."""
    reader = _SafeReader(folder)

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.empty(shape, device="cpu")
        _fill(reader, {name: tensor})
        return tensor

    return read


def _fill(reader: _SafeReader, tensors: Mapping[str, Tensor]) -> None:
    # torch warns that it is loading in a single process, which is intended.
    with _explain_errors(Path(reader.path)), warnings.catch_warnings(action="ignore", category=UserWarning):
        stored = reader.read_metadata().state_dict_metadata
        # If the checkpoint lacks an LM head, that head was tied to the embedding when it was saved.
        heads = [name for name in tensors if name.endswith("/lm_head.weight") and name not in stored]
        embeddings = {name.replace("lm_head", "model.embed_tokens"): tensors[name] for name in heads}
        others = {name: tensor for name, tensor in tensors.items() if name not in heads}
        for targets in filter(None, (others, embeddings)):
            dcp.load(targets, storage_reader=reader, no_dist=True)


@contextmanager
def _explain_errors(folder: Path) -> Iterator[None]:
    """Turn a failure to load a checkpoint into an error that says whether to remove the checkpoint or keep it."""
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
    with _explain_errors(folder):
        stored: dict[str, Any] = _SafeReader(folder).read_metadata().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in stored.items()}


def load_unsharded(folder: Path, roles: Collection[str], rank: int, ranks: int) -> dict[str, Tensor]:
    """Load this rank's share of the roles' tensors into host memory. The tensors are dealt out to ranks, not split."""
    shapes = stored_shapes(folder) if roles else {}
    names = sorted(name for name in shapes if name.partition("/")[0] in roles)
    tensors = {name: torch.empty(shapes[name], device="cpu") for name in names[rank::ranks]}
    if tensors:
        load(folder, tensors)
    return tensors


def root_cause(error: BaseException) -> BaseException:
    """Return the first failing rank's error if torch has wrapped it in a `CheckpointException`, or else `error`."""
    return next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
