"""The verifier is shown the solution without the thinking, and its steps are those that are rewarded."""

import pytest
from support import completion

from tango_fast.config import Config, GeneratorConfig
from tango_fast.data.released import with_steps_as_read
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.records import Reading
from tango_fast.text.parsing import as_solution, solution_steps, split_steps, with_steps
from tango_fast.text.prompts import Prompter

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
    solution = generator.read_solution(completion(generator.tokenizer.encode([text])))
    asked = verifier.tokenizer.decode(verifier.ask_to_verify("q", text)).rpartition("Solution:")[2]
    assert "SECRET" not in asked and f"Steps to check: {len(solution.step_ends)}" in asked
    for end, step in zip(solution.step_ends, solution_steps(text, style), strict=True):
        assert step.body in asked
        assert "</think>" in generator.tokenizer.decode(solution.completion.tokens[:end])
    assert "SECRET" not in verifier.tokenizer.decode(verifier.ask_to_score("q", text))
    assert "SECRET" not in as_solution(split_steps(text), style)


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
    assert f"\n{text}\nSteps to check: {steps}" in verifier.tokenizer.decode(verifier.ask_to_verify("q", text))


def test_a_given_solution_loses_its_thinking_unless_version_0_2_began_the_run():
    text = "<think>Hm\nno</think>So 7."
    assert with_steps(text, "tags") == as_solution(["So 7."], "tags")
    assert with_steps_as_read(text, "tags", Reading.V0_2) == as_solution(["<think>Hm", "no</think>So 7."], "tags")
