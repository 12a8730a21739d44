"""`tango-fast plan`: what a config would need on some GPUs, from its models' shapes alone, or as measured here."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tango_fast.config import Config, Role
from tango_fast.errors import InputError, RunError
from tango_fast.launch.acceptance import suited_to_models
from tango_fast.launch.measure import candidates, measure, timed_steps
from tango_fast.launch.preflight import choose_engine, find_shapes, fitting_plan, this_hardware
from tango_fast.model.attention import repeats_keys
from tango_fast.planning.cautions import cautions, idle_sharing
from tango_fast.planning.diagnosis import remedies, shortfall
from tango_fast.planning.footprint import GIB, Hardware
from tango_fast.planning.lengths import lengths_of
from tango_fast.planning.search import Plan, make_plan, may_split
from tango_fast.planning.timing import ASSUMED_GBIT
from tango_fast.planning.trades import Saving, savings
from tango_fast.runtime.devices import choose_compute, describe_machine
from tango_fast.runtime.distributed import under_torchrun

log = logging.getLogger(__name__)

_GPU_GIB = 80
_HOST_GIB_PER_GPU = 128
_NO_SPLIT = "schedule.split = true cannot be timed by playing one rank, since its halves wait for each other"


def _models(config: Config, gpus: int, per_node: int) -> dict[Role, str]:
    if min(gpus, per_node) < 1 or gpus % min(gpus, per_node):
        raise InputError(f"--gpus {gpus} does not fill nodes of --gpus-per-node {per_node}: change one of them")
    if idle_sharing(config):
        raise InputError(idle_sharing(config))
    named = config.generator.model or config.verifier.model
    if not named:  # a disabled verifier lends its shape too
        raise InputError("generator.model is not set: give a model's folder or its Hugging Face name")
    return {role: settings.model or named for role, settings in config.roles.items()}


def plan(config: Config, gpus: int, per_node: int, mps: bool, as_json: bool) -> None:
    models = _models(config, gpus, per_node)
    shapes = find_shapes(config, models)
    memory = config.memory
    per_node = min(gpus, per_node)
    config = suited_to_models(config, shapes)
    hardware = Hardware(
        gpus,
        per_node,
        device_bytes=(memory.gpu_gib or _GPU_GIB) * GIB,
        host_bytes=(memory.host_gib or _HOST_GIB_PER_GPU * per_node) * GIB,
        value_bytes=4 if config.run.dtype == "float32" else 2,
        paged_cache=config.engine.kind != "torch",
        repeats_keys=repeats_keys("varlen" if config.run.attention == "auto" else config.run.attention),
        concurrent=mps,
    )
    found = make_plan(config, shapes, hardware)
    advice = [] if found.fits else remedies(config, shapes, hardware)
    trades = [_trade_figures(each, found) for each in savings(config, shapes, found)] if found.fits else []
    warnings = list(cautions(config, shapes))
    figures = {
        "fits": found.fits,
        "peak_gib": round(found.peak / GIB, 2),
        "host_gib": round(found.host / GIB, 2),
        "phases_gib": {name: round(size / GIB, 2) for name, size in found.phases.items()},
        "settings": found.settings,
        "step_seconds": {role: round(seconds, 1) for role, seconds in found.seconds.items()},
        "gpu_hours": _gpu_hours(found),
        "would_fit_with": advice,
        "models": models,
        "network_gbit": (memory.network_gbit or ASSUMED_GBIT) if gpus > per_node else None,
        "trades": trades,
        "warnings": warnings,
    }
    if as_json:
        print(json.dumps(figures))
        return
    for role, name in models.items():
        print(
            f"{role}: {name}" if config.roles[role].model else f"{role}: not set, so taken to have the shape of {name}"
        )
    print(f"GPUs: {gpus} of {hardware.device_bytes / GIB:g} GiB, {per_node} to a node\n\nPredicted GiB")
    for name, size in found.phases.items():
        print(f"  {'GPU: ' + name:40}{size / GIB:7.1f}")
    print(f"  {f'host, of {hardware.host_bytes / GIB:g} a node':40}{found.host / GIB:7.1f}\n")
    for warning in warnings:
        print(f"Warning: {warning}.\n")
    if not found.fits:
        print(f"It does not fit: {shortfall(found)}.", *(f"It would fit with {each}." for each in advice), sep="\n")
        return
    print("It fits, with", *(f"  {each}" for each in found.overrides), sep="\n")
    steps = " and ".join(f"{seconds:.0f} s a {role} step" for role, seconds in found.seconds.items())
    print(f"\nA rough prediction for H100s: {steps}; {figures['gpu_hours']} GPU-hours in all.")
    print(_lengths(config), *_assumptions(config, hardware), sep="\n")
    if trades:
        print("\nTrades give up the exact update. Each alone is predicted to save", *_trade_lines(trades), sep="\n")


def _gpu_hours(found: Plan) -> float:
    return round(found.hardware.ranks * found.total_seconds / 3600, 1)


def _assumptions(config: Config, hardware: Hardware) -> Iterator[str]:
    if config.engine.speculation == "auto" and hardware.paged_cache:
        yield "Drafts are taken to be on, which `train` checks at its start; engine.speculation=false plans without."
    if hardware.ranks > hardware.node_ranks and not config.memory.network_gbit:
        yield f"The network is taken to have memory.network_gbit={ASSUMED_GBIT}; `train` measures it, and plans again."


def _trade_figures(saving: Saving, exact: Plan) -> dict[str, Any]:
    traded = None if saving.obstacle else saving.plan
    return {
        "overrides": saving.overrides,
        "price": saving.price,
        "gpu_hours": _gpu_hours(traded) if traded else None,
        "saved_share": round(1 - traded.total_seconds / exact.total_seconds, 3) if traded else None,
        "obstacle": saving.obstacle or None,
    }


def _trade_lines(trades: list[dict[str, Any]]) -> Iterator[str]:
    for trade in trades:
        overrides = " ".join(trade["overrides"])
        if trade["obstacle"]:
            yield f"  {'-':>4}  {overrides}: {trade['obstacle']}"
        else:
            yield f"  {trade['saved_share']:4.0%}  {overrides}: {trade['gpu_hours']} GPU-hours; {trade['price']}"


def _lengths(config: Config) -> str:
    means = (f"{role}.mean_response_tokens={lengths_of(config, role).response}" for role in config.sampled_roles)
    return f"Responses are taken to have {' '.join(means)}; give your own if they differ."


def measure_plans(config: Config, gpus: int | None, per_node: int, count: int, as_json: bool) -> None:
    if count < 1 or under_torchrun():
        raise InputError("--measure needs --candidates of 1 or more, and starts its own ranks: run it without torchrun")
    compute = choose_compute(config.run)
    engine = choose_engine(config.engine, compute)
    hardware = here = this_hardware(config, compute, engine)
    gpus = here.ranks if gpus is None else gpus
    shapes = find_shapes(config, _models(config, gpus, per_node if gpus > here.ranks else gpus))
    config = suited_to_models(config, shapes)
    if gpus < here.ranks:
        config = config.changed({"run.processes": gpus})
        hardware = this_hardware(config, compute, engine)
    elif gpus > here.ranks:  # each rank is taken to have a host like this one's
        node = min(gpus, per_node)
        hardware = replace(here, ranks=gpus, node_ranks=node, host_bytes=here.host_bytes / here.node_ranks * node)
    played = f"ranks: {gpus}"
    left_out = None
    if gpus > here.ranks:
        played = f"one rank of {gpus}, with no communication"
        if config.schedule.splits:
            raise InputError(f"{_NO_SPLIT}: measure it on {gpus} ranks, or set schedule.split=false")
        if may_split(config, hardware):
            left_out = f"{_NO_SPLIT}, so it is left out: `plan --gpus {gpus}` predicts whether it pays."
        config = config.changed({"schedule.split": False})
    fitting_plan(config, shapes, hardware)
    log.info("%s engine, %s; %s. %s", engine, compute, played, _lengths(config))
    plans = candidates(config, shapes, hardware, count)
    rows = []
    logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))
    for number, candidate in enumerate(plans, 1):
        log.info("measuring %d of %d: %s", number, len(plans), " ".join(candidate.overrides))
        rows.append(measure(config, shapes, engine, candidate, logs / str(number)))
    ran = [n for n, row in enumerate(rows) if not row["error"]]
    if not ran:
        raise RunError(f"no candidate ran ({rows[0]['error']}): lower memory.gpu_gib, or see the logs in {logs}")
    if len(ran) == len(rows):
        shutil.rmtree(logs)
    fastest = plans[min(ran, key=lambda n: rows[n]["measured_seconds"])]
    steps = len(timed_steps(config))
    if as_json:
        about = {"machine": describe_machine(compute.device), "paths": f"{engine} engine, {compute}", "played": played}
        figures = {"steps": steps, "candidates": rows, "settings": fastest.settings, "overrides": fastest.overrides}
        print(json.dumps(about | figures | {"left_out": left_out}))
    else:
        print(
            f"Seconds for a cycle of {steps} steps, and peak GiB. Predicted seconds are for H100s.",
            *_table(rows),
            sep="\n",
        )
        print("\nThe fastest has", " ".join(fastest.overrides), sep="\n")
        if left_out:
            print(left_out)


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield f"{'seconds':>9}{'predicted':>11}{'GiB':>7}{'predicted':>11}  settings that differ"
    differing = [
        key
        for key in dict.fromkeys(k for row in rows for k in row["settings"])
        if len({row["settings"].get(key) for row in rows}) > 1
    ]
    for row in rows:
        settings = " ".join(f"{key}={row['settings'][key]}" for key in differing if key in row["settings"])
        seconds = row["measured_seconds"] or "failed"
        peak = row["measured_peak_gib"] or "failed"
        yield f"{seconds:>9}{row['predicted_seconds']:>11}{peak:>7}{row['predicted_peak_gib']:>11}  {settings}"
        if row["error"]:
            yield f"    {row['error']}"
