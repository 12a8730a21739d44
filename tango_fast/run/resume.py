"""Takes a run's folder up, new or not. Nothing in it changes until the run is known to be able to go on."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from tango_fast.config import ROLES, Config
from tango_fast.errors import InputError, Note, log, show, warn
from tango_fast.evaluation.figures import SUMMARY
from tango_fast.run.folder import (
    BEST,
    LAST_FAULT,
    METRICS,
    PROFILE,
    RECORD,
    REWARD,
    SAMPLES,
    TRACE,
    WARNINGS,
    by_step,
    check_folder,
    check_shared,
    evaluation_folder,
    read_log,
    template_copy,
)
from tango_fast.run.record import Change, RunRecord, differences, earlier_record, read_record
from tango_fast.run.store import SAVED, CheckpointStore, RunState
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import json_lines, read_json, set_aside, unused, write_text
from tango_fast.runtime.trace import mend_timeline

_SCORING = ("limit", "greedy", "samples", "votes", "temperature")  # the eval keys that change what a figure means


@dataclass(frozen=True)
class Opening:
    """What a command is to write and say as it takes its folder up."""

    record: RunRecord
    changes: Sequence[str] = ()  # since the run was last there
    copies: Mapping[str, str] = field(default_factory=dict)  # of the templates and the reward, by their files' names
    notes: Sequence[Note] = ()

    def made(self, after_step: int, first_rank: bool = True) -> RunRecord:
        record = replace(
            self.record, changes=[*self.record.changes, *(Change(after_step, each) for each in self.changes)]
        )
        if first_rank:
            record.write()
            for name, text in self.copies.items():  # so that the trained models stay usable without the first files
                write_text(Path(record.config.run.dir, name), text)
            show(self.notes)
            for change in self.changes:
                warn("from step %d on, %s", after_step + 1, change)
        return record


def check_run_folder(config: Config, *outputs: str) -> None:
    """It must be a run's, or hold nothing that a run writes."""
    folder = Path(config.run.dir)
    written = [METRICS, SAMPLES, TRACE, WARNINGS, REWARD, LAST_FAULT, BEST, PROFILE, "snapshots", "eval", *config.roles]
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


def resume(world: World, opening: Opening) -> tuple[RunRecord, RunState]:
    """From the newest whole checkpoint."""
    config = opening.record.config
    folder = Path(config.run.dir)
    check_shared(folder, world)
    start = CheckpointStore(folder, config.run.timeout).newest_whole(world.gather, world.rank)
    if start.step > config.run.steps:
        raise InputError(f"run.steps = {config.run.steps}, but {folder} is already at step {start.step}: raise it")
    if world.rank == 0:
        rewind(opening.record, start.step)
    record = opening.made(start.step, world.rank == 0)
    if world.rank == 0:
        log.info("%s; ranks: %d; writing to %s", record.paths, world.size, folder)
        if config.trades:
            log.info("trades, which depart from the paper's exact update: %s", "; ".join(config.trades))
        if start.step:
            log.info("resuming after step %d of %d", start.step, config.run.steps)
    world.gather(None)
    return record, start


def rewind(record: RunRecord, step: int) -> None:
    """Set aside what came after this step, and what another run scored at its start. A line cut short is dropped."""
    folder = Path(record.config.run.dir)
    if (folder / RECORD).exists() and not earlier_record(folder) and any(differences(read_record(folder), record)):
        step = -1
    CheckpointStore(folder).tidy(step)
    _set_aside_a_stale_best(record.config, step)
    for log_file in filter(Path.exists, (folder / METRICS, folder / SAMPLES, folder / WARNINGS)):
        later = json_lines(row for row in read_log(log_file) if row["step"] > step)
        if later:
            write_text(unused(log_file), later)
        write_text(log_file, json_lines(row for row in read_log(log_file) if row["step"] <= step))
    for at, path in (*by_step(folder / "eval").items(), *by_step(folder / "snapshots").items()):
        if at > step:
            set_aside(path)
    if (folder / LAST_FAULT).exists():  # After an automatic restart nobody has read it, so the warnings keep it.
        warn("the last attempt ended early: %s", (folder / LAST_FAULT).read_text(encoding="utf-8").strip())
        (folder / LAST_FAULT).unlink()
    if (folder / TRACE).exists():
        mend_timeline(folder / TRACE)


def _set_aside_a_stale_best(config: Config, step: int) -> None:
    """One from a step that is to be taken again, or whose score cannot be compared with those to come."""
    best = Path(config.run.dir, BEST)
    found = read_json(best / "best.json")
    if not found:
        return
    summary = read_json(evaluation_folder(best.parent, found["step"]) / SUMMARY)
    scored = asdict(read_record(best.parent).config.eval) | summary.get("settings", {})
    changed = [f"eval.{key}" for key in _SCORING if scored[key] != getattr(config.eval, key)]
    changed += ["checkpoint.best"] * (found["figure"] != config.checkpoint.best)
    if found["step"] > step or (changed and config.checkpoint.best):
        aside = set_aside(best)
        cause = (
            f"the run goes back before step {found['step']}" if found["step"] > step else f"{changed[0]} has changed"
        )
        warn("%s is now %s, since %s; the best is chosen anew from here on", best, aside, cause)
