"""Fingerprints of a user's functions, by which a resumed run detects that a function has changed.

A fingerprint covers the function, the definitions that it uses, and the local modules that it imports. Only syntax
trees are hashed, so comments, docstrings, formatting and values computed at run time do not affect it.

Run folders store the fingerprints. Changing what is hashed, or a key of `parts` or `values`, affects their resumes.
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
from tango_fast.runtime.reachable import definition_of, global_names, is_local_class, walk_references
from tango_fast.runtime.user_modules import (
    DEFINITIONS,
    Modules,
    import_time_statements,
    imported_names,
    is_local,
    local_modules,
    parse,
)

_TOP_LEVEL = "the file's top-level code"  # Statements that may have side effects are grouped under this name.
_LOOKS_UP_ANY_NAME = re.compile(r"(?<![.\w])(globals\(\)|vars\(\)|sys\.modules\[)")
_IMPORTS = ast.Import | ast.ImportFrom
_ASSIGNMENTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")


@dataclass(frozen=True)
class FunctionFingerprint:
    """The hashes that identify a user's function. A hash that is empty or missing is unknown, and matches any other."""

    name: str = ""
    code: str = ""  # This is the hash of the function's own syntax tree.
    file: str = ""  # This is the hash of its entire file. It is compared only with a run that recorded no `parts`.
    values: Mapping[str, str] = field(default_factory=dict)  # These describe the literals that a callable has bound.
    parts: Mapping[str, str] = field(default_factory=dict)  # Each definition and local module that it uses has a hash.

    def changes_since(self, earlier: "FunctionFingerprint") -> list[str]:
        """Return the names of the definitions, modules and values that differ from those of `earlier`."""
        # If both fingerprints have a name's definition, its value is ignored, since that may be computed at run time.
        defined = earlier.parts.keys() & self.parts.keys()
        before = {self.name: earlier.code, "its file": "" if earlier.parts else earlier.file, **earlier.values}
        before = {name: value for name, value in before.items() if name.partition(".")[0] not in defined}
        after = {self.name: self.code, "its file": self.file, **self.values}
        pairs = ((earlier.parts, self.parts), (before, after))
        changed = (name for old, new in pairs for name in new if old.get(name) and new[name] not in ("", old[name]))
        return list(dict.fromkeys(changed))


def fingerprint_source(text: str, name: str, line: int = 0) -> FunctionFingerprint:
    """Fingerprint the function or class called `name` in the source `text`, filling in only `code` and `file`.

    A lambda has the name "<lambda>", and is found by its `line`.
    """
    tree = parse(textwrap.dedent(text))
    definitions = [
        node
        for node in ast.walk(tree)
        if (isinstance(node, DEFINITIONS) and node.name == name)
        or (isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line)
    ]
    code = fingerprint(*map(ast.unparse, definitions)) if definitions else ""
    return FunctionFingerprint(name, code, fingerprint(ast.unparse(tree)) if tree.body else "")


def fingerprint_named_function(
    function: Callable[..., object], name: str, text: str, package: str | None
) -> tuple[FunctionFingerprint, Modules]:
    """Return the fingerprint of a function that a config names, and the local modules that it imports.

    `text` is the source of the function's file. Loading the function runs that file, so the fingerprint also covers
    all top-level code that may have side effects. `package` resolves relative imports.
    """
    statements = import_time_statements(parse(text))
    used = _used_statements(statements, [name, _TOP_LEVEL])
    imports = [statement for statement in statements if isinstance(statement, _IMPORTS)]
    names = imported_names([*imports, *(node for nodes in used.values() for node in nodes)], package)
    modules = local_modules([*names, *([package] if package else [])])
    parts = {key: _hash_statements(nodes) for key, nodes in used.items()} | _hash_modules(modules)
    parts["the local modules that it imports"] = fingerprint(*sorted(modules))
    parts |= _hash_other_files(walk_references(function), modules)
    return replace(_fingerprint_definition(definition_of(function), text), name=name, parts=parts), modules


