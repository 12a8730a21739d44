"""Tests that folders and compressed files are read like plain files, and that a split is never chosen silently."""

import bz2
import gzip
import json
import lzma
import re
import tracemalloc
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet
from support import logged, problems_and_notes

from tango_fast.cli import main
from tango_fast.config.schema import Config, DataConfig
from tango_fast.data import files
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_examples, load_solutions, read_problems
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import load_cases

COMPRESS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def save(path, *answers):
    """Write a row for each answer, in the format of the path. Each question is the file's name."""
    rows = [{"question": path.name, "answer": answer, "response": "So."} for answer in answers]
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in path.suffixes:
        parquet.write_table(pa.Table.from_pylist(rows), path)
    elif ".csv" in path.suffixes:
        path.write_text("\n".join(["question,answer,response", *(",".join(row.values()) for row in rows)]))
    else:
        path.write_text(json.dumps(rows) if ".json" in path.suffixes else "\n".join(map(json.dumps, rows)))
    path.write_bytes(COMPRESS.get(path.suffix, bytes)(path.read_bytes()))
    return path


def save_files(folder, names):
    for name in names.split():
        save(folder / name, "1")


def read(source, field="question"):
    problems, read.notes = problems_and_notes(DataConfig(str(source)))
    return [getattr(problem, field) for problem in problems]


def eval_questions(source):
    config = Config().with_overrides({"eval.benchmarks": str(source)})
    return [case.problem.question for case in load_cases(config, RequiredColumns())]


@pytest.mark.parametrize("name", ["data/train.csv", "p.csv.gz", "a/b/p.jsonl.xz", "p.json", "b.parquet"])
def test_answers_in_a_folder_keep_their_spelling(tmp_path, name):
    save(tmp_path / name, "007", "1.10")
    assert read(tmp_path, "answer") == ["007", "1.10"]


def test_shards_of_different_types_keep_their_own(tmp_path):
    save(tmp_path / "a.parquet", 2.5)
    save(tmp_path / "b.parquet", "007", "1.10")
    save(tmp_path / "c.parquet", 3)
    assert read(tmp_path, "answer") == ["2.5", "007", "1.10", "3"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("algebra.parquet geometry.parquet test.parquet", r"test.parquet, whose name gives a split, and .*algebra"),
        ("train.csv extra.csv", "split is unclear"),
        ("problems.jsonl dev/a.jsonl", "split is unclear"),
        ("problems.jsonl testset.jsonl", "split is unclear"),
        ("train.csv train_and_test.csv", "split is unclear"),
        ("dev.csv test.csv", r"has the splits \['validation', 'test'\]: name the one to read"),
        ("p.csv p.parquet", "may be copies"),
        ("p.jsonl p.jsonl.gz", "may be copies"),
        ("a.jsonl b.jsonl.zst", "b.jsonl.zst is not in a supported format"),
        ("notes.txt", "holds no data files"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, message):
    save_files(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.parquet", "test.parquet"),
        ("train/a.csv", "test/b.csv"),
        ("math_train2.jsonl", "math-eval.jsonl.gz"),
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "gsm8k:"])
def test_training_gets_the_train_split_and_evaluation_the_test_split(tmp_path, train, test, prefix):
    save_files(tmp_path, f"{train} {test} val.csv")
    source = f"{prefix}{tmp_path}"
    config = Config(data=DataConfig(source))
    train, test = (name.rpartition("/")[2] for name in (train, test))
    assert read(source) == [train] and "of which train is read" in read.notes[0]
    examples = [*load_examples(config), *load_solutions(config, RequiredColumns())]
    assert [example.question for example in examples] == [train, train]
    assert eval_questions(source) == [test]
    assert eval_questions(f"{source}@validation") == ["val.csv"] and read(f"{source}@train+test") == [train, test]
    assert "0 of them are also in" in problems_and_notes(DataConfig(source, held_out=source))[1][-1]


def test_a_saved_dataset_dict_has_splits_too(tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {split: Dataset.from_dict({"question": [split], "answer": ["007"]}) for split in ("test", "train")}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path) == ["train"] and eval_questions(tmp_path) == read(tmp_path / "test") == ["test"]
    with pytest.raises(InputError, match=f"name the one to read, as in {re.escape(str(tmp_path))}@SPLIT"):
        read(f"{tmp_path}@dev")
    with pytest.raises(InputError, match="name the one to read"):  # `solve --file` and `grade` have no default split.
        list(read_problems(str(tmp_path), DataConfig()))


