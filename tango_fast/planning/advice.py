"""The planner's advice: what would make a run fit, what each approximation saves, and which settings are suspect."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from tango_fast.config.load import build_config
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.errors import InputError
from tango_fast.model.find import has_thinking_template
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import USABLE_SHARE, PlanEstimate, as_overrides, auto_settings, make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.lengths import expected_lengths
from tango_fast.planning.steps import NO_SIGNAL_SHARE
from tango_fast.planning.tensor_parallel import describe_shm_shortage, shm_bytes_needed

_LORA_RANK = 32
_MAX_HALVINGS = 3  # A remedy may halve the limits on response length this many times.


def require_fitting_plan(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> PlanEstimate:
    """Return the best plan, or raise an InputError that says which changes would make the run fit in memory."""
    estimate = make_plan(config, model_infos, hardware)
    if not estimate.fits:
        remedies = find_remedies(config, model_infos, hardware)
        advice = ", or with ".join(remedies) or "smaller models or shorter sequences"
        raise InputError(f"the run does not fit: {describe_shortfall(estimate)}. It would fit with {advice}")
    return estimate


def describe_shortfall(estimate: PlanEstimate) -> str:
    """Say how much memory a plan that does not fit needs, and how much there is."""
    hardware = estimate.hardware
    if hardware.gpu and estimate.peak > USABLE_SHARE * hardware.device_bytes:
        needed = f"{estimate.peak / GIB:.1f} GiB on each GPU"
        total = hardware.device_bytes
    else:
        needed = f"{estimate.host / GIB:.1f} GiB of host memory"
        total = hardware.host_bytes
    return f"it needs {needed}, and may use {USABLE_SHARE * total / GIB:.1f} of {total / GIB:.1f}"


def find_remedies(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> list[str]:
    """Describe the changes that make a run fit in memory. Each one is checked by planning the run with it.

    Changes to the config come first, the smallest foremost. More GPUs and more host memory come last.
    """

    def fits(changes: Settings, on: Hardware = hardware) -> bool:
        return make_plan(config.with_overrides(changes), model_infos, on).fits

    lora = _lora_settings(config, model_infos)
    options: dict[str, Settings] = {
        "leaving the memory settings to the planner": auto_settings(config),
        "schedule.split=false": {"schedule.split": False} if config.schedule.split is True else {},
        "schedule.mode=overlap": {"schedule.mode": "overlap"} if config.schedule.async_staleness else {},
        " ".join(as_overrides(lora)): lora,
    }
    remedies = [description for description, changes in options.items() if changes and fits(changes)]
    combined = None if remedies else next(filter(fits, _combined_remedies(config, lora)), None)
    if combined:
        remedies.append(" ".join(as_overrides(combined)))
    larger_counts = (2**power for power in range(8) if 2**power > hardware.ranks and hardware.gpu)
    gpus = next((n for n in larger_counts if fits({"memory.shard_ranks": 0}, _with_more_gpus(hardware, n))), None)
    if gpus:
        remedies.append(f"{gpus} GPUs")
    engines = len(config.sampled_roles)
    if describe_shm_shortage(engines, hardware) and fits({}, replace(hardware, shm_bytes=math.inf)):
        remedies.append(f"{shm_bytes_needed(engines, hardware) >> 20} MiB free in /dev/shm")
    device_bytes = hardware.device_bytes if hardware.gpu else math.inf
    unlimited_host = make_plan(config, model_infos, replace(hardware, host_bytes=math.inf, device_bytes=device_bytes))
    if unlimited_host.fits:
        remedies.append(f"{math.ceil(unlimited_host.host / USABLE_SHARE / GIB)} GiB of host memory")
    return remedies


def describe_loss_to_shm(config: Config, model_infos: Mapping[Role, ModelInfo], estimate: PlanEstimate) -> str:
    """Return a message if a small /dev/shm kept the planner from tensor parallelism, or else an empty string."""
    hardware = estimate.hardware
    shortage = describe_shm_shortage(len(config.sampled_roles), hardware)
    if not shortage:
        return ""
    unlimited = make_plan(config, model_infos, replace(hardware, shm_bytes=math.inf))
    if unlimited.plan.tensor_parallel == 1:
        return ""
    return (
        f"each engine has one GPU, which is predicted to take {estimate.gpu_hours} GPU-hours. With "
        f"engine.tensor_parallel={unlimited.plan.tensor_parallel} it would take {unlimited.gpu_hours}, but that "
        f"{shortage}"
    )


def suggest_tensor_parallel(ranked: Sequence[PlanEstimate]) -> PlanEstimate | None:
    """Return the best tensor-parallel plan if it is faster than the chosen one, but by too little to have been chosen.

    `ranked` is the result of `rank_plans`.
    """
    chosen = ranked[0]
    best = next((estimate for estimate in ranked if estimate.plan.tensor_parallel > 1 and estimate.fits), None)
    return best if best and chosen.plan.tensor_parallel == 1 and best.gpu_hours < chosen.gpu_hours else None


def _lora_settings(config: Config, roles: Iterable[Role]) -> dict[str, object]:
    """Return the overrides that switch these roles from full fine-tuning to LoRA."""
    fully_trained = [role for role in roles if not config.roles[role].frozen and not config.roles[role].lora_rank]
    return {f"{role}.lora_rank": _LORA_RANK for role in fully_trained}


def _combined_remedies(config: Config, lora: Settings) -> Iterator[dict[str, object]]:
    """Yield automatic memory settings together with LoRA, and then the same with ever shorter responses."""
    automatic = auto_settings(config).items()
    changes = {key: value for key, value in automatic if config.with_overrides({key: value}) != config}
    changes |= lora
    if config.schedule.async_staleness:
        changes["schedule.mode"] = "overlap"
    yield changes
    limits = {role: config.roles[role].max_response_tokens for role in config.sampled_roles}
    for halvings in range(1, _MAX_HALVINGS + 1):
        yield changes | {f"{role}.max_response_tokens": max(1, limit >> halvings) for role, limit in limits.items()}


def _with_more_gpus(hardware: Hardware, ranks: int) -> Hardware:
    """Return the hardware scaled up to this many GPUs, each with as much host memory as before."""
    node_ranks = min(ranks, max(8, hardware.node_ranks))
    host_bytes = hardware.host_bytes * node_ranks / hardware.node_ranks
    return replace(hardware, ranks=ranks, node_ranks=node_ranks, host_bytes=host_bytes)


class Saving(NamedTuple):
    """What one approximation is predicted to save. The fields are the keys of an item of `trades` in `plan --json`."""

    overrides: list[str]
    price: str  # This says how the run then differs from the exact update.
    gpu_hours: float | None = None
    saved_share: float | None = None
    obstacle: str | None = None  # This says why the run cannot use the approximation, if it cannot.


def predict_savings(config: Config, model_infos: Mapping[Role, ModelInfo], baseline: PlanEstimate) -> Iterator[Saving]:
    """Yield what each approximation that the config does not use would save on its own.

    If the config's memory settings only repeat what the planner would choose, they are chosen anew for each.
    """
    automatic = config.with_overrides(auto_settings(config))
    if automatic != config and make_plan(automatic, model_infos, baseline.hardware).plan == baseline.plan:
        config = automatic
    for changes, price in _unused_approximations(config):
        overrides = as_overrides(changes)
        try:
            estimate = make_plan(_apply_approximation(config, changes), model_infos, baseline.hardware)
        except InputError as error:
            yield Saving(overrides, price, obstacle=str(error))
            continue
        if estimate.fits:
            saved_share = round(1 - estimate.total_seconds / baseline.total_seconds, 3)
            yield Saving(overrides, price, estimate.gpu_hours, saved_share)
        else:
            yield Saving(overrides, price, obstacle="it does not fit")


def _unused_approximations(config: Config) -> Iterator[tuple[dict[str, object], str]]:
    """Yield the overrides and the price of each approximation that the config does not use yet."""
    algorithm = config.algorithm
    if not config.schedule.staleness:
        yield {"schedule.steps_per_wake": 4}, "samples up to 3 updates old"
        yield {"schedule.mode": "async", "schedule.max_staleness": 1}, "samples 1 update old"
    if "verifier" in config.sampled_roles and not algorithm.verify_by_alpha:
        yield {"algorithm.verify_by_alpha": True}, "noisier step rewards, late in the run"
    if "verifier" in config.sampled_roles and algorithm.verify_share == 1:
        yield {"algorithm.verify_share": 0.5}, "noisier step rewards"
    if config.has_kl_term and algorithm.reference_share == 1:
        yield {"algorithm.reference_share": 0.125}, "a noisier KL term"
    if algorithm.zero_advantage_share == 1:
        price = f"noisier KL and entropy terms, if {NO_SIGNAL_SHARE:.0%} of groups have no signal"
        yield {"algorithm.zero_advantage_share": 0.25}, price
    if algorithm.vocab_share == 1:
        yield {"algorithm.vocab_share": 0.125}, "a slightly noisier gradient"
    if config.engine.kind != "torch" and not config.engine.fp8:
        yield {"engine.fp8": True}, "samples from rounded weights"
    lora = _lora_settings(config, config.roles)
    if lora:
        yield lora, "only adapters learn"


def _apply_approximation(config: Config, changes: Settings) -> Config:
    """Apply and validate the changes as the command line would, which also turns on importance weights if needed."""
    config = config.with_overrides(changes)
    if config.schedule.staleness or config.engine.fp8:
        config = config.with_default_importance_cap()
    return build_config(asdict(config))


def describe_unused_sharing(config: Config) -> str:
    """Return a message if `memory.sharing` is for a verifier's engine and the run has none, or else an empty string."""
    sharing = config.memory.sharing
    if sharing not in ("verifier", "engines") or "verifier" in config.sampled_roles:
        return ""
    return f"memory.sharing = {sharing!r} is for a verifier's engine, and this run has none: use 'none' or 'all'"


