"""`tango-fast plan`, which predicts a config's memory and time on some GPUs, or measures them on this machine."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tango_fast.commands.plan_inputs import describe_lengths, model_name, ranks_per_node, read_models
from tango_fast.commands.startup.preflight import adjust_defaults_for_models
from tango_fast.config.load import build_config
from tango_fast.config.schema import Config, Role, Settings
from tango_fast.config.unused import refuse_unused, unused_in_training
from tango_fast.errors import InputError
from tango_fast.model.attention import repeats_keys
from tango_fast.model.info import ModelInfo
from tango_fast.planning import advice, pessimistic
from tango_fast.planning.choose import MIN_TENSOR_PARALLEL_SPEEDUP, PlanEstimate, as_overrides, make_plan, rank_plans
from tango_fast.planning.hardware import GIB, Hardware, parse_card
from tango_fast.planning.lengths import expected_lengths
from tango_fast.planning.sampling import plan_sampling
from tango_fast.planning.sft_outputs import SftOutput, unwritten_sft_outputs
from tango_fast.planning.steps import NO_SIGNAL_SHARE
from tango_fast.planning.timing import ASSUMED_GBIT
from tango_fast.runtime.status import activity

_HOST_GIB_PER_GPU = 128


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
    unwritten = dict(unwritten_sft_outputs(config, config.roles))
    config = config.with_overrides({f"{role}.model": output.base_model for role, output in unwritten.items()})
    non_rl_key = next((key for key in values if key.startswith(("sft.", "distill."))), "")
    distills = non_rl_key.startswith("distill.")
    if not non_rl_key:
        refuse_unused(config, unused_in_training(config))
    if to_measure is not None:
        if non_rl_key:
            raise InputError(f"--measure times only RL, but this config sets {non_rl_key}: leave out --measure")
        from tango_fast.commands.plan_compare import measure_plans  # It imports the trainer, which takes time.

        measure_plans(config, target.gpus, target.per_node, to_measure, as_json)
        return
    hardware = _target_hardware(config, target)
    with activity("planning"):
        if distills:
            prediction = _predict_distillation(config, hardware, rows)
        elif non_rl_key:
            prediction = _predict_sft(config, hardware)
        else:
            prediction = _predict_rl(config, hardware)
    if as_json:
        print(json.dumps(_prediction_json(prediction)))
    else:
        print(*_prediction_lines(prediction, rows, unwritten), sep="\n")


def _target_hardware(config: Config, target: Target) -> Hardware:
    """Describe the machines that --gpus and --card name, with the config's overrides of their memory and speed."""
    if target.gpus is None:
        raise InputError("give --gpus, or --measure to try this machine")
    card = parse_card(target.card)
    node_ranks = ranks_per_node(target.gpus, target.per_node)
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


def _predict_rl(config: Config, hardware: Hardware) -> _Prediction:
    model_infos = read_models(config, config.roles)
    config = adjust_defaults_for_models(config, model_infos)
    ranked = rank_plans(config, model_infos, hardware)
    estimate = ranked[0]
    savings = list(advice.predict_savings(config, model_infos, estimate)) if estimate.fits else []
    suggestion = advice.suggest_tensor_parallel(ranked)
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, make_plan)
    return _Prediction(config, model_infos, estimate, slow, _rl_assumptions(config, hardware), savings, suggestion)


def _predict_sft(config: Config, hardware: Hardware) -> _Prediction:
    model_infos = read_models(config, [config.sft.role])
    estimate = make_plan(config, model_infos, replace(hardware, engines=False))
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, make_plan)
    return _Prediction(config, model_infos, estimate, slow)


def _predict_distillation(config: Config, hardware: Hardware, rows: int) -> _Prediction:
    """Predict the memory and time that a local teacher needs to answer this many rows on one node."""
    if config.distill.endpoint or rows < 1:
        raise InputError("only a local teacher's answers are planned: remove distill.endpoint, and give --rows over 0")
    model_infos = read_models(config, [config.distill.role])
    estimate = plan_sampling(config, model_infos, hardware, rows)
    slow = pessimistic.predict_pessimistic(config, model_infos, estimate, partial(plan_sampling, rows=rows))
    lengths = expected_lengths(config, config.distill.role)
    tokens = f"That is about {rows * lengths.prompt:,} prompt tokens and {rows * lengths.response:,} response tokens."
    return _Prediction(config, model_infos, estimate, slow, [tokens])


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
        "models": {role: model_name(config, role) for role in model_infos},
        "network_gbit": (config.memory.network_gbit or ASSUMED_GBIT) if hardware.ranks > hardware.node_ranks else None,
        "suggestion": suggestion
        and {"overrides": [_suggested_override(suggestion)], "gpu_hours": suggestion.gpu_hours},
        "trades": [saving._asdict() for saving in savings],
        "warnings": list(advice.length_warnings(config, model_infos)),
    }


def _prediction_lines(prediction: _Prediction, rows: int, unwritten: Mapping[Role, SftOutput]) -> Iterator[str]:
    """Yield the lines that `plan` prints without `--json`. The `unwritten` roles' SFT has not run yet."""
    config, model_infos, estimate, slow, assumptions, savings, suggestion = prediction
    hardware = estimate.hardware
    for role in model_infos:
        note = "" if config.roles[role].model else "not set, so taken to have the shape of "
        if role in unwritten:
            note = f"`{unwritten[role].command}` has not written it yet, so taken to have the shape of "
        yield f"{role}: {note}{model_name(config, role)}"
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
    yield describe_lengths(config)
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
