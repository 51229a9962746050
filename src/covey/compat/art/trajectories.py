"""ART's trajectories and groups, and the count of finished and failed rollouts that fill them."""

import inspect
import time
import traceback
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from datetime import datetime
from statistics import fmean
from typing import Any, Self

from openai.types.chat.chat_completion import Choice
from pydantic import BaseModel, Field, field_validator
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from covey.background import gather_or_cancel
from covey.compat.art.types import Message, Messages
from covey.errors import InputError, short_repr

__all__ = ["History", "Trajectory", "TrajectoryGroup", "get_messages"]

_PROGRESS = ContextVar["GatherProgress | None"]("progress", default=None)


class History(BaseModel):
    """One conversation, with the tools that were offered in it."""

    messages_and_choices: list[Any] = []  # dicts are context; choices are trained on
    tools: list[Any] | None = None

    @field_validator("messages_and_choices")
    @classmethod
    def _parse_choices(cls, items: list[Any]) -> list[Any]:
        """Rebuilds the choices that have been through JSON."""
        return [Choice(**item) if isinstance(item, dict) and "finish_reason" in item else item for item in items]

    def messages(self) -> Messages:
        """The conversation with each choice as a message."""
        return get_messages(self.messages_and_choices)


class Trajectory(History):
    """One rollout: its conversations, its reward and whatever the script records about it."""

    additional_histories: list[History] = []
    reward: float = 0.0
    initial_policy_version: int | None = None
    final_policy_version: int | None = None
    metrics: dict[str, float | int | bool] = {}
    metadata: dict[str, Any] = {}
    logs: list[str] = []
    start_time: datetime = Field(default_factory=datetime.now, exclude=True)

    def log(self, message: str) -> None:
        """Adds a line to `logs`."""
        self.logs.append(message)

    def finish(self) -> Self:
        """Sets the metric `duration` to the seconds since the trajectory was made."""
        self.metrics["duration"] = (datetime.now() - self.start_time).total_seconds()
        return self

    @asynccontextmanager
    async def track_duration(self, metric_name: str) -> AsyncIterator[None]:
        """Adds the seconds spent in the block to the metric `<metric_name>_duration`."""
        key, started = f"{metric_name}_duration", time.monotonic()
        try:
            yield
        finally:
            self.metrics[key] = self.metrics.get(key, 0.0) + time.monotonic() - started


class PydanticException(BaseModel):
    """A failed rollout's exception, as text."""

    type: str
    message: str
    traceback: str


class TrajectoryGroup:
    """The rollouts of one task. Given any awaitable, the call returns a coroutine that collects the group."""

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
        if wrong := [short_repr(item) for item in items if not isinstance(item, Trajectory | BaseException)]:
            raise InputError(f"A group holds trajectories, not {wrong[0]}. Does the rollout return its Trajectory?")
        self.trajectories = [item for item in items if isinstance(item, Trajectory)]
        errors = [*(item for item in items if isinstance(item, BaseException)), *(exceptions or ())]
        self.exceptions = [_record_exception(error) if isinstance(error, BaseException) else error for error in errors]
        self.metadata, self.metrics, self.logs = dict(metadata or {}), dict(metrics or {}), list(logs or ())

    @classmethod
    async def _collect(cls, items: list[Any], keys: dict[str, Any]) -> Self:
        progress = _PROGRESS.get() or GatherProgress()
        waiting = [item for item in items if inspect.isawaitable(item)]
        done = [item for item in items if not inspect.isawaitable(item)]

        async def add(rollout: Awaitable[Any]) -> None:
            done.append(await progress.track(rollout))

        progress.expect(len(waiting))
        await gather_or_cancel(map(add, waiting))
        return cls(done, **keys)

    def log(self, message: str) -> None:
        """Adds a line to `logs`."""
        self.logs.append(message)

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)


