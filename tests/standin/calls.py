"""A function mode tells Python what a tensor's note says, and turns "cuda" in its calls into the CPU."""

import threading

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from standin import nccl
from standin.operations import Operations
from standin.storages import is_pinned, names_the_device, note_of, on_device, plain, process, tensors_in, use
from standin.streams import HOST, DeviceError, on_this_thread


def _device_of(tensor):
    return torch.device("cuda", process.index) if on_device(tensor) else tensor.device


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (_device_of(args[0]), args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    was = on_device(tensor)
    cuda = was if device is None else names_the_device(device)
    with on_this_thread(asked=cuda):
        return tensor.to("cpu" if cuda else device, dtype, non_blocking, copy or cuda != was, memory_format=layout)


def _pin(tensor):
    if on_device(tensor):
        raise DeviceError("only host tensors can be pinned")
    pinned = tensor if is_pinned(tensor) else tensor.clone()
    note_of(pinned).pinned = True
    return pinned


def _on_the_host(func):
    def checked(tensor, *args, **kwargs):
        if on_device(tensor) and not kwargs.get("force"):
            raise DeviceError("can't convert a cuda tensor to numpy: use Tensor.cpu() first")
        tensor = _to(tensor, "cpu")
        use("numpy", [tensor], [], HOST)
        return func(tensor, *args, **kwargs)

    return checked


_METHODS = {
    Tensor.device.__get__: _device_of,
    Tensor.is_cuda.__get__: on_device,
    Tensor.is_cpu.__get__: lambda tensor: _device_of(tensor).type == "cpu",
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    Tensor.cuda: lambda tensor, device="cuda", non_blocking=False: _to(tensor, device, non_blocking=non_blocking),
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: is_pinned,
    Tensor.tolist: lambda tensor: _on_the_host(Tensor.tolist)(_to(tensor, "cpu")),
    Tensor.numpy: _on_the_host(Tensor.numpy),
    Tensor.__array__: _on_the_host(Tensor.__array__),
}


class _Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in _METHODS:
            return _METHODS[func](*args, **kwargs)
        if getattr(func, "__name__", "") in ("__get__", "__set__", "device", "_parse_to"):
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.OpOverload) and kwargs.get("device") == torch.device("cpu"):
            return func(*args, **kwargs)  # another dispatch mode passes on a call of C++'s, which sees only the CPU
        tensors = tensors_in((args, kwargs))
        if getattr(func, "__module__", "") == dist.distributed_c10d.__name__:
            nccl.collective(func.__name__, kwargs.get("group"), tensors)
            with plain():
                return func(*args, **kwargs)
        beside = any(map(on_device, tensors))
        asked = None if kwargs.get("device") is None else names_the_device(kwargs["device"])
        cuda = beside if asked is None else asked
        if kwargs.get("generator") and getattr(kwargs["generator"], "on_cuda", False) != cuda:
            raise DeviceError(f"{func.__name__} was given a generator of another device")
        pinned = kwargs.pop("pin_memory", False)
        if asked:
            kwargs["device"] = "cpu"
        if cuda and func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):  # made on the host, then copied
            trains = kwargs.pop("requires_grad", False)
            result = _to(func(*args, **kwargs), "cuda")
            return result.requires_grad_() if trains else result
        with on_this_thread(asked=asked, beside=beside):
            result = func(*args, **kwargs)
        return _pin(result) if pinned else result


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_cuda = names_the_device(device)
        return generator


def _enter_modes():
    torch._C._push_on_torch_function_stack(_Calls())
    torch._C._push_on_torch_dispatch_stack(Operations())


def _leave_modes():
    """Pop this thread's modes. Its C++ destructors would need the GIL for that, and abort if Python is exiting."""
    torch._C._pop_torch_dispatch_stack(None)
    torch._C._pop_torch_function_stack()


def install():
    backward = torch.autograd._engine_run_backward
    start_thread = threading.Thread._bootstrap_inner

    def backward_with_hooks_inside(*args, **kwargs):
        with _Calls():  # a function mode is off while it handles a call, and this call runs Python again
            return backward(*args, **kwargs)

    def start_thread_in_modes(thread):
        _enter_modes()
        try:
            start_thread(thread)
        finally:
            _leave_modes()

    torch.Generator = _Generator
    torch.autograd._engine_run_backward = backward_with_hooks_inside
    threading.Thread._bootstrap_inner = start_thread_in_modes
    # Saved tensors are compared with recomputed ones, from inside a call and from outside one.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"as": (x.shape, x.dtype, on_device(x))}
    _enter_modes()
