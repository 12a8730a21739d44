"""Whole commands with their CUDA choices: bf16, Triton kernels, varlen attention, pinned offload and IPC.

Interpreting Liger's kernels is slow, so only some runs have them.
"""

import json
import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from support import ROOT, distance, exits_with, read_jsonl, write_model

import tango_fast
from benchmarks import gpu_check
from tango_fast.cli import main
from tango_fast.config.schema import ROLES
from tango_fast.model.synthetic import tiny_tokenizer

pytestmark = pytest.mark.standin
IN_CI = ("doctor", "tests", "plan")  # of the GPU check's parts; tests/benchmarks runs the others on the CPU


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Overrides for steps of a few tokens with random models, whose rewards differ within a group."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "reward.py").write_text("def score(response):\n    return float(sum(response.encode()) % 2)\n")
    values = {"run.steps": 4, "run.processes": 1, "run.threads": 1, "run.liger": False, "schedule.generator_steps": 1}
    values |= {"algorithm.problems": 2, "algorithm.group_size": 3, "grading.reward": f"{folder}/reward.py:score"}
    values |= {"generator.step_style": "paragraphs", "grading.workers": 1}
    (folder / "problems.jsonl").write_text("".join(json.dumps({"question": q, "answer": q}) + "\n" for q in "abcd"))
    values["data.train"] = str(folder / "problems.jsonl")
    for role, kind in zip(ROLES, ("qwen2", "llama"), strict=True):
        values[f"{role}.model"] = str(write_model(folder / kind, kind, tiny_tokenizer(pieces=())))
        (folder / role).write_text("{problem}=" if role == "generator" else "{problem}={solution}")
        values[f"{role}.template"] = str(folder / role)
        values |= {f"{role}.max_response_tokens": 4, f"{role}.lr": 0.02, f"{role}.cache_gib": 0.1}
    return values


def trained(folder, values):
    tango_fast.train(tango_fast.load_config("tiny", values | {"run.dir": str(folder)}))
    assert (
        "device cuda, bfloat16 compute, triton kernels, varlen"
        in json.loads((folder / "run.json").read_text())["paths"]
    )
    rows = read_jsonl(folder / "metrics.jsonl")
    assert max(row["logprob_gap"] for row in rows) < 0.03
    assert rows[-1]["kl"] > 0.03  # the weights have moved further than that, so a stale engine would show
    return rows


@pytest.mark.parametrize(
    ("ranks", "sharing", "offload", "more"),
    [
        (1, "none", "idle_role", {"run.liger": True, "algorithm.problems": 1, "algorithm.group_size": 2}),
        (1, "verifier", "optimizer", {}),
        (1, "all", "none", {}),
        (2, "engines", "idle_role", {"generator.lora_rank": 8, "verifier.lora_rank": 8}),
        (2, "none", "optimizer", {"schedule.split": True}),
    ],
    ids=str,
)
def test_train(tmp_path, small, ranks, sharing, offload, more):
    rows = trained(
        tmp_path, small | {"run.processes": ranks, "memory.sharing": sharing, "memory.offload": offload} | more
    )
    assert [row["role"] for row in rows[:4]] == ["verifier", "generator"] * 2
    assert all(row["max_memory_reserved_gib"] > 0 and row["num_alloc_retries"] == 0 for row in rows)
    engines = sorted(path.stem for path in (tmp_path / "logs").glob("*-engine-*"))
    assert (
        engines == ["generator-engine-0", "verifier-engine-1"]
        if "schedule.split" in more
        else len(engines) == 2 * ranks
    )


@pytest.mark.parametrize(
    ("refused", "offload", "warning"),
    [
        ("pinning", "idle_role", "refused to pin"),
        pytest.param("pinning", "optimizer", "refused to pin", marks=pytest.mark.long),
        ("ipc import", "none", "invalid resource handle), so weights reach the engines through host memory"),
        pytest.param("ipc export", "none", "through host memory", marks=pytest.mark.long),
    ],
)
def test_a_machine_that_refuses_a_fast_path_trains_and_warns(tmp_path, small, monkeypatch, refused, offload, warning):
    monkeypatch.setenv("STANDIN_REFUSES", refused)
    trained(tmp_path, small | {"memory.offload": offload})
    assert warning in (tmp_path / "warnings.jsonl").read_text()


