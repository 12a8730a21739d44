"""From a model's name to its checked files, or to its shape alone, without loading weights."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
import transformers
from filelock import FileLock
from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars
from jinja2 import TemplateError
from safetensors import safe_open
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
)

from tango_fast.config.schema import BUILTIN
from tango_fast.data import letters
from tango_fast.errors import InputError, first_line, warn
from tango_fast.model.adapters import ADAPTER, base_of, merged_folder
from tango_fast.model.decoder import Decoder, Unsupported, as_classifier, is_classifier
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource, has_tokenizer, load_tokenizer
from tango_fast.model.synthetic import TINY, tiny_tokenizer
from tango_fast.runtime.files import atomic_folder, cache_folder, fingerprint, read_json
from tango_fast.runtime.hub import fetch_from_hub

T = TypeVar("T")
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "adapter_model.safetensors"]
# Texts that no template holds.
_ASKED = "\ue002"
_SAID = "\ue003"


def find_model(name: str, key: str = "model", trusted: bool = False, dtype: torch.dtype = torch.float32) -> ModelSource:
    """`name` is a folder or a Hugging Face name; `key` is the config key that errors blame.

    An adapter is merged for computing in `dtype`.
    """

    def inspect(folder: Path, where: str) -> ModelSource:
        if not (folder / ADAPTER).exists():
            return _inspect(folder, where, trusted)
        if any(folder.glob("model*.safetensors")) and (folder / "config.json").exists():
            base = _inspect(folder, where, trusted)
        else:
            base = find_model(base_of(folder), f"the base of {key}", trusted)
        return replace(_inspect(merged_folder(folder, base, where, dtype), where, trusted), adapter=folder)

    return _read(name, key, [*_HUB_FILES, "*.py"] if trusted else _HUB_FILES, inspect)


def refusal(where: str, kind: str, cause: str) -> InputError:
    return InputError(f"{where} is a {kind!r} model, and {cause}: choose another, as docs/models.md describes")


def find_config(name: str, key: str = "model") -> PreTrainedConfig:
    """Only its config.json, which is all that is downloaded."""

    def own_or_its_bases(folder: Path, where: str) -> PreTrainedConfig:
        own = (folder / "config.json").exists()
        return read_config(folder, where)[0] if own else find_config(base_of(folder), f"the base of {key}")

    return _read(name, key, ["config.json", ADAPTER], own_or_its_bases)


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
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER)):
        raise InputError(f"{where} has no config.json: give a folder written by save_pretrained")
    try:
        return reader(folder.resolve(), where)
    except InputError:
        raise
    except Exception as error:  # json, safetensors, tokenizers and transformers each have their own
        raise InputError(f"{where} cannot be read ({first_line(error)}): download or save it again") from None


def _download(name: str, files: list[str]) -> Path:
    quiet = len(files) <= 2 or isinstance(try_to_load_from_cache(name, "tokenizer_config.json"), str)
    with disable_progress_bars() if quiet else nullcontext():
        return Path(fetch_from_hub(f"{name} {files}", lambda: str(snapshot_download(name, allow_patterns=files))))


def _inspect(folder: Path, where: str, trusted: bool) -> ModelSource:
    config, wrapped = read_config(folder, where)
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if (folder / "model.safetensors").exists():  # as transformers chooses
        shards = set()
    files = {}
    shapes = {}
    for path in (folder / shard for shard in shards or ["model.safetensors"]):
        if not path.is_file():
            raise InputError(f"{where} has no {path.name}: weights must be saved as safetensors")
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                files[name] = path
                shapes[name] = tuple(file.get_slice(name).get_shape())

    if not has_tokenizer(folder):
        raise InputError(f"{where} has no tokenizer.json: save the tokenizer into that folder")
    # These three often disagree, and a model may end on any of them.
    generation = read_json(folder / "generation_config.json")
    end = load_tokenizer(folder, trusted).eos_token_id
    named = (getattr(config, "eos_token_id", None), generation.get("eos_token_id"), end)
    stops = {i for ids in named for i in (ids if isinstance(ids, list) else [ids]) if i is not None}
    source = ModelSource(folder, config, tuple(sorted(stops)), files, shapes, trusted, end, wrapped)
    skeleton = ModelInfo(config).skeleton
    ends = [f"{name}.weight" for name in (skeleton.head_name, skeleton.embedding_name)]
    both_stored = all(source.stored.names(name)[0] in files for name in ends)
    if config.tie_word_embeddings and both_stored and not is_classifier(config):
        config.tie_word_embeddings = torch.equal(*map(source.read, ends))  # transformers keeps a head of its own too
    return source


def dimensions(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": hidden // heads}


QWEN_1_5B = dimensions(28, 1536, 8960, 12, 2, 151936) | {"tie_word_embeddings": True}
QWEN_7B = dimensions(28, 3584, 18944, 28, 4, 152064)
_KNOWN: dict[str, tuple[str, Mapping[str, object], int]] = {  # the family, its dimensions, and its positions
    r"Qwen/Qwen2\.5-Math-1\.5B(-Instruct)?": ("qwen2", QWEN_1_5B, 4096),
    r"Qwen/Qwen2\.5-Math-7B(-Instruct)?": ("qwen2", QWEN_7B, 4096),
    r"Qwen/Qwen2\.5-1\.5B": ("qwen2", QWEN_1_5B, 131072),
    r"Qwen/Qwen2\.5-7B": ("qwen2", QWEN_7B, 131072),
    r"Qwen/Qwen2\.5-1\.5B-Instruct": ("qwen2", QWEN_1_5B, 32768),
    r"Qwen/Qwen2\.5-7B-Instruct": ("qwen2", QWEN_7B, 32768),
    r"Qwen/Qwen2\.5-Math-PRM-7B": ("qwen2", QWEN_7B | {"architectures": ["Qwen2ForProcessRewardModel"]}, 4096),
    r"meta-llama/Llama-3\.1-8B(-Instruct)?": ("llama", dimensions(32, 4096, 14336, 32, 8, 128256), 131072),
    r"meta-llama/Llama-3\.1-70B(-Instruct)?": ("llama", dimensions(80, 8192, 28672, 64, 8, 128256), 131072),
}


def find_model_info(name: str, key: str = "model") -> ModelInfo:
    if name == letters.NAME:
        return ModelInfo(AutoConfig.for_model("llama", **TINY, vocab_size=len(tiny_tokenizer())))
    if name.startswith(BUILTIN):
        raise InputError(f"{key} = {name!r}: the only built-in model is {letters.NAME}")
    for pattern, (kind, settings, positions) in _KNOWN.items():
        if re.fullmatch(pattern, name):
            return ModelInfo(AutoConfig.for_model(kind, **settings, max_position_embeddings=positions))
    return ModelInfo(find_config(name, key))


def thinks(name: str) -> bool:
    """Whether its chat template knows of thinking. None of the models whose shapes are known does."""
    files = ["chat_template.jinja", "tokenizer_config.json"]

    def has_tags(folder: Path, _: str) -> bool:
        template = (
            (folder / files[0]).read_bytes()
            if (folder / files[0]).exists()
            else read_json(folder / files[1]).get("chat_template")
        )
        return bool(re.search(r"think>|THINK\]", str(template)))

    known = name.startswith(BUILTIN) or any(re.fullmatch(pattern, name) for pattern in _KNOWN)
    return not known and _read(name, "generator.model", ["config.json", ADAPTER, *files], has_tags)


def read_config(folder: Path, where: str) -> tuple[PreTrainedConfig, bool]:
    """Also whether it is inside a multimodal wrapper. What is accepted here has still to pass checks/model.py."""
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    kind = settings.get("model_type")
    if kind not in CONFIG_MAPPING:
        raise InputError(
            f"{where} is a {kind!r} model, which transformers {transformers.__version__} does not know: upgrade it. "
            "A folder's own model code is never run"
        )
    if settings.get("quantization_config"):
        raise InputError(f"{where} is a {kind!r} model, and it is quantised: use its full-precision weights")
    whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if whole.is_encoder_decoder or type(whole) in MODEL_FOR_MASKED_LM_MAPPING:
        raise refusal(where, kind, "encoders are not supported")
    config = whole.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise refusal(where, kind, "transformers has no causal language model of that kind")
    wrapped = config is not whole
    config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    if wrapped:
        config.architectures = None
        config = as_classifier(config) if is_classifier(whole) else config
    try:
        Decoder(config, torch.float32)
    except Unsupported as cause:
        raise refusal(where, kind, str(cause)) from None
    except KeyError as error:  # its layers look our attention up in a table of their own
        raise refusal(where, kind, f"it cannot be built with another attention ({error!r})") from None
    return config, wrapped


def text_model_folder(config: PreTrainedConfig) -> Path:
    """It holds only the config, as of a model with no wrapper. Its path is stable, for vLLM's compile cache."""
    settings = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [ModelInfo(config).architecture]}
    text = json.dumps(settings, indent=2)
    folder = cache_folder() / "text-models" / fingerprint(text)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic_folder(folder) as partial:
                (partial / "config.json").write_text(text)
    return folder


