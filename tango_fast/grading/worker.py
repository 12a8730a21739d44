"""The process that grades solutions, or runs another of the user's functions on them."""

import asyncio
import inspect
import json
import os
import resource
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeVar

from tango_fast.config.schema import Check, GradingConfig
from tango_fast.grading.checks import check_response
from tango_fast.records import LARGEST_REWARD, Grade, Problem, StepLabels, Verdict
from tango_fast.runtime.functions import (
    NO_FUNCTION,
    FunctionSource,
    RecordedModules,
    load_function,
    requested_arguments,
)
from tango_fast.runtime.processes import end_descendants_with_this_process
from tango_fast.runtime.redaction import RedactingWriter, describe_user_error
from tango_fast.text.parsing import Stepped, with_whole_fences

T = TypeVar("T")
_POSITIONAL = ("question", "answer", "response")
# These functions run where there may be no problem, and must never see its answer.
_TEXT_ARGUMENTS = {
    "generator.step_style": ("response", "text", "solution_str"),
    "verifier.verdict": ("text", "steps", "response", "solution_str"),
}


class Asked(NamedTuple):
    problem: Problem
    response: str
    check: Check = ""
    steps: Sequence[str] = ()


class Failure(NamedTuple):
    status: Literal["timeout", "error"]
    cause: str = ""


Reader = Callable[[Any, Asked], T]  # checks what a function returned


def needs_reference_answer(reward: FunctionSource) -> bool:
    return not reward.print.name or not {"answer", "ground_truth"}.isdisjoint(reward.parameters)


def needs_row(function: FunctionSource) -> bool:
    return not {"row", "data_source", "ground_truth", "extra_info"}.isdisjoint(function.parameters)


def takes_steps(function: FunctionSource) -> bool:
    return "steps" in function.parameters


def _arguments(asked: Asked) -> dict[str, object]:
    """Ours, and then verl's names."""
    problem = asked.problem
    stored = json.loads(problem.row or "{}")
    row = stored.get("row", {})
    return {
        "question": problem.question,
        "answer": problem.answer,
        "response": asked.response,
        "text": asked.response,
        "steps": list(asked.steps),
        "row": row,
        "data_source": row.get("data_source") or problem.source or None,
        "solution_str": asked.response,
        "ground_truth": stored.get("gold", problem.answer),
        "extra_info": row.get("extra_info"),
    }


def _users(key: str, name: str, known: FunctionSource | None) -> tuple[Callable[[Asked], object], FunctionSource]:
    """A function whose names are not ours gets the question, the answer and the response in that order."""
    function, source = load_function(name, known)
    try:
        names = requested_arguments(function, _arguments(Asked(Problem("", ""), "")))
    except (TypeError, ValueError) as unnamed:
        try:
            inspect.signature(function).bind(*_POSITIONAL)
        except TypeError:
            raise unnamed from None
        names = ()
    offered = _TEXT_ARGUMENTS.get(key)
    if offered and not (names and set(names) <= set(offered)):
        taken = ", ".join(names or inspect.signature(function).parameters)
        raise TypeError(f"it takes {taken}, but may ask only for {', '.join(offered)}")

    def called(asked: Asked) -> object:
        arguments = _arguments(asked)
        return (
            function(**{name: arguments[name] for name in names})
            if names
            else function(*map(arguments.get, _POSITIONAL))
        )

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return called, source._replace(parameters=names or _POSITIONAL, is_async=is_async)


def _as_list(value: object) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"it returned {type(value).__name__}, not a list")
    return [each.item() if hasattr(each, "item") else each for each in value]


def _for_each_step(value: object, asked: Asked, what: str) -> list[Any]:
    values = _as_list(value)
    if len(values) != len(asked.steps):
        raise ValueError(f"it returned {len(values)} {what} for {len(asked.steps)} steps")
    return values


def _finite(value: Any) -> float:
    if not abs(float(value)) <= LARGEST_REWARD:
        raise ValueError(f"the reward is {float(value):g}, but must be a number within ±{LARGEST_REWARD:g}")
    return float(value)


