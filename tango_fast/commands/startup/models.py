"""Finds a command's models, which is the last and slowest check, and makes the built-in tiny models on first use."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from filelock import FileLock

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.commands.startup.job import Models
from tango_fast.commands.startup.parallel_runs import run_in_parallel
from tango_fast.commands.startup.preflight import (
    builtin_folder,
    detect_sampling_hardware,
    find_model_files,
    find_model_infos,
    warm_start_folders,
)
from tango_fast.config.schema import ROLES, Config, Role, RunConfig
from tango_fast.data import letters
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import progress_log
from tango_fast.model.synthetic import write_random_model
from tango_fast.planning.choose import PlanEstimate
from tango_fast.planning.sampling import plan_sampling

_TINY_SETTINGS = {f"{role}.{key}": letters.NAME for role in ROLES for key in ("model", "template")}
TINY_CONFIG = Config(RunConfig(device="cpu", threads=1)).with_overrides(_TINY_SETTINGS | {"data.train": letters.NAME})


def find_models(
    config: Config, roles: Sequence[Role], engine: EngineKind, estimate: PlanEstimate, trained: Container[Role] = ()
) -> Models:
    """Download or make the roles' models if need be, and check their files.

    The `trained` roles get their weights from the run's checkpoints, so their files need not have a trained head.
    """
    other_roles = [role for role in roles if config.roles[role].model != letters.NAME]
    if len(other_roles) < len(roles) and not _builtin_models_exist():
        find_model_files(config, other_roles, trained)  # This reports a mistake in them before the slow warm start.
        make_builtin_models()
    return Models(*find_model_files(config, roles, trained), engine, estimate)


def find_sampling_models(config: Config, roles: Sequence[Role]) -> Models:
    """Plan this machine's memory for a command that only samples, and then find the roles' models."""
    engine, hardware = detect_sampling_hardware(config)
    infos = find_model_infos(config, {role: config.roles[role].model for role in roles})
    return find_models(config, roles, engine, plan_sampling(config, infos, hardware))


def make_builtin_models() -> None:
    """Warm-start the built-in tiny models in the cache, unless they are already there."""
    with FileLock(builtin_folder() / "lock"):  # All of torchrun's ranks come here at once.
        if not _builtin_models_exist():
            progress_log.info("warm-starting the built-in models; this happens once")
            warm_start(TINY_CONFIG, {TINY_CONFIG.run.seed: builtin_folder()})


def _builtin_models_exist() -> bool:
    return all(folder.exists() for folder in warm_start_folders(builtin_folder()).values())


def warm_start(config: Config, folders: Mapping[int, Path], jobs: int = 2) -> None:
    """Fine-tune both roles on the built-in task's demonstrations, once for each seed, in that seed's folder.

    Tiny models start from random weights.
    """
    from tango_fast.commands.sft import sft  # That command imports this module.

    steps, batch, lr = letters.TASKS[str(config.data.train)].warm_start
    configs = {}
    for seed, folder in folders.items():
        for role, out in warm_start_folders(folder).items():
            recipe = {"run.dir": str(out.parent), "run.steps": steps, "sft.role": role, "sft.batch": batch}
            recipe |= {f"{role}.lr": lr, f"{role}.beta2": 0.95, f"{role}.lora_rank": 0, "checkpoint.every": 0}
            recipe |= {"run.seed": seed, "run.branch_from": "", "data.limit": 0}
            if config.roles[role].model == letters.NAME:
                untrained = write_random_model(folder / f"random-{seed}-{role}", "llama", derive_seed(seed, role))
                recipe[f"{role}.model"] = str(untrained)
            name = f"{folder.name}/{out.parent.name}" if len(folders) > 1 else out.parent.name
            configs[name] = config.with_overrides(recipe)
    run_in_parallel(sft, configs, jobs)
