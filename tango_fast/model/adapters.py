"""Merging of a peft adapter into its base model, so that the result gives the logits that peft gave unmerged."""

import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)
from transformers.core_model_loading import revert_weight_conversion

from tango_fast.config.schema import RunConfig
from tango_fast.errors import InputError, first_line, warn
from tango_fast.model import writer
from tango_fast.model.decoder import as_classifier, is_classifier
from tango_fast.model.info import ModelInfo, name_in_wrapper
from tango_fast.model.lora import round_stochastically
from tango_fast.model.source import TOKENIZER_FILES, ModelSource, copy_tokenizer, has_tokenizer, load_tokenizer
from tango_fast.runtime.files import cache_folder, fingerprint, read_json

ADAPTER_CONFIG = "adapter_config.json"
# This matches a complete embedding or LM head among the tensors that an adapter saved.
_EMBEDDING_OR_HEAD = re.compile(r"\b(embed_tokens|lm_head)\.(?!.*lora_)(.*\.)?weight$")


def read_base_model_name(adapter: Path) -> str:
    return str(read_json(adapter / ADAPTER_CONFIG)["base_model_name_or_path"])


def merge_into_cache(adapter: Path, base: ModelSource, where: str, dtype: torch.dtype) -> Path:
    """Merge the adapter into its base model, and return the folder that holds the result.

    The folder is cached, so peft merges only once and the engines can read it too. If `dtype` is bf16, the weights are
    rounded stochastically. `where` names the setting in error messages.
    """
    files = {*adapter.glob("adapter_*"), *base.files.values(), *adapter.glob("tok*"), *base.folder.glob("*.json")}
    files |= {path for folder in (adapter, base.folder) for glob in TOKENIZER_FILES for path in folder.glob(glob)}
    stamp = fingerprint(repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files)]))
    to_bf16 = dtype == torch.bfloat16
    # Raise the number whenever merging changes, so that older results are not reused.
    merged = cache_folder() / "merged" / (f"{stamp}-2-bf16" if to_bf16 else f"{stamp}-2")
    with FileLock(f"{merged}.lock"):
        if merged.exists():
            return merged
        with tempfile.TemporaryDirectory() as base_only:
            for path in (path for path in base.folder.iterdir() if not path.name.startswith("adapter_")):
                Path(base_only, path.name).symlink_to(path)
            try:
                _write_merged(adapter, base, Path(base_only), merged, to_bf16)
            except (RuntimeError, ValueError, AttributeError, UserWarning) as error:
                raise InputError(
                    f"{where} has an adapter that peft cannot merge into {base.folder} ({first_line(error)[:300]}): "
                    "check that this is its base, or give a folder with complete weights"
                ) from None
    return merged


def _write_merged(adapter: Path, base: ModelSource, base_only: Path, out: Path, to_bf16: bool) -> None:
    """Merge one group of layers at a time, and write the result to `out`.

    `base_only` holds the base model's files without any adapter, which transformers would otherwise load too.
    """
    tokens = len(load_tokenizer(adapter, base.trusted)) if has_tokenizer(adapter) else 0
    groups = _group_weights(adapter, base, _load_base(adapter, base, base_only, "meta"))
    models: list[PreTrainedModel] = []  # This keeps the first group's model, whose config has any new vocabulary size.

    def merge_groups() -> Iterator[tuple[str, Tensor]]:
        for group in groups:
            # transformers loads the weights that this leaves out on the CPU. Naming that device too would make it
            # offload them through accelerate's hooks.
            device_map = {name: "meta" for other in groups if other is not group for name in other}
            with torch.random.fork_rng(devices=[]):
                # This seeds any new embedding rows, so that every machine makes the same model.
                torch.default_generator.manual_seed(0)
                model = _merge(adapter, _load_base(adapter, base, base_only, device_map or None), tokens)
            weights = _take_weights(model, base.wrapped, to_bf16)
            models[:] = models or [model]
            while weights:
                yield weights.popitem()

    def add_files(folder: Path) -> None:
        (model,) = models
        model.config.dtype = "bfloat16" if to_bf16 else "float32"
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        copy_tokenizer(adapter if tokens else base.folder, folder, base.trusted)

    writer.write_model_folder(out, merge_groups(), add_files, RunConfig.timeout)


