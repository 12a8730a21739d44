"""One start-up for `train`, `sft` and `distill`: the cheap checks first, downloads last, and then the ranks."""

import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock

from tango_fast.algorithm.schedule import derive_seed
from tango_fast.checkpoint.changes import accepted_changes
from tango_fast.checkpoint.folder import Row, fault_recorder, lock_run_folder, template_copy
from tango_fast.checkpoint.identity import (
    Identity,
    architecture_fingerprint,
    data_fingerprint,
    model_fingerprint,
    text_fingerprint,
)
from tango_fast.checkpoint.record import RunRecord, earlier_record
from tango_fast.checkpoint.resume import Opening, check_run_folder, resume
from tango_fast.checks.numerics import require_agreement
from tango_fast.commands.sft import example_tokens, take_sft_steps
from tango_fast.commands.startup.build import Job, Models
from tango_fast.commands.startup.inputs import drop_long_problems, read_inputs
from tango_fast.commands.startup.preflight import (
    adjust_defaults_for_models,
    builtin_folder,
    check_disk,
    check_roles,
    detect_hardware,
    find_model_infos,
    find_roles,
    log_routing,
    warm_start_folders,
)
from tango_fast.commands.startup.writer import RunWriter
from tango_fast.commands.train import take_rl_steps
from tango_fast.config.schema import ROLES, Command, Config, Role, RunConfig
from tango_fast.config.unused import refuse_unused
from tango_fast.data import letters
from tango_fast.data.load import mixture_of
from tango_fast.data.store import Problems
from tango_fast.errors import InputError, LogMessage, RunError, Stopped, collect_log_messages, log, progress_log
from tango_fast.grading.worker import takes_steps
from tango_fast.model.info import ModelInfo
from tango_fast.model.lora import trained_shapes
from tango_fast.model.synthetic import write_random_model
from tango_fast.planning.advice import require_fitting_plan
from tango_fast.planning.choose import plan_sampling
from tango_fast.planning.memory import Hardware
from tango_fast.reporting.trackers import check_trackers
from tango_fast.runtime import restarts, signals
from tango_fast.runtime.calls import Call, call_all
from tango_fast.runtime.cluster import cluster_job
from tango_fast.runtime.distributed import World, has_first_rank, launch
from tango_fast.runtime.functions import NO_FUNCTION
from tango_fast.runtime.processes import env_without_torchrun
from tango_fast.runtime.redaction import describe_user_error
from tango_fast.text.prompts import load_template

Steps = Callable[[World, Job, RunWriter], int]  # runs on every rank, and returns the last step that it finished
ANSWERS = "answers.jsonl"  # of `distill`
KEPT = "distilled.jsonl"
_TINY = {f"{role}.{key}": letters.NAME for role in ROLES for key in ("model", "template")}
TINY_CONFIG = Config(RunConfig(device="cpu", threads=1)).with_overrides(_TINY | {"data.train": letters.NAME})


def train(config: Config, on_step: Callable[[Row], None] | None = None) -> None:
    with _reporting_failures(config.run):
        if config.verifier.reference:
            raise InputError("verifier.reference is for using a trained PRIME model: remove it for training")
        _launch(take_rl_steps, *prepare(config, "train"), on_step)


def sft(config: Config) -> None:
    with _reporting_failures(config.run):
        role = config.sft.role
        if config.roles[role].frozen:
            raise InputError(f"sft.role = {role!r}, but {role}.frozen = true: unfreeze it")
        config = config.with_overrides(
            {f"{role}.temperature": 1.0}
        )  # it is for sampling, but would scale these logits too
        _launch(take_sft_steps, *prepare(config, "sft"))


@contextmanager
def _reporting_failures(run: RunConfig) -> Iterator[None]:
    """Have a failure reach last-fault.txt, and on a cluster every other node. Bad input leaves the folder as it is."""
    record_fault = fault_recorder(Path(run.dir))
    try:
        with cluster_job(run, record_fault):
            yield
    except RunError as error:
        record_fault(str(error))
        raise


