"""The paper's configs, distill, sft, their chain, and the experiment."""

import json
import shutil
from dataclasses import asdict, replace

import pytest
import torch
from support import cached_model, distance, exits_with, plain_model, read_jsonl, shared_file
from transformers import AutoTokenizer

from tango_fast.algorithm.schedule import lr_factor, version_at
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.cli import main
from tango_fast.commands.experiment import builtin_arms
from tango_fast.config.load import load_config
from tango_fast.data.letters import NAME, TASKS
from tango_fast.data.load import load_examples
from tango_fast.errors import InputError
from tango_fast.evaluation.paper_scores import published_scores
from tango_fast.model.find import find_model_info
from tango_fast.planning.choose import make_plan
from tango_fast.planning.hardware import GIB, Hardware
from tango_fast.planning.sampling import plan_sampling

CPU = "run.device=cpu", "engine.kind=torch"


def updates(config):
    return tuple(version_at(config, role, config.run.steps + 1) for role in ("generator", "verifier"))


def test_paper_toml_is_the_recipe():
    config = load_config("paper")
    both = {"temperature": 1, "top_p": 1, "lr": 1e-6, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01}
    both |= {"grad_clip": 1, "chat": False, "lora_rank": 0, "frozen": False}
    recipe = {
        "data": {"train": "eurus2_rl"},
        "generator": both | {"max_prompt_tokens": 2048, "max_response_tokens": 2048, "format_weight": 0},
        "verifier": both | {"max_prompt_tokens": 4096, "max_response_tokens": 4096, "format_weight": 0.8},
        "algorithm": {
            "estimator": "grpo", "problems": 256, "group_size": 5, "verifications": 1, "alpha": 0.1, "alpha_min": 0.001,
            "alpha_schedule": "exp", "class_weights": "sqrt_inverse", "class_decay": 0.8, "clip": 0.2, "kl_coef": 0.001,
            "kl_kind": "low_var_kl", "entropy_coef": 0.001, "epochs": 1, "mini_batches": 1,
        },
        "schedule": {"generator_warmup": 0, "verifier_warmup": 40, "generator_steps": 3, "verifier_steps": 1},
    }  # fmt: skip
    assert {table: {key: asdict(config)[table][key] for key in keys} for table, keys in recipe.items()} == recipe
    assert updates(config) == (300, 140) and config.verifier.model == "Qwen/Qwen2.5-7B" and not config.approximations
    sft, teacher = load_config("sft"), load_config("distill").generator
    assert (sft.run.steps, sft.sft.batch, sft.sft.warmup, sft.generator.max_length) == (800, 64, 0.1, 4096)
    assert (sft.generator.lr, sft.generator.beta2, teacher.temperature, teacher.top_p) == (5e-6, 0.95, 0.1, 0.5)


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_pp"])
def test_each_row_of_the_table_has_its_overlay(estimator, capsys):
    main(["plan", estimator, "--gpus", "8"])
    assert "It fits" in capsys.readouterr().out
    plain, tango = load_config(estimator), load_config(f"{estimator}_tango")
    assert updates(plain) == (200, 0) and updates(tango)[0] == 200
    assert plain.algorithm == replace(tango.algorithm, alpha=0) and tango.algorithm.estimator == estimator
    special = (0.5, "mse", 0) if estimator == "reinforce_pp" else (0.1, "low_var_kl", 0.001)
    assert (tango.algorithm.alpha, tango.algorithm.kl_kind, tango.algorithm.entropy_coef) == special
    for config, name in ((plain, estimator), (tango, f"{estimator}_tango")):
        *five, mean = list(published_scores(config.eval.paper_row, "generator").values())[:6]
        assert config.eval.paper_row == name and sum(five) / 5 == pytest.approx(mean, abs=0.06)


def test_a_base_is_found_beside_the_file_and_cannot_loop(tmp_path):
    (tmp_path / "a.toml").write_text('base = "b.toml"\nrun.steps = 2')
    (tmp_path / "b.toml").write_text('base = "tiny"\n[run]\nsteps = 3\nseed = 4')
    config = load_config(tmp_path / "a.toml")
    assert (config.run.steps, config.run.seed, config.algorithm.problems) == (2, 4, 16)
    (tmp_path / "b.toml").write_text('base = "a.toml"')
    with pytest.raises(InputError, match="its own base"):
        load_config(tmp_path / "a.toml")


def test_a_70b_teacher_needs_tensor_parallel():
    source = find_model_info("meta-llama/Llama-3.1-70B-Instruct")
    node = Hardware(8, 8, 80 * GIB, 1024 * GIB)
    assert (
        20 < plan_sampling(load_config("distill"), {"generator": source}, node).plan.roles["generator"].cache_gib < 40
    )
    with pytest.raises(InputError, match=r"leave engine\.tensor_parallel"):
        plan_sampling(load_config("distill", ["engine.tensor_parallel=1"]), {"generator": source}, node)
    chosen = load_config("distill", ["engine.tensor_parallel=0"])
    assert plan_sampling(chosen, {"generator": source}, node).plan.tensor_parallel in (4, 8)
    assert plan_sampling(chosen, {"generator": find_model_info("Qwen/Qwen2.5-7B")}, node).plan.tensor_parallel == 1


