"""Saving and resuming, with real processes that are stopped, killed and started again."""

import json
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from support import ROOT, alive, cached_model, descendants, distance, exits_with, plain_model, read_jsonl
from transformers import AutoTokenizer, GenerationConfig

from tango_fast.checkpoint import folder as run_folder
from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.store import CheckpointStore, checksum
from tango_fast.cli import main
from tango_fast.config.schema import RunConfig
from tango_fast.data.letters import NAME, TASKS
from tango_fast.errors import InputError
from tango_fast.model.find import find_model
from tango_fast.runtime.distributed import launch

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TANGO_KILLS", "4"))
STEPS = max(12, 2 * KILLS)
ROLES = ("generator", "verifier")
LEARNING = ("step", "role", "alpha", "loss", "grad_norm", "accuracy", "tokens")


def arguments(folder, *overrides):
    """Return the command line of a run on ten problems in batches of 5, so that every second step ends an epoch."""
    data = folder.parent / "problems.jsonl"
    if not data.exists():
        problems = TASKS[NAME].problems("train", 10)
        rows = ({"question": problem.question, "answer": problem.answer} for problem in problems)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    fixed = ["run.device=cpu", "engine.kind=torch", "schedule.mode=serial", "algorithm.problems=5", "grading.workers=1"]
    run = [f"run.dir={folder}", f"data.train={data}", f"run.steps={STEPS}", "checkpoint.every=1"]
    return ["train", str(ROOT / "configs/tiny.toml"), *fixed, *run, *overrides]


def start(folder, *overrides, **options):
    command = [sys.executable, "-m", "tango_fast", *arguments(folder, *overrides)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)


def wait_until(condition, process):
    while process.poll() is None and not condition():
        time.sleep(0.002)


def last_logged(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def history(folder):
    return [[row[key] for key in LEARNING] for row in read_jsonl(folder / "metrics.jsonl")]


def weights(folder):
    return {f"{role} {name}": w for role in ROLES for name, w in plain_model(folder / role).state_dict().items()}


def refused(capfd, command):
    capfd.readouterr()
    with exits_with(2):
        main(command)
    return capfd.readouterr().err.splitlines()[-1]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    main(arguments(folder, "checkpoint.keep=1000"))
    assert sum(row[4] > 0.01 for row in history(folder)) > STEPS / 2
    assert min(CheckpointStore(folder).state(STEPS).class_averages) > 0
    return folder


@pytest.fixture
def run_killed_after(unbroken, tmp_path):
    def at(step):
        """Return a copy of the unbroken run, as if it had been killed just before it committed the next checkpoint."""
        folder = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns(*ROLES))
        for later in range(step + 1, STEPS + 1):
            shutil.rmtree(CheckpointStore(folder).path(later))
        return folder

    return at


def test_killed_at_random_moments_it_ends_as_the_unbroken_run(unbroken, tmp_path):
    """Unlike the unbroken run, this one is also evaluated as it goes, which must change no training sample."""
    folder = tmp_path / "run"
    store = CheckpointStore(folder)
    rng = random.Random(0)
    in_saves = 0
    settings = "checkpoint.keep=1", f"eval.benchmarks={NAME}", "eval.every=3", "eval.limit=6"
    for kill in range(KILLS):
        began = max([0, *store.steps()])
        with start(folder, *settings) as process:
            if kill % 2:  # Kill it during a save.
                wait_until(lambda began=began: store.path(began + 2, ".partial").exists(), process)
                time.sleep(rng.uniform(0, 0.02))
            else:  # Kill it anywhere in the next step or two, or while it starts.
                wait_until(lambda began=began: store.path(began + 1).exists() or rng.random() < 5e-5, process)
                time.sleep(rng.uniform(0, 0.3))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_saves += any(store.folder.glob("*.partial"))
    main(arguments(folder, *settings))
    assert list(run_folder.folders_by_step(folder / "eval")) == [*range(0, STEPS, 3), STEPS]
    assert read_jsonl(folder / "samples.jsonl") == read_jsonl(unbroken / "samples.jsonl")
    assert in_saves and distance(weights(folder), weights(unbroken)) == 0
    assert history(folder) == history(unbroken)
    assert [path.name for path in store.folder.iterdir()] == [f"step-{STEPS:06d}"]


def test_signals_save_and_it_resumes_on_any_number_of_ranks(unbroken, tmp_path, capfd):
    folder = tmp_path / "run"
    rarely = "checkpoint.every=1000"
    for ranks, number in ((2, signal.SIGTERM), (1, signal.SIGINT), (1, signal.SIGHUP)):
        began = last_logged(folder)
        with start(folder, rarely, f"run.processes={ranks}") as process:
            wait_until(lambda began=began: last_logged(folder) >= began + 2, process)
            family = descendants(process.pid)
            os.killpg(process.pid, number)  # Slurm and a terminal also signal every process.
            stderr = process.communicate()[1]
        assert process.returncode == 128 + number and "Traceback" not in stderr and not any(map(alive, family))
        assert f"stopped and saved after step {last_logged(folder)}" in stderr
        assert CheckpointStore(folder).steps()[0] == last_logged(folder)
    main(arguments(folder, rarely, "run.processes=3", "memory.offload=idle_role"))
    assert [row[:3] for row in history(folder)] == [row[:3] for row in history(unbroken)]
    assert distance(weights(folder), weights(unbroken)) < 1e-4


