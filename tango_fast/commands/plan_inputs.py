"""What `plan` reads and assumes about the GPUs, the models and the lengths, whether it predicts or measures."""

from collections.abc import Iterable

from tango_fast.commands.startup.preflight import find_model_infos
from tango_fast.config.schema import Config, Role
from tango_fast.errors import InputError
from tango_fast.model.info import ModelInfo
from tango_fast.planning import advice
from tango_fast.planning.lengths import expected_lengths


def ranks_per_node(gpus: int, per_node: int) -> int:
    """Return how many of the GPUs each node has, or raise an InputError if they would leave a node partly filled."""
    node_ranks = min(gpus, per_node)
    if node_ranks < 1 or gpus % node_ranks:
        raise InputError(f"--gpus {gpus} does not fill nodes of --gpus-per-node {per_node}: change one of them")
    return node_ranks


def model_name(config: Config, role: Role) -> str:
    """Return the name of a role's model. If it has none, use the other role's, even that of a disabled verifier."""
    name = config.roles[role].model or config.generator.model or config.verifier.model
    if not name:
        raise InputError("generator.model is not set: give a model's folder or its Hugging Face name")
    return name


def read_models(config: Config, roles: Iterable[Role]) -> dict[Role, ModelInfo]:
    """Refuse a `memory.sharing` that the run's roles cannot use, and read the model configs of these roles."""
    if advice.describe_unused_sharing(config):
        raise InputError(advice.describe_unused_sharing(config))
    return find_model_infos(config, {role: model_name(config, role) for role in roles})


def describe_lengths(config: Config) -> str:
    means = (f"{role}.mean_response_tokens={expected_lengths(config, role).response}" for role in config.sampled_roles)
    return f"Responses are taken to have {' '.join(means)}; give your own if they differ."
