"""The report's choice of samples, its memory, its scores and its curves. test_use.py opens the page in a browser."""

import json
import re
import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from support import ROOT

from tango_fast.checkpoint.record import read_record
from tango_fast.reporting.charts import RunHistory, draw_learning_charts, smooth_curve
from tango_fast.reporting.report import report
from tango_fast.reporting.samples import choose_samples, describe_sample

TEXTS = {"question": "q", "answer": "4", "solution": "<step>2 + 2</step>", "verification": None}
TEXTS |= {"correct": False, "judgements": None, "final": None}


def write_samples(path, steps):
    """Write groups of 3 rows. Every fourth step trains the verifier, and steps 7 and 8 have a rare source."""
    with path.open("w") as file:
        for step in range(1, steps + 1):
            for group in range(4):
                source = 'rare, "question": ' if step in (7, 8) and not group else "ab"[group == 1]
                role = "generator" if step % 4 else "verifier"
                file.write(
                    3 * (json.dumps({"step": step, "role": role, "group": group, "source": source} | TEXTS) + "\n")
                )
    return path


def history(roles, **metrics):
    """Return a run with a step for each letter of `roles`, in which each of these metrics has a value."""
    folder = ROOT / "tests/checkpoint/format_1/run"
    names = {"g": "generator", "v": "verifier"}
    rows = [{"step": step, "role": names[role], **metrics} for step, role in enumerate(roles, 1)]
    return RunHistory(folder, read_record(folder), rows, {})


def test_samples_cover_the_run_both_roles_and_every_source(tmp_path):
    rows, saved = choose_samples(write_samples(tmp_path / "samples.jsonl", 400), 126)
    assert saved == 4800
    assert Counter(row["source"] for row in rows) == {'rare, "question": ': 6, "a": 60, "b": 60}
    assert set(Counter((row["step"], row["group"]) for row in rows).values()) == {3}
    assert [row["member"] for row in rows[:4]] == [1, 2, 3, 1]
    for source in "ab":
        steps = [row["step"] for row in rows if row["source"] == source]
        assert steps == sorted(steps, reverse=True) and (steps[0], steps[-1]) == (400, 1)
        assert {(step - 1) // 50 for step in steps} == set(range(8))
        assert {row["role"] for row in rows if row["source"] == source} == {"generator", "verifier"}


def test_a_small_file_is_shown_in_full_without_its_damaged_lines(tmp_path):
    path = write_samples(tmp_path / "samples.jsonl", 8)
    with path.open("a") as file:
        print("\0\0\0", "[1]", json.dumps(TEXTS | {"step": 9}, separators=(",", ":")), sep="\n", file=file)
        file.write('{"step": 10, "question": "unfinished')
    rows, saved = choose_samples(path, 97)
    assert saved == 97 and Counter(row["step"] for row in rows) == dict.fromkeys(range(1, 9), 12) | {9: 1}
    assert choose_samples(tmp_path / "missing.jsonl", 97) == ([], 0)


def test_memory_does_not_grow_with_the_samples(tmp_path):
    peaks = []
    for steps in (100, 1000):
        path = write_samples(tmp_path / "samples.jsonl", steps)
        tracemalloc.start()
        rows, saved = choose_samples(path, 30)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (len(rows), saved) == (30, 12 * steps)
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"<step>\boxed{1}</step><answer>\boxed{\frac{1}{2}}</answer> \boxed{3}", r"\frac{1}{2}"),
        (r"First \boxed{1}, then \boxed{2}", "2"),
        ("It is 4", None),
    ],
)
def test_a_sample_has_the_answer_that_the_grader_reads(solution, answer):
    assert describe_sample(TEXTS | {"solution": solution}, "tags")["final_answer"] == answer


def test_each_role_is_plotted_against_its_own_updates():
    run = history("vvgggv", accuracy=0.5, verifier_balanced_accuracy=0.6)
    assert list(run.x_positions("updates", "verifier").values()) == [0, 0, 1, 2, 2, 2, 2]
    assert list(run.x_positions("updates", "generator").values()) == [0, 0, 0, 0, 1, 2, 3]
    assert list(run.x_positions("updates", "verifier", is_evaluation=True).values()) == [0, 1, 2, 2, 2, 2, 3]
    assert history("ggg", reward_model_loss=0.1).update_steps("verifier") == [1, 2, 3]

    def x_labels(**runs):
        return [chart.x_label for _, charts in draw_learning_charts(runs, "updates") for chart in charts]

    scores = {step: {"set/f1": 0.5} for step in (0, 3, 6)}
    evaluated = replace(run, scores=scores, benchmark_roles={"set": "verifier"})
    assert x_labels(tango=evaluated) == ["verifier updates", "generator updates", "verifier updates"]
    assert x_labels(tango=run, frozen=history("ggg", verifier_balanced_accuracy=0.6)) == ["generator updates", "step"]


def test_smoothing_is_centred_and_averages_the_points_of_one_update():
    assert smooth_curve([(0, 1.0), (0, 3.0), (1, 5.0)]) == [(0, 2.0), (1, 5.0)]
    spike = [(x, 7.0 * (x == 10)) for x in range(20)]
    assert smooth_curve(spike) == [(x, float(7 <= x <= 13)) for x in range(20)]


def test_training_scores_compare_the_first_steps_with_the_last(format_1):
    rows = [{"step": step, "role": "generator", "accuracy": step / 100} for step in range(1, 31)]
    Path("run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    text = " ".join(re.sub("<[^>]+>", "", report([Path("run")], None).read_text()).split())
    assert "5.5 → 25.5 (+20.0)" in text
