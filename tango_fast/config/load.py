"""Reads a config: defaults, then a TOML file on top of its `base`, then dotted overrides."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from tango_fast.config.foreign_keys import our_name_for
from tango_fast.config.schema import (
    LOSSES,
    OFF_POLICY_CAP,
    REINFORCE_PP_DEFAULTS,
    RESERVED_VLLM_OPTIONS,
    STEP_STYLES,
    Config,
    Settings,
    as_tuple,
)
from tango_fast.config.scorer_kinds import GRADE_ALONE, SCORER_KINDS
from tango_fast.errors import InputError
from tango_fast.runtime.files import open_text

KEY_TYPES = {
    f"{table.name}.{key.name}": key.type for table in fields(Config) for key in fields(getattr(Config, table.name))
}

_OPEN_TABLES = ("engine.vllm.", "generator.chat_arguments.", "verifier.chat_arguments.")

Overrides = Settings | Sequence[str]

_PACKAGE = Path(__file__).parents[1]
SHIPPED_CONFIGS = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)  # or a checkout


def load_config(path: str | Path, overrides: Overrides = ()) -> Config:
    """`path` is a TOML file or a shipped config's name. Overrides are {"run.steps": 4}, or ["run.steps=4"]."""
    return build_config(read_values(path, overrides))


def read_values(path: str | Path, overrides: Overrides) -> dict[str, object]:
    """The dotted keys that the file, its bases and the overrides set."""
    return _read(_find(str(path), Path())) | parse_overrides(overrides)


def _find(name: str, folder: Path) -> Path:
    shipped = {path.stem: path for path in sorted(SHIPPED_CONFIGS.glob("*.toml"))}
    path = folder / Path(name).expanduser()
    stem = name.removeprefix("configs/").removesuffix(".toml")
    if os.path.isfile(path):
        return path
    if stem in shipped:
        return shipped[stem]
    raise InputError(f"config {path}: No such file; give a TOML file, or one of {', '.join(shipped)}")


def _read(path: Path, above: tuple[Path, ...] = ()) -> dict[str, object]:
    if path.resolve() in above:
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
    under = _read(_find(base, path.parent), (*above, path.resolve())) if base else {}
    return under | dict(flatten(tables))


