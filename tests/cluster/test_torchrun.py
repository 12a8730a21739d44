"""Failures on several nodes under plain torchrun: who is named, how soon, and whether the run comes back."""

import os
import signal
import sys
import time

import pytest
from nodes import nodes_in, steps_logged, torchrun, wait_until
from support import read_jsonl

from tango_fast.checkpoint.store import CheckpointStore

pytestmark = pytest.mark.cluster

TRAIN = "-m", "tango_fast", "train"
RESTARTS = "--max-restarts=3"


def start(nodes, settings, **keywords):
    return [torchrun(node, len(nodes), *TRAIN, *settings, **keywords) for node in nodes]


def outputs(nodes):
    return "\n".join(f"--- {node.name}\n{node.output()}" for node in nodes)


def wait_for_step(nodes, run, step):
    wait_until(lambda: steps_logged(run) >= step, explain=lambda: outputs(nodes))


def statuses(nodes, agents, seconds):
    wait_until(lambda: all(agent.poll() is not None for agent in agents), seconds, lambda: outputs(nodes))
    return [agent.returncode for agent in agents]


def assert_no_process_is_left(nodes):
    wait_until(lambda: not any(node.processes() for node in nodes), 10, lambda: [node.processes() for node in nodes])


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], marks=pytest.mark.slow, id="static"),  # This is the case that CI runs.
        pytest.param(["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=test"], id="c10d"),
    ],
)
def test_a_killed_rank_is_named_and_one_restart_finishes_the_run(two_nodes, settings, tmp_path, options):
    run = tmp_path / "run"
    agents = start(two_nodes, [*settings, "run.steps=12", "checkpoint.every=2"], options=["--max-restarts=1", *options])
    wait_until(CheckpointStore(run).steps, explain=lambda: outputs(two_nodes))
    two_nodes[1].rank().kill()
    assert statuses(two_nodes, agents, 120) == [0, 0], outputs(two_nodes)
    assert "error: rank 1 on node1 died" in two_nodes[0].output() and "resuming after step" in two_nodes[0].output()
    assert "the last attempt ended early: rank 1 on node1 died" in (run / "warnings.jsonl").read_text()
    rows = read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert all(row["slowest_host"] == f"node{row['slowest_rank']}" for row in rows)
    assert_no_process_is_left(two_nodes)


FAULTS = {
    "rank killed": lambda node: node.rank().kill(),
    "rank stopped": lambda node: node.rank().suspend(),
    "engine killed": lambda node: node.engine().kill(),
    "engine stopped": lambda node: node.engine().suspend(),
    "launcher killed": lambda node: node.rank().parent().kill(),
    "node killed": lambda node: node.signal_all(signal.SIGKILL),
    "node stopped": lambda node: node.signal_all(signal.SIGSTOP),
    "link down": lambda node: node.set_link("down"),
}


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("fault", FAULTS)
def test_with_default_settings_the_host_is_named_within_a_minute(two_nodes, settings, tmp_path, fault, victim):
    agents = start(two_nodes, settings)
    wait_for_step(two_nodes, tmp_path / "run", 2)
    culprit = two_nodes[victim]
    witness = two_nodes[1 - victim]
    began = time.monotonic()
    FAULTS[fault](culprit)
    assert statuses(two_nodes, [agents[1 - victim]], 60) == [1]
    print(f"{fault} on {culprit.name}: {time.monotonic() - began:.0f} s, {witness.errors()}")
    assert culprit.name in witness.errors()[0], outputs(two_nodes)
    recorded = (tmp_path / "run/last-fault.txt").read_text()
    assert culprit.name in recorded and (witness.name not in recorded or "has not answered" in recorded)
    if fault != "node stopped":
        assert_no_process_is_left(two_nodes)


def test_of_three_nodes_with_two_ranks_each_only_the_guilty_one_is_named(settings, tmp_path):
    with nodes_in(tmp_path, 3) as nodes:
        agents = start(nodes, [*settings, "algorithm.problems=6"], ranks=2)
        wait_until(lambda: steps_logged(tmp_path / "run"), 400, lambda: outputs(nodes))
        nodes[2].rank().kill()
        assert statuses(nodes, agents, 60) == [1, 1, 1]
        errors = [line for node in nodes for line in node.errors()]
        assert len(errors) == 5 and all("rank 4 on node2 died" in line for line in errors), outputs(nodes)
        assert_no_process_is_left(nodes)


