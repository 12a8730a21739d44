"""Tests that a multiple-choice answer resolves to the correct option, or is refused with a remedy that works."""

import json
from dataclasses import replace

import pytest
from support import CASES, problems_and_notes

from tango_fast.cli import main
from tango_fast.config.schema import Config, DataConfig
from tango_fast.data.columns import RequiredColumns
from tango_fast.data.load import load_examples, load_solutions
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import load_cases
from tango_fast.grading.checks import check_response

SHAPES = ["triangle", "square", "hexagon"]


def read(path, **settings):
    problems, read.notes = problems_and_notes(DataConfig(str(path), **settings))
    return list(problems)


@pytest.fixture
def save(tmp_path):
    def save(rows):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps({"question": "Q"} | row) + "\n" for row in rows))
        return tmp_path / "a.jsonl"

    return save


def choice_rows(options, *references):
    return [{"options": options, "answer": reference} for reference in references]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("place.csv", 3, [("B", "B) square"), ("A", "A) circle")]),
        ("numbers_place.jsonl", 4, [("C", "C) 42"), ("A", "A) 25")]),
        ("lettered_place.jsonl", 3, [("B", "(B) square"), ("A", "A. circle")]),
        ("gold_is_value.jsonl", 4, [("1", "A) 1"), ("17", "C) 17")]),
        ("letter_columns.jsonl", 4, [("2", "A) 2"), ("72", "D) 72")]),
        ("from_one.jsonl", 3, [("A", "A) triangle"), ("C", "C) hexagon")]),
        ("named_in_question.jsonl", 3, [("C", "C) 41")]),
        ("numpy_list.csv", 3, [("B", "B) square")]),
        ("option_columns.csv", 3, [("B", "B) square")]),
        ("label_column.jsonl", 3, [("B", "B) 25")]),
    ],
)
def test_training_and_evaluation_read_the_same_options_and_answers(name, options, expected):
    problems = read(CASES / f"choice_{name}")
    for problem, (reference, line) in zip(problems, expected, strict=True):
        lines = problem.question.split("\n")[1:]
        assert problem.answer == reference and line in lines and len(lines) == options
    config = Config().with_overrides({"eval.benchmarks": str(CASES / f"choice_{name}")})
    assert [case.problem for case in load_cases(config, RequiredColumns())] == problems


@pytest.mark.parametrize(
    ("rows", "references"),
    [
        (choice_rows(SHAPES, 1.0, "0", 2), "BAC"),
        (choice_rows(SHAPES, "(b)", "C) hexagon", r"\text{A}"), "BCA"),
        (choice_rows(SHAPES, "B", "hexagon"), ["B", "hexagon"]),
        (choice_rows(SHAPES, "A, C", "B"), ["A, C", "B"]),
        (choice_rows(["$0.50$", "$2$"], 0.5, 2), ["0.5", "2"]),
        # The value B is replaced by its label, because it would be read as the second option.
        (choice_rows(["B", "O", "A"], "B", "O"), ["A", "O"]),
        (choice_rows(["x", None, "z"], 0, 2), "AC"),
        (choice_rows({"label": ["1", "2", "3"], "text": SHAPES}, 1, 2), "12"),
        (choice_rows("a ) 38 , b ) 27.5 , c ) none", "b"), "b"),
        (choice_rows("[36 40 42]", 0, 2), "AC"),
        ([*choice_rows(SHAPES, 0), *choice_rows(None, 1)], "A1"),
        ([{"choice1": "x", "choice2": "y", "label": 2}], "B"),
        ([{"A": "red", "B": "blue", "C": "green", "answer": 0}], "A"),
    ],
)
def test_answers_resolve_in_every_format(save, rows, references):
    assert [problem.answer for problem in read(save(rows))] == list(references)


@pytest.mark.parametrize(
    ("options", "reference", "right", "wrong"),
    [
        (SHAPES, "B", ["B", "b", r"\text{(B) square}", r"\text{Square}"], ["A", "hexagon", "B) hexagon", "A, B"]),
        (SHAPES, "square", ["B", "(B)", "square"], ["C", "triangle", "square or hexagon"]),
        (["7", r"\frac{15}{2}", "8"], "B", ["7.5", "x = 15/2", "B) 7.5"], ["7", "B) 8", "7.6"]),
        (["20 cm", "30 cm"], "20", ["A", "20", r"20 \text{ cm}"], ["B", r"20 \text{ km}"]),
        (["Tt", "TT", "tt"], "tt", ["C", "tt"], ["A", "Tt", "TT"]),
        # A value that is another option's label could mean either.
        (["B", "O", "A"], "(A)", ["(A)", "A) B"], ["A", "B", "C", "(B)", "(B) B"]),
        (["A", "B", "C"], "B", ["B", "(B)"], ["A"]),
        (["a", "c", "b"], "(B)", ["B", "c"], ["b"]),
        ({"label": ["1", "2", "3"], "text": ["3", "7", "1"]}, "(1)", ["(1)"], ["1", "3", "2"]),
        # A value that equals two options is ambiguous too, unless it is written exactly like one of them.
        (["1/2", "2/4", "3"], "A", ["A", "1/2"], ["2/4", "0.5"]),
        (["5", "5", "6"], "A", ["A"], ["5", "B"]),
        (["2, 5, 9", "9, 5, 2"], "A", ["2,5,9"], ["9,5,2", "5, 2, 9"]),
        (["x", "y", "z", "A and C"], "D", ["D", r"\text{A and C}", r"\text{(D) A and C}"], ["A"]),
        (["x", "y", "z", "A and C"], "A, C", ["AC", "C, A"], ["D", "A", "x", "ABC"]),
        ([*SHAPES, "kite"], "BD", ["B, D", "D and B", "BD"], ["B", "square", "B, C, D", "B or D"]),
    ],
)
def test_the_right_option_counts_by_label_or_value_in_training_and_evaluation(save, options, reference, right, wrong):
    path = save(choice_rows(options, reference))
    (case,) = load_cases(Config().with_overrides({"eval.benchmarks": str(path)}), RequiredColumns())
    for problem in (*read(path), case.problem):
        assert [answer for answer in right + wrong if check_response(problem, rf"\boxed{{{answer}}}")] == right


