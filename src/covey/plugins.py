"""Loads the user's own code by name: `file.py:name` or `package.module.name`."""

import hashlib
import importlib
import importlib.abc
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.errors import InputError, short_repr, suggest, user_code
from covey.redaction import register_secrets

_IN_FILE = re.compile(r"(?P<file>.+\.py):(?P<name>[\w.]+)")
_DOTTED = re.compile(r"(?P<module>\w+(\.\w+)*)[.:](?P<name>\w+)")
SOURCES: dict[str, tuple[Path, bytes]] = {}  # by module name: each imported file, and its contents at the time


def is_reference(text: str) -> bool:
    """Whether the text has a form that `load` takes."""
    return bool(_IN_FILE.fullmatch(text) or _DOTTED.fullmatch(text))


def load(reference: str) -> Any:
    """Imports the object named by `file.py:name` or `package.module.name`."""
    if reference.endswith(".py"):
        raise InputError(f"'{reference}' names a file but nothing in it. Write {Path(reference).name}:NAME.")
    if match := _IN_FILE.fullmatch(reference):
        found: Any = _import_file(Path(match["file"]))
    elif match := _DOTTED.fullmatch(reference):
        found = _import_module(match["module"])
    else:
        raise InputError(f"'{reference}' is neither file.py:name nor a dotted path.")
    for name in match["name"].split("."):
        if not hasattr(found, name):
            offered = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise InputError(f"{reference}: there is no '{name}'. {suggest(name, offered)}")
        found = getattr(found, name)
    return found


def import_extra(module: str, extra: str) -> Any:
    """Imports an optional library, or says how to install it. The extra is named after its package."""
    if (spec := importlib.util.find_spec(module)) is None or spec.origin is None:  # a plain folder has no origin
        raise InputError(f"{extra} is not installed. Install covey's `{extra}` extra, or run: pip install {extra}")
    return importlib.import_module(module)


def load_callable(given: Any, key: str) -> Callable[..., Any]:
    """Loads the function that the setting `key` names or holds. In a mapping, keys beside `use` are arguments."""
    if isinstance(given, Mapping):
        arguments = dict(given)
        found = load_callable(arguments.pop("use", None), key)
        try:
            signature = inspect.signature(found)
            (signature.bind if isinstance(found, type) else signature.bind_partial)(**arguments)
        except TypeError as error:
            raise InputError(f"{key}: {getattr(found, '__name__', found)} cannot take these keys: {error}.") from None
        with user_code(f"Making the {key}"):
            if isinstance(found, type):
                return load_callable(found(**arguments), key)
        return partial(found, **arguments) if arguments else found
    found = load(given) if isinstance(given, str) else given
    if not callable(found):
        raise InputError(f"{key}: {short_repr(given)} is not a function.")
    bound = {**getattr(unwrap_partial(found), "__dict__", {}), **(found.keywords if isinstance(found, partial) else {})}
    register_secrets({name: value for name, value in bound.items() if _is_setting(value)})  # its errors may quote them
    return found  # type: ignore[no-any-return]


def _is_setting(value: Any) -> bool:
    """Whether it is text, or a few texts, and not data that could be slow to search."""
    if isinstance(value, dict | list | tuple) and len(value) < 100:
        return all(isinstance(item, str) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def unwrap_partial(function: Any) -> Any:
    """Returns the function inside any number of `partial`s."""
    return unwrap_partial(function.func) if isinstance(function, partial) else function


def callable_name(function: Any) -> str:
    """Returns the name to show for a callable. A `partial` has its function's name, unless it was given one."""
    named = function if hasattr(function, "__name__") else unwrap_partial(function)
    return str(getattr(named, "__name__", type(named).__name__))


def is_async(function: Any) -> bool:
    """Whether calling it returns a coroutine, even through a `partial` or an object's `__call__`."""
    return any(map(inspect.iscoroutinefunction, (inner := unwrap_partial(function), type(inner).__call__)))


def reference_to(thing: Any) -> str:
    """Returns text that `load` turns back into `thing`, or failing that a description in angle brackets."""
    name = getattr(thing, "__qualname__", "<")
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return f"<Python {getattr(thing, '__name__', type(thing).__name__)}>"
    file = getattr(module, "__file__", None)
    return f"{module.__name__}.{name}" if module.__package__ or not file else f"{file}:{name}"


class SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports modules from a copy of `SOURCES`, so that a worker runs the same code even if the files changed."""

    def __init__(self, sources: dict[str, tuple[Path, bytes]]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: Any) -> Any:
        known = self._sources.get(name)
        return known and importlib.util.spec_from_file_location(name, known[0], loader=self)

    def exec_module(self, module: ModuleType) -> None:
        path, source = self._sources[module.__name__]
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Paths in a run file are relative to that file.")
    source = path.read_bytes()
    # Keyed by content: one module per file, yet an edit between two runs in one process is seen.
    name = f"{path.stem}_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        make_importable(path.resolve().parent)
        try:
            with user_code(f"Loading {path}"):
                exec(compile(source, path.resolve(), "exec", dont_inherit=True), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    SOURCES[name] = path.resolve(), source
    return sys.modules[name]


def _import_module(name: str) -> ModuleType:
    make_importable(Path.cwd())
    with user_code(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"There is no module '{error.name}'. For a file, write FILE.py:NAME.") from None


def make_importable(folder: Path) -> None:
    """Lets modules be imported from the folder."""
    # Last, so that a user's `math.py` or `datasets.py` cannot shadow a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
