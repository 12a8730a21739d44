"""What clusters do otherwise, as far as one machine without a GPU can show it."""

import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from support import CPU, ROOT, alive, graders_of
from torch.distributed.run import get_args_parser

from tango_fast.config import RunConfig
from tango_fast.engines.client import child_environment
from tango_fast.errors import InputError
from tango_fast.records import Problem
from tango_fast.runtime import devices
from tango_fast.runtime.distributed import launch
from tango_fast.runtime.files import once_a_node


@pytest.mark.parametrize(("cuda", "advice"), [("13.0", "driver 580 or later"), (None, "has no CUDA")])
def test_a_gpu_that_cannot_be_used_is_refused(tmp_path, monkeypatch, cuda, advice):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=advice):
        devices.choose_compute(RunConfig())
    assert devices.choose_compute(CPU).device.type == "cpu"


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
    ],
)
def test_the_hosts_memory_is_that_of_a_nested_cgroup(tmp_path, line, file):
    (tmp_path / "own").write_text(f"9:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    assert devices.host_memory(tmp_path / "own", tmp_path) == 123456


def test_each_engine_compiles_alone_into_a_cache_of_its_own():
    first, second = (child_environment(torch.device("cuda", n)) for n in (0, 1))
    assert first["TRITON_CACHE_DIR"] != second["TRITON_CACHE_DIR"] and first["TORCHINDUCTOR_COMPILE_THREADS"] == "1"


def test_one_rank_of_a_node_asks_the_hub(tmp_path, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR"):
        monkeypatch.setenv(name, "1")
    asked = []

    def fetch():
        time.sleep(0.1)
        asked.append(1)
        return "folder"

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(lambda _: once_a_node(str(tmp_path), fetch), range(4))) == ["folder"] * 4 and asked == [1]


def test_the_batch_script_gives_a_save_its_time():
    script = (ROOT / "configs/paper.sbatch").read_text()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    (flag,) = (word for word in script.split() if word.startswith("--shutdown"))
    assert 600 < get_args_parser().parse_args([flag, "x"]).shutdown_timeout < int(script.split("TERM@")[1].split()[0])


def timeouts(world):
    hybrid = world.sharded_over(1)
    groups = hybrid.replicas, hybrid.mesh.get_group(), dist.group.WORLD
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups]


@pytest.mark.slow
def test_the_hybrid_meshs_groups_follow_run_timeout():
    assert launch(replace(CPU, processes=2, timeout=77), timeouts) == [154] * 3


SPAWNS = """
import pathlib, subprocess, time
def score(question, answer, response):
    pathlib.Path(answer).write_text(str(subprocess.Popen(["sleep", "100"], start_new_session=response == "hang").pid))
    time.sleep(100 if response == "hang" else 0)
    return 1
"""


@pytest.mark.parametrize("ending", ["hang", "close", "killed"])
def test_what_a_reward_starts_ends_with_its_grader(tmp_path, ending):
    (tmp_path / "own.py").write_text(SPAWNS)
    with graders_of(f"{tmp_path}/own.py:score", 1, 2.0) as graders:
        graders.submit(Problem("", str(tmp_path / "pid")), ending).result()
        started, (worker,) = int((tmp_path / "pid").read_text()), graders._rewards._workers.values()
        if ending == "killed":
            os.kill(worker.process.pid, signal.SIGKILL)
        elif ending == "close":
            assert alive(started)
            graders.close()
        deadline = time.monotonic() + 10
        while alive(started) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not alive(started)
