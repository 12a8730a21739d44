"""The grader process."""

import math
import resource
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from tango_fast.config import GradingConfig
from tango_fast.errors import first_line
from tango_fast.grading.answers import is_correct
from tango_fast.grading.beyond_math import same_cells, same_literal, same_truth
from tango_fast.grading.reward import NO_REWARD, RewardSource, load_reward
from tango_fast.runtime.processes import end_descendants_with_this_process
from tango_fast.text.parsing import answer_boxes

Reward = Callable[[str, str, str], Any]  # of the question, the gold answer and the response


def _on_boxes(check: Callable[[str, list[str]], bool]) -> Reward:
    return lambda question, gold, response: check(gold, answer_boxes(response))


def serve(parent: Connection, settings: GradingConfig, known: RewardSource | None) -> None:
    """Answers first with the reward's source and then with rewards, or at any point with the text of an error."""
    if settings.reward:
        end_descendants_with_this_process()
    checks = {"math": is_correct, "truth": same_truth, "literal": same_literal, "table": same_cells}
    rewards = {name: _on_boxes(check) for name, check in checks.items()}
    try:
        rewards[""], source = load_reward(settings.reward, known) if settings.reward else (rewards["math"], NO_REWARD)
    except Exception as error:
        parent.send(f"{type(error).__name__}: {first_line(error)}")
        return
    limit = int(settings.memory_gib * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(source)
    while True:
        check, *case = parent.recv()
        try:
            value = float(rewards[check](*case))
            parent.send(value if math.isfinite(value) else f"the reward is {value}")
        except Exception as error:
            parent.send(f"{type(error).__name__}: {first_line(error)}")
