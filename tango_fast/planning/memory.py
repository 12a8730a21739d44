"""The bytes that one rank needs, at the lengths that a run is taken to have. A test holds them to FSDP2's tracker."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tango_fast.config.schema import Config, Role, RoleConfig
from tango_fast.engines.spec import DRAFTS, PREFILL_TOKENS, longest_draft
from tango_fast.model import lora
from tango_fast.model.decoder import Decoder
from tango_fast.model.info import LENGTH_DEPENDENT_ROPE, ModelInfo
from tango_fast.model.lora import adapter_weights
from tango_fast.model.packing import Segment
from tango_fast.model.recurrent import TreeRecurrence
from tango_fast.model.synthetic import shallow
from tango_fast.plan import Plan, RolePlan
from tango_fast.planning.cards import H100, Card
from tango_fast.text.prompts import load_template
from tango_fast.trainer.micro_batches import KEYS_PER_TOKEN
from tango_kernels import tuning

_TOKEN_CHARACTERS = 3.12  # in the shipped templates
# In the paper's recipe. The verification's length is an assumption.
_PROBLEM_TOKENS = 90
_RESPONSE_TOKENS = {"generator": 700, "verifier": 600}
SPREAD = 0.57  # of a response's log length, fitted to ProcessBench's solutions by 7B and 8B models
GIB = 2**30
MOST_SEQUENCES = 1024  # vLLM's own default on an H100
# Tokens. Both engines round a sequence up to whole blocks.
_PAGED_SLACK = 256
_DENSE_SLACK = 64
_TOKENS = 128
_META = torch.device("meta")
_counted: dict[tuple[str, int, int], list[float]] = {}


class Lengths(NamedTuple):
    """Means, in tokens. Responses are log-normal, and cut at `limit`."""

    template: int
    own: int  # the rest of a prompt
    response: int
    limit: int

    @property
    def prompt(self) -> int:
        return self.template + self.own

    @property
    def age(self) -> float:
        """How much of its response lies before the mean sampled token. Long responses have more of them."""
        return min(self.limit, self.response * math.exp(SPREAD**2)) / 2

    def quantile(self, share: float) -> int:
        """The length that this share of responses stays under."""
        log = NormalDist(math.log(self.response) - SPREAD**2 / 2, SPREAD).inv_cdf(share)
        return max(1, min(self.limit, round(math.exp(log))))

    def drawn(self, seed: int) -> int:
        return self.quantile(random.Random(seed).uniform(1e-9, 1 - 1e-9))


def expected_lengths(config: Config, role: Role) -> Lengths:
    """Unless the config gives a mean, responses fill the same share of their limit as in the recipe."""
    role = role if role in config.sampled_roles else "generator"  # a reward model reads the solutions
    settings = config.roles[role]
    recipe = Config().roles[role]
    share = _RESPONSE_TOKENS[role] / recipe.max_response_tokens
    response = settings.mean_response_tokens or math.ceil(share * settings.max_response_tokens)
    scale = min(1, settings.max_prompt_tokens / recipe.max_prompt_tokens)
    template = min(round(len(load_template(config, role)) / _TOKEN_CHARACTERS), settings.max_prompt_tokens // 2)
    own = math.ceil(scale * _PROBLEM_TOKENS)
    own += expected_lengths(config, "generator").response if role == "verifier" else 0
    return Lengths(template, min(own, settings.max_prompt_tokens - template), response, settings.max_response_tokens)


@dataclass(frozen=True)
class Hardware:
    ranks: int
    node_ranks: int
    device_bytes: float  # on a CPU, a rank's share of the host
    host_bytes: float  # of one node
    gpu: bool = True
    value_bytes: int = 2  # in the compute type
    paged_cache: bool = True  # vLLM's. The torch engine's rows are all of full length, and are copied as it grows.
    repeats_keys: bool = False  # for every query head, where the attention kernel has no grouped form
    engines: bool = True  # SFT starts none
    concurrent: bool = False  # whether two processes compute at once: under CUDA MPS, or on a CPU's cores
    card: Card = H100  # that times are predicted for


@dataclass(frozen=True)
class Footprint:
    """Of one role, in one layout of the ranks."""

    config: Config
    role: Role
    shape: ModelInfo
    hardware: Hardware
    shards: int = 1
    split: bool = False
    most_requests: int = MOST_SEQUENCES  # live on an engine, unless the config says

    @cached_property
    def settings(self) -> RoleConfig:
        return self.config.roles[self.role]

    @cached_property
    def lengths(self) -> Lengths:
        return expected_lengths(self.config, self.role)

    @cached_property
    def weights(self) -> int:
        return sum(map(math.prod, self.shape.parameters.values()))

    @cached_property
    def multiplied(self) -> int:
        """The weights that every token is multiplied by. Of the embedding it reads only a row."""
        return self.shape.active_weights + self.shape.head_weights

    @cached_property
    def layers(self) -> int:
        return self.shape.config.num_hidden_layers

    @cached_property
    def vocabulary(self) -> int:
        return self.shape.config.vocab_size

    @cached_property
    def drafts(self) -> int:
        """The longest. Under "auto", the check at a run's start is taken to pass wherever vLLM has a GPU."""
        on = self.config.engine.speculation and self.hardware.gpu and self.hardware.paged_cache
        return longest_draft(self.config.engine) if on else 0

    @cached_property
    def samplers(self) -> int:
        """How many ranks sample for the role."""
        return len(Plan(self.hardware.ranks, self.shards, self.split).samplers(self.role))

    @property
    def max_sequences(self) -> int:
        return self.config.engine.max_sequences or self.most_requests

    @property
    def has_reference(self) -> bool:
        return self.hardware.engines and self.config.holds_reference(self.role)

    def own_share(self, count: int) -> int:
        """The fullest rank's part of a wake's prompts or requests. A problem's all go to one rank."""
        problems = self.config.algorithm.problems
        return math.ceil(count * math.ceil(problems / self.samplers) / problems)

    @cached_property
    def batch_tokens(self) -> int:
        """The most that one rank trains on in a step."""
        algorithm = self.config.algorithm
        if self.role in self.config.sampled_roles:
            group = self.settings.max_prompt_tokens + algorithm.group_size * self.settings.max_response_tokens
        else:
            group = algorithm.group_size * self.settings.max_length
        return math.ceil(algorithm.problems / self.samplers) * group

    @cached_property
    def largest(self) -> int:
        return max(map(math.prod, self.shape.parameters.values()))

    @cached_property
    def trained(self) -> int:
        if self.settings.frozen:
            return 0
        return adapter_weights(self.shape, self.settings.lora_rank) if self.settings.lora_rank else self.weights

    @property
    def gradients(self) -> float:
        return 4 * self.trained / self.shards

    @cached_property
    def state(self) -> float:
        """Between steps: fp32 weights with Adam's two moments, and the frozen weights or the reference."""
        constant = self.trained != self.weights or self.has_reference
        return 3 * self.gradients + constant * self.weights * self.hardware.value_bytes / self.shards

    @cached_property
    def token_cache(self) -> int:
        return self.shape.cache_values * self.hardware.value_bytes

    @property
    def sequence_cache(self) -> int:
        slack = _PAGED_SLACK if self.hardware.paged_cache else _DENSE_SLACK
        return (self.settings.max_length + slack) * self.token_cache + self.sequence_state

    @property
    def sequence_state(self) -> int:
        """Of the recurrent layers. vLLM keeps a second one to share a prefix, and makes its blocks of keys as large."""
        return 4 * self.shape.state_values * (3 if self.hardware.paged_cache else 1)

    def live_requests(self, cache: float) -> int:
        """As many of the mean length as the cache holds. With more, vLLM preempts some and computes them again; and
        for a recurrent model it refuses to start."""
        paged = (self.lengths.own + self.lengths.response) * self.token_cache + self.sequence_state
        held = paged if self.hardware.paged_cache else self.sequence_cache
        return max(1, min(self.max_sequences, int(cache / held)))

    def engine_plan(self, cache: float) -> RolePlan:
        live = self.live_requests(cache) if self.hardware.paged_cache else self.max_sequences  # it admits what fits
        return RolePlan(cache_gib=cache / GIB, live_requests=live)

    def decoding_buffers(self, live: int) -> float:
        model = self.shape.config
        prefill = PREFILL_TOKENS * (3 * self.shape.mlp_width + 4 * model.hidden_size) * self.hardware.value_bytes
        rows = max(min(live, most) * (1 + min(count, self.drafts)) for _, most, count in DRAFTS)
        token_counts = 4 * live * model.vocab_size * self.hardware.paged_cache  # vLLM's table for its penalties
        return prefill + 4 * 4 * rows * model.vocab_size + token_counts

    def engine(self, cache: float) -> float:
        """Awake. While it loads, the largest tensor is gathered and copied, but the cache is not there yet."""
        size = self.hardware.value_bytes
        decoding = cache * (1 if self.hardware.paged_cache else 2) + self.decoding_buffers(self.live_requests(cache))
        return self.weights * size + max(decoding, 3 * self.largest * size)

    def micro_batch(self, budget: int, recompute: int, on_host: bool = False) -> float:
        """The peak of forward and backward, beyond the state and the gradients."""
        model = self.shape.config
        size = self.hardware.value_bytes
        full = not self.settings.lora_rank
        tokens = max(budget, self.settings.max_length)  # a long sequence goes alone
        layers = model.num_hidden_layers
        gathered = full or self.shards > 1 or on_host  # else they are used in place
        layer = gathered * self.shape.layer_weights / layers
        head = self.shape.head_weights
        root = gathered * (self.weights - self.shape.layer_weights)  # for the whole pass
        hidden = tokens * model.hidden_size
        saved = [tokens * each for each in self._saved_by_layers]
        kept = sum(saved[recompute:]) + recompute * hidden * size

        logits = min(tokens, tuning().rows) * model.vocab_size * size
        in_the_head = kept + hidden * (4 + 3 * size) + layer * size + full * 4 * head + max(logits, full * size * head)
        temporaries = tokens * 2 * self.shape.mlp_width * size + (recompute == layers) * max(saved)
        in_a_layer = kept + temporaries + layer * 3 * size + full * (layer * (size + 4) + head * size)
        experts_gradient = full * self.shape.expert_weights / layers * (size + 4)
        in_a_layer -= min(experts_gradient, max(saved))  # it is whole only when the layer's activations are freed
        gathering_the_root = 2 * (root + layer) * size * (self.shards > 1)
        reducing_the_root = full * root * (4 + max(size, 4 / self.shards))
        return max(root * size + max(in_the_head, in_a_layer), gathering_the_root, reducing_the_root)

    @cached_property
    def _saved_by_layers(self) -> list[float]:
        """For each token, with transformers' own layers. Liger's save less."""
        size = self.hardware.value_bytes
        queries = self.shape.config.num_attention_heads * self.shape.head_dim
        keys = queries if self.hardware.repeats_keys else self.shape.kv_heads * self.shape.head_dim
        attention = (2 * queries + 2 * KEYS_PER_TOKEN * keys) * size
        others = saved_by_layers(self.shape, size, self.settings.lora_rank)
        return [each + attention * (index in self.shape.attention_layers) for index, each in enumerate(others)]


