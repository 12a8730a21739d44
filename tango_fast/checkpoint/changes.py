"""Compares a saved run with the command that resumes it. docs/checkpoints.md lists what may change."""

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

# These settings name a model, a template or a function. Its contents are compared instead, so its file may move.
_COMPARED_BY_CONTENTS = {"model", "template", "advantage", "step_style", "verdict", "reward"}
# These settings do not affect what an update computes.
_IGNORED = {"trust_remote_code", "mode", "split", "max_batches", "mean_response_tokens"}
_IGNORED |= {"micro_batch_tokens", "recompute_layers", "cache_gib"}
# These approximations leave the expected gradient as it is.
_UNBIASED = {
    f"algorithm.{key}"
    for key in ("verify_share", "verify_by_alpha", "zero_advantage_share", "reference_share", "vocab_share")
}
_LEARNING_RATE = (".lr", ".lr_schedule", ".lr_warmup")
_TABLES = {Command.TRAIN: ("algorithm", "schedule"), Command.SFT: ("sft",), Command.DISTILL: ()}


class Rule(Enum):
    """What a resume does about a difference. An automatic restart refuses a difference whatever its rule."""

    ALLOW = auto()
    ALLOW_AND_RECORD = auto()
    NEEDS_ALLOW_LR_CHANGE = auto()
    NEEDS_ALLOW_CHANGES = auto()
    REFUSE = auto()


class Difference(NamedTuple):
    """A change since the run was saved: the key that changed, a description for the user, and the rule for it."""

    key: str
    text: str
    rule: Rule = Rule.NEEDS_ALLOW_CHANGES


def changes_sampling(key: str) -> bool:
    """Return whether changing this key invalidates the samples that were generated before the change."""
    concerns_engines = any(word in key for word in ("generator", "verifier", "schedule.", "engine."))
    return concerns_engines and not key.endswith((*_LEARNING_RATE, ".step_style", ".verdict", ".reward", ".kl_coef"))


def accepted_changes(earlier: RunRecord, now: RunRecord, reward: Hook, is_new_branch: bool = False) -> list[Difference]:
    """Return the changes that the resumed run must record. Raise `InputError` for any that are not allowed.

    A new branch is compared with its parent, and accepts whatever `--allow-changes` would.
    """
    run = now.config.run
    changes = list(find_differences(earlier, now, reward))
    holder = f"run.branch_from = {run.branch_from!r} is of" if is_new_branch else f"{run.dir} holds"

    def refuse(refused: Sequence[Difference], remedy: str) -> None:
        if refused:
            raise InputError(f"{holder} a run in which {'; '.join(change.text for change in refused)}: {remedy}")

    impossible = [change for change in changes if change.rule is Rule.REFUSE]
    if is_new_branch:
        refuse(impossible, "a branch cannot make such a change, so undo it, or start from `tango-fast export`'s model")
    refuse(impossible, "a run cannot be resumed with such a change, so undo it, or choose another run.dir")
    if restarts.is_automatic_restart() and not is_new_branch:
        refuse(changes, "an automatic restart accepts no changes, so undo that, or start the job again yourself")
    allowed = {Rule.ALLOW, Rule.ALLOW_AND_RECORD}
    if run.allow_lr_change:
        allowed.add(Rule.NEEDS_ALLOW_LR_CHANGE)
    unconfirmed = [
        change for change in changes if change.rule not in allowed and not (run.allow_changes or is_new_branch)
    ]
    only_lr_changed = all(change.rule is Rule.NEEDS_ALLOW_LR_CHANGE for change in unconfirmed)
    flag = "--allow-lr-change or --allow-changes" if only_lr_changed else "--allow-changes"
    refuse(unconfirmed, f"undo that, add {flag} to resume with the change, or choose another run.dir")
    recorded = [change for change in changes if change.rule is not Rule.ALLOW]
    if earlier.version == VERSION:
        return recorded
    upgrade = f"version {VERSION} takes over from {earlier.version}; see CHANGELOG.md"
    return [Difference("version", upgrade, Rule.ALLOW_AND_RECORD), *recorded]


