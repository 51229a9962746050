"""AdamW's step on 16-bit tensors: a bfloat16 weight, gradient and moments, and the low half of the float32 weight."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.kernels import rowwise
from covey.kernels.cpu import library
from covey.kernels.cuda import checks

_CHUNK = 1 << 22  # values that the plain step widens at a time
_GOLDEN = 40503  # 2**16 over the golden ratio, whose multiples cover the 16-bit numbers evenly


class AdamWStep(NamedTuple):
    """The scalars of one step."""

    number: int  # from 1
    decay: float  # 1 - lr * weight_decay
    mean_rate: float  # 1 - beta1
    square_rate: float  # 1 - beta2
    step_size: float  # lr over the first moment's bias correction
    square_scale: float  # 1 over the second moment's
    eps: float


def split_master(master: Tensor) -> tuple[Tensor, Tensor]:
    """Splits float32 values of any shape into their nearest bfloat16, and the int16 residual of their bits."""
    weight = master.to(torch.bfloat16)
    residual = master.view(torch.int32) - weight.float().view(torch.int32)
    return weight, residual.clamp_(max=0x7FFF).to(torch.int16)  # a tie that rounds down loses its last bit


def join_master(weight: Tensor, residual: Tensor) -> Tensor:
    """Undoes `split_master`, for tensors of one shape."""
    return weight.detach().float().view(torch.int32).add_(residual).view(torch.float32)


def apply_step(weight: Tensor, residual: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep) -> None:
    """Updates all but `grad` in place. They are contiguous, and have one shape."""
    apply: Any = rowwise.backend(weight).adamw if has_kernel(weight) else step_in_torch
    apply(weight, residual, grad, mean, square, step)


def has_kernel(weight: Tensor) -> bool:
    """Tells whether a kernel can update `weight`, of any shape. On CUDA, the first call checks that kernel."""
    if checks.is_cuda(weight):
        return checks.passes("AdamW", _compare, weight.device, weight.dtype)
    return library.supports(weight)


def step_in_torch(
    weight: Tensor, residual: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: AdamWStep
) -> None:
    """Computes `apply_step` in plain torch."""
    chunks = (x.view(-1).split(_CHUNK) for x in (weight, residual, grad, mean, square))
    for weight, residual, grad, mean, square in zip(*chunks, strict=True):
        new_mean = mean.float().lerp_(grad.float(), step.mean_rate)
        new_square = square.float().lerp_(grad.float().square_(), step.square_rate)
        change = step.step_size * new_mean / (new_square * step.square_scale).sqrt_().add_(step.eps)
        for stored, half in zip(
            (weight, residual), split_master(join_master(weight, residual) * step.decay - change), strict=True
        ):
            stored.copy_(half)
        # Rounded to the nearest bfloat16, a moment would never decay by 0.1%. Dithering makes it right on average.
        dither = ((torch.arange(len(grad), device=grad.device) + step.number) * _GOLDEN & 0xFFFF).int()
        for stored, moment in ((mean, new_mean), (square, new_square)):
            stored.view(torch.int16).copy_(moment.view(torch.int32).add_(dither) >> 16)


def _compare(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the kernel's moments, and its change of the master weights, beside the plain ones."""
    start, grad, mean, square = checks.noise(torch.float32, 4, 3008)
    plain = [*split_master(start), *(x.to(dtype) for x in (grad, mean, square.square() + 1))]
    fused, step = [x.to(device, copy=True) for x in plain], AdamWStep(3, 0.9999, 0.1, 0.05, 1e-4, 1.5, 0.1)
    rowwise.backend(fused[0]).adamw(*fused, step)
    step_in_torch(*plain, step)  # type: ignore[call-arg, arg-type]
    yield join_master(*fused[:2]).cpu() - start, join_master(*plain[:2]) - start
    yield from zip(fused[3:], plain[3:], strict=True)