@pytest.mark.parametrize("fault", ["rank stopped", "engine killed", "link down"])
def test_torchrun_restarts_after_other_failures_too(two_nodes, settings, tmp_path, fault):
    agents = start(two_nodes, [*settings, "run.steps=30", "checkpoint.every=2"], options=["--max-restarts=1"])
    wait_until(CheckpointStore(tmp_path / "run").steps, explain=lambda: outputs(two_nodes))
    FAULTS[fault](two_nodes[1])
    wait_until(lambda: all(node.errors() for node in two_nodes), 60, lambda: outputs(two_nodes))
    two_nodes[1].set_link("up")
    assert statuses(two_nodes, agents, 240) == [0, 0], outputs(two_nodes)
    assert "resuming after step" in two_nodes[0].output() and steps_logged(tmp_path / "run") == 30


@pytest.mark.parametrize("victim", [0, 1])
def test_a_link_that_is_down_for_20_seconds_costs_nothing(two_nodes, settings, tmp_path, victim):
    agents = start(two_nodes, settings)
    wait_for_step(two_nodes, tmp_path / "run", 2)
    two_nodes[victim].set_link("down")
    time.sleep(20)
    two_nodes[victim].set_link("up")
    time.sleep(35)  # Any limit that the outage had started would have run out by now.
    wait_for_step(two_nodes, tmp_path / "run", steps_logged(tmp_path / "run") + 2)
    assert [agent.poll() for agent in agents] == [None, None] and "error" not in outputs(two_nodes)


def test_a_rank_that_holds_the_gil_for_over_a_minute_is_left_alone(two_nodes, obedient, tmp_path):
    agents = start(two_nodes, [*obedient, "run.steps=30"])
    wait_for_step(two_nodes, tmp_path / "run", 2)
    (tmp_path / "node1.order").write_text("ctypes.PyDLL(None).sleep(70)")
    assert statuses(two_nodes, agents, 180) == [0, 0], outputs(two_nodes)
    slowest = max(read_jsonl(tmp_path / "run/metrics.jsonl"), key=lambda row: row["seconds"])
    assert slowest["slowest_host"] == "node1" and slowest["seconds_slowest_rank"] >= 70


def test_an_engine_may_take_longer_to_start_than_a_rank_may_hang(two_nodes, settings, tmp_path):
    slow_start = "import os, time\ntime.sleep(43 * ('VLLM_ENABLE_V1_MULTIPROCESSING' in os.environ))\n"
    (two_nodes[1].folder / "sitecustomize.py").write_text(slow_start)
    settings = [*settings, "run.steps=1", "run.timeout=20"]
    began = time.monotonic()
    agents = [torchrun(node, 2, *TRAIN, *settings, PYTHONPATH=node.folder) for node in two_nodes]
    assert statuses(two_nodes, agents, 150) == [0, 0], outputs(two_nodes)
    assert time.monotonic() - began > 43  # The delay did reach the engine.


@pytest.mark.parametrize("hang", ["time.sleep(1000)", "ctypes.PyDLL(None).sleep(1000)"])
def test_a_hung_rank_is_named_after_twice_the_timeout(two_nodes, obedient, tmp_path, hang):
    agents = start(two_nodes, [*obedient, "run.timeout=10"])
    wait_for_step(two_nodes, tmp_path / "run", 2)
    (tmp_path / "node1.order").write_text(hang)
    assert statuses(two_nodes, agents, 50) == [1, 1]
    for text in (*(node.errors()[0] for node in two_nodes), (tmp_path / "run/last-fault.txt").read_text()):
        assert "rank 1 on node1 hung: no progress for 20 s" in text and "node0" not in text
    assert (tmp_path / "run/logs/hang/gloo-rank-0").stat().st_size
    assert_no_process_is_left(two_nodes)


