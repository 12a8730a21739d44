import pytest
from nodes import nodes_in
from support import cached_model

ADVANTAGE = """
import ctypes, pathlib, socket, time

def advantage(rewards):
    order = pathlib.Path(__file__).with_name(socket.gethostname() + ".order")
    if order.exists():
        code = order.read_text()
        order.unlink()
        exec(code)
    return [reward - sum(rewards) / len(rewards) for reward in rewards]
"""


@pytest.fixture
def two_nodes(tmp_path):
    with nodes_in(tmp_path, 2) as nodes:
        yield nodes


@pytest.fixture
def settings(tmp_path):
    """Return the config and overrides of a run whose steps take a fraction of a second."""
    cached_model("generator")
    small = ["run.device=cpu", "run.threads=1", "engine.kind=torch", "verifier.enabled=false", "grading.workers=1"]
    return ["tiny", f"run.dir={tmp_path}/run", *small, "algorithm.problems=4", "run.steps=10000"]


@pytest.fixture
def obedient(tmp_path, settings):
    """Return settings under which a node runs, once, the Python code that is put in `NODE.order`."""
    (tmp_path / "own.py").write_text(ADVANTAGE)
    return [*settings, f"algorithm.advantage={tmp_path}/own.py:advantage"]
