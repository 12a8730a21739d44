"""Files that could be misread in silence, each with its right value."""

import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import CASES, problems_and_notes, read_jsonl, shared_file

from tango_fast.config import DataConfig
from tango_fast.data import sources
from tango_fast.errors import InputError

SUMS = [("What is 2+2?", "4"), ("What is 3+3?", "6")]


def read(path, **settings):
    problems, read.notes = problems_and_notes(DataConfig(str(path), **settings))
    return [(problem.question, problem.answer) for problem in problems]


@pytest.mark.parametrize(
    "name", ["body_column.jsonl", "options_column.jsonl", "placeholder_gold.jsonl", "json_list_gold.parquet"]
)
def test_the_expected_problems(name):
    expected = read_jsonl((CASES / name).with_suffix(".expected.jsonl"))
    assert read(CASES / name) == [(row["question"], row["answer"]) for row in expected]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((f"join_{name}.csv", SUMS) for name in ("bom", "spacehdr", "reorder")),
        ("pyrepr.csv", SUMS[:1]),
        ("pandas_columns.json", [("2+2?", "4"), ("3+3?", "6")]),
        ("tsv_quote.tsv", [('"Hello" has how many letters?', "5"), SUMS[0]]),
        (
            "tsv_quote_swallow.tsv",
            [('"A box has 3 apples. How many?', "3"), SUMS[0], ('How many inches is 5"', "5"), SUMS[1]],
        ),
        ("spreadsheet_errors.csv", [("What is 4+4?", "8")]),
        ("float_grade.parquet", [("What is 1/100000?", "0.00001")]),
    ],
)
def test_tables(name, expected):
    assert read(CASES / name) == expected


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"choices": ["x", "y"], "answer": 0}, "A"),
        ({"choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answer": "B"}, "B"),
        ({"options": {"A": "x", "B": "y"}, "answer": "y"}, "y"),
    ],
)
def test_options_however_they_are_held(tmp_path, row, gold):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q"} | row))
    assert read(tmp_path / "a.jsonl") == [("Q\nA) x\nB) y", gold)]


def test_unescaped_latex_is_refused_and_a_boolean_can_be_asked_for(tmp_path):
    (tmp_path / "gold.jsonl").write_text('{"question": "Half?", "answer": "\\frac12"}')
    for path in (CASES / "latex_unescaped.jsonl", tmp_path / "gold.jsonl"):
        with pytest.raises(InputError, match=r"row 1 holds .* write each backslash twice"):
            read(path)
    assert read(CASES / "where_bool.jsonl", where="ok=true") == [("a?", "1")]


def test_dapos_request_for_a_format_is_removed():
    path = shared_file("verl/dapo_aime2024.parquet")
    bare = [row["extra_info"]["raw_problem"].strip() for row in parquet.read_table(path).to_pylist()]
    assert [question for question, _ in read(path)] == bare


def test_earlier_turns_are_kept_and_a_system_message_is_counted_or_kept(tmp_path):
    turns = [("system", "Use base 8."), ("user", "x is 7"), ("assistant", "Noted."), ("user", "x + 1?")]
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": [{"role": r, "content": c} for r, c in turns], "answer": 10})
    )
    assert (
        read(tmp_path / "a.jsonl") == [("user: x is 7\n\nassistant: Noted.\n\nx + 1?", "10")]
        and "warning: 1 rows" in read.notes[1]
    )
    assert read(tmp_path / "a.jsonl", keep_context=True) == [
        ("Use base 8.\n\nuser: x is 7\n\nassistant: Noted.\n\nx + 1?", "10")
    ]


@pytest.mark.slow
def test_nested_cells_that_pass_2_gib_in_a_thousand_rows(tmp_path):
    def rows(start):
        golds = {n: str(2 * n) if n < 2 else "7" * 2_300_000 for n in range(start, start + 100)}
        return [
            {"question": str(n), "math": n < 2, "reward_model": {"ground_truth": gold}} for n, gold in golds.items()
        ]

    table = pa.concat_tables(pa.Table.from_pylist(rows(start)) for start in range(0, 1000, 100))
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    assert read(tmp_path / "a.parquet", where="math=true") == [("0", "0"), ("1", "2")]


def test_a_large_json_file_is_refused_with_advice(monkeypatch):
    monkeypatch.setattr(sources, "MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match=r"save it as \.parquet, or as \.jsonl"):
        read(CASES / "pandas_columns.json")


@pytest.mark.timeout(30)  # at this size a quadratic reader would take hours
@pytest.mark.parametrize("piece", ["#", " ####", " ", "[", "\\boxed{"])
def test_a_million_of_anything_in_a_cell(tmp_path, piece):
    row = {"prompt": piece * 10**6 + "x", "answer": f"x{piece * 10**6}\n1"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert read(tmp_path / "a.jsonl")[0][1] == row["answer"]


def test_a_rendered_chat_keeps_its_earlier_turns(tmp_path):
    turns = [("system", "Be brief."), ("user", "x is 7"), ("assistant", "Noted."), ("user", "x + 1?")]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 8}))
    assert read(tmp_path / "a.jsonl") == [("user: x is 7\n\nassistant: Noted.\n\nx + 1?", "8")]


def test_rows_may_be_dialogues():
    assert [gold for _, gold in read(CASES / "rows_are_dialogues.json")] == ["42", r"\frac{3}{10}"]


@pytest.mark.parametrize(
    "table", ["question;answer\nq;1,125", "question;answer\nq;1.234,5", "question\tanswer\nq\t0,5"]
)
def test_a_comma_that_may_be_decimal_is_refused(tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(InputError, match=r"row 2 .* comma may be a decimal one"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize("column", ["answer", "options"])
@pytest.mark.parametrize("cell", ["{'text': [" + "1," * 10**6 + "]}", '{""text"": ' * 600 + "1" + "}" * 600], ids=len)
def test_a_huge_or_deep_cell_is_a_bad_row_in_little_memory(tmp_path, column, cell):
    last = f'q,"{cell}",\n' if column == "answer" else f'q,1,"{cell}"\n'
    (tmp_path / "a.csv").write_text("question,answer,options\n" + "q,1,\n" * 20 + last)
    tracemalloc.start()
    try:
        assert len(read(tmp_path / "a.csv")) == 20 and "row 22: a cell" in "".join(read.notes)
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()
