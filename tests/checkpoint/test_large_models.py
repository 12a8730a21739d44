"""No rank holds a whole model in host memory to load, save, resume or export it."""

import ctypes
import errno
import gc
import json
import math
import re
import threading
import weakref
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from families import stock, write_family
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from support import CPU, ORIGIN, plain_model, write_model
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from tango_fast.checkpoint.checkpointer import Checkpointer
from tango_fast.checkpoint.export import export
from tango_fast.checkpoint.folder import template_copy_path
from tango_fast.checkpoint.identity import Identity, model_fingerprint
from tango_fast.checkpoint.models import save_model
from tango_fast.checkpoint.record import Command, RunRecord
from tango_fast.checkpoint.store import RunState
from tango_fast.config.schema import Config, RoleConfig
from tango_fast.model import writer
from tango_fast.model.find import dimensions, find_model
from tango_fast.model.info import ModelInfo
from tango_fast.model.source import ModelSource
from tango_fast.runtime.distributed import launch, simulated_rank_world
from tango_fast.trainer.policy import Policy

TWO_RANKS = replace(CPU, processes=2)
MB = 10**6


def load_policy(world, folder, **settings):
    return Policy(find_model(str(folder)), RoleConfig(**settings), world, with_reference=False)


def read_weights(folder):
    return {name: weight for path in folder.glob("*.safetensors") for name, weight in load_file(path).items()}


