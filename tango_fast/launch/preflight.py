"""Everything that can be found wrong before a model loads, and the job that is left when nothing is."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from tango_fast.checkpoint.identity import identity
from tango_fast.checkpoint.released import (
    dated,
    find_as_begun,
    notes_on_models,
    read_as_begun,
    read_benchmarks,
    with_defaults_as_begun,
)
from tango_fast.checkpoint.run_folder import check_room, check_run_folder, check_same_run, earlier_record
from tango_fast.config import BUILTIN, Config, EngineConfig, Role
from tango_fast.data import letters
from tango_fast.data.load import load_problems
from tango_fast.data.store import Problems
from tango_fast.engines.spec import EngineKind
from tango_fast.errors import InputError
from tango_fast.evaluation.cases import Case
from tango_fast.evaluation.figures import figure_names
from tango_fast.grading.answers import accepts_itself
from tango_fast.grading.pool import RewardTrial
from tango_fast.grading.step_labels import LabellerTrial
from tango_fast.grading.worker import asking_for_rows, needs_row
from tango_fast.launch.acceptance import accept, paths_taken, suited_to_models
from tango_fast.launch.builtin import resolved
from tango_fast.model import lora
from tango_fast.model.attention import repeats_keys
from tango_fast.model.decoder import as_classifier, is_classifier
from tango_fast.model.known import find_shape
from tango_fast.model.shape import Shape
from tango_fast.model.source import ModelSource
from tango_fast.monitor.trackers import check_trackers
from tango_fast.planning.cautions import beyond_context, idle_sharing
from tango_fast.planning.diagnosis import remedies, shortfall
from tango_fast.planning.footprint import GIB, Footprint, Hardware
from tango_fast.planning.search import Plan, make_plan
from tango_fast.records import Problem, Reading
from tango_fast.runtime.devices import Compute, choose_compute, host_memory, mps_is_running
from tango_fast.runtime.distributed import process_count, rank_count
from tango_fast.runtime.functions import NO_FUNCTION, FunctionSource
from tango_fast.text.prompts import Prompter, template_of
from tango_fast.trainer.losses import check_functions

_LONGEST_TOKEN = 256  # bytes


@dataclass(frozen=True)
class Job:
    config: Config  # with the planner's choices made
    problems: Problems
    sources: Mapping[Role, ModelSource]
    prompters: Mapping[Role, Prompter]
    engine: EngineKind
    plan: Plan
    identity: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()  # on what was read
    cases: Sequence[Case] = ()  # of the benchmarks
    reward: FunctionSource = NO_FUNCTION
    functions: dict[str, FunctionSource] = field(default_factory=dict)
    changes: Sequence[str] = ()  # that this resume makes to the learning rates or the user's functions
    asked: Config | None = None  # before the planner's choices
    labeller: FunctionSource = NO_FUNCTION  # of eval.step_labels

    def with_network(self, gbit: float) -> "Job":
        """Planned again, now that the network between the nodes has been measured."""
        assert self.asked
        config = self.asked.changed({"memory.network_gbit": gbit})
        shapes = {role: Shape(source.config) for role, source in self.sources.items()}
        plan = fitting_plan(config, shapes, self.plan.hardware)
        notes = [*self.notes, f"the network between nodes carries {gbit:g} Gbit/s"]
        return replace(self, config=config.changed(plan.settings), plan=plan, notes=notes)


def prepare(config: Config) -> Job:
    """The cheap checks come first, and downloads last."""
    if config.engine.tensor_parallel > 1:
        raise InputError("engine.tensor_parallel is for commands that only sample: set it to 1 for training")
    compute = choose_compute(config.run)
    engine = choose_engine(config.engine, compute)
    hardware = this_hardware(config, compute, engine)
    if config.verifier.reference:
        raise InputError("verifier.reference is for using a trained PRIME model: remove it for training")
    check_run_folder(config)
    check_trackers(config.log)
    config = with_defaults_as_begun(dated(config))
    functions = check_functions(config.algorithm)
    with closing(RewardTrial(config.grading)) as reward_trial, closing(LabellerTrial(config)) as labeller_trial:
        reward = reward_trial.source
        labeller = labeller_trial.source
        problems, notes = read_as_begun(config, partial(_read_problems, config, reward, labeller))
        check_roles(config, config.roles)
        reward_trial.try_on(islice(problems, 3))
        try_step_labels(labeller_trial, config, problems)
    cases = read_benchmarks(config, notes, reward)
    _check_best(config, cases)
    notes += _unused_settings(config)

    shapes = find_shapes(config, {role: settings.model for role, settings in config.roles.items()})
    asked = suited_to_models(config, shapes)
    plan = fitting_plan(asked, shapes, hardware)
    config = asked.changed(plan.settings)
    check_disk(config, shapes, hardware)
    sources, prompters = find_roles(config, config.roles, earlier_record(Path(config.run.dir)))
    for role, shape in shapes.items():
        notes += paths_taken(config, role, shape, compute)
    made_of = identity("train", config, problems, sources, prompters, reward, functions)
    changes = check_same_run(config, made_of, reward.text)
    notes += _unreadable_golds(config, problems)
    notes += notes_on_models(config, sources)
    kept = _short_enough(config, problems, prompters["generator"])
    if len(kept) < len(problems):
        left_out = len(problems) - len(kept)
        notes.append(f"{left_out} of {len(problems)} problems exceed generator.max_prompt_tokens and are left out")
    return Job(
        config,
        kept,
        sources,
        prompters,
        engine,
        plan,
        identity=made_of,
        notes=notes,
        cases=cases,
        reward=reward,
        functions=functions,
        changes=changes,
        asked=asked,
        labeller=labeller,
    )


def _check_best(config: Config, cases: Sequence[Case]) -> None:
    best = config.checkpoint.best
    names = figure_names(config, cases)
    if best and best not in names:
        raise InputError(f"checkpoint.best = {best!r} is not scored: set eval.benchmarks, and use one of {names}")


def _unused_settings(config: Config) -> Iterator[str]:
    if config.scorer.mirrors_generator:
        yield "PRIME's reward model starts from generator.model, so verifier.model is not used"
    if config.eval.step_labels and not config.scorer.generative:
        yield "warning: eval.step_labels measures a generative verifier, and this run has none"
    if idle_sharing(config):
        yield f"warning: {idle_sharing(config)}"


def _unreadable_golds(config: Config, problems: Problems) -> Iterator[str]:
    if config.grading.reward:
        return
    unmatched = sum(not accepts_itself(problem.answer) for problem in problems)
    if unmatched:
        yield f"warning: the grader cannot read {unmatched} of {len(problems)} golds, so nothing scores on them"


def _read_problems(
    config: Config, reward: FunctionSource, labeller: FunctionSource, reading: Reading
) -> tuple[Problems, list[str]]:
    problems, notes = load_problems(config.data, True, reading, reward)
    if needs_row(labeller) and not needs_row(reward):  # rows that training never reads are no part of its identity
        with_rows, _ = load_problems(config.data, True, reading, asking_for_rows(reward))
        problems = replace(with_rows, fingerprint=problems.fingerprint)
    return problems, notes


def try_step_labels(trial: LabellerTrial, config: Config, problems: Iterable[Problem]) -> None:
    """Only the built-in task has solutions before a model has written any."""
    task = letters.TASKS.get(str(config.data.train))
    if task:
        trial.try_on(solutions=[(lesson.problem, lesson.solution) for lesson in task.lessons("sft", 3)])
    else:
        trial.try_on(islice(problems, 3))


def check_roles(config: Config, roles: Iterable[Role]) -> None:
    """What can be told without any model's files."""
    for role in roles:
        if role not in config.roles:
            raise InputError("verifier.enabled = false, but this needs the verifier: enable it, and set verifier.model")
        settings = config.roles[role]
        if not settings.model:
            raise InputError(f"{role}.model is not set: give a model's folder or its Hugging Face name")
        if settings.lora_rank and not find_spec("peft"):
            raise InputError(f"{role}.lora_rank = {settings.lora_rank} needs peft: pip install peft")
        template_of(config, role)


