"""Predictions of how long each part of a step takes, from its bytes and FLOPs.

The planner and the simulation in benchmarks/ share these functions. Tests compare them with published runs of vLLM and
NeMo-RL, and `plan --measure` compares them with the machine at hand.

Throughout, `live` is the number of requests that an engine is decoding, `context` is the number of tokens that they
have in the KV cache together, and `recompute` is the number of layers that recompute their activations.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tango_fast.config.schema import AUTO_CHECKPOINT_SECONDS, Offload
from tango_fast.engines.spec import ACCEPTANCE, DRAFTS, PREFILL_TOKENS
from tango_fast.planning.hardware import PCIE_BANDWIDTH
from tango_fast.planning.memory import MemoryEstimate, max_live_requests
from tango_fast.planning.role import PlacedRole

# These shares of the data sheet's rates were measured on an H100 SXM, and are assumed to hold for other cards.
_PEAK_FLOPS = 798 / 989  # A large bf16 matmul reaches this.
_PEAK_BANDWIDTH = 3.0 / 3.35

# Real kernels reach these shares of those peaks, which agree with Qwen2.5-7B's times on an H100 (docs/performance.md).
# The factor 1e12 converts a card's TB/s and TFLOP/s.
_BANDWIDTH = 0.8 * _PEAK_BANDWIDTH * 1e12
_ENGINE_FLOPS = 0.75 * _PEAK_FLOPS * 1e12  # This covers the matmuls alone.
_TRAINING_FLOPS = 0.6 * _PEAK_FLOPS * 1e12  # This also covers the attention, norms and loss between them.
_ATTENTION_COST = 2  # A FLOP in a prompt's attention costs as much as this many in a matmul.

# In GPUStack's performance lab, FP8 takes a pass of Qwen3-8B on an H100 from 7.04 to 5.39 ms. All of the gain is
# credited to the matmuls.
_FP8_SPEEDUP = 1.35

# These follow NVIDIA's timings of vLLM on H100s, with 2, 4 and 8 workers (docs/memory.md cites them).
_ALL_REDUCE_SECONDS = 5e-6  # This is the latency of an all-reduce inside a CUDA graph.
_ALL_REDUCE_TRAFFIC = 1.6  # It also takes as long as sending this many times its bytes over the link.
# Whole passes were slower than their bytes and all-reduces explain. Each time that a layer is halved, it loses the
# first of these, and the second for each live request.
_NARROWING_SECONDS = 8e-6
_NARROWING_SECONDS_PER_REQUEST = 0.2e-6

_DISK_BANDWIDTH = 2e9  # A checkpoint is assumed to be written at this many bytes per second.
# If `memory.network_gbit` is 0, each node is assumed to have one InfiniBand card. That is too slow for sharding a
# model across nodes.
ASSUMED_GBIT = 400

# These costs, which bytes and FLOPs leave out, are all assumptions.
_SMALL_KERNEL_SECONDS = 20e-6  # In a CUDA graph, each layer runs about 7 kernels of 3 µs between its matmuls.
_SAMPLING_BYTES = 32  # Sampling reads each fp32 logit four times, and writes it four times.
_EXPOSED_COMMUNICATION = 0.1  # A micro-batch's first gather and last reduction overlap with no computation.
_HOST_ADAM_RATE = 1e9  # On the host, each rank updates this many weights per second.
_STAGING_SECONDS = 0.02  # Each micro-batch is packed and staged.

# These were measured with Qwen2.5-7B on an H100.
_REMAP_SECONDS = 0.15  # An engine that wakes maps its memory again.
SLEEP_SECONDS = 0.04  # An engine that goes to sleep unmaps its memory.
_OPTIMIZER_SECONDS = 0.14  # An optimizer step clips, runs AdamW and gathers the step's metrics.

# The end of a rollout phase is integrated in intervals, after each of which this share of the requests is still live.
_TAIL_DECAY = 0.8


class RolloutPhase(NamedTuple):
    """What one role's engines sample in one go, on all their ranks together."""

    prompts: int
    requests: int
    syncs_weights: bool = True  # This is False if the engines' previous phase had the same weights.


class RolloutTime(NamedTuple):
    """The seconds from the first pass of a rollout phase until all, or half, of the slowest rank's requests end."""

    total: float
    median: float


class UpdateTime(NamedTuple):
    """The seconds of an update on all the ranks, and how many of them need not wait for the batch's last group."""

    total: float
    overlappable: float


