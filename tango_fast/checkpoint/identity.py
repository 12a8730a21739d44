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
from tango_fast.text.template import DataSlots

_BLOCK_BYTES = 2**20
_BLOCKS_PER_FILE = 64


@dataclass(frozen=True)
class Identity:
    """The fingerprints that a resume compares. Any that an older version did not record are missing, and skipped."""

    contents: Mapping[str, str]  # These describe the data, the templates and the models, as they were read.
    functions: Mapping[str, FunctionFingerprint]
    sources: Sequence[SourceRecord] = ()
    architectures: Mapping[Role, str] = field(default_factory=dict)
    misread_models: Sequence[Role] = ()  # The fingerprints that an older version gave these cannot be reproduced.


def data_fingerprint(problems: Problems) -> str:
    return f"{len(problems)} problems with fingerprint {problems.fingerprint}"


def text_fingerprint(text: str) -> str:
    return f"text with fingerprint {fingerprint(text)}"


def template_fingerprint(role: Role, template: str) -> str:
    """Fingerprint a template's text, and name the slots that it fills from the data, since those decide its meaning."""
    slots = DataSlots.of(role, template).describe()
    return text_fingerprint(template) + (f", which fills {slots}" if slots else "")


def model_fingerprint(source: ModelSource) -> str:
    """Fingerprint a model's config, tokenizer, stop tokens and weights. A file over 64 MiB is sampled at 64 places."""
    metadata = (source.folder / name for name in ("config.json", "tokenizer.json", "chat_template.jinja"))
    digest = hashlib.sha256(json.dumps(source.stop_ids).encode())
    for path in (*filter(Path.exists, metadata), *sorted(set(source.files.values()))):
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return f"files with fingerprint {digest.hexdigest()[:16]}"


def architecture_fingerprint(source: ModelSource, vocabulary: Mapping[str, int]) -> str:
    """Fingerprint what a checkpoint's weights depend on: the model type, its tensor shapes and its vocabulary."""
    config = source.config
    layout = fingerprint(repr((ModelInfo(config).parameters, config.num_attention_heads)))
    tokens = fingerprint(repr(sorted(vocabulary.items())))
    return f"{config.model_type} (shapes {layout[:8]}, vocabulary {tokens[:8]})"
