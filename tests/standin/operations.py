"""A dispatch mode passes the notes on to results, also in a backward pass, and refuses what a GPU would."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from standin import nccl
from standin.storages import allocated, allocations, is_pinned, note_of, on_device, process, tensors_in, use
from standin.streams import HOST, DeviceError, counts, host_waits, thread

_ALLOCATES = ("empty", "new_empty")
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((args, kwargs))
            if any(map(is_traceable_wrapper_subclass, inputs)):
                return NotImplemented  # it comes back with the inner tensors
            if torch.is_inference_mode_enabled() and func._can_decompose():  # else autograd has taken it apart
                with self:
                    return func.decompose(*args, **kwargs)
            name = func._schema.name.split("::")[1]
            faked = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
            if faked or func.is_view or func.namespace in ("profiler", "c10d") or name in ("set_", "wait_tensor"):
                return func(*args, **kwargs)
            place = _check(func, name, inputs, args, kwargs)
            result = func(*args, **kwargs)
            if place:
                _place_new(tensors_in(result), inputs, place, written=not name.startswith(_ALLOCATES))
            return result


def _place_new(results, inputs, place, written):
    old = {id(note_of(tensor)) for tensor in inputs}
    for tensor in results:
        note = note_of(tensor)
        if id(note) in old or tensor.is_meta:
            continue
        note.device = place == "device"
        note.pinned = place == "pinned"
        note.expandable = "expandable_segments:True" in process.allocator
        if note.device:
            allocations.add(tensor.untyped_storage())
            if process.peak is not None:
                process.peak = max(process.peak, allocated())
        if written:
            note.writes[thread.stream] = note.uses[thread.stream] = thread.stream.seen[thread.stream]


def _check(func, name, inputs, args, kwargs):
    """Returns where new results belong: "device", "pinned", or None for ordinary host memory."""
    declared = func._schema.arguments
    named = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = tensors_in([named.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write])
    device = any(map(on_device, inputs)) if inputs else thread.beside
    if not inputs or name.endswith("_like") or name.startswith("new_"):  # they read no values
        device = device if thread.asked is None else thread.asked
        inputs = []
    if name in ("copy_", "_to_copy"):
        source = args[1] if name == "copy_" else args[0]
        to_device = on_device(args[0]) if written or thread.asked is None else thread.asked
        if to_device != on_device(source) and not source.is_meta and named.get("device") != torch.device("meta"):
            return _transfer(name, source, written, to_device, named.get("non_blocking", False))
    if not device:
        use(name, inputs, written, HOST)
        return None
    indices = tensors_in(named.get("indices")) if name.lstrip("_").startswith("index") else []
    for tensor in inputs:
        scalar = not tensor.ndim and name not in ("cat", "stack") and not any(tensor is each for each in written)
        if not (on_device(tensor) or scalar or any(tensor is index for index in indices)):
            raise DeviceError(f"{name} expected all tensors on cuda, but one of shape {tuple(tensor.shape)} is not")
    if func.namespace == "_c10d_functional" and "group_name" in named:
        nccl.collective(name, named["group_name"], inputs)
    elif not name.startswith(_ALLOCATES):
        counts["launches"] += 1
        use(name, list(filter(on_device, inputs)), written, thread.stream)
    if _needs_values(func, indices, named):
        host_waits(thread.stream)
    return "device"


def _needs_values(func, indices, named):
    """Whether the host must read the operation's result to know its shape."""
    if indices:
        return any(index.dtype == torch.bool or not on_device(index) for index in indices)
    return _NEEDS_VALUES.intersection(func.tags) and named.get("output_size") is None


def _transfer(name, source, written, up, non_blocking):
    counts["uploads" if up else "downloads"] += 1
    use(name, [source], written, thread.stream)
    in_background = non_blocking and all(map(is_pinned, [source] if up else written))
    if not in_background:
        counts["blocking copies"] += 1
        host_waits(thread.stream)
    if up:
        return "device"
    return "pinned" if in_background else None
