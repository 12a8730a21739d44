"""What the commands print while they work, when they end, and when they are asked for help."""

import gc
import json
import logging
import os
import pty
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ORIGIN, exits_with, read_jsonl

from tango_fast import cli
from tango_fast.commands.evaluate import _comparable_scores
from tango_fast.commands.next_steps import describe_finished_training
from tango_fast.config.load import build_config, load_config, parse_overrides
from tango_fast.errors import InputError, log
from tango_fast.evaluation.figures import Summary
from tango_fast.model.origin import Origin
from tango_fast.planning.sft_outputs import require_sft_outputs
from tango_fast.reporting.step_line import StepLines
from tango_fast.runtime import status


def format_steps(config, rows, is_sft=False):
    """Format rows on a clock that advances by each row's `seconds`, and by any `pause` before it."""
    now = [0.0]
    lines = StepLines(config, is_sft, lambda: now[0])
    for step, row in enumerate(rows, 1):
        now[0] += row["seconds"] + row.get("pause", 0)
        yield lines.format({"step": step, "accuracy": 0.25, "verifier_balanced_accuracy": 0.875} | row)


def test_the_time_left_counts_each_role_and_spreads_the_pauses_but_leaves_out_the_first_step():
    config = load_config("tiny", ["run.steps=41"])  # One verifier step comes first, and then ten cycles of 3 and 1.
    rows = [{"role": "verifier", "seconds": 500}, *[{"role": "generator", "seconds": 30}] * 3]
    rows.append({"role": "verifier", "seconds": 10, "pause": 8, "verifier_balanced_accuracy": None})
    first, second, *_, last = format_steps(config, rows)
    scores = "generator accuracy 0.25, verifier balanced accuracy"
    assert first == f"step 1 of 41: verifier update, {scores} 0.88, 500.0 s, 5 h 33 min left"
    assert second.endswith("30.0 s, 19 min 30 s left")
    assert last == f"step 5 of 41: verifier update, {scores} n/a, 10.0 s, 16 min 12 s left"  # 27 x 32 s + 9 x 12 s


def test_a_run_without_a_verifier_shows_none_and_fast_sft_steps_share_a_line():
    (line,) = format_steps(load_config("grpo"), [{"role": "generator", "seconds": 0.5}])
    assert line == "step 1 of 200: generator update, generator accuracy 0.25, 0.50 s, 1 min 40 s left"
    rows = [{"role": "generator", "seconds": 0.25, "loss": 1.5}] * 10
    lines = filter(None, format_steps(load_config("sft", ["run.steps=10"]), rows, is_sft=True))
    assert [int(line.split()[1]) for line in lines] == [1, 5, 9, 10]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def impatient(monkeypatch, caplog):
    gc.collect()  # This closes the activities of any generator that an earlier test left unfinished.
    for name in ("PROGRESS_SECONDS", "_FIRST_LINE_SECONDS", "_POLL_SECONDS"):
        monkeypatch.setattr(status, name, 0.01)
    caplog.set_level(logging.INFO, "tango_fast")


def test_the_status_line_names_the_open_activities_and_counts_their_items(impatient, caplog):
    with status.show_status(), status.activity("step 3"):
        for number in status.track(range(2), "sampling", 2000):
            wait_for(lambda n=number: f"... step 3: sampling, {n} of 2,000 (" in caplog.text)
        with status.silenced():
            caplog.clear()
            time.sleep(0.1)
            assert not caplog.text
    with status.show_status():  # Results may be printed here, since no activity is open.
        caplog.clear()
        time.sleep(0.1)
    assert not caplog.text and not log.handlers