def assert_equal_weights(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def resident_bytes(key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


@contextmanager
def record_peak(peaks, name):
    """Record how far the resident memory rises in the block. The kernel counts both anonymous and mapped pages."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the block could reuse freed memory unnoticed.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = resident_bytes("VmRSS")
    yield
    peaks[name] = resident_bytes("VmHWM") - before


def measure_peaks(world, model, adapter, out):
    """Load, save, checkpoint, resume and export a model, merge an adapter into it, and return the peak of each."""
    peaks = {}
    with record_peak(peaks, "load"):
        policy = load_policy(world, model)
    with record_peak(peaks, "save_model"):
        assert save_model(policy, out / "saved", ORIGIN) is None

    settings = {"run.dir": str(out / "run"), "generator.model": str(model), "generator.chat": False}
    identity = Identity({"generator.model": model_fingerprint(policy.source)}, {})
    config = Config().with_overrides(settings | {"verifier.enabled": False})
    record = RunRecord(Command.SFT, config, identity, {"generator": str(model)}, ["generator"])
    with closing(Checkpointer(world, record, RunState())) as checkpointer:
        checkpointer.restore("generator", policy)
        checkpointer.finish_step(1, (0.0, 0.0), {}, {})
        checkpointer.save_and_wait()
        with record_peak(peaks, "resume"):
            checkpointer.restore("generator", policy)

    if world.rank == 0:
        record.write()
        template_copy_path(out / "run", "generator").write_text("{problem}")
        with record_peak(peaks, "export"):
            export(out / "run", "generator", out / "exported")
    else:
        with record_peak(peaks, "merge"):
            find_model(str(adapter))
    return peaks


def measure_after_warm_up(world, root):
    writer.SHARD_BYTES = 16 * MB
    # glibc returns a real model's freed tensors to the system at once, as they exceed 32 MB. It would keep these small
    # ones in whichever thread's arena they came from, so its M_MMAP_THRESHOLD is scaled down with them.
    assert ctypes.CDLL(None).mallopt(-3, 128 * 1024)
    for size in ("tiny", "large"):  # The tiny model pages in the libraries' code, which would otherwise be counted.
        peaks = measure_peaks(world, root / size / "model", root / size / "adapter", root / size)
    return world.gather(peaks)


@pytest.mark.slow
def test_the_resident_memory_stays_far_below_the_size_of_the_model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for size, settings in {"tiny": {}, "large": dimensions(24, 512, 1536, 8, 2, 2048)}.items():
        model = write_model(tmp_path / size / "model", "qwen2", **settings)
        adapted = get_peft_model(plain_model(model), LoraConfig(r=2, target_modules=["up_proj"]))
        adapted.save_pretrained(tmp_path / size / "adapter")
    model_bytes = (model / "model.safetensors").stat().st_size
    assert model_bytes > 290 * MB

    first, second = launch(TWO_RANKS, measure_after_warm_up, tmp_path)
    print(f"peak bytes on rank 0: {first}, and on rank 1: {second}")
    assert second.pop("merge") < model_bytes / 2
    for peaks in (first, second):
        assert peaks.pop("load") < model_bytes / 2 + 30 * MB  # On a CPU, the rank's own half is in host memory too.
        assert max(peaks.values()) < model_bytes / 3, peaks
    for name in ("saved", "exported"):
        assert_equal_weights(read_weights(tmp_path / "large" / name), read_weights(model))


class LiveBytes(TorchDispatchMode):
    """A mode that tracks the size of the live host storages that fake tensors would have."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0
        self.paused = False

    def ignoring(self, function):
        """Return the function wrapped so that the tensors it makes are not counted."""

        def call(*args):
            self.paused = True
            try:
                return function(*args)
            finally:
                self.paused = False

        return call

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # The operations on its local tensor then arrive here.
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cpu" and not self.paused:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                    self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def test_one_of_64_ranks_loads_and_saves_72b_weights_in_a_few_gigabytes(models, tmp_path, monkeypatch):
    config = AutoConfig.for_model("qwen2", **dimensions(80, 8192, 29568, 64, 8, 152064))
    shapes = ModelInfo(config).parameters
    source = replace(find_model(str(models["qwen2"])), config=config, shapes=shapes, files=dict.fromkeys(shapes))
    sizes = [4 * math.prod(shape) for shape in shapes.values()]
    assert round(sum(sizes) / 4e9, 1) == 72.7

    def read_fake_rows(self, name, rows=slice(None)):
        return torch.empty(len(range(shapes[name][0])[rows]), *shapes[name][1:], dtype=torch.bfloat16)

    def write_size_only(shard, path, metadata):
        path.write_text(str(sum(tensor.nbytes for tensor in shard.values())))

    monkeypatch.setattr(ModelSource, "_read_stored", read_fake_rows)
    monkeypatch.setattr(writer, "save_file", write_size_only)
    live = LiveBytes()
    # DTensor infers the shape of a result by making fake tensors of the full size, even in a real run.
    infer_shapes = live.ignoring(ShardingPropagator._propagate_tensor_meta_non_cached)
    monkeypatch.setattr(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer_shapes)
    with simulated_rank_world(CPU, 64) as world:
        world = replace(world, compute=replace(world.compute, dtype=torch.bfloat16))
        with FakeTensorMode(allow_non_fake_inputs=True), live:
            policy = Policy(source, RoleConfig(), world, with_reference=False)
            loading_peak = live.peak
            assert save_model(policy, tmp_path / "out", ORIGIN) is None

    own_shards = sum(sizes) / 64
    print(f"peak bytes while loading: {loading_peak}, and while saving: {live.peak}")
    assert own_shards <= loading_peak < own_shards + 2 * max(sizes) / 64
    assert max(sizes) < live.peak - own_shards < writer.SHARD_BYTES + 2 * max(sizes)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == shapes.keys()
    shard_sizes = [int((tmp_path / "out" / name).read_text()) for name in set(index["weight_map"].values())]
    assert sum(shard_sizes) == index["metadata"]["total_size"] == sum(sizes)
    assert max(shard_sizes) <= writer.SHARD_BYTES


@pytest.mark.parametrize("kind", ["granite", "qwen3_moe", "qwen3_5", "mistral3"])
def test_a_sharded_model_loads_in_transformers_with_equal_weights(world, tmp_path, monkeypatch, kind):
    model = write_family(tmp_path / "model", kind)
    policy = load_policy(world, model)
    assert save_model(policy, tmp_path / "single", ORIGIN) is None
    assert [path.name for path in (tmp_path / "single").glob("model*")] == ["model.safetensors"]

    monkeypatch.setattr(writer, "SHARD_BYTES", 90_000)  # The embedding alone is larger than this.
    out = tmp_path / "sharded"
    assert save_model(policy, out, ORIGIN) is None
    names = sorted(path.name for path in out.glob("*.safetensors"))
    assert len(names) > 2
    assert names == [f"model-{number + 1:05d}-of-{len(names):05d}.safetensors" for number in range(len(names))]
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert_equal_weights(read_weights(out), read_weights(model))
    assert_equal_weights(stock(out).state_dict(), stock(model).state_dict())


def save_with_a_failing_second_shard(world, model, root):
    """Save with a full disk, with a stalled disk and with a healthy one, and return each rank's faults."""
    policy = load_policy(world, model)
    writer.SHARD_BYTES = 90_000
    save_file = writer.save_file

    def fill_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    def save(name, failure, timeout=60):
        def save_or_fail(shard, path, metadata):
            if any(path.parent.iterdir()):
                failure()
            save_file(shard, path, metadata)

        writer.save_file = save_or_fail
        return save_model(policy, root / name / "model", ORIGIN, timeout)

    faults = save("full", fill_disk), save("stalled", threading.Event().wait, 1), save("healthy", lambda: None)
    return world.gather(faults)


def test_a_write_that_fails_at_the_second_shard_is_a_fault_on_every_rank_and_leaves_nothing(models, tmp_path):
    first, second = launch(TWO_RANKS, save_with_a_failing_second_shard, models["qwen2"], tmp_path)
    assert first == second
    full, stalled, healthy = first
    assert "No space left on device: free some space" in full.message and not full.transient
    assert "made no progress" in stalled.message and stalled.transient
    assert not [*(tmp_path / "full").iterdir(), *(tmp_path / "stalled").iterdir()]
    assert healthy is None  # The ranks were still in step.
    assert_equal_weights(read_weights(tmp_path / "healthy/model"), read_weights(models["qwen2"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("gemma3_text", {"target_modules": ["q_proj", "lm_head"], "use_dora": True}),
        ("gemma3_text", {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}),
        ("gemma3_text", {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
        ("mistral3", {"target_modules": "all-linear"}),
    ],
)
def test_an_adapter_that_is_merged_layer_by_layer_gives_the_same_model(tmp_path, monkeypatch, kind, lora):
    adapted = get_peft_model(stock(write_family(tmp_path / "base", kind)), LoraConfig(r=4, **lora))
    with torch.no_grad():
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter")

    def merge(shard_bytes):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{shard_bytes}"))
        monkeypatch.setattr(writer, "SHARD_BYTES", shard_bytes)
        return find_model(str(tmp_path / "adapter"), dtype=torch.bfloat16).folder

    at_once, by_layer = merge(10**9), merge(50_000)
    assert (by_layer / "model.safetensors.index.json").exists()
    assert (by_layer / "config.json").read_text() == (at_once / "config.json").read_text()
    assert_equal_weights(read_weights(by_layer), read_weights(at_once))
