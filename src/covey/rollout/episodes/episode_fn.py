"""What happens in an episode."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from covey import plugins
from covey.background import CallThread
from covey.errors import InputError
from covey.parts import PathOrName
from covey.plugins import callable_name
from covey.records import EPISODE_LIMITS, OnError, Row, Trajectory, parse_reward, worst_reward
from covey.rollout.conversation.recording import Recording
from covey.rollout.policy import Policy


@dataclass(frozen=True)
class EpisodeContext:
    """One episode's own things."""

    row: Row
    recording: Recording
    policy: Policy
    sideline: CallThread
    rewards: dict[str, float | None]


class EpisodeFn(ABC):
    reward_weights: dict[str, float]  # of the rewards that it gives
    code: list[Any]  # the user's

    @abstractmethod
    async def run(self, scene: EpisodeContext) -> None: ...

    def on_error(self, row: Row) -> OnError:
        """What follows an exception while that row is played."""
        return "auto"

    def check(self, row: Row) -> None:  # noqa: B027
        """Refuses a row that it could not play."""

    def fill_group_rewards(self, group: Sequence[Trajectory]) -> None:  # noqa: B027
        """Fills in the rewards that depend on the whole group."""


@dataclass(frozen=True)
class Episode:
    use: PathOrName
    weight: float = 1.0
    name: str | None = None  # of its reward
    on_error: OnError = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)  # any other keys, for its function or its class

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"


class CheckedEpisode(ABC):
    """An `episode` that tells the plan about itself."""

    gives_reward: bool
    code: list[Any]  # the user's

    @abstractmethod
    async def __call__(self, row: Row, policy: Policy) -> float | None: ...

    @abstractmethod
    def check(self, row: Row) -> None:
        """Refuses a row that it could not play."""


class UserEpisode(EpisodeFn):
    def __init__(self, episode: Episode) -> None:
        self._function = plugins.load_callable({"use": episode.use, **episode.arguments}, "episode")
        self._name = episode.name or callable_name(self._function).strip("<>")
        self._on_error = episode.on_error
        self.reward_weights, self.code = {self._name: episode.weight}, [self._function]
        self._player = player = self._function if isinstance(self._function, CheckedEpisode) else None
        if player:
            self.reward_weights, self.code = self.reward_weights if player.gives_reward else {}, player.code
            self._function = player.__call__  # seen to be async, so it needs no thread
        try:
            inspect.signature(self._function).bind("row", "policy")
        except (TypeError, ValueError):
            raise InputError(f"episode: {self._name} must take two arguments, the row and the policy.") from None

    def on_error(self, row: Row) -> OnError:
        return self._on_error

    def check(self, row: Row) -> None:
        if self._player:
            self._player.check(row)

    async def run(self, scene: EpisodeContext) -> None:
        returned = None
        try:
            returned = await scene.sideline.call(self._function, scene.row, scene.policy)
        finally:
            if self.reward_weights:
                scene.rewards[self._name] = parse_reward(scene.policy.reward if returned is None else returned)

    def fill_group_rewards(self, group: Sequence[Trajectory]) -> None:
        """Left without a reward, an episode that runs on until it is stopped would never be discouraged."""
        if not self.reward_weights:
            return
        worst = worst_reward(group, self._name, self.reward_weights[self._name])
        for trajectory in group:
            if trajectory.finish in EPISODE_LIMITS and trajectory.rewards[self._name] is None:
                trajectory.rewards[self._name] = worst
