"""Nothing that the user wrote is deleted or overwritten, and what a resume supersedes is set aside."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support import exits_with, prepared, read_jsonl

from tango_fast.checkpoint.record import read_record
from tango_fast.checkpoint.resume import rewind
from tango_fast.checkpoint.store import RunState
from tango_fast.cli import main
from tango_fast.commands import audit, evaluate
from tango_fast.config.load import load_config
from tango_fast.errors import InputError
from tango_fast.model.origin import read_export_step
from tango_fast.runtime.files import atomic_folder

REWARD = "grading.reward=reward.py:score"


@pytest.fixture(autouse=True)
def empty_cache(format_1, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)


def test_files_that_come_into_out_while_eval_runs_stay(monkeypatch):
    real = evaluate.score_cases

    def meanwhile(*arguments):
        put("out/notes.txt")
        put("out/summary.json")
        return real(*arguments)

    monkeypatch.setattr(evaluate, "score_cases", meanwhile)
    beside = put("out.partial/file")
    main(["eval", "config.toml", "problems.jsonl", "--out", "out"])
    for path in (beside, Path("out/notes.txt"), Path("out/summary.json-superseded")):
        assert path.read_text() == "mine"
    assert "benchmarks" in json.loads(Path("out/summary.json").read_text())


def test_two_audits_at_once_get_a_folder_each(monkeypatch):
    real = audit.audit
    command = ["audit", "config.toml", "--problems", "1", "--continuations", "1"]

    def meanwhile(*arguments):
        monkeypatch.setattr(audit, "audit", real)
        main(command)
        return real(*arguments)

    monkeypatch.setattr(audit, "audit", meanwhile)
    main(command)
    assert len(list(Path("runs").glob("audit-*/summary.json"))) == 2


def test_a_folder_that_is_written_again_keeps_what_was_added_but_no_old_weights():
    card = put("model/README.md")
    shard = put("model/model-00001-of-00002.safetensors")
    with atomic_folder(Path("model")) as partial:
        put(partial / "model.safetensors")
    assert card.read_text() == "mine" and not shard.exists() and len(list(Path().glob("model*"))) == 1


@pytest.mark.parametrize("name", ["generator", "best", "eval", "metrics.jsonl", "logs/generator-engine-0.log"])
def test_a_run_never_writes_through_a_link(name):
    link = Path("run", name)
    shutil.rmtree(link, ignore_errors=True) if link.is_dir() else link.unlink(missing_ok=True)
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(put("outside/file").parent.absolute())
    with pytest.raises(InputError, match="is a link"):
        prepared(load_config("config.toml"))


def test_a_report_replaces_a_link_and_its_own_page_but_no_other():
    Path("run/report.html").symlink_to(put("outside.html").absolute())
    main(["report", "run"])
    main(["report", "run"])
    with exits_with(2):
        main(["report", "run", "--out", "outside.html"])
    assert Path("outside.html").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "warnings.jsonl", "generator-template.txt"])
def test_a_new_run_leaves_a_file_of_one_of_its_names_alone(name):
    existing = put(f"new/{name}")
    with exits_with(2):
        main(["train", "config.toml", "run.dir=new"])
    assert existing.read_text() == "mine"


def test_going_back_sets_later_results_aside_each_time():
    for _ in range(2):
        put("run/snapshots/step-000005/weights")
        put("run/eval/step-000005/summary.json", "{}")
        put("run/best/best.json", json.dumps({"step": 5, "figure": "", "value": 1}))
        rewind(read_record(Path("run")), RunState(4))
    for pattern in ("snapshots/step-000005-superseded*", "eval/step-000005-superseded*", "best-superseded*"):
        assert len(list(Path("run").glob(pattern))) == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "samples.jsonl", "warnings.jsonl"])
def test_going_back_sets_later_log_rows_aside(name):
    log = put(f"run/{name}", '{"step": 2}\n')
    for attempt in (1, 2, None):
        with log.open("a") as file:
            file.write(json.dumps({"step": 3, "attempt": attempt}) + "\n" if attempt else '{"step": 3, "cut sh')
        rewind(read_record(Path("run")), RunState(2))
        assert read_jsonl(log) == [{"step": 2}]
    aside = [read_jsonl(path) for path in sorted(Path("run").glob(f"{name}-superseded*"))]
    assert aside == [[{"step": 3, "attempt": 1}], [{"step": 3, "attempt": 2}]]


def test_another_best_metric_and_an_extension_keep_the_earlier_weights():
    scored = ["train", "config.toml", "run.dir=new", "eval.benchmarks=problems.jsonl", "eval.samples=1"]
    main([*scored, "run.steps=2", "checkpoint.best=problems/pass@1"])
    main([*scored, "run.steps=3", "checkpoint.best=problems/avg@1"])
    metrics = [json.loads(Path("new", name, "best.json").read_text())["figure"] for name in ("best", "best-superseded")]
    assert metrics == ["problems/avg@1", "problems/pass@1"]
    assert [read_export_step(Path("new", name)) for name in ("generator", "snapshots/step-000002/generator")] == [3, 2]
    assert len(read_jsonl("new/metrics.jsonl")) == 3


def test_sigterm_lets_a_command_clean_up(monkeypatch):
    cleanups = []
    monkeypatch.setattr("atexit.register", lambda *call, **named: cleanups.append(lambda: call[0](*call[1:], **named)))
    monkeypatch.setattr(evaluate, "evaluate", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with exits_with(143):  # This is a normal exit, after which Python runs the registered clean-ups.
        main(["eval", str(max(Path("run/checkpoints").iterdir())), "problems.jsonl", REWARD])
    assert any(Path("run").glob("tango-export-*"))
    cleanups[-1]()
    assert not any(Path("run").glob("tango-export-*"))
