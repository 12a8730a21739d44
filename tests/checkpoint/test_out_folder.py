"""`export` and `eval` fill their `--out` folder in place, and leave it empty when they fail."""

import json
import os
from pathlib import Path

import pytest

from tango_fast.checkpoint.export import export
from tango_fast.cli import main
from tango_fast.errors import InputError
from tango_fast.runtime.files import atomic_folder

pytestmark = pytest.mark.usefixtures("format_1")

TOKENIZER_CODE = """
from pathlib import Path
from transformers import PreTrainedTokenizerFast

Path("code-ran").touch()

class Own(PreTrainedTokenizerFast):
    pass
"""


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("export {0}/run --model {0}/model", "model.safetensors"),
        ("eval {0}/model {0}/problems.jsonl engine.kind=torch generator.max_response_tokens=4", "summary.json"),
    ],
)
@pytest.mark.parametrize("named", ["by its path", "by a link", "as the working directory"])
def test_an_empty_folder_is_filled_in_place(tmp_path, monkeypatch, command, written, named):
    """A mount point cannot be renamed, and its parent is on another file system, so neither may be touched."""
    here = Path.cwd()
    out = tmp_path / "mnt/out"
    out.mkdir(parents=True)
    Path("link").symlink_to(out)
    before = out.stat().st_ino, out.parent.stat().st_mtime_ns
    if named == "as the working directory":
        monkeypatch.chdir(out)
    name = {"by its path": str(out), "by a link": "link"}.get(named, ".")
    main([*command.format(here).split(), "--out", name])
    assert (out.stat().st_ino, out.parent.stat().st_mtime_ns) == before
    assert written in os.listdir(name) and not list(out.glob(".*"))


def test_a_new_file_system_and_a_killed_export_leave_a_folder_that_counts_as_empty():
    for name in ("lost+found", ".tango-partial"):
        Path("out", name).mkdir(parents=True)
    main(["export", "run", "--out", "out"])
    assert Path("out/lost+found").exists() and Path("out/config.json").exists() and not list(Path("out").glob(".*"))


def test_a_failure_leaves_the_folder_empty():
    Path("out").mkdir()
    with pytest.raises(ZeroDivisionError), atomic_folder(Path("out"), replaces=False) as partial:
        (partial / "first").write_text("half")
        raise ZeroDivisionError
    assert not os.listdir("out")


@pytest.fixture
def trusting_run():
    """Make the stored run one whose generator has tokenizer code, which the run trusted."""
    Path("model/own.py").write_text(TOKENIZER_CODE)
    settings = json.loads(Path("model/tokenizer_config.json").read_text())
    settings["auto_map"] = {"AutoTokenizer": [None, "own.Own"]}
    Path("model/tokenizer_config.json").write_text(json.dumps(settings))
    record = json.loads(Path("run/run.json").read_text())
    record["config"]["generator"]["trust_remote_code"] = True
    Path("run/run.json").write_text(json.dumps(record))


@pytest.mark.parametrize("trusted", [False, True])
def test_tokenizer_code_is_exported_and_runs_only_on_request(trusting_run, trusted):
    main(["export", "run", "--out", "out", *(["--trust-remote-code"] if trusted else [])])
    assert Path("out/own.py").read_text() == TOKENIZER_CODE and Path("code-ran").exists() == trusted


def test_an_export_that_would_lack_its_tokenizer_code_is_refused(trusting_run):
    Path("model/own.py").unlink()
    with pytest.raises(InputError, match="--trust-remote-code"):
        export(Path("run"), "generator", Path("out"))
