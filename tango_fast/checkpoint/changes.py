"""Compares a run with the command that resumes it. docs/checkpoints.md has the rules."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from tango_fast.algorithm.schedule import lr_at, plan_step
from tango_fast.checkpoint.record import RunRecord
from tango_fast.checkpoint.store import CheckpointStore
from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import VERSION, Command, Config
from tango_fast.data.store import SourceRecord
from tango_fast.errors import InputError
from tango_fast.runtime import restarts
from tango_fast.runtime.fingerprints import FunctionFingerprint

# A model, a template and a function are compared by their contents, so they may move.
_BY_CONTENTS = {"model", "template", "advantage", "step_style", "verdict"}
_CHANGE_NO_UPDATE = {"trust_remote_code", "mode", "split", "max_batches", "mean_response_tokens"}
_CHANGE_NO_UPDATE |= {"micro_batch_tokens", "recompute_layers", "cache_gib"}
_UNBIASED = {
    f"algorithm.{key}" for key in ("verify_share", "verify_by_alpha", "zero_advantage_share", "reference_share")
}
_LEARNING_RATE = (".lr", ".lr_schedule", ".lr_warmup")
_TABLES = {Command.TRAIN: ("algorithm", "schedule"), Command.SFT: ("sft",), Command.DISTILL: ()}


class Rule(Enum):
    """What a resume does about a difference. An automatic restart refuses all of them."""

    ALLOW = auto()
    ALLOW_AND_RECORD = auto()
    NEEDS_ALLOW_LR_CHANGE = auto()
    NEEDS_ALLOW_CHANGES = auto()
    REFUSE = auto()


class Difference(NamedTuple):
    key: str
    text: str
    rule: Rule = Rule.NEEDS_ALLOW_CHANGES


def changes_sampling(key: str) -> bool:
    """Return whether a change to this key makes samples from before it unfit to train on."""
    concerns_engines = any(word in key for word in ("generator", "verifier", "schedule.", "engine."))
    return concerns_engines and not key.endswith((*_LEARNING_RATE, ".step_style", ".verdict"))


def accepted_changes(earlier: RunRecord, now: RunRecord, reward: Hook) -> list[Difference]:
    """Return the changes that the resumed run is to record, or refuse those that the user has not allowed."""
    run = now.config.run
    found = list(differences(earlier, now, reward))

    def refuse(refused: Sequence[Difference], remedy: str) -> None:
        if refused:
            raise InputError(f"{run.dir} holds a run in which {'; '.join(change.text for change in refused)}: {remedy}")

    impossible = [change for change in found if change.rule is Rule.REFUSE]
    refuse(impossible, "it cannot go on like that, so put that back, or choose another run.dir")
    if restarts.is_automatic_restart():
        refuse(found, "an automatic restart accepts no changes, so put that back, or start the job again yourself")
    allowed = {Rule.ALLOW, Rule.ALLOW_AND_RECORD, *([Rule.NEEDS_ALLOW_LR_CHANGE] if run.allow_lr_change else [])}
    unconfirmed = [change for change in found if change.rule not in allowed and not run.allow_changes]
    only_rates = all(change.rule is Rule.NEEDS_ALLOW_LR_CHANGE for change in unconfirmed)
    flag = "--allow-lr-change or --allow-changes" if only_rates else "--allow-changes"
    refuse(unconfirmed, f"put that back, add {flag} to go on with it, or choose another run.dir")
    recorded = [change for change in found if change.rule is not Rule.ALLOW]
    if earlier.version == VERSION:
        return recorded
    upgrade = f"version {VERSION} takes over from {earlier.version}; see CHANGELOG.md"
    return [Difference("version", upgrade, Rule.ALLOW_AND_RECORD), *recorded]


def differences(earlier: RunRecord, now: RunRecord, reward: Hook = Hooks.reward) -> Iterator[Difference]:
    if earlier.command != now.command:
        yield _changed("the command", earlier.command.value, now.command.value, Rule.REFUSE)
        return
    yield from _setting_differences(earlier, now)
    yield from _length_differences(earlier, now, reward.takes("steps"))
    yield from _data_differences(earlier, now, reward.takes("data_source"))
    for key, contents in now.identity.contents.items():
        if key != "data.train" and earlier.identity.contents.get(key, contents) != contents:
            yield _changed(key, earlier.identity.contents[key], contents)
    for role in earlier.trained:
        was, architecture = (record.identity.architectures.get(role) for record in (earlier, now))
        is_same_model = earlier.identity.contents[f"{role}.model"] == now.identity.contents.get(f"{role}.model")
        if was and architecture and was != architecture and not is_same_model:
            yield _changed(f"the architecture of {role}.model", was, architecture, Rule.REFUSE)
    yield from _function_differences(earlier, now)


def _function_differences(earlier: RunRecord, now: RunRecord) -> Iterator[Difference]:
    """Yield the changed functions. Fixing the one that stopped the run may also change code that another shares."""
    stopped = earlier.fault.function if earlier.fault else ""
    fixed = now.identity.functions.get(stopped, FunctionFingerprint())
    for key in sorted({*earlier.identity.functions, *now.identity.functions}):
        old, new = (record.identity.functions.get(key, FunctionFingerprint()) for record in (earlier, now))
        changed = new.changes_since(old)
        is_shared = old.name == new.name and all(new.parts.get(part, "") == fixed.parts.get(part) for part in changed)
        rule = Rule.ALLOW_AND_RECORD if key == stopped or is_shared else Rule.NEEDS_ALLOW_CHANGES
        if old.name != new.name:
            yield _changed(key, old.name, new.name, rule)
        elif changed:
            yield Difference(key, f"the code of {key} has changed, in {', '.join(changed)}", rule)


def _changed(key: str, was: object, now: object, rule: Rule = Rule.NEEDS_ALLOW_CHANGES) -> Difference:
    return Difference(key, f"{key} was {was!r} and is now {now!r}", rule)


def _setting_differences(earlier: RunRecord, now: RunRecord) -> Iterator[Difference]:
    fixed = {
        "sft.role",
        "distill.role",
        *(f"{role}.{key}" for role in earlier.trained for key in ("lora_rank", "kind")),
    }
    before = _settings(earlier)
    for key, value in _settings(now).items():
        if before.get(key, value) == value:
            continue
        rule = Rule.NEEDS_ALLOW_CHANGES
        if key in fixed:
            rule = Rule.REFUSE
        elif key.endswith(_LEARNING_RATE):
            rule = Rule.NEEDS_ALLOW_LR_CHANGE
        elif key in _UNBIASED or (
            now.command is Command.DISTILL and key.endswith("_tokens")
        ):  # Each answer stands alone.
            rule = Rule.ALLOW_AND_RECORD
        yield _changed(key, before[key], value, rule)


def _settings(record: RunRecord) -> dict[str, object]:
    """Return the settings that affect the command's result, as JSON stores them."""
    config = record.config
    found: dict[str, object] = {"run.seed": config.run.seed, "engine.fp8": config.engine.fp8}
    found["data.weights"] = config.data.weights
    for table in (*_TABLES[record.command], *(record.models or [config.distill.role])):
        own = asdict(getattr(config, table)).items()
        found |= {f"{table}.{key}": value for key, value in own if key not in _BY_CONTENTS | _CHANGE_NO_UPDATE}
    found["generator.step_style"] = config.generator.step_style
    if record.command is not Command.SFT:
        found["grading.tolerance"] = config.grading.tolerance
    if record.command is Command.TRAIN:  # Serial and overlap mode give the same update.
        found["schedule.max_staleness"] = config.schedule.async_staleness
        found["verifier.enabled"] = config.verifier.enabled
    if record.command is Command.DISTILL:
        found["distill.role"] = config.distill.role
        found["the teacher"] = config.roles[config.distill.role].model if config.distill.endpoint else ""
    found |= dict.fromkeys(found.keys() & config.hooks.named.keys(), "your own")
    return json.loads(json.dumps(found, default=str))


