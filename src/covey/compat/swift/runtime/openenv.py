"""The scheduler for an environment that an OpenEnv server holds."""

import asyncio
import importlib
import json
import re
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from covey.compat.swift.runtime.gym import GYMScheduler
from covey.compat.swift.runtime.multi_turn import Choice
from covey.compat.swift.runtime.protocol import RolloutInferRequest
from covey.errors import InputError

_FENCED = re.compile(r"```[^\n]*\n(.*)\n\s*```", re.DOTALL)


class OpenEnvWrapper:
    """One session. A failed call is not repeated, since a new connection would be a new episode."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        self.base_url = env_config.get("base_url", "http://localhost:8000")
        self.reset_kwargs = env_config.get("reset_kwargs") or {}
        self._open = ExitStack()

    def reset(self) -> tuple[Any, Any]:
        result = self._client.reset(**self.reset_kwargs)
        return result.observation, getattr(result, "metadata", None)

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, Any]:
        result = self._client.step(action)
        return result.observation, result.reward or 0.0, bool(result.done), getattr(result, "metadata", None)

    def close(self) -> None:
        self._open.close()

    @cached_property
    def _client(self) -> Any:
        try:
            kind = importlib.import_module("openenv.core.generic_client").GenericEnvClient
        except ImportError:
            raise InputError("openenv_scheduler needs OpenEnv's client. Run `pip install openenv-core`.") from None
        return self._open.enter_context(kind(base_url=self.base_url).sync())


class OpenEnvScheduler(GYMScheduler):
    """A subclass may replace `parse_action` and `format_observation`, and set `env_config_defaults`."""

    def parse_action(self, text: str) -> dict[str, Any]:
        text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text.strip())) else text.strip()
        try:
            action = json.loads(text)
        except (ValueError, RecursionError):
            action = text
        return action if isinstance(action, dict) else {"message": str(action)}

    def format_observation(self, observation: Any) -> str:
        return json.dumps(observation, ensure_ascii=False, default=str)

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        return OpenEnvWrapper(env_config)

    async def _begin(self, request: RolloutInferRequest, env_config: dict[str, Any]) -> tuple[Any, str]:
        env_config = getattr(self, "env_config_defaults", {}) | env_config
        env = self._envs[request.uuid] = self._create_env(env_config)
        observation, _ = await asyncio.to_thread(env.reset)
        return self.format_observation(observation), env_config.get("system_message", "")

    async def _act(self, env: Any, request: RolloutInferRequest, choice: Choice) -> tuple[Any, float, bool]:
        observation, reward, done, _ = await asyncio.to_thread(env.step, self.parse_action(choice.message.content))
        return None if done else self.format_observation(observation), reward, done

    async def _close(self, env: Any) -> None:
        await asyncio.to_thread(env.close)
