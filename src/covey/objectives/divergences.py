"""Comparing whole distributions."""

import math

import torch
from torch import Tensor


def jensen_shannon(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """One value per row of logits. At a `beta` of 0 it is KL(teacher, student), and at 1 KL(student, teacher).

    The gradient is written out, so that the backward pass keeps one tensor of this size and not a dozen.
    """
    with torch.no_grad():
        ours, theirs = student.log_softmax(-1), teacher.log_softmax(-1)
        if beta == 0:
            value, slope = _kl(theirs, ours), ours.exp().sub_(theirs.exp_())
        else:
            mixed = theirs if beta == 1 else torch.logaddexp(theirs + math.log(beta), ours + math.log1p(-beta))
            value = _kl(ours, mixed)
            slope = (ours - mixed).sub_(value[:, None]).mul_(ours.exp_())
            if beta < 1:
                value, slope = beta * _kl(theirs, mixed) + (1 - beta) * value, slope.mul_(1 - beta)
    pull = (student * slope).sum(-1)
    return value + (pull - pull.detach())


def _kl(one: Tensor, other: Tensor) -> Tensor:
    return (one - other).mul_(one.exp()).sum(-1)
