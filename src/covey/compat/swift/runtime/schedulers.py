"""ms-swift's built-in schedulers (tips after a wrong answer, gym and OpenEnv), and their environments."""

import asyncio
import copy
import importlib
import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from contextlib import ExitStack
from functools import cached_property
from typing import Any, ClassVar

from covey.chat.messages import parse_cell
from covey.compat.swift.runtime.multi_turn import Choice, MultiTurnScheduler
from covey.compat.swift.runtime.orms import MathAccuracy
from covey.compat.swift.runtime.protocol import Messages, RequestConfig, RolloutInferRequest, RolloutOutput
from covey.compat.swift.runtime.utils import look_up
from covey.errors import InputError

_RECHECK = "That answer is wrong. Go through your work again carefully, and find the mistake."
_MATH_SYSTEM = (
    "Solve the user's problem. Think it through first, between <think> and </think>, and then give the final answer "
    "between <answer> and </answer>."
)
_FENCED = re.compile(r"```[^\n]*\n(.*)\n\s*```", re.DOTALL)
_CONCLUSION = re.compile("</think>|<answer>")


class _TipsScheduler(MultiTurnScheduler):
    """The base of the schedulers that give a wrong answer one more turn."""

    columns_read: ClassVar = ("solution",)

    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)
        self.acc_func = settings.get("acc_function") or MathAccuracy()

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        if current_turn > 1 or super().check_finished(infer_request, response_choice, current_turn):
            return True
        return bool(self.acc_func([response_choice.message.content], [infer_request.data_dict["solution"]])[0] == 1)


class MathTipsScheduler(_TipsScheduler):
    """Cuts a wrong reply before its conclusion, adds a hint, and lets the model continue it."""

    tips_prompt = "Wait, I think I made a mistake,"

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        text, ids = response_choice.message.content, response_choice.token_ids or []
        kept = _CONCLUSION.split(text, maxsplit=1)[0]
        # Finds the ids that spell `kept` by bisection, since decoding every prefix would take quadratic time.
        ids = ids[: bisect_right(range(1, len(ids) + 1), len(kept), key=lambda count: len(self._decode(ids[:count])))]
        while ids and not kept.startswith(self._decode(ids)):
            ids = ids[:-1]
        while ids and self._decode(ids[:-1]) == self._decode(ids):  # the end token
            ids = ids[:-1]
        hint = self.tokenizer.encode(self.tips_prompt, add_special_tokens=False)
        infer_request.messages[-1]["content"] = self._decode(ids + hint)
        mask = [1] * len(ids) + [0] * len(hint)
        return {"infer_request": infer_request, "response_token_ids": ids + hint, "response_loss_mask": mask}

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class ThinkingModelTipsScheduler(_TipsScheduler):
    """Sends a hint after a wrong answer. Each turn is its own output, so `last_round` trains both."""

    tips_prompt = _RECHECK

    async def run(self, infer_request: RolloutInferRequest, request_config: RequestConfig, **keywords: Any) -> Any:
        outputs: list[RolloutOutput] = []
        while True:
            response = await self.infer_engine.infer_async(infer_request, request_config, **keywords)
            choice, turn = response.choices[0], len(outputs) + 1
            infer_request.messages.append({"role": "assistant", "content": choice.message.content})
            messages, ids = [dict(message) for message in infer_request.messages], choice.token_ids
            outputs.append(RolloutOutput(response=response, messages=messages, response_token_ids=ids))
            outputs[-1].rollout_infos["num_turns"] = turn
            if self.check_finished(infer_request, choice, turn):
                return outputs
            infer_request = self.step(infer_request, choice, turn)["infer_request"]

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        infer_request.messages[-1]["content"] = response_choice.message.content.rpartition("</think>")[2].strip()
        infer_request.messages.append({"role": "user", "content": self.tips_prompt})
        return {"infer_request": infer_request}


class Env(ABC):
    """The base of gym environments. Each trajectory has its own object."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    @abstractmethod
    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        """Returns the first observation, an info and the system message."""

    @abstractmethod
    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        """Returns the next observation, the reward, whether the episode is over, and an info."""

    async def close(self) -> None:  # noqa: B027
        """Frees the environment's resources, however the trajectory ends."""


