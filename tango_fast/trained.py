"""The config with which `eval`, `verify` and `solve` use a run's models, a model, or a config's."""

import logging
import os
from pathlib import Path
from typing import Any

from tango_fast.config import Config, Role
from tango_fast.config_file import Overrides, build_config, load_config, parse_overrides
from tango_fast.errors import InputError
from tango_fast.run_folder import RECORD, read_record, template_copy

log = logging.getLogger(__name__)

# Not a reward function or trust_remote_code: a folder must not be able to ask for code to be run.
_INHERITED = ("template", "chat", "step_style", "max_prompt_tokens", "max_response_tokens", "temperature", "top_p")


def config_for(target: str | Path, overrides: Overrides = ()) -> Config:
    folder, asked = Path(target).expanduser(), parse_overrides(overrides)
    if os.path.exists(folder / RECORD):
        return build_config(_of_run(folder, asked) | asked)
    if os.path.exists(folder / "config.json"):
        return build_config({"generator.model": str(folder), "verifier.model": str(folder)} | asked)
    if os.path.isdir(folder):
        raise InputError(f"{folder} has neither {RECORD} nor config.json: give a run's folder, a model's, or a config")
    return load_config(target, asked)


def _of_run(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    record = read_record(folder)
    stored, roles = record["config"], list[Role](["generator", "verifier"])
    values = {f"eval.{key}": value for key, value in stored["eval"].items()}
    values |= {"run.seed": stored["run"]["seed"], "verifier.enabled": stored["verifier"]["enabled"]}
    for role in roles:
        values |= {f"{role}.{key}": value for key, value in stored[role].items() if key in _INHERITED}
        if role in record["models"]:
            values[f"{role}.template"] = str(template_copy(folder, role))
        trains = role in record["models"] and not stored[role]["frozen"]
        if trains and not (folder / role).is_dir() and f"{role}.model" not in asked:
            raise InputError(
                f"the run in {folder} has not finished: use `tango-fast export --role {role}`, and give what it "
                f"writes as {role}.model=FOLDER"
            )
        values[f"{role}.model"] = str(folder / role) if trains else record["models"].get(role, stored[role]["model"])
    if stored["grading"]["reward"] and "grading.reward" not in asked:
        log.warning("the run's own reward is used only if you add grading.reward=%s", stored["grading"]["reward"])
    return values
