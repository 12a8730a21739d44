"""An engine reuses what an earlier one compiled, on any host and even if a writer is killed."""

import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from tango_fast.engines.client import Engine
from tango_fast.engines.compile_cache import CompileCache
from tango_fast.engines.spec import EngineSpec
from tango_fast.model.find import find_model
from tango_fast.runtime.trace import Trace

MODEL = "torch_compile_cache/torch_aot_compile/0123/rank_0_0/model"
INDEX = "torch_compile_cache/4567/rank_0_0/backbone/vllm_compile_cache.py"  # vLLM writes this file in place.


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "shared"))
    return tmp_path / "shared"


def save(cache, name, content):
    """Write a file by a rename, as vLLM saves a compiled model."""
    file = cache.folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".tmp").write_bytes(content)
    file.with_suffix(".tmp").replace(file)


def compile_and_share(content):
    with closing(CompileCache()) as cache:
        save(cache, MODEL, content)
        save(cache, INDEX, b"{")
        cache.share()


def read_from_new_cache(name=MODEL):
    with closing(CompileCache()) as cache:
        file = cache.folder / name
        return file.read_bytes() if file.exists() else None


def test_a_compiled_model_outlives_its_engines_folder_and_a_stale_one_is_replaced():
    assert read_from_new_cache() is None
    compile_and_share(b"first")
    assert read_from_new_cache() == b"first"
    assert read_from_new_cache(INDEX) is None
    with closing(CompileCache()) as cache:
        save(cache, MODEL, b"second")
        assert read_from_new_cache() == b"first"
        cache.share()
    assert read_from_new_cache() == b"second"
    assert not cache.folder.exists()


def test_engines_that_start_together_read_only_complete_files(caplog):
    contents = [bytes([number]) * 2**20 for number in range(8)]
    compile_and_share(contents[0])

    def start(content):
        compile_and_share(content)
        return read_from_new_cache() in contents

    with ThreadPoolExecutor(8) as engines:
        assert all(engines.map(start, contents * 8))
    assert not caplog.records


def test_a_writer_that_is_killed_halfway_harms_no_one(shared):
    compile_and_share(b"first")
    with closing(CompileCache()) as cache:
        save(cache, MODEL, bytes(2000))
        writer = os.fork()
        if not writer:  # The kernel kills this child when it has written 1,000 bytes.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            try:
                cache.share()
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(writer, 0)[1]) == -signal.SIGXFSZ
    assert read_from_new_cache() == b"first"
    compile_and_share(b"second")
    assert read_from_new_cache() == b"second"


def test_a_shared_folder_that_cannot_be_written_costs_a_warning(shared, caplog):
    shared.touch()
    compile_and_share(b"first")
    assert "set VLLM_CACHE_ROOT" in caplog.text


@pytest.mark.vllm
def test_vllm_reads_what_an_earlier_engine_shared(models, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "DEBUG")
    source = find_model(str(models["qwen2"]))
    spec = EngineSpec("vllm", source, torch.device("cpu"), torch.float32, 64, 2, 2**24, from_files=True)
    logs = [tmp_path / "first.log", tmp_path / "second.log"]
    for log in logs:
        with closing(Engine("engine", spec, None, log, Trace())) as engine:
            engine.wait_until_started()
    assert ["Cache model info for class" in log.read_text() for log in logs] == [True, False]
    assert list(shared.glob("modelinfos/*.json"))
