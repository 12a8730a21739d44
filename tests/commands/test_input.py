"""Configs, data and models: what is read, and what is refused before anything loads."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest
from support import ROOT, exits_with, tiny_config

from tango_fast.cli import main
from tango_fast.config.load import KEY_TYPES, load_config
from tango_fast.config.schema import Config
from tango_fast.config.unused import refuse_unused, unused_in_distill, unused_in_sft, unused_in_training
from tango_fast.errors import InputError
from tango_fast.model.find import find_model

TINY = str(ROOT / "configs/tiny.toml")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_shipped_config_loads(path):
    config = load_config(path, ["data.train=x", "generator.model=y"])
    assert (config.generator.model, config.data.train) == ("y", "x")
    for find_unused in (unused_in_training, unused_in_sft, unused_in_distill):
        refuse_unused(config, find_unused(config))
    baseline = config.with_overrides({"schedule.mode": "serial", "verifier.enabled": False})
    refuse_unused(baseline, unused_in_training(baseline))


@pytest.mark.parametrize(
    ("setting", "without_effect", "with_effect"),
    [
        ("schedule.max_staleness=4", "", "schedule.mode=async"),
        ("algorithm.dual_clip=3", "algorithm.loss=cispo", "algorithm.loss=gspo"),
        ("algorithm.dual_clip=3", "algorithm.loss=own:loss", ""),
        ("algorithm.clip=0.1", "algorithm.loss=cispo algorithm.clip_high=0.3", "algorithm.loss=cispo"),
        ("algorithm.clip_high=0.3", "algorithm.loss=own:loss", "algorithm.loss=cispo"),
        ("algorithm.estimator=rloo", "algorithm.advantage=own:advantage", ""),
        ("algorithm.divide_by_std=false", "algorithm.estimator=reinforce_pp", ""),
        ("algorithm.divide_by_std=false", "verifier.kind=prime", "verifier.kind=orm"),
        ("algorithm.kl_kind=mse", "algorithm.kl_coef=0", ""),
        ("algorithm.overlong_penalty=2", "", "algorithm.overlong_tokens=8"),
        ("algorithm.max_batches=3", "", "algorithm.keep_accuracy=[0.1,0.9]"),
        ("algorithm.verifications=2", "verifier.kind=prm", ""),
        ("algorithm.verify_share=0.5", "verifier.enabled=false", ""),
        ("algorithm.shuffle_labels=true", "verifier.frozen=true", ""),
        ("algorithm.class_weights=inverse", "verifier.kind=prime", "verifier.kind=orm"),
        ("algorithm.class_decay=0.5", "algorithm.class_weights=none", ""),
        ("generator.lora_alpha=8", "", "generator.lora_rank=4"),
        ("verifier.beta=0.1", "", "verifier.kind=prime"),
        ("verifier.step_separator=;", "", "verifier.kind=prm"),
        ("verifier.verdict=own:verdict", "verifier.kind=orm", ""),
        ("verifier.top_p=0.9", "verifier.kind=orm", ""),
        ("eval.every=2", "", "eval.benchmarks=math500"),
        ("distill.keep=right", "distill.role=verifier", ""),
        ("distill.concurrency=2", "", "distill.endpoint=http://127.0.0.1/v1"),
    ],
)
def test_a_setting_without_effect_is_refused_unless_the_run_began_with_it(setting, without_effect, with_effect):
    find_unused = unused_in_distill if setting.startswith("distill.") else unused_in_training

    def check(config, stored=None):
        return refuse_unused(config, find_unused(config), stored)

    check(tiny_config("run", setting, *with_effect.split()))
    config = tiny_config("run", setting, *without_effect.split())
    plain = tiny_config("run", *without_effect.split())
    for stored in (None, plain):
        with pytest.raises(InputError, match=f"^{setting.partition('=')[0]} = .* has no effect without"):
            check(config, stored)
    assert check(config, config) == check(plain, config) == config


def test_the_docs_give_every_key_with_its_default():
    documented = dict(
        re.findall(r"^\| `([a-zA-Z]+\.\w+)` \| `?([^|`]*)`? \|", (ROOT / "docs/config.md").read_text(), re.M)
    )
    defaults = asdict(Config())
    for key in KEY_TYPES:
        table, name = key.split(".")
        stated = documented[key if key in documented else f"ROLE.{name}"]
        assert json.loads(stated) == json.loads(json.dumps(defaults[table][name])), key
    assert {key.replace("ROLE", "generator") for key in documented} <= KEY_TYPES.keys()


def test_overrides_and_partial_tables(tmp_path):
    config = tiny_config("2024", "algorithm.estimator=reinforce_pp", "algorithm.alpha=0.3", "generator.lr=1")
    assert (config.run.dir, config.generator.lr, config.verifier.format_weight) == ("2024", 1.0, 0.8)
    assert (config.algorithm.alpha, config.algorithm.kl_kind, config.algorithm.entropy_coef) == (0.3, "mse", 0)


@pytest.fixture
def files(tmp_path, models, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "raises.py").write_text("def score(question, answer, response):\n    return {}['oops']\n")
    texts = {"cut.jsonl": '{"question": "a", "answer": 1}\n{"ques', "keys.jsonl": '{"q": 1}', "none.jsonl": "\n"}
    for name, text in (texts | {"bad.parquet": "no", "slotless.txt": "Solve it", "used/metrics.jsonl": "{}"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("good", "t5", "bare", "torn", "mute", "deeper", "wider"):
        shutil.copytree(models["llama"], name)
    settings = json.loads((tmp_path / "good/config.json").read_text())
    changes = {"t5": {"model_type": "t5"}, "deeper": {"num_hidden_layers": 3}, "wider": {"vocab_size": 400}}
    for name, change in changes.items():
        (tmp_path / name / "config.json").write_text(json.dumps(settings | change))
    (tmp_path / "bare/model.safetensors").unlink()
    (tmp_path / "mute/tokenizer.json").unlink()
    (tmp_path / "torn/model.safetensors").write_bytes((tmp_path / "good/model.safetensors").read_bytes()[:9000])
    return tmp_path


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.stpes=3", "did you mean run.steps"),
        ("steps=3", "did you mean run.steps"),
        ("run.steps", "write key=value"),
        ("run.steps=0", "run.steps = 0: it should be greater than or equal to 1"),
        ("run.steps=true", "run.steps = True"),
        ("generator.lr=nan", "generator.lr = nan"),
        ("schedule.mode=fast", "'overlap' or 'async'"),
        ("algorithm.group_size=1", "no baseline"),
        ("algorithm.mini_batches=17", "exceeds algorithm.problems = 16"),
        ("algorithm.alpha_min=0.5", "below algorithm.alpha_min"),
        ("generator.frozen=true verifier.enabled=false", "nothing would train"),
        pytest.param("verifier.top_p=0.9 algorithm.importance_cap=2", "set top_p to 1"),
        ("run.attention=varlen", "needs a GPU"),
        ("run.dir=used", "already holds metrics.jsonl"),
        ("run.dir=cut.jsonl/run", "not a writable folder"),
        ("data.train=gone.jsonl", "'gone.jsonl' is not a file"),
        ("data.train=cut.jsonl", "cut.jsonl, row 2"),
        ("data.train=keys.jsonl", "has the columns ['q']"),
        ("data.train=none.jsonl", "holds no problems"),
        ("data.train=bad.parquet", "not readable Parquet"),
        ("generator.template=gone.txt", "No such file"),
        ("verifier.template=slotless.txt", "has no {problem}"),
        ("verifier.chat=true", "has no chat template"),
        ("generator.model=./gone", "is not a folder"),
        ("generator.model=builtin:math", "the only built-in model is builtin:letters"),
        ("verifier.model=used", "has no config.json"),
        ("verifier.model=t5", "is a 't5' model"),
        ("verifier.model=bare", "has no model.safetensors"),
        ("verifier.model=torn", "cannot be read"),
        ("verifier.model=mute", "has no tokenizer.json"),
        ("verifier.model=deeper", "model.layers.2"),
        ("verifier.model=wider", "(400, 64)"),
        ("generator.max_response_tokens=9000", "the model has 4096 positions"),
        ("generator.max_prompt_tokens=2", "too few for every problem"),
        ("verifier.cache_gib=1e-6", "cannot hold one sequence"),
        ("grading.reward=gone.py:score", "a grader did not start (InputError: gone.py: No such"),
        ("grading.reward=raises.py:score", "fails on every row that was tried (KeyError: 'oops')"),
        ("grading.reward=score", "write FILE.py:function"),
        ("data.where=math", "write column=value"),
        ("data.train=[1]", "data.train = [1]"),
        ("data.train=", "data.train is not set"),
        ("verifier.model=", "verifier.model is not set"),
        ("memory.host_gib=0.5", "does not fit: it needs"),
        ("memory.shard_ranks=2", "does not divide 1 ranks"),
        ("schedule.mode=async memory.sharing=engines", "samples while it trains"),
        ("schedule.mode=async algorithm.importance_cap=0", "need importance weights"),
        ("schedule.mode=serial memory.sharing=all", "one thing at a time"),
        ("algorithm.verify_share=0.5 algorithm.estimator=reinforce_pp", "would bias reinforce_pp"),
        ("verifier.frozen=true verifier.lora_rank=4", "no effect without verifier.frozen=false"),
        ("engine.speculation=true", "needs vLLM on a GPU"),
        ("engine.vllm.speculative_config.rejection_sample_method=synthetic", "would not have sampled"),
        ("schedule.steps_per_wake=2 schedule.mode=async", "use one"),
        ("schedule.steps_per_wake=2 algorithm.importance_cap=0", "need importance weights"),
        ("engine.fp8=true", "needs vLLM on a GPU"),
        ("engine.kind=torch engine.vllm.block_size=32", "the engine is torch"),
        ("engine.vllm.dtype=float16", "is set by the trainer"),
        ("engine.vllm.speculative_config.model=draft", "would lose its weights"),
        ("engine.vllm.a=1 engine.vllm.a.b=2", "so is a itself"),
        ("engine.tensor_parallel=2", "engine.tensor_parallel = 2 needs vLLM"),
        ("run.dir=", "name a folder"),
        ("run.date=31.1.2026", "write it as 2026-01-31"),
        ("schedule.max_staleness=4", "has no effect without schedule.mode=async"),
        ("algorithm.dual_clip=3 algorithm.loss=cispo", "has no effect without algorithm.loss=ppo"),
        ("algorithm.dual_clip=1.1", "within the usual clip"),
        ("algorithm.overlong_tokens=9000", "exceeds generator.max_response_tokens"),
        ("algorithm.alpha_min=0", "cannot be reached by the exp schedule"),
        ("algorithm.importance_cap=0.5", "use 1 or more"),
        ("algorithm.keep_accuracy=[0.9,0.1]", "would keep no group"),
        ("algorithm.advantage=raises.py:score algorithm.zero_advantage_share=0.5", "needs the built-in advantages"),
        ("generator.mean_response_tokens=9000", "exceeds max_response_tokens"),
        ("eval.temperature=0.001", "use 0.01 or more"),
        ("checkpoint.best=letters/pass@1", "is not scored"),
        ("verifier.enabled=false eval.samples=2 eval.votes=1", "needs the verifier"),
        ("verifier.kind=orm generator.frozen=true", "learns only in generator steps"),
        ("verifier.kind=orm algorithm.shuffle_labels=true", "has no engine"),
        ("verifier.kind=prime verifier.frozen=true", "so every reward 0"),
        ("verifier.kind=prime algorithm.zero_advantage_share=0.5", "PRIME leaves one out"),
        ("verifier.kind=prime verifier.reference=good", "remove it for training"),
        ("grading.reward=raises.py:grade", "has no function grade"),
        ("grading.reward=raises:score", "fails on every row that was tried (KeyError: 'oops')"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(files, capfd, overrides, message):
    base = ["run.dir=run", "run.device=cpu", "generator.model=good", "verifier.model=good"]
    with exits_with(2):
        main(["train", TINY, *base, *overrides.split()])
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not (files / "run").exists()


def without_status_lines(text):
    return [line for line in text.splitlines() if not line.startswith("... ")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.toml"], "No such file"),
        ([TINY, "verifier.model=no-such-model"], "check the name"),
        ([], "required"),
        ([str(ROOT / "configs/smoke.toml"), "data.train=builtin:letters", "verifier.model=./gone"], "not a folder"),
    ],
)
def test_the_real_command_prints_one_line(tmp_path, monkeypatch, arguments, message):
    find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [sys.executable, "-m", "tango_fast", "train", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = without_status_lines(done.stderr)
    assert done.returncode == 2 and message in line


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_error():
    command = [sys.executable, "-u", "-m", "tango_fast", "plan", "paper", "--gpus", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert not without_status_lines(process.stderr.read().decode())
    assert process.returncode == 0