def fingerprint_callable(function: Callable[..., object], name: str) -> tuple[FunctionFingerprint, Modules]:
    """Return the fingerprint of a callable that was passed to the Python API, and the local modules that it imports.

    Its file is often the script that starts the run, so the fingerprint covers only the definitions that it reaches.
    A value bound by a partial, a closure or an object is covered only if it appears as a literal in the user's code.
    """
    parts: dict[str, str] = {}
    imported: list[str] = []
    texts = {_file_text_of(frame.frame) for frame in inspect.stack(0) if is_local(frame.filename)}
    reachable = list(walk_references(function))
    for _, reached in reachable:
        if inspect.ismodule(reached):
            imported.append(reached.__name__)
        elif inspect.isclass(reached) and is_local_class(reached):
            parts[reached.__qualname__] = _hash_statements(parse(_source_of(reached)).body)
        elif inspect.isfunction(reached) and is_local(reached.__code__.co_filename):
            text = _file_text_of(reached)
            texts.add(text)
            used = _used_statements(_flatten_blocks(parse(text).body), global_names(reached.__code__))
            parts |= {key: _hash_statements(nodes) for key, nodes in used.items()}
            # The lines of a lambda also hold the call that it is written in, so its bytecode is compared instead.
            tree = parse("" if reached.__name__ == "<lambda>" else _source_of(reached.__code__))
            if tree.body:
                parts[reached.__code__.co_qualname] = _hash_statements(tree.body)
            else:
                parts[f"{reached.__qualname__} on {sys.implementation.cache_tag}"] = _hash_bytecode(reached.__code__)
            nodes = [tree, *(node for statements in used.values() for node in statements)]
            imported += imported_names(nodes, reached.__globals__.get("__package__"))
    modules = local_modules(imported)
    literals = {node.value for text in texts for node in ast.walk(parse(text)) if isinstance(node, ast.Constant)}
    parts |= _hash_modules(modules) | _hash_other_files(reachable, modules)
    definition = definition_of(function)
    code = _fingerprint_definition(definition, _file_text_of(definition)).code
    return FunctionFingerprint(name, code, "", _describe_literals(reachable, literals), parts), modules


def _describe_literals(reached: Sequence[tuple[str, object]], literals: Container[object]) -> dict[str, str]:
    """Return a description of each reached value that is None or one of `literals`, keyed by the value's path.

    Functions are described by their names, and partials by the arguments that they bind. A variable that a function
    other than `__init__` assigns to is left out, because it holds state and not a setting.
    """
    functions = (value for _, value in reached if inspect.isfunction(value) and value.__name__ != "__init__")
    instructions = (instruction for function in functions for instruction in dis.get_instructions(function))
    assigned = {instruction.argval for instruction in instructions if instruction.opname in _ASSIGNMENTS}
    values = {}
    for path, value in reached:
        if not path or assigned.intersection(path.split(".")):
            continue
        if isinstance(value, str) and value in literals:
            values[path] = f"text {fingerprint(value)}"  # Only a hash is stored, since the string may be an API key.
        elif value is None or (isinstance(value, int | float) and abs(value) in literals):
            values[path] = f"{value!r:.60}"
        elif inspect.isfunction(value):
            values.setdefault(path, value.__qualname__)
    for path, value in reached:
        if isinstance(value, partial):
            values[f"the arguments of {path or 'the partial'}"] = f"{len(value.args)}, {sorted(value.keywords)}"
    return values


