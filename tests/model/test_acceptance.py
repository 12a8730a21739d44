"""Models are accepted or refused by a check of a miniature, at their families' full default sizes."""

import json

import pytest
import torch
from families import LONGROPE, write_family
from support import notes_of, prepared, tiny_config
from transformers import AutoConfig

from tango_fast.checks import model as acceptance
from tango_fast.commands.startup.preflight import find_model_infos
from tango_fast.config.schema import Config
from tango_fast.errors import InputError
from tango_fast.model import decoder, recurrent
from tango_fast.model.info import ModelInfo


def check_family(folder, kind, **settings):
    """Save the default config of a model type, run the start-up checks on it, and return its `ModelInfo`."""
    AutoConfig.for_model(kind, **settings).save_pretrained(folder)
    return find_model_infos(Config(), {"generator": str(folder)})["generator"]


@pytest.mark.parametrize(
    "kind",
    [
        *("qwen3_5", "qwen3_5_moe", "qwen3_moe", "ministral3", "granite", "phi3", "gemma3"),
        # The source has no special case for these.
        *("cohere", "olmo2", "starcoder2", "stablelm", "glm4", "gpt_neox", "gpt2", "exaone4"),
    ],
)
@pytest.mark.slow
def test_a_full_size_config_is_accepted_without_touching_the_random_state(tmp_path, kind):
    before = torch.get_rng_state()
    assert check_family(tmp_path, kind).layer_weights > 5e7
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("gemma2", {}, "caps its attention scores"),
        ("gemma4_text", {}, "stores model.layers.0.layer_scalar"),
        ("gpt_oss", {}, "its attention has sinks"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("lfm2", {"full_attn_idxs": [1]}, "a convolution would run on"),
        ("mamba2", {}, "a recurrent state"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ("t5", {}, "encoders are not supported"),
        ("bert", {}, "encoders are not supported"),
        ("falcon", {}, "do not use a custom attention function"),
    ],
)
def test_what_cannot_be_packed_is_refused_with_the_cause(tmp_path, kind, settings, cause):
    with pytest.raises(InputError, match=f"^generator.model = .* is a '{kind}' model, .*{cause}"):
        check_family(tmp_path, kind, **settings)


def test_a_family_that_transformers_does_not_know_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "next_year"}))
    with pytest.raises(InputError, match="does not know: upgrade it"):
        find_model_infos(Config(), {"generator": str(tmp_path)})


def without_windows(monkeypatch, attention=decoder._attention):
    monkeypatch.setattr(
        decoder, "_attention", lambda *args, **kwargs: attention(*args, **kwargs | {"sliding_window": 0})
    )


def without_a_cap(monkeypatch):
    monkeypatch.setattr(ModelInfo, "logit_settings", {"logit_scale": 1, "softcap": None})


def with_the_state(change, rule=recurrent._delta_rule):
    """Return a planted bug that applies `change` to the recurrent state that a segment inherits."""

    def plant(monkeypatch):
        monkeypatch.setattr(
            recurrent, "_delta_rule", lambda x, state: rule(x, None if state is None else change(state))
        )

    return plant


def with_a_forgetful_sampler(monkeypatch):
    monkeypatch.setattr(
        recurrent.CachedRecurrence, "scan", lambda _, block, x: recurrent._delta_rule([y[None] for y in x], None)[0][0]
    )


@pytest.mark.parametrize(
    ("plant", "kind", "settings", "cause"),
    [
        (without_windows, "mistral", {"sliding_window": 4096}, "its log-probs"),
        (without_a_cap, "gemma3_text", {"final_logit_softcapping": 30.0}, "its log-probs"),
        (with_the_state(torch.zeros_like), "qwen3_5_text", {}, "its log-probs"),
        (with_the_state(torch.detach), "qwen3_5_text", {}, "the gradient of"),
        (with_a_forgetful_sampler, "qwen3_5_text", {}, "when it samples"),
    ],
)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, plant, kind, settings, cause):
    monkeypatch.setattr(acceptance, "_accepted_configs", set())
    plant(monkeypatch)
    with pytest.raises(InputError, match=cause):
        check_family(tmp_path, kind, **settings)


def test_longrope_is_kept_within_its_first_length(tmp_path):
    folder = write_family(tmp_path / "model", "phi3")
    assert json.loads((folder / "config.json").read_text())["rope_parameters"].items() >= LONGROPE.items()
    overrides = f"generator.model={folder}", "verifier.enabled=false", "generator.max_response_tokens=2048"
    with pytest.raises(InputError, match=r"2048 positions before generator\.model's longrope"):
        prepared(tiny_config(tmp_path / "run", *overrides))


def test_experts_turn_importance_weights_on_and_recurrent_layers_turn_speculation_off(tmp_path):
    models = [
        f"{role}.model={write_family(tmp_path / kind, kind)}"
        for role, kind in [("generator", "qwen3_moe"), ("verifier", "qwen3_5")]
    ]
    job = prepared(tiny_config(tmp_path / "run", *models))
    assert job.config.algorithm.importance_cap == 2 and job.config.engine.speculation is False
    notes = notes_of(tiny_config(tmp_path / "run", *models))
    assert sum("importance weights up to 2" in note or "recurrent layers run in" in note for note in notes) == 2
    config = tiny_config(tmp_path / "run", *models, "generator.top_p=0.9")
    assert not prepared(config).config.algorithm.importance_cap
    assert any(note.startswith("warning: the generator's sampler may route") for note in notes_of(config))
