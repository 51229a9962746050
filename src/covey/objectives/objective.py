"""From log-probs and advantages to a loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.parts import NonNegative
from covey.records import Batch


@dataclass(frozen=True)
class Objective:
    kl: NonNegative = 0.0
    mask_truncated: bool = False

    def rows_with_gradient(self, batch: Batch) -> Tensor:
        return (batch.lengths > 0) & ((batch.row_advantage != 0) | (self.kl > 0))

    def loss(self, logprobs: Tensor, batch: Batch, tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
        """This micro-batch's share of the update's loss, and of its metrics. `tokens` counts the whole update's."""
        # The weights have not moved since sampling, so the ratio is 1 and is never clipped; only its gradient acts.
        per_token = -torch.exp(logprobs - logprobs.detach()) * batch.advantage
        metrics = {}
        if batch.reference is not None:
            kl = k3(batch.reference - logprobs)
            per_token = per_token + self.kl * kl
            metrics["kl"] = kl.detach().sum() / tokens
        return per_token.sum() / tokens, metrics


def k3(log_ratio: Tensor) -> Tensor:
    """A non-negative estimate of the KL divergence. It is bounded before the exponential, so gradients are finite."""
    bounded = log_ratio.clamp(-20, 20)
    return (bounded.expm1() - bounded).clamp(max=10)
