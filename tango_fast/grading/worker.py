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

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import Check, GradingConfig
from tango_fast.grading.checks import check_response
from tango_fast.records import LARGEST_REWARD, Grade, ParsedSolution, Problem, StepLabels, Verdict
from tango_fast.runtime.functions import (
    FunctionSource,
    RecordedModules,
    load_hook,
    requested_arguments,
)
from tango_fast.runtime.processes import end_descendants_with_this_process
from tango_fast.runtime.redaction import RedactingWriter, describe_user_error
from tango_fast.text.parsing import spans_to_steps

T = TypeVar("T")
_POSITIONAL = ("question", "answer", "response")


class HookCall(NamedTuple):
    """The inputs of one call. If `check` is set, that built-in check of a benchmark runs instead of the function."""

    problem: Problem
    response: str
    check: Check = ""
    steps: Sequence[str] = ()


class Failure(NamedTuple):
    """What a call, or the start of a worker, gives in place of a result."""

    status: Literal["timeout", "error"]
    cause: str = ""


# A reader validates what a user's function returned, and converts it to our type. It raises on a bad value.
Reader = Callable[[Any, HookCall], T]


def _available_arguments(call: HookCall) -> dict[str, object]:
    """Return every argument that a user's function may name. The last four are those of verl's reward functions."""
    problem = call.problem
    stored = json.loads(problem.row or "{}")
    row = stored.get("row", {})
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
    }


def _load_user_function(hook: Hook) -> tuple[Callable[[HookCall], object], FunctionSource]:
    """Load the hook's function, and return a wrapper that passes it the arguments that it names, with its source.

    A reward whose parameters have other names gets the question, the answer and the response, in that order.
    """
    hook = load_hook(hook)
    function = hook.function
    assert function and hook.source
    try:
        names = requested_arguments(function, hook.arguments)
        withheld = [name for name in requested_arguments(function, Hooks.reward.arguments) if name not in names]
        if withheld:  # With a default such as `answer=None`, it would run and never get that argument.
            raise TypeError(f"it takes {', '.join(withheld)}, but may ask only for {', '.join(hook.arguments)}")
    except (TypeError, ValueError) as name_error:
        if "answer" not in hook.arguments:
            raise
        try:
            inspect.signature(function).bind(*_POSITIONAL)
        except TypeError:
            raise name_error from None
        names = ()

    def wrapper(call: HookCall) -> object:
        values = _available_arguments(call)
        return function(**{name: values[name] for name in names}) if names else function(*map(values.get, _POSITIONAL))

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return wrapper, hook.source._replace(parameters=names or _POSITIONAL, is_async=is_async)


def _as_list(value: object) -> list[Any]:
    """Convert a list, tuple, array or tensor to a list of Python values."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"it returned {type(value).__name__}, not a list")
    return [item.item() if hasattr(item, "item") else item for item in value]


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


def read_grade(value: Any, call: HookCall) -> Grade:
    """Read a reward function's result, which is a number or a dict with a `score`.

    A dict may also have `correct` and `step_rewards`, in which False means -1. Its other numbers are logged as parts.
    """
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
            step_rewards = _as_step_list(value["step_rewards"], call, "step_rewards (name `steps` to be given them)")
        value = value["score"]
    signed = tuple(-1.0 if reward is False else _as_reward(reward) for reward in step_rewards)
    return Grade(_as_reward(value), parts=parts, step_rewards=signed or None)


def read_labels(value: object, call: HookCall) -> StepLabels:
    """Read one label for each step: True, False, or None if it is not known."""
    labels = _as_step_list(value, call, "labels")
    for label in labels:
        if label not in (True, False, None):
            raise TypeError(f"it returned the label {label!r:.40}")
    return tuple(None if label is None else bool(label) for label in labels)


def read_user_verdict(value: Any, call: HookCall) -> Verdict:
    """Read a verdict function's result, which is the steps' judgements, or a dict of `judgements` and `final`.

    Without a final judgement, a solution is correct if all its steps are.
    """
    fields = value if isinstance(value, Mapping) else {"judgements": value}
    labels = read_labels(fields["judgements"], call) if fields["judgements"] else ()
    judgements = tuple(map(bool, labels)) if labels and None not in labels else None
    final = fields.get("final", all(judgements) if judgements else None)
    if final not in (True, False, None):
        raise TypeError(f"its final is {final!r:.40}, not true or false")
    return Verdict(judgements, None if final is None else bool(final), float(bool(judgements)))


def read_steps(value: object, call: HookCall) -> ParsedSolution:
    """Read a step function's result, which is a list of parts of the response in order, and locate each part."""
    spans = [(0, 0)]
    for step in filter(None, map(str.strip, _as_list(value))):
        start = call.response.find(step, spans[-1][1])
        if start < 0:
            raise ValueError(f"its step {step!r:.40} is not in the response, after the step before")
        spans.append((start, start + len(step)))
    return ParsedSolution(call.response, spans_to_steps(call.response, spans[1:]))


def serve(parent: Connection, hook: Hook, read: Reader[object], limits: GradingConfig, output: int) -> None:
    """Run a worker process: load the hook's function, and then answer the parent's calls until it is killed.

    The first message to the parent is the function's source, or a Failure. The parent then sends lists of calls, and
    gets an (index, answer) for each call. All that the process prints goes to the file descriptor `output`.
    """
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.stdout = sys.stderr = RedactingWriter(os.fdopen(output, "wb"), errors="replace", line_buffering=True)
    try:
        if hook:
            end_descendants_with_this_process()
            sys.meta_path.insert(0, RecordedModules(hook.source.modules if hook.source else {}))
        function, source = _load_user_function(hook) if hook else (None, None)
    except BaseException as error:
        parent.send(Failure("error", describe_user_error(error)))
        return

    def run(call: HookCall) -> Any:
        if function and not call.check:
            return function(call)
        return check_response(call.problem, call.response, call.check, limits.tolerance)

    limit = int(limits.memory_gib * 2**30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    parent.send(source)
    runner = asyncio.Runner()  # One loop serves all calls, since a user's client may keep its connections.
    while True:
        calls = parent.recv()
        if source and source.is_async and not calls[0].check:
            runner.run(_answer_together(parent, [_answer_async(run, read, call) for call in calls], limits.timeout))
        else:
            parent.send((0, _answer(run, read, *calls)))


def _answer(run: Callable[[HookCall], Any], read: Reader[object], call: HookCall) -> object:
    try:
        return read(run(call), call)
    except BaseException as error:
        return Failure("error", describe_user_error(error))


async def _answer_async(run: Callable[[HookCall], Any], read: Reader[object], call: HookCall) -> object:
    try:
        return read(await run(call), call)
    except BaseException as error:
        return Failure("error", describe_user_error(error))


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
