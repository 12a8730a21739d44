"""`tango-fast doctor`: checks this machine's kernels and inference engine against reference implementations."""

import json
from dataclasses import asdict
from itertools import chain

import numpy as np
from transformers import AutoConfig

from tango_fast.checks.engine import engine_checks
from tango_fast.checks.machine import require_compiler
from tango_fast.checks.numerics import numerical_checks
from tango_fast.commands.startup.preflight import choose_engine
from tango_fast.config.schema import EngineConfig, RunConfig
from tango_fast.errors import RunError
from tango_fast.runtime.devices import describe_machine
from tango_fast.runtime.distributed import single_process_world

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
    configs = []
    for family, (heads, kv_heads) in _HEADS.items():
        sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 128 * heads}
        configs.append(AutoConfig.for_model(family, head_dim=128, **sizes))
    with single_process_world(RunConfig()) as world:
        kind = choose_engine(engine, world.compute)
        require_compiler(world.compute, kind)
        machine = describe_machine(world.compute.device)
        print(", ".join(f"{name} {value}" for name, value in machine.items()))
        print(f"{kind} engine, {world.compute}\n\n{'check':40}{'path':22}{'error':>9}{'limit':>9}")
        checks = []
        for check in chain(numerical_checks(world.compute, configs), engine_checks(world, kind)):
            checks.append(check)
            verdict = "ok" if check.passed else "FAILED"
            print(f"{check.name:40}{check.path:22}{check.error:9.1e}{check.limit:9.1e}  {verdict}", flush=True)
    if as_json:
        rows = [asdict(check) | {"passed": check.passed} for check in checks]
        rows = [row | {"error": None} if np.isnan(row["error"]) else row for row in rows]
        print(json.dumps({"machine": machine, "checks": rows}))
    failed = [check for check in checks if not check.passed]
    if failed:
        raise RunError("; ".join(map(str, failed)))