def test_a_run_resumes_exactly_between_the_steps_of_one_rollout_phase(tmp_path):
    settings = "schedule.steps_per_wake=4", "run.steps=7", "checkpoint.keep=7"
    source = tmp_path / "complete"
    main(arguments(source, *settings))
    rows = read_jsonl(source / "metrics.jsonl")
    assert [row["staleness"] for row in rows] == [0, 1, 1, 2, 0, 1, 1]
    assert "4 steps per rollout phase" in (source / "run.json").read_text()
    assert [bool(row["generator_passes"]) for row in rows] == [row["step"] in (1, 5) for row in rows]
    for ranks, limit in ((1, 0), (2, 1e-4)):
        later_files = shutil.ignore_patterns("step-00000[4-7]", *ROLES)
        folder = shutil.copytree(source, tmp_path / str(ranks), ignore=later_files)
        evaluation = f"eval.benchmarks={NAME}", "eval.every=2", "eval.limit=4"
        main(arguments(folder, *settings, f"run.processes={ranks}", *evaluation))
        assert distance(weights(folder), weights(source)) <= limit
        assert [row["staleness"] for row in read_jsonl(folder / "metrics.jsonl")] == [row["staleness"] for row in rows]


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(unbroken, run_killed_after, caplog):
    folder = run_killed_after(STEPS)
    store = CheckpointStore(folder)
    shard = store.path(STEPS) / "__0_0.distcp"
    flipped = bytearray(shard.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    shard.write_bytes(flipped)
    (store.path(STEPS - 1) / ".metadata").write_bytes(b"")
    (store.path(STEPS - 2) / "manifest.json").write_text("{")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    main(arguments(folder))
    assert all(f"{store.path(STEPS - back)} is damaged" in caplog.text for back in range(3))
    assert store.path(STEPS, ".damaged").exists() and history(folder) == history(unbroken)
    assert distance(weights(folder), weights(unbroken)) == 0


@pytest.mark.parametrize("name", ["__0_0.distcp", "manifest.json"])
@pytest.mark.parametrize("stand_in", [lambda path: None, Path.mkdir, os.mkfifo], ids=["missing", "error", "stalled"])
def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(run_killed_after, capfd, name, stand_in):
    folder = run_killed_after(2)
    store = CheckpointStore(folder)
    (store.path(2) / name).unlink()
    stand_in(store.path(2) / name)
    with exits_with(1):
        main(arguments(folder, "run.timeout=1"))
    stderr = capfd.readouterr().err
    assert f"cannot read checkpoint {store.path(2)} ({name}" in stderr and "is damaged" not in stderr
    assert sorted(store.folder.iterdir()) == [store.path(1), store.path(2)] and last_logged(folder) == STEPS


def test_with_no_intact_checkpoint_it_does_not_silently_start_again(run_killed_after, capfd):
    folder = run_killed_after(1)
    store = CheckpointStore(folder)
    (store.path(1) / "state.json").write_text("{}")
    assert "No checkpoint is intact" in refused(capfd, arguments(folder)) and last_logged(folder) == STEPS


def test_when_a_save_finds_no_room_the_old_checkpoint_stays(run_killed_after):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))  # The weights fit, but a checkpoint does not.

    folder = run_killed_after(3)
    store = CheckpointStore(folder)
    with start(folder, "checkpoint.keep=1", preexec_fn=limit_file_size) as process:
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "error: the checkpoint of step 4 was not saved" in stderr and "disk full" in stderr
    assert store.read_newest_intact().step == 3 and not any(store.folder.glob("*.partial"))


def test_a_changed_run_is_refused_with_the_difference_and_a_longer_one_is_not(
    run_killed_after, models, tmp_path, capfd
):
    folder = run_killed_after(STEPS)
    arguments(folder)
    (tmp_path / "other.jsonl").write_text("".join(reversed((tmp_path / "problems.jsonl").read_text().splitlines(True))))
    changes = {
        f"data.train={tmp_path}/other.jsonl": "data.train was '10 problems with fingerprint",
        f"verifier.model={models['llama']}": "verifier.model was",
        "algorithm.clip=0.3": "algorithm.clip was 0.2 and is now 0.3",
        "run.seed=1": "run.seed was 0",
        "run.steps=2": f"already at step {STEPS}",
    }
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for override, message in changes.items():
        assert message in refused(capfd, arguments(folder, override))
    with run_folder.lock_run_folder(folder):
        assert "another run is using" in refused(capfd, arguments(folder))
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    moved = shutil.copytree(cached_model("generator"), tmp_path / "moved")
    main(arguments(folder, f"run.steps={STEPS + 2}", f"generator.model={moved}", "schedule.mode=overlap"))
    assert [row[0] for row in history(folder)] == list(range(1, STEPS + 3))