def saved_by_layers(shape: ModelInfo, value_bytes: int, lora_rank: int) -> list[float]:
    """Bytes a token in each layer, but for the attention kernel's own: one of each kind is run on the meta device."""
    key = shape.config.to_json_string(use_diff=False), value_bytes, lora_rank
    if key not in _counted:
        counts = _count(shallow(shape), lora_rank, value_bytes)
        # A later layer of a kind replaces the first, which was also charged with RoPE's tables.
        by_kind = {tuple(layer.items()): count for layer, count in zip(shape.layers, counts, strict=False)}
        _counted[key] = [by_kind[tuple(layer.items())] for layer in shape.layers]
    return _counted[key]


@torch.enable_grad()
def _count(config: PreTrainedConfig, lora_rank: int, value_bytes: int) -> list[float]:
    for rope in ModelInfo(config).ropes:
        if rope.get("rope_type") in LENGTH_DEPENDENT_ROPE:  # which would ask for a position's value
            rope["rope_type"] = "default"
    model = Decoder(config, torch.bfloat16)  # the only type that the experts' matmul takes on this device
    if lora_rank:
        lora.add_adapters(model, lora_rank, 1)
        model.to(torch.bfloat16)
    model.materialise(_META)
    model.get_submodule(model.embedding_name).requires_grad_(True)  # so that the first layer is like any other
    uncounted = {parameter.untyped_storage() for parameter in model.parameters()}
    saved: dict[int | None, float] = defaultdict(float)
    running: list[int | None] = [None]
    for index, layer in enumerate(model.layers):
        layer.register_forward_pre_hook(lambda *_, index=index: running.append(index))
        layer.register_forward_hook(lambda *_: running.append(None))

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in uncounted:
            uncounted.add(storage)
            saved[running[-1]] += storage.nbytes() * (value_bytes / 2 if tensor.dtype == torch.bfloat16 else 1)
        return tensor

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
        output = (q + (k + v).sum()).contiguous()
        uncounted.add(output.untyped_storage())
        return output

    rows = range(_TOKENS)
    tokens = torch.arange(_TOKENS, device=_META)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(tokens, tokens, attend, lambda *_: None, TreeRecurrence([Segment(rows, (rows,))], _META))
    return [saved[index] / _TOKENS for index in range(len(model.layers))]
