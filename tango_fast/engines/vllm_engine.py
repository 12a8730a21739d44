"""vLLM, driven step by step. One engine a process: its sleep allocator is a singleton."""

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
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.platforms import current_platform
from vllm.v1.engine import FinishReason

from tango_fast.engines.spec import PREFILL_TOKENS, EngineSpec, Pass, StopTexts, with_decoding_graphs
from tango_fast.model.find import text_model_folder
from tango_fast.model.info import ModelInfo, StoredNames
from tango_fast.records import Completion, Request

_TRANSFER = "tango_bucket"


@dataclass
class _Weights(WeightTransferUpdateInfo):
    tensors: Iterable[tuple[str, Tensor]]


class _InProcessTransfer(WeightTransferEngine):
    """vLLM's worker lives in this process, so an update carries the tensors themselves."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = _Weights

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def start_weight_update(self) -> None:
        start_reload(self.model)

    def receive_weights(self, update_info: _Weights) -> None:
        # A layerwise reload keeps its inputs until the layer is whole, and by then the bucket is refilled.
        self.model.load_weights((name, tensor.to(self.device, copy=True)) for name, tensor in update_info.tensors)

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        pass


@dataclass
class _Sample:
    key: int
    stop: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        gpu = spec.device.type == "cuda"
        if not gpu:
            load_cpu_kernels()
        source = spec.source
        # vLLM's wrappers import image libraries and want a processor, so it is told of the text model alone.
        unwrapped = source.wrapped and spec.devices == 1
        reads_files = spec.from_files and not unwrapped
        self._layout = StoredNames({}) if unwrapped else source.stored
        self._stop_ids = list(spec.source.stop_ids)
        self._stops = StopTexts(spec.source)
        self._live: dict[str, _Sample] = {}  # by vLLM's name for the request
        defaults = {
            "enable_prefix_caching": True,
            "max_num_batched_tokens": max(PREFILL_TOKENS, spec.max_sequences),
            "gpu_memory_utilization": 0.05,  # sizes nothing, but start-up checks that this share is free
            "enforce_eager": not gpu,
            "disable_log_stats": "speculative_config" not in spec.vllm_options,  # they count the accepted drafts
            "config_format": "hf",  # Mistral's folders also have one of their own
            "hf_overrides": _config_overrides(source.config, source.wrapped and not unwrapped),
            "language_model_only": source.wrapped and not unwrapped,
        }
        weights: dict[str, Any] = {"tensor_parallel_size": spec.devices}
        if not reads_files:
            WeightTransferEngineFactory.register_engine(_TRANSFER, _InProcessTransfer)
            weights = {
                "load_format": "dummy",
                "enable_sleep_mode": gpu,
                "weight_transfer_config": {"backend": _TRANSFER},
            }
        self._llm = LLM(
            model=str(text_model_folder(source.config) if unwrapped else source.folder),
            dtype=str(spec.dtype).removeprefix("torch."),
            skip_tokenizer_init=True,
            distributed_executor_backend="uni" if spec.devices == 1 else "mp",
            generation_config="vllm",  # not the model's own top-k and penalties
            logprobs_mode="processed_logprobs",  # the default ones ignore the temperature
            max_model_len=spec.max_length,
            max_num_seqs=spec.max_sequences,
            kv_cache_memory_bytes=spec.cache_bytes,
            **{**defaults, **weights, **with_decoding_graphs(spec.vllm_options, spec.max_sequences)},
        )
        if not reads_files:
            self._llm.init_weight_transfer_engine({"init_info": {}})
            self.sleep()
        if spec.from_files and unwrapped:
            self.start_load()
            self.load(
                (name, source.read(name).to(spec.device, spec.dtype)) for name in ModelInfo(source.config).parameters
            )
            self.finish_load()

    def sleep(self) -> None:
        self._llm.sleep(level=2)  # this also clears the prefix cache, which a weight update alone does not

    def start_load(self) -> None:
        self._llm.wake_up(["weights"])
        self._llm.start_weight_update()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._llm.update_weights({"update_info": {"tensors": self._layout.as_stored(weights)}})

    def finish_load(self) -> None:
        self._llm.finish_weight_update()
        self._llm.wake_up(["kv_cache"])

    def add(self, key: int, request: Request) -> None:
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            seed=request.seed,
            max_tokens=request.max_tokens,
            stop_token_ids=self._stop_ids,
            ignore_eos=True,  # the stop ids alone decide
            logprobs=0,
            detokenize=False,
        )
        engine = self._llm.llm_engine
        prompt = {"prompt_token_ids": request.prompt.tolist()}
        checked = engine.input_processor.process_inputs(str(key), prompt, parameters, supported_tasks=("generate",))
        engine.input_processor.assign_request_id(checked)
        engine.engine_core.add_request(checked)
        self._live[checked.request_id] = _Sample(key, request.stop)

    def step(self) -> Pass:
        """It takes the core's own outputs. vLLM's output processor would build objects for every token, on the
        thread that drives the GPU."""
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
        drafts = outputs.scheduler_stats and outputs.scheduler_stats.spec_decoding_stats
        return Pass(finished, drafts.num_draft_tokens, drafts.num_accepted_tokens) if drafts else Pass(finished)


def _config_overrides(config: PreTrainedConfig, wrapped: bool) -> dict[str, Any]:
    tied = {"tie_word_embeddings": config.tie_word_embeddings}  # as its weights have it
    text = dict(tied)
    rope = ModelInfo(config).ropes[0]
    if rope.get("llama_4_scaling_beta"):  # Ministral's scaling of queries, which vLLM reads only from this table
        text["llama_4_scaling"] = {
            "beta": rope["llama_4_scaling_beta"],
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
    return tied | {"text_config": text} if wrapped else text


def load_cpu_kernels() -> None:
    """On an AVX-512 processor vLLM overlooks a build that has only AVX2 kernels, though they run there."""
    current_platform.import_kernels()
    avx2 = find_spec("vllm._C_AVX2")
    if avx2 and not hasattr(torch.ops._C, "init_cpu_memory_env"):
        print("using vLLM's AVX2 kernels, the only ones in this build")
        torch.ops.load_library(avx2.origin)
