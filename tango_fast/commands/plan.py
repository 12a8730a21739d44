"""`tango-fast plan`, which predicts a config's memory and time on some GPUs, or measures them on this machine."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tango_fast.commands.plan_measure import Measurement, choose_candidates, measure_candidate, timed_steps
from tango_fast.commands.startup.preflight import adjust_defaults_for_models, detect_hardware, find_model_infos
from tango_fast.config.load import build_config
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.config.unused import refuse_unused, unused_in_training
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError, RunError, log
from tango_fast.model.attention import repeats_keys
from tango_fast.model.info import ModelInfo
from tango_fast.planning import advice, pessimistic
from tango_fast.planning.choose import (
    MIN_TENSOR_PARALLEL_SPEEDUP,
    PlanEstimate,
    as_overrides,
    make_plan,
    may_split,
    rank_plans,
)
from tango_fast.planning.hardware import GIB, Hardware, parse_card
from tango_fast.planning.lengths import expected_lengths
from tango_fast.planning.sampling import plan_sampling
from tango_fast.planning.steps import NO_SIGNAL_SHARE
from tango_fast.planning.timing import ASSUMED_GBIT
from tango_fast.runtime.devices import choose_compute, describe_machine
from tango_fast.runtime.processes import under_torchrun

_HOST_GIB_PER_GPU = 128
_NO_SPLIT = "schedule.split = true cannot be timed by playing one rank, since its halves wait for each other"
_NO_TENSOR_PARALLEL = (
    "engine.tensor_parallel above 1 cannot be timed by playing one rank, since an engine spans several"
)


class Target(NamedTuple):
    """The GPUs that the command line asks to plan for."""

    gpus: int | None
    per_node: int = 8
    card: str = "h100"
    mps: bool = False


class _Prediction(NamedTuple):
    """A planned run, with what is printed beside its plan."""

    config: Config
    model_infos: Mapping[Role, ModelInfo]
    estimate: PlanEstimate
    pessimistic_estimate: PlanEstimate
    assumptions: Iterable[str] = ()
    savings: Sequence[advice.Saving] = ()
    suggestion: PlanEstimate | None = None  # This tensor-parallel plan is faster, but by too little to be chosen.


def plan(values: Settings, target: Target, rows: int, to_measure: int | None, as_json: bool) -> None:
    """Print the predicted memory and time of a run, or time `to_measure` candidate plans on this machine.

    A config that sets a key under `sft` or `distill` is planned for that command, and any other for `train`. `rows` is
    the number of problems that `distill` is to answer.
    """
    config = build_config(values)
    non_rl_key = next((key for key in values if key.startswith(("sft.", "distill."))), "")
    distills = non_rl_key.startswith("distill.")
    if not non_rl_key:
        refuse_unused(config, unused_in_training(config))
    if to_measure is not None:
        if non_rl_key:
            raise InputError(f"--measure times only RL, but this config sets {non_rl_key}: leave out --measure")
        _measure_plans(config, target, to_measure, as_json)
        return
    hardware = _target_hardware(config, target)
    if distills:
        prediction = _predict_distillation(config, hardware, rows)
    elif non_rl_key:
        prediction = _predict_sft(config, hardware)
    else:
        prediction = _predict_rl(config, hardware)
    if as_json:
        print(json.dumps(_prediction_json(prediction)))
    else:
        print(*_prediction_lines(prediction, rows), sep="\n")


def _ranks_per_node(gpus: int, per_node: int) -> int:
    """Return how many of the GPUs each node has, or raise an InputError if they would leave a node partly filled."""
    node_ranks = min(gpus, per_node)
    if node_ranks < 1 or gpus % node_ranks:
        raise InputError(f"--gpus {gpus} does not fill nodes of --gpus-per-node {per_node}: change one of them")
    return node_ranks


def _target_hardware(config: Config, target: Target) -> Hardware:
    """Describe the machines that --gpus and --card name, with the config's overrides of their memory and speed."""
    if target.gpus is None:
        raise InputError("give --gpus, or --measure to try this machine")
    card = parse_card(target.card)
    node_ranks = _ranks_per_node(target.gpus, target.per_node)
    return Hardware(
        target.gpus,
        node_ranks,
        device_bytes=(config.memory.gpu_gib or card.gib) * GIB,
        host_bytes=(config.memory.host_gib or _HOST_GIB_PER_GPU * node_ranks) * GIB,
        value_bytes=4 if config.run.dtype == "float32" else 2,
        paged_cache=config.engine.kind != "torch",
        repeats_keys=config.run.attention in ("auto", "varlen") and repeats_keys("varlen"),
        concurrent=target.mps,
        card=card,
        liger=config.run.liger,
    )


