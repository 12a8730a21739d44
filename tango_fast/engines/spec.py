"""The settings that an engine starts with, and the interface that each kind of engine implements."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from tango_fast.config.schema import Config, EngineConfig, Role
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.plan import Plan
from tango_fast.records import Completion, Request
from tango_fast.runtime.devices import Compute

EngineKind = Literal["vllm", "torch"]
# Given the index of one of an engine's devices, this returns named weights for it. It is pickled for vLLM's workers.
WeightReader = Callable[[int], Iterable[tuple[str, Tensor]]]
PREFILL_TOKENS = 8192  # One engine step prefills about this many tokens at most, which bounds its memory and time.

# Each entry is (fewest live sequences, most live sequences, draft tokens per sequence) for speculative decoding.
# Draft tokens are nearly free while a forward pass has fewer than about 250 tokens.
DRAFTS = ((1, 16, 15), (17, 32, 7), (33, 64, 3), (65, 128, 1), (129, 2**16, 0))
# These are the acceptance rates of the first draft token, the second, and so on. They are a little lower than those
# that benchmarks/drafts.py measures by replaying real solutions.
ACCEPTANCE = (0.37, 0.17, 0.09, 0.05, 0.035, 0.025, 0.02, *[0.005] * 8)

# vLLM refuses these options together with `max_decode_cudagraph_capture_requests`.
_TOKEN_GRAPH_SIZES = {"cudagraph_capture_sizes", "max_cudagraph_capture_size"}


def longest_draft(settings: EngineConfig) -> int:
    """Return the most draft tokens that speculative decoding proposes for one sequence in one pass."""
    return settings.vllm.get("speculative_config", {}).get("num_speculative_tokens", len(ACCEPTANCE))


def vllm_options(settings: EngineConfig) -> dict[str, Any]:
    """Return the user's vLLM arguments, with those added that `engine.fp8` and `engine.speculation` imply."""
    options = dict(settings.vllm)
    if settings.fp8:
        options["quantization"] = "fp8_per_tensor"  # vLLM quantises the weights as it loads them.
    if settings.speculation is True:
        options["speculative_config"] = {
            "method": "suffix",
            "num_speculative_tokens": len(ACCEPTANCE),
            "num_speculative_tokens_per_batch_size": list(DRAFTS),
        } | options.get("speculative_config", {})
    return options


def with_compilation_defaults(options: Mapping[str, Any], max_sequences: int) -> dict[str, Any]:
    """Return the options with this project's defaults for `compilation_config`. The user's settings take precedence.

    vLLM then captures a CUDA graph for every decoding pass, draft tokens included, where its default ends at 512
    tokens. It also leaves out the fused all-reduce, which is FlashInfer's (see `_CHILD_SETTINGS` in client.py).
    """
    compilation = options.get("compilation_config", {})
    if isinstance(compilation, int):
        compilation = {"mode": compilation}
    if not _TOKEN_GRAPH_SIZES & {*options, *compilation}:
        compilation = {"max_decode_cudagraph_capture_requests": max_sequences} | compilation
    passes = {"fuse_allreduce_rms": False} | compilation.get("pass_config", {})
    return {**options, "compilation_config": compilation | {"pass_config": passes}}


@dataclass(frozen=True)
class EngineSpec:
    """Everything that an engine process needs in order to start."""

    kind: EngineKind
    source: ModelSource
    device: torch.device
    dtype: torch.dtype
    max_length: int  # This limits the prompt and the response together.
    max_sequences: int
    cache_bytes: int  # This is the size of the KV cache on each device.
    threads: int = 1  # On a CPU, vLLM keeps the number of threads that it starts with.
    # A busy engine may be silent for this many seconds, and for three times as long while it starts.
    timeout: float = 300.0
    vllm_options: Mapping[str, Any] = field(default_factory=dict)
    from_files: bool = False  # If true, the engine reads its weights from the model's files and never sleeps.
    devices: int = 1  # This is the tensor parallel size. The devices are consecutive, starting at `device`.

    @staticmethod
    def of(
        config: Config, role: Role, kind: EngineKind, source: ModelSource, compute: Compute, plan: Plan
    ) -> "EngineSpec":
        """Return the spec for a role's engine, with the sizes that the memory plan chose."""
        return EngineSpec(
            kind,
            source,
            compute.device,
            compute.dtype,
            max_length=config.roles[role].max_length,
            max_sequences=plan.roles[role].live_requests,
            cache_bytes=int(plan.roles[role].cache_gib * 2**30),
            timeout=config.run.timeout,
            vllm_options=vllm_options(config.engine),
            devices=plan.tensor_parallel,
        )

    def read_files(self, device_index: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the model's weights from its files. This is a `WeightReader`."""
        return ((name, self.source.read(name)) for name in ModelInfo(self.source.config).parameters)


class EngineOutput(NamedTuple):
    """The requests that finished in one forward pass, and how many draft tokens were proposed and accepted."""

    finished: list[tuple[int, Completion]]
    drafted: int = 0
    accepted: int = 0


class EngineBackend(Protocol):
    """The interface of a sampler inside an engine process.

    It starts asleep, unless its spec has `from_files`. To wake it, call `start_load`, then `load` until every weight
    has been passed, and then `finish_load`.
    """

    def add(self, key: int, request: Request) -> None: ...

    def step(self) -> EngineOutput: ...

    def sleep(self) -> None:
        """Free the weights and all caches. No request may be unfinished."""

    def start_load(self) -> None: ...

    def load(self, read: WeightReader) -> None:
        """Copy in the weights that `read` gives each device. The caller overwrites them as soon as this returns."""

    def finish_load(self) -> None: ...

    def synchronize(self) -> None:
        """Wait until all the engine's devices have finished their queued work."""


class StopTexts:
    """A detector of stop strings. With vLLM's own, every token and log-prob would be detokenized."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._token_texts: dict[int, str] = {}

    def cut(self, stop: str, tokens: Sequence[int], seen: int) -> int | None:
        """Return the length at which `tokens` completes the `stop` string, or None if it does not.

        Only tokens after the first `seen` are tried, and the text is decoded only where such a token contains the
        string's last character.
        """
        if stop:
            for length in range(seen + 1, len(tokens) + 1):
                if stop[-1] in self._token_text(tokens[length - 1]):
                    tail = list(tokens[max(0, length - 1 - len(stop)) : length])
                    if stop in self._tokenizer.decode(tail, skip_special_tokens=False):
                        return length
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return self._source.tokenizer().backend_tokenizer

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self._tokenizer.decode([token], skip_special_tokens=False)
        return self._token_texts[token]
