"""`distill` with the real client, against a local server that misbehaves."""

import json
import os
import re
import shutil
import signal
import threading
import time
from collections import Counter
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import exits_with, read_jsonl

from tango_fast.cli import main
from tango_fast.config_file import load_config
from tango_fast.data.load import load_examples

ROWS = 8
STEPS = "<step>a</step><step>b</step><step>c</step>"
ANSWER = "<answer>\\boxed{1}</answer>"
WHOLE = f"<think>{STEPS}</think>{ANSWER}"


class Handler(BaseHTTPRequestHandler):
    """`server.script` has, by row, a status to fail with, or what differs in the reply."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
        row = int(re.search(r"Row(\d+)", asked)[1])
        script = self.server.script.get(row, {})
        self.server.asked.append(json.loads(asked))
        script = script(json.loads(asked)) if callable(script) else script
        if isinstance(script, int):
            status, body = script, {"error": {"message": f"No: {self.headers['Authorization']}"}}
        elif "param" in script:
            status, body = 400, {"error": {"message": "No.", "code": "unsupported_parameter"} | script}
        else:
            self.server.answered.append(row)
            message = {"role": "assistant", "content": WHOLE} | script
            choice = {"finish_reason": message.pop("finish_reason", "stop"), "index": 0, "message": message}
            status, body = 200, {"choices": [choice]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.json").write_text(json.dumps([{"question": f"Row{n}", "answer": 1} for n in range(ROWS)]))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.answered, server.asked = {}, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def distill(server, *more):
    settings = ["data.train=rows.json", "run.dir=run", "generator.model=big", "distill.retries=0", "grading.workers=1"]
    main(["distill", "tiny", *settings, f"distill.endpoint=http://127.0.0.1:{server.server_port}/v1", *more])
    return read_jsonl("run/answers.jsonl")


def test_an_unfinished_reply_is_never_complete(server, caplog):
    server.script = {n: {"finish_reason": why} for n, why in enumerate(["content_filter", "abort", "error", None])}
    server.script |= {4: {"content": None, "reasoning": STEPS}, 5: {"refusal": "No."}, 6: {"finish_reason": "eos"}}
    assert distill(server)[1]["fault"] == "finish_reason: abort"
    assert "6 rows have no whole answer, such as row 1 (finish_reason: content_filter)" in caplog.text
    examples = load_examples(load_config("tiny", ["data.train=run/distilled.jsonl"]))
    assert [not example.truncated for example in examples] == [False] * 6 + [True] * 2
    for keep in ("well_formed", "right"):
        distill(server, f"distill.keep={keep}")
        assert [row["index"] for row in read_jsonl("run/distilled.jsonl")] == [6, 7]


def test_reasoning_is_kept(server, caplog):
    server.script = {
        0: {"reasoning_content": STEPS, "content": ANSWER},
        1: {"reasoning": "Hm.", "content": STEPS + ANSWER},
        2: {"reasoning": "Hm."},
    }
    rows = distill(server)
    assert rows[0]["response"] == f"<think>\n{STEPS}\n</think>\n{ANSWER}"
    assert rows[1]["response"] == f"<think>\nHm.\n</think>\n{STEPS}{ANSWER}"
    assert (rows[2]["response"], rows[2]["reasoning"]) == (WHOLE, "Hm.") and "their reasoning" in caplog.text
    assert all(row["well_formed"] and row["right"] for row in rows)


def test_refused_rows_are_recorded_and_passed_over(server):
    server.script = {0: 400, 1: 422, ROWS - 1: 400}
    rows = distill(server, "distill.concurrency=1", "distill.keep=well_formed")
    assert [row["index"] for row in rows if row.get("fault", "").startswith("refused")] == [0, 1, ROWS - 1]
    assert len(read_jsonl("run/distilled.jsonl")) == ROWS - 3


def test_a_row_that_breaks_the_server_in_two_runs_is_passed_over(server):
    server.script = {2: 500}
    with exits_with(1):
        distill(server)
    assert [row["truncated"] for row in distill(server)] == [n == 2 for n in range(ROWS)]


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_wrong_key_or_name_stops_the_run_every_time(server, capfd, status):
    server.script = dict.fromkeys(range(ROWS), status)
    for _ in range(2):
        with exits_with(1):
            distill(server)
    assert "did not answer row" in capfd.readouterr().err and not read_jsonl("run/answers.jsonl")


def test_no_answer_is_paid_for_twice(server):
    server.script = {1: 503}
    with exits_with(1):
        distill(server)
    assert len(server.answered) == len(read_jsonl("run/answers.jsonl")) > 0
    with Path("run/answers.jsonl").open("a") as file:
        file.write('{"index": 1, "rep')  # as a kill leaves it
    server.script = {}
    assert [row["response"] for row in distill(server)] == [WHOLE] * ROWS
    assert Counter(server.answered) == Counter(range(ROWS))


def test_a_changed_value_that_the_reward_reads_is_told(server, caplog):
    for bonus in (1, 22):
        Path("own.py").write_text(f"BONUS = {bonus}\ndef score(response):\n    return BONUS\n")
        shutil.rmtree("__pycache__", ignore_errors=True)
        distill(server, "grading.reward=own.py:score")
    assert "BONUS was 1 and is now 22" in caplog.text


def test_a_wrong_length_stops_the_run_and_all_is_asked_again_once_it_is_mended(server):
    server.script = dict.fromkeys(range(ROWS), lambda asked: 400 if asked["max_tokens"] > 100 else {})
    with exits_with(1):
        distill(server, "generator.max_response_tokens=200")
    assert [row["response"] for row in distill(server, "generator.max_response_tokens=100")] == [WHOLE] * ROWS


def test_a_reasoning_model_is_asked_in_its_own_terms(server):
    def reasoning(asked):
        return next(({"param": name} for name in ("max_tokens", "temperature", "top_p") if name in asked), {})

    server.script = dict.fromkeys(range(ROWS), reasoning)
    assert all(row["right"] for row in distill(server)) and "max_completion_tokens" in server.asked[-1]


def test_nothing_is_sent_after_sigterm(server):
    def stop_and_fail(_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
        return 500

    server.script = {1: stop_and_fail}
    with exits_with(143):
        distill(server, "distill.concurrency=1", "distill.retries=5")
    assert len(server.asked) == 2 and len(read_jsonl("run/answers.jsonl")) == 1


@pytest.mark.parametrize("login", ["", "me:SECRET%21@"])
@pytest.mark.parametrize("status", [400, 401])
def test_no_secret_is_stored_or_shown(server, monkeypatch, capfd, caplog, login, status):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET")
    server.script = {0: status}
    secrets = [f"distill.endpoint=http://{login}127.0.0.1:{server.server_port}/v1", "engine.vllm.hf_token=SECRET"]
    with exits_with(1) if status == 401 else nullcontext():
        distill(server, *secrets, "engine.vllm.some_config.api_key=SECRET")
    with exits_with(2):
        distill(server, "distill.endpoint=me:SECRET@host")
    main(["report", "run"])
    shown = [*capfd.readouterr(), caplog.text, *(path.read_text() for path in Path("run").rglob("*") if path.is_file())]
    assert "No: " in "".join(shown) and not re.search("SECRET|bWU6U0VDUkVU", "".join(shown))
