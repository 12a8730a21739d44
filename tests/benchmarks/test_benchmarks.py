"""The benchmarks run, and report what they promise. Speed is for them to measure, not for tests."""

import json
import sys
from importlib import import_module

import pytest
import torch
from support import exits_with

from benchmarks import cycles, gpu_check, harness, peers
from benchmarks.workload import GPU, QUICK

pytestmark = pytest.mark.slow


def figures(name, monkeypatch, capfd, *arguments):
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--json", *arguments])
    import_module(f"benchmarks.{name}").main()
    found = json.loads(capfd.readouterr().out.splitlines()[-1])
    assert found["quick"] and found["machine"]["torch"] == torch.__version__
    return found


def test_update(monkeypatch, capfd):
    found = figures("update", monkeypatch, capfd)
    counts = [row["tflop"] for row in found["rows"]]
    assert counts == sorted(set(counts), reverse=True)  # each saving removes work
    assert found["flops_ratio"] == pytest.approx(counts[0] / counts[-1])
    assert found["time_ratio"] == found["rows"][0]["seconds"] / found["rows"][-1]["seconds"]
    assert max(row["gradient_error"] for row in found["rows"]) < 2e-6


@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_peers(monkeypatch, capfd, engine):
    found = figures("peers", monkeypatch, capfd, "--engine", engine)
    theirs, ours = found["rows"]
    assert (found["engine"], found["trl_ratio"]) == (engine, theirs["seconds"] / ours["seconds"])
    assert 0 < found["gradient_error"] < 1e-3 and 1 < theirs["update_tflop"] / ours["update_tflop"] < 5
    assert all(0 < row["sampling"] < row["seconds"] for row in found["rows"])


def test_lora(monkeypatch, capfd):
    assert 0 < figures("lora", monkeypatch, capfd)["gradient_error"] < 1e-5


def test_families(monkeypatch, capfd):
    rows = figures("families", monkeypatch, capfd)["rows"]
    assert len(rows) == 6 and all(0 < row["gradient_error"] < 1e-4 for row in rows)


def test_prime(monkeypatch, capfd):
    assert 0 < figures("prime", monkeypatch, capfd)["gradient_error"] < 1e-3


def test_cycle(monkeypatch, capfd):
    found = figures("cycle", monkeypatch, capfd)
    released, ours, trade, overlapped = found["rows"]
    assert released["engine_passes"] > 1.5 * trade["engine_passes"]
    assert found["time_ratio"] == pytest.approx(released["seconds_a_cycle"] / ours["seconds_a_cycle"])
    assert found["cpu_overlap_ratio"] == pytest.approx(released["seconds_a_cycle"] / overlapped["seconds_a_cycle"])
    assert ours["sharing"] == trade["sharing"] == released["sharing"] != overlapped["sharing"]


@pytest.mark.long
def test_each_turn_is_a_further_cycle_of_the_same_work(monkeypatch, capfd):
    monkeypatch.setattr(cycles, "sized", lambda arguments: (QUICK, 3))
    found = figures("cycle", monkeypatch, capfd)  # it compares every turn's samples and gradients
    for name in ("time_ratio", "four_steps_ratio", "cpu_overlap_ratio"):
        low, high = found[f"{name}_range"]
        assert low < found[name] < high


@pytest.mark.parametrize(("device", "expected"), [("cpu", "A a B b a b / /"), ("cuda", "A a a / B b b /")])
def test_entrants_start_once_and_only_a_cpu_holds_several(device, expected):
    events = []

    def entrant(name):
        events.append(name.upper())
        try:
            for turn in range(9):
                events.append(name)
                yield turn
        finally:
            events.append("/")

    assert harness.take_turns({name: entrant(name) for name in "ab"}, torch.device(device), 2)["b"] == [0, 1]
    assert events == expected.split()


def turns(theirs, ours):
    def of(trainer, sizes):
        rows = zip(*sizes.values(), strict=True)
        return [{(trainer, size): peers.Step(s, s / 4) for size, s in zip(sizes, row, strict=True)} for row in rows]

    return {"TRL": of("TRL", theirs), "ours": of("ours", ours)}


