"""Tests that each benchmark runs at toy size and reports what it promises. None of them asserts a speed."""

import json
import sys
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from support import exits_with

import tango_fast
from benchmarks import cycles, drafts, gpu_check, harness, heads, peers, startup, update
from benchmarks.peers_trl import StepTime
from benchmarks.plain import plain_update
from benchmarks.workload import GPU, QUICK, set_budget
from tango_fast import cli
from tango_fast.commands.plan_measure import Cycle
from tango_fast.config.schema import AlgorithmConfig
from tango_fast.model.packing import pack
from tango_fast.trainer.policy import Policy


@pytest.fixture
def run_benchmark(monkeypatch, capfd):
    """Return a function that runs a benchmark at toy size, and returns its JSON output."""
    monkeypatch.setattr(harness, "measure_ceilings", cache(harness.measure_ceilings))  # It is slow at any size.

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--json", *arguments])
        import_module(f"benchmarks.{name}").main()
        results = json.loads(capfd.readouterr().out.splitlines()[-1])
        assert results["quick"] and results["machine"]["torch"] == torch.__version__
        return results

    return run


@pytest.mark.slow
def test_update(run_benchmark):
    results = run_benchmark("update")
    assert results["useful_tflops"] == pytest.approx(results["tflop"] / results["seconds"])
    assert results["share_of_ceiling"] > 0 and results["tenfold_batch"].keys() == {"time", "memory"}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
def test_peers(run_benchmark, engine):
    results = run_benchmark("peers", "--engine", engine)
    theirs, ours = results["rows"]
    assert results["engine"] == engine
    assert 0 < results["gradient_error"] < 1e-3 and 1 < theirs["update_tflop"] / ours["update_tflop"] < 5
    assert all(0 < row["sampling"] < row["seconds"] for row in results["rows"])


@pytest.mark.slow
def test_lora(run_benchmark):
    assert 0 < run_benchmark("lora")["gradient_error"] < 1e-5


@pytest.mark.slow
def test_families(run_benchmark):
    rows = run_benchmark("families")["rows"]
    assert len(rows) == 6 and all(0 < row["gradient_error"] < 1e-4 for row in rows)


