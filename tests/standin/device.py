"""`torch.cuda`: cards of 80 GiB whose memory is shared between processes, and IPC through mapped files."""

import os
import tempfile
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.multiprocessing import reductions

from standin import nccl
from standin.storages import Note, allocated, allocations, names_the_device, note_of, plain, process, registered
from standin.streams import ALL, DeviceError, Event, Stream, host_waits, on_this_thread, thread

FOLDER = "STANDIN_FOLDER"  # the variable that names where a family of processes keeps its ledgers and mapped files
CARD = SimpleNamespace(name="stand-in", total_memory=80 * 2**30, major=9, minor=0, multi_processor_count=4)
memory = SimpleNamespace(fraction=1.0, retries=0)
_last_error = threading.local()


def refuses(what):
    """Return whether the machine is to refuse "pinning", "ipc export", "ipc import" or "sharing"."""
    return os.environ.get("STANDIN_REFUSES") == what


def _visible():
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",")


def _ledger(pid):
    return f"gpu{_visible()[process.index]}-{pid}"


def _allocated(*_):
    """This process's tensors, of which it also tells the other processes on its GPU."""
    size = allocated()
    with Path(os.environ[FOLDER], _ledger(os.getpid())).open("ab") as ledger:  # a sparse file: its size is the message
        ledger.truncate(size + len(nccl.state.buffers) * nccl.BUFFER_BYTES)
    return size


def _peak(*_):
    peak = process.peak or allocated()
    process.peak = None
    return peak


def _memory_info(*_):
    _allocated()
    ledgers = Path(os.environ[FOLDER]).glob(_ledger("*"))
    living = [path for path in ledgers if Path("/proc", path.name.rpartition("-")[2]).exists()]
    return CARD.total_memory - sum(path.stat().st_size for path in living), CARD.total_memory


def _synchronize(device=None):
    if getattr(_last_error, "code", 0):
        raise DeviceError("CUDA error: out of memory, left behind by cudaHostRegister")
    _allocated()
    host_waits(ALL)


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index >= len(_visible()):
        raise DeviceError(f"invalid device ordinal {index}")
    process.index = index
    process.initialised = True


def _export(tensor):
    """Moves the tensor into a mapped file. The device and the reference counter are where torch puts them."""
    note = note_of(tensor)
    if refuses("ipc export"):
        raise DeviceError("CUDA error: operation not supported")
    if not note.device or note.expandable:
        raise DeviceError("only device memory outside an expandable segment has an IPC handle")
    with plain():
        storage = tensor.untyped_storage()
        if not storage.filename:
            descriptor, path = tempfile.mkstemp(dir=os.environ[FOLDER])
            os.close(descriptor)
            storage = torch.UntypedStorage.from_file(path, True, storage.nbytes()).copy_(storage)
            storage.note = note
            allocations.add(storage)
            tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return _import, (
        storage.filename,
        storage.nbytes(),
        tensor.dtype,
        *layout,
        process.index,
        *[None] * 4,
        "counter",
        0,
    )


def _import(path, size, dtype, offset, shape, stride, device, *_):
    if refuses("ipc import"):
        raise DeviceError("CUDA error: invalid resource handle")
    storage = torch.UntypedStorage.from_file(path, True, size)
    storage.note = Note(device=names_the_device(device))
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride)


def _register(address, size, flags):
    """As in CUDA, a refusal stays this thread's last error, and fails its next call that checks for one."""
    if refuses("pinning"):
        _last_error.code = 2
        return 2
    registered.add(address)
    return 0


def _nothing(*_, **__):
    pass


def install():
    process.allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    runtime = SimpleNamespace(
        cudaHostRegister=_register,
        cudaHostUnregister=registered.discard,
    )
    vars(torch.cuda).update(
        manual_seed=_nothing,
        manual_seed_all=_nothing,
        check_error=_nothing,
        is_available=lambda: True,
        is_initialized=lambda: process.initialised,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: len(_visible()),
        current_device=lambda: process.index,
        set_device=_set_device,
        device=lambda device: nullcontext(names_the_device(device)),
        get_device_name=lambda device=None: CARD.name,
        get_device_capability=lambda device=None: (CARD.major, CARD.minor),
        get_device_properties=lambda device=None: CARD,
        memory_allocated=_allocated,
        memory_reserved=_allocated,
        max_memory_allocated=_peak,
        memory_stats=lambda device=None: {"reserved_bytes.all.peak": _peak(), "num_alloc_retries": memory.retries},
        reset_peak_memory_stats=lambda device=None: setattr(process, "peak", allocated()),
        empty_cache=_allocated,
        mem_get_info=_memory_info,
        set_per_process_memory_fraction=lambda fraction, device: setattr(memory, "fraction", fraction),
        cudart=lambda: runtime,
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: thread.stream,
        stream=lambda stream: on_this_thread(stream=stream or thread.stream),
        synchronize=_synchronize,
    )
    torch._C._accelerator_setAllocatorSettings = lambda text: setattr(process, "allocator", text)
    torch.UntypedStorage._release_ipc_counter_cuda = staticmethod(lambda handle, offset: None)
    reductions.reduce_tensor = _export
    reductions.rebuild_cuda_tensor = _import
