"""Tests that a few bad rows are left out and named in a warning, while a file with many is refused."""

import pytest
from support import CASES, ROOT, logged, problems_and_notes, read_jsonl

from tango_fast.cli import main
from tango_fast.config.schema import Config, DataConfig
from tango_fast.data.load import load_examples
from tango_fast.errors import InputError

GOOD_ROWS = [f'{{"question": "q{n}", "answer": {n}, "response": "r"}}' for n in range(20)]


def load_examples_and_log(path):
    with logged() as notes:
        examples = load_examples(Config().with_overrides({"data.train": str(path)}))
    return examples, notes


READERS = {"train": lambda path: problems_and_notes(DataConfig(str(path))), "sft": load_examples_and_log}


def test_a_row_with_a_lost_backslash_is_left_out():
    problems, notes = READERS["train"](CASES / "one_bad_row.jsonl")
    assert len(problems) == 39 and "bad and left out: row 17\n" in notes[0] and "backslash twice" in notes[0]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "line",
    [
        r'{"question": "\frac12?", "answer": 1, "response": "r"}',
        r'{"question": "\sqrt4?", "answer": 2, "response": "r"}',
        r'{"question": "\ud800", "answer": 1, "response": "r"}',
        '{"question": "cut sh',
        '{"note": "made in May"}',
        "7",
    ],
)
def test_a_few_bad_rows_are_left_out_and_many_refuse_the_file(tmp_path, reader, line):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join([line, line, *GOOD_ROWS]))
    problems, notes = READERS[reader](path)
    assert [problem.question for problem in problems] == [f"q{n}" for n in range(20)]
    assert f"warning: 2 of 22 rows of {path} are bad and left out: row 1, row 2\n" in "".join(notes)
    path.write_text("\n".join([line, line, line, *GOOD_ROWS]))
    with pytest.raises(InputError, match=r"row 1\b.*3 of 23 rows are bad"):
        READERS[reader](path)


def test_many_incomplete_rows_give_a_warning_and_filtered_or_blank_rows_do_not_count(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("question,answer,part\n" + "q,1,x\n" * 9 + "q,,x\n" + "q,1,y\n" * 30 + "\n" * 30)
    assert "warning" not in "".join(problems_and_notes(DataConfig(str(path), where="part=x"))[1])
    path.write_text("question,answer,response\nq,1,r\n,2,r\nq,3,\n")
    assert f"warning: 2 of 3 rows of {path} are incomplete" in "".join(load_examples_and_log(path)[1])


def test_the_report_says_when_most_rows_are_too_long_or_have_no_answer(tmp_path, monkeypatch, models):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.csv").write_text("question,answer\n" + "q,1\n" * 40 + "q,\n" * 60)
    (tmp_path / "long.csv").write_text("question,answer\nq,1\n" + f"{'c' * 2000},1\n" * 2)
    settings = ["run.dir=run", "run.device=cpu", "run.steps=1", "verifier.enabled=false", "algorithm.problems=2"]
    settings += [f"generator.model={models['llama']}", 'data.train=["blank.csv", "long.csv"]']
    main(["train", str(ROOT / "configs/tiny.toml"), *settings])
    main(["report", "run"])
    for warning in ("60 of 100 rows of blank.csv are incomplete", "long: 2 of 3 problems exceed"):
        assert any(warning in row["message"] for row in read_jsonl("run/warnings.jsonl"))
        assert warning in (tmp_path / "run/report.html").read_text()


def test_both_halves_of_a_row_with_an_unquoted_line_break_are_left_out(tmp_path):
    lines = ["question,answer", "q,1,000", "half of", "a question,1", *(f"q{n},{n}" for n in range(30))]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    problems, notes = READERS["train"](tmp_path / "a.csv")
    assert len(problems) == 30 and "left out: row 2, row 3, row 4\n" in notes[0]
