"""Opens the run.json of versions 0.1 to 0.3 (format 1) and of 0.4 (format 2). Checkpoints need no migration."""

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


def migrated(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the contents of a run.json in the current format."""
    if stored["format"] == 1:
        stored = _from_format_1(stored, folder)
    return _from_format_2(stored) if stored["format"] == 2 else stored


def _from_format_2(old: dict[str, Any]) -> dict[str, Any]:
    """No role could be frozen later, and no setting that moves the position in the data could change."""
    config = old["config"]
    contents = {key: value["as_read"] for key, value in old["identity"]["contents"].items()}
    return old | {
        "identity": old["identity"] | {"contents": contents},
        "trained": [role for role in old["models"] if old["command"] != "distill" and not config[role]["frozen"]],
    }


def _from_format_1(old: dict[str, Any], folder: Path) -> dict[str, Any]:
    config = old["config"]
    known = old["identity"]
    inputs = (".template", "prompt", ".model", "data.train")
    identity = {
        "contents": {key: {"as_read": value} for key, value in known.items() if key.endswith(inputs)},
        "functions": dict(_functions(config, known["the command"], folder)),
        "misread_models": [role for role in old["models"] if _was_misread(old, role)],
    }
    if "version" not in old and not str(config["data"]["train"]).startswith(("eurus2", "runs/distill")):
        config["eval"]["paper_row"] = "none"  # 0.1 gave every run one
    fault = _text(folder / LAST_FAULT)
    blamed = [key for key in _FUNCTIONS if key.replace(".reward", ".") in fault]
    return old | {
        "command": known["the command"],
        "format": 2,
        "identity": identity,
        "dtype": "bfloat16" if "bfloat16" in old["paths"] else "float32",
        "fault": Fault(fault, blamed[0] if blamed else "") if fault else None,
        "version": old.get("version", "0.1.0"),
    }


def _was_misread(old: Mapping[str, Any], role: str) -> bool:
    """Adapters were merged differently. Before 0.3, a chat's end of turn and a stale index of shards were misread."""
    settings = old["config"][role]
    named = Path(settings["model"]).expanduser()
    if (named / ADAPTER_CONFIG).exists() or Path(old["models"][role]).parent.name == "merged":
        return True
    return bool(old.get("defaults_as_released", True) and (settings["chat"] or any(named.glob("*.index.json"))))


def _functions(
    config: Mapping[str, Mapping[str, str]], command: str, folder: Path
) -> Iterator[tuple[str, FunctionFingerprint]]:
    """Only a reward's source was kept, and only since 0.2. The others are known by their names."""
    for key in {"train": _FUNCTIONS, "distill": ["grading.reward"], "sft": []}[command]:
        table, _, setting = key.partition(".")
        place, _, name = config[table].get(setting, "").rpartition(":")
        kept = fingerprint_source(_text(folder / _REWARD_COPY) if key == "grading.reward" else "", name)
        if place:
            yield key, replace(kept, file=kept.file if kept.code and not place.endswith(PICKLED) else "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def was_refused(answer: Row) -> bool:
    return answer.get("fault", "").startswith("refused: ")


def paid_replies(folder: Path) -> Iterator[tuple[int, Row]]:
    """An endpoint's answers had a journal of their own, until all were in."""
    for line in _text(folder / PAID_REPLIES).splitlines():
        with suppress(ValueError, KeyError):  # a line that a kill cut short, or a note of a failure
            entry = json.loads(line)
            yield entry["index"], entry["reply"]