def find_shapes(config: Config, models: Mapping[Role, str]) -> dict[Role, Shape]:
    shapes = {role: find_shape(name, f"{role}.model") for role, name in models.items()}
    for role, shape in shapes.items():
        accept(shape, role, models[role])
        if config.roles[role].lora_rank and not lora.targets(shape.skeleton):
            raise InputError(f"{role}.model = {models[role]!r} has no linear layer to adapt: set {role}.lora_rank=0")
    if config.scorer.scalar_head and "verifier" in shapes:
        shapes["verifier"] = Shape(as_classifier(shapes["verifier"].config))
    return shapes


def find_roles(
    config: Config, roles: Iterable[Role], record: dict[str, Any] | None = None
) -> tuple[dict[Role, ModelSource], dict[Role, Prompter]]:
    """Downloads or warm-starts the models if need be, and checks their files. `record` is of a run that goes on."""
    sources: dict[Role, ModelSource] = {}
    for role in sorted(roles, key=lambda role: config.roles[role].model.startswith(BUILTIN)):
        settings = config.roles[role]
        builtin: Role = "generator" if config.scorer.mirrors_generator else role
        name = resolved(settings.model, builtin)
        sources[role] = find_as_begun(name, f"{role}.model", asdict(settings), record, settings.trust_remote_code)
        accept(Shape(sources[role].config), role, settings.model)
        if role == "verifier" and config.scorer.scalar_head:
            if settings.frozen and not is_classifier(sources[role].config):
                raise InputError(
                    f"verifier.frozen = true, but {name} has no trained head: give a …ForSequenceClassification folder"
                )
            sources[role] = sources[role].with_score_head()
        elif is_classifier(sources[role].config):
            raise InputError(f"{role}.model = {name!r} is a classifier: use it as the verifier, with verifier.kind=orm")
        _check_model(config, role, sources[role])
    return sources, {role: Prompter(config, role, s.tokenizer(), s.stop_ids) for role, s in sources.items()}


