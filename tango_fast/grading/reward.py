"""A user's reward function: its source, and loading it. Only a grader process runs any of it."""

import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tango_fast.runtime.files import open_text


class RewardSource(NamedTuple):
    function: str = ""
    text: str = ""  # of the file that defines it


NO_REWARD = RewardSource()


def load_reward(name: str, known: RewardSource | None) -> tuple[Callable[..., Any], RewardSource]:
    """With `known`, a file is not read again, so that an edit does not reach a grader that is replaced."""
    place, _, function = name.rpartition(":")
    sys.path.append("")  # a module in the working directory
    if place.endswith(".py"):
        text = known.text if known else _read(place)
        module = sys.modules["tango_reward"] = ModuleType("tango_reward")
        module.__file__ = place
        exec(compile(text, place, "exec"), vars(module))
    else:
        module = import_module(place)
        text = _read(module.__file__) if module.__file__ and module.__file__.endswith(".py") else ""
    if not callable(found := getattr(module, function, None)):
        raise LookupError(f"{place} has no function {function}")
    return found, RewardSource(function, text)


def _read(path: str) -> str:
    with open_text(Path(path).expanduser()) as file:
        return file.read()