def test_sft_is_planned_without_an_engine():
    config = load_config("sft", ["generator.lora_rank=32", "engine.tensor_parallel=1"])
    shapes, node = (
        {"generator": find_model_info("meta-llama/Llama-3.1-70B-Instruct")},
        Hardware(8, 8, 80 * GIB, 2048 * GIB),
    )
    assert make_plan(config, shapes, replace(node, engines=False)).fits and not make_plan(config, shapes, node).fits


@pytest.fixture
def problems(tmp_path):
    (path := tmp_path / "problems.jsonl").write_text(
        "".join(json.dumps(asdict(problem)) + "\n" for problem in TASKS[NAME].problems("train", 40))
    )
    return path


def refused(capfd, *command):
    capfd.readouterr()
    with exits_with(2):
        main(list(command))
    return capfd.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_distill_resumes_and_keeps_what_is_asked(tmp_path, problems, capfd, caplog):
    command = (
        "distill",
        "tiny",
        *CPU,
        f"data.train={problems}",
        f"run.dir={tmp_path}/run",
        "generator.max_response_tokens=32",
    )
    main(list(command))
    whole = (answers := tmp_path / "run/answers.jsonl").read_text()
    answers.write_text(whole[: len(whole) // 2])
    main([*command, "distill.keep=right"])
    rows = read_jsonl(answers)
    assert answers.read_text() == whole and [row["index"] for row in rows] == list(range(40))
    tokenizer = AutoTokenizer.from_pretrained(cached_model("generator"))
    prompts = sum(len(tokenizer.encode(f"Last letters of: {row['question']} ?")) for row in rows)
    responses = sum(32 if row["truncated"] else len(tokenizer.tokenize(row["response"])) + 1 for row in rows)
    assert caplog.text.count(f"the teacher used {prompts:,} prompt and {responses:,} response tokens") == 2
    right = [row for row in rows if row["response"].endswith(f"{{{row['answer']}}}</answer>")]
    assert read_jsonl(tmp_path / "run/distilled.jsonl") == [row for row in right if not row["truncated"]] != []
    main([*command, "distill.keep=well_formed"])
    assert (
        len(right) < len(read_jsonl(tmp_path / "run/distilled.jsonl")) == sum(not row["truncated"] for row in rows) < 40
    )
    assert "generator.temperature was 1.0" in refused(capfd, *command, "generator.temperature=0.5")
    assert "the command was 'distill'" in refused(capfd, "train", *command[1:])
    answers.write_text(edited := whole.replace('"index": 3,', '"index" 3,'))
    assert "row 4 was edited" in refused(capfd, *command) and answers.read_text() == edited


@pytest.mark.vllm
def test_a_teacher_split_over_two_devices_answers_as_transformers_does(tmp_path, problems):
    split = "engine.kind=vllm", "engine.tensor_parallel=2", "generator.temperature=0.01", "generator.top_p=0.01"
    main(["distill", "tiny", f"data.train={problems}", f"run.dir={tmp_path}/run", *split])
    model, tokenizer = plain_model(cached_model("generator")), AutoTokenizer.from_pretrained(cached_model("generator"))
    for row in read_jsonl(tmp_path / "run/distilled.jsonl")[:8]:
        prompt = torch.tensor([tokenizer.encode(f"Last letters of: {row['question']} ?")])
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=64)[0, prompt.shape[1] : -1]
        assert tokenizer.decode(tokens) == row["response"]


@pytest.mark.parametrize("role", ["generator", "verifier"])
def test_sft_learns_resumes_and_exports(tmp_path, models, role, caplog):
    lessons = TASKS[NAME].demonstrations("sft", 20)
    rows = [{"question": p.question, "response": solution, "verification": check} for p, solution, check, _ in lessons]
    rows += [rows[0] | {"question": ""}, rows[0] | {"question": "x" * 2000}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    command = [
        "sft",
        "tiny",
        *CPU,
        f"data.train={tmp_path}/rows.json",
        f"sft.role={role}",
        "sft.batch=8",
        "run.steps=12",
    ]
    command += [f"{role}.model={models['qwen2']}", f"{role}.lr=1e-2", "checkpoint.every=6"]
    main([*command, f"run.dir={tmp_path}/a"])
    assert "1 with no " in caplog.text and "1 of 21 problems exceed" in caplog.text
    losses = [row["loss"] for row in read_jsonl(tmp_path / "a/metrics.jsonl")]
    assert len(losses) == 12 and losses[-1] < 0.6 * losses[0]
    shutil.rmtree(CheckpointStore(shutil.copytree(tmp_path / "a", tmp_path / "b")).path(12))
    main([*command, f"run.dir={tmp_path}/b"])
    assert "resuming after step 6" in caplog.text
    main(["export", str(tmp_path / "b"), "--role", role, "--out", str(tmp_path / "out")])
    assert distance(*(plain_model(tmp_path / name).state_dict() for name in ("out", f"a/{role}"))) == 0


def test_examples_are_filtered_and_a_verifier_is_shown_steps(tmp_path):
    row = {"question": "q", "solution": "a\nb", "verification": "v", "part": "x"}
    (path := tmp_path / "rows.json").write_text(json.dumps([row, row | {"part": "y"}]))
    (example,) = load_examples(load_config("tiny", [f"data.train={path}", "data.where=part=x", "sft.role=verifier"]))
    assert (example.solution, example.verification, not example.truncated) == (
        "<think>\n<step>a</step>\n<step>b</step>\n</think>",
        "v",
        True,
    )


def test_sft_warms_up_then_decays_and_refuses_rows_without_responses(tmp_path, problems, capfd):
    factors = [lr_factor("cosine", 80, step - 1, 800) for step in (40, 80, 441, 800)]
    assert factors == pytest.approx([0.5, 1, 0.5, 0], abs=1e-4)
    assert "one of response, solution" in refused(
        capfd, "sft", "tiny", f"data.train={problems}", f"run.dir={tmp_path}/r"
    )


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.long
def test_the_chain_on_a_real_model(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "few.jsonl").write_text(
        "".join(shared_file("gsm8k/train_sample.jsonl").read_text().splitlines(True)[:6])
    )
    short = *CPU, "generator.max_response_tokens=48", "verifier.max_response_tokens=16"
    main(["distill", "smoke", *short, "data.train=few.jsonl", "run.dir=distill"])
    main(["sft", "smoke", *short, "data.train=distill/distilled.jsonl", "run.dir=sft", "run.steps=2", "sft.batch=3"])
    main(
        ["train", "smoke", *short, "data.train=few.jsonl", "run.dir=rl", "run.steps=2", "generator.model=sft/generator"]
    )
    main(["export", "rl", "--out", "final"])
    capfd.readouterr()
    benchmarks = f"gsm8k:{shared_file('gsm8k/test.jsonl')}", f"processbench:{shared_file('processbench/gsm8k.json')}"
    main(["eval", "rl", *short, *benchmarks, "generator.model=final", "eval.limit=2", "--out", "scores"])
    assert "processbench_gsm8k" in capfd.readouterr().out
    assert [len(row["greedy"]["text"]) > 20 for row in read_jsonl("scores/gsm8k.jsonl")] == [True, True]
    tuned, final = (plain_model(name).state_dict() for name in ("sft/generator", "final"))
    assert 0 < distance(final, tuned) < 1e-2 and read_jsonl("rl/metrics.jsonl")[1]["logprob_gap"] < 1e-3


@pytest.mark.parametrize("name", ["letters_cpu", "letters_paper"])
def test_the_arms_get_equal_updates_and_the_steps_true_labels(name):
    config = load_config(name)
    counts = {arm: updates(config.with_overrides(changes)) for arm, changes in builtin_arms(config).items()}
    generator, verifier = counts.pop("tango")
    assert list(counts.values()) == [*[(generator, 0)] * 4, (0, verifier), *[(generator, verifier)] * 2]
    task = TASKS[config.data.train]
    lessons = list(task.demonstrations("test", 200))
    assert not {lesson.problem for lesson in lessons} & set(task.problems("train", 5000))
    for problem, solution, _, labels in lessons:
        claims = [step.split("<")[0].split()[-1] for step in solution.split("<step>")[1:]]
        assert labels == tuple(problem.answer[: n + 1].endswith(claim) for n, claim in enumerate(claims))
    assert 0.05 < sum(all(lesson.labels) for lesson in lessons) / 200 < 0.7


@pytest.mark.long
def test_the_experiment_gives_a_table_and_a_plot(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(TASKS, NAME, replace(TASKS[NAME], warm_start=(3, 4, 1e-3)))
    short = "run.steps=5", "schedule.verifier_warmup=1", "eval.limit=20", "algorithm.problems=2", f"data.train={NAME}"
    main(["experiment", "letters_cpu", f"run.dir={tmp_path}", *short, "--seeds", "5", "--arms", "tango", "grpo"])
    arms = json.loads((tmp_path / "results.json").read_text())["arms"]
    (tango,), (grpo,) = (arms[name]["Generator accuracy"] for name in ("tango", "grpo"))
    assert "Generator greedy accuracy" not in arms["tango"], "the config's eval.greedy = false was overridden"
    assert tango[-1][0] == grpo[-1][0] == 3 and tango[-1][1] > grpo[-1][1] > 0
    assert "| grpo |" in capfd.readouterr().out and (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
