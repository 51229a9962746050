"""What happens in an episode."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from covey import plugins
from covey.background import Sideline
from covey.errors import InputError
from covey.parts import Source
from covey.plugins import name_of
from covey.records import LIMITS, OnError, Row, Trajectory, reward_of, worst_reward
from covey.rollout.chat.recording import Recording
from covey.rollout.policy import Policy


@dataclass(frozen=True)
class Scene:
    """One episode's own things."""

    row: Row
    recording: Recording
    policy: Policy
    sideline: Sideline
    rewards: dict[str, float | None]


class Script(ABC):
    weights: dict[str, float]  # of the rewards that it gives
    code: list[Any]  # the user's

    @abstractmethod
    async def play(self, scene: Scene) -> None: ...

    def on_error(self, row: Row) -> OnError:
        """What follows an exception while that row is played."""
        return "auto"

    def check(self, row: Row) -> None:  # noqa: B027
        """Refuses a row that it could not play."""

    def settle(self, group: Sequence[Trajectory]) -> None:  # noqa: B027
        """Fills in the rewards that depend on the whole group."""


@dataclass(frozen=True)
class Episode:
    use: Source
    weight: float = 1.0
    name: str | None = None  # of its reward
    on_error: OnError = "auto"
    arguments: dict[str, Any] = field(default_factory=dict)  # any other keys, for its function or its class

    shorthand: ClassVar = "use"
    other_keys: ClassVar = "arguments"


class Player(ABC):
    """An `episode` that tells the plan about itself."""

    gives_reward: bool
    code: list[Any]  # the user's

    @abstractmethod
    async def __call__(self, row: Row, policy: Policy) -> float | None: ...

    @abstractmethod
    def check(self, row: Row) -> None:
        """Refuses a row that it could not play."""


class OwnCode(Script):
    def __init__(self, episode: Episode) -> None:
        self._function = plugins.function({"use": episode.use, **episode.arguments}, "episode")
        self._name = episode.name or name_of(self._function).strip("<>")
        self._on_error = episode.on_error
        self.weights, self.code = {self._name: episode.weight}, [self._function]
        self._player = player = self._function if isinstance(self._function, Player) else None
        if player:
            self.weights, self.code = self.weights if player.gives_reward else {}, player.code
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

    async def play(self, scene: Scene) -> None:
        returned = None
        try:
            returned = await scene.sideline.call(self._function, scene.row, scene.policy)
        finally:
            if self.weights:
                scene.rewards[self._name] = reward_of(scene.policy.reward if returned is None else returned)

    def settle(self, group: Sequence[Trajectory]) -> None:
        """Left without a reward, an episode that runs on until it is stopped would never be discouraged."""
        if not self.weights:
            return
        worst = worst_reward(group, self._name, self.weights[self._name])
        for trajectory in group:
            if trajectory.finish in LIMITS and trajectory.rewards[self._name] is None:
                trajectory.rewards[self._name] = worst