def this_hardware(config: Config, compute: Compute, engine: EngineKind) -> Hardware:
    gpu = compute.device.type == "cuda"
    here = process_count(config.run)
    host = config.memory.host_gib * GIB or host_memory()
    device = (config.memory.gpu_gib * GIB or torch.cuda.get_device_properties(0).total_memory) if gpu else host / here
    forms = compute.dtype.itemsize, engine == "vllm", repeats_keys(compute.attention)
    return Hardware(rank_count(config.run), here, device, host, gpu, *forms, concurrent=not gpu or mps_is_running())


def network_is_unknown(config: Config, hardware: Hardware) -> bool:
    return hardware.ranks > hardware.node_ranks and not config.memory.network_gbit


def fitting_plan(config: Config, shapes: Mapping[Role, Shape], hardware: Hardware) -> Plan:
    plan = make_plan(config, shapes, hardware)
    if not plan.fits:
        advice = ", or with ".join(remedies(config, shapes, hardware)) or "smaller models or shorter sequences"
        raise InputError(f"the run does not fit: {shortfall(plan)}. It would fit with {advice}")
    return plan


def check_disk(config: Config, shapes: Mapping[Role, Shape], hardware: Hardware) -> None:
    trained = [
        Footprint(config, role, shape, hardware, 1) for role, shape in shapes.items() if not config.roles[role].frozen
    ]
    check_room(config, sum(12 * role.trained for role in trained), sum(4 * role.weights for role in trained))


def choose_engine(settings: EngineConfig, compute: Compute) -> EngineKind:
    installed = find_spec("vllm") is not None
    if settings.kind == "vllm" and not installed:
        raise InputError("engine.kind = 'vllm', but vLLM is not installed: install the vllm extra, or use 'torch'")
    gpu = compute.device.type == "cuda"
    kind = settings.kind
    if kind == "auto":  # vLLM's usual build runs only on a GPU
        kind = "vllm" if installed and (gpu or _vllm_is_for_cpus()) else "torch"
    if settings.vllm and kind != "vllm":
        raise InputError(f"engine.vllm.{min(settings.vllm)} is set, but the engine is torch: remove it, or use vLLM")
    if settings.fp8 and not (gpu and kind == "vllm"):
        raise InputError("engine.fp8 = true needs vLLM on a GPU: set it to false")
    if settings.speculation is True and not (gpu and kind == "vllm"):
        raise InputError("engine.speculation = true needs vLLM on a GPU: set it to false")
    return kind


def _vllm_is_for_cpus() -> bool:
    return os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or version("vllm").endswith("+cpu")


def _check_model(config: Config, role: Role, source: ModelSource) -> None:
    where = f"{role}.model = {config.roles[role].model!r}"
    shape = Shape(source.config)
    for parameter, whole in shape.parameters.items():
        for name, size in source.layout.stored_sizes(parameter, whole).items():
            if source.shapes.get(name) != size:
                raise InputError(f"{where} has no {name} of shape {size}: save it again, whole")
    if beyond_context(config, role, shape):
        raise InputError(beyond_context(config, role, shape))


def _short_enough(config: Config, problems: Problems, prompter: Prompter) -> Problems:
    limit = config.generator.max_prompt_tokens
    # A token is at least a byte, so most questions need no tokenizing. The slack covers the seams.
    safe_bytes = limit - len(prompter.ask_to_solve("")) - 16
    sizes = problems.bounds[:, 1] - problems.bounds[:, 0]
    kept = problems.select(
        row
        for row, size in enumerate(sizes.tolist())
        if size <= safe_bytes
        or (size < _LONGEST_TOKEN * limit and len(prompter.ask_to_solve(problems[row].question)) <= limit)
    )
    if not kept:
        raise InputError(f"generator.max_prompt_tokens = {limit} is too few for every problem's prompt: raise it")
    return kept
