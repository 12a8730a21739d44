"""Checks of a command's machine and models, which all run before any weights are loaded."""

import os
import shutil
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from tango_fast.checkpoint.folder import check_disk_space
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
from tango_fast.planning.sft_outputs import require_sft_outputs
from tango_fast.runtime.devices import Compute, choose_compute, host_memory_bytes, mps_is_running
from tango_fast.runtime.distributed import local_rank_count, rank_count
from tango_fast.runtime.files import cache_folder
from tango_fast.runtime.processes import under_torchrun
from tango_fast.text.prompts import Prompter
from tango_fast.text.template import load_template

_SHM = Path("/dev/shm")


def detect_sampling_hardware(config: Config) -> tuple[EngineKind, Hardware]:
    """Choose the engine, and describe this machine's devices, for a command that only samples."""
    engine, hardware = detect_hardware(config)
    if under_torchrun():
        raise InputError("this command uses one machine's devices by itself: run it without torchrun")
    ranks = hardware.ranks if hardware.gpu else config.run.processes or config.engine.tensor_parallel or 1
    return engine, replace(hardware, ranks=ranks, node_ranks=ranks)


def detect_hardware(config: Config) -> tuple[EngineKind, Hardware]:
    """Choose the engine, and describe this job's ranks and their memory as the planner needs them."""
    compute = choose_compute(config.run)
    engine = choose_engine(config.engine, compute)
    require_compiler(compute, engine)
    gpu = compute.device.type == "cuda"
    node_ranks = local_rank_count(config.run)
    host_bytes = config.memory.host_gib * GIB or host_memory_bytes()
    device_bytes = torch.cuda.get_device_properties(0).total_memory if gpu else host_bytes / node_ranks
    if gpu and config.memory.gpu_gib:
        device_bytes = min(device_bytes, config.memory.gpu_gib * GIB)
    return engine, Hardware(
        rank_count(config.run),
        node_ranks,
        device_bytes,
        host_bytes,
        gpu,
        value_bytes=compute.dtype.itemsize,
        paged_cache=engine == "vllm",
        repeats_keys=repeats_keys(compute.attention),
        concurrent=not gpu or mps_is_running(),
        liger=compute.layers == "liger",
        shm_bytes=shutil.disk_usage(_SHM).free if _SHM.is_dir() else 0,
    )


def choose_engine(settings: EngineConfig, compute: Compute) -> EngineKind:
    """Resolve `engine.kind` for this machine, and refuse the engine settings that the chosen engine cannot apply."""
    installed = find_spec("vllm") is not None
    if settings.kind == "vllm" and not installed:
        raise InputError("engine.kind = 'vllm', but vLLM is not installed: install the vllm extra, or use 'torch'")
    gpu = compute.device.type == "cuda"
    kind = settings.kind
    if kind == "auto":  # vLLM's usual build runs only on a GPU.
        kind = "vllm" if installed and (gpu or _vllm_is_cpu_build()) else "torch"
    if settings.vllm and kind != "vllm":
        raise InputError(f"engine.vllm.{min(settings.vllm)} is set, but the engine is torch: remove it, or use vLLM")
    for key, value in (("engine.fp8", settings.fp8), ("engine.speculation", settings.speculation)):
        if value is True and not (gpu and kind == "vllm"):
            raise InputError(f"{key} = true needs vLLM on a GPU: set it to false")
    return kind


def _vllm_is_cpu_build() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or version("vllm").endswith("+cpu")


def check_roles(config: Config, roles: Iterable[Role]) -> None:
    """Check that each role is enabled, names a model and has a valid template. This reads no model's files."""
    for role in roles:
        if role not in config.roles:
            raise InputError("verifier.enabled = false, but this needs the verifier: enable it, and set verifier.model")
        if not config.roles[role].model:
            raise InputError(f"{role}.model is not set: give a model's folder or its Hugging Face name")
        require_sft_outputs(config, [role])
        load_template(config, role)


def find_model_infos(config: Config, models: Mapping[Role, str]) -> dict[Role, ModelInfo]:
    """Return the architecture of each role's named model, without its weights, and check that it suits the role."""
    infos = {role: find_model_info(name, f"{role}.model") for role, name in models.items()}
    for role, info in infos.items():
        require_supported_model(info, role, models[role])
        if config.roles[role].lora_rank and not lora.target_modules(info.skeleton):
            raise InputError(f"{role}.model = {models[role]!r} has no linear layer to adapt: set {role}.lora_rank=0")
        # With no generator model, `plan` assumes the verifier's architecture, but not its classification head.
        if role == "generator" and not config.generator.model:
            info.config.architectures = None
            infos[role] = ModelInfo(info.config)
        _check_step_head(info, f"{role}.model = {models[role]!r}", is_prm=config.head_of(role) == "step")
    if config.scorer.head == "score" and "verifier" in infos:
        infos["verifier"] = ModelInfo(as_classifier(infos["verifier"].config))
    return infos


