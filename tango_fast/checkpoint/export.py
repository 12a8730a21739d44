"""Exports one role of a checkpoint as a Hugging Face folder."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from tango_fast.checkpoint import tensors
from tango_fast.checkpoint.folder import check_out_is_empty, template_copy_path
from tango_fast.checkpoint.identity import model_fingerprint
from tango_fast.checkpoint.record import RunRecord, read_record
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.schema import BUILTIN, ROLES, Role
from tango_fast.errors import InputError, log, warn
from tango_fast.model import lora
from tango_fast.model.decoder import is_classifier
from tango_fast.model.find import find_model, with_turn_end
from tango_fast.model.info import ModelInfo, name_in_wrapper
from tango_fast.model.lora import round_stochastically
from tango_fast.model.origin import Origin
from tango_fast.model.source import ModelSource
from tango_fast.runtime.files import atomic_folder, read_json
from tango_fast.runtime.status import activity


@activity("exporting")
def export(
    run: Path,
    role: Role,
    out: Path,
    step: int | None = None,
    merge: bool = True,
    model: str | None = None,
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> None:
    """Write a role's weights from a checkpoint of `run` to the empty folder `out`. No GPU is needed.

    `step` defaults to the newest intact checkpoint. LoRA adapters are merged into the weights, or with `merge=False`
    written in peft's format. The model that the role started from must still exist; `model` says where it has moved.
    """
    if role not in ROLES or dtype not in ("auto", "float32", "bfloat16"):
        raise InputError(
            f"role = {role!r} and dtype = {dtype!r}: use generator or verifier, and auto, float32 or bfloat16"
        )
    record = read_record(run)
    if role not in record.trained:
        raise InputError(f"the run in {run} does not train a {role}: choose the other --role")
    check_out_is_empty(out)
    store = CheckpointStore(run, record.config.run.timeout)
    if not store.steps() or step not in (None, *store.steps()):
        raise InputError(f"{run} has checkpoints of steps {store.steps()[::-1]}: choose one, or wait for one")
    fault = None if step is None else store.find_fault(step)
    if fault:
        raise InputError(f"{fault.message}: choose another --step")
    state = store.read_newest_intact() if step is None else store.state(step)
    step = state.step
    if role not in state.optimizer_steps:
        raise InputError(f"the run in {run} had not trained its {role} by step {step}: choose a later --step")
    stage = record.stage_at(step, run)
    config = stage.config if role in stage.config.roles else stage.config.with_overrides({"verifier.enabled": True})
    record = replace(record, config=config, identity=stage.identity, models=stage.models)
    lora_rank = config.roles[role].lora_rank
    if not merge and not lora_rank:
        raise InputError(f"--no-merge, but the {role} has no LoRA adapters: leave it out")
    if role not in stage.templates:
        raise InputError(f"{template_copy_path(run, role)} is missing: restore it")
    source = _find_model_with_tokenizer_code(record, role, model, trust_remote_code)
    sizes = lora.trained_shapes(ModelInfo(source.config), lora_rank)
    read_tensor = tensors.tensor_reader(store.path(step))
    trained = {name: partial(read_tensor, f"{role}/weights/{name}", size) for name, size in sizes.items()}
    origin = Origin(role, stage.templates[role], config, step)
    base = model or (record.models[role] if origin.base_model.startswith(BUILTIN) else origin.base_model)
    with atomic_folder(out.resolve(), replaces=False) as unfinished:
        if merge:
            _save_merged(source, trained, unfinished, origin, getattr(torch, record.dtype), dtype)
        else:
            adapters = {key: read().bfloat16() if dtype == "bfloat16" else read() for key, read in trained.items()}
            _save_adapters(source, adapters, unfinished, origin, base)
    log.info("wrote the %s of step %d to %s", role, step, out)


def _find_model_with_tokenizer_code(record: RunRecord, role: Role, moved_to: str | None, trusted: bool) -> ModelSource:
    """Return the model that the role started from, set up so that its custom tokenizer code is exported with it.

    If the run had `trust_remote_code`, that code is copied to the export. It is executed only if `trusted` is true.
    """
    if trusted or not record.config.roles[role].trust_remote_code:
        return _find_initial_model(record, role, moved_to, trusted)
    try:
        source = _find_initial_model(record, role, moved_to, trusted=False)
        if "auto_map" in read_json(source.folder / "tokenizer_config.json") and not any(source.folder.glob("*.py")):
            raise InputError(f"{source.folder} lacks its tokenizer's code")
    except InputError as error:
        raise InputError(
            f"{error}. The run had {role}.trust_remote_code = true, but saved runs do not load custom code: if the "
            "tokenizer needs it, give that setting again, or --trust-remote-code to `export`"
        ) from None
    return replace(source, trusted=True)  # From here on, its files are only copied.


def _find_initial_model(record: RunRecord, role: Role, moved_to: str | None, trusted: bool) -> ModelSource:
    """Return the model that the role started from, or raise `InputError` if none has the recorded fingerprint."""
    settings = record.config.roles[role]
    expected = record.identity.contents[f"{role}.model"]
    folders = [name for name in (record.models[role], settings.model) if os.path.isdir(name)]
    for name in [moved_to] if moved_to else folders or [settings.model]:
        source = find_model(name, "--model", trusted, getattr(torch, record.dtype))
        source = with_turn_end(source, settings.chat_arguments) if settings.chat else source
        if model_fingerprint(source) == expected or role in record.identity.misread_models:
            return source.with_score_head() if record.config.head_of(role) == "score" else source
    raise InputError(f"{name} is not the model that the {role} started from: give that one as --model")


def _save_merged(
    source: ModelSource,
    trained: Mapping[str, Callable[[], Tensor]],
    out: Path,
    origin: Origin,
    compute_dtype: torch.dtype,
    dtype: str,
) -> None:
    """Write a complete model: the trained weights, with the rest read from `source` and any adapters merged in.

    `trained` maps each trained weight's name to a function that reads it, so that only one is read at a time.
    """
    settings = origin.config.roles[origin.role]
    default_dtype = source.saving_dtype(settings.lora_rank, compute_dtype)
    save_dtype = default_dtype if dtype == "auto" else getattr(torch, dtype)
    if save_dtype == torch.float32 != default_dtype:
        warn("loaded in bf16, this exact merge loses most of what the adapters learned")

    def read_merged(key: str) -> Tensor:
        weight = trained[key]() if key in trained else source.read(key).to(compute_dtype)
        down, up = lora.adapter_names(key)
        adapted = down in trained
        if adapted:
            weight = lora.merge_weight(weight, trained[down](), trained[up](), settings.lora_alpha)
        # Stochastic rounding keeps updates that are smaller than bf16's spacing. A full weight that was trained in bf16
        # is the exception: every forward pass rounded it to the nearest value, so that value is the trained policy.
        if save_dtype == torch.bfloat16 and (adapted or (not settings.lora_rank and compute_dtype == torch.float32)):
            weight = round_stochastically(key, weight)
        return weight.to(save_dtype)

    weights = ((key, read_merged(key)) for key in ModelInfo(source.config).parameters)
    source.save_like(weights, out, origin, save_dtype, origin.config.run.timeout)


def _save_adapters(source: ModelSource, weights: dict[str, Tensor], out: Path, origin: Origin, base: str) -> None:
    """Write LoRA adapters in peft's format. `base` is the name or path of the model that they apply to."""
    from peft import LoraConfig

    settings = origin.config.roles[origin.role]
    info = ModelInfo(source.config)
    task = "SEQ_CLS" if is_classifier(source.config) else "CAUSAL_LM"
    peft_name = name_in_wrapper if source.wrapped and task == "CAUSAL_LM" else str
    modules = [peft_name(module) for module in lora.target_modules(info.skeleton)]
    # Servers expect short module names. Where those would also match a vision tower's modules, or be mistaken for an
    # MoE's experts, a regular expression of the full names is used.
    targets: str | list[str] = sorted({module.rpartition(".")[2] for module in modules})
    if source.wrapped or info.expert_weights:
        targets = "|".join(sorted({re.sub(r"\.\d+\.", r".\\d+.", name) for name in modules}))
    peft_config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=targets,
        task_type=task,
        base_model_name_or_path=base,
    )
    renamed = {"base_model.model." + peft_name(key).replace(".default", ""): value for key, value in weights.items()}
    peft_config.save_pretrained(out)
    save_file(renamed, out / "adapter_model.safetensors", {"format": "pt"})
    source.finish_export(out, origin)
