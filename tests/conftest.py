import os
import shutil
from importlib.util import find_spec

# Tests run side by side, and a thread that spins while it waits would take the other's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are imported
    os.environ.setdefault("TANGO_KERNELS_TUNING", "4096,16384,4")  # The interpreter is faster with fewer tiles.
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--standin", action="store_true", help="give torch a stand-in CUDA device")


def pytest_configure(config):
    import forking

    if not (torch.cuda.is_available() or config.getoption("--standin")):  # a forked child would lack that device
        forking.install()
    if config.getoption("--standin") and not config.getoption("numprocesses", None):  # not in xdist's controller
        import standin

        standin.install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("standin") and not item.config.getoption("--standin"):
        pytest.skip("it needs --standin")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of small random models, by architecture."""
    from support import write_model

    root = tmp_path_factory.mktemp("models")
    return {kind: write_model(root / kind, kind) for kind in ("llama", "qwen2", "qwen3")}


@pytest.fixture
def world():
    from support import CPU

    from tango_fast.runtime.distributed import single_process_world

    with single_process_world(CPU) as world:
        yield world


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """Work in a copy of tests/checkpoint/format_1: a config, a model, problems, a reward, and a run saved at step 2."""
    from support import ROOT

    monkeypatch.chdir(shutil.copytree(ROOT / "tests/checkpoint/format_1", tmp_path / "copy"))
