"""Merging of a peft adapter into its base model, so that the result gives the logits that peft gave unmerged."""

import re
import tempfile
import warnings
from pathlib import Path

import torch
from filelock import FileLock
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from tango_fast.errors import InputError, first_line, warn
from tango_fast.model.decoder import as_classifier, is_classifier
from tango_fast.model.lora import round_stochastically
from tango_fast.model.source import TOKENIZER_FILES, ModelSource, copy_tokenizer, has_tokenizer, load_tokenizer
from tango_fast.runtime.files import atomic_folder, cache_folder, fingerprint, read_json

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
        tokenizer_size = len(load_tokenizer(adapter, base.trusted)) if has_tokenizer(adapter) else 0
        with atomic_folder(merged) as partial, tempfile.TemporaryDirectory() as base_only:
            for path in (path for path in base.folder.iterdir() if not path.name.startswith("adapter_")):
                Path(base_only, path.name).symlink_to(path)
            try:
                model = _merge(adapter, Path(base_only), base.config, tokenizer_size, base.wrapped)
            except (RuntimeError, ValueError, AttributeError, UserWarning) as error:
                raise InputError(
                    f"{where} has an adapter that peft cannot merge into {base.folder} ({first_line(error)[:300]}): "
                    "check that this is its base, or give a folder with complete weights"
                ) from None
            if to_bf16:
                for name, weight in model.named_parameters():
                    weight.data = round_stochastically(name, weight.data)
            unwrapped = base.wrapped and model.config is model.config.get_text_config()
            # In the original format, an unwrapped text model would be saved under its multimodal wrapper's names.
            model.save_pretrained(partial, save_original_format=not unwrapped)
            copy_tokenizer(adapter if tokenizer_size else base.folder, partial, base.trusted)
    return merged


def _merge(adapter: Path, base: Path, config: PreTrainedConfig, tokens: int, wrapped: bool) -> PreTrainedModel:
    """Load the base model in fp32, and return it with the adapter merged in.

    `config` describes the base's text model, and `wrapped` says whether that is inside a multimodal model. `tokens` is
    the size of the adapter's own tokenizer, or 0 if it has none.
    """
    from peft import PeftConfig, PeftModel, load_peft_weights

    if PeftConfig.from_pretrained(str(adapter)).task_type == "SEQ_CLS" and not is_classifier(config):
        config = as_classifier(config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        # This seeds any new embedding rows, so that every machine makes the same model.
        torch.default_generator.manual_seed(0)
        warnings.filterwarnings("error", "Found missing adapter keys")
        if wrapped and any("language_model" in name for name in load_peft_weights(str(adapter), device="cpu")):
            model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
        else:
            key_mapping = {r"^(?:model\.language_model|language_model\.model)\.": "model."} if wrapped else None
            auto_class = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
            model = auto_class.from_pretrained(base, config=config, dtype=torch.float32, key_mapping=key_mapping)
        _resize_embeddings(model, adapter, tokens)
        head = model.get_output_embeddings()
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    if head is None or not model.config.tie_word_embeddings:
        return adapted.merge_and_unload()

    # peft adds to a weight in place, so an update of the head would reach the tied embedding too, and the reverse.
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    model = adapted.merge_and_unload()
    if torch.equal(model.lm_head.weight, model.get_input_embeddings().weight):
        model.lm_head.weight = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = True
    return model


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
    if not matrices:
        warn("%s adds tokens but saved no embedding, so they start from the mean of the existing rows", adapter)
    model.resize_token_embeddings(rows, mean_resizing=not matrices)
