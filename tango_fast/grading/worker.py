"""The grader process."""

import math
import resource
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from tango_fast.config import GradingConfig
from tango_fast.errors import first_line
from tango_fast.grading.answers import is_correct
from tango_fast.grading.beyond_math import same_cells, same_literal, same_truth
from tango_fast.text.parsing import answer_boxes

Reward = Callable[[str, str, str], Any]  # of the question, the gold answer and the response


def _on_boxes(check: Callable[[str, list[str]], bool]) -> Reward:
    return lambda question, gold, response: check(gold, answer_boxes(response))


def _users(name: str) -> Reward:
    place, _, function = name.rpartition(":")
    sys.path.append("")  # a module in the working directory
    found = (runpy.run_path(place) if place.endswith(".py") else vars(import_module(place))).get(function)
    if not callable(found):
        raise LookupError(f"{place} has no function {function}")
    return found


def serve(parent: Connection, settings: GradingConfig) -> None:
    """Answers first with None and then with rewards, or at any point with the text of an error."""
    checks = {"math": is_correct, "truth": same_truth, "literal": same_literal, "table": same_cells}
    rewards = {name: _on_boxes(check) for name, check in checks.items()}
    try:
        rewards[""] = _users(settings.reward) if settings.reward else rewards["math"]
    except Exception as error:
        parent.send(f"{type(error).__name__}: {first_line(error)}")
        return
    limit = int(settings.memory_gib * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(None)
    while True:
        check, *case = parent.recv()
        try:
            value = float(rewards[check](*case))
            parent.send(value if math.isfinite(value) else f"the reward is {value}")
        except Exception as error:
            parent.send(f"{type(error).__name__}: {first_line(error)}")
