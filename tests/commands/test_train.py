"""Complete runs, through the command line."""

import json
import os
import signal
import socket
import subprocess
import sys
from itertools import product
from statistics import fmean

import pytest
import torch
from support import ROOT, cached_model, distance, exits_with, plain_model, read_jsonl, write_model
from transformers import AutoTokenizer

from tango_fast.cli import main
from tango_fast.rollout.step import Trainer

pytestmark = pytest.mark.slow

TINY = str(ROOT / "configs/tiny.toml")
ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]


def train(folder, *overrides, config=TINY):
    main(["train", str(config), f"run.dir={folder}", "run.device=cpu", "engine.kind=torch", *overrides])
    return read_jsonl(folder / "metrics.jsonl")


@pytest.mark.parametrize("engine", ENGINES)
def test_tiny_on_two_ranks(tmp_path, engine, capfd):
    scored = "eval.benchmarks=builtin:letters", "eval.every=5", "eval.limit=21"
    rows = train(tmp_path, "run.processes=2", f"engine.kind={engine}", "run.trace=true", *scored)
    model, tokenizer = plain_model(tmp_path / "generator"), AutoTokenizer.from_pretrained(tmp_path / "generator")
    greedy = read_jsonl(tmp_path / "eval/step-000008/letters.jsonl")
    assert len(greedy) == 21
    for row in greedy:
        prompt = torch.tensor([tokenizer.encode(f"Last letters of: {row['question']} ?")])
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=64)[0, prompt.shape[1] : -1]
        assert tokenizer.decode(tokens) == row["greedy"]["text"]
    assert [(row["step"], row["role"][0]) for row in rows] == list(enumerate("vgggvggg", 1))
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 and row["advantage_abs"] > 0 for row in rows)
    assert rows[0]["kl"] == 0 < rows[-1]["kl"]
    assert f"{engine} engine, device cpu, float32 compute, torch kernels, sdpa attention" in capfd.readouterr().err
    for role in ("generator", "verifier"):
        weights = (plain_model(folder).state_dict() for folder in (tmp_path / role, cached_model(role)))
        assert 1e-4 < distance(*weights) < 0.05
    parts = ("waiting", "update", "wake", "sleep", "offload")
    assert all(row[f"seconds_{name}"] >= 0 for row in rows for name in parts)
    ceilings = [(row["flops"] + row["sampling_flops"]) / row["seconds"] / row["share_of_ceiling"] for row in rows]
    assert ceilings == pytest.approx([ceilings[0]] * 8)
    sampled = 80 * (rows[1]["solution_tokens"] + rows[1]["verification_tokens"])
    assert 2 * rows[1]["tokens_per_second_per_gpu"] * rows[1]["seconds"] == pytest.approx(sampled, rel=0.05)
    lanes = {
        (e["pid"], e["cat"].split("_")[0]) for e in json.loads((tmp_path / "trace.json").read_text()) if "cat" in e
    }
    assert lanes == set(product((1, 2), ("trainer", "generator engine", "verifier engine", "grader")))


LORA = "generator.lora_rank=16", "verifier.lora_rank=16", "generator.lr=5e-4", "verifier.lr=5e-4"


@pytest.mark.vllm
def test_async_lora_and_passed_options_on_vllm(tmp_path):
    options = "engine.kind=vllm", "engine.vllm.max_num_batched_tokens=1999", "schedule.mode=async"
    rows = train(tmp_path, *options, *LORA, "generator.lr=1e-4", "verifier.lr=1e-4", "run.steps=10")
    stale = [row for row in rows if row["logprob_gap"] > 1e-4]
    assert stale and all(row["staleness"] == 1 and row["logprob_gap"] < 0.05 for row in stale)
    assert rows[8]["role"] == "verifier" and rows[8]["kl"] > 1e-6 and rows[8]["logprob_gap"] < 1e-5  # a fresh merge
    assert "1999" in (tmp_path / "logs/generator-engine-0.log").read_text()


@pytest.mark.parametrize(
    ("switch", "role", "verified"),
    [
        ("verifier.enabled=false", "generator", False),
        ("verifier.frozen=true", "generator", True),
        ("generator.frozen=true", "verifier", True),
    ],
)
def test_switches(tmp_path, switch, role, verified):
    (tmp_path / "own.py").write_text("def score(question, answer, response):\n    return 0.75\n")
    own = f"grading.reward={tmp_path}/own.py:score"
    rows = train(tmp_path, switch, own, "run.steps=2", "algorithm.estimator=reinforce_pp")
    assert rows[0]["accuracy"] == 1
    assert {(row["role"], row["verifier_accuracy"] is not None) for row in rows} == {(role, verified)}
    assert [path.parent.name for path in tmp_path.glob("*/model.safetensors")] == [role]


def test_unlike_models_that_sample_beyond_their_tokenizers(tmp_path, models):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    verifier = write_model(tmp_path / "other", "llama", tokenizer, vocab_size=60000, hidden_size=32)
    rows = train(
        tmp_path / "run", f"generator.model={models['qwen3']}", f"verifier.model={verifier}", "run.steps=5",
        "generator.step_style=paragraphs", "generator.temperature=1.3", "verifier.temperature=0.6",
        "verifier.chat=true", "verifier.max_response_tokens=8", "algorithm.problems=3", "algorithm.mini_batches=2",
    )  # fmt: skip
    assert all(row["logprob_gap"] < 1e-4 and row["verification_tokens"] and row["grad_norm"] for row in rows)


