"""A merged adapter gives the logits that peft gives before merging."""

import pytest
import torch
from families import write_family
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import VOCABULARY, plain_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tango_fast.errors import InputError
from tango_fast.model.decoder import as_classifier
from tango_fast.model.find import find_model

IDS = torch.arange(5, 45)[None]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def save_random_adapter(model, folder, task="CAUSAL_LM", save_embeddings="auto", **lora):
    """Add an adapter with random weights to the model, save it in `folder`, and return the peft model."""
    lora = {"target_modules": ["q_proj"]} | lora
    peft_model = get_peft_model(model, LoraConfig(r=4, task_type=task, **lora))
    with torch.no_grad():
        for weight in (weight for weight in peft_model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    peft_model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return peft_model.eval()


def assert_same_logits(source, peft_model, ids=IDS):
    torch.testing.assert_close(plain_model(source.folder)(ids).logits, peft_model(ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("lora", "tied"),
    [
        ({}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"trainable_token_indices": [6, 7]}, True),
    ],
)
def test_a_tied_base_stays_tied_only_if_the_adapter_changes_both_ends_alike(models, tmp_path, lora, tied):
    peft_model = save_random_adapter(plain_model(models["llama"]), tmp_path / "adapter", **lora)
    source = find_model(str(tmp_path / "adapter"))
    assert_same_logits(source, peft_model)
    assert source.config.tie_word_embeddings == tied


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("rows", [VOCABULARY + 64, VOCABULARY - 8])
def test_the_base_gets_the_rows_that_the_adapter_saved(models, tmp_path, kind, rows):
    model = plain_model(models[kind])
    model.resize_token_embeddings(rows, mean_resizing=False)
    peft_model = save_random_adapter(model, tmp_path / "adapter", save_embeddings=True)
    assert_same_logits(find_model(str(tmp_path / "adapter")), peft_model, torch.arange(rows - 20, rows)[None])


def test_added_tokens_without_saved_rows_warn_and_get_the_same_rows_everywhere(models, tmp_path, monkeypatch, caplog):
    save_random_adapter(plain_model(models["qwen3"]), tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(models["qwen3"])
    tokenizer.add_tokens([f"<new{n}>" for n in range(VOCABULARY)])
    tokenizer.save_pretrained(tmp_path / "adapter")
    head = find_model(str(tmp_path / "adapter")).read("lm_head.weight")
    assert len(head) == len(tokenizer) and "saved no embedding" in caplog.text
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    assert torch.equal(find_model(str(tmp_path / "adapter")).read("lm_head.weight"), head)
    (tmp_path / "adapter/chat_template.jinja").write_text("edited")
    assert find_model(str(tmp_path / "adapter")).tokenizer().chat_template == "edited"


def test_a_reward_models_adapter_keeps_its_head(models, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(models["qwen3"], num_labels=1)
    peft_model = save_random_adapter(model, tmp_path / "adapter", "SEQ_CLS")
    merged = AutoModelForSequenceClassification.from_pretrained(find_model(str(tmp_path / "adapter")).folder)
    torch.testing.assert_close(merged(IDS).logits, peft_model(IDS).logits, atol=1e-3, rtol=0)


def test_an_adapter_whose_weights_fit_nothing_is_refused(models, tmp_path):
    save_random_adapter(plain_model(models["qwen3"]), tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): weight for name, weight in load_file(path).items()}, path)
    with pytest.raises(InputError, match=r"missing adapter keys.*check that this is its base"):
        find_model(str(tmp_path / "adapter"))


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_CLS"])
def test_an_adapter_of_a_wrapped_models_text_part_loads(tmp_path, task):
    source = find_model(str(write_family(tmp_path / "base", "qwen3_5")))
    auto, config = (
        (AutoModelForCausalLM, source.config)
        if task == "CAUSAL_LM"
        else (AutoModelForSequenceClassification, as_classifier(source.config))
    )
    names = {r"^model\.language_model\.": "model."}
    peft_model = save_random_adapter(
        auto.from_pretrained(source.folder, config=config, key_mapping=names), tmp_path / "adapter", task
    )
    merged = auto.from_pretrained(find_model(str(tmp_path / "adapter")).folder)
    torch.testing.assert_close(
        merged(IDS, use_cache=False).logits, peft_model(IDS, use_cache=False).logits, atol=1e-3, rtol=0
    )
