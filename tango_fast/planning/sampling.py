"""The plan of a command that only samples, such as `eval` or `distill`. Its engines stay awake together."""

from collections.abc import Mapping

from tango_fast.config.schema import Config, Role
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.plan import Plan, RolePlan
from tango_fast.planning import timing
from tango_fast.planning.choose import CPU_TOKEN_BUDGET, PlanEstimate, plan_engine
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.memory import MemoryEstimate
from tango_fast.planning.role import PlacedRole
from tango_fast.planning.tensor_parallel import candidate_sizes

_MAX_SEQUENCES = 256  # An engine runs this many requests at once, unless the config says otherwise.
_USABLE_SHARE = 0.88  # The rest of a GPU is left for CUDA contexts and graphs.
_TYPICAL_ROWS = 10_000  # Plans are compared on this many prompts, if the number is not known.


def plan_sampling(
    config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, rows: int = _TYPICAL_ROWS
) -> PlanEstimate:
    """Plan a command that only samples, and predict the time in which it answers `rows` prompts.

    Unless `engine.tensor_parallel` is set, an engine has one device if it fits there, and otherwise the fastest number.
    """
    fitting = []
    for size in candidate_sizes(config, model_infos, hardware, [Plan(hardware.ranks, 1)]):
        estimate = _plan_at_size(config, model_infos, hardware, size, rows)
        if estimate and size == 1:
            return estimate
        if estimate:
            fitting.append(estimate)
    if not fitting:
        raise InputError(
            f"the weights of the {' and the '.join(model_infos)} leave no room for one sequence in "
            f"{hardware.device_bytes / GIB:.0f} GiB: leave engine.tensor_parallel and each role's cache_gib at 0, or "
            "use more GPUs with vLLM"
        )
    return min(fitting, key=lambda estimate: estimate.total_seconds)


def _plan_at_size(
    config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, tensor_parallel: int, rows: int
) -> PlanEstimate | None:
    """Return the plan with engines of this size, or None if one of them would have no room for a sequence.

    On each device, the engines' KV caches share equally the memory that the weights leave.
    """
    roles = [
        PlacedRole(config, name, info, hardware, tensor_parallel=tensor_parallel, default_max_sequences=_MAX_SEQUENCES)
        for name, info in model_infos.items()
    ]
    engines = [role for role in roles if role.name in config.sampled_roles]
    used = 0.0
    plans = {}
    for role in roles:
        if role in engines:
            used += MemoryEstimate(role).engine_weights + MemoryEstimate(role).decoding_buffers(role.max_sequences)
        else:  # A reward model has no cache, but PRIME's has a reference.
            used += role.weights * hardware.value_bytes * (2 if role.has_reference else 1)
            plans[role.name] = RolePlan(role.settings.micro_batch_tokens or CPU_TOKEN_BUDGET)
    free = _USABLE_SHARE * hardware.device_bytes - used
    room = free / max(1, len(engines)) / (1 if hardware.paged_cache else 2)
    seconds = 0.0
    for role in engines:
        sequence = MemoryEstimate(role).sequence_cache
        wanted = role.max_sequences * sequence if hardware.gpu else max(sequence, GIB)
        cache_bytes = role.settings.cache_gib * GIB or min(room, wanted)
        if cache_bytes < sequence:
            return None
        plans[role.name] = plan_engine(role, cache_bytes)
        used += cache_bytes
        seconds += timing.sampling_seconds(role, cache_bytes, rows)
    plan = Plan(hardware.ranks, 1, roles=plans, tensor_parallel=tensor_parallel)
    return PlanEstimate(plan, hardware, {"engines": used}, 0, 0, {}, seconds, 0)
