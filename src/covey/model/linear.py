"""Linear layers and embeddings that add their gradient in place, and use the thin kernel when decoding."""

from typing import Any

import torch
from torch import Tensor, nn

from covey.model.native import ops
from covey.model.native.library import suits


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, adapter: ops.Adapter | None = None) -> Tensor:
    if not torch.is_grad_enabled() and 0 < x.numel() <= ops.THIN_ROWS * weight.shape[1] == ops.THIN_ROWS * x.shape[-1]:
        others = (*(() if bias is None else (bias,)), *(adapter[:2] if adapter else ()))
        if suits(x, weight, *others, half=False):
            return ops.thin_linear(x, weight, bias, adapter)
    rows = x.reshape(-1, x.shape[-1])
    y: Tensor = _Linear.apply(rows, weight, bias) if accumulates(weight) else nn.functional.linear(rows, weight, bias)
    if adapter:
        down, up, scale = adapter
        y = y.addmm_(rows @ down.T, up.T, alpha=scale)
    return y.view(*x.shape[:-1], len(weight))


def accumulates(weight: Tensor) -> bool:
    """Whether its gradient may go straight into `.grad`. Autograd would make a new tensor for each micro-batch."""
    is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return torch.is_grad_enabled() and weight.requires_grad and type(weight) is nn.Parameter and not is_watched


def gated_down(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    """linear(silu(gate) * up), without keeping the product for the backward pass."""
    return _GatedDown.apply(gate, up, weight)  # type: ignore[no-any-return]


def embedded(ids: Tensor, layer: nn.Embedding) -> Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)  # type: ignore[no-any-return]


def _add_gradient(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    if weight.grad is None:
        weight.grad = dy.T @ x
    else:
        weight.grad.addmm_(dy.T, x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        _add_gradient(ctx.weight, dy, *ctx.saved_tensors)
        wants_x, _, wants_bias = ctx.needs_input_grad
        return dy @ ctx.weight if wants_x else None, None, dy.sum(0) if wants_bias else None


class _GatedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.weight = weight
        return nn.functional.linear(ops.gated(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        product, d_gate, d_up = ops.gated_backward(gate, up, dy @ ctx.weight)
        _add_gradient(ctx.weight, dy.flatten(0, -2), product.flatten(0, -2))
        return d_gate, d_up, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids.flatten(), weight, padding
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        weight, dy = ctx.weight, dy.flatten(0, -2)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        dy = dy if ctx.padding is None else dy * (ctx.ids != ctx.padding)[:, None]
        weight.grad.index_put_((ctx.ids,), dy, accumulate=True) if dy.is_cuda else weight.grad.index_add_(
            0, ctx.ids, dy
        )
        return None, None, None
