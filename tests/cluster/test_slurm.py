"""configs/paper.sbatch under real Slurm: when the job requeues itself, and when it must not."""

import tempfile
import time
from pathlib import Path

import pytest
from nodes import steps_logged, wait_until
from slurm import Slurm
from support import ROOT, read_jsonl, shared_file

from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.model.find import find_model

pytestmark = pytest.mark.cluster


@pytest.fixture
def slurm(two_nodes, tmp_path):
    with tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as folder:
        yield Slurm(two_nodes, tmp_path, Path(folder))


@pytest.fixture
def submit(slurm, obedient, tmp_path):
    """Return a function that submits a run, and waits for its third step."""

    def submit(*overrides, **keywords):
        slurm.submit(*obedient, *overrides, **keywords)
        wait_until(lambda: steps_logged(tmp_path / "run") >= 3, explain=slurm.explain)

    return submit


def preempt(slurm):
    slurm.run("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@pytest.mark.parametrize("fault", ["rank 0", "rank 1", "engine", "hang"])
def test_after_a_failure_the_job_is_requeued_keeps_its_log_and_finishes(slurm, submit, tmp_path, fault):
    submit("run.steps=40", "checkpoint.every=2", "run.timeout=10")
    wait_until(CheckpointStore(tmp_path / "run").steps)
    node = slurm.nodes[fault != "rank 0"]
    if fault == "hang":
        (tmp_path / "node1.order").write_text("time.sleep(1000)")
    else:
        (node.engine() if fault == "engine" else node.rank()).kill()
    assert slurm.outcome() == ("COMPLETED", 0, 1), slurm.explain()
    first, second = slurm.output().split("attempt 2 of at most 6")
    assert "step 1 of 40" in first and "resuming after step" in second and "Traceback" not in slurm.output()
    errors = [line for line in first.splitlines() if line.startswith("error: ")]
    assert errors and all(node.name in line for line in errors)
    assert [row["step"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")] == list(range(1, 41))
    assert not list(tmp_path.glob(".tango-job-*"))


@pytest.mark.parametrize("cause", ["time limit", "preemption", "preemption with grace", "one host shuts down"])
def test_a_job_that_is_told_to_stop_saves_and_comes_back(slurm, submit, tmp_path, cause):
    submit(options=["--partition=grace"] if cause == "preemption with grace" else [])
    if cause == "time limit":
        slurm.run("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=15")
    elif cause == "one host shuts down":
        slurm.nodes[1].rank().terminate()
    else:
        preempt(slurm)
    wait_until(lambda: "resuming after step" in slurm.output(), 180, slurm.explain)
    saved = slurm.output().partition("stopped and saved after step ")[2].partition(":")[0]
    assert f"resuming after step {saved} " in slurm.output() and "Traceback" not in slurm.output(), slurm.output()


def test_requeues_are_bounded_and_the_exit_status_reaches_slurm(slurm, submit):
    submit(TANGO_MAX_REQUEUES=1)
    slurm.nodes[1].rank().kill()
    wait_until(lambda: slurm.output().count("step 1 of") == 2, 180, slurm.explain)
    slurm.run("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=15")
    assert slurm.outcome() == ("FAILED", 143, 1), slurm.explain()
    assert "has been requeued 1 times" in slurm.output() and slurm.field("Requeue") == "0"


@pytest.mark.parametrize(
    ("options", "state"), [([], "CANCELLED"), (["--signal=TERM"], "FAILED"), (["--signal=INT"], "FAILED")], ids=str
)
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, submit, tmp_path, options, state):
    submit()
    slurm.run("scancel", *options, slurm.job)
    slurm.outcome()
    time.sleep(10)
    assert slurm.outcome()[::2] == (state, 0), slurm.explain()
    assert CheckpointStore(tmp_path / "run").steps() == [steps_logged(tmp_path / "run")], slurm.explain()


@pytest.mark.parametrize("override", ["data.train=missing.jsonl", "run.stepz=1", "--no-such-flag"])
def test_bad_input_is_not_requeued(slurm, settings, override):
    slurm.submit(*settings, override)
    assert slurm.outcome() == ("FAILED", 2, 0), slurm.explain()


def test_a_users_function_that_stops_the_run_is_not_requeued(slurm, submit, tmp_path):
    submit()
    (tmp_path / "node1.order").write_text("1 / 0")
    assert slurm.outcome() == ("FAILED", 1, 0), slurm.explain()
    assert "your advantage failed" in slurm.output()


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.timeout(2400)
def test_the_smoke_run_on_vllm_finishes_although_a_rank_is_killed_halfway(slurm, tmp_path):
    find_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # The nodes have no network.
    run = tmp_path / "run"
    overrides = [f"data.train={shared_file('gsm8k/test.jsonl')}", f"run.dir={run}", "engine.kind=vllm"]
    overrides += ["checkpoint.every=1", "algorithm.group_size=4", "run.threads=1"]
    overrides += [f"grading.reward={ROOT}/examples/smoke/reward.py:score"]
    for role, tokens in (("generator", 24), ("verifier", 56)):
        overrides += [f"{role}.lora_rank=8", f"{role}.chat=false", f"{role}.max_response_tokens={tokens}"]
        overrides += [f"{role}.template={ROOT}/examples/smoke/{role}.txt"]
    slurm.submit("smoke", *overrides)
    wait_until(lambda: 2 in CheckpointStore(run).steps() or slurm.field("JobState") == "FAILED", 1200, slurm.explain)
    slurm.nodes[1].rank().kill()
    assert slurm.outcome(1200) == ("COMPLETED", 0, 1), slurm.explain()
    print(slurm.output(), (run / "metrics.jsonl").read_text())
    assert "error: rank 1 on node1 died" in slurm.output() and "resuming after step 2 of 4" in slurm.output()
    rows = read_jsonl(run / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4] and max(row["logprob_gap"] for row in rows) < 1e-3
    assert (run / "generator/model.safetensors").exists()
