"""Reading tensors from a model's files, and exporting trained weights in the same layout."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

from tango_fast.config.schema import RunConfig
from tango_fast.model.decoder import SCORE_HEAD, as_classifier, is_classifier
from tango_fast.model.info import ModelInfo, StoredNames
from tango_fast.model.origin import ORIGIN_FILE, Origin
from tango_fast.model.writer import write_model_folder
from tango_fast.runtime.files import read_json
from tango_fast.runtime.progress import run_file_io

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
        """Read a parameter, or some rows of it, by its name in memory. A new scalar head is read as zeros.

        The result may be a view of the mapped file, whose pages then stay resident for as long as it is alive.
        """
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
        self,
        weights: Iterable[tuple[str, Tensor]],
        folder: Path,
        origin: Origin,
        dtype: torch.dtype = torch.float32,
        timeout: float = RunConfig.timeout,
    ) -> None:
        """Export the named weights with this model's config and tokenizer, as `write_model_folder` describes."""
        weights = ((name, weight.to(dtype)) for name, weight in weights)
        if not self._exports_text_model_alone:
            weights = chain(self.stored.as_stored(weights), self._read_wrapper_weights(dtype, timeout))

        def add_files(unfinished: Path) -> None:
            (unfinished / "config.json").write_text(json.dumps(self._exported_config(dtype), indent=2))
            self.finish_export(unfinished, origin)

        write_model_folder(folder, weights, add_files, timeout)

    @property
    def _exports_text_model_alone(self) -> bool:
        """Whether an export leaves out the multimodal wrapper, as that of an outcome reward model does."""
        return self.wrapped and is_classifier(self.config)

    def _exported_config(self, dtype: torch.dtype) -> dict[str, Any]:
        """Return the contents of config.json for an export in `dtype`."""
        settings = self.config.to_dict() if self._exports_text_model_alone else read_json(self.folder / "config.json")
        for table in (settings, settings.get("text_config", {})):
            table["dtype"] = str(dtype).removeprefix("torch.")
            table.pop("torch_dtype", None)
        if is_classifier(self.config):
            settings |= {key: getattr(self.config, key) for key in ("architectures", "id2label", "label2id")}
        if self.wrapped or settings.get("tie_word_embeddings"):
            settings["tie_word_embeddings"] = self.config.tie_word_embeddings
        return settings

    def _read_wrapper_weights(self, dtype: torch.dtype, timeout: float) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that a multimodal wrapper holds besides its text model. They are never trained."""
        if not self.wrapped:
            return

        def read_into_memory(name: str) -> Tensor:
            return self._read_stored(name).to(dtype, copy=True)  # A mapped file is read only when it is touched.

        info = ModelInfo(self.config)
        text_names = [*info.parameters, f"{info.skeleton.head_name}.weight"]
        wrapper_names = self.files.keys() - {part for name in text_names for part in self.stored.names(name)}
        for name in sorted(wrapper_names):
            yield name, run_file_io(partial(read_into_memory, name), timeout)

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


def copy_tokenizer(source: Path, target: Path, with_code: bool = False) -> None:
    """Copy a tokenizer's files unchanged, because saving them again could break them for older transformers."""
    for pattern in (*TOKENIZER_FILES, "*.py") if with_code else TOKENIZER_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)


def load_tokenizer(folder: Path, trusted: bool) -> PreTrainedTokenizerFast:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
