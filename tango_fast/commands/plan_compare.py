"""`tango-fast plan --measure`, which times candidate plans on this machine and prints them beside the predictions."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tango_fast.commands.plan_inputs import describe_lengths, ranks_per_node, read_models
from tango_fast.commands.plan_measure import Measurement, choose_candidates, measure_candidate, timed_steps
from tango_fast.commands.startup.preflight import adjust_defaults_for_models, detect_hardware
from tango_fast.config.schema import Config, Role
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError, RunError, log
from tango_fast.model.info import ModelInfo
from tango_fast.planning import advice
from tango_fast.planning.choose import (
    as_overrides,
    may_split,
    rank_plans,
)
from tango_fast.planning.hardware import Hardware
from tango_fast.runtime.devices import choose_compute, describe_machine
from tango_fast.runtime.processes import under_torchrun
from tango_fast.runtime.status import activity

_NO_SPLIT = "schedule.split = true cannot be timed by playing one rank, since its halves wait for each other"
_NO_TENSOR_PARALLEL = (
    "engine.tensor_parallel above 1 cannot be timed by playing one rank, since an engine spans several"
)


def measure_plans(config: Config, gpus: int | None, per_node: int, count: int, as_json: bool) -> None:
    """Time up to `count` candidate plans on this machine, and print the results and the fastest one's settings.

    If `gpus` is more than this machine has, one process plays one of its ranks.
    """
    if count < 1 or under_torchrun():
        raise InputError("--measure needs --candidates of 1 or more, and starts its own ranks: run it without torchrun")
    compute = choose_compute(config.run)
    engine, hardware = detect_hardware(config)
    gpus = hardware.ranks if gpus is None else gpus
    plays_one_rank = gpus > hardware.ranks
    node_ranks = ranks_per_node(gpus, per_node if plays_one_rank else gpus)
    model_infos = read_models(config, config.roles)
    config = adjust_defaults_for_models(config, model_infos)
    left_out = None
    if plays_one_rank:
        host_bytes = hardware.host_bytes / hardware.node_ranks * node_ranks  # Each rank gets as much as one has here.
        hardware = replace(hardware, ranks=gpus, node_ranks=node_ranks, host_bytes=host_bytes)
        left_out = _describe_unplayable(config, model_infos, hardware)
        config = config.with_overrides({"schedule.split": False, "engine.tensor_parallel": 1})
    elif gpus < hardware.ranks:
        config = config.with_overrides({"run.processes": gpus})
        _, hardware = detect_hardware(config)
    advice.require_fitting_plan(config, model_infos, hardware)
    played = f"one rank of {gpus}, with no communication" if plays_one_rank else f"ranks: {gpus}"
    log.info("%s engine, %s; %s. %s", engine, compute, played, describe_lengths(config))
    measurements = _measure_candidates(config, model_infos, hardware, engine, count)
    fastest = min((row for row in measurements if not row.error), key=lambda row: row.measured_seconds or 0)
    steps = len(timed_steps(config))
    if as_json:
        results = {
            "machine": describe_machine(compute.device),
            "paths": f"{engine} engine, {compute}",
            "played": played,
            "steps": steps,
            "candidates": [row._asdict() for row in measurements],
            "settings": fastest.settings,
            "overrides": as_overrides(fastest.settings),
            "left_out": left_out,
        }
        print(json.dumps(results))
        return
    print(f"Seconds for a cycle of {steps} steps, and peak GiB. Predicted seconds are for H100s.")
    print(*_measurement_table(measurements), "\nThe fastest has", " ".join(as_overrides(fastest.settings)), sep="\n")
    if left_out:
        print(left_out)


def _describe_unplayable(config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware) -> str | None:
    """Say which choices cannot be timed by playing one rank, or raise an InputError if the run needs one of them."""
    gpus = hardware.ranks
    if config.schedule.split is True:
        raise InputError(f"{_NO_SPLIT}: measure it on {gpus} ranks, or set schedule.split=false")
    fitting = [estimate.plan for estimate in rank_plans(config, model_infos, hardware) if estimate.fits]
    sizes = {plan.tensor_parallel for plan in fitting}
    if sizes and 1 not in sizes:
        raise InputError(f"{_NO_TENSOR_PARALLEL}: leave out --gpus to measure on this machine's own ranks")
    reasons = [_NO_SPLIT] if may_split(config, hardware) else []
    if len(sizes) > 1:
        reasons.append(_NO_TENSOR_PARALLEL)
    lines = [f"{reason}, so it is left out: `plan --gpus {gpus}` predicts whether it pays." for reason in reasons]
    return "\n".join(lines) or None


@activity("measuring")
def _measure_candidates(
    config: Config, model_infos: Mapping[Role, ModelInfo], hardware: Hardware, engine: EngineKind, count: int
) -> list[Measurement]:
    """Time up to `count` candidate plans in turn. Keep their logs if any fails, and raise a RunError if all do."""
    to_measure = choose_candidates(config, model_infos, hardware, count)
    logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))
    measurements = []
    for number, candidate in enumerate(to_measure, 1):
        log.info("measuring %d of %d: %s", number, len(to_measure), " ".join(as_overrides(candidate.settings)))
        measurements.append(measure_candidate(config, model_infos, engine, candidate, logs / str(number)))
    errors = [row.error for row in measurements if row.error]
    if len(errors) == len(measurements):
        raise RunError(f"no candidate ran ({errors[0]}): lower memory.gpu_gib, or see the logs in {logs}")
    if not errors:
        shutil.rmtree(logs)
    return measurements


def _measurement_table(rows: Sequence[Measurement]) -> Iterator[str]:
    """Yield the lines of a table of measured and predicted costs, with the settings in which the candidates differ."""
    yield f"{'seconds':>9}{'predicted':>11}{'GiB':>7}{'predicted':>11}  settings that differ"
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    differing = [key for key in keys if len({row.settings.get(key) for row in rows}) > 1]
    for row in rows:
        settings = " ".join(f"{key}={row.settings[key]}" for key in differing if key in row.settings)
        seconds = row.measured_seconds or "failed"
        peak = row.measured_peak_gib or "failed"
        yield f"{seconds:>9}{row.predicted_seconds:>11}{peak:>7}{row.predicted_peak_gib:>11}  {settings}"
        if row.error:
            yield f"    {row.error}"
