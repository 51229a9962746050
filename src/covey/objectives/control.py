"""The settings of an objective that act on the training loop, and not on the loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from covey.parts import Count, Share
from covey.records import Group


@dataclass(frozen=True)
class Resample:
    """DAPO's dynamic sampling: groups whose rewards are all equal are replaced, from fresh prompts."""

    rounds: Count = 3  # extra ones, at most
    reward: str | None = None  # the one that decides; None: the weighted sum

    shorthand: ClassVar = "rounds"

    def fill(self, sample: Callable[[], list[Group]], reward_weights: Mapping[str, float]) -> list[Group]:
        """Calls `sample` until a batch's worth of groups is kept. If too few are, tied groups make up the number."""
        first = sample()
        kept = self.kept(first, reward_weights)
        tied = [group for group in first if not self.kept([group], reward_weights)]
        for _ in range(self.rounds):
            if len(kept) >= len(first):
                break
            kept += self.kept(sample(), reward_weights)
        return (kept + tied)[: len(first)]

    def kept(self, groups: Sequence[Group], reward_weights: Mapping[str, float]) -> list[Group]:
        """Returns the groups whose rewards differ."""
        return [g for g in groups if g.has_signal(reward_weights if self.reward is None else {self.reward: 1.0})]


@dataclass(frozen=True)
class ReferenceSync:
    """How often and how far the reference model moves towards the policy."""

    every: Count = 512  # updates
    alpha: Share = 0.6  # the policy's share of the blend

    shorthand: ClassVar = "every"
