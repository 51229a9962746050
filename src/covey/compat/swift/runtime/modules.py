"""The stand-ins for ms-swift's modules, at their paths in 3.x and 4.x."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from covey.compat.swift.runtime import gym, inference, multi_turn, openenv, orms, protocol, rm_plugins, tips, utils

REGISTRIES: dict[str, dict[str, Any]] = {
    "orms": orms.orms,
    "rm_plugins": rm_plugins.rm_plugins,
    "envs": gym.envs,
    "context_managers": gym.context_managers,
    "multi_turns": {
        "math_tip_trick": tips.MathTipsScheduler,
        "thinking_tips_scheduler": tips.ThinkingModelTipsScheduler,
        "gym_scheduler": gym.GYMScheduler,
        "openenv_scheduler": openenv.OpenEnvScheduler,
    },
}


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
_CONTEXT = _from(gym, "ContextManager context_managers")  # early 4.x has them beside the environments
_ENV = _from(gym, "Env envs SimpleMathEnv") | _from(protocol, "Messages RolloutInferRequest") | _CONTEXT
_TURNS = _from(multi_turn, "RolloutScheduler MultiTurnScheduler") | {"multi_turns": REGISTRIES["multi_turns"]}
_TURNS |= _from(tips, "MathTipsScheduler ThinkingModelTipsScheduler") | _from(gym, "GYMScheduler") | _PROTOCOL
_TURNS |= _from(openenv, "OpenEnvScheduler")

# A package comes before its modules.
_NAMES = {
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
    "swift.rollout.openenv_wrapper": _from(openenv, "OpenEnvWrapper"),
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


def install() -> None:
    """They stay, since a plugin's methods may import at any time. An installed ms-swift is never consulted."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
        if name not in _NAMES:
            del sys.modules[name]
    sys.modules.update(_modules())


@cache
def _modules() -> dict[str, ModuleType]:
    made: dict[str, ModuleType] = {}
    for name, contents in _NAMES.items():
        module = made[name] = ModuleType(name)
        vars(module).update(contents, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(made[parent], child, module)
    return made
