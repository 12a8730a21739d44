"""A role's model placed on some hardware, which is the input of every memory and time estimate."""

import math
from dataclasses import dataclass
from functools import cached_property

from tango_fast.config.schema import Config, Role, RoleConfig
from tango_fast.engines.spec import longest_draft
from tango_fast.model.info import ModelInfo
from tango_fast.model.lora import count_adapter_weights
from tango_fast.plan import Plan
from tango_fast.planning.hardware import Hardware
from tango_fast.planning.lengths import Lengths, expected_lengths

VLLM_MAX_SEQUENCES = 1024  # This is vLLM's own default on an H100.


@dataclass(frozen=True)
class PlacedRole:
    """The generator or the verifier, with its model, in one layout of the ranks.

    The properties are cached because the search for a plan reads them in its innermost loops.

    Attributes:
        shard_ranks: The number of ranks that share one copy of the model.
        split: Whether half of the ranks solve while the other half verifies.
        tensor_parallel: The number of devices that one engine spans.
        default_max_sequences: The most requests that an engine runs at once, unless `engine.max_sequences` is set.
    """

    config: Config
    name: Role
    model_info: ModelInfo
    hardware: Hardware
    shard_ranks: int = 1
    split: bool = False
    tensor_parallel: int = 1
    default_max_sequences: int = VLLM_MAX_SEQUENCES

    @staticmethod
    def in_plan(config: Config, name: Role, model_info: ModelInfo, hardware: Hardware, plan: Plan) -> "PlacedRole":
        """Return the role in a plan's layout of the ranks."""
        return PlacedRole(config, name, model_info, hardware, plan.shard_ranks, plan.split, plan.tensor_parallel)

    @cached_property
    def settings(self) -> RoleConfig:
        return self.config.roles[self.name]

    @cached_property
    def lengths(self) -> Lengths:
        return expected_lengths(self.config, self.name)

    @cached_property
    def weights(self) -> int:
        """Return the number of weights in the model."""
        return sum(map(math.prod, self.model_info.parameters.values()))

    @cached_property
    def trained_weights(self) -> int:
        """Return the number of weights that get a gradient: none, those of the LoRA adapters, or all."""
        if self.settings.frozen:
            return 0
        return (
            count_adapter_weights(self.model_info, self.settings.lora_rank) if self.settings.lora_rank else self.weights
        )

    @cached_property
    def matmul_weights(self) -> int:
        """Return the number of weights that each token is multiplied by. The embedding is only a look-up."""
        return self.model_info.active_weights + self.model_info.head_weights

    @cached_property
    def layers(self) -> int:
        return self.model_info.config.num_hidden_layers

    @cached_property
    def hidden_size(self) -> int:
        return self.model_info.config.hidden_size

    @cached_property
    def samples_vocabulary(self) -> bool:
        """Return whether `algorithm.vocab_share` applies to this role. A reward model's update ignores it."""
        return self.config.algorithm.vocab_share < 1 and self.name in self.config.sampled_roles

    @cached_property
    def vocab_size(self) -> int:
        return self.model_info.config.vocab_size

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """Return the size of one token's keys and values on each of an engine's devices, which divide the heads."""
        parts = min(self.tensor_parallel, self.model_info.kv_heads)
        return self.model_info.cache_values * self.hardware.value_bytes // parts

    @cached_property
    def has_reference(self) -> bool:
        """Return whether the role holds a reference model. In SFT, which has no engines, it never does."""
        return self.hardware.engines and self.config.holds_reference(self.name)

    @cached_property
    def max_draft_tokens(self) -> int:
        """Return the most tokens that speculative decoding drafts at once, or 0 if it is off.

        With `engine.speculation="auto"`, the check at the start of a run is assumed to pass wherever vLLM has a GPU.
        """
        enabled = self.config.engine.speculation and self.hardware.gpu and self.hardware.paged_cache
        return longest_draft(self.config.engine) if enabled else 0

    @property
    def max_sequences(self) -> int:
        """Return the most requests that one engine runs at once."""
        return self.config.engine.max_sequences or self.default_max_sequences

    @cached_property
    def sampling_ranks(self) -> int:
        """Return the number of ranks whose devices sample for this role."""
        return len(Plan(self.hardware.ranks, self.shard_ranks, self.split).sampling_ranks(self.name))

    @cached_property
    def engine_count(self) -> int:
        return self.sampling_ranks // self.tensor_parallel

    def busiest_engine_share(self, count: int) -> int:
        """Return how many of `count` prompts or requests the busiest engine gets. A problem's all go to one engine."""
        problems = self.config.algorithm.problems
        return math.ceil(count * math.ceil(problems / self.engine_count) / problems)

    @cached_property
    def max_batch_tokens(self) -> int:
        """Return the most tokens that one rank can train on in a step."""
        algorithm = self.config.algorithm_of(self.name)
        if self.name in self.config.sampled_roles:
            group_tokens = self.settings.max_prompt_tokens + algorithm.group_size * self.settings.max_response_tokens
        else:
            group_tokens = algorithm.group_size * self.settings.max_length
        return math.ceil(algorithm.problems / self.sampling_ranks) * group_tokens
