"""Resolving a model's name to its validated files, or to its config alone, without loading its weights."""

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

from tango_fast.config.schema import BUILTIN, CHECKPOINT_PATH
from tango_fast.data import letters
from tango_fast.errors import InputError, first_line, warn
from tango_fast.model.adapters import ADAPTER_CONFIG, merge_into_cache, read_base_model_name
from tango_fast.model.decoder import Decoder, Unsupported, as_classifier, is_classifier
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource, has_tokenizer, load_tokenizer
from tango_fast.model.synthetic import TINY, tiny_tokenizer
from tango_fast.runtime.files import atomic_folder, cache_folder, fingerprint, read_json
from tango_fast.runtime.hub import fetch_from_hub

T = TypeVar("T")
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "adapter_model.safetensors"]
# No chat template contains these private-use characters, so they mark where it puts each message.
_USER_MARK = "\ue002"
_REPLY_MARK = "\ue003"


def find_model(name: str, key: str = "model", trusted: bool = False, dtype: torch.dtype = torch.float32) -> ModelSource:
    """Find a model by its folder or Hugging Face name, download it if necessary, and validate its files.

    A peft adapter is merged into its base model, for computing in `dtype`. `key` is the config key that error messages
    name, and `trusted` allows the tokenizer to run the folder's own code.
    """

    def read(folder: Path, where: str) -> ModelSource:
        if not (folder / ADAPTER_CONFIG).exists():
            return _read_source(folder, where, trusted)
        if any(folder.glob("model*.safetensors")) and (folder / "config.json").exists():
            base = _read_source(folder, where, trusted)
        else:
            base = find_model(read_base_model_name(folder), f"the base of {key}", trusted)
        return replace(_read_source(merge_into_cache(folder, base, where, dtype), where, trusted), adapter=folder)

    return _read_model(name, key, [*_HUB_FILES, "*.py"] if trusted else _HUB_FILES, read)


def unsupported_error(where: str, kind: str, cause: str) -> InputError:
    """Return the error for a model of type `kind` that cannot be used. `where` names the setting and its value."""
    return InputError(f"{where} is a {kind!r} model, and {cause}: choose another, as docs/models.md describes")


def find_config(name: str, key: str = "model") -> PreTrainedConfig:
    """Return the config of a model, or of an adapter's base model, and download nothing else."""

    def read(folder: Path, where: str) -> PreTrainedConfig:
        if (folder / "config.json").exists():
            return read_config(folder, where)[0]
        return find_config(read_base_model_name(folder), f"the base of {key}")

    return _read_model(name, key, ["config.json", ADAPTER_CONFIG], read)


def _read_model(name: str, key: str, files: list[str], reader: Callable[[Path, str], T]) -> T:
    """Locate the model's folder, downloading `files` for a Hugging Face name, and return `reader(folder, where)`.

    `where` names the setting and its value, for messages. Every failure is raised as an `InputError`.
    """
    where = f"{key} = {name!r}"
    folder = Path(name).expanduser()
    if not _has_config(folder) and (CHECKPOINT_PATH.search(name) or (folder / ".metadata").is_file()):
        raise InputError(
            f"{where} is a checkpoint, not a model: give it as run.branch_from to start a new run from it, with its "
            "optimizer state, or write its weights as a model with `tango-fast export RUN --role ROLE --out FOLDER`"
        )
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")) or name.count("/") > 1 or folder.exists():
            raise InputError(f"{where} is not a folder: give a model's folder or its Hugging Face name")
        try:
            folder = _download(name, files)
        except Exception as error:  # The Hub's client raises many types, some from its HTTP library.
            raise InputError(
                f"{where} is not a folder, and Hugging Face did not serve it ({first_line(error)}): check the name"
            ) from None
    if not _has_config(folder):
        raise InputError(f"{where} has no config.json: give a folder written by save_pretrained")
    try:
        return reader(folder.resolve(), where)
    except InputError:
        raise
    except Exception as error:  # json, safetensors, tokenizers and transformers each raise their own types.
        raise InputError(f"{where} cannot be read ({first_line(error)}): download or save it again") from None


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _download(name: str, files: list[str]) -> Path:
    """Download the files that match these patterns. Show no progress bar for configs alone, or a cached model."""
    quiet = len(files) <= 2 or isinstance(try_to_load_from_cache(name, "tokenizer_config.json"), str)
    with disable_progress_bars() if quiet else nullcontext():
        return Path(fetch_from_hub(f"{name} {files}", lambda: str(snapshot_download(name, allow_patterns=files))))