@pytest.mark.slow
def test_prime(run_benchmark):
    assert 0 < run_benchmark("prime")["gradient_error"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("turns", [1, pytest.param(2, marks=pytest.mark.long)])
def test_cycle(run_benchmark, monkeypatch, turns):
    # The benchmark compares the entrants' samples and gradients in every turn, so a second turn checks a later cycle.
    monkeypatch.setattr(cycles, "choose_size", lambda arguments: (QUICK, turns))
    results = run_benchmark("cycle")
    released, ours, four_steps, overlapped = results["rows"]
    assert released["engine_passes"] > 1.5 * four_steps["engine_passes"]
    assert ours["sharing"] == four_steps["sharing"] == released["sharing"] != overlapped["sharing"]
    for name, row in {"time_ratio": ours, "four_steps_ratio": four_steps, "cpu_overlap_ratio": overlapped}.items():
        low, high = results[f"{name}_range"]
        assert results[name] == row["time_ratio"]
        assert (low < results[name] < high) == (turns > 1)


def make_cycle(seconds, tokens):
    solution = SimpleNamespace(completion=SimpleNamespace(tokens=[0] * tokens))
    attempt = SimpleNamespace(solution=solution, verifications=[])
    return Cycle(seconds, [SimpleNamespace(episodes=[SimpleNamespace(attempts=[attempt])], work={})])


def test_cycles_are_compared_turn_by_turn_in_tokens_per_second():
    turns = {
        "first": [make_cycle(seconds, tokens=12) for seconds in (4, 8, 6)],
        "second": [make_cycle(seconds, tokens=24) for seconds in (1, 2, 6)],
    }
    job = SimpleNamespace(plan=SimpleNamespace(sharing="none"))
    first, second = cycles.make_rows(turns, dict.fromkeys(turns, job))
    assert (first["time_ratio"], first["tokens_per_second"]) == (1, 2)
    assert (second["time_ratio"], second["time_ratio_range"]) == (8, [2, 8])  # The ratio of the medians would be 6.


def test_drafts_continue_a_match_in_the_request_or_in_a_finished_solution():
    assert list(drafts.count_accepted_tokens([1, 2, 3, 4, 1, 2, 3, 9], 4, {})) == [0, 2, 1, 0]
    response = list(range(10, 20))
    assert {row["tokens_a_pass"] for row in drafts.replay([([1], response)])} == {1}
    # The second copy takes two passes to find its match, and with 7 draft tokens one more to finish.
    assert drafts.replay([([1], response)] * 2)[2] == {"drafts": 7, "tokens_a_pass": 20 / 13, "in_the_tail": 0}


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


def make_timings(theirs, ours):
    """Return timings from each trainer's seconds in every turn, by micro-batch size. Sampling takes a quarter."""

    def make_turns(trainer, sizes):
        turns = zip(*sizes.values(), strict=True)
        return [{(trainer, size): StepTime(s, s / 4) for size, s in zip(sizes, turn, strict=True)} for turn in turns]

    return {"TRL": make_turns("TRL", theirs), "ours": make_turns("ours", ours)}


def test_trl_is_compared_turn_by_turn_at_each_sides_best_median():
    timings = make_timings({5: [6, 8, 10], 10: [1, 9, 9]}, {512: [2, 8, 5]})
    results = peers.summarize_timings(timings, {"TRL": 2, "ours": 1})
    assert (results["trl_ratio"], results["trl_ratio_range"]) == (2, [1, 3])
    assert (results["rows"][0]["update"], results["rows"][0]["seconds_range"]) == (6, [6, 10])


@pytest.mark.parametrize(("pair", "count", "narrow"), [([1, 1], 3, False), ([1, 1.3], 4, False), ([1, 1.3], 25, True)])
def test_turns_go_on_until_the_interval_is_narrow(pair, count, narrow):
    assert peers.is_interval_narrow(make_timings({5: pair * count}, {512: [1, 1] * count})) == narrow


@pytest.mark.slow
def test_host(run_benchmark):
    results = run_benchmark("host")
    assert results["groups_sampled"] == 8 and results["verification_usable"] == 1
    assert 0 < results["exposed_seconds"] < results["seconds"]


@pytest.mark.slow
@pytest.mark.long
def test_overlap(run_benchmark):
    results = run_benchmark("overlap")
    assert [row["mode"] for row in results["rows"]] == ["serial", "overlap", "async"]
    assert [1, results["time_ratio"], results["async_ratio"]] == [row["time_ratio"] for row in results["rows"]]


@pytest.mark.slow
def test_kernels(run_benchmark, tmp_path):
    with torch.compiler.set_stance("force_eager"):  # Compiling for every size would take minutes.
        results = run_benchmark("kernels", "--plot", str(tmp_path / "plot.png"))
    assert {"eager", "torch.compile", "Liger scaled cross-entropy", "TRL chunked log-probs"} < {
        row["name"] for row in results["loss"]
    }
    assert {"torch linear_cross_entropy", "Liger GRPO loss"} < {row["name"] for row in results["cross_entropy"]}
    errors = {row["name"]: row["bf16_dw_error"] for row in results["loss"]}
    assert errors["ours: policy_loss"] < errors["eager"] / 3 and errors["ours: policy_loss"] < errors[heads.SAMPLED]
    assert {row["name"] for row in results["padded"]} == set(errors) and results["loss_sampled_ratio"] > 0
    assert {"quack", "cut-cross-entropy", "Liger Hopper kernel"} <= results["absent"].keys()
    assert results["scattering"][-1]["name"] == "per-sample loop"
    tokens, _, vocabulary = results["size"]
    peaks = {row["name"]: row["peak_mib"] * harness.MIB / (4 * tokens * vocabulary) for row in results["loss"]}
    assert (
        peaks["eager"] > 4 and 1 <= peaks["ours: policy_loss"] < peaks["eager"]
    )  # The unit is one copy of the logits.
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_one_slow_call_does_not_rule_out_the_fastest_size(monkeypatch):
    seconds = iter([3, 9, 3, 2])  # Size 2 is disturbed in the first round.
    monkeypatch.setattr(harness, "time_call", lambda *_: next(seconds))
    assert harness.find_fastest_size(print, [1, 2], torch.device("cpu"), rounds=2) == 2


def test_a_rival_that_computes_something_else_is_not_timed():
    with pytest.raises(SystemExit, match="rival computes something else"):
        harness.require_same("rival", [torch.ones(3)], [torch.tensor([1, 1, 1.01])], 1e-3)


def test_the_workload_has_the_recipes_lengths():
    for role, prompt, response in (("generator", 271, 700), ("verifier", 1134, 600)):
        groups = GPU.make_batch(role, 0, 256)
        assert sum(len(group.prompt) for group in groups) / 256 == pytest.approx(prompt, rel=0.02)
        assert sum(len(r) for group in groups for r in group.responses) / 1280 == pytest.approx(response, rel=0.02)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.long
def test_a_quick_gpu_check_runs_at_toy_size_and_warm_starts_no_model(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--quick", "plan", "--out", str(tmp_path / "results.json")])
    with exits_with(False):
        gpu_check.main()
    results = json.loads((tmp_path / "results.json").read_text())
    assert "--quick" in gpu_check.at_toy_size("prime")[1]
    assert results["plan"]["figures"]["candidates"][0]["measured_seconds"] > 0
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_counting_flops_holds_no_more_memory_than_the_update_itself(world, tmp_path):
    policy = Policy(QUICK.write_model(tmp_path, world.compute), update.FIXED_WEIGHTS, world, with_reference=True)
    groups = QUICK.make_batch("generator", 0, 12)
    set_budget(policy, 128)
    run = partial(plain_update, policy, groups, AlgorithmConfig(), update.ALPHA)
    run()  # This allocates the optimizer's state.
    counted = harness.peak_bytes(partial(count_flops, run), world.compute.device)
    assert counted < 1.1 * harness.peak_bytes(run, world.compute.device)


def count_flops(work):
    with update.MatmulCounter() as counter:
        work()
    return counter.flops


def test_the_flop_counter_sees_every_matmul_of_our_update(world, tmp_path):
    # A matmul that the counter missed, such as one inside a custom operator, would flatter our FLOP ratios.
    settings = replace(update.FIXED_WEIGHTS, recompute_layers=0)
    policy = Policy(QUICK.write_model(tmp_path, world.compute), settings, world, with_reference=True)
    groups = QUICK.make_batch("generator", 0)
    batch = pack(groups)
    matrices = sum(weight.numel() for weight in policy.model.layers.parameters() if weight.ndim == 2)
    forward = 2 * (matrices * len(batch.tokens) + policy.model.head.weight.numel() * len(batch.targets))
    assert count_flops(partial(update.run_update, policy, groups, 4096)) == 4 * forward


@pytest.mark.long
def test_startup_runs_every_case(run_benchmark):
    rows = run_benchmark("startup")["rows"]
    assert [row["case"] for row in rows] == list(startup.CASES)
    assert all(0 < row["first_line"] <= row["seconds"] and row["peak_mib"] > 10 for row in rows)


def test_startup_has_a_case_for_each_command_and_python_call():
    functions = [name for name in tango_fast.__all__ if name.islower() or name == "Loaded"]
    commands = set(cli._EXAMPLES) - {"", "data", "demo"}  # The demo is `sft` followed by `train`, and takes minutes.
    assert startup.CASES.keys() == commands | {f"{name}()" for name in functions}
