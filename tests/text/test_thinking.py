"""The verifier is shown the solution without the thinking, and its steps are those that are rewarded."""

import pytest
from support import completion

from tango_fast.config.schema import Config, GeneratorConfig
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.records import Problem, Verdict
from tango_fast.text.parsing import (
    answer_boxes,
    ensure_steps,
    join_steps,
    parse_solution,
    read_verdict,
    solution_format,
    split_steps,
)
from tango_fast.text.prompts import Prompter
from tango_fast.text.template import read_template

ANSWER = "<answer>\\boxed{7}</answer>"


def prompter(role, style):
    tokenizer = tiny_tokenizer()
    return Prompter(Config(generator=GeneratorConfig(step_style=style)), role, tokenizer, (tokenizer.eos_token_id,))


@pytest.mark.parametrize("style", ["tags", "paragraphs"])
@pytest.mark.parametrize(
    "text",
    [
        "<think>SECRET\n\nSECRET",
        "<think>Hm <step>SECRET</step> or",
        "<think>Hm <step>SECRET</step></think>" + ANSWER,
        "<think>Hm <step>SECRET</step><step>SECRET</step> no</think>So 7." + ANSWER,
        "<think><step>SECRET</step></think><step>Add.</step>\n\n<step>So 7.</step>" + ANSWER,
        "<think>SECRET\nSECRET</think>\n\nSo \\boxed{7}.",
        "SECRET</think>So \\boxed{7}.",
    ],
)
def test_no_thinking_is_shown_or_rewarded(text, style):
    generator, verifier = prompter("generator", style), prompter("verifier", style)
    parsed = parse_solution(text, style)
    solution = generator.read_solution(completion(generator.tokenizer.encode([text])), parsed)
    asked = verifier.tokenizer.decode(verifier.build_verify_prompt(Problem("q", ""), parsed)).rpartition("Solution:")[2]
    assert "SECRET" not in asked and f"Steps to check: {len(solution.step_ends)}" in asked
    for end, step in zip(solution.step_ends, parsed.steps, strict=True):
        assert step.body in asked
        assert "</think>" in generator.tokenizer.decode(solution.completion.tokens[:end])
    assert "SECRET" not in verifier.tokenizer.decode(verifier.build_score_prompt(Problem("q", ""), parsed))
    assert "SECRET" not in join_steps(split_steps(text), style)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("<think>\n<step>a</step>\n<step>b</step>\n</think>\n" + ANSWER, 2),
        ("<think>\n<step>a</step>\n<step>cut sh", 1),
        ("<think>\n</think>\n" + ANSWER, 0),
        ("Sure.\n<think>\n<step>a</step></think>" + ANSWER, 1),
        ("<think>Let us see.\n<step>a</step>\n<step>b</step>\n</think>\n" + ANSWER, 2),
    ],
)
def test_the_papers_format_is_shown_whole(text, steps):
    verifier = prompter("verifier", "tags")
    prompt = verifier.build_verify_prompt(Problem("q", ""), parse_solution(text, "tags"))
    assert f"\n{text}\nSteps to check: {steps}" in verifier.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("opens", "closes"),
    [
        ("<seed:think>", "</seed:think>"),
        ("<mm:think>", "</mm:think>"),
        ("<thinking>", "</thinking>"),
        ("<Thought>", "</Thought>"),
        ("<reasoning>", "</reasoning>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel>thought\n", "<channel|>"),
    ],
)
def test_a_box_in_any_familys_thinking_is_no_answer(opens, closes):
    thought = "Perhaps \\boxed{12}."
    assert answer_boxes(opens + thought) == answer_boxes(f"{opens}{thought}{closes}I cannot tell.") == []
    assert answer_boxes(f"{opens}{thought}{closes}So \\boxed{{7}}.") == ["7"]
    assert answer_boxes(f"{thought}{closes}So \\boxed{{7}}.") == ["7"]  # The prompt has opened the thinking.
    assert len(parse_solution(join_steps([opens, closes, "So."], "paragraphs"), "paragraphs").steps) == 3


