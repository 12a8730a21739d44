"""A real engine process against the trainer, on a tiny model: across a sleep and an update, and with drafts."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from tango_fast.checks.machine import shareable_bucket
from tango_fast.checks.numerics import Check
from tango_fast.config.schema import VERSION, Config, EngineConfig, RoleConfig, RunConfig, Settings
from tango_fast.engines.client import Engine, child_environment
from tango_fast.engines.spec import EngineKind, EngineSpec, vllm_options
from tango_fast.errors import RunError, log, warn
from tango_fast.model.find import find_model
from tango_fast.model.packing import pack
from tango_fast.model.synthetic import random_model, tiny_tokenizer
from tango_fast.records import Completion, Group, Request, Response
from tango_fast.runtime.calls import Call, call_all
from tango_fast.runtime.devices import Compute, describe_machine
from tango_fast.runtime.distributed import World, single_process_world
from tango_fast.runtime.files import cache_folder, fingerprint, read_json, write_json
from tango_fast.runtime.processes import START_TIMEOUTS, env_without_torchrun
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy

_CACHE_BYTES = 2**28
_SAMPLES = 64  # as many as get three drafts
_SOLO_SAMPLES = 2  # which get the longest
_LENGTH = 48
_PROMPT_LENGTH = 200  # fills blocks of the prefix cache
_TEMPERATURE = 0.7
_COMMON_TOKENS = 4

EVIDENCE_LIMIT = math.log(1e5)  # a sound engine's samples exceed it at most once in 100,000 tests
_ROUNDING = 0.5  # far more than bf16 moves any one log-prob of these models
_TILTS = (-1.6, -0.8, -0.4, -0.2, -0.1, 0.1, 0.2, 0.4, 0.8, 1.6)


class _Round(NamedTuple):
    gap: float  # between the engine's log-probs and the trainer's
    evidence: float  # that its sampler is biased
    undrafted: float  # passes for each token
    freed: int
    cache_bytes: int


def engine_checks(world: World, kind: EngineKind) -> Iterator[Check]:
    gpu = world.compute.device.type == "cuda"
    path = f"{kind}, {'CUDA IPC' if gpu else 'shared memory'}"
    remedy = "try the other engine.kind"
    check = Check("weight transfer", path, math.nan, _gap_limit(world), remedy)
    model = random_model("qwen2", 0, tiny_tokenizer(), head_dim=128)
    try:
        first, second = _rounds(world, kind, model, np.arange(_PROMPT_LENGTH, dtype=np.int32), {}, lr=0.02)
    except RunError as error:
        yield replace(check, crash=str(error))
        return
    yield replace(check, error=first.gap)
    yield replace(check, name="sleep, update and wake", error=second.gap)
    yield Check("sampling distribution", kind, max(first.evidence, second.evidence), EVIDENCE_LIMIT, remedy)
    if gpu:  # vLLM holds its whole budget; the torch engine only what these requests need
        held = _CACHE_BYTES if kind == "vllm" else second.cache_bytes
        yield Check("share of the cache kept while asleep", kind, max(0.0, 1 - second.freed / held), 0.1, remedy)
    if gpu and kind == "vllm":
        yield from speculation_checks(world, vllm_options(EngineConfig(speculation=True)))


def speculation_checks(world: World, options: Settings) -> Iterator[Check]:
    """Starts one engine, with these arguments for vLLM."""
    check = partial(Check, path="vllm, suffix drafts", remedy="leave engine.speculation off")
    model, prompt = guessable_model_and_prompt()
    try:
        # This update moves log-probs by about 0.5. A larger one could leave nothing to guess, or nothing to chance.
        rounds = _rounds(world, "vllm", model, prompt, options, lr=0.001)
    except RunError as error:
        yield check("speculation", error=math.nan, limit=0, crash=str(error))
        return
    for when, round_ in zip(("", " after a sleep"), rounds, strict=True):
        yield check(f"drafts: log-prob gap{when}", error=round_.gap, limit=_gap_limit(world))
        yield check(f"drafts: distribution{when}", error=round_.evidence, limit=EVIDENCE_LIMIT)
    # Without an accepted draft the checks above would show nothing.
    yield check("drafts: tokens not from drafts", error=min(each.undrafted for each in rounds), limit=0.99)


@torch.no_grad()
def guessable_model_and_prompt() -> tuple[PreTrainedModel, np.ndarray]:
    """It nearly always draws one of a few tokens, so that drafts are often accepted and often rejected.

    A low temperature would also get drafts accepted, but it magnifies rounding and leaves little to chance.
    """
    model = random_model("qwen2", 0, tiny_tokenizer(), head_dim=128, tie_word_embeddings=False)
    model.model.embed_tokens.weight *= 16  # or the constant below would drown the text
    model.model.embed_tokens.weight[:, 0] = 4  # a constant in every hidden state, which the head uses as a bias
    model.lm_head.weight[:_COMMON_TOKENS, 0] = 0
    model.lm_head.weight[_COMMON_TOKENS:, 0] = -4
    return model, np.random.default_rng(0).integers(_COMMON_TOKENS, size=_PROMPT_LENGTH, dtype=np.int32)


def evidence_of_bias(expected: Tensor, tokens: Tensor, reported: Tensor, drafts: Tensor) -> float:
    """The log of how much likelier the tokens [N] are under biased samplers than under the engine's own log-probs [N].

    Each biased sampler tilts the trainer's log-probs [N, V] towards or away from the likely tokens, or the drafts [N].
    If the engine draws as it reports, the likelihood ratio has the mean 1, whatever the model and however skewed the
    distributions. So by Markov's inequality the result exceeds x with a probability of at most exp(-x). Rounding is in
    the reported log-probs too, and raises no alarm; what they claim beyond rounding is not believed.
    """
    rows = torch.arange(len(tokens))
    is_draft = drafts[:, None] == torch.arange(expected.shape[1])
    tilted = (expected + tilt * feature for feature in (expected / 2, is_draft) for tilt in _TILTS)
    biased = torch.stack([logits.log_softmax(-1)[rows, tokens].double().sum() for logits in tilted])
    sound = torch.minimum(reported, expected[rows, tokens] + _ROUNDING).double().sum()
    return (biased.logsumexp(0) - math.log(len(biased)) - sound).clamp(min=0).item()


def suffix_drafts(prompt: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """For each token, what followed the longest and then the latest repeat of the text before it, as vLLM drafts."""
    text = np.concatenate([prompt, tokens])
    matched = np.zeros(len(text), np.int64)  # how many tokens before each place equal those before `place`
    drafts = []
    for place in range(1, len(text)):
        matched[1:] = np.where(text[:-1] == text[place - 1], matched[:-1] + 1, 0)
        drafts.append(text[place - 1 - matched[:place][::-1].argmax()])
    return np.array(drafts[len(prompt) - 1 :])


def _gap_limit(world: World) -> float:
    return 0.05 if world.compute.dtype == torch.bfloat16 else 1e-4


def _rounds(
    world: World, kind: EngineKind, model: PreTrainedModel, prompt: np.ndarray, options: Settings, lr: float
) -> list[_Round]:
    compute = world.compute
    with tempfile.TemporaryDirectory() as scratch:
        disable_progress_bar()
        model.save_pretrained(scratch)
        tiny_tokenizer().save_pretrained(scratch)
        source = replace(find_model(scratch), stop_ids=())
        policy = Policy(source, RoleConfig(lr=lr, temperature=_TEMPERATURE), world, with_reference=False)
        spec = EngineSpec(
            kind, source, compute.device, compute.dtype, 256, _SAMPLES, _CACHE_BYTES, vllm_options=options
        )
        log = Path(scratch) / "engine.log"
        with (
            closing(shareable_bucket([policy.model_info], compute)) as bucket,
            closing(Engine("engine", spec, bucket, log, Trace())) as engine,
        ):
            try:
                return [_round(engine, policy, prompt, range(first, first + _SAMPLES)) for first in (0, _SAMPLES)]
            except RunError:
                print(log.read_text())  # its folder is about to go
                raise


def _round(engine: Engine, policy: Policy, prompt: np.ndarray, seeds: range) -> _Round:
    compute = policy.world.compute
    gpu = compute.device.type == "cuda"
    requests = [Request(prompt, seed, _LENGTH, _TEMPERATURE) for seed in seeds]
    engine.wake(policy.weights(compute.dtype))
    before = engine.work.passes
    engine.resume(1)
    # The first go one at a time, so that their passes can be counted.
    completions = [engine.submit(request).result() for request in requests[:_SOLO_SAMPLES]]
    undrafted = (engine.work.passes - before) / (_SOLO_SAMPLES * _LENGTH)
    futures = [engine.submit(request) for request in requests[_SOLO_SAMPLES:]]
    completions += [future.result() for future in futures]
    engine.pause()  # so that its memory stands still
    awake = torch.cuda.mem_get_info()[0] if gpu else 0
    engine.sleep()
    freed = torch.cuda.mem_get_info()[0] - awake if gpu else 0
    gap, evidence = _compare_and_learn(policy, prompt, completions)
    cache_bytes = _SAMPLES * 256 * policy.model_info.cache_values * compute.dtype.itemsize
    return _Round(gap, evidence, undrafted, freed, cache_bytes)


def _compare_and_learn(policy: Policy, prompt: np.ndarray, completions: Sequence[Completion]) -> tuple[float, float]:
    batch = policy.stage(pack([Group(0, prompt, tuple(map(Response, completions)))]))
    reported = torch.from_numpy(np.concatenate([each.logprobs for each in completions]))
    drafts = torch.from_numpy(np.concatenate([suffix_drafts(prompt, each.tokens) for each in completions]))
    logits = policy.forward(batch, lambda hidden, weight, _: hidden.float() @ weight.float().T)
    expected = (logits.cpu() / _TEMPERATURE).log_softmax(-1)
    advantages = torch.ones(len(reported), device=policy.world.compute.device)
    result = policy.backward(batch, policy.clipped_loss(advantages))
    policy.step(len(reported))
    gap = (result.logprobs.cpu() - reported).abs().mean().item()
    return gap, evidence_of_bias(expected, batch.targets.cpu(), reported, drafts)


def should_try_speculation(config: Config, compute: Compute, engine: EngineKind) -> bool:
    """Under "auto", drafts are on where their check has passed on this card with these versions."""
    if config.engine.speculation != "auto" or engine != "vllm" or compute.device.type != "cuda":
        return False
    fault = remembered_fault(config, compute)
    if fault:
        warn("sampling without drafts, which is slower: %s", fault)
    return not fault


def remembered_fault(config: Config, compute: Compute) -> str:
    """Return why speculative decoding cannot be trusted on this machine, or "" if it can.

    The first node to come runs the check, and the others wait. Only a finished check's result is remembered, since a
    crash or a time-out says nothing about the next run.
    """
    own = {key: value for key, value in config.engine.vllm.items() if key == "speculative_config"}
    options = vllm_options(EngineConfig(vllm=own, speculation=True))
    about = describe_machine(compute.device) | {"tango_fast": VERSION, "dtype": str(compute.dtype), "options": options}
    del about["cpu"]
    path = cache_folder() / "drafts" / f"{fingerprint(json.dumps(about))}.json"
    try:
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                log.info("checking speculation on this card and these versions; this happens once")
                write_json(path, about | {"fault": _check(config.run, compute, options)})
            fault = read_json(path)["fault"]
            return fault and f"{fault}. To check again, remove {path}"
    except RunError as error:
        return f"their check did not finish ({error}), and is repeated at the next start"
    except OSError as error:
        return f"their check cannot be kept in {path.parent} ({error.strerror}); set XDG_CACHE_HOME to another folder"


def start_with_speculation(start: Callable[[Config], Engine], config: Config) -> Engine:
    """Or without them, since the check's tiny model says nothing of what vLLM supports for this one."""
    engine = start(config.with_overrides({"engine.speculation": True}))
    try:
        engine.wait_until_started()
    except RunError as error:
        warn("starting again without drafts, since with them %s", error)
        engine.close()
        return start(config)
    return engine


def _check(run: RunConfig, compute: Compute, options: Settings) -> str:
    """In a process of its own, which leaves nothing on the device and needs no other rank."""
    device = {name: value for name, value in child_environment(compute.device).items() if "VISIBLE_DEVICES" in name}
    timeout = 2 * START_TIMEOUTS * run.timeout  # It starts a rank, and then an engine.
    call = Call("their check", partial(_failed_checks, run, options), env_without_torchrun() | device, timeout=timeout)
    return call_all([call])[0]


def _failed_checks(run: RunConfig, options: Settings) -> str:
    with single_process_world(run) as world:
        failed = [check for check in speculation_checks(world, options) if not check.passed]
    if any(check.crash for check in failed):
        raise RunError("; ".join(map(str, failed)))
    return "; ".join(map(str, failed))
