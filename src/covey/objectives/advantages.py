"""From rewards to advantages. NaN marks a missing reward throughout, and the arithmetic is float64."""

import torch
from torch import Tensor

_RESIDUE = 1e-12  # a difference this small a share of its operands is rounding, not signal


def total_reward(rewards: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each row's rewards; missing only if all are."""
    return (rewards * weights).nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)


def centred(values: Tensor, group: Tensor, magnitude: Tensor) -> Tensor:
    """Each value less its group's mean. `magnitude` is the size of what was added up to make each value."""
    difference = values - _group_sum(values, group) / _group_count(values, group)
    return difference.masked_fill(difference.abs() <= _RESIDUE * _group_sum(magnitude, group), 0)


def group_std(deviations: Tensor, group: Tensor) -> Tensor:
    return (_group_sum(deviations.square(), group) / (_group_count(deviations, group) - 1).clamp(min=1)).sqrt()


def advantages(rewards: Tensor, weights: Tensor, group: Tensor) -> Tensor:
    deviations = centred(total_reward(rewards, weights), group, (rewards * weights).abs().nansum(1))
    return (deviations / (group_std(deviations, group) + 1e-4)).nan_to_num(0)


def _group_sum(values: Tensor, group: Tensor) -> Tensor:
    return values.new_zeros(len(values)).index_add(0, group, values.nan_to_num(0))[group]


def _group_count(values: Tensor, group: Tensor) -> Tensor:
    return _group_sum((~values.isnan()).to(values.dtype), group)
