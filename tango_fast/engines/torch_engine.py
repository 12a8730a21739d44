"""A compact sampler for machines without vLLM.

It batches continuously. Row i of one dense cache belongs to live sequence i, and a finished sequence's
row is refilled from the last, so decoding reads the cache in place and never computes a dead row.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from tango_fast.engines.spec import PREFILL_TOKENS, EngineOutput, EngineSpec, StopTexts, WeightReader
from tango_fast.model.decoder import Decoder
from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import common_prefix_length
from tango_fast.model.recurrent import CachedRecurrence
from tango_fast.records import Completion, Request, Tokens
from tango_fast.runtime.devices import avoid_cudnn_attention, synchronize, upload


@dataclass
class _Sequence:
    key: int
    request: Request
    draws: np.ndarray  # Each token has its own uniform draw, so a sample does not depend on its batch.
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def _scale_logits(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if logit_scale != 1:
        logits = logit_scale * logits.float()
    return softcap * (logits.float() / softcap).tanh() if softcap else logits


class TorchEngine:
    """An `EngineBackend` in plain torch. It caches the latest prompt, whose prefix the next one can reuse."""

    def __init__(self, spec: EngineSpec) -> None:
        avoid_cudnn_attention()
        self._spec = spec
        self._info = ModelInfo(spec.source.config)
        self._model = Decoder(spec.source.config, spec.dtype).requires_grad_(False)
        # Only attention layers have a place in the KV cache.
        self._cache_index = {layer: slot for slot, layer in enumerate(self._info.attention_layers)}
        self._stops = StopTexts(spec.source)
        self._waiting: deque[_Sequence] = deque()
        self._live: list[_Sequence] = []
        self.sleep()
        if spec.from_files:
            self.start_load()
            self.load(spec.read_files)

    def sleep(self) -> None:
        self._model.materialise(torch.device("meta"))
        self._cache = self._new_cache(0, 0)
        self._prefix_cache = self._new_cache(0, 0)
        self._states = self._new_states(0)
        self._prefix_state = self._new_states(0)
        self._prefix_tokens: Tokens = np.empty(0, np.int32)
        if self._spec.device.type == "cuda":
            torch.cuda.empty_cache()

    def start_load(self) -> None:
        self._model.materialise(self._spec.device)

    def load(self, read: WeightReader) -> None:
        for name, tensor in read(0):
            self._model.get_parameter(name).copy_(tensor)

    def finish_load(self) -> None:
        pass

    def synchronize(self) -> None:
        synchronize(self._spec.device)

    def add(self, key: int, request: Request) -> None:
        draws = np.random.default_rng(request.seed).random(request.max_tokens, np.float32)
        self._waiting.append(_Sequence(key, request, draws))

    @torch.inference_mode()
    def step(self) -> EngineOutput:
        """Prefill the waiting requests that fit, and then sample one token for every live sequence."""
        prefilled = 0
        while self._waiting and prefilled < PREFILL_TOKENS and self._make_room(self._waiting[0].request):
            prefilled += self._admit(self._waiting.popleft())
        for sequence, token, logprob in zip(self._live, *self._sample(self._decode()), strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
        return EngineOutput(self._remove_finished())

    def _new_cache(self, rows: int, length: int) -> Tensor:
        """Return a KV cache of zeros, with shape [attention layers, 2, rows, KV heads, length, head size]."""
        size = (len(self._cache_index), 2, rows, self._info.kv_heads, length, self._info.head_dim)
        # Uninitialised memory could hold a NaN, which would spread even if it were masked.
        return torch.zeros(size, dtype=self._spec.dtype, device=self._spec.device)

    def _new_states(self, rows: int) -> Tensor:
        """Return zero states [rows, values] for the recurrent layers. A model without any has no columns."""
        return torch.zeros(rows, self._info.state_values, device=self._spec.device)

    def _make_room(self, request: Request) -> bool:
        """Grow the cache to take this request if the budget allows, and return whether it fits.

        A single sequence always fits.
        """
        live = len(self._live)
        rows = self._cache.shape[2]
        length = self._cache.shape[4]
        if live < rows and len(request.prompt) + request.max_tokens <= length:
            return True
        waiting = (sequence.request for sequence in self._waiting)
        new_length = max(length, math.ceil(max(len(r.prompt) + r.max_tokens for r in waiting) / 64) * 64)
        row_bytes = new_length * self._info.cache_values * self._spec.dtype.itemsize + 4 * self._info.state_values
        max_rows = min(self._spec.max_sequences, max(1, self._spec.cache_bytes // row_bytes))
        if live >= max_rows:
            return False
        wanted = max(rows, live + len(self._waiting), 2 * live if live == rows else 0)
        old_cache = self._cache
        self._cache = self._new_cache(min(max_rows, wanted), new_length)
        self._cache[:, :, :live, :, :length] = old_cache[:, :, :live]
        self._states = torch.cat([self._states[:live], self._new_states(min(max_rows, wanted) - live)])
        return True

    def _admit(self, sequence: _Sequence) -> int:
        """Prefill the next cache row with all but the prompt's last token, and return how many tokens were computed.

        The prefix that this prompt shares with the previous one is copied rather than computed.
        """
        tokens = sequence.request.prompt[:-1]
        start = common_prefix_length(self._prefix_tokens, tokens)
        end = len(tokens)
        # A recurrent state cannot be rewound to a shorter prefix.
        if self._info.recurrent_layers and start < len(self._prefix_tokens):
            start = 0
        if not start:
            self._prefix_state = self._new_states(1)
            self._prefix_tokens = tokens[:0]
        if start < end:
            old_cache = self._prefix_cache
            self._prefix_cache = self._new_cache(1, end)
            if start:
                self._prefix_cache[..., :start, :] = old_cache[..., :start, :]
            positions = torch.arange(start, end, device=self._spec.device)
            distance = positions[:, None] - torch.arange(end, device=self._spec.device)

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
                keys, values = self._prefix_cache[self._cache_index[layer]]
                keys[0, :, start:] = k.transpose(0, 1)
                values[0, :, start:] = v.transpose(0, 1)
                visible = (distance >= 0) & (distance < (window or end)) if start or window else None
                q = q.transpose(0, 1)[None]
                out = scaled_dot_product_attention(
                    q, keys, values, visible, is_causal=visible is None, scale=scale, enable_gqa=True
                )
                return out[0].transpose(0, 1)

            recurrence = CachedRecurrence(self._prefix_state, self._info.recurrent_layers)
            self._model(self._upload(tokens[start:], np.int64), positions, attend, lambda *_: None, recurrence)
            self._prefix_tokens = tokens
        if end:
            self._cache[:, :, len(self._live), :, :end] = self._prefix_cache[:, :, 0, :, :end]
        self._states[len(self._live)] = self._prefix_state[0]
        self._live.append(sequence)
        return end - start

    def _decode(self) -> Tensor:
        """Run one forward pass, and return the logits [live, V] of every live sequence's next token."""
        live = self._live
        device = self._spec.device
        last_tokens = [seq.tokens[-1] if seq.tokens else seq.request.prompt[-1] for seq in live]
        last_positions = [len(seq.request.prompt) + len(seq.tokens) - 1 for seq in live]
        tokens, positions = self._upload([last_tokens, last_positions], np.int64)
        rows = torch.arange(len(live), device=device)
        longest = max(last_positions) + 1
        distance = positions[:, None, None, None] - torch.arange(longest, device=device)

        @cache
        def mask(window: int | None) -> Tensor:
            masked = (distance < 0) | (distance >= (window or longest))
            return torch.zeros_like(masked, dtype=self._spec.dtype).masked_fill_(masked, -torch.inf)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._cache[self._cache_index[layer], :, : len(live), :, :longest]
            keys[rows, :, positions] = k
            values[rows, :, positions] = v
            # The query heads that share a KV head take the place of SDPA's query positions.
            grouped = q.unflatten(1, (k.shape[1], -1))
            return scaled_dot_product_attention(grouped, keys, values, mask(window), scale=scale).flatten(1, 2)

        recurrence = CachedRecurrence(self._states[: len(live)], self._info.recurrent_layers)
        return _scale_logits(self._model(tokens, positions, attend, linear, recurrence), **self._info.logit_settings)

    def _sample(self, logits: Tensor) -> tuple[list[int], list[float]]:
        """Sample each live sequence's next token, and return the tokens with their log-probs.

        The log-probs are those after temperature and top-p.
        """
        settings = [(seq.request.temperature, seq.request.top_p, seq.draws[len(seq.tokens)]) for seq in self._live]
        temperature, top_p, draw = self._upload(settings, np.float32).split(1, dim=1)
        logprobs = (logits.float() / temperature.where(temperature > 0, 1)).log_softmax(-1)
        if any(sequence.request.top_p < 1 for sequence in self._live):
            ranked, order = logprobs.exp().sort(-1, descending=True)
            dropped = (ranked.cumsum(-1) - ranked >= top_p) & (top_p < 1)
            logprobs = logprobs.masked_fill(dropped.scatter(1, order, dropped), -torch.inf).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1)
        chosen = torch.searchsorted(cumulative, draw * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
        if not all(sequence.request.temperature for sequence in self._live):
            chosen = chosen.where(temperature > 0, logits.argmax(-1, keepdim=True))
        return chosen[:, 0].tolist(), logprobs.gather(1, chosen)[:, 0].tolist()

    def _remove_finished(self) -> list[tuple[int, Completion]]:
        """Remove the sequences that have stopped, and return their completions. The last row fills each gap."""
        finished = []
        for row, sequence in reversed(list(enumerate(self._live))):
            cut = self._stops.cut(sequence.request.stop, sequence.tokens, seen=len(sequence.tokens) - 1)
            stopped = cut is not None or sequence.tokens[-1] in self._spec.source.stop_ids
            if stopped or len(sequence.tokens) == sequence.request.max_tokens:
                tokens = np.array(sequence.tokens, np.int32)
                logprobs = np.array(sequence.logprobs, np.float32)
                finished.append((sequence.key, Completion(tokens, logprobs, truncated=not stopped)))
                moved = self._live.pop()
                if moved is not sequence:
                    used = len(moved.request.prompt) + len(moved.tokens)
                    self._cache[:, :, row, :, :used] = self._cache[:, :, len(self._live), :, :used]
                    self._states[row] = self._states[len(self._live)]
                    self._live[row] = moved
        return finished

    def _upload(self, values: object, dtype: type) -> Tensor:
        return upload(np.asarray(values, dtype), self._spec.device)
