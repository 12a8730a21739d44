"""A failure of the user's function is never a score, and never costs a finished step or shows a key."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import completion, distance, exits_with, prepared, read_jsonl

import tango_fast
from tango_fast import InputError, RunError, load_config
from tango_fast.algorithm.advantages import advantage_params, token_advantages, with_custom_advantages
from tango_fast.algorithm.rewards import generator_group
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.config.hooks import Hooks
from tango_fast.config.schema import Config
from tango_fast.records import Attempt, Episode, Grade, ParsedSolution, Problem, Solution, Verdict, Verification

NEW = {"run.dir": "new", "run.steps": 4, "checkpoint.every": 0, "log.samples": 3}
ALONE = NEW | {"verifier.enabled": False}
FAILED = Grade(0.0, "error")
FROM_STEP_3 = """
import itertools, os
calls = itertools.count()
def is_late():
    return os.path.exists("new/metrics.jsonl") and open("new/metrics.jsonl").read().count("\\n") >= 2
def fail():
    if is_late() and next(calls) % 4:
        raise OSError("the judge is down")
def score(response):
    return len(response) % 2
def failing_score(response):
    fail()
    return len(response) % 2
def cut(response):
    fail()
    return [response]
def verdict(text, steps):
    fail()
    return [len(text) % 2 == 0] * len(steps)
def advantage(rewards):
    return rewards - rewards.mean() + (float("nan") if is_late() else 0)
def huge(rewards):
    return (rewards - rewards.mean() + is_late()) * (1e38 if is_late() else 1)
def loss(logprobs, advantages):
    return -advantages * logprobs * (float("inf") if is_late() else 1)
