"""Rewards that depend on a completion's length."""

import math
from dataclasses import dataclass, field, replace

from covey.errors import InputError
from covey.parts import Count
from covey.records import OnError, Trajectory
from covey.rewards.builtin import Builtin
from covey.rewards.context import RewardContext
from covey.rewards.scorer import Scorer
from covey.rewards.settings import Reward


@dataclass(frozen=True)
class Cosine(Builtin):
    max_len: Count | None = None  # None: sampling.max_tokens
    correct_short: float = 1.0
    correct_long: float = 0.5
    wrong_short: float = -0.5
    wrong_long: float = 0.0
    accuracy: Reward = field(default_factory=lambda: Reward("math"))

    def __post_init__(self) -> None:
        if self.accuracy.weight != 1 or self.accuracy.name is not None:
            raise InputError("`accuracy` only tells right from wrong, so it takes no weight or name. Remove them.")

    @property
    def default_on_error(self) -> OnError:
        return self.accuracy.on_error or "stop"

    def scorer(self, context: RewardContext) -> Scorer:
        decider, max_len = self.accuracy.scorer(context), self.max_len or context.max_tokens

        def on_curve(value: float, trajectory: Trajectory) -> float:
            correct = decider.adjust(value, trajectory) >= 1
            short, long = (self.correct_short, self.correct_long) if correct else (self.wrong_short, self.wrong_long)
            return long + (short - long) * (1 + math.cos(math.pi * min(trajectory.length / max_len, 1))) / 2

        # The decider is called like any other reward, so it can be a batch or an async function.
        return replace(decider, adjust=on_curve)


@dataclass(frozen=True)
class SoftOverlong(Builtin):
    cache_len: Count
    max_len: Count | None = None  # None: sampling.max_tokens

    def scorer(self, context: RewardContext) -> Scorer:
        max_len = self.max_len or context.max_tokens
        if self.cache_len >= max_len:
            limit = "max_len" if self.max_len else "sampling.max_tokens"
            raise InputError(f"soft_overlong: cache_len is {self.cache_len}, but must be below {limit}, {max_len}.")

        def penalty(_: float, trajectory: Trajectory) -> float:
            return max(-1.0, min(0.0, (max_len - self.cache_len - trajectory.length) / self.cache_len))

        return replace(self._calling(lambda: 0), adjust=penalty, in_process=True)
