"""The parts of a method that act on the loop rather than in the loss."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, linear_regression, pstdev
from typing import ClassVar

from covey.parts import Count, CountOrZero, Share
from covey.records import Group


@dataclass(frozen=True)
class Resample:
    """DAPO's dynamic sampling: groups whose rewards are all equal are replaced, from fresh prompts."""

    rounds: Count = 3  # extra ones, at most
    reward: str | None = None  # the one that decides; None: the weighted sum

    shorthand: ClassVar = "rounds"

    def fill(self, sample: Callable[[], list[Group]], weights: Mapping[str, float]) -> list[Group]:
        first = sample()
        kept = self.kept(first, weights)
        tied = [group for group in first if not self.kept([group], weights)]
        for _ in range(self.rounds):
            if len(kept) >= len(first):
                break
            kept += self.kept(sample(), weights)
        return (kept + tied)[: len(first)]

    def kept(self, groups: Sequence[Group], weights: Mapping[str, float]) -> list[Group]:
        return [group for group in groups if group.has_signal(weights if self.reward is None else {self.reward: 1.0})]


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


@dataclass(frozen=True, kw_only=True)
class SFTMixing:
    """CHORD: the loss is `(1 - weight) * the objective + weight * cross-entropy on demonstrations`."""

    weight: Share = 0.5  # at its peak
    warmup: CountOrZero = 0  # updates over which it rises from 0
    decay: CountOrZero = 0  # updates over which it then falls, by a cosine
    final_weight: Share | None = None  # None: 0 after a decay, and otherwise `weight`
    token_weights: bool = False  # p (1 - p), which spares tokens that are far too unlikely or already learnt

    @property
    def _final(self) -> float:
        return self.weight * (not self.decay) if self.final_weight is None else self.final_weight

    @property
    def is_sft_only(self) -> bool:
        """Whether the objective never counts, which leaves plain fine-tuning."""
        return not self.warmup and self._final == 1 and (self.weight == 1 or not self.decay)

    def weight_at(self, updates: int) -> float:
        """Of the next update, when that many are made."""
        if updates < self.warmup:
            return self.weight * updates / self.warmup
        if (done := updates - self.warmup) >= self.decay:
            return self._final
        return self._final + (self.weight - self._final) * (1 + math.cos(math.pi * done / self.decay)) / 2


@dataclass
class RewardStdTrend:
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
