"""The code that runs in vLLM's workers, of which there is one for each device of an engine.

An engine on one device has its worker in the engine's own process. With tensor parallelism each worker is a child of
that process, and imports this module because it is named as the `worker_extension_cls`.
"""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.platforms import current_platform

from tango_fast.engines.spec import WeightReader
from tango_fast.model.info import StoredNames
from tango_fast.runtime.signals import STOP_SIGNALS

TRANSFER_BACKEND = "tango_bucket"
_COLLECTIVE_METHODS = ("execute_model", "sample_tokens", "update_weights", "finish_weight_update")


@dataclass
class _Weights(WeightTransferUpdateInfo):
    read: WeightReader
    names: StoredNames


class _ReaderTransfer(WeightTransferEngine):
    """A weight transfer in which each worker reads whole tensors by itself, and vLLM keeps that worker's slices."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = _Weights

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _Weights) -> None:
        weights = update_info.names.as_stored(update_info.read(get_tensor_model_parallel_rank()))
        # With FP8, vLLM keeps these inputs until their layer is complete, and by then the bucket is refilled.
        dtype = self.model_config.dtype
        self.model.load_weights((name, tensor.to(self.device, dtype, copy=True)) for name, tensor in weights)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


class WorkerExtension:
    """The class that vLLM mixes into each worker."""

    def init_worker_extension(self) -> None:
        """Tie the life of a worker that has a process of its own to its engine's. vLLM calls this at the start."""
        if not multiprocessing.parent_process():
            return
        # vLLM's workers exit on SIGTERM, which Slurm sends to every process while the ranks still need their engines.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        threading.Thread(target=_exit_with_parent, name="parent watcher", daemon=True).start()
        if get_tensor_model_parallel_rank():
            for name in _COLLECTIVE_METHODS:
                setattr(self, name, _exiting_on_error(getattr(self, name)))


def _exiting_on_error(method: Callable[..., object]) -> Callable[..., object]:
    """Return the method, changed so that an error in it ends this process, and with it the engine.

    vLLM only logs an error in a pass of any worker but the first. That worker would then join the next all-reduces
    with stale inputs, and the first would go on sampling from wrong logits.
    """

    def call(*args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
            os._exit(1)

    return call


def _exit_with_parent() -> None:
    """End this process as soon as its parent has ended.

    vLLM's own shutdown cannot interrupt an all-reduce with a dead peer, and it stalls on a GPU while the engine sleeps.
    Linux's parent-death signal would not do, since vLLM starts its GPU workers from threads that end at once.
    """
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _load_cpu_kernels() -> None:
    """Load vLLM's CPU kernels, falling back on the AVX2 ones.

    On an AVX-512 processor vLLM overlooks a build that has only AVX2 kernels, though they run there.
    """
    current_platform.import_kernels()
    avx2 = find_spec("vllm._C_AVX2")
    if avx2 and not hasattr(torch.ops._C, "init_cpu_memory_env"):
        print("using vLLM's AVX2 kernels, the only ones in this build")
        torch.ops.load_library(avx2.origin)


# vLLM needs both of these before it builds a worker, and offers no earlier hook than this import.
WeightTransferEngineFactory.register_engine(TRANSFER_BACKEND, _ReaderTransfer)
if current_platform.is_cpu():
    _load_cpu_kernels()