def prepare(config: Config, command: Command) -> tuple[Job, Opening]:
    """Validate the config, data and models, and compare them with any earlier run, without touching its folder."""
    roles = {"train": list(config.roles), "sft": [config.sft.role], "distill": [config.distill.role]}[command]
    with collect_log_messages() as notes:
        check_run_folder(config, *(ANSWERS, KEPT) * (command == "distill"))
        check_trackers(config.log)
        earlier = earlier_record(Path(config.run.dir))
        trained = earlier.trained if earlier else ()
        began = earlier.config.run.date if earlier else ""  # a chat template that prints the day is told that one
        config = config.with_overrides({"run.date": config.run.date or began or date.today().isoformat()})
        config = refuse_unused(config, command, earlier.config if earlier else None)
        if earlier and "verifier" in trained and not config.verifier.enabled:  # Its checkpoints still need these.
            config = replace(config, verifier=replace(earlier.config.verifier, enabled=False))
        problems, functions, cases = read_inputs(config, command)
        reward = functions.get("grading.reward", NO_FUNCTION)
        if earlier and not (config.algorithm.alpha or config.scorer.blended or takes_steps(reward)):
            config = config.with_overrides(
                {"algorithm.alpha": earlier.config.algorithm.alpha}
            )  # It has nothing to weigh.
        check_roles(config, roles)
        loaded = [] if command == "distill" and config.distill.endpoint else roles
        config, models = find_models(config, loaded, command, trained)
        job = Job(config, problems, models, functions, cases)
        record = _record(job, command, roles, earlier)
        changes = accepted_changes(earlier, record, reward) if earlier else []
        usable = _usable_problems(job, command)
        job = replace(job, problems=usable, mixture=mixture_of(config.data, usable))
    copies = {template_copy(Path(), role).name: load_template(config, role) for role in models.sources}
    weight_shapes = {
        role: trained_shapes(ModelInfo(source.config), config.roles[role].lora_rank)
        for role, source in models.sources.items()
        if any(change.key == f"{role}.model" for change in changes)
    }
    if earlier and trained and changes:  # The resume lowers this step to that of the checkpoint which it starts from.
        last_stage = earlier.stage_at(sys.maxsize, Path(config.run.dir))
        record = replace(record, earlier_stages=[*record.earlier_stages, last_stage])
    return job, Opening(record, changes, copies, notes, weight_shapes)


def find_models(
    config: Config, roles: Sequence[Role], command: Command = "distill", trained: Sequence[Role] = ()
) -> tuple[Config, Models]:
    """With the defaults that the models change. A command that only samples is planned as `distill` is."""
    if not roles:  # an endpoint answers
        hardware = Hardware(1, 1, 0, 0)
        return config, Models({}, {}, "torch", plan_sampling(config, {}, hardware))
    engine, hardware = detect_hardware(config, trains=command != "distill")
    shapes = find_model_infos(config, {role: config.roles[role].model for role in roles})
    if command == "train":
        config = adjust_defaults_for_models(config, shapes)
        log_routing(config, shapes)
    if command == "distill":
        forecast = plan_sampling(config, shapes, hardware)
    else:
        forecast = require_fitting_plan(config, shapes, replace(hardware, engines=command == "train"))
        check_disk(config, shapes, hardware)
    built_in = [role for role in roles if config.roles[role].model == letters.NAME]
    if built_in and not all(folder.exists() for folder in warm_start_folders(builtin_folder()).values()):
        find_roles(
            config, [role for role in roles if role not in built_in], trained
        )  # a mistake is told before the wait
        make_builtin_models()
    return config, Models(*find_roles(config, roles, trained), engine, forecast)


