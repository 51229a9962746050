"""What a rollout hands back."""

import inspect
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from datetime import datetime
from statistics import fmean
from typing import Any, Self

from openai.types.chat.chat_completion import Choice
from pydantic import BaseModel, Field, field_validator

from covey.background import gather_or_cancel
from covey.compat.art.tally import Tally
from covey.compat.art.types import Message, Messages
from covey.errors import InputError, short_repr

__all__ = ["History", "Trajectory", "TrajectoryGroup", "get_messages"]


class History(BaseModel):
    messages_and_choices: list[Any] = []  # dicts are context; choices are trained on
    tools: list[Any] | None = None

    @field_validator("messages_and_choices")
    @classmethod
    def _revived(cls, items: list[Any]) -> list[Any]:
        """A choice that has been through JSON is still a choice."""
        return [Choice(**item) if isinstance(item, dict) and "finish_reason" in item else item for item in items]

    def messages(self) -> Messages:
        return get_messages(self.messages_and_choices)


class Trajectory(History):
    additional_histories: list[History] = []
    reward: float = 0.0
    initial_policy_version: int | None = None
    final_policy_version: int | None = None
    metrics: dict[str, float | int | bool] = {}
    metadata: dict[str, Any] = {}
    logs: list[str] = []
    start_time: datetime = Field(default_factory=datetime.now, exclude=True)

    def log(self, message: str) -> None:
        self.logs.append(message)

    def finish(self) -> Self:
        self.metrics["duration"] = (datetime.now() - self.start_time).total_seconds()
        return self

    @asynccontextmanager
    async def track_duration(self, metric_name: str) -> AsyncIterator[None]:
        key, started = f"{metric_name}_duration", time.monotonic()
        try:
            yield
        finally:
            self.metrics[key] = self.metrics.get(key, 0.0) + time.monotonic() - started


class PydanticException(BaseModel):
    type: str
    message: str
    traceback: str


class TrajectoryGroup:
    """Given any awaitable, the call returns a coroutine that collects the group."""

    def __new__(cls, trajectories: Iterable[Any] = (), **keys: Any) -> Any:
        items = list(trajectories)  # a generator can be read only once, so there is no __init__
        if any(map(inspect.isawaitable, items)):
            return cls._collect(items, keys)
        group = super().__new__(cls)
        group._fill(items, **keys)
        return group

    def _fill(
        self,
        items: list[Any],
        exceptions: Iterable[BaseException | PydanticException] | None = None,
        metadata: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        logs: Iterable[str] | None = None,
    ) -> None:
        for item in (item for item in items if not isinstance(item, Trajectory | BaseException)):
            raise InputError(
                f"A group holds trajectories, not {short_repr(item)}. Does the rollout return its Trajectory?"
            )
        self.trajectories = [item for item in items if isinstance(item, Trajectory)]
        errors = [*(item for item in items if isinstance(item, BaseException)), *(exceptions or ())]
        self.exceptions = [_stored(error) if isinstance(error, BaseException) else error for error in errors]
        self.metadata, self.metrics, self.logs = dict(metadata or {}), dict(metrics or {}), list(logs or ())

    @classmethod
    async def _collect(cls, items: list[Any], keys: dict[str, Any]) -> Self:
        tally, waiting = Tally.current(), list(filter(inspect.isawaitable, items))
        done = [item for item in items if not inspect.isawaitable(item)]

        async def add(rollout: Awaitable[Any]) -> None:
            done.append(await outcome(rollout, tally))

        tally.expect(len(waiting))
        await gather_or_cancel(map(add, waiting))
        return cls(done, **keys)

    def log(self, message: str) -> None:
        self.logs.append(message)

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)


async def outcome(rollout: Awaitable[Any], tally: Tally) -> Any:
    """The rollout's result, or its error if the tally allows one more."""
    try:
        result = await rollout
    except Exception as error:
        tally.failed(error)
        return error
    metrics: dict[str, float] = {}
    for trajectory in result if isinstance(result, list | tuple) else [result]:
        if isinstance(trajectory, Trajectory):
            count_tokens(trajectory)
            metrics = {"reward": trajectory.reward, **trajectory.metrics}
    tally.finished(metrics)
    return result


def count_tokens(trajectory: Trajectory) -> None:
    logprobs = [choice.logprobs for choice in choices_of(trajectory) if choice.logprobs]
    if logprobs:
        trajectory.metrics["completion_tokens"] = fmean(len(each.content or each.refusal or ()) for each in logprobs)


def histories_of(trajectory: Trajectory) -> list[History]:
    return [trajectory, *trajectory.additional_histories]


def choices_of(trajectory: Trajectory) -> list[Choice]:
    return [item for each in histories_of(trajectory) for item in each.messages_and_choices if isinstance(item, Choice)]


def groups_of(given: Iterable[Any]) -> list[TrajectoryGroup]:
    groups = list(given)
    for group in (group for group in groups if not isinstance(group, TrajectoryGroup)):
        remedy = "Await gather_trajectory_groups first." if inspect.isawaitable(group) else "Put each task's in one."
        if group is None:
            remedy = "Leave out the groups for which ruler_score_group gave None."
        raise InputError(f"Expected a TrajectoryGroup of trajectories, not {short_repr(group)}. {remedy}")
    return groups


def get_messages(messages_and_choices: Iterable[Any]) -> Messages:
    return list(map(_message, messages_and_choices))


def _message(item: Any) -> Message:
    if isinstance(item, Choice):
        calls = [call.model_dump(exclude_none=True) for call in item.message.tool_calls or ()]
        optional = {"reasoning_content": getattr(item.message, "reasoning_content", None), "tool_calls": calls}
        said = {"role": "assistant", "content": item.message.content or ""}
        return said | {key: value for key, value in optional.items() if value}
    message = item.model_dump(exclude_none=True) if isinstance(item, BaseModel) else item
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(
            f"messages_and_choices holds messages with a role, and Choice objects, not {short_repr(item)}."
        )
    return {**message, "content": message.get("content") or ""}


def _stored(error: BaseException) -> PydanticException:
    trace = "".join(traceback.format_exception(error))
    return PydanticException(type=str(type(error)), message=str(error), traceback=trace)
