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
from tango_fast.config.load import load_config
from tango_fast.config.schema import DistillConfig
from tango_fast.data.load import load_examples

ROWS = 8
STEPS = "<step>a</step><step>b</step><step>c</step>"
ANSWER = "<answer>\\boxed{1}</answer>"
WHOLE = f"<think>{STEPS}</think>{ANSWER}"


class Handler(BaseHTTPRequestHandler):
    """`server.script` has, by row, a status to fail with, a (status, body, headers), or what differs in the reply."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
        row = int(re.search(r"Row(\d+)", asked)[1])
        script = self.server.script.get(row, {})
        self.server.asked.append(json.loads(asked))
        script = script(json.loads(asked)) if callable(script) else script
        self.server.paths.add(self.path)
        headers = {}
        if isinstance(script, tuple):
            status, body, headers = script
        elif isinstance(script, int):
            status, body = script, {"error": {"message": f"No: {self.headers['Authorization']}"}}
        elif "param" in script:
            status, body = 400, {"error": {"message": "No.", "code": "unsupported_parameter"} | script}
        else:
            self.server.answered.append(row)
            message = {"role": "assistant", "content": WHOLE} | script
            usage = {"usage": message.pop("usage")} if "usage" in message else {}
            choice = {"finish_reason": message.pop("finish_reason", "stop"), "index": 0, "message": message}
            status, body = 200, {"choices": [choice]} | usage
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # The default of 5 would drop some of 16 connections that come at once.


def write_rows(count, **columns):
    Path("rows.json").write_text(json.dumps([{"question": f"Row{n}", "answer": 1} | columns for n in range(count)]))


def error(status, message, headers=None, **fields):
    return status, {"error": {"message": message} | fields}, headers or {}


def gemini_error(status, message, *details):
    return status, [{"error": {"code": status, "message": message, "details": details}}], {}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(ROWS)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.answered, server.asked, server.paths = {}, [], [], set()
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
    assert "6 rows have no complete answer, such as row 1 (finish_reason: content_filter)" in caplog.text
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


def usage(prompt, response):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": response}}


def test_tokens_are_counted_once_across_a_resume_and_a_regrade(server, caplog):
    server.script = {n: usage(1000, n) for n in range(ROWS)} | {3: 400}
    distill(server)
    assert "the teacher used 7,000 prompt and 25 response tokens\n" in caplog.text
    server.script[3] = usage(1000, 3)
    rows = distill(server, write_reward("False"), "--allow-changes")
    assert "the teacher used 8,000 prompt and 28 response tokens\n" in caplog.text
    assert [row["response_tokens"] for row in rows] == list(range(ROWS)) and len(server.answered) == ROWS


def test_tokens_that_the_server_does_not_count_are_called_unknown(server, caplog):
    distill(server)
    assert "the teacher used an unknown number of tokens; an answer has no count if" in caplog.text
    shutil.rmtree("run")
    server.script = dict(enumerate([usage(9, 2), usage(0, 0), usage(9, None), usage("many", 1), {"usage": "?"}]))
    assert ["prompt_tokens" in row for row in distill(server)] == [True] + [False] * 7
    assert "9 prompt and 2 response tokens, plus an unknown number for 7 of the answers" in caplog.text


def test_progress_is_shown_while_an_answer_is_awaited(server, caplog, monkeypatch):
    monkeypatch.setattr("tango_fast.runtime.status.PROGRESS_SECONDS", 0.1)

    def answer_once_progress_is_shown(_):
        deadline = time.monotonic() + 60
        while "7 of 8 answers" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        return {}

    server.script = {n: usage(10, 1) for n in range(ROWS)} | {0: answer_once_progress_is_shown}
    distill(server)
    assert re.search(r"7 of 8 answers, 70 prompt and 7 response tokens, \d+ s left", caplog.text)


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


def test_a_changed_reward_grades_the_saved_answers_again_once_that_is_allowed(server, caplog):
    Path("own.py").write_text("BONUS = 1\ndef score(response):\n    return BONUS\n")
    distill(server, "grading.reward=own.py:score")
    Path("own.py").write_text("BONUS = 0\ndef score(response):\n    return BONUS\n")
    with exits_with(2):
        distill(server, "grading.reward=own.py:score")
    assert all(row["right"] for row in read_jsonl("run/answers.jsonl"))
    distill(server, "grading.reward=own.py:score", "--allow-changes")
    assert {row["right"] for row in read_jsonl("run/answers.jsonl")} == {False}
    assert "grading.reward has changed, in BONUS" in caplog.text


def test_a_wrong_length_stops_the_run_and_all_is_asked_again_once_it_is_fixed(server):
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


@pytest.mark.slow
def test_a_limit_of_eight_requests_a_second_is_waited_out_with_default_settings(server):
    served, lock = Counter(), threading.Lock()

    def limited(_):
        with lock:
            second = int(time.monotonic())
            served[second] += 1
            return {} if served[second] <= 8 else error(429, "Rate limit reached.", {"retry-after-ms": "20"})

    write_rows(48)
    server.script = dict.fromkeys(range(48), limited)
    assert len(distill(server, f"distill.retries={DistillConfig.retries}")) == len(server.answered) == 48


@pytest.mark.parametrize(
    "reply",
    [
        error(429, "Slow down.", {"retry-after-ms": "1"}),
        error(429, "Slow down.", {"Retry-After": "0"}),
        error(429, "Slow down.", {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
        error(429, "Slow down. Please try again in 6ms."),
        error(200, "Slow down.", {"retry-after-ms": "1"}, code=429),
        gemini_error(429, "Slow down. You exceeded your current quota.", {"retryDelay": "0.01s"}),
    ],
)
def test_waits_that_the_server_names_are_not_counted(server, caplog, reply):
    server.script = {0: lambda _: reply if len(server.asked) < 10 else {}}
    assert all(row["right"] for row in distill(server, "distill.concurrency=1"))
    assert caplog.text.count("Slow down.") == 1


def test_a_limit_with_no_named_wait_is_waited_out_while_another_request_is_served(server):
    turned_away = threading.Event()

    def slow(_):
        turned_away.wait()
        time.sleep(0.3)
        return {}

    def limited(_):
        turned_away.set()
        return {} if 0 in server.answered else error(429, "Too many concurrent requests.")

    write_rows(2)
    server.script = {0: slow, 1: limited}
    assert [row["right"] for row in distill(server)] == [True, True]


@pytest.mark.parametrize(
    ("reply", "retries", "requests"),
    [
        (error(429, "Out of credit.", {"retry-after-ms": "1"}, code="insufficient_quota"), 6, 1),
        (gemini_error(429, "Out of credit.", {"quotaId": "GenerateRequestsPerDay"}, {"retryDelay": "0s"}), 6, 1),
        (error(429, "Out of credit."), 1, 2),
    ],
)
def test_a_quota_that_does_not_return_stops_the_run_with_its_cause(server, capfd, reply, retries, requests):
    server.script = {2: reply}
    with exits_with(1):
        distill(server, "distill.concurrency=1", f"distill.retries={retries}")
    last = capfd.readouterr().err.splitlines()[-1]
    assert "Out of credit." in last and "raise its quota" in last and "model's name" not in last
    assert len(server.asked) == 2 + requests and len(read_jsonl("run/answers.jsonl")) == 2


@pytest.mark.parametrize("status", [143, 1])
def test_a_signal_or_another_rows_failure_ends_a_long_wait(server, status):
    def end(_):
        time.sleep(0.3)
        return 401 if status == 1 else os.kill(os.getpid(), signal.SIGTERM) or {}

    write_rows(2)
    server.script = {0: error(429, "Tomorrow.", {"Retry-After": "86400"}), 1: end}
    with exits_with(status):
        distill(server)
    assert len(server.asked) == 2


BOTH = "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
TOP_P = "Input validation error: `top_p` must be > 0.0 and < 1.0"
TOO_LONG = error(400, "'max_tokens' or 'max_completion_tokens' is too large for 'The temperature of a seed is'")


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("seed", gemini_error(400, 'Invalid JSON payload received. Unknown name "seed": Cannot find field.')),
        ("seed", (422, {"detail": [{"loc": ["body", "seed"], "msg": "Extra inputs are not permitted"}]}, {})),
        ("top_p", error(400, BOTH)),
        ("top_p", (422, {"error": TOP_P, "error_type": "validation"}, {})),
        ("temperature", error(400, "Provider returned error", metadata={"raw": "Temperature is fixed."})),
    ],
)
def test_a_refused_parameter_is_dropped_with_one_warning(server, caplog, name, reply):
    server.script = dict.fromkeys(range(ROWS), lambda asked: reply if name in asked else {})
    assert all(row["right"] for row in distill(server, "distill.concurrency=2"))
    assert {"seed", "top_p", "temperature", "max_tokens"} - server.asked[-1].keys() == {name}
    assert len(server.asked) <= ROWS + 2
    assert caplog.text.count("the teacher refuses") == caplog.text.count(f"the teacher refuses {name} (status 4") == 1


@pytest.mark.parametrize("reply", [TOO_LONG, error(429, "Request too large for this model on tokens per min")])
def test_a_rows_own_refusal_drops_no_parameter(server, caplog, reply):
    server.script = {0: reply, 3: reply}
    rows = distill(server, "distill.concurrency=1")
    assert [row["index"] for row in rows if "too large" in row.get("fault", "")] == [0, 3]
    assert {"seed", "top_p", "temperature", "max_tokens"} <= server.asked[-1].keys()
    assert "the teacher refuses" not in caplog.text


@pytest.mark.parametrize(
    "reply",
    [
        gemini_error(400, "First line.\nThe true cause."),
        (422, {"error": "The true cause."}, {}),
        (400, "<h1>\n\x1b[31mThe true cause.</h1>", {}),
        error(200, "The true cause."),
    ],
)
def test_the_servers_reason_is_shown(server, capfd, reply):
    server.script = dict.fromkeys(range(ROWS), reply)
    with exits_with(1):
        distill(server)
    shown = capfd.readouterr().err
    assert "The true cause." in shown and "\x1b" not in shown


@pytest.mark.parametrize("path", ["/v1", "/v1/", "/v1/chat/completions"])
def test_a_query_is_sent_but_neither_shown_nor_stored(server, capfd, caplog, path):
    query = "api-version=1&code=SECRET%2Fa%3D"
    server.script = {0: error(400, f"Over 8192 tokens at ?{query}, with SECRET/a=")}
    rows = distill(server, f"distill.endpoint=http://127.0.0.1:{server.server_port}{path}?{query}")
    assert server.paths == {f"/v1/chat/completions?{query}"} and "8192" in rows[0]["fault"]
    stored = [file.read_text() for file in Path("run").rglob("*") if file.is_file()]
    assert "SECRET" not in "".join([*capfd.readouterr(), caplog.text, *stored])


def test_an_at_sign_in_the_query_shows_no_part_of_it():
    config = load_config("tiny", ["distill.endpoint=http://127.0.0.1/v1?key=a@SECRET"])
    assert "SECRET" not in config.without_secrets().distill.endpoint


def write_reward(fails):
    Path("own.py").write_text(f"def score(question, response):\n    assert not ({fails})\n    return 1\n")
    shutil.rmtree("__pycache__", ignore_errors=True)
    return "grading.reward=own.py:score"


@pytest.mark.parametrize("role", ["generator", "verifier"])
def test_a_failed_reward_call_is_no_grade(server, caplog, role):
    write_rows(ROWS, **({"response": WHOLE} if role == "verifier" else {}))
    rows = distill(server, write_reward("question == 'Row1'"), f"distill.role={role}")
    assert [row["right"] for row in rows] == [None if n == 1 else True for n in range(ROWS)]
    assert not rows[1].get("agrees") and "grading.reward failed or timed out on 1 answers" in caplog.text


@pytest.mark.parametrize("count", [ROWS, 80])
def test_a_reward_that_mostly_fails_stops_the_run_and_loses_no_answer(server, capfd, count):
    write_rows(count)
    with exits_with(1):
        distill(server, write_reward("question != 'Row0'"))
    assert "grading.reward failed" in capfd.readouterr().err and not Path("run/distilled.jsonl").exists()
    assert len(read_jsonl("run/answers.jsonl")) == len(server.answered) < 80
    rows = distill(server, write_reward("False"))
    assert [(row["response"], row["right"], row.get("failed")) for row in rows] == [(WHOLE, True, None)] * count
    assert Counter(server.answered) == Counter(range(count))
