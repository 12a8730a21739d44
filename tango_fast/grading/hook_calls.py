"""The arguments of a call to a user's function in a grader process, and the readers that validate its result."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, TypeVar

from tango_fast.config.schema import Check
from tango_fast.records import LARGEST_REWARD, Grade, ParsedSolution, Problem, StepLabels, Verdict, is_judged_correct
from tango_fast.text.parsing import spans_to_steps

T = TypeVar("T")


class HookCall(NamedTuple):
    """The inputs of one call. If `check` is set, that built-in check of a benchmark runs instead of the function."""

    problem: Problem
    response: str
    check: Check = ""
    steps: Sequence[str] = ()
    more: Mapping[str, object] = {}  # These are the arguments that only this hook offers, by name.


# A reader validates what a user's function returned, and converts it to our type. It raises on a bad value.
Reader = Callable[[Any, HookCall], T]


def available_arguments(call: HookCall) -> dict[str, object]:
    """Return every argument that a user's function may name. The four after `row` are those of verl's rewards."""
    problem = call.problem
    stored = json.loads(problem.row or "{}")
    row = stored.get("row") or problem.read_row()
    return {
        "question": problem.question,
        "answer": problem.answer,
        "response": call.response,
        "text": call.response,
        "steps": list(call.steps),
        "row": row,
        "data_source": row.get("data_source") or problem.source or None,
        "solution_str": call.response,
        "ground_truth": stored.get("gold", problem.answer),
        "extra_info": row.get("extra_info"),
        **call.more,
    }


def _as_python(value: Any) -> Any:
    """Convert a scalar of numpy or torch to a Python value, and return any other value unchanged."""
    return value.item() if hasattr(value, "item") else value


def _as_list(value: object) -> list[Any]:
    """Convert a list, tuple, array or tensor to a list of Python values."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"it returned {type(value).__name__}, not a list")
    return list(map(_as_python, value))


def _as_step_list(value: object, call: HookCall, what: str) -> list[Any]:
    """Convert a value to a list, which must have one item for each step. `what` names the items in the error."""
    values = _as_list(value)
    if len(values) != len(call.steps):
        raise ValueError(f"it returned {len(values)} {what} for {len(call.steps)} steps")
    return values


def _as_reward(value: Any) -> float:
    if not abs(float(value)) <= LARGEST_REWARD:
        raise ValueError(f"the reward is {float(value):g}, but must be a number within ±{LARGEST_REWARD:g}")
    return float(value)


def read_score(value: Any, call: HookCall) -> Grade:
    """Read a number, or a dict with a `score` whose other numbers are logged as parts."""
    if not isinstance(value, Mapping):
        return Grade(_as_reward(value))
    numbers = ((str(name), float(part)) for name, part in value.items() if isinstance(part, Real) and name != "score")
    parts = {name: part for name, part in numbers if abs(part) <= LARGEST_REWARD}
    return Grade(_as_reward(value["score"]), parts=parts)


def read_grade(value: Any, call: HookCall) -> Grade:
    """Read a solution's reward. Its dict may also have `correct`, and `step_rewards` in which False means -1."""
    grade = read_score(value, call)
    fields = value if isinstance(value, Mapping) else {}
    if fields.get("correct") is not None:
        if fields["correct"] not in (True, False):
            raise TypeError(f"its correct is {fields['correct']!r:.40}, not true or false")
        grade = replace(grade, parts={**grade.parts, "correct": float(fields["correct"])})
    if fields.get("step_rewards") is None:
        return grade
    rewards = _as_step_list(fields["step_rewards"], call, "step_rewards (name `steps` to be given them)")
    signed = tuple(-1.0 if reward is False else _as_reward(reward) for reward in rewards)
    return replace(grade, step_rewards=signed or None)


def read_labels(value: object, call: HookCall) -> StepLabels:
    """Read one label for each step: True, False, or None if it is not known."""
    labels = _as_step_list(value, call, "labels")
    for label in labels:
        if label not in (True, False, None):
            raise TypeError(f"it returned the label {label!r:.40}")
    return tuple(None if label is None else bool(label) for label in labels)


def _as_judgement(value: object, what: str) -> float | None:
    """Return a judgement as a bool, a probability as a float, and None as it is. `what` names it in the error."""
    value = _as_python(value)
    if value is None:
        return None
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise ValueError(f"its {what} is {value!r:.40}, not true, false or a probability from 0 to 1")
    return value if isinstance(value, float) else bool(value)


def read_user_verdict(value: Any, call: HookCall) -> Verdict:
    """Read a verdict function's result, which is the steps' judgements, or a dict of `judgements` and `final`.

    Each is a bool or a probability. Without a final one, a solution takes the lowest of its steps'.
    """
    fields = value if isinstance(value, Mapping) else {"judgements": value}
    if "judgements" not in fields and set(fields) != {"final"}:
        raise ValueError(f"it returned the keys {list(fields)!r:.80}, not judgements and final")
    given = [] if fields.get("judgements") is None else _as_list(fields["judgements"])
    read = [_as_judgement(step, "judgement") for step in given and _as_step_list(given, call, "labels")]
    steps = tuple(step for step in read if step is not None) if None not in read else ()
    probabilities = tuple(map(float, steps)) if any(isinstance(step, float) for step in steps) else None
    final = _as_judgement(fields.get("final", min(probabilities or steps, default=None)), "final")
    return Verdict(
        tuple(map(is_judged_correct, steps)) or None,
        None if final is None else is_judged_correct(final),
        format_score=float(bool(steps)),
        step_probabilities=probabilities,
        probability=final if isinstance(final, float) else None,
    )


def read_steps(value: object, call: HookCall) -> ParsedSolution:
    """Read a step function's result, which is a list of parts of the response in order, and locate each part."""
    spans = [(0, 0)]
    for step in filter(None, map(str.strip, _as_list(value))):
        start = call.response.find(step, spans[-1][1])
        if start < 0:
            raise ValueError(f"its step {step!r:.40} is not in the response, after the step before")
        spans.append((start, start + len(step)))
    return ParsedSolution(call.response, spans_to_steps(call.response, spans[1:]))
