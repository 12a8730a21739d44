"""What can be found wrong with a command's machine and models before any weights load."""

import os
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from tango_fast.checkpoint.folder import check_room
from tango_fast.checks.machine import require_compiler
from tango_fast.checks.model import require_supported_model
from tango_fast.config.schema import ROLES, Config, EngineConfig, Role
from tango_fast.data import letters
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError, log, warn
from tango_fast.model import lora
from tango_fast.model.attention import repeats_keys
from tango_fast.model.decoder import LIGER_FAMILIES, as_classifier, classifies_tokens, is_classifier
from tango_fast.model.find import find_model, find_model_info, with_turn_end
from tango_fast.model.info import ModelInfo
from tango_fast.model.recurrent import uses_fla
from tango_fast.model.source import ModelSource
from tango_fast.planning.advice import describe_context_overflow
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.role import PlacedRole
from tango_fast.runtime.devices import Compute, choose_compute, host_memory_bytes, mps_is_running
from tango_fast.runtime.distributed import local_rank_count, rank_count
from tango_fast.runtime.files import cache_folder
from tango_fast.runtime.processes import under_torchrun
from tango_fast.text.prompts import Prompter, load_template


def detect_hardware(config: Config) -> tuple[EngineKind, Hardware]:
    """Choose the engine, and describe this job's ranks and their memory, for a command that trains."""
    if config.engine.tensor_parallel > 1:
        raise InputError("engine.tensor_parallel is for commands that only sample: set it to 1 for training")
    return _describe_machine(config)


def detect_sampling_hardware(config: Config) -> tuple[EngineKind, Hardware]:
    """Choose the engine, and describe this machine's devices, for a command that only samples."""
    engine, hardware = _describe_machine(config)
    devices = config.engine.tensor_parallel
    if under_torchrun():
        raise InputError("this command uses one machine's devices by itself: run it without torchrun")
    if devices > 1 and engine != "vllm":
        raise InputError(f"engine.tensor_parallel = {devices} needs vLLM: install the vllm extra, or set it to 1")
    ranks = hardware.ranks if hardware.gpu else config.run.processes or devices
    if ranks % devices:
        raise InputError(f"engine.tensor_parallel = {devices} does not divide {ranks} devices: change it")
    return engine, replace(hardware, ranks=ranks)


def _describe_machine(config: Config) -> tuple[EngineKind, Hardware]:
    compute = choose_compute(config.run)
    engine = choose_engine(config.engine, compute)
    require_compiler(compute, engine)
    gpu = compute.device.type == "cuda"
    here = local_rank_count(config.run)
    ranks = rank_count(config.run)
    host = config.memory.host_gib * GIB or host_memory_bytes()
    device = torch.cuda.get_device_properties(0).total_memory if gpu else host / here
    if gpu and config.memory.gpu_gib:
        device = min(device, config.memory.gpu_gib * GIB)
    forms = compute.dtype.itemsize, engine == "vllm", repeats_keys(compute.attention)
    return engine, Hardware(ranks, here, device, host, gpu, *forms, concurrent=not gpu or mps_is_running())


def choose_engine(settings: EngineConfig, compute: Compute) -> EngineKind:
    installed = find_spec("vllm") is not None
    if settings.kind == "vllm" and not installed:
        raise InputError("engine.kind = 'vllm', but vLLM is not installed: install the vllm extra, or use 'torch'")
    gpu = compute.device.type == "cuda"
    kind = settings.kind
    if kind == "auto":  # vLLM's usual build runs only on a GPU
        kind = "vllm" if installed and (gpu or _vllm_is_for_cpus()) else "torch"
    if settings.vllm and kind != "vllm":
        raise InputError(f"engine.vllm.{min(settings.vllm)} is set, but the engine is torch: remove it, or use vLLM")
    if settings.fp8 and not (gpu and kind == "vllm"):
        raise InputError("engine.fp8 = true needs vLLM on a GPU: set it to false")
    if settings.speculation is True and not (gpu and kind == "vllm"):
        raise InputError("engine.speculation = true needs vLLM on a GPU: set it to false")
    return kind


def _vllm_is_for_cpus() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or version("vllm").endswith("+cpu")


def check_roles(config: Config, roles: Iterable[Role]) -> None:
    """What can be told without any model's files."""
    for role in roles:
        if role not in config.roles:
            raise InputError("verifier.enabled = false, but this needs the verifier: enable it, and set verifier.model")
        settings = config.roles[role]
        if not settings.model:
            raise InputError(f"{role}.model is not set: give a model's folder or its Hugging Face name")
        load_template(config, role)


def find_model_infos(config: Config, models: Mapping[Role, str]) -> dict[Role, ModelInfo]:
    shapes = {role: find_model_info(name, f"{role}.model") for role, name in models.items()}
    for role, shape in shapes.items():
        require_supported_model(shape, role, models[role])
        if config.roles[role].lora_rank and not lora.target_modules(shape.skeleton):
            raise InputError(f"{role}.model = {models[role]!r} has no linear layer to adapt: set {role}.lora_rank=0")
        if role == "generator" and not config.generator.model:  # `plan` lends it the verifier's shape, but not its head
            shape.config.architectures = None
            shapes[role] = ModelInfo(shape.config)
        _check_step_head(shape, f"{role}.model = {models[role]!r}", config.head_of(role) == "step")
    if config.scorer.head == "score" and "verifier" in shapes:
        shapes["verifier"] = ModelInfo(as_classifier(shapes["verifier"].config))
    return shapes


