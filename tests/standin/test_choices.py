"""The paths that a machine with two GPUs chooses, what it refuses, and where a failed self-check sends its user."""

import sysconfig

import pytest
from support import distance, naive_update, plain_model, prepared, random_groups, record_gradients, tiny_config
from transformers import AutoConfig

from standin import device
from tango_fast.checks.numerics import numerical_checks
from tango_fast.commands.startup.launch import _replan_for_measured_links
from tango_fast.config.schema import AlgorithmConfig, RoleConfig, RunConfig
from tango_fast.errors import InputError
from tango_fast.model import recurrent
from tango_fast.model.find import find_model
from tango_fast.reporting.diagnostics import measure_step
from tango_fast.runtime.devices import choose_compute
from tango_fast.runtime.distributed import launch, single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update

pytestmark = pytest.mark.standin


def test_an_update_on_the_tuned_path_is_near_the_naive_one(models):
    settings = RoleConfig(micro_batch_tokens=20, recompute_layers=1)
    algorithm = AlgorithmConfig(problems=2, entropy_coef=0.05)
    groups = random_groups([[5, 1, 3], [2, 6]], template=3)
    with single_process_world(RunConfig(threads=1)) as world:
        policy = Policy(find_model(str(models["qwen3"])), settings, world, with_reference=True)
        gradients = record_gradients(policy)
        update = Update(policy, algorithm, 0.3, Trace())
        update.add(groups)
        update.finish()
    stock = plain_model(models["qwen3"]), plain_model(models["qwen3"])
    ((_, _, expected),) = naive_update(*stock, groups, settings, algorithm, 0.3)
    assert distance(gradients[0], expected) < 0.05


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.processes=3", "3 processes on 2 GPUs"),
        ("run.attention=flash", "no flash-attn for this card"),
        ("engine.fp8=true", "needs vLLM on a GPU"),
        ("memory.gpu_gib=2", "GiB on each GPU"),
    ],
)
def test_a_setting_that_the_gpus_cannot_meet_is_refused(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        prepared(tiny_config(tmp_path, "run.device=cuda", override))


@pytest.mark.parametrize("missing", ["compiler", "headers"])
def test_a_missing_compiler_is_refused_with_the_packages_to_install(tmp_path, monkeypatch, missing):
    monkeypatch.delenv("CC", raising=False)
    if missing == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    cause = "neither gcc nor clang" if missing == "compiler" else "Python.h: No such file"
    with pytest.raises(InputError, match=rf"{cause}.*apt install gcc libc6-dev python3\.\d+-dev"):
        prepared(tiny_config(tmp_path / "run", "run.device=cuda", "run.kernels=torch"))  # Liger needs it too.


def test_allocator_retries_are_counted_for_each_step(monkeypatch):
    monkeypatch.setattr(device.memory, "retries", 5)
    with single_process_world(RunConfig()) as world, measure_step(world, RunConfig(), 1) as row:
        device.memory.retries += 2
    assert row["num_alloc_retries"] == 2


def planned_link(world, job):
    return _replan_for_measured_links(world, job).models.estimate.hardware.card.link


def test_the_plan_uses_the_measured_link_between_a_nodes_gpus(tmp_path):
    job = prepared(tiny_config(tmp_path, "run.device=cuda"))
    assert 0 < launch(job.config.run, planned_link, job) < job.models.estimate.hardware.card.link / 4


@pytest.mark.parametrize("settings", [{"kernels": "torch", "attention": "sdpa"}, {"dtype": "float32"}], ids=str)
def test_the_plainer_paths_pass_their_checks_on_the_device(settings):
    config = AutoConfig.for_model("mistral", num_attention_heads=4, num_key_value_heads=2, head_dim=32)
    with single_process_world(RunConfig(liger=False, **settings)) as world:
        assert (world.compute.device.type, world.compute.attention) == ("cuda", "sdpa")
        assert [str(check) for check in numerical_checks(world.compute, [config]) if not check.passed] == []


def test_the_self_check_tells_a_wrong_recurrent_kernel_at_the_models_own_head_size(monkeypatch):
    """transformers sends its own model to flash-linear-attention too, wherever that is on a GPU."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    sound, sizes = qwen.torch_chunk_gated_delta_rule, set()

    def forgetful_on_a_gpu(q, k, v, g, **named):
        sizes.add(q.shape[-1])
        return sound(q, k, v, g - 3 * (q.device.type == "cuda"), **named)

    config = AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], head_dim=32
    )
    compute = choose_compute(RunConfig(kernels="torch"))
    monkeypatch.setattr(recurrent, "find_spec", lambda name: True)
    assert all(check.passed for check in numerical_checks(compute, [config]))
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", forgetful_on_a_gpu)
    assert [check.path for check in numerical_checks(compute, [config]) if not check.passed] == [
        "flash-linear-attention"
    ]
    assert sizes == {config.linear_key_head_dim} == {128}
