"""`schedule.split` with real ranks, engines and graders, against `serial`."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from support import descendants, distance, prepared, read_jsonl, record_gradients, tiny_config
from variants import run_variant, tokens

import tango_fast
from tango_fast.commands.startup.build import build_trainer
from tango_fast.errors import InputError
from tango_fast.runtime.distributed import launch

SERIAL = {"schedule.mode": "serial", "schedule.split": False}
VARIANTS = {
    "recipe": {},
    "kept by accuracy, two steps per rollout phase": {
        "algorithm.keep_accuracy": (0.1, 0.9),
        "algorithm.problems": 4,
        "schedule.steps_per_wake": 2,
    },
    "two mini-batches, two epochs": {"algorithm.mini_batches": 2, "algorithm.epochs": 2, "algorithm.problems": 6},
    "fewer problems than ranks": {"algorithm.problems": 1},
}


def take_steps(world, job):
    """Take a verifier step and a generator step of each variant, split and serial."""
    steps = {}
    with build_trainer(world, replace(job, cases=["a benchmark"])) as built:  # Every rank then has both engines.
        gradients = {role: record_gradients(policy) for role, policy in built.policies.items()}
        for name, changes in VARIANTS.items():
            for mode, schedule in (("split", {}), ("serial", SERIAL)):
                config = job.config.with_overrides(changes | schedule)
                plan = replace(job.plan, split=mode == "split")
                for role, step in run_variant(built, gradients, config, plan, (1, 2)).items():
                    steps[name, mode, role] = step
    return steps


@pytest.fixture(scope="module", params=[("torch", 4), pytest.param(("vllm", 2), marks=pytest.mark.vllm)], ids=str)
def steps(request, tmp_path_factory):
    engine, ranks = request.param
    # The rates leave the weights as they are. With four verifications a solution and few sequences at a time, the
    # verifiers are sure to finish last.
    still = ["generator.lr=1e-30", "verifier.lr=1e-30", "algorithm.verifications=4", "engine.max_sequences=20"]
    settings = [f"engine.kind={engine}", f"run.processes={ranks}", "run.trace=true", "run.steps=2", "grading.workers=1"]
    config = tiny_config(tmp_path_factory.mktemp("run"), "schedule.split=true", *settings, *still)
    job = prepared(config)
    assert job.plan.shard_ranks == ranks // 2
    return launch(config.run, take_steps, job)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["generator", "verifier"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_split_has_serials_samples_and_gradient(steps, variant, role):
    split = steps[variant, "split", role]
    serial = steps[variant, "serial", role]
    assert tokens(split) == tokens(serial)
    assert distance(split.grads, serial.grads) < 1e-4
    assert split.stats.loss == pytest.approx(serial.stats.loss, abs=1e-6)
    assert split.stats.logprob_gap < 1e-4


@pytest.mark.slow
def test_one_rank_decodes_verifications_while_another_runs_backward(steps):
    events = steps["recipe", "split", "generator"].events
    solver, verifier = events[0], events[-1]
    passes = [event for event in solver if event["name"] == "forward and backward"]
    decodes = [event for event in verifier if event.get("cat") == "verifier engine"]
    assert any(p["ts"] < d["ts"] + d["dur"] and d["ts"] < p["ts"] + p["dur"] for p in passes for d in decodes)
    assert not [event for event in solver if event.get("cat") == "verifier engine"]


@pytest.mark.slow
def test_a_split_with_lora_and_evaluations_is_stopped_killed_and_resumed_on_other_ranks(tmp_path):
    settings = ["run.steps=9", "algorithm.problems=6", "checkpoint.every=1", "generator.lora_rank=4", "run.threads=1"]
    settings += ["eval.benchmarks=builtin:letters", "eval.limit=4", "eval.every=3", "engine.kind=torch"]
    folder = tmp_path / "split"

    def interrupted(steps_done, send):
        command = [sys.executable, "-m", "tango_fast", "train", "tiny", f"run.dir={folder}", "run.device=cpu"]
        run = subprocess.Popen([*command, *settings, "schedule.split=true", "run.processes=2"])
        while run.poll() is None and not (folder / f"checkpoints/step-{steps_done:06d}").exists():
            time.sleep(0.01)
        send(run)
        return run.wait(60)

    def kill_the_verifying_rank(run):
        os.kill(descendants(run.pid)[1], signal.SIGKILL)

    assert interrupted(1, subprocess.Popen.terminate) == 128 + signal.SIGTERM
    assert interrupted(len(read_jsonl(folder / "metrics.jsonl")) + 1, kill_the_verifying_rank) == 1
    tango_fast.train(tiny_config(folder, *settings, "schedule.split=true", "run.processes=3"))
    tango_fast.train(tiny_config(tmp_path / "serial", *settings, "schedule.mode=serial"))
    found, expected = (read_jsonl(run / "metrics.jsonl") for run in (folder, tmp_path / "serial"))
    assert [row["sampled_tokens"] for row in found] == [row["sampled_tokens"] for row in expected]
    assert [row["grad_norm"] for row in found] == pytest.approx([row["grad_norm"] for row in expected], rel=1e-3)
    scores = [json.loads((run / "eval/step-000009/summary.json").read_text()) for run in (folder, tmp_path / "serial")]
    assert scores[0]["benchmarks"] == scores[1]["benchmarks"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["run.processes=1"], "needs two ranks or more"),
        (["memory.shard_ranks=2"], "needs a whole model on each half"),
        (["schedule.mode=serial"], "a form of overlap mode"),
        (["schedule.mode=async"], "a form of overlap mode"),
        (["memory.sharing=engines"], "gives each part its own GPUs"),
        (["verifier.kind=orm"], "this run has none"),
        (["verifier.enabled=false"], "this run has none"),
        (["schedule.split=yes"], "'auto', True or False"),
    ],
    ids=str,
)
def test_what_cannot_be_split_is_refused_before_any_model_loads(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        prepared(tiny_config(tmp_path, "schedule.split=true", "run.processes=2", *overrides))
