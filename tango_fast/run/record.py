"""run.json: what a run says of itself, and what a resume may change. docs/checkpoints.md has the rules."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from tango_fast.config import ROLES, VERSION, Command, Config, Role
from tango_fast.errors import Fault, InputError, first_line
from tango_fast.run.folder import RECORD, WARNINGS
from tango_fast.run.identity import Contents
from tango_fast.run.migrate import from_format_1
from tango_fast.run.store import CheckpointStore
from tango_fast.runtime.files import write_json
from tango_fast.runtime.functions import FunctionPrint

FORMAT = 2
# A model, a template and a function count by their contents, so they may move. The others change no update.
_FREE = {"model", "template", "trust_remote_code", "advantage", "mode", "split", "max_batches"}
_FREE |= {"micro_batch_tokens", "recompute_layers", "cache_gib", "mean_response_tokens", "step_style", "verdict"}
_UNBIASED = {
    f"algorithm.{key}" for key in ("verify_share", "verify_by_alpha", "zero_advantage_share", "reference_share")
}
_TABLES = {"train": ("algorithm", "schedule"), "sft": ("sft",), "distill": ()}


@dataclass(frozen=True)
class Change:
    after_step: int
    change: str


@dataclass(frozen=True)
class Identity:
    contents: Mapping[str, Contents]
    functions: Mapping[str, FunctionPrint]


@dataclass(frozen=True)
class RunRecord:
    command: Command
    config: Config  # with the planner's choices, and no secrets
    identity: Identity
    models: Mapping[Role, str]  # the folders that the roles started from
    paths: str = ""  # the engine, kernels and attention in use, for a reader
    dtype: Literal["float32", "bfloat16"] = "float32"
    ranks: int = 1
    changes: Sequence[Change] = ()
    fault: Fault | None = None  # why it stopped itself, until it is resumed
    version: str = VERSION

    def write(self) -> None:
        write_json(Path(self.config.run.dir, RECORD), {"format": FORMAT, **asdict(self), "trades": self.config.trades})

    def same_files(self, was: Contents, now: Contents) -> bool:
        """As far as can be told. Where there are no files to ask, another version's reader may be the cause."""
        return was.as_stored == now.as_stored if was.as_stored and now.as_stored else self.version != VERSION


class Difference(NamedTuple):
    text: str
    verdict: Literal["told", "rate", "refused"] = "refused"  # a learning rate needs run.allow_lr_change


def read_record(folder: Path) -> RunRecord:
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder / RECORD} has format {stored['format']}, newer than {FORMAT}: upgrade tango-fast"
            )
        return TypeAdapter(RunRecord).validate_python(
            from_format_1(stored, folder) if stored["format"] == 1 else stored
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / RECORD} cannot be read ({first_line(error)}): give a run's folder, or restore it"
        ) from None


def earlier_record(folder: Path) -> RunRecord | None:
    """Of the run that the folder holds. One that stopped before it had finished a step has nothing to keep."""
    logged = any(path.stat().st_size for path in folder.glob("*.jsonl") if path.name != WARNINGS)
    saved = CheckpointStore(folder).steps() or any((folder / role).is_dir() for role in ROLES)
    return read_record(folder) if (folder / RECORD).exists() and (logged or saved) else None


def allowed_changes(earlier: RunRecord, now: RunRecord) -> list[str]:
    """What the resumed run is to say and record. Any other change is refused."""
    found = list(differences(earlier, now))
    allowed = ("told", "rate") if now.config.run.allow_lr_change else ("told",)
    refused = [each for each in found if each.verdict not in allowed]
    if refused:
        flag = ", or add --allow-lr-change" * all(each.verdict == "rate" for each in refused)
        raise InputError(
            f"{now.config.run.dir} holds a run in which {'; '.join(each.text for each in refused)}: put that "
            f"back{flag}, or choose another run.dir"
        )
    upgrade = (
        f"version {VERSION} takes over from {earlier.version}, with its own readers and defaults; see CHANGELOG.md"
    )
    return [upgrade] * (earlier.version != VERSION) + [each.text for each in found]


def differences(earlier: RunRecord, now: RunRecord) -> Iterator[Difference]:
    if earlier.command != now.command:
        yield Difference(f"the command was {earlier.command!r} and is now {now.command!r}")
        return
    before = _settings(earlier)
    for key, value in _settings(now).items():
        if before.get(key, value) != value:
            text = f"{key} was {before[key]!r} and is now {value!r}"
            if key.endswith((".lr", ".lr_schedule", ".lr_warmup")):
                yield Difference(text, "rate")
            else:  # a teacher's answers each stand alone, so its lengths may be mended
                told = key in _UNBIASED or (now.command == "distill" and key.endswith("_tokens"))
                yield Difference(text, "told" if told else "refused")
    for key, contents in now.identity.contents.items():
        was = earlier.identity.contents.get(key, contents)
        if was.as_read != contents.as_read and earlier.same_files(was, contents):
            yield Difference(
                f"{key} is read otherwise: it gave {was.as_read}, and now gives {contents.as_read}", "told"
            )
        elif was.as_read != contents.as_read:
            yield Difference(f"{key} was {was.as_read!r} and is now {contents.as_read!r}")
    for key in sorted({*earlier.identity.functions, *now.identity.functions}):
        old, new = (each.identity.functions.get(key, FunctionPrint()) for each in (earlier, now))
        yield from _function_differences(key, old, new, to_mend=bool(earlier.fault and earlier.fault.function == key))


def _settings(record: RunRecord) -> dict[str, object]:
    config = record.config
    found: dict[str, object] = {"run.seed": config.run.seed, "engine.fp8": config.engine.fp8}
    found["generator.step_style"] = (
        "your own" if "generator.step_style" in config.functions else config.generator.step_style
    )
    found["data.weights"] = config.data.weights
    for table in (*_TABLES[record.command], *(record.models or [config.distill.role])):
        found |= {f"{table}.{key}": value for key, value in asdict(getattr(config, table)).items() if key not in _FREE}
    if record.command == "train":  # serial and overlap give the same update
        found["schedule.max_staleness"] = config.schedule.async_staleness
        found["verifier.enabled"] = config.verifier.enabled
        found["algorithm.loss"] = "your own" if "algorithm.loss" in config.functions else config.algorithm.loss
    if record.command == "distill":
        found["distill.role"] = config.distill.role
        found["the teacher"] = config.roles[config.distill.role].model if config.distill.endpoint else ""
    return json.loads(json.dumps(found, default=str))  # as it is stored


def _function_differences(key: str, was: FunctionPrint, now: FunctionPrint, to_mend: bool) -> Iterator[Difference]:
    """Another value may be only a clock's or a counter's, so it is allowed."""
    rewritten = was.name != now.name or (was.code and now.code and was.code != now.code)
    if rewritten and to_mend:
        yield Difference(f"{key} is mended", "told")
    elif rewritten:
        yield Difference(
            f"{key} had other code" if was.name == now.name else f"{key} was {was.name!r} and is now {now.name!r}"
        )
    elif any(now.values.get(name, value) != value for name, value in was.values.items()):
        for name in (name for name, value in was.values.items() if now.values.get(name, value) != value):
            yield Difference(f"in {key}, {name} was {was.values[name]} and is now {now.values[name]}", "told")
    elif was.file and was.file != now.file:
        yield Difference(f"the file of {key} has changed around it", "told")
