"""The one definition of a log-prob, shared by sampler and trainer: that of softmax(logits / temperature)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.model.native import ops
from covey.model.native.library import suits


class Softmax(NamedTuple):
    """One value per row, but for `weights`."""

    weights: Tensor  # the probabilities times `total`
    top: Tensor  # the largest logit
    total: Tensor
    entropy: Tensor | None
    scale: float

    @classmethod
    def of(cls, logits: Tensor, temperature: float, entropy: bool = False, overwrite: bool = False) -> "Softmax":
        """Greedy sampling reports temperature 1."""
        scale, weights = 1 / (temperature or 1), logits if overwrite else torch.empty_like(logits)
        if suits(logits, half=False):
            top, total, nats = ops.weigh(logits, weights, scale).unbind(1)
            return cls(weights, top, total, nats, scale)
        top = logits.amax(-1)
        torch.sub(logits, top[:, None], out=weights)
        total = (weights if scale == 1 else weights.mul_(scale)).exp_().sum(-1)
        return cls(
            weights, top, total, total.log() + torch.special.entr(weights).sum(-1) / total if entropy else None, scale
        )

    def logprobs(self, rows: Tensor, logits: Tensor) -> Tensor:
        """Of tokens that have these logits in these rows."""
        return (logits - self.top[rows]) * self.scale - self.total[rows].log()


def pick(
    logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """The targets' log-probs and their rows' entropies. `logits` is used up: one buffer serves both passes."""
    return _Pick.apply(logits, rows, targets, temperature, entropy)  # type: ignore[no-any-return]


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Any:
        chosen = logits[rows, targets]
        softmax = Softmax.of(logits.data, temperature, entropy, overwrite=True)
        ctx.save_for_backward(softmax.weights, softmax.total, rows, targets)
        ctx.scale = softmax.scale
        entropies = softmax.entropy[rows] if entropy and softmax.entropy is not None else None
        if entropies is not None:
            ctx.mark_non_differentiable(entropies)
        return softmax.logprobs(rows, chosen), entropies

    @staticmethod
    def backward(ctx: Any, slopes: Tensor, _: Any) -> Any:
        (weights, total, rows, targets), slopes = ctx.saved_tensors, slopes * ctx.scale
        per_row = torch.zeros_like(total).index_put_((rows,), slopes, accumulate=True)
        gradient = weights.mul_((-per_row / total)[:, None]).index_put_((rows, targets), slopes, accumulate=True)
        return gradient, None, None, None, None