def read_grade(value: Any, asked: Asked) -> Grade:
    parts = {}
    step_rewards = []
    if isinstance(value, Mapping):
        numbers = ((str(name), part) for name, part in value.items() if isinstance(part, Real) and name != "score")
        parts = {name: float(part) for name, part in numbers if abs(float(part)) <= LARGEST_REWARD}
        if value.get("correct") is not None:
            if value["correct"] not in (True, False):
                raise TypeError(f"its correct is {value['correct']!r:.40}, not true or false")
            parts["correct"] = float(value["correct"])
        if value.get("step_rewards") is not None:
            step_rewards = _for_each_step(value["step_rewards"], asked, "step_rewards (name `steps` to be given them)")
        value = value["score"]
    signed = tuple(-1.0 if each is False else _finite(each) for each in step_rewards)
    return Grade(_finite(value), parts=parts, step_rewards=signed or None)


def read_labels(value: object, asked: Asked) -> StepLabels:
    labels = _for_each_step(value, asked, "labels")
    for label in labels:
        if label not in (True, False, None):
            raise TypeError(f"it returned the label {label!r:.40}")
    return tuple(None if label is None else bool(label) for label in labels)


def read_own_verdict(value: Any, asked: Asked) -> Verdict:
    """Without a final judgement, a solution is right if all its steps are."""
    given = value if isinstance(value, Mapping) else {"judgements": value}
    labels = read_labels(given["judgements"], asked) if given["judgements"] else ()
    judgements = tuple(map(bool, labels)) if labels and None not in labels else None
    final = given.get("final", all(judgements) if judgements else None)
    if final not in (True, False, None):
        raise TypeError(f"its final is {final!r:.40}, not true or false")
    return Verdict(judgements, None if final is None else bool(final), float(bool(judgements)))


def read_steps(value: object, asked: Asked) -> Stepped:
    spans = [(0, 0)]
    for step in filter(None, map(str.strip, _as_list(value))):
        start = asked.response.find(step, spans[-1][1])
        if start < 0:
            raise ValueError(f"its step {step!r:.40} is not in the response, after the step before")
        spans.append((start, start + len(step)))
    text = Stepped(asked.response)
    text.steps = with_whole_fences(asked.response, spans[1:])
    return text


def serve(
    parent: Connection,
    key: str,
    read: Reader[object],
    name: str,
    known: FunctionSource | None,
    limits: GradingConfig,
    output: int,
) -> None:
    """Send the function's source or a Failure, and then answer each list of calls with one (index, answer) a call.

    All that the process prints goes to the file descriptor `output`.
    """
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.stdout = sys.stderr = RedactingWriter(open(output, "wb"), errors="replace", line_buffering=True)  # noqa: SIM115
    try:
        if name:
            end_descendants_with_this_process()
            sys.meta_path.insert(0, RecordedModules(known.modules if known else {}))
        function, source = _users(key, name, known) if name else (None, NO_FUNCTION)
    except BaseException as error:
        parent.send(Failure("error", describe_user_error(error)))
        return

    def call(asked: Asked) -> Any:
        if function and not asked.check:
            return function(asked)
        return check_response(asked.problem, asked.response, asked.check, limits.tolerance)

    def answer(asked: Asked) -> object:
        try:
            return read(call(asked), asked)
        except BaseException as error:
            return Failure("error", describe_user_error(error))

    async def awaited(asked: Asked) -> object:
        try:
            return read(await call(asked), asked)
        except BaseException as error:
            return Failure("error", describe_user_error(error))

    limit = int(limits.memory_gib * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(source)
    runner = asyncio.Runner()  # one loop for good, since a user's client may keep its connections
    while True:
        calls = parent.recv()
        if source.is_async and not calls[0].check:
            runner.run(_answer_together(parent, list(map(awaited, calls)), limits.timeout))
        else:
            parent.send((0, answer(*calls)))


async def _answer_together(parent: Connection, calls: Sequence[Awaitable[object]], timeout: float) -> None:
    """Run async calls at once, and send each answer as soon as it is ready.

    A call may be waiting for the user's own rate limit, so none times out while others keep finishing. When none has
    finished for `timeout` seconds, all are cancelled, and a Failure is sent in place of their answers.
    """

    async def run(index: int) -> None:
        answer = await calls[index]
        if unanswered.pop(index, None):  # Otherwise it has been cancelled.
            parent.send((index, answer))

    unanswered = {index: asyncio.create_task(run(index)) for index in range(len(calls))}
    while unanswered:
        finished, _ = await asyncio.wait(unanswered.values(), timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if not finished:
            while unanswered:
                unanswered.popitem()[1].cancel()
            parent.send(Failure("timeout"))