def _check_step_head(info: ModelInfo, setting: str, is_prm: bool) -> None:
    """Check that the model has a two-label token classification head exactly if it is to be used as a PRM."""
    if classifies_tokens(info.config) and not is_prm:
        raise InputError(f"{setting} classifies tokens: use it as the verifier, with verifier.kind=prm")
    if is_prm and not classifies_tokens(info.config):
        kind = (info.config.architectures or ["language model"])[0]
        raise InputError(f"{setting} is a {kind}, not a PRM: give a …ForTokenClassification folder, or Qwen's PRM")
    if is_prm and info.config.num_labels != 2:
        raise InputError(f"{setting} has {info.config.num_labels} labels, but a PRM has two: give another model")


def adjust_defaults_for_models(config: Config, infos: dict[Role, ModelInfo]) -> Config:
    """Adjust the defaults for MoE and recurrent models.

    An MoE model's sampler and trainer may route a token to different experts, so importance weights are turned on if
    they can be: they need `top_p` = 1. Speculative decoding is turned off for recurrent layers, whose state cannot be
    rolled back when draft tokens are rejected.
    """
    sampled = [infos[role] for role in config.sampled_roles]
    has_full_top_p = all(settings.top_p == 1 for settings in config.roles.values())
    if any(info.expert_weights for info in sampled) and has_full_top_p:
        config = config.with_default_importance_cap()
    if any(info.recurrent_layers for info in sampled) and config.engine.speculation == "auto":
        config = config.with_overrides({"engine.speculation": False})
    return config


def find_model_files(
    config: Config, roles: Iterable[Role], trained: Container[Role] = ()
) -> tuple[dict[Role, ModelSource], dict[Role, Prompter]]:
    """Return each role's model files and prompter, after downloading the files if need be and checking them.

    The `trained` roles get their weights from the run's checkpoints, so their files need not have a trained head.
    """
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
        _check_model_files(config, role, source)
        _log_fallbacks(config, role, ModelInfo(source.config), compute)
        sources[role] = source
    prompters = {role: Prompter(config, role, source.tokenizer(), source.stop_ids) for role, source in sources.items()}
    return sources, prompters


def resolve_model_name(model: str, role: Role) -> str:
    """Return the role's folder if `model` names the built-in model, and any other name unchanged."""
    return str(warm_start_folders(builtin_folder())[role]) if model == letters.NAME else model


def builtin_folder() -> Path:
    """Return the cache folder of the built-in models, which are the warm start of seed 0.

    Saved runs refer to this folder, so neither its name nor its weights may change.
    """
    return cache_folder() / "letters-82a9d621ee7e"


def warm_start_folders(folder: Path) -> dict[Role, Path]:
    """Return where a warm start in `folder` leaves each role's fine-tuned model."""
    return {role: folder / f"sft-{role}" / role for role in ROLES}


def _check_model_files(config: Config, role: Role, source: ModelSource) -> None:
    """Check that the files hold every tensor that the model needs, and that its context fits the role's lengths."""
    setting = f"{role}.model = {config.roles[role].model!r}"
    info = ModelInfo(source.config)
    for parameter, full_size in info.parameters.items():
        for name, size in source.stored.stored_sizes(parameter, full_size).items():
            if source.shapes.get(name) != size:
                raise InputError(f"{setting} has no {name} of shape {size}: save the complete model again")
    overflow = describe_context_overflow(config, role, info)
    if overflow:
        raise InputError(overflow)


def _log_fallbacks(config: Config, role: Role, info: ModelInfo, compute: Compute) -> None:
    """Log where the model's layers run on other code than the settings suggest, or are not trained."""
    kind = info.config.model_type
    if compute.layers == "liger" and kind not in LIGER_FAMILIES:
        log.info("the %s runs on stock layers, as Liger's do not fit %s", role, kind)
    if info.recurrent_layers and uses_fla(compute.device):
        log.info("the %s's recurrent layers run on flash-linear-attention", role)
    elif info.recurrent_layers and compute.device.type == "cuda":
        warn("the %s's recurrent layers run in plain torch, which is slow: pip install flash-linear-attention", role)
    elif info.recurrent_layers:
        log.info("the %s's recurrent layers run in plain torch", role)
    if info.expert_weights and config.roles[role].lora_rank:
        log.info("the %s's adapters leave its experts and routers as they are", role)


def log_expert_routing(config: Config, infos: Mapping[Role, ModelInfo]) -> None:
    """Log that an MoE model's sampler and trainer may route differently, and warn if nothing corrects for that."""
    for role in (role for role in config.sampled_roles if infos[role].expert_weights):
        note = f"the {role}'s sampler may route a token to other experts than its trainer, as logprob_gap shows"
        if config.algorithm.importance_cap:
            log.info("%s; importance weights up to %g correct that", note, config.algorithm.importance_cap)
        else:
            warn("%s: set top_p to 1", note)


def check_disk(config: Config, infos: Mapping[Role, ModelInfo], hardware: Hardware) -> None:
    """Refuse a run folder that has no room for the checkpoints and the final models.

    A checkpoint takes 12 bytes per trained weight (its fp32 value and Adam's two moments), and a model 4 per weight.
    """
    trained = [PlacedRole(config, role, infos[role], hardware) for role in infos if not config.roles[role].frozen]
    check_disk_space(
        config, sum(12 * role.trained_weights for role in trained), sum(4 * role.weights for role in trained)
    )
