"""The config with which `eval`, `verify` and `solve` use a run's models, a model, or a config's."""

import atexit
import os
import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from tango_fast.checkpoint.export import export
from tango_fast.checkpoint.folder import METRICS, RECORD, read_log, template_copy
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.load import Overrides, build_config, load_config, parse_overrides
from tango_fast.config.schema import ROLES, Config, Settings
from tango_fast.errors import InputError, log
from tango_fast.evaluation.cases import all_have_builtin_checks
from tango_fast.model.find import find_model
from tango_fast.model.origin import PROMPT_KEYS, read_export_settings
from tango_fast.runtime.functions import PICKLED


def config_for_scoring(target: str | Path, overrides: Overrides = ()) -> Config:
    """Return `config_for` the target, for a command that grades answers, and must grade them as the run did."""
    asked = parse_overrides(overrides)
    config = config_for(target, asked)
    run = _run_of(Path(target).expanduser())
    own = run and read_record(run).config.grading.reward
    if own and "grading.reward" not in asked and not all_have_builtin_checks(config):
        named = "FILE.py:function (reward=… in Python)" if f"{PICKLED}:" in own else own
        raise InputError(
            f"the run was graded by its own reward, and a folder never makes code run: add grading.reward={named}, or "
            "grading.reward= for the maths grader"
        )
    if not config.eval.benchmarks:
        return config
    # The run's filter was for its training data, and a column that is named now must be there.
    train = "" if asked.keys() & {"data.question", "data.answer"} else config.data.train
    return config.with_overrides({"data.where": asked.get("data.where", ""), "data.train": train})


def _run_of(folder: Path) -> Path | None:
    """The run whose folder, checkpoint, snapshot or best weights these are."""
    places = (folder, *folder.resolve().parents[:2]) if os.path.isdir(folder) else ()
    return next((each for each in places if (each / RECORD).exists()), None)


def config_for(target: str | Path, overrides: Overrides = ()) -> Config:
    """Return the config with which to use the models of a run, a checkpoint, a model's folder or name, or a config.

    A checkpoint is first exported to a temporary folder, which lasts as long as this process.
    """
    asked = parse_overrides(overrides)
    folder = Path(target).expanduser()
    run = _run_of(folder)
    if run == folder:
        return _stored(_of_run(folder, asked), asked)
    if run:
        models = _exported(run, folder, asked) if folder.resolve().parent.name == "checkpoints" else folder
        weights = {f"{role}.model": str(models / role) for role in ROLES if (models / role).is_dir()}
        if weights:
            record = read_record(run)
            # A role that is missing here, but not disabled, had not been trained by then.
            first = {f"{role}.model": record.models[role] for role in record.trained if role in record.config.roles}
            return _stored(_of_run(run, {**weights, **asked}) | first | weights, asked)
    name = str(target)
    if (
        not os.path.exists(folder)
        and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.toml)", name)
        and not os.path.isdir(folder.parent)
        and not name.startswith("configs/")
    ):
        own = read_export_settings(find_model(name, "the model", trusted=False).folder)
        return _stored({"generator.model": name, "verifier.model": name} | own, asked)
    if os.path.exists(folder / "config.json") or os.path.exists(folder / "adapter_config.json"):
        return _stored(
            {"generator.model": str(folder), "verifier.model": str(folder)} | read_export_settings(folder), asked
        )
    if os.path.isdir(folder):
        raise InputError(f"{folder} has neither {RECORD} nor config.json: give a run's folder, a model's, or a config")
    return load_config(target, asked)


def _stored(values: Settings, asked: Settings) -> Config:
    config = build_config({**values, **asked})
    missing = [f"{key}={name}" for key, name in config.hooks.named.items() if key not in asked]
    if missing:
        raise InputError(
            f"it was trained with your own code, and a folder never makes code run: add {' '.join(missing)}"
        )
    return config


def _exported(run: Path, checkpoint: Path, asked: Settings) -> Path:
    named = re.fullmatch(r"step-(\d+)", checkpoint.resolve().name)
    if not named:
        raise InputError(f"{checkpoint} is no whole checkpoint: choose one named step-NNNNNN")
    out = Path(tempfile.mkdtemp(prefix="tango-export-", dir=run if os.access(run, os.W_OK) else None))
    atexit.register(shutil.rmtree, out, ignore_errors=True)
    store = CheckpointStore(run)
    fault = store.fault(int(named[1]))
    if fault:
        raise InputError(f"{fault.message}: choose another checkpoint")
    for role in store.state(int(named[1])).optimizer_steps:
        export(run, role, out / role, int(named[1]), trust_remote_code=asked.get(f"{role}.trust_remote_code") is True)
    return out


def _of_run(folder: Path, asked: Settings) -> dict[str, object]:
    record = read_record(folder)
    stored = record.config
    chosen = any(f"{role}.model" in asked for role in ROLES)
    finished = any(row["step"] == stored.run.steps for row in read_log(folder / METRICS))
    values = {f"eval.{key}": value for key, value in asdict(stored.eval).items()}
    values["eval.step_labels"] = ""  # a folder never makes code run
    values |= {"run.seed": stored.run.seed, "run.date": stored.run.date, "verifier.enabled": stored.verifier.enabled}
    values |= {f"data.{key}": value for key, value in asdict(stored.data).items() if key != "weights"}
    for role in ROLES:
        settings = getattr(stored, role)
        values |= {
            f"{role}.{key}": value for key, value in asdict(settings).items() if key in (*PROMPT_KEYS, "template")
        }
        if role in record.models:
            values[f"{role}.template"] = str(template_copy(folder, role))
        if role not in record.trained:
            values[f"{role}.model"] = record.models.get(role, settings.model)
        elif role not in stored.roles:  # A resume has disabled it, so only the checkpoints have its last weights.
            values[f"{role}.model"] = ""
        elif (folder / role).is_dir():
            values[f"{role}.model"] = str(folder / role)
            if not finished and f"{role}.model" not in asked:
                log.warning("the run was extended and has not finished, so %s is from its earlier end", folder / role)
        elif not chosen:  # else the command may need only the role that was given
            raise InputError(
                f"the run in {folder} has not finished: use `tango-fast export --role {role}`, and give what it "
                f"writes as {role}.model=FOLDER"
            )
    if stored.scorer.copies_generator and "verifier" in record.models:
        values["verifier.reference"] = record.models["verifier"]
    return values
