"""Models with random weights: tiny ones for the demo, and miniatures of a user's own for the checks."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from tango_fast.data import letters
from tango_fast.model.decoder import Unsupported
from tango_fast.model.info import LENGTH_DEPENDENT_ROPE, ModelInfo

EOS = "<|end|>"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # vLLM takes no smaller head.
    "max_position_embeddings": 8192,
    "initializer_range": 0.06,
    "tie_word_embeddings": True,
    "bos_token_id": None,
}
# A miniature has this vocabulary size, and at least this many positions.
VOCABULARY = 320
POSITIONS = 512
THRESHOLD = 24  # A miniature's sliding windows, attention chunks and query scaling take effect at this many tokens.
_KNOWN_ROPE = (None, "default", "linear", "yarn", "llama3", "proportional", *LENGTH_DEPENDENT_ROPE)
_MAX_PARAMETERS = 2e8
_UPPER_BOUNDS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "final_logit_softcapping": 2.0,  # A miniature's small logits would never reach a larger cap.
}
_MLP_WIDTH_KEYS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "n_inner")


def tiny_tokenizer(pieces: Sequence[str] = letters.PIECES) -> PreTrainedTokenizerFast:
    """Return a byte-level tokenizer with some longer `pieces`, by default those of the last-letter task."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, pad_token=EOS)


def random_model(kind: str, seed: int, tokenizer: PreTrainedTokenizerFast, **overrides: object) -> PreTrainedModel:
    """Return a tiny transformers model of type `kind` with random weights. `overrides` replace config fields."""
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if kind not in ("llama", "qwen2", "qwen3"):  # Other families' default pad ids lie beyond so small a vocabulary.
        tokens["pad_token_id"] = tokenizer.eos_token_id
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | tokens | overrides))


def write_random_model(folder: Path, kind: str, seed: int, **overrides: object) -> Path:
    """Save a tiny random model and its tokenizer in `folder`, and return the folder."""
    tokenizer = tiny_tokenizer()
    disable_progress_bar()
    random_model(kind, seed, tokenizer, **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def truncate_layers(info: ModelInfo) -> PreTrainedConfig:
    """Return a copy of the config that keeps only as many leading layers as it takes to include every layer type.

    At least two layers are kept, if the model has two.
    """
    config = copy.deepcopy(info.config)
    by_layer = {
        key: value
        for key, value in vars(config).items()
        if "layer" in key and isinstance(value, list | tuple) and len(value) >= len(info.layers)
    }
    kinds = [(sizes, [values[index] for values in by_layer.values()]) for index, sizes in enumerate(info.layers)]
    count = max(min(2, len(kinds)), *(kinds.index(kind) + 1 for kind in kinds))
    config.num_hidden_layers = count
    for key, values in by_layer.items():
        setattr(config, key, values[:count])
    return config


def miniature_config(info: ModelInfo) -> PreTrainedConfig:
    """Return the config of a small model with the same architecture, for checks.

    The head size is kept, because RoPE's settings and the attention and recurrent kernels depend on it.
    """
    config = truncate_layers(info)
    config.architectures = None
    heads = min(4, config.num_attention_heads)
    original_hidden_size = config.hidden_size
    if getattr(config, "num_key_value_heads", None):
        grouped = info.kv_heads < config.num_attention_heads
        config.num_key_value_heads = max(1, min(heads // 2, info.kv_heads)) if grouped else heads
    config.num_attention_heads = heads
    config.hidden_size = heads * info.head_dim
    config.vocab_size = VOCABULARY
    for key, value in dict(vars(config)).items():
        if key.endswith("_token_id"):
            setattr(config, key, None)
        elif type(value) in (int, float) and value > 0:
            setattr(config, key, min(value, _upper_bound(key)))
    if getattr(config, "word_embed_proj_dim", None) == original_hidden_size:
        config.word_embed_proj_dim = config.hidden_size
    _shrink_positions(config)
    if sum(map(math.prod, ModelInfo(config).parameters.values())) > _MAX_PARAMETERS:
        raise Unsupported("its config has unfamiliar sizes that cannot be reduced for a check")
    return config


def _upper_bound(key: str) -> float:
    """Return the largest value that a miniature may have for this config key."""
    if key.endswith(_MLP_WIDTH_KEYS):
        return 64
    if ("window" in key or "attention_chunk" in key) and not key.endswith(("layers", "pattern")):
        return THRESHOLD
    return _UPPER_BOUNDS.get(key, math.inf)


def _shrink_positions(config: PreTrainedConfig) -> None:
    """Move RoPE's length thresholds, in place, so that a check's short sequences cross them.

    A threshold at which RoPE changes for the whole call stays beyond the check's reach, because no run may pass it
    either.
    """
    config.max_position_embeddings = max(POSITIONS, config.max_position_embeddings)
    for rope in ModelInfo(config).ropes:
        kind = rope.get("rope_type")
        if kind not in _KNOWN_ROPE:
            raise Unsupported(f"its RoPE is of the kind {kind!r}, which may change at a length that no check reaches")
        if "original_max_position_embeddings" in rope:
            rope["original_max_position_embeddings"] = POSITIONS if kind in LENGTH_DEPENDENT_ROPE else THRESHOLD
        # transformers would copy this value back into the RoPE settings.
        if hasattr(config, "original_max_position_embeddings"):
            config.original_max_position_embeddings = rope.get("original_max_position_embeddings", POSITIONS)


def stock_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Return a plain transformers model with eager attention, fp32 and seeded random weights, as a reference.

    The default initialisation would hide bugs, because its norm weights are all 1 and its recurrent state forgets
    quickly.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
        )
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-5, -2)
            elif parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
            else:
                parameter.normal_(std=0.5 * parameter.shape[-1] ** -0.5)
    return model.eval()
