"""A user's own reward for the verifier, soft verdicts, and the advantage function's view of a group."""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, cached_model, completion, plain_logprobs, plain_model, prepared, read_jsonl, tiny_config
from transformers import AutoTokenizer

import tango_fast
from tango_fast import InputError, RunError, load_config
from tango_fast.algorithm.rewards import step_rewards
from tango_fast.algorithm.schedule import kl_coef_at, plan_step
from tango_fast.cli import main
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import build_config
from tango_fast.grading.graders import Graders
from tango_fast.grading.hook_calls import HookCall, read_user_verdict
from tango_fast.records import Attempt, Grade, ParsedSolution, Problem, Solution, Verification
from tango_fast.scorers.verifier import verifier_reward

pytestmark = pytest.mark.usefixtures("format_1")

ONLY_VERIFIER = {"run.dir": "new", "run.steps": 1, "generator.frozen": True, "log.samples": 9}


def verdict_of(value):
    return read_user_verdict(value, HookCall(Problem("", ""), "", steps=["a", "b"]))


def train(settings, **functions):
    folder = tango_fast.train(load_config("config.toml", ONLY_VERIFIER | settings), **functions)
    return read_jsonl(folder / "metrics.jsonl"), read_jsonl(folder / "samples.jsonl")


@pytest.mark.parametrize("container", [list, tuple, np.array, torch.tensor])
def test_a_probability_gives_2p_minus_1_and_is_a_pass_above_a_half(container):
    verdict = verdict_of(container([0.75, 0.5]))
    assert (verdict.judgements, verdict.final, verdict.probability) == ((True, False), False, 0.5)
    solution = Solution(completion([1, 2]), ParsedSolution(""), (0, 1), 1.0)
    attempt = Attempt(solution, Grade(0.0), None, (Verification(solution.completion, "", verdict),))
    assert step_rewards(attempt) == ((0.5, 0.0),)
    assert step_rewards(replace(attempt, grade=Grade(0.0, step_rewards=(1, -1)))) == ((0.75, -0.5),)
    for final, reward in ((0.51, 1.8), (0.5, 0.8)):
        verdict = verdict_of({"judgements": container([0.1, 0.2]), "final": container([final])[0]})
        assert verifier_reward(verdict, label=True, format_weight=0.8) == reward


def test_judgements_stay_judgements_and_either_part_may_be_missing():
    for value in ([True, False], [1, 0], np.array([True, False])):
        verdict = verdict_of(value)
        assert (verdict.soft_judgements, verdict.soft_final, verdict.probability) == ((True, False), False, None)
    assert verdict_of([False, 0.25]).probability == 0.0
    assert verdict_of([0.9, None]) == verdict_of(None) == verdict_of([]) and verdict_of(None).final is None
    assert (verdict_of({"final": 0.9}).judgements, verdict_of({"final": 0.9}).soft_final) == (None, 0.9)


@pytest.mark.parametrize("bad", [1.5, -0.1, 2, float("nan"), "0.5", [0.5]])
def test_what_is_no_probability_is_a_failure(bad):
    for value in ([0.5, bad], {"judgements": [0.5, 0.5], "final": bad}):
        with pytest.raises(ValueError, match="not true, false or a probability"):
            verdict_of(value)
    with pytest.raises(ValueError, match="the keys"):
        verdict_of({"judgments": [0.5, 0.5], "final": 0.5})


def test_each_function_gets_what_it_names_and_the_reward_is_the_one_trained_on():
    rows = [{"question": f"Q{n}", "answer": str(n), "Topic Name": f"T{n}"} for n in range(3)]

    def verdict(text, steps, tokens, logprobs, question, answer, row):
        assert "".join(tokens) == text and len(tokens) == len(logprobs)
        assert (question, row["topic_name"]) == (f"Q{answer}", f"T{answer}")
        return {"judgements": [0.25] * len(steps), "final": 1 / (1 - sum(logprobs))}

    async def reward(text, judgements, final, format_score, label, solution, steps, question, answer, row):
        assert (question, row["topic_name"]) == (f"Q{answer}", f"T{answer}") and all(s in solution for s in steps)
        return {
            "score": 100 * len(text) + 10 * label + (final or 0),
            "format": format_score,
            "step": (judgements or [0.25])[0],
        }

    def advantage(rewards, role, step, row, responses):
        assert role == "verifier" and step == 1 and len(responses) == len(rewards)
        return [len(text) + int(row["answer"]) for text in responses]

    functions = {"verdict": verdict, "verifier_reward": reward, "advantage": advantage}
    (row,), samples = train({"verifier.group_size": 4, "verifier.kl_coef": 0}, data=rows, **functions)
    assert len(samples) == 3 * 4 and {sample["correct"] for sample in samples} == {True, False}
    for sample in samples:
        assert 0 < sample["probability"] < 0.5 and sample["final"] is False
        assert sample["reward"] == 100 * len(sample["verification"]) + 10 * sample["correct"] + sample["probability"]
        assert sample["advantage"] == len(sample["verification"]) + int(sample["answer"])
    assert (row["verifier_reward/step"], row["verifier_reward_errors"], row["verdict_errors"]) == (0.25, 0, 0)
    assert row["reference_assisted"] is True and "reference-assisted" in Path("new/warnings.jsonl").read_text()


