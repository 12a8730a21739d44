"""Finds a command's models, which is the last and slowest check, and makes the built-in tiny models on first use."""

from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from pathlib import Path

from filelock import FileLock

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.commands.startup.job import Models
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
from tango_fast.errors import Stopped, progress_log
from tango_fast.model.synthetic import write_random_model
from tango_fast.planning.choose import PlanEstimate
from tango_fast.planning.sampling import plan_sampling
from tango_fast.runtime import signals
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.processes import env_without_torchrun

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
            warm_start(TINY_CONFIG, builtin_folder())


def _builtin_models_exist() -> bool:
    return all(folder.exists() for folder in warm_start_folders(builtin_folder()).values())


def warm_start(config: Config, folder: Path, at_once: int = 2) -> None:
    """Fine-tune both roles on the built-in task's demonstrations. Tiny models start from random weights."""
    from tango_fast.commands.sft import sft  # That command imports this module.

    steps, batch, lr = letters.TASKS[str(config.data.train)].warm_start
    configs = []
    for role, out in warm_start_folders(folder).items():
        recipe = {"run.dir": str(out.parent), "run.steps": steps, "sft.role": role, "sft.batch": batch}
        recipe |= {f"{role}.lr": lr, f"{role}.beta2": 0.95, f"{role}.lora_rank": 0, "checkpoint.every": 0}
        recipe |= {"run.branch_from": "", "data.limit": 0}
        if config.roles[role].model == letters.NAME:
            untrained = folder / f"random-{config.run.seed}-{role}"
            recipe[f"{role}.model"] = str(write_random_model(untrained, "llama", derive_seed(config.run.seed, role)))
        configs.append(config.with_overrides(recipe))
    run_in_parallel(sft, configs, at_once)


def run_in_parallel(command: Callable[[Config], None], configs: Iterable[Config], at_once: int) -> None:
    """Run a command once for each config, in child processes whose output goes to a log in their own run folders."""
    calls = []
    for config in configs:
        output = Path(config.run.dir, "logs/output.log")
        progress_log.info("%s: see %s", command.__name__, output)
        calls.append(Call(command.__name__, partial(command, config), env_without_torchrun(), output))
    with signals.handle_stop_signals(*signals.STOP_SIGNALS):
        call_in_subprocesses(calls, at_once)
        if signals.stop_signal():
            raise Stopped(signals.stop_signal(), "stopped and saved: run the same command to go on")
