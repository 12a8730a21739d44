"""Reads a config: defaults, then a TOML file, then dotted overrides."""

import difflib
import json
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from tango_fast.config import REINFORCE_PP_DEFAULTS, Config
from tango_fast.errors import InputError

KEY_TYPES = {
    f"{table.name}.{key.name}": key.type for table in fields(Config) for key in fields(getattr(Config, table.name))
}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    try:
        tables = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"config {path}: {error.strerror}; give the path of a TOML file") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"config {path} is not valid UTF-8 TOML: {error}") from None
    return build_config(dict(_flatten(tables)) | dict(map(parse_override, overrides)))


def build_config(values: Mapping[str, Any]) -> Config:
    """Validate dotted keys and their values."""
    from pydantic import TypeAdapter, ValidationError

    tables: dict[str, dict[str, Any]] = {}
    if values.get("algorithm.estimator") == "reinforce_pp":
        tables["algorithm"] = dict(REINFORCE_PP_DEFAULTS)
    for key, value in values.items():
        if key not in KEY_TYPES:
            raise InputError(f"unknown key {key!r}: {_suggestion(key)}")
        table, name = key.split(".")
        tables.setdefault(table, {})[name] = value
    try:  # strict JSON mode takes 1 for a float, but not true or "1" for a number
        config = TypeAdapter(Config).validate_json(json.dumps(tables, default=str), strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise InputError(f"{key} = {fault['input']!r}: {fault['msg'].replace('Input', 'it')}") from None
    if clash := next(_clashes(config), None):
        raise InputError(clash)
    return config


def _suggestion(key: str) -> str:
    moved = [known for known in KEY_TYPES if known.split(".")[1] == key.split(".")[-1]]
    close = difflib.get_close_matches(key, moved or KEY_TYPES, n=1, cutoff=0 if moved else 0.6)
    return f"did you mean {close[0]}?" if close else "docs/config.md lists the keys"


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"override {override!r} has no '=': write key=value, as in run.steps=10")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = {"True": True, "False": False}.get(text, text)
    return key, text if KEY_TYPES.get(key) is str and not isinstance(value, str) else value


def _clashes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if not config.run.dir:
        yield "run.dir is empty: name a folder for the run"
    if not config.data.train:
        yield "data.train is not set: add data.train=FILE"
    for role, settings in config.roles.items():
        if not settings.model:
            yield f"{role}.model is not set: add {role}.model=FOLDER or a Hugging Face name"
        if settings.top_p < 1 and algorithm.importance_cap:
            yield (
                f"{role}.top_p = {settings.top_p} renormalises the sampler's log-probs, which biases "
                f"algorithm.importance_cap = {algorithm.importance_cap}: set top_p to 1 or the cap to 0"
            )
    if all(settings.frozen for settings in config.roles.values()):
        yield "generator.frozen = true and the verifier is frozen or off, so nothing would train: unfreeze one"
    if algorithm.group_size < 2 and algorithm.estimator != "reinforce_pp":
        yield f"algorithm.group_size = 1 leaves {algorithm.estimator} no baseline: use 2 or more"
    if algorithm.mini_batches > algorithm.problems:
        yield (
            f"algorithm.mini_batches = {algorithm.mini_batches} exceeds algorithm.problems = "
            f"{algorithm.problems}: lower it"
        )
    if algorithm.alpha_schedule != "constant" and 0 < algorithm.alpha < algorithm.alpha_min:
        yield f"algorithm.alpha = {algorithm.alpha} is below algorithm.alpha_min = {algorithm.alpha_min}: raise it"
    if algorithm.alpha_schedule == "exp" and algorithm.alpha and not algorithm.alpha_min:
        yield "algorithm.alpha_min = 0 cannot be reached by the exp schedule: raise it, or use linear or cosine"
    if 0 < algorithm.importance_cap < 1:
        yield f"algorithm.importance_cap = {algorithm.importance_cap}: use 1 or more, or 0 for no importance weights"
