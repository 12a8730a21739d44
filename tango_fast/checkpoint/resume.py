"""Takes a run's folder up, new or not. Nothing in it changes until the run is known to be able to go on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tango_fast.checkpoint.changes import Difference, changes_sampling, differences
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
    by_step,
    check_folder,
    check_shared,
    evaluation_folder,
    read_log,
    template_copy,
)
from tango_fast.checkpoint.record import Change, RunRecord, earlier_record, read_record
from tango_fast.checkpoint.store import SAVED, CheckpointStore, RunState, read_samples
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

_HEAD = "lm_head.weight"  # A checkpoint of a model whose head was tied to its embedding has none.
_SCORING = ("limit", "greedy", "samples", "votes", "temperature")  # the eval keys that change what a figure means


@dataclass(frozen=True)
class RunStart:
    """What a command is to write and say as it takes its folder up."""

    record: RunRecord
    changes: Sequence[Difference] = ()  # since the run was last there
    templates: Mapping[str, str] = field(default_factory=dict)  # of the templates, by their files' names
    messages: Sequence[LogMessage] = ()
    weight_shapes: Mapping[Role, Sizes] = field(default_factory=dict)  # that a role with another model would train

    def record_after(self, step: int) -> RunRecord:
        """Return the record with the new changes. If the run has gone back, the later ones now apply from here too."""
        earlier = (replace(change, after_step=min(step, change.after_step)) for change in self.record.changes)
        changes = [*earlier, *(Change(step, new.text, new.key) for new in self.changes)]
        stages = [replace(stage, last_step=min(step, stage.last_step)) for stage in self.record.earlier_stages]
        return replace(self.record, changes=changes, earlier_stages=stages)

    def write_run_metadata(self, after_step: int, first_rank: bool = True) -> RunRecord:
        record = self.record_after(after_step)
        if first_rank:
            record.write()
            for name, text in self.templates.items():  # so that the trained models stay usable without the first files
                write_text(Path(record.config.run.dir, name), text)
            replay_log_messages(self.messages)
            for change in self.changes:
                warn("from step %d on, %s", after_step + 1, change.text)
        return record


def check_run_folder(config: Config, *outputs: str) -> None:
    """It must be a run's, or hold nothing that a run writes."""
    folder = Path(config.run.dir)
    written = [METRICS, SAMPLES, TRACE, WARNINGS, LAST_FAULT, BEST, PROFILE, "snapshots", "eval", *config.roles]
    written = [*(outputs or written), *(template_copy(folder, role).name for role in config.roles)]
    if (folder / RECORD).exists():
        read_record(folder)  # it may be another program's
    check_folder(folder, "run.dir", *(() if (folder / RECORD).exists() else [*written, "checkpoints"]))
    for path in (*(folder / name for name in (*written, "logs", "lock", SAVED)), *folder.glob("logs/*")):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and the run would write through it: replace it with a copy")
    record = earlier_record(folder)
    if record and not CheckpointStore(folder).steps():
        reached = max((row["step"] for row in read_log(folder / METRICS)), default=0)
        every = record.config.checkpoint.every
        if any((folder / name).exists() for name in (SAVED, *ROLES)) or (every != "auto" and 0 < 2 * every < reached):
            raise InputError(
                f"{folder} holds a run that reached step {reached}, but its checkpoints are gone, and starting again "
                "would overwrite its results: restore them, or choose another run.dir"
            )


def resume(world: World, opening: RunStart) -> tuple[RunRecord, RunState]:
    """Return the run's record, and the state of its newest complete checkpoint."""
    config = opening.record.config
    folder = Path(config.run.dir)
    check_shared(folder, world)
    start = CheckpointStore(folder, config.run.timeout).newest_whole(world.gather, world.rank)
    if start.step > config.run.steps:
        raise InputError(f"run.steps = {config.run.steps}, but {folder} is already at step {start.step}: raise it")
    _require_fitting_weights(opening, start)
    trained = [role for role in ROLES if role in start.optimizer_steps or _trains(opening.record, role)]
    opening = replace(opening, record=replace(opening.record, trained=trained))
    start = replace(start, position=start.position or opening.record.position_after(start.step, None))
    if world.rank == 0:
        rewind(opening.record_after(start.step), start)
    record = opening.write_run_metadata(start.step, world.rank == 0)
    if world.rank == 0:
        log.info("%s; ranks: %d; writing to %s", record.paths, world.size, folder)
        if config.approximations:
            log.info("approximations, which depart from the paper's exact update: %s", "; ".join(config.approximations))
        if start.step:
            log.info("resuming after step %d of %d", start.step, config.run.steps)
    world.gather(None)
    return record, start


