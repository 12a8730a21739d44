"""Fingerprints a user's function, with the definitions that it uses and the local modules that it imports.

Only syntax trees are hashed, so comments, docstrings, formatting and values computed at run time do not count.
"""

import ast
import dis
import inspect
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from tango_fast.runtime.files import fingerprint
from tango_fast.runtime.redaction import is_secret_name
from tango_fast.runtime.user_modules import (
    DEFINITIONS,
    Modules,
    imported_names,
    is_local,
    local_modules,
    parse,
    without_main_block,
)

_TOP_LEVEL = "the file's top-level code"


@dataclass(frozen=True)
class FunctionPrint:
    """What a resume compares. An empty or missing fingerprint is unknown, and equals any other."""

    name: str = ""
    code: str = ""  # of the function's own syntax tree
    file: str = ""  # of its whole file. It is compared only with a run that recorded no `parts`.
    values: Mapping[str, str] = field(default_factory=dict)  # the literals that a callable has bound
    parts: Mapping[str, str] = field(default_factory=dict)  # of each definition and local module that it uses

    def changes_since(self, earlier: "FunctionPrint") -> list[str]:
        """Return the names of the parts that differ."""
        was = {self.name: earlier.code, "its file": "" if earlier.parts else earlier.file, **earlier.values}
        now = {self.name: self.code, "its file": self.file, **self.values}
        pairs = ((earlier.parts, self.parts), (was, now))
        changed = (name for old, new in pairs for name in new if old.get(name) and new[name] not in ("", old[name]))
        return list(dict.fromkeys(changed))


def print_in(text: str, name: str, line: int = 0) -> FunctionPrint:
    """Fingerprint the function or class with this name in a file's text, or the lambda on this line."""
    tree = parse(textwrap.dedent(text))
    own = [
        node
        for node in ast.walk(tree)
        if (isinstance(node, DEFINITIONS) and node.name == name)
        or (isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line)
    ]
    return FunctionPrint(name, _of_trees(own) if own else "", _of_trees([tree]) if tree.body else "")


def print_of_named(
    function: Callable[..., object], name: str, text: str, package: str | None
) -> tuple[FunctionPrint, Modules]:
    """Fingerprint a function that a config names. All of its file's top-level code runs, so all of it counts."""
    statements = without_main_block(parse(text))
    used = _used_statements(statements, [name, _TOP_LEVEL])
    imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    modules = local_modules(imported_names([*imports, *(node for nodes in used.values() for node in nodes)], package))
    parts = {key: _of_trees(nodes) for key, nodes in used.items()} | _of_modules(modules)
    parts["the local modules that it imports"] = fingerprint(*sorted(modules))
    return replace(_own_print(_definition_of(function), text), name=name, parts=parts), modules


def print_of_callable(function: Callable[..., object], name: str) -> tuple[FunctionPrint, Modules]:
    """Fingerprint a function that was given to the API.

    Its file is often the script that starts the run, so only the definitions that it reaches count. A value that a
    partial, a closure or an object gives it counts if it is written in the user's code, and not computed.
    """
    parts: dict[str, str] = {}
    imported: list[str] = []
    texts = {_source_file_of(frame.frame) for frame in inspect.stack(0) if is_local(frame.filename)}
    for reached in _reached_from(function):
        if inspect.ismodule(reached):
            imported.append(reached.__name__)
        elif inspect.isclass(reached) and is_local(_file_of(reached)):
            parts[f"class {reached.__qualname__}"] = _of_trees([parse(_own_source(reached))])
        elif inspect.isfunction(reached) and is_local(reached.__code__.co_filename):
            text = _source_file_of(reached)
            texts.add(text)
            used = _used_statements(_flattened(parse(text).body), _global_names(reached.__code__))
            parts |= {key: _of_trees(nodes) for key, nodes in used.items()}
            # The lines of a lambda also hold the call that it is written in, so its bytecode is compared instead.
            own = parse("" if reached.__name__ == "<lambda>" else _own_source(reached))
            if own.body:
                parts[f"{reached.__qualname__}()"] = _of_trees([own])
            else:
                parts[f"{reached.__qualname__} on {sys.implementation.cache_tag}"] = _of_bytecode(reached.__code__)
            nodes = [own, *(node for statements in used.values() for node in statements)]
            imported += imported_names(nodes, reached.__globals__.get("__package__"))
    modules = local_modules(imported)
    literals = {node.value for text in texts for node in ast.walk(parse(text)) if isinstance(node, ast.Constant)}
    values = {
        key: f"text {fingerprint(value)}" if isinstance(value, str) else f"{value!r:.60}"
        for key, value in _bound_values(function).items()
        if isinstance(value, str | int | float) and not is_secret_name(key)
        if (value if isinstance(value, str) else abs(value)) in literals
    }
    definition = _definition_of(function)
    code = _own_print(definition, _source_file_of(definition)).code
    return FunctionPrint(name, code, "", values, parts | _of_modules(modules)), modules


