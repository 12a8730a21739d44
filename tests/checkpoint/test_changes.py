"""A resume shows what has changed, refuses it until the user allows it, and then applies it correctly."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import distance, exits_with, prepared, read_jsonl

import tango_fast
from tango_fast import InputError, load_config
from tango_fast.algorithm.schedule import batch_rows, lr_at, plan_step, position_after, update_offset_of
from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.commands.startup.trained import config_for
from tango_fast.commands.train import prepare_training
from tango_fast.config.schema import Config
from tango_fast.records import START_POSITION

NEW = {"run.dir": "new", "run.steps": 4, "checkpoint.keep": 50, "log.samples": 9}
ALLOWED = {"run.allow_changes": True}
MIXED = NEW | {"data.train": ["a.jsonl", "b.jsonl"], "data.weights": [1, 2], "grading.reward": "own.py:score"}


def write_rows(name, numbers):
    Path(name).write_text("".join(f'{{"question": "What is {n}?", "answer": "{n}"}}\n' for n in numbers))


def train(settings):
    return tango_fast.train(load_config("config.toml", settings))


def changes(settings):
    return [change.text for change in prepare_training(load_config("config.toml", settings))[1].changes]


def recorded_changes():
    return [(row["after_step"], row["change"]) for row in json.loads(Path("new/run.json").read_text())["changes"]]


def checkpoint(step, role):
    return tensors.load_unsharded(CheckpointStore(Path("new")).path(step), [role], 0, 1)


@pytest.fixture(autouse=True)
def sources_and_reward(format_1):
    write_rows("a.jsonl", range(8))
    write_rows("b.jsonl", range(8, 24))
    Path("parity.py").write_text("def of(text):\n    return len(text) % 2\n")
    Path("own.py").write_text("import parity\ndef score(response, data_source):\n    return parity.of(response)\n")


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    return tmp_path_factory.mktemp("mixed") / "new"


@pytest.fixture
def stopped(mixed_run):
    """Put a 4-step run on two weighted sources in `new`, as if it had stopped after its checkpoint of step 2."""
    if not mixed_run.exists():
        shutil.copytree(train(MIXED), mixed_run, ignore=shutil.ignore_patterns("step-000004"))
        shutil.rmtree("new")
    shutil.copytree(mixed_run, "new")


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.usefixtures("stopped")
@pytest.mark.parametrize(
    ("change", "settings", "shown"),
    [
        (lambda: edit("parity.py", "return ", "return 1 - "), {}, "grading.reward has changed, in the module parity"),
        (lambda: (write_rows("a.jsonl", range(9)), write_rows("b.jsonl", range(9, 24))), {}, r"a \(8 .*a \(9 "),
        (lambda: edit("b.jsonl", "is 9", "is nine"), {}, "with other rows in b"),
        (lambda: Path("a.jsonl").rename("c.jsonl"), {"data.train": ["c.jsonl", "b.jsonl"]}, r"are now c \("),
        (None, {"run.steps": 3}, r"run\.steps was 4 and is now 3, which makes α"),
        (None, {"algorithm.alpha": 0.05}, r"algorithm\.alpha was"),
        (None, {"generator.max_response_tokens": 16}, "max_response_tokens was 12 and is now 16"),
        (None, {"algorithm.alpha": 0.05, "run.allow_lr_change": True}, r"algorithm\.alpha was"),
        (None, {"generator.lr": 1e-3}, "add --allow-lr-change"),
    ],
)
def test_a_difference_is_shown_and_refused_until_it_is_allowed(monkeypatch, change, settings, shown):
    assert changes(MIXED) == []
    if change:
        change()
    with pytest.raises(InputError, match=f"(?=.*--allow-changes).*{shown}"):
        changes(MIXED | settings)
    assert len(changes(MIXED | settings | ALLOWED)) == 1
    for variable in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"):
        with monkeypatch.context() as restarted, pytest.raises(InputError, match="automatic restart accepts no"):
            restarted.setenv(variable, "1")
            changes(MIXED | settings | ALLOWED)


@pytest.mark.slow
@pytest.mark.usefixtures("stopped")
def test_what_does_not_affect_training_is_no_difference():
    edit("parity.py", "    return", "    # by length\n\n    return")
    Path("moved").mkdir()
    moved = {"data.train": [shutil.move(name, "moved") for name in ("a.jsonl", "b.jsonl")]}
    harmless = {"run.steps": 9, "generator.micro_batch_tokens": 64, "schedule.mode": "overlap"}
    assert changes(MIXED | moved | harmless) == []


@pytest.mark.slow
@pytest.mark.usefixtures("stopped")
def test_what_cannot_work_is_always_refused(models):
    for settings in ({"generator.lora_rank": 4}, {"verifier.kind": "orm"}, {"verifier.model": str(models["qwen2"])}):
        with pytest.raises(InputError, match="cannot be resumed with such a change"):
            changes(MIXED | settings | ALLOWED)


@pytest.mark.slow
def test_a_released_run_is_refused_a_model_that_its_checkpoint_does_not_fit(models, capfd):
    before = Path("run/run.json").read_bytes()
    with exits_with(2):
        main(["train", "config.toml", f"generator.model={models['llama']}", "--allow-changes"])
    assert "has another architecture" in capfd.readouterr().err and Path("run/run.json").read_bytes() == before


@pytest.mark.slow
@pytest.mark.usefixtures("stopped")
def test_an_accepted_change_is_recorded_once_and_then_needs_no_flag(monkeypatch):
    settings = MIXED | {"algorithm.alpha": 0.05, "run.steps": 6}
    train(settings | ALLOWED)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    train(settings | ALLOWED)
    train(settings)
    ((step, text),) = recorded_changes()
    assert step == 2 and text.startswith("algorithm.alpha was") and text in Path("new/warnings.jsonl").read_text()
    assert 0 < max(row["alpha"] for row in read_jsonl("new/metrics.jsonl")[2:]) <= 0.05


@pytest.mark.parametrize("weights", [(), (1.0, 2.0), (0.3, 0.45, 0.25)])
def test_no_change_of_the_batch_size_or_the_weights_skips_or_repeats_a_row(weights):
    sizes = [40, 50, 30][: len(weights) or 1]
    position = START_POSITION
    drawn = []
    for step, batch in enumerate([3, 3, 7, 2, 2, 11, 5], 1):
        weights = weights[::-1] if step == 5 else weights
        drawn += batch_rows(0, step, batch, sum(sizes), list(zip(sizes, weights, strict=False)), position)
        position = position_after(Config().with_overrides({"data.weights": weights}), batch, step, position)
    assert len(set(drawn)) == len(drawn) == 33
    for source, size in enumerate(sizes):
        from_source = {row for row in drawn if 0 <= row - sum(sizes[:source]) < size}
        only = [(rows, float(n == source) or 1e-9) for n, rows in enumerate(sizes)] if weights else []
        assert from_source == set(batch_rows(0, 1, len(from_source), sum(sizes), only))


@pytest.mark.slow
def test_a_released_run_goes_on_through_its_data_with_a_new_batch_size():
    """The first resume ends before it saves, so the second must still know the size that the checkpoint had."""
    main(["train", "config.toml", "algorithm.problems=4", "run.steps=2", "--allow-changes"])
    main(["train", "config.toml", "algorithm.problems=4", "run.steps=4", "log.samples=4"])
    samples = [row for row in read_jsonl("run/samples.jsonl") if row["step"] > 2]
    asked = [question for _, _, question in dict.fromkeys((r["step"], r["group"], r["question"]) for r in samples)]
    assert asked == [f"What is {row} + 1?" for row in batch_rows(0, 1, 14, 7)[6:]]


def test_alpha_and_the_warm_up_begin_at_their_start_when_a_warmed_up_verifier_is_frozen():
    warming = Config().with_overrides({"generator.lr_warmup": 10})
    frozen = warming.with_overrides({"verifier.frozen": True})
    offset = update_offset_of(frozen, position_after(warming, 256, 40))
    assert plan_step(frozen, 41, update_offset=offset).alpha == frozen.algorithm.alpha
    assert lr_at(frozen, "generator", 41, offset) == frozen.generator.lr / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "change"),
    [
        ({}, {"verifier.frozen": True, "run.processes": 2}),
        ({"verifier.lora_rank": 4}, {"verifier.frozen": True}),
        ({"verifier.lora_rank": 4}, {"verifier.frozen": True, "verifier.lora_rank": 0, "run.processes": 2}),
        ({"verifier.kind": "orm"}, {"verifier.frozen": True}),
        ({}, {"verifier.enabled": False}),
    ],
    ids=str,
)
def test_a_trained_role_stays_in_the_checkpoints_when_it_no_longer_trains(start, change):
    settings = NEW | start | {"schedule.verifier_warmup": 2, "run.steps": 2, "checkpoint.keep": 1}
    train(settings)
    learned = checkpoint(2, "verifier")
    exported = load_file("new/verifier/model.safetensors")
    train(settings | change | ALLOWED | {"run.steps": 3})
    train(settings | change | {"run.steps": 4})
    assert CheckpointStore(Path("new")).steps() == [4] and distance(checkpoint(4, "verifier"), learned) == 0
    main(["export", "new", "--role", "verifier", "--out", "out"])
    for folder in ("out", "new/verifier"):  # The second is written from the weights that the run had loaded.
        assert distance(load_file(f"{folder}/model.safetensors"), exported) == 0
    if not start and "verifier.frozen" in change:
        assert read_jsonl("new/metrics.jsonl")[2]["alpha"] == load_config("config.toml").algorithm.alpha
    train(settings | ALLOWED | {"run.steps": 8})
    assert distance(checkpoint(8, "verifier"), learned) > 0


@pytest.mark.slow
def test_an_earlier_checkpoint_is_exported_and_evaluated_as_it_was_written():
    settings = NEW | {"generator.lora_rank": 4, "verifier.frozen": True, "run.steps": 2}
    train(settings)
    main(["export", "new", "--out", "before"])
    Path("other.txt").write_text("Solve: {problem}")
    other = shutil.copytree("model", "other")
    weights = load_file("other/model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, "other/model.safetensors", {"format": "pt"})
    change = {"generator.lora_alpha": 64.0, "generator.model": other, "generator.template": "other.txt"}
    settings |= change | ALLOWED | {"verifier.frozen": False}
    train(settings | {"run.steps": 6})
    assert Path(config_for("new/checkpoints/step-000002").verifier.model).samefile("model")
    train(settings | {"run.steps": 8, "verifier.enabled": False})
    main(["export", "new", "--step", "2", "--out", "after"])
    for name in ("model.safetensors", "prompt_template.txt"):
        assert Path("after", name).read_bytes() == Path("before", name).read_bytes()
    enabled = {"verifier.enabled": True}
    assert config_for("new/checkpoints/step-000008", enabled).verifier.model.endswith("/verifier")
    assert config_for("new", enabled).verifier.model == ""


@pytest.mark.slow
def test_a_fix_in_a_helper_is_allowed_for_every_function_that_imports_it():
    Path("own.py").write_text(Path("own.py").read_text() + "def cut(response):\n    return [response]\n")
    edit("parity.py", "    return", "    assert 'First' in text\n    return")
    settings = {"grading.reward": "own.py:score", "generator.step_style": "own.py:cut"}
    with pytest.raises(tango_fast.RunError, match="saved after step 2"):
        train(settings | ALLOWED)
    edit("parity.py", "'First' in text", "True")
    assert len(changes(settings)) == 2


def test_a_new_run_cannot_freeze_adapters():
    with pytest.raises(InputError, match=r"verifier\.lora_rank = 4 has no effect without verifier\.frozen=false"):
        prepared(load_config("config.toml", NEW | {"verifier.frozen": True, "verifier.lora_rank": 4}))


@pytest.mark.slow
def test_samples_made_ahead_are_dropped_only_when_the_sampling_changes():
    settings = NEW | {"schedule.steps_per_wake": 4, "verifier.enabled": False}
    train(settings)

    def resume_from_step_2(change):
        shutil.rmtree("new/checkpoints/step-000004")
        train(settings | change)
        return read_jsonl("new/metrics.jsonl")[2]

    kept = resume_from_step_2({"algorithm.clip": 0.1} | ALLOWED)
    assert (kept["staleness"], kept["generator_passes"]) == (2, 0)
    shorter = {"algorithm.clip": 0.1, "generator.max_response_tokens": 5}
    for flag in (ALLOWED, {}):  # The second resume finds no difference, but its checkpoint still has those samples.
        dropped = resume_from_step_2(shorter | flag)
        assert dropped["staleness"] == 0 and dropped["solution_tokens"] <= 5 < kept["solution_tokens"]


@pytest.mark.slow
def test_the_best_is_chosen_anew_under_another_reward():
    settings = NEW | {"verifier.enabled": False, "eval.benchmarks": "a.jsonl", "checkpoint.best": "a/pass@1"}
    Path("reward.py").write_text("def score(response):\n    return 1\n")
    train(settings | {"run.steps": 1})
    Path("reward.py").write_text("def score(response):\n    return 0\n")
    train(settings | ALLOWED | {"run.steps": 2})
    values = [json.loads(Path("new", name, "best.json").read_text())["value"] for name in ("best", "best-superseded")]
    assert values == [0, 1]


@pytest.mark.slow
def test_distill_keeps_each_answer_with_its_question_when_the_data_changes():
    command = ["distill", "config.toml", "run.dir=new", "data.train=a.jsonl"]
    main(command)
    before = {row["question"]: row["response"] for row in read_jsonl("new/answers.jsonl")}
    write_rows("a.jsonl", [99, *range(7, 0, -1)])
    with exits_with(2):
        main(command)
    main([*command, "--allow-changes"])
    after = read_jsonl("new/answers.jsonl")
    assert [row["answer"] for row in after] == ["99", *"7654321"]
    assert all(row["response"] == before[row["question"]] for row in after[1:])
    assert Counter(row["question"] for row in read_jsonl("new/answers.jsonl-superseded")) == Counter(list(before))
