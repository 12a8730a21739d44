"""What makes a run this run. Resuming with any of it changed is refused."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from tango_fast.config import Config, Role
from tango_fast.data.store import Problems
from tango_fast.model.source import ModelSource
from tango_fast.prompts import read_template

# A model and a template count by their contents, so they may move; the other keys change only memory and speed.
_FREE = ("model", "template", "trust_remote_code", "micro_batch_tokens", "recompute_layers", "cache_gib")
_BLOCK, _BLOCKS = 2**20, 64


def identity(config: Config, problems: Problems, sources: dict[Role, ModelSource]) -> dict[str, Any]:
    found = {"run.seed": config.run.seed, "grading.reward": config.grading.reward, "engine.fp8": config.engine.fp8}
    found["data.train"] = f"{len(problems)} problems with fingerprint {problems.fingerprint}"
    for table in ("algorithm", "schedule", *config.roles):
        found |= {f"{table}.{key}": value for key, value in asdict(getattr(config, table)).items() if key not in _FREE}
    found |= {"verifier.enabled": config.verifier.enabled, "schedule.max_staleness": config.schedule.staleness}
    del found["schedule.mode"]  # serial and overlap give the same update
    for role, settings in config.roles.items():
        template = read_template(role, settings.template, config.generator.step_style)
        found[f"{role}.template"] = f"text with fingerprint {hashlib.sha256(template.encode()).hexdigest()[:16]}"
        found[f"{role}.model"] = model_fingerprint(sources[role])
    return found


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


def differences(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {was!r} and is now {current[key]!r}" for key, was in stored.items() if current.get(key, was) != was
    ]
