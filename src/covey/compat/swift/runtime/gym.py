"""Gym environments, and the scheduler that drives one for each trajectory."""

import asyncio
import copy
from abc import ABC, abstractmethod
from typing import Any

from covey.chat.messages import parse_cell
from covey.compat.swift.runtime.multi_turn import Choice, MultiTurnScheduler
from covey.compat.swift.runtime.orms import MathAccuracy
from covey.compat.swift.runtime.protocol import Messages, RolloutInferRequest
from covey.compat.swift.runtime.tips import RECHECK
from covey.errors import InputError, suggest

_MATH_SYSTEM = (
    "Solve the user's problem. Think it through first, between <think> and </think>, and then give the final answer "
    "between <answer> and </answer>."
)


class Env(ABC):
    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    @abstractmethod
    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        """The first observation, an info and the system message."""

    @abstractmethod
    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        """The next observation, the reward, whether it is over, and an info."""

    async def close(self) -> None:  # noqa: B027
        """Called however the trajectory ends."""


class SimpleMathEnv(Env):
    tips_prompt = RECHECK

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        # A column `problem` may have become the row's prompt.
        problem = config.data_dict.get("problem") or (config.messages and config.messages[-1]["content"])
        if not problem or "solution" not in config.data_dict:
            raise InputError("math_env reads the columns `problem` and `solution`, and a rollout server must get them.")
        self.solution = config.data_dict["solution"]
        return str(problem), {}, _MATH_SYSTEM

    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        (reward,) = await asyncio.to_thread(MathAccuracy(), [action[-1]["content"]], [self.solution])
        return self.tips_prompt, reward, reward == 1, {"math_reward": reward}


class ContextManager(ABC):
    """In 3.x, it edits the history before each turn. A row's `ctx_config.name` chooses one."""

    def __init__(self, ctx_config: dict[str, Any]) -> None:
        self.ctx_config = ctx_config

    @abstractmethod
    def manage_context(self, history: Messages, trajectory_id: str) -> Messages: ...


class _WholeHistory(ContextManager):
    def manage_context(self, history: Messages, trajectory_id: str) -> Messages:
        return history


envs: dict[str, Any] = {"math_env": SimpleMathEnv}
context_managers: dict[str, Any] = {"dummyContextManager": _WholeHistory}


class GYMScheduler(MultiTurnScheduler):
    """Its private names are ms-swift's, because subclasses in plugins use them."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, **settings: Any) -> None:
        super().__init__(infer_engine, max_turns, **settings)
        self.gym_env_name = settings.get("gym_env")
        # All by the trajectory's uuid.
        self._envs: dict[Any, Any] = {}
        self._total_rewards: dict[Any, float] = {}
        self._step_rewards: dict[Any, list[float]] = {}
        self._pending_obs: dict[Any, Any] = {}
        self._managers: dict[Any, ContextManager] = {}

    def kind_of_env(self, env_config: dict[str, Any]) -> Any:
        if (name := env_config.get("name") or self.gym_env_name) is None:
            raise InputError("no environment is named. Set gym_env, or give each row an `env_config` with a `name`.")
        return _named(envs, "envs", name)

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            observation, system = await self._begin(request, config_in(request.data_dict, "env_config"))
            request.messages = [{"role": "system", "content": system}] if system else []
            if (config := config_in(request.data_dict, "ctx_config")).get("name"):
                self._managers[request.uuid] = _named(context_managers, "context_managers", config["name"])(config)
            self._observe(request, observation)

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        uuid = infer_request.uuid
        observation, reward, done = await self._act(self._envs[uuid], infer_request, response_choice)
        self._pending_obs[uuid] = None if done else observation
        self._total_rewards[uuid] = total = self._total_rewards.get(uuid, 0.0) + float(reward)
        self._step_rewards[uuid] = rewards = [*self._step_rewards.get(uuid, ()), float(reward)]
        return {"done": done, "rollout_infos": {"total_reward": total, "step_rewards": rewards, "gym_done": done}}

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        if (observation := self._pending_obs.pop(infer_request.uuid, None)) is not None:
            self._observe(infer_request, observation)
        return {"infer_request": infer_request}

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        return self.kind_of_env(env_config)(env_config)

    async def _begin(self, request: RolloutInferRequest, env_config: dict[str, Any]) -> tuple[Any, str]:
        env = self._envs[request.uuid] = self._create_env(env_config)
        observation, _, system = await env.reset(request)
        return observation, system

    async def _act(self, env: Any, request: RolloutInferRequest, choice: Choice) -> tuple[Any, float, bool]:
        observation, reward, done, _ = await env.step(copy.deepcopy(request.messages))
        return observation, reward, bool(done)

    async def _close(self, env: Any) -> None:
        await env.close()

    async def _close_and_remove(self, uuid: str) -> None:
        for kept in (self._total_rewards, self._step_rewards, self._pending_obs, self._managers):
            kept.pop(uuid, None)
        if (env := self._envs.pop(uuid, None)) is not None:
            await self._close(env)

    def _observe(self, request: RolloutInferRequest, observation: Any) -> None:
        request.messages.append({"role": "user", "content": observation})
        if manager := self._managers.get(request.uuid):
            request.messages = manager.manage_context(request.messages, str(request.uuid))


def config_in(columns: dict[str, Any], name: str) -> dict[str, Any]:
    """A table gives each row the keys of all the others, as nulls."""
    return {key: value for key, value in parse_cell(columns.get(name) or {}, name, dict).items() if value is not None}


def _named(registry: dict[str, Any], title: str, name: str) -> Any:
    if name not in registry:
        raise InputError(f"there is no '{name}' in `{title}`. {suggest(str(name), registry)}")
    return registry[name]