def _record(job: Job, command: Command, roles: Sequence[Role], earlier: RunRecord | None) -> RunRecord:
    config = job.config
    contents = {"data.train": data_fingerprint(job.problems)}
    contents |= {f"{role}.template": text_fingerprint(load_template(config, role)) for role in roles}
    architectures = {}
    folders = {}
    for role, source in job.models.sources.items():
        prompter = job.models.prompters[role]
        contents[f"the {role}'s chat prompt"] = text_fingerprint(prompter.rendered if config.roles[role].chat else "")
        contents[f"{role}.model"] = model_fingerprint(source)
        architectures[role] = architecture_fingerprint(source, prompter.tokenizer.vocabulary())
        folders[role] = str(source.folder)
    functions = {
        key: source.print for key, source in job.functions.items() if source.print.name and key != "eval.step_labels"
    }
    if earlier:  # A trained role that is now disabled stays in the record, as it does in the checkpoints.
        contents = {**earlier.identity.contents, **contents}
        architectures = {**earlier.identity.architectures, **architectures}
        folders |= {role: earlier.models[role] for role in earlier.trained if role not in folders}
    identity = Identity(contents, functions, job.problems.sources, architectures)
    record = RunRecord(command, config.without_secrets(), identity, folders)
    return replace(record, changes=earlier.changes, earlier_stages=earlier.earlier_stages) if earlier else record


def _usable_problems(job: Job, command: Command) -> Problems:
    config = job.config
    if command == "train":
        ask = job.models.prompters["generator"].ask_to_solve
        limit = config.generator.max_prompt_tokens
        return drop_long_problems(
            job.problems, limit, lambda problem: len(ask(problem.question)), "generator.max_prompt_tokens"
        )
    if command == "sft":
        setting = f"{config.sft.role}.max_prompt_tokens + max_response_tokens"
        return drop_long_problems(
            job.problems, config.roles[config.sft.role].max_length, partial(example_tokens, job), setting
        )
    return job.problems


def _launch(steps: Steps, job: Job, opening: Opening, listener: Callable[[Row], None] | None = None) -> None:
    """An error of the listener's stops the run as a signal would, and is raised once the steps so far are saved."""
    run = job.config.run
    errors: list[BaseException] = []

    def guarded(row: Row) -> None:
        try:
            if listener and not errors:
                listener(row)
        except (Exception, SystemExit) as error:
            errors.append(error)
            signals.request(signal.SIGTERM)

    with (
        lock_run_folder(Path(run.dir)) if has_first_rank() else nullcontext(),
        signals.handling_signals(*signals.STOPS),
    ):
        step = launch(run, _on_each_rank, steps, job, opening, listener=guarded)
        if errors:
            errors[0].add_note(f"The run was saved after step {step}: train again to go on.")
            restarts.forbid_restart(f"on_step raised {describe_user_error(errors[0])}")
            raise errors[0]
        if step < run.steps:
            number = signals.requested() or signal.SIGTERM  # if only another node was told
            if not signals.requested():  # `scancel` signals every rank, but a host that shuts down only its own.
                restarts.leave_note("restart")
            raise Stopped(number, f"stopped and saved after step {step}: run the same command to go on")


def _on_each_rank(world: World, steps: Steps, job: Job, opening: Opening) -> int:
    _require_same_inputs(world, opening.record)
    job = _planned_for_the_links(world, job)
    if any(plan != job.plan for plan in world.gather(job.plan)):
        raise RunError("the nodes differ, and planned differently: set memory.gpu_gib and memory.host_gib to the least")
    if world.compute.device.type == "cuda":
        require_agreement(world.compute, (source.config for source in job.models.sources.values()))
    paths = str(world.compute)
    if job.models.forecast.hardware.engines:
        paths = f"{job.models.engine} engine, {paths}, {job.config.schedule.mode} schedule"
    record = replace(
        opening.record,
        config=job.config.without_secrets().with_overrides(job.plan.settings),
        paths=paths,
        dtype="bfloat16" if world.compute.dtype == torch.bfloat16 else "float32",
        ranks=world.size,
    )
    planned = LogMessage(logging.INFO, str(job.models.forecast))
    with collect_log_messages(hold=False) as notes:
        record, start = resume(world, replace(opening, record=record, notes=[*opening.notes, planned]))
        with closing(RunWriter(world, record, start, notes)) as writer:
            return steps(world, job, writer)


