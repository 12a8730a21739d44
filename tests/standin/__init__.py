"""A stand-in "cuda" device for the CPU build of torch. Call `install()` before importing the trainer.

Every tensor stays a CPU tensor, and a note on its storage says where it is supposed to be. The stand-in refuses what
a GPU would refuse or get wrong: mixed devices, a missing wait for a stream, freed storage, a host pointer given to
Triton or NCCL, wrong types for varlen attention or `addmm`, and IPC of an expandable segment. It shows no speed, real
kernel, CUDA graph or sleep allocator. It cannot be undone, so its tests run in processes of their own.

    streams.py      streams and events, which keep clocks; the counts of launches, copies and host waits
    storages.py     the notes, and the check for races
    operations.py   what torch's operations do with the notes
    calls.py        what Python sees of them
    kernels.py      varlen attention as a formula, and Triton's interpreter
    nccl.py         gloo in NCCL's place
    device.py       `torch.cuda`: the card, its memory, and IPC
"""

import atexit
import os
import pickle
import shutil
import tempfile
from importlib.util import find_spec

from standin import calls, device, kernels, nccl


def install(gpus=2):
    """For the rest of this process, its threads and the trainer's child processes."""
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda:0"  # for TRL, which would ask torch's C++ for an accelerator
    if device.FOLDER not in os.environ:
        os.environ[device.FOLDER] = tempfile.mkdtemp(prefix="standin-")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(gpus)))
        atexit.register(shutil.rmtree, os.environ[device.FOLDER])
    import torch._dynamo  # noqa: F401  # it looks for a real GPU as it is imported

    kernels.install()
    device.install()
    nccl.install()
    _fit_the_trainer()
    calls.install()


def _busy(name):
    if str(name).startswith("cuda"):
        raise device.DeviceError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    return False


def _child(connection, pickled):
    install()
    target, arguments = pickle.loads(pickled)
    if device.refuses("sharing"):  # In exclusive compute mode, the parent's context is the only one.
        calls.names_the_device = _busy
    target(connection, *arguments)


def _fit_the_trainer():
    """Children get the stand-in too, the host is a GPU machine's, and start-up checks shrink. No branch changes."""
    from tango_fast.checks import engine as engine_check
    from tango_fast.checks import numerics as selfcheck
    from tango_fast.config.schema import Config
    from tango_fast.runtime import devices, distributed, processes

    start = processes.Worker.__init__

    def start_with_standin(worker, target, *args, **kwargs):
        given = [each for arg in args for each in getattr(getattr(arg, "function", None), "args", ())]
        on_cpu = any(isinstance(each, Config) and each.run.device == "cpu" for each in given)  # as a warm start is
        if on_cpu or target.__module__.startswith("tango_fast.grading"):  # graders never import torch
            start(worker, target, *args, **kwargs)
        else:
            start(worker, _child, pickle.dumps((target, args)), **kwargs)

    processes.Worker.__init__ = start_with_standin
    devices.host_memory_bytes = lambda: 256 * 2**30  # the plan allows for the size of real CUDA processes
    if os.environ.get("STANDIN_WITHOUT_LIGER"):  # interpreting it takes a tenth of a second a token
        devices.find_spec = lambda name: None if name == "liger_kernel" else find_spec(name)
    devices._MATMUL_SIDE["cuda"] = 64
    distributed._PROBE_BYTES["cuda"] = 2**22
    selfcheck._VOCABULARY = 5000
    engine_check._SAMPLES = engine_check._LENGTH = 8
    engine_check._SOLO_SAMPLES = 1
    selfcheck._TEMPLATE = 3
    selfcheck._LENGTHS = {2: (1, 4), 1: (3, 2)}
