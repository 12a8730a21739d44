"""Everything that can be found wrong before a model loads, and the job that is left when nothing is."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tango_fast import letters
from tango_fast.builtin import cached_model
from tango_fast.config import BUILTIN, Config, EngineConfig, Role
from tango_fast.data import load_problems
from tango_fast.devices import Compute, choose_compute
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError
from tango_fast.model.decoder import Shape
from tango_fast.model.source import ModelSource, find_model
from tango_fast.prompts import Prompter, read_template
from tango_fast.ranks import process_count
from tango_fast.records import Problem

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.jsonl"


@dataclass(frozen=True)
class Job:
    config: Config
    problems: list[Problem]
    sources: Mapping[Role, ModelSource]
    prompters: Mapping[Role, Prompter]
    engine: EngineKind


def prepare(config: Config) -> Job:
    """The cheap checks come first, and downloads last."""
    compute = choose_compute(config.run)
    process_count(config.run)
    engine = choose_engine(config.engine, compute)
    check_folder(Path(config.run.dir), "run.dir", METRICS_FILE, *config.roles)
    for role, settings in config.roles.items():
        read_template(role, settings.template, config.generator.step_style)
    problems = load_problems(config.data.train)

    names = {role: settings.model for role, settings in config.roles.items()}
    sources = {}
    for role in sorted(names, key=lambda role: names[role].startswith(BUILTIN)):
        name = str(cached_model(role)) if names[role] == letters.NAME else names[role]
        if name.startswith(BUILTIN):
            raise InputError(f"{role}.model = {name!r}: the only built-in model is {letters.NAME}")
        sources[role] = find_model(name, f"{role}.model")
        _check_fit(config, role, sources[role], compute)
    prompters = {role: Prompter(config, role, s.tokenizer(), s.stop_ids) for role, s in sources.items()}
    return Job(config, _short_enough(config, problems, prompters["generator"]), sources, prompters, engine)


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
    if settings.kind == "auto":  # vLLM's usual build runs only on a GPU
        return "vllm" if installed and (compute.device.type == "cuda" or _vllm_is_for_cpus()) else "torch"
    return settings.kind


def _vllm_is_for_cpus() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or version("vllm").endswith("+cpu")


def _check_fit(config: Config, role: Role, source: ModelSource, compute: Compute) -> None:
    settings, shape = config.roles[role], Shape(source.config)
    for name, size in shape.parameters.items():
        if source.shapes.get(name) != size:
            raise InputError(f"{role}.model = {settings.model!r} has no {name} of shape {size}: save it again, whole")
    length, limit = settings.max_prompt_tokens + settings.max_response_tokens, source.config.max_position_embeddings
    if length > limit:
        raise InputError(
            f"{role}.max_prompt_tokens + max_response_tokens = {length}, but the model has {limit} positions: "
            "lower them"
        )
    needed = length * shape.cache_values * compute.dtype.itemsize / 2**30
    if needed > settings.cache_gib:
        raise InputError(f"{role}.cache_gib = {settings.cache_gib} cannot hold one sequence: it needs {needed:.3g}")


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
