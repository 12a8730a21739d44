"""Models with random weights, for the demo, the self-checks and the benchmarks. They need no download."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from tango_fast.data import letters

EOS = "<|end|>"
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # the smallest that vLLM takes
    "max_position_embeddings": 8192,
    "initializer_range": 0.06,
    "tie_word_embeddings": True,
    "bos_token_id": None,
}


def tiny_tokenizer(pieces: Sequence[str] = letters.PIECES) -> PreTrainedTokenizerFast:
    """Bytes, and some longer pieces: by default the last-letter task's."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, pad_token=EOS)


def random_model(kind: str, seed: int, tokenizer: Any, **shape: Any) -> Any:
    """A tiny transformers model; `shape` overrides any field of its config."""
    fitted = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    if kind not in ("llama", "qwen2", "qwen3"):  # their default pad ids lie beyond so small a vocabulary
        fitted["pad_token_id"] = tokenizer.eos_token_id
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | fitted | shape))


def write_random_model(folder: Path, kind: str, seed: int, **shape: Any) -> Path:
    tokenizer = tiny_tokenizer()
    disable_progress_bar()
    random_model(kind, seed, tokenizer, **shape).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
