"""Predicted seconds of a step's parts, from their bytes and FLOPs. No GPU has timed this project.

The planner and the simulation share them. Tests compare them with published runs of vLLM and NeMo-RL, and
`plan --measure` with the machine at hand.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tango_fast.config.schema import AUTO_CHECKPOINT_SECONDS, Offload
from tango_fast.engines.spec import ACCEPTANCE, DRAFTS
from tango_fast.planning.cards import PCIE
from tango_fast.planning.memory import Footprint

# Measured on an H100 SXM, as shares of its data sheet, and taken to hold for other cards.
_PEAK_FLOPS = 798 / 989  # of a large bf16 matmul
_PEAK_BANDWIDTH = 3.0 / 3.35

# Assumed: the shares of those ceilings that real kernels reach.
_BANDWIDTH = 0.8 * _PEAK_BANDWIDTH * 1e12
_ENGINE_FLOPS = 0.75 * _PEAK_FLOPS * 1e12  # matmuls alone
_TRAINING_FLOPS = 0.6 * _PEAK_FLOPS * 1e12  # with attention, norms and the loss between them
_TENSOR_PARALLEL = 0.8  # of each device's rates, which its all-reduces leave
_ATTENTION_COST = 2  # of a FLOP in a prompt's attention, over one in a matmul

# GPUStack's performance lab, Qwen3-8B on an H100: FP8 takes a pass from 7.04 to 5.39 ms, all of it from the matmuls.
_FP8_GAIN = 1.35

_DISK = 2e9  # assumed bytes a second that a checkpoint is written at
# Assumed where `memory.network_gbit` is 0: one InfiniBand card a node, too little for nodes to share a model.
ASSUMED_GBIT = 400

# Assumed: what bytes and FLOPs leave out.
_SMALL_KERNELS = 20e-6  # seconds a layer, in a CUDA graph: about 7 kernels between the matmuls, of 3 µs each
_SAMPLING_BYTES = 32  # moved for each logit: four reads and four writes in fp32
_EXPOSED = 0.1  # of a micro-batch's communication: the first gather and the last reduction hide behind nothing
_HOST_ADAM = 1e9  # weights a second, for each rank
_ROUND = 0.02  # seconds to pack and stage a micro-batch
_WAKE = 0.5  # seconds to map an engine's memory again
SLEEP = 0.2  # seconds to unmap it
_OPTIMIZER = 0.1  # seconds to clip, run AdamW and gather the step's figures

_THINNING = 0.8  # the share of live requests that is left after each stretch of a tail's integral


class Wake(NamedTuple):
    """What a role's engines sample at once, on all their ranks together."""

    prompts: int
    requests: int
    synced: bool = True  # False if its weights are those of the wake before


class Decoding(NamedTuple):
    """Seconds from a wake's first pass, on the slowest rank."""

    seconds: float
    half: float  # until half of the requests are done


class Updating(NamedTuple):
    seconds: float  # on all the ranks
    early: float  # the part that need not wait for the last group


def drafted(role: Footprint, live: float) -> int:
    """Tokens for each request, in a pass of this many."""
    return min(role.drafts, next(count for _, most, count in DRAFTS if live <= most))


def tokens_a_pass(role: Footprint, live: float) -> float:
    """That each request gains."""
    return 1 + sum(ACCEPTANCE[: drafted(role, live)])


def decoding_pass(role: Footprint, rows: float, context: float) -> float:
    """One pass over `rows` tokens, drafts included, whose requests have `context` cached tokens in all.

    A matmul reads its weights while it computes, so rows are free up to about 250. Attention then reads the cache.
    """
    shape = role.shape
    bandwidth = _BANDWIDTH * role.hardware.card.terabytes
    unused_experts = shape.expert_weights * (1 - shape.routed_share) ** rows
    reading = (shape.layer_weights - unused_experts + shape.head_weights) * role.hardware.value_bytes / bandwidth
    computing = 2 * role.multiplied * rows / _ENGINE_FLOPS / role.hardware.card.tflops
    streamed = context * role.token_cache + rows * role.vocabulary * _SAMPLING_BYTES
    streamed += rows * 2 * 4 * shape.state_values  # read and written
    return max(reading, computing) / _matmul_gain(role) + streamed / bandwidth + role.layers * _SMALL_KERNELS


