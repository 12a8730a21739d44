"""Checks of a real engine process against the trainer, on a tiny model.

They cover weight transfer, sleeping and waking, the sampling distribution, and speculative decoding. In a world of
several ranks, one tensor-parallel engine spans them all, and every rank must run the checks.
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from tango_fast.checks.machine import shareable_bucket
from tango_fast.checks.numerics import Check
from tango_fast.config.schema import EngineConfig, RoleConfig, Settings
from tango_fast.engines.client import Engine
from tango_fast.engines.shard import EngineGroup, EngineShard
from tango_fast.engines.spec import EngineKind, EngineSpec, vllm_options
from tango_fast.errors import RunError
from tango_fast.model.find import find_model
from tango_fast.model.packing import pack
from tango_fast.model.synthetic import random_model, tiny_tokenizer
from tango_fast.records import Completion, Group, Request, Response
from tango_fast.runtime.distributed import World
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy

_CACHE_BYTES = 2**28
_SAMPLES = 64  # This is the largest batch in which each sequence gets three draft tokens.
_SOLO_SAMPLES = 2  # These are sampled one at a time, and so get the most draft tokens.
_LENGTH = 48
_PROMPT_LENGTH = 200  # This is long enough to fill blocks of the prefix cache.
_TEMPERATURE = 0.7
_COMMON_TOKENS = 4

EVIDENCE_LIMIT = math.log(1e5)  # A correct engine's samples exceed this at most once in 100,000 tests.
_ROUNDING = 0.5  # This is far more than bf16 moves any one log-prob of these models.
_TILTS = (-1.6, -0.8, -0.4, -0.2, -0.1, 0.1, 0.2, 0.4, 0.8, 1.6)


class _RoundResult(NamedTuple):
    """The measurements from one round of waking an engine, sampling, and putting it to sleep."""

    gap: float  # This is the mean absolute difference between the engine's log-probs and the trainer's.
    evidence: float  # This is the result of `evidence_of_bias`.
    passes_per_token: float  # This is below 1 if draft tokens were accepted.
    freed_bytes: int
    cache_bytes: int


def engine_checks(world: World, kind: EngineKind) -> Iterator[Check]:
    """Start an engine of this kind, and yield the results of its checks. vLLM on a GPU also tries speculation."""
    gpu = world.compute.device.type == "cuda"
    path = f"{kind}, {'CUDA IPC' if gpu else 'shared memory'}"
    remedy = "try the other engine.kind"
    check = Check("weight transfer", path, math.nan, _gap_limit(world), remedy)
    model = tiny_model(world.size)
    try:
        first, second = _run_two_rounds(world, kind, model, np.arange(_PROMPT_LENGTH, dtype=np.int32), {}, lr=0.02)
    except RunError as error:
        yield replace(check, crash=str(error))
        return
    yield replace(check, error=first.gap)
    yield replace(check, name="sleep, update and wake", error=second.gap)
    yield Check("sampling distribution", kind, max(first.evidence, second.evidence), EVIDENCE_LIMIT, remedy)
    if gpu:  # vLLM allocates its whole budget, and the torch engine only what these requests need.
        held = _CACHE_BYTES if kind == "vllm" else second.cache_bytes
        yield Check("share of the cache kept while asleep", kind, max(0.0, 1 - second.freed_bytes / held), 0.1, remedy)
    if gpu and kind == "vllm":
        yield from speculation_checks(world, vllm_options(EngineConfig(speculation=True)))


def speculation_checks(world: World, options: Settings) -> Iterator[Check]:
    """Start one vLLM engine with these arguments, and yield the results of checking its speculative decoding."""
    check = partial(Check, path="vllm, suffix drafts", remedy="leave engine.speculation off")
    model, prompt = predictable_model_and_prompt(world.size)
    try:
        # This update moves log-probs by about 0.5. A larger one could make the text unpredictable, or certain.
        rounds = _run_two_rounds(world, "vllm", model, prompt, options, lr=0.001)
    except RunError as error:
        yield check("speculation", error=math.nan, limit=0, crash=str(error))
        return
    for when, result in zip(("", " after a sleep"), rounds, strict=True):
        yield check(f"drafts: log-prob gap{when}", error=result.gap, limit=_gap_limit(world))
        yield check(f"drafts: distribution{when}", error=result.evidence, limit=EVIDENCE_LIMIT)
    # Without an accepted draft the checks above would show nothing.
    yield check("drafts: tokens not from drafts", error=min(result.passes_per_token for result in rounds), limit=0.99)


def tiny_model(devices: int, **settings: object) -> PreTrainedModel:
    """Return a random model whose heads and MLP can be divided among this many devices."""
    if devices > 1:
        settings |= {"num_attention_heads": 2 * devices, "num_key_value_heads": devices}
        settings |= {"intermediate_size": 64 * devices, "vocab_size": math.lcm(devices, 384)}
    return random_model("qwen2", 0, tiny_tokenizer(), head_dim=128, **settings)


@torch.no_grad()
def predictable_model_and_prompt(devices: int = 1) -> tuple[PreTrainedModel, np.ndarray]:
    """Return a model and a prompt for which draft tokens are often accepted and often rejected.

    The model nearly always draws one of a few tokens. A low temperature would also get draft tokens accepted, but it
    magnifies rounding errors and leaves little randomness to test.
    """
    model = tiny_model(devices, tie_word_embeddings=False)
    model.model.embed_tokens.weight *= 16  # Otherwise the constant below would drown out the text.
    # This puts a constant in every hidden state, which the head uses as a bias.
    model.model.embed_tokens.weight[:, 0] = 4
    model.lm_head.weight[:_COMMON_TOKENS, 0] = 0
    model.lm_head.weight[_COMMON_TOKENS:, 0] = -4
    return model, np.random.default_rng(0).integers(_COMMON_TOKENS, size=_PROMPT_LENGTH, dtype=np.int32)


def evidence_of_bias(expected: Tensor, tokens: Tensor, reported: Tensor, drafts: Tensor) -> float:
    """Return the log-likelihood ratio of the sampled `tokens` [N], biased samplers against the engine's own report.

    `reported` [N] holds the engine's log-probs, and `expected` [N, V] the trainer's. Each biased sampler tilts
    `expected` towards or away from the likely tokens, or the draft tokens `drafts` [N].

    If the engine samples as it reports, the likelihood ratio has mean 1, whatever the model and however skewed the
    distributions. So by Markov's inequality the result exceeds x with a probability of at most exp(-x). Rounding errors
    raise no alarm, because they are in the reported log-probs too. A reported log-prob that exceeds the trainer's by
    more than rounding can explain is capped.
    """
    rows = torch.arange(len(tokens))
    is_draft = drafts[:, None] == torch.arange(expected.shape[1])
    tilted = (expected + tilt * feature for feature in (expected / 2, is_draft) for tilt in _TILTS)
    biased = torch.stack([logits.log_softmax(-1)[rows, tokens].double().sum() for logits in tilted])
    unbiased = torch.minimum(reported, expected[rows, tokens] + _ROUNDING).double().sum()
    return (biased.logsumexp(0) - math.log(len(biased)) - unbiased).clamp(min=0).item()


def suffix_drafts(prompt: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the draft token that vLLM's suffix method would propose at each position of `tokens`.

    That is the token which followed the longest earlier match of the preceding text. The latest match wins a tie.
    """
    text = np.concatenate([prompt, tokens])
    # Entry i counts how many of the tokens just before i equal those just before `position`.
    match_length = np.zeros(len(text), np.int64)
    drafts = []
    for position in range(1, len(text)):
        match_length[1:] = np.where(text[:-1] == text[position - 1], match_length[:-1] + 1, 0)
        drafts.append(text[position - 1 - match_length[:position][::-1].argmax()])
    return np.array(drafts[len(prompt) - 1 :])


