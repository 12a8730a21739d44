"""`experiment` on a user's own config, and the examples that use other programs."""

import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, exits_with, read_jsonl, write_model

from tango_fast.algorithm.schedule import plan_step
from tango_fast.checkpoint.folder import evaluation_folder
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.config.load import load_config
from tango_fast.evaluation.figures import BenchmarkScore, Summary, save_evaluation
from tango_fast.reporting.comparison import Score, format_table, read_curves

pytestmark = pytest.mark.usefixtures("format_1")


def test_arms_are_compared_where_all_have_come_as_far():
    def arm(*points):  # each is (updates, TFLOP, score, tokens)
        return {"score": np.array([[(0, 0, 0.1, 0), *points]])}

    curves = {"dear": arm((10, 8, 0.9, 200)), "cheap": arm((8, 1, 0.4, 160), (20, 2, 0.5, 400))}
    header, _, start, dear, cheap, _ = format_table(curves, ["score"])
    assert "| At 10 updates | At 200 sampled tokens | At 2.00 TFLOP |" in header
    assert start.startswith("| start | 0.100 |")
    assert dear == "| dear | 0.900 | 0.900 | 0.900 | not measured | 200 | 8 |"
    assert cheap == "| cheap | 0.500 | 0.400 (at 8) | 0.400 (at 160) | 0.500 | 400 | 2 |"


def test_the_seeds_of_the_cheapest_arm_all_give_their_last_score():
    seeds = np.array([[(0, 0, 0.1, 0), (10, 2, 0.5, 190)], [(0, 0, 0.1, 0), (10, 4, 0.7, 210)]])
    assert list(format_table({"only": {"score": seeds}}, ["score"]))[3].count("| 0.600 ± 0.141 ") == 4


@pytest.mark.parametrize("name", ["grpo", "rloo", "reinforce_pp", "dapo"])
def test_an_outcome_only_config_gives_step_rewards_no_weight(name):
    assert plan_step(load_config(name), 1, has_custom_step_rewards=True).alpha == 0


@pytest.mark.slow
@pytest.mark.parametrize("own_advantage", [False, True])
def test_the_grpo_arm_does_not_train_on_step_rewards(own_advantage):
    Path("steps.py").write_text(
        "def score(response, steps):\n"
        "    return {'score': 0, 'step_rewards': [sum(map(ord, step)) % 7 for step in steps]}\n"
    )
    shared = ["run.dir=compared", "run.steps=3", "grading.reward=steps.py:score", "algorithm.verifications=2"]
    Path("sums.py").write_text("def advantage(token_rewards):\n    return token_rewards.sum(1)\n")
    arms = ["--arm", "grpo", "algorithm.advantage=" + ("sums.py:advantage" if own_advantage else "")]
    arms += ["--arm", "own", "verifier.enabled=false"]
    main(["experiment", "config.toml", *shared, "--seeds", "1", *arms])
    grpo, own = (read_jsonl(f"compared/seed-1/{name}/metrics.jsonl") for name in ("grpo", "own"))
    assert [row["advantage_abs"] for row in grpo] == [0, 0] and own[0]["advantage_abs"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--arm a generator.rate=1", "in the arm a, unknown key"),
        ("--arm a --arm b algorithm.loss=cispo algorithm.dual_clip=3", "dual_clip = 3.0 has no effect"),
        ("schedule.max_staleness=4 --arm a --arm grpo", "max_staleness = 4 has no effect"),
        ("--arm a --jobs 0", "use 1 or more"),
        ("--arm ../a", "a plain name"),
        ("--arm generator.lr=1", "a plain name"),
        ("--arm a run.seed=3", "--seeds"),
        ("--arms grpo --arm grpo", "named twice"),
        ("verifier.enabled=false", "--arm NAME key=value"),
        ("--arm a --arm b data.train=absent.jsonl", "absent.jsonl"),
    ],
)
def test_a_mistake_in_any_arm_is_reported_before_the_first_trains(capfd, words, message):
    with exits_with(2):
        main(["experiment", "config.toml", "run.dir=compared", "grading.reward=", *words.split()])
    assert message in capfd.readouterr().err and not Path("compared").exists()