def _require_same_inputs(world: World, record: RunRecord) -> None:
    """Refuse nodes whose own copies of the data or the models differ, since each reads them by itself."""
    own = {key: found for key, found in record.identity.contents.items() if key.endswith((".train", ".model"))}
    (first_host, first), *others = world.gather((socket.gethostname(), own))
    for host, inputs in others:
        for key in (key for key in first if inputs.get(key) != first[key]):
            raise InputError(
                f"{key} is {first[key]} on {first_host}, but {inputs.get(key)} on {host}: give all nodes the same files"
            )


def _planned_for_the_links(world: World, job: Job) -> Job:
    """Plan again with the measured rates between a node's GPUs and between nodes. The first plan assumed NVLink."""
    hardware = job.models.forecast.hardware
    config = job.config
    if hardware.gpu and any(world.gather(world.local_rank)):
        gbit = world.node_link_gbit()
        hardware = replace(hardware, card=hardware.card._replace(link=gbit * 1e9 / 8))
        if world.rank == 0:
            log.info("the link between a node's GPUs carries %g Gbit/s", gbit)
    if hardware.ranks > hardware.node_ranks and not config.memory.network_gbit:
        config = config.with_overrides({"memory.network_gbit": world.network_gbit()})
        if world.rank == 0:
            log.info("the network between nodes carries %g Gbit/s", config.memory.network_gbit)
    if (config, hardware) == (job.config, job.models.forecast.hardware):
        return job
    shapes = {role: ModelInfo(source.config) for role, source in job.models.sources.items()}
    return replace(
        job, config=config, models=replace(job.models, forecast=require_fitting_plan(config, shapes, hardware))
    )


def run_in_parallel(command: Callable[[Config], None], configs: Iterable[Config], at_once: int) -> None:
    """Each one's output goes to a log in its own run folder."""
    calls = []
    for config in configs:
        output = Path(config.run.dir, "logs/output.log")
        progress_log.info("%s: see %s", command.__name__, output)
        calls.append(Call(command.__name__, partial(command, config), env_without_torchrun(), output))
    with signals.handling_signals(*signals.STOPS):
        call_all(calls, at_once)
        if signals.requested():
            raise Stopped(signals.requested(), "stopped and saved: run the same command to go on")


def warm_start(config: Config, folder: Path, at_once: int = 2) -> None:
    """Fine-tune both roles on the lessons of the config's task. The tiny models start from random weights."""
    steps, batch, rate = letters.TASKS[str(config.data.train)].warm_start
    runs = []
    for role, out in warm_start_folders(folder).items():
        recipe = {"run.dir": str(out.parent), "run.steps": steps, "sft.role": role, "sft.batch": batch}
        recipe |= {f"{role}.lr": rate, f"{role}.beta2": 0.95, f"{role}.lora_rank": 0, "checkpoint.every": 0}
        if config.roles[role].model == letters.NAME:
            blank = folder / f"random-{config.run.seed}-{role}"
            recipe[f"{role}.model"] = str(write_random_model(blank, "llama", derive_seed(config.run.seed, role)))
        runs.append(config.with_overrides(recipe))
    run_in_parallel(sft, runs, at_once)


def make_builtin_models() -> None:
    with FileLock(builtin_folder() / "lock"):  # torchrun's ranks all come here at once
        if not all(folder.exists() for folder in warm_start_folders(builtin_folder()).values()):
            progress_log.info("warm-starting the built-in models; this happens once")
            warm_start(TINY_CONFIG, builtin_folder())
