"""A class in `multi_turns`, as a run's episode."""

import asyncio
import inspect
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from covey.compat.swift.runtime import gym
from covey.compat.swift.runtime.inference import tokenizer_of
from covey.compat.swift.runtime.loading import Plugins, construct, registered
from covey.compat.swift.runtime.multi_turn import SESSION, PolicyEngine, RolloutScheduler, outputs_in
from covey.compat.swift.runtime.protocol import RequestConfig, RolloutInferRequest
from covey.compat.swift.runtime.session import Session
from covey.engines.base import Sampling
from covey.errors import InputError, LimitReached
from covey.records import Row
from covey.rollout.conversation.request import parse_messages
from covey.rollout.episodes.episode_fn import CheckedEpisode
from covey.rollout.policy import Policy, get_recording

_OWN_FIELDS = ("images", "tools", "objects", "chat_template_kwargs")  # of a request


class Scheduler(CheckedEpisode):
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
        kind = Plugins.at(plugins).find("multi_turns", key)
        if not (isinstance(kind, type) and issubclass(kind, RolloutScheduler)):
            raise InputError(f"multi_turns['{key}'] must be a subclass of MultiTurnScheduler.")
        self.gives_reward, self._last_round, self._pass_dataset = use_gym_env, last_round, pass_dataset
        self.code = [kind, *([registered("envs", gym_env)] if gym_env else ())]
        engine = PolicyEngine(tokenizer_of(tokenizer, trust_remote_code))
        given = {"max_turns": max_turns, "tokenizer": engine.tokenizer} | ({"gym_env": gym_env} if gym_env else {})
        if next(iter(inspect.signature(kind).parameters), None) != "max_turns":  # as in early 3.x, which had no engine
            given["infer_engine"] = engine
        self._scheduler: RolloutScheduler = construct(kind, given, {"infer_engine": lambda: engine})
        # A constructor may not pass them on.
        self._scheduler.infer_engine = engine
        self._scheduler.max_turns = self._scheduler.max_turns or max_turns

    def check(self, row: Row) -> None:
        columns = self._columns(row)
        if type(self._scheduler) is gym.GYMScheduler:
            self._scheduler.kind_of_env(gym.config_in(columns, "env_config"))
        for name in getattr(type(self._scheduler), "columns_read", ()):
            if name not in columns:
                remedy = "Add it to the data" if self._pass_dataset else "Set vllm_server_pass_dataset"
                raise InputError(f"{type(self._scheduler).__name__} reads the column '{name}'. {remedy}.")

    async def __call__(self, row: Row, policy: Policy) -> float | None:
        recording, uuid = get_recording(policy), uuid4().hex
        request = RolloutInferRequest(
            parse_messages(row["prompt"]) if row["prompt"] else [],
            **{name: row[name] for name in _OWN_FIELDS if row.get(name)},
            data_dict=self._columns(row),
            uuid=uuid,
        )
        SESSION.set(session := Session(recording, self._last_round))
        try:
            outputs = outputs_in(await self._scheduler.run(request, _config(recording.chat_context.sampling)))
        except (LimitReached, asyncio.CancelledError):
            session.record(session.so_far(), uuid)
            policy.reward = session.infos.get("total_reward")
            raise
        finally:
            if isinstance(self._scheduler, gym.GYMScheduler):
                await asyncio.shield(self._scheduler._close_and_remove(uuid))
        session.record(outputs, uuid)
        if not self.gives_reward:
            return None
        if "total_reward" not in outputs[-1].rollout_infos:
            raise InputError(
                f"use_gym_env needs `total_reward` in the rollout_infos of {type(self._scheduler).__name__}."
            )
        total: float | None = outputs[-1].rollout_infos["total_reward"]
        return total

    def _columns(self, row: Row) -> dict[str, Any]:
        return {k: v for k, v in row.items() if k not in ("prompt", *_OWN_FIELDS)} if self._pass_dataset else {}


def _config(sampling: Sampling) -> RequestConfig:
    return RequestConfig(
        *(sampling.max_tokens, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p),
        sampling.repetition_penalty,
        stop=list(sampling.stop),
        logprobs=True,
        return_details=True,
    )