def _gap_limit(world: World) -> float:
    return 0.05 if world.compute.dtype == torch.bfloat16 else 1e-4


def _run_two_rounds(
    world: World, kind: EngineKind, model: PreTrainedModel, prompt: np.ndarray, options: Settings, lr: float
) -> list[_RoundResult]:
    """Start an engine and a trainer for the model, and run two rounds, so that the second follows a weight update."""
    compute = world.compute
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        disable_progress_bar()
        if world.rank == 0:
            model.save_pretrained(scratch)
            tiny_tokenizer().save_pretrained(scratch)
        source = replace(find_model(world.gather(scratch)[0]), stop_ids=())
        policy = Policy(source, RoleConfig(lr=lr, temperature=_TEMPERATURE), world, with_reference=False)
        spec = EngineSpec(kind, source, compute.device, compute.dtype, 256, _SAMPLES, _CACHE_BYTES)
        spec = replace(spec, vllm_options=options, devices=world.size)
        log_file = Path(scratch) / "engine.log"
        bucket = stack.enter_context(closing(shareable_bucket([policy.model_info], compute)))
        group = EngineGroup.of(world, world.size, bucket)
        engine = (
            Engine("engine", spec, group, log_file, Trace())
            if group.is_leader
            else EngineShard("engine", source, group)
        )
        stack.enter_context(closing(engine))
        engine.on_failure = lambda: None  # See `_raise_if_failed`.
        try:
            return [_run_round(engine, policy, prompt, range(first, first + _SAMPLES)) for first in (0, _SAMPLES)]
        except RunError:
            if group.is_leader:
                print(log_file.read_text())  # The log's folder is about to be deleted.
            raise


