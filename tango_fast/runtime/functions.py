"""Users' functions: named in a config as FILE.py:function or module:function, or given to the API as callables."""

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

PICKLED = ".pickle"  # the suffix of the file that holds a callable


class FunctionSource(NamedTuple):
    """A function as it was when the command started. This stays in memory, and only its fingerprint is stored."""

    fingerprint: FunctionFingerprint
    text: str = ""  # of the file that a config names
    modules: Mapping[str, LocalModule] = {}  # the local ones that it imports
    parameters: tuple[str, ...] = ()  # that it is given by name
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
    """Load a function by its name in a config.

    With `known`, a file is not read again, so that an edit does not reach a process that starts later.
    """
    place, _, function = name.rpartition(":")
    sys.path.append("")  # a module in the working directory
    if place.endswith(PICKLED):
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
    if known:
        return found, known
    fingerprint, modules = fingerprint_named_function(found, function, text, module.__package__)
    return found, FunctionSource(fingerprint, text, modules | local_modules([module.__name__]))


def load_hook(hook: Hook) -> Hook:
    """Return the hook with the user's function loaded into this process, and with its source."""
    if hook.name is None:
        return hook
    function, source = load_function(hook.name, hook.source)
    return replace(hook, function=function, source=source)


@contextmanager
def named_callable(function: Callable[..., object], key: str) -> Iterator[str]:
    """Yield a name by which other processes can load a callable. Its file is temporary, since it may hold a key."""
    import cloudpickle

    if not callable(function):
        raise InputError(f"{key} = {function!r}: give a function")
    name = getattr(function, "__name__", "function")
    fingerprint, modules = fingerprint_callable(function, name)
    try:
        stored = cloudpickle.dumps((function, FunctionSource(fingerprint, modules=modules)))
    except Exception as error:  # pickling calls the objects' own code
        raise InputError(
            f"{key} cannot be sent to other processes ({describe_user_error(error)}): give a plain function"
        ) from None
    with tempfile.NamedTemporaryFile(dir=node_folder(), suffix=PICKLED) as file:
        file.write(stored)
        file.flush()
        yield f"{file.name}:{name}"


def requested_arguments(function: Callable[..., object], offered: Collection[str]) -> tuple[str, ...]:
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


def call_hook(hook: Hook, **values: object) -> Any:
    """Call a loaded hook's function with those of the values that it names."""
    assert hook.function, "the hook has not been loaded"
    return hook.function(**{name: values[name] for name in requested_arguments(hook.function, hook.arguments)})


def _read(path: str) -> str:
    with open_text(Path(path).expanduser()) as file:
        return file.read()
