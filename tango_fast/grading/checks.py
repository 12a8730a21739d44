"""Chooses the built-in check that grades a response, and runs it."""

import json
import re

from tango_fast.config.schema import Check
from tango_fast.grading.answers import is_correct
from tango_fast.grading.beyond_math import same_cells, same_literal, same_truth, strip_latex
from tango_fast.records import Problem
from tango_fast.text.parsing import answer_boxes

_BEYOND_MATH = {"truth": same_truth, "literal": same_literal, "table": same_cells}


def check_response(problem: Problem, response: str, check: Check = "", tolerance: float = 0.0) -> bool:
    """Return whether the response's boxed answer is correct. A response without a box is wrong.

    `check` names a check for answers that are not mathematics. `tolerance` is the relative error allowed in a number.
    """
    boxes = answer_boxes(response)
    if not boxes:
        return False
    if check in _BEYOND_MATH:
        return _BEYOND_MATH[check](problem.answer, boxes)
    options = json.loads(problem.options or "{}")
    correct_label = problem.answer if problem.answer in options else None
    if not set(re.sub(r"[\s,;]", "", problem.answer)) <= options.keys():  # Several labels are compared as a list.
        correct_label = correct_label or _match_option(options, problem.answer, problem.question, 0.0)
    if correct_label:
        return _match_option(options, boxes[-1], problem.question, tolerance) == correct_label
    return is_correct(problem.answer, boxes, problem.question, 0.0 if options else tolerance)


def _match_option(options: dict[str, str], answer: str, question: str, tolerance: float) -> str | None:
    """Return the label of the option that an answer names, or None if it names none or could name several.

    The most literal match decides. The exact label or text is tried first, then a label with formatting or with its
    text attached, then an equal value, and last a value within the tolerance.
    """
    compact = strip_latex(answer).replace(" ", "")
    matchers = (
        lambda label, text: compact in (label, f"({label})", strip_latex(text).replace(" ", "")),
        lambda label, text: is_correct(f"({label.upper()}) {text}", [answer]) and label.isalpha(),
        lambda _, text: strip_latex(text) not in options and is_correct(text, [answer], question),
        lambda _, text: (
            tolerance and strip_latex(text) not in options and is_correct(text, [answer], question, tolerance)
        ),
    )
    matches = ([label for label, text in options.items() if matcher(label, text)] for matcher in matchers)
    labels: list[str] = next(filter(None, matches), [])
    return labels[0] if len(labels) == 1 else None
