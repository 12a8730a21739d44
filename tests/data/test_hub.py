"""Tests of Hub data sets, which the real `datasets` loads from a local server that imitates the Hub."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet
from support import problems_and_notes

from tango_fast.config.schema import Config, DataConfig
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_examples
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import load_cases

COMMIT = "a" * 40


def parquet_bytes(**row):
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist([row]), file)
    return file.getvalue()


REPOSITORIES = {
    "openai/gsm8k": {
        "README.md": b"---\nconfigs:\n- config_name: main\n  data_files:\n"
        b"  - {split: train, path: train-*}\n  - {split: test, path: test-*}\n---\n",
        "train-0.parquet": parquet_bytes(question="train", answer="#### 1", response="So."),
        "test-0.parquet": parquet_bytes(question="test", answer="#### 2", response="So."),
    },
    "tasksource/Boardgame-QA": {
        f"{split}.parquet": parquet_bytes(example=split, label="proved", response="So.")
        for split in ("train", "valid", "test")
    },
    "HuggingFaceH4/MATH-500": {"test.jsonl": b'{"problem": "a", "answer": 7}\n{"problem": "b", "answer": 1.10}\n'},
    "someone/sums": {"train.csv": b"question,answer\na,007\nb,1.10\n", "test.csv": b"question,answer\nc,08\n"},
}


class FakeHub(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.match(r"(/api)?/datasets/([^/]+/[^/]+)/?(\w*)/?[^/]*/?(.*)", unquote(urlsplit(self.path).path))
        is_api, name, action, file = match.groups() if match else ("", "", "", "")
        files = REPOSITORIES.get(name, {})
        body = None
        if not is_api:
            body = files.get(file)
        elif action != "tree":
            body = json.dumps({"id": name, "sha": COMMIT}).encode()
        elif not file:
            body = json.dumps([{"type": "file", "path": path, "size": 1, "oid": path} for path in files]).encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", url + "/datasets/{repo_id}/resolve/{revision}/{path}")
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "downloads")
        for uses_other_host in ("USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"):
            monkeypatch.setattr(datasets.config, uses_other_host, False)
        yield
        server.shutdown()


def read_answers(source):
    problems, read_answers.notes = problems_and_notes(DataConfig(source))
    return [problem.answer for problem in problems]


@pytest.mark.parametrize("name", ["gsm8k", "boardgameqa"])
def test_a_named_source_trains_on_its_train_split_and_scores_its_test_split(name):
    config = Config().with_overrides({"data.train": name, "data.held_out": name, "eval.benchmarks": name})
    problems, notes = problems_and_notes(config.data)
    assert [problem.question.split()[0] for problem in (*problems, *load_examples(config))] == ["train", "train"]
    assert [case.problem.question.split()[0] for case in load_cases(config, RequiredColumns())] == ["test"]
    assert notes[-1] == f"0 of them are also in the held-out {name}"


def test_training_on_a_source_that_has_only_a_test_split_is_warned_of():
    assert read_answers("math500") == ["7", "1.10"]
    assert "warning: HuggingFaceH4/MATH-500 has no train split, so training gets its test split" in read_answers.notes


def test_text_files_keep_their_spelling_also_without_a_network(monkeypatch):
    assert read_answers("someone/sums") == ["007", "1.10"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_answers("someone/sums@train+test") == ["007", "1.10", "08"]


def test_a_subset_a_split_or_a_slice_can_be_named():
    assert read_answers("openai/gsm8k:main@test") == read_answers("gsm8k:openai/gsm8k:main@test") == ["2"]
    assert len(read_answers("someone/sums@train[:1]")) == 1 and "may reformat numbers" in read_answers.notes[0]
    with pytest.raises(InputError, match="not a data set that loads"):
        read_answers("someone/sums@dev")