@pytest.mark.parametrize("opens", ["<think>", "[THINK]", "<seed:think>", "◁think▷", "<|channel|>analysis<|message|>"])
@pytest.mark.parametrize(("ending", "boxes"), [("\n", []), (" is not needed.\n", ["12"])])
def test_a_template_may_end_by_opening_any_familys_thinking(tmp_path, opens, ending, boxes):
    (tmp_path / "template.txt").write_text("{problem}\n" + opens + ending)
    config = Config(generator=GeneratorConfig(template=str(tmp_path / "template.txt")))
    tokenizer = tiny_tokenizer()
    generator = Prompter(config, "generator", tokenizer, (tokenizer.eos_token_id,))
    tokens = generator.tokenizer.encode(["", "Perhaps \\boxed{12}."])
    text = generator.read(completion(tokens))
    assert answer_boxes(text) == boxes
    assert list(generator.encode_response(text)) == list(tokens)


def test_a_given_solution_loses_its_thinking():
    text = "<think>Hm\nno</think>So 7."
    assert ensure_steps(text, "tags") == join_steps(["So 7."], "tags")


BLOCKS = (
    "<step_verification>\n<step>%s \\boxed{CORRECT}</step>\n</step_verification>\n"
    "<final_verification>\\boxed{CORRECT}</final_verification>"
)
SOLUTION = "<think>\n<step>a</step>\n<step>b</step>\n<step>c</step>\n</think>\n" + ANSWER


@pytest.mark.parametrize(
    "thinking", ["", "<think>Hm.</think>", f"<think>It says {SOLUTION}; {BLOCKS}?</think>", "Hm.</think>"]
)
@pytest.mark.parametrize("reason", ["Fine.", "It ends in </think>.", "It starts with <think>."])
def test_a_verification_that_runs_on_loses_only_its_format_score(thinking, reason):
    said = thinking + BLOCKS % reason
    assert read_verdict(said, 1, 1.0) == Verdict((True,), True, 1.0)
    example = read_template("verifier", "", "tags")
    for start in (0, example.index("Example problem"), example.index("<think>"), example.index("</think>")):
        for end in range(start + 1, len(example), 7):
            assert read_verdict(f"{said}\n\n{example[start:end]}", 1, 1.0) == Verdict((True,), True, 0.0)


@pytest.mark.parametrize(
    ("style", "text", "run_on"),
    [
        ("tags", SOLUTION, "Example problem"),
        ("tags", SOLUTION, "<think>\n"),
        ("tags", "<think>Hm</think><step>a</step><step>b</step><step>c</step>" + ANSWER, "<think>\n"),
        ("paragraphs", "a\n\nb\n\nSo \\boxed{7}.", "Example problem"),
    ],
)
def test_a_solution_that_runs_on_into_another_example_is_read_without_it(style, text, run_on):
    example = read_template("generator", "", style)
    example = example[example.index(run_on) :]
    verifier = prompter("verifier", style)
    for end in range(len("Example problem:"), len(example), 7):
        solution = parse_solution(f"{text}\n\n{example[:end]}", style)
        assert answer_boxes(solution.text) == ["7"] and solution_format(solution, style) == 1
        assert solution.steps == parse_solution(text, style).steps
        prompt = verifier.tokenizer.decode(verifier.build_verify_prompt(Problem("q", ""), solution))
        assert "rectangle" not in prompt.rpartition("Problem: q")[2]


@pytest.mark.parametrize(
    "text",
    [
        "I put it in \\boxed{}.\nProblem: find x.\n<think>Hm</think>\\boxed{7}",
        "Perhaps \\boxed{3}. <think>No.</think> \\boxed{7}",
        "<think>\\boxed{3}\nProblem: the sign.</think>\\boxed{7}",
    ],
)
def test_second_thoughts_are_no_other_example(text):
    assert answer_boxes(text) == ["7"]