def _model_name(config: Config, role: Role) -> str:
    """Return the name of a role's model. If it has none, use the other role's, even that of a disabled verifier."""
    name = config.roles[role].model or config.generator.model or config.verifier.model
    if not name:
        raise InputError("generator.model is not set: give a model's folder or its Hugging Face name")
    return name


def _read_models(config: Config, roles: Iterable[Role]) -> dict[Role, ModelInfo]:
    """Refuse a `memory.sharing` that the run's roles cannot use, and read the model configs of these roles."""
    if advice.describe_unused_sharing(config):
        raise InputError(advice.describe_unused_sharing(config))
    return find_model_infos(config, {role: _model_name(config, role) for role in roles})


def _predict_rl(config: Config, hardware: Hardware) -> _Prediction:
    model_infos = _read_models(config, config.roles)
    config = adjust_defaults_for_models(config, model_infos)
    ranked = rank_plans(config, model_infos, hardware)
    estimate = ranked[0]
    savings = list(advice.predict_savings(config, model_infos, estimate)) if estimate.fits else []
    suggestion = advice.suggest_tensor_parallel(ranked)
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, make_plan)
    return _Prediction(config, model_infos, estimate, slow, _rl_assumptions(config, hardware), savings, suggestion)


def _predict_sft(config: Config, hardware: Hardware) -> _Prediction:
    model_infos = _read_models(config, [config.sft.role])
    estimate = make_plan(config, model_infos, replace(hardware, engines=False))
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, make_plan)
    return _Prediction(config, model_infos, estimate, slow)


def _predict_distillation(config: Config, hardware: Hardware, rows: int) -> _Prediction:
    """Predict the memory and time that a local teacher needs to answer this many rows on one node."""
    if config.distill.endpoint or rows < 1:
        raise InputError("only a local teacher's answers are planned: remove distill.endpoint, and give --rows over 0")
    model_infos = _read_models(config, [config.distill.role])
    estimate = plan_sampling(config, model_infos, hardware, rows)
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, partial(plan_sampling, rows=rows))
    return _Prediction(config, model_infos, estimate, slow)


def _prediction_json(prediction: _Prediction) -> dict[str, object]:
    config, model_infos, estimate, slow, _, savings, suggestion = prediction
    hardware = estimate.hardware
    return {
        "fits": estimate.fits,
        "peak_gib": round(estimate.peak / GIB, 2),
        "host_gib": round(estimate.host / GIB, 2),
        "phases_gib": {name: round(size / GIB, 2) for name, size in estimate.phases.items()},
        "settings": estimate.plan.settings,
        "step_seconds": {role: round(seconds, 1) for role, seconds in estimate.seconds.items()},
        "gpu_hours": estimate.gpu_hours,
        "hours": estimate.hours,
        "pessimistic_gpu_hours": slow.gpu_hours,
        "pessimistic_hours": slow.hours,
        "checkpoint_hours": round(estimate.checkpoint_seconds / 3600, 2),
        "card": hardware.card.name,
        "would_fit_with": [] if estimate.fits else advice.find_remedies(config, model_infos, hardware),
        "models": {role: _model_name(config, role) for role in model_infos},
        "network_gbit": (config.memory.network_gbit or ASSUMED_GBIT) if hardware.ranks > hardware.node_ranks else None,
        "suggestion": suggestion
        and {"overrides": [_suggested_override(suggestion)], "gpu_hours": suggestion.gpu_hours},
        "trades": [saving._asdict() for saving in savings],
        "warnings": list(advice.length_warnings(config, model_infos)),
    }


