"""No finished step is lost to an error in a user's function, and a resume leaves no stale results."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file
from support import distance, exits_with, prepared, read_jsonl

import tango_fast
from tango_fast import InputError, RunError, load_config
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.trainer.policy import Policy

pytestmark = pytest.mark.usefixtures("format_1")

NEW = {"run.dir": "new", "run.steps": 4, "checkpoint.every": 0, "verifier.enabled": False}
FAILING_FUNCTIONS = """
import os
from torch.distributed import get_rank
calls = 0

def fail():
    global calls
    calls += 1
    if calls > FAILS_AFTER and get_rank() == int(os.environ.get("RANK_THAT_FAILS", 0)):
        raise ValueError("boom")

def loss(logprobs, advantages):
    fail()
    return -advantages * logprobs

def advantage(rewards):
    fail()
    return [reward - sum(rewards) / len(rewards) for reward in rewards]
"""


def train(settings, **more):
    return tango_fast.train(load_config("config.toml", settings), **more)


def same_weights(*runs):
    return distance(*(load_file(Path(run, "generator/model.safetensors")) for run in runs)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_error_in_on_step_is_raised_after_the_steps_are_saved(ranks):
    def on_step(row):
        if row["step"] == 2:
            raise KeyError("boom")

    with pytest.raises(KeyError, match="boom"):
        train(NEW | {"run.steps": 400, "run.processes": ranks}, on_step=on_step)
    assert CheckpointStore(Path("new")).steps() == [len(read_jsonl("new/metrics.jsonl"))]
    assert 2 <= len(read_jsonl("new/metrics.jsonl")) < 400


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "calls", "more"),
    [
        ("advantage", 7, {}),  # It is called once for each of a step's 3 groups.
        ("loss", 2, {"run.processes": 2}),  # It fails on one rank only.
        ("loss", 5, {"algorithm.epochs": 2}),  # It fails after the step's first epoch has changed the weights.
    ],
    ids=str,
)
def test_an_error_in_a_users_function_keeps_the_finished_steps_and_it_may_be_fixed(monkeypatch, key, calls, more):
    settings = NEW | more | {f"algorithm.{key}": f"own.py:{key}"}
    if "run.processes" in more:
        monkeypatch.setenv("RANK_THAT_FAILS", "1")
    Path("own.py").write_text(FAILING_FUNCTIONS.replace("FAILS_AFTER", str(calls)))
    with pytest.raises(RunError, match=rf"saved after step 2, and stopped: your {key} failed \(ValueError: boom\)"):
        train(settings)
    Path("own.py").write_text(FAILING_FUNCTIONS.replace("    fail()\n", ""))
    train(settings)
    assert not Path("new/last-fault.txt").exists()
    assert same_weights("new", train(settings | {"run.dir": "unbroken"}))


@pytest.mark.slow
def test_a_comment_in_a_reward_is_free_and_a_constant_needs_the_flag():
    Path("reward.py").write_text("TOP = 2\n\ndef score(response):\n    return len(response) % TOP\n")
    train(NEW | {"run.steps": 1})
    Path("reward.py").write_text("TOP = 2\n\ndef score(response):\n    # by length\n    return len(response) % TOP\n")
    train(NEW | {"run.steps": 2})
    Path("reward.py").write_text(Path("reward.py").read_text().replace("2", "3"))
    shown = "the code of grading.reward has changed, in TOP"
    with pytest.raises(InputError, match=shown):
        train(NEW | {"run.steps": 3})
    train(NEW | {"run.steps": 3, "run.allow_changes": True})
    recorded = json.loads(Path("new/run.json").read_text())["changes"]
    assert recorded == [{"after_step": 2, "change": shown, "key": "grading.reward"}]


@pytest.mark.slow
def test_the_best_and_the_snapshots_follow_a_rewind_and_a_new_limit():
    def best(name="best"):
        return json.loads(Path("new", name, "best.json").read_text())

    settings = NEW | {"eval.benchmarks": "problems.jsonl", "eval.every": 1, "checkpoint.best": "problems/pass@1"}
    settings |= {"checkpoint.every": 2, "checkpoint.snapshots": 1}
    train(settings)
    # Pretend that the last step had the best score.
    Path("new/best/best.json").write_text(json.dumps(best() | {"step": 4, "value": 2.0}))
    shutil.rmtree("new/checkpoints/step-000004")
    train(settings | {"run.steps": 3})
    kept = [path.name.removeprefix("step-00000") for path in sorted(Path("new/snapshots").iterdir())]
    assert kept == ["1", "2", "3", "3-superseded", "4-superseded"]
    assert json.loads(Path("new/generator-superseded/tango_fast.json").read_text())["step"] == 4
    assert best()["step"] in (2, 3) and best("best-superseded")["step"] == 4

    Path("new/best/best.json").write_text(json.dumps(best() | {"value": 3.0}))
    train(settings | {"run.steps": 3, "eval.limit": 2})
    summary = json.loads(Path("new/eval/step-000003/summary.json").read_text())
    assert summary["settings"]["limit"] == 2
    assert (best()["step"], best()["value"]) == (3, summary["benchmarks"]["problems"]["figures"]["pass@1"][0])


def test_the_disk_must_hold_the_snapshots_too(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=2**20))
    prepared(load_config("config.toml", NEW | {"run.steps": 1000}))
    with pytest.raises(InputError, match="keep fewer snapshots"):
        prepared(load_config("config.toml", NEW | {"run.steps": 1000, "checkpoint.snapshots": 1}))


@pytest.mark.slow
def test_a_serial_run_that_keeps_by_accuracy_repeats_whatever_its_graders_take():
    slow = "import random, time\ndef score(response):\n    time.sleep(random.random() / 30)\n"
    Path("reward.py").write_text(slow + "    return len(response) % 2\n")
    settings = NEW | {"algorithm.keep_accuracy": [0.3, 0.4], "algorithm.max_batches": 50, "grading.workers": 2}
    settings |= {"schedule.steps_per_wake": 3, "run.steps": 6, "checkpoint.every": 2}
    train(settings)
    shutil.copytree("new", "resumed")
    for step in (4, 6):
        shutil.rmtree(f"resumed/checkpoints/step-00000{step}")
    train(settings | {"run.dir": "resumed"})
    first, second = (read_jsonl(Path(run, "metrics.jsonl")) for run in ("new", "resumed"))
    assert [row["generator_passes"] for row in first[3:]] == [row["generator_passes"] for row in second[3:]]
    assert same_weights("new", "resumed")


def test_sft_gives_up_its_step_when_it_is_told_to_stop(monkeypatch):
    backward = Policy.backward
    passes = []

    def signalled(policy, *arguments):
        passes.append(policy.steps)
        if policy.steps == 1:
            signal.raise_signal(signal.SIGTERM)
        return backward(policy, *arguments)

    monkeypatch.setattr(Policy, "backward", signalled)
    Path("lessons.jsonl").write_text("".join(f'{{"question": "q{n}", "response": "a{n}"}}\n' for n in range(4)))
    settings = "run.dir=new", "data.train=lessons.jsonl", "sft.batch=4", "generator.micro_batch_tokens=1"
    with exits_with(128 + signal.SIGTERM):
        main(["sft", "config.toml", *settings])
    assert passes == [0, 0, 0, 0, 1]
    assert CheckpointStore(Path("new")).steps() == [1]


def test_a_part_of_a_reward_that_is_nan_is_left_out(capfd):
    Path("reward.py").write_text("def score(response):\n    return {'score': 1, 'part': float(response)}\n")
    Path("rows.jsonl").write_text('{"answer": "1", "response": "0.5"}\n{"answer": "1", "response": "nan"}\n')
    main(["grade", "rows.jsonl", "grading.reward=reward.py:score"])
    assert [json.loads(line).get("parts") for line in capfd.readouterr().out.splitlines()] == [{"part": 0.5}, None]
