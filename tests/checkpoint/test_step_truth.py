"""Tests of `eval.step_labels`, of the metrics that reveal a gamed verifier, and of `audit`."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from support import ROOT, completion, exits_with, read_jsonl, tiny_config

import tango_fast
from tango_fast.cli import main
from tango_fast.commands.audit import estimate_step_labels
from tango_fast.commands.startup.trained import config_for
from tango_fast.config.schema import Config
from tango_fast.data.columns import RequiredColumns
from tango_fast.evaluation.cases import load_cases
from tango_fast.evaluation.step_truth import StepConfusion, step_estimates, step_scores
from tango_fast.grading.graders import StepLabellers
from tango_fast.records import (
    Attempt,
    Episode,
    Grade,
    ParsedSolution,
    Problem,
    Solution,
    StepPlan,
    StepResult,
    UpdateStats,
    Verdict,
    Verification,
)
from tango_fast.reporting.health import GamingDetector
from tango_fast.reporting.metrics import learning_metrics
from tango_fast.text.parsing import parse_solution

LETTERS = f"eval.step_labels={ROOT}/examples/step_labels.py:labels"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_scores_of_steps():
    confusions = [
        StepConfusion.of((True, False, None, False), (True, False, False, True)),
        StepConfusion.of((True, True, True), (False, True, True)),
        StepConfusion.of((False, True), None),  # The verification was unreadable.
    ]
    assert step_scores(confusions) == pytest.approx({"step_f1": 2 / 5, "step_balanced_accuracy": (4 / 5 + 1 / 3) / 2})
    undefined = {"step_f1": None, "step_balanced_accuracy": None}
    assert step_scores([StepConfusion(right_passed=3)]) == step_scores([]) == undefined
    few, many = (step_estimates(confusions * count)["step_f1"] for count in (10, 1000))
    assert few[1] < many[1] < 2 / 5 < many[2] < few[2]


def test_a_function_that_fails_hangs_or_dies_costs_only_its_own_labels():
    Path("own.py").write_text("""if True:
    import os, time, numpy
    def labels(question, row, steps):
        if question == "hangs": time.sleep(60)
        if question == "dies": os._exit(1)
        odd = {"short": [True], "words": ["yes", "no"], "nothing": None, "array": numpy.array([True, False])}
        return odd[question] if question != "sound" else [step == row["good"] or None for step in steps]""")
    config = Config().with_overrides({"eval.step_labels": "own.py:labels", "grading.timeout": 1.0})
    questions = ["sound", "hangs", "dies", "raises", "short", "words", "nothing", "array", "sound"]
    row = json.dumps({"row": {"good": "a"}})
    solution = parse_solution("<step> a </step><step>b</step>", "tags")
    solutions = [(Problem(question, "", row), solution) for question in questions]
    with closing(StepLabellers(config)) as labellers:
        assert labellers.label(solutions) == [(True, None), *[None] * 6, (True, False), (True, None)]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def labels(steps): return 1 / 0", "ZeroDivisionError"),
        ("def labels(steps): return [True] * (len(steps) + 1)", r"returned \d labels for \d steps"),
        ("def labels(steps, oracle): pass", "it takes oracle"),
    ],
)
def test_a_function_that_cannot_work_is_refused_before_any_model_loads(capfd, code, message):
    Path("own.py").write_text(code)
    with exits_with(2):
        main(["train", "tiny", "eval.step_labels=own.py:labels", "generator.model=./absent"])
    assert re.search(rf"{message}.*eval\.step_labels|eval\.step_labels.*{message}", capfd.readouterr().err)


def test_a_file_of_solutions_may_label_every_step():
    row = {"problem": "Q", "steps": ["a", "b", "c"], "label": 1, "step_labels": [True, False, True]}
    config = Config().with_overrides({"eval.benchmarks": "processbench:rows.jsonl"})
    Path("rows.jsonl").write_text(json.dumps(row))
    assert load_cases(config, RequiredColumns())[0].labels == (True, False, True)
    for wrong in ({"label": -1}, {"step_labels": [True, False]}):
        Path("rows.jsonl").write_text(json.dumps(row | wrong))
        with pytest.raises(tango_fast.InputError, match=r"row 1: .*step_labels"):
            load_cases(config, RequiredColumns())


def test_the_metrics_that_reveal_gaming():
    def attempt(correct, steps, judgements, final):
        sample = completion([1] * 4)
        verifications = (Verification(sample, "", Verdict(judgements, final, 1.0)),) if steps else ()
        solution = Solution(sample, ParsedSolution(""), tuple(range(steps)), 1.0)
        return Attempt(solution, Grade(float(correct)), sample.tokens if steps else None, verifications)

    attempts = (
        attempt(True, 2, (True, True), True),
        attempt(False, 4, (True, False, False, False), True),
        attempt(False, 2, None, False),
        attempt(False, 0, None, None),
    )
    episode = Episode(0, Problem("", ""), completion([1]).tokens, attempts)
    result = StepResult(StepPlan(1, "generator", 4, 1, 0.1), [episode], UpdateStats(*[0] * 12), {"generator": 0}, {})
    expected = {"solution_steps": 2, "wrong_pass_rate": 0.5, "unverifiable": 0.5, "step_reward": (1 - 0.5) / 4}
    assert expected.items() <= learning_metrics(result).items()


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ({"solution_steps": 3}, "steps where they had"),
        ({"unverifiable": 0.8}, "cannot be verified"),
        ({"wrong_pass_rate": 0.9}, "wrong solutions pass"),
        ({"wrong_pass_rate": 0.9, "accuracy": 0.5}, None),
        ({"solution_steps": 3, "step_reward": -0.4}, None),
        ({"unverifiable": 0.8, "step_reward": -0.4}, "cannot be verified"),
        ({"unverifiable": 0.3, "step_reward": -0.4}, None),
        ({}, None),  # More steps are right, but no complete solution is yet.
    ],
)
def test_the_warning_of_gaming_also_across_a_resume(end, expected):
    start = {"step_reward": -0.4, "accuracy": 0.02, "solution_steps": 8, "unverifiable": 0.05, "wrong_pass_rate": 0.1}
    end = start | {"step_reward": 0.1} | end
    rows = [
        {key: start[key] + (end[key] - start[key]) * n / 19 for key in start} | {"step": n + 1, "role": "generator"}
        for n in range(20)
    ]
    warnings = [message for _, message in GamingDetector(rows[:-1]).warnings(rows[-1])]
    assert [expected in message for message in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(("run", "first_warned"), [("shrinks", 11), ("overflows", 25), ("learns", None)])
def test_the_warning_of_gaming_on_recorded_runs(run, first_warned):
    """The recordings are the generator steps of the runs in docs/results.md, "A gamed verifier"."""
    columns = json.loads(Path(__file__).with_name("gaming_runs.json").read_text())[run]
    rows = [dict(zip(columns, row, strict=True), role="generator") for row in zip(*columns.values(), strict=True)]
    watch = GamingDetector([])
    assert next((row["step"] for row in rows for _ in watch.warnings(row)), None) == first_warned


@pytest.mark.parametrize(
    ("worth", "correct", "labels"),
    [
        ((0.2, 0.0, 0.0), True, (True, True)),
        ((0.3, 0.5, 0.0, 0.0), False, (True, False, None)),
        ((0.3, 0.0, 0.0), False, (False, None)),
        ((0.0, 0.0, 0.5, 0.0), False, (True, True, False)),  # An earlier step could reach what a later one did.
        ((0.0, 0.0, 0.0), False, (None, None)),
        ((0.5, None, 0.0), False, (None, None)),
        ((0.5, 0.5, 0.5), False, (True, True)),
    ],
)
def test_labels_from_the_worth_of_steps(worth, correct, labels):
    assert estimate_step_labels(worth, correct) == labels


@pytest.mark.slow
def test_training_with_step_labels_and_its_audit(capfd):
    questions = ["frog fish crab", "zebra lamb cloud", "apple leaf taxi", "wolf moth duck", "pizza king bell"]
    answers = {question: "".join(word[-1] for word in question.split()) for question in questions}
    rows = [{"question": question, "answer": answer, "gold": answer} for question, answer in answers.items()]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def by_row(row, steps):
        return [step[-1] == row["gold"][n] for n, step in enumerate(steps)] if "frog" not in row["question"] else 1 / 0

    shared = ["data.train=rows.jsonl", "data.answer=answer", "schedule.mode=serial", "run.processes=2"]
    shared += ["algorithm.problems=5", "log.samples=5"]
    tango_fast.train(tiny_config("plain", *shared, "run.steps=3"))
    tango_fast.train(tiny_config("labelled", *shared, "run.steps=3"), step_labels=by_row)
    for role in ("generator", "verifier"):
        plain, labelled = (Path(run, role, "model.safetensors").read_bytes() for run in ("plain", "labelled"))
        assert plain == labelled
    identities = [json.loads(Path(run, "run.json").read_text())["identity"] for run in ("plain", "labelled")]
    assert identities[0] == identities[1]  # The function may therefore be added on a resume.
    assert config_for("labelled").eval.step_labels == ""

    samples = read_jsonl("labelled/samples.jsonl")
    for row in read_jsonl("labelled/metrics.jsonl"):
        labelled = [sample for sample in samples if sample["step"] == row["step"] and sample["step_labels"]]
        expected = step_scores([StepConfusion.of(sample["step_labels"], sample["judgements"]) for sample in labelled])
        assert expected.items() <= row.items() and row["step_label_errors"] >= 1
    # The labels from every rank are matched with the right solutions.
    for sample in (sample for sample in samples if sample["step_labels"]):
        steps = re.findall("<step>(.*?)</step>", sample["solution"])
        assert sample["step_labels"] == [step[-1] == char for step, char in zip(steps, sample["answer"], strict=False)]
    assert "eval.step_labels failed" in Path("labelled/warnings.jsonl").read_text()

    main(["report", "labelled"])
    page = Path("labelled/report.html").read_text()
    misjudged = sum(
        label != judged
        for sample in samples
        for label, judged in zip(sample["step_labels"] or [], sample["judgements"] or [], strict=False)
    )
    assert page.count('"tag misjudged"') == misjudged > 0 and "Step F1 on the training batch" in page

    capfd.readouterr()
    main(["audit", "labelled", "builtin:letters", LETTERS, "--problems", "80", "--out", "audit", "--json"])
    metrics = json.loads(capfd.readouterr().out)["figures"]
    assert metrics["estimate_against_labels"]["step_balanced_accuracy"][0] > 0.85
    estimated, low, high = metrics["verifier_against_estimate"]["step_balanced_accuracy"]
    assert 0.5 < low < estimated < high
    # The interval leaves out the estimate's own errors, so it need not hold the true value.
    assert estimated == pytest.approx(metrics["verifier_against_labels"]["step_balanced_accuracy"][0], abs=0.1)
    assert all(len(row["worth"]) == len(row["step_labels"]) + 1 for row in read_jsonl("audit/solutions.jsonl"))
    main(["audit", "labelled", "--problems", "3", "--continuations", "2"])  # This uses the run's own problems.
    assert capfd.readouterr().out.startswith("3 solutions")
