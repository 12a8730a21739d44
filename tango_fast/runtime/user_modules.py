"""Parses the user's Python files, and finds the local modules that they import, without running any."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

_NEVER_LOCAL = {"tango_fast", "tango_kernels", *sys.stdlib_module_names}
DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class LocalModule(NamedTuple):
    path: str
    source: bytes


Modules = dict[str, LocalModule]  # by name


def local_modules(names: Iterable[str]) -> Modules:
    """Return the user's own modules among these names, and those that they import in turn. None is run."""
    found: Modules = {}
    pending = list(names)
    while pending:
        for name, path in _module_files(pending.pop()):
            if name not in found:
                found[name] = LocalModule(str(path), path.read_bytes())
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                pending += imported_names(without_main_block(parse(found[name].source)), package)
    return found


def _module_files(name: str) -> Iterator[tuple[str, Path]]:
    """Yield the local files that importing a dotted name runs. A `*` in the name stands for any text."""
    top, *rest = name.split(".")
    with suppress(ImportError, ValueError):  # The module is optional, or was made at run time.
        spec = None if top in _NEVER_LOCAL else find_spec(top)
        if spec and spec.origin and spec.origin.endswith(".py") and is_local(spec.origin):
            yield top, Path(spec.origin).absolute()
        for folder in filter(is_local, (spec and spec.submodule_search_locations) or ()):
            for depth in range(1, len(rest) + 1):
                pattern = "/".join(rest[:depth])
                for path in sorted([*Path(folder).glob(f"{pattern}/__init__.py"), *Path(folder).glob(f"{pattern}.py")]):
                    parts = path.relative_to(folder).with_suffix("").parts
                    yield ".".join([top, *parts]).removesuffix(".__init__"), path.absolute()


def is_local(path: str) -> bool:
    """Return whether a file is the user's own, and not part of Python, an installed package or this one."""
    foreign = (Path(ast.__file__).parent, Path(__file__).parents[1])
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not is_installed and not path.startswith("<frozen") and not any(map(Path(path).is_relative_to, foreign))


def imported_names(trees: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):  # A relative import outside a package fails when it runs.
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Call(func=called, args=[ast.Constant(value=str(name))]):
                if ast.unparse(called).endswith(("import_module", "__import__")):
                    yield name
            case ast.Call(func=called, args=[ast.JoinedStr(values=[ast.Constant(value=str(prefix)), *_])]):
                if ast.unparse(called).endswith("import_module"):  # as in `import_module(f"tasks.{name}")`
                    yield f"{prefix}*"


def parse(source: str | bytes) -> ast.Module:
    """Return the syntax tree without docstrings. It is empty if the text is not Python, as a notebook's cell may be."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return ast.parse("")
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | DEFINITIONS) and ast.get_docstring(node):
            node.body = node.body[1:]
    return tree


def without_main_block(tree: ast.Module) -> list[ast.stmt]:
    """Return the statements that have an effect on import, so also without strings that serve as comments."""
    kept = (node for node in tree.body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)))
    return [node for node in kept if not ast.unparse(node).startswith("if __name__ == '__main__':")]
