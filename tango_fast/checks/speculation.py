"""Decides whether `engine.speculation = "auto"` turns speculative decoding on, by a check whose result is cached."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from filelock import FileLock

from tango_fast.checks.engine import speculation_checks
from tango_fast.config.schema import VERSION, Config, EngineConfig, RunConfig, Settings
from tango_fast.engines.client import Engine, child_environment
from tango_fast.engines.spec import EngineKind, vllm_options
from tango_fast.errors import RunError, log, warn
from tango_fast.runtime.calls import Call, call_in_subprocesses
from tango_fast.runtime.devices import Compute, describe_machine
from tango_fast.runtime.distributed import World, launch
from tango_fast.runtime.files import cache_folder, fingerprint, read_json, write_json
from tango_fast.runtime.processes import START_TIMEOUTS, env_without_torchrun


def should_try_speculation(config: Config, compute: Compute, engine: EngineKind, devices: int = 1) -> bool:
    """Return whether `engine.speculation = "auto"` turns speculative decoding on, and warn if its check fails.

    That requires vLLM on a GPU, and a check that has passed on this GPU model with these library versions, with an
    engine that spans as many `devices`.
    """
    if config.engine.speculation != "auto" or engine != "vllm" or compute.device.type != "cuda":
        return False
    failure = cached_check_failure(config, compute, devices)
    if failure:
        warn("sampling without speculative decoding, which is slower: %s", failure)
    return not failure


def cached_check_failure(config: Config, compute: Compute, devices: int = 1) -> str:
    """Return why speculative decoding cannot be trusted on this machine, or "" if it can.

    The first node to arrive runs the check, and the others wait. Only a finished check's result is cached, since a
    crash or a time-out says nothing about the next run.
    """
    user_options = {key: value for key, value in config.engine.vllm.items() if key == "speculative_config"}
    options = vllm_options(EngineConfig(vllm=user_options, speculation=True))
    setup = describe_machine(compute.device) | {"tango_fast": VERSION, "dtype": str(compute.dtype), "options": options}
    setup["tensor_parallel"] = str(devices)
    del setup["cpu"]
    path = cache_folder() / "drafts" / f"{fingerprint(json.dumps(setup))}.json"
    try:
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                log.info("checking speculative decoding on this GPU and these versions; this happens once")
                run = replace(config.run, processes=devices)
                write_json(path, setup | {"fault": _check_in_subprocess(run, compute, options)})
            failure = read_json(path)["fault"]
            return failure and f"{failure}. To check again, remove {path}"
    except RunError as error:
        return f"its check did not finish ({error}), and is repeated at the next start"
    except OSError as error:
        return f"its result cannot be cached in {path.parent} ({error.strerror}); set XDG_CACHE_HOME to another folder"


def start_with_speculation(start: Callable[[Config], Engine], config: Config) -> Engine:
    """Start an engine with speculative decoding, or without it if that fails.

    The fallback is needed because the check's tiny model says nothing about what vLLM supports for the real one.
    """
    engine = start(config.with_overrides({"engine.speculation": True}))
    try:
        engine.wait_until_started()
    except RunError as error:
        warn("starting again without speculative decoding, since with it %s", error)
        engine.close()
        return start(config)
    return engine


def _check_in_subprocess(run: RunConfig, compute: Compute, options: Settings) -> str:
    """Run the checks of speculative decoding, and return a description of the failures, or "" if there are none.

    They run on `run.processes` ranks of their own, which leave nothing on the devices and need none of this job's.
    """
    child_env = child_environment(compute.device, run.processes)
    devices = {name: value for name, value in child_env.items() if "VISIBLE_DEVICES" in name}
    timeout = 2 * START_TIMEOUTS * run.timeout  # It starts a rank, and then an engine.
    check = partial(launch, run, _list_failures, options)
    return call_in_subprocesses([Call("the check", check, env_without_torchrun() | devices, timeout=timeout)])[0]


def _list_failures(world: World, options: Settings) -> str:
    """Run the checks, and return the failed ones as one string. Raise `RunError` if one crashed."""
    failed = [check for check in speculation_checks(world, options) if not check.passed]
    if any(check.crash for check in failed):
        raise RunError("; ".join(map(str, failed)))
    return "; ".join(map(str, failed))
