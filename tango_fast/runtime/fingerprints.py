"""Fingerprints a user's function, with the definitions that it uses and the local modules that it imports.

Only syntax trees are hashed, so comments, docstrings, formatting and values computed at run time do not count.
"""

import ast
import dis
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from tango_fast.runtime.files import fingerprint
from tango_fast.runtime.reachable import definition_of, global_names, is_local_class, reached_from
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
_LOOKS_UP_ANY_NAME = re.compile(r"(?<![.\w])(globals\(\)|vars\(\)|sys\.modules\[)")
_IMPORTS = ast.Import | ast.ImportFrom
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


@dataclass(frozen=True)
class FunctionFingerprint:
    """What a resume compares. An empty or missing fingerprint is unknown, and equals any other."""

    name: str = ""
    code: str = ""  # of the function's own syntax tree
    file: str = ""  # of its whole file. It is compared only with a run that recorded no `parts`.
    values: Mapping[str, str] = field(default_factory=dict)  # the literals that a callable has bound
    parts: Mapping[str, str] = field(default_factory=dict)  # of each definition and local module that it uses

    def changes_since(self, earlier: "FunctionFingerprint") -> list[str]:
        """Return the names of the parts that differ."""
        # Where both have a name's definition, that decides, since its value may have been computed at run time.
        defined = earlier.parts.keys() & self.parts.keys()
        was = {self.name: earlier.code, "its file": "" if earlier.parts else earlier.file, **earlier.values}
        was = {name: value for name, value in was.items() if name.partition(".")[0] not in defined}
        now = {self.name: self.code, "its file": self.file, **self.values}
        pairs = ((earlier.parts, self.parts), (was, now))
        changed = (name for old, new in pairs for name in new if old.get(name) and new[name] not in ("", old[name]))
        return list(dict.fromkeys(changed))


def print_in(text: str, name: str, line: int = 0) -> FunctionFingerprint:
    """Fingerprint the function or class with this name in a file's text, or the lambda on this line."""
    tree = parse(textwrap.dedent(text))
    own = [
        node
        for node in ast.walk(tree)
        if (isinstance(node, DEFINITIONS) and node.name == name)
        or (isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line)
    ]
    code = fingerprint(*map(ast.unparse, own)) if own else ""
    return FunctionFingerprint(name, code, fingerprint(ast.unparse(tree)) if tree.body else "")


def fingerprint_named_function(
    function: Callable[..., object], name: str, text: str, package: str | None
) -> tuple[FunctionFingerprint, Modules]:
    """Fingerprint a function that a config names. All of its file's top-level code runs, so all of it counts."""
    statements = without_main_block(parse(text))
    used = _used_statements(statements, [name, _TOP_LEVEL])
    imports = [statement for statement in statements if isinstance(statement, _IMPORTS)]
    names = imported_names([*imports, *(node for nodes in used.values() for node in nodes)], package)
    modules = local_modules([*names, *([package] if package else [])])
    parts = {key: _of_trees(nodes) for key, nodes in used.items()} | _of_modules(modules)
    parts["the local modules that it imports"] = fingerprint(*sorted(modules))
    parts |= _of_other_files((value for _, value in reached_from(function)), modules)
    return replace(_own_print(definition_of(function), text), name=name, parts=parts), modules


def fingerprint_callable(function: Callable[..., object], name: str) -> tuple[FunctionFingerprint, Modules]:
    """Fingerprint a function that was given to the API.

    Its file is often the script that starts the run, so only the definitions that it reaches count. A value that a
    partial, a closure or an object gives it counts if it is written in the user's code, and not computed.
    """
    parts: dict[str, str] = {}
    imported: list[str] = []
    texts = {_source_file_of(frame.frame) for frame in inspect.stack(0) if is_local(frame.filename)}
    found = list(reached_from(function))
    for _, reached in found:
        if inspect.ismodule(reached):
            imported.append(reached.__name__)
        elif inspect.isclass(reached) and is_local_class(reached):
            parts[reached.__qualname__] = _of_trees(parse(_own_source(reached)).body)
        elif inspect.isfunction(reached) and is_local(reached.__code__.co_filename):
            text = _source_file_of(reached)
            texts.add(text)
            used = _used_statements(_flattened(parse(text).body), global_names(reached.__code__))
            parts |= {key: _of_trees(nodes) for key, nodes in used.items()}
            # The lines of a lambda also hold the call that it is written in, so its bytecode is compared instead.
            own = parse("" if reached.__name__ == "<lambda>" else _own_source(reached.__code__))
            if own.body:
                parts[reached.__code__.co_qualname] = _of_trees(own.body)
            else:
                parts[f"{reached.__qualname__} on {sys.implementation.cache_tag}"] = _of_bytecode(reached.__code__)
            nodes = [own, *(node for statements in used.values() for node in statements)]
            imported += imported_names(nodes, reached.__globals__.get("__package__"))
    modules = local_modules(imported)
    literals = {node.value for text in texts for node in ast.walk(parse(text)) if isinstance(node, ast.Constant)}
    parts |= _of_modules(modules) | _of_other_files((value for _, value in found), modules)
    definition = definition_of(function)
    code = _own_print(definition, _source_file_of(definition)).code
    return FunctionFingerprint(name, code, "", _written_values(found, literals), parts), modules


