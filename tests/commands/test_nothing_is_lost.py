"""A full disk, a failed write or a failing reward never loses a result, and never leaves a false one."""

import errno
import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch.distributed.checkpoint as dcp
from support import exits_with, prepared, read_jsonl

from tango_fast.checkpoint.folder import append_rows
from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.resume import rewind
from tango_fast.checkpoint.store import CheckpointStore, RunState, checksum
from tango_fast.cli import main
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import load_config
from tango_fast.errors import InputError
from tango_fast.reporting import run_log
from tango_fast.reporting.trackers import open_trackers
from tango_fast.runtime import signals
from tango_fast.runtime.trace import append_events

pytestmark = pytest.mark.usefixtures("format_1")

TRAIN = ["train", "config.toml"]


def last_line(capfd, status, *words):
    """Run a command that must exit with `status` and no traceback, and return its last line of stderr."""
    capfd.readouterr()
    with exits_with(status):
        main(list(words))
    stderr = capfd.readouterr().err
    assert "Traceback" not in stderr
    return stderr.splitlines()[-1]


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(capfd):
    shutil.rmtree("run/checkpoints")
    before = contents()
    assert "reached step 6, but its checkpoints are gone" in last_line(capfd, 2, *TRAIN) and contents() == before


def test_a_checkpoint_must_fit_on_the_disk(capfd, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=40_000))
    assert "free some space" in last_line(capfd, 2, *TRAIN, "run.dir=new") and not Path("new").exists()


@pytest.mark.slow
def test_a_reward_counts_by_its_code_and_may_move(capfd, monkeypatch):
    monkeypatch.delattr(os, "memfd_create")  # conda-forge's Python lacks this function.
    main(TRAIN)
    assert json.loads(Path("run/run.json").read_text())["version"] > "0.1"
    Path("reward.py").rename("moved.py")
    prepared(load_config("config.toml", ["grading.reward=moved.py:score"]))
    Path("moved.py").write_text(Path("moved.py").read_text().replace("% 2", "% 2 / 2"))
    assert "the code of grading.reward has changed" in last_line(capfd, 2, *TRAIN, "grading.reward=moved.py:score")
    shutil.rmtree("run/checkpoints")
    assert "checkpoints are gone" in last_line(capfd, 2, *TRAIN)


@pytest.mark.slow
def test_a_reward_that_keeps_failing_stops_the_run(capfd):
    Path("reward.py").write_text("def score(question, answer, response):\n    return 1 / ('<think>' in response)\n")
    message = last_line(capfd, 1, *TRAIN)
    assert "saved after step 2" in message
    assert "'reward.py:score' failed or timed out on 9 of its 9 calls in step 3" in message
    Path("reward.py").write_text("def score(question, answer, response):\n    return 1\n")
    (change,) = prepare_training(load_config("config.toml"))[1].changes
    assert change.key == "grading.reward"
    with pytest.raises(InputError, match=r"algorithm\.clip was"):  # The fault allows that one fix, and nothing else.
        prepared(load_config("config.toml", ["algorithm.clip=0.1"]))


