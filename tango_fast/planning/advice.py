"""Advice: why a run does not fit and what would, what each trade saves, and what to beware of."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import NamedTuple

from tango_fast.config.load import build_config
from tango_fast.config.schema import OFF_POLICY_CAP, Config, Role, Settings
from tango_fast.errors import InputError
from tango_fast.model.find import thinks
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import USABLE, PlanEstimate, as_overrides, make_plan, open_settings
from tango_fast.planning.memory import GIB, Hardware, expected_lengths
from tango_fast.planning.steps import NO_SIGNAL

_LORA_RANK = 32
_HALVINGS = 3  # of the responses' limits


def require_fitting_plan(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> PlanEstimate:
    forecast = make_plan(config, shapes, hardware)
    if not forecast.fits:
        advice = ", or with ".join(remedies(config, shapes, hardware)) or "smaller models or shorter sequences"
        raise InputError(f"the run does not fit: {shortfall(forecast)}. It would fit with {advice}")
    return forecast


def shortfall(plan: PlanEstimate) -> str:
    hardware = plan.hardware
    if hardware.gpu and plan.peak > USABLE * hardware.device_bytes:
        needed = plan.peak
        held = hardware.device_bytes
        where = "on each GPU"
    else:
        needed = plan.host
        held = hardware.host_bytes
        where = "of host memory"
    return f"it needs {needed / GIB:.1f} GiB {where}, and may use {USABLE * held / GIB:.1f} of {held / GIB:.1f}"


def remedies(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> list[str]:
    """Each was planned, and fits. Those that keep the hardware come first, the smallest change foremost."""

    def fits(changes: Settings, on: Hardware = hardware) -> bool:
        return make_plan(config.with_overrides(changes), shapes, on).fits

    trained = [role for role in shapes if not config.roles[role].frozen and not config.roles[role].lora_rank]
    adapters = {f"{role}.lora_rank": _LORA_RANK for role in trained}
    options: dict[str, Settings] = {
        "leaving the memory settings to the planner": open_settings(config),
        "schedule.split=false": {"schedule.split": False} if config.schedule.split is True else {},
        "schedule.mode=overlap": {"schedule.mode": "overlap"} if config.schedule.async_staleness else {},
        " ".join(as_overrides(adapters)): adapters,
    }
    found = [name for name, changes in options.items() if changes and fits(changes)]
    nearest = None if found else next(filter(fits, _combinations(config, adapters)), None)
    if nearest:
        found.append(" ".join(as_overrides(nearest)))
    more = (2**power for power in range(8) if 2**power > hardware.ranks and hardware.gpu)
    ranks = next((n for n in more if fits({"memory.shard_ranks": 0}, _grown(hardware, n))), None)
    if ranks:
        found.append(f"{ranks} GPUs")
    roomy = make_plan(config, shapes, _with_host(hardware, math.inf))
    if roomy.fits:
        found.append(f"{math.ceil(roomy.host / USABLE / GIB)} GiB of host memory")
    return found


def _combinations(config: Config, adapters: Settings) -> Iterator[dict[str, object]]:
    """Open memory settings and adapters together, and then ever shorter responses too."""
    changes = {
        key: value for key, value in open_settings(config).items() if config.with_overrides({key: value}) != config
    }
    changes |= adapters
    if config.schedule.async_staleness:
        changes["schedule.mode"] = "overlap"
    yield changes
    for halvings in range(1, _HALVINGS + 1):
        limits = {role: config.roles[role].max_response_tokens for role in config.sampled_roles}
        yield changes | {f"{role}.max_response_tokens": max(1, limit >> halvings) for role, limit in limits.items()}


def _grown(hardware: Hardware, ranks: int) -> Hardware:
    node_ranks = min(ranks, max(8, hardware.node_ranks))
    host = hardware.host_bytes * node_ranks / hardware.node_ranks
    return replace(hardware, ranks=ranks, node_ranks=node_ranks, host_bytes=host)


def _with_host(hardware: Hardware, host: float) -> Hardware:
    return replace(hardware, host_bytes=host, device_bytes=hardware.device_bytes if hardware.gpu else host)


class Saving(NamedTuple):
    overrides: list[str]
    price: str
    gpu_hours: float | None = None
    saved_share: float | None = None
    obstacle: str | None = None  # why the trade cannot be made


def savings(config: Config, shapes: Mapping[Role, ModelInfo], exact: PlanEstimate) -> Iterator[Saving]:
    """Of each trade that the config has not made, alone. Settings that only repeat the planner's are chosen again."""
    opened = config.with_overrides(open_settings(config))
    if opened != config and make_plan(opened, shapes, exact.hardware).plan == exact.plan:
        config = opened
    for changes, price in _trades(config):
        saving = Saving(as_overrides(changes), price)
        try:
            traded = make_plan(_validated(config.with_overrides(changes)), shapes, exact.hardware)
        except InputError as refusal:
            yield saving._replace(obstacle=str(refusal))
            continue
        saved = round(1 - traded.total_seconds / exact.total_seconds, 3)
        yield (
            saving._replace(gpu_hours=traded.gpu_hours, saved_share=saved)
            if traded.fits
            else saving._replace(obstacle="it does not fit")
        )