def _draft_tokens(role: PlacedRole, live: float) -> int:
    """Return how many tokens speculative decoding drafts for each request, in a batch of this size."""
    return min(role.max_draft_tokens, next(drafted for _, most, drafted in DRAFTS if live <= most))


def tokens_per_pass(role: PlacedRole, live: float) -> float:
    """Return the mean number of tokens that a request gains in one decoding pass, accepted draft tokens included."""
    return 1 + sum(ACCEPTANCE[: _draft_tokens(role, live)])


def decode_pass_seconds(role: PlacedRole, rows: float, context: float) -> float:
    """Predict one decoding pass over `rows` tokens, draft tokens included.

    A matmul reads its weights while it computes, so rows are free up to about 250. Attention then reads the cache.
    """
    info = role.model_info
    bandwidth = _BANDWIDTH * role.hardware.card.terabytes
    unused_experts = info.expert_weights * (1 - info.routed_share) ** rows
    reading = (info.layer_weights - unused_experts + info.head_weights) * role.hardware.value_bytes / bandwidth
    computing = 2 * role.matmul_weights * rows / _ENGINE_FLOPS / role.hardware.card.tflops
    streamed = context * role.cache_bytes_per_token + rows * role.vocab_size * _SAMPLING_BYTES
    streamed += rows * 2 * 4 * info.state_values / role.tensor_parallel  # The fp32 state is read and written.
    matmuls = max(reading, computing) / _matmul_speedup(role) / role.tensor_parallel
    small_kernels = role.layers * _SMALL_KERNEL_SECONDS
    return matmuls + streamed / bandwidth + small_kernels + _exchange_seconds(role, rows, sampled_rows=rows)


def all_reduce_seconds(role: PlacedRole, size: float) -> float:
    """Predict one all-reduce of `size` bytes among an engine's workers."""
    return _ALL_REDUCE_SECONDS + _ALL_REDUCE_TRAFFIC * size / role.hardware.card.link


def _exchange_seconds(role: PlacedRole, rows: float, sampled_rows: float) -> float:
    """Predict what a tensor-parallel engine's workers spend communicating in a pass over `rows` tokens.

    They sum the hidden states after the embedding and twice in each layer, and then gather the logits.
    """
    if role.tensor_parallel == 1:
        return 0.0
    size = role.hardware.value_bytes
    summing = (1 + 2 * role.layers) * all_reduce_seconds(role, rows * role.hidden_size * size)
    return summing + sampled_rows * role.vocab_size * size * (1 - 1 / role.tensor_parallel) / role.hardware.card.link


def seconds_per_token(role: PlacedRole, live: float, context: float) -> float:
    """Predict the time in which every live request gains one token."""
    seconds = decode_pass_seconds(role, live * (1 + _draft_tokens(role, live)), context)
    per_halving = _NARROWING_SECONDS + live * _NARROWING_SECONDS_PER_REQUEST
    seconds += role.layers * math.log2(role.tensor_parallel) * per_halving
    return seconds / tokens_per_pass(role, live)


def break_even_acceptance(role: PlacedRole) -> float:
    """Return the share of draft tokens that must be accepted for speculative decoding to pay for its longer passes.

    Each draft length is judged at the largest batch that uses it, and the worst case is returned.
    """
    shares = []
    for _, most, drafted in DRAFTS:
        if drafted:
            live = min(most, role.max_sequences)
            context = live * role.lengths.mean_context
            with_drafts = decode_pass_seconds(role, live * (1 + drafted), context)
            shares.append((with_drafts / decode_pass_seconds(role, live, context) - 1) / drafted)
    return max(shares)


def prefill_seconds(role: PlacedRole, tokens: float, cached: float) -> float:
    """Predict the prefill of `tokens` prompt tokens, which follow `cached` tokens that are in the prefix cache."""
    matmul_flops = 2 * role.model_info.active_weights * tokens
    attention = _ATTENTION_COST * (cached + tokens / 2) * role.model_info.pair_cost
    computing = matmul_flops * (1 / _matmul_speedup(role) + attention) / _ENGINE_FLOPS / role.hardware.card.tflops
    # A pass is shared with other prompts, and with them the latency of its all-reduces.
    exchanging = _exchange_seconds(role, PREFILL_TOKENS, sampled_rows=0) * tokens / PREFILL_TOKENS
    return computing / role.tensor_parallel + exchanging


def _matmul_speedup(role: PlacedRole) -> float:
    return _FP8_SPEEDUP if role.config.engine.fp8 else 1


