"""Calling the kernels of single layers. Callers first ask `suits` about the tensors."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from covey.kernels.cpu.library import empty, kernels

THIN_ROWS = 96  # from here on, torch's matrix product is as fast

Adapter = tuple[Tensor, Tensor, float]  # down, up, scale


def thin_linear(x: Tensor, weight: Tensor, bias: Tensor | None, adapter: Adapter | None = None) -> Tensor:
    outputs, inputs = weight.shape
    y = x.new_empty((*x.shape[:-1], outputs))
    down, up, rank, scale = (
        (adapter[0].data_ptr(), adapter[1].data_ptr(), len(adapter[0]), adapter[2]) if adapter else _NONE
    )
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), down, up, y.data_ptr()
    kernels().thin_linear(*pointers, x.numel() // inputs, inputs, outputs, rank, scale, get_num_threads())
    return y


_NONE = None, None, 0, 0.0


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`left @ right`, added to `onto` if given. Either may be a transposed view."""
    out = empty(left, (len(left), right.shape[1])) if onto is None else onto
    strides = [(x.shape[1], 1) if x.is_contiguous() else (1, len(x)) for x in (left, right)]
    addresses = left.data_ptr(), right.data_ptr(), out.data_ptr()
    kernels().product(*addresses, *out.shape, len(right), *strides[0], *strides[1], onto is not None, get_num_threads())
    return out


def norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """x / rms(x) * (offset + weight)"""
    if torch.is_grad_enabled():
        return _Norm.apply(x, weight, epsilon, offset)  # type: ignore[no-any-return]
    y = empty(x, x.shape)
    kernels().norm(
        _is_half(x), x.data_ptr(), weight.data_ptr(), y.data_ptr(), *_size(x), epsilon, offset, get_num_threads()
    )
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.constants = epsilon, offset
        return norm(x, weight, epsilon, offset)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, weight), dy, threads = ctx.saved_tensors, dy.contiguous(), get_num_threads()
        dx, d_weights = empty(x, x.shape), x.new_zeros(threads, len(weight), dtype=torch.float32)
        addresses = map(Tensor.data_ptr, (x, weight, dy, dx, d_weights))
        kernels().norm_backward(_is_half(x), *addresses, *_size(x), *ctx.constants, threads)
        return dx, d_weights.sum(0).to(weight.dtype), None, None


def gated(gate: Tensor, up: Tensor) -> Tensor:
    out = empty(up, up.shape)
    addresses = gate.data_ptr(), up.data_ptr(), out.data_ptr(), None, None, None
    kernels().gate(_is_half(up), *addresses, *_size(up), get_num_threads())
    return out


def gated_backward(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    out, d_gate, d_up = empty(up, up.shape), empty(up, up.shape), empty(up, up.shape)
    addresses = map(Tensor.data_ptr, (gate, up, out, d_out, d_gate, d_up))
    kernels().gate(_is_half(up), *addresses, *_size(up), get_num_threads())
    return out, d_gate, d_up


def rotated(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    y = empty(x, x.shape)
    addresses = x.data_ptr(), cos.data_ptr(), sin.data_ptr(), y.data_ptr()
    kernels().rotate(_is_half(x), *addresses, *x.shape[1:], backward, get_num_threads())
    return y


def weigh(logits: Tensor, weights: Tensor, scale: float) -> Tensor:
    facts = logits.new_empty(len(logits), 3)
    kernels().weigh(logits.data_ptr(), weights.data_ptr(), facts.data_ptr(), *logits.shape, scale, get_num_threads())
    return facts


def _is_half(x: Tensor) -> bool:
    return x.dtype != torch.float32


def _size(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]