def test_a_tolerance_chooses_an_option_only_where_one_is_near(save):
    (problem,) = read(save(choice_rows(["100", "101", "200"], "A")))
    answers = ["99.5", "100", "100.5", "101", "B"]
    accepted = [answer for answer in answers if check_response(problem, rf"\boxed{{{answer}}}", tolerance=0.01)]
    assert accepted == ["99.5", "100"]


def test_options_are_shown_once_and_zero_counts_as_an_option(save):
    with_options = "Which? (A) 0 (B) 1 (C) 2"
    rows = [{"question": question, "A": 0, "B": 1, "C": 2, "answer": "A"} for question in (with_options, "Q")]
    assert [problem.question for problem in read(save(rows))] == [with_options, "Q\nA) 0\nB) 1\nC) 2"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (
            choice_rows(SHAPES, 1, 2),
            "may be indices from 0 or indices from 1, and in row 1, '1' would be option B or A",
        ),
        (choice_rows([3, 0, 1], 0, 1), "may be values or indices from 0"),
        (choice_rows(["2 cm", "3 cm", "1 cm"], 1, 3), "may be values or indices from 1"),
        (choice_rows([2, 0, 7], *[0, 2] * 10, 1), "may be indices from 0 or values"),
        (choice_rows(["B", "A"], "A"), "may be labels or values"),
        (choice_rows(SHAPES, 0, 3), "1 as indices from 0, 1 as indices from 1"),
        (choice_rows(SHAPES, "kite"), "in row 1, 'kite' matches none"),
    ],
)
def test_ambiguous_answers_are_refused_and_the_remedy_works(save, rows, cause):
    with pytest.raises(InputError, match=r"label in brackets, such as \(B\)") as refusal:
        read(save(rows))
    assert cause in str(refusal.value)
    assert {problem.answer for problem in read(save([row | {"answer": "(B)"} for row in rows]))} == {"B"}


def test_coefficients_are_not_read_as_options(save):
    with pytest.raises(InputError, match=r"do not show whether those are options.*data\.question"):
        read(CASES / "not_choices.jsonl")
    (bare,) = read(CASES / "not_choices.jsonl", question="question")
    assert (bare.question, bare.answer) == ("How many real roots has x^2 - 5x + 6?", "2")
    for row in ({"a": 1, "b": -5, "c": 6, "answer": 30}, {"a": 2, "b": 4, "answer": 2}):
        (problem,) = read(save([row]))
        assert (problem.question, problem.answer) == ("Q", str(row["answer"]))


def test_a_single_answer_that_matches_no_option_is_left_out(save):
    assert len(read(save(choice_rows(SHAPES, *[0, 1, 2] * 4, 7)))) == 12
    assert "row 13: its answer '7' matches no option" in "".join(read.notes)


@pytest.mark.parametrize(("options", "reference"), [(["Ab", "AB", "aB"], "AB"), (["Co", "CO", "C"], "CO")])
def test_a_value_names_the_option_of_the_same_case(save, options, reference):
    *_, problem = read(save([*choice_rows(SHAPES, "square", "Hexagon"), *choice_rows(options, reference)]))
    answers = [*options, "(A)", "(B)"]
    assert [answer for answer in answers if check_response(problem, rf"\boxed{{{answer}}}")] == [reference, "(B)"]


@pytest.mark.parametrize(("options", "reference"), [(["Tt", "TT"], "tt"), (["2 cm", "2 m"], "2")])
def test_a_value_that_could_name_two_options_is_left_out(save, options, reference):
    assert len(read(save([*choice_rows(SHAPES, *SHAPES * 4), *choice_rows(options, reference)]))) == 12
    assert f"row 13: its answer {reference!r} matches no option" in "".join(read.notes)


def test_rows_with_solutions_get_the_same_options_and_answers(save, capfd):
    path = save([row | {"response": r"\boxed{C}"} for row in choice_rows(SHAPES, 3, 1)])
    config = Config().with_overrides({"data.train": str(path)})
    problems = read(path)
    examples = load_examples(config)
    solutions = load_solutions(config, RequiredColumns())
    assert [example.question for example in examples] == ["Q\nA) triangle\nB) square\nC) hexagon"] * 2
    assert [replace(case, solution="") for case in solutions] == problems
    main(["grade", str(path), "grading.workers=1"])
    assert [json.loads(line)["correct"] for line in capfd.readouterr().out.splitlines()] == [True, False]
