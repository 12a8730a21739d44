"""The vLLM backend, driven step by step. A process can hold only one, because vLLM's sleep allocator is a singleton."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from vllm import LLM, SamplingParams
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.inputs import tokens_input
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.platforms import current_platform
from vllm.v1.engine import FinishReason

from tango_fast.engines.spec import PREFILL_TOKENS, EngineOutput, EngineSpec, StopTexts, with_decoding_graphs
from tango_fast.model.find import write_text_model_config
from tango_fast.model.info import ModelInfo, StoredNames
from tango_fast.records import Completion, Request

_TRANSFER_BACKEND = "tango_bucket"


@dataclass
class _Weights(WeightTransferUpdateInfo):
    tensors: Iterable[tuple[str, Tensor]]


class _InProcessTransfer(WeightTransferEngine):
    """A weight transfer whose updates carry the tensors themselves, since vLLM's worker lives in this process."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = _Weights

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _Weights) -> None:
        # A layerwise reload keeps its inputs until the layer is complete, and by then the bucket is refilled.
        self.model.load_weights((name, tensor.to(self.device, copy=True)) for name, tensor in update_info.tensors)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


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
        if not gpu:
            load_cpu_kernels()
        source = spec.source
        # vLLM's multimodal classes import image libraries and need a processor, so it receives only the text model.
        unwrapped = source.wrapped and spec.devices == 1
        reads_files = spec.from_files and not unwrapped
        self._stored_names = StoredNames({}) if unwrapped else source.stored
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
            "hf_overrides": _config_overrides(source.config, source.wrapped and not unwrapped),
            "language_model_only": source.wrapped and not unwrapped,
        }
        loading: dict[str, Any] = {"tensor_parallel_size": spec.devices}
        if not reads_files:
            WeightTransferEngineFactory.register_engine(_TRANSFER_BACKEND, _InProcessTransfer)
            loading = {
                "load_format": "dummy",
                "enable_sleep_mode": gpu,
                "weight_transfer_config": {"backend": _TRANSFER_BACKEND},
            }
        self._llm = LLM(
            model=str(write_text_model_config(source.config) if unwrapped else source.folder),
            dtype=str(spec.dtype).removeprefix("torch."),
            skip_tokenizer_init=True,
            distributed_executor_backend="uni" if spec.devices == 1 else "mp",
            generation_config="vllm",  # This ignores the model's own top-k and penalties.
            logprobs_mode="processed_logprobs",  # The default log-probs ignore the temperature.
            max_model_len=spec.max_length,
            max_num_seqs=spec.max_sequences,
            kv_cache_memory_bytes=spec.cache_bytes,
            **{**defaults, **loading, **with_decoding_graphs(spec.vllm_options, spec.max_sequences)},
        )
        if not reads_files:
            self._llm.init_weight_transfer_engine({"init_info": {}})
            self.sleep()
        if spec.from_files and unwrapped:
            self.start_load()
            names = ModelInfo(source.config).parameters
            self.load((name, source.read(name).to(spec.device, spec.dtype)) for name in names)
            self.finish_load()

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # This also clears the prefix cache, which a weight update alone does not.

    def start_load(self) -> None:
        self._llm.wake_up(["weights"])
        self._llm.start_weight_update()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._llm.update_weights({"update_info": {"tensors": self._stored_names.as_stored(weights)}})

    def finish_load(self) -> None:
        self._llm.finish_weight_update()
        self._llm.wake_up(["kv_cache"])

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


def _config_overrides(config: PreTrainedConfig, wrapped: bool) -> dict[str, Any]:
    """Return the `hf_overrides` that make vLLM build the same model as the trainer."""
    # This follows the stored weights, which config.json may contradict.
    tied = {"tie_word_embeddings": config.tie_word_embeddings}
    text = dict(tied)
    rope = ModelInfo(config).ropes[0]
    # Ministral scales its queries, and vLLM reads that setting only from this key.
    if rope.get("llama_4_scaling_beta"):
        text["llama_4_scaling"] = {
            "beta": rope["llama_4_scaling_beta"],
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
    return tied | {"text_config": text} if wrapped else text


def load_cpu_kernels() -> None:
    """Load vLLM's CPU kernels, falling back on the AVX2 ones.

    On an AVX-512 processor vLLM overlooks a build that has only AVX2 kernels, though they run there.
    """
    current_platform.import_kernels()
    avx2 = find_spec("vllm._C_AVX2")
    if avx2 and not hasattr(torch.ops._C, "init_cpu_memory_env"):
        print("using vLLM's AVX2 kernels, the only ones in this build")
        torch.ops.load_library(avx2.origin)
