"""Tests of files that could be misread silently, each against the problems that it should give."""

import csv
import json
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import CASES, problems_and_notes, read_jsonl, shared_file

from tango_fast.config.schema import DataConfig
from tango_fast.data import files
from tango_fast.errors import InputError

SUMS = [("What is 2+2?", "4"), ("What is 3+3?", "6")]


def read(path, **settings):
    problems, read.notes = problems_and_notes(DataConfig(str(path), **settings))
    return [(problem.question, problem.answer) for problem in problems]


@pytest.mark.parametrize(
    "name", ["body_column.jsonl", "options_column.jsonl", "placeholder_gold.jsonl", "json_list_gold.parquet"]
)
def test_case_files_give_their_expected_problems(name):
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
def test_joined_quoted_and_exported_tables_are_read(name, expected):
    assert read(CASES / name) == expected


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"choices": ["x", "y"], "answer": 0}, "A"),
        ({"choices": {"label": ["A", "B"], "text": ["x", "y"]}, "answer": "B"}, "B"),
        ({"options": {"A": "x", "B": "y"}, "answer": "y"}, "y"),
    ],
)
def test_options_are_read_from_lists_and_structs(tmp_path, row, answer):
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Q"} | row))
    assert read(tmp_path / "a.jsonl") == [("Q\nA) x\nB) y", answer)]


def test_unescaped_latex_is_refused_and_rows_can_be_filtered_by_a_boolean(tmp_path):
    (tmp_path / "half.jsonl").write_text('{"question": "Half?", "answer": "\\frac12"}')
    for path in (CASES / "latex_unescaped.jsonl", tmp_path / "half.jsonl"):
        with pytest.raises(InputError, match=r"row 1 holds .* write each backslash twice"):
            read(path)
    assert read(CASES / "where_bool.jsonl", where="ok=true") == [("a?", "1")]


def test_dapos_request_for_a_format_is_removed():
    path = shared_file("verl/dapo_aime2024.parquet")
    raw_questions = [row["extra_info"]["raw_problem"].strip() for row in parquet.read_table(path).to_pylist()]
    assert [question for question, _ in read(path)] == raw_questions


def test_earlier_turns_are_kept_and_a_system_message_is_counted_or_kept(tmp_path):
    turns = [("system", "Use base 8."), ("user", "x is 7"), ("assistant", "Noted."), ("user", "x + 1?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages, "answer": 10}))
    assert read(tmp_path / "a.jsonl") == [("user: x is 7\n\nassistant: Noted.\n\nx + 1?", "10")]
    assert "warning: 1 rows" in read.notes[1]
    assert read(tmp_path / "a.jsonl", keep_context=True) == [
        ("Use base 8.\n\nuser: x is 7\n\nassistant: Noted.\n\nx + 1?", "10")
    ]


@pytest.mark.slow
def test_parquet_with_over_2_gib_of_nested_cells_is_read(tmp_path):
    def rows(start):
        answers = {n: str(2 * n) if n < 2 else "7" * 2_300_000 for n in range(start, start + 100)}
        return [
            {"question": str(n), "math": n < 2, "reward_model": {"ground_truth": answer}}
            for n, answer in answers.items()
        ]

    first, filler = (pa.Table.from_pylist(rows(start)) for start in (0, 100))
    table = pa.concat_tables([first, *[filler] * 9])  # The copies share their memory.
    parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    assert read(tmp_path / "a.parquet", where="math=true") == [("0", "0"), ("1", "2")]


def test_a_large_json_file_is_refused_with_advice(monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match=r"save it as \.parquet, or as \.jsonl"):
        read(CASES / "pandas_columns.json")


@pytest.mark.timeout(30)  # At this size, a quadratic reader would take hours.
@pytest.mark.parametrize("piece", ["#", " ####", " ", "[", "\\boxed{", "<a", "\n"])
def test_a_cell_with_a_million_repeats_is_read_in_linear_time(tmp_path, piece):
    row = {"prompt": piece * 10**6 + "x", "answer": f"x{piece * 10**6}\n1"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert read(tmp_path / "a.jsonl")[0][1] == row["answer"]


def test_a_rendered_chat_keeps_its_earlier_turns(tmp_path):
    turns = [("system", "Be brief."), ("user", "x is 7"), ("assistant", "Noted."), ("user", "x + 1?")]
    prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 8}))
    assert read(tmp_path / "a.jsonl") == [("user: x is 7\n\nassistant: Noted.\n\nx + 1?", "8")]


def test_rows_may_be_dialogues():
    assert [answer for _, answer in read(CASES / "rows_are_dialogues.json")] == ["42", r"\frac{3}{10}"]


@pytest.mark.parametrize(
    "table", ["question;answer\nq;1,125", "question;answer\nq;1.234,5", "question\tanswer\nq\t0,5"]
)
def test_a_comma_that_may_be_decimal_is_refused(tmp_path, table):
    (tmp_path / "a.csv").write_text(table)
    with pytest.raises(InputError, match=r"row 2 .* comma may be a decimal comma"):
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


@pytest.mark.parametrize(
    "answer", ["2,75", "So #### 2,75", "-0,125", "1234,567", "1.234,5", "12,5 %", "2,75 €", "9,81 m/s2", "1,5e-3"]
)
@pytest.mark.parametrize("delimiter", [",", "\t", "|"])
def test_a_table_whose_fractions_all_have_commas_is_refused(tmp_path, answer, delimiter):
    (tmp_path / "a.csv").write_text(f'question@answer\nq@3\nq@"{answer}"\nq@1.000'.replace("@", delimiter))
    with pytest.raises(InputError, match=r"row 3 .* comma may be a decimal comma"):
        read(tmp_path / "a.csv")