def build_config(values: Settings) -> Config:
    """Validate dotted keys and their values."""
    from pydantic import TypeAdapter, ValidationError

    values = dict(flatten(values))
    tables: dict[str, dict[str, object]] = {}
    if values.get("algorithm.estimator") == "reinforce_pp":
        tables["algorithm"] = dict(REINFORCE_PP_DEFAULTS)
    tables["verifier"] = dict(SCORER_KINDS.get(str(values.get("verifier.kind")), GRADE_ALONE).defaults)
    for key, value in values.items():
        if key not in KEY_TYPES and not key.startswith(_OPEN_TABLES):
            raise InputError(f"unknown key {key!r}: {_suggestion(key)}")
        if key.endswith(("run.dir", ".template")) and isinstance(value, str | Path):
            value = os.path.expanduser(value)  # a shell leaves the tilde of key=~/x alone
        *path, name = key.split(".")
        table: Any = tables
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"{key} is set, but so is {part} itself: keep one of them")
        table[name] = value
    try:  # strict JSON mode takes 1 for a float, but not true or "1" for a number
        config = TypeAdapter(Config).validate_json(json.dumps(tables, default=str), strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"][:2]))
        # A key that takes several types fails once for each of them.
        of_key = (other for other in error.errors() if other["loc"][:2] == fault["loc"][:2])
        rules = (other["msg"].replace("Input", "it") for other in of_key)
        raise InputError(f"{key} = {fault['input']!r}: {', or '.join(dict.fromkeys(rules))}") from None
    if (config.schedule.staleness or config.engine.fp8) and "algorithm.importance_cap" not in values:
        config = config.with_overrides({"algorithm.importance_cap": OFF_POLICY_CAP})
    clash = next(chain(_clashes(config), _scorer_clashes(config), _trade_clashes(config), _split_clashes(config)), None)
    if clash:
        raise InputError(clash)
    return config


def _suggestion(key: str) -> str:
    ours = our_name_for(key)
    if ours:
        return f"here it is {ours}; docs/migrating.md says how the two differ"
    moved = [known for known in KEY_TYPES if known.split(".")[1] == key.split(".")[-1]]
    close = difflib.get_close_matches(key, moved or KEY_TYPES, n=1, cutoff=0 if moved else 0.6)
    return f"did you mean {close[0]}?" if close else "docs/config.md lists the keys"


def flatten(table: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def parse_overrides(overrides: Overrides) -> dict[str, object]:
    if isinstance(overrides, Mapping):
        return dict(flatten(overrides))
    return dict(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))


def _parse_override(override: str) -> tuple[str, object]:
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


def _clashes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    if not config.run.dir:
        yield "run.dir is empty: name a folder for the run"
    if config.checkpoint.every != "auto" and config.checkpoint.every < 0:
        yield f"checkpoint.every = {config.checkpoint.every}: give a number of steps, 0 for none, or 'auto'"
    if config.run.profile_step > config.run.steps:
        yield f"run.profile_step = {config.run.profile_step} is after the last step, {config.run.steps}: lower it"
    try:
        date.fromisoformat(config.run.date or "2000-01-01")
    except ValueError:
        yield f"run.date = {config.run.date!r}: write it as 2026-01-31"
    if config.data.where and not all(config.data.where.partition("=")[:2]):
        yield f"data.where = {config.data.where!r}: write column=value, as in ability=math"
    weights = config.data.weights
    if weights and (len(weights) != len(as_tuple(config.data.train)) or min(weights) <= 0):
        yield f"data.weights = {list(weights)}: give one number above 0 for each source of data.train"
    for key, name in config.functions.items():
        if not all(name.rpartition(":")):
            names = {"algorithm.loss": LOSSES, "generator.step_style": STEP_STYLES}.get(key)
            others = f", or one of {', '.join(names)}" if names else ""
            yield f"{key} = {name!r}: write FILE.py:function or module:function{others}"
    if 0 < algorithm.dual_clip <= 1 + (algorithm.clip_high or algorithm.clip):
        yield f"algorithm.dual_clip = {algorithm.dual_clip} is within the usual clip: raise it, or use 0 for none"
    if algorithm.overlong_tokens > config.generator.max_response_tokens:
        yield f"algorithm.overlong_tokens = {algorithm.overlong_tokens} exceeds generator.max_response_tokens: lower it"
    if 0 < config.eval.temperature < 0.01:
        yield f"eval.temperature = {config.eval.temperature}: use 0.01 or more, or 0 for the role's own"
    if config.distill.endpoint and not config.distill.endpoint.startswith(("http://", "https://")):
        yield "distill.endpoint is no URL: give one, as in http://127.0.0.1:8000/v1"
    for role, settings in config.roles.items():
        if (settings.system_prompt or settings.chat_arguments) and not (settings.chat or config.distill.endpoint):
            yield f"{role}.system_prompt and chat_arguments are for a chat template: set {role}.chat = true"
        if settings.mean_response_tokens > settings.max_response_tokens:
            yield f"{role}.mean_response_tokens exceeds max_response_tokens = {settings.max_response_tokens}: lower it"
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
    if not config.eval.samples and (config.eval.votes or not config.eval.greedy):
        yield "eval.samples = 0, but eval.votes and eval.greedy = false are for sampled solutions: raise it"
    if not config.verifier.enabled and (config.eval.votes or config.sft.role == "verifier"):
        yield "verifier.enabled = false, but eval.votes or sft.role needs the verifier: enable it"
    if 0 < algorithm.importance_cap < 1:
        yield f"algorithm.importance_cap = {algorithm.importance_cap}: use 1 or more, or 0 for no importance weights"


def _scorer_clashes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    kind = config.scorer
    (low, high) = algorithm.keep_accuracy
    size = algorithm.group_size
    if not (0 <= low <= high <= 1 and any(low <= right / size <= high for right in range(size + 1))):
        yield f"algorithm.keep_accuracy = [{low}, {high}] would keep no group of {size}: widen it, within [0, 1]"
    if kind.step_head and not (config.verifier.frozen and config.verifier.step_separator):
        yield "a PRM is read after each step and never trained: set verifier.frozen = true, and a step_separator"
    if kind.rates and (config.generator.frozen or config.sft.role == "verifier"):
        yield f"verifier.kind = {kind.name!r} learns only in generator steps: unfreeze the generator, and use `train`"
    if kind.rates and (algorithm.verify_share < 1 or algorithm.verify_by_alpha or algorithm.shuffle_labels):
        yield f"verifier.kind = {kind.name!r} has no engine: remove verify_share, verify_by_alpha and shuffle_labels"
    if algorithm.advantage and algorithm.zero_advantage_share < 1:
        yield "algorithm.zero_advantage_share needs the built-in advantages: set it to 1, or remove algorithm.advantage"
    if kind.mirrors_generator and config.verifier.frozen:
        yield "verifier.frozen = true leaves PRIME's model equal to its reference, so every reward 0: unfreeze it"
    if kind.mirrors_generator and (size < 2 or algorithm.zero_advantage_share < 1):
        yield "PRIME leaves one out and whitens over the batch: use group_size 2 or more, and zero_advantage_share 1"


def _trade_clashes(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    sharing = config.memory.sharing
    options = config.engine.vllm
    if (config.schedule.staleness or config.engine.fp8) and not algorithm.importance_cap:
        yield "algorithm.importance_cap = 0, but stale and FP8 samples need importance weights: use 1 or more"
    if config.schedule.async_staleness and config.schedule.steps_per_wake > 1:
        yield "schedule.steps_per_wake and async mode are two ways to sample ahead: use one, or overlap mode"
    if config.schedule.async_staleness and sharing not in ("auto", "all"):
        yield f"memory.sharing = {sharing!r}, but async mode samples while it trains: use 'all', or overlap mode"
    if config.schedule.mode == "serial" and sharing not in ("auto", "none"):
        yield f"memory.sharing = {sharing!r}, but serial mode runs one thing at a time: use 'none', or overlap mode"
    for key in ("verify_share", "zero_advantage_share"):
        if getattr(algorithm, key) < 1 and algorithm.estimator == "reinforce_pp":
            yield f"algorithm.{key} below 1 would bias reinforce_pp, which whitens over the batch: use grpo or rloo"
    if algorithm.reference_share < 1 and "algorithm.loss" in config.functions:
        yield "algorithm.reference_share below 1 would give your own loss no ref_logprobs on some steps: set it to 1"
    reserved = RESERVED_VLLM_OPTIONS & options.keys()
    if reserved:
        yield f"engine.vllm.{min(reserved)} is set by the trainer: remove it, and see docs/config.md"
    speculation = options.get("speculative_config")
    if isinstance(speculation, dict) and "model" in speculation:
        yield "engine.vllm.speculative_config.model would lose its weights when the engine sleeps: use method ngram"
    if isinstance(speculation, dict) and speculation.get("rejection_sample_method") == "synthetic":
        yield (
            "engine.vllm.speculative_config.rejection_sample_method = 'synthetic' accepts drafts that the model "
            "would not have sampled: remove it; `tango-fast plan --measure` times speculation on random weights"
        )


def _split_clashes(config: Config) -> Iterator[str]:
    if config.schedule.split is not True:
        return
    if "verifier" not in config.sampled_roles:
        yield "schedule.split = true gives half the ranks to a generative verifier, and this run has none: use 'auto'"
    if config.schedule.mode == "serial" or config.schedule.async_staleness:
        yield f"schedule.split = true is a form of overlap mode, but the mode is {config.schedule.mode}: change one"
    if config.memory.sharing not in ("auto", "none"):
        yield f"memory.sharing = {config.memory.sharing!r}, but schedule.split gives each part its own GPUs: use 'none'"
