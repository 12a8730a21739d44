"""What is done with a run: its report, its trackers, verify, solve, eval, the examples and the wheel."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import asdict
from itertools import chain

import pytest
from support import ROOT, exits_with, read_jsonl

import tango_fast
from tango_fast.cli import main
from tango_fast.commands.startup.trained import config_for
from tango_fast.config.load import build_config
from tango_fast.data.letters import NAME, TASKS
from tango_fast.text.template import read_template

pytestmark = pytest.mark.slow

HOSTILE = "</td></details><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">{{7*7}}"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = {
        "run.dir": tmp_path_factory.mktemp("use") / "run",
        "run.steps": 6,
        "eval.limit": 50,
        "eval.every": 3,
        "log.samples": 2,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        trackers = {"log.tensorboard": True, "log.wandb": "tango-test"}
        yield tango_fast.train(tango_fast.load_config("demo", settings | trackers | {"schedule.verifier_warmup": 1}))
    sys.modules["wandb"].teardown()  # its own exit hook fails in a pytest-xdist worker


def test_both_trackers_get_the_metrics(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows, board = read_jsonl(run / "metrics.jsonl"), EventAccumulator(str(run / "tensorboard")).Reload()
    losses = {row["step"]: pytest.approx(row["loss"]) for row in rows if row["role"] == "generator"}
    assert {event.step: event.value for event in board.Scalars("generator_steps/loss")} == losses
    assert [event.step for event in board.Scalars("eval/letters/avg@1")] == [0, 3, 6]
    (offline,) = run.glob("wandb/offline-run-*/*.wandb")
    assert all(text.encode() in offline.read_bytes() for text in ("tango-test", repr(rows[-1]["grad_norm"])))


def test_the_report_in_chromium(run, tmp_path):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    going = shutil.copytree(run, tmp_path / "<b>still going", ignore=shutil.ignore_patterns("wandb", "checkpoints"))
    texts = dict.fromkeys(("question", "answer", "source"), HOSTILE)
    texts["solution"] = f"<step>{HOSTILE}\ud800</step><answer>\\boxed{{{HOSTILE}!}}</answer>"
    texts["verification"] = f"<step_verification><step>{HOSTILE}</step></step_verification>"
    with (going / "samples.jsonl").open("a") as samples, (going / "metrics.jsonl").open("a") as metrics:
        print(json.dumps(texts | {"step": 7, "correct": False, "judgements": [False], "final": True}), file=samples)
        for file in (samples, metrics):
            file.write('{"step": 7, "lo')
    record = json.loads((going / "run.json").read_text())
    record["config"]["generator"]["system_prompt"] = HOSTILE
    (going / "run.json").write_text(json.dumps(record))
    (going / "warnings.jsonl").write_text(json.dumps({"step": 1, "message": HOSTILE}))
    main(["report", str(run), str(going)])
    saved = 2 * read_jsonl(run / "samples.jsonl")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page, faults = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(), []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: faults.extend([request.url] * request.url.startswith("http")))
        page.goto((run / "report.html").as_uri())
        assert page.locator("li b").all_inner_texts() == [str(run), str(going)]
        assert (
            page.evaluate("[...document.images].filter(image => image.naturalWidth).length")
            == page.locator("img").count()
            > 20
        )
        first = read_jsonl(run / "metrics.jsonl")[:3]
        assert page.locator(".confusion td").first.inner_text() == str(sum(row["right_passed"] for row in first))
        assert page.locator("#differing td").all_inner_texts() == ['""', json.dumps(HOSTILE)]
        summaries = (json.loads((run / f"eval/step-{step:06d}/summary.json").read_text()) for step in (0, 6))
        start, final = (100 * summary["benchmarks"]["letters"]["figures"]["pass@1"][0] for summary in summaries)
        scores = [*["step 0 → step 6"] * 2, *[f"{start:.1f} → {final:.1f} ({final - start:+.1f})"] * 2]
        assert page.locator("#scores td").all_inner_texts()[:4] == scores
        assert page.locator(".warning").last.inner_text() == HOSTILE
        assert page.locator("#curves img").first.get_attribute("alt").endswith("by generator updates")
        shown = page.locator(".sample:visible")
        assert shown.count() == len(saved) + 1
        judged = list(chain(*(row["judgements"] or [] for row in saved)))
        assert page.locator(".sample tr.right").count() == judged.count(True) > 0
        page.select_option("#first", "3")
        page.select_option("#last", "4")
        assert shown.count() == sum(row["step"] in (3, 4) for row in saved) > 0
        page.select_option("#last", "2")  # This pulls the first step down with it.
        assert shown.count() == int(page.inner_text("#count")) == sum(row["step"] == 2 for row in saved) > 0
        page.select_option("#first", "1")
        page.select_option("#last", "7")
        page.select_option("#source", "letters")
        assert shown.count() == len(saved)
        page.select_option("#source", HOSTILE)
        shown.locator("summary").first.click()
        assert shown.locator(".answer, .reference").all_inner_texts() == [f"{HOSTILE}!", HOSTILE]
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.select_option("#source", "")
        page.select_option("#kind", label="verifier and grader disagree")
        assert 1 < shown.count() == 1 + sum(row["final"] == (not row["correct"]) for row in saved) < len(saved)
        page.fill("#words", "onerror")
        assert shown.count() == 1 and shown.locator("tr.wrong td").last.inner_text() == HOSTILE
        assert page.title().startswith("Tango") and not faults


def test_verify_names_the_first_wrong_step(run, tmp_path, capfd, caplog):
    lessons = list(TASKS[NAME].demonstrations("test", 40))
    rows = [{"problem": lesson.problem.question, "solution": lesson.solution} for lesson in lessons]
    rows += [{"question": "x" * 500, "response": "y\nz"}, {"question": "x" * 500, "steps": ["y", "z"]}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    main(["verify", str(run), "--file", str(tmp_path / "rows.json"), "--votes", "9", "--json"])
    *found, lines, listed = map(json.loads, capfd.readouterr().out.splitlines())
    firsts = [None if all(lesson.labels) else lesson.labels.index(False) + 1 for lesson in lessons]
    hits = sum(row["first_wrong_step"] == first for row, first in zip(found, firsts, strict=True))
    assert hits > 1.3 * max(map(firsts.count, firsts))  # the best constant guess
    assert lines == listed and (lines["steps"], lines["verifications"], lines["correct"]) == (["y", "z"], [], None)
    assert "2 of the solutions have no" in caplog.text


def test_solve_prints_the_same_answers_from_a_run_and_from_its_last_checkpoint(run, tmp_path, capfd):
    questions = [lesson.problem.question for lesson in TASKS[NAME].demonstrations("test", 3)]
    (tmp_path / "rows.json").write_text(json.dumps([{"question": question} for question in questions]))
    asked = "--file", str(tmp_path / "rows.json"), "--samples", "4"
    capfd.readouterr()
    main(["solve", str(run), *asked, "--json"])
    rows = list(map(json.loads, capfd.readouterr().out.splitlines()))
    assert [row["question"] for row in rows] == questions
    main(["solve", str(run / "checkpoints/step-000006"), *asked])
    said = capfd.readouterr().out
    assert all(f"{row['question']}\n{row['solution']}\nAnswer: {row['answer']} (" in said for row in rows)


def test_eval_of_a_finished_run_repeats_its_last_live_one(run, tmp_path, capfd):
    main(["eval", str(run), "--out", str(tmp_path), "eval.samples=4", "eval.votes=1", "eval.greedy=true"])
    live, later = (read_jsonl(folder / "letters.jsonl") for folder in (run / "eval/step-000006", tmp_path))
    assert [row["samples"][0]["text"] for row in later] == [row["samples"][0]["text"] for row in live]
    figures = json.loads((tmp_path / "summary.json").read_text())["benchmarks"]["letters"]["figures"]
    assert figures["avg@4"] < figures["verifier@4"] <= figures["pass@4"] and figures["avg@4"] < figures["pass@1"]
    assert "majority@4" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("verify RUN --question q", "with --solution"),
        ("verify RUN --question q --solution s --votes 0", "votes = 0"),
        ("verify RUN --question q --solution s verifier.enabled=false", "needs the verifier"),
        ("verify RUN --file RUN/metrics.jsonl", "it needs question or problem"),
        ("solve RUN --question q --samples 0", "samples = 0"),
        ("solve RUN --question=", "empty or not text"),
        ("solve RUN/logs --question q", "has neither run.json nor config.json"),
        ("solve gone --question q", "No such file"),
        ("report RUN/logs", "give a run's folder"),
        ("report RUN --out RUN/metrics.jsonl", "ends in .html"),
        ("experiment letters_cpu --arms ppo", "choose from tango, grpo"),
        ("experiment smoke", "data.train is not set"),
        ("audit RUN --problems 0", "1 or more"),
        ("audit RUN verifier.kind=orm", "a generative verifier"),
    ],
)
def test_bad_input_gets_one_line(run, capfd, words, message):
    capfd.readouterr()
    with exits_with(2):
        main(words.replace("RUN", str(run)).split())
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *((f"custom_{name}", "trained in") for name in ("reward", "advantage", "loss")),
        ("step_labels", "step F1: 0."),
        ("custom_task", "answer: ghb\nfirst wrong step: 2"),
    ],
)
def test_the_examples(tmp_path, name, said):
    done = subprocess.run(
        [sys.executable, ROOT / f"examples/{name}.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    )
    assert done.returncode == 0 and said in done.stdout
    (metrics,) = tmp_path.rglob("metrics.jsonl")
    assert all(0 < row["accuracy"] < 1 and not row["grader_errors"] for row in read_jsonl(metrics))
    template = config_for(metrics.parent).generator.template  # from another working directory
    assert read_template("generator", template, "tags") == "Last letters of: {problem} ?"


def test_the_wheel_holds_its_configs_and_help_imports_nothing_heavy(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    code = """if True:
        import contextlib, sys, tango_fast.cli
        with contextlib.suppress(SystemExit):
            tango_fast.cli.main(["--help"])
        print(sorted({"torch", "transformers", "pydantic", "matplotlib"} & sys.modules.keys()))
        print(tango_fast.load_config("rloo").run.steps, tango_fast.config.load.SHIPPED_CONFIGS)
    """
    said = subprocess.check_output(
        [sys.executable, "-c", code], cwd=site, env=os.environ | {"PYTHONPATH": site}, text=True
    )
    assert said.splitlines()[-2:] == ["[]", f"200 {site}/tango_fast/configs"]
    wanted = (path.relative_to(ROOT) for path in ROOT.glob("tango_fast/**/*.*") if path.suffix != ".pyc")
    assert all((site / path).exists() for path in (*wanted, "tango_kernels/__init__.py"))


def test_an_unfinished_run_needs_only_the_role_in_use_and_an_extended_one_says_so(run, tmp_path, caplog):
    record = json.loads((run / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(tango_fast.InputError, match="export --role generator"):
        config_for(tmp_path)
    assert config_for(tmp_path, ["verifier.model=exported"]).verifier.model == "exported"
    (tmp_path / "generator").mkdir()
    config_for(tmp_path, ["verifier.model=exported"])
    assert "is from its earlier end" in caplog.text


def test_the_api_keeps_a_config_as_it_is_and_refuses_what_is_not_text():
    config = tango_fast.load_config("tiny", ["schedule.mode=async", "algorithm.importance_cap=5", "run.dir=~/x"])
    assert build_config(asdict(config)) == config and config.run.dir == os.path.expanduser("~/x")
    with pytest.raises(tango_fast.InputError, match="not text"):
        tango_fast.verify(config, [("q", float("nan"))])
    with pytest.raises(tango_fast.InputError, match="load_config"):
        tango_fast.train("tiny")


def test_the_docs_name_the_whole_api():
    assert all(f"`{name}" in (ROOT / "docs/api.md").read_text() for name in tango_fast.__all__)
