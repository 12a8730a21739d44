"""A run's folder: who holds it, what it says of itself, and taking it up again."""

import ast
import errno
import fcntl
import itertools
import json
import logging
import os
import re
import secrets
import shutil
import textwrap
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tango_fast.checkpoint.identity import compare_functions, differences
from tango_fast.checkpoint.store import SAVED, CheckpointStore
from tango_fast.config import ROLES, Config, EvalConfig
from tango_fast.errors import InputError, first_line
from tango_fast.runtime.distributed import World
from tango_fast.runtime.files import write_text
from tango_fast.runtime.trace import mend_timeline

log = logging.getLogger(__name__)

FORMAT = 1
RECORD = "run.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TRACE = "trace.json"
REWARD = "reward-source.py"
WARNINGS = "warnings.jsonl"
BEST = "best"
LAST_FAULT = "last-fault.txt"  # why the run stopped itself, until it is resumed
_SCORING = ("limit", "greedy", "samples", "votes", "temperature")  # the eval keys that change what a figure means
_VISIBLE_SECONDS = 90  # NFS remembers for up to 60 that a file or folder is missing


def template_copy(folder: Path, role: str) -> Path:
    return folder / f"{role}-template.txt"


def check_folder(folder: Path, key: str, *outputs: str) -> None:
    """Refuse a folder that cannot be written, or in which results would be overwritten."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{key} = {str(folder)!r}: {existing} is not a writable folder; choose another")
    for name in outputs:
        if (folder / name).exists():
            raise InputError(f"{key} = {str(folder)!r} already holds {name}: choose another folder, or remove it")


def check_empty(out: Path) -> None:
    check_folder(out, "--out", *(path.name for path in out.glob("*")))


def check_run_folder(config: Config) -> None:
    """It must be a run's, or hold nothing that a run writes."""
    folder = Path(config.run.dir)
    foreign = (
        ()
        if (folder / RECORD).exists()
        else (METRICS, SAMPLES, TRACE, BEST, "snapshots", "checkpoints", "eval", *config.roles)
    )
    check_folder(folder, "run.dir", *foreign)
    record = earlier_record(folder)
    if record and not CheckpointStore(folder).steps():
        reached = max((row["step"] for row in read_log(folder / METRICS)), default=0)
        every = record["config"]["checkpoint"]["every"]  # version 0.1 left no mark of having saved
        if any((folder / name).exists() for name in (SAVED, *ROLES)) or 0 < 2 * every < reached:
            raise InputError(
                f"{folder} holds a run that reached step {reached}, but its checkpoints are gone, and starting again "
                "would overwrite its results: restore them, or choose another run.dir"
            )


def check_room(config: Config, checkpoint: float, models: float) -> None:
    """For these many bytes. A new checkpoint is whole before the one before it goes, so there may be two."""
    folder = Path(config.run.dir).absolute()
    every = config.checkpoint.every
    steps = CheckpointStore(folder).steps()
    if steps and steps[0] >= config.run.steps:
        return
    needed = checkpoint * max(0, (2 if steps or 0 < every < config.run.steps else 1) - len(steps))
    apart = config.checkpoint.snapshots or config.run.steps + 1
    snapshots = config.run.steps // apart - max(steps, default=0) // apart
    needed += models * (1 + snapshots + bool(config.checkpoint.best))
    free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
    if needed > free:
        raise InputError(
            f"run.dir = {config.run.dir!r} has {free / 2**30:.3g} GiB free, but its checkpoints and models need "
            f"{needed / 2**30:.3g}: free some space, keep fewer snapshots, or choose another run.dir"
        )


def read_record(folder: Path) -> dict[str, Any]:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        written = record["format"]
        _ = (record["config"].items(), record["identity"].items(), record["models"].items())
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / RECORD} cannot be read ({first_line(error)}): give a run's folder, or restore it"
        ) from None
    if written != FORMAT:
        raise InputError(f"{folder / RECORD} has format {written}, newer than {FORMAT}: upgrade tango-fast")
    return record


def earlier_record(folder: Path) -> dict[str, Any] | None:
    """Of the run that the folder holds. One that stopped before it had finished a step has nothing to keep."""
    logged = any(path.stat().st_size for path in folder.glob("*.jsonl") if path.name != WARNINGS) or any(
        (folder / role).is_dir() for role in ROLES
    )
    return read_record(folder) if (folder / RECORD).exists() and (logged or CheckpointStore(folder).steps()) else None


