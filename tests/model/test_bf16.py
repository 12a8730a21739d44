"""An update far below bf16's spacing reaches the trainer's own passes, the engines, and every saved folder."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import PeftModel
from support import CPU, completion, plain_model, tiny_config, write_model
from transformers import AutoModelForCausalLM

import tango_fast
from tango_fast.config.schema import RoleConfig
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec
from tango_fast.engines.weight_sync import Bucket
from tango_fast.model.find import find_model
from tango_fast.model.lora import round_stochastically
from tango_fast.model.packing import pack
from tango_fast.records import Group, Request, Response
from tango_fast.runtime.distributed import single_process_world
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy

BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Return a model stored in bf16, as published models are. Qwen2's biases are large beside an adapter's product."""
    folder = write_model(tmp_path_factory.mktemp("base"), "qwen2")
    plain_model(folder).to(BF16).save_pretrained(folder)
    return folder


def share_kept(actual, exact, start):
    """Return how much of the change from `start` to `exact` is in `actual`, measured along that change's direction."""
    change = (exact - start).double().flatten()
    return ((actual - start).double().flatten() @ change / (change @ change)).item()


def projection_weights(model):
    return torch.cat([weight.detach().float().flatten() for name, weight in model.named_parameters() if "proj" in name])


def test_rounding_keeps_a_small_update_and_moves_no_weight_past_a_neighbour():
    torch.manual_seed(0)
    weight = (0.02 * torch.randn(512, 512)).to(BF16)
    # The update has low rank, like the rounding noise itself.
    moved = weight + 2e-6 * torch.randn(512, 1) * torch.randn(512)
    rounded = round_stochastically("name", moved)
    assert share_kept(moved.to(BF16).float(), moved, weight) < 0.3
    assert share_kept(rounded.float(), moved, weight) == pytest.approx(1, abs=0.05)
    assert ((rounded - moved).abs() <= moved.abs() / 128).all()
    assert torch.equal(round_stochastically("name", weight.float()), weight)
    torch.manual_seed(1)
    assert torch.equal(round_stochastically("name", moved), rounded)
    assert not torch.equal(round_stochastically("other", moved), rounded)


@pytest.mark.parametrize("kind", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_the_samplers_log_probs_move_as_far_as_the_trainers(base, tmp_path, kind):
    source = replace(find_model(str(base)), stop_ids=())
    prompts = np.random.default_rng(0).integers(0, 256, (192, 4), np.int32)
    requests = [Request(prompt, 0, 1, temperature=0) for prompt in prompts]
    spec = EngineSpec(kind, source, torch.device("cpu"), BF16, 128, 32, 2**26)
    with single_process_world(replace(CPU, dtype="bfloat16")) as world:
        policy = Policy(source, RoleConfig(lora_rank=8, lr=1e-5), world, with_reference=False)
        with (
            closing(Bucket([policy.model_info], BF16, spec.device)) as bucket,
            closing(Engine("engine", spec, EngineGroup.alone(bucket), tmp_path / "log", Trace())) as engine,
        ):

            def sample(dtype):
                engine.wake(policy.weights(dtype))
                futures = [engine.submit(request) for request in requests]
                engine.resume(1)
                samples = [future.result() for future in futures]
                engine.sleep()
                return np.concatenate([output.tokens for output in samples]), np.concatenate(
                    [output.logprobs for output in samples]
                )

            tokens, first = sample(BF16)
            groups = [
                Group(0, prompt, (Response(completion([token])),))
                for prompt, token in zip(prompts, tokens, strict=True)
            ]
            batch = policy.to_device(pack(groups))
            start = policy.logprobs(batch)
            for _ in range(5):
                policy.backward(batch, policy.clipped_loss(torch.ones(len(tokens))))
                policy.step(len(tokens))
            rises = {"trainer": (policy.logprobs(batch) - start).mean().item()}
            # The bucket rounds fp32 weights to the nearest bf16 value.
            for name, dtype in (("sampler", BF16), ("nearest", torch.float32)):
                again, logprobs = sample(dtype)
                rises[name] = (logprobs - first)[again == tokens].mean()
            exact = plain_model(base)
            before = exact(torch.from_numpy(prompts).long()).logits[:, -1].log_softmax(-1)
            exact.load_state_dict(dict(policy.weights(torch.float32)))
            after = exact(torch.from_numpy(prompts).long()).logits[:, -1].log_softmax(-1)
    rise = (after - before)[range(len(tokens)), tokens].mean().item()
    assert rises["trainer"] == pytest.approx(rise, rel=0.2)
    assert rises["sampler"] == pytest.approx(rises["trainer"], rel=0.25)
    assert rises["nearest"] < 0.5 * rise


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_folder_of_a_lora_run_holds_what_was_learned_when_it_is_loaded_in_bf16(
    base, tmp_path, monkeypatch, dtype
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = [
        f"generator.model={base}",
        "generator.lora_rank=8",
        "generator.lr=1e-5",
        "generator.max_response_tokens=8",
    ]
    settings += ["verifier.enabled=false", "run.steps=3", "algorithm.problems=2", "engine.kind=torch"]
    run = tango_fast.train(tiny_config(tmp_path / "run", f"run.dtype={dtype}", *settings))
    adapter = tango_fast.export(run, tmp_path / "adapter", merge=False)
    start = projection_weights(plain_model(base))
    exact = projection_weights(PeftModel.from_pretrained(plain_model(base), adapter).merge_and_unload())
    fp32_export = tango_fast.export(run, tmp_path / "exact", dtype="float32")
    torch.testing.assert_close(projection_weights(plain_model(fp32_export)), exact)
    assert share_kept(exact.to(BF16).float(), exact, start) < 0.5

    folders = [run / "generator", tango_fast.export(run, tmp_path / "default")]
    folders += [
        tango_fast.export(run, tmp_path / "bf16", dtype="bfloat16"),
        find_model(str(adapter), dtype=BF16).folder,
    ]
    loaded = [projection_weights(AutoModelForCausalLM.from_pretrained(folder, dtype=BF16)) for folder in folders]
    assert share_kept(loaded[0], exact, start) == pytest.approx(1, abs=0.15)
    assert all((weights != loaded[0]).float().mean() < 1e-3 for weights in loaded)
