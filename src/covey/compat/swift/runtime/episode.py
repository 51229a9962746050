"""Makes a class in `multi_turns` a run's episode."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from covey.compat.swift.runtime.inference import resolve_spec
from covey.compat.swift.runtime.loading import Plugins, construct
from covey.compat.swift.runtime.multi_turn import SESSION, PolicyEngine, RolloutScheduler, parse_outputs
from covey.compat.swift.runtime.protocol import SAME_IN_SAMPLING, RequestConfig, RolloutInferRequest
from covey.compat.swift.runtime.schedulers import GYMScheduler, read_config
from covey.compat.swift.runtime.session import Session
from covey.engines.base import Sampling
from covey.errors import InputError, LimitReached
from covey.records import Row
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import CheckedEpisode
from covey.rollout.policy import Policy, get_recording

_REQUEST_FIELDS = ("images", "tools", "objects", "chat_template_kwargs")


class Scheduler(CheckedEpisode):
    """The episode that runs the scheduler which the `plugins` files, or ms-swift itself, register under `key`."""

    def __init__(
        self,
        key: str,
        tokenizer: str,
        plugins: Sequence[str] = (),
        max_turns: int | None = None,
        gym_env: str | None = None,
        use_gym_env: bool = False,
        last_round: bool = False,
        pass_dataset: bool = True,
        trust_remote_code: bool = False,
    ) -> None:
        files = Plugins.read(plugins)
        cls = files.find("multi_turns", key)
        if not (isinstance(cls, type) and issubclass(cls, RolloutScheduler)):
            raise InputError(f"multi_turns['{key}'] must be a subclass of MultiTurnScheduler.")
        self.gives_reward, self._last_round, self._pass_dataset = use_gym_env, last_round, pass_dataset
        self.user_code = [cls, files.find("envs", gym_env)] if gym_env else [cls]
        engine = PolicyEngine(resolve_spec(tokenizer, None, trust_remote_code).tokenizer)
        given = {"max_turns": max_turns, "tokenizer": engine.tokenizer} | ({"gym_env": gym_env} if gym_env else {})
        if next(iter(inspect.signature(cls).parameters), None) != "max_turns":  # as in early 3.x, which had no engine
            given["infer_engine"] = engine
        self._scheduler: RolloutScheduler = construct(cls, given, {"infer_engine": lambda: engine})
        # A constructor may not pass them on.
        self._scheduler.infer_engine = engine
        self._scheduler.max_turns = self._scheduler.max_turns or max_turns

    def check(self, row: Row) -> None:
        columns = self._columns(row)
        if type(self._scheduler) is GYMScheduler:
            self._scheduler.env_class(read_config(columns, "env_config"))
        for name in getattr(type(self._scheduler), "columns_read", ()):
            if name not in columns:
                remedy = "Add it to the data" if self._pass_dataset else "Set vllm_server_pass_dataset"
                raise InputError(f"{type(self._scheduler).__name__} reads the column '{name}'. {remedy}.")

    async def __call__(self, row: Row, policy: Policy) -> float | None:
        recording, uuid = get_recording(policy), uuid4().hex
        request = RolloutInferRequest(
            parse_messages(row["prompt"]) if row["prompt"] else [],
            **{name: row[name] for name in _REQUEST_FIELDS if row.get(name)},
            data_dict=self._columns(row),
            uuid=uuid,
        )
        SESSION.set(session := Session(recording, self._last_round))
        try:
            config = _request_config(recording.chat_context.sampling)
            outputs = parse_outputs(await self._scheduler.run(request, config))
        except (LimitReached, asyncio.CancelledError):
            session.record(session.partial_outputs(), uuid)
            policy.reward = session.infos.get("total_reward")
            raise
        finally:
            if isinstance(self._scheduler, GYMScheduler):
                await asyncio.shield(self._scheduler._close_and_remove(uuid))
        session.record(outputs, uuid)
        if not self.gives_reward:
            return None
        if "total_reward" not in outputs[-1].rollout_infos:
            name = type(self._scheduler).__name__
            raise InputError(f"use_gym_env needs `total_reward` in the rollout_infos of {name}.")
        total: float | None = outputs[-1].rollout_infos["total_reward"]
        return total

    def _columns(self, row: Row) -> dict[str, Any]:
        return {k: v for k, v in row.items() if k not in ("prompt", *_REQUEST_FIELDS)} if self._pass_dataset else {}


def _request_config(sampling: Sampling) -> RequestConfig:
    shared = {name: getattr(sampling, name) for name in (*SAME_IN_SAMPLING, "top_k")}
    return RequestConfig(**shared, stop=list(sampling.stop), logprobs=True, return_details=True)