def _written_values(reached: Sequence[tuple[str, object]], literals: Container[object]) -> dict[str, str]:
    """Describe the values that the user has written as literals, except those that the functions assign as they run."""
    functions = (value for _, value in reached if inspect.isfunction(value) and value.__name__ != "__init__")
    instructions = (instruction for function in functions for instruction in dis.get_instructions(function))
    assigned = {instruction.argval for instruction in instructions if instruction.opname in _ASSIGNMENTS}
    values = {}
    for path, value in reached:
        if not path or assigned.intersection(path.split(".")):
            continue
        if isinstance(value, str) and value in literals:
            values[path] = f"text {fingerprint(value)}"  # It may be a key.
        elif value is None or (isinstance(value, int | float) and abs(value) in literals):
            values[path] = f"{value!r:.60}"
        elif inspect.isfunction(value):
            values.setdefault(path, value.__qualname__)
    for path, value in reached:
        if isinstance(value, partial):
            values[f"the arguments of {path or 'the partial'}"] = f"{len(value.args)}, {sorted(value.keywords)}"
    return values


def _used_statements(statements: Iterable[ast.stmt], names: Iterable[str]) -> dict[str, list[ast.stmt]]:
    """Return the statements that define these names, and those that define the names that they use in turn."""
    defining: dict[str, list[ast.stmt]] = defaultdict(list, {_TOP_LEVEL: []})
    for statement in statements:
        for name in _defined_names(statement):
            is_module = name != _TOP_LEVEL and any(isinstance(earlier, _IMPORTS) for earlier in defining[name])
            if not (is_module and isinstance(statement, ast.Expr)):  # `tango_fast.train(…)` does not define it.
                defining[name].append(statement)
    used: dict[str, list[ast.stmt]] = {}
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in defining and name not in used:
            used[name] = defining[name]
            for statement in defining[name]:
                if _LOOKS_UP_ANY_NAME.search(ast.unparse(statement)):
                    pending += defining
                with suppress(SyntaxError):  # A notebook allows statements, such as `await`, that a module does not.
                    pending += global_names(compile(ast.unparse(statement), "<statement>", "exec"))
    return used


def _defined_names(statement: ast.stmt) -> list[str]:
    """Return the names that a top-level statement sets. One that may have any other effect is top-level code."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            declared = [name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names]
            may_register = statement.decorator_list or getattr(statement, "bases", None)
            return [statement.name, *declared, *([_TOP_LEVEL] if may_register else [])]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):  # as in `CHECKS.append(check)`
            return [name, _TOP_LEVEL]
        case ast.Import() | ast.ImportFrom():
            names = [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
            return [_TOP_LEVEL] if names == ["*"] else names
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
            return names if all(isinstance(target, ast.Name) for target in targets) else [*names, _TOP_LEVEL]
    return [_TOP_LEVEL]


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


def _own_print(definition: Any, text: str) -> FunctionFingerprint:
    line = definition.__code__.co_firstlineno if inspect.isfunction(definition) else 0
    return print_in(text, definition.__name__, line)


def _flattened(statements: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield a script's statements, with those inside its `if`, `try` and `with` blocks in place of the blocks."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _flattened(ast.iter_child_nodes(statement))
        elif isinstance(statement, ast.stmt):
            yield statement


def _of_trees(statements: Iterable[ast.stmt]) -> str:
    """Fingerprint statements, whatever the order and grouping of their imports."""
    imports = set()
    others = []
    for statement in statements:
        if isinstance(statement, _IMPORTS):
            origin = getattr(statement, "level", 0), getattr(statement, "module", "")
            imports |= {f"{origin} {ast.unparse(alias)}" for alias in statement.names}
        else:
            others.append(ast.unparse(statement))
    return fingerprint(*sorted(imports), *others)


def _of_other_files(reached: Iterable[object], modules: Modules) -> dict[str, str]:
    """Fingerprint the local modules that were loaded without an import statement, as by `spec_from_file_location`."""
    loaded = (vars(value).get("__file__") or "" for value in reached if inspect.ismodule(value))
    paths = {Path(file).absolute() for file in loaded if file.endswith(".py") and is_local(file)}
    return {
        f"the file {path.name}": _of_trees(without_main_block(parse(path.read_bytes())))
        for path in sorted(paths - {Path(module.path) for module in modules.values()})
    }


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
