"""The one definition of a log-prob, shared by sampler and trainer: that of softmax(logits / temperature)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.kernels import cuda, rowwise


class Softmax(NamedTuple):
    """One value per row, but for `weights`."""

    exp_logits: Tensor  # the probabilities times `total`
    top: Tensor  # the largest logit
    total: Tensor
    entropy: Tensor | None
    scale: float

    @classmethod
    def from_logits(
        cls, logits: Tensor, temperature: float, entropy: bool = False, overwrite: bool = False
    ) -> "Softmax":
        """Greedy sampling reports temperature 1."""
        scale, weights = 1 / (temperature or 1), logits if overwrite else torch.empty_like(logits)
        if rowwise.suits(logits, half=False):
            top, total, nats = rowwise.weigh(logits, weights, scale).unbind(1)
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
    """The targets' log-probs and their rows' entropies. No target of a row may be asked for twice.

    `logits` is used up: one buffer serves both passes.
    """
    if logits.is_cuda and cuda.suits(logits):
        return _FusedPick.apply(logits, rows, targets, temperature, entropy)  # type: ignore[no-any-return]
    return _Pick.apply(logits.float(), rows, targets, temperature, entropy)  # type: ignore[no-any-return]


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Any:
        chosen = logits[rows, targets]
        softmax = Softmax.from_logits(logits.data, temperature, entropy, overwrite=True)
        ctx.save_for_backward(softmax.exp_logits, softmax.total, rows, targets)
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


class _FusedPick(torch.autograd.Function):
    """The logits keep their dtype, and become their own gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Any:
        ctx.scale = 1 / (temperature or 1)
        top, total, nats = cuda.kernels().weigh(logits, None, ctx.scale).unbind(1)
        logprobs = Softmax(logits, top, total, nats, ctx.scale).logprobs(rows, logits[rows, targets].float())
        ctx.save_for_backward(logits.data, top, total, rows, targets, logprobs.exp())
        ctx.mark_non_differentiable(entropies := nats[rows])
        return logprobs, entropies if entropy else None

    @staticmethod
    def backward(ctx: Any, slopes: Tensor, _: Any) -> Any:
        (logits, top, total, rows, targets, chances), slopes = ctx.saved_tensors, slopes * ctx.scale
        per_row = torch.zeros_like(total).index_put_((rows,), slopes, accumulate=True)
        cuda.kernels().exponentiate(logits, logits, top, -per_row / total, ctx.scale)
        at_targets = slopes - chances * per_row[rows]  # they may nearly cancel, so only the difference is rounded
        return logits.index_put_((rows, targets), at_targets.to(logits.dtype)), None, None, None, None