@pytest.mark.slow
def test_arms_of_a_users_own_config():
    arms = ["--arm", "slow", "generator.lr=1e-5", "--arm", "grpo-wide", "algorithm.group_size=4"]
    main(
        [
            "experiment",
            "config.toml",
            "run.dir=compared",
            "run.steps=3",
            "eval.benchmarks=problems.jsonl",
            "--seeds",
            "7",
            *arms,
        ]
    )
    slow, wide = (
        json.loads(Path(f"compared/seed-7/{name}/run.json").read_text())["config"] for name in ("slow", "grpo-wide")
    )
    assert (slow["run"]["seed"], slow["generator"]["lr"], slow["verifier"]["enabled"]) == (7, 1e-5, True)
    assert (wide["run"]["steps"], wide["algorithm"]["group_size"], wide["verifier"]["enabled"]) == (2, 4, False)
    ((_, (updates, _, _, tokens)),) = json.loads(Path("compared/results.json").read_text())["arms"]["slow"][
        "problems/pass@1"
    ]
    assert (updates, tokens) == (
        2,
        sum(row["sampled_tokens"] for row in read_jsonl("compared/seed-7/slow/metrics.jsonl")),
    )


@pytest.mark.slow
def test_trl_trains_on_a_verifiers_rewards():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/trl_reward.py"], stdout=subprocess.PIPE, text=True, check=True
    )
    _, reward, _, spread, *_, norm = done.stdout.splitlines()[-1].replace(",", "").split()
    assert 0.3 < float(reward) < 1 and float(spread) > 0 and float(norm) > 0


def test_the_arithmetic_task(tmp_path):
    task = runpy.run_path(str(ROOT / "examples/arithmetic/task.py"))
    question = "Start at 4, add 3, multiply by 2, subtract 5."
    assert task["labels"](question, ["4 + 3 = 7", "7 + 2 = 9", "9 - 5 = \\boxed{4}", "So."]) == [
        True,
        False,
        True,
        None,
    ]
    assert task["labels"](question, ["Hm.", "7 * 2 = 14"]) == [None, None]
    task["write_files"](tmp_path)
    held_out = {row["question"] for row in read_jsonl(tmp_path / "held_out.jsonl")}
    seen = {
        row["question"]
        for name in ("problems", "solutions", "verifications")
        for row in read_jsonl(tmp_path / f"{name}.jsonl")
    }
    assert len(held_out) == 150 and not held_out & seen


@pytest.mark.long
def test_the_arithmetic_example_on_a_random_model(tmp_path):
    model = write_model(tmp_path / "model", "llama")
    command = [sys.executable, ROOT / "examples/arithmetic/run.py", "--model", model, "run.steps=2", "eval.limit=20"]
    lengths = [f"{role}.max_prompt_tokens=400" for role in ("generator", "verifier")]
    done = subprocess.run([*command, *lengths], stdout=subprocess.PIPE, text=True, check=True)
    assert [line.split()[0] for line in done.stdout.splitlines()[-2:]] == ["start", "tango"]
    assert all(row["step_label_errors"] == 0 for row in read_jsonl("runs/arithmetic/tango/metrics.jsonl"))


@pytest.mark.slow
def test_a_signal_to_an_experiment_keeps_its_jobs_steps():
    def stop_soon():
        while not any(path.stat().st_size for path in Path("new").glob("seed-1/*/metrics.jsonl")):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_soon, daemon=True).start()
    with exits_with(143):
        main(
            [
                "experiment",
                "config.toml",
                "run.dir=new",
                "run.steps=900",
                "checkpoint.every=0",
                "--seeds",
                "1",
                "--arm",
                "own",
            ]
        )
    assert CheckpointStore(Path("new/seed-1/own")).steps() == [len(read_jsonl("new/seed-1/own/metrics.jsonl"))]


def test_a_metric_that_a_run_stopped_giving_is_not_its_final_one():
    for step, kinds in ((0, ["pass@1", "avg@1"]), (6, ["avg@1"])):
        score = BenchmarkScore(1, "generator", dict.fromkeys(kinds, [step / 10] * 3), {})
        save_evaluation(evaluation_folder(Path("run"), step), Summary({}, None, step, {}, {"b": score}), [])
    scores = {kind: Score("generator", f"b/{kind}") for kind in ("pass@1", "avg@1")}
    assert list(read_curves([load_config("config.toml")], scores)) == ["avg@1"]


@pytest.mark.slow
def test_a_baseline_that_began_with_settings_without_effect_resumes():
    command = ["train", "config.toml", "run.dir=old", "verifier.enabled=false"]
    main([*command, "run.steps=1"])
    record = json.loads(Path("old/run.json").read_text())
    record["config"]["algorithm"]["verifications"] = 2  # as an earlier release accepted it
    Path("old/run.json").write_text(json.dumps(record))
    main([*command, "run.steps=2", "algorithm.verifications=2"])
    main([*command, "run.steps=3", "algorithm.alpha=0"])
    assert len(read_jsonl("old/metrics.jsonl")) == 3