def _trades(config: Config) -> Iterator[tuple[dict[str, object], str]]:
    algorithm = config.algorithm
    if not config.schedule.staleness:
        yield {"schedule.steps_per_wake": 4}, "samples up to 3 updates old"
        yield {"schedule.mode": "async", "schedule.max_staleness": 1}, "samples 1 update old"
    if "verifier" in config.sampled_roles and not algorithm.verify_by_alpha:
        yield {"algorithm.verify_by_alpha": True}, "noisier step rewards, late in the run"
    if "verifier" in config.sampled_roles and algorithm.verify_share == 1:
        yield {"algorithm.verify_share": 0.5}, "noisier step rewards"
    if algorithm.kl_coef and algorithm.reference_share == 1:
        yield {"algorithm.reference_share": 0.125}, "a noisier KL term"
    if algorithm.zero_advantage_share == 1:
        yield (
            {"algorithm.zero_advantage_share": 0.25},
            f"noisier KL and entropy terms, if {NO_SIGNAL:.0%} of groups have no signal",
        )
    if config.engine.kind != "torch" and not config.engine.fp8:
        yield {"engine.fp8": True}, "samples from rounded weights"
    in_full = [role for role, settings in config.roles.items() if not settings.frozen and not settings.lora_rank]
    if in_full:
        yield {f"{role}.lora_rank": _LORA_RANK for role in in_full}, "only adapters learn"


def _validated(config: Config) -> Config:
    """As if the trade had been given on the command line, which also turns importance weights on."""
    if (config.schedule.staleness or config.engine.fp8) and not config.algorithm.importance_cap:
        config = config.with_overrides({"algorithm.importance_cap": OFF_POLICY_CAP})
    return build_config(asdict(config))


def idle_sharing(config: Config) -> str:
    """Why `memory.sharing` names an engine that the run has not, if it does."""
    sharing = config.memory.sharing
    if sharing not in ("verifier", "engines") or config.scorer.generative:
        return ""
    return f"memory.sharing = {sharing!r} is for a verifier's engine, and this run has none: use 'none' or 'all'"


def beyond_context(config: Config, role: Role, shape: ModelInfo) -> str:
    length = config.roles[role].max_length
    if length <= shape.positions:
        return ""
    fault = f"{role}.max_prompt_tokens + max_response_tokens = {length}, but the model has {shape.positions} positions"
    if any(rope.get("rope_type") == "longrope" for rope in shape.ropes):
        fault += f" before {role}.model's longrope changes frequencies, which the trainer and vLLM do differently"
    return f"{fault}: lower them"


def beyond_the_verifier(config: Config) -> str:
    """Whether the longest solution to a usual problem is read. The template's length is estimated."""
    if not config.verifier.enabled or config.scorer.mirrors_generator:
        return ""
    generator = config.generator
    may_think = generator.model and generator.chat and generator.chat_arguments.get("enable_thinking") is not False
    if may_think and generator.step_style in ("tags", "paragraphs") and thinks(generator.model):
        return ""  # it is shown only the summary
    limit = config.verifier.max_prompt_tokens if config.scorer.generative else config.verifier.max_length
    template = expected_lengths(config, "verifier").template if config.scorer.generative else 0
    room = limit - template - expected_lengths(config, "generator").own
    if config.generator.max_response_tokens <= room:
        return ""
    return (
        f"a solution may have generator.max_response_tokens = {config.generator.max_response_tokens}, but one over "
        f"about {max(0, room)} tokens is too long for the verifier, and goes unjudged: raise verifier.max_prompt_tokens"
    )


def cautions(config: Config, shapes: Mapping[Role, ModelInfo]) -> Iterator[str]:
    """For `plan`, which has only the models' shapes."""
    for role, shape in shapes.items():
        if config.roles[role].model and beyond_context(config, role, shape):
            yield f"`train` would refuse this: {beyond_context(config, role, shape)}"
    if beyond_the_verifier(config):
        yield beyond_the_verifier(config)