def test_thousands_and_lists_are_not_taken_for_decimal_commas(tmp_path):
    answers = ["2,125", "$114,200", "1,450,000", "1,000.5", "3, 5", "(3,5)", "1,-2", "3,5,7"]
    table = "question,answer\n" + "".join(f'q,"{answer}"\n' for answer in answers)
    (tmp_path / "a.csv").write_text(table.replace("1,000.5", "1"))
    assert len(read(tmp_path / "a.csv")) == len(answers) and "warning" not in "".join(read.notes)
    (tmp_path / "a.csv").write_text(table + 'q,"3,5"')
    assert [answer for _, answer in read(tmp_path / "a.csv")] == [*answers, "3,5"]
    assert "row 10 has the answer '3,5'" in read.notes[0] and "read as a list" in read.notes[0]


@pytest.mark.parametrize("title", ["Problem, set 3", "Question", "Prompt;May\nby the class\n", 'Query,5" nails,,'])
@pytest.mark.parametrize("need", ["required", "optional", "unread"])
def test_a_title_that_names_a_column_is_skipped(tmp_path, title, need):
    (tmp_path / "a.csv").write_text(f"{title}\nquestion,answer\nWhat is 2+2?,4\nWhat is 3+3?,6")
    problems, _ = problems_and_notes(DataConfig(str(tmp_path / "a.csv")), need)
    assert [(problem.question, problem.answer) for problem in problems] == SUMS


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("Problem, set 3\nquestion\nWhy?", [("Why?", "")]),
        ("Problem, set 3\nid,question,level\n1,Why?,2", [("Why?", "")]),
        ("Problem, solution\nid,question,answer\n1,Why?,2", [("Why?", "2")]),
        ("Problem, set 3\nquestion,option_a,option_b,answer\nWhy?,x,y,0", [("Why?\nA) x\nB) y", "A")]),
        ('question\n"Fill in:\n|problem|answer|\n|1|2|"', [("Fill in:\n|problem|answer|\n|1|2|", "")]),
    ],
)
def test_the_header_is_distinguished_from_a_title_and_from_a_cell(tmp_path, table, expected):
    (tmp_path / "a.csv").write_text(table)
    problems, _ = problems_and_notes(DataConfig(str(tmp_path / "a.csv")), "optional")
    assert [(problem.question, problem.answer) for problem in problems] == expected


def test_two_lines_that_may_each_be_the_header_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("Problem, set 3\nquestion,id\nWhy?,1")
    with pytest.raises(InputError, match="row 1 or row 2 may be its header"):
        problems_and_notes(DataConfig(str(tmp_path / "a.csv")), "unread")


def test_tables_are_in_the_question(tmp_path):
    rows = read_jsonl(CASES / "tables.jsonl")
    expected = [(f"{rows[0]['question']}\n\nTable: {rows[0]['tables'][0]}", "765.0"), ("What is 5% of 80?", "4.0")]
    with (tmp_path / "a.csv").open("w") as file:
        cells = ([row["question"], json.dumps(row["tables"]), row["ground_truth"]] for row in rows)
        csv.writer(file).writerows([list(rows[0]), *cells])
    assert read(CASES / "tables.jsonl") == read(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"problem": "Q", "table": "x|y"}, "Q\n\nTable: x|y"),
        ({"question": "Q", "table": [["é"]]}, 'Q\n\nTable: [["\\u00e9"]]'),  # Stored runs fingerprint this form.
        ({"prompt": "Q", "tables": ["x|y", "u|v"]}, "Q\n\nTable: x|y\n\nTable: u|v"),
        ({"query": "Q", "table": [["é", "y"]]}, 'Q\n\nTable: [["é", "y"]]'),
        ({"question": "Q", "context": ["One.", "Two."]}, "One. Two. Q"),
        ({"prompt": "Q | x | y", "table": {"columns": ["x", "y"]}}, "Q | x | y"),
        ({"question": "Q", "table": False, "tables": None}, "Q"),
    ],
)
def test_the_parts_of_a_question_are_joined_once(tmp_path, row, question):
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"answer": 1}))
    assert read(tmp_path / "a.jsonl") == [(question, "1")]


def test_a_prompt_that_ends_with_a_think_tag_gives_its_question():
    assert read(CASES / "prompt_opens_thinking.jsonl") == [("How many legs have 3 spiders?", "24")]


@pytest.mark.parametrize(
    ("column", "prompt"),
    [
        ("prompt", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("prompt", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nLet me solve this step by step.\n<think>"),
        ("question", "<|im_start|>user\nQ<|im_end|>\n"),
        ("prompt", "Be brief.\n\nUser:Q\nAssistant: <think>"),
        ("prompt", "User: Q\nAssistant: Let me solve this step by step.\n<think>"),
        ("prompt", "<\uff5cUser\uff5c>Q<\uff5cAssistant\uff5c><think>\n"),
        ("prompt", "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|><|start_header_id|>assistant"),
        ("prompt", "<bos><start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_a_rendered_prompt_gives_its_question_however_it_ends(tmp_path, column, prompt):
    (tmp_path / "a.jsonl").write_text(json.dumps({column: prompt, "answer": 1}))
    assert read(tmp_path / "a.jsonl") == [("Q", "1")]


def test_a_question_that_quotes_a_dialogue_is_unchanged(tmp_path):
    prompt = "User: Hello.\nAssistant: Hi.\nCount the letters in <div>"
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": prompt, "answer": 3}))
    assert read(tmp_path / "a.jsonl") == [(prompt, "3")]