class SimpleMathEnv(Env):
    """Poses the row's `problem`, and asks again until the answer equals its `solution`."""

    tips_prompt = _RECHECK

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
    """The base of ms-swift 3.x's editors of the history before each turn. A row's `ctx_config.name` chooses one."""

    def __init__(self, ctx_config: dict[str, Any]) -> None:
        self.ctx_config = ctx_config

    @abstractmethod
    def manage_context(self, history: Messages, trajectory_id: str) -> Messages:
        """Returns the messages for the next turn."""


class _WholeHistory(ContextManager):
    """Keeps the history as it is."""

    def manage_context(self, history: Messages, trajectory_id: str) -> Messages:
        return history


envs: dict[str, Any] = {"math_env": SimpleMathEnv}
context_managers: dict[str, Any] = {"dummyContextManager": _WholeHistory}


class GYMScheduler(MultiTurnScheduler):
    """Drives one `Env` for each trajectory. Its attributes keep ms-swift's names, because subclasses use them."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, **settings: Any) -> None:
        super().__init__(infer_engine, max_turns, **settings)
        self.gym_env_name = settings.get("gym_env")
        # All by the trajectory's uuid.
        self._envs: dict[Any, Any] = {}
        self._total_rewards: dict[Any, float] = {}
        self._step_rewards: dict[Any, list[float]] = {}
        self._pending_obs: dict[Any, Any] = {}
        self._managers: dict[Any, ContextManager] = {}

    def env_class(self, env_config: dict[str, Any]) -> Any:
        """Returns the class that the row's `env_config`, or else the run's `gym_env`, names."""
        if (name := env_config.get("name") or self.gym_env_name) is None:
            raise InputError("no environment is named. Set gym_env, or give each row an `env_config` with a `name`.")
        return look_up(envs, "envs", name)

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            observation, system = await self._begin(request, read_config(request.data_dict, "env_config"))
            request.messages = [{"role": "system", "content": system}] if system else []
            if (config := read_config(request.data_dict, "ctx_config")).get("name"):
                self._managers[request.uuid] = look_up(context_managers, "context_managers", config["name"])(config)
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
        return self.env_class(env_config)(env_config)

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


def read_config(columns: dict[str, Any], name: str) -> dict[str, Any]:
    """Parses a column of settings, without the nulls that a table adds for other rows' keys."""
    return {key: value for key, value in parse_cell(columns.get(name) or {}, name, dict).items() if value is not None}


class OpenEnvWrapper:
    """One session with an OpenEnv server. A failed call is not retried: a new connection would be a new episode."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        self.base_url = env_config.get("base_url", "http://localhost:8000")
        self.reset_kwargs = env_config.get("reset_kwargs") or {}
        self._open = ExitStack()

    def reset(self) -> tuple[Any, Any]:
        """Starts the episode, and returns the first observation and its metadata."""
        result = self._client.reset(**self.reset_kwargs)
        return result.observation, getattr(result, "metadata", None)

    def step(self, action: dict[str, Any]) -> tuple[Any, float, bool, Any]:
        """Returns the next observation, the reward, whether the episode is over, and the metadata."""
        result = self._client.step(action)
        return result.observation, result.reward or 0.0, bool(result.done), getattr(result, "metadata", None)

    def close(self) -> None:
        """Closes the connection."""
        self._open.close()

    @cached_property
    def _client(self) -> Any:
        try:
            cls = importlib.import_module("openenv.core.generic_client").GenericEnvClient
        except ImportError:
            raise InputError("openenv_scheduler needs OpenEnv's client. Run `pip install openenv-core`.") from None
        return self._open.enter_context(cls(base_url=self.base_url).sync())


class OpenEnvScheduler(GYMScheduler):
    """Drives an OpenEnv server. A subclass may replace the public methods, and set `env_config_defaults`."""

    def parse_action(self, text: str) -> dict[str, Any]:
        """Reads a reply as a JSON object, fenced or not. Any other text becomes `{"message": text}`."""
        text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text.strip())) else text.strip()
        try:
            action = json.loads(text)
        except (ValueError, RecursionError):
            action = text
        return action if isinstance(action, dict) else {"message": str(action)}

    def format_observation(self, observation: Any) -> str:
        """Writes an observation as the text of the next user message."""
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
