"""`tango-fast plan`: what a config would need on some GPUs, from its models' shapes alone, or as measured here."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tango_fast.commands.plan_measure import Measurement, candidates, measure, timed_steps
from tango_fast.commands.startup.preflight import adjust_defaults_for_models, detect_hardware, find_model_infos
from tango_fast.config.load import build_config
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.config.unused import refuse_unused
from tango_fast.errors import InputError, RunError, log
from tango_fast.model.attention import repeats_keys
from tango_fast.planning.advice import (
    Saving,
    cautions,
    idle_sharing,
    remedies,
    require_fitting_plan,
    savings,
    shortfall,
)
from tango_fast.planning.cards import card_named
from tango_fast.planning.choose import as_overrides, make_plan, may_split, plan_sampling
from tango_fast.planning.memory import GIB, Hardware, expected_lengths
from tango_fast.planning.steps import NO_SIGNAL
from tango_fast.planning.timing import ASSUMED_GBIT
from tango_fast.runtime.devices import choose_compute, describe_machine
from tango_fast.runtime.processes import under_torchrun

_HOST_GIB_PER_GPU = 128
_NO_SPLIT = "schedule.split = true cannot be timed by playing one rank, since its halves wait for each other"


class Target(NamedTuple):
    gpus: int | None
    per_node: int = 8
    card: str = "h100"
    mps: bool = False


def plan(values: Settings, target: Target, rows: int, to_measure: int | None, as_json: bool) -> None:
    """A config that sets `sft` or `distill` keys is for that command."""
    config = build_config(values)
    command = next((key.split(".")[0] for key in values if key.startswith(("sft.", "distill."))), "train")
    if command == "train":
        refuse_unused(config, "train")
    if config.engine.tensor_parallel > 1 and command != "distill":
        raise InputError("engine.tensor_parallel is for commands that only sample: set it to 1 for training")
    if command == "distill" and (config.distill.endpoint or rows < 1):
        raise InputError("only a local teacher's answers are planned: remove distill.endpoint, and give --rows over 0")
    if to_measure is not None and command != "train":
        raise InputError(f"--measure times RL, and this config is for `{command}`: leave it out")
    if to_measure is not None:
        measure_plans(config, target.gpus, target.per_node, to_measure, as_json)
    elif target.gpus is None:
        raise InputError("give --gpus, or --measure to try this machine")
    else:
        print_plan(config, command, target.gpus, target, rows, as_json)


def _models(config: Config, gpus: int, per_node: int) -> dict[Role, str]:
    if min(gpus, per_node) < 1 or gpus % min(gpus, per_node):
        raise InputError(f"--gpus {gpus} does not fill nodes of --gpus-per-node {per_node}: change one of them")
    if idle_sharing(config):
        raise InputError(idle_sharing(config))
    named = config.generator.model or config.verifier.model
    if not named:  # a disabled verifier lends its shape too
        raise InputError("generator.model is not set: give a model's folder or its Hugging Face name")
    return {role: settings.model or named for role, settings in config.roles.items()}


def print_plan(config: Config, command: str, gpus: int, target: Target, rows: int, as_json: bool) -> None:
    card = card_named(target.card)
    models = _models(config, gpus, target.per_node)
    if command != "train":
        role = config.sft.role if command == "sft" else config.distill.role
        models = {role: models[role]}
    shapes = find_model_infos(config, models)
    memory = config.memory
    per_node = min(gpus, target.per_node)
    config = adjust_defaults_for_models(config, shapes) if command == "train" else config
    hardware = Hardware(
        gpus,
        per_node,
        device_bytes=(memory.gpu_gib or card.gib) * GIB,
        host_bytes=(memory.host_gib or _HOST_GIB_PER_GPU * per_node) * GIB,
        value_bytes=4 if config.run.dtype == "float32" else 2,
        paged_cache=config.engine.kind != "torch",
        repeats_keys=config.run.attention in ("auto", "varlen") and repeats_keys("varlen"),
        engines=command != "sft",
        concurrent=target.mps,
        card=card,
    )
    if per_node % config.engine.tensor_parallel:
        raise InputError(f"engine.tensor_parallel does not divide {per_node} GPUs: change it, or ask an endpoint")
    found = (
        plan_sampling(config, shapes, hardware, rows) if command == "distill" else make_plan(config, shapes, hardware)
    )
    advice = [] if found.fits else remedies(config, shapes, hardware)
    trades = list(savings(config, shapes, found)) if found.fits and command == "train" else []
    warnings = list(cautions(config, shapes))
    figures = {
        "fits": found.fits,
        "peak_gib": round(found.peak / GIB, 2),
        "host_gib": round(found.host / GIB, 2),
        "phases_gib": {name: round(size / GIB, 2) for name, size in found.phases.items()},
        "settings": found.plan.settings,
        "step_seconds": {role: round(seconds, 1) for role, seconds in found.seconds.items()},
        "gpu_hours": found.gpu_hours,
        "hours": found.hours,
        "checkpoint_hours": round(found.saving_seconds / 3600, 2),
        "card": card.name,
        "would_fit_with": advice,
        "models": models,
        "network_gbit": (memory.network_gbit or ASSUMED_GBIT) if gpus > per_node else None,
        "trades": [trade._asdict() for trade in trades],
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
    print("It fits, with", *(f"  {each}" for each in as_overrides(found.plan.settings)), sep="\n")
    steps = " and ".join(f"{seconds:.0f} s a {role} step" for role, seconds in found.seconds.items())
    work = f"{steps}, and {found.saving_seconds / 60:.0f} minutes for checkpoints" if steps else f"{rows:,} rows"
    print(f"\nA rough prediction for {card.name}: {work}; {found.hours} hours, or {found.gpu_hours} GPU-hours.")
    print(_lengths(config), *_assumptions(config, hardware) if command == "train" else (), sep="\n")
    if trades:
        print("\nTrades give up the exact update. Each alone is predicted to save", *_trade_lines(trades), sep="\n")


def _assumptions(config: Config, hardware: Hardware) -> Iterator[str]:
    if config.engine.speculation == "auto" and hardware.paged_cache:
        yield "Drafts are taken to be on, which `train` checks at its start; engine.speculation=false plans without."
    if config.algorithm.zero_advantage_share < 1:
        yield f"Of the groups without step rewards, {NO_SIGNAL:.0%} are taken to have no signal."
    if hardware.ranks > hardware.node_ranks and not config.memory.network_gbit:
        yield f"The network is taken to have memory.network_gbit={ASSUMED_GBIT}; `train` measures it, and plans again."


def _trade_lines(trades: Sequence[Saving]) -> Iterator[str]:
    for trade in trades:
        overrides = " ".join(trade.overrides)
        if trade.obstacle:
            yield f"  {'-':>4}  {overrides}: {trade.obstacle}"
        else:
            yield f"  {trade.saved_share:4.0%}  {overrides}: {trade.gpu_hours} GPU-hours; {trade.price}"


def _lengths(config: Config) -> str:
    means = (f"{role}.mean_response_tokens={expected_lengths(config, role).response}" for role in config.sampled_roles)
    return f"Responses are taken to have {' '.join(means)}; give your own if they differ."


def measure_plans(config: Config, gpus: int | None, per_node: int, count: int, as_json: bool) -> None:
    if count < 1 or under_torchrun():
        raise InputError("--measure needs --candidates of 1 or more, and starts its own ranks: run it without torchrun")
    compute = choose_compute(config.run)
    engine, here = detect_hardware(config)
    hardware = here
    gpus = here.ranks if gpus is None else gpus
    shapes = find_model_infos(config, _models(config, gpus, per_node if gpus > here.ranks else gpus))
    config = adjust_defaults_for_models(config, shapes)
    if gpus < here.ranks:
        config = config.with_overrides({"run.processes": gpus})
        _, hardware = detect_hardware(config)
    elif gpus > here.ranks:  # each rank is taken to have a host like this one's
        node = min(gpus, per_node)
        hardware = replace(here, ranks=gpus, node_ranks=node, host_bytes=here.host_bytes / here.node_ranks * node)
    played = f"ranks: {gpus}"
    left_out = None
    if gpus > here.ranks:
        played = f"one rank of {gpus}, with no communication"
        if config.schedule.split is True:
            raise InputError(f"{_NO_SPLIT}: measure it on {gpus} ranks, or set schedule.split=false")
        if may_split(config, hardware):
            left_out = f"{_NO_SPLIT}, so it is left out: `plan --gpus {gpus}` predicts whether it pays."
        config = config.with_overrides({"schedule.split": False})
    require_fitting_plan(config, shapes, hardware)
    log.info("%s engine, %s; %s. %s", engine, compute, played, _lengths(config))
    plans = candidates(config, shapes, hardware, count)
    rows = []
    logs = Path(tempfile.mkdtemp(prefix="tango-logs-"))
    for number, candidate in enumerate(plans, 1):
        log.info("measuring %d of %d: %s", number, len(plans), " ".join(as_overrides(candidate.settings)))
        rows.append(measure(config, shapes, engine, candidate, logs / str(number)))
    ran = [n for n, row in enumerate(rows) if not row.error]
    if not ran:
        raise RunError(f"no candidate ran ({rows[0].error}): lower memory.gpu_gib, or see the logs in {logs}")
    if len(ran) == len(rows):
        shutil.rmtree(logs)
    fastest = plans[min(ran, key=lambda n: rows[n].measured_seconds or 0)]
    steps = len(timed_steps(config))
    if as_json:
        about = {"machine": describe_machine(compute.device), "paths": f"{engine} engine, {compute}", "played": played}
        figures = {
            "steps": steps,
            "candidates": [row._asdict() for row in rows],
            "settings": fastest.settings,
            "overrides": as_overrides(fastest.settings),
        }
        print(json.dumps(about | figures | {"left_out": left_out}))
    else:
        print(
            f"Seconds for a cycle of {steps} steps, and peak GiB. Predicted seconds are for H100s.",
            *_table(rows),
            sep="\n",
        )
        print("\nThe fastest has", " ".join(as_overrides(fastest.settings)), sep="\n")
        if left_out:
            print(left_out)


def _table(rows: Sequence[Measurement]) -> Iterator[str]:
    yield f"{'seconds':>9}{'predicted':>11}{'GiB':>7}{'predicted':>11}  settings that differ"
    differing = [
        key
        for key in dict.fromkeys(k for row in rows for k in row.settings)
        if len({row.settings.get(key) for row in rows}) > 1
    ]
    for row in rows:
        settings = " ".join(f"{key}={row.settings[key]}" for key in differing if key in row.settings)
        seconds = row.measured_seconds or "failed"
        peak = row.measured_peak_gib or "failed"
        yield f"{seconds:>9}{row.predicted_seconds:>11}{peak:>7}{row.predicted_peak_gib:>11}  {settings}"
        if row.error:
            yield f"    {row.error}"