def test_trl_is_compared_turn_by_turn_at_each_sides_best_median():
    found = peers.figures_of(turns({5: [6, 8, 10], 10: [1, 9, 9]}, {512: [2, 8, 5]}), {"TRL": 2, "ours": 1})
    assert (found["trl_ratio"], found["trl_ratio_range"]) == (2, [1, 3])
    assert (found["rows"][0]["update"], found["rows"][0]["seconds_range"]) == (6, [6, 10])


@pytest.mark.parametrize(("pair", "count", "settled"), [([1, 1], 3, False), ([1, 1.3], 4, False), ([1, 1.3], 25, True)])
def test_turns_go_on_until_the_interval_is_narrow(pair, count, settled):
    assert peers.settled(turns({5: pair * count}, {512: [1, 1] * count})) == settled


def test_host(monkeypatch, capfd):
    found = figures("host", monkeypatch, capfd)
    assert found["groups_sampled"] == 8 and found["verification_usable"] == 1
    assert 0 < found["exposed_seconds"] < found["seconds"]


@pytest.mark.long
def test_overlap(monkeypatch, capfd):
    found = figures("overlap", monkeypatch, capfd)
    serial, overlap, _ = found["rows"]
    assert [row["mode"] for row in found["rows"]] == ["serial", "overlap", "async"]
    assert found["time_ratio"] == pytest.approx(overlap["tokens_per_second"] / serial["tokens_per_second"])


def test_kernels(monkeypatch, capfd, tmp_path):
    with torch.compiler.set_stance("force_eager"):  # compiling for every size would take minutes
        found = figures("kernels", monkeypatch, capfd, "--plot", str(tmp_path / "plot.png"))
    assert {"eager", "torch.compile", "Liger scaled cross-entropy", "TRL chunked log-probs"} < {
        row["name"] for row in found["loss"]
    }
    assert {"torch linear_cross_entropy", "Liger GRPO loss"} < {row["name"] for row in found["without_entropy"]}
    assert {"quack", "cut-cross-entropy", "Liger Hopper kernel"} <= found["absent"].keys()
    assert found["scattering"][-1]["name"] == "per-sample loop"
    tokens, _, vocabulary = found["size"]
    peaks = {row["name"]: row["peak_mib"] * harness.MIB / (4 * tokens * vocabulary) for row in found["loss"]}
    assert peaks["eager"] > 4 and 1 <= peaks["ours: policy_loss"] < peaks["eager"]  # in copies of the logits
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_rival_that_computes_something_else_is_not_raced():
    with pytest.raises(SystemExit, match="rival computes something else"):
        harness.require_same("rival", [torch.ones(3)], [torch.tensor([1, 1, 1.01])], 1e-3)


def test_the_workload_has_the_recipes_lengths():
    for role, prompt, response in (("generator", 271, 700), ("verifier", 1134, 600)):
        groups = GPU.batch(role, 0, 256)
        assert sum(len(group.prompt) for group in groups) / 256 == pytest.approx(prompt, rel=0.02)
        assert sum(len(r) for group in groups for r in group.responses) / 1280 == pytest.approx(response, rel=0.02)


def test_gpu_check_keeps_every_part_in_one_file_and_fails_if_one_does(monkeypatch, tmp_path):
    parts = {
        "good": (None, ["-c", "print('a table'); print('{\"ratio\": 2}')"]),
        "bad": (None, ["-c", "raise SystemExit(3)"]),
        "slow": (None, ["-c", "import time; time.sleep(60)"]),
        "absent": ("no_such_package", []),
    }
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    monkeypatch.setattr(gpu_check, "LIMIT_SECONDS", 2)
    for names, failed in ((["good", "absent"], False), (["bad"], True), (["slow"], True)):
        monkeypatch.setattr(sys, "argv", ["gpu_check", *names, "--out", str(tmp_path / "results.json")])
        with exits_with(failed):
            gpu_check.main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert [part["status"].split(":")[0] for part in results.values()] == ["passed", "skipped", "failed", "timed out"]
    assert results["good"]["figures"] == {"ratio": 2}


@pytest.mark.long
def test_a_quick_gpu_check_runs_at_toy_size_and_warm_starts_no_model(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--quick", "prime", "plan", "--out", str(tmp_path / "results.json")])
    with exits_with(False):
        gpu_check.main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["prime"]["figures"]["quick"]
    assert results["plan"]["figures"]["candidates"][0]["measured_seconds"] > 0
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
