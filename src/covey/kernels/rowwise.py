"""Operations that have a kernel both for a CPU and for CUDA. Callers first check their tensors with `supports`."""

from typing import Any

import torch
from torch import Tensor

from covey.kernels import cuda
from covey.kernels.cpu import library, ops


def supports(*tensors: Tensor, bf16: bool = True) -> bool:
    """Tells whether their device's kernels can take these tensors, of any shape. `bf16` also allows bfloat16."""
    return (cuda.supports if tensors[0].is_cuda else library.supports)(*tensors, bf16=bf16)


def backend(x: Tensor) -> Any:
    """Returns the module with the kernels for the device of `x`. Both have the same functions, without autograd."""
    return cuda.kernels() if x.is_cuda else ops


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """Computes `silu(gate) * up`. All three are [..., width]."""
    return _SiluMul.apply(gate, up) if torch.is_grad_enabled() else backend(up).silu_mul(gate, up)  # type: ignore[no-any-return]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to `x` [1, tokens, heads, head_dim]. `cos` and `sin` are [1, tokens, head_dim]."""
    return _Rope.apply(x, cos, sin) if torch.is_grad_enabled() else backend(x).rope(x, cos, sin, False)  # type: ignore[no-any-return]


class _SiluMul(torch.autograd.Function):
    """`silu_mul` with a backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu_mul(gate, up)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return backend(d_out).silu_mul_backward(*ctx.saved_tensors, d_out.contiguous())[1:]


class _Rope(torch.autograd.Function):
    """`rope` with a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rope(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backend(dy).rope(dy.contiguous(), *ctx.saved_tensors, True), None, None