def _used_statements(statements: Iterable[ast.stmt], names: Iterable[str]) -> dict[str, list[ast.stmt]]:
    """Return the statements that define these names, and those that define the names that they use in turn."""
    defining: dict[str, list[ast.stmt]] = defaultdict(list, {_TOP_LEVEL: []})
    for statement in statements:
        for name in _defined_names(statement):
            defining[name].append(statement)
    used: dict[str, list[ast.stmt]] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in ("globals", "eval", "vars"):  # It may look up any name.
            pending += defining.keys() - used.keys() - {name}
        if name in defining and name not in used:
            used[name] = defining[name]
            for statement in defining[name]:
                with suppress(SyntaxError):  # A notebook allows statements, such as `await`, that a module does not.
                    pending += _global_names(compile(ast.unparse(statement), "<statement>", "exec"))
    return used


def _defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a top-level statement sets. One that may have any other effect is top-level code."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            declared = [name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names]
            return [statement.name, *declared, *([_TOP_LEVEL] if statement.decorator_list else [])]
        case ast.Import() | ast.ImportFrom():
            names = [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
            return [_TOP_LEVEL] if names == ["*"] else names
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
            return names if all(isinstance(target, ast.Name) for target in targets) else [*names, _TOP_LEVEL]
    return [_TOP_LEVEL]


def _global_names(code: CodeType) -> Iterator[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in loads)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)


def _reached_from(function: object) -> Iterable[object]:
    """Return the callables and modules that a callable refers to, directly or through the user's other callables."""
    reached: dict[int, object] = {}
    pending = [function]
    while pending:
        item = pending.pop()
        if id(item) not in reached and (callable(item) or inspect.ismodule(item)):
            reached[id(item)] = item
            definition = _definition_of(item)
            if not inspect.ismodule(item) and is_local(_file_of(definition)):
                pending += [definition, *vars(definition).values(), *_bound_values(item).values()]
                pending += [type(getattr(item, "__self__", item)), *getattr(item, "__bases__", ())]
    return reached.values()


def _bound_values(function: Any) -> dict[str, object]:
    """Return the arguments of a partial, the attributes of an object, and the variables that a function reads."""
    values: dict[str, object] = {f"argument {n}": value for n, value in enumerate(getattr(function, "args", ()), 1)}
    values |= getattr(function, "keywords", {})
    inner = inspect.unwrap(getattr(function, "func", function))
    values |= getattr(getattr(inner, "__self__", inner), "__dict__", {})
    if inspect.isfunction(inner):
        values |= {name: inner.__globals__.get(name) for name in _global_names(inner.__code__)}
        values |= inspect.getclosurevars(inner).nonlocals
    return values


def _definition_of(function: Any) -> Any:
    """Return the function or class whose code a callable runs."""
    inner = inspect.unwrap(getattr(function, "func", function))
    inner = getattr(inner, "__func__", inner)
    return inner if inspect.isfunction(inner) or inspect.isclass(inner) else type(inner)


def _file_of(definition: Any) -> str:
    try:
        return inspect.getfile(definition)
    except (OSError, TypeError):  # It is built in, or a class of a notebook.
        return "" if definition.__module__ == "__main__" else ast.__file__


def _source_file_of(definition: Any) -> str:
    try:
        return "".join(inspect.findsource(definition)[0])
    except (OSError, TypeError):  # It was typed at a prompt.
        return ""


def _own_source(definition: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(definition))
    except (OSError, TypeError):
        return ""


def _own_print(definition: Any, text: str) -> FunctionPrint:
    line = definition.__code__.co_firstlineno if inspect.isfunction(definition) else 0
    return print_in(text, definition.__name__, line)


def _flattened(statements: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield a script's statements, with those inside its `if`, `try` and `with` blocks in place of the blocks."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _flattened(ast.iter_child_nodes(statement))
        elif isinstance(statement, ast.stmt):
            yield statement


def _of_trees(trees: Iterable[ast.AST]) -> str:
    return fingerprint(*map(ast.unparse, trees))


def _of_bytecode(code: CodeType) -> str:
    parts = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):  # These, and a jump's target, follow from the layout.
            value = None if instruction.opcode in dis.hasjrel else value
            value = sorted(map(repr, value)) if isinstance(value, frozenset) else value
            parts += [instruction.opname, _of_bytecode(value) if inspect.iscode(value) else repr(value)]
    return fingerprint(*parts)


def _of_modules(modules: Modules) -> dict[str, str]:
    return {
        f"the module {name}": _of_trees(without_main_block(parse(module.source))) for name, module in modules.items()
    }
