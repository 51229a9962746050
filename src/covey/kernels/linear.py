"""Linear layers and embeddings that add their gradient to `.grad` in place, and use the CPU kernels where they can."""

from typing import Any

import torch
from torch import Tensor, nn

from covey.kernels import rowwise
from covey.kernels.cpu import ops
from covey.kernels.cpu.library import kernels, supports


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora: ops.LoraWeights | None = None) -> Tensor:
    """Maps `x` [..., inputs] to [..., outputs] by `weight` [outputs, inputs], `bias` [outputs] and a LoRA adapter."""
    if not torch.is_grad_enabled() and x.shape[-1] == weight.shape[1] and 0 < x.numel() <= ops.THIN_ROWS * x.shape[-1]:
        others = (*(() if bias is None else (bias,)), *(lora[:2] if lora else ()))
        if supports(x, weight, *others, bf16=False):
            return ops.thin_linear(x, weight, bias, lora)
    rows = x.reshape(-1, x.shape[-1])
    if weight.requires_grad and torch.is_grad_enabled() and not can_accumulate_grad(weight):
        y = nn.functional.linear(rows, weight, bias)
    else:
        y = _Linear.apply(rows, weight, bias) if torch.is_grad_enabled() else _affine(rows, weight, bias)
    if lora:
        y = _AddLora.apply(y, rows, *lora)
    return y.view(*x.shape[:-1], len(weight))


def matmul(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Computes `left` [m, k] times `right` [k, n] without autograd, and adds it in place to `add_to` [m, n] if any."""
    operands = [x if x.is_contiguous() else x.T for x in (left, right)]
    if add_to is not None:
        operands.append(add_to)
    is_valid = left.shape[1] == len(right) and left.numel() and right.numel()
    if is_valid and supports(*operands, bf16=False) and kernels().beats_blas():
        return ops.matmul(left, right, add_to)
    return left @ right if add_to is None else add_to.addmm_(left, right)


def can_accumulate_grad(weight: Tensor) -> bool:
    """Tells whether a gradient may go straight into `weight.grad`, where autograd would allocate a new tensor."""
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return torch.is_grad_enabled() and weight.requires_grad and type(weight) is nn.Parameter and not has_hooks


def silu_mul_linear(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    """Maps `silu(gate) * up` [..., inputs] to [..., outputs] by `weight` [outputs, inputs]."""
    y: Tensor = _SiluMulLinear.apply(gate.flatten(0, -2), up.flatten(0, -2), weight, can_accumulate_grad(weight))
    return y.view(*up.shape[:-1], len(weight))


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Maps `x` [rows, inputs] to [rows, outputs] without autograd."""
    if bias is None or (x.is_cpu and x.dtype == torch.float32):
        return matmul(x, weight.T, None if bias is None else bias.repeat(len(x), 1))
    return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    """`_affine` with a backward pass that adds to `weight.grad` in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        return _affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        if needs_weight:
            ctx.weight.grad = matmul(dy.T, ctx.saved_tensors[0], ctx.weight.grad)
        return matmul(dy, ctx.weight) if needs_x else None, None, dy.sum(0) if needs_bias else None


class _AddLora(torch.autograd.Function):
    """Adds `scale * x @ lora_a.T @ lora_b.T` to `y` [rows, outputs] in place. `x` is [rows, inputs]."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float) -> Tensor:
        low_rank = matmul(x, lora_a.T).mul_(scale)
        ctx.save_for_backward(x, lora_a, lora_b, low_rank)
        ctx.scale = scale
        ctx.mark_dirty(y)
        return matmul(low_rank, lora_b.T, y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, lora_a, lora_b, low_rank = ctx.saved_tensors
        d_low_rank = matmul(dy, lora_b).mul_(ctx.scale)
        dx = matmul(d_low_rank, lora_a) if ctx.needs_input_grad[1] else None
        return dy, dx, matmul(d_low_rank.T, x), matmul(dy.T, low_rank), None


class _SiluMulLinear(torch.autograd.Function):
    """`silu_mul_linear` on [rows, inputs]. The backward pass recomputes `silu(gate) * up`, to save memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.parameter = weight if in_place else None
        return matmul(rowwise.silu_mul(gate, up), weight.T)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gate, up, weight = ctx.saved_tensors
        x, d_gate, d_up = rowwise.backend(up).silu_mul_backward(gate, up, matmul(dy, weight).contiguous())
        if ctx.parameter is None:
            return d_gate, d_up, matmul(dy.T, x), None
        ctx.parameter.grad = matmul(dy.T, x, ctx.parameter.grad)
        return d_gate, d_up, None, None


class Embedding(torch.autograd.Function):
    """Maps `ids` [...] to [..., hidden] by `weight` [vocab, hidden]. The backward pass adds to `.grad` in place."""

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
        if dy.is_cuda:  # on CUDA, only `index_put_` adds in a fixed order
            weight.grad.index_put_((ctx.ids,), dy, accumulate=True)
        else:
            weight.grad.index_add_(0, ctx.ids, dy)
        return None, None, None