def _length_differences(earlier: RunRecord, now: RunRecord, own_step_rewards: bool) -> Iterator[Difference]:
    """Yield a change of `run.steps`. Lowering it needs consent if that makes a schedule decay sooner."""
    was, steps = (record.config.run.steps for record in (earlier, now))
    if was == steps or now.command is Command.DISTILL:
        return
    done = max(CheckpointStore(Path(now.config.run.dir)).steps(), default=0)
    remaining = range(done + 1, steps + 1) if steps < was else ()

    def schedules(config: Config) -> dict[str, object]:
        if now.command is Command.SFT:
            return {"the learning rate": [step / config.run.steps for step in remaining]}
        return {
            "α (algorithm.alpha)": [plan_step(config, step, own_step_rewards).alpha for step in remaining],
            "the learning rate": [lr_at(config, role, step) for step in remaining for role in config.roles],
        }

    before = schedules(now.config.with_overrides({"run.steps": was}))
    decaying = " and ".join(name for name, values in schedules(now.config).items() if values != before[name])
    text = f"run.steps was {was} and is now {steps}"
    if decaying:
        yield Difference("run.steps", f"{text}, which makes {decaying} decay sooner")
    else:
        yield Difference("run.steps", text, Rule.ALLOW)


def _data_differences(earlier: RunRecord, now: RunRecord, reward_reads_names: bool) -> Iterator[Difference]:
    was, contents = (record.identity.contents["data.train"] for record in (earlier, now))
    old, new = (record.identity.sources for record in (earlier, now))
    pairs = list(zip(old, new, strict=True)) if len(old) == len(new) else []
    changed = [source.name for before, source in pairs if not source.has_rows_of(before)]
    if was != contents and (changed or not pairs):
        where = f", with other rows in {', '.join(changed)}" if changed else ""
        yield Difference("data.train", f"data.train was {was!r} and is now {contents!r}{where}")
    elif old and _listed(old) != _listed(new) and (reward_reads_names or len(old) + len(new) > 2):
        is_redrawn = now.config.data.weights and (changed or not pairs)
        rule = Rule.NEEDS_ALLOW_CHANGES if reward_reads_names or is_redrawn else Rule.ALLOW_AND_RECORD
        yield Difference(
            "data.train", f"the sources of data.train were {_listed(old)} and are now {_listed(new)}", rule
        )


def _listed(sources: Sequence[SourceRecord]) -> str:
    return ", ".join(f"{source.name} ({source.problems} problems)" for source in sources)