def _used_statements(statements: Iterable[ast.stmt], names: Iterable[str]) -> dict[str, list[ast.stmt]]:
    """Return the statements that define each of `names`, and recursively each name that those statements use."""
    defining: dict[str, list[ast.stmt]] = defaultdict(list, {_TOP_LEVEL: []})
    for statement in statements:
        for name in _defined_names(statement):
            is_module = name != _TOP_LEVEL and any(isinstance(earlier, _IMPORTS) for earlier in defining[name])
            # A call into an imported module, such as `tango_fast.train(…)`, is no part of that name's definition.
            if not (is_module and isinstance(statement, ast.Expr)):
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
    """Return the names that a top-level statement sets or mutates, with `_TOP_LEVEL` if it may have other effects."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            declared = [name for node in ast.walk(statement) if isinstance(node, ast.Global) for name in node.names]
            may_register = statement.decorator_list or getattr(statement, "bases", None)
            return [statement.name, *declared, *([_TOP_LEVEL] if may_register else [])]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
            return [name, _TOP_LEVEL]  # A method call such as `CHECKS.append(check)` may mutate the object.
        case ast.Import() | ast.ImportFrom():
            names = [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
            return [_TOP_LEVEL] if names == ["*"] else names
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            names = [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
            return names if all(isinstance(target, ast.Name) for target in targets) else [*names, _TOP_LEVEL]
    return [_TOP_LEVEL]


def _file_text_of(definition: Any) -> str:
    """Return the text of the file that contains a function, class or frame, or an empty string if there is none."""
    try:
        return "".join(inspect.findsource(definition)[0])
    except (OSError, TypeError):  # The code was typed at an interactive prompt.
        return ""


def _source_of(definition: Any) -> str:
    """Return the dedented source of a class or code object, or an empty string if it is not available."""
    try:
        return textwrap.dedent(inspect.getsource(definition))
    except (OSError, TypeError):
        return ""


def _fingerprint_definition(definition: Any, text: str) -> FunctionFingerprint:
    line = definition.__code__.co_firstlineno if inspect.isfunction(definition) else 0
    return fingerprint_source(text, definition.__name__, line)


def _flatten_blocks(statements: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield a script's statements, replacing each `if`, `try` and `with` block by the statements inside it."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _flatten_blocks(ast.iter_child_nodes(statement))
        elif isinstance(statement, ast.stmt):
            yield statement


def _hash_statements(statements: Iterable[ast.stmt]) -> str:
    """Return a hash of the statements that does not depend on the order or grouping of their imports."""
    imports = set()
    others = []
    for statement in statements:
        if isinstance(statement, _IMPORTS):
            origin = getattr(statement, "level", 0), getattr(statement, "module", "")
            imports |= {f"{origin} {ast.unparse(alias)}" for alias in statement.names}
        else:
            others.append(ast.unparse(statement))
    return fingerprint(*sorted(imports), *others)


def _hash_other_files(reached: Iterable[tuple[str, object]], modules: Modules) -> dict[str, str]:
    """Hash each reached local module that is not in `modules`, such as one that `spec_from_file_location` loaded."""
    loaded = (vars(value).get("__file__") or "" for _, value in reached if inspect.ismodule(value))
    paths = {Path(file).absolute() for file in loaded if file.endswith(".py") and is_local(file)}
    return {
        f"the file {path.name}": _hash_source(path.read_bytes())
        for path in sorted(paths - {Path(module.path) for module in modules.values()})
    }


def _hash_bytecode(code: CodeType) -> str:
    """Return a hash of a function's instructions that does not depend on how its source is formatted."""
    parts = []
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):  # These and jump targets depend on the formatting.
            value = None if instruction.opcode in dis.hasjrel else value
            value = sorted(map(repr, value)) if isinstance(value, frozenset) else value
            parts += [instruction.opname, _hash_bytecode(value) if inspect.iscode(value) else repr(value)]
    return fingerprint(*parts)


def _hash_modules(modules: Modules) -> dict[str, str]:
    return {f"the module {name}": _hash_source(module.source) for name, module in modules.items()}


def _hash_source(source: bytes) -> str:
    """Return a hash of the statements that run when a file with this source is imported."""
    return _hash_statements(import_time_statements(parse(source)))
