"""Runs plugin files against stand-ins for ms-swift's modules. The registries hold only what this run's files add."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from covey.compat.swift.runtime import inference, multi_turn, orms, protocol, rm_plugins, schedulers, utils
from covey.errors import InputError, first_line, user_code
from covey.rewards.scorer import keyword_parameters

REGISTRIES: dict[str, dict[str, Any]] = {
    "orms": orms.orms,
    "rm_plugins": rm_plugins.rm_plugins,
    "envs": schedulers.envs,
    "context_managers": schedulers.context_managers,
    "multi_turns": {
        "math_tip_trick": schedulers.MathTipsScheduler,
        "thinking_tips_scheduler": schedulers.ThinkingModelTipsScheduler,
        "gym_scheduler": schedulers.GYMScheduler,
        "openenv_scheduler": schedulers.OpenEnvScheduler,
    },
}
_BUILT_IN = {name: dict(registry) for name, registry in REGISTRIES.items()}


def _from(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_TEMPLATE = _from(inference, "Template") | _from(protocol, "Messages")
_PROTOCOL = _from(protocol, "InferRequest RolloutInferRequest RequestConfig RolloutOutput Messages ChatMessage")
_PROTOCOL |= _from(protocol, "ChatCompletionResponse ChatCompletionResponseChoice UsageInfo")
_PROTOCOL |= _from(protocol, "ChatCompletionMessageToolCall Function")
_ENGINE = _PROTOCOL | dict.fromkeys(("TransformersEngine", "PtEngine"), inference.TransformersEngine)
_UTILS = _from(utils, "get_logger to_device get_env_args is_master")
_UTILS |= {"remove_response": protocol.InferRequest.remove_response}
_ORM = _from(orms, "ORM AsyncORM orms MathAccuracy Format ReActFormat CosineReward RepetitionPenalty SoftOverlong")
_RM = _from(rm_plugins, "DefaultRMPlugin GenRMPlugin rm_plugins")
_CONTEXT = _from(schedulers, "ContextManager context_managers")  # early 4.x has them beside the environments
_ENV = _from(schedulers, "Env envs SimpleMathEnv") | _from(protocol, "Messages RolloutInferRequest") | _CONTEXT
_TURNS = _from(multi_turn, "RolloutScheduler MultiTurnScheduler") | {"multi_turns": REGISTRIES["multi_turns"]}
_TURNS |= _from(schedulers, "MathTipsScheduler ThinkingModelTipsScheduler GYMScheduler OpenEnvScheduler") | _PROTOCOL

# The stand-ins for ms-swift's modules, at their paths in 3.x and 4.x. A package comes before its modules.
_STAND_INS = {
    "swift": _from(utils, "get_logger") | _ENGINE,
    "swift.utils": _UTILS,
    "swift.template": _TEMPLATE,
    "swift.infer_engine": _ENGINE,
    "swift.infer_engine.protocol": _PROTOCOL,
    "swift.rewards": _ORM | _RM,
    "swift.rewards.orm": _ORM,
    "swift.rewards.rm_plugin": _RM,
    "swift.rollout": _TURNS | _ENV,
    "swift.rollout.multi_turn": _TURNS | _ENV,
    "swift.rollout.gym_env": _ENV,
    "swift.rollout.openenv_wrapper": _from(schedulers, "OpenEnvWrapper"),
    "swift.plugin": _ORM | _RM | _TURNS | _ENV,
    "swift.plugin.orm": _ORM,
    "swift.plugin.rm_plugin": _RM,
    "swift.plugin.multi_turn": _TURNS,
    "swift.plugin.env": _ENV,
    "swift.plugin.context_manager": _CONTEXT,
    "swift.llm": _ENGINE | _TEMPLATE | _from(utils, "to_device"),
    "swift.llm.template": _TEMPLATE | _from(protocol, "InferRequest RolloutInferRequest"),
    "swift.llm.utils": _from(utils, "to_device") | _from(protocol, "Messages"),
    "swift.llm.infer": _ENGINE,
    "swift.llm.infer.protocol": _PROTOCOL,
}


def _install_stand_ins() -> None:
    """Puts the stand-ins in `sys.modules` for good, since plugins import late too. A real ms-swift is removed."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
        if name not in _STAND_INS:
            del sys.modules[name]
    sys.modules.update(_build_stand_ins())


@cache
def _build_stand_ins() -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = {}
    for name, contents in _STAND_INS.items():
        module = modules[name] = ModuleType(name)
        vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    return modules


@dataclass(frozen=True)
class Plugins:
    """The plugin files as they were when the run began, so that a worker which starts later runs the same code."""

    files: tuple[tuple[Path, bytes], ...]

    _loaded: ClassVar["Plugins | None"] = None
    _modules: ClassVar[list[str]] = []  # that the loaded files brought in
    _folders: ClassVar[list[str]] = []

    @classmethod
    def read(cls, paths: Sequence[str]) -> "Plugins":
        """Reads the files without running them."""
        files = dict.fromkeys(Path(path).resolve() for path in paths)
        if missing := [file for file in files if not file.is_file()]:
            raise InputError(f"external_plugins: {missing[0]} does not exist.")
        return cls(tuple((file, file.read_bytes()) for file in files))

    def find(self, registry: str, key: str) -> Any:
        """Runs the files, and returns what is registered under `key`."""
        self.load()
        return utils.look_up(REGISTRIES[registry], registry, key)

    def overrides(self, registry: str, key: str) -> bool:
        """Runs the files, and returns whether they register something else under a built-in's key."""
        self.load()
        return REGISTRIES[registry].get(key) is not _BUILT_IN[registry].get(key)

    def load(self) -> None:
        """Runs the files, unless they were the last to run. What other files registered is removed first."""
        _install_stand_ins()
        if self == Plugins._loaded:
            return
        self._unload()
        before = set(sys.modules)
        try:
            for path, source in self.files:
                self._run(path, source)
        finally:
            self._modules.extend(name for name in set(sys.modules) - before if self._must_reload(sys.modules[name]))
        Plugins._loaded = self

    def _unload(self) -> None:
        Plugins._loaded = None
        for name, registry in REGISTRIES.items():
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

    def _must_reload(self, module: Any) -> bool:
        """Returns whether the module lies beside a plugin or may have registered something."""
        attributes = getattr(module, "__dict__", {})
        top, file = str(attributes.get("__name__")).partition(".")[0], Path(str(attributes.get("__file__")))
        is_neighbour = any(
            file == path.parent / f"{top}.py" or file.is_relative_to(path.parent / top) for path, _ in self.files
        )
        holds_registry = any(attributes.get(name) is registry for name, registry in REGISTRIES.items())
        return top != "covey" and (is_neighbour or holds_registry)


def construct(cls: Callable[..., Any], always: Mapping[str, Any], if_declared: Mapping[str, Callable[[], Any]]) -> Any:
    """Makes a plugin's object from the arguments that its constructor takes, as ms-swift's versions differ in those."""
    name = getattr(cls, "__name__", "the plugin")
    named, has_kwargs = keyword_parameters(cls)
    keywords = {key: if_declared[key]() for key in named if key in if_declared}
    keywords |= {key: value for key, value in always.items() if has_kwargs or key in named}
    for key, parameter in named.items():
        if key not in keywords and parameter.default is parameter.empty:
            raise InputError(f"{name} needs '{key}' to be made, which is no option of the run. Give it a default.")
    with user_code(f"Making {name}"):
        return cls(**keywords)
