"""Tests of the race against verl. Only the one marked `long` needs verl, and none of them asserts a speed."""

import json
import subprocess
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import ROOT
from transformers import Qwen2Config

from benchmarks import verl_race
from benchmarks.verl_engine import PackedAttention, VerlSettings, pad_batch
from benchmarks.verl_race import OURS, OURS_RECOMPUTING, TUNED_VERL, VERL
from benchmarks.workload import CPU, QUICK
from tango_fast.model.info import ModelInfo
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_make_bench_verl_ends_with_the_ratios_as_json():
    command = ["make", "--no-print-directory", "bench-verl", "ARGS=--quick"]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    results = json.loads(output.splitlines()[-1])
    assert results["machine"]["verl"] == "0.9.1"
    assert results["verl_ratio"] > 0 and results["tuned_verl_ratio"] > 0
    assert 1 < results["equal_recomputation_verl_flops_ratio"] < results["verl_flops_ratio"]
    assert all(row["gradient_error"] > 0 for row in results["rows"] if row["entrant"] in (VERL, TUNED_VERL))
    if "gpu" not in results["machine"]:
        assert {row["left_out"] for row in results["options"]} == {None, "it needs a GPU"}


def test_tuning_keeps_only_faster_options_and_says_why_any_was_left_out():
    def compare(current, candidate):
        if candidate.fused_kernels == "torch":
            raise RuntimeError("out of memory\nwith details")
        if candidate.fused_adamw:
            raise SystemExit("verl computes something else")
        return 1.2 if candidate.bypass_mode != current.bypass_mode else 0.9

    fastest, rows = verl_race.tune_verl(compare, torch.device("cpu"))
    assert fastest == VerlSettings(bypass_mode=True)
    assert [row["option"] for row in rows if row["kept"]] == ["bypass the old-log-prob pass"]
    reasons = {row["option"]: row["left_out"] for row in rows}
    assert reasons["fused kernels, torch"] == "RuntimeError: out of memory"
    assert reasons["fused kernels, Triton"] == "it needs a GPU"
    assert "computes something else" in reasons["fused AdamW"]


def test_ratios_are_taken_turn_by_turn_between_the_right_entrants():
    times = {VERL: [4, 8, 6], TUNED_VERL: [3, 3, 3], OURS_RECOMPUTING: [2, 2, 2], OURS: [1, 2, 6]}
    flops = {VERL: 12, TUNED_VERL: None, OURS_RECOMPUTING: 6, OURS: 4}
    results = verl_race.summarize_race({name: {"tflop": count} for name, count in flops.items()}, times)
    assert (results["verl_ratio"], results["verl_ratio_range"], results["verl_flops_ratio"]) == (4, [1, 4], 3)
    assert (results["equal_recomputation_verl_ratio"], results["equal_recomputation_verl_flops_ratio"]) == (3, 2)
    assert (results["tuned_verl_ratio"], results["tuned_verl_flops_ratio"]) == (1.5, None)


@pytest.mark.parametrize("wrong_batch", [-2, -1], ids=["generator", "verifier"])
def test_the_race_exits_if_either_roles_gradient_differs(world, tmp_path, wrong_batch):
    race = verl_race.Race(world, QUICK, tmp_path)
    with race.load_ours(0) as ours:
        updates = list(ours.updates)
        updates[wrong_batch] = updates[0]
        with pytest.raises(SystemExit, match="rival computes something else"):
            race.run({"rival": lambda: nullcontext(replace(ours, updates=updates))})


def test_verls_batch_has_every_sequence_with_its_prompt():
    groups = QUICK.make_batch("verifier", 0)
    batch = pad_batch(groups)
    for row, (group, response) in enumerate((g, r) for g in groups for r in g.responses):
        real = batch["attention_mask"][row].bool()
        assert batch["input_ids"][row, real].tolist() == [*group.prompt, *response.completion.tokens]
        assert batch["position_ids"][row, real].tolist() == list(range(real.sum()))
        assert batch["responses"][row, batch["response_mask"][row].bool()].tolist() == [*response.completion.tokens]


def test_verls_attention_keeps_each_micro_batchs_sequences_apart(world):
    attention = PackedAttention(world.compute)
    q, k, v = torch.randn(3, 1, 2, 6, 8)
    for positions in torch.tensor([[[0, 1, 2, 3, 0, 1]], [[0, 0, 1, 0, 1, 2]]]):
        sequence = (positions[0] == 0).cumsum(0)
        mask = (sequence[:, None] == sequence).tril()
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3).transpose(1, 2)
        actual, _ = attention(SimpleNamespace(layer_idx=0), q, k, v, None, scaling=0.3, position_ids=positions)
        torch.testing.assert_close(actual, expected)


def test_our_default_for_the_cpus_workload_is_no_recomputation():
    config = CPU.make_config(1)
    info = ModelInfo(Qwen2Config(**CPU.dimensions))
    hardware = Hardware(1, 1, 8 * GIB, 8 * GIB, gpu=False, value_bytes=4, paged_cache=False)
    plan = make_plan(config, dict.fromkeys(config.roles, info), hardware).plan
    assert [role.recompute_layers for role in plan.roles.values()] == [0, 0]