def _group_weights(adapter: Path, base: ModelSource, skeleton: PreTrainedModel) -> list[list[str]]:
    """Divide the names of a model's weights into groups of about one shard, which can be merged independently.

    A decoder layer is never divided, and all weights outside those layers are in the first group. Only LoRA is merged
    in groups, because some of peft's other methods share their parameters between layers. An initialisation such as
    PiSSA also needs one group, since it recomputes the base's weights and cannot do so on the meta device.
    """
    from peft import PeftConfig

    weights = skeleton.state_dict()
    settings = PeftConfig.from_pretrained(str(adapter))
    if settings.peft_type != "LORA" or settings.init_lora_weights not in (True, False, "gaussian"):
        return [list(weights)]
    layers = ModelInfo(base.config).skeleton.layers_name
    layer_prefix = re.compile(rf"({layers}|{name_in_wrapper(layers)})\.\d+\.")
    by_layer: dict[str, list[str]] = {"": []}
    for name in weights:
        match = layer_prefix.match(name)
        by_layer.setdefault(match[0] if match else "", []).append(name)
    groups = [by_layer.pop("")]
    for layer in by_layer.values():
        if sum(weights[name].nbytes for name in groups[-1] + layer) > writer.SHARD_BYTES:
            groups.append([])
        groups[-1] += layer
    return groups


def _load_base(
    adapter: Path, base: ModelSource, base_only: Path, device_map: str | dict[str, str] | None
) -> PreTrainedModel:
    """Load the base model in fp32, as the class that the adapter was trained on."""
    from peft import PeftConfig, load_peft_weights

    # Kernels from the Hub are not needed for merging, and would refuse the meta device.
    options = {"dtype": torch.float32, "device_map": device_map, "use_kernels": False}
    if base.wrapped and any("language_model" in name for name in load_peft_weights(str(adapter), device="cpu")):
        return AutoModelForImageTextToText.from_pretrained(base_only, **options)
    config = base.config
    if PeftConfig.from_pretrained(str(adapter)).task_type == "SEQ_CLS" and not is_classifier(config):
        config = as_classifier(config)
    key_mapping = {r"^(?:model\.language_model|language_model\.model)\.": "model."} if base.wrapped else None
    auto_class = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
    return auto_class.from_pretrained(base_only, config=config, key_mapping=key_mapping, **options)


def _merge(adapter: Path, model: PreTrainedModel, tokens: int) -> PreTrainedModel:
    """Return the model with the adapter merged into those of its weights that are not on the meta device.

    `tokens` is the size of the adapter's own tokenizer, or 0 if it has none.
    """
    from peft import PeftModel

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        _resize_embeddings(model, adapter, tokens)
        head = model.get_output_embeddings()
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    if head is None or head.weight.is_meta or not model.config.tie_word_embeddings:
        return adapted.merge_and_unload()

    # peft adds to a weight in place, so an update of the head would reach the tied embedding too, and the reverse.
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    model = adapted.merge_and_unload()
    if torch.equal(model.lm_head.weight, model.get_input_embeddings().weight):
        model.lm_head.weight = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = True
    return model


def _take_weights(model: PreTrainedModel, wrapped: bool, to_bf16: bool) -> dict[str, Tensor]:
    """Take the loaded weights out of a model, and return them under the names that `save_pretrained` would use."""
    parameters = dict(model.named_parameters())
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - parameters.keys()
    weights = {
        name: round_stochastically(name, weight) if to_bf16 and name in parameters else weight
        for name, weight in model.state_dict().items()
        if not weight.is_meta and name not in tied
    }
    model.to("meta")
    # In the original format, an unwrapped text model would be saved under its multimodal wrapper's names.
    unwrapped = wrapped and model.config is model.config.get_text_config()
    return weights if unwrapped else revert_weight_conversion(model, weights)


def _resize_embeddings(model: PreTrainedModel, adapter: Path, tokens: int) -> None:
    """Resize the embedding and the head to the number of rows that the adapter saved.

    That number may be padded, or smaller than the base's. If the adapter saved neither matrix, grow them to fit its
    tokenizer of `tokens` entries.
    """
    from peft import load_peft_weights

    saved = load_peft_weights(str(adapter), device="cpu")
    matrices = [tensor for name, tensor in saved.items() if _EMBEDDING_OR_HEAD.search(name)]
    vocab_size = model.config.get_text_config().vocab_size
    rows = len(matrices[0]) if matrices else max(tokens, vocab_size)
    if rows == vocab_size:
        return
    from_mean = not matrices and not model.get_input_embeddings().weight.is_meta
    if from_mean:
        warn("%s adds tokens but saved no embedding, so they start from the mean of the existing rows", adapter)
    model.resize_token_embeddings(rows, mean_resizing=from_mean)
