"""Writes tiny random models that are easy to misread. usage: make_models.py OUT_FOLDER"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM

TEXT = ["Add 3 and 4.\n\nThe sum of the two numbers is \\boxed{7}.", "Solve the problem step by step, then check it."]
SPECIAL = ["<s0>", "<e0>", "<usr>", "<bot>"]
CHAT = "{{ bos_token }}{% for m in messages %}<usr>{{ m.content }}{% endfor %}<bot>"


def write(folder, kind, label="PreTrainedTokenizerFast", chat=CHAT, seed=0, edit=None, extra=None, width=32):
    tok = Tokenizer(models.BPE())
    tok.pre_tokenizer, tok.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tok.train_from_iterator(
        TEXT,
        trainers.BpeTrainer(
            vocab_size=300,
            special_tokens=SPECIAL,
            show_progress=False,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        ),
    )
    tok.post_processor = processors.TemplateProcessing(single="<s0> $A", special_tokens=[("<s0>", 0)])
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            kind,
            vocab_size=320,
            hidden_size=width,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            max_position_embeddings=8192,
            initializer_range=0.3,
            tie_word_embeddings=False,
            bos_token_id=0,
            eos_token_id=1,
        )
    )
    model.save_pretrained(folder)
    tok.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": label,
                "bos_token": "<s0>",
                "eos_token": "<e0>",
                "pad_token": "<e0>",
                "chat_template": chat,
            }
            | (extra or {})
        )
    )
    if edit:
        config = json.loads((folder / "config.json").read_text()) | edit
        if "rope_scaling" in edit:
            config.pop("rope_parameters", None)
        (folder / "config.json").write_text(json.dumps(config))
    return model


def adapter(model, folder, base, rank, targets):
    wrapped = get_peft_model(
        model, LoraConfig(r=rank, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    )
    wrapped.peft_config["default"].base_model_name_or_path = str(base)
    wrapped.save_pretrained(folder)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    write(out / "plain", "qwen3")
    write(out / "bytelevel_llama", "llama", "LlamaTokenizerFast")
    write(out / "tied_flag_two_heads", "qwen2", edit={"tie_word_embeddings": True})
    write(
        out / "yarn",
        "qwen2",
        edit={
            "max_position_embeddings": 256,
            "rope_theta": 10000.0,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        },
    )
    write(out / "opens_think", "qwen2", chat=CHAT + "<think>\n")
    write(
        out / "dated",
        "llama",
        chat="{{ bos_token }}Day: {{ strftime_now('%d %b %Y') }}" + CHAT.removeprefix("{{ bos_token }}"),
    )
    write(out / "extra_specials", "qwen2", "Qwen2Tokenizer", extra={"additional_special_tokens": ["<usr>", "<bot>"]})
    adapter(write(out / "base", "qwen2"), out / "adapter_only", out / "base", 4, ["q_proj", "v_proj"])
    adapter(write(out / "base_with_adapter", "qwen2"), out / "base_with_adapter", out / "base", 4, ["q_proj", "v_proj"])
