"""Tests of the behaviour that matters on clusters, as far as one machine without a GPU can show it."""

import os
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import constants
from support import CPU, alive, graders_of

from tango_fast.config.schema import RunConfig
from tango_fast.data.store import Problems
from tango_fast.engines.client import child_environment
from tango_fast.errors import InputError, RunError, warn
from tango_fast.model.find import find_model
from tango_fast.records import Problem
from tango_fast.runtime import devices, hub
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.distributed import NO_TIMEOUT, launch
from tango_fast.runtime.files import node_folder, once_per_node, share_results_within_node
from tango_fast.runtime.progress import note_progress, run_file_io
from tango_fast.runtime.rendezvous import Member, rendezvous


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
def test_host_memory_respects_the_limit_of_a_parent_cgroup(tmp_path, line, file):
    (tmp_path / "cgroup").write_text(f"9:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    assert devices.host_memory_bytes(tmp_path / "cgroup", tmp_path) == 123456


def test_each_engine_has_its_own_triton_cache_and_one_compile_thread():
    first, second = (child_environment(torch.device("cuda", index)) for index in (0, 1))
    assert first["TRITON_CACHE_DIR"] != second["TRITON_CACHE_DIR"] and first["TORCHINDUCTOR_COMPILE_THREADS"] == "1"


def test_one_rank_of_a_node_reads_the_data_and_all_get_its_log_lines(caplog):
    reads = []

    def read():
        time.sleep(0.1)
        reads.append(1)
        warn("two rows are bad")
        return {"rows": len(reads)}

    for attempt in (1, 2):  # The file may have changed before a restart.
        with share_results_within_node(f"test-{attempt}"), ThreadPoolExecutor(4) as ranks:
            assert list(ranks.map(lambda _: once_per_node("problems", read), range(4))) == [{"rows": attempt}] * 4
    assert caplog.text.count("two rows are bad") == 8 and not list(node_folder().glob("attempt-test-*"))


def test_a_large_data_set_is_stored_on_the_nodes_own_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    problems = Problems.store(Problem("q" * 2**20, str(number)) for number in range(5))
    assert problems.block.is_relative_to(tmp_path) and problems[4].answer == "4"


def test_a_hub_that_never_answers_costs_one_short_wait(tmp_path, monkeypatch, caplog):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = find_model(name).folder
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent_server.getsockname()[1]}")
        monkeypatch.setattr(hub, "_PROBE_SECONDS", 0.2)
        assert find_model(name).folder == folder
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(InputError, match="download it on a host that has a network"):
            find_model(name)
    assert caplog.text.count("Hub does not answer") == 1 and not constants.HF_HUB_OFFLINE


def test_a_restarted_rank_does_not_join_the_previous_attempt():
    store = dist.HashStore()

    def join(rank):
        time.sleep(0.2 * (rank == 0))  # Rank 1 first sees the ID of the previous attempt.
        return rendezvous(store, rank, 2, Member(f"node{rank}", "127.0.0.1"), 10)

    with ThreadPoolExecutor(2) as ranks:
        first, second = (list(ranks.map(join, range(2))) for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]
    assert [member.host for member in second[0][1]] == ["node0", "node1"]
    with pytest.raises(RunError, match=r"ranks \[1\] did not start"):
        rendezvous(store, 0, 2, Member("node0", "127.0.0.1"), 0.2)


def rank_1_is_slow(world, makes_progress):
    """Delay rank 1 before a collective. Unless it reports progress meanwhile, it counts as hung."""
    # A hung rank must outlast the watchdog's grace period, or it may still finish the job.
    for _ in range((14 if makes_progress else 120) * world.rank):
        time.sleep(0.5)
        if makes_progress:
            note_progress()
    return world.sharded_over(1).gather(world.rank)


@pytest.mark.slow
def test_a_wait_is_limited_only_while_no_rank_makes_progress(tmp_path):
    run = replace(CPU, processes=2, timeout=2, dir=str(tmp_path))
    assert launch(run, rank_1_is_slow, True) == [0, 1]
    with pytest.raises(RunError, match=f"^rank 1 on {socket.gethostname()} hung: no progress for 4 s"):
        launch(run, rank_1_is_slow, False)
    assert "rank_1_is_slow" in (tmp_path / "logs/hang/stacks-rank-0.txt").read_text()


def measure_link_on_two_nodes(world):
    return replace(world, local_rank=world.rank % 2).node_link_gbit(), world.gather(world.rank)


@pytest.mark.slow
def test_each_node_measures_its_own_link_and_collectives_still_work_afterwards():
    gbit, ranks = launch(replace(CPU, processes=3), measure_link_on_two_nodes)  # The second node has only one rank.
    assert gbit > 0 and ranks == [0, 1, 2]


def read_group_timeouts(world):
    hybrid = world.sharded_over(1)
    groups = hybrid.replicas, hybrid.mesh.get_group(), world.host_group, dist.group.WORLD
    return [group._get_backend(torch.device("cpu")).options._timeout for group in groups]


@pytest.mark.slow
def test_no_group_times_out_before_the_watchdog():
    assert launch(replace(CPU, processes=2), read_group_timeouts) == [NO_TIMEOUT] * 4


def test_a_check_in_a_child_process_cannot_hang_for_ever():
    with pytest.raises(RunError, match=f"the check hung for 1 s on {socket.gethostname()}"):
        call_in_subprocesses([Call("the check", partial(time.sleep, 1000), timeout=1)])


def test_file_io_may_be_slow_but_may_not_stall(tmp_path):
    def write_slowly():
        for _ in range(15):
            (tmp_path / "file").write_text("x")
            time.sleep(0.1)
        return "written"

    assert run_file_io(write_slowly, 0.5) == "written"
    os.mkfifo(tmp_path / "stalled")
    with pytest.raises(TimeoutError, match=f"on {socket.gethostname()} made no progress"):
        run_file_io((tmp_path / "stalled").read_text, 0.5)
    (tmp_path / "stalled").write_text("This lets the thread end.")


SPAWNING_REWARD = """
import pathlib, subprocess, time
def score(question, answer, response):
    pathlib.Path(answer).write_text(str(subprocess.Popen(["sleep", "100"], start_new_session=response == "hang").pid))
    time.sleep(100 if response == "hang" else 0)
    return 1
"""


@pytest.mark.parametrize("ending", ["hang", "close", "killed"])
def test_a_process_started_by_a_reward_function_ends_with_its_grader(tmp_path, ending):
    (tmp_path / "own.py").write_text(SPAWNING_REWARD)
    with graders_of(f"{tmp_path}/own.py:score", 1, 2.0) as graders:
        graders.grade(Problem("", str(tmp_path / "pid")), ending).result()
        child_pid = int((tmp_path / "pid").read_text())
        (worker,) = graders._rewards._workers.values()
        if ending == "killed":
            os.kill(worker.process.pid, signal.SIGKILL)
        elif ending == "close":
            assert alive(child_pid)
            graders.close()
        deadline = time.monotonic() + 10
        while alive(child_pid) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not alive(child_pid)
