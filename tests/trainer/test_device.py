"""The paths that this machine picks: on a GPU that is bf16, Triton, varlen attention, Liger and CUDA IPC.

These tests need no download.
"""

import gc
from dataclasses import replace

import pytest
import torch
from support import (
    ORIGIN,
    distance,
    naive_update,
    plain_model,
    prepared,
    random_groups,
    read_jsonl,
    record_gradients,
    write_model,
)

from tango_fast.checkpoint.models import save_model
from tango_fast.commands.startup.build import build_trainer
from tango_fast.commands.train import train
from tango_fast.config.schema import (
    AlgorithmConfig,
    Config,
    DataConfig,
    EngineConfig,
    GeneratorConfig,
    RoleConfig,
    RunConfig,
    ScheduleConfig,
    VerifierConfig,
)
from tango_fast.data import letters
from tango_fast.model.find import find_model
from tango_fast.model.packing import filler_batch
from tango_fast.model.synthetic import tiny_tokenizer
from tango_fast.runtime.distributed import single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.update import Update
from tango_kernels import policy_loss

pytestmark = pytest.mark.slow

ALGORITHM = AlgorithmConfig(problems=3, entropy_coef=0.05)
GROUPS = random_groups([[200, 1, 70], [129, 300], [64, 65]], template=150)


def streamed(policy):
    update = Update(policy, ALGORITHM, 0.3, Trace())
    update.add(GROUPS)
    return update


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_bf16_update_is_near_the_naive_one(models, kind):
    settings = RoleConfig(micro_batch_tokens=700, recompute_layers=1)
    with single_process_world(RunConfig(dtype="bfloat16")) as world:
        policy = Policy(find_model(str(models[kind])), settings, world, with_reference=True)
        gradients = record_gradients(policy)
        streamed(policy).finish()
    pair = plain_model(models[kind]), plain_model(models[kind])
    ((_, _, expected),) = naive_update(*pair, GROUPS, settings, ALGORITHM, 0.3)
    assert distance(gradients[0], expected) < 0.05


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_the_one_token_filler_batch_adds_no_gradient(models, kind):
    with single_process_world(RunConfig(dtype="bfloat16")) as world:
        policy = Policy(find_model(str(models[kind])), RoleConfig(), world, with_reference=True)
        batch, zero = policy.to_device(filler_batch()), torch.zeros(1, device=world.compute.device)
        terms = {"ref_logprobs": policy.logprobs(batch, of_reference=True), "kl_coef": 1.0, "entropy_coef": 1.0}
        assert policy.backward(batch, policy.clipped_loss(zero, loss_weights=zero, **terms)).logprobs.isfinite().all()
        assert policy.step(1) == 0


def whole_run(tmp_path, **changes):
    # Random bytes never spell a box, so no grader starts.
    models = {kind: write_model(tmp_path / kind, kind, tiny_tokenizer(pieces=())) for kind in ("qwen2", "llama")}
    role = {"template": letters.NAME, "max_prompt_tokens": 256, "max_response_tokens": 24, "lr": 1e-2, "cache_gib": 0.1}
    config = Config(
        RunConfig(str(tmp_path), steps=4, processes=1),
        DataConfig(letters.NAME),
        GeneratorConfig(str(models["qwen2"]), step_style="paragraphs", **role),
        VerifierConfig(str(models["llama"]), **role),
        replace(ALGORITHM, entropy_coef=0.1),  # This moves both models without rewards, so a stale engine would show.
        ScheduleConfig(verifier_warmup=1, generator_steps=1),
        engine=EngineConfig("torch"),
    )
    return config.with_overrides({key.replace("__", "."): value for key, value in changes.items()})


@pytest.mark.parametrize(("sharing", "offload"), [("engines", "idle_role"), ("verifier", "optimizer"), ("all", "none")])
def test_whole_steps_with_sleeping_engines(tmp_path, sharing, offload):
    train(whole_run(tmp_path, memory__sharing=sharing, memory__offload=offload))
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert all(row["logprob_gap"] < 0.03 for row in rows)
    assert rows[2]["kl"] > 0.03 and rows[3]["kl"] > 0.03


def held_bytes(device):
    """On a GPU all that is in use, by any process; on a CPU the tensors of this one."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free
    tensors = (getattr(x, "_local_tensor", x) for x in gc.get_objects() if issubclass(type(x), torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if type(tensor) in (torch.Tensor, torch.nn.Parameter))
    return sum({id(storage): storage.nbytes() for storage in list(storages)}.values())


def test_memory_is_level_over_20_cycles_with_saves(tmp_path):
    switches = {"memory__sharing": "engines", "memory__offload": "idle_role", "generator__lr": 1e-6}
    switches |= {"generator__max_response_tokens": 4, "verifier__max_response_tokens": 4}
    job, held = prepared(whole_run(tmp_path, run__steps=41, **switches)), []
    with single_process_world(job.config.run) as world, build_trainer(world, job) as trainer:
        for step in range(1, 42):
            if trainer.step(step).plan.role == "generator":
                saved = "verifier" if step % 4 else "generator"  # the first is offloaded
                assert save_model(trainer.policies[saved], tmp_path / f"saved-{step}", ORIGIN) is None
                held.append(held_bytes(world.compute.device))
    # On a GPU the engines' allocators keep a few blocks, and kernels load as new shapes call for them.
    assert len(held) == 20 and max(held[2:]) - held[2] <= (2**26 if torch.cuda.is_available() else 2**12)


@pytest.mark.gpu
def test_the_host_never_waits_for_the_gpu_inside_a_micro_batch(models):
    with single_process_world(RunConfig()) as world:
        policy = Policy(
            find_model(str(models["qwen2"])), RoleConfig(micro_batch_tokens=4096), world, with_reference=True
        )
        streamed(policy).finish()  # compiles the kernels
        update = streamed(policy)
        torch.cuda.set_sync_debug_mode("error")
        try:
            update.backward_on(range(world.size))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(parameter.grad is not None for parameter in policy.model.parameters())


@pytest.mark.gpu
def test_one_chunk_of_more_than_2_to_the_31_logits():
    rows, vocabulary = 14200, 152064
    with torch.device("cuda"):
        hidden = torch.randn(rows, 64, dtype=torch.bfloat16).requires_grad_()
        weight, tokens = 0.2 * torch.randn(vocabulary, 64, dtype=torch.bfloat16), torch.randint(vocabulary, (rows,))
        advantages = torch.ones(rows)
    whole = policy_loss(hidden, weight, tokens, advantages, chunk_rows=rows)
    tail = policy_loss(hidden[-64:], weight, tokens[-64:], advantages[-64:], backend="torch")
    found, expected = (
        {"logp": result.logprobs[-64:], "grad": torch.autograd.grad(result.loss, hidden)[0][-64:]}
        for result in (whole, tail)
    )
    assert all(distance({key: found[key]}, {key: expected[key]}) < 0.02 for key in found)
