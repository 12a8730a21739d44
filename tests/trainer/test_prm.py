"""A published PRM: its scores against plain transformers, and its use by every command."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, read_jsonl, tiny_config
from transformers import AutoModel, AutoModelForTokenClassification

import tango_fast
from tango_fast.algorithm.rewards import ClassAverages
from tango_fast.cli import main
from tango_fast.commands.startup.preflight import find_model_files, find_model_infos
from tango_fast.config.load import build_config, load_config
from tango_fast.errors import InputError
from tango_fast.model.synthetic import random_model, tiny_tokenizer
from tango_fast.records import Problem
from tango_fast.scorers import make_scorer
from tango_fast.text.parsing import join_steps, parse_solution
from tango_fast.trainer.policy import Policy

CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
SOLUTIONS = [("1 + 1?", ["One.", "And one is two."]), ("1 + 1?", ["Three."]), ("Why?", ["A", "B", "C"])]


def write_prm(folder, kind="qwen2", labels=2):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    tokenizer.chat_template = CHAT
    config = random_model(kind, 0, tokenizer, initializer_range=0.2, max_position_embeddings=8192).config
    config.num_labels = labels
    model = AutoModelForTokenClassification.from_config(config).eval()
    torch.nn.init.normal_([*model.parameters()][-1], std=0.2)  # the head's bias
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def scores_of(world, config):
    sources, prompters = find_model_files(config, ["verifier"])
    policy = Policy(sources["verifier"], config.verifier, world, with_reference=False)
    scorer = make_scorer(config, ClassAverages(), {"verifier": policy}, prompters)
    texts = [(question, join_steps(steps, "tags")) for question, steps in [*SOLUTIONS, ("q", ["x" * 9000])]]
    pairs = [(Problem(question, ""), parse_solution(text, "tags")) for question, text in [*texts, ("q", "")]]
    *found, too_long, stepless = scorer.rate(pairs)
    assert too_long is stepless is None
    return found


@pytest.mark.parametrize("kind", ["qwen2", "phi"])  # their heads have different names
def test_a_token_classifier_is_read_at_each_separators_last_token(world, tmp_path, kind):
    model, tokenizer = write_prm(tmp_path, kind)
    config = build_config({"verifier": {"kind": "prm", "model": str(tmp_path), "step_separator": " ки\n"}})
    for (question, steps), found in zip(SOLUTIONS, scores_of(world, config), strict=True):
        texts = (f"{question}\n\n" + " ки\n".join(steps[: n + 1]) + " ки\n" for n in range(len(steps)))
        expected = [model(torch.tensor([tokenizer.encode(text)])).logits[0, -1].softmax(0)[1].item() for text in texts]
        assert found == pytest.approx(expected, abs=1e-5)


def test_qwens_layout_with_the_shipped_prompt(world, tmp_path):
    _, tokenizer = write_prm(tmp_path)
    body = AutoModel.from_pretrained(tmp_path)
    width = body.config.hidden_size
    head = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 2))
    weights = {
        name: weight for name, weight in load_file(tmp_path / "model.safetensors").items() if "score" not in name
    }
    save_file(weights | head.state_dict(prefix="score."), tmp_path / "model.safetensors", {"format": "pt"})
    own_code = {"architectures": ["Qwen2ForProcessRewardModel"], "auto_map": {"AutoConfig": "absent.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own_code))

    config = load_config("prm", {"verifier.model": str(tmp_path)})
    for (question, steps), found in zip(SOLUTIONS, scores_of(world, config), strict=True):
        turns = {"system": config.verifier.system_prompt, "user": question, "assistant": "<extra_0>".join([*steps, ""])}
        text = tokenizer.apply_chat_template([{"role": k, "content": v} for k, v in turns.items()], tokenize=False)
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
        at_separators = head(body(ids).last_hidden_state)[ids == tokenizer.convert_tokens_to_ids("<extra_0>")]
        assert found == pytest.approx(at_separators.softmax(1)[:, 1].tolist(), abs=1e-5)


def test_a_model_that_is_no_prm_is_refused_with_the_cause(models, tmp_path):
    write_prm(tmp_path, labels=3)
    cases = ("prm", models["qwen2"], "Qwen2ForCausalLM"), ("prm", tmp_path, "3 labels"), ("orm", tmp_path, "kind=prm")
    for kind, folder, cause in cases:
        with pytest.raises(InputError, match=cause):
            find_model_infos(build_config({"verifier.kind": kind}), {"verifier": str(folder)})
    with pytest.raises(InputError, match="never trained"):
        load_config("prm", {"verifier.frozen": False})


@pytest.mark.slow
def test_it_judges_in_train_verify_solve_audit_and_processbench(tmp_path, capfd):
    write_prm(tmp_path / "prm")
    (tmp_path / "template.txt").write_text("{problem}: {solution}")
    row = {"id": "gsm8k-0", "problem": "Why?", "steps": ["A", "B"], "label": 1}
    (tmp_path / "steps.json").write_text(json.dumps([row, row | {"label": -1}]))
    run = tmp_path / "run"
    prm = "verifier.kind=prm", f"verifier.model={tmp_path}/prm", f"verifier.template={tmp_path}/template.txt"
    scored = (
        f"eval.step_labels={ROOT}/examples/step_labels.py:labels",
        f"eval.benchmarks=processbench:{tmp_path}/steps.json",
    )
    sizes = "run.steps=1", "algorithm.problems=4", "run.processes=2", "engine.kind=torch"
    tango_fast.train(tiny_config(run, *prm, *scored, *sizes))
    (metrics,), samples = read_jsonl(run / "metrics.jsonl"), read_jsonl(run / "samples.jsonl")
    passed = [2 * sum(sample["judgements"]) / len(sample["judgements"]) - 1 for sample in samples]
    assert metrics["alpha"] == 0.1 and metrics["step_reward"] == pytest.approx(sum(passed) / 20)
    assert metrics["step_balanced_accuracy"] is not None and metrics["wrong_pass_rate"] is not None
    assert "processbench_gsm8k" in (run / "eval/step-000001/summary.json").read_text()

    with tango_fast.Loaded(run, ["generator", "verifier"]) as loaded:
        (review,) = loaded.verify([(samples[0]["question"], samples[0]["solution"])])
        (choice,) = loaded.solve(["lamb frog fish"], samples=2)
    assert list(review.judgements) == samples[0]["judgements"] == [score > 0.5 for score in review.step_scores]
    assert all(len(candidate.review.judgements) == len(candidate.review.steps) for candidate in choice.candidates)
    main(["audit", str(run), "--problems=2", "--continuations=1", "--json", f"--out={tmp_path}/audit"])
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["unreadable"] == 0
