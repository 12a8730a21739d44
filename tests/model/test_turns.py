"""A chat template's end-of-turn token stops sampling, closes SFT responses, and is an EOS of the exported model."""

import json
from pathlib import Path

import pytest
import torch
from support import plain_model, read_jsonl, tiny_config, write_model

from tango_fast.cli import main
from tango_fast.commands.sft import encode_example, prepare_sft
from tango_fast.commands.startup.preflight import find_model_files
from tango_fast.model.synthetic import tiny_tokenizer

ASK = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CHAT = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<over>\n{% endfor %}" + ASK


def chat_model(folder, template=CHAT):
    """Write a model with this chat template, and return the ids of its <over> token and its EOS."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<turn>", "<over>"], special_tokens=True)
    tokenizer.chat_template = template
    write_model(folder, "qwen3", tokenizer)
    return tokenizer.convert_tokens_to_ids("<over>"), tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("template", "chat", "stops", "ends"),
    [
        (CHAT, True, True, True),
        (CHAT, False, False, False),
        (CHAT.replace("<over>", " <over>"), True, True, True),
        (CHAT.replace("<over>", "{% if not loop.last %}<over>{% endif %}"), True, True, True),
        (CHAT.replace("<over>", "{{ eos_token if loop.last else '<over>' }}"), True, True, False),
        (CHAT.replace("<turn>", ""), True, True, True),
        (CHAT.replace("<over>", ""), True, False, False),
        (CHAT.replace("<over>", "END"), True, False, False),
    ],
)
def test_which_token_ends_a_turn(tmp_path, template, chat, stops, ends):
    over, eos = chat_model(tmp_path, template)
    config = tiny_config(tmp_path / "run", f"generator.model={tmp_path}", f"generator.chat={str(chat).lower()}")
    source = find_model_files(config, ["generator"])[0]["generator"]
    assert set(source.stop_ids) == ({eos, over} if stops else {eos})
    assert source.end_id == (over if ends else eos)


def test_the_end_of_turn_token_ends_samples_is_taught_and_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    over, _ = chat_model(tmp_path / "model")
    model = plain_model("model")
    with torch.no_grad():  # This makes the model often sample <over>.
        model.model.embed_tokens.weight[:, 0] = 1000.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[over, 0] = 0.7
    model.save_pretrained("model")
    Path("rows.json").write_text(json.dumps([{"question": f"Q{n}", "answer": 1, "response": "So"} for n in range(4)]))
    settings = ["generator.model=model", "generator.chat=true", "data.train=rows.json", "engine.kind=torch"]
    settings += ["run.device=cpu", "run.steps=1", "sft.batch=2", "grading.workers=1", "generator.lora_rank=2"]

    main(["distill", "tiny", *settings, "run.dir=distill"])
    rows = read_jsonl("distill/answers.jsonl")
    assert [(row["truncated"], "<over>" in row["response"]) for row in rows] == [(False, False)] * 4

    job, _ = prepare_sft(tiny_config("sft", *settings))
    assert encode_example(job, job.problems[0]).responses[0].completion.tokens[-1] == over
    main(["sft", "tiny", *settings, "run.dir=sft"])
    main(["export", "sft", "--out", "merged"])
    main(["export", "sft", "--out", "adapter", "--no-merge"])
    for folder in ("sft/generator", "merged", "adapter"):
        assert over in json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]
