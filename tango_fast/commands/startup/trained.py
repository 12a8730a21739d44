"""Turns the MODELS argument of `eval`, `audit`, `verify` and `solve` into a config.

The argument may be a run, a checkpoint, a model or a config. A saved folder is only data: the user's functions that it
names are never loaded unless the user names them again.
"""

import atexit
import os
import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from tango_fast.checkpoint.export import export
from tango_fast.checkpoint.folder import METRICS, RECORD, read_log, template_copy_path
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.load import Overrides, build_config, load_config, parse_overrides
from tango_fast.config.schema import ROLES, Config, Settings
from tango_fast.errors import InputError, warn
from tango_fast.evaluation.cases import all_have_builtin_checks
from tango_fast.model.find import find_model
from tango_fast.model.origin import PROMPT_KEYS, read_export_settings
from tango_fast.runtime.functions import PICKLED

_HUB_NAME = re.compile(r"(?!configs/)\w[\w.-]*/[\w.-]+(?<!\.toml)")  # This matches owner/model, but no config's path.


def config_for_scoring(target: str | Path, overrides: Overrides = ()) -> Config:
    """Return the target's config, as `config_for` does, for a command that also grades answers.

    A run that had a custom reward is refused unless `grading.reward` is given, since another grader would mislead.
    """
    overrides = parse_overrides(overrides)
    config = config_for(target, overrides)
    run = _find_run(Path(target).expanduser())
    reward = run and read_record(run).config.grading.reward
    if reward and "grading.reward" not in overrides and not all_have_builtin_checks(config):
        name = f"{_name_to_give(reward)} (reward=… in Python)"
        raise InputError(
            f"the run had a custom reward, and saved runs do not load custom code: add grading.reward={name}, or "
            "grading.reward= for the maths grader"
        )
    if not config.eval.benchmarks:
        return config
    # The run's `data.where` was for its training data, so benchmarks do not inherit it. A column that is named now must
    # exist in the benchmarks. Clearing `data.train` enforces that, since otherwise the name is taken to be for it.
    train = "" if overrides.keys() & {"data.question", "data.answer"} else config.data.train
    return config.with_overrides({"data.where": overrides.get("data.where", ""), "data.train": train})


def _find_run(folder: Path) -> Path | None:
    """Return the run folder that is `folder` or holds it as a checkpoint, snapshot or `best`, if there is one."""
    candidates = (folder, *folder.resolve().parents[:2]) if os.path.isdir(folder) else ()
    return next((candidate for candidate in candidates if (candidate / RECORD).exists()), None)


def config_for(target: str | Path, overrides: Overrides = ()) -> Config:
    """Return the config with which to use the models of a run, a checkpoint, a model's folder or name, or a config.

    A checkpoint is first exported to a temporary folder, which lasts as long as this process.
    """
    overrides = parse_overrides(overrides)
    folder = Path(target).expanduser()
    run = _find_run(folder)
    if run == folder:
        return _build_saved_config(_run_settings(folder, overrides), overrides)
    if run:
        models = _export_checkpoint(run, folder, overrides) if folder.resolve().parent.name == "checkpoints" else folder
        weights = {f"{role}.model": str(models / role) for role in ROLES if (models / role).is_dir()}
        if weights:
            record = read_record(run)
            # An enabled role that has no weights here had not been trained yet, so it uses its initial model.
            initial = {f"{role}.model": record.models[role] for role in record.trained if role in record.config.roles}
            return _build_saved_config(_run_settings(run, {**weights, **overrides}) | initial | weights, overrides)
    name = str(target)
    if _HUB_NAME.fullmatch(name) and not os.path.exists(folder) and not os.path.isdir(folder.parent):
        exported = read_export_settings(find_model(name, "the model", trusted=False).folder)
        return _build_saved_config({f"{role}.model": name for role in ROLES} | exported, overrides)
    if os.path.exists(folder / "config.json") or os.path.exists(folder / "adapter_config.json"):
        exported = read_export_settings(folder)
        return _build_saved_config({f"{role}.model": str(folder) for role in ROLES} | exported, overrides)
    if os.path.isdir(folder):
        raise InputError(f"{folder} has neither {RECORD} nor config.json: give a run's folder, a model's, or a config")
    return load_config(target, overrides)


