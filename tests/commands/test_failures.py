"""A dead or hung process never hangs the job, and a run that goes wrong says so."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, alive, descendants, read_jsonl

from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.schema import Config
from tango_fast.reporting.health import HealthMonitor
from tango_fast.reporting.metrics import CONFUSION
from tango_fast.runtime.processes import Worker

pytestmark = pytest.mark.slow


def start_run(folder, *overrides):
    settings = f"run.dir={folder}", "run.steps=1000", "run.device=cpu", "engine.kind=torch", "algorithm.problems=2"
    command = [sys.executable, "-m", "tango_fast", "train", ROOT / "configs/tiny.toml", *settings, *overrides]
    with (folder / "stderr").open("w") as stderr:
        return subprocess.Popen([*command, "grading.workers=1"], stderr=stderr)


def wait_for_step(folder, process, step):
    path = folder / "metrics.jsonl"
    while not path.exists() or path.read_text().count("\n") < step:
        assert process.poll() is None, (folder / "stderr").read_text()
        time.sleep(0.05)


def engines(pid):
    return [child for child in descendants(pid) if "-engine-" in os.readlink(f"/proc/{child}/fd/2")]


def all_end(family):
    deadline = time.monotonic() + 10
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return not any(map(alive, family))


@pytest.mark.parametrize(
    ("victim", "number", "ranks", "cause"),
    [
        ("launcher", signal.SIGKILL, 2, ""),
        ("engine", signal.SIGKILL, 2, "and stopped: the generator engine was killed by signal 9"),
        ("engine", signal.SIGSTOP, 1, "and stopped: the generator engine hung"),
        ("rank", signal.SIGKILL, 2, "error: rank 0 was killed by signal 9"),
        ("rank", signal.SIGSTOP, 2, f"error: rank 0 on {socket.gethostname()} hung"),
    ],
)
def test_every_process_ends_with_the_cause(tmp_path, victim, number, ranks, cause):
    with start_run(tmp_path, f"run.processes={ranks}", "verifier.enabled=false", "run.timeout=10") as process:
        try:
            wait_for_step(tmp_path, process, 1)
            family = descendants(process.pid)
            assert len(engines(process.pid)) == ranks
            os.kill({"launcher": process.pid, "engine": engines(process.pid)[0], "rank": family[0]}[victim], number)
            assert process.wait(60) == (-9 if victim == "launcher" else 1)
        finally:
            process.kill()
    assert all_end(family) and cause in (tmp_path / "stderr").read_text()
    if victim != "launcher":
        assert socket.gethostname() in (tmp_path / "last-fault.txt").read_text()
    if victim == "engine":
        assert CheckpointStore(tmp_path).steps()[0] == len(read_jsonl(tmp_path / "metrics.jsonl"))


def start_a_stuck_worker(parent):
    parent.send(subprocess.Popen(["sleep", "100"]).pid)


def test_an_engines_own_workers_end_with_it():
    engine = Worker(start_a_stuck_worker, has_subprocesses=True)
    stuck = engine.connection.recv()
    assert alive(stuck)
    engine.kill()
    assert all_end([stuck])


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.long
def test_host_memory_is_flat_over_200_steps_and_a_grader_is_replaced(tmp_path):
    small = "algorithm.group_size=2", "generator.max_response_tokens=40", "verifier.max_response_tokens=4"
    with start_run(tmp_path, *small, "grading.timeout=1", "run.trace=true") as process:
        try:
            for step, number in ((5, signal.SIGKILL), (15, signal.SIGSTOP)):
                wait_for_step(tmp_path, process, step)
                (grader,) = set(descendants(process.pid)) - set(engines(process.pid))
                os.kill(grader, number)
            held = []
            for step in (35, 235):
                wait_for_step(tmp_path, process, step)
                held.append(sum(map(resident_mib, [process.pid, *descendants(process.pid)])))
        finally:
            process.kill()
    assert held[1] - held[0] < 40  # A checkpoint's copy takes 3 MiB, so a leak of those would show.
    assert sum(row["grader_timeouts"] for row in read_jsonl(tmp_path / "metrics.jsonl")[:200]) == 1
    assert "of verifications are truncated: raise verifier.max_response_tokens" in (tmp_path / "stderr").read_text()


HEALTHY = {
    "role": "generator", "staleness": 0, "logprob_gap": 0.02, "accuracy": 0.6, "verifier_says_correct": 0.7,
    "no_answer": 10, "too_long_to_verify": 0, "grader_timeouts": 1, "grader_errors": 0, "solution_truncated": 0.02,
    "verification_truncated": 0.01, "verification_usable": 0.9, "advantage_abs": 0.5,
}  # fmt: skip


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"verifier_says_correct": 1.0, "accuracy": 0.97}, None),
        ({"verifier_says_correct": None, "verification_usable": None, "verification_truncated": None}, None),
        ({"logprob_gap": 0.1}, "the generator's log-prob gap has grown from 0.02 to"),
        ({"verifier_says_correct": 0.0}, "collapsed: it calls 100% of solutions incorrect, though 60% are right"),
        ({"verification_usable": 0.2}, "80% of verifications cannot be parsed"),
        (
            {"advantage_abs": 0, "accuracy": 1.0},
            "all been 0 for 8 steps, so it learns nothing; every solution is right",
        ),
        ({"advantage_abs": 0, "role": "verifier"}, "fine-tune it first"),
        ({"no_answer": 640}, "50% of solutions have no"),
        ({"solution_truncated": 0.4}, "40% of solutions are truncated"),
        ({"grader_timeouts": 128}, "10% of answers timed out"),
    ],
)
def test_each_problem_is_warned_of_once(change, words):
    health = HealthMonitor(Config())
    warnings = [
        text
        for step in range(1, 30)
        for text in health.warnings(HEALTHY | {"step": step} | (change if step > 10 else {}))
    ]
    assert [words in text for text in warnings] == ([True] if words else [])


@pytest.mark.parametrize(("passed", "warns"), [(5, True), (2, False)])
def test_a_verifier_that_stays_at_chance_is_warned_of_across_a_resume(passed, warns):
    counts = dict.fromkeys(CONFUSION, 0) | {
        "right_passed": 5,
        "right_failed": 5,
        "wrong_passed": passed,
        "wrong_failed": 5,
    }
    *earlier, last = (HEALTHY | counts | {"step": step} for step in range(1, 41))
    assert any("no better than chance" in text for text in HealthMonitor(Config(), earlier).warnings(last)) == warns
    assert not any(HealthMonitor(Config(), earlier[1:]).warnings(last))


@pytest.mark.parametrize(("wrong", "passed", "warns"), [(20, 17, True), (20, 8, False), (5, 5, False)])
def test_a_verifier_whose_balanced_accuracy_falls_is_warned_of_unless_it_saw_few_cases(wrong, passed, warns):
    def row(step, wrong, passed):
        counts = {"right_passed": 90, "right_failed": 10, "wrong_passed": passed, "wrong_failed": wrong - passed}
        return HEALTHY | dict.fromkeys(CONFUSION, 0) | counts | {"step": step}

    health = HealthMonitor(Config(), [row(step, wrong, wrong // 10) for step in range(1, 11)])
    warnings = [text for step in range(11, 31) for text in health.warnings(row(step, wrong, passed))]
    assert ["balanced accuracy has fallen from 0." in text for text in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"accuracy": 0.84, "solution_truncated": 1}, "are masked"),
        ({"accuracy": 0.84}, "the same reward"),
        ({"accuracy": 1}, "harder"),
    ],
)
def test_zero_advantages_are_given_their_true_cause(row, cause):
    health = HealthMonitor(Config().with_overrides({"algorithm.mask_truncated": True}))
    rows = (HEALTHY | row | {"step": step, "role": "generator", "advantage_abs": 0} for step in range(1, 9))
    assert [cause in text for row in rows for text in health.warnings(row) if "advantages" in text] == [True]