def _prediction_lines(prediction: _Prediction, rows: int) -> Iterator[str]:
    """Yield the lines that `plan` prints without `--json`."""
    config, model_infos, estimate, slow, assumptions, savings, suggestion = prediction
    hardware = estimate.hardware
    for role in model_infos:
        note = "" if config.roles[role].model else "not set, so taken to have the shape of "
        yield f"{role}: {note}{_model_name(config, role)}"
    yield f"GPUs: {hardware.ranks} of {hardware.device_bytes / GIB:g} GiB, {hardware.node_ranks} to a node\n"
    yield "Predicted GiB"
    yield from (f"  {'GPU: ' + name:40}{size / GIB:7.1f}" for name, size in estimate.phases.items())
    yield f"  {f'host, of {hardware.host_bytes / GIB:g} a node':40}{estimate.host / GIB:7.1f}\n"
    yield from (f"Warning: {warning}.\n" for warning in advice.length_warnings(config, model_infos))
    if not estimate.fits:
        yield f"It does not fit: {advice.describe_shortfall(estimate)}."
        yield from (f"It would fit with {remedy}." for remedy in advice.find_remedies(config, model_infos, hardware))
        return
    yield "It fits, with"
    yield from (f"  {override}" for override in as_overrides(estimate.plan.settings))
    steps = " and ".join(f"{seconds:.0f} s a {role} step" for role, seconds in estimate.seconds.items())
    work = f"{steps}, and {estimate.checkpoint_seconds / 60:.0f} minutes for checkpoints" if steps else f"{rows:,} rows"
    total = f"{estimate.hours} hours, or {estimate.gpu_hours} GPU-hours"
    yield f"\nA rough prediction for {hardware.card.name}: {work}; {total}."
    yield f"Pessimistic: {slow.hours} hours, or {slow.gpu_hours} GPU-hours, if {pessimistic.ASSUMPTIONS}."
    if config.run.branch_step:  # A branch is planned as its parent is, so that it can repeat it bit for bit.
        left = config.run.steps - config.run.branch_step
        yield f"That is for all {config.run.steps} steps, of which the branch takes only the last {left}."
    yield _describe_lengths(config)
    yield from assumptions
    if suggestion:
        yield (
            f"\n{_suggested_override(suggestion)} is predicted to take {suggestion.gpu_hours} GPU-hours, with the same "
            f"update. It has not run on several GPUs, so it is chosen only for a gain over "
            f"{MIN_TENSOR_PARALLEL_SPEEDUP - 1:.0%}."
        )
    if savings:
        yield "\nThese approximations give up the exact update. Each alone is predicted to save"
        yield from map(_describe_saving, savings)


def _suggested_override(suggestion: PlanEstimate) -> str:
    return f"engine.tensor_parallel={suggestion.plan.tensor_parallel}"


def _rl_assumptions(config: Config, hardware: Hardware) -> Iterator[str]:
    """Yield a sentence for each assumption that the prediction of an RL run rests on."""
    if config.engine.speculation == "auto" and hardware.paged_cache:
        yield "Speculative decoding is assumed, which `train` checks first; engine.speculation=false plans without it."
    if config.algorithm.zero_advantage_share < 1:
        yield f"Of the groups without step rewards, {NO_SIGNAL_SHARE:.0%} are taken to have no signal."
    if hardware.ranks > hardware.node_ranks and not config.memory.network_gbit:
        yield f"The network is taken to have memory.network_gbit={ASSUMED_GBIT}; `train` measures it, and plans again."


def _describe_saving(saving: advice.Saving) -> str:
    overrides = " ".join(saving.overrides)
    if saving.obstacle:
        return f"  {'-':>4}  {overrides}: {saving.obstacle}"
    return f"  {saving.saved_share:4.0%}  {overrides}: {saving.gpu_hours} GPU-hours; {saving.price}"


def _describe_lengths(config: Config) -> str:
    means = (f"{role}.mean_response_tokens={expected_lengths(config, role).response}" for role in config.sampled_roles)
    return f"Responses are taken to have {' '.join(means)}; give your own if they differ."


def _measure_plans(config: Config, target: Target, count: int, as_json: bool) -> None:
    """Time up to `count` candidate plans on this machine, and print the results and the fastest one's settings.

    If the target has more GPUs than this machine, one process plays one of its ranks.
    """
    if count < 1 or under_torchrun():
        raise InputError("--measure needs --candidates of 1 or more, and starts its own ranks: run it without torchrun")
    compute = choose_compute(config.run)
    engine, hardware = detect_hardware(config)
    gpus = hardware.ranks if target.gpus is None else target.gpus
    plays_one_rank = gpus > hardware.ranks
    node_ranks = _ranks_per_node(gpus, target.per_node if plays_one_rank else gpus)
    model_infos = _read_models(config, config.roles)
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
    log.info("%s engine, %s; %s. %s", engine, compute, played, _describe_lengths(config))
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