def decoding_token(role: Footprint, live: float, context: float) -> float:
    """The seconds in which each live request gains one token."""
    return decoding_pass(role, live * (1 + drafted(role, live)), context) / tokens_a_pass(role, live)


def draft_cost(role: Footprint) -> float:
    """The share of drafted tokens that must be accepted to pay for their longer passes, in the fullest such batch."""
    shares = []
    for _, most, count in (each for each in DRAFTS if each[2]):
        live = min(most, role.max_sequences)
        context = live * (role.lengths.prompt + role.lengths.age)
        longer = decoding_pass(role, live * (1 + count), context) / decoding_pass(role, live, context)
        shares.append((longer - 1) / count)
    return max(shares)


def prefill(role: Footprint, tokens: float, cached: float) -> float:
    """Of a prompt's own tokens, after `cached` that it shares with others."""
    attention = _ATTENTION_COST * (cached + tokens / 2) * role.shape.pair_cost
    return (
        2
        * role.shape.active_weights
        * tokens
        * (1 / _matmul_gain(role) + attention)
        / _ENGINE_FLOPS
        / role.hardware.card.tflops
    )


def _matmul_gain(role: Footprint) -> float:
    return _FP8_GAIN if role.config.engine.fp8 else 1


def decoding(role: Footprint, cache: float, wake: Wake) -> Decoding:
    """A cache that keeps requests waiting never counts as a gain, though a smaller batch gets more drafts."""
    allowed = min(role.own_share(wake.requests), role.max_sequences)
    roomy = _decoding(role, wake, allowed)
    held = role.live_requests(cache)
    return roomy if allowed <= held else Decoding(*map(max, roomy, _decoding(role, wake, held)))


def _decoding(role: Footprint, wake: Wake, live: float) -> Decoding:
    """Requests beyond `live` wait for room. Then the batch thins out, down to the longest response of any rank."""
    lengths = role.lengths
    requests = role.own_share(wake.requests)
    reading = role.own_share(wake.prompts) * prefill(role, lengths.own, lengths.template)
    a_request = lengths.response / live * decoding_token(role, live, live * (lengths.prompt + lengths.age))
    seconds = reading + (requests - live) * a_request
    half = seconds * min(1, requests / 2 / max(1, requests - live))
    for left, stretch in _thinning(role, live):
        seconds += stretch
        if left > requests / 2:
            half += stretch
    return Decoding(seconds, half)


def _thinning(role: Footprint, live: float) -> Iterator[tuple[float, float]]:
    """How many requests are left in each stretch of the tail, and its seconds."""
    lengths = role.lengths
    last = 0.5 / (live * role.samplers)  # the share that outlasts the longest response of any rank
    share = 1.0
    reached = 0
    while share > last:
        after = max(last, share * _THINNING)
        end = lengths.quantile(1 - after)
        left = live * (share + after) / 2
        batch = max(1, left)
        yield left, (end - reached) * decoding_token(role, batch, batch * (lengths.prompt + (reached + end) / 2))
        share = after
        reached = end


