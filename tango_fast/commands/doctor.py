"""`tango-fast doctor`: does this machine compute what the references do?"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from tango_fast.config import EngineConfig, RoleConfig, RunConfig
from tango_fast.devices import describe_machine
from tango_fast.engines.bucket import Bucket
from tango_fast.engines.client import Engine
from tango_fast.engines.spec import EngineKind, EngineSpec
from tango_fast.errors import RunError
from tango_fast.model.source import find_model
from tango_fast.model.synthetic import write_random_model
from tango_fast.packing import pack
from tango_fast.policy import Policy
from tango_fast.preflight import choose_engine
from tango_fast.ranks import World, alone
from tango_fast.records import Group, Request, Response
from tango_fast.selfcheck import Check, numerical_checks
from tango_fast.trace import Trace

_HEADS = {"qwen2": (28, 4), "qwen3": (16, 8), "llama": (32, 8)}  # of Qwen2.5-7B, Qwen3-1.7B and Llama-3.1-8B
_CACHE_BYTES = 2**28


def doctor(engine: EngineConfig, as_json: bool) -> None:
    configs = [
        AutoConfig.for_model(kind, num_attention_heads=heads, num_key_value_heads=kv, hidden_size=128 * heads)
        for kind, (heads, kv) in _HEADS.items()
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
    path = f"{kind}, {'CUDA IPC' if gpu else 'shared memory'}"
    remedy = "try the other engine.kind"
    check = Check("weight transfer", path, float("nan"), 0.05 if compute.dtype == torch.bfloat16 else 1e-4, remedy)
    prompt = np.arange(200, dtype=np.int32)  # fills blocks of the prefix cache
    with tempfile.TemporaryDirectory() as scratch:
        source = find_model(str(write_random_model(Path(scratch), "qwen2", 0, head_dim=128)))
        policy = Policy(source, RoleConfig(lr=0.02, temperature=0.7), world, with_reference=False)
        spec = EngineSpec(kind, source, compute.device, compute.dtype, 256, 8, _CACHE_BYTES)
        log = Path(scratch) / "engine.log"
        with (
            closing(Bucket([policy.shape], compute.dtype, compute.device)) as bucket,
            closing(Engine("engine", spec, bucket, log, Trace())) as engine,
        ):
            for name in ("weight transfer", "sleep, update and wake"):
                try:
                    engine.wake(policy.weights(compute.dtype))
                    engine.resume(1)
                    futures = [engine.submit(Request(prompt, seed, 32, 0.7)) for seed in range(8)]
                    responses = tuple(Response(future.result()) for future in futures)
                    awake = torch.cuda.mem_get_info()[0] if gpu else 0
                    engine.sleep()
                except RunError as error:
                    print(log.read_text())  # its folder is about to go
                    yield replace(check, name=name, crash=str(error))
                    return
                freed = torch.cuda.mem_get_info()[0] - awake if gpu else 0
                batch = policy.stage(pack([Group(0, prompt, responses)]))
                sampled = np.concatenate([response.completion.logprobs for response in responses])
                trainer = policy.backward(batch, torch.ones(len(sampled), device=compute.device)).logprobs
                policy.step(len(sampled))
                yield replace(check, name=name, error=float(np.abs(trainer.cpu().numpy() - sampled).mean()))
    if gpu:  # vLLM holds its whole budget; the torch engine only what these requests need
        held = _CACHE_BYTES if kind == "vllm" else 8 * 256 * policy.shape.cache_values * compute.dtype.itemsize
        yield Check("share of the cache kept while asleep", kind, max(0.0, 1 - freed / held), 0.1, remedy)
