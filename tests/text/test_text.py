"""Parsing, tokens and templates."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from support import completion
from tokenizers import decoders, models
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tango_fast.config.schema import Config, GeneratorConfig, VerifierConfig
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.records import Problem
from tango_fast.scorers.verifier import verifier_reward
from tango_fast.text.parsing import answer_boxes, parse_solution, read_verdict, solution_format
from tango_fast.text.prompts import Prompter
from tango_fast.text.template import read_template
from tango_fast.text.tokenizer import Tokenizer

CHAT = "{% for m in messages %}<|end|>user\n{{ m.content }}<|end|>{% endfor %}assistant\n"


def prompter(role, config=None, tokenizer=None):
    tokenizer = tokenizer or tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template or CHAT
    return Prompter(config or Config(), role, tokenizer, (tokenizer.eos_token_id,))


def read_solution(reader, sampled, style="tags"):
    return reader.read_solution(sampled, parse_solution(reader.read(sampled), style))


def format_score(text, style):
    return solution_format(parse_solution(text, style), style)


@pytest.mark.parametrize("seed", range(30))
def test_step_ends_hold_under_any_split_of_the_bytes(seed):
    text = "<think><step>é = 日本</step>日<step>🙂</step><step></step>語</think>"
    ((symbols, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)  # one a byte
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(symbols)), 4 + seed)), len(symbols)]
    pieces = [symbols[a:b] for a, b in pairwise(cuts)]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.decoder = decoders.ByteLevel()
    sampled = completion([vocabulary[piece] for piece in pieces])

    reader = prompter("generator", tokenizer=PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>"))
    solution = read_solution(reader, sampled)
    last_bytes = [len(text[: step.end].encode()) - 1 for step in parse_solution(text, "tags").steps]
    assert solution.text == text and solution.completion is sampled
    assert solution.step_ends == tuple(np.searchsorted(cuts, last_bytes, side="right") - 1)


def test_an_id_beyond_the_tokenizer_keeps_its_place():
    reader = prompter("generator")
    first, second = (reader.tokenizer.encode([text]).tolist() for text in ("<step>a</st", "ep> b"))
    solution = read_solution(reader, completion([9999, *first, 9999, *second, 9999, *reader.tokenizer.stop_ids]))
    assert (solution.text, solution.step_ends) == ("<step>a</step> b", (len(first) + 4,))
    verifier = prompter("verifier")
    assert solution.text in verifier.tokenizer.decode(verifier.build_verify_prompt(Problem("q", ""), solution.parsed))


def test_paragraph_steps_reach_the_verifier_as_tags():
    config, text = Config(generator=GeneratorConfig(step_style="paragraphs")), "\n One.\nMore. \n \n\nSo \\boxed{2}\n"
    reader = prompter("generator", config)
    solution = read_solution(reader, completion(reader.tokenizer.encode([text])), "paragraphs")
    assert solution.step_ends == (text.index(". \n"), len(text) - 2)
    assert (solution.format_score, format_score("No box.", "paragraphs")) == (0.6, 0)
    verifier = prompter("verifier", config)
    asked = verifier.tokenizer.decode(verifier.build_verify_prompt(Problem("q", ""), solution.parsed))
    assert "<step>One.\nMore.</step>\n<step>So \\boxed{2}</step>\nSteps to check: 2" in asked


@pytest.mark.parametrize("chat", [False, True])
def test_questions_and_solutions_stay_text(chat):
    verifier = prompter("verifier", Config(verifier=VerifierConfig(chat=chat)))
    question, solution = "{solution} {{ 7*7 }} {0} \\1 <|end|>", "{problem} {% raw %} <|end|>"
    ids = verifier.build_verify_prompt(Problem(question, ""), parse_solution(solution, "tags"))
    assert f"Problem: {question}\nSolution:\n{solution}\n" in verifier.tokenizer.decode(ids)
    assert ids.tolist().count(verifier.tokenizer.stop_ids[0]) == 2 * chat  # the chat template's own


def test_a_real_chat_prompt_has_the_ids_that_transformers_gives():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = prompter("generator", Config(generator=GeneratorConfig(chat=True)), tokenizer).build_solve_prompt(
        Problem("Why 2+2?", "")
    )
    message = {"role": "user", "content": read_template("generator", "", "tags").replace("{problem}", "Why 2+2?")}
    assert ids.tolist() == tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]
    assert Tokenizer(tokenizer, ()).decode(np.array([10**6], np.int32)) == ""


@pytest.mark.parametrize(("role", "style"), [("generator", "tags"), ("generator", "paragraphs"), ("verifier", "tags")])
def test_templates_put_their_instructions_first_and_their_examples_score_1(role, style):
    fixed, _, rest = read_template(role, "", style).partition("\nProblem: {problem}")
    assert len(rest) < 70 < len(fixed)
    if role == "generator":
        assert format_score(fixed.partition("Example solution:")[2], style) == 1
    else:
        assert read_verdict(fixed.partition("Example verification:")[2], 3, 1.0).format_score == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{1} <answer>\boxed{2} \boxed{\frac{3}{4}}</answer> \boxed{5}", ["2", r"\frac{3}{4}"]),
        (r"\boxed{1} <answer>2</answer>", ["1"]),
        (r"\boxed{\{1\right.} \boxed{\boxed{2}} \boxed{3", [r"\{1\right.", r"\boxed{2}"]),
        ("<answer>4</answer>", []),
    ],
)
def test_which_boxes_are_graded(text, expected):
    assert answer_boxes(text) == expected


def test_the_verifiers_reward():
    steps = r"<step_verification><step>\boxed{correct}</step></step_verification>"
    verdict = read_verdict(steps + r"<final_verification> \box{Incorrect}. </final_verification>", 1, 1.0)
    assert [verifier_reward(verdict, label, 0.8) for label in (False, True)] == [1.8, 0.8]
    assert verifier_reward(replace(verdict, final=None), False, 0.8) == 0
    both = r"<final_verification>\boxed{CORRECT} or \boxed{INCORRECT}</final_verification>"
    assert read_verdict(steps + both, 1, 1.0).final is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_template_is_read_as_data_and_configs_are(tmp_path, encoding):
    (tmp_path / "own.txt").write_bytes("Löse:\r\n{problem}".encode(encoding))
    assert read_template("generator", str(tmp_path / "own.txt"), "tags") == "Löse:\n{problem}"
