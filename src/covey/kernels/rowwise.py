"""Operations that have a kernel both for a CPU and for CUDA. Callers first check their tensors with `supports`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from covey.kernels.cpu import library, ops
from covey.kernels.cuda import checks


def supports(*tensors: Tensor, bf16: bool = True) -> bool:
    """Tells whether their device's kernels can take these tensors, of any shape. `bf16` also allows bfloat16."""
    first = tensors[0]
    if not checks.is_cuda(first):
        return library.supports(*tensors, bf16=bf16)
    is_plain = all(checks.is_cuda(x) and x.dtype == first.dtype and x.is_contiguous() and x.numel() for x in tensors)
    is_allowed = bf16 or first.dtype == torch.float32
    return is_plain and is_allowed and checks.passes("row-wise layers", _compare, first.device, first.dtype)


def backend(x: Tensor) -> Any:
    """Returns the module with the kernels for the device of `x`. Both have the same functions, without autograd."""
    if not checks.is_cuda(x):
        return ops
    from covey.kernels.cuda import ops as triton_ops

    return triton_ops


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


def _compare(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the results of the gate, the rotary embedding and the softmax on `device`, beside plain ones."""
    gate, up, grad = (x.clone().requires_grad_() for x in checks.noise(dtype, 3, 2, 5008))
    want, inputs = torch.nn.functional.silu(gate) * up, [x.detach().to(device, dtype) for x in (gate, up, grad)]
    kernels = backend(inputs[0])
    yield kernels.silu_mul(*inputs[:2]), want
    yield from zip(
        kernels.silu_mul_backward(*inputs), (want, *torch.autograd.grad(want, (gate, up), grad)), strict=True
    )

    x, (cos, sin) = checks.noise(dtype, 1, 5, 3, 64).requires_grad_(), checks.noise(dtype, 2, 1, 5, 64, seed=1)
    want = x * cos[:, :, None] + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin[:, :, None]
    inputs = [each.detach().to(device, dtype) for each in (x, cos, sin)]
    yield kernels.rope(*inputs, False), want
    yield kernels.rope(*inputs, True), torch.autograd.grad(want, x, x.detach())[0]

    logits = checks.noise(dtype, 2, 9008) * 4
    probs, exps = (logits * 1.5).softmax(-1), torch.empty_like(logits, device=device)
    _, sums, entropies = kernels.softmax_stats(logits.to(device), exps, 1.5).unbind(1)
    yield exps / sums[:, None], probs
    yield entropies, torch.special.entr(probs).sum(-1)