def find_differences(earlier: RunRecord, now: RunRecord, reward: Hook = Hooks.reward) -> Iterator[Difference]:
    """Yield every difference between two records in their settings, data, templates, models and functions.

    `reward` is the new run's reward function. Its parameters decide whether α and the data sources' names matter.
    """
    if earlier.command != now.command:
        yield _difference("the command", earlier.command.value, now.command.value, Rule.REFUSE)
        return
    yield from _compare_settings(earlier, now)
    yield from _compare_run_length(earlier, now, reward.takes("steps"))
    yield from _compare_data(earlier, now, reward.takes("data_source"))
    for key, contents in now.identity.contents.items():
        if key != "data.train" and earlier.identity.contents.get(key, contents) != contents:
            yield _difference(key, earlier.identity.contents[key], contents)
    for role in earlier.trained:
        old, new = (record.identity.architectures.get(role) for record in (earlier, now))
        is_same_model = earlier.identity.contents[f"{role}.model"] == now.identity.contents.get(f"{role}.model")
        if old and new and old != new and not is_same_model:
            yield _difference(f"the architecture of {role}.model", old, new, Rule.REFUSE)
    yield from _compare_functions(earlier, now)


def _difference(key: str, old: object, new: object, rule: Rule = Rule.NEEDS_ALLOW_CHANGES) -> Difference:
    return Difference(key, f"{key} was {old!r} and is now {new!r}", rule)


def _compare_functions(earlier: RunRecord, now: RunRecord) -> Iterator[Difference]:
    """Yield a difference for each of the user's functions that has changed.

    The function whose failure stopped the run may be fixed without a flag. The same goes for any other function whose
    only changes are in code that it shares with that one.
    """
    failed_key = earlier.fault.function if earlier.fault else ""
    fixed = now.identity.functions.get(failed_key, FunctionFingerprint())
    for key in sorted({*earlier.identity.functions, *now.identity.functions}):
        old, new = (record.identity.functions.get(key, FunctionFingerprint()) for record in (earlier, now))
        changed = new.changes_since(old)
        is_shared = old.name == new.name and all(new.parts.get(part, "") == fixed.parts.get(part) for part in changed)
        rule = Rule.ALLOW_AND_RECORD if key == failed_key or is_shared else Rule.NEEDS_ALLOW_CHANGES
        if old.name != new.name:
            yield _difference(key, old.name, new.name, rule)
        elif changed:
            yield Difference(key, f"the code of {key} has changed, in {', '.join(changed)}", rule)


def _compare_settings(earlier: RunRecord, now: RunRecord) -> Iterator[Difference]:
    """Yield a difference for each changed setting that affects the result, with the rule that applies to its key."""
    unchangeable = {f"{role}.{key}" for role in earlier.trained for key in ("lora_rank", "kind")}
    before = _relevant_settings(earlier)
    for key, value in _relevant_settings(now).items():
        if before.get(key, value) == value:
            continue
        # A teacher's length limits may change, because each of its answers is independent of the others.
        is_teacher_limit = now.command is Command.DISTILL and key.endswith("_tokens")
        rule = Rule.NEEDS_ALLOW_CHANGES
        if key in ("sft.role", "distill.role", *unchangeable):
            rule = Rule.REFUSE
        elif key.endswith(_LEARNING_RATE):
            rule = Rule.NEEDS_ALLOW_LR_CHANGE
        elif key in _UNBIASED or is_teacher_limit:
            rule = Rule.ALLOW_AND_RECORD
        yield _difference(key, before[key], value, rule)