@pytest.mark.slow
def test_the_functions_work_where_other_ranks_verify():
    def verdict(steps, logprobs):
        return {"judgements": [0.75] * len(steps), "final": float(np.exp(np.mean(logprobs)))}

    split = {"run.processes": 2, "schedule.mode": "overlap", "schedule.split": True, "generator.frozen": False}
    rows, samples = train(split | {"run.steps": 2}, verdict=verdict, verifier_reward=lambda final: final)
    verifications = [sample for sample in samples if sample["role"] == "verifier"]
    assert len(verifications) == 9 and all(sample["reward"] == sample["probability"] > 0 for sample in verifications)
    assert (rows[1]["role"], rows[1]["step_reward"]) == ("generator", 0.5)


def test_the_papers_formula_as_a_function_trains_the_same_weights():
    def paper(final, label, format_score, question, answer, row):
        assert row == {"question": question, "answer": answer}
        return 0.0 if final is None else (final == label) + 0.8 * format_score

    for name, reward in (("built_in", None), ("own", paper)):
        config = tiny_config(name, "run.steps=2", "schedule.mode=serial", "algorithm.problems=6")
        tango_fast.train(config, verifier_reward=reward)
    first, second = read_jsonl("own/metrics.jsonl")
    assert first["advantage_abs"] > 0 and not second["reference_assisted"]
    for role in ("generator", "verifier"):
        assert (
            Path("own", role, "model.safetensors").read_bytes()
            == Path("built_in", role, "model.safetensors").read_bytes()
        )


@pytest.mark.parametrize("failure", ["1 / 0", "float('nan')", "None", "__import__('time').sleep(9)"])
def test_a_failed_call_takes_its_groups_lowest_reward(failure):
    counter = "import itertools\ncalls = itertools.count(1)\n"
    Path("own.py").write_text(f"{counter}def f(label):\n    n = next(calls)\n    return n if n != 3 else {failure}\n")
    (row,), samples = train({"verifier.reward": "own.py:f", "grading.timeout": 0.5, "algorithm.problems": 1})
    *_, failed = samples
    assert row["verifier_reward_errors"] == 1 and [sample["reward"] for sample in samples] == [1, 2, 1]
    assert (
        failed["advantage"] < 0 and "verifier.reward failed or timed out on 1" in Path("new/warnings.jsonl").read_text()
    )


def test_a_reward_that_mostly_fails_stops_the_run_and_may_be_fixed_without_a_flag():
    settings = {"verifier.reward": "own.py:f", "run.steps": 2}
    Path("own.py").write_text("def f(text):\n    return 1 / ('CORRECT' in text)\n")
    with pytest.raises(RunError, match=r"verifier\.reward = 'own\.py:f' failed or timed out on 9 of its 9 calls"):
        train(settings)
    assert "What is" in Path("new/verifier-rendered-prompt.txt").read_text()  # It may show why the step failed.
    Path("own.py").write_text("def f(text):\n    return len(text)\n")
    assert len(train(settings)[0]) == 2
    Path("own.py").write_text("def f(text):\n    return -len(text)\n")
    with pytest.raises(InputError, match=r"the code of verifier\.reward has changed"):
        prepare_training(load_config("config.toml", ONLY_VERIFIER | settings))
    Path("own.py").unlink()  # Only training loads this function.
    assert tango_fast.verify("new", [("q", "a")])
    with closing(Graders(load_config("config.toml", settings))) as graders:
        assert not graders.hooks.verifier_reward


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("def f(final): return 'high'", {}, "verifier.reward = 'own.py:f' fails on every row"),
        ("def f(row): return row['level']", {}, "KeyError"),
        ("def f(final): return 1", {"verifier.frozen": True}, "no effect without a generative verifier that trains"),
        ("def f(final): return 1", {"verifier.kind": "orm"}, "no effect without a generative verifier that trains"),
        ("def f(final): return 1", {"verifier.format_weight": 0.1}, "format_weight = 0.1 has no effect"),
        ("def f(final): return 1", {"algorithm.shuffle_labels": True}, "permutes the labels of the paper's reward"),
        (
            "def f(answer): return 1",
            {"data.train": "bare.jsonl", "grading.reward": "own.py:g"},
            "answer for verifier.reward",
        ),
        ("def f(row): return row['level']", {"verifier.reward": "", "algorithm.advantage": "own.py:f"}, "KeyError"),
        ("", {"verifier.reward": "", "verifier.group_size": 1}, "verifier.group_size = 1: use 2 or more"),
        ("", {"verifier.reward": "", "verifier.kl_coef": -1}, "verifier.kl_coef = -1.0: use 0 or more"),
    ],
)
def test_a_mistake_is_refused_before_any_model_is_looked_for(code, settings, message):
    Path("own.py").write_text(f"{code}\ndef g(response): return 1")
    Path("bare.jsonl").write_text('{"question": "Why?"}\n')
    shared = {"verifier.reward": "own.py:f", "generator.model": "./absent", "run.dir": "new"}
    with pytest.raises(InputError, match=re.escape(message)):
        prepared(load_config("config.toml", shared | settings))


