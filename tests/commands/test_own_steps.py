"""A user's own steps, verdicts and step rewards, and mixtures of data sets."""

import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, completion, prepared, read_jsonl

import tango_fast
from examples.think_prm import verdict
from tango_fast.algorithm.advantages import advantage_params, token_advantages
from tango_fast.algorithm.rewards import generator_group
from tango_fast.algorithm.schedule import batch_rows
from tango_fast.commands.startup.trained import config_for
from tango_fast.config.load import build_config, load_config
from tango_fast.config.schema import Config
from tango_fast.errors import InputError
from tango_fast.grading.graders import Graders
from tango_fast.planning.advice import describe_verifier_overflow
from tango_fast.records import Attempt, Episode, Grade, ParsedSolution, Problem, Solution, Verdict, Verification
from tango_fast.reporting.charts import RunHistory, draw_learning_charts
from tango_fast.text.parsing import join_steps, parse_solution, split_steps
from tango_fast.text.prompts import render_prompt

CODE = "```python\nx = 1\n\ny = 2\n```"
OWN = """
def halves(response):
    return [response[: len(response) // 2], response[len(response) // 2 :]]

def by_length(text, steps):
    return {"judgements": [len(step) % 2 == 0 for step in steps], "final": len(text) % 2 == 0}

async def reward(steps, data_source):
    return {"score": data_source == "easy", "step_rewards": [len(step) % 3 for step in steps], "steps": len(steps)}
"""


pytestmark = pytest.mark.usefixtures("format_1")


def step_texts(text, style):
    return list(parse_solution(text, style).step_texts)


def graders_with(key, code, **more):
    Path("own.py").write_text(code)
    return closing(Graders(build_config({key: "own.py:f", "grading.workers": 1} | more)))


def test_thinking_is_cut_into_steps_and_shown():
    text = f"<think>\nFirst.\n\nTry:\n{CODE}\n</think>\n\nSo.\n\nIt is \\boxed{{2}}."
    assert step_texts(text, "thinking") == ["First.", f"Try:\n{CODE}", "So.\n\nIt is \\boxed{2}."]
    assert step_texts("<think>Never\n\ncloses", "thinking") == ["Never", "closes"]
    shown = {
        s: render_prompt(build_config({"generator.step_style": s}), "verifier", Problem("q", "", solution=text))
        for s in ("thinking", "paragraphs")
    }
    assert "<step>First.</step>" in shown["thinking"] and "First." not in shown["paragraphs"]


def test_hundreds_of_paragraphs_become_a_few_steps_of_like_length_and_none_is_lost():
    thoughts = "\n\n".join(f"Thought {n}." for n in range(700))
    *steps, summary = step_texts(f"<think>{thoughts}</think>Done.", "thinking")
    assert len(steps) == 31 and "\n\n".join(steps) == thoughts and summary == "Done."
    assert max(map(len, steps)) < 1.3 * min(map(len, steps))


@pytest.mark.parametrize("code", [CODE, "~~~\na\n\n```\n\nb\n~~~", "````\n```\n\n````", "```\nnever\n\nclosed"])
def test_no_style_cuts_a_code_fence(code):
    text = f"Use ```x``` so:\n\n{code}"
    with graders_with("generator.step_style", "def f(response): return response.splitlines()") as graders:
        own = list(graders.parse(text).result().step_texts)
    expected = ["Use ```x``` so:", code]
    assert step_texts(text, "paragraphs") == step_texts(text, "thinking") == own == expected
    assert split_steps(f"So:\n{code}") == ["So:", code]


@pytest.mark.parametrize("style", ["paragraphs", "thinking", "own.py:f"])
def test_given_steps_stay_as_they_are_cut(style):
    steps = ["```python\nx = 1", "y = 2\n```", CODE, *map(str, range(50))]
    found = step_texts(join_steps(steps, style), style)
    assert len(found) == len(steps) and found[2:] == steps[2:]


def test_the_plans_warning_counts_what_the_verifier_is_shown():
    Path("model/chat_template.jinja").write_text("{{ messages }}<think>")
    long = {"generator.model": "model", "generator.chat": True, "generator.max_response_tokens": 30000}
    others = {}, {"generator.step_style": "thinking"}, {"generator.chat_arguments.enable_thinking": False}
    assert [bool(describe_verifier_overflow(build_config(long | each))) for each in others] == [False, True, True]