def _read_source(folder: Path, where: str, trusted: bool) -> ModelSource:
    """Read a model folder's config, tensor shapes and stop tokens."""
    config, wrapped = read_config(folder, where)
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    if (folder / "model.safetensors").exists():  # transformers also prefers the single file to an index.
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
    # The config, the generation config and the tokenizer often name different EOS ids, and a model may end on any.
    generation = read_json(folder / "generation_config.json")
    eos_id = load_tokenizer(folder, trusted).eos_token_id
    declared = (getattr(config, "eos_token_id", None), generation.get("eos_token_id"), eos_id)
    stop_ids = {i for ids in declared for i in (ids if isinstance(ids, list) else [ids]) if i is not None}
    source = ModelSource(folder, config, tuple(sorted(stop_ids)), files, shapes, trusted, eos_id, wrapped)
    skeleton = ModelInfo(config).skeleton
    tied_names = [f"{name}.weight" for name in (skeleton.head_name, skeleton.embedding_name)]
    both_stored = all(source.stored.names(name)[0] in files for name in tied_names)
    if config.tie_word_embeddings and both_stored and not is_classifier(config):
        # If the stored head differs from the embedding, transformers also leaves the two untied.
        config.tie_word_embeddings = torch.equal(*map(source.read, tied_names))
    return source


