"""Complete runs with an ORM and with PRIME: resumed, exported, and used as tools."""

import json
import re
import shutil

import pytest
from support import distance, read_jsonl, tiny_config
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import tango_fast
from tango_fast.cli import main
from tango_fast.data.letters import NAME, TASKS

pytestmark = pytest.mark.slow

ORM = "verifier.kind=orm", "verifier.lora_rank=4", "memory.offload=idle_role", "verifier.lr=3e-3"
PRIME = "verifier.kind=prime", "algorithm.keep_accuracy=[0.2, 0.8]", "algorithm.mini_batches=2"
SCORED = f"eval.benchmarks={NAME}", "eval.limit=4", "eval.samples=3", "eval.votes=1"


@pytest.mark.parametrize(
    ("own", "auto"), [(ORM, AutoModelForSequenceClassification), (PRIME, AutoModelForCausalLM)], ids=["orm", "prime"]
)
def test_a_baseline_trains_resumes_exports_and_scores(tmp_path, own, auto, capfd):
    settings = *own, *SCORED, "engine.kind=torch", "schedule.mode=serial", "run.steps=4", "checkpoint.every=2"
    whole = tango_fast.train(tiny_config(tmp_path / "whole", *settings))
    rows = read_jsonl(whole / "metrics.jsonl")
    assert {(row["role"], row["verifier_passes"]) for row in rows} == {("generator", 0)}
    assert rows[0]["reward_model_loss"] == pytest.approx(0.6931, abs=1e-4) and rows[0]["reward_model_accuracy"] == 0.5
    assert all(row["logprob_gap"] < 1e-4 and (row["groups_sampled"] > 16) == (own == PRIME) for row in rows)
    assert rows[0]["kl"] < rows[-1]["kl"]  # PRIME's first is not 0, as its second mini-batch follows an update
    assert [path.name for path in whole.glob("logs/*")] == ["generator-engine-0.log"]
    assert "verifier@3" in (whole / "eval/step-000004/summary.json").read_text()

    left_out = shutil.ignore_patterns("step-000004", "generator", "verifier")
    resumed = tango_fast.train(tiny_config(shutil.copytree(whole, tmp_path / "resumed", ignore=left_out), *settings))
    assert [row["loss"] for row in read_jsonl(resumed / "metrics.jsonl")] == [row["loss"] for row in rows]
    main(["export", str(resumed), "--role", "verifier", "--out", str(tmp_path / "out")])
    assert (
        distance(*(auto.from_pretrained(each).state_dict() for each in (tmp_path / "out", whole / "verifier"))) < 1e-7
    )
    main(["report", str(whole)])
    assert "Reward model&#39;s loss" in (whole / "report.html").read_text()

    (lesson,) = TASKS[NAME].demonstrations("test", 1)
    (choice,) = tango_fast.solve(whole, [lesson.problem.question], samples=6)
    scores = [candidate.review.score for candidate in choice.candidates]
    assert (
        scores[choice.chosen]
        == max(s for s, c in zip(scores, choice.candidates, strict=True) if c.answer)
        > min(scores)
    )
    capfd.readouterr()
    main(["verify", str(whole), "--question", choice.question, "--solution", choice.solution, "--json"])
    assert json.loads(capfd.readouterr().out)["score"] == pytest.approx(scores[choice.chosen], abs=1e-5)
    main(["verify", str(tmp_path / "out"), "--question", choice.question, "--solution", choice.solution])
    alone = re.search(r"Score: ([\d.]+),", capfd.readouterr().out)  # an export names its own reference and prompt
    assert float(alone[1]) == pytest.approx(scores[choice.chosen], abs=6e-4)
