"""The ways of computing advantages from rewards. The arithmetic is float64, and a missing reward is NaN."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
from annotated_types import Ge, Le
from torch import Tensor

from covey.parts import Choice
from covey.records import ROUNDING_TOLERANCE

Scale = Literal["group", "batch", "none"]


@dataclass(frozen=True)
class Rewards:
    """The rewards of one sampled batch."""

    columns: Tensor  # [completions, reward functions]: unweighted, and NaN where missing
    weights: Tensor  # [reward functions]: the weight of each
    group: Tensor  # [completions]: the index of each one's group
    penalty: Tensor  # [completions]: the KL that is taken from the reward, or zeros

    @property
    def total(self) -> Tensor:
        """Each completion's weighted sum, less its penalty; missing only if all of its rewards are."""
        total = (self.columns * self.weights).nansum(1) - self.penalty
        return total.masked_fill(self.columns.isnan().all(1), torch.nan)

    @property
    def centred(self) -> Tensor:
        """`total` less its group's mean."""
        return _centred(self.total, self.group, (self.columns * self.weights).abs().nansum(1) + self.penalty.abs())


@dataclass(frozen=True)
class Advantage(ABC):
    """A way of turning rewards into advantages. Subclass it, as a frozen dataclass, for a new one."""

    compares: ClassVar[bool] = True  # it needs groups of two or more
    drops_ties: ClassVar[bool] = False  # completions at their group's mean leave the batch and its divisors

    @abstractmethod
    def of(self, rewards: Rewards) -> Tensor:
        """Returns the advantages [completions]. NaN, for a completion with no reward, becomes 0."""


@dataclass(frozen=True)
class GroupMean(Advantage):
    """GRPO's advantage: the reward less its group's mean, over the standard deviation of the pool named by `scale`."""

    scale: Scale = "group"

    def of(self, rewards: Rewards) -> Tensor:
        return rewards.centred / _divisor(self.scale, rewards.total, rewards.group)


@dataclass(frozen=True)
class LeaveOneOut(Advantage):
    """RLOO's advantage: the reward less the mean of the group's other rewards."""

    scale: Scale = "none"

    def of(self, rewards: Rewards) -> Tensor:
        count = _count(rewards.total, rewards.group)
        return rewards.centred * count / (count - 1).clamp(min=1) / _divisor(self.scale, rewards.total, rewards.group)


@dataclass(frozen=True)
class ReinforcePlusPlus(Advantage):
    """REINFORCE++'s advantage: the reward less its group's mean, over the standard deviation of those differences."""

    scale: Scale = "batch"

    def of(self, rewards: Rewards) -> Tensor:
        return rewards.centred / _divisor(self.scale, rewards.centred, rewards.group)


@dataclass(frozen=True)
class Raw(Advantage):
    """The reward itself, with no baseline."""

    compares: ClassVar[bool] = False

    def of(self, rewards: Rewards) -> Tensor:
        return rewards.total


@dataclass(frozen=True)
class Gdpo(Advantage):
    """GDPO's advantage: each reward is standardised within its group, and their weighted sum over the batch."""

    def of(self, rewards: Rewards) -> Tensor:
        summed, magnitude = self._summed(rewards, 1e-8)
        if not self._summed(rewards, 0)[0].nan_to_num(0).any():
            return torch.zeros_like(summed)  # the columns cancel, and what the 1e-8 leaves must not be scaled up
        return _standardised(summed, torch.zeros_like(rewards.group), magnitude, 1e-8)

    def _summed(self, rewards: Rewards, epsilon: float) -> tuple[Tensor, Tensor]:
        columns = [_standardised(column, rewards.group, column.abs(), epsilon) for column in rewards.columns.T]
        terms = torch.stack(columns, 1).nan_to_num(0) * rewards.weights
        summed, magnitude = terms.sum(1), terms.abs().sum(1)
        summed = summed.masked_fill(summed.abs() <= ROUNDING_TOLERANCE * magnitude, 0)
        return summed.masked_fill(rewards.total.isnan(), torch.nan), magnitude


@dataclass(frozen=True)
class Art(Advantage):
    """OpenPipe ART's advantage: whatever the scaling, the batch ends with a mean absolute advantage of 1."""

    scale: Literal["group", "none"] = "group"
    balance: Annotated[float, Ge(-1), Le(1)] = 0.0  # above 0 shrinks negative advantages, below 0 positive ones

    drops_ties: ClassVar[bool] = True

    def of(self, rewards: Rewards) -> Tensor:
        values = rewards.centred
        if self.scale == "group":
            values = values / (_std(rewards.total, rewards.group, correction=0) + 1e-6)
        kept = values.abs() > 0
        values = torch.where(values < 0, values * (1 - max(self.balance, 0)), values * (1 + min(self.balance, 0)))
        return values / values[kept].abs().mean()


ADVANTAGES = {
    "group": GroupMean,
    "leave_one_out": LeaveOneOut,
    "reinforce++": ReinforcePlusPlus,
    "raw": Raw,
    "gdpo": Gdpo,
    "art": Art,
}
AnyAdvantage = Annotated[Advantage, Choice(ADVANTAGES)]


def _divisor(scale: Scale, values: Tensor, group: Tensor) -> Tensor | float:
    pool = {"group": group, "batch": torch.zeros_like(group), "none": None}[scale]
    return 1.0 if pool is None else _std(values, pool) + 1e-4


def _standardised(values: Tensor, group: Tensor, magnitude: Tensor, epsilon: float) -> Tensor:
    return _centred(values, group, magnitude) / (_std(values, group) + epsilon)


def _centred(values: Tensor, group: Tensor, magnitude: Tensor) -> Tensor:
    """Subtracts each group's mean. A difference that is only rounding, against the summands' `magnitude`, becomes 0."""
    count = _count(values, group)
    difference = values - _sum(values, group) / count
    return difference.masked_fill(difference.abs() <= ROUNDING_TOLERANCE * _sum(magnitude, group) / count, 0)


def _std(values: Tensor, group: Tensor, correction: int = 1) -> Tensor:
    count = _count(values, group)
    squares = (values - _sum(values, group) / count).square()
    return (_sum(squares, group) / (count - correction).clamp(min=1)).sqrt()


def _sum(values: Tensor, group: Tensor) -> Tensor:
    return values.new_zeros(len(values)).index_add(0, group, values.nan_to_num(0))[group]


def _count(values: Tensor, group: Tensor) -> Tensor:
    return _sum((~values.isnan()).to(values.dtype), group)
