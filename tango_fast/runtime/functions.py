"""Loads and calls users' functions.

A config names one as FILE.py:function or module:function. A callable that is given to the Python API is pickled to a
temporary file, so that it has such a name too.
"""

import inspect
import pickle
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from tango_fast.config.hooks import Hook
from tango_fast.errors import InputError
from tango_fast.runtime.files import node_folder, open_text
from tango_fast.runtime.fingerprints import FunctionFingerprint, fingerprint_callable, fingerprint_named_function
from tango_fast.runtime.redaction import describe_user_error
from tango_fast.runtime.user_modules import LocalModule, local_modules

PICKLED = ".pickle"  # The file that holds a pickled callable has this suffix.


class FunctionSource(NamedTuple):
    """A function as it was when the command started. This stays in memory, and only its fingerprint is stored.

    Attributes:
        text: The contents of the file that the config names.
        modules: The local modules that the function imports.
        parameters: The names of the arguments that it is passed.
    """

    fingerprint: FunctionFingerprint
    text: str = ""
    modules: Mapping[str, LocalModule] = {}
    parameters: tuple[str, ...] = ()
    is_async: bool = False


class RecordedModules:
    """An entry for `sys.meta_path` that imports modules as they were recorded, whatever their files now hold."""

    def __init__(self, modules: Mapping[str, LocalModule]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        module = self._modules.get(name)
        return spec_from_file_location(name, module.path, loader=_RecordedLoader(name, module)) if module else None


class _RecordedLoader(SourceFileLoader):
    def __init__(self, name: str, module: LocalModule) -> None:
        super().__init__(name, module.path)
        self._source = module.source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec")


def load_function(name: str, known: FunctionSource | None = None) -> tuple[Callable[..., Any], FunctionSource]:
    """Load a function by its name in a config, and return it with its source.

    If its source is already `known`, its file is not read again, so that an edit does not reach a later process.
    """
    location, _, function_name = name.rpartition(":")
    sys.path.append("")  # The module may be in the working directory.
    if location.endswith(PICKLED):
        function, source = pickle.loads(Path(location).read_bytes())
        return function, known or source
    if location.endswith(".py"):
        text = known.text if known else _read_text(location)
        module = sys.modules[f"tango_user_{function_name}"] = ModuleType(f"tango_user_{function_name}")
        module.__file__ = location
        exec(compile(text, location, "exec"), vars(module))
    else:
        module = import_module(location)
        text = _read_text(module.__file__) if module.__file__ and module.__file__.endswith(".py") else ""
    function = getattr(module, function_name, None)
    if not callable(function):
        raise LookupError(f"{location} has no function {function_name}")
    if known:
        return function, known
    fingerprint, modules = fingerprint_named_function(function, function_name, text, module.__package__)
    return function, FunctionSource(fingerprint, text, modules | local_modules([module.__name__]))


def load_hook(hook: Hook) -> Hook:
    """Return the hook with the user's function loaded into this process, and with its source."""
    if hook.name is None:
        return hook
    function, source = load_function(hook.name, hook.source)
    return replace(hook, function=function, source=source)


@contextmanager
def named_callable(function: Callable[..., object], key: str) -> Iterator[str]:
    """Yield a name by which other processes can load a callable. Its file is temporary, since it may hold secrets."""
    import cloudpickle

    if not callable(function):
        raise InputError(f"{key} = {function!r}: give a function")
    name = getattr(function, "__name__", "function")
    fingerprint, modules = fingerprint_callable(function, name)
    try:
        pickled = cloudpickle.dumps((function, FunctionSource(fingerprint, modules=modules)))
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        cause = describe_user_error(error)
        raise InputError(f"{key} cannot be sent to other processes ({cause}): give a plain function") from None
    with tempfile.NamedTemporaryFile(dir=node_folder(), suffix=PICKLED) as file:
        file.write(pickled)
        file.flush()
        yield f"{file.name}:{name}"


def requested_arguments(function: Callable[..., object], offered: Collection[str]) -> tuple[str, ...]:
    """Return the offered arguments that the function takes by name.

    Raise a TypeError if it takes none of them, or requires an argument that is not offered.
    """
    parameters = inspect.signature(function).parameters.values()
    keywords = [param for param in parameters if param.kind in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY)]
    unknown = ", ".join(param.name for param in keywords if param.default is param.empty and param.name not in offered)
    names = tuple(param.name for param in keywords if param.name in offered)
    if unknown or not names:
        raise TypeError(f"it takes {unknown or 'nothing by name'}, but may ask only for {', '.join(offered)}")
    return names


def call_hook(hook: Hook, **values: object) -> Any:
    """Call a loaded hook's function with those of the values that it names."""
    assert hook.function, "the hook has not been loaded"
    return hook.function(**{name: values[name] for name in requested_arguments(hook.function, hook.arguments)})


def _read_text(path: str) -> str:
    with open_text(Path(path).expanduser()) as file:
        return file.read()
