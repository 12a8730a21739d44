"""When `engine.speculation = "auto"` turns drafts on. vLLM's CPU runner has none, so there it really fails."""

import math
from dataclasses import replace

import pytest
import torch
from support import CPU, read_jsonl, tiny_config

import tango_fast
from tango_fast.checks import speculation
from tango_fast.checks.numerics import Check
from tango_fast.commands.startup import build as training
from tango_fast.config.schema import Config
from tango_fast.records import EngineWork
from tango_fast.rollout.manager import RolloutManager
from tango_fast.runtime.devices import choose_compute

GPU = replace(choose_compute(CPU), device=torch.device("cuda", 0))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "cache_folder", lambda: tmp_path / "cache")


def test_the_check_runs_once_for_each_card_and_its_versions(monkeypatch, caplog):
    machine = {"gpu": "H100", "cpu": "one", "vllm": "0.35.0"}
    faults = ["", "drafts are biased", ""]
    monkeypatch.setattr(speculation, "describe_machine", lambda device: machine)
    monkeypatch.setattr(speculation, "_check_in_subprocess", lambda *_: faults.pop(0))
    found = []
    for change in ({}, {"cpu": "another"}, {"vllm": "0.35.1"}, {}, {"gpu": "H200"}):
        machine |= change
        found.append(speculation.should_try_speculation(Config(), GPU, "vllm"))
    assert found == [True, True, False, False, True]
    faults.append("drafts differ between workers")
    assert not speculation.should_try_speculation(Config(), GPU, "vllm", devices=2)
    assert caplog.text.count("speculative decoding, which is slower: drafts are biased. To check again, remove") == 2


def test_a_check_that_crashes_is_not_remembered(monkeypatch, caplog):
    crashed = Check("speculation", "vllm", math.nan, 0, "leave it off", crash="the engine was killed by signal 9")
    results = [[crashed], []]
    monkeypatch.setattr(speculation, "describe_machine", lambda device: {"gpu": "H100", "cpu": "one"})
    monkeypatch.setattr(speculation, "speculation_checks", lambda *_: results.pop(0))
    monkeypatch.setattr(speculation, "call_in_subprocesses", lambda calls: [call.function() for call in calls])
    assert [speculation.should_try_speculation(Config(run=CPU), GPU, "vllm") for _ in range(3)] == [False, True, True]
    assert "killed by signal 9" in caplog.text and "repeated at the next start" in caplog.text


@pytest.mark.parametrize(
    ("setting", "compute", "engine"),
    [(True, GPU, "vllm"), (False, GPU, "vllm"), ("auto", GPU, "torch"), ("auto", choose_compute(CPU), "vllm")],
)
def test_only_auto_with_vllm_on_a_gpu_is_checked(tmp_path, setting, compute, engine):
    assert not speculation.should_try_speculation(
        Config().with_overrides({"engine.speculation": setting}), compute, engine
    )
    assert not (tmp_path / "cache").exists()


@pytest.mark.vllm
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_real_check_fails_where_vllm_has_no_drafts(tmp_path, devices):
    config = Config(run=replace(CPU, dir=str(tmp_path / "run")))
    assert "suffix drafts) failed its check" in speculation.cached_check_failure(config, choose_compute(CPU), devices)
    assert not (tmp_path / "run").exists()


@pytest.mark.vllm
def test_an_engine_that_cannot_start_with_drafts_starts_without_and_warns(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "should_try_speculation", lambda *_: True)
    settings = ["engine.kind=vllm", "verifier.enabled=false", "run.steps=1", "algorithm.problems=2"]
    run = tango_fast.train(tiny_config(tmp_path / "run", *settings))
    assert read_jsonl(run / "metrics.jsonl")[0]["logprob_gap"] < 1e-4
    assert "starting again without speculative decoding" in (run / "warnings.jsonl").read_text()


def test_a_run_logs_how_many_drafts_are_accepted_and_warns_where_they_do_not_pay(tmp_path, monkeypatch):
    """Only a GPU drafts, so the engines' counts are set here. test_gpu_runner.py checks that vLLM's arrive."""
    accepted = iter([60, 0])
    monkeypatch.setattr(
        RolloutManager, "collect_engine_work", lambda _: {"generator": EngineWork(9, 100, next(accepted))}
    )
    run = tango_fast.train(tiny_config(tmp_path, "verifier.enabled=false", "run.steps=2", "algorithm.problems=2"))
    assert [row["draft_acceptance"] for row in read_jsonl(run / "metrics.jsonl")] == [0.6, 0]
    assert [row["step"] for row in read_jsonl(run / "warnings.jsonl") if "drafted" in row["message"]] == [2]
