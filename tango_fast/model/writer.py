"""Writes a Hugging Face folder from a stream of tensors, with one safetensors shard in host memory at a time."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tango_fast.errors import RunError, first_line
from tango_fast.runtime.files import atomic_folder
from tango_fast.runtime.progress import note_progress, run_file_io

SHARD_BYTES = 5 * 10**9  # A tensor that is larger than this gets a shard to itself.
_STALLED_CLEAN_UP_SECONDS = 3.0


def write_model_folder(
    folder: Path, weights: Iterable[tuple[str, Tensor]], add_files: Callable[[Path], None], timeout: float
) -> None:
    """Write the named weights, and then call `add_files` with the unfinished folder to complete it.

    The folder appears only when it is complete. `weights` is iterated on the calling thread, so it may use collectives.
    Each file operation runs on another thread, and raises `TimeoutError` after `timeout` seconds without progress.
    """
    with _atomic_folder_with_timeout(folder, timeout) as unfinished:
        files: dict[Path, list[str]] = {}
        total_bytes = 0
        for shard in _fill_shards(weights):
            path = unfinished / f"shard-{len(files)}"  # Its final name includes the number of shards.
            try:
                run_file_io(partial(save_file, shard, path, {"format": "pt"}), timeout)
            except SafetensorError as error:
                raise RunError(
                    f"{folder} was not written ({first_line(error)}): fix that, and run the same command again"
                ) from None
            files[path] = list(shard)
            total_bytes += sum(tensor.nbytes for tensor in shard.values())
        run_file_io(partial(_name_shards, unfinished, files, total_bytes), timeout)
        run_file_io(partial(add_files, unfinished), timeout)


def _fill_shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield the weights on the host, one shard at a time. Asking for the next shard empties the previous one."""
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    for name, tensor in weights:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            shard_bytes = 0
        # A view, such as one expert of a stack, would keep the rest in memory, and safetensors may refuse it.
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        shard[name] = tensor.to("cpu", copy=is_view).contiguous()
        shard_bytes += tensor.nbytes
        note_progress()
    yield shard


def _name_shards(folder: Path, files: dict[Path, list[str]], total_bytes: int) -> None:
    """Give the shards their standard names, and write an index if there are several. `files` lists their tensors."""
    if len(files) == 1:
        next(iter(files)).rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, (path, names) in enumerate(files.items(), 1):
        final = path.rename(folder / f"model-{number:05d}-of-{len(files):05d}.safetensors")
        weight_map |= dict.fromkeys(names, final.name)
        note_progress()
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


@contextmanager
def _atomic_folder_with_timeout(folder: Path, timeout: float) -> Iterator[Path]:
    """Act as `atomic_folder`, but create, rename and remove the folder through `run_file_io`."""
    stack = ExitStack()
    unfinished = run_file_io(lambda: stack.enter_context(atomic_folder(folder)), timeout)
    try:
        yield unfinished
    except BaseException as error:
        note_progress()  # Otherwise the watchdog would add the wait for the removal to that for a stalled write.
        limit = min(timeout, _STALLED_CLEAN_UP_SECONDS) if isinstance(error, TimeoutError) else timeout
        with suppress(OSError):  # The next write of this folder removes what is left.
            run_file_io(partial(stack.__exit__, type(error), error, error.__traceback__), limit)
        raise
    run_file_io(stack.close, timeout)