def check_same_run(config: Config, identity: dict[str, Any], reward_text: str = "") -> list[str]:
    """Returns the changes that are allowed: to the user's functions, and with `run.allow_lr_change` to the rates."""
    folder = Path(config.run.dir)
    record = earlier_record(folder)
    if not record:
        return []
    functions = compare_functions(record["identity"], identity, _text(folder / LAST_FAULT))
    if reward_text and _same_but_for_comments(_text(folder / REWARD), reward_text):  # all that version 0.2 can tell
        functions.settled.add("the reward")
    compared = {key: value for key, value in identity.items() if key not in functions.settled}
    changes = functions.refused + differences(record["identity"], compared)
    of_rates = [change for change in changes if re.match(r"\w+\.lr(_schedule|_warmup)? was", change)]
    refused = [change for change in changes if not (change in of_rates and config.run.allow_lr_change)]
    if refused:
        flag = ", or add --allow-lr-change" if refused == of_rates else ""
        raise InputError(
            f"{folder} holds a run in which {'; '.join(refused)}: put that back{flag}, or choose another run.dir"
        )
    return of_rates + functions.allowed


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.exists() else ""


def _same_but_for_comments(first: str, second: str) -> bool:
    with suppress(SyntaxError):  # as a lambda's line may be
        return ast.dump(ast.parse(textwrap.dedent(first))) == ast.dump(ast.parse(textwrap.dedent(second)))
    return False


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """The kernel lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(f"another run is using {folder}: stop it, or choose another run.dir") from None
            log.warning("%s cannot be locked (%s), so see to it that no other run uses it", folder, error.strerror)
        yield


def check_shared(folder: Path, world: World) -> None:
    """Shards on the nodes' own disks would never make a whole checkpoint."""
    mark = folder / f"shared-{world.gather(secrets.token_hex(8))[0]}"
    if world.rank == 0:
        mark.touch()
    world.gather(None)
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        for each in (folder.parent, folder):  # reading a folder makes NFS look again
            with suppress(OSError):
                os.listdir(each)
    seen = world.gather(mark.exists())
    if world.rank == 0:
        mark.unlink()
    if not all(seen):
        raise InputError(
            f"rank {seen.index(False)} does not see rank 0's {folder}: put run.dir on a shared file system"
        )


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows of a file that may be absent, cut short, or still growing."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                row = json.loads(line)
                if isinstance(row["step"], int):
                    yield row


def evaluation_folder(folder: Path, step: int) -> Path:
    return folder / "eval" / f"step-{step:06d}"


def snapshot_folder(folder: Path, step: int) -> Path:
    return folder / "snapshots" / f"step-{step:06d}"


def evaluations(folder: Path) -> dict[int, Path]:
    """The finished ones, by step."""
    return _by_step(folder / "eval")


def _by_step(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in sorted(folder.glob("step-*")) if path.name[5:].isdecimal()}


def new_folder(kind: str) -> Path:
    numbered = (Path(f"runs/{kind}-{n}") for n in itertools.count(1))
    return next(path for path in numbered if not path.exists())


def rewind(config: Config, step: int, identity: Mapping[str, Any]) -> None:
    """Forget what was logged after this step, a line cut short included, and what another run scored at its start."""
    folder = Path(config.run.dir)
    if (
        (folder / RECORD).exists()
        and not earlier_record(folder)
        and differences(read_record(folder)["identity"], identity)
    ):
        step = -1
    CheckpointStore(folder).tidy(step)
    for log_file in filter(Path.exists, (folder / METRICS, folder / SAMPLES, folder / WARNINGS)):
        write_text(log_file, "".join(json.dumps(row) + "\n" for row in read_log(log_file) if row["step"] <= step))
    for at, path in (*evaluations(folder).items(), *_by_step(folder / "snapshots").items()):
        if at > step:
            shutil.rmtree(path)
    _set_aside_a_stale_best(config, step)
    (folder / LAST_FAULT).unlink(missing_ok=True)
    if (folder / TRACE).exists():
        mend_timeline(folder / TRACE)


def _set_aside_a_stale_best(config: Config, step: int) -> None:
    """One from a step that is to be taken again, or whose score cannot be compared with those to come."""
    best = Path(config.run.dir, BEST)
    if not (best / "best.json").exists():
        return
    found = json.loads((best / "best.json").read_bytes())
    summary = evaluation_folder(best.parent, found["step"]) / "summary.json"
    scored = (
        json.loads(summary.read_bytes())["settings"] if summary.exists() else read_record(best.parent)["config"]["eval"]
    )
    changed = [
        f"eval.{key}" for key in _SCORING if scored.get(key, getattr(EvalConfig, key)) != getattr(config.eval, key)
    ]
    if found["step"] > step or (changed and config.checkpoint.best):
        aside = best.with_name(f"{BEST}-superseded")
        shutil.rmtree(aside, ignore_errors=True)
        best.rename(aside)
        cause = (
            f"the run goes back before step {found['step']}" if found["step"] > step else f"{changed[0]} has changed"
        )
        log.warning("warning: %s is now %s, since %s; the best is chosen anew from here on", best, aside, cause)
