import json
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import read_jsonl, shared_file

from tango_fast.cli import main
from tango_fast.config import GradingConfig
from tango_fast.grading.pool import Graders
from tango_fast.records import Grade
from tango_fast.runtime.trace import Trace

TOWER = r"\boxed{\dfrac{7^{\left(7^{\left(7^{\left(7^7\right)}\right)} - 2\right)} - 7}{12}}"


@pytest.fixture(scope="module")
def graders():
    with closing(Graders(GradingConfig(workers=1), Trace())) as graders:
        yield graders


@pytest.mark.parametrize(
    ("gold", "response", "correct"),
    [
        ("1/2", r"<answer>\boxed{0.5}</answer>", True),
        ("1,000", r"\boxed{1000}", True),
        ("025", r"\boxed{25}", True),
        ("18", r"\boxed{\$18}", True),
        (r"$\sqrt{8}$", r"\boxed{2\sqrt{2}}", True),
        ("3", r"\boxed{3}, or rather \boxed{4}", False),
        ("3", "The answer is 3.", False),
        ("3", r"\boxed{}", False),
        ("1, 2", r"\boxed{2} and \boxed{1}", True),
        ("1, 2", r"\boxed{2}", False),
        ("cat", r"\boxed{\text{cat}}", True),
        ("cat", r"\boxed{act}", False),
        (r"\text{Evelyn}", r"\boxed{Evelyn}", True),
        ("false", r"\boxed{\text{No}}", True),
        (r"2^{-80}", r"\boxed{\frac{1}{2^{80}}}", True),
        (r"1 + 2^{-80}", r"\boxed{1 + 2^{-81}}", False),
        (r"(1, 10^{-30})", r"\boxed{(1, 10^{-31})}", False),
        (r"\frac{x}{5^{40}}", r"\boxed{\frac{x}{5^{41}}}", False),
        ("0.0000001", r"\boxed{0.0000002}", False),
        (r"3 \times 10^{-9}", r"\boxed{0.000000003}", True),
        ("1/3", r"\boxed{0.333333}", True),
        ("-2.5", r"\boxed{-2 1/2}", True),
        ("1", r"\boxed{2 1/2}", False),
        ("12 3/4", r"\boxed{12.75}", True),
        (r"6\sqrt{5}", r"\boxed{6\sqrt(5)}", True),
        ("6:30", r"\boxed{2:10}", False),
        ("4:30", r"\boxed{04:30}", True),
        (r"4:30 \text{ p.m.}", r"\boxed{4:30 AM}", False),
        ("3:4", r"\boxed{\frac{3}{4}}", True),
        (r"\pm 2", r"\boxed{-2}", False),
        ("k=1, 2", r"\boxed{1} or \boxed{2}", True),
        ("(2, 5]", r"\boxed{2 < t \le 5}", True),
        ("(2, 5]", r"\boxed{2 < t < 5}", False),
        ("7", r"\boxed{F(20, 19) = 7}", True),
        ("7", r"\boxed{F(7, 7) = 8}", False),
    ],
)
def test_answers(graders, gold, response, correct):
    assert graders.submit(gold, response).result().correct is correct


def test_an_answer_is_never_run(graders, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (code, rf"\text{{{code}}}", rf"\begin{{pmatrix}}\text{{{code}}}\end{{pmatrix}}"):
        assert not graders.submit("1", rf"\boxed{{{answer}}}").result().correct
    assert not (tmp_path / "ran").exists()


def test_grading_works_from_a_thread_and_errors_are_told_apart(graders):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: graders.submit("1/4", r"\boxed{0.25}").result()).result() == Grade(True)
    assert graders.submit(None, r"\boxed{1}").result() == Grade(False, "error")
    assert graders.submit("1", "no box").result() == Grade(False, "no_answer")
    assert graders.submit("1/4", r"\boxed{0.25}").result() == Grade(True)


def test_power_towers_do_not_drain_the_pool():
    with closing(Graders(GradingConfig(workers=2, timeout=2.0, memory_gib=1.0), Trace())) as graders:
        towers = [graders.submit("29", TOWER) for _ in range(3)]
        assert graders.submit("1/2", r"\boxed{0.5}").result() == Grade(True)
        assert [tower.result() for tower in towers] == [Grade(False, "timeout")] * 3
        living = [worker.process.pid for worker in graders._workers.values() if worker.process.poll() is None]
        assert {resource.prlimit(pid, resource.RLIMIT_AS) for pid in living} == {(2**30, 2**30)}


def graded(capfd, path, *overrides):
    main(["grade", str(path), *overrides])
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


@pytest.mark.parametrize(("name", "misses"), [("reported", 0), ("pairs", 4)])
def test_the_public_cases_with_no_wrong_answer_accepted(capfd, name, misses):
    path = shared_file(f"grading/{name}.jsonl")
    found = [
        (row["correct"], truth["correct"]) for row, truth in zip(graded(capfd, path), read_jsonl(path), strict=True)
    ]
    assert (True, False) not in found and found.count((False, True)) <= misses


def test_a_users_own_reward(tmp_path, capfd):
    (tmp_path / "own.py").write_text(
        "def score(question, answer, response):\n    return len(question) / len(response)\n"
    )
    (tmp_path / "a.csv").write_text("question,answer,response\nabc,1,wxyz\na,1,wxyz\na,1,\n")
    rows = graded(capfd, tmp_path / "a.csv", f"grading.reward={tmp_path}/own.py:score")
    assert [tuple(row.values()) for row in rows] == [
        (True, 0.75, "graded"),
        (False, 0.25, "graded"),
        (False, 0, "error"),
    ]
