"""The vLLM backend, driven step by step. A process can hold only one, because vLLM's sleep allocator is a singleton."""

import multiprocessing.connection
import os
import re
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedConfig
from vllm import LLM, SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine import FinishReason

from tango_fast.engines.spec import (
    PREFILL_TOKENS,
    EngineOutput,
    EngineSpec,
    StopTexts,
    WeightReader,
    with_compilation_defaults,
)
from tango_fast.engines.vllm_worker import TRANSFER_BACKEND, WorkerExtension
from tango_fast.model.find import write_text_model_config
from tango_fast.model.info import ModelInfo, StoredNames
from tango_fast.records import Completion, Request


@dataclass
class _Sequence:
    key: int
    stop: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class VllmEngine:
    """An `EngineBackend` that adds requests to vLLM's engine core and steps it directly."""

    def __init__(self, spec: EngineSpec) -> None:
        gpu = spec.device.type == "cuda"
        source = spec.source
        # vLLM's multimodal classes import image libraries and need a processor, so it receives only the text model.
        reads_files = spec.from_files and not source.wrapped
        self._stored_names = StoredNames({}) if source.wrapped else source.stored
        self._stop_ids = list(source.stop_ids)
        self._stops = StopTexts(source)
        self._live: dict[str, _Sequence] = {}  # The keys are vLLM's request ids.
        defaults = {
            "enable_prefix_caching": True,
            "max_num_batched_tokens": max(PREFILL_TOKENS, spec.max_sequences),
            "gpu_memory_utilization": 0.05,  # This sizes nothing, but vLLM checks at start-up that this share is free.
            "enforce_eager": not gpu,
            # The stats count the accepted draft tokens.
            "disable_log_stats": "speculative_config" not in spec.vllm_options,
            "config_format": "hf",  # Mistral's folders also hold a config in Mistral's own format.
            "hf_overrides": _config_overrides(source.config),
        }
        loading: dict[str, Any] = {}
        if not reads_files:
            loading = {
                "load_format": "dummy",
                "enable_sleep_mode": gpu,
                "weight_transfer_config": {"backend": TRANSFER_BACKEND},
            }
        self._llm = LLM(
            model=str(write_text_model_config(source.config) if source.wrapped else source.folder),
            dtype=str(spec.dtype).removeprefix("torch."),
            skip_tokenizer_init=True,
            tensor_parallel_size=spec.devices,
            distributed_executor_backend="uni" if spec.devices == 1 else "mp",
            worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
            generation_config="vllm",  # This ignores the model's own top-k and penalties.
            logprobs_mode="processed_logprobs",  # The default log-probs ignore the temperature.
            max_model_len=spec.max_length,
            max_num_seqs=spec.max_sequences,
            kv_cache_memory_bytes=spec.cache_bytes,
            **{**defaults, **loading, **with_compilation_defaults(spec.vllm_options, spec.max_sequences)},
        )
        if spec.devices > 1:
            _unlink_message_queues()
            threading.Thread(target=_exit_with_any_worker, name="worker watcher", daemon=True).start()
        if not reads_files:
            self._llm.init_weight_transfer_engine({"init_info": {}})
            self.sleep()
        if spec.from_files and source.wrapped:
            self.start_load()
            self.load(spec.read_files)
            self.finish_load()

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # This also clears the prefix cache, which a weight update alone does not.

    def start_load(self) -> None:
        self._llm.wake_up(["weights"])
        self._llm.start_weight_update()

    def load(self, read: WeightReader) -> None:
        self._llm.update_weights({"update_info": {"read": read, "names": self._stored_names}})

    def finish_load(self) -> None:
        self._llm.finish_weight_update()
        self._llm.wake_up(["kv_cache"])

    def synchronize(self) -> None:
        self._llm.collective_rpc("synchronize_device")

    def add(self, key: int, request: Request) -> None:
        """Queue a request in vLLM. `step` returns its completion under this key."""
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            max_tokens=request.max_tokens,
            stop_token_ids=self._stop_ids,
            ignore_eos=True,  # Only the stop ids end a sample.
            logprobs=0,
            detokenize=False,
        )
        engine = self._llm.llm_engine
        prompt = tokens_input(request.prompt.tolist())
        processed = engine.input_processor.process_inputs(str(key), prompt, parameters, supported_tasks=("generate",))
        engine.input_processor.assign_request_id(processed)
        engine.engine_core.add_request(processed)
        self._live[processed.request_id] = _Sequence(key, request.stop)

    def step(self) -> EngineOutput:
        """Run one step of vLLM's engine core, and return the requests that finished.

        This reads the core's raw outputs, because vLLM's output processor would build objects for every token, on the
        thread that drives the GPU.
        """
        core = self._llm.llm_engine.engine_core
        outputs = core.get_output()
        finished = []
        for output in outputs.outputs:
            sample = self._live[output.request_id]
            if output.finish_reason not in (None, FinishReason.STOP, FinishReason.LENGTH):
                raise RuntimeError(f"vLLM ended a request with {output.finish_reason}")
            seen = len(sample.tokens)
            sample.tokens += output.new_token_ids
            if output.new_token_ids:
                sample.logprobs += output.new_logprobs.logprobs[: len(output.new_token_ids), 0].tolist()
            # With speculation a pass gives several tokens, and the stop text may end at any of them.
            cut = self._stops.cut(sample.stop, sample.tokens, seen)
            if cut is None and not output.finished:
                continue
            if not output.finished:
                core.abort_requests([output.request_id])
            del self._live[output.request_id]
            truncated = cut is None and output.finish_reason == FinishReason.LENGTH
            tokens = np.array(sample.tokens[:cut], np.int32)
            finished.append((sample.key, Completion(tokens, np.array(sample.logprobs[:cut], np.float32), truncated)))
        stats = outputs.scheduler_stats and outputs.scheduler_stats.spec_decoding_stats
        return (
            EngineOutput(finished, stats.num_draft_tokens, stats.num_accepted_tokens)
            if stats
            else EngineOutput(finished)
        )


def _unlink_message_queues() -> None:
    """Remove the names of the queues in /dev/shm, which every worker has opened, so that no kill can leave them."""
    for pid in (os.getpid(), *(worker.pid for worker in multiprocessing.active_children())):
        for path in re.findall(rb"/dev/shm/psm_\w+", Path(f"/proc/{pid}/maps").read_bytes()):
            Path(path.decode()).unlink(missing_ok=True)


def _exit_with_any_worker() -> None:
    """Wait until one of vLLM's worker processes ends, and then end this process in the same way.

    The rank then learns of it at once, as of any dead engine. vLLM itself would say nothing until its next command.
    """
    workers = multiprocessing.active_children()
    ready = multiprocessing.connection.wait([worker.sentinel for worker in workers])
    ended = next(worker for worker in workers if worker.sentinel in ready)
    ended.join()
    status = ended.exitcode or 1
    print(f"{ended.name} ended with status {status}, so its engine ends too", flush=True)
    if status < 0:
        os.kill(os.getpid(), -status)
    os._exit(max(1, status))


def _config_overrides(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the `hf_overrides` that make vLLM build the same model as the trainer."""
    # This follows the stored weights, which config.json may contradict.
    overrides = {"tie_word_embeddings": config.tie_word_embeddings}
    rope = ModelInfo(config).ropes[0]
    # Ministral scales its queries, and vLLM reads that setting only from this key.
    if rope.get("llama_4_scaling_beta"):
        overrides["llama_4_scaling"] = {
            "beta": rope["llama_4_scaling_beta"],
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
    return overrides
