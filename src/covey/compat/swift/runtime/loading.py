"""Running plugin files, so that the registries hold what they, and no earlier run's, put there."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from covey.compat.swift.runtime import modules
from covey.errors import InputError, first_line, suggest, user_code

_BUILT_IN = {name: dict(registry) for name, registry in modules.REGISTRIES.items()}


@dataclass(frozen=True)
class Plugins:
    """The files as they were when the run began, which is how a worker that starts later gets them."""

    files: tuple[tuple[Path, bytes], ...]

    _loaded: ClassVar["Plugins | None"] = None
    _modules: ClassVar[list[str]] = []  # that the loaded files brought in
    _folders: ClassVar[list[str]] = []

    @classmethod
    def at(cls, paths: Sequence[str]) -> "Plugins":
        files = dict.fromkeys(Path(path).resolve() for path in paths)
        for file in (file for file in files if not file.is_file()):
            raise InputError(f"external_plugins: {file} does not exist.")
        return cls(tuple((file, file.read_bytes()) for file in files))

    def find(self, registry: str, key: str) -> Any:
        self.load()
        return registered(registry, key)

    def replace(self, registry: str, key: str) -> bool:
        """Whether they register something else under a built-in's key."""
        self.load()
        return modules.REGISTRIES[registry].get(key) is not _BUILT_IN[registry].get(key)

    def load(self) -> None:
        modules.install()
        if self == Plugins._loaded:
            return
        self._unload()
        before = set(sys.modules)
        try:
            for path, source in self.files:
                self._run(path, source)
        finally:
            self._modules.extend(name for name in set(sys.modules) - before if self._is_own(sys.modules[name]))
        Plugins._loaded = self

    def _unload(self) -> None:
        Plugins._loaded = None
        for name, registry in modules.REGISTRIES.items():
            registry.clear()
            registry.update(_BUILT_IN[name])
        while self._modules:
            sys.modules.pop(self._modules.pop(), None)
        while self._folders:
            if (folder := self._folders.pop()) in sys.path:
                sys.path.remove(folder)

    def _run(self, path: Path, source: bytes) -> None:
        self._folders.append(str(path.parent))
        sys.path.insert(0, str(path.parent))
        name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"  # two files may both be plugin.py
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__spec__ = str(path), importlib.util.spec_from_file_location(name, path)
        self._modules.append(name)
        with user_code(f"Loading {path}"):
            try:
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            except ImportError as error:
                if (error.name or "").partition(".")[0] != "swift":
                    raise
                raise InputError(
                    f"{path} imports a part of ms-swift that covey does not offer to plugins ({first_line(error)}). "
                    "Remove that import and what needs it."
                ) from None

    def _is_own(self, module: Any) -> bool:
        """Whether it is a plugin's neighbour or may have registered something, and so must run again next time."""
        held = getattr(module, "__dict__", {})
        top, file = str(held.get("__name__")).partition(".")[0], Path(str(held.get("__file__")))
        is_neighbour = any(
            file == path.parent / f"{top}.py" or file.is_relative_to(path.parent / top) for path, _ in self.files
        )
        holds_registry = any(held.get(name) is registry for name, registry in modules.REGISTRIES.items())
        return top != "covey" and (is_neighbour or holds_registry)


def registered(registry: str, key: Any) -> Any:
    known = modules.REGISTRIES[registry]
    if key not in known:
        raise InputError(
            f"there is no '{key}' in `{registry}`. {suggest(str(key), known)} A file that registers another goes in "
            "external_plugins."
        )
    return known[key]


def construct(kind: Callable[..., Any], always: Mapping[str, Any], if_declared: Mapping[str, Callable[[], Any]]) -> Any:
    """Versions of ms-swift differ in what they pass, so a class gets whatever its constructor can take."""
    name, parameters = getattr(kind, "__name__", "the plugin"), inspect.signature(kind).parameters
    named = [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    keywords = {key: if_declared[key]() for key in named if key in if_declared}
    keywords |= {key: value for key, value in always.items() if takes_all or key in named}
    for key in (key for key in named if key not in keywords and parameters[key].default is inspect.Parameter.empty):
        raise InputError(f"{name} needs '{key}' to be made, which is no option of the run. Give it a default.")
    with user_code(f"Making {name}"):
        return kind(**keywords)
