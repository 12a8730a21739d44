"""Fingerprints of what a run trains on besides its settings: its data, models, templates and functions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tango_fast.config.schema import Role
from tango_fast.data.store import Problems, SourceRecord
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.runtime.files import fingerprint
from tango_fast.runtime.fingerprints import FunctionFingerprint

_BLOCK = 2**20
_BLOCKS = 64


@dataclass(frozen=True)
class Identity:
    """A fingerprint that an older version did not record is missing here, and is not compared."""

    contents: Mapping[str, str]  # of the data, the templates and the models, as they were read
    functions: Mapping[str, FunctionFingerprint]
    sources: Sequence[SourceRecord] = ()
    architectures: Mapping[Role, str] = field(default_factory=dict)
    misread_models: Sequence[Role] = ()  # Those for which an older version's fingerprint cannot be reproduced.


def data_fingerprint(problems: Problems) -> str:
    return f"{len(problems)} problems with fingerprint {problems.fingerprint}"


def text_fingerprint(text: str) -> str:
    return f"text with fingerprint {fingerprint(text)}"


def model_fingerprint(source: ModelSource) -> str:
    """Fingerprint a model's files. A file over 64 MiB is sampled at 64 places."""
    named = (source.folder / name for name in ("config.json", "tokenizer.json", "chat_template.jinja"))
    digest = hashlib.sha256(json.dumps(source.stop_ids).encode())
    for path in (*filter(Path.exists, named), *sorted(set(source.files.values()))):
        with path.open("rb") as file:
            size = path.stat().st_size
            for place in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(place)
                digest.update(file.read(_BLOCK))
    return f"files with fingerprint {digest.hexdigest()[:16]}"


def architecture_fingerprint(source: ModelSource, vocabulary: Mapping[str, int]) -> str:
    """Describe what gives trained weights their meaning: the kind of model, its shapes and its vocabulary."""
    config = source.config
    layout = fingerprint(repr((ModelInfo(config).parameters, config.num_attention_heads)))
    tokens = fingerprint(repr(sorted(vocabulary.items())))
    return f"{config.model_type} (shapes {layout[:8]}, vocabulary {tokens[:8]})"
