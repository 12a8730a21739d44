"""Tests of the rule-based grader on labelled pairs of a reference answer and a response."""

import json
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CASES, graders_of, read_jsonl, shared_file

from tango_fast.cli import main
from tango_fast.grading.checks import check_response
from tango_fast.records import Grade, Problem

TOWER = r"\boxed{\dfrac{7^{\left(7^{\left(7^{\left(7^7\right)}\right)} - 2\right)} - 7}{12}}"
LABELLED_CASES = read_jsonl(CASES / "grading.jsonl") + read_jsonl(CASES / "grading_variants.jsonl")


@pytest.fixture(scope="module")
def graders():
    with graders_of(workers=1) as graders:
        yield graders


@pytest.mark.parametrize(
    ("reference", "response", "correct"),
    [
        ("1/2", r"<answer>\boxed{0.5}</answer>", True),
        ("1,000", r"\boxed{1000}", True),
        ("2/3", r"\boxed{\frac{2}{3} \approx 0.67}", True),
        ("2/3", r"\boxed{\frac{2}{3} \approx 0.69}", False),
        ("0.69", r"\boxed{\frac{2}{3} \approx 0.69}", False),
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
        ("2^{2023} - 1", r"\boxed{2^{2023} - 2}", False),
        ("2^{2023} - 2", r"\boxed{2(2^{2022} - 1)}", True),
        ("5", r"\boxed{5 \text{ million}}", False),
        ("5", r"\boxed{\text{at least } 5}", False),
        ("5", r"\boxed{5, 6}", False),
        (r"5 \text{ cm}^2", r"\boxed{5 \text{ square centimeters}}", True),
        (r"5 \text{ cm}^2", r"\boxed{5 \text{ cm}^3}", False),
        ("5 m", r"\boxed{5\,\mathrm{m}}", True),
        ("x = 1, y = 2", r"\boxed{(x, y) = (1, 2)}", True),
        ("x = 1, y = 2", r"\boxed{2, 1}", False),
        ("h(5) = 0", r"\boxed{h(6) = 0}", False),
        (r"x > 1 \text{ and } x < 3", r"\boxed{x > 1 \text{ or } x < 3}", False),
        (r"x \ne 2", r"\boxed{(-\infty, 2) \cup (2, \infty)}", True),
        ("|x|", r"\boxed{x}", False),
        ("R + r", r"\boxed{2r}", False),
        ("1:2:3", r"\boxed{1:3:2}", False),
        (r"0.\overline{3}", r"\boxed{1/3}", True),
        (r"\sin^2 x + \cos^2 x", r"\boxed{1}", True),
        (r"\sqrt[3]{-8}", r"\boxed{-2}", True),
        (r"\frac{3}{2}", r"\boxed{1½}", True),
        ("x^2 + 1", r"\boxed{1 + x²}", True),
        ("B", r"\boxed{\text{(B) } 23}", True),
        ("B", r"\boxed{\text{(B) or (C)}}", False),
        ("5", r"<think>It may be \boxed{5}, or", False),
        ("5", r"<think>It may be \boxed{5}.</think> I give up.", False),
        ("5", r"<think><step>So \boxed{5}.</step></think>", True),
    ],
)
def test_a_response_is_graded_against_the_reference_answer(graders, reference, response, correct):
    assert graders.grade(Problem("", reference), response).result().correct is correct


