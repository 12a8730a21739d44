"""Which tensor parallel sizes a run can use, given its models, its nodes and their shared memory."""

import math
from collections.abc import Iterator, Mapping, Sequence

from tango_fast.config.schema import Config, Role
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.plan import Plan
from tango_fast.planning.hardware import Hardware

_MIB = 2**20
# vLLM refuses to create a message queue unless this much of /dev/shm is free, though it writes to little of it.
_QUEUE_BYTES = 241 * _MIB
_NCCL_SHM_BYTES = 33 * _MIB  # Each rank and each worker was measured to take this much, beside an H100.
_VOCABULARY_PADDING = 64  # vLLM pads the vocabulary to a multiple of this before it divides it.
# vLLM divides each of these sizes among an engine's workers, if the model's config has it.
_DIVIDED_SIZES = (
    *("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads"),
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
)


def candidate_sizes(
    config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, layouts: Sequence[Plan]
) -> list[int]:
    """Return the tensor parallel sizes that the planner may choose from, for any of these layouts of the ranks.

    That is only `engine.tensor_parallel` if it is set. If it cannot work, raise an InputError with the sizes that can.
    """
    configured = config.engine.tensor_parallel
    sampled = {role: info for role, info in model_infos.items() if role in config.sampled_roles}
    if not hardware.engines or not sampled or not (configured or hardware.gpu):
        return [1]

    def find_obstacle(size: int) -> str:
        return next(_obstacles(size, sampled, hardware, layouts), "") if size > 1 else ""

    possible = [size for size in range(1, hardware.node_ranks + 1) if not find_obstacle(size)]
    if configured and configured not in possible:
        raise InputError(
            f"engine.tensor_parallel = {configured} {find_obstacle(configured)}: "
            f"set it to {' or '.join(map(str, possible))}, or to 0 to let the planner choose"
        )
    return [configured] if configured else possible


def suits_layout(size: int, layout: Plan) -> bool:
    """Return whether engines of this size stay within the halves of a split, if the layout has one."""
    return layout.sampling_ranks("verifier").start % size == 0


def shm_bytes_needed(engines: int, hardware: Hardware) -> int:
    """Return the free space that a node needs in /dev/shm, if each of its devices has this many vLLM workers."""
    return _QUEUE_BYTES + (1 + engines) * hardware.node_ranks * _NCCL_SHM_BYTES


def describe_shm_shortage(engines: int, hardware: Hardware) -> str:
    """Return a phrase that says how much of /dev/shm tensor parallelism lacks, or "" if there is enough."""
    needed = shm_bytes_needed(engines, hardware)
    if hardware.shm_bytes >= needed:
        return ""
    return (
        f"needs {needed // _MIB} MiB in /dev/shm, which has {hardware.shm_bytes // _MIB:.0f} free (in Docker, pass "
        "--ipc=host or --shm-size)"
    )


def _obstacles(
    size: int, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, layouts: Sequence[Plan]
) -> Iterator[str]:
    """Yield a phrase for each reason why these models' engines cannot span `size` devices."""
    if not hardware.paged_cache:
        yield "needs vLLM, and the engine is torch"
    if hardware.node_ranks % size:
        yield f"does not divide the {hardware.node_ranks} devices of a node"
    if not any(suits_layout(size, layout) for layout in layouts):
        yield "would put one engine in both halves of schedule.split = true"
    for role, info in model_infos.items():
        sizes = {key: getattr(info.config, key, None) for key in _DIVIDED_SIZES}
        sizes["padded vocabulary"] = math.ceil(info.config.vocab_size / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        if size % info.kv_heads:  # With more devices than key-value heads, each head is copied to several.
            sizes["num_key_value_heads"] = info.kv_heads
        for name, value in sizes.items():
            if isinstance(value, int) and value % size:
                yield f"does not divide the {role}'s {name} of {value}"
    shortage = describe_shm_shortage(len(model_infos), hardware)
    if shortage:
        yield shortage
