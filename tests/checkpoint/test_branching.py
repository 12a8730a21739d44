"""A run that starts from another run's checkpoint."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from support import ROOT, exits_with, read_jsonl

import tango_fast
from tango_fast import InputError, RunError, load_config
from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.branch import refuse_other_parent
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.commands.experiment import builtin_arms
from tango_fast.commands.train import prepare_training
from tango_fast.config.schema import RunConfig

BRANCH = {"run.dir": "branch", "run.branch_from": "run/checkpoints/step-2"}

pytestmark = pytest.mark.usefixtures("format_1")


def train(settings):
    return tango_fast.train(load_config("config.toml", settings))


def prepare(settings):
    return prepare_training(load_config("config.toml", settings))


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


def assert_same_checkpoint(first, second, step):
    stores = [CheckpointStore(Path(folder)) for folder in (first, second)]
    ours, theirs = (tensors.load_unsharded(store.path(step), ["generator", "verifier"], 0, 1) for store in stores)
    assert ours.keys() == theirs.keys() and any("exp_avg" in name for name in ours)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    assert stores[0].state(step) == stores[1].state(step)


def recorded_changes(folder="branch"):
    return [(row["after_step"], row["key"]) for row in json.loads(Path(folder, "run.json").read_text())["changes"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{}, {"schedule.steps_per_wake": 3, "run.processes": 2}], ids=["one rank", "sampled ahead"]
)
def test_with_no_changes_it_equals_its_parent_and_outlives_it(more):
    train(more | {"run.dir": "parent"})
    before = files_of("parent")
    branch = more | BRANCH | {"run.branch_from": "parent/checkpoints/step-000002/"}

    def stop(row):
        assert CheckpointStore(Path("branch")).find_fault(2) is None  # It has saved before its first step has ended.
        raise KeyError

    with pytest.raises(KeyError):
        tango_fast.train(load_config("config.toml", branch), on_step=stop)
    assert files_of("parent") == before
    for step in CheckpointStore(Path("branch")).steps()[:-1]:  # As after a crash, only the first checkpoint is left.
        shutil.rmtree(CheckpointStore(Path("branch")).path(step))
    Path("parent").rename("moved")
    train(branch)
    assert_same_checkpoint("moved", "branch", 6)
    losses = [[(row["step"], row["loss"]) for row in read_jsonl(f"{run}/metrics.jsonl")] for run in ("moved", "branch")]
    assert losses[0] == losses[1] and not recorded_changes()


def test_a_branch_of_a_released_run_takes_changes_once_and_then_resumes_as_any_run():
    Path("other.txt").write_text("Other: {problem}")
    changed = {"run.steps": 3, "algorithm.alpha": 0.4, "algorithm.problems": 2, "generator.template": "other.txt"}
    train(BRANCH | changed | {"eval.benchmarks": "problems.jsonl", "eval.limit": 2})
    expected = ["version", "algorithm.problems", "algorithm.alpha", "run.steps", "generator.template"]
    assert recorded_changes() == [(2, key) for key in expected]
    assert CheckpointStore(Path("branch")).state(3).position.problems == 2 * 3 + 2
    assert sorted(path.name for path in Path("branch/eval").iterdir()) == ["step-000002", "step-000003"]
    tango_fast.export("branch", "first", step=2)  # This checkpoint was trained with the parent's template.
    assert Path("first/prompt_template.txt").read_text() == Path("run/generator-template.txt").read_text()

    assert not prepare(changed | {"run.dir": "branch"})[1].changes
    refuse_other_parent(RunConfig(branch_from="run/checkpoints/step-000002"), read_record(Path("branch")))
    with chdir("branch"):
        refuse_other_parent(RunConfig(branch_from="../run/checkpoints/step-2"), read_record(Path()))
    with pytest.raises(InputError, match=r"algorithm\.alpha was 0\.4.*--allow-changes"):
        prepare(BRANCH | changed | {"algorithm.alpha": 0.3})
    with pytest.raises(InputError, match="holds a branch of run/checkpoints/step-2, but"):
        prepare(BRANCH | changed | {"run.branch_from": "elsewhere/checkpoints/step-2"})


@pytest.mark.slow
def test_it_is_compared_with_the_settings_under_which_the_checkpoint_was_written():
    train({"run.steps": 4, "algorithm.alpha": 0.4, "run.allow_changes": True})
    for step, alpha in ((2, 0.1), (4, 0.4)):
        start = prepare(BRANCH | {"run.branch_from": f"run/checkpoints/step-{step}", "algorithm.alpha": alpha})[1]
        assert not start.changes
        assert ("algorithm.alpha" in [change.key for change in start.record.changes]) == (step == 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run.branch_from": "run"}, "give one checkpoint, as in RUN/checkpoints/step-40"),
        ({"run.branch_from": "run/checkpoints/step-2/generator"}, "give one checkpoint"),
        ({"run.branch_from": "run/checkpoints/step-4"}, r"has checkpoints of the steps \[2\]"),
        ({"run.branch_from": "absent/checkpoints/step-2"}, "has no run.json"),
        ({"run.steps": 1}, "also counts the 2 steps before run.branch_from"),
        ({"run.dir": "run"}, "holds a run that is no branch"),
        ({"run.dir": "run/branch"}, "is in the run that it branches from"),
        ({"verifier.kind": "orm"}, "verifier.kind was 'generative'.*a branch cannot make such a change"),
        ({"generator.lora_rank": 2}, "lora_rank was 0.*a branch cannot make such a change"),
        *(
            ({f"{role}.model": f"run/checkpoints/{name}"}, r"is a checkpoint.*run\.branch_from.*tango-fast export")
            for role, name in [("generator", "step-000002"), ("verifier", "step-2"), ("verifier", "step-2/verifier")]
        ),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(settings, message):
    before = files_of(".")
    with pytest.raises(InputError, match=message):
        train(BRANCH | settings)
    assert files_of(".") == before


@pytest.mark.parametrize("name", ["__0_0.distcp", "state.json"])
def test_a_damaged_checkpoint_is_refused(name):
    Path("run/checkpoints/step-000002", name).write_text("{")
    with pytest.raises(InputError, match=r"damaged|cannot be read"):
        train(BRANCH)
    assert not Path("branch/run.json").exists()


def test_a_copy_that_fails_is_made_again_and_never_taken_for_a_new_run(monkeypatch):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="was not copied into the branch"):
        patch.setattr(CheckpointStore, "commit", fail)
        train(BRANCH)
    train(BRANCH | {"run.steps": 3})
    assert {row["step"] for row in read_jsonl("branch/samples.jsonl")} == {3}


def test_an_automatic_restart_may_be_the_one_that_branches(monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(InputError, match="an automatic restart accepts no changes"):
        prepare({"algorithm.alpha": 0.4, "run.allow_changes": True})
    assert prepare(BRANCH | {"algorithm.alpha": 0.4})[1].is_new_branch


def test_each_built_in_arm_gets_the_updates_that_tango_has_after_the_branch():
    arms = builtin_arms(load_config("paper", {"run.branch_from": "warm/checkpoints/step-40"}))
    assert (arms["grpo"]["run.steps"], arms["frozen_generator"]["run.steps"]) == (40 + 300, 40 + 100)
    assert not {"orm", "prime"} & arms.keys()


@pytest.mark.slow
def test_an_experiment_branches_its_arms_from_one_checkpoint(capfd, caplog):
    tiny = [str(ROOT / "configs/tiny.toml"), "algorithm.problems=4", "schedule.verifier_warmup=2", "run.device=cpu"]
    main(["train", *tiny, "run.dir=warm", "run.steps=2"])
    command = ["experiment", *tiny, "run.steps=4", "run.branch_from=warm/checkpoints/step-2", "eval.limit=4"]
    arms = ["--seeds", "1", "--arms", "grpo", "--arm", "high", "algorithm.alpha=0.5"]
    with exits_with(2):
        main([*command, "run.dir=warm", *arms])
    assert "is in the run that it branches from" in capfd.readouterr().err
    main([*command, "run.dir=sweep", *arms])
    assert sorted(path.name for path in Path("sweep/seed-1").iterdir()) == ["grpo", "high"]  # There is no warm start.
    assert "the arm high differs from the run that it branches from: algorithm.alpha was 0.1" in caplog.text
    assert_same_checkpoint("warm", "sweep/seed-1/high", 2)
    tango_fast.export("sweep/seed-1/grpo", "idle", role="verifier")  # The arm has turned this role off.
    assert Path("idle/prompt_template.txt").read_text() == Path("warm/verifier-template.txt").read_text()
    assert read_jsonl("sweep/seed-1/high/metrics.jsonl")[2]["alpha"] == 0.5
    curves = json.loads(Path("sweep/results.json").read_text())["arms"]
    assert [[point[0] for point in arm["Generator accuracy"][0]] for arm in curves.values()] == [[0, 2], [0, 2]]