def test_the_verifiers_group_size_and_kl_term_are_its_own_and_default_to_the_algorithms():
    shared = {"algorithm.group_size": 4, "algorithm.kl_coef": 0.1}
    for own, expected in (({}, (4, 0.1, True)), ({"verifier.group_size": 7, "verifier.kl_coef": 0}, (7, 0, False))):
        config = build_config(shared | own)
        found = (
            plan_step(config, 1).verifications,
            kl_coef_at(config, "verifier", 1),
            config.holds_reference("verifier"),
        )
        assert found == expected
        assert (plan_step(config, 41).solutions, kl_coef_at(config, "generator", 41)) == (4, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("role", ["generator", "verifier"])
def test_only_the_role_with_a_kl_term_has_one(role):
    coefficients = {"algorithm.kl_coef": float(role == "generator"), "verifier.kl_coef": float(role == "verifier")}
    rows, _ = train(coefficients | {"generator.frozen": False, "run.steps": 5})
    assert {row["role"] for row in rows if row["kl"]} == {role}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
def test_python_uses_a_run_with_its_functions_and_ranks_by_the_probability(capfd, engine):
    def lines(response):
        return re.findall(r"<step>.*</step>", response)

    def verdict(steps, logprobs):
        return {"judgements": [0.75] * len(steps), "final": float(np.exp(sum(logprobs)))}

    Path("own.py").write_text("import re\ndef lines(response):\n    return re.findall(r'<step>.*</step>', response)\n")
    config = tiny_config("own", "run.steps=1", "generator.step_style=own.py:lines", "verifier.frozen=true")
    run = tango_fast.train(config, verdict=verdict)
    with pytest.raises(InputError, match=r"verifier\.verdict=FILE\.py:function again \(in Python, as overrides\)"):
        tango_fast.verify(run, [("frog", "<step>a</step>")])
    overrides = {"generator.step_style": lines, "verifier.verdict": verdict, "engine.kind": engine}
    with tango_fast.Loaded(run, ["generator", "verifier"], overrides) as loaded:
        (choice,) = loaded.solve(["frog fish crab"], samples=8)
    scores = [candidate.review.score for candidate in choice.candidates]
    assert len(set(scores)) > 1 and choice.chosen == np.argmax(scores)

    solution = "<think>\n<step>frog ends in g</step>\n</think>\n<answer>\\boxed{g}</answer>"
    (review,) = tango_fast.verify(run, [("frog", solution)], overrides | {"generator.step_style": "tags"})
    tokenizer = AutoTokenizer.from_pretrained(cached_model("verifier"))
    texts = f"Check the last letters of: frog ?{solution}\n1\n", *review.verifications
    prompt, written = (np.array(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    logprobs, _ = plain_logprobs(plain_model(cached_model("verifier")), prompt, written)
    assert review.score == review.approval == pytest.approx(logprobs.sum().exp().item(), rel=1e-3)
    assert review.step_scores == (0.75,) and not review.reference_assisted

    Path("own.py").write_text("def f(steps):\n    return [0.75] * len(steps)\n")
    capfd.readouterr()
    main(
        [
            "verify",
            "own",
            "generator.step_style=tags",
            "verifier.verdict=own.py:f",
            "--question",
            "frog",
            "--solution",
            solution,
        ]
    )
    assert "right 0.750" in (said := capfd.readouterr().out) and "that it is right is 0.750" in said


@pytest.mark.long
def test_the_calibration_example():
    command = [sys.executable, ROOT / "examples/calibrated_verifier.py", "run.steps=11", "eval.limit=20"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    assert [line.partition(",")[0] for line in lines] == ["warm-up", "paper", "brier"] * 3
    for name, functions in (("paper", []), ("brier", ["verifier.verdict", "verifier.reward"])):
        record = json.loads(Path(f"runs/calibrated/{name}-3/run.json").read_text())
        assert list(record["identity"]["functions"]) == functions and record["parent"].endswith("step-000010")


def test_the_calibration_example_reads_each_box_at_its_own_token():
    from examples.calibrated_verifier import brier, verdict

    tokens = ["\\boxed{", "COR", "RECT}", " \\boxed", "{IN", "CORRECT}", " \\boxed{INCORRECT}"]
    logprobs = np.log([1, 0.9, 1, 1, 0.8, 1, 1]).tolist()
    read = verdict("".join(tokens), tokens, logprobs, ["a", "b"])
    assert [*read["judgements"], read["final"]] == pytest.approx([0.9, 0.2, 0.18])
    assert verdict("".join(tokens), tokens, logprobs, ["a"]) is None and brier(0.2, True, 1.0) == pytest.approx(1.16)
    assert len((ROOT / "examples/calibrated_verifier.py").read_text().splitlines()) < 50