"""


pytestmark = pytest.mark.usefixtures("format_1")


def train(settings, **functions):
    return tango_fast.train(load_config("config.toml", settings), **functions)


def group_of(*grades, index=0):
    """The verifier passes both steps of a solution whose grade failed, and neither step of the others."""
    attempts = []
    for grade in grades:
        sample = completion([1, 2, 3, 4])
        check = Verification(sample, "", Verdict((not grade.known,) * 2, True, 1.0))
        attempts.append(Attempt(Solution(sample, ParsedSolution(""), (1, 3), 0.0), grade, sample.tokens, (check,)))
    return generator_group(Episode(index, Problem("", ""), sample.tokens, tuple(attempts)), Config())


def advantages_of(groups, estimator="grpo", alpha=0.0):
    credit = advantage_params(groups, estimator)
    return [
        token_advantages(group.responses, credit, alpha, torch.device("cpu"), "torch").view(-1, 4) for group in groups
    ]


def test_a_failed_call_takes_the_lowest_reward_of_its_group():
    group = group_of(Grade(-1.0), FAILED, Grade(-3.0))
    assert [response.reward for response in group.responses] == [-1, -3, -3]
    (advantages,) = advantages_of([group])
    assert torch.equal(advantages[1], advantages[2]) and advantages[1].max() < 0


@pytest.mark.parametrize("alpha", [0.0, 0.9])
@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
def test_neither_step_rewards_nor_the_batch_lift_a_failed_call(estimator, alpha):
    groups = [group_of(FAILED, Grade(1.0), Grade(1.0)), group_of(Grade(-1.0), Grade(-1.0), Grade(0.0), index=1)]
    lifted = [replace(group, responses=tuple(replace(r, failed=False) for r in group.responses)) for group in groups]
    assert advantages_of(groups, estimator, alpha)[0][0].max() <= 0
    assert (advantages_of(lifted, estimator, alpha)[0][0].max() > 0) == (alpha > 0 or estimator == "reinforce_pp")


def test_neither_a_reward_model_nor_the_users_estimator_lifts_a_failed_call():
    group = group_of(FAILED, Grade(1.0))
    rated = [replace(r, token_rewards=np.array([0, 0, 0, r.failed], float)) for r in group.responses]
    assert advantages_of([replace(group, responses=tuple(rated))], alpha=0.5)[0][0].tolist() == [0] * 4
    own = with_custom_advantages(group, replace(Hooks.advantage, function=lambda rewards: rewards + 1), alpha=0.0)
    assert advantages_of([own])[0].tolist() == [[0] * 4, [2] * 4]


def test_a_group_of_failed_calls_does_not_move_the_baseline():
    graded = group_of(Grade(-9.0), Grade(-7.0))
    beside, failed = advantages_of([graded, group_of(FAILED, FAILED, index=1)], "reinforce_pp")
    assert torch.equal(beside, advantages_of([graded], "reinforce_pp")[0]) and not failed.any()


@pytest.mark.slow
def test_a_run_neither_rewards_nor_counts_a_failed_call():
    Path("reward.py").write_text(
        "import itertools\ncalls = itertools.count(1)\n"
        "def score(response):\n    assert next(calls) % 3\n"
        "    return {'score': -1 - len(response) % 3, 'correct': True}\n"
    )
    train(ALONE)
    samples = read_jsonl("new/samples.jsonl")
    failed = [sample for sample in samples if sample["correct"] is None]
    assert len(failed) == len(samples) / 3 and all(sample["advantage"] <= 0 for sample in failed)
    assert all(row["accuracy"] == 1 and row["reward"] <= -1 for row in read_jsonl("new/metrics.jsonl"))
    main(["report", "new"])
    assert "grader: failed" in Path("new/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "function", "more"),
    [
        ("grading.reward", "failing_score", {"verifier.kind": "orm"}),
        ("grading.reward", "failing_score", {"algorithm.keep_accuracy": [0.3, 0.7], "run.processes": 2}),
        ("generator.step_style", "cut", {}),
        ("verifier.verdict", "verdict", {}),
        ("algorithm.advantage", "advantage", {}),
        ("algorithm.advantage", "huge", {}),
        ("algorithm.loss", "loss", {}),
    ],
    ids=str,
)
def test_a_step_in_which_a_function_fails_is_not_applied_and_the_fix_needs_no_flag(key, function, more):
    Path("own.py").write_text(FROM_STEP_3)
    settings = NEW | more | {"grading.reward": "own.py:score", key: f"own.py:{function}"}
    with pytest.raises(RunError, match=f"saved after step 2, and stopped: .*{key}"):
        train(settings)
    assert CheckpointStore(Path("new")).steps() == [2] and len(read_jsonl("new/metrics.jsonl")) == 2
    Path("own.py").write_text(FROM_STEP_3.replace('os.path.exists("new/metrics.jsonl")', "False"))
    runs = train(settings), train(settings | {"run.dir": "unbroken"})
    for role in ("generator", "verifier"):
        assert distance(*(load_file(run / role / "model.safetensors") for run in runs)) == 0


def test_a_reward_that_reads_a_column_which_the_benchmark_lacks_is_refused():
    Path("train.jsonl").write_text('{"question": "Say hi.", "word": "hi"}\n')
    Path("reward.py").write_text("def score(response, row):\n    return row['word'] in response\n")
    config = load_config("config.toml", NEW | {"data.train": "train.jsonl", "eval.benchmarks": "problems.jsonl"})
    for command in (prepared, tango_fast.evaluate):
        with pytest.raises(InputError, match=r"KeyError: 'word'.*the benchmark problems"):
            command(config)


@pytest.mark.slow
def test_an_evaluation_whose_cases_mostly_failed_has_no_score_and_no_best():
    Path("held.jsonl").write_text("".join(f'{{"question": "Held {n}", "answer": "1"}}\n' for n in range(5)))
    Path("reward.py").write_text(
        "def score(question):\n    assert question == 'Held 0' or 'What' in question\n    return 1\n"
    )
    train(ALONE | {"run.steps": 2, "eval.benchmarks": "held.jsonl", "checkpoint.best": "held/pass@1"})
    assert sorted(path.name for path in Path("new/eval").iterdir()) == ["step-000000", "step-000002"]
    held = json.loads(Path("new/eval/step-000002/summary.json").read_text())["benchmarks"]["held"]
    assert held["figures"] == {} and held["counts"]["error"] == 4 and not Path("new/best").exists()
    warned = [row["step"] for row in read_jsonl("new/warnings.jsonl") if "held has no score" in row["message"]]
    assert warned == [1, 2]
    main(["report", "new"])


def test_a_score_out_of_ten_needs_correct_where_labels_are_used():
    Path("reward.py").write_text("def score(answer, response):\n    return 10 if answer in response else 1\n")
    with pytest.raises(InputError, match=r"the score 10, .*`correct`"):
        prepared(load_config("config.toml", NEW))
    prepared(load_config("config.toml", ALONE))
    Path("reward.py").write_text("def score(response):\n    return {'score': 10, 'correct': True}\n")
    prepared(load_config("config.toml", NEW))
    Path("reward.py").write_text("def score(answer, response):\n    return (answer in response) + 0.2\n")
    prepared(load_config("config.toml", NEW))


@pytest.mark.slow
def test_a_score_out_of_ten_that_shows_only_in_training_stops_the_run_before_any_update():
    Path("reward.py").write_text(
        "def score(response):\n    return 0 if 'First' in response else 1 + len(response) % 9\n"
    )
    with pytest.raises(RunError, match=r"saved after step 0, and stopped: grading\.reward gave a score of 2 or more"):
        train(NEW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "cause"),
    [("grading.reward=own.py:score", "a score of 2 or more"), ("generator.step_style=own.py:cut", "step_style failed")],
)
def test_distill_selects_nothing_by_a_score_out_of_ten_or_by_steps_that_failed(capfd, setting, cause):
    Path("own.py").write_text(
        "def score(answer):\n    return 9 if answer == '7' else 1\ndef cut(response):\n    1 / 0\n"
    )
    with exits_with(1):
        main(["distill", "config.toml", "run.dir=new", "distill.keep=right", setting])
    assert cause in capfd.readouterr().err and not Path("new/distilled.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["file", "callable"])
def test_no_key_is_stored_or_shown(capfd, caplog, monkeypatch, tmp_path, given_as):
    monkeypatch.setenv("JUDGE_ROUTE", "from-the-environment")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("reward.py").write_text("""
import itertools, os
PASSWORD = "in-the-file"
def score(response, calls=itertools.count(1)):
    if next(calls) % 3 == 0:
        raise OSError(f"401 for http://127.0.0.1/{os.environ['JUDGE_ROUTE']}/{PASSWORD}")
    return len(response) % 2
def advantage(rewards):
    if os.path.exists("new/metrics.jsonl"):
        raise OSError(f"no route to {os.environ['JUDGE_ROUTE']}?sig=in-the-file")
    return rewards
""")
    functions = {}
    if given_as == "callable":
        exec(Path("reward.py").read_text(), functions)
        functions = {"reward": functions["score"], "advantage": functions["advantage"]}
    with pytest.raises(RunError, match="saved after step 1") as stop:
        train(ALONE | {"algorithm.advantage": "reward.py:advantage"}, **functions)
    main(["report", "new"])
    Path("reward.py").unlink()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()).decode("latin-1")
    seen = stored + caplog.text + "".join(capfd.readouterr()) + str(stop.value)
    assert "401 for http://127.0.0.1/$JUDGE_ROUTE/$PASSWORD" in Path("new/report.html").read_text()
    assert "from-the-environment" not in seen and "in-the-file" not in seen
    named = json.loads(Path("new/run.json").read_text())["config"]["grading"]["reward"]
    assert not Path(named.rpartition(":")[0]).exists()
