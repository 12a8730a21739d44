"""Reads what earlier versions wrote. Their checkpoints need no migration, but run.json and distill's journals do.

Versions 0.1 to 0.3 wrote format 1 of run.json, and 0.4 wrote format 2.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tango_fast.checkpoint.folder import LAST_FAULT, Row
from tango_fast.errors import Fault
from tango_fast.model.adapters import ADAPTER_CONFIG
from tango_fast.runtime.fingerprints import FunctionFingerprint, fingerprint_source
from tango_fast.runtime.functions import PICKLED

PAID_REPLIES = "arrived.jsonl"
_FUNCTIONS = ("grading.reward", "algorithm.advantage", "algorithm.loss")
_REWARD_COPY = "reward-source.py"


def migrate_record(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Convert the contents of the run.json in `folder` to the current format."""
    if stored["format"] == 1:
        stored = _from_format_1(stored, folder)
    return _from_format_2(stored) if stored["format"] == 2 else stored


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """Convert a record from format 2 to format 3.

    A resume could then neither freeze a role nor change a setting that moves the position in the data, so the stored
    config holds for the entire run. A large adapter was merged into other files, whose fingerprint cannot be reproduced
    once they have left the cache.
    """
    config = old["config"]
    contents = {key: value["as_read"] for key, value in old["identity"]["contents"].items()}
    merged = {role for role, folder in old["models"].items() if Path(folder).parent.name == "merged"}
    misread = sorted(merged.union(old["identity"].get("misread_models", ())))
    return old | {
        "identity": old["identity"] | {"contents": contents, "misread_models": misread},
        "trained": [role for role in old["models"] if old["command"] != "distill" and not config[role]["frozen"]],
    }


def _from_format_1(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Convert a record from format 1 to format 2, with the help of the other files in the run's folder."""
    config = old["config"]
    old_identity = old["identity"]
    suffixes = (".template", "prompt", ".model", "data.train")
    identity = {
        "contents": {key: {"as_read": value} for key, value in old_identity.items() if key.endswith(suffixes)},
        "functions": dict(_fingerprint_functions(config, old_identity["the command"], folder)),
        "misread_models": [role for role in old["models"] if _was_misread(old, role)],
    }
    if "version" not in old and not str(config["data"]["train"]).startswith(("eurus2", "runs/distill")):
        config["eval"]["paper_row"] = "none"  # Version 0.1 set this key in every run.
    fault = _read_if_exists(folder / LAST_FAULT)
    blamed = [key for key in _FUNCTIONS if key.replace(".reward", ".") in fault]
    return old | {
        "command": old_identity["the command"],
        "format": 2,
        "identity": identity,
        "dtype": "bfloat16" if "bfloat16" in old["paths"] else "float32",
        "fault": Fault(fault, blamed[0] if blamed else "") if fault else None,
        "version": old.get("version", "0.1.0"),
    }


def _was_misread(old: Mapping[str, Any], role: str) -> bool:
    """Return whether the version that wrote this format 1 record read the role's model differently.

    All those versions merged adapters differently. Before 0.3, they also misread a chat model's end-of-turn token and a
    stale index of shards. The recorded fingerprint of such a model cannot be reproduced.
    """
    settings = old["config"][role]
    model_path = Path(settings["model"]).expanduser()
    if (model_path / ADAPTER_CONFIG).exists():
        return True
    return bool(old.get("defaults_as_released", True) and (settings["chat"] or any(model_path.glob("*.index.json"))))


def _fingerprint_functions(
    config: Mapping[str, Mapping[str, str]], command: str, folder: Path
) -> Iterator[tuple[str, FunctionFingerprint]]:
    """Yield the config key and the fingerprint of each of the user's functions in a format 1 run.

    Only the reward's source was stored, and only since 0.2. The other functions are identified by name alone.
    """
    for key in {"train": _FUNCTIONS, "distill": ["grading.reward"], "sft": []}[command]:
        table, _, setting = key.partition(".")
        path, _, name = config[table].get(setting, "").rpartition(":")
        source = _read_if_exists(folder / _REWARD_COPY) if key == "grading.reward" else ""
        hashes = fingerprint_source(source, name)
        if path:
            yield key, replace(hashes, file=hashes.file if hashes.code and not path.endswith(PICKLED) else "")


def _read_if_exists(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def was_refused(answer: Row) -> bool:
    """Return whether an earlier version's `distill` recorded this answer as refused by the endpoint."""
    return answer.get("fault", "").startswith("refused: ")


def read_paid_replies(folder: Path) -> Iterator[tuple[int, Row]]:
    """Yield the row index and the reply of each endpoint answer in an earlier version's `arrived.jsonl`.

    `distill` kept an endpoint's answers in that separate journal until all of them had arrived.
    """
    for line in _read_if_exists(folder / PAID_REPLIES).splitlines():
        with suppress(ValueError, KeyError):  # Skip a line that a kill truncated, or that records a failure.
            entry = json.loads(line)
            yield entry["index"], entry["reply"]
