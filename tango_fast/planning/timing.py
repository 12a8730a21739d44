"""Predicted seconds on H100s. They rank the planner's choices; no run on a GPU has checked them."""

import math
from collections.abc import Mapping

from tango_fast.config import PHASES, Offload, Role, Sharing, Tenant
from tango_fast.planning.footprint import Footprint

FLOPS = 0.5 * 798e12  # half of the card's measured bf16 ceiling
BANDWIDTH = 0.8 * 3.0e12
_NVLINK, _NETWORK, _PCIE = 300e9, 50e9, 25e9  # bytes a second, for each GPU
_HOST_ADAM = 1e9  # weights a second, for each rank
_LAUNCH, _ROUND, _WAKE = 0.002, 0.02, 0.5  # the fixed seconds of a decoding pass, a micro-batch and a wake
# In the paper's recipe, the tokens of the template, of the rest of a prompt, and of a response.
_TOKENS = {"generator": (370, 90, 700), "verifier": (810, 790, 600)}
_LONGEST = 5  # a batch's longest response, over the mean


def _lengths(role: Footprint) -> tuple[int, int, int]:
    """The whole prompt, its part that is not template, and the response."""
    template, own, response = _TOKENS[role.role]
    prompt = min(template + own, role.settings.max_prompt_tokens)
    return prompt, min(own, prompt), min(response, role.settings.max_response_tokens)


def decoding_pass(role: Footprint, tokens: float, context: float) -> float:
    """One pass of an engine, which reads all its weights and `context` cached tokens, and computes `tokens`."""
    read = role.weights * role.hardware.value_bytes + context * role.token_cache
    return _LAUNCH + read / BANDWIDTH + 2 * role.weights * tokens / FLOPS


def waking(role: Footprint) -> float:
    return _WAKE + role.weights * role.hardware.value_bytes / _PCIE


def swapping(role: Footprint) -> float:
    return role.state / _PCIE


def sampling(role: Footprint, cache: float, prompts: int, repeats: int) -> float:
    """For a rank's prompts, each sampled `repeats` times."""
    (prompt, own, response), count = _lengths(role), prompts * repeats
    held = 1.5 * (own + response) * role.token_cache if role.hardware.paged_cache else role.sequence_cache
    waves = max(1, count / min(role.config.engine.max_sequences, max(1, cache / held)))
    passes = min(_LONGEST * response, role.settings.max_response_tokens) + (waves - 1) * response
    tokens, context = count * response + prompts * own, count * response * (prompt + response / 2)
    return waking(role) + passes * decoding_pass(role, tokens / passes, context / passes)


def micro_batch(role: Footprint, tokens: float, recompute: int, offload: Offload) -> float:
    """The reference's forward pass, then forward and backward. Communication mostly hides behind them."""
    algorithm, hardware = role.config.algorithm, role.hardware
    passes = (2 if role.settings.lora_rank else 3) + recompute / role.shape.config.num_hidden_layers
    weights = role.shape.layer_weights * (1 + _lengths(role)[0] * role.shape.pair_cost) + role.shape.head_weights
    computing = (algorithm.epochs * passes + (algorithm.kl_coef > 0)) * 2 * weights * tokens / FLOPS
    moved = algorithm.epochs * (3 * role.weights * hardware.value_bytes + 4 * role.trained)
    moving = moved * (1 - 1 / role.shards) / (_NVLINK if role.shards <= hardware.node_ranks else _NETWORK)
    moving += (offload == "optimizer") * moved / role.shards / _PCIE
    return _ROUND + max(computing, moving) + 0.1 * moving


def rounds(role: Footprint, tokens: float, budget: int, recompute: int, offload: Offload = "none") -> float:
    """The fewest micro-batches that hold a rank's tokens, each with the template."""
    prompt, own, _ = _lengths(role)
    count = math.ceil(tokens / max(budget - (prompt - own), budget / 2))
    return count * micro_batch(role, tokens / count + prompt - own, recompute, offload)


def update(role: Footprint, budget: int, recompute: int, offload: Offload) -> float:
    algorithm, (_, own, response) = role.config.algorithm, _lengths(role)
    tokens = algorithm.problems * (own + algorithm.group_size * response) / role.hardware.ranks
    stepping = (role.shards < role.hardware.ranks) * 2 * role.gradients / _NETWORK
    stepping += (offload == "optimizer") * role.trained / role.shards / _HOST_ADAM
    steps, parking = algorithm.epochs * algorithm.mini_batches, (offload == "idle_role") * swapping(role)
    return rounds(role, tokens, budget, recompute, offload) + steps * stepping + parking


def step(parts: Mapping[Tenant, float], sharing: Sharing, asynchronous: bool) -> float:
    """Where two tenants share the device, a third of the shorter one is taken to hide in the other's idle gaps."""
    pairs: list[tuple[Role, Tenant]] = [("generator", "verifier"), ("verifier", "trainer"), ("generator", "trainer")]
    hidden = 0.0
    for first, second in pairs:
        if any({first, second} <= phase for phase in PHASES[sharing]):
            only_the_tail = (first, second) == pairs[2] and not asynchronous
            hidden += min(parts.get(first, 0), parts.get(second, 0)) / (6 if only_the_tail else 3)
    return sum(parts.values()) - hidden
