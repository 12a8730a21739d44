"""One call of a user's function never fails another, and what it prints or raises is safe to show."""

import json
import sys
from contextlib import closing
from pathlib import Path

import pytest
from support import exits_with, graders_of

from tango_fast import InputError
from tango_fast.cli import main
from tango_fast.config.schema import Config
from tango_fast.grading.graders import Graders
from tango_fast.records import Problem
from tango_fast.runtime.redaction import describe_user_error, redact


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def statuses(source, calls=100, **settings):
    """Grade the responses "0", "1", … in one process, and return the status of each one that was not graded."""
    Path("own.py").write_text("import asyncio, os, sys, time\n" + source)
    with graders_of("own.py:score", workers=1, **settings) as graders:
        grades = [future.result() for future in [graders.grade(Problem("", ""), str(n)) for n in range(calls)]]
    assert all(grade.reward == n for n, grade in enumerate(grades) if grade.known)
    return {n: grade.status for n, grade in enumerate(grades) if not grade.known}


@pytest.mark.parametrize(
    ("mischief", "status"),
    [
        ("while True: pass", "timeout"),
        ("await asyncio.sleep(1000)", "timeout"),
        ("raise asyncio.CancelledError", "error"),
        ("sys.exit(1)", "error"),
        ("os._exit(1)", "error"),
    ],
)
def test_one_async_call_fails_alone(mischief, status):
    source = f"""
async def score(response):
    await asyncio.sleep(0.01)
    if response == "40":
        {mischief}
    return int(response)
"""
    assert statuses(source, timeout=0.5) == {40: status}


@pytest.mark.parametrize(("slots", "turns", "hanging"), [(2, 1, []), (1, 2, [30]), (2, 1, [0, 1, 2])])
def test_waiting_for_the_users_own_rate_limit_is_no_timeout(slots, turns, hanging):
    source = f"""
limit = asyncio.Semaphore({slots})
async def score(response):
    for _ in range({turns}):
        async with limit:
            await asyncio.sleep(1000 if int(response) in {hanging} else {0.03 * slots / turns})
    return int(response)
"""
    assert statuses(source, calls=40, timeout=0.5) == dict.fromkeys(hanging, "timeout")  # All 40 need 1.2 seconds.


def test_async_calls_that_all_hang_all_time_out():
    source = "async def score(response):\n    await asyncio.sleep(1000)\n"
    assert statuses(source, timeout=0.2) == dict.fromkeys(range(100), "timeout")


@pytest.mark.parametrize("value", ["-sys.float_info.max", "10**400", "1e30", "float('nan')", "None"])
def test_a_reward_that_cannot_be_trained_on_is_a_failed_call(value):
    assert statuses(f"def score(response):\n    return {value} if response == '1' else int(response)\n", 3) == {
        1: "error"
    }


def test_a_process_that_cannot_start_again_fails_its_calls():
    source = """
assert not os.path.exists("down"), "the judge is down"
def score(response):
    if response == "2":
        open("down", "w").close()
        time.sleep(1000)
    return int(response)
"""
    assert statuses(source, calls=50, timeout=1) == {2: "timeout"} | dict.fromkeys(range(3, 50), "error")


def test_an_edit_of_a_helper_module_does_not_reach_a_process_that_starts_later():
    Path("signs.py").write_text("SIGN = 1\n")
    source = """
def score(response):
    import signs
    if response == "1":
        open("signs.py", "w").write("SIGN = -1\\n")
        os._exit(1)
    return signs.SIGN * int(response)
"""
    assert statuses(source, calls=4) == {1: "error"}


def test_a_local_package_can_still_read_its_own_files():
    Path("mine").mkdir()
    Path("mine/one.txt").write_text("1")
    Path("mine/__init__.py").write_text(
        "from importlib.resources import files\nONE = int(files('mine').joinpath('one.txt').read_text())\n"
    )
    source = "import mine\ndef score(response):\n    return os._exit(1) if response == '0' else mine.ONE\n"
    assert statuses(source, calls=2) == {0: "error"}  # The second process imports the recorded package.