def answering(role: Footprint, cache: float, rows: int) -> float:
    """One response to each row. Under `engine.tensor_parallel` several cards count as a faster one."""
    hardware = role.hardware
    devices = role.config.engine.tensor_parallel
    gain = max(1, devices * _TENSOR_PARALLEL)
    card = hardware.card._replace(terabytes=hardware.card.terabytes * gain, tflops=hardware.card.tflops * gain)
    config = role.config.with_overrides(
        {"algorithm.problems": rows, "engine.speculation": role.config.engine.speculation is True}
    )
    together = replace(role, config=config, hardware=replace(hardware, ranks=hardware.ranks // devices, card=card))
    return decoding(together, cache, Wake(rows, rows)).seconds


def own_part_of_a_checkpoint(role: Footprint) -> float:
    """Bytes. The model's copies take turns with the tensors."""
    return 3 * role.gradients * role.shards / role.hardware.ranks


def saving(roles: Sequence[Footprint], training: float) -> float:
    """Over a run that trains for so long. It waits for each copy to the host, for a write that is still going on
    when the next is due, and for the last write and the final models."""
    config = roles[0].config
    own = sum(map(own_part_of_a_checkpoint, roles))
    writing = own * roles[0].hardware.ranks / _DISK
    if config.checkpoint.every == "auto":  # A save is put off until the one before is written.
        count = 1 + int(training / max(AUTO_CHECKPOINT_SECONDS, writing))
        stalled = 0.0
    else:
        count = math.ceil(config.run.steps / (config.checkpoint.every or config.run.steps))
        stalled = (count - 1) * max(0, writing - training / count)
    models = sum(4 * role.weights for role in roles if role.trained) / _DISK
    return count * own / PCIE + stalled + writing + models


def waking(role: Footprint) -> float:
    """Each rank reads its shard, at worst from the host, and the shard group gathers the whole."""
    size = role.hardware.value_bytes
    stored = role.weights * (4 if role.trained == role.weights else size)
    return _WAKE + stored / role.shards / PCIE + _gathering(role, role.weights * size)


def swapping(role: Footprint) -> float:
    return role.state / PCIE


def _network(role: Footprint) -> float:
    """Bytes a second into one node."""
    return (role.config.memory.network_gbit or ASSUMED_GBIT) * 1e9 / 8


def _gathering(role: Footprint, size: float) -> float:
    """Of this many bytes in all, within a shard group. A reduction takes as long."""
    link = (
        role.hardware.card.link
        if role.shards <= role.hardware.node_ranks
        else min(role.hardware.card.link, _network(role))
    )
    return size * (1 - 1 / role.shards) / link


def micro_batch(role: Footprint, tokens: float, recompute: int, offload: Offload) -> float:
    """The reference's forward pass, then forward and backward. Communication mostly hides behind them."""
    epochs = role.config.algorithm.epochs
    passes = epochs * (role.settings.passes_to_train + recompute / role.layers)
    passes += role.has_reference * (
        1 if role.config.scorer.mirrors_generator else role.config.algorithm.reference_share
    )
    keys = role.lengths.prompt + role.lengths.age
    weights = role.multiplied + role.shape.active_weights * keys * role.shape.pair_cost
    computing = passes * 2 * weights * tokens / _TRAINING_FLOPS / role.hardware.card.tflops
    moved = epochs * (3 * role.weights * role.hardware.value_bytes + 4 * role.trained)
    moving = _gathering(role, moved)
    if offload == "optimizer":  # the gradient so far comes up too, and the host waits while the root's goes down
        root = (role.weights - role.shape.layer_weights) * (not role.settings.lora_rank)
        moving += (moved + epochs * 4 * role.trained) / role.shards / PCIE
        computing += epochs * 2 * 4 * root / role.shards / PCIE
    return _ROUND + max(computing, moving) + _EXPOSED * moving


def rounds(role: Footprint, tokens: float, budget: int, recompute: int, offload: Offload = "none") -> float:
    """The fewest micro-batches that hold a rank's tokens, each with the template."""
    count = math.ceil(tokens / max(budget - role.lengths.template, budget / 2))
    return count * micro_batch(role, tokens / count + role.lengths.template, recompute, offload)


def optimizer_step(role: Footprint, offload: Offload) -> float:
    """It begins by summing the gradients of the model's copies. Between nodes, a node's ranks share its link."""
    hardware = role.hardware
    copies = math.ceil(hardware.ranks / role.shards)
    link = _network(role) / hardware.node_ranks if hardware.ranks > hardware.node_ranks else role.hardware.card.link
    summing = 2 * role.gradients * (1 - 1 / copies) / link
    return _OPTIMIZER + summing + (offload == "optimizer") * role.trained / role.shards / _HOST_ADAM


def update(role: Footprint, budget: int, recompute: int, offload: Offload, trained: float = 1.0) -> Updating:
    algorithm = role.config.algorithm
    groups, size = (algorithm.problems, algorithm.group_size) if role.hardware.engines else (role.config.sft.batch, 1)
    group = role.lengths.own + size * role.lengths.response
    training = rounds(role, trained * groups * group / role.hardware.ranks, budget, recompute, offload)
    stepping = algorithm.epochs * algorithm.mini_batches * optimizer_step(role, offload)
    swaps = (offload == "idle_role") * swapping(role) / _steps_in_a_row(role)
    last_round = rounds(role, min(group, budget), budget, recompute, offload)
    return Updating(training + stepping + swaps, early=max(0, training - last_round))


def _steps_in_a_row(role: Footprint) -> int:
    """That a role takes before the other's state comes back. A scorer with no engine computes in every step."""
    schedule = role.config.schedule
    if "verifier" not in role.config.sampled_roles:
        return 1
    return schedule.generator_steps if role.role == "generator" else schedule.verifier_steps
