"""Merges a peft adapter into its base, so that the result gives the logits that peft gave before merging."""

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
from tango_fast.model.lora import stochastically_rounded
from tango_fast.model.source import TOKENIZER_FILES, ModelSource, copy_tokenizer, has_tokenizer, load_tokenizer
from tango_fast.runtime.files import atomic_folder, cache_folder, fingerprint, read_json

ADAPTER = "adapter_config.json"
_ENDS = re.compile(r"\b(embed_tokens|lm_head)\.(?!.*lora_)(.*\.)?weight$")


def base_of(adapter: Path) -> str:
    return str(read_json(adapter / ADAPTER)["base_model_name_or_path"])


def merged_folder(adapter: Path, base: ModelSource, where: str, dtype: torch.dtype) -> Path:
    """peft merges it once, into a folder that is kept, so that the engines can read it too."""
    files = {*adapter.glob("adapter_*"), *base.files.values(), *adapter.glob("tok*"), *base.folder.glob("*.json")}
    files |= {path for folder in (adapter, base.folder) for each in TOKENIZER_FILES for path in folder.glob(each)}
    stamp = fingerprint(repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files)]))
    rounded = dtype == torch.bfloat16
    merged = cache_folder() / "merged" / f"{stamp}-2{'-bf16' * rounded}"  # the number rises when merging changes
    with FileLock(f"{merged}.lock"):
        if merged.exists():
            return merged
        tokens = len(load_tokenizer(adapter, base.trusted)) if has_tokenizer(adapter) else 0
        with atomic_folder(merged) as partial, tempfile.TemporaryDirectory() as bare:
            for path in (path for path in base.folder.iterdir() if not path.name.startswith("adapter_")):
                Path(bare, path.name).symlink_to(path)
            try:
                model = _merge(adapter, Path(bare), base.config, tokens, base.wrapped)
            except (RuntimeError, ValueError, AttributeError, UserWarning) as error:
                raise InputError(
                    f"{where} has an adapter that peft cannot merge into {base.folder} ({first_line(error)[:300]}): "
                    "check that this is its base, or give a folder with whole weights"
                ) from None
            for name, weight in model.named_parameters() if rounded else ():
                weight.data = stochastically_rounded(name, weight.data)
            unwrapped = base.wrapped and model.config is model.config.get_text_config()
            model.save_pretrained(partial, save_original_format=not unwrapped)  # or under the wrapper's names
            copy_tokenizer(adapter if tokens else base.folder, partial, base.trusted)
    return merged


def _merge(adapter: Path, base: Path, config: PreTrainedConfig, tokens: int, wrapped: bool) -> PreTrainedModel:
    """`config` is of the base's text model, and `tokens` the size of the tokenizer that the adapter brings, or 0."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    if PeftConfig.from_pretrained(str(adapter)).task_type == "SEQ_CLS" and not is_classifier(config):
        config = as_classifier(config)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)  # for new rows, so that every machine makes the same model
        warnings.filterwarnings("error", "Found missing adapter keys")
        if wrapped and any("language_model" in name for name in load_peft_weights(str(adapter), device="cpu")):
            model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
        else:
            names = {r"^(?:model\.language_model|language_model\.model)\.": "model."} if wrapped else None
            auto = AutoModelForSequenceClassification if is_classifier(config) else AutoModelForCausalLM
            model = auto.from_pretrained(base, config=config, dtype=torch.float32, key_mapping=names)
        _resize(model, adapter, tokens)
        head = model.get_output_embeddings()
        adapted = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    if head is None or not model.config.tie_word_embeddings:
        return adapted.merge_and_unload()

    # peft adds to a weight in place, so what is meant for one end of the model would reach both.
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    model = adapted.merge_and_unload()
    if torch.equal(model.lm_head.weight, model.get_input_embeddings().weight):
        model.lm_head.weight = model.get_input_embeddings().weight
        model.config.tie_word_embeddings = True
    return model


def _resize(model: PreTrainedModel, adapter: Path, tokens: int) -> None:
    """To the rows that the adapter saved, which may be padded or fewer than the base's; else to fit its tokenizer."""
    from peft import load_peft_weights

    saved = load_peft_weights(str(adapter), device="cpu")
    whole = [each for name, each in saved.items() if _ENDS.search(name)]
    vocabulary = model.config.get_text_config().vocab_size
    rows = len(whole[0]) if whole else max(tokens, vocabulary)
    if rows == vocabulary:
        return
    if not whole:
        warn("%s adds tokens but saved no embedding, so they start from the others' mean", adapter)
    model.resize_token_embeddings(rows, mean_resizing=not whole)