def dimensions(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    """Return these sizes under the keys that a transformers config uses."""
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": hidden // heads}


QWEN_1_5B = dimensions(28, 1536, 8960, 12, 2, 151936) | {"tie_word_embeddings": True}
QWEN_7B = dimensions(28, 3584, 18944, 28, 4, 152064)
QWEN_32B = dimensions(64, 5120, 27648, 40, 8, 152064)
QWEN_72B = dimensions(80, 8192, 29568, 64, 8, 152064)
# These models can be planned without a download. Each pattern maps to (model type, dimensions, maximum positions).
_KNOWN_MODELS: dict[str, tuple[str, Mapping[str, object], int]] = {
    r"Qwen/Qwen2\.5-Math-1\.5B(-Instruct)?": ("qwen2", QWEN_1_5B, 4096),
    r"Qwen/Qwen2\.5-Math-7B(-Instruct)?": ("qwen2", QWEN_7B, 4096),
    r"Qwen/Qwen2\.5-1\.5B": ("qwen2", QWEN_1_5B, 131072),
    r"Qwen/Qwen2\.5-7B": ("qwen2", QWEN_7B, 131072),
    r"Qwen/Qwen2\.5-1\.5B-Instruct": ("qwen2", QWEN_1_5B, 32768),
    r"Qwen/Qwen2\.5-7B-Instruct": ("qwen2", QWEN_7B, 32768),
    r"Qwen/Qwen2\.5-32B": ("qwen2", QWEN_32B, 131072),
    r"Qwen/Qwen2\.5-32B-Instruct": ("qwen2", QWEN_32B, 32768),
    r"Qwen/Qwen2\.5-72B": ("qwen2", QWEN_72B, 131072),
    r"Qwen/Qwen2\.5-72B-Instruct": ("qwen2", QWEN_72B, 32768),
    r"Qwen/Qwen2\.5-Math-72B(-Instruct)?": ("qwen2", QWEN_72B, 4096),
    r"Qwen/Qwen2\.5-Math-PRM-7B": ("qwen2", QWEN_7B | {"architectures": ["Qwen2ForProcessRewardModel"]}, 4096),
    r"meta-llama/Llama-3\.1-8B(-Instruct)?": ("llama", dimensions(32, 4096, 14336, 32, 8, 128256), 131072),
    r"meta-llama/Llama-3\.1-70B(-Instruct)?": ("llama", dimensions(80, 8192, 28672, 64, 8, 128256), 131072),
}


def find_model_info(name: str, key: str = "model") -> ModelInfo:
    """Return a model's `ModelInfo`. Built-in and well-known models need no download, and others only their config."""
    if name == letters.NAME:
        return ModelInfo(AutoConfig.for_model("llama", **TINY, vocab_size=len(tiny_tokenizer())))
    if name.startswith(BUILTIN):
        raise InputError(f"{key} = {name!r}: the only built-in model is {letters.NAME}")
    for pattern, (kind, settings, positions) in _KNOWN_MODELS.items():
        if re.fullmatch(pattern, name):
            return ModelInfo(AutoConfig.for_model(kind, **settings, max_position_embeddings=positions))
    return ModelInfo(find_config(name, key))


def has_thinking_template(name: str) -> bool:
    """Return whether the model's chat template has thinking tags. No built-in or well-known model's template has."""
    files = ["chat_template.jinja", "tokenizer_config.json"]

    def has_tags(folder: Path, _: str) -> bool:
        jinja_file, config_file = (folder / file for file in files)
        template = jinja_file.read_bytes() if jinja_file.exists() else read_json(config_file).get("chat_template")
        return bool(re.search(r"think>|THINK\]", str(template)))

    known = name.startswith(BUILTIN) or any(re.fullmatch(pattern, name) for pattern in _KNOWN_MODELS)
    return not known and _read_model(name, "generator.model", ["config.json", ADAPTER_CONFIG, *files], has_tags)


def read_config(folder: Path, where: str) -> tuple[PreTrainedConfig, bool]:
    """Return the config of the folder's text model, and whether that model is inside a multimodal wrapper.

    A model that `Decoder` cannot build is refused here. One that is accepted must still pass checks/model.py.
    """
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    kind = settings.get("model_type")
    if kind not in CONFIG_MAPPING:
        raise InputError(
            f"{where} is a {kind!r} model, which transformers {transformers.__version__} does not know: upgrade it. "
            "A folder's own model code is never run"
        )
    if settings.get("quantization_config"):
        raise InputError(f"{where} is a {kind!r} model, and it is quantised: use its full-precision weights")
    outer = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if outer.is_encoder_decoder or type(outer) in MODEL_FOR_MASKED_LM_MAPPING:
        raise unsupported_error(where, kind, "encoders are not supported")
    config = outer.get_text_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported_error(where, kind, "transformers has no causal language model of that kind")
    wrapped = config is not outer
    config.tie_word_embeddings = getattr(outer, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    if wrapped:
        config.architectures = None
        config = as_classifier(config) if is_classifier(outer) else config
    try:
        Decoder(config, torch.float32)
    except Unsupported as cause:
        raise unsupported_error(where, kind, str(cause)) from None
    except KeyError as error:  # Its layers look up the attention implementation in a table of their own.
        raise unsupported_error(
            where, kind, f"it cannot be built with a custom attention function ({error!r})"
        ) from None
    return config, wrapped


def write_text_model_config(config: PreTrainedConfig) -> Path:
    """Return a cached folder that holds only this config, written as for a model with no multimodal wrapper.

    The path is the same on every call, so that vLLM's compile cache hits.
    """
    settings = json.loads(config.to_json_string(use_diff=False)) | {"architectures": [ModelInfo(config).architecture]}
    text = json.dumps(settings, indent=2)
    folder = cache_folder() / "text-models" / fingerprint(text)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic_folder(folder) as partial:
                (partial / "config.json").write_text(text)
    return folder


def with_turn_end(source: ModelSource, arguments: Mapping[str, object]) -> ModelSource:
    """Return the model with the token that ends a turn in its chat template added to its stop tokens.

    That token also becomes `end_id`, unless the template ends its last turn with a stop token. Where plain text or
    nothing follows a turn, the EOS ends it. `arguments` are passed to the template.
    """
    tokenizer = source.tokenizer()
    if not tokenizer.chat_template:
        return source
    exchange = [{"role": "user", "content": _USER_MARK}, {"role": "assistant", "content": _REPLY_MARK}]
    arguments = {**arguments, "tokenize": False, "add_generation_prompt": False}
    try:
        finished = tokenizer.apply_chat_template(exchange, **arguments)
        continued = tokenizer.apply_chat_template([*exchange, exchange[0]], **arguments)
    except (TemplateError, TypeError, ValueError) as error:
        warn("the chat template shows no end of turn (%s), so the EOS is used", first_line(error))
        return source

    added_tokens = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
    after_last_turn = _token_after_reply(finished, added_tokens)
    between_turns = _token_after_reply(continued, added_tokens)
    preamble = continued.partition(_USER_MARK)[0]
    opener = max((text for text in added_tokens if text in preamble), key=preamble.rfind, default="")
    if between_turns != after_last_turn and between_turns == added_tokens.get(opener):
        between_turns = None  # This token only opens the user's next turn.
    end_id = after_last_turn if after_last_turn in source.stop_ids else between_turns
    stop_ids = {*source.stop_ids, between_turns}
    return replace(
        source,
        stop_ids=tuple(sorted(token for token in stop_ids if token is not None)),
        end_id=source.end_id if end_id is None else end_id,
    )


def _token_after_reply(chat: str, added_tokens: Mapping[str, int]) -> int | None:
    """Return the id of the added token that follows the assistant's reply in a rendered chat, if one does."""
    rest = chat.partition(_REPLY_MARK)[2].lstrip()
    return added_tokens.get(max(filter(rest.startswith, added_tokens), key=len, default=""))
