"""A slow step can be explained from its row of metrics and from a profile."""

import gzip
import json
import socket
import time
from pathlib import Path

import pytest
from support import read_jsonl

from tango_fast import InputError, load_config
from tango_fast.cli import main
from tango_fast.reporting.trackers import open_trackers

pytestmark = pytest.mark.usefixtures("format_1")

NEW = ["config.toml", "run.dir=new", "run.steps=3", "verifier.enabled=false"]
SLOW_LOSS = """
import time
from torch import distributed

def loss(logprobs, advantages):
    time.sleep(1 if distributed.is_initialized() and distributed.get_rank() == 1 else 0)
    return -advantages * logprobs
"""


@pytest.mark.slow
def test_the_rank_that_holds_the_update_up_is_named_and_each_rank_is_profiled():
    Path("own.py").write_text(SLOW_LOSS)
    main(["train", *NEW, "run.processes=2", "algorithm.loss=own.py:loss", "run.profile_step=3"])
    row = read_jsonl("new/metrics.jsonl")[1]
    assert (row["slowest_rank"], row["slowest_host"]) == (1, socket.gethostname())
    assert row["seconds_slowest_rank"] >= 1 and row["max_memory_reserved_gib"] is None
    profiles = sorted(Path("new/profile").rglob("*.gz"))
    assert profiles == [Path(f"new/profile/step-000003/rank-{rank}.json.gz") for rank in (0, 1)]
    for profile in profiles:
        names = {event.get("name") for event in json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]}
        assert {"aten::mm", "Optimizer.step#AdamW.step"} <= names


def test_sft_has_the_same_metrics_and_profile():
    Path("lessons.jsonl").write_text('{"question": "q", "response": "a"}\n')
    began = time.time()
    main(["sft", *NEW, "data.train=lessons.jsonl", "sft.batch=2", "run.profile_step=1"])
    rows = read_jsonl("new/metrics.jsonl")
    times = [began, *(row["timestamp"] for row in rows), time.time() + 0.001]
    assert times == sorted(times) and all(row["seconds_slowest_rank"] == row["seconds"] for row in rows)
    assert Path("new/profile/step-000001/rank-0.json.gz").exists()


def test_a_profile_of_a_step_that_never_comes_is_refused():
    with pytest.raises(InputError, match=r"run\.profile_step = 9 is after the last step, 8"):
        load_config("tiny", ["run.profile_step=9"])


@pytest.mark.slow
def test_wandb_is_given_a_limit_for_its_last_upload(monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with open_trackers(load_config("config.toml", ["log.wandb=test"]), 0, rank=0):
        assert wandb.run.settings.finish_timeout == 60
