"""Training with real vLLM engines that span two ranks, against engines on one rank."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from families import SETTINGS, stock, write_family
from support import alive, descendants, plain_logprobs, prepared, read_jsonl, tiny_config

import tango_fast
from tango_fast.cli import main
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.train import _require_matching_logprobs
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.weight_sync import Bucket
from tango_fast.errors import RunError
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.records import Request
from tango_fast.runtime.distributed import launch
from tango_fast.runtime.trace import Trace

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

STEPS = 7
SETTINGS_OF_A_RUN = (
    *("engine.kind=vllm", "run.threads=1", f"run.steps={STEPS}", "algorithm.problems=6", "verifier.lora_rank=4"),
    *("eval.benchmarks=builtin:letters", "eval.limit=6", "eval.every=2", "checkpoint.every=0", "grading.workers=1"),
)
IN_PAIRS = ("run.processes=2", "engine.tensor_parallel=2")
ROUNDING = 1e-5  # In fp32, the mean difference between an engine's log-probs and the trainer's is below this.


def train(folder, *settings):
    return tango_fast.train(tiny_config(folder, *SETTINGS_OF_A_RUN, *settings))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return a run on two ranks, each with engines of its own."""
    return train(tmp_path_factory.mktemp("one") / "run", "run.processes=2", "engine.tensor_parallel=1")


def assert_same_run(run, reference):
    found, expected = (read_jsonl(folder / "metrics.jsonl") for folder in (run, reference))
    assert len(found) == STEPS
    assert max(row["logprob_gap"] for row in found if not row["staleness"]) < ROUNDING
    for key in ("role", "sampled_tokens", "accuracy"):
        assert [row[key] for row in found] == [row[key] for row in expected]
    assert [row["grad_norm"] for row in found] == pytest.approx([row["grad_norm"] for row in expected], rel=1e-3)
    for step in (0, 2, STEPS):
        scores = [
            json.loads((folder / f"eval/step-{step:06d}/summary.json").read_text()) for folder in (run, reference)
        ]
        assert scores[0]["benchmarks"] == scores[1]["benchmarks"]


def interrupt(folder, send):
    """Start a run with engines of two, and call `send` on its processes after step 4. Return its status and errors.

    Check that it leaves no process, and nothing in /dev/shm.
    """
    command = [sys.executable, "-m", "tango_fast", "train", "tiny", f"run.dir={folder}", "run.device=cpu"]
    with (folder.parent / "errors").open("w+") as errors:
        run = subprocess.Popen([*command, *SETTINGS_OF_A_RUN, *IN_PAIRS], stderr=errors)
        while run.poll() is None and not (folder / "eval/step-000004").exists():
            time.sleep(0.01)
        processes = [psutil.Process(pid) for pid in (run.pid, *descendants(run.pid))]
        mapped = {Path(area.path) for process in workers_among(processes) for area in process.memory_maps()}
        queues = [path for path in mapped if path.match("/dev/shm/psm_*")]
        assert queues
        send(processes)
        status = run.wait(120)
        deadline = time.monotonic() + 15
        while any(alive(process.pid) for process in processes) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not [process for process in processes if alive(process.pid)]
        assert not [path for path in queues if path.exists()]
        errors.seek(0)
        return status, errors.read()


def workers_among(processes):
    return [process for process in processes if "Worker_TP" in " ".join(process.cmdline())]


def test_a_run_equals_one_with_engines_of_one_and_survives_a_dead_worker_and_another_size(tmp_path, reference):
    run = tmp_path / "run"
    status, errors = interrupt(run, lambda processes: workers_among(processes)[1].kill())
    assert status == 1
    assert "the run was saved after step" in errors and "the generator engine" in errors
    finished = read_jsonl(run / "metrics.jsonl")[-1]["step"]
    assert 4 <= finished < STEPS and (run / f"checkpoints/step-{finished:06d}").exists()
    assert sorted(path.name for path in run.glob("logs/*engine*")) == [
        "generator-engine-0.log",
        "verifier-engine-0.log",
    ]
    assert_same_run(train(run), reference)


def steps_with_a_stale_worker(world, job):
    """Take two steps, and then one in which the second rank gives its worker the weights that it had at the start."""
    with build_trainer(world, job) as trainer:
        policy = trainer.policies["generator"]
        gather = policy.weights
        initial = {name: weight.clone() for name, weight in gather(torch.float32)}
        results = [trainer.step(step) for step in (1, 2)]
        if world.rank == 1:
            policy.weights = lambda dtype: ((name, initial[name]) for name, _ in gather(dtype))
        return [*results, trainer.step(3)]


def test_a_worker_with_stale_weights_shows_in_the_logprob_gap_and_stops_the_run(tmp_path):
    settings = ["engine.kind=vllm", "verifier.enabled=false", "generator.lr=0.01", "run.threads=1", *IN_PAIRS]
    config = tiny_config(tmp_path, *settings)
    *fresh, stale = launch(config.run, steps_with_a_stale_worker, prepared(config))
    assert max(result.stats.logprob_gap for result in fresh) < ROUNDING
    with pytest.raises(RunError, match="engine and trainer disagree"):
        _require_matching_logprobs(config, stale)