def _relevant_settings(record: RunRecord) -> dict[str, object]:
    """Return the settings that affect the command's result, by dotted key, in the form in which JSON stores them."""
    config = record.config
    settings: dict[str, object] = {"run.seed": config.run.seed, "engine.fp8": config.engine.fp8}
    settings["data.weights"] = config.data.weights
    for table in (*_TABLES[record.command], *(record.models or [config.distill.role])):
        items = asdict(getattr(config, table)).items()
        settings |= {f"{table}.{key}": value for key, value in items if key not in _COMPARED_BY_CONTENTS | _IGNORED}
    settings["generator.step_style"] = config.generator.step_style
    if record.command is not Command.DISTILL:
        settings["data.shuffle"] = config.data.shuffle
    if record.command is not Command.SFT:
        settings["grading.tolerance"] = config.grading.tolerance
    if record.command is Command.TRAIN:
        # The staleness stands in for `schedule.mode`, since serial and overlap mode give the same update.
        settings["schedule.max_staleness"] = config.schedule.async_staleness
        settings["verifier.enabled"] = config.verifier.enabled
    if record.command is Command.DISTILL:
        settings["distill.role"] = config.distill.role
        settings["the teacher"] = config.roles[config.distill.role].model if config.distill.endpoint else ""
    # A user's function is compared by its fingerprint, so its path is masked here.
    settings |= dict.fromkeys(settings.keys() & config.hooks.named.keys(), "your own")
    return json.loads(json.dumps(settings, default=str))


def _compare_run_length(earlier: RunRecord, now: RunRecord, reward_takes_steps: bool) -> Iterator[Difference]:
    """Yield any change of `run.steps`. It needs `--allow-changes` only if it makes a schedule decay sooner."""
    old_steps = earlier.config.run.steps
    new_steps = now.config.run.steps
    if old_steps == new_steps or now.command is Command.DISTILL:
        return
    last_saved = max(CheckpointStore(Path(now.config.run.dir)).steps(), default=now.config.run.branch_step)
    remaining = range(last_saved + 1, new_steps + 1) if new_steps < old_steps else ()

    def list_schedules(config: Config) -> dict[str, object]:
        if now.command is Command.SFT:
            return {"the learning rate": [step / config.run.steps for step in remaining]}
        return {
            "α (algorithm.alpha)": [plan_step(config, step, reward_takes_steps).alpha for step in remaining],
            "the learning rate": [lr_at(config, role, step) for step in remaining for role in config.roles],
        }

    before = list_schedules(now.config.with_overrides({"run.steps": old_steps}))
    decaying = " and ".join(name for name, values in list_schedules(now.config).items() if values != before[name])
    text = f"run.steps was {old_steps} and is now {new_steps}"
    if decaying:
        yield Difference("run.steps", f"{text}, which makes {decaying} decay sooner")
    else:
        yield Difference("run.steps", text, Rule.ALLOW)


def _compare_data(earlier: RunRecord, now: RunRecord, reward_reads_names: bool) -> Iterator[Difference]:
    """Yield a difference if the training rows have changed, or else if their sources' names or sizes have.

    The latter needs `--allow-changes` only if the reward reads the names, or if `data.weights` now draws other rows.
    """
    old_contents, new_contents = (record.identity.contents["data.train"] for record in (earlier, now))
    old, new = (record.identity.sources for record in (earlier, now))
    pairs = list(zip(old, new, strict=True)) if len(old) == len(new) else []
    changed = [source.name for before, source in pairs if not source.has_rows_of(before)]
    sources_differ = changed or not pairs
    if old_contents != new_contents and sources_differ:
        where = f", with other rows in {', '.join(changed)}" if changed else ""
        yield Difference("data.train", f"data.train was {old_contents!r} and is now {new_contents!r}{where}")
    elif old and _describe(old) != _describe(new) and (reward_reads_names or len(old) + len(new) > 2):
        is_redrawn = now.config.data.weights and sources_differ
        rule = Rule.NEEDS_ALLOW_CHANGES if reward_reads_names or is_redrawn else Rule.ALLOW_AND_RECORD
        text = f"the sources of data.train were {_describe(old)} and are now {_describe(new)}"
        yield Difference("data.train", text, rule)


def _describe(sources: Sequence[SourceRecord]) -> str:
    return ", ".join(f"{source.name} ({source.problems} problems)" for source in sources)