def _build_saved_config(saved: Settings, overrides: Settings) -> Config:
    """Build a config from saved settings and the user's overrides, which must repeat every custom function's name."""
    config = build_config({**saved, **overrides})
    missing = [f"{key}={_name_to_give(name)}" for key, name in config.hooks.named.items() if key not in overrides]
    if missing:
        raise InputError(
            f"saved runs and models do not load custom code: pass {' '.join(missing)} again (in Python, as overrides)"
        )
    return config


def _name_to_give(stored: str) -> str:
    """Return how to name a saved function again. One that was given as a callable has no file that still exists."""
    return "FILE.py:function" if f"{PICKLED}:" in stored else stored


def _export_checkpoint(run: Path, checkpoint: Path, overrides: Settings) -> Path:
    """Export every trained role of a checkpoint into a temporary folder, which is removed at exit, and return it."""
    match = re.fullmatch(r"step-(\d+)", checkpoint.resolve().name)
    if not match:
        raise InputError(f"{checkpoint} is not a complete checkpoint: choose one named step-NNNNNN")
    step = int(match[1])
    out = Path(tempfile.mkdtemp(prefix="tango-export-", dir=run if os.access(run, os.W_OK) else None))
    atexit.register(shutil.rmtree, out, ignore_errors=True)
    store = CheckpointStore(run)
    fault = store.find_fault(step)
    if fault:
        raise InputError(f"{fault.message}: choose another checkpoint")
    for role in store.state(step).optimizer_steps:
        export(run, role, out / role, step, trust_remote_code=overrides.get(f"{role}.trust_remote_code") is True)
    return out


def _run_settings(folder: Path, overrides: Settings) -> dict[str, object]:
    """Return the settings that a run passes on to inference: its final models, prompts, data and benchmarks."""
    record = read_record(folder)
    stored = record.config
    overrides_a_model = any(f"{role}.model" in overrides for role in ROLES)
    finished = any(row["step"] == stored.run.steps for row in read_log(folder / METRICS))
    values = {f"eval.{key}": value for key, value in asdict(stored.eval).items()}
    values["eval.step_labels"] = ""  # Saved runs do not load custom code.
    values |= {"run.seed": stored.run.seed, "run.date": stored.run.date, "verifier.enabled": stored.verifier.enabled}
    values |= {f"data.{key}": value for key, value in asdict(stored.data).items() if key != "weights"}
    for role in ROLES:
        settings = getattr(stored, role)
        values |= {
            f"{role}.{key}": value for key, value in asdict(settings).items() if key in (*PROMPT_KEYS, "template")
        }
        if role in record.models:
            values[f"{role}.template"] = str(template_copy_path(folder, role))
        if role not in record.trained:
            values[f"{role}.model"] = record.models.get(role, settings.model)
        elif role not in stored.roles:  # A resume has disabled it, so only the checkpoints have its last weights.
            values[f"{role}.model"] = ""
        elif (folder / role).is_dir():
            values[f"{role}.model"] = str(folder / role)
            if not finished and f"{role}.model" not in overrides:
                warn("the run was extended and has not finished, so %s is from its earlier end", folder / role)
        elif not overrides_a_model:  # Otherwise the command may need only the role that was given.
            raise InputError(
                f"the run in {folder} has not finished: use `tango-fast export --role {role}`, and give what it "
                f"writes as {role}.model=FOLDER"
            )
    if stored.scorer.copies_generator and "verifier" in record.models:
        values["verifier.reference"] = record.models["verifier"]
    return values
