"""Opens what versions 0.1 to 0.3 stored, in format 1. Nothing else knows of them. Checkpoints are unchanged."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tango_fast.config import DataConfig
from tango_fast.errors import Fault
from tango_fast.model.adapters import ADAPTER
from tango_fast.run.folder import LAST_FAULT, REWARD, Row
from tango_fast.run.identity import Contents, data_as_stored, model_as_stored
from tango_fast.runtime.files import cache_folder
from tango_fast.runtime.functions import FunctionPrint, print_in

_FUNCTIONS = ("grading.reward", "algorithm.advantage", "algorithm.loss")


def from_format_1(old: dict[str, Any], folder: Path) -> dict[str, object]:
    """run.json. It knew data and models only as they were read, so the files that it names are taken as they are."""
    config = old["config"]
    known = old["identity"]
    contents = {key: Contents(value, value) for key, value in known.items() if key.endswith((".template", "prompt"))}
    data = DataConfig(**config["data"])
    in_memory = str(data.train).startswith(str(cache_folder()))  # rows that were saved as that version read them
    contents["data.train"] = Contents(known["data.train"], "" if in_memory else data_as_stored(data))
    for role, found in old["models"].items():
        named = Path(config[role]["model"]).expanduser()
        # Adapters were merged otherwise. Before 0.3, a chat's end of turn and a stale index of shards were misread.
        adapted = (named / ADAPTER).exists() or Path(found).parent.name == "merged"
        misread = old.get("defaults_as_released", True) and (config[role]["chat"] or any(named.glob("*.index.json")))
        as_read = known[f"{role}.model"]
        contents[f"{role}.model"] = Contents(as_read, model_as_stored(named) if adapted or misread else as_read)
    if "version" not in old and not str(data.train).startswith(("eurus2", "runs/distill")):
        config["eval"]["paper_row"] = "none"  # 0.1 gave every run one
    fault = _text(folder / LAST_FAULT)
    blamed = [key for key in _FUNCTIONS if key.replace(".reward", ".") in fault]
    return old | {
        "command": known["the command"],
        "identity": {"contents": contents, "functions": dict(_functions(config, known["the command"], folder))},
        "dtype": "bfloat16" if "bfloat16" in old["paths"] else "float32",
        "fault": Fault(fault, blamed[0] if blamed else "") if fault else None,
        "version": old.get("version", "0.1.0"),
    }


def _functions(
    config: Mapping[str, Mapping[str, str]], command: str, folder: Path
) -> Iterator[tuple[str, FunctionPrint]]:
    """Only a reward's source was kept, and only since 0.2. The others are known by their names."""
    for key in {"train": _FUNCTIONS, "distill": ["grading.reward"], "sft": []}[command]:
        table, _, setting = key.partition(".")
        place, _, name = config[table].get(setting, "").rpartition(":")
        kept = print_in(_text(folder / REWARD) if key == "grading.reward" else "", name)
        if place:
            yield key, replace(kept, file=kept.file if kept.code and not place.endswith(".pickle") else "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def was_refused(answer: Row) -> bool:
    return answer.get("fault", "").startswith("refused: ")


def paid_replies(folder: Path) -> Iterator[tuple[int, Row]]:
    """An endpoint's answers had a journal of their own, until all were in."""
    for line in _text(folder / "arrived.jsonl").splitlines():
        with suppress(ValueError, KeyError):  # a line that a kill cut short, or a note of a failure
            entry = json.loads(line)
            yield entry["index"], entry["reply"]
