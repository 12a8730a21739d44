"""Tests that data files give the same problems however they were saved, or an error with the row and the cause."""

import csv
import io
import json
import pickle
import tempfile

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import notes_of, prepared, problems_and_notes, shared_file, tiny_config

from tango_fast.cli import main
from tango_fast.config.load import load_config
from tango_fast.config.schema import DataConfig
from tango_fast.errors import InputError
from tango_fast.records import Problem

PAIRS = [
    ("Is {x} <step>, or {{ y }}?", "025"),
    ('Say "½"; then\nstop', "1/2"),
    ("Trois × 333⅓?", "1,000"),
    ("N?", "NA"),
]
EXPECTED = [Problem(*pair) for pair in PAIRS]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def csv_text(delimiter=",", header=("question", "answer"), rows=PAIRS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        problems, read.notes = problems_and_notes(DataConfig(str(tmp_path / name), **settings))
        return list(problems)

    return read


TEXTS = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "a.json": json.dumps(ROWS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "a.csv": csv_text(),
    "a.TSV": csv_text("\t"),
    "semicolons.csv": "sep=;\n" + csv_text(";", (" Problem", "Final Answer ")),
    "title.csv": "My questions, with answers\n,\n\n" + csv_text(header=("QUESTION", "Answer")) + ",\n\n",
    "index.csv": csv_text(header=("", "question", "answer"), rows=[(n, *pair) for n, pair in enumerate(PAIRS)]),
    "joined.csv": csv_text(rows=PAIRS[:2]) + csv_text(rows=PAIRS[2:]),
}


@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_gives_the_same_problems(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for ending in ("\n", "\r\n", "\r"):
            assert read(name, TEXTS[name].replace("\n", ending).encode(encoding)) == EXPECTED, (encoding, ending)


def test_a_config_in_utf16_with_crlf_is_read(tmp_path):
    (tmp_path / "a.toml").write_bytes('[run]\r\nsteps = 3\r\n[data]\r\ntrain = ["é", "b"]\r\n'.encode("utf-16"))
    assert load_config(tmp_path / "a.toml").data.train == ("é", "b")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nq,1\nq,1,000\n", "row 3 has 3 cells under 2"),
        ("a.csv", "question,answer,\nq,1,000\n", "row 2 has 3 cells"),
        ("a.csv", "question,answer\nhalf of\na question,1\n", "row 2 has 1 cells"),
        ("a.csv", 'question,answer\nq,1\n"open,2\nq,3\n', "row 3: unexpected end"),
        ("a.csv", "question,answer,Answer\nq,1,2\n", "'answer' twice"),
        ("a.csv", "q,1\nr,2\n", "has no header"),
        (
            "a.csv",
            "question,answer\nq,1\ncafé,2\n".encode("cp1252"),
            r"is not UTF-8 or UTF-16 text (at b'question,answer\nq,1\ncaf\xe9')",
        ),
        ("a.jsonl", JSONL + '{"question": "q", "answer": 1, "answer": 2}', "row 5: an object names a field twice"),
        (
            "a.jsonl",
            JSONL + '{"question": "q", "answer": 1, "Answer": 2}',
            "row 5 has columns that differ only in case",
        ),
        ("a.jsonl", JSONL + "7", "row 5 is not an object"),
        ("a.jsonl", '{"question": "\\ud800", "answer": 1}', "row 1 holds half"),
        ("a.jsonl", '{"question": "q", "answer": ' + "[" * 70 + "]" * 70 + "}", "more than 64 deep"),
        ("a.json", "[" * 10**6, "more than 64 deep"),
        ("a.jsonl", "x" * (2**24 + 1), "row 1 is over 16,777,216 characters"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.xlsx", "PK", "not in a supported format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_or_ambiguous_files_are_refused(read, name, content, message):
    with pytest.raises(InputError, match=name) as refusal:
        read(name, content)
    assert message in str(refusal.value)


def chat(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


RENDERED = "Follow this.\n\nUser: 1 + 1?\nAssistant: 2\n\nUser: {}\nAssistant:"


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        ({"question": "Q", "answer": "4 + 1 = 5\n#### 1,000"}, "1,000"),
        ({"problem": "Q", "solution": r"So \boxed{1} or \boxed{\frac{1}{2}}."}, r"\frac{1}{2}"),
        ({"Problem": "Q", "Solution": r"\boxed{7}", "Answer": 27.0}, "27.0"),
        ({"question": "Q", "final_answer": ["2", 3]}, "2, 3"),
        ({"question": "Q", "answer": False}, "false"),
        ({"question": "Q", "answer": 0}, "0"),
        ({"messages": [*chat("Q"), {"role": "assistant", "content": "A"}], "answer": "1"}, "1"),
        ({"prompt": chat([{"type": "text", "text": "Q"}]), "reward_model": {"ground_truth": {"target": "70"}}}, "70"),
        ({"prompt": json.dumps(chat("Q")), "reward_model": '{"style": "rule", "ground_truth": "07"}'}, "07"),
        ({"prompt": chat("Q\n\nPresent the answer in LaTex format: \\boxed{Your answer}"), "answer": "1"}, "1"),
        ({"prompt": chat(RENDERED.format("Q\n")), "answer": "1"}, "1"),
        (
            {
                "prompt": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n",
                "answer": 1,
            },
            "1",
        ),
    ],
)
def test_every_layout_gives_the_question_and_the_answer(read, row, answer):
    assert read("a.jsonl", json.dumps(row)) == [Problem("Q", answer)]


def test_parquet_saved_data_sets_and_chosen_columns_are_read(tmp_path, read):
    import datasets

    question = "A says:\nUser: hello"  # Only `extra_info` shows where this question begins.
    row = {
        "prompt": chat(RENDERED.format(question)),
        "reward_model": {"ground_truth": "025"},
        "extra_info": {"question": question},
    }
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    problems, _ = problems_and_notes(DataConfig((str(tmp_path / "a.parquet"), str(tmp_path / "set"))))
    assert list(problems) == [Problem(question, "025"), *EXPECTED]
    rows = [{"Text": "Q", "answer": "no", "meta": {"Gold": n}, "kind": kind} for n, kind in enumerate("aba")]
    chosen = read("a.json", json.dumps(rows), question="text", answer="meta.gold", where="kind=a")
    assert chosen == [Problem("Q", "0"), Problem("Q", "2")] and "1 without kind=a (first: row 2)" in read.notes[0]


def test_duplicates_overlap_and_dropped_rows_are_counted(tmp_path, models):
    extra = [{"question": "n? ", "answer": 2}, {"question": "q", "answer": None}, {"question": "c" * 2000, "answer": 1}]
    (tmp_path / "train.jsonl").write_text(JSONL + "\n" + "\n".join(map(json.dumps, extra)))
    (tmp_path / "test.csv").write_text(csv_text(rows=PAIRS[:2]))
    files = f"data.train={tmp_path}/train.jsonl", f"data.held_out={tmp_path}/test.csv"
    job = prepared(
        tiny_config(tmp_path / "run", *files, f"generator.model={models['llama']}", "verifier.enabled=false")
    )
    notes = "\n".join(notes_of(job.config))
    assert list(job.problems) == [*EXPECTED, Problem("n?", "2")]
    assert "1 blank or a title (first: row 5), 1 with no answer (first: row 7)" in notes
    assert "1 repeat" in notes and "2 of them are also in" in notes and "1 of 6 problems exceed" in notes


def test_a_large_set_is_one_file_that_ranks_map(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "a.csv").write_text(csv_text(rows=[(f"{n} " + "x" * 1000, n) for n in range(5000)]))
    first, second = (problems_and_notes(DataConfig(str(tmp_path / "a.csv")))[0] for _ in range(2))
    assert first[4321].answer == "4321" and list(first.block.parent.iterdir()) == [first.block] == [second.block]
    pickled = pickle.dumps(first)
    assert len(pickled) < 200_000 and pickle.loads(pickled)[4321] == first[4321]


PUBLIC = {
    "aime2024/test.jsonl": 30, "aime2025/test.jsonl": 30, "amc2023/test.jsonl": 40, "cruxeval/test.jsonl": 800,
    "boardgameqa/test_sample.json": 300, "gsm8k/test.jsonl": 1319, "gsm8k/train_sample.jsonl": 300,
    "math500/test.jsonl": 500, "olympiadbench/test_sample.jsonl": 300, "relaid/aime2024.jsonl": 30,
    "relaid/amc2023.jsonl": 40, "relaid/eurus2_like.parquet": 50, "relaid/olympiadbench.jsonl": 300,
    "strategyqa/dev.json": 229, "tablebench/examples.jsonl": 54, "verl/aime2025_struct_gold.parquet": 30,
    "verl/deepscaler_sub.parquet": 1208,  # One more row has an empty reference answer.
}  # fmt: skip


@pytest.mark.parametrize("name", PUBLIC)
def test_data_show_on_the_public_files(name, capfd):
    main(["data", "show", str(shared_file(name))])
    out, err = capfd.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    assert (
        len(rows) == PUBLIC[name] and f"rows left out: {'1 with no answer' if 'deepscaler' in name else 'none'}" in err
    )
    assert all(len(row["answer"]) < 400 and "the final answer within" not in row["question"] for row in rows)


def test_solutions_without_reference_answers_are_not_read_as_problems():
    with pytest.raises(InputError, match="has the columns"):
        problems_and_notes(DataConfig(str(shared_file("processbench/gsm8k.json"))))
