"""What makes a run this run. Resuming with any of it changed is refused."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from tango_fast.config import Config, Role
from tango_fast.data.store import Problems
from tango_fast.model.source import ModelSource
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource
from tango_fast.text.prompts import Prompter, template_of

# A model and a template count by their contents, so they may move; the other keys change only memory and speed.
_FREE = {"model", "template", "trust_remote_code"}
_FREE |= {"micro_batch_tokens", "recompute_layers", "cache_gib", "mean_response_tokens", "max_batches", "split"}
_TABLES = {"train": ("algorithm", "schedule"), "sft": ("sft",), "distill": ()}
FUNCTIONS = "the user's functions"  # which `compare_functions` looks into
_BLOCK = 2**20
_BLOCKS = 64


def identity(
    command: str,
    config: Config,
    problems: Problems,
    sources: Mapping[Role, ModelSource],
    prompters: Mapping[Role, Prompter],
    reward: FunctionSource = NO_FUNCTION,
    functions: Mapping[str, FunctionSource] | None = None,
) -> dict[str, Any]:
    found: dict[str, Any] = {"the command": command, "run.seed": config.run.seed}
    found |= {"the reward's name": reward.name, "the reward": _text_fingerprint(reward.text)}
    found["engine.fp8"] = config.engine.fp8
    found["generator.step_style"] = config.generator.step_style
    found["data.train"] = data_fingerprint(problems)
    for table in (*_TABLES[command], *(sources or [config.distill.role])):
        found |= {f"{table}.{key}": value for key, value in asdict(getattr(config, table)).items() if key not in _FREE}
    for key, source in (functions or {}).items():  # by its source, so that it may move
        found[f"algorithm.{key}"] = f"{source.name} in {_text_fingerprint(source.text)}"
    own = {"grading.reward": reward} | {f"algorithm.{key}": source for key, source in (functions or {}).items()}
    found[FUNCTIONS] = {key: source.behaviour for key, source in own.items() if source.name}
    if found.pop("schedule.mode", None):  # serial and overlap give the same update
        found |= {
            "verifier.enabled": config.verifier.enabled,
            "schedule.max_staleness": config.schedule.async_staleness,
        }
    if command == "distill":
        found |= {
            "distill.role": config.distill.role,
            "the teacher": config.roles[config.distill.role].model if config.distill.endpoint else "",
        }
    for role in sources or [config.distill.role]:
        found[f"{role}.template"] = _text_fingerprint(template_of(config, role))
    for role in sources:
        found[f"the {role}'s chat prompt"] = _text_fingerprint(
            prompters[role].rendered if config.roles[role].chat else ""
        )
        found[f"{role}.model"] = model_fingerprint(sources[role])
    return found


def data_fingerprint(problems: Problems) -> str:
    return f"{len(problems)} problems with fingerprint {problems.fingerprint}"


def _text_fingerprint(text: str) -> str:
    return f"text with fingerprint {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def model_fingerprint(source: ModelSource) -> str:
    """Of its settings, tokenizer and weights. A file over 64 MiB is sampled at 64 places."""
    digest = hashlib.sha256(json.dumps(source.stop_ids).encode())
    named = (source.folder / name for name in ("config.json", "tokenizer.json", "chat_template.jinja"))
    for path in (*filter(lambda path: path.exists(), named), *sorted(set(source.files.values()))):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK))
    return f"files with fingerprint {digest.hexdigest()[:16]}"


def differences(stored: dict[str, Any], current: Mapping[str, Any]) -> list[str]:
    """A setting that is newer than the stored run had its default in it."""
    if (
        "the reward" not in stored and stored.get("the command") != "sft"
    ):  # version 0.1 knew a reward only by where it was
        stored = stored | {"the reward's name": stored.get("grading.reward", "").rpartition(":")[2]}
    defaults = {f"{table}.{key}": value for table, keys in asdict(Config()).items() for key, value in keys.items()}
    stored = stored | {key: defaults[key] for key in current if key not in stored and key in defaults}
    stored, current = json.loads(json.dumps([stored, current]))  # tuples are stored as lists
    changed = [key for key, was in stored.items() if key != FUNCTIONS and current.get(key, was) != was]
    shown = changed[:1] if "the command" in changed else changed
    return [f"{key} was {stored[key]!r} and is now {current[key]!r}" for key in shown]


class FunctionChanges(NamedTuple):
    settled: set[str]  # the keys of the identity whose source texts may differ
    allowed: list[str]
    refused: list[str]


def compare_functions(stored: Mapping[str, Any], current: Mapping[str, Any], last_fault: str) -> FunctionChanges:
    """Other code is refused, unless the run stopped to have it mended. Another value may be only a clock's or a
    counter's, so it is allowed, and told. Where the code cannot be compared, the source text decides."""
    changes = FunctionChanges(set(), [], [])
    for key, now in current.get(FUNCTIONS, {}).items():
        was = stored.get(FUNCTIONS, {}).get(key)
        texts = {"the reward", "the reward's name"} if key == "grading.reward" else {key}
        comparable = bool(was and now) and was["python"] == now["python"]
        if comparable and was["code"] == now["code"]:
            changes.settled.update(texts)
            for name in sorted(was["values"].keys() | now["values"].keys()):
                before = was["values"].get(name, "absent")
                after = now["values"].get(name, "absent")
                if before != after:
                    changes.allowed.append(f"in {key}, {name} was {before} and is now {after}")
        elif f"mend {key}" in last_fault:
            changes.settled.update(texts)
            changes.allowed.append(f"{key} is mended")
        elif comparable:
            changes.refused.append(f"{key} had other code")
    return changes
