"""The benchmarks on their real files, through the real client and graders, with scripted models."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from support import exits_with, graders_of, problems_and_notes, shared_file

from tango_fast.cli import main
from tango_fast.commands.evaluate import format_table
from tango_fast.config.load import build_config
from tango_fast.config.schema import DataConfig
from tango_fast.data.columns import RequiredColumns
from tango_fast.evaluation.cases import GROUPS, Case, load_cases
from tango_fast.evaluation.client import InferenceClient
from tango_fast.evaluation.figures import (
    BenchmarkScore,
    Summary,
    build_summary,
    list_metric_names,
    score_benchmark,
    wilson_interval,
)
from tango_fast.evaluation.paper_scores import published_scores
from tango_fast.evaluation.scoring import score_cases
from tango_fast.grading.graders import Graders
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.records import Completion, Problem
from tango_fast.text.parsing import join_steps, parse_solution, split_steps
from tango_fast.text.prompts import Prompter

FILES = [  # Each has its number of usable rows, and the most that other problems' reference answers may score.
    ("math500", "math500/test.jsonl", 500, 0.05),
    ("aime2024", "aime2024/test.jsonl", 30, 0.05),
    ("aime2024", "relaid/aime2024.jsonl", 30, 0.05),
    ("aime2025", "aime2025/test.jsonl", 30, 0.05),
    ("amc2023", "amc2023/test.jsonl", 40, 0.08),
    ("amc2023", "relaid/amc2023.jsonl", 40, 0.08),
    ("olympiadbench", "olympiadbench/test_sample.jsonl", 300, 0.05),
    pytest.param("olympiadbench", "relaid/olympiadbench.jsonl", 300, 0.05, marks=pytest.mark.slow),
    pytest.param("gsm8k", "gsm8k/test.jsonl", 1319, 0.05, marks=pytest.mark.slow),
    ("boardgameqa", "boardgameqa/test_sample.json", 300, 0.42),
    ("cruxeval", "cruxeval/test.jsonl", 800, 0.05),
    ("strategyqa", "strategyqa/dev.json", 229, 0.6),
    ("tablebench", "tablebench/examples.jsonl", 30, 0.05),
]


@pytest.fixture(scope="module")
def graders():
    with graders_of() as graders:
        yield graders


def configured(*benchmarks, **settings):
    roomy = {f"{role}.max_prompt_tokens": 10**5 for role in ("generator", "verifier")}
    return build_config({"eval.benchmarks": benchmarks} | roomy | settings)


EOS = tiny_tokenizer().eos_token_id


def scripted(config, graders, **texts):
    """Return a client whose models reply with these texts, in turn."""
    prompters = {role: Prompter(config, role, tiny_tokenizer(), (EOS,)) for role in config.roles}
    replies = {role: cycle(texts[role]) for role in texts}

    def ask(role, requests):
        return [
            Completion(np.append(prompters[role].tokenizer.encode(["", next(replies[role])]), EOS), np.zeros(0))
            for _ in requests
        ]

    return InferenceClient(config, prompters, graders, ask)


def verification(judgements, final=None):
    box = {True: r"\boxed{CORRECT}", False: r"\boxed{INCORRECT}"}
    steps = "".join(f"<step>{box[each]}</step>" for each in judgements)
    final = box[all(judgements) if final is None else final]
    return f"<step_verification>{steps}</step_verification><final_verification>{final}</final_verification>"


def boxed(*answers):
    return [f"<step>so</step><answer>\\boxed{{{answer}}}</answer>" for answer in answers]


@pytest.mark.parametrize(("name", "file", "count", "chance"), FILES)
def test_reference_answers_score_and_shifted_ones_do_not(graders, name, file, count, chance):
    config = configured(f"{name}:{shared_file(file)}")
    cases = load_cases(config, RequiredColumns())
    references = boxed(*(case.problem.answer for case in cases))
    own, shifted = (
        score_benchmark(score_cases(scripted(config, graders, generator=texts), cases)).figures["pass@1"][0]
        for texts in (references, references[1:] + references[:1])
    )
    print(name, own, shifted)
    assert len(cases) == count and own == 1 and shifted <= chance


@pytest.mark.parametrize(
    ("check", "reference", "right", "wrong"),
    [
        ("truth", "Uncertain", [r"\text{unknown}", "uncertain."], ["False", "True or Uncertain"]),
        ("truth", "False", [r"\textbf{No}", "disproved"], ["True", "0"]),
        ("literal", "{'a': (1, 2)}", ['{"a":(1,2)}', r"\{'a': (1, 2)\}"], ["{'a': [1, 2]}", "dict(a=(1, 2))"]),
        ("literal", "'Ab '", [r'\text{"Ab "}'], ["'ab '", "'Ab'", "'A' + 'b '", "(" * 5000]),
        ("literal", "2", ["2"], ["1 + 1", "'2'", "__import__('sys').exit(3)"]),
        ("literal", "'a_b'", [r"'a\_b'"], ["'ab'"]),
        ("table", "120, 130", ["120,130"], ["120130", "130,120"]),
        ("table", "69.75%", ["69.75", r"69.753\%"], ["69.7", "70"]),
        ("table", "6303623", ["6,303,623", "6{,}303{,}623.0"], ["6303623.4"]),
        ("table", "spain, France", [r"\text{Spain}, \text{France}"], ["France, Spain", "Spain"]),
        ("table", "1994–95", ["1994-95"], ["1899"]),
    ],
)
def test_each_benchmark_has_its_own_check(graders, check, reference, right, wrong):
    grades = [graders.grade(Problem("", reference), text, check=check).result() for text in boxed(*right, *wrong)]
    assert [(g.correct, g.status) for g in grades] == [(True, "graded")] * len(right) + [(False, "graded")] * len(wrong)


def test_a_question_holds_what_is_needed_to_answer_it():
    def first(name, file):
        row = json.JSONDecoder().raw_decode(shared_file(file).read_text().lstrip("[ \n"))[0]
        return row, load_cases(configured(f"{name}:{shared_file(file)}"), RequiredColumns())[0].problem

    row, problem = first("strategyqa", "strategyqa/dev.json")
    assert all(text in problem.question for text in (*row["facts"], row["question"])) and problem.answer == "False"
    row, problem = first("cruxeval", "cruxeval/test.jsonl")
    assert row["code"] in problem.question and f"f({row['input']})" in problem.question
    row, problem = first("tablebench", "tablebench/examples.jsonl")
    assert row["table"]["data"][0][1] in problem.question and row["prediction"] not in problem.question
    assert first("boardgameqa", "boardgameqa/test_sample.json")[1].answer == "False"


@pytest.mark.parametrize("style", ["tags", "paragraphs"])
def test_processbench_by_its_official_metric(graders, tmp_path, style):
    folder = shared_file("processbench")
    config = configured(f"processbench:{folder}", **{"generator.step_style": style})
    cases, rows = (
        load_cases(config, RequiredColumns()),
        [row for f in sorted(folder.glob("*")) for row in json.loads(f.read_text())],
    )

    def figures(judge):
        texts = [judge(len(row["steps"]), row["label"]) for row in rows]
        summary = build_summary(config, score_cases(scripted(config, graders, verifier=texts), cases))
        assert list(summary.benchmarks) == [f"processbench_{name}" for name in ("gsm8k", "math", "olympiadbench")]
        unreadable = sum(each.counts["unreadable"] for each in summary.benchmarks.values())
        return {value for name, value in summary.flat.items() if name.endswith("/f1")}, unreadable

    assert figures(lambda steps, label: verification([n != label for n in range(steps)])) == ({1.0}, 0)
    assert figures(lambda steps, label: verification([True] * steps)) == ({0.0}, 0)
    assert figures(lambda steps, label: verification([n != label for n in range(steps + 1)])) == ({0.0}, 1000)


def test_f1_is_the_harmonic_mean_and_step_f1_counts_steps(graders):
    case, config = Case("b", 0, Problem("q", ""), "", join_steps(["x", "y"], "tags")), configured()
    wrong, sound = replace(case, first_wrong_step=2, labels=(True, False)), replace(case, labels=(True, True))
    texts = [
        *map(verification, ([True, False], [False, False], [True, True], [True, True])),
        "",
        verification([True] * 2),
    ]
    summary = score_benchmark(score_cases(scripted(config, graders, verifier=texts), [wrong] * 4 + [sound] * 2))
    values = {name: figure[0] for name, figure in summary.figures.items()}
    expected = {"f1": 1 / 3, "accuracy_with_error": 1 / 4, "accuracy_without_error": 1 / 2}
    assert values == pytest.approx(expected | {"balanced_accuracy": 1 / 2, "step_f1": 4 / 7})
    assert summary.counts["unreadable"] == 1 and all(low <= v <= high for v, low, high in summary.figures.values())


def test_step_f1_needs_no_sound_solution(graders):
    config = configured()
    solution = join_steps(["x", "y"], "tags")
    cases = [Case("b", 0, Problem("q", ""), "", solution, first_wrong_step=2, labels=(True, False))] * 2
    texts = [verification([True, False]), verification([True, True])]
    figures = score_benchmark(score_cases(scripted(config, graders, verifier=texts), cases)).figures
    assert figures.keys() == {"accuracy_with_error", "step_f1"}
    assert figures["step_f1"][0] == pytest.approx(2 / 3)
    assert list_metric_names(config, cases) == ["b/step_f1"]


def test_sampled_metrics_pool_equal_answers_and_follow_the_verifier(graders):
    config = configured(**{"eval.samples": 5, "eval.votes": 2})
    solutions = [*boxed("3", "3", "1/2", "0.5", r"\frac{2}{4}", "3"), *boxed("9", "7", "7", "2"), "none", "none"]
    votes = [False] * 8 + [True, False] + [True, False, False, False] + [True] * 6
    client = scripted(config, graders, generator=solutions, verifier=[verification([each]) for each in votes])
    rows = score_cases(
        client, [Case("b", 0, Problem("p", r"\frac12"), "math"), Case("b", 1, Problem("q", "2"), "math")]
    )
    assert [(row.majority, row.chosen) for row in rows] == [(1, 4), (0, 2)]
    values = {name: figure[0] for name, figure in score_benchmark(rows).figures.items()}
    assert values == pytest.approx({"pass@1": 0, "avg@5": 0.4, "pass@5": 1, "majority@5": 0.5, "verifier@5": 0.5})


def test_intervals_and_the_papers_row():
    assert wilson_interval([1] * 6 + [0] * 24) == pytest.approx([0.2, 0.0950, 0.3731], abs=1e-4)
    each = BenchmarkScore(
        30, "generator", {"pass@1": wilson_interval([1, 0]), "avg@4": wilson_interval([1])}, {"truncated": 2}
    )
    summary = Summary({}, None, None, {}, dict.fromkeys(GROUPS["math"], each))
    lines = [line.split() for line in format_table(summary, "rloo_tango", published_scores("rloo_tango", "generator"))]
    assert ["aime2025", "30", "pass@1", "50.0", "9.5", "to", "90.5", "16.7"] in lines
    assert ["math", "mean", "pass@1", "50.0", "46.7"] in lines and ["math", "mean", "avg@4", "100.0"] in lines


@pytest.mark.parametrize("style", ["tags", "paragraphs"])
def test_given_steps_stay_the_steps(style):
    steps = ["a\n\nb", "</step><step>", "", r"so \boxed{1}</answer>"]
    assert len(parse_solution(join_steps(steps, style), style).steps) == 4
    assert [split_steps(text) for text in ("a\nb", "a\nb\n\nc", "x<step>a</step>")] == [
        ["a", "b"],
        ["a\nb", "c"],
        ["a"],
    ]


def test_the_eurus_sets_by_name(tmp_path):
    problems, _ = problems_and_notes(DataConfig(f"eurus2_rl:{shared_file('relaid/eurus2_like.parquet')}"))
    assert len(problems) == 50 and not any("LaTex" in problem.question for problem in problems)
    turns = [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]
    (file := tmp_path / "sft.json").write_text(
        json.dumps([{"task": t, "conversations": turns} for t in ("Math", "Coding")])
    )
    problems, notes = problems_and_notes(DataConfig(f"eurus2_sft:{file}"), "optional")
    assert list(problems) == [Problem("1+1?", "")] and "1 of another task" in notes[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("math5000", "math500 (problem, answer)"),
        ("mmlu", "cruxeval (code, output, input)"),
        ("math500:{}/cruxeval/test.jsonl", "math500 needs problem, answer"),
        ("olympiadbench:{}/aime2025/test.jsonl", "olympiadbench needs question, answer or final_answer"),
        ("processbench:{}/gsm8k/test.jsonl", "processbench needs problem, steps, label"),
        ("math500:gone.jsonl", "is not a file"),
        ("builtin:letters builtin:letters", "named twice"),
        ("processbench verifier.enabled=false", "needs the verifier"),
        ("builtin:letters eval.votes=1", "eval.samples = 0"),
        ("builtin:letters engine.kind=torch engine.tensor_parallel=2", "needs vLLM"),
        ("", "no benchmark is named"),
    ],
)
def test_a_wrong_benchmark_is_refused_with_the_columns(tmp_path, capfd, words, message):
    with exits_with(2):
        main(["eval", "tiny", *words.format(shared_file("")).split(), "--out", str(tmp_path / "out")])
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()


def test_a_users_async_steps_and_verdicts_are_in_flight_together(tmp_path):
    (tmp_path / "own.py").write_text("""
import asyncio
flying = 0
async def in_company():
    global flying
    flying += 1
    await asyncio.sleep(0.2)
    seen, flying = flying, flying - 1
    return seen > 1
async def cut(response): return response.split() if await in_company() else [response]
async def read(text, steps): return [await in_company()] * len(steps)
""")
    own = {"generator.step_style": f"{tmp_path}/own.py:cut", "verifier.verdict": f"{tmp_path}/own.py:read"}
    config = configured(**own, **{"grading.workers": 1})
    with closing(Graders(config)) as graders:
        client = scripted(config, graders, generator=[f"step {n}" for n in range(20)], verifier=["text"])
        texts = [[sample.text] for (sample,) in client.solve([Problem("q", "")] * 20, [None])]
        reviews = client.verify([(Problem("q", ""), solution) for (solution,) in client.parse(texts)], votes=1)
    assert [" ".join(review.steps) for review in reviews] == [f"step {n}" for n in range(20)]
    assert sum(len(review.steps) == 2 for review in reviews) > 10 and sum(review.correct for review in reviews) > 10
