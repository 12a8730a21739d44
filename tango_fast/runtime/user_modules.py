"""Static analysis of the user's Python files, which finds the local modules that they import without running them."""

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
    """A module of the user's own code, with its source as it was when the file was read."""

    path: str
    source: bytes


Modules = dict[str, LocalModule]  # The keys are the modules' dotted names.


def local_modules(names: Iterable[str]) -> Modules:
    """Return the user's own modules among `names`, and recursively those that they import, without running any."""
    modules: Modules = {}
    pending = list(names)
    while pending:
        for name, path in _module_files(pending.pop()):
            if name not in modules:
                modules[name] = LocalModule(str(path), path.read_bytes())
                package = name if path.stem == "__init__" else name.rpartition(".")[0]
                pending += imported_names(import_time_statements(parse(modules[name].source)), package)
    return modules


def _module_files(name: str) -> Iterator[tuple[str, Path]]:
    """Yield the module name and path of each local file that importing `name` would run. A `*` is a wildcard."""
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
    library_folders = (Path(ast.__file__).parent, Path(__file__).parents[1])
    is_installed = {"site-packages", "dist-packages"} & set(Path(path).parts)
    return not (is_installed or path.startswith("<frozen") or any(map(Path(path).is_relative_to, library_folders)))


def imported_names(trees: Iterable[ast.AST], package: str | None) -> Iterator[str]:
    """Yield the absolute dotted names that the trees import, by statements or by calls such as `import_module`.

    `package` resolves relative imports. `import_module(f"tasks.{name}")` yields the pattern `tasks.*`.
    """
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
                if ast.unparse(called).endswith("import_module"):
                    yield f"{prefix}*"


def parse(source: str | bytes) -> ast.Module:
    """Return the syntax tree of the source, without docstrings.

    The tree is empty if the source is not valid Python, which can happen with a notebook's cell.
    """
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return ast.parse("")
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | DEFINITIONS) and ast.get_docstring(node):
            node.body = node.body[1:]
    return tree


def import_time_statements(tree: ast.Module) -> list[ast.stmt]:
    """Return the statements that have an effect when the module is imported.

    That leaves out the `if __name__ == "__main__"` block, and bare strings that serve as comments.
    """
    kept = (node for node in tree.body if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)))
    return [node for node in kept if not ast.unparse(node).startswith("if __name__ == '__main__':")]
