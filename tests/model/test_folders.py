"""A model starts from what transformers would load, and is prompted as its template says."""

import json
import runpy
import sys

import numpy as np
import pytest
import torch
from peft import PeftModel
from support import CASES, completion, plain_logprobs, plain_model, prepared, random_groups, tiny_config
from transformers import AutoModelForCausalLM

from tango_fast.checkpoint.changes import Rule, find_differences
from tango_fast.commands.startup.preflight import find_model_files, find_model_infos
from tango_fast.commands.startup.trained import config_for
from tango_fast.commands.train import prepare_training
from tango_fast.config.load import build_config
from tango_fast.errors import InputError
from tango_fast.model.origin import Origin
from tango_fast.model.packing import pack
from tango_fast.records import Problem, Request
from tango_fast.text.parsing import answer_boxes, parse_solution
from tango_fast.trainer.policy import Policy


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("folders")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["make_models", str(root)])
        patch.setenv("XDG_CACHE_HOME", str(root))
        runpy.run_path(CASES / "make_models.py", run_name="__main__")
        yield root


def load_role(folder, role="generator", **settings):
    """Return the config, the model source and the prompter of a role that uses the model in `folder`."""
    role_settings = {"model": str(folder), "max_prompt_tokens": 500, "max_response_tokens": 500} | settings
    config = build_config({"generator.step_style": "paragraphs", role: role_settings, "run.date": "2020-02-03"})
    sources, prompters = find_model_files(config, [role])
    return config, sources[role], prompters[role]


@pytest.mark.parametrize("name", ["tied_flag_two_heads", "base_with_adapter", "adapter_only", "yarn"])
def test_the_log_probs_match_transformers(world, folders, name):
    config, source, _ = load_role(folders / name)
    stock = (
        PeftModel.from_pretrained(plain_model(folders / "base"), folders / name)
        if "adapter" in name
        else plain_model(folders / name)
    )
    (group,) = random_groups([[400]])
    group.responses[0].completion.tokens[:] %= 300
    policy, batch = Policy(source, config.generator, world, with_reference=False), pack([group])
    expected, _ = plain_logprobs(stock, group.prompt, batch.targets)
    torch.testing.assert_close(policy.logprobs(policy.to_device(batch)), expected, atol=1e-3, rtol=0)
    assert find_model_infos(config, {"generator": str(folders / name)})["generator"].positions >= 1024


def test_a_prompt_keeps_its_spaces_its_system_message_and_one_date(folders):
    prompter = load_role(folders / "bytelevel_llama")[2]
    assert "Add 3 and 4." in prompter.tokenizer.decode(prompter.build_solve_prompt(Problem("Add 3 and 4.", "")))
    prompter = load_role(folders / "dated", chat=True, system_prompt="Be {problem} <bot>")[2]
    ids = prompter.build_solve_prompt(Problem("Q", ""))
    assert prompter.tokenizer.decode(ids).startswith("<s0>Day: 03 Feb 2020<usr>Be {problem} <bot><usr>Solve")
    assert ids.tolist().count(3) == 1  # Only the template's own <bot> is a special token.


def test_a_resumed_run_keeps_its_date(folders, tmp_path):
    config = tiny_config(tmp_path, f"generator.model={folders / 'plain'}", "verifier.enabled=false")
    prepare_training(config.with_overrides({"run.date": "2020-02-03"}))[1].write_run_metadata(0)
    assert prepared(config).config.run.date > "2026"
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    assert prepared(config).config.run.date == "2020-02-03"


def test_what_follows_the_thinking_is_read_where_the_template_opens_it(folders):
    def as_completion(prompter, text):
        return completion(prompter.tokenizer.encode([text]))

    def read_solution(completion):
        return prompter.read_solution(completion, parse_solution(prompter.read(completion), "paragraphs"))

    prompter = load_role(folders / "opens_think", chat=True)[2]
    sampled = as_completion(prompter, "Maybe \\boxed{3}.\n\nNo.</think>Add.\n\nSo \\boxed{7}")
    solution = read_solution(sampled)
    assert answer_boxes(solution.text) == ["7"] and solution.step_ends[1:] == (len(sampled.tokens) - 1,)
    assert prompter.tokenizer.decode(sampled.tokens[: solution.step_ends[0] + 1]).endswith("</think>Add.")
    assert not answer_boxes(read_solution(as_completion(prompter, "Maybe \\boxed{3}")).text)
    verifier, step = load_role(folders / "opens_think", "verifier", chat=True)[2], "<step>\\boxed{CORRECT}</step>"
    verification = (
        f"<step_verification>{step * 2}</step_verification><final_verification>\\boxed{{CORRECT}}</final_verification>"
    )
    verdict = verifier.read_verification(
        as_completion(verifier, verification.replace("{C", "{INC") + "</think>" + verification), solution
    ).verdict
    assert (verdict.judgements, verdict.final, verdict.format_score) == ((True, True), True, 1)
    request = Request(np.zeros(1, np.int32), 0, 4096)
    assert verifier.continue_verification(request, as_completion(verifier, verification), 1)


def test_chat_arguments_reach_the_template_and_an_edit_of_it_is_a_difference(folders, tmp_path):
    config = tiny_config(
        tmp_path, f"generator.model={folders / 'plain'}", "generator.chat=true", "verifier.enabled=false"
    )
    before, path = prepare_training(config)[1].record, folders / "plain/tokenizer_config.json"
    path.write_text(path.read_text().replace("{% endfor %}", "{% endfor %}{{ enable_thinking }}!"))
    ((_, text, rule),) = find_differences(before, prepare_training(config)[1].record)
    assert "chat prompt was" in text and rule is Rule.NEEDS_ALLOW_CHANGES
    assert load_role(folders / "plain", chat=True, chat_arguments={"enable_thinking": False})[2].rendered.endswith(
        "False!<bot>"
    )
    with pytest.raises(InputError, match=r"set generator\.chat = true"):
        load_role(folders / "plain", system_prompt="x")


@pytest.mark.parametrize("name", ["extra_specials", "tied_flag_two_heads"])
def test_an_export_keeps_its_tokenizer_head_and_prompt_and_has_uniform_permissions(folders, tmp_path, name):
    config, source, _ = load_role(folders / name, chat=True)
    weights, out = {key: source.read(key) for key in source.files}, tmp_path / "out"
    source.save_like(weights.items(), out, Origin("generator", "Do {problem}", config), torch.bfloat16)
    assert (out / "tokenizer_config.json").read_bytes() == (folders / name / "tokenizer_config.json").read_bytes()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert torch.equal(AutoModelForCausalLM.from_pretrained(out).lm_head.weight, weights["lm_head.weight"].bfloat16())
    assert json.loads((out / "tango_fast.json").read_text())["base_model"] == str(folders / name)
    assert find_model_files(config_for(out), ["generator"])[1]["generator"].rendered == "<s0><usr>Do {problem}<bot>"
