"""What an exported model says of itself, so that it is prompted as it was trained."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from tango_fast.config.schema import SHARED_WITH_PRIME, Config, Role
from tango_fast.config.scorer_kinds import GRADE_ALONE, SCORER_KINDS
from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import write_json, write_text

ORIGIN = "tango_fast.json"
_TEMPLATE = "prompt_template.txt"
# Not a reward or trust_remote_code: a folder must not make code run. A function among these is only ever asked for.
PROMPT_KEYS = {"chat", "system_prompt", "chat_arguments", "step_style", "kind", "beta", "temperature", "top_p"}
PROMPT_KEYS |= {"max_prompt_tokens", "max_response_tokens", "step_separator", "verdict"}


@dataclass(frozen=True)
class Origin:
    role: Role
    template: str
    config: Config  # the run's
    step: int | None = None

    @property
    def base_model(self) -> str:
        """As the user named it."""
        return self.config.roles[self.role].model

    def write(self, folder: Path) -> None:
        own = {key: value for key, value in asdict(self.config.roles[self.role]).items() if key in PROMPT_KEYS}
        own["step_style"] = self.config.generator.step_style
        about = {"role": self.role, "step": self.step, "base_model": self.base_model, "date": self.config.run.date}
        write_json(folder / ORIGIN, about | {"settings": own})
        write_text(folder / _TEMPLATE, self.template)


def step_of(folder: Path) -> int | None:
    return json.loads((folder / ORIGIN).read_bytes()).get("step") if (folder / ORIGIN).exists() else None


def settings_of(folder: Path) -> dict[str, object]:
    """The config keys that a model's folder gives, if we exported it."""
    if not (folder / ORIGIN).exists():
        return {}
    try:
        about = json.loads((folder / ORIGIN).read_bytes())
        role = about["role"]
        own = {key: value for key, value in about["settings"].items() if key in PROMPT_KEYS}
        values = {"run.date": about["date"], "generator.step_style": own.pop("step_style")}
        if SCORER_KINDS.get(own.get("kind", ""), GRADE_ALONE).mirrors_generator:  # it is prompted as its generator was
            values |= {"verifier.reference": about["base_model"], "generator.template": str(folder / _TEMPLATE)}
            values |= {f"generator.{key}": own[key] for key in own.keys() & SHARED_WITH_PRIME}
        return (
            values
            | {f"{role}.{key}": value for key, value in own.items()}
            | {f"{role}.template": str(folder / _TEMPLATE)}
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / ORIGIN} cannot be read ({first_line(error)}): remove it, or export again"
        ) from None
