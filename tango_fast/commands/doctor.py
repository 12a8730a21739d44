"""`tango-fast doctor`: checks this machine's kernels and inference engine against reference implementations."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from transformers import AutoConfig

from tango_fast.checks.engine import engine_checks, tiny_model
from tango_fast.checks.numerics import Check, numerical_checks
from tango_fast.commands.startup.preflight import detect_sampling_hardware
from tango_fast.config.schema import Config, EngineConfig, RunConfig
from tango_fast.errors import RunError, warn
from tango_fast.model.info import ModelInfo
from tango_fast.plan import Plan
from tango_fast.planning.hardware import Hardware
from tango_fast.planning.tensor_parallel import candidate_sizes, describe_shm_shortage
from tango_fast.runtime.devices import describe_machine
from tango_fast.runtime.distributed import World, launch, single_process_world
from tango_fast.runtime.status import activity

# These are the numbers of query heads and of key-value heads in a real model of each family.
_HEADS = {
    "llama": (32, 8),
    "qwen2": (28, 4),
    "qwen3": (16, 8),
    "mistral": (32, 8),
    "gemma3_text": (4, 1),
    "olmo3": (32, 32),
    "smollm3": (16, 4),
}


def doctor(engine: EngineConfig, as_json: bool) -> None:
    """Run every check and print its result, followed by JSON if `as_json`. Raise a `RunError` if any has failed."""
    kind, hardware = detect_sampling_hardware(Config(engine=engine))
    tensor_parallel = _choose_tensor_parallel(engine, hardware)
    configs = []
    for family, (heads, kv_heads) in _HEADS.items():
        sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 128 * heads}
        configs.append(AutoConfig.for_model(family, head_dim=128, **sizes))
    with single_process_world(RunConfig()) as world:
        machine = describe_machine(world.compute.device)
        print(", ".join(f"{name} {value}" for name, value in machine.items()))
        print(f"{kind} engine, {world.compute}\n\n{'check':40}{'path':22}{'error':>9}{'limit':>9}")
        checks = _print_checks(chain(numerical_checks(world.compute, configs), engine_checks(world, kind)))
    if tensor_parallel > 1:
        torch.cuda.empty_cache()
        checks += _print_checks(launch(RunConfig(processes=tensor_parallel), _check_tensor_parallel))
    if as_json:
        rows = [asdict(check) | {"passed": check.passed} for check in checks]
        rows = [row | {"error": None} if np.isnan(row["error"]) else row for row in rows]
        print(json.dumps({"machine": machine, "checks": rows}))
    failed = [check for check in checks if not check.passed]
    if failed:
        raise RunError("; ".join(map(str, failed)))


def _choose_tensor_parallel(engine: EngineConfig, hardware: Hardware) -> int:
    """Return the size of the tensor-parallel engine to check, or 1 for none. By default it is 2 where that can run."""
    size = engine.tensor_parallel or (2 if hardware.gpu and hardware.paged_cache and hardware.node_ranks > 1 else 1)
    used = replace(hardware, node_ranks=min(size, hardware.node_ranks))
    if size > 1 and not engine.tensor_parallel and describe_shm_shortage(1, used):
        warn("tensor parallelism is not checked, since it %s", describe_shm_shortage(1, used))
        return 1
    config = Config(engine=replace(engine, tensor_parallel=size))
    (size,) = candidate_sizes(config, {"generator": ModelInfo(tiny_model(size).config)}, used, [Plan(size, size)])
    return size


def _check_tensor_parallel(world: World) -> list[Check]:
    """Run the engine's checks with one vLLM engine that spans all the ranks."""
    return [replace(check, path=f"vllm on {world.size} devices") for check in engine_checks(world, "vllm")]


def _print_checks(checks: Iterable[Check]) -> list[Check]:
    """Print each check's result as it arrives, and return them all."""
    printed = []
    run_next_check = activity("running the next check")(partial(next, iter(checks), None))
    while check := run_next_check():
        printed.append(check)
        verdict = "ok" if check.passed else "FAILED"
        print(f"{check.name:40}{check.path:22}{check.error:9.1e}{check.limit:9.1e}  {verdict}", flush=True)
    return printed
