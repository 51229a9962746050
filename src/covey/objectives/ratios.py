"""Importance ratios and KL estimates, from differences of log-probs."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

Level = Literal["token", "sequence", "sequence_token", "average", "geometric_average"]


def bounded_exp(exponent: Tensor) -> Tensor:
    """Exponentiates without overflow. Clamping the result instead would still give a NaN gradient."""
    return exponent.clamp(-20, 20).exp()


def k3(log_ratio: Tensor) -> Tensor:
    """Computes Schulman's non-negative estimate of the KL divergence at each token, capped at 10."""
    bounded = log_ratio.clamp(-20, 20)
    return (bounded.expm1() - bounded).clamp(max=10)


# Each takes the tokens' log-ratios, and for each token the mean over its completion.
RATIOS: dict[Level, Callable[[Tensor, Tensor], Tensor]] = {
    "token": lambda token, mean: bounded_exp(token),
    "sequence": lambda token, mean: bounded_exp(mean),
    "sequence_token": lambda token, mean: bounded_exp(mean.detach() + (token - token.detach())),
    "average": lambda token, mean: (bounded_exp(token) + bounded_exp(mean)) / 2,
    "geometric_average": lambda token, mean: bounded_exp((token + mean) / 2),
}
