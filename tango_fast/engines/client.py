"""A rank's handle on one engine process."""

import contextlib
import itertools
import socket
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import torch

from tango_fast.engines.compile_cache import CompileCache
from tango_fast.engines.server import DecodeReport, serve
from tango_fast.engines.shard import EngineGroup, EngineShard
from tango_fast.engines.spec import EngineSpec
from tango_fast.errors import RunError, TransientError
from tango_fast.records import Completion, Request
from tango_fast.runtime.files import node_folder
from tango_fast.runtime.processes import START_TIMEOUTS, STOPPED_SECONDS, Worker, env_without_torchrun, is_stopped
from tango_fast.runtime.progress import note_progress
from tango_fast.runtime.status import activity
from tango_fast.runtime.trace import Trace

# vLLM's sleep allocator refuses expandable segments, and the kernels' test interpreter is not for it.
_NOT_INHERITED = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "TRITON_INTERPRET")
# A Unix socket's path holds 107 bytes, and vLLM's workers name theirs with 36 characters in the temporary folder.
_LONGEST_SOCKET_FOLDER = 70
_CHILD_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A forked worker would keep the child's socket open.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # vLLM sets this too, but only after inductor has read it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Seeded requests never use it, and it would download or compile kernels.
    # FlashInfer's all-reduce would also compile kernels, and it sums in no fixed order.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "604800",  # `run.timeout` limits a pass instead.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def child_environment(device: torch.device, count: int = 1) -> dict[str, str]:
    """Return the environment variables for an engine process that sees only `count` GPUs, starting at `device`."""
    env = {name: value for name, value in env_without_torchrun().items() if name not in _NOT_INHERITED}
    if device.type == "cuda":
        visible = env.get("CUDA_VISIBLE_DEVICES")
        indices = range(device.index, device.index + count)
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[n] if visible else str(n) for n in indices)
        env["TRITON_CACHE_DIR"] = f"{env.get('TRITON_CACHE_DIR', node_folder() / 'triton')}/engine-{device.index}"
    if len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER:
        env.setdefault("VLLM_RPC_BASE_PATH", "/dev/shm")
    return env | _CHILD_SETTINGS


class Engine(EngineShard):
    """The client of one inference engine, which runs in a child process.

    The engine starts asleep, which means that it holds no weights and no cache. Requests may be submitted at any time,
    and wait while it is asleep or paused.
    """

    def __init__(self, name: str, spec: EngineSpec, group: EngineGroup | None, log: Path, trace: Trace) -> None:
        super().__init__(name, spec.source, group)
        self._spec = spec
        self._log = log
        self._trace = trace
        # On a GPU, vLLM chooses the number of threads.
        threads = {"OMP_NUM_THREADS": str(spec.threads)} if spec.device.type == "cpu" else {}
        env = child_environment(spec.device, spec.devices) | threads
        self._compile_cache = CompileCache() if spec.kind == "vllm" else None
        if self._compile_cache:
            env["VLLM_CACHE_ROOT"] = str(self._compile_cache.folder)
        in_child = replace(spec, device=torch.device(spec.device.type))
        self._worker = Worker(serve, in_child, log, env=env, has_subprocesses=spec.devices > 1)
        self._keys = itertools.count()
        self._futures: dict[int, Future[Completion]] = {}
        self._replies: SimpleQueue[None] = SimpleQueue()
        self._send_lock = threading.Lock()
        self._started = False
        self._running = False
        self._awaiting_reply = True  # The first reply says that the engine has started.
        self._reader = threading.Thread(target=self._read_messages, name=f"{name} reader", daemon=True)
        self._reader.start()

    def wait_until_started(self) -> None:
        """Block until the engine has started, and then share what vLLM compiled with later engines."""
        if not self._started:
            with activity(f"waiting for the {self._name} to start"):
                self._await_reply()
            self._started = True
            if self._compile_cache:
                self._compile_cache.share()

    def submit(self, request: Request) -> Future[Completion]:
        future = Future[Completion]()
        self.submit_all({request: future})
        return future

    def submit_all(self, futures: Mapping[Request, Future[Completion]]) -> None:
        requests = [(next(self._keys), request) for request in futures]
        self._futures.update((key, futures[request]) for key, request in requests)
        self._send("submit", requests)

    def resume(self, threads: int) -> None:
        self._running = True
        self._send("resume", threads)

    def close(self) -> None:
        self._worker.kill()
        self._reader.join()
        self._worker.connection.close()
        if self._compile_cache:
            self._compile_cache.close()

    def _call(self, *command: object) -> None:
        self.wait_until_started()
        self._running = False
        self._awaiting_reply = True
        self._send(*command)
        self._await_reply()

    def _send(self, *command: object) -> None:
        if self.failure and not self.on_failure:
            raise self.failure
        with self._send_lock, contextlib.suppress(OSError):  # The reader thread reports a dead child, with the cause.
            self._worker.connection.send(command)

    def _await_reply(self) -> None:
        if not self.failure:
            self._replies.get()
        if self.failure and not self.on_failure:
            raise self.failure

    def _receive(self) -> object:
        """Return the engine's next message. Raise `TimeoutError` if it hangs, or if a signal has stopped it."""
        silent_seconds = 0
        stopped_seconds = 0
        while not self._worker.connection.poll(1):
            silent_seconds = silent_seconds + 1 if self._awaiting_reply or (self._running and self._futures) else 0
            stopped_seconds = stopped_seconds + 1 if is_stopped(self._worker.process.pid) else 0
            if stopped_seconds > STOPPED_SECONDS:
                raise TimeoutError(f"hung: a signal had stopped it for {STOPPED_SECONDS:.0f} s, so it was killed")
            if silent_seconds > self._spec.timeout * (1 if self._started else START_TIMEOUTS):
                remedy = "if it is only slow, raise run.timeout"
                raise TimeoutError(f"hung: it was silent for {silent_seconds} s, so it was killed ({remedy})")
            if silent_seconds:  # The limit above covers this wait, so other ranks must not take it for a hang.
                note_progress()
        note_progress()
        return self._worker.connection.recv()

    def _read_messages(self) -> None:
        """Deliver completions and replies until the engine ends, then report why it did. This runs on a thread."""
        error_type: type[RunError] = TransientError
        try:
            while not isinstance(message := self._receive(), str):
                if isinstance(message, DecodeReport):
                    self._trace.record(self._name, "decode", message.start, message.end, ranks=self._spec.devices)
                    self.work += message.work
                    for key, completion in message.completions:
                        self._futures.pop(key).set_result(completion)
                else:
                    self._awaiting_reply = False
                    self._replies.put(None)
            cause = f"failed with {message}"
            if not self._started:  # vLLM refuses the model or its arguments, and would do so again.
                error_type = RunError
        except TimeoutError as error:
            self._worker.kill()
            cause = str(error)
        except (EOFError, OSError):
            cause = self._worker.describe_exit()
        self.failure = error_type(f"the {self._name} {cause}; see {self._log} from {socket.gethostname()}")
        self._replies.put(None)
        if self.on_failure:
            self.on_failure()
        while self._futures and not self.on_failure:
            self._futures.popitem()[1].set_exception(self.failure)
