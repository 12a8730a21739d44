"""What only a real GPU shows about the buffer that carries weights to an engine."""

import gc
from contextlib import closing

import pytest
import torch

from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.weight_sync import Bucket
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.runtime.trace import Trace


@pytest.mark.gpu
def test_the_weight_buffer_is_freed_once_its_engine_has_been_closed(models, tmp_path):
    source = find_model(str(models["qwen2"]))
    device = torch.device("cuda", 0)
    gc.collect()  # Earlier tests may have left tensors to collect.
    torch.cuda.ipc_collect()
    before = torch.cuda.memory_allocated()
    bucket = Bucket([ModelInfo(source.config)], torch.bfloat16, device)
    spec = EngineSpec("torch", source, device, torch.bfloat16, 64, 4, 2**24)
    with closing(Engine("engine", spec, EngineGroup.alone(bucket), tmp_path / "engine.log", Trace())) as engine:
        engine.wait_until_started()
        assert torch.cuda.memory_allocated() > before
    del engine, bucket
    gc.collect()
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == before
