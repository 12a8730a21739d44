"""The model folders that the shipped SFT configs write, from which the shipped RL configs start.

Until such a folder exists, `plan` uses the model that the SFT starts from, and other commands say how to make it.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tango_fast.config.load import SHIPPED_CONFIGS, read_values
from tango_fast.config.schema import Config, Role, SftConfig
from tango_fast.errors import InputError


class SftOutput(NamedTuple):
    """The command that writes a model folder, and the model that this command fine-tunes."""

    command: str
    base_model: str


@cache
def _shipped_sft_outputs() -> dict[Path, SftOutput]:
    """Return the output of each shipped config whose name ends in "sft", by its folder."""
    outputs = {}
    for path in SHIPPED_CONFIGS.glob("*sft.toml"):
        values = read_values(path, ())
        role = str(values.get("sft.role", SftConfig.role))
        folder = Path(str(values["run.dir"]), role)
        outputs[folder] = SftOutput(f"tango-fast sft {path.stem}", str(values[f"{role}.model"]))
    return outputs


def unwritten_sft_outputs(config: Config, roles: Iterable[Role]) -> Iterator[tuple[Role, SftOutput]]:
    """Yield each of these roles whose model is a folder that a shipped SFT config has yet to write."""
    for role in roles:
        folder = Path(config.roles[role].model)
        if folder in _shipped_sft_outputs() and not folder.exists():
            yield role, _shipped_sft_outputs()[folder]


def require_sft_outputs(config: Config, roles: Iterable[Role], resumed: Config | None = None) -> None:
    """Raise an InputError that names the remedy, if a role starts from an SFT that has not finished.

    `resumed` is the config of the run that is to be resumed, which a new SFT would not help.
    """
    for role, output in unwritten_sft_outputs(config, roles):
        if resumed:
            raise InputError(
                f"{role}.model = {config.roles[role].model!r} does not exist, and the run in {config.run.dir} started "
                f"from {getattr(resumed, role).model!r}: give that model as {role}.model, or choose another run.dir"
            )
        raise InputError(
            f"{role}.model = {config.roles[role].model!r} does not exist yet: run `{output.command}` in this directory "
            f"first, as docs/reproduce.md shows, or give another model, such as {role}.model={output.base_model}, "
            "which has had no SFT"
        )
