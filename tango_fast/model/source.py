"""Reading tensors from a model's files, and exporting trained weights in the same layout."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from tango_fast.errors import RunError, first_line
from tango_fast.model.decoder import SCORE_HEAD, as_classifier, is_classifier
from tango_fast.model.info import ModelInfo, StoredNames
from tango_fast.model.origin import ORIGIN_FILE, Origin
from tango_fast.runtime.files import atomic_folder, read_json

TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
_PROCESSOR_FILES = "*processor_config.json"


@dataclass(frozen=True)
class ModelSource:
    """A validated model folder, from which tensors are read on demand."""

    folder: Path
    config: PreTrainedConfig  # This describes the text model, without any multimodal wrapper.
    stop_ids: tuple[int, ...]
    files: Mapping[str, Path]  # This maps each stored tensor's name to its file.
    shapes: Mapping[str, tuple[int, ...]]
    trusted: bool = False  # If true, the tokenizer may run the folder's own code.
    end_id: int | None = None  # This stop token is appended to a response that was given as text.
    wrapped: bool = False  # If true, the text model is stored inside a multimodal model.
    adapter: Path | None = None  # This adapter was merged to make the folder.

    @cached_property
    def stored(self) -> StoredNames:
        return StoredNames.of(ModelInfo(self.config), self.files)

    def tokenizer(self) -> PreTrainedTokenizerFast:
        return load_tokenizer(self.folder, self.trusted)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Read a parameter, or some rows of it, by its name in memory. A new scalar head is read as zeros."""
        if name == SCORE_HEAD and name not in self.files:
            return torch.zeros(self.shapes[name])[rows]
        names = self.stored.names(name)
        if len(names) == 1:
            return self._read_stored(names[0], rows)
        experts = [list(parts) for _, parts in groupby(names, key=lambda part: part.rsplit(".", 2)[0])]
        return torch.stack([torch.cat([self._read_stored(part) for part in parts]) for parts in experts[rows]])

    def _read_stored(self, name: str, rows: slice = slice(None)) -> Tensor:
        with safe_open(self.files[name], "pt") as file:
            return file.get_slice(name)[rows]

    def with_score_head(self) -> "ModelSource":
        """Return this model as an outcome reward model. A language model's new scalar head starts at 0."""
        shapes = {SCORE_HEAD: (1, self.config.hidden_size), **self.shapes}
        return replace(self, config=as_classifier(self.config), shapes=shapes)

    def saving_dtype(self, lora_rank: int, computed_in: torch.dtype) -> torch.dtype:
        """Return the dtype in which to save a trained model: bf16 for LoRA on bf16 weights, and otherwise fp32.

        Merged adapters are saved stochastically rounded, as the engines receive them. If they were saved in fp32,
        loading the folder in bf16 would round to nearest, and lose most of what they learned.
        """
        probe = self.read(f"{ModelInfo(self.config).skeleton.embedding_name}.weight", slice(64)).float()
        on_bf16 = computed_in == torch.bfloat16 or torch.equal(probe.bfloat16().float(), probe)
        return torch.bfloat16 if lora_rank and on_bf16 else torch.float32

    def save_like(
        self, weights: dict[str, Tensor], folder: Path, origin: Origin, dtype: torch.dtype = torch.float32
    ) -> None:
        """Export the weights with this model's config and tokenizer. The folder appears only when it is complete."""
        settings = read_json(self.folder / "config.json")
        if self.wrapped and is_classifier(self.config):  # An outcome reward model is the text model alone.
            settings = self.config.to_dict()
        else:
            weights = dict(self.stored.as_stored(weights.items())) | self._read_wrapper_weights()
        for table in (settings, settings.get("text_config", {})):
            table["dtype"] = str(dtype).removeprefix("torch.")
            table.pop("torch_dtype", None)
        if is_classifier(self.config):
            settings |= {key: getattr(self.config, key) for key in ("architectures", "id2label", "label2id")}
        if self.wrapped or settings.get("tie_word_embeddings"):
            settings["tie_word_embeddings"] = self.config.tie_word_embeddings
        with atomic_folder(folder) as partial:
            try:
                save_torch_state_dict(_unshare(weights, dtype), partial, metadata={"format": "pt"})
            except SafetensorError as error:
                raise RunError(
                    f"{folder} was not written ({first_line(error)}): fix that, and run the same command again"
                ) from None
            (partial / "config.json").write_text(json.dumps(settings, indent=2))
            self.finish_export(partial, origin)

    def _read_wrapper_weights(self) -> dict[str, Tensor]:
        """Read the tensors that a multimodal wrapper holds besides its text model. They are never trained."""
        if not self.wrapped:
            return {}
        info = ModelInfo(self.config)
        text_names = [*info.parameters, f"{info.skeleton.head_name}.weight"]
        wrapper_names = self.files.keys() - {part for name in text_names for part in self.stored.names(name)}
        return {name: self._read_stored(name) for name in sorted(wrapper_names)}

    def finish_export(self, folder: Path, origin: Origin) -> None:
        """Add the generation config, the tokenizer, any processor files and the origin to an exported folder."""
        generation = read_json(self.folder / "generation_config.json") | {"eos_token_id": self.stop_ids}
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
        copy_tokenizer(self.folder, folder, self.trusted)
        if not is_classifier(self.config):
            for path in self.folder.glob(_PROCESSOR_FILES):
                shutil.copyfile(path, folder / path.name)
        origin.write(folder)
        for path in folder.glob("*.safetensors"):  # safetensors makes its files readable only by their owner.
            shutil.copymode(folder / ORIGIN_FILE, path)


def _unshare(weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Cast the weights to `dtype`, and copy those that are views of a larger tensor, such as stacked experts.

    safetensors refuses tensors that share memory.
    """
    return {name: w.to(dtype, copy=w.untyped_storage().nbytes() > w.nbytes) for name, w in weights.items()}


def copy_tokenizer(source: Path, target: Path, with_code: bool = False) -> None:
    """Copy a tokenizer's files unchanged, because saving them again could break them for older transformers."""
    for pattern in (*TOKENIZER_FILES, "*.py") if with_code else TOKENIZER_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def load_tokenizer(folder: Path, trusted: bool) -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
