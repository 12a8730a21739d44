"""Run folders that released versions wrote, entry from its config.toml, with the later checkpoints removed.

    format_1/             577b20b
    step_rewards_of_0_2/  a784854. Its steps are rewarded, and its checkpoint has class averages and samples made ahead
    misread_by_0_2/       a784854, which read choices numbered from 1 as if from 0: `train`, `sft` and `distill`
    adapter_of_0_2/       a784854, which merged an adapter into both ends of a tied model, and missed its end of turn
    lora_of_0_3/          3c8eef6, with adapters, a loss of its own and evaluations
    defaults_of_0_4/      3ca5f8f, with format 2 of run.json and a checkpoint every 10 steps

A run with no model, reward or problems of its own used those of format_1.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import plain_model, prepared, read_jsonl

from tango_fast.algorithm import advantages
from tango_fast.checkpoint.export import export
from tango_fast.cli import main
from tango_fast.commands.sft import prepare_sft
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import load_config
from tango_fast.errors import InputError

HERE = Path(__file__).parent
# These metrics say nothing of learning. The passes differ because version 0.2 sampled some verifications twice.
NOT_LEARNED = ("seconds", "tokens_per_second", "share_of_ceiling", "verifier_passes")


@pytest.fixture
def released(tmp_path, monkeypatch):
    def enter(name):
        monkeypatch.chdir(shutil.copytree(HERE / name, tmp_path / "copy"))
        if not Path("model").exists():
            shutil.copytree(HERE / "format_1/model", "model")
        for file in ("reward.py", "problems.jsonl"):
            if not Path(file).exists():
                shutil.copy(HERE / "format_1" / file, ".")

    return enter


def resumed_metrics(name):
    """Resume the run, and yield entry step's metrics together with those that the released version logged."""
    main(["train", "config.toml"])
    released_rows = read_jsonl(HERE / name / "run/metrics.jsonl")
    for row, before in zip(read_jsonl("run/metrics.jsonl"), released_rows, strict=True):
        keys = [key for key in before if isinstance(before[key], int | float) and not key.startswith(NOT_LEARNED)]
        yield {key: row[key] for key in keys}, {key: before[key] for key in keys}


def changes(folder="run"):
    return [entry["change"] for entry in json.loads(Path(folder, "run.json").read_text())["changes"]]


@pytest.mark.parametrize(
    ("name", "resumes"),
    [
        ("format_1", "2 of 6"),
        ("step_rewards_of_0_2", "4 of 7"),
        ("lora_of_0_3", "2 of 4"),
        ("defaults_of_0_4", "10 of 12"),
    ],
)
def test_a_released_run_opens_and_resumes_to_the_metrics_that_it_had(released, caplog, name, resumes):
    released(name)
    main(["report", "run"])
    main(["export", "run", "--out", "exported"])
    results = {path: path.read_bytes() for path in Path("run/eval").glob("step-00000[02]/*")}
    for now, before in resumed_metrics(name):
        assert now == pytest.approx(before, rel=1e-4, abs=1e-5)
    assert f"resuming after step {resumes}" in caplog.text and plain_model("exported").config.num_hidden_layers
    assert all(path.read_bytes() == content for path, content in results.items())
    (change,) = changes()
    assert "takes over from 0." in change
    assert not prepare_training(load_config("config.toml"))[1].changes  # The upgrade is reported only once.


@pytest.mark.slow
def test_losing_the_step_rewards_would_show(released, monkeypatch):
    released("step_rewards_of_0_2")
    step_rewards = advantages._step_rewards
    # NaN marks the step rewards of a verification as unusable.
    monkeypatch.setattr(advantages, "_step_rewards", lambda response: step_rewards(response) * np.nan)
    now, before = list(resumed_metrics("step_rewards_of_0_2"))[4]
    assert before["verification_usable"] > 0.5
    assert now["advantage_abs"] != pytest.approx(before["advantage_abs"], rel=0.01)


@pytest.mark.parametrize(("command", "folder"), [("train", "run"), ("sft", "sft")])
def test_a_run_whose_data_were_misread_goes_on_with_them_corrected_once_that_is_allowed(released, command, folder):
    released("misread_by_0_2")
    prepare = prepare_training if command == "train" else prepare_sft
    with pytest.raises(InputError, match=r"data\.train was '4 problems.*--allow-changes"):
        prepare(load_config("config.toml", {"run.dir": folder}))
    main([command, "config.toml", f"run.dir={folder}", "--allow-changes"])
    rows = read_jsonl(f"{folder}/metrics.jsonl")
    assert len(rows) == 4 and rows[:2] == read_jsonl(HERE / "misread_by_0_2" / folder / "metrics.jsonl")[:2]
    assert len(changes(folder)) == 2 and "data.train was" in changes(folder)[1]
    job, start = prepare(load_config("config.toml", {"run.dir": folder}))
    assert not start.changes
    assert job.problems[3].answer == ("C" if command == "train" else "3")  # This is the third choice, counting from 1.