@pytest.mark.long
def test_a_stop_signal_to_every_process_saves_the_run_as_a_stop_and_not_as_a_failure(tmp_path):
    def terminate_all(processes):
        for process in reversed(processes):
            process.terminate()

    status, errors = interrupt(tmp_path / "run", terminate_all)
    assert status == 128 + signal.SIGTERM
    assert "stopped and saved" in errors


@pytest.mark.long
@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_leaves_no_worker(tmp_path, rank):
    status, _ = interrupt(tmp_path / "run", lambda processes: os.kill(processes[1 + rank].pid, signal.SIGKILL))
    assert status == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    [
        ["schedule.mode=serial"],
        ["memory.shard_ranks=1", "memory.sharing=verifier", "memory.offload=idle_role"],
        ["run.processes=4", "schedule.split=true"],
        ["run.processes=4", "engine.tensor_parallel=4"],  # Each key-value head is then on two workers.
    ],
    ids=str,
)
def test_every_layout_gives_the_same_run(tmp_path, reference, layout):
    assert_same_run(train(tmp_path / "run", *IN_PAIRS, *layout), reference)


@pytest.mark.long
def test_async_mode_gives_the_same_run_as_with_engines_of_one(tmp_path):
    settings = ["schedule.mode=async", "schedule.max_staleness=1"]
    assert_same_run(train(tmp_path / "two", *IN_PAIRS, *settings), train(tmp_path / "one", *settings))


@pytest.mark.long
@pytest.mark.parametrize("kind", [kind for kind in SETTINGS if kind not in ("phi", "qwen3_5", "qwen3_moe")])
def test_each_family_matches_transformers_on_two_workers(tmp_path, kind):
    """Both workers read one bucket here. vLLM's CPU build has no kernels for experts or recurrent layers."""
    source = replace(find_model(str(write_family(tmp_path, kind))), stop_ids=())
    spec = EngineSpec("vllm", source, torch.device("cpu"), torch.float32, 256, 4, 2**26, devices=2)
    request = Request(np.arange(20, 70, dtype=np.int32), 0, 24)
    with closing(Bucket([ModelInfo(source.config)], spec.dtype, spec.device)) as bucket:
        group = EngineGroup(bucket, [bucket.handle] * 2)
        with closing(Engine("engine", spec, group, tmp_path / "engine.log", Trace())) as engine:
            engine.wake(spec.read_files(0))
            engine.resume(1)
            completion = engine.submit(request).result()
    expected, _ = plain_logprobs(stock(tmp_path), request.prompt, completion.tokens)
    assert completion.logprobs == pytest.approx(expected.detach().numpy(), abs=2e-4)


@pytest.mark.long
def test_doctor_checks_an_engine_on_two_devices(capfd):
    main(["doctor", "--engine=vllm", "--tensor-parallel=2", "--json"])
    checks = json.loads(capfd.readouterr().out.splitlines()[-1])["checks"]
    spanning = {check["name"]: check["passed"] for check in checks if check["path"] == "vllm on 2 devices"}
    assert spanning == {"weight transfer": True, "sleep, update and wake": True, "sampling distribution": True}


@pytest.mark.long
def test_plan_measures_engines_on_two_ranks(capfd):
    main(["plan", "tiny", "--measure", "--candidates=1", "--json", "engine.kind=vllm", "run.device=cpu", *IN_PAIRS])
    (candidate,) = json.loads(capfd.readouterr().out.splitlines()[-1])["candidates"]
    assert candidate["settings"]["engine.tensor_parallel"] == 2
    assert candidate["measured_seconds"] > 0


FAIL_IN_SECOND_WORKER = """
import multiprocessing, sys

class FailingFinder:
    def find_spec(self, name, *_):
        if name == "tango_fast.engines.vllm_worker" and multiprocessing.current_process().name == "VllmWorker-1":
            from vllm.v1.worker.cpu_worker import CPUWorker

            def sample_tokens(*_):
                raise MemoryError("the second worker is out of memory")

            CPUWorker.sample_tokens = sample_tokens

sys.meta_path.insert(0, FailingFinder())
"""


@pytest.mark.long
def test_an_error_in_the_second_worker_ends_the_engine(tmp_path, models, monkeypatch):
    """vLLM itself would only log it, and return the first worker's samples."""
    (tmp_path / "sitecustomize.py").write_text(FAIL_IN_SECOND_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    source = replace(find_model(str(models["qwen2"])), stop_ids=())
    spec = EngineSpec("vllm", source, torch.device("cpu"), torch.float32, 256, 4, 2**26, from_files=True, devices=2)
    with closing(Engine("engine", spec, None, tmp_path / "engine.log", Trace())) as engine:
        engine.wait_until_started()
        engine.resume(1)
        with pytest.raises(RunError, match="the engine"):
            engine.submit(Request(np.arange(20, 70, dtype=np.int32), 0, 24)).result()
    assert "the second worker is out of memory" in (tmp_path / "engine.log").read_text()