def _run_round(engine: EngineShard, policy: Policy, prompt: np.ndarray, seeds: range) -> _RoundResult:
    """Wake the engine, sample once per seed, put it to sleep, then compare with the trainer and update the weights."""
    world = policy.world
    gpu = world.compute.device.type == "cuda"
    requests = [Request(prompt, seed, _LENGTH, _TEMPERATURE) for seed in seeds]
    engine.wake(policy.weights(world.compute.dtype))
    passes_before = engine.work.passes
    engine.resume(1)
    # The first requests go one at a time, so that their passes can be counted.
    completions = [sample for request in requests[:_SOLO_SAMPLES] for sample in _sample(world, engine, [request])]
    passes_per_token = world.gather(engine.work.passes - passes_before)[0] / (_SOLO_SAMPLES * _LENGTH)
    completions += _sample(world, engine, requests[_SOLO_SAMPLES:])
    engine.pause()  # Its memory use must not change while it is measured.
    free_while_awake = torch.cuda.mem_get_info()[0] if gpu else 0
    engine.sleep()
    _raise_if_failed(world, engine)
    freed_bytes = min(world.gather(torch.cuda.mem_get_info()[0] - free_while_awake)) if gpu else 0
    gap, evidence = _compare_and_update(policy, prompt, completions)
    cache_bytes = _SAMPLES * 256 * policy.model_info.cache_values * world.compute.dtype.itemsize
    return _RoundResult(gap, evidence, passes_per_token, freed_bytes, cache_bytes)


def _sample(world: World, engine: EngineShard, requests: Sequence[Request]) -> list[Completion]:
    """Sample on the engine's leader. Every rank returns the completions, or raises the engine's failure."""
    futures = {request: Future[Completion]() for request in requests if world.rank == 0}
    engine.submit_all(futures)
    while wait(futures.values(), timeout=0.1).not_done and not engine.failure:
        pass
    _raise_if_failed(world, engine)
    return world.gather([future.result() for future in futures.values()])[0]


def _raise_if_failed(world: World, engine: EngineShard) -> None:
    """Raise the failure of the leader's engine, if it has one, on all ranks together."""
    failure = world.gather(engine.failure)[0]
    if failure:
        raise failure


def _compare_and_update(policy: Policy, prompt: np.ndarray, completions: Sequence[Completion]) -> tuple[float, float]:
    """Return the completions' mean log-prob gap and their evidence of bias, and take one optimizer step on them."""
    batch = policy.to_device(pack([Group(0, prompt, tuple(map(Response, completions)))]))
    reported = torch.from_numpy(np.concatenate([sample.logprobs for sample in completions]))
    drafts = torch.from_numpy(np.concatenate([suffix_drafts(prompt, sample.tokens) for sample in completions]))
    logits = policy.forward(batch, lambda hidden, weight, _: hidden.float() @ weight.float().T)
    expected = (logits.cpu() / _TEMPERATURE).log_softmax(-1)
    advantages = torch.ones(len(reported), device=policy.world.compute.device)
    result = policy.backward(batch, policy.clipped_loss(advantages))
    policy.step(len(reported))
    gap = (result.logprobs.cpu() - reported).abs().mean().item()
    return gap, evidence_of_bias(expected, batch.targets.cpu(), reported, drafts)
