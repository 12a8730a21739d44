"""The process that grades solutions, or runs another of the user's functions on them."""

import asyncio
import inspect
import os
import resource
import sys
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from tango_fast.config.hooks import Hook, Hooks
from tango_fast.config.schema import GradingConfig
from tango_fast.grading.checks import check_response
from tango_fast.grading.hook_calls import HookCall, Reader, available_arguments
from tango_fast.runtime.functions import (
    FunctionSource,
    RecordedModules,
    load_hook,
    requested_arguments,
)
from tango_fast.runtime.processes import end_descendants_with_this_process
from tango_fast.runtime.redaction import RedactingWriter, describe_user_error


class Failure(NamedTuple):
    """What a call, or the start of a worker, gives in place of a result."""

    status: Literal["timeout", "error"]
    cause: str = ""


def _load_user_function(hook: Hook) -> tuple[Callable[[HookCall], object], FunctionSource]:
    """Load the hook's function, and return a wrapper that passes it the arguments that it names, with its source.

    A function whose parameters have other names gets the hook's `positional` arguments, if it has any.
    """
    hook = load_hook(hook)
    function = hook.function
    assert function and hook.source
    try:
        names = requested_arguments(function, hook.arguments)
        known = (*hook.arguments, *Hooks.reward.arguments)
        withheld = [name for name in requested_arguments(function, known) if name not in names]
        if withheld:  # With a default such as `answer=None`, it would run and never get that argument.
            raise TypeError(f"it takes {', '.join(withheld)}, but may ask only for {', '.join(hook.arguments)}")
    except (TypeError, ValueError) as name_error:
        if not hook.positional:
            raise
        try:
            inspect.signature(function).bind(*hook.positional)
        except TypeError:
            raise name_error from None
        names = ()

    def wrapper(call: HookCall) -> object:
        values = available_arguments(call)
        if names:
            return function(**{name: values[name] for name in names})
        return function(*(values[name] for name in hook.positional))

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return wrapper, hook.source._replace(parameters=names or hook.positional, is_async=is_async)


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
