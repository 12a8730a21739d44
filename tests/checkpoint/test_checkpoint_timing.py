"""Checkpoints never hold training up, and their writes may be slow but may not stall."""

import itertools
import os
import socket
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from support import distance, read_jsonl

import tango_fast
from tango_fast import InputError, RunError, load_config
from tango_fast.checkpoint import checkpointer, store
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.commands.startup.launch import open_run
from tango_fast.commands.train import prepare_training, take_rl_steps
from tango_fast.errors import TransientError
from tango_fast.model.find import find_model_info
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.runtime.distributed import launch

pytestmark = pytest.mark.usefixtures("format_1")

NEW = {"run.dir": "new", "run.steps": 12, "checkpoint.every": "auto", "checkpoint.keep": 99, "verifier.enabled": False}
STORE = CheckpointStore(Path("new"))


def train(settings, **more):
    return tango_fast.train(load_config("config.toml", NEW | settings), **more)


@pytest.fixture
def held_commit(monkeypatch):
    """Make a checkpoint due after every step, and hold every commit back until the returned event is set."""
    release = threading.Event()
    commit = CheckpointStore.commit

    def held(*arguments):
        assert release.wait(60), "a step has waited for the write"
        commit(*arguments)

    monkeypatch.setattr(checkpointer, "AUTO_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(CheckpointStore, "commit", held)
    return release


def test_the_default_saves_every_15_minutes(monkeypatch):
    assert load_config("paper").checkpoint.every == load_config("sft").checkpoint.every == "auto"
    minutes = [0]
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: 60 * minutes[0]))

    def four_minutes_pass(row):
        minutes[0] += 4
        while list(STORE.folder.glob("*.partial")) or "saver" in (thread.name for thread in threading.enumerate()):
            time.sleep(0.01)

    train({}, on_step=four_minutes_pass)
    assert STORE.steps() == [12, 9, 5]


def test_no_step_waits_for_the_previous_write(held_commit):
    train({}, on_step=lambda row: row["step"] == 8 and held_commit.set())
    assert [step for step in STORE.steps() if step <= 8] == [1] and STORE.steps()[0] == 12


def test_half_updated_weights_are_not_saved_when_a_loss_fails_during_a_write(held_commit):
    Path("own.py").write_text(
        "import os\n"
        "def loss(logprobs, advantages, old_logprobs):\n"
        "    assert not os.path.exists('fail') or (logprobs == old_logprobs).all()  # This fails in a second epoch.\n"
        "    return -advantages * logprobs\n"
    )
    settings = {"algorithm.loss": "own.py:loss", "algorithm.epochs": 2, "run.steps": 6}

    def fail_after_step_3(row):
        if row["step"] == 3:
            Path("fail").touch()
            held_commit.set()

    with pytest.raises(RunError, match="saved after step 1, and stopped: your loss failed"):
        train(settings, on_step=fail_after_step_3)
    Path("fail").unlink()
    runs = train(settings), train(settings | {"run.dir": "unbroken"})
    assert distance(*(load_file(run / "generator/model.safetensors") for run in runs)) == 0


def train_with_one_fast_clock(world, due_rank, job, start):
    """Train on a rank whose clock stands still, unless it is `due_rank`, whose clock jumps months at every reading."""
    clock = itertools.count(0, 10**7 if world.rank == due_rank else 0)
    checkpointer.time = SimpleNamespace(monotonic=lambda: next(clock))
    with open_run(world, job, start, paths="") as run:
        return take_rl_steps(world, job, run)


@pytest.mark.slow
@pytest.mark.parametrize("due_rank", [0, 1])
def test_only_the_first_ranks_clock_counts(due_rank):
    config = load_config("config.toml", NEW | {"run.processes": 2, "run.steps": 3})
    Path("new").mkdir()
    launch(config.run, train_with_one_fast_clock, due_rank, *prepare_training(config))
    assert (1 in STORE.steps()) == (due_rank == 0)


def test_a_slow_write_that_is_progressing_is_left_alone(monkeypatch):
    pauses = []
    monkeypatch.setattr(store, "_SYNC_BYTES", 2**11)
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: len(pauses) < 12 and pauses.append(time.sleep(0.5)))
    train({"run.steps": 1, "run.timeout": 3})
    assert len(pauses) == 12 and STORE.read_newest_intact().step == 1


@pytest.mark.parametrize("path", ["checkpoints/step-000002.partial/__0_0.distcp", "samples.jsonl"])
def test_a_stalled_write_ends_the_run_and_deletes_nothing(path):
    def stall(row):
        if row["step"] == 1:
            Path("new", path).parent.mkdir(parents=True, exist_ok=True)
            Path("new", path).unlink(missing_ok=True)
            os.mkfifo(Path("new", path))

    with pytest.raises(TransientError, match=f"the file system on {socket.gethostname()} made no progress for 3 s"):
        train({"checkpoint.every": 1, "run.timeout": 3, "log.samples": 1}, on_step=stall)
    assert 1 in STORE.steps() and "made no progress" in Path("new/last-fault.txt").read_text()
    assert read_jsonl("new/metrics.jsonl")[0]["step"] == 1


@pytest.mark.parametrize("value", ["-1", "often", "1.5"])
def test_another_value_is_refused_with_both_forms(value):
    with pytest.raises(InputError, match=r"checkpoint\.every = .*(integer|number).*'auto'"):
        load_config("tiny", [f"checkpoint.every={value}"])


def test_on_a_slow_disk_the_planner_charges_only_a_number_of_steps_for_waiting(monkeypatch):
    monkeypatch.setattr("tango_fast.planning.timing._DISK_BANDWIDTH", 0.5e9)
    config = load_config("paper_fast", ["generator.model=Qwen/Qwen2.5-Math-7B"])
    infos = {role: find_model_info(settings.model) for role, settings in config.roles.items()}
    hardware = Hardware(8, 8, 80 * GIB, 1024 * GIB)
    configs = (config.with_overrides({"checkpoint.every": every}) for every in ("auto", 10))
    auto, every_10 = (make_plan(variant, infos, hardware).checkpoint_seconds for variant in configs)
    assert auto < 600 and every_10 > 7200
