"""Chooses the built-in check that grades a response, and runs it."""

import json
import re

from tango_fast.config.schema import Check
from tango_fast.grading.answers import is_correct
from tango_fast.grading.beyond_math import plain, same_cells, same_literal, same_truth
from tango_fast.records import Problem
from tango_fast.text.parsing import answer_boxes

_BEYOND_MATH = {"truth": same_truth, "literal": same_literal, "table": same_cells}


def check_response(problem: Problem, response: str, check: Check = "", tolerance: float = 0.0) -> bool:
    """Return whether the response's boxed answer is right. A response without a box is wrong."""
    boxes = answer_boxes(response)
    if not boxes or check in _BEYOND_MATH:
        return bool(boxes) and _BEYOND_MATH[check](problem.answer, boxes)
    options = json.loads(problem.options or "{}")
    right = problem.answer if problem.answer in options else None
    if not set(re.sub(r"[\s,;]", "", problem.answer)) <= options.keys():  # Several labels are compared as a list.
        right = right or _chosen_label(options, problem.answer, problem.question, 0.0)
    if right:
        return _chosen_label(options, boxes[-1], problem.question, tolerance) == right
    return is_correct(problem.answer, boxes, problem.question, 0.0 if options else tolerance)


def _chosen_label(options: dict[str, str], answer: str, question: str, tolerance: float) -> str | None:
    """Return the label of the option that an answer names, or None if it names none or could name several.

    The most literal match decides: the exact label or text, then a dressed-up label, then an equal or a near value.
    """
    spelt = plain(answer).replace(" ", "")
    matches = (
        lambda label, text: spelt in (label, f"({label})", plain(text).replace(" ", "")),
        lambda label, text: is_correct(f"({label.upper()}) {text}", [answer]) and label.isalpha(),
        lambda _, text: plain(text) not in options and is_correct(text, [answer], question),
        lambda _, text: tolerance and plain(text) not in options and is_correct(text, [answer], question, tolerance),
    )
    named = ([label for label, text in options.items() if match(label, text)] for match in matches)
    labels: list[str] = next(filter(None, named), [])
    return labels[0] if len(labels) == 1 else None
