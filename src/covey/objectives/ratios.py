"""Comparing two sets of log-probs. Exponents are bounded first: a clamp afterwards still gives a NaN gradient."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

Level = Literal["token", "sequence", "sequence_token", "average", "geometric_average"]


def bounded_exp(exponent: Tensor) -> Tensor:
    return exponent.clamp(-20, 20).exp()


def k3(log_ratio: Tensor) -> Tensor:
    """A non-negative estimate of the KL divergence, capped at 10."""
    bounded = log_ratio.clamp(-20, 20)
    return (bounded.expm1() - bounded).clamp(max=10)


# Each takes the tokens' log-ratios, and for each token the mean of its row's.
RATIOS: dict[Level, Callable[[Tensor, Tensor], Tensor]] = {
    "token": lambda own, row: bounded_exp(own),
    "sequence": lambda own, row: bounded_exp(row),
    "sequence_token": lambda own, row: bounded_exp(row.detach() + (own - own.detach())),
    "average": lambda own, row: (bounded_exp(own) + bounded_exp(row)) / 2,
    "geometric_average": lambda own, row: bounded_exp((own + row) / 2),
}