def test_a_gpu_in_exclusive_mode_is_refused_before_any_model_loads(tmp_path, small, monkeypatch):
    monkeypatch.setenv("STANDIN_REFUSES", "sharing")
    monkeypatch.setattr("tango_fast.commands.startup.build.load_policy", None)
    with pytest.raises(tango_fast.InputError, match="nvidia-smi -c DEFAULT"):
        trained(tmp_path, small)


@pytest.mark.parametrize(("kind", "ranks"), [("orm", 1), ("prime", 2)])
def test_a_reward_model_learns_and_rates_in_an_evaluation(tmp_path, small, kind, ranks):
    (tmp_path / "held.jsonl").write_text('{"question": "cat dog", "answer": "tg"}\n')
    values = {"verifier.kind": kind, "run.processes": ranks, "run.steps": 2, "memory.offload": "idle_role"}
    values |= {"eval.benchmarks": str(tmp_path / "held.jsonl"), "eval.samples": 2, "eval.votes": 1}
    rows = trained(tmp_path / "run", small | values)
    assert all(row["reward_model_grad_norm"] > 0 for row in rows)
    assert len(list((tmp_path / "run").glob("eval*/*/summary.json"))) == 2


def test_a_run_saved_on_two_ranks_resumes_to_the_same_weights_and_is_evaluated(tmp_path, small):
    values = small | {"run.processes": 2, "schedule.mode": "serial", "memory.offload": "idle_role"}
    values |= {"checkpoint.every": 2}
    trained(tmp_path, values)
    unbroken = {role: load_file(tmp_path / role / "model.safetensors") for role in ROLES}
    unbroken = {role: {name: each.clone() for name, each in weights.items()} for role, weights in unbroken.items()}
    (tmp_path / "checkpoints/step-000004").rename(tmp_path / "set aside")
    assert len(trained(tmp_path, values)) == 4
    assert (tmp_path / "checkpoints/step-000004").exists()
    for role in ROLES:
        assert distance(load_file(tmp_path / role / "model.safetensors"), unbroken[role]) == 0
    (tmp_path / "held.jsonl").write_text('{"question": "cat dog", "answer": "tg"}\n{"question": "a", "answer": "a"}\n')
    main(
        [
            "eval",
            str(tmp_path),
            str(tmp_path / "held.jsonl"),
            "eval.samples=2",
            "grading.reward=",
            f"--out={tmp_path}/scores",
        ]
    )
    assert (tmp_path / "scores/summary.json").exists()


def test_sft_lowers_the_loss(tmp_path, small):
    (tmp_path / "lessons.jsonl").write_text('{"question": "cat", "response": "<step>t</step>"}\n')
    values = {"run.dir": tmp_path / "run", "data.train": tmp_path / "lessons.jsonl", "sft.batch": 2, "run.processes": 2}
    values |= {"generator.max_response_tokens": 32, "grading.reward": ""}
    main(["sft", "tiny", *(f"{key}={value}" for key, value in (small | values).items())])
    first, *_, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert last["loss"] < 0.8 * first["loss"]


def test_an_experiment_does_not_put_several_runs_on_the_same_gpus(tmp_path, capfd):
    with exits_with(2):
        main(["experiment", "tiny", f"run.dir={tmp_path / 'compared'}", "--jobs", "2"])
    assert "CUDA_VISIBLE_DEVICES" in capfd.readouterr().err and not (tmp_path / "compared").exists()


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "part", [pytest.param(each, marks=[pytest.mark.long] * (each not in IN_CI)) for each in gpu_check.PARTS]
)
def test_each_part_of_gpu_check_passes_at_toy_size(part):
    _, (_, module, *arguments) = gpu_check.at_toy_size(part)
    command = [sys.executable, "-m", "standin", module, *arguments]
    if part == "tests":  # those left out take minutes under the interpreter, and have smaller forms in this folder
        command = [sys.executable, "-m", module, "--standin", *arguments]
        command += ["-m", "not gpu and not long", "-k", "not whole_steps and not is_level and not near_the_naive"]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "STANDIN_WITHOUT_LIGER": "" if part == "doctor" else "1",
    }
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    if part != "tests":
        assert json.loads(done.stdout.splitlines()[-1])["machine"]["gpu"] == "stand-in"
