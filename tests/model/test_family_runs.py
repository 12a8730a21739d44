"""Recent model families run through complete commands, in either role, on one and two ranks.

The runs cover LoRA, SFT, resuming and exporting.
"""

import json

import numpy as np
import pytest
import torch
from families import NEW, stock, write_family
from peft import PeftModel
from safetensors.torch import load_file
from support import plain_logprobs, read_jsonl, tiny_config
from transformers import AutoModelForSequenceClassification

import tango_fast
from tango_fast.commands.sft import sft
from tango_fast.model.find import find_model

pytestmark = pytest.mark.slow
# CI runs a hybrid in a multimodal wrapper, and a mixture of experts. test_families.py checks every family's gradients.
KINDS = [pytest.param(kind, marks=[] if kind in ("qwen3_5", "qwen3_moe") else [pytest.mark.long]) for kind in NEW]
SMALL = ["algorithm.problems=2", "algorithm.group_size=2", "engine.kind=torch", "grading.workers=1"]
SMALL += ["schedule.mode=serial", "schedule.verifier_warmup=1", "schedule.generator_steps=1", "run.threads=1"]
SMALL += [f"{role}.{value}" for role in ("generator", "verifier") for value in ("max_response_tokens=8", "lr=1e-2")]


def logprobs(model):
    return plain_logprobs(model, np.arange(30), np.arange(40, 60))[0].detach()


def assert_trained_from(folder, start):
    """Assert that the model has the class and tensor names of `start`, loads cleanly, and gives other log-probs."""
    model, loading = stock(folder, output_loading_info=True)
    assert not any(loading.values())
    assert model.config.architectures == stock(start).config.architectures == [type(model).__name__]
    assert load_file(folder / "model.safetensors").keys() == load_file(start / "model.safetensors").keys()
    assert (logprobs(model) - logprobs(stock(start))).abs().max() > 1e-3


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_begun_on_one_rank_ends_on_two(tmp_path, kind):
    """The generator trains all its weights, and the verifier only its adapters."""
    start = write_family(tmp_path / "start", kind)
    settings = [*SMALL, f"generator.model={start}", f"verifier.model={start}", "verifier.lora_rank=2"]
    run = tango_fast.train(tiny_config(tmp_path / "run", *settings, "run.steps=2", "run.processes=1"))
    tango_fast.train(tiny_config(run, *settings, "run.steps=4", "run.processes=2"))
    rows = read_jsonl(run / "metrics.jsonl")
    assert [row["role"] for row in rows] == ["verifier", "generator"] * 2
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows)
    for role in ("generator", "verifier"):
        assert_trained_from(run / role, start)
        exported = tango_fast.export(run, tmp_path / role, role=role)
        torch.testing.assert_close(logprobs(stock(exported)), logprobs(stock(run / role)))
    adapter = tango_fast.export(run, tmp_path / "adapter", role="verifier", merge=False)
    for model in (PeftModel.from_pretrained(stock(start), adapter), stock(find_model(str(adapter)).folder)):
        torch.testing.assert_close(logprobs(model), logprobs(stock(run / "verifier")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_sft_lowers_the_loss_and_saves_a_loadable_model(tmp_path, kind):
    start = write_family(tmp_path / "start", kind)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "1 + 1?", "solution": "It is \\boxed{2}."}) + "\n")
    settings = [f"generator.model={start}", f"data.train={tmp_path / 'rows.jsonl'}", "generator.step_style=paragraphs"]
    sft(tiny_config(tmp_path / "run", *settings, "sft.batch=1", "run.steps=3", "generator.lr=1e-2", "run.processes=1"))
    losses = [row["loss"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert losses[-1] < losses[0]
    assert_trained_from(tmp_path / "run/generator", start)


def test_a_wrapped_model_as_an_outcome_reward_model_is_exported_as_a_text_classifier(tmp_path):
    start = write_family(tmp_path / "start", "qwen3_5")
    settings = [*SMALL, f"generator.model={start}", f"verifier.model={start}", "verifier.kind=orm", "run.processes=1"]
    run = tango_fast.train(tiny_config(tmp_path / "run", *settings, "run.steps=1"))
    model, loading = AutoModelForSequenceClassification.from_pretrained(run / "verifier", output_loading_info=True)
    assert not any(loading.values()) and model.score.weight.count_nonzero()
    (review,) = tango_fast.verify(run, [("frog fish", "gh")])
    assert 0 < review.score < 1
