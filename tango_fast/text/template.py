"""Reads the prompt templates and checks their slots. docs/config.md lists the slots."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tango_fast.config.schema import BUILTIN, Config, Role, StepStyle
from tango_fast.errors import InputError
from tango_fast.runtime.files import open_text

SLOT = re.compile(r"\{(problem|solution|numbered_steps|step_count|gold_answer|row\.[^{}\n]{1,200}|\0system)\}")
ROW_PREFIX = "row."


class DataSlots(NamedTuple):
    """What the template of a role takes from a data row, besides its question."""

    role: Role
    columns: tuple[str, ...] = ()  # These are the COLUMN of each {row.COLUMN}, as the template spells them.
    gold_answer: bool = False

    @staticmethod
    def of(role: Role, template: str) -> "DataSlots":
        slots = sorted(set(SLOT.findall(template)))
        columns = tuple(slot.removeprefix(ROW_PREFIX) for slot in slots if slot.startswith(ROW_PREFIX))
        return DataSlots(role, columns, "gold_answer" in slots)

    def describe(self) -> str:
        """Return the slots as a template writes them, or "" if there are none."""
        slots = [*(ROW_PREFIX + column for column in self.columns), *(["gold_answer"] if self.gold_answer else [])]
        return ", ".join(f"{{{slot}}}" for slot in slots)


def read_template(role: Role, source: str, style: StepStyle) -> str:
    """Return the text of a built-in template or a template file, after checking that it has the right slots.

    An empty `source` selects the role's default for the step style. Braces that are not a slot are plain text.
    """
    source = source or BUILTIN + ("math" if role == "verifier" or style == "tags" else "paragraphs")
    builtin = Path(__file__).with_name("templates") / f"{source.removeprefix(BUILTIN)}-{role}.txt"
    with open_text(builtin if source.startswith(BUILTIN) else Path(source)) as file:
        text = file.read()
    slots = set(SLOT.findall(text))
    missing = ({"problem"} if role == "generator" or "numbered_steps" in slots else {"problem", "solution"}) - slots
    if missing:
        raise InputError(f"{role}.template = {source!r} has no {{{min(missing)}}}: add it after the fixed text")
    extra = [slot for slot in slots if slot != "problem" and not slot.startswith(ROW_PREFIX)]
    if extra and role == "generator":
        raise InputError(
            f"generator.template = {source!r} has {{{min(extra)}}}: only {{problem}} and {{row.COLUMN}} can be filled"
        )
    return text


def load_template(config: Config, role: Role) -> str:
    """Return the text of the template that the config selects for a role."""
    source = config.roles[role].template
    if role == "verifier" and config.scorer.template:
        source = source or BUILTIN + config.scorer.template
    return read_template(template_role(config, role), source, config.generator.step_style)


def template_role(config: Config, role: Role) -> Role:
    """Return the role whose template prompts this one. PRIME's reward model is prompted as the generator is."""
    return "generator" if config.scorer.copies_generator else role


def load_data_slots(config: Config, roles: Iterable[Role]) -> list[DataSlots]:
    """Return what the templates of these roles take from a data row. A role that is disabled is left out."""
    return [
        DataSlots.of(template_role(config, role), load_template(config, role)) for role in roles if role in config.roles
    ]
