"""The row-wise Triton kernels, and the functions that launch them. Each computes in float32, and rounds once."""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    """Computes `silu(gate) * up`. All three are [..., width]."""
    out = torch.empty_like(up)
    with torch.cuda.device_of(up):
        _glu[(triton.cdiv(up.numel(), _BLOCK),)](gate, up, out, out, out, out, up.numel(), _BLOCK, False, num_warps=8)
    return out


def silu_mul_backward(gate: Tensor, up: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `silu(gate) * up` again, and the gradients of `gate` and `up`. All are [..., width]."""
    out, d_gate, d_up = (torch.empty_like(up) for _ in range(3))
    with torch.cuda.device_of(up):
        grid = (triton.cdiv(up.numel(), _BLOCK),)
        _glu[grid](gate, up, out, d_out, d_gate, d_up, up.numel(), _BLOCK, True, num_warps=8)
    return out, d_gate, d_up


def rope(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """Rotates `x` [1, tokens, heads, head_dim] by `cos` and `sin` [1, tokens, head_dim], or by their transpose."""
    y, (_, tokens, heads, head_dim) = torch.empty_like(x), x.shape
    padded = triton.next_power_of_2(heads), triton.next_power_of_2(head_dim // 2)
    with torch.cuda.device_of(x):
        _rope[(tokens,)](x, cos, sin, y, heads, head_dim // 2, *padded, backward)
    return y


def softmax_stats(logits: Tensor, exps: Tensor | None, scale: float) -> Tensor:
    """Returns [rows, 3]: the max, sum and entropy of `logits` [rows, vocab]. Fills `exps` [rows, vocab] if given."""
    stats = logits.new_empty(len(logits), 3, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        _softmax_stats[(len(logits),)](logits, stats, logits.shape[1], scale, _BLOCK, num_warps=16)
    if exps is not None:
        scaled_exp(logits, exps, stats[:, 0], None, scale)
    return stats


def scaled_exp(logits: Tensor, out: Tensor, row_max: Tensor, factor: Tensor | None, scale: float) -> None:
    """Fills `out` [rows, vocab] with `exp((logits - row_max) * scale) * factor`. `row_max` and `factor` are [rows]."""
    rows, width = logits.shape
    with torch.cuda.device_of(logits):
        grid = rows, triton.cdiv(width, _BLOCK)
        _scaled_exp[grid](logits, out, row_max, row_max.stride(0), factor, width, scale, _BLOCK, num_warps=8)


def adamw(
    weight: Tensor, residual: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: tuple[float, ...]
) -> None:
    """Computes `compact_adamw.step_in_torch`, in one pass. All tensors have one shape."""
    bits = (x.view(torch.int16) for x in (weight, residual, grad, mean, square))
    with torch.cuda.device_of(weight):
        _adamw[(triton.cdiv(weight.numel(), 1024),)](*bits, weight.numel(), *step, 1024)


@triton.jit
def _glu(gate, up, out, d_out, d_gate, d_up, count, BLOCK: tl.constexpr, BACKWARD: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    g, u = tl.load(gate + at, mask).to(tl.float32), tl.load(up + at, mask).to(tl.float32)
    sigmoid_g = tl.sigmoid(g)
    tl.store(out + at, g * sigmoid_g * u, mask)
    if BACKWARD:
        grad = tl.load(d_out + at, mask).to(tl.float32)
        tl.store(d_gate + at, grad * u * sigmoid_g * (1 + g * (1 - sigmoid_g)), mask)
        tl.store(d_up + at, grad * g * sigmoid_g, mask)


@triton.jit
def _rope(
    x, cos, sin, y, HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_PADDED: tl.constexpr, HALF_PADDED: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    token, head, d = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_PADDED)[:, None], tl.arange(0, HALF_PADDED)[None]
    at, angle, mask = (token * HEADS + head) * 2 * HALF + d, token * 2 * HALF + d, (head < HEADS) & (d < HALF)
    low, high = tl.load(x + at, mask).to(tl.float32), tl.load(x + at + HALF, mask).to(tl.float32)
    cos_low, cos_high = tl.load(cos + angle, d < HALF), tl.load(cos + angle + HALF, d < HALF)
    sin_low, sin_high = (
        tl.load(sin + angle, d < HALF).to(tl.float32),
        tl.load(sin + angle + HALF, d < HALF).to(tl.float32),
    )
    if BACKWARD:
        sin_low, sin_high = -sin_high, -sin_low
    tl.store(y + at, low * cos_low.to(tl.float32) - high * sin_low, mask)
    tl.store(y + at + HALF, high * cos_high.to(tl.float32) + low * sin_high, mask)


@triton.jit
def _softmax_stats(logits, stats, width, scale, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row_max, sums, moments = (
        tl.full([], -1e30, tl.float32),
        tl.zeros([BLOCK], tl.float32),
        tl.zeros([BLOCK], tl.float32),
    )
    for start in range(0, width, BLOCK):  # one pass, which rescales the sums whenever the max rises
        x = tl.load(logits + row * width + start + lanes, start + lanes < width, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x, 0))
        # Zero times minus infinity would be NaN.
        shift, shifted = tl.maximum((row_max - new_max) * scale, -200.0), (x - new_max) * scale
        exps, rescale = tl.exp(shifted), tl.exp(shift)
        moments = (moments + sums * shift) * rescale + exps * tl.maximum(shifted, -200.0)
        sums, row_max = sums * rescale + exps, new_max
    row_sum = tl.sum(sums, 0)
    tl.store(stats + 3 * row, row_max)
    tl.store(stats + 3 * row + 1, row_sum)
    tl.store(stats + 3 * row + 2, tl.log(row_sum) - tl.sum(moments, 0) / row_sum)


@triton.jit
def _scaled_exp(logits, out, row_max, max_stride, factor, width, scale, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * width + column, column < width).to(tl.float32)
    exps = tl.exp((x - tl.load(row_max + row * max_stride)) * scale)
    if factor is not None:
        exps *= tl.load(factor + row)
    tl.store(out + row * width + column, exps, column < width)


@triton.jit
def _widen(address, mask):
    return (tl.load(address, mask).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["number"])
def _adamw(
    weight, residual, grad, mean, square, count, number, decay, mean_rate, square_rate, step_size, square_scale, eps,
    BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    g, m, v = _widen(grad + at, mask), _widen(mean + at, mask), _widen(square + at, mask)
    m, v = m + (g - m) * mean_rate, v + (g * g - v) * square_rate
    bits = (tl.load(weight + at, mask).to(tl.int32) << 16) + tl.load(residual + at, mask).to(tl.int32)
    master = bits.to(tl.float32, bitcast=True) * decay - step_size * m / (tl.sqrt(v * square_scale) + eps)
    bits = master.to(tl.int32, bitcast=True)
    high = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    tl.store(weight + at, high.to(tl.int16), mask)
    tl.store(residual + at, tl.minimum(bits - (high << 16), 0x7FFF).to(tl.int16), mask)
    dither = (((at + number) * 40503) & 0xFFFF).to(tl.int32)
    tl.store(mean + at, ((m.to(tl.int32, bitcast=True) + dither) >> 16).to(tl.int16), mask)
    tl.store(square + at, ((v.to(tl.int32, bitcast=True) + dither) >> 16).to(tl.int16), mask)