def test_a_card_defines_the_subsets_and_splits(tmp_path):
    save_files(tmp_path, "hard/a.csv easy/held.csv")
    save(tmp_path / "easy/a.csv", "007")
    easy = "[{split: train, path: easy/a.csv}, {split: test, path: easy/held.csv}]"
    configs = f"- {{config_name: easy, data_files: {easy}}}\n- {{config_name: hard, data_files: hard/a.csv}}"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}\n---\n")
    assert read(f"{tmp_path}:easy", "answer") == ["007"] and eval_questions(f"{tmp_path}:easy") == ["held.csv"]
    with pytest.raises(InputError, match="name a subset"):
        read(tmp_path)


def test_other_files_and_a_lone_test_split_are_reported(tmp_path):
    save_files(tmp_path, "test.csv README.md _SUCCESS .cache/a.json __MACOSX/b.csv dataset_info.json more.xlsx")
    assert read(tmp_path) == ["test.csv"]
    assert f"warning: 1 files in {tmp_path} have an unsupported format and are skipped, such as more.xlsx" in read.notes
    assert f"warning: {tmp_path} has no train split, so training gets its test split" in read.notes


def test_an_error_in_a_folder_names_its_file_and_row(tmp_path):
    save(tmp_path / "a.csv", "1", "2.5")
    second = tmp_path / "b.jsonl.gz"
    for line, message in (
        ('{"q": "x", "a": 1}', "has the columns"),
        (r'{"question": "\frac12", "answer": 1}', "holds"),
    ):
        second.write_bytes(gzip.compress(line.encode()))
        with pytest.raises(InputError, match=f"row 1 of {second} {message}"):
            read(tmp_path)
    second.unlink()
    (tmp_path / "c.tsv").write_text("question\tanswer\nq\t2,75")
    with pytest.raises(InputError, match=r"row 2 of .*c\.tsv .* may be a decimal comma"):
        read(tmp_path)


def test_options_are_resolved_in_the_split_that_is_read(tmp_path):
    for split, answer in (("train", "0"), ("test", "y")):
        (tmp_path / f"{split}.csv").write_text(f"question,option_a,option_b,answer\nQ,x,y,{answer}")
    with logged() as notes:
        assert read(tmp_path, "answer") == ["A"] and eval_questions(tmp_path) == ["Q\nA) x\nB) y"]
    assert "are values" in notes[-1]


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("kind", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_compressed_file_is_read_and_a_damaged_one_refused(tmp_path, kind, compression):
    answers = [f"{n:03}" for n in range(300)]
    path = save(tmp_path / f"a::[1]{kind}{compression}", *answers)
    assert read(path, "answer") == answers
    intact = path.read_bytes()
    for damaged in (intact[:-20], intact[:-40] + bytes(20) + intact[-20:], b"question,answer\nq,1\n"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"is damaged or cannot be read|is not readable Parquet"):
            read(path)


def test_compressed_files_in_grade_and_eval(tmp_path, capfd):
    path = tmp_path / "sums.csv.gz"
    path.write_bytes(gzip.compress("question,answer,response\r\n½?,0.5,\\boxed{0.5}".encode("utf-16")))
    main(["grade", str(path)])
    assert json.loads(capfd.readouterr().out)["correct"]
    (case,) = load_cases(Config().with_overrides({"eval.benchmarks": str(path)}), RequiredColumns())
    assert (case.benchmark, case.problem.question) == ("sums", "½?")


def test_a_zip_is_refused_since_it_may_hold_several_files(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        for name in ("a.csv", "b.csv"):
            archive.writestr(name, "question,answer\nq,1")
    with pytest.raises(InputError, match=r"plain or compressed as \.gz"):
        read(tmp_path / "a.csv.zip")


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [("a.json.gz", b"[", "over 128 MiB"), ("a.jsonl.gz", b"[", "over 128 MiB"), ("a.csv.gz", b"x", "characters long")],
)
def test_the_size_limits_apply_to_the_decompressed_file(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b" " * 2**20) * 2048)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < files.MAX_JSON_BYTES
    finally:
        tracemalloc.stop()
