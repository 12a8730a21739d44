"""A walk from a user's callable to the functions, modules and values that it refers to, for its fingerprint."""

import dis
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

from tango_fast.runtime.user_modules import is_local

_MAX_CONTAINER_SIZE = 100  # A larger container holds data and not settings, so the walk does not enter it.
_MAX_VALUES = 10_000


def walk_references(function: object) -> Iterator[tuple[str, object]]:
    """Yield a (path, value) pair for everything that a callable reaches through the user's code, breadth first.

    A path is a dotted name such as `judge.scale`. The callable itself comes first, with an empty path.
    """
    seen: dict[int, object] = {}  # Keeping the values alive stops Python from reusing their ids.
    pending: deque[tuple[str, object]] = deque([("", function)])
    while pending and len(seen) < _MAX_VALUES:
        path, value = pending.popleft()
        yield path, value
        if id(value) not in seen:
            seen[id(value)] = value
            pending += ((".".join(filter(None, [path, name])), member) for name, member in _members(value))


def _members(value: Any) -> Iterator[tuple[str, object]]:
    """Yield a (name, member) pair for everything that a value refers to directly.

    The name is empty for a member that only implements the value, such as a wrapped function or an object's class.
    """
    if isinstance(value, partial):
        yield "", value.func
        yield from ((f"argument {number}", argument) for number, argument in enumerate(value.args, 1))
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield from (("", value.__self__), ("", value.__func__))
    elif inspect.isfunction(value) and is_local(value.__code__.co_filename):
        names = dict.fromkeys(global_names(value.__code__))
        yield from ((name, value.__globals__[name]) for name in names if name in value.__globals__)
        yield from inspect.getclosurevars(value).nonlocals.items()
        yield from ((f"default {number}", default) for number, default in enumerate(value.__defaults__ or (), 1))
    elif inspect.isclass(value) and is_local_class(value):
        yield from ((name, member) for name, member in vars(value).items() if callable(member))
        yield from (("", base) for base in value.__bases__)
    elif isinstance(value, dict | list | tuple) and len(value) <= _MAX_CONTAINER_SIZE:
        # The keys of a dict are not used as names, since one may be a secret.
        items = value.values() if isinstance(value, dict) else value
        yield from ((str(index), item) for index, item in enumerate(items))
    elif is_local_class(type(value)):
        yield "", type(value)
        yield from getattr(value, "__dict__", {}).items()
    elif callable(value) and inspect.getattr_static(value, "__wrapped__", None) is not None:
        yield "", value.__wrapped__


def global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that a code object reads, including those that its nested functions read."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in loads)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from global_names(inner)


def definition_of(function: Any) -> Any:
    """Return the function or class whose code a callable runs."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    inner = inner.__func__ if inspect.ismethod(inner) else inner
    return inner if inspect.isfunction(inner) or inspect.isclass(inner) else type(inner)


def is_local_class(cls: type) -> bool:
    """Return whether a class is defined in the user's own code, and not in Python or an installed package."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return is_local(file) if file else cls.__module__ == "__main__"
