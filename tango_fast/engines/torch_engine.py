"""A compact sampler for machines without vLLM.

It batches continuously. Row i of one dense cache belongs to live sequence i, and a finished sequence's
row is refilled from the last, so decoding reads the cache in place and never computes a dead row.
"""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from tango_fast.engines.spec import PREFILL_TOKENS, EngineSpec, Pass, StopTexts
from tango_fast.model.decoder import Decoder
from tango_fast.model.info import ModelInfo
from tango_fast.model.packing import common_length
from tango_fast.model.recurrent import Carried
from tango_fast.records import Completion, Request, Tokens
from tango_fast.runtime.devices import avoid_cudnn_attention, upload


@dataclass
class _Sequence:
    key: int
    request: Request
    draws: np.ndarray  # one uniform number a token, so a sample does not depend on its batch
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def _scaled(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if logit_scale != 1:
        logits = logit_scale * logits.float()
    return softcap * (logits.float() / softcap).tanh() if softcap else logits


class TorchEngine:
    def __init__(self, spec: EngineSpec) -> None:
        avoid_cudnn_attention()
        self._spec = spec
        self._shape = ModelInfo(spec.source.config)
        self._model = Decoder(spec.source.config, spec.dtype).requires_grad_(False)
        self._slots = {layer: slot for slot, layer in enumerate(self._shape.attention_layers)}  # in the cache
        self._stops = StopTexts(spec.source)
        self._waiting: deque[_Sequence] = deque()
        self._live: list[_Sequence] = []
        self.sleep()
        if spec.from_files:
            self.start_load()
            self.load((name, spec.source.read(name)) for name in self._shape.parameters)

    def sleep(self) -> None:
        self._model.materialise(torch.device("meta"))
        self._cache = self._new_cache(0, 0)
        self._stem = self._new_cache(0, 0)
        self._states = self._new_states(0)
        self._stem_state = self._new_states(0)
        self._stem_tokens: Tokens = np.empty(0, np.int32)
        if self._spec.device.type == "cuda":
            torch.cuda.empty_cache()

    def start_load(self) -> None:
        self._model.materialise(self._spec.device)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._model.get_parameter(name).copy_(tensor)

    def finish_load(self) -> None:
        pass

    def add(self, key: int, request: Request) -> None:
        draws = np.random.default_rng(request.seed).random(request.max_tokens, np.float32)
        self._waiting.append(_Sequence(key, request, draws))

    @torch.inference_mode()
    def step(self) -> Pass:
        prefilled = 0
        while self._waiting and prefilled < PREFILL_TOKENS and self._make_room(self._waiting[0].request):
            prefilled += self._admit(self._waiting.popleft())
        for sequence, token, logprob in zip(self._live, *self._sample(self._decode()), strict=True):
            sequence.tokens.append(token)
            sequence.logprobs.append(logprob)
        return Pass(self._retire())

    def _new_cache(self, rows: int, length: int) -> Tensor:
        size = (len(self._slots), 2, rows, self._shape.kv_heads, length, self._shape.head_dim)
        return torch.zeros(size, dtype=self._spec.dtype, device=self._spec.device)  # a masked NaN would still spread

    def _new_states(self, rows: int) -> Tensor:
        """Of the recurrent layers, if the model has any."""
        return torch.zeros(rows, self._shape.state_values, device=self._spec.device)

    def _make_room(self, request: Request) -> bool:
        """Grow the cache to take one more sequence, if the budget allows. One always fits."""
        live = len(self._live)
        rows = self._cache.shape[2]
        length = self._cache.shape[4]
        if live < rows and len(request.prompt) + request.max_tokens <= length:
            return True
        known = (sequence.request for sequence in self._waiting)
        longer = max(length, math.ceil(max(len(r.prompt) + r.max_tokens for r in known) / 64) * 64)
        row_bytes = longer * self._shape.cache_values * self._spec.dtype.itemsize + 4 * self._shape.state_values
        most = min(self._spec.max_sequences, max(1, self._spec.cache_bytes // row_bytes))
        if live >= most:
            return False
        wanted = max(rows, live + len(self._waiting), 2 * live if live == rows else 0)
        old = self._cache
        self._cache = self._new_cache(min(most, wanted), longer)
        self._cache[:, :, :live, :, :length] = old[:, :, :live]
        self._states = torch.cat([self._states[:live], self._new_states(min(most, wanted) - live)])
        return True

    def _admit(self, sequence: _Sequence) -> int:
        """Fill the next row with the prompt but its last token, computing only what the last lacked: this many."""
        tokens = sequence.request.prompt[:-1]
        start = common_length(self._stem_tokens, tokens)
        end = len(tokens)
        if self._shape.recurrent_layers and start < len(self._stem_tokens):  # a state cannot be cut back
            start = 0
        if not start:
            self._stem_state = self._new_states(1)
            self._stem_tokens = tokens[:0]
        if start < end:
            old = self._stem
            self._stem = self._new_cache(1, end)
            if start:
                self._stem[..., :start, :] = old[..., :start, :]
            positions = torch.arange(start, end, device=self._spec.device)
            behind = positions[:, None] - torch.arange(end, device=self._spec.device)

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
                keys, values = self._stem[self._slots[layer]]
                keys[0, :, start:] = k.transpose(0, 1)
                values[0, :, start:] = v.transpose(0, 1)
                visible = (behind >= 0) & (behind < (window or end)) if start or window else None
                return scaled_dot_product_attention(
                    q.transpose(0, 1)[None],
                    keys,
                    values,
                    visible,
                    is_causal=visible is None,
                    scale=scale,
                    enable_gqa=True,
                )[0].transpose(0, 1)

            recurrence = Carried(self._stem_state, self._shape.recurrent_layers)
            self._model(self._upload(tokens[start:], np.int64), positions, attend, lambda *_: None, recurrence)
            self._stem_tokens = tokens
        if end:
            self._cache[:, :, len(self._live), :, :end] = self._stem[:, :, 0, :, :end]
        self._states[len(self._live)] = self._stem_state[0]
        self._live.append(sequence)
        return end - start

    def _decode(self) -> Tensor:
        """Logits [live, V] for every live sequence's next token."""
        live = self._live
        device = self._spec.device
        last = [s.tokens[-1] if s.tokens else s.request.prompt[-1] for s in live]
        places = [len(s.request.prompt) + len(s.tokens) - 1 for s in live]
        tokens, positions = self._upload([last, places], np.int64)
        rows = torch.arange(len(live), device=device)
        longest = max(places) + 1
        behind = positions[:, None, None, None] - torch.arange(longest, device=device)

        @cache
        def mask(window: int | None) -> Tensor:
            hidden = (behind < 0) | (behind >= (window or longest))
            return torch.zeros_like(hidden, dtype=self._spec.dtype).masked_fill_(hidden, -torch.inf)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
            keys, values = self._cache[self._slots[layer], :, : len(live), :, :longest]
            keys[rows, :, positions] = k
            values[rows, :, positions] = v
            grouped = q.unflatten(1, (k.shape[1], -1))  # a key head's query heads stand in for positions
            return scaled_dot_product_attention(grouped, keys, values, mask(window), scale=scale).flatten(1, 2)

        recurrence = Carried(self._states[: len(live)], self._shape.recurrent_layers)
        return _scaled(self._model(tokens, positions, attend, linear, recurrence), **self._shape.logit_settings)

    def _sample(self, logits: Tensor) -> tuple[list[int], list[float]]:
        settings = [(s.request.temperature, s.request.top_p, s.draws[len(s.tokens)]) for s in self._live]
        temperature, top_p, draw = self._upload(settings, np.float32).split(1, dim=1)
        logprobs = (logits.float() / temperature.where(temperature > 0, 1)).log_softmax(-1)
        if any(sequence.request.top_p < 1 for sequence in self._live):
            ranked, order = logprobs.exp().sort(-1, descending=True)
            beyond = (ranked.cumsum(-1) - ranked >= top_p) & (top_p < 1)
            logprobs = logprobs.masked_fill(beyond.scatter(1, order, beyond), -torch.inf).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1)
        chosen = torch.searchsorted(cumulative, draw * cumulative[:, -1:], right=True).clamp(max=logits.shape[1] - 1)
        if not all(sequence.request.temperature for sequence in self._live):
            chosen = chosen.where(temperature > 0, logits.argmax(-1, keepdim=True))
        return chosen[:, 0].tolist(), logprobs.gather(1, chosen)[:, 0].tolist()

    def _retire(self) -> list[tuple[int, Completion]]:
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