def test_the_example_reads_think_prm():
    steps, right, wrong = ["a", "b", "c"], "Step: \\boxed{correct}\n", "Step: \\boxed{incorrect}\n"
    assert verdict(f"{right * 3}</think>{right}", steps) == [True] * 3
    assert verdict(right + wrong, steps) == [True, False, False] and verdict(right, steps) is None
    config = build_config({"verifier.template": str(ROOT / "examples/think_prm.txt")})
    assert "Step 1: a\nStep 2: b" in render_prompt(
        config, "verifier", Problem("q", "", solution=join_steps(steps, "tags"))
    )


@pytest.mark.parametrize(
    ("key", "code", "cause"),
    [
        ("generator.step_style", "def f(response): return ['elsewhere']", "is not in the response"),
        ("generator.step_style", "def f(response): return response", "not a list"),
        ("generator.step_style", "def f(response):\n while True: pass", "longer than grading.timeout"),
        ("verifier.verdict", "def f(text): return [True]", "1 labels for 2 steps"),
        ("verifier.verdict", "def f(text): return 1 / 0", "ZeroDivisionError"),
        ("grading.reward", "def f(steps): return {'score': 1, 'step_rewards': [1] * 9}", "9 step_rewards"),
        ("grading.reward", "def f(response): return {'score': 1, 'step_rewards': [1]}", "name `steps`"),
        ("grading.reward", "import asyncio\nasync def f(steps): await asyncio.sleep(9)", "longer than"),
    ],
)
def test_a_faulty_function_is_refused_before_any_model_is_looked_for(key, code, cause):
    Path("own.py").write_text(code)
    with pytest.raises(InputError, match=cause):
        prepared(load_config("config.toml", {key: "own.py:f", "grading.timeout": 0.3, "generator.model": "./absent"}))


def test_an_async_reward_has_many_calls_in_flight_and_each_fails_alone():
    code = """
import asyncio, tango_fast
flying = 0
async def f(response, answer):
    global flying
    flying += 1
    await asyncio.sleep(60 if response == "hang" else 0.2)
    seen, flying = flying, flying - 1
    return {"score": tango_fast.grade(response, answer) / len(response), "flying": seen}
"""
    with graders_with("grading.reward", code, **{"grading.timeout": 2}) as graders:
        futures = [graders.grade(Problem("", "1/2"), text) for text in [*["\\boxed{0.5}"] * 40, "hang", "", "3"]]
        *right, hung, failed, wrong = (future.result() for future in futures)
    assert max(grade.parts["flying"] for grade in right) > 20 and {grade.reward for grade in right} == {1 / 11}
    assert (hung.status, failed.status, wrong.status, wrong.reward) == ("timeout", "error", "graded", 0)


def advantages(own=(None, None), judged=(None, None), backend="torch"):
    attempts = []
    for rewards, judgements in zip(own, judged, strict=True):
        solution = Solution(completion([1, 2, 3]), ParsedSolution(""), (0, 2), 1.0)
        checks = [Verification(solution.completion, "", Verdict(judgements, True, 1.0))] if judgements else []
        attempts.append(Attempt(solution, Grade(0.0, step_rewards=rewards), None, tuple(checks)))
    group = generator_group(Episode(0, Problem("", ""), np.zeros(1), tuple(attempts)), Config())
    credit = advantage_params([group], "grpo")
    return token_advantages(group.responses, credit, 0.3, torch.device("cpu"), backend).tolist()


def test_step_rewards_are_blended_as_a_verifiers_and_a_reward_of_0_counts(backend):
    judged = (True, False), (True, True)
    assert advantages([(1, -1), (1, 1)]) == advantages(judged=judged)
    rewards = np.array([[0.5, 0], [2, 0]])
    normal = (rewards - rewards.mean()) / rewards.std(ddof=1)
    expected = [0.3 * each for first, last in normal for each in (first + last, last, last)]
    assert advantages([(0.5, 0), (2, 0)], backend=backend) == pytest.approx(expected, abs=1e-5)
    assert advantages([(0, 1), (3, -1)], judged) == advantages([(0.5, 0), (2, 0)])
    assert not any(advantages([(0, 0), (0, 0)]))