def rollout_time(role: PlacedRole, cache_bytes: float, phase: RolloutPhase) -> RolloutTime:
    """Predict a rollout phase on engines whose KV caches have this size.

    A cache that keeps requests waiting never counts as a gain, although a smaller batch gets more draft tokens.
    """
    allowed = min(role.busiest_engine_share(phase.requests), role.max_sequences)
    fitting = max_live_requests(role, cache_bytes)
    unlimited = _rollout_time_at(role, phase, allowed)
    if allowed <= fitting:
        return unlimited
    return RolloutTime(*map(max, unlimited, _rollout_time_at(role, phase, fitting)))


def _rollout_time_at(role: PlacedRole, phase: RolloutPhase, live: float) -> RolloutTime:
    """Predict a rollout phase in which each engine decodes up to `live` requests at once.

    The batch stays full while other requests wait for room. Then it shrinks until the longest response has ended.
    """
    lengths = role.lengths
    requests = role.busiest_engine_share(phase.requests)
    per_prompt = prefill_seconds(role, lengths.unshared, lengths.template)
    per_request = lengths.response / live * seconds_per_token(role, live, live * lengths.mean_context)
    total = role.busiest_engine_share(phase.prompts) * per_prompt + (requests - live) * per_request
    median = total * min(1, requests / 2 / max(1, requests - live))
    for remaining, seconds in _tail_intervals(role, live):
        total += seconds
        if remaining > requests / 2:
            median += seconds
    return RolloutTime(total, median)


def _tail_intervals(role: PlacedRole, live: float) -> Iterator[tuple[float, float]]:
    """Yield the mean number of live requests and the seconds of each interval, as a batch shrinks to its end."""
    lengths = role.lengths
    last_share = 0.5 / (live * role.engine_count)  # This share is expected to outlast the longest response of any rank.
    share = 1.0
    start = 0
    while share > last_share:
        next_share = max(last_share, share * _TAIL_DECAY)
        end = lengths.quantile(1 - next_share)
        remaining = live * (share + next_share) / 2
        batch = max(1, remaining)
        yield remaining, (end - start) * seconds_per_token(role, batch, batch * (lengths.prompt + (start + end) / 2))
        share = next_share
        start = end


def sampling_seconds(role: PlacedRole, cache_bytes: float, rows: int) -> float:
    """Predict the time to sample one response to each of `rows` prompts, in a command that does not train."""
    speculates = role.config.engine.speculation is True
    config = role.config.with_overrides({"algorithm.problems": rows, "engine.speculation": speculates})
    return rollout_time(replace(role, config=config), cache_bytes, RolloutPhase(rows, rows)).total


def checkpoint_seconds(roles: Sequence[PlacedRole], training_seconds: float) -> float:
    """Predict how long a run that trains for `training_seconds` waits for its checkpoints in all.

    It waits for each copy to the host, for a write that is still going on when the next one is due, and at the end
    for the last write and the final models.
    """
    config = roles[0].config
    rank_bytes = sum(MemoryEstimate(role).checkpoint for role in roles)
    writing = rank_bytes * roles[0].hardware.ranks / _DISK_BANDWIDTH
    if config.checkpoint.every == "auto":  # A save is put off until the one before is written.
        count = 1 + int(training_seconds / max(AUTO_CHECKPOINT_SECONDS, writing))
        stalled = 0.0
    else:
        count = math.ceil(config.run.steps / (config.checkpoint.every or config.run.steps))
        stalled = (count - 1) * max(0, writing - training_seconds / count)
    final_models = sum(4 * role.weights for role in roles if role.trained_weights) / _DISK_BANDWIDTH
    return count * rank_bytes / PCIE_BANDWIDTH + stalled + writing + final_models


def wake_seconds(role: PlacedRole) -> float:
    """Predict waking an engine: each rank reads its shard, at worst from the host, and the shards are gathered."""
    size = role.hardware.value_bytes
    stored = role.weights * (4 if role.trained_weights == role.weights else size)
    return _REMAP_SECONDS + stored / role.shard_ranks / PCIE_BANDWIDTH + _all_gather_seconds(role, role.weights * size)


def offload_seconds(role: PlacedRole) -> float:
    """Predict moving a role's weights and optimizer state between the device and the host."""
    return MemoryEstimate(role).state / PCIE_BANDWIDTH


def _network_bandwidth(role: PlacedRole) -> float:
    """Return the bytes per second that one node can receive."""
    return (role.config.memory.network_gbit or ASSUMED_GBIT) * 1e9 / 8