@pytest.mark.parametrize(
    ("key", "parameters"),
    [
        *(("generator.step_style", names) for names in ("text, question", "text, answer=None", "text, row", "a, b, c")),
        *(("verifier.verdict", names) for names in ("text, label", "text, ground_truth=None", "a, b, c")),
        *(("verifier.reward", names) for names in ("final, logprobs", "final, response=None", "a, b, c")),
    ],
)
def test_a_function_that_names_an_argument_which_it_would_not_get_is_refused(key, parameters):
    Path("own.py").write_text(f"def read({parameters}):\n    return None\n")
    config = Config().with_overrides({key: "own.py:read"})
    with (
        pytest.raises(InputError, match=f"may ask only for .*check {key}"),
        closing(Graders(config, config.hooks)),
    ):
        pass


def test_what_a_reward_prints_or_raises_reaches_only_stderr_and_as_plain_text(capfd, caplog):
    Path("own.py").write_text(
        "import os\nprint('loading')\ndef score(response):\n    print(response)\n    os.system('echo from a child')\n"
        "    if 'bad' in response:\n        raise ValueError(response)\n    return 1\n"
    )
    rows = [{"answer": "1", "response": f"{word} \x1b[2J\x9b31m"} for word in ("good", "bad")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["grade", "rows.jsonl", "grading.reward=own.py:score"])
    out, err = capfd.readouterr()
    assert list(map(json.loads, out.splitlines())) == [
        {"correct": True, "reward": 1.0, "status": "graded"},
        {"correct": False, "reward": None, "status": "error"},
    ]
    assert "good" in err and "from a child" in err and "ValueError: bad" in caplog.text
    assert not {"\x1b", "\x9b"} & set(err + caplog.text)


def test_a_key_that_only_the_function_knows_is_not_printed_or_quoted(capfd, caplog):
    source = """
TOKEN = "first hidden"
HEADERS = {"Authorization": "second hidden"}
class Judge:
    def __init__(self):
        self.api_key = "third/hidden"
    def __call__(self, response):
        print("using", TOKEN, HEADERS)
        raise OSError("no route to /third%2Fhidden/")
score = Judge()
"""
    assert statuses(source, calls=1) == {0: "error"}
    shown = capfd.readouterr().err + caplog.text
    assert "using $TOKEN" in shown and "/$api_key/" in shown and "hidden" not in shown


def test_a_key_in_an_error_on_import_is_not_shown(capfd):
    Path("own.py").write_text("API_KEY = 'open sesame'\nraise OSError(f'{API_KEY} was refused')\n")
    with exits_with(2):
        main(["grade", "rows.jsonl", "grading.reward=own.py:score"])
    assert "OSError: $API_KEY was refused" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("401 for http://judge/v1?api-version=1&code=abc now", "401 for http://judge/v1?*** now"),
        ("Max retries with url: /v1/score?sig=abc (Caused by", "Max retries with url: /v1/score?*** (Caused by"),
        ("postgres://ann:hun/ter2@db/x", "postgres://***@db/x"),
        ("{'Authorization': 'Bearer abc.def-ghi'}", "{'Authorization': 'Bearer ***'}"),
        ("{'api_key': 'abcdefgh'}", "{'api_key': '***'}"),
        ("Incorrect key sk-proj-abc_defghi.", "Incorrect key ***."),
        ("GET /hooks/a1B2c3D4e5F6g7H8i9J0k/send", "GET /hooks/***/send"),
        ("GET /bot/quite-a-long-phrase/send", "GET /bot/$JUDGE/send"),
        ("GET /hooks/123e4567-e89b-12d3-a456-426614174000", "GET /hooks/***"),
        ("login with pw12 failed", "login with $DB_PASSWORD failed"),
        ("KeyError: 'target_word_of_the_row' in /usr/lib/x.py", "KeyError: 'target_word_of_the_row' in /usr/lib/x.py"),
        ("What is x? It is y = 2", "What is x? It is y = 2"),
    ],
)
def test_secrets_are_redacted_and_the_rest_stays(monkeypatch, text, shown):
    monkeypatch.setenv("JUDGE", "quite-a-long-phrase")
    monkeypatch.setenv("DB_PASSWORD", "pw12")
    assert redact(text) == shown


def test_a_missing_column_is_still_named():
    try:
        key = "target_word"
        {}[key]
    except KeyError:
        assert describe_user_error(sys.exception()) == "KeyError: 'target_word'"
