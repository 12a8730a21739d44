"""A model's files: finding and checking them without loading weights, reading slices, and writing."""

import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import save_torch_state_dict, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from tango_fast.errors import InputError, first_line
from tango_fast.model.architectures import ARCHITECTURES
from tango_fast.model.decoder import SCORE_HEAD, as_classifier, is_classifier
from tango_fast.runtime.files import atomic_folder

T = TypeVar("T")

_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    config: Any  # transformers' PreTrainedConfig
    stop_ids: tuple[int, ...]
    files: Mapping[str, Path]  # each tensor's file
    shapes: Mapping[str, tuple[int, ...]]
    trusted: bool = False  # whether its tokenizer may be the folder's own code

    def tokenizer(self) -> Any:
        return _tokenizer(self.folder, self.trusted)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if name == SCORE_HEAD and name not in self.files:
            return torch.zeros(self.shapes[name])[rows]
        with safe_open(self.files[name], "pt") as file:
            return file.get_slice(name)[rows]

    def with_score_head(self) -> "ModelSource":
        """As an outcome reward model. A language model's new head starts at 0."""
        shapes = {SCORE_HEAD: (1, self.config.hidden_size), **self.shapes}
        return replace(self, config=as_classifier(self.config), shapes=shapes)

    def save_like(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Write fp32 weights beside this model's settings. The folder appears only when it is whole."""
        settings = _json(self.folder / "config.json") | {"dtype": "float32"}
        settings.pop("torch_dtype", None)
        if is_classifier(self.config):
            settings |= {key: getattr(self.config, key) for key in ("architectures", "id2label", "label2id")}
        generation = _json(self.folder / "generation_config.json") | {"eos_token_id": self.stop_ids}
        with atomic_folder(folder) as partial:
            save_torch_state_dict(weights, partial, metadata={"format": "pt"})
            (partial / "config.json").write_text(json.dumps(settings, indent=2))
            (partial / "generation_config.json").write_text(json.dumps(generation, indent=2))
            self.tokenizer().save_pretrained(partial)


def find_model(name: str, key: str = "model", trusted: bool = False) -> ModelSource:
    """`name` is a folder or a Hugging Face name; `key` is the config key that errors blame."""
    return _read(
        name,
        key,
        [*_HUB_FILES, "*.py"] if trusted else _HUB_FILES,
        lambda folder, where: _inspect(folder, where, trusted),
    )


def find_config(name: str, key: str = "model") -> Any:
    """Only its config.json, which is all that is downloaded."""
    return _read(name, key, ["config.json"], _config)


def _read(name: str, key: str, files: list[str], reader: Callable[[Path, str], T]) -> T:
    where = f"{key} = {name!r}"
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or folder.exists():
            raise InputError(f"{where} is not a folder: give a model's folder or its Hugging Face name")
        try:
            folder = _download(name, files)
        except Exception as error:  # the Hub's client raises many kinds, some from its HTTP library
            raise InputError(
                f"{where} is not a folder, and Hugging Face did not serve it ({first_line(error)}): check the name"
            ) from None
    if not (folder / "config.json").is_file():
        raise InputError(f"{where} has no config.json: give a folder written by save_pretrained")
    try:
        return reader(folder.resolve(), where)
    except InputError:
        raise
    except Exception as error:  # json, safetensors, tokenizers and transformers each have their own
        raise InputError(f"{where} cannot be read ({first_line(error)}): download or save it again") from None


def _download(name: str, files: list[str]) -> Path:
    quiet = len(files) == 1 or isinstance(try_to_load_from_cache(name, "tokenizer_config.json"), str)
    with disable_progress_bars() if quiet else nullcontext():
        return Path(snapshot_download(name, allow_patterns=files))


def _config(folder: Path, where: str) -> Any:
    settings = _json(folder / "config.json")
    if (kind := settings.get("model_type")) not in ARCHITECTURES:
        raise InputError(f"{where} is a {kind!r} model: use one of {', '.join(ARCHITECTURES)}")
    if settings.get("quantization_config"):
        raise InputError(f"{where} is quantised: use its full-precision weights")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise InputError(f"{where} has sliding-window layers: use a model with full attention")
    return config


def _inspect(folder: Path, where: str, trusted: bool) -> ModelSource:
    config = _config(folder, where)
    shards = set(_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    files, shapes = {}, {}
    for path in (folder / shard for shard in shards or ["model.safetensors"]):
        if not path.is_file():
            raise InputError(f"{where} has no {path.name}: weights must be saved as safetensors")
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                files[name], shapes[name] = path, tuple(file.get_slice(name).get_shape())

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{where} has no tokenizer.json: save the tokenizer into that folder")
    # These three often disagree, and a model may end on any of them.
    generation = _json(folder / "generation_config.json")
    named = (config.eos_token_id, generation.get("eos_token_id"), _tokenizer(folder, trusted).eos_token_id)
    stops = {i for ids in named for i in (ids if isinstance(ids, list) else [ids]) if i is not None}
    return ModelSource(folder, config, tuple(sorted(stops)), files, shapes, trusted)


def _tokenizer(folder: Path, trusted: bool) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