@pytest.mark.parametrize(
    ("override", "reason"),
    [("data.train=missing.jsonl", "'missing.jsonl' is not a file"), ("run.stepz=1", "unknown key 'run.stepz'")],
)
def test_a_node_that_refuses_its_input_stops_the_other_for_good(two_nodes, settings, tmp_path, override, reason):
    agents = [
        torchrun(node, 2, *TRAIN, *settings, *more, options=[RESTARTS])
        for node, more in zip(two_nodes, ([], [override]), strict=True)
    ]
    assert statuses(two_nodes, agents, 120) == [1, 1]
    first, *later = two_nodes[0].errors()
    assert f"rank 1 on node1 refused its input: {reason}" in first and "exitcode  : 2" in two_nodes[0].output()
    assert len(later) == 3 and all("not starting again" in line and reason in line for line in later)
    assert not (tmp_path / "run/run.json").exists()


def test_a_users_function_that_stops_the_run_is_not_tried_again(two_nodes, obedient, tmp_path):
    agents = start(two_nodes, obedient, options=[RESTARTS])
    wait_for_step(two_nodes, tmp_path / "run", 2)
    (tmp_path / "node1.order").write_text("1 / 0")
    assert statuses(two_nodes, agents, 120) == [1, 1]
    assert two_nodes[0].output().count("writing to") == 1 and "not starting again" in two_nodes[0].errors()[-1]
    assert "your advantage failed (ZeroDivisionError" in (tmp_path / "run/last-fault.txt").read_text()


def test_nodes_with_different_data_are_refused(two_nodes, settings, tmp_path):
    for node in two_nodes:
        (node.folder / "rows.jsonl").write_text(f'{{"question": "{node.name}", "answer": "1"}}\n')
    agents = [torchrun(node, 2, *TRAIN, *settings, "data.train=rows.jsonl", cwd=node.folder) for node in two_nodes]
    assert statuses(two_nodes, agents, 60) == [1, 1]
    assert all("on node1: give all nodes the same files" in node.errors()[0] for node in two_nodes)


def test_a_checkpoint_that_one_node_cannot_read_is_left_as_it_is(two_nodes, settings, tmp_path):
    store = CheckpointStore(tmp_path / "run")
    settings = [*settings, "checkpoint.every=1"]
    assert statuses(two_nodes, start(two_nodes, [*settings, "run.steps=2"]), 120) == [0, 0], outputs(two_nodes)
    stale = f"mount -t tmpfs none {store.path(2)}"
    agents = [torchrun(two_nodes[0], 2, *TRAIN, *settings), torchrun(two_nodes[1], 2, *TRAIN, *settings, setup=stale)]
    assert statuses(two_nodes, agents, 60) == [1, 1]
    assert all("node1 cannot read checkpoint" in node.errors()[0] for node in two_nodes), outputs(two_nodes)
    assert sorted(store.folder.iterdir()) == [store.path(1), store.path(2)] and steps_logged(tmp_path / "run") == 2


def test_a_stalled_checkpoint_write_ends_the_run_and_names_its_host(two_nodes, settings, tmp_path):
    store = CheckpointStore(tmp_path / "run")
    agents = start(two_nodes, [*settings, "checkpoint.every=10", "run.timeout=10"])
    wait_for_step(two_nodes, tmp_path / "run", 1)
    store.path(20, ".partial").mkdir(parents=True)
    os.mkfifo(store.path(20, ".partial") / "__1_0.distcp")
    wait_for_step(two_nodes, tmp_path / "run", 20)
    assert statuses(two_nodes, agents, 40) == [1, 1]
    for text in (*(node.errors()[0] for node in two_nodes), (tmp_path / "run/last-fault.txt").read_text()):
        assert "the file system on node1 made no progress for 10 s" in text
    assert store.steps() == [10]


def test_a_cached_model_is_found_on_a_node_without_a_network(two_nodes):
    from tango_fast.model.find import find_model

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    find_model(name)
    code = "import sys; from tango_fast.model.find import find_model; print(find_model(sys.argv[1]).config.model_type)"
    assert two_nodes[0].start(sys.executable, "-c", code, name).wait(60) == 0
    assert two_nodes[0].output().splitlines()[-1] == "llama"