def test_a_solution_too_long_to_verify_is_counted_not_cut(tmp_path):
    verifier_row, generator_row = train(tmp_path, "run.steps=2", "verifier.max_prompt_tokens=5")
    assert (verifier_row["too_long_to_verify"], verifier_row["optimizer_steps"]) == (16, 0)
    assert generator_row["too_long_to_verify"] > 70 and generator_row["optimizer_steps"] == 1


def test_a_run_of_bad_gradients_stops(tmp_path, capfd):
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "frog fish crab", "answer": "1"}))
    overrides = "algorithm.entropy_coef=1e38", "algorithm.problems=1", "verifier.enabled=false"
    with exits_with(1):
        train(tmp_path / "run", f"data.train={tmp_path}/data.jsonl", "algorithm.group_size=2", *overrides)
    assert "error: 3 generator gradients in a row were not finite" in capfd.readouterr().err
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [(row["skipped_steps"], row["grad_norm"]) for row in rows] == [(1, None)] * 3


def test_two_torchrun_agents_with_hybrid_sharding_equal_one_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "tango_fast", "train", TINY, f"run.dir={tmp_path}/two", "run.device=cpu", "engine.kind=torch"]
    command += ["run.steps=3", "memory.shard_ranks=1"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    agents = [subprocess.Popen([sys.executable, *launcher, f"--node-rank={n}", *command], env=env) for n in (0, 1)]
    assert [agent.wait() for agent in agents] == [0, 0]
    record = json.loads((tmp_path / "two/run.json").read_text())
    assert record["ranks"] == 2
    assert record["config"]["memory"]["network_gbit"] > 0  # it was measured
    norms = [row["grad_norm"] for row in train(tmp_path / "one", "run.steps=3")]
    assert [row["grad_norm"] for row in read_jsonl(tmp_path / "two/metrics.jsonl")] == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize("engine", [pytest.param("torch", marks=pytest.mark.long), ENGINES[1]])
def test_the_smoke_config_cut_short(tmp_path, engine):
    data = f"data.train={tmp_path}/sums.csv"
    (tmp_path / "sums.csv").write_text("question,answer\nWhat is 2 + 3?,5\nWhat is 4 + 4?,8\n")
    (tmp_path / "short.txt").write_text("{problem}\n{solution}\nIs that right?")
    short = ["algorithm.problems=1", "algorithm.group_size=2", f"verifier.template={tmp_path}/short.txt"]
    short += ["generator.max_response_tokens=8", "verifier.max_response_tokens=8"]
    rows = train(tmp_path, data, f"engine.kind={engine}", *short, config=ROOT / "configs/smoke.toml")
    assert [row["role"][0] for row in rows] == list("vgvg")
    assert all(row["logprob_gap"] < 1e-3 for row in rows)
    assert rows[2]["kl"] > 0 and rows[3]["kl"] > 0  # so both had changed when they sampled


SHORT_DEMO = "run.steps=40", "schedule.verifier_warmup=24", "generator.lr=3e-4"


@pytest.mark.parametrize(
    ("overrides", "stop_step"),
    [pytest.param(SHORT_DEMO, 30, id="short"), pytest.param((), 50, id="as_shipped", marks=pytest.mark.long)],
)
def test_the_demo_learns_and_resumes_if_it_is_stopped(tmp_path, capfd, monkeypatch, overrides, stop_step):
    """Both schedules must reach the same gains, and both are stopped after each role has had some updates."""
    step = Trainer.step

    def step_or_stop(trainer, number):
        if number == stop_step:
            signal.raise_signal(signal.SIGINT)
        return step(trainer, number)

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch, exits_with(130):
        patch.setattr(Trainer, "step", step_or_stop)
        main(["demo", *overrides])
    main(["demo", *overrides])
    summary = json.loads((tmp_path / "runs/demo-1/summary.json").read_text())
    least = {"generator_greedy_accuracy": 0.25, "verifier_balanced_accuracy": 0.10, "verifier_step_f1": 0.10}
    for name, gain in least.items():
        assert summary["after"][name] - summary["before"][name] >= gain, summary
    assert "<final_verification>" in capfd.readouterr().out


@pytest.mark.long
@pytest.mark.parametrize("approximation", [("schedule.mode=async",), ("schedule.steps_per_wake=4",), LORA], ids=str)
def test_an_approximation_still_learns(tmp_path, approximation):
    rows = train(tmp_path, *approximation, "run.steps=28", "schedule.verifier_warmup=0")
    first, last = (
        fmean(row["accuracy"] for row in part if row["role"] == "generator") for part in (rows[:4], rows[-4:])
    )
    assert last > first + 0.15 and json.loads((tmp_path / "run.json").read_text())["trades"]
    expected_staleness = {"schedule.mode=async": 1, "schedule.steps_per_wake=4": 3}.get(approximation[0], 0)
    assert max(row["staleness"] for row in rows) == expected_staleness