def test_on_a_terminal_the_status_line_is_erased_before_a_message(impatient, monkeypatch, caplog):
    screen, terminal = pty.openpty()
    with open(terminal, "w") as stderr, open(screen, "rb", buffering=0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        monkeypatch.setattr(log, "handlers", [logging.StreamHandler(stderr)])
        with status.show_status(), status.activity("loading"):
            text = shown.read(4096)
            log.info("loaded")
        while b"loaded" not in text:
            text += shown.read(4096)
    assert text.startswith(b"\r\x1b[K... loading (") and b"so far)\r\r\x1b[Kloaded\r\n" in text
    assert caplog.messages == ["loaded"]


@pytest.mark.parametrize(("setup", "is_shown"), [("", True), ("logging.basicConfig()", False)])
def test_a_python_call_shows_progress_unless_the_program_has_configured_logging(setup, is_shown):
    script = f"""
import logging, time, tango_fast.api, tango_fast.runtime.status as status
status._FIRST_LINE_SECONDS = status._POLL_SECONDS = 0.01
{setup}
with tango_fast.api._showing_progress("train"):
    logging.basicConfig()  # as a library may do
    time.sleep(0.5)
assert not logging.getLogger("tango_fast").handlers and not logging.getLogger("tango_fast").level
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert [line[:22] for line in done.stderr.splitlines()] == ["... tango_fast.train ("] * is_shown


@pytest.mark.parametrize("command", cli._EXAMPLES)
def test_each_commands_help_has_examples_that_it_accepts(command, capsys):
    with exits_with(0):
        cli.main([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].strip().splitlines()
    assert examples
    for example in examples:
        program, *words = shlex.split(example)
        assert program == "tango-fast" and words[: len(command.split())] == command.split()
        if "--help" not in words:
            arguments = cli._parse_arguments(words)
            overrides = [word for word in vars(arguments).get("words", []) if "=" in word]
            load_config(vars(arguments).get("config", "tiny"), overrides)


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("generator.learning_rate", "generator.lr"),
        ("verifier.learning_rate", "verifier.lr"),
        ("verifier.max_completion_length", "verifier.max_response_tokens"),
        ("generator.num_generations", "algorithm.group_size"),
    ],
)
def test_another_trainers_name_in_one_of_our_tables_suggests_our_key(key, ours):
    with pytest.raises(InputError, match=rf"did you mean {ours}\?"):
        build_config(parse_overrides([f"{key}=1"]))


def test_the_papers_scores_are_shown_only_for_models_that_come_from_the_papers(tmp_path):
    def export(name, base):
        (tmp_path / name).mkdir()
        Origin("generator", "{problem}", ORIGIN.config.with_overrides({"generator.model": base})).write(tmp_path / name)
        return str(tmp_path / name)

    def shown(generator, verifier="Qwen/Qwen2.5-7B"):
        config = load_config("paper", {"generator.model": generator, "verifier.model": verifier})
        summary = Summary({}, None, None, {}, dict.fromkeys(["math500", "processbench_gsm8k"]))
        scores = _comparable_scores(config, summary)
        return scores.get("math500"), scores.get("processbench_gsm8k")

    trained = export("rl", export("sft", "Qwen/Qwen2.5-Math-7B"))
    (tmp_path / "sft").rename(tmp_path / "moved")
    assert shown(trained) == (82.4, 53.1)
    assert shown("/models/Qwen2.5-Math-7B/", "Qwen/Qwen2.5-1.5B") == (82.4, None)
    assert shown("/hub/models--Qwen--Qwen2.5-Math-7B/snapshots/0123") == (82.4, 53.1)
    others = [export("small", "Qwen/Qwen2.5-Math-1.5B"), export("loop", str(tmp_path / "loop"))]
    for other in ("Qwen/Qwen2.5-Math-7B-Instruct", *others):
        assert shown(other) == (None, 53.1)


def test_a_run_that_began_without_the_sft_is_not_told_to_run_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    resumed = load_config("one_gpu", ["generator.model=Qwen/Qwen2.5-Math-7B"])
    with pytest.raises(InputError, match=r"started from 'Qwen/Qwen2\.5-Math-7B': give that model as generator\.model"):
        require_sft_outputs(load_config("one_gpu"), ["generator"], resumed)


@pytest.mark.slow
def test_the_commands_that_a_run_ends_with_work(format_1, caplog):
    caplog.set_level(logging.INFO, "tango_fast")
    cli.main(["train", "config.toml", "run.dir=my run", "run.steps=2"])
    assert caplog.messages[-1].startswith("Training has finished after 2 steps. The generator is in my run/generator.")
    commands = [shlex.split(line, comments=True)[1:] for line in caplog.messages[-1].splitlines()[2:]]
    assert [words[0] for words in commands] == ["report", "eval", "solve"]
    for words in commands:
        cli.main([word.replace("BENCHMARK_OR_FILE", "problems.jsonl") for word in words])
    assert Path("my run/report.html").exists() and Path("runs/eval-1/summary.json").exists()
    without_verifier = load_config("config.toml", ["run.dir=my run", "verifier.enabled=false"])
    assert "--votes 0" in describe_finished_training(without_verifier)


@pytest.mark.slow
def test_an_experiment_shows_its_runs_progress_and_warnings_and_each_seeds_score(format_1, caplog, monkeypatch, capfd):
    caplog.set_level(logging.INFO, "tango_fast")
    monkeypatch.setattr(status, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    shared = ["run.dir=compared", "run.steps=3", "run.threads=0", "verifier.enabled=false"]
    cli.main(["experiment", "config.toml", *shared, "--seeds", "1", "2", "--arm", "own", "--jobs", "2"])
    events = [line.split()[1] for line in caplog.messages if re.match(r"seed-\d/own: (started|ended)", line)]
    assert events == ["started,", "started,", "ended", "ended"]
    for seed in (1, 2):
        run = Path(f"compared/seed-{seed}/own")
        warnings = [f"seed-{seed}/own: {row['message']}" for row in read_jsonl(run / "warnings.jsonl")]
        assert warnings and set(warnings) <= set(caplog.messages)
        assert f"seed-{seed}/own: step " in caplog.text
        assert json.loads((run / "run.json").read_text())["config"]["run"]["threads"] == 2
    assert re.search(r"by seed \| 1 \| 2 \|\n.*\n\| own \| \d\.\d{3} \| \d\.\d{3} \|", capfd.readouterr().out)