def test_an_answer_is_never_run(graders, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for answer in (code, rf"\text{{{code}}}", rf"\begin{{pmatrix}}\text{{{code}}}\end{{pmatrix}}"):
        assert not graders.grade(Problem("", "1"), rf"\boxed{{{answer}}}").result().correct
    assert not (tmp_path / "ran").exists()


def test_grading_works_from_a_thread_and_reports_each_status(graders):
    with ThreadPoolExecutor(1) as thread:
        grade = thread.submit(lambda: graders.grade(Problem("", "1/4"), r"\boxed{0.25}").result()).result()
    assert grade == Grade(True)
    assert graders.grade(Problem("", None), r"\boxed{1}").result() == Grade(False, "error")
    assert graders.grade(Problem("", "1"), "no box").result() == Grade(False, "no_answer")
    assert graders.grade(Problem("", "1/4"), r"\boxed{0.25}").result() == Grade(True)


def test_a_power_tower_is_simply_wrong(graders):
    assert graders.grade(Problem("", "29"), TOWER).result() == Grade(False)


def test_answers_that_never_return_do_not_drain_the_pool(tmp_path):
    (tmp_path / "own.py").write_text("def score(q, gold, response):\n    return gold == '1/2' or 7 ** 7 ** 7 ** 2\n")
    with graders_of(f"{tmp_path}/own.py:score", 2, 0.5, 1.0) as graders:
        towers = [graders.grade(Problem("", "29"), TOWER) for _ in range(3)]
        assert graders.grade(Problem("", "1/2"), r"\boxed{0.5}").result() == Grade(True)
        assert [tower.result() for tower in towers] == [Grade(False, "timeout")] * 3
        live_pids = [
            worker.process.pid for worker in graders._rewards._workers.values() if worker.process.poll() is None
        ]
        assert {resource.prlimit(pid, resource.RLIMIT_AS) for pid in live_pids} == {(2**30, 2**30)}


def run_grade_command(capfd, path, *overrides):
    """Run the `grade` command on a file, and return the rows that it prints."""
    main(["grade", str(path), *overrides])
    return [json.loads(line) for line in capfd.readouterr().out.splitlines()]


@pytest.mark.parametrize(("name", "misses"), [("reported", 0), ("pairs", 2)])
def test_no_wrong_answer_of_the_public_cases_is_accepted(capfd, name, misses):
    path = shared_file(f"grading/{name}.jsonl")
    pairs = zip(run_grade_command(capfd, path), read_jsonl(path), strict=True)
    disagreements = [case for grade, case in pairs if grade["correct"] != case["correct"]]
    assert sum(case["correct"] for case in disagreements) <= misses
    # The publisher's automatic score calls this one wrong, though the response boxes 4:30 p.m.
    assert {case["answer"] for case in disagreements if not case["correct"]} <= {r"\text{4:30 p.m.}"}


def is_accepted(case):
    """Return the grade that a case must get. A right answer that the grader cannot confirm has `accepted: false`."""
    return case.get("accepted", case["correct"])


@pytest.mark.parametrize("case", LABELLED_CASES, ids=lambda case: case["kind"])
def test_each_labelled_case_gets_its_grade(graders, case):
    assert graders.grade(Problem("", case["answer"]), case["response"]).result() == Grade(is_accepted(case))


@pytest.mark.parametrize("name", ["text", "strict", "strict_variants", "gold_is_label", "gold_is_value", "slow"])
def test_each_row_of_a_case_file_gets_its_label(capfd, name):
    cases = read_jsonl(CASES / f"grading_{name}.jsonl")
    grades = run_grade_command(capfd, CASES / f"grading_{name}.jsonl")
    assert [case for case, grade in zip(cases, grades, strict=True) if grade["correct"] != is_accepted(case)] == []
    assert {grade["status"] for grade in grades} <= {"graded", "no_answer"}


@pytest.mark.parametrize(
    "answer",
    [
        r"\binom{50000}{3} 2^{20000}",
        r"n! / 3^{12000}",
        r"(1/2)! \cdot 7^{9000}",
        "2^{20000}" + r"\sin x \ln x" * 200,
        "3^{12000}" + r"\sqrt[7]{x}" * 400,
    ],
    ids=lambda answer: answer[:20],
)
def test_a_function_beside_a_huge_number_is_wrong_within_the_time_limit(graders, answer):
    assert graders.grade(Problem("", r"\frac{1}{3^n}"), rf"\boxed{{{answer}}}").result() == Grade(False)


@pytest.mark.parametrize(
    ("reference", "answer", "within_one_percent"),
    [
        ("100", "101", True),
        ("100", "99", True),
        ("100", "101.01", False),
        ("-9.81", "-9.8", True),
        ("-9.81", "9.8", False),
        ("0", "0.001", False),
        (r"\infty", "10^{99}", False),
        (r"\pi", "3.14", True),
        ("6.022e23", r"6.0 \times 10^{23}", True),
        ("1.6e-19", r"1.7 \times 10^{-19}", False),
        (r"9.81 \text{ m/s}^2", r"9.8 \, \mathrm{m/s^2}", True),
        (r"9.81 \text{ m}", r"9.8 \text{ km}", False),
        (r"2000 \text{ J/K}", "2001 J/K", True),
        (r"12.34\%", r"12.3\%", True),
        ("0.1234", r"12.3\%", True),
        (r"\$1,234.56", r"\$1,235", True),
        (r"\$1,234.56", "€1,235", False),
        (r"\$1.234 \text{ million}", r"\$1.23 \text{ million}", True),
        ("1.234", r"1.23 \text{ million}", False),
        ("k = 0.351", r"k \approx 0.35", True),
        ("k = 0.351", "m = 0.35", False),
        ("x = 1.001, y = 2.001", "y = 2, x = 1", True),
        ("x = 1.001, y = 2.001", "x = 2, y = 1", False),
        ("(1.001, 2.001)", "(1, 2)", True),
        ("(1.001, 2.001)", "(2, 1)", False),
        ("x^{200}", "x^{201}", False),
        ("200x", "201x", False),
        ("2019-02-07", "2020-02-07", False),
        ("Feb 7, 2019", "Feb 7, 2020", False),
        ("7 March 2019", "7 March 2020", False),
        ("2019 AD", "2020 AD", False),
        ("12:58", "12:59", False),
        ("A1000", "A1001", False),
        ("007123", "007124", False),
        ("1000_2", "1001_2", False),
    ],
)
def test_a_tolerance_applies_to_numbers_only_and_is_off_by_default(reference, answer, within_one_percent):
    response = rf"\boxed{{{answer}}}"
    assert check_response(Problem("", reference), response, tolerance=0.01) is within_one_percent
    assert not check_response(Problem("", reference), response)


def test_the_tolerance_setting_reaches_the_grader(tmp_path, capfd):
    (tmp_path / "a.jsonl").write_text(json.dumps({"answer": "9.81", "response": r"\boxed{9.8}"}))
    assert run_grade_command(capfd, tmp_path / "a.jsonl", "grading.tolerance=0.01")[0]["correct"]
    assert not run_grade_command(capfd, tmp_path / "a.jsonl")[0]["correct"]


@pytest.mark.parametrize(
    ("returned", "grade"),
    [
        ("{'score': 0.67, 'correct': False}", (False, 0.67, "graded")),
        ("{'score': 0.3, 'correct': numpy.True_}", (True, 0.3, "graded")),
        ("{'score': 0.67, 'correct': None}", (True, 0.67, "graded")),
        ("{'score': 0.67, 'correct': 2}", (False, 0, "error")),
    ],
)
def test_a_reward_may_say_whether_it_is_correct(tmp_path, returned, grade):
    (tmp_path / "own.py").write_text(f"import numpy\ndef score(response):\n    return {returned}\n")
    with graders_of(f"{tmp_path}/own.py:score", 1) as graders:
        result = graders.grade(Problem("", ""), "").result()
    assert (result.correct, result.reward, result.status) == grade


def test_a_float_reference_answer_accepts_its_value(capfd):
    assert run_grade_command(capfd, CASES / "float_grade.parquet")[0]["correct"]


def test_the_grade_command_uses_a_custom_reward(tmp_path, capfd):
    (tmp_path / "own.py").write_text(
        "def score(question, answer, response):\n    return len(question) / len(response)\n"
    )
    (tmp_path / "a.csv").write_text("question,answer,response\nabc,1,wxyz\na,1,wxyz\na,1,\n")
    rows = run_grade_command(capfd, tmp_path / "a.csv", f"grading.reward={tmp_path}/own.py:score")
    assert [tuple(row.values()) for row in rows] == [
        (True, 0.75, "graded"),
        (False, 0.25, "graded"),
        (False, None, "error"),
    ]
