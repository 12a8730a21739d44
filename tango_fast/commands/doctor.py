"""`tango-fast doctor`: does this machine compute what the references do?"""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig

from tango_fast.config import EngineConfig, RoleConfig, RunConfig
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineKind, EngineSpec, vllm_options
from tango_fast.engines.weight_sync import Bucket
from tango_fast.errors import RunError
from tango_fast.launch.preflight import choose_engine
from tango_fast.model.architectures import ARCHITECTURES
from tango_fast.model.packing import pack
from tango_fast.model.source import find_model
from tango_fast.model.synthetic import write_random_model
from tango_fast.records import Group, Request, Response
from tango_fast.runtime.devices import describe_machine
from tango_fast.runtime.distributed import World, alone
from tango_fast.runtime.trace import Trace
from tango_fast.trainer.policy import Policy
from tango_fast.trainer.selfcheck import Check, numerical_checks

_CACHE_BYTES = 2**28
_SAMPLES, _LENGTH, _DEVIATIONS = 32, 48, 4.5


def doctor(engine: EngineConfig, as_json: bool) -> None:
    configs = [
        AutoConfig.for_model(
            kind, num_attention_heads=heads, num_key_value_heads=kv, hidden_size=128 * heads, head_dim=128
        )
        for kind, ((heads, kv), *_) in ARCHITECTURES.items()
    ]
    with alone(RunConfig()) as world:
        kind, machine = choose_engine(engine, world.compute), describe_machine(world.compute.device)
        print(", ".join(f"{name} {value}" for name, value in machine.items()))
        print(f"{kind} engine, {world.compute}\n\n{'check':40}{'path':22}{'error':>9}{'limit':>9}")
        checks = []
        for check in chain(numerical_checks(world.compute, configs), _engine_checks(world, kind)):
            checks.append(check)
            verdict = "ok" if check.passed else "FAILED"
            print(f"{check.name:40}{check.path:22}{check.error:9.1e}{check.limit:9.1e}  {verdict}", flush=True)
    if as_json:
        rows = [asdict(check) | {"passed": check.passed} for check in checks]
        rows = [row | {"error": None} if np.isnan(row["error"]) else row for row in rows]
        print(json.dumps({"machine": machine, "checks": rows}))
    if failed := [check for check in checks if not check.passed]:
        raise RunError("; ".join(map(str, failed)))


def _engine_checks(world: World, kind: EngineKind) -> Iterator[Check]:
    """A real engine process against the trainer, before and after a sleep and a large update."""
    compute, gpu = world.compute, world.compute.device.type == "cuda"
    path, remedy = f"{kind}, {'CUDA IPC' if gpu else 'shared memory'}", "try the other engine.kind"
    check = Check("weight transfer", path, math.nan, 0.05 if compute.dtype == torch.bfloat16 else 1e-4, remedy)
    try:
        first, second = _rounds(world, kind, 0.7, {})
    except RunError as error:
        yield replace(check, crash=str(error))
        return
    yield replace(check, error=first.gap)
    yield replace(check, name="sleep, update and wake", error=second.gap)
    yield Check("sampling distribution", kind, max(first.deviations, second.deviations), _DEVIATIONS, remedy)
    if gpu:  # vLLM holds its whole budget; the torch engine only what these requests need
        held = _CACHE_BYTES if kind == "vllm" else second.cache_bytes
        yield Check("share of the cache kept while asleep", kind, max(0.0, 1 - second.freed / held), 0.1, remedy)
    if gpu and kind == "vllm":
        yield from speculation_checks(world, vllm_options(EngineConfig(speculation=True)))


def speculation_checks(world: World, options: Mapping[str, Any]) -> Iterator[Check]:
    """So cold that the model repeats itself and drafts are accepted. That magnifies rounding, with or without them."""
    check = partial(Check, path="vllm, suffix drafts", remedy="leave engine.speculation off")
    try:
        plain, drafted = (_rounds(world, "vllm", 0.1, each) for each in ({}, options))
    except RunError as error:
        yield check("speculation", error=math.nan, limit=0, crash=str(error))
        return
    for when, without, round_ in zip(("", " after a sleep"), plain, drafted, strict=True):
        yield check(f"drafts: log-prob gap{when}", error=round_.gap, limit=2 * without.gap + 1e-4)
        yield check(f"drafts: distribution{when}", error=round_.deviations, limit=_DEVIATIONS)
    # Without an accepted draft the checks above would show nothing.
    yield check("drafts: tokens not from drafts", error=min(each.undrafted for each in drafted), limit=0.99)


class _Round(NamedTuple):
    gap: float  # between the engine's log-probs and the trainer's
    deviations: float  # of the samples' mean surprise from the trainer's entropy, in standard errors
    undrafted: float  # the share of tokens that took a pass of their own
    freed: int
    cache_bytes: int


def _rounds(world: World, kind: EngineKind, temperature: float, options: Mapping[str, Any]) -> list[_Round]:
    compute, gpu, rounds = world.compute, world.compute.device.type == "cuda", []
    prompt = np.arange(200, dtype=np.int32)  # fills blocks of the prefix cache
    with tempfile.TemporaryDirectory() as scratch:
        source = replace(find_model(str(write_random_model(Path(scratch), "qwen2", 0, head_dim=128))), stop_ids=())
        policy = Policy(source, RoleConfig(lr=0.02, temperature=temperature), world, with_reference=False)
        spec = EngineSpec(
            kind, source, compute.device, compute.dtype, 256, _SAMPLES, _CACHE_BYTES, vllm_options=options
        )
        log = Path(scratch) / "engine.log"
        with (
            closing(Bucket([policy.shape], compute.dtype, compute.device)) as bucket,
            closing(Engine("engine", spec, bucket, log, Trace())) as engine,
        ):
            for seeds in (range(_SAMPLES), range(_SAMPLES, 2 * _SAMPLES)):
                try:
                    engine.wake(policy.weights(compute.dtype))
                    engine.resume(1)
                    futures = [engine.submit(Request(prompt, seed, _LENGTH, temperature)) for seed in seeds]
                    responses = tuple(Response(future.result()) for future in futures)
                    before = engine.passes
                    for seed in seeds[:4]:  # one at a time, so that its passes can be counted
                        engine.submit(Request(prompt, seed, _LENGTH, temperature)).result()
                    awake = torch.cuda.mem_get_info()[0] if gpu else 0
                    engine.sleep()
                except RunError:
                    print(log.read_text())  # its folder is about to go
                    raise
                freed = torch.cuda.mem_get_info()[0] - awake if gpu else 0
                batch = policy.stage(pack([Group(0, prompt, responses)]))
                sampled = np.concatenate([response.completion.logprobs for response in responses])
                result = policy.backward(batch, policy.clipped_loss(torch.ones(len(sampled), device=compute.device)))
                policy.step(len(sampled))
                gap = float(np.abs(result.logprobs.cpu().numpy() - sampled).mean())
                # Drawn from the trainer's distribution, each token's log-prob has the mean -entropy.
                excess = (result.logprobs + result.entropy).double()
                deviations = (excess.sum().abs() / (excess.square().sum() + 1).sqrt()).item()
                cache = _SAMPLES * 256 * policy.shape.cache_values * compute.dtype.itemsize
                rounds.append(_Round(gap, deviations, (engine.passes - before) / (4 * _LENGTH), freed, cache))
    return rounds
