"""Starts or resumes a run in its folder. Nothing in the folder changes until every check has passed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tango_fast.checkpoint.branch import Parent, copy_from_parent, read_parent_state
from tango_fast.checkpoint.changes import Difference, changes_sampling, find_differences
from tango_fast.checkpoint.folder import (
    BEST,
    LAST_FAULT,
    METRICS,
    PROFILE,
    RECORD,
    SAMPLES,
    TRACE,
    WARNINGS,
    append_rows,
    check_folder,
    check_shared,
    evaluation_folder,
    folders_by_step,
    read_log,
    rendered_prompt_path,
    template_copy_path,
)
from tango_fast.checkpoint.record import Change, RunRecord, read_earlier_record, read_record
from tango_fast.checkpoint.store import SAVED_MARKER, CheckpointStore, RunState, read_samples
from tango_fast.checkpoint.tensors import stored_shapes
from tango_fast.config.schema import ROLES, Config, Role
from tango_fast.errors import InputError, LogMessage, log, replay_log_messages, warn
from tango_fast.evaluation.figures import SUMMARY_FILE
from tango_fast.model.info import Sizes
from tango_fast.model.origin import read_export_step
from tango_fast.records import Completion
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import json_lines, mark_superseded, read_json, unused_path, write_text
from tango_fast.runtime.trace import repair_timeline

_LM_HEAD = "lm_head.weight"  # A checkpoint lacks this weight if the model's head was tied to its embedding.
_SCORING_KEYS = ("limit", "greedy", "samples", "votes", "temperature")  # These eval keys change what a score means.


@dataclass(frozen=True)
class RunStart:
    """What a command has prepared to write and log when it opens its run folder."""

    record: RunRecord
    changes: Sequence[Difference]  # These are the accepted changes since the run was last started.
    templates: Mapping[Role, str]  # This has the text of each role's prompt template.
    messages: Sequence[LogMessage]  # These were held back while the inputs were being checked.
    weight_shapes: Mapping[Role, Sizes]  # These are the shapes of the trained weights of each role whose model changed.
    is_new_branch: bool = False  # If set, the run starts from the checkpoint that `run.branch_from` names.

    def record_after(self, step: int) -> RunRecord:
        """Return the record for a run that continues after `step`, with the new changes added.

        If the run has gone back to an earlier checkpoint, the changes that were made after it now also apply from here.
        """
        earlier = (replace(change, after_step=min(step, change.after_step)) for change in self.record.changes)
        changes = [*earlier, *(Change(step, new.text, new.key) for new in self.changes)]
        stages = [replace(stage, last_step=min(step, stage.last_step)) for stage in self.record.earlier_stages]
        return replace(self.record, changes=changes, earlier_stages=stages)

    def write_run_metadata(self, after_step: int) -> None:
        """Write run.json and copies of the templates, and log the held-back messages and the changes.

        The copies keep the trained models usable if the original template files are lost.
        """
        self.record_after(after_step).write()
        for role, text in self.templates.items():
            write_text(template_copy_path(Path(self.record.config.run.dir), role), text)
        replay_log_messages(self.messages)
        for change in self.changes:
            warn("from step %d on, %s", after_step + 1, change.text)


def check_run_folder(config: Config, *outputs: str) -> None:
    """Refuse a `run.dir` in which the command could overwrite something.

    The folder must either belong to a run or hold none of the command's `outputs`, which default to those of training.
    No output may be a link, and a run that has lost its checkpoints may not start again.
    """
    folder = Path(config.run.dir)
    written = [METRICS, SAMPLES, TRACE, WARNINGS, LAST_FAULT, BEST, PROFILE, "snapshots", "eval", *config.roles]
    texts = (
        path_of(folder, role).name for role in config.roles for path_of in (template_copy_path, rendered_prompt_path)
    )
    written = [*(outputs or written), *texts]
    if (folder / RECORD).exists():
        read_record(folder)  # This refuses a run.json that another program wrote.
    check_folder(folder, "run.dir", *(() if (folder / RECORD).exists() else [*written, "checkpoints"]))
    for path in (*(folder / name for name in (*written, "logs", "lock", SAVED_MARKER)), *folder.glob("logs/*")):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and the run would write through it: replace it with a copy")
    record = read_earlier_record(folder)
    if record and not CheckpointStore(folder).steps():
        reached = max((row["step"] for row in read_log(folder / METRICS)), default=0)
        every = record.config.checkpoint.every
        has_saved = any((folder / name).exists() for name in (SAVED_MARKER, *ROLES))
        if has_saved or (every != "auto" and 0 < 2 * every < reached):
            raise InputError(
                f"{folder} holds a run that reached step {reached}, but its checkpoints are gone, and starting again "
                "would overwrite its results: restore them, or choose another run.dir"
            )


def resume(world: World, start: RunStart) -> tuple[RunRecord, RunState]:
    """Rewind the run's folder to its newest intact checkpoint, and write the run's metadata. All ranks must call this.

    Return the run's record and that checkpoint's state, which for a new run is the state before the first step. A new
    branch first copies its parent's checkpoint.
    """
    config = start.record.config
    folder = Path(config.run.dir)
    check_shared(folder, world)
    store = CheckpointStore(Parent.of(config.run).folder if start.is_new_branch else folder, config.run.timeout)
    state = (
        read_parent_state(world, config.run)
        if start.is_new_branch
        else store.read_newest_intact(world.gather, world.rank)
    )
    if state.step > config.run.steps:
        raise InputError(f"run.steps = {config.run.steps}, but {folder} is already at step {state.step}: raise it")
    for role in start.weight_shapes.keys() & state.optimizer_steps.keys():
        _require_matching_shapes(store.path(state.step), role, start.weight_shapes[role])
    trainable = [role for role, settings in config.roles.items() if role in start.record.models and not settings.frozen]
    trained = [role for role in ROLES if role in state.optimizer_steps or role in trainable]
    start = replace(start, record=replace(start.record, trained=trained))
    state = replace(state, position=state.position or start.record.position_after(state.step, None))
    record = start.record_after(state.step)
    if start.is_new_branch:
        if world.rank == 0:
            rewind(record, RunState())
            record.write()  # A folder that has checkpoints and no run.json would be refused.
        world.gather(None)
        copy_from_parent(world, config.run, state)
    if world.rank == 0:
        rewind(record, state)
        start.write_run_metadata(state.step)
        log.info("%s; ranks: %d; writing to %s", record.paths, world.size, folder)
        if config.approximations:
            log.info("approximations, which depart from the paper's exact update: %s", "; ".join(config.approximations))
        if state.step:
            action = f"branching from {config.run.branch_from}" if start.is_new_branch else "resuming"
            log.info("%s after step %d of %d", action, state.step, config.run.steps)
    world.gather(None)
    return record, state


def _require_matching_shapes(checkpoint: Path, role: Role, shapes: Sizes) -> None:
    """Refuse a new model whose trained weights have other names or shapes than those in the checkpoint.

    This check is for runs from before 0.5, which recorded no architecture to compare.
    """
    prefix = f"{role}/weights/"
    stored = {key.removeprefix(prefix): size for key, size in stored_shapes(checkpoint).items() if prefix in key}
    if stored != {name: size for name, size in shapes.items() if name in stored or name != _LM_HEAD}:
        raise InputError(
            f"{role}.model has another architecture than the {role} in {checkpoint}: use the earlier model again, "
            "or choose another run.dir"
        )


def load_samples_made_ahead(record: RunRecord, step: int) -> dict[int, Completion]:
    """Return the samples for later steps that a checkpoint holds, or none if a sampling setting has changed since."""
    if any(change.after_step == step and changes_sampling(change.key) for change in record.changes):
        return {}
    return read_samples(CheckpointStore(Path(record.config.run.dir)).path(step))


def rewind(record: RunRecord, state: RunState) -> None:
    """Return the run's folder to how it was after `state.step`. Later results are renamed to `-superseded`.

    If the folder held a different run that never finished a step, its evaluation of step 0 is renamed too. A truncated
    log line is dropped, and log rows that only the checkpoint holds are appended.
    """
    step = state.step
    folder = Path(record.config.run.dir)
    never_finished_a_step = (folder / RECORD).exists() and not read_earlier_record(folder)
    if never_finished_a_step and any(find_differences(read_record(folder), record)):
        step = -1
    CheckpointStore(folder).clear_after(step)
    _supersede_stale_best(record, step)
    for name in (METRICS, SAMPLES, WARNINGS):
        _rewind_log(folder / name, step, state.unwritten_rows.get(name, ()))
    final_models = [(read_export_step(folder / role) or 0, folder / role) for role in ROLES if (folder / role).is_dir()]
    for written_at, path in (
        *folders_by_step(folder / "eval").items(),
        *folders_by_step(folder / "snapshots").items(),
        *final_models,
    ):
        if written_at > step:
            mark_superseded(path)
    if (folder / LAST_FAULT).exists():  # After an automatic restart nobody has read it, so it is kept as a warning.
        warn("the last attempt ended early: %s", (folder / LAST_FAULT).read_text(encoding="utf-8").strip())
        (folder / LAST_FAULT).unlink()
    if (folder / TRACE).exists():
        repair_timeline(folder / TRACE)


def _rewind_log(path: Path, step: int, unwritten_rows: Sequence[Mapping[str, object]]) -> None:
    """Move a log's rows after `step` to a `-superseded` file, and append `unwritten_rows` if it lacks that step."""
    if path.exists():
        later = json_lines(row for row in read_log(path) if row["step"] > step)
        if later:
            write_text(unused_path(path), later)
        write_text(path, json_lines(row for row in read_log(path) if row["step"] <= step))
    if unwritten_rows and not any(row["step"] == step for row in read_log(path)):
        append_rows(path, map(dict, unwritten_rows))


def _supersede_stale_best(record: RunRecord, step: int) -> None:
    """Rename `best/` if it comes from after `step`, or if its score is not comparable with the scores to come."""
    config = record.config
    folder = Path(config.run.dir)
    best = read_json(folder / BEST / "best.json")
    if not best:
        return
    summary = read_json(evaluation_folder(folder, best["step"]) / SUMMARY_FILE)
    earlier = read_record(folder)
    scored_with = asdict(earlier.config.eval) | summary.get("settings", {})
    changed = [f"eval.{key}" for key in _SCORING_KEYS if scored_with[key] != getattr(config.eval, key)]
    if best["figure"] != config.checkpoint.best:
        changed.append("checkpoint.best")
    changed += [change.key for change in record.changes[len(earlier.changes) :] if change.key.startswith("grading.")]
    if best["step"] > step or (changed and config.checkpoint.best):
        cause = f"the run goes back before step {best['step']}" if best["step"] > step else f"{changed[0]} has changed"
        new_path = mark_superseded(folder / BEST)
        warn("%s was moved to %s, since %s; a new best model is chosen from here on", folder / BEST, new_path, cause)
