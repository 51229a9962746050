"""The parts of a method that act on the loop rather than in the loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, linear_regression, pstdev
from typing import ClassVar

from covey.parts import Count, Share
from covey.records import Group


@dataclass(frozen=True)
class Resample:
    """DAPO's dynamic sampling: groups whose rewards are all equal are replaced, from fresh prompts."""

    rounds: Count = 3  # extra ones, at most
    reward: str | None = None  # the one that decides; None: the weighted sum

    shorthand: ClassVar = "rounds"

    def fill(self, sample: Callable[[], list[Group]], weights: Mapping[str, float]) -> list[Group]:
        deciding = weights if self.reward is None else {self.reward: 1.0}
        first = sample()
        kept = [group for group in first if group.has_signal(deciding)]
        for _ in range(self.rounds):
            if len(kept) >= len(first):
                break
            kept += [group for group in sample() if group.has_signal(deciding)]
        return (kept + [group for group in first if not group.has_signal(deciding)])[: len(first)]


@dataclass(frozen=True)
class ReferenceSync:
    every: Count = 512  # updates
    alpha: Share = 0.6  # the policy's share of the blend

    shorthand: ClassVar = "every"

    def apply(self, updates: int, blend: Callable[[float], None]) -> bool:
        """Returns whether the reference moved."""
        if is_due := updates % self.every == 0:
            blend(self.alpha)
        return is_due


@dataclass
class SpreadTrend:
    """A factor for the rate that follows a line fitted to the spread of rewards within groups, step by step."""

    records: list[tuple[int, float]] = field(default_factory=list)

    def record(self, step: int, groups: Sequence[Sequence[float]]) -> None:
        if spreads := [pstdev(rewards) for rewards in groups if len(rewards) > 1]:
            self.records.append((step, fmean(spreads)))

    @property
    def factor(self) -> float:
        if len(self.records) < 2:
            return 1.0
        steps, spreads = zip(*self.records, strict=True)
        slope, start = linear_regression(steps, spreads)
        return max((start + slope * steps[-1]) / start, 0.0) if start > 0 else 1.0
