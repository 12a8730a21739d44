"""The metadata in an exported model's folder, which lets the model be prompted as it was in training."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from tango_fast.config.schema import SHARED_WITH_PRIME, Config, Role
from tango_fast.config.scorer_kinds import OUTCOME_ONLY, SCORER_KINDS
from tango_fast.data.layouts import paths_overlap
from tango_fast.data.rows import normalise_name
from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import read_json, write_json, write_text
from tango_fast.text.template import DataSlots

ORIGIN_FILE = "tango_fast.json"
_TEMPLATE_FILE = "prompt_template.txt"
# An export records these keys. It leaves out the reward and trust_remote_code, because a saved model must not load
# custom code. If one of these keys names a function, the user has to pass that function again.
PROMPT_KEYS = {"chat", "system_prompt", "chat_arguments", "step_style", "kind", "beta", "temperature", "top_p"}
PROMPT_KEYS |= {"max_prompt_tokens", "max_response_tokens", "step_separator", "verdict"}


@dataclass(frozen=True)
class Origin:
    """The role, prompt template, run config and step that an exported model came from."""

    role: Role
    template: str
    config: Config
    step: int | None = None

    @property
    def base_model(self) -> str:
        """The model that the role started from, as the user named it."""
        return self.config.roles[self.role].model

    def write(self, folder: Path) -> None:
        """Write the metadata and the prompt template into an exported model's folder."""
        settings = {key: value for key, value in asdict(self.config.roles[self.role]).items() if key in PROMPT_KEYS}
        settings["step_style"] = self.config.generator.step_style
        metadata = {"role": self.role, "step": self.step, "base_model": self.base_model, "date": self.config.run.date}
        metadata["first_model"] = find_first_model(self.base_model)
        answer = normalise_name(self.config.data.answer)
        if any(paths_overlap(normalise_name(name), answer) for name in DataSlots.of(self.role, self.template).columns):
            metadata["answer_column"] = answer  # Without it, a later command could not tell that the prompt shows it.
        write_json(folder / ORIGIN_FILE, metadata | {"settings": settings})
        write_text(folder / _TEMPLATE_FILE, self.template)


def read_export_step(folder: Path) -> int | None:
    """Return the training step at which the model in this folder was exported, or None if none is recorded."""
    return read_json(folder / ORIGIN_FILE).get("step")


def find_first_model(model: str) -> str:
    """Return the model that an exported model descends from through any number of runs, as far back as is known.

    Any other model is returned as it is.
    """
    seen = set()
    with suppress(OSError, ValueError, AttributeError):  # Unreadable metadata only ends what is known.
        while model not in seen:
            seen.add(model)
            metadata = read_json(Path(model).expanduser() / ORIGIN_FILE)
            model = str(metadata.get("first_model", metadata.get("base_model", model)))
    return model


def read_export_settings(folder: Path) -> dict[str, object]:
    """Return the config values that an exported model records, by dotted key. Other folders give an empty dict."""
    if not (folder / ORIGIN_FILE).exists():
        return {}
    try:
        metadata = read_json(folder / ORIGIN_FILE)
        role = metadata["role"]
        settings = {key: value for key, value in metadata["settings"].items() if key in PROMPT_KEYS}
        values = {"run.date": metadata["date"], "generator.step_style": settings.pop("step_style")}
        if "answer_column" in metadata:
            values["data.answer"] = metadata["answer_column"]
        # A PRIME verifier is prompted in the same way as its generator.
        if SCORER_KINDS.get(settings.get("kind", ""), OUTCOME_ONLY).copies_generator:
            values |= {"verifier.reference": metadata["base_model"], "generator.template": str(folder / _TEMPLATE_FILE)}
            values |= {f"generator.{key}": settings[key] for key in settings.keys() & SHARED_WITH_PRIME}
        values |= {f"{role}.{key}": value for key, value in settings.items()}
        return values | {f"{role}.template": str(folder / _TEMPLATE_FILE)}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / ORIGIN_FILE} cannot be read ({first_line(error)}): remove it, or export again"
        ) from None