def on_own_disk(world, root):
    folder = root / str(world.rank)
    folder.mkdir()
    run_folder._VISIBLE_SECONDS = 0.2
    run_folder.check_shared(folder, world)


def test_a_folder_that_a_rank_cannot_see_is_refused(tmp_path):
    with pytest.raises(InputError, match="rank 1 does not see"):
        launch(RunConfig(device="cpu", processes=2), on_own_disk, tmp_path)


def test_loading_never_runs_code_from_a_checkpoint(run_killed_after, tmp_path, capfd):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = run_killed_after(1)
    step = CheckpointStore(folder).path(1)
    (step / ".metadata").write_bytes(pickle.dumps(Touch()))
    manifest = json.loads((step / "manifest.json").read_text()) | {".metadata": checksum(step / ".metadata")}
    (step / "manifest.json").write_text(json.dumps(manifest))
    assert "is never run" in refused(capfd, ["export", str(folder), "--out", str(tmp_path / "out")])
    with pytest.raises(InputError, match="is never run"):
        tensors.load(step, {"x": torch.zeros(1)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("role", ROLES)
def test_an_export_has_the_logits_and_the_stop_ids(unbroken, tmp_path, role, capfd):
    main(["export", str(unbroken), "--role", role, "--out", str(tmp_path)])
    ids = AutoTokenizer.from_pretrained(tmp_path)("Last letters of: cat", return_tensors="pt").input_ids
    assert torch.equal(plain_model(tmp_path)(ids).logits, plain_model(unbroken / role)(ids).logits)
    stop_ids = tuple(GenerationConfig.from_pretrained(tmp_path).eos_token_id)
    assert stop_ids == find_model(str(cached_model(role))).stop_ids
    assert "already holds" in refused(capfd, ["export", str(unbroken), "--out", str(tmp_path)])


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Return a folder with an unbroken LoRA run, and with merged and adapter exports of the same run resumed."""
    root = tmp_path_factory.mktemp("lora")
    settings = (
        "generator.lora_rank=4",
        "generator.lr=1e-2",
        "verifier.enabled=false",
        "run.steps=3",
        "checkpoint.keep=3",
    )
    main(arguments(root / "unbroken", *settings))
    shutil.copytree(root / "unbroken", root / "run")
    shutil.rmtree(CheckpointStore(root / "run").path(3))
    main(arguments(root / "run", *settings))
    for name, flags in (("merged", []), ("adapter", ["--no-merge"])):
        main(["export", str(root / "run"), "--out", str(root / name), *flags])
    return root


def test_lora_resumes_and_exports_merged_or_for_peft(exports):
    ids = torch.arange(30)[None]
    base = plain_model(cached_model("generator"))
    expected = plain_model(exports / "unbroken/generator")(ids).logits
    assert (base(ids).logits - expected).abs().max() > 0.1
    for model in (plain_model(exports / "merged"), PeftModel.from_pretrained(base, exports / "adapter")):
        torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=0)


IN_VLLM = """
import json, sys
from tango_fast.engines.vllm_engine import LLM, SamplingParams  # This also loads the CPU kernels.
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.lora_model import LoRAModel
llm = LLM(sys.argv[1] + "/merged", dtype="float32", max_model_len=256, kv_cache_memory_bytes=2**26, enforce_eager=True,
          gpu_memory_utilization=0.05, distributed_executor_backend="uni")
(output,) = llm.generate(["Last letters of: cat fish"], SamplingParams(temperature=0, max_tokens=40))
folder = sys.argv[1] + "/adapter"
helper = PEFTHelper.from_local_dir(folder, 256)
adapter = LoRAModel.from_local_checkpoint(folder, set(helper.target_modules), helper, lora_model_id=1, device="cpu")
with open(sys.argv[1] + "/out.json", "w") as file:
    json.dump([output.prompt_token_ids, list(output.outputs[0].token_ids), len(adapter.loras)], file)
"""


@pytest.mark.vllm
def test_vllm_loads_an_export(exports):
    from tango_fast.engines.client import child_environment

    subprocess.run([sys.executable, "-c", IN_VLLM, exports], env=child_environment(torch.device("cpu")), check=True)
    prompt, tokens, adapted = json.loads((exports / "out.json").read_text())
    expected = plain_model(exports / "merged").generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40)
    assert prompt + tokens == expected[0].tolist() and adapted == 2 * 7