def test_distilling_keeps_its_answers_and_those_that_an_endpoint_was_paid_for(released):
    released("misread_by_0_2")
    answers = read_jsonl("distill/answers.jsonl")
    Path("distill/answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in answers[:3]))
    paid = {"index": 3, "reply": {"text": "Paid for.", "truncated": False, "fault": "", "reasoning": ""}}
    Path("distill/arrived.jsonl").write_text(json.dumps(paid) + '\n{"index": 4, "fai')
    main(["distill", "config.toml", "run.dir=distill", "--allow-changes"])
    *kept, last = read_jsonl("distill/distilled.jsonl")
    assert [row["response"] for row in kept] == [row["response"] for row in answers[:3]]
    assert last["response"] == "Paid for."


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_checkpoint_of_a_tied_model_opens_where_its_adapter_now_unties_it(released, tmp_path, monkeypatch):
    released("adapter_of_0_2")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    main(["export", "run", "--out", "exported"])
    exported = plain_model("exported")
    assert torch.equal(exported.lm_head.weight, exported.model.embed_tokens.weight)
    main(["sft", "config.toml", "--allow-changes"])
    assert len(read_jsonl("run/metrics.jsonl")) == 2 and "generator.model was" in changes()[-1]
    moved = plain_model("run/generator").lm_head.weight - exported.lm_head.weight
    assert 0 < moved.abs().max() < 0.02  # It took one step from the checkpoint, at a rate of at most 0.01.


def test_a_run_of_0_4_on_a_merged_adapter_exports_although_the_merge_now_has_other_files(released):
    released("defaults_of_0_4")
    stored = json.loads(Path("run/run.json").read_text())
    stored["identity"]["contents"]["generator.model"]["as_read"] = "files with fingerprint 0123456789abcdef"
    Path("run/run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="is not the model that the generator started from"):
        export(Path("run"), "generator", Path("refused"))
    stored["models"]["generator"] = "cache/merged/0123-2-bf16"
    Path("run/run.json").write_text(json.dumps(stored))
    export(Path("run"), "generator", Path("exported"))
    assert Path("exported/model.safetensors").exists()


@pytest.mark.parametrize("name", ["format_1", "lora_of_0_3", "defaults_of_0_4"])
def test_other_data_or_another_model_is_refused_after_an_upgrade(released, name):
    released(name)
    Path("other.jsonl").write_text(Path("problems.jsonl").read_text() * 2)
    with pytest.raises(InputError, match=r"data\.train was '7 problems"):
        prepared(load_config("config.toml", ["data.train=other.jsonl"]))
    Path("model/config.json").write_text(Path("model/config.json").read_text() + "\n")
    with pytest.raises(InputError, match=r"generator\.model was 'files with"):
        prepared(load_config("config.toml"))


@pytest.mark.parametrize("name", ["format_1", "lora_of_0_3", "defaults_of_0_4"])
@pytest.mark.parametrize("source", ["problems.jsonl", "folder"])
def test_other_rows_are_not_blamed_on_the_new_reader(released, name, source):
    released(name)
    Path("folder").mkdir()
    shutil.copy("problems.jsonl", "folder")
    prepared(load_config("config.toml", {"data.train": source}))
    for path in (Path("problems.jsonl"), Path("folder/problems.jsonl")):
        path.write_text(path.read_text().replace("What", "How much"))
    with pytest.raises(InputError, match=r"data\.train was '7 problems"):
        prepared(load_config("config.toml", {"data.train": source}))


@pytest.mark.parametrize("name", ["lora_of_0_3", "defaults_of_0_4"])
def test_a_change_around_the_reward_is_refused_after_an_upgrade_and_a_comment_is_not(released, name):
    released(name)
    Path("reward.py").write_text("# By length.\n" + Path("reward.py").read_text())
    prepared(load_config("config.toml"))
    Path("reward.py").write_text("len = hash\n" + Path("reward.py").read_text())
    with pytest.raises(InputError, match=r"the code of grading\.reward has changed, in its file"):
        prepared(load_config("config.toml"))
