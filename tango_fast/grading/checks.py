"""Chooses the built-in check that grades a response, and runs it."""

from tango_fast.config import Check
from tango_fast.grading.answers import is_correct
from tango_fast.grading.beyond_math import same_cells, same_literal, same_truth
from tango_fast.records import Problem
from tango_fast.text.parsing import answer_boxes

_CHECKS = {"math": is_correct, "truth": same_truth, "literal": same_literal, "table": same_cells}


def check_response(problem: Problem, response: str, check: Check = "", tolerance: float = 0.0) -> bool:
    """Return whether the response's boxed answer is right. A response without a box is wrong."""
    boxes = answer_boxes(response)
    return bool(boxes) and _CHECKS[check or "math"](problem.answer, boxes)
