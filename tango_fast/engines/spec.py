"""What an engine is told at its start, and what each kind of engine must do."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tango_fast.config.schema import Config, EngineConfig, Role
from tango_fast.model.source import ModelSource
from tango_fast.plan import RolePlan
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import Compute

EngineKind = Literal["vllm", "torch"]
PREFILL_TOKENS = 8192  # in one step of an engine; it bounds the step's memory and time


# From this many live sequences to that many: tokens drafted. They are nearly free while a pass has under about 250.
DRAFTS = ((1, 16, 15), (17, 32, 7), (33, 64, 3), (65, 128, 1), (129, 2**16, 0))
# How often the draft at each place is accepted: a little less than in benchmarks/drafts.py's replay of real solutions.
ACCEPTANCE = (0.37, 0.17, 0.09, 0.05, 0.035, 0.025, 0.02, *[0.005] * 8)

_TOKEN_GRAPH_SIZES = {"cudagraph_capture_sizes", "max_cudagraph_capture_size"}  # vLLM refuses these beside ours


def longest_draft(settings: EngineConfig) -> int:
    return settings.vllm.get("speculative_config", {}).get("num_speculative_tokens", len(ACCEPTANCE))


def vllm_options(settings: EngineConfig) -> dict[str, Any]:
    options = dict(settings.vllm)
    if settings.fp8:
        options["quantization"] = "fp8_per_tensor"  # quantised as it loads
    if settings.speculation is True:
        options["speculative_config"] = {
            "method": "suffix",
            "num_speculative_tokens": len(ACCEPTANCE),
            "num_speculative_tokens_per_batch_size": list(DRAFTS),
        } | options.get("speculative_config", {})
    return options


def with_decoding_graphs(options: Mapping[str, Any], max_sequences: int) -> dict[str, Any]:
    """Has vLLM capture a CUDA graph for every decoding pass, drafts included. Its own default ends at 512 tokens."""
    compilation = options.get("compilation_config", {})
    if isinstance(compilation, int):
        compilation = {"mode": compilation}
    if _TOKEN_GRAPH_SIZES & {*options, *compilation}:
        return dict(options)
    return {**options, "compilation_config": {"max_decode_cudagraph_capture_requests": max_sequences} | compilation}


@dataclass(frozen=True)
class EngineSpec:
    kind: EngineKind
    source: ModelSource
    device: torch.device
    dtype: torch.dtype
    max_length: int  # prompt and response together
    max_sequences: int
    cache_bytes: int
    threads: int = 1  # on a CPU, vLLM keeps the number that it starts with
    timeout: float = 300.0  # seconds of silence while it has work; three times as many at its start
    vllm_options: Mapping[str, Any] = field(default_factory=dict)
    from_files: bool = False  # it reads the model's own weights and never sleeps
    devices: int = 1  # such an engine may be split over this many, from `device` on

    @staticmethod
    def of(
        config: Config, role: Role, kind: EngineKind, source: ModelSource, compute: Compute, plan: RolePlan
    ) -> "EngineSpec":
        sizes = config.roles[role].max_length, plan.live_requests, int(plan.cache_gib * 2**30)
        options = vllm_options(config.engine)
        return EngineSpec(
            kind, source, compute.device, compute.dtype, *sizes, timeout=config.run.timeout, vllm_options=options
        )


class Pass(NamedTuple):
    """What one pass through the model gave."""

    finished: list[tuple[int, Completion]]
    drafted: int = 0  # tokens
    accepted: int = 0


class EngineBackend(Protocol):
    """Starts asleep, unless `from_files`. Waking is `start_load`, `load` for every weight, then `finish_load`."""

    def add(self, key: int, request: Request) -> None: ...

    def step(self) -> Pass: ...

    def sleep(self) -> None:
        """Give up the weights and all caches. No request may be unfinished."""

    def start_load(self) -> None: ...

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The tensors are overwritten as soon as this returns."""

    def finish_load(self) -> None: ...


class StopTexts:
    """Ends a sample at a piece of text. vLLM's own stop strings would turn every token and log-prob into text."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._pieces: dict[int, str] = {}

    def cut(self, stop: str, tokens: Sequence[int], seen: int) -> int | None:
        """The length at which a token after the first `seen` completes the text. Most need no decoding."""
        if stop:
            for length in range(seen + 1, len(tokens) + 1):
                if stop[-1] in self._piece(tokens[length - 1]):
                    tail = list(tokens[max(0, length - 1 - len(stop)) : length])
                    if stop in self._tokenizer.decode(tail, skip_special_tokens=False):
                        return length
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return self._source.tokenizer().backend_tokenizer

    def _piece(self, token: int) -> str:
        if token not in self._pieces:
            self._pieces[token] = self._tokenizer.decode([token], skip_special_tokens=False)
        return self._pieces[token]
