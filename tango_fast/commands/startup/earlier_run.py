"""Compares a command with the run that its folder may already hold. Nothing here writes to the folder."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from tango_fast.checkpoint.branch import read_parent_record, refuse_other_parent
from tango_fast.checkpoint.changes import accepted_changes
from tango_fast.checkpoint.identity import (
    Identity,
    architecture_fingerprint,
    data_fingerprint,
    model_fingerprint,
    template_fingerprint,
    text_fingerprint,
)
from tango_fast.checkpoint.record import RunRecord, read_earlier_record
from tango_fast.checkpoint.resume import RunStart, check_run_folder
from tango_fast.commands.startup.job import Job
from tango_fast.config.schema import Command, Config, Role
from tango_fast.config.unused import refuse_unused
from tango_fast.errors import LogMessage, warn
from tango_fast.model.lora import trained_shapes
from tango_fast.reporting.trackers import check_trackers
from tango_fast.text.template import load_template


class EarlierRun(NamedTuple):
    """What a command continues: the run in its own folder, the parent of a new branch, or nothing."""

    record: RunRecord | None = None
    is_parent: bool = False


def find_earlier_run(config: Config, unused: Mapping[str, str], *outputs: str) -> tuple[Config, EarlierRun]:
    """Check the run folder and the settings. Return the config to use, and the run that the command continues.

    `unused` has the keys that have no effect on this command. A command that does not train lists the files that it
    writes as `outputs`, and never branches.
    """
    check_run_folder(config, *outputs)
    check_trackers(config.log)
    earlier = read_earlier_record(Path(config.run.dir))
    is_new_branch = bool(config.run.branch_from and not earlier and not outputs)
    if is_new_branch:
        earlier = read_parent_record(config.run)
        if config.run.branch_step == config.run.steps:
            warn(
                "run.steps = %d also counts the steps before run.branch_from, so the branch takes none",
                config.run.steps,
            )
    elif earlier and not outputs:
        refuse_other_parent(config.run, earlier)
        config = config.with_overrides({"run.branch_from": earlier.config.run.branch_from})
    # A resumed run keeps its first date, so that a chat template which prints the date gives the same prompts.
    first_day = earlier.config.run.date if earlier else ""
    config = config.with_overrides({"run.date": config.run.date or first_day or date.today().isoformat()})
    return refuse_unused(config, unused, earlier.config if earlier else None), EarlierRun(earlier, is_new_branch)


def compare_with_earlier_run(
    command: Command, job: Job, roles: Sequence[Role], earlier_run: EarlierRun, messages: Sequence[LogMessage]
) -> RunStart:
    """Refuse changes since the earlier run that the user has not allowed, and return what the run is to record."""
    config = job.config
    earlier, is_new_branch = earlier_run
    record = _make_record(command, job, roles, earlier)
    changes = accepted_changes(earlier, record, job.hooks.reward, is_new_branch) if earlier else []
    if earlier and earlier.trained and changes and not is_new_branch:  # A parent comes with its stage.
        # `RunStart.record_after` lowers this stage's last step to that of the checkpoint from which the run resumes.
        last_stage = earlier.stage_at(sys.maxsize, Path(config.run.dir))
        record = replace(record, earlier_stages=[*record.earlier_stages, last_stage])
    templates = {role: load_template(config, role) for role in job.models.sources}
    if is_new_branch:  # A role that the branch disables stays in its checkpoints, and needs its template for export.
        templates = {**record.earlier_stages[-1].templates, **templates}
    weight_shapes = {
        role: trained_shapes(info, config.roles[role].lora_rank)
        for role, info in job.models.infos.items()
        if any(change.key == f"{role}.model" for change in changes)
    }
    return RunStart(record, changes, templates, messages, weight_shapes, is_new_branch)


def _make_record(command: Command, job: Job, roles: Sequence[Role], earlier: RunRecord | None) -> RunRecord:
    """Return the contents of `run.json`, with fingerprints of the data, templates, models and functions."""
    config = job.config
    contents = {"data.train": data_fingerprint(job.problems)}
    contents |= {f"{role}.template": template_fingerprint(role, load_template(config, role)) for role in roles}
    architectures = {}
    folders = {}
    for role, source in job.models.sources.items():
        prompter = job.models.prompters[role]
        contents[f"the {role}'s chat prompt"] = text_fingerprint(prompter.rendered if config.roles[role].chat else "")
        contents[f"{role}.model"] = model_fingerprint(source)
        architectures[role] = architecture_fingerprint(source, prompter.tokenizer.vocabulary())
        folders[role] = str(source.folder)
    functions = {hook.key: hook.source.fingerprint for hook in job.hooks if hook.source}
    functions.pop(job.hooks.step_labels.key, None)  # This function affects only metrics, so it may change freely.
    if earlier:  # A trained role that is now disabled stays in the record, as it does in the checkpoints.
        contents = {**earlier.identity.contents, **contents}
        architectures = {**earlier.identity.architectures, **architectures}
        folders |= {role: earlier.models[role] for role in earlier.trained if role not in folders}
    identity = Identity(contents, functions, job.problems.sources, architectures)
    record = RunRecord(command, config.without_secrets(), identity, folders)
    if not earlier:
        return record
    return replace(record, changes=earlier.changes, earlier_stages=earlier.earlier_stages, parent=earlier.parent)
