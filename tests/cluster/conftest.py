import pytest
from nodes import nodes_in
from support import cached_model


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
