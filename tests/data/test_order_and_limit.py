"""`data.shuffle` and `data.limit`."""

from pathlib import Path

import pytest
from support import prepared

from tango_fast import InputError, load_config
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_examples, load_problems
from tango_fast.evaluation.cases import load_cases

pytestmark = pytest.mark.usefixtures("format_1")


def config_with(**data):
    for name in "ab":
        rows = (f'{{"question": "{name}{n}", "answer": "1", "response": "S"}}\n' for n in range(5))
        Path(f"{name}.jsonl").write_text("".join(rows))
    values = {f"data.{key}": value for key, value in ({"train": "a.jsonl"} | data).items()}
    return load_config("config.toml", values | {"run.dir": "new", "eval.benchmarks": "b.jsonl"})


def questions(problems):
    return " ".join(problem.question for problem in problems)


def test_without_shuffling_the_rows_come_in_order_and_a_refill_is_the_next_batch():
    job = prepared(config_with(shuffle=False))
    assert [questions(job.batch(step, 3)) for step in (1, 2, 3)] == ["a0 a1 a2", "a3 a4 a0", "a1 a2 a3"]
    assert questions(job.batch(1, 3, refill=1)) == "a3 a4 a0"
    assert questions(prepared(config_with()).batch(1, 5)) != "a0 a1 a2 a3 a4"


def test_each_weighted_source_comes_in_its_own_order():
    job = prepared(config_with(shuffle=False, train=["a.jsonl", "b.jsonl"], weights=[1, 2]))
    assert [sorted(questions(job.batch(step, 3)).split()) for step in (1, 2)] == [
        ["a0", "b0", "b1"],
        ["a1", "b2", "b3"],
    ]


def test_the_limit_keeps_the_first_rows_of_each_training_source_and_reads_no_further():
    config = config_with(limit=2, train=["a.jsonl", "b.jsonl"])
    assert len(load_cases(config, RequiredColumns())) == 5
    with Path("a.jsonl").open("a") as file:
        file.write("not JSON\n" * 20)
    assert questions(load_problems(config)) == questions(load_examples(config)) == "a0 a1 b0 b1"
    builtin = config_with(limit=7, train="builtin:letters")
    assert len(load_problems(builtin)) == len(load_examples(builtin)) == 7


@pytest.mark.parametrize(
    ("key", "value", "message"), [("shuffle", False, "data.shuffle was"), ("limit", 2, "now '2 problems")]
)
def test_a_resume_needs_the_flag_to_change_either(key, value, message):
    with pytest.raises(InputError, match=f"{message}.*--allow-changes"):
        prepared(load_config("config.toml", {f"data.{key}": value}))
