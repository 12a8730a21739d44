"""Reads a config: defaults, then a TOML file on top of its `base`, then dotted overrides."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

from tango_fast.config.conflicts import refuse_conflicts
from tango_fast.config.foreign_keys import translate_foreign_key
from tango_fast.config.schema import (
    REINFORCE_PP_DEFAULTS,
    Config,
    Settings,
    validate_tables,
)
from tango_fast.config.scorer_kinds import OUTCOME_ONLY, SCORER_KINDS
from tango_fast.errors import InputError
from tango_fast.runtime.files import open_text

KEY_TYPES = {
    f"{table.name}.{key.name}": key.type for table in fields(Config) for key in fields(getattr(Config, table.name))
}

# These tables take any key, since their contents are passed on to vLLM or to a chat template.
_OPEN_TABLES = ("engine.vllm.", "generator.chat_arguments.", "verifier.chat_arguments.")

Overrides = Settings | Sequence[str]

_PACKAGE = Path(__file__).parents[1]
# A wheel has the shipped configs inside the package, and a checkout has them beside it.
SHIPPED_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(path: str | Path, overrides: Overrides = ()) -> Config:
    """Read and validate a config.

    `path` is a TOML file or a shipped config's name. Overrides are written as {"run.steps": 4} or ["run.steps=4"].
    """
    return build_config(read_values(path, overrides))


def read_values(path: str | Path, overrides: Overrides) -> dict[str, object]:
    """Return the values that the file, its bases and the overrides set, by dotted key and without defaults."""
    return _read_with_bases(_find_config_file(str(path), Path())) | parse_overrides(overrides)


def _find_config_file(name: str, folder: Path) -> Path:
    """Return the file at this path relative to `folder`, or else the shipped config of this name."""
    shipped = {path.stem: path for path in sorted(SHIPPED_CONFIGS.glob("*.toml"))}
    path = folder / Path(name).expanduser()
    stem = name.removeprefix("configs/").removesuffix(".toml")
    if os.path.isfile(path):
        return path
    if stem in shipped:
        return shipped[stem]
    raise InputError(f"config {path}: No such file; give a TOML file, or one of {', '.join(shipped)}")


def _read_with_bases(path: Path, derived: tuple[Path, ...] = ()) -> dict[str, object]:
    """Return a TOML file's settings on top of those of its `base`. `derived` has the files that led to this one."""
    if path.resolve() in derived:
        raise InputError(f"config {path} is its own base: name another file there")
    with open_text(path) as file:
        text = file.read()
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"config {path} is not valid TOML: {error}") from None
    base = tables.pop("base", "")
    if not isinstance(base, str):
        raise InputError(f"base = {base!r} in {path}: give the path or name of one config")
    inherited = _read_with_bases(_find_config_file(base, path.parent), (*derived, path.resolve())) if base else {}
    return inherited | dict(flatten(tables))


def build_config(values: Settings) -> Config:
    """Build a validated Config from values by dotted key, filling in the defaults that depend on other settings."""
    values = dict(flatten(values))
    tables: dict[str, dict[str, object]] = {}
    if values.get("algorithm.estimator") == "reinforce_pp":
        tables["algorithm"] = dict(REINFORCE_PP_DEFAULTS)
    tables["verifier"] = dict(SCORER_KINDS.get(str(values.get("verifier.kind")), OUTCOME_ONLY).defaults)
    for key, value in values.items():
        if key not in KEY_TYPES and not key.startswith(_OPEN_TABLES):
            raise InputError(f"unknown key {key!r}: {_suggest_key(key)}")
        if key.endswith(("run.dir", "run.branch_from", ".template")) and isinstance(value, str | Path):
            value = os.path.expanduser(value)  # A shell does not expand the tilde in key=~/x.
        *path, name = key.split(".")
        table: Any = tables
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"{key} is set, but so is {part} itself: keep one of them")
        table[name] = value
    config = validate_tables(tables)
    if (config.schedule.staleness or config.engine.fp8) and "algorithm.importance_cap" not in values:
        config = config.with_default_importance_cap()
    refuse_conflicts(config)
    return config


def _suggest_key(key: str) -> str:
    """Return advice for an unknown key, which may be a typo or a key of another trainer."""
    ours = translate_foreign_key(key)
    if ours:
        return f"here it is {ours}; docs/migrating.md says how the two differ"
    table, _, name = key.rpartition(".")
    ours = translate_foreign_key(name) if table else None
    if ours:  # Another trainer's name stands in one of our tables, as in verifier.learning_rate.
        in_same_table = f"{table}.{ours.partition('.')[2]}"
        return f"did you mean {in_same_table if in_same_table in KEY_TYPES else ours}?"
    moved = [known for known in KEY_TYPES if known.split(".")[1] == key.split(".")[-1]]
    close = difflib.get_close_matches(key, moved or KEY_TYPES, n=1, cutoff=0 if moved else 0.6)
    return f"did you mean {close[0]}?" if close else "docs/config.md lists the keys"


def flatten(table: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the values of nested tables under their dotted keys."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parse_overrides(overrides: Overrides) -> dict[str, object]:
    """Return overrides by dotted key, whether they were given as a mapping or as `key=value` strings."""
    if isinstance(overrides, Mapping):
        return dict(flatten(overrides))
    return dict(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))


def _parse_override(override: str) -> tuple[str, object]:
    """Split key=value. The value is read as TOML, but a key that takes text needs no quotes."""
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"override {override!r} has no '=': write key=value, as in run.steps=10")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = {"True": True, "False": False}.get(text, text)
    takes_text = str in (KEY_TYPES.get(key), *get_args(KEY_TYPES.get(key)))
    is_list = isinstance(value, list) and KEY_TYPES.get(key) is not str
    return key, text if takes_text and not isinstance(value, str) and not is_list else value
