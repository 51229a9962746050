"""The interface of the code that runs an episode, and its implementation for the user's own function."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar

from covey import plugins
from covey.background import CallThread
from covey.errors import InputError
from covey.parts import PathOrName
from covey.plugins import callable_name
from covey.records import EPISODE_LIMITS, OnError, RewardResult, Row, Trajectory, worst_reward
from covey.rollout.conversation.recording import Recording
from covey.rollout.policy import Policy


@dataclass(frozen=True)
class EpisodeContext:
    """The state of one running episode."""

    row: Row
    recording: Recording
    policy: Policy
    thread: CallThread  # runs the user's blocking functions off the event loop
    rewards: dict[str, float | None]  # by name, for the episode to fill in
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed when the episode ends

    def set_reward(self, name: str, result: RewardResult) -> None:
        """Fills in a reward, with its parts."""
        self.rewards[name] = result.value
        if result.parts:
            self.recording.reward_parts[name] = result.parts


@dataclass(frozen=True)
class Tool:
    """A tool's schema, and the function that runs a call of it with the model's arguments."""

    schema: dict[str, Any]
    call: Callable[[EpisodeContext, dict[str, Any]], Awaitable[Any]]

    @property
    def name(self) -> str:
        return str(self.schema["function"]["name"])


class EpisodeDone(Exception):
    """Raised by an environment's tool to end the episode."""


class EpisodeFn(ABC):
    """The code that runs each episode: the user's function, a tool loop or an environment loop."""

    reward_weights: dict[str, float]  # of the rewards that it gives
    user_code: list[Any]  # the user's functions and classes, whose changes a resumed run reports
    children: Sequence["EpisodeFn"] = ()  # those that it hands episodes or turns to

    @abstractmethod
    async def run(self, context: EpisodeContext) -> None:
        """Runs one episode, and fills in its rewards."""

    def rewards_for(self, source: str | None) -> Mapping[str, float]:
        """Returns those of `reward_weights` that it gives on a row whose column `dataset` is that."""
        return self.reward_weights

    def on_error(self, row: Row) -> OnError:
        """What to do about an exception in an episode on this row."""
        return "auto"

    def check(self, row: Row) -> None:  # noqa: B027
        """Raises `InputError` for a row that it could not run on."""

    def fill_group_rewards(self, group: Sequence[Trajectory]) -> None:
        """Fills in the rewards that depend on the whole group."""
        for child in self.children:
            child.fill_group_rewards(group)

    async def close(self) -> None:
        """Stops the servers that its episodes have started. It runs on their event loop, perhaps more than once."""
        for child in self.children:
            await child.close()


@dataclass(frozen=True)
class Episode:
    """The run file's `episode`: the user's function, and the name and weight of its reward."""

    use: PathOrName
    weight: float = 1.0
    name: str | None = None  # of its reward
    on_error: OnError = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)  # any other keys, for its function or its class

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"


class CheckedEpisode(ABC):
    """A callable for `episode` that can check rows before training, and says whether it gives a reward."""

    gives_reward: bool
    user_code: list[Any]  # the user's functions and classes, whose changes a resumed run reports

    @abstractmethod
    async def __call__(self, row: Row, policy: Policy) -> float | None: ...

    @abstractmethod
    def check(self, row: Row) -> None:
        """Raises `InputError` for a row that it could not run on."""


class UserEpisode(EpisodeFn):
    """Runs the user's `episode(row, policy)`. The reward is the number that it returns, or else `policy.reward`."""

    def __init__(self, episode: Episode) -> None:
        self._function = plugins.load_callable({"use": episode.use, **episode.arguments}, "episode")
        self._name = episode.name or callable_name(self._function).strip("<>")
        self._on_error = episode.on_error
        self.reward_weights, self.user_code = {self._name: episode.weight}, [self._function]
        self._checked = self._function if isinstance(self._function, CheckedEpisode) else None
        if self._checked:
            self.reward_weights = self.reward_weights if self._checked.gives_reward else {}
            self.user_code = self._checked.user_code
            self._function = self._checked.__call__  # recognisably async, so it gets no thread
        try:
            inspect.signature(self._function).bind("row", "policy")
        except (TypeError, ValueError):
            raise InputError(f"episode: {self._name} must take two arguments, the row and the policy.") from None

    def on_error(self, row: Row) -> OnError:
        return self._on_error

    def check(self, row: Row) -> None:
        if self._checked:
            self._checked.check(row)

    async def run(self, context: EpisodeContext) -> None:
        returned, context.recording.own_reward = None, next(iter(self.reward_weights), None)
        try:
            returned = await context.thread.call(self._function, context.row, context.policy)
        finally:
            if self.reward_weights:
                result = RewardResult.parse(context.policy.reward if returned is None else returned)
                context.set_reward(self._name, result)

    def fill_group_rewards(self, group: Sequence[Trajectory]) -> None:
        if self.reward_weights:
            fill_unscored_limits(group, self._name, self.reward_weights[self._name])


def fill_unscored_limits(group: Sequence[Trajectory], name: str, weight: float) -> None:
    """Gives the group's worst reward to episodes that a limit ended without one, so that they are discouraged."""
    worst = worst_reward(group, name, weight)
    for trajectory in group:
        if trajectory.finish in EPISODE_LIMITS and trajectory.rewards[name] is None:
            trajectory.rewards[name] = worst