class GatherProgress:
    """The progress bar of one gather call, and its allowance of exceptions. Groups collected inside it report to it."""

    def __init__(self, title: str | None = None, max_exceptions: float = 0, max_metrics: int | None = None) -> None:
        if not isinstance(max_exceptions, int | float) or not max_exceptions >= 0:
            raise InputError(f"max_exceptions must be a count, or a share below 1, not {short_repr(max_exceptions)}.")
        self._max_exceptions, self._max_metrics = max_exceptions, max_metrics
        self._total = self._failed = 0
        self._metrics = defaultdict[str, list[float]](list)
        self._bar = tqdm(desc=title, total=0, disable=title is None)

    def __enter__(self) -> Self:
        self._token = _PROGRESS.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _PROGRESS.reset(self._token)
        self._show_means()
        self._bar.close()

    @property
    def has_too_many_failures(self) -> bool:
        return self._failed > self._max_exceptions * (self._total if self._max_exceptions < 1 else 1)

    def expect(self, count: int) -> None:
        """Adds rollouts to the total."""
        self._bar.total = self._total = self._total + count

    async def track(self, rollout: Awaitable[Any]) -> Any:
        """Awaits a rollout and counts it. Returns its result, or its exception if one more is allowed."""
        try:
            result = await rollout
        except Exception as error:
            self.fail(error)
            return error
        metrics: dict[str, float] = {}
        for trajectory in result if isinstance(result, list | tuple) else [result]:
            if isinstance(trajectory, Trajectory):
                count_tokens(trajectory)
                metrics = {"reward": trajectory.reward, **trajectory.metrics}
        for name, value in metrics.items():
            if isinstance(value, int | float):
                self._metrics[name].append(value)
        if self._bar.update():  # only when the bar is redrawn
            self._show_means()
        return result

    def fail(self, error: Exception) -> None:
        """Counts a failed rollout, and raises its exception if that is one too many."""
        self._failed += 1
        if self._bar.update():
            self._show_means()
        if self.has_too_many_failures:
            raise error

    def _show_means(self) -> None:
        means = [(name, fmean(values)) for name, values in self._metrics.items()][: self._max_metrics]
        self._bar.set_postfix(dict(means) | ({"exceptions": self._failed} if self._failed else {}))


def count_tokens(trajectory: Trajectory) -> None:
    """Sets the metric `completion_tokens` to the mean length of the choices that have log-probs."""
    items = [item for history in all_histories(trajectory) for item in history.messages_and_choices]
    if logprobs := [item.logprobs for item in items if isinstance(item, Choice) and item.logprobs]:
        trajectory.metrics["completion_tokens"] = fmean(len(each.content or each.refusal or ()) for each in logprobs)


def all_histories(trajectory: Trajectory) -> list[History]:
    """The trajectory's own history, and then its additional ones."""
    return [trajectory, *trajectory.additional_histories]


def check_groups(given: Iterable[Any]) -> list[TrajectoryGroup]:
    """Lists the items, and refuses any that is not a `TrajectoryGroup`."""
    groups = list(given)
    for group in groups:
        if not isinstance(group, TrajectoryGroup):
            is_pending = inspect.isawaitable(group)
            remedy = "Await gather_trajectory_groups first." if is_pending else "Put each task's in one."
            if group is None:
                remedy = "Leave out the groups for which ruler_score_group gave None."
            raise InputError(f"Expected a TrajectoryGroup of trajectories, not {short_repr(group)}. {remedy}")
    return groups


def get_messages(messages_and_choices: Iterable[Any]) -> Messages:
    """Converts each choice or message to a plain message."""
    return list(map(_to_message, messages_and_choices))


def _to_message(item: Any) -> Message:
    if isinstance(item, Choice):
        calls = [call.model_dump(exclude_none=True) for call in item.message.tool_calls or ()]
        optional = {"reasoning_content": getattr(item.message, "reasoning_content", None), "tool_calls": calls}
        message = {"role": "assistant", "content": item.message.content or ""}
        return message | {key: value for key, value in optional.items() if value}
    message = item.model_dump(exclude_none=True) if isinstance(item, BaseModel) else item
    if not isinstance(message, Mapping) or "role" not in message:
        raise InputError(f"messages_and_choices takes Choice objects and messages with a role, not {short_repr(item)}.")
    return {**message, "content": message.get("content") or ""}


def _record_exception(error: BaseException) -> PydanticException:
    trace = "".join(traceback.format_exception(error))
    return PydanticException(type=str(type(error)), message=str(error), traceback=trace)
