"""Everything that can be found wrong before a model loads, and the job that is left when nothing is."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from tango_fast import letters
from tango_fast.builtin import cached_model
from tango_fast.config import BUILTIN, Config, EngineConfig, Role
from tango_fast.data import load_problems
from tango_fast.devices import Compute, choose_compute, host_memory
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError
from tango_fast.model.attention import repeats_keys
from tango_fast.model.decoder import Shape
from tango_fast.model.known import find_shape
from tango_fast.model.source import ModelSource, find_model
from tango_fast.planning.footprint import GIB, Hardware
from tango_fast.planning.search import Plan, make_plan, remedies, shortfall
from tango_fast.prompts import Prompter, read_template
from tango_fast.ranks import process_count, rank_count
from tango_fast.records import Problem

log = logging.getLogger(__name__)

METRICS_FILE, TRACE_FILE = "metrics.jsonl", "trace.json"


@dataclass(frozen=True)
class Job:
    config: Config  # with the planner's choices made
    problems: list[Problem]
    sources: Mapping[Role, ModelSource]
    prompters: Mapping[Role, Prompter]
    engine: EngineKind
    plan: Plan


def prepare(config: Config) -> Job:
    """The cheap checks come first, and downloads last."""
    if not config.data.train:
        raise InputError("data.train is not set: give a file of problems, as in data.train=problems.jsonl")
    compute = choose_compute(config.run)
    engine = choose_engine(config.engine, compute)
    hardware = this_hardware(config, compute, engine)
    check_folder(Path(config.run.dir), "run.dir", METRICS_FILE, TRACE_FILE, *config.roles)
    for role, settings in config.roles.items():
        if not settings.model:
            raise InputError(f"{role}.model is not set: give a model's folder or its Hugging Face name")
        if settings.lora_rank and not find_spec("peft"):
            raise InputError(f"{role}.lora_rank = {settings.lora_rank} needs peft: pip install peft")
        read_template(role, settings.template, config.generator.step_style)
    problems = load_problems(config.data.train)

    names = {role: settings.model for role, settings in config.roles.items()}
    plan = fitting_plan(config, {role: find_shape(name, f"{role}.model") for role, name in names.items()}, hardware)
    config, sources = config.changed(plan.settings), {}
    for role in sorted(names, key=lambda role: names[role].startswith(BUILTIN)):
        name = str(cached_model(role)) if names[role] == letters.NAME else names[role]
        sources[role] = find_model(name, f"{role}.model")
        _check_model(config, role, sources[role])
    prompters = {role: Prompter(config, role, s.tokenizer(), s.stop_ids) for role, s in sources.items()}
    return Job(config, _short_enough(config, problems, prompters["generator"]), sources, prompters, engine, plan)


def this_hardware(config: Config, compute: Compute, engine: EngineKind) -> Hardware:
    gpu, here = compute.device.type == "cuda", process_count(config.run)
    host = config.memory.host_gib * GIB or host_memory()
    device = (config.memory.gpu_gib * GIB or torch.cuda.get_device_properties(0).total_memory) if gpu else host / here
    forms = compute.dtype.itemsize, engine == "vllm", repeats_keys(compute.attention)
    return Hardware(rank_count(config.run), here, device, host, gpu, *forms)


def fitting_plan(config: Config, shapes: Mapping[Role, Shape], hardware: Hardware) -> Plan:
    plan = make_plan(config, shapes, hardware)
    if not plan.fits:
        advice = ", or with ".join(remedies(config, shapes, hardware)) or "smaller models or shorter sequences"
        raise InputError(f"the run does not fit: {shortfall(plan)}. It would fit with {advice}")
    return plan


def check_folder(folder: Path, key: str, *outputs: str) -> None:
    """Refuse a folder that cannot be written, or in which results would be overwritten."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{key} = {str(folder)!r}: {existing} is not a writable folder; choose another")
    for name in outputs:
        if (folder / name).exists():
            raise InputError(f"{key} = {str(folder)!r} already holds {name}: choose another folder, or remove it")


def choose_engine(settings: EngineConfig, compute: Compute) -> EngineKind:
    installed = find_spec("vllm") is not None
    if settings.kind == "vllm" and not installed:
        raise InputError("engine.kind = 'vllm', but vLLM is not installed: install the vllm extra, or use 'torch'")
    gpu, kind = compute.device.type == "cuda", settings.kind
    if kind == "auto":  # vLLM's usual build runs only on a GPU
        kind = "vllm" if installed and (gpu or _vllm_is_for_cpus()) else "torch"
    if settings.vllm and kind != "vllm":
        raise InputError(f"engine.vllm.{min(settings.vllm)} is set, but the engine is torch: remove it, or use vLLM")
    if settings.fp8 and not (gpu and kind == "vllm"):
        raise InputError("engine.fp8 = true needs vLLM on a GPU: set it to false")
    return kind


def _vllm_is_for_cpus() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or version("vllm").endswith("+cpu")


def _check_model(config: Config, role: Role, source: ModelSource) -> None:
    settings, shape = config.roles[role], Shape(source.config)
    for name, size in shape.parameters.items():
        if source.shapes.get(name) != size:
            raise InputError(f"{role}.model = {settings.model!r} has no {name} of shape {size}: save it again, whole")
    length, limit = settings.max_length, source.config.max_position_embeddings
    if length > limit:
        raise InputError(
            f"{role}.max_prompt_tokens + max_response_tokens = {length}, but the model has {limit} positions: "
            "lower them"
        )


def _short_enough(config: Config, problems: list[Problem], prompter: Prompter) -> list[Problem]:
    limit = config.generator.max_prompt_tokens
    # A token is at least a byte, so most questions need no tokenizing. The slack covers the seams.
    safe_bytes = limit - len(prompter.ask_to_solve("")) - 16
    kept = [
        problem
        for problem in problems
        if (problem.question.isascii() and len(problem.question) <= safe_bytes)
        or len(prompter.ask_to_solve(problem.question)) <= limit
    ]
    if not kept:
        raise InputError(f"generator.max_prompt_tokens = {limit} is too few for every problem's prompt: raise it")
    if dropped := len(problems) - len(kept):
        log.warning("%d of %d problems exceed generator.max_prompt_tokens and are left out", dropped, len(problems))
    return kept
