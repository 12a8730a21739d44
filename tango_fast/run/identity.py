"""What makes a run this run, beside its settings: the contents of its data, models and templates."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tango_fast.config import DataConfig, listed
from tango_fast.data.named import NAMED
from tango_fast.data.store import Problems
from tango_fast.model.adapters import ADAPTER, base_of
from tango_fast.model.source import ModelSource
from tango_fast.runtime.files import fingerprint

_BLOCK = 2**20
_BLOCKS = 64


@dataclass(frozen=True)
class Contents:
    """Two fingerprints. If only `as_read` changes, the files are the same, and a corrected reader is the cause."""

    as_read: str
    as_stored: str = ""  # "" where there are no files to ask


def of_data(data: DataConfig, problems: Problems) -> Contents:
    return Contents(f"{len(problems)} problems with fingerprint {problems.fingerprint}", data_as_stored(data))


def data_as_stored(data: DataConfig) -> str:
    """Of its files, and of the settings by which they are read."""
    parts = [repr((data.question, data.answer, data.where, data.keep_context))]
    for source in listed(data.train):
        name, _, place = source.partition(":")
        path = Path(place if name in NAMED else source).expanduser()
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return fingerprint(*parts)


def of_text(text: str, built_in: str = "") -> Contents:
    """A built-in template is known by its name, since a later version may word it better."""
    return Contents(f"text with fingerprint {fingerprint(text)}", built_in or fingerprint(text))


def of_model(source: ModelSource) -> Contents:
    named = (source.folder / name for name in ("config.json", "tokenizer.json", "chat_template.jinja"))
    files = [*filter(Path.exists, named), *sorted(set(source.files.values()))]
    as_read = f"files with fingerprint {_sampled(files, json.dumps(source.stop_ids))}"
    return Contents(as_read, model_as_stored(source.adapter or source.folder))


def model_as_stored(folder: Path) -> str:
    if not folder.is_dir():
        return ""
    base = Path(base_of(folder)) if (folder / ADAPTER).exists() else folder
    files = (
        each.glob(kind) for each in dict.fromkeys([folder, base]) for kind in ("*.json", "*.jinja", "*.safetensors")
    )
    return _sampled([path for paths in files for path in sorted(paths)], "as stored")


def _sampled(files: Iterable[Path], start: str) -> str:
    """A file over 64 MiB is sampled at 64 places."""
    digest = hashlib.sha256(start.encode())
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for place in range(0, size, max(_BLOCK, size // _BLOCKS)):
                file.seek(place)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]
