"""Linear layers and embeddings that add their gradient in place, and use the thin kernel when decoding."""

from typing import Any

import torch
from torch import Tensor, nn

from covey.kernels import rowwise
from covey.kernels.cpu import ops
from covey.kernels.cpu.library import kernels, suits


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, adapter: ops.Adapter | None = None) -> Tensor:
    if not torch.is_grad_enabled() and 0 < x.numel() <= ops.THIN_ROWS * weight.shape[1] == ops.THIN_ROWS * x.shape[-1]:
        others = (*(() if bias is None else (bias,)), *(adapter[:2] if adapter else ()))
        if suits(x, weight, *others, half=False):
            return ops.thin_linear(x, weight, bias, adapter)
    rows = x.reshape(-1, x.shape[-1])
    if weight.requires_grad and torch.is_grad_enabled() and not accumulates(weight):
        y = nn.functional.linear(rows, weight, bias)
    else:
        y = _Linear.apply(rows, weight, bias) if torch.is_grad_enabled() else _affine(rows, weight, bias)
    if adapter:
        down, up, scale = adapter
        y = _Adapter.apply(y, rows, down, up, scale)
    return y.view(*x.shape[:-1], len(weight))


def matmul(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left @ right`, added to `onto` if given. Without a gradient."""
    laid_out = [x if x.is_contiguous() else x.T for x in (left, right, *(() if onto is None else (onto,)))]
    is_sound = left.shape[1] == len(right) and left.numel() and right.numel() and (onto is None or onto.is_contiguous())
    if is_sound and suits(*laid_out, half=False) and kernels().outruns_blas():
        return ops.product(left, right, onto)
    return left @ right if onto is None else onto.addmm_(left, right)


def accumulates(weight: Tensor) -> bool:
    """Whether its gradient may go straight into `.grad`. Autograd would make a new tensor for each micro-batch."""
    is_watched = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return torch.is_grad_enabled() and weight.requires_grad and type(weight) is nn.Parameter and not is_watched


def gated_down(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    """linear(silu(gate) * up), without keeping the product for the backward pass."""
    y: Tensor = _GatedDown.apply(gate.flatten(0, -2), up.flatten(0, -2), weight, accumulates(weight))
    return y.view(*up.shape[:-1], len(weight))


def embedded(ids: Tensor, layer: nn.Embedding) -> Tensor:
    return _Embedding.apply(ids, layer.weight, layer.padding_idx)  # type: ignore[no-any-return]


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or (x.is_cpu and x.dtype == torch.float32):
        return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))
    return nn.functional.linear(x, weight, bias)


def _add_gradient(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    weight.grad = matmul(dy.T, x, weight.grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return _affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        if wants_weight:
            _add_gradient(ctx.weight, dy, *ctx.saved_tensors)
        return matmul(dy, ctx.weight) if wants_x else None, None, dy.sum(0) if wants_bias else None


class _Adapter(torch.autograd.Function):
    """Adds `scale * x down^T up^T` to `y` in place."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low = matmul(x, down.T).mul_(scale)
        ctx.save_for_backward(x, down, up, low)
        ctx.scale = scale
        ctx.mark_dirty(y)
        return matmul(low, up.T, y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, down, up, low = ctx.saved_tensors
        d_low = matmul(dy, up).mul_(ctx.scale)
        return (
            dy,
            matmul(d_low, down) if ctx.needs_input_grad[1] else None,
            matmul(d_low.T, x),
            matmul(dy.T, low),
            None,
        )


class _GatedDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.target = weight if in_place else None
        return matmul(rowwise.gated(gate, up), weight.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up, weight = ctx.saved_tensors
        x, d_gate, d_up = rowwise.gated_backward(gate, up, matmul(dy, weight))
        if ctx.target is None:
            return d_gate, d_up, matmul(dy.T, x), None
        _add_gradient(ctx.target, dy, x)
        return d_gate, d_up, None, None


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
        if dy.is_cuda:  # there, this one adds in a fixed order
            weight.grad.index_put_((ctx.ids,), dy, accumulate=True)
        else:
            weight.grad.index_add_(0, ctx.ids, dy)
        return None, None, None
