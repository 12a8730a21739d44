"""Users' functions: named in a config as FILE.py:function or module:function, or given to the API as callables."""

import ast
import inspect
import pickle
import sys
import textwrap
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from tango_fast.errors import InputError, first_line
from tango_fast.runtime.files import atomic, cache_folder, fingerprint, open_text

T = TypeVar("T")


@dataclass(frozen=True)
class FunctionPrint:
    """What a resume compares. Comments, docstrings and layout do not count; "" is not known."""

    name: str = ""
    code: str = ""  # a fingerprint of its own syntax tree
    file: str = ""  # and of its whole file's
    values: Mapping[str, str] = field(default_factory=dict)  # that a partial, a closure or an object gives it


class FunctionSource(NamedTuple):
    print: FunctionPrint = FunctionPrint()
    text: str = ""  # of the file that defines it, or of a callable alone
    parameters: tuple[str, ...] = ()  # that it is given by name
    is_async: bool = False


NO_FUNCTION = FunctionSource()


def load_function(name: str, known: FunctionSource | None = None) -> tuple[Callable[..., Any], FunctionSource]:
    """With `known`, a file is not read again, so that an edit does not reach a process that starts later."""
    place, _, function = name.rpartition(":")
    sys.path.append("")  # a module in the working directory
    if place.endswith(".pickle"):
        found, source = pickle.loads(Path(place).read_bytes())
        return found, known or source
    if place.endswith(".py"):
        text = known.text if known else _read(place)
        module = sys.modules[f"tango_user_{function}"] = ModuleType(f"tango_user_{function}")
        module.__file__ = place
        exec(compile(text, place, "exec"), vars(module))
    else:
        module = import_module(place)
        text = _read(module.__file__) if module.__file__ and module.__file__.endswith(".py") else ""
    found = getattr(module, function, None)
    if not callable(found):
        raise LookupError(f"{place} has no function {function}")
    return found, known or FunctionSource(_print_of(found, function, text), text)


def print_in(text: str, name: str, line: int = 0) -> FunctionPrint:
    """Of the function or class with this name in a file's text, or of the lambda on this line."""
    try:
        tree = ast.parse(textwrap.dedent(text))
    except SyntaxError:  # as a notebook's cell may have
        return FunctionPrint(name)
    own: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = node.body[1:] if ast.get_docstring(node) else node.body
            own += [node] if getattr(node, "name", "") == name else []
        elif isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line:
            own.append(node)
    return FunctionPrint(name, fingerprint(*map(ast.unparse, own)) if own else "", fingerprint(ast.unparse(tree)))


def _print_of(function: Callable[..., object], name: str, text: str = "") -> FunctionPrint:
    """`text` is of the file that names it. Without, it is the file that defines it."""
    values = {f"argument {n}": each for n, each in enumerate(getattr(function, "args", ()), 1)} | getattr(
        function, "keywords", {}
    )
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None)
    values |= getattr(getattr(inner, "__self__", inner), "__dict__", {})
    if inspect.isfunction(inner):
        variables = inspect.getclosurevars(inner)
        values |= {**variables.globals, **variables.nonlocals}
    with suppress(OSError, TypeError):  # typed at a prompt
        text = text or "".join(inspect.findsource(inner if code else type(inner))[0])
    found = print_in(text, getattr(inner, "__name__", type(inner).__name__), code.co_firstlineno if code else 0)
    plain = {str(key): f"{value!r:.60}" for key, value in values.items() if isinstance(value, bool | int | float)}
    plain |= {
        str(key): f"text {fingerprint(value)}" for key, value in values.items() if isinstance(value, str)
    }  # it may be a key
    return replace(found, name=name, values=plain)


def name_callable(function: Callable[..., object], what: str) -> str:
    """Stores it, with all that it refers to, where other processes can load it by the name that is returned."""
    import cloudpickle

    text = ""
    with suppress(OSError, TypeError):  # typed at a prompt, or no plain function
        text = inspect.getsource(getattr(function, "func", function))
    if not callable(function):
        raise InputError(f"{what} = {function!r}: give a function")
    name = getattr(function, "__name__", "function")
    source = FunctionSource(_print_of(function, name), text)
    try:
        stored = cloudpickle.dumps((function, source))
    except Exception as error:  # pickling calls the objects' own code
        raise InputError(
            f"{what} cannot be sent to other processes ({first_line(error)}): give a plain function"
        ) from None
    path = cache_folder() / "functions" / f"{fingerprint(stored)}.pickle"
    if not path.exists():
        with atomic(path) as partial:
            partial.write_bytes(stored)
    return f"{path}:{name}"


def wanted(function: Callable[..., object], offered: Collection[str]) -> tuple[str, ...]:
    """Those of the offered arguments that it names. It must need no others."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    unknown = [each.name for each in named if each.default is each.empty and each.name not in offered]
    names = tuple(each.name for each in named if each.name in offered)
    if unknown or not names:
        raise TypeError(
            f"it takes {', '.join(unknown) or 'nothing by name'}, but may ask only for {', '.join(offered)}"
        )
    return names


def by_name(function: Callable[..., T], arguments: Mapping[str, object]) -> T:
    return function(**{name: arguments[name] for name in wanted(function, arguments)})


def _read(path: str) -> str:
    with open_text(Path(path).expanduser()) as file:
        return file.read()
