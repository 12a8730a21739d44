"""Warm starts for the last-letter tasks, and the tiny models that are kept from one."""

import logging
from pathlib import Path

from filelock import FileLock

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.config import ROLES, Config, Role, RunConfig
from tango_fast.data import letters
from tango_fast.launch.jobs import run_in_parallel
from tango_fast.model import synthetic
from tango_fast.runtime.files import cache_folder

log = logging.getLogger(__name__)

TINY = Config(RunConfig(device="cpu", threads=1)).changed(
    {"data.train": letters.NAME} | {f"{role}.{key}": letters.NAME for role in ROLES for key in ("model", "template")}
)


def warmed(folder: Path) -> dict[Role, Path]:
    return {role: folder / f"sft-{role}" / role for role in ROLES}


def warm_start(config: Config, folder: Path, at_once: int = 2) -> None:
    """Fine-tune both roles on the lessons of the config's task. The tiny models start from random weights."""
    steps, batch, rate = letters.TASKS[str(config.data.train)].warm_start
    runs = []
    for role, out in warmed(folder).items():
        recipe = {"run.dir": str(out.parent), "run.steps": steps, "sft.role": role, "sft.batch": batch}
        recipe |= {f"{role}.lr": rate, f"{role}.beta2": 0.95, f"{role}.lora_rank": 0, "checkpoint.every": 0}
        if config.roles[role].model == letters.NAME:
            blank = folder / f"random-{config.run.seed}-{role}"
            synthetic.write_random_model(blank, "llama", derive_seed(config.run.seed, role))
            recipe[f"{role}.model"] = str(blank)
        runs.append(config.changed(recipe))
    run_in_parallel("sft", runs, at_once)


def cached_model(role: Role) -> Path:
    """The warm start of seed 0, made on first use. Stored runs name it, so neither it nor its folder may change."""
    cache = cache_folder() / "letters-82a9d621ee7e"
    with FileLock(cache / "lock"):  # torchrun's ranks all come here at once
        if not all(folder.exists() for folder in warmed(cache).values()):
            log.info("warm-starting the built-in models; this happens once")
            warm_start(TINY, cache)
    return warmed(cache)[role]


def resolved(model: str, role: Role) -> str:
    """The built-in model's folder for this role. Any other name stays as it is."""
    return str(cached_model(role)) if model == letters.NAME else model