def describe_context_overflow(config: Config, role: Role, model_info: ModelInfo) -> str:
    """Return a message if a role's longest sequence exceeds its model's context, or else an empty string."""
    length = config.roles[role].max_length
    positions = model_info.positions
    if length <= positions:
        return ""
    message = f"{role}.max_prompt_tokens + max_response_tokens = {length}, but the model has {positions} positions"
    if any(rope.get("rope_type") == "longrope" for rope in model_info.ropes):
        message += f" before {role}.model's longrope changes frequencies, which the trainer and vLLM do differently"
    return f"{message}: lower them"


def describe_verifier_overflow(config: Config) -> str:
    """Return a message if the longest solution to a typical problem is too long for the verifier.

    Otherwise return an empty string. The length of the verifier's template is an estimate.
    """
    if not config.verifier.enabled or config.scorer.copies_generator:
        return ""
    generator = config.generator
    may_think = generator.model and generator.chat and generator.chat_arguments.get("enable_thinking") is not False
    if may_think and generator.step_style in ("tags", "paragraphs") and has_thinking_template(generator.model):
        return ""  # The verifier is shown only the summary that follows the thinking.
    room = config.verifier.max_length
    if "verifier" in config.sampled_roles:
        room = config.verifier.max_prompt_tokens - expected_lengths(config, "verifier").template
    room -= expected_lengths(config, "generator").unshared
    if generator.max_response_tokens <= room:
        return ""
    return (
        f"a solution may have generator.max_response_tokens = {generator.max_response_tokens}, but one over "
        f"about {max(0, room)} tokens is too long for the verifier, and goes unjudged: raise verifier.max_prompt_tokens"
    )


def length_warnings(config: Config, model_infos: Mapping[Role, ModelInfo]) -> Iterator[str]:
    """Yield the warnings of `plan` about length limits that a model or the verifier cannot hold."""
    for role, info in model_infos.items():
        if config.roles[role].model and describe_context_overflow(config, role, info):
            yield f"`train` would refuse this: {describe_context_overflow(config, role, info)}"
    if describe_verifier_overflow(config):
        yield describe_verifier_overflow(config)
