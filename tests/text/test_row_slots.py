"""Templates that take a row's columns or its reference answer, and the marks on the scores that this helps."""

import json
from pathlib import Path

import pandas
import pytest
from support import exits_with, prepared, read_jsonl

import tango_fast
from tango_fast import InputError, load_config
from tango_fast.cli import main
from tango_fast.commands.distill import prepare_distillation
from tango_fast.commands.sft import prepare_sft
from tango_fast.commands.train import prepare_training
from tango_fast.commands.verify import print_reviews
from tango_fast.text.parsing import parse_solution

pytestmark = pytest.mark.usefixtures("format_1")

ROWS = [{"question": f"Q{n}", "answer": f"A{n}", "Short Hint": f"H{n}", "rubric": f"R{n}"} for n in range(3)]
SOLUTION = parse_solution("S", "paragraphs")


def write_rows(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def settings(generator="{problem}", verifier="{problem} {solution}", **more):
    Path("generator.txt").write_text(generator)
    Path("verifier.txt").write_text(verifier)
    templates = {"generator.template": "generator.txt", "verifier.template": "verifier.txt"}
    return templates | {"run.dir": "new", "run.steps": 2, "data.train": "rows.jsonl"} | more


def prompts(values, row=0):
    job = prepared(load_config("config.toml", values))
    return [prompter.show_prompt(job.problems[row], SOLUTION) for prompter in job.models.prompters.values()]


@pytest.fixture(autouse=True)
def rows(format_1):
    write_rows(ROWS)


@pytest.mark.parametrize("kind", ["generative", "orm"])
def test_columns_and_the_gold_answer_are_filled_and_answer_stays_text(kind):
    values = settings(
        "{row.Short Hint} \\boxed{answer} {problem}", "{gold_answer} {row.rubric} {row.short_hint} {problem} {solution}"
    )
    generator, verifier = prompts(values | {"verifier.kind": kind})
    assert generator == "H0 \\boxed{answer} Q0" and verifier.startswith("A0 R0 H0 Q0 ")


def test_an_inserted_value_stays_text():
    job = prepared(load_config("config.toml", settings("{row.rubric}|{problem}")))
    prompter = job.models.prompters["generator"]
    stop = prompter.tokenizer.decode_all(list(prompter.tokenizer.stop_ids))
    value = f"{{problem}} {{gold_answer}} {{row.answer}} {{{{ 1 + 1 }}}} \\g<0> {stop}"
    write_rows([ROWS[0] | {"rubric": value}])
    (problem,) = prepared(load_config("config.toml", settings("{row.rubric}|{problem}"))).problems
    assert prompter.show_prompt(problem) == f"{value}|Q0"
    assert set(prompter.build_prompt(problem)).isdisjoint(prompter.tokenizer.stop_ids)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_cell_reads_alike_in_every_format(suffix):
    table = pandas.DataFrame({"question": ["Q", "P"], "answer": "1", "level": [3, 4], "note": ["é 0.50", None]})
    table["share"] = [0.25, float("nan")]
    writers = {"csv": table.to_csv, "parquet": table.to_parquet}
    writers.get(suffix, lambda name, index: table.to_json(name, orient="records", lines=True))(
        f"t.{suffix}", index=False
    )
    values = settings("{row.level}|{row.note}|{row.share}|{problem}", **{"data.train": f"t.{suffix}"})
    assert [prompts(values, row)[0] for row in (0, 1)] == ["3|é 0.50|0.25|Q", "4|||P"]


def test_a_field_of_a_struct_and_a_list():
    write_rows([ROWS[0] | {"extra_info": {"numbers": [1, 2], "Hint": "H"}}])
    assert prompts(settings("{row.extra_info.hint} {row.extra_info.numbers} {problem}"))[0] == "H [1, 2] Q0"


@pytest.mark.parametrize(
    ("templates", "more", "message"),
    [
        (["{problem} {row.level}"], {}, r"generator.template has \{row.level\}, but rows.jsonl, row 1 has the columns"),
        (["{problem}", "{problem} {solution} {row.level}"], {}, r"verifier.template has \{row.level\}"),
        (["{problem} {row.rubric}"], {"data.train": "gap.jsonl"}, "gap.jsonl, row 31 has the columns"),
        (["{problem} {row.rubric}"], {"data.train": "builtin:letters"}, "builtin:letters has no such column"),
        (["{problem} {row.rubric}"], {"eval.benchmarks": "problems.jsonl"}, "problems.jsonl, row 1 has the columns"),
        (["{problem} {gold_answer}"], {}, r"has \{gold_answer\}: only \{problem\} and \{row.COLUMN\}"),
        (["{problem} {row.Answer}"], {}, "holds the reference answer"),
        *(
            ([f"{{problem}} {{row.{column}}}"], {"data.train": "leaky.jsonl"}, "holds the reference answer")
            for column in ("solution", "extra_info", "extra_info.answer", "answer_index")
        ),
        (["{problem} {row.rubric}"], {"data.answer": "rubric"}, "holds the reference answer"),
        (["{problem} {row.reward_model.ground_truth}"], {"data.train": "verl.jsonl"}, "holds the reference answer"),
        (["{problem} {row.meta}"], {"data.train": "verl.jsonl", "data.answer": "meta.key"}, "holds the reference"),
        (
            ["{problem}", "{problem} {solution} {gold_answer}"],
            {"data.train": "bare.jsonl", "grading.reward": "own.py:f"},
            r"the reference answer for \{gold_answer\} in verifier.template",
        ),
        (
            ["{problem}", "{problem} {solution} {gold_answer}"],
            {"eval.benchmarks": "processbench:absent.json"},
            "needs a reference answer, but processbench has none",
        ),
    ],
)
def test_a_slot_that_cannot_or_must_not_be_filled_is_refused_before_any_model(templates, more, message):
    write_rows([*ROWS * 10, {"question": "Q", "answer": "A"}], "gap.jsonl")
    write_rows([{"prompt": "Q", "reward_model": {"ground_truth": "A"}, "meta": {"key": "A"}}], "verl.jsonl")
    write_rows([{"question": "Q"}], "bare.jsonl")
    leaks = {"solution": "So B", "extra_info": {"answer": "B"}, "answer_index": 1}
    write_rows([{"question": "Q", "options": ["red", "blue"], "answer": "B"} | leaks], "leaky.jsonl")
    Path("own.py").write_text("def f(response): return 1")
    with pytest.raises(InputError, match=message):
        prompts(settings(*templates, **more) | {"generator.model": "./absent"})


def test_a_reward_model_reads_nothing_after_the_solution():
    with pytest.raises(InputError, match=r"move \{gold_answer\} before it"):
        prompts(settings(verifier="{problem} {solution} {gold_answer}") | {"verifier.kind": "orm"})


def test_a_long_cell_counts_towards_the_prompts_limit():
    write_rows([ROWS[0], ROWS[1] | {"rubric": "word " * 2000}])
    assert len(prepared(load_config("config.toml", settings("{row.rubric} {problem}"))).problems) == 1


@pytest.mark.parametrize(
    ("slot", "assisted"),
    [("gold_answer", True), ("row.answer", True), ("row.solution", True), ("row.meta", True), ("row.rubric", False)],
)
def test_only_a_slot_that_gives_the_answer_away_is_reference_assisted(slot, assisted):
    write_rows([row | {"solution": "worked", "meta": [{"Answer": 1}]} for row in ROWS])
    _, start = prepare_training(load_config("config.toml", settings(verifier=f"{{problem}} {{solution}} {{{slot}}}")))
    assert any("reference-assisted" in message.text for message in start.messages) == assisted


@pytest.mark.slow
def test_a_run_keeps_its_prompts_and_every_score_of_its_verifier_is_marked(capfd):
    values = settings("{row.short_hint} {problem}", "{gold_answer} {row.rubric} {problem} {solution}")
    tango_fast.train(load_config("config.toml", values))
    sample = read_jsonl("new/samples.jsonl")[0]
    number = sample["question"][1:]
    assert Path("new/generator-rendered-prompt.txt").read_text() == f"H{number} Q{number}"
    assert Path("new/verifier-rendered-prompt.txt").read_text().startswith(f"A{number} R{number} Q{number} <step>")
    assert all(row["reference_assisted"] for row in read_jsonl("new/metrics.jsonl"))
    main(["report", "new"])
    assert "reference-assisted: it saw the answers" in Path("new/report.html").read_text()

    write_rows([row | {"response": "S"} for row in ROWS], "solved.jsonl")
    commands = [["verify", "--file", "solved.jsonl"], ["solve", "--file", "rows.jsonl", "--samples", "2"]]
    commands += [["eval", "rows.jsonl", "eval.samples=2", "eval.votes=1"], ["audit", "--continuations", "1"]]
    for command, *words in commands:
        capfd.readouterr()
        main([command, "new", "grading.reward=", *words])
        assert "reference-assisted" in capfd.readouterr().out, command
    unverified = tango_fast.evaluate("new", "rows.jsonl", overrides=["grading.reward="])
    assert unverified["benchmarks"]["rows"]["reference_assisted"] is False

    with tango_fast.Loaded("new") as loaded:
        assert loaded.verify([(ROWS[0], "S")])[0].reference_assisted
        with pytest.raises(InputError, match=r"has \{row.rubric\}, but item 1 has no such column: give rows"):
            loaded.verify([("Q", "S")])
    write_rows([row | {"rubric": "other"} for row in ROWS])
    with pytest.raises(InputError, match=r"other rows in rows"):
        prepared(load_config("config.toml", values))


@pytest.mark.parametrize(
    ("verifier", "function", "message"),
    [
        ("{problem} {solution} {gold_answer}", "steps", "{gold_answer} in verifier.template needs a reference answer"),
        ("{problem} {solution}", "answer", "verifier.verdict needs a reference answer"),
        ("{problem} {solution}", "row", "verifier.verdict needs the problem's row"),
    ],
)
@pytest.mark.parametrize("words", [["verify", "--solution", "S"], ["solve"]])
def test_a_command_with_only_a_question_is_refused_if_the_verifier_needs_more(
    capfd, verifier, function, message, words
):
    Path("own.py").write_text(f"def f({function}): return None")
    values = settings(verifier=verifier) | {"verifier.verdict": "own.py:f", "verifier.model": "./absent"}
    with exits_with(2):
        main(
            [
                words[0],
                "config.toml",
                *(f"{key}={value}" for key, value in values.items()),
                *words[1:],
                "--question",
                "Q",
            ]
        )
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_distill_passes_the_columns_on_to_sft():
    values = settings("{row.Short Hint} {problem}", "{row.rubric} {problem} {solution}")
    main(["distill", "config.toml", *(f"{key}={value}" for key, value in values.items())])
    assert Path("new/generator-rendered-prompt.txt").read_text() == "H0 Q0"
    assert [row["rubric"] for row in read_jsonl("new/distilled.jsonl")] == ["R0", "R1", "R2"]
    job, _ = prepare_sft(load_config("config.toml", values | {"run.dir": "sft", "data.train": "new/distilled.jsonl"}))
    assert job.models.prompters["generator"].show_prompt(job.problems[1]) == "H1 Q1"


def test_a_solution_is_not_its_own_reference():
    values = settings(verifier="{row.solution} {problem} {solution}")
    write_rows([{"question": "Q", "solution": "S"}])
    with pytest.raises(InputError, match="that is the solution itself"):
        print_reviews(load_config("config.toml", values), (None, None), "rows.jsonl", 1, False)


def test_an_export_remembers_which_column_is_the_answer():
    values = settings(verifier="{row.rubric} {problem} {solution}") | {"data.answer": "Rubric", "run.steps": 1}
    run = tango_fast.train(load_config("config.toml", values))
    with tango_fast.Loaded(run / "verifier") as loaded:
        assert loaded.verify([(ROWS[0], "S")])[0].reference_assisted
        with pytest.raises(InputError, match=r"^item 2 has the columns"):
            loaded.verify([(ROWS[0], "S"), ({"question": "Q"}, "S")])
        with pytest.raises(InputError, match="some questions are dicts and some are not"):
            loaded.verify([(ROWS[0], "S"), ("Q", "S")])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, r"has \{row.index\}, but distill writes a column of that name"),
        ({"distill.role": "verifier", "verifier.verdict": "own.py:f"}, "distill keeps only texts"),
    ],
)
def test_distill_refuses_what_its_answers_cannot_hold(more, message):
    write_rows([ROWS[0] | {"index": 7}])
    Path("own.py").write_text("def f(logprobs): return None")
    with pytest.raises(InputError, match=message):
        prepare_distillation(load_config("config.toml", settings("{row.index} {problem}") | more))
