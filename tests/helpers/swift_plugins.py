"""Plugin files written for ms-swift."""

RUNTIME = "covey.compat.swift.runtime"
PATHS = """
from swift.infer_engine import RequestConfig, TransformersEngine
from swift.infer_engine.protocol import ChatCompletionResponse, ChatCompletionResponseChoice, RolloutOutput
from swift.llm import PtEngine, RequestConfig, RolloutInferRequest, Template, to_device
from swift.llm.infer.protocol import ChatCompletionResponse, ChatCompletionResponseChoice
from swift.plugin import ORM, AsyncORM, MultiTurnScheduler, multi_turns, orms, rm_plugins
from swift.plugin.context_manager import ContextManager, context_managers
from swift.plugin.env import Env, envs
from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
from swift.plugin.orm import ORM, MathAccuracy
from swift.plugin.rm_plugin import DefaultRMPlugin
from swift.rewards import ORM, AsyncORM, orms, rm_plugins
from swift.rewards.orm import MathAccuracy
from swift.rewards.rm_plugin import DefaultRMPlugin, GenRMPlugin
from swift.rollout.gym_env import ContextManager, Env, context_managers, envs
from swift.rollout.multi_turn import GYMScheduler, Messages, OpenEnvScheduler, RolloutScheduler
from swift.template import Template
from swift.utils import get_logger, to_device
"""


def plugin(folder, source, name="plugin.py"):
    (folder / name).write_text(PATHS + source)
    return str(folder / name)


def reward(key, *files, **args):
    return {"use": f"{RUNTIME}.Reward", "key": key, "plugins": list(files), "args": args}
