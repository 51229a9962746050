"""Adapts a script's reward to be called with the keywords that TRL gives it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from covey.compat.script_rewards import call_reward
from covey.compat.trl.episodes import EnvironmentPool
from covey.records import Message, Row
from covey.rewards.scorer import to_columns


def as_reward(
    name: str, function: Callable[..., Any], state_at: Callable[[Any], Any], environments: EnvironmentPool | None
) -> dict[str, Any]:
    """Returns a run's entry for the reward. It runs in process, since a script's functions may keep state."""

    async def release_after(rewards: Awaitable[Any], pool: EnvironmentPool) -> Any:
        try:
            return await rewards
        finally:
            pool.release_batch()

    def call(
        completions: list[Any],
        prompts: list[Any],
        completion_ids: list[list[int]],
        messages: list[list[Message]],
        row: list[Row],
        trainer_state: Any,
        log_metric: Any,
        log_extra: Any,
    ) -> Any:
        offered: dict[str, Any] = to_columns(row)
        del offered["prompt"]
        offered |= {"prompts": prompts, "completions": completions, "completion_ids": completion_ids}
        offered |= {"trainer_state": state_at(trainer_state), "log_metric": log_metric, "log_extra": log_extra}
        if environments:
            offered["environments"] = environments.acquire_batch(len(completions))
            # These prompts include what the environment's `reset` added.
            offered["prompts"] = [all_[: len(all_) - len(own)] for all_, own in zip(messages, completions, strict=True)]
        rewards = call_reward(name, function, offered)
        if environments and inspect.isawaitable(rewards):
            return release_after(rewards, environments)
        if environments:
            environments.release_batch()
        return rewards

    return {"use": call, "name": name, "in_process": True}