def test_each_source_has_its_share_of_every_batch_and_its_own_epochs():
    mixture = [(1000, 0.1), (7, 0.6), (50, 0.3)]
    batches = [batch_rows(0, step, 16, 1057, mixture) for step in range(1, 36)]
    for batch in batches:
        counts = np.histogram(batch, [0, 1000, 1007, 1057])[0]
        assert len(batch) == 16 and np.abs(counts - [1.6, 9.6, 4.8]).max() < 1.5
    seen = Counter(row for batch in batches for row in batch)
    assert {seen[row] for row in range(1000, 1007)} == {48} and sum(seen[row] for row in range(1000)) == 56
    with pytest.raises(InputError, match="one number above 0 for each"):
        load_config("config.toml", ["data.weights=[1, 2]"])


@pytest.mark.slow
@pytest.mark.parametrize("verifier", [False, True])
def test_a_run_with_all_of_them_resumes_as_it_would_have_gone(verifier):
    Path("own.py").write_text(OWN)
    for name, count in (("easy", 20), ("hard", 3)):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"question": f"{name} {n}"}) + "\n" for n in range(count)))
    own = {"generator.step_style": "own.py:halves", "verifier.verdict": "own.py:by_length"}
    values = own | {
        "grading.reward": "own.py:reward",
        "verifier.enabled": verifier,
        "algorithm.alpha_schedule": "constant",
    }
    values |= {"data.train": ["easy.jsonl", "hard.jsonl"], "data.weights": [1, 2], "log.samples": 3}
    for folder, steps in (("whole", 3), ("broken", 2), ("broken", 3)):
        tango_fast.train(load_config("config.toml", values | {"run.dir": folder, "run.steps": steps}))
    rows, samples = read_jsonl("whole/metrics.jsonl"), read_jsonl("whole/samples.jsonl")
    assert samples == read_jsonl("broken/samples.jsonl")
    assert Counter(each["source"] for each in samples) == {"easy": 9, "hard": 18}
    last = rows[-1]  # outcomes are equal within each group, so only steps give a signal
    assert (last["accuracy/easy"], last["accuracy/hard"], last["alpha"]) == (1, 0, 0.1) and last["advantage_abs"] > 0
    assert last["verdict_errors"] == last["step_style_errors"] == 0 and last["step_reward"] is not None
    for sample in (each for each in samples if each["steps"]):
        assert sample["step_rewards"] == [len(step) % 3 for step in sample["steps"]]
        assert sample["judgements"] == ([len(step) % 2 == 0 for step in sample["steps"]] if verifier else None)
    charts = dict(draw_learning_charts({"whole": RunHistory.read(Path("whole"))}, "steps"))
    assert len(charts["Accuracy by source"]) == 2 and len(charts["Parts of the reward"]) == 1

    for folder in ("whole", "whole/generator"):
        with pytest.raises(InputError, match=r"do not load custom code: pass generator\.step_style=own"):
            config_for(folder)
    with pytest.raises(InputError, match=r"data\.weights was"):
        prepared(load_config("config.toml", values | {"run.dir": "whole", "data.weights": [1, 1]}))
    if verifier:
        (review,) = tango_fast.verify(config_for("whole", own), [("q", "abcde")])
        assert (review.steps, review.judgements) == (("ab", "cde"), (True, False))


@pytest.mark.slow
def test_failures_during_a_run_are_counted():
    Path("own.py").write_text(
        "import itertools\ncalls = itertools.count(1)\n"
        "def cut(response): return [response] if next(calls) % 3 else 0\n"
        "def read(text): return None if next(calls) % 3 else [True] * 9\n"
    )
    own = {"generator.step_style": "own.py:cut", "verifier.verdict": "own.py:read", "run.dir": "new", "run.steps": 2}
    last = read_jsonl(tango_fast.train(load_config("config.toml", own)) / "metrics.jsonl")[-1]
    assert (last["step_style_errors"], last["verdict_errors"]) == (3, 2)  # A solution without steps is not verified.
    assert "verifier.verdict failed or timed out" in Path("new/warnings.jsonl").read_text()
