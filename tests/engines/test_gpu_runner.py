"""Our engine on vLLM's GPU model runner, with suffix drafts, against stock transformers."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu_runner import gpu_runner
from support import plain_logprobs, plain_model, write_model

from tango_fast.config.schema import EngineConfig
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineSpec, vllm_options
from tango_fast.engines.weight_sync import Bucket
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.records import Request
from tango_fast.runtime.trace import Trace

pytestmark = pytest.mark.vllm

CPU = torch.device("cpu")
LOOP = np.array([64, 65, 66, 67, 68], np.int32)  # "abcde"
PROMPT = np.tile(LOOP, 28)  # fills a block of the prefix cache
STOP_ID = 70
LONGEST = 160
SURE = 0.05  # a temperature at which the model always goes round the loop


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("runner"), "qwen2", eos_token_id=STOP_ID)
    source = find_model(str(folder))
    options = vllm_options(EngineConfig(speculation=True)) | {"max_num_batched_tokens": 256}  # a short warm-up
    spec = EngineSpec("vllm", source, CPU, torch.float32, LONGEST, 4, 2**24, vllm_options=options)
    with (
        gpu_runner(),
        closing(Bucket([ModelInfo(source.config)], torch.float32, CPU)) as bucket,
        closing(Engine("engine", spec, bucket, folder / "engine.log", Trace())) as engine,
    ):
        yield SimpleNamespace(engine=engine, folder=folder)


def looping(folder, seed=0, loop=LOOP):
    """A random model that leans towards the next token of the loop, which is what the drafter proposes."""
    model = plain_model(folder).requires_grad_(False)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    directions = torch.linalg.qr(torch.randn(model.config.hidden_size, len(loop))).Q.T
    model.model.embed_tokens.weight[loop] = 20 * directions
    model.lm_head.weight[np.roll(loop, -1)] = directions
    return model


def sample(engine, model, requests):
    """The completions, and the passes that they took."""
    engine.wake(model.named_parameters())
    before = engine.work.passes
    futures = [engine.submit(request) for request in requests]
    engine.resume(1)
    completions = [future.result() for future in futures]
    engine.sleep()
    return completions, engine.work.passes - before


def gap(model, requests, completions):
    gaps = []
    for request, completion in zip(requests, completions, strict=True):
        expected, _ = plain_logprobs(model, request.prompt, completion.tokens, request.temperature)
        gaps.append(np.abs(expected.numpy() - completion.logprobs).max())
    return max(gaps)


def test_log_probs_hold_for_accepted_and_rejected_drafts_across_a_sleep_and_an_update(rig):
    requests = [Request(PROMPT, seed, 16, temperature) for seed, temperature in enumerate((0.8, 0.9, 1.0, 1.1))]
    for seed in (1, 2):
        model = looping(rig.folder, seed)
        before = rig.engine.work
        completions, _ = sample(rig.engine, model, requests)
        assert 0 < (rig.engine.work - before).accepted < (rig.engine.work - before).drafted
        assert gap(model, requests, completions) < 1e-4
        assert gap(looping(rig.folder, seed - 1), requests, completions) > 0.1
        followed = np.concatenate([each.tokens == PROMPT[: len(each.tokens)] for each in completions])
        assert followed.any() and not followed.all()


def test_drafts_are_accepted_and_a_length_limit_holds_at_each_place_in_a_pass(rig):
    model = looping(rig.folder)
    requests = [Request(PROMPT, 0, limit, SURE) for limit in range(17, 21)]
    assert len(PROMPT) + requests[-1].max_tokens == LONGEST
    before = rig.engine.work
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 10  # 20 without drafts
    work = rig.engine.work - before
    assert work.drafted >= work.accepted > 0.7 * sum(request.max_tokens for request in requests)
    for request, completion in zip(requests, completions, strict=True):
        assert completion.tokens.tolist() == PROMPT[: request.max_tokens].tolist()
        assert completion.truncated
    assert gap(model, requests, completions) < 1e-4


def test_a_stop_text_ends_a_sample_at_each_place_in_a_pass(rig):
    model = looping(rig.folder)
    requests = [Request(PROMPT, 0, 13, SURE, stop=("abcde" * 3)[:length]) for length in range(10, 14)]
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 8  # 13 without drafts
    for request, completion in zip(requests, completions, strict=True):
        assert completion.tokens.tolist() == PROMPT[: len(request.stop)].tolist()
        assert not completion.truncated
    assert gap(model, requests, completions) < 1e-4


def test_a_drafted_stop_id_ends_a_sample_at_each_place_in_a_pass(rig):
    loop = np.arange(STOP_ID - 9, STOP_ID + 1, dtype=np.int32)
    model = looping(rig.folder, loop=loop)
    requests = [Request(np.tile(loop, 4)[:-left], 0, 16, SURE) for left in range(6, 10)]
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 7  # 9 without drafts
    assert [each.tokens.tolist() for each in completions] == [loop[-left:].tolist() for left in range(6, 10)]
    assert not any(each.truncated for each in completions)
    assert gap(model, requests, completions) < 1e-4
