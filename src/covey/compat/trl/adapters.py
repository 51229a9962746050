"""Calling a script's reward with the keywords that TRL gives it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from covey.compat import script_rewards
from covey.compat.trl.episodes import EnvironmentPool
from covey.records import Message, Row


def as_reward(
    name: str, function: Callable[..., Any], state_at: Callable[[Any], Any], environments: EnvironmentPool | None
) -> dict[str, Any]:
    """A run's reward. It stays in the trainer's process, since a script's functions may keep state or hold a model."""

    async def awaited(scores: Awaitable[Any], lender: EnvironmentPool) -> Any:
        try:
            return await scores
        finally:
            lender.release_batch()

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
        offered: dict[str, Any] = script_rewards.columns_of(row)
        del offered["prompt"]
        offered |= {"prompts": prompts, "completions": completions, "completion_ids": completion_ids}
        offered |= {"trainer_state": state_at(trainer_state), "log_metric": log_metric, "log_extra": log_extra}
        if environments:
            offered["environments"] = environments.acquire_batch(len(completions))
            # With what `reset` added.
            offered["prompts"] = [all_[: len(all_) - len(own)] for all_, own in zip(messages, completions, strict=True)]
        script_rewards.check_parameters(name, function, offered)
        scores = function(**script_rewards.accepted_keywords(function, offered))
        if environments and inspect.isawaitable(scores):
            return awaited(scores, environments)
        if environments:
            environments.release_batch()
        return scores

    return {"use": call, "name": name, "in_process": True}