def _check_step_head(shape: ModelInfo, where: str, wanted: bool) -> None:
    if classifies_tokens(shape.config) and not wanted:
        raise InputError(f"{where} classifies tokens: use it as the verifier, with verifier.kind=prm")
    if wanted and not classifies_tokens(shape.config):
        built = (shape.config.architectures or ["language model"])[0]
        raise InputError(f"{where} is a {built}, and so no PRM: give a …ForTokenClassification folder, or Qwen's PRM")
    if wanted and shape.config.num_labels != 2:
        raise InputError(f"{where} has {shape.config.num_labels} labels, and so is no PRM: give a model with two")


def adjust_defaults_for_models(config: Config, shapes: dict[Role, ModelInfo]) -> Config:
    """The defaults that experts and recurrent layers change."""
    sampled = [shapes[role] for role in config.sampled_roles]
    whole_distributions = all(settings.top_p == 1 for settings in config.roles.values())
    if any(shape.expert_weights for shape in sampled) and whole_distributions:
        config = config.with_default_importance_cap()
    if any(shape.recurrent_layers for shape in sampled) and config.engine.speculation == "auto":
        config = config.with_overrides({"engine.speculation": False})  # the check of drafts has no state to roll back
    return config


def find_roles(
    config: Config, roles: Iterable[Role], trained: Container[Role] = ()
) -> tuple[dict[Role, ModelSource], dict[Role, Prompter]]:
    """Download the models if need be, and check their files. The run's checkpoints hold the `trained` roles."""
    compute = choose_compute(config.run)
    sources: dict[Role, ModelSource] = {}
    for role in roles:
        settings = config.roles[role]
        name = resolve_model_name(settings.model, "generator" if config.scorer.copies_generator else role)
        source = find_model(name, f"{role}.model", settings.trust_remote_code, compute.dtype)
        source = with_turn_end(source, settings.chat_arguments) if settings.chat else source
        require_supported_model(ModelInfo(source.config), role, settings.model)
        if config.head_of(role) == "score":
            if settings.frozen and role not in trained and not is_classifier(source.config):
                raise InputError(
                    f"verifier.frozen = true, but {name} has no trained head: give a …ForSequenceClassification folder"
                )
            source = source.with_score_head()
        elif is_classifier(source.config) and not classifies_tokens(source.config):
            raise InputError(f"{role}.model = {name!r} is a classifier: use it as the verifier, with verifier.kind=orm")
        _check_model(config, role, source)
        _log_paths(config, role, ModelInfo(source.config), compute)
        sources[role] = source
    return sources, {role: Prompter(config, role, s.tokenizer(), s.stop_ids) for role, s in sources.items()}


def resolve_model_name(model: str, role: Role) -> str:
    """The built-in model's folder for this role. Any other name stays as it is."""
    return str(warm_start_folders(builtin_folder())[role]) if model == letters.NAME else model


def builtin_folder() -> Path:
    """Of the warm start of seed 0. Stored runs name it, so neither it nor its weights may change."""
    return cache_folder() / "letters-82a9d621ee7e"


def warm_start_folders(folder: Path) -> dict[Role, Path]:
    return {role: folder / f"sft-{role}" / role for role in ROLES}


def _check_model(config: Config, role: Role, source: ModelSource) -> None:
    where = f"{role}.model = {config.roles[role].model!r}"
    shape = ModelInfo(source.config)
    for parameter, whole in shape.parameters.items():
        for name, size in source.stored.stored_sizes(parameter, whole).items():
            if source.shapes.get(name) != size:
                raise InputError(f"{where} has no {name} of shape {size}: save it again, whole")
    if describe_context_overflow(config, role, shape):
        raise InputError(describe_context_overflow(config, role, shape))


def _log_paths(config: Config, role: Role, shape: ModelInfo, compute: Compute) -> None:
    kind = shape.config.model_type
    if compute.layers == "liger" and kind not in LIGER_FAMILIES:
        log.info("the %s runs on stock layers, as Liger's do not fit %s", role, kind)
    if shape.recurrent_layers and compute.device.type == "cuda" and not uses_fla(compute.device):
        warn("the %s's recurrent layers run in plain torch, which is slow: pip install flash-linear-attention", role)
    elif shape.recurrent_layers:
        log.info(
            "the %s's recurrent layers run %s",
            role,
            "on flash-linear-attention" if uses_fla(compute.device) else "in plain torch",
        )
    if shape.expert_weights and config.roles[role].lora_rank:
        log.info("the %s's adapters leave its experts and routers as they are", role)


def log_routing(config: Config, shapes: Mapping[Role, ModelInfo]) -> None:
    for role in (role for role in config.sampled_roles if shapes[role].expert_weights):
        note = f"the {role}'s sampler may route a token to other experts than its trainer, as logprob_gap shows"
        if config.algorithm.importance_cap:
            log.info("%s; importance weights up to %g correct that", note, config.algorithm.importance_cap)
        else:
            warn("%s: set top_p to 1", note)


def check_disk(config: Config, shapes: Mapping[Role, ModelInfo], hardware: Hardware) -> None:
    trained = [
        PlacedRole(config, role, shape, hardware) for role, shape in shapes.items() if not config.roles[role].frozen
    ]
    check_room(config, sum(12 * role.trained_weights for role in trained), sum(4 * role.weights for role in trained))
