"""A score is of what the user meant, and no surer than its cases allow."""

import json
from pathlib import Path

import pytest
from support import cached_model
from tokenizers import processors

from tango_fast.commands import audit
from tango_fast.commands.startup.trained import config_for_scoring
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import load_config
from tango_fast.data.columns import RequiredColumns
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import load_cases
from tango_fast.evaluation.client import build_request
from tango_fast.evaluation.step_truth import StepConfusion, step_estimates
from tango_fast.model.find import find_model
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.records import Problem
from tango_fast.text.prompts import Prompter
from tango_fast.text.tokenizer import Tokenizer

ROWS = [{"expr": f"q{n}", "answer": "long", "short": str(n), "split": "ab"[n % 2], "system": "Hi."} for n in range(4)]


@pytest.fixture(autouse=True)
def files(format_1):
    Path("own.json").write_text(json.dumps(ROWS))
    Path("usual.json").write_text(json.dumps([{"question": "q0", "answer": "u"}] * 3))


def pairs(cases):
    return [(case.problem.question, case.problem.answer) for case in cases]


def scored(*words, models="run/checkpoints/step-000002"):
    config = config_for_scoring(models, words)
    return pairs(load_cases(config, RequiredColumns(), config.data.where))


def test_benchmarks_are_read_as_the_training_data_is_where_they_have_its_columns():
    keys = ["data.train=own.json", "data.question=expr", "data.answer=short", "data.where=split=a"]
    keys += ["eval.benchmarks=own.json,usual.json", 'data.held_out=["own.json", "usual.json"]', "run.dir=new"]
    expected = [(f"q{n}", str(n)) for n in range(4)] + [("q0", "u")] * 3
    job, start = prepare_training(load_config("config.toml", keys))
    assert pairs(job.cases) == expected and len(job.problems) == 2
    start.write_run_metadata(0)
    assert scored("generator.model=generator", "grading.reward=", models="new") == expected


def test_the_keys_that_eval_is_given_all_count():
    keys = ["grading.reward=", "eval.benchmarks=own.json", "data.question=expr", "data.answer=short"]
    assert scored(*keys, "data.where=split=b", "data.keep_context=true") == [("Hi.\n\nq1", "1"), ("Hi.\n\nq3", "3")]
    with pytest.raises(InputError, match="shrot"):
        scored(*keys, "data.answer=shrot")


def test_a_run_with_its_own_reward_is_never_scored_by_another_in_silence():
    with pytest.raises(InputError, match=r"add grading\.reward=reward\.py:score"):
        scored("eval.benchmarks=usual.json")
    assert scored("eval.benchmarks=usual.json", "grading.reward=reward.py:score")
    assert scored("eval.benchmarks=gsm8k:usual.json")  # which keeps its own check in training too


@pytest.mark.parametrize(("count", "shares"), [(2, (1, 1)), (4, (2, 2)), (20, (17, 3))])
def test_audit_takes_problems_from_every_file(count, shares):
    Path("many.json").write_text(json.dumps([{"question": "q", "answer": "1"}] * 100))
    config = load_config("tiny", ["eval.benchmarks=many.json,usual.json"])
    names = [case.benchmark for case in audit._select_cases(config, count, RequiredColumns())]
    assert (names.count("many"), names.count("usual")) == shares


def test_two_wrong_steps_give_a_wide_interval_and_many_a_narrow_one():
    few = [StepConfusion(right_passed=5)] * 30 + [StepConfusion(right_passed=3, wrong_passed=1)] * 2
    value, low, high = step_estimates(few)["step_balanced_accuracy"]
    assert low <= value == 0.5 and high > 0.75
    assert step_estimates(few * 100)["step_balanced_accuracy"][2] < 0.52


@pytest.mark.parametrize(("around", "first"), [("B $A E", [1]), ("$A E", []), ("B $A", [1])])
def test_what_a_tokenizer_appends_never_ends_a_prompt(around, first):
    tokenizer = tiny_tokenizer()
    plain = tokenizer.encode("frog fish", add_special_tokens=False)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        around, special_tokens=[("B", 1), ("E", 0)]
    )
    assert Tokenizer(tokenizer, [0]).encode(["frog ", "fish"], add_bos=True).tolist() == first + plain


def test_a_huge_question_is_too_long_without_being_tokenized_whole():
    config, source = load_config("tiny"), find_model(str(cached_model("generator")))
    prompter = Prompter(config, "generator", source.tokenizer(), source.stop_ids)
    prompt = prompter.build_solve_prompt(Problem("frog fish " * 1_600_000, ""))
    assert len(prompt) < 100_000 and build_request(config, "generator", prompt, None) is None
