"""The vLLM engine matches stock transformers on vLLM's GPU model runner, with suffix speculative decoding."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu_runner import gpu_runner
from support import plain_logprobs, plain_model, write_model

from tango_fast.config.schema import EngineConfig
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup
from tango_fast.engines.spec import EngineSpec, vllm_options
from tango_fast.engines.weight_sync import Bucket
from tango_fast.model.find import find_model
from tango_fast.model.info import ModelInfo
from tango_fast.records import Request
from tango_fast.runtime.trace import Trace

pytestmark = pytest.mark.vllm

CPU = torch.device("cpu")
LOOP = np.array([64, 65, 66, 67, 68], np.int32)  # These tokens spell "abcde".
PROMPT = np.tile(LOOP, 28)  # This fills a block of the prefix cache.
STOP_ID = 70
MAX_LENGTH = 160
LOW_TEMPERATURE = 0.05  # At this temperature the model always follows the loop.


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("runner"), "qwen2", eos_token_id=STOP_ID)
    source = find_model(str(folder))
    # A small token budget keeps the warm-up short.
    options = vllm_options(EngineConfig(speculation=True)) | {"max_num_batched_tokens": 256}
    spec = EngineSpec("vllm", source, CPU, torch.float32, MAX_LENGTH, 4, 2**24, vllm_options=options)
    with (
        gpu_runner(),
        closing(Bucket([ModelInfo(source.config)], torch.float32, CPU)) as bucket,
        closing(Engine("engine", spec, EngineGroup.alone(bucket), folder / "engine.log", Trace())) as engine,
    ):
        yield SimpleNamespace(engine=engine, folder=folder)


def looping_model(folder, seed=0, loop=LOOP):
    """Return a random model that favours the next token of the loop, which is what the drafter proposes."""
    model = plain_model(folder).requires_grad_(False)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    directions = torch.linalg.qr(torch.randn(model.config.hidden_size, len(loop))).Q.T
    model.model.embed_tokens.weight[loop] = 20 * directions
    model.lm_head.weight[np.roll(loop, -1)] = directions
    return model


def sample(engine, model, requests):
    """Return the completions of the requests, and the number of forward passes that they took."""
    engine.wake(model.named_parameters())
    before = engine.work.passes
    futures = [engine.submit(request) for request in requests]
    engine.resume(1)
    completions = [future.result() for future in futures]
    engine.sleep()
    return completions, engine.work.passes - before


def max_logprob_gap(model, requests, completions):
    gaps = []
    for request, completion in zip(requests, completions, strict=True):
        expected, _ = plain_logprobs(model, request.prompt, completion.tokens, request.temperature)
        gaps.append(np.abs(expected.numpy() - completion.logprobs).max())
    return max(gaps)


def test_log_probs_hold_for_accepted_and_rejected_drafts_across_a_sleep_and_an_update(rig):
    requests = [Request(PROMPT, seed, 16, temperature) for seed, temperature in enumerate((0.8, 0.9, 1.0, 1.1))]
    for seed in (1, 2):
        model = looping_model(rig.folder, seed)
        before = rig.engine.work
        completions, _ = sample(rig.engine, model, requests)
        assert 0 < (rig.engine.work - before).accepted < (rig.engine.work - before).drafted
        assert max_logprob_gap(model, requests, completions) < 1e-4
        assert max_logprob_gap(looping_model(rig.folder, seed - 1), requests, completions) > 0.1
        followed = np.concatenate([output.tokens == PROMPT[: len(output.tokens)] for output in completions])
        assert followed.any() and not followed.all()


def test_drafts_are_accepted_and_a_length_limit_holds_at_each_place_in_a_pass(rig):
    model = looping_model(rig.folder)
    requests = [Request(PROMPT, 0, limit, LOW_TEMPERATURE) for limit in range(17, 21)]
    assert len(PROMPT) + requests[-1].max_tokens == MAX_LENGTH
    before = rig.engine.work
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 10  # It would take 20 without speculative decoding.
    work = rig.engine.work - before
    assert work.drafted >= work.accepted > 0.7 * sum(request.max_tokens for request in requests)
    for request, completion in zip(requests, completions, strict=True):
        assert completion.tokens.tolist() == PROMPT[: request.max_tokens].tolist()
        assert completion.truncated
    assert max_logprob_gap(model, requests, completions) < 1e-4


def test_a_stop_text_ends_a_sample_at_each_place_in_a_pass(rig):
    model = looping_model(rig.folder)
    requests = [Request(PROMPT, 0, 13, LOW_TEMPERATURE, stop=("abcde" * 3)[:length]) for length in range(10, 14)]
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 8  # It would take 13 without speculative decoding.
    for request, completion in zip(requests, completions, strict=True):
        assert completion.tokens.tolist() == PROMPT[: len(request.stop)].tolist()
        assert not completion.truncated
    assert max_logprob_gap(model, requests, completions) < 1e-4


def test_a_drafted_stop_id_ends_a_sample_at_each_place_in_a_pass(rig):
    loop = np.arange(STOP_ID - 9, STOP_ID + 1, dtype=np.int32)
    model = looping_model(rig.folder, loop=loop)
    requests = [Request(np.tile(loop, 4)[:-left], 0, 16, LOW_TEMPERATURE) for left in range(6, 10)]
    completions, passes = sample(rig.engine, model, requests)
    assert passes <= 7  # It would take 9 without speculative decoding.
    assert [output.tokens.tolist() for output in completions] == [loop[-left:].tolist() for left in range(6, 10)]
    assert not any(output.truncated for output in completions)
    assert max_logprob_gap(model, requests, completions) < 1e-4