def _all_gather_seconds(role: PlacedRole, total_bytes: float) -> float:
    """Predict an all-gather within a shard group. A reduce-scatter takes as long."""
    link = role.hardware.card.link
    if role.shard_ranks > role.hardware.node_ranks:
        link = min(link, _network_bandwidth(role))
    return total_bytes * (1 - 1 / role.shard_ranks) / link


def micro_batch_seconds(role: PlacedRole, tokens: float, recompute: int, offload: Offload) -> float:
    """Predict one micro-batch: the reference's forward pass, and then the forward and backward passes of all epochs.

    Most of the communication overlaps with the computation.
    """
    epochs = role.config.algorithm.epochs
    passes = epochs * (role.settings.passes_to_train + recompute / role.layers)
    if role.has_reference:
        passes += 1 if role.config.scorer.copies_generator else role.config.algorithm.reference_share
    info = role.model_info
    flops_per_token = 2 * (role.matmul_weights + info.active_weights * role.lengths.mean_context * info.pair_cost)
    skipped_passes = role.config.algorithm.skipped_head_passes(role.settings) if role.samples_vocabulary else 0
    skipped_per_token = 2 * info.head_weights * skipped_passes
    computing = (passes * flops_per_token - skipped_per_token) * tokens / _TRAINING_FLOPS / role.hardware.card.tflops
    moved_bytes = epochs * (3 * role.weights * role.hardware.value_bytes + 4 * role.trained_weights)
    moving = _all_gather_seconds(role, moved_bytes)
    if offload == "optimizer":
        # The accumulated gradient also comes up from the host, and the host waits while the root module's goes down.
        root_weights = 0 if role.settings.lora_rank else role.weights - info.layer_weights
        moving += (moved_bytes + epochs * 4 * role.trained_weights) / role.shard_ranks / PCIE_BANDWIDTH
        computing += epochs * 2 * 4 * root_weights / role.shard_ranks / PCIE_BANDWIDTH
    return _STAGING_SECONDS + max(computing, moving) + _EXPOSED_COMMUNICATION * moving


def batch_seconds(role: PlacedRole, tokens: float, budget: int, recompute: int, offload: Offload = "none") -> float:
    """Predict training on one rank's tokens, in the fewest micro-batches of up to `budget` tokens.

    `tokens` leaves out the prompt template, which each micro-batch holds once.
    """
    count = math.ceil(tokens / max(budget - role.lengths.template, budget / 2))
    return count * micro_batch_seconds(role, tokens / count + role.lengths.template, recompute, offload)


def optimizer_seconds(role: PlacedRole, offload: Offload) -> float:
    """Predict an optimizer step, which begins by summing the gradients of the model's replicas."""
    hardware = role.hardware
    replicas = math.ceil(hardware.ranks / role.shard_ranks)
    several_nodes = hardware.ranks > hardware.node_ranks  # A node's ranks then share its link to the network.
    link = _network_bandwidth(role) / hardware.node_ranks if several_nodes else hardware.card.link
    all_reduce = 2 * MemoryEstimate(role).gradients * (1 - 1 / replicas) / link
    host_adam = role.trained_weights / role.shard_ranks / _HOST_ADAM_RATE if offload == "optimizer" else 0
    return _OPTIMIZER_SECONDS + all_reduce + host_adam


def update_time(role: PlacedRole, budget: int, recompute: int, offload: Offload, trained_share: float) -> UpdateTime:
    """Predict one step's update, which trains on `trained_share` of the batch's groups."""
    algorithm = role.config.algorithm_of(role.name)
    groups, size = (algorithm.problems, algorithm.group_size) if role.hardware.engines else (role.config.sft.batch, 1)
    group_tokens = role.lengths.unshared + size * role.lengths.response
    rank_tokens = trained_share * groups * group_tokens / role.hardware.ranks
    training = batch_seconds(role, rank_tokens, budget, recompute, offload)
    stepping = algorithm.epochs * algorithm.mini_batches * optimizer_seconds(role, offload)
    offloading = offload_seconds(role) / _consecutive_steps(role) if offload == "idle_role" else 0
    last_group = batch_seconds(role, min(group_tokens, budget), budget, recompute, offload)
    return UpdateTime(training + stepping + offloading, overlappable=max(0, training - last_group))


def _consecutive_steps(role: PlacedRole) -> int:
    """Return how many steps a role takes before the other role needs the device again."""
    schedule = role.config.schedule
    if "verifier" not in role.config.sampled_roles:  # A reward model computes in every step.
        return 1
    return schedule.generator_steps if role.name == "generator" else schedule.verifier_steps