@pytest.mark.slow
@pytest.mark.parametrize(("number", "times"), [(errno.ENOSPC, 1), (errno.ENOSPC, 9), (errno.EIO, 9)])
def test_an_error_in_writing_a_log_costs_no_step_checkpoint_or_row(capfd, monkeypatch, number, times):
    faults = [OSError(number, os.strerror(number))] * times

    def failing(path, rows):
        if rows[0]["step"] == 5 and faults:
            raise faults.pop()
        append_rows(path, rows)

    command = [*TRAIN, "checkpoint.keep=50", "checkpoint.every=1"]
    with monkeypatch.context() as broken:
        broken.setattr(run_log, "append_rows", failing)
        assert f"saved after step 5, and stopped: [Errno {number}]" in last_line(capfd, 1, *command)
    assert CheckpointStore(Path("run")).steps() == [5, 4, 3, 2] and not list(Path("run").rglob("*.partial"))
    assert len(read_jsonl("run/metrics.jsonl")) == (5 if times == 1 else 4)
    main(command)
    assert [row["step"] for row in read_jsonl("run/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]
    assert {row["step"] for row in read_jsonl("run/samples.jsonl")} == {1, 2, 3, 4, 5, 6}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_snapshot_that_cannot_be_written_costs_no_step(capfd, ranks):
    Path("run/snapshots").touch()  # This file is in the way of the folder.
    settings = "checkpoint.every=auto", "checkpoint.snapshots=4", f"run.processes={ranks}"
    assert "saved after step 4, and stopped" in last_line(capfd, 1, *TRAIN, *settings)
    assert CheckpointStore(Path("run")).steps() == [4, 2]


@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize("append", [append_rows, append_events])
def test_a_write_that_runs_out_of_room_leaves_a_log_as_it_was(append, earlier):
    path = Path("log")
    path.touch()
    for step in range(earlier):
        append(path, [{"step": step}])
    before = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append(path, [{"step": step} for step in range(100)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_timeline_that_a_kill_cut_short_is_repaired_on_resuming():
    path = Path("run/trace.json")
    append_events(path, [{"ts": 1}, {"ts": 2}, {"ts": 3}])
    path.write_bytes(path.read_bytes()[:-6])
    rewind(read_record(Path("run")), RunState(2))
    append_events(path, [{"ts": 4}])
    assert json.loads(path.read_text()) == [{"ts": 1}, {"ts": 2}, {"ts": 4}]


@pytest.mark.parametrize(
    ("keep", "lacking", "left"),
    [
        (3, 0, [6, 4, 2]),
        (3, 0.5, [6, 4]),
        (3, 1.5, [6, 4, 2]),  # The save would not fit even so.
        (4, 0.5, [6, 4, 2]),
        (50, 0.5, [6, 4, 2]),
        (1, 0.5, [6, 4]),
        (1, 1.5, [6]),
        (1, 2.5, [6, 4, 2]),  # The newest never goes early.
    ],
)
def test_only_a_checkpoint_that_the_save_would_delete_makes_room_for_it(monkeypatch, keep, lacking, left):
    store = CheckpointStore(Path("run"))
    for step in (4, 6):
        shutil.copytree(store.path(2), store.path(step))
    size = sum(file.stat().st_size for file in store.path(2).iterdir())
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=0))
    store.make_room(lacking * size, keep)
    assert store.steps() == left


def test_a_run_is_refused_if_the_checkpoints_that_it_is_to_keep_do_not_fit(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=2**21))
    prepared(load_config("config.toml", ["run.steps=1000"]))
    with pytest.raises(InputError, match="keep fewer snapshots or checkpoints"):
        prepared(load_config("config.toml", ["run.steps=1000", "checkpoint.keep=500"]))


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-000002/state.json"])
def test_a_newer_format_is_refused_and_left_alone(capfd, name):
    path = Path("run", name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    manifest = Path("run/checkpoints/step-000002/manifest.json")
    state = {"state.json": checksum(manifest.with_name("state.json"))}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | state))
    before = contents()
    assert "format 99, newer than" in last_line(capfd, 2, "export", "run", "--out", "out")
    assert contents() == before


@pytest.mark.parametrize(
    ("words", "message"),
    [("--step 5", "checkpoints of steps [2]"), ("--no-merge", "no LoRA adapters"), ("--model OTHER", "started from")],
)
def test_export_refuses_what_the_run_does_not_hold(capfd, models, words, message):
    words = words.replace("OTHER", str(models["llama"])).split()
    assert message in last_line(capfd, 2, "export", "run", "--out", "out", *words)
    assert not Path("out").exists()


def test_a_tracker_that_fails_does_not_end_the_run(caplog):
    Path("run/tensorboard").touch()  # This file is in the way of the folder.
    with open_trackers(load_config("config.toml", ["log.tensorboard=true"]), 0, rank=0) as track:
        track(1, {"loss": 0.5})
    assert "tensorboard failed" in caplog.text


@pytest.mark.slow
def test_another_models_first_evaluation_does_not_stay(capfd, monkeypatch, models):
    def stopped(*_):
        raise signals.Interrupted

    monkeypatch.setattr("tango_fast.rollout.step.Trainer.step", stopped)
    settings = "run.dir=new", "verifier.enabled=false", "eval.benchmarks=problems.jsonl"
    texts = []
    for model in ("model", models["llama"]):
        last_line(capfd, 143, *TRAIN, *settings, f"generator.model={model}")
        texts.append(Path("new/eval/step-000000/problems.jsonl").read_text())
    assert texts[0] != texts[1]


def test_a_lack_of_memory_is_not_blamed_on_the_checkpoint(capfd, monkeypatch):
    def starved(*_, **__):
        raise MemoryError

    monkeypatch.setattr(dcp, "load", starved)
    message = last_line(capfd, 1, "export", "run", "--out", "out")
    assert "(MemoryError)" in message and "keep it" in message and "remove" not in message


@pytest.mark.slow
def test_eval_grades_a_named_source_by_the_users_reward(capfd):
    Path("reward.py").write_text("def score(question, answer, response):\n    return 1\n")
    main(["eval", "config.toml", "gsm8k:problems.jsonl", "--json"])
    assert json.loads(capfd.readouterr().out)["benchmarks"]["gsm8k"]["figures"]["pass@1"][0] == 1


def test_a_rank_that_dies_at_launch_is_an_error(capfd, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    Path("many.jsonl").write_text(Path("problems.jsonl").read_text() * 5000)  # This overflows a socket's buffer.
    message = last_line(capfd, 1, *TRAIN, "run.dir=new", "run.processes=2", "data.train=many.jsonl", "grading.reward=")
    assert "exited with status 1" in message
