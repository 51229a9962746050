"""Operations that have a kernel both for a CPU and for CUDA. Callers first ask `suits` about the tensors."""

from typing import Any

import torch
from torch import Tensor

from covey.kernels import cuda
from covey.kernels.cpu import library, ops


def suits(*tensors: Tensor, half: bool = True) -> bool:
    return (cuda.suits if tensors[0].is_cuda else library.suits)(*tensors, half=half)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up"""
    return _Gated.apply(gate, up) if torch.is_grad_enabled() else _kernels(up).gated(gate, up)  # type: ignore[no-any-return]


def gated_backward(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The product again, which then need not be kept, and the gradients of `gate` and `up`."""
    return _kernels(up).gated_backward(gate, up, d_out.contiguous())  # type: ignore[no-any-return]


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [1, tokens, heads, size], and the angles [1, tokens, size]."""
    return _Rotated.apply(x, cos, sin) if torch.is_grad_enabled() else _kernels(x).rotated(x, cos, sin, False)  # type: ignore[no-any-return]


def weigh(logits: Tensor, weights: Tensor, scale: float) -> Tensor:
    """Fills `weights` with exp((logits - top) * scale). Gives each row's top logit, total weight and entropy."""
    return _kernels(logits).weigh(logits, weights, scale)  # type: ignore[no-any-return]


def _kernels(x: Tensor) -> Any:
    return cuda.kernels() if x.is_cuda else ops


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        return gated_backward(gate, up, d_out)[1:]


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return _kernels(dy).rotated(dy.contiguous(), *ctx.saved_tensors, True), None, None