def with_turn_end(source: ModelSource, arguments: Mapping[str, object]) -> ModelSource:
    """The model as it is used in a chat. Where plain text or nothing follows a turn, the EOS ends it."""
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        return source
    exchange = [{"role": "user", "content": _ASKED}, {"role": "assistant", "content": _SAID}]
    arguments = {**arguments, "tokenize": False, "add_generation_prompt": False}
    try:
        finished = tokenizer.apply_chat_template(exchange, **arguments)
        continued = tokenizer.apply_chat_template([*exchange, exchange[0]], **arguments)
    except (TemplateError, TypeError, ValueError) as error:
        warn("the chat template shows no end of turn (%s), so the EOS is used", first_line(error))
        return source

    added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
    last = _after_the_reply(finished, added)
    between = _after_the_reply(continued, added)
    before = continued.partition(_ASKED)[0]
    opener = max((text for text in added if text in before), key=before.rfind, default="")
    if between != last and between == added.get(opener):  # it only opens the user's turn
        between = None
    end = last if last in source.stop_ids else between
    stops = {*source.stop_ids, between}
    return replace(
        source,
        stop_ids=tuple(sorted(token for token in stops if token is not None)),
        end_id=source.end_id if end is None else end,
    )


def _after_the_reply(chat: str, added: Mapping[str, int]) -> int | None:
    rest = chat.partition(_SAID)[2].lstrip()
    return added.get(max(filter(rest.startswith, added), key=len, default=""))