def _trains(record: RunRecord, role: Role) -> bool:
    return role in record.models and role in record.config.roles and not record.config.roles[role].frozen


def _require_fitting_weights(opening: RunStart, start: RunState) -> None:
    """Refuse a model that the checkpoint does not fit. A run from before 0.5 recorded no architecture to compare."""
    checkpoint = CheckpointStore(Path(opening.record.config.run.dir)).path(start.step)
    for role in opening.weight_shapes.keys() & start.optimizer_steps.keys():
        prefix = f"{role}/weights/"
        stored = {key.removeprefix(prefix): size for key, size in stored_shapes(checkpoint).items() if prefix in key}
        wanted = {name: size for name, size in opening.weight_shapes[role].items() if name in stored or name != _HEAD}
        if stored != wanted:
            raise InputError(
                f"{role}.model has another architecture than the {role} in {checkpoint}: put the earlier model back, "
                "or choose another run.dir"
            )


def load_samples_made_ahead(record: RunRecord, step: int) -> dict[int, Completion]:
    """Return what the step's checkpoint had sampled for later steps, unless the sampling has changed since."""
    if any(change.after_step == step and changes_sampling(change.key) for change in record.changes):
        return {}
    return read_samples(CheckpointStore(Path(record.config.run.dir)).path(step))


def rewind(record: RunRecord, start: RunState) -> None:
    """Set aside what came after the checkpoint, and what another run scored at its start.

    A line that was cut short is dropped, and rows that only the checkpoint holds are added.
    """
    step = start.step
    folder = Path(record.config.run.dir)
    if (folder / RECORD).exists() and not earlier_record(folder) and any(differences(read_record(folder), record)):
        step = -1
    CheckpointStore(folder).tidy(step)
    _set_aside_a_stale_best(record, step)
    for log_file in filter(Path.exists, (folder / METRICS, folder / SAMPLES, folder / WARNINGS)):
        later = json_lines(row for row in read_log(log_file) if row["step"] > step)
        if later:
            write_text(unused_path(log_file), later)
        write_text(log_file, json_lines(row for row in read_log(log_file) if row["step"] <= step))
    for name in start.unwritten_rows.keys() & {METRICS, SAMPLES, WARNINGS}:
        if not any(row["step"] == step for row in read_log(folder / name)):
            append_rows(folder / name, map(dict, start.unwritten_rows[name]))
    final_models = [(read_export_step(folder / role) or 0, folder / role) for role in ROLES if (folder / role).is_dir()]
    for at, path in (*by_step(folder / "eval").items(), *by_step(folder / "snapshots").items(), *final_models):
        if at > step:
            mark_superseded(path)
    if (folder / LAST_FAULT).exists():  # After an automatic restart nobody has read it, so the warnings keep it.
        warn("the last attempt ended early: %s", (folder / LAST_FAULT).read_text(encoding="utf-8").strip())
        (folder / LAST_FAULT).unlink()
    if (folder / TRACE).exists():
        repair_timeline(folder / TRACE)


def _set_aside_a_stale_best(record: RunRecord, step: int) -> None:
    """Set `best/` aside if its step is to be taken again, or if its score cannot be compared with those to come."""
    config = record.config
    best = Path(config.run.dir, BEST)
    found = read_json(best / "best.json")
    if not found:
        return
    summary = read_json(evaluation_folder(best.parent, found["step"]) / SUMMARY_FILE)
    earlier = read_record(best.parent)
    scored = asdict(earlier.config.eval) | summary.get("settings", {})
    changed = [f"eval.{key}" for key in _SCORING if scored[key] != getattr(config.eval, key)]
    changed += ["checkpoint.best"] * (found["figure"] != config.checkpoint.best)
    changed += [change.key for change in record.changes[len(earlier.changes) :] if change.key.startswith("grading.")]
    if found["step"] > step or (changed and config.checkpoint.best):
        aside = mark_superseded(best)
        cause = (
            f"the run goes back before step {found['step']}" if found["step"] > step else f"{changed[0]} has changed"
        )
        warn("%s is now %s, since %s; the best is chosen anew from here on", best, aside, cause)
